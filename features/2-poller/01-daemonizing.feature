Feature: poll start --daemon
  The starter stays until the daemon reports that it holds the lock and has passed every start-up
  check. So exit code 0 means a working poller, and any other means that there is none.

  Background:
    Given a poll.toml whose job runs `echo "$POLL_NAME" >> handled` on each file in "inbox"

  Scenario: A daemonized poller outlives the shell that started it
    When I type `sh -c 'poll start --daemon; echo $$ > group; exec sleep 600'` in a terminal
    Then wait until the file "group" is one line
    And the screen contains "poller started (pid ${PID}); logging to .poll/logs/poller.out"
    And the poller's parent is init
    And the poller has a session of its own
    And the poller does not lead its session
    And the poller has no terminal
    And the poller holds a lock on the pidfile
    And the file ".poll/poll.pid" is "${PID}"
    When I successfully run `kill -KILL -"$(cat group)"`
    And the prompt returns
    And the terminal hangs up
    And a file "inbox/afterwards" arrives
    Then wait until the file "handled" is "afterwards"
    And wait until the file ".poll/logs/poller.out" contains "afterwards"
    And the poller is still running

  Scenario: A daemonized start refuses when a poller already holds the lock
    Given I successfully run `poll start --daemon`
    When I run `poll start --daemon`
    Then the exit code is 1
    And stderr contains "another poller is already running (pid ${PID})"
    And stderr is one line
    And the poller is still running
    And the file ".poll/poll.pid" is "${PID}"
    And exactly one instance is running

  Scenario: A daemonized start reports a startup failure to the caller
    Given the caller is a subreaper that never reaps
    When I run `poll start --daemon --dir absent -- true`
    Then the exit code is 1
    And stderr matches "the poller exited during startup: .*absent.* — see \.poll/logs/poller\.out$"
    And stderr is one line
    And the file ".poll/logs/poller.out" contains "absent"
    And no process is left
    And `poll status` exits 1

  Scenario: The poller is fully up when the start returns
    Given the caller is a subreaper that never reaps
    When I successfully run `poll start --daemon`
    Then stdout is "poller started (pid ${PID}); logging to .poll/logs/poller.out"
    And the JSON in ".poll/poll-status.json" at "pid" is ${PID}
    And `flock -n .poll/poll.pid true` exits 1
    And there is no zombie

  Scenario: The daemon keeps its working directory and umask, and prints to the log
    When I successfully run `umask 027; poll start --daemon`
    Then `readlink /proc/$PID/cwd` succeeds
    And stdout is "${ROOT}"
    And the file "/proc/${PID}/status" matches "^Umask:\s0027$"
    And `readlink /proc/$PID/fd/1` prints "${ROOT}/.poll/logs/poller.out"

  Scenario: The log's directories are created
    When I successfully run `poll start --daemon --logfile deep/er/my.log`
    Then stdout contains "logging to deep/er/my.log"
    And wait until the file "deep/er/my.log" contains "${PID}"
    And `poll status` prints "logfile:    deep/er/my.log"

  Scenario: A log that cannot be opened fails the start in the terminal
    Given a file "plain"
    Then `poll start --daemon --logfile plain/my.log` exits 1
    And stderr contains "plain"
    And stderr is one line
    And no process is left

  Scenario: --daemon and --once exclude each other
    Then `poll start --daemon --once` exits 2
    And stderr contains "--daemon"
    And stderr contains "--once"
    And the directory ".poll" does not exist

  Scenario: --daemon after --foreground detaches
    When I successfully run `poll start --foreground --daemon`
    Then the poller's parent is init

  Scenario: --foreground after --daemon does not detach
    When I run `poll start --daemon --foreground` in the background
    Then the poller is the background command

  Scenario: A plain start stays in the foreground
    When I run `poll start` in the background
    Then the poller is the background command
    And `poll start` exits 1
    And stderr contains "another poller is already running (pid ${PID})"

  Scenario Outline: The poller works with descriptor <which> closed
    When I successfully run `poll start --daemon <closing>`
    And a file "inbox/a" arrives
    Then wait until the file ".poll/logs/poller.out" matches "notes.*\ba\b"
    And the poller's stdin is /dev/null
    And the file ".poll/poll.pid" is "${PID}"

    Examples:
      | which | closing |
      | 0     | <&-     |
      | 1     | >&-     |
      | 2     | 2>&-    |

  @needs-strace
  Scenario: A start does not try every descriptor up to the limit
    Containers allow a billion descriptors, and closing each of them takes minutes.

    Given I run `ulimit -n 1024; exec strace -f -qq -e status=failed -o failed poll start --daemon` in the background
    When wait until the background output contains "poller started"
    And I successfully run `poll stop`
    Then the background command exits 0
    And the file "failed" contains "ENOENT"
    And `test "$(grep -c EBADF failed)" -lt 10` succeeds

  Rule: A start that does not succeed leaves no poller behind
    Background:
      Given I successfully run `poll start --once`
      And a file ".poll/ledger.db" that hangs whoever opens it

    Scenario: A daemon that stays silent is given up on
      Then `poll start --daemon --ready-timeout 1s` exits 1
      And stderr contains "did not report ready within 1s — see .poll/logs/poller.out"
      And no process is left

    Scenario: A daemon that is killed during start-up is reported at once
      Given I run `poll start --daemon` in the background
      When I send SIGKILL to the poller
      Then the background command exits 1
      And stderr matches "the poller exited during startup: .+ — see \.poll/logs/poller\.out"

    Scenario Outline: A starter that gets <signal> takes its daemon along
      Given I run `poll start --daemon` in the background
      And the poller is running
      When I send <signal> to the background command
      Then the background command ends
      And the exit code is not 0
      When the file stops hanging
      Then wait until no process is left

      Examples:
        | signal  |
        | SIGINT  |
        | SIGTERM |
        | SIGKILL |
