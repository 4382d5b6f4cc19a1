@forking
Feature: What the daemon inherits
  Descriptors and signal settings pass from caller to child. A daemon behaves the same whoever
  started it, and keeps nothing of theirs.

  Background:
    Given the daemon is installed

  @should @daemon-7 @catches-keeps-stdin
  Scenario: Stdin is /dev/null
    A daemon that keeps stdin can consume the rest of the script that started it.

    Given a file "input"
    When I successfully run `start-daemon < input`
    Then the daemon comes up
    And the daemon's stdin is /dev/null

  @must @daemon-7 @catches-keeps-stdout
  Scenario: The caller's output pipe is released
    Otherwise ssh, cron and command substitution wait for as long as the daemon lives.

    Then `start-daemon 2>&1 | cat` succeeds
    And the daemon is running

  @should @daemon-7 @catches-child-keeps-descriptor @catches-leaked-descriptor
  Scenario: Other inherited descriptors are closed
    A leaked pipe hangs its reader, a leaked lock is never freed, and a leaked file pins its mount.

    When I successfully run `start-daemon 7> leaked`
    Then the daemon comes up
    And no process has "leaked" open

  @should @daemon-7 @catches-closes-only-low-descriptors
  Scenario: A descriptor just under the limit is closed
    Closing only the first few hundred descriptors misses those of a busy caller.

    When I successfully run:
      """
      limit=$(ulimit -Hn)
      ulimit -n "$limit"
      bash -c "start-daemon $(( limit > 65536 ? 65535 : limit - 1 ))> leaked"
      """
    Then the daemon comes up
    And no process has "leaked" open

  @should @daemon-7 @catches-closes-stdin
  Scenario: The start works with descriptors 0, 1 and 2 closed
    The first files opened then take those numbers, and a stray print corrupts one of them.

    Then `start-daemon <&- >&- 2>&-` succeeds
    And the daemon comes up
    And the daemon's descriptors 0, 1 and 2 are /dev/null or the log

  @should @daemon-7 @catches-keeps-signal-mask
  Scenario: The signal mask is reset
    Started from a program that blocks signals, the daemon would never receive SIGTERM.

    When I start the daemon with SIGTERM and SIGXCPU blocked
    Then the daemon comes up
    And the daemon does not block SIGXCPU
    When I send SIGTERM to the daemon
    Then wait until the daemon has gone

  @should @daemon-7 @catches-keeps-ignored-signals
  Scenario: Ignored signals are reset
    An ignored signal stays ignored across exec, in the daemon and in all that it runs.

    When I successfully run `trap '' TERM XCPU; start-daemon`
    Then the daemon comes up
    And the daemon does not ignore SIGXCPU
    When I send SIGTERM to the daemon
    Then wait until the daemon has gone
