Feature: Stopping
  Stop ends the daemon and nothing else, and reports whether it did.

  Background:
    Given the daemon is installed

  @must @lsb @control-stop @catches-stop-does-nothing
  Scenario: Stop ends the daemon
    A stop that does nothing would pass every scenario about what it must not do.

    Given a running daemon
    Then stop ends it

  @forking @must @daemon-7 @catches-ignores-stop
  Scenario: SIGTERM ends the daemon
    It is what init sends at shutdown, shortly before SIGKILL.

    Given a running daemon
    When I send SIGTERM to the daemon
    Then wait until no process is left

  @forking @should @convention @race @catches-stop-returns-just-early @catches-stop-returns-early
  Scenario: Stop returns only once the daemon has gone
    The next line of the script starts a new daemon, or unmounts the disk.

    Given a running daemon
    Then stop returns only once a slow daemon has gone

  @forking @should @convention @catches-leaves-pidfile
  Scenario: A clean stop removes the pidfile
    A pidfile left behind should mean a crash.

    Given a running daemon
    When I stop the daemon
    Then wait until there is no pidfile

  @forking @should @convention @catches-stop-always-succeeds
  Scenario: Stop fails when nothing was running
    A stop aimed at the wrong pidfile must not look like one that worked.

    When I stop the daemon
    Then the exit code is not 0

  @forking @should @convention @catches-stop-without-cont
  Scenario: A frozen daemon can be stopped
    A process under SIGSTOP does not act on SIGTERM until something resumes it.

    Given a running daemon
    When I send SIGSTOP to the daemon
    Then stop ends it

  @forking @must @lsb @catches-stop-sends-inert-signal @catches-stop-trusts-pidfile
  Scenario: Stop never signals a bystander
    The number in a stale pidfile may by now be the database's.

    Given the pidfile names a bystander
    When I stop the daemon
    Then the bystander is unharmed

  @forking @should @convention @catches-stop-trusts-pidfile
  Scenario: Stop is not misled by an overwritten pidfile
    The text of a pidfile can change while the daemon runs; the holder of its lock cannot.

    Given a running daemon
    And the pidfile names a bystander
    When I stop the daemon
    Then the bystander is unharmed
    And wait until the daemon has gone

  @forking @must @lsb @namespace @catches-stop-trusts-pidfile
  Scenario Outline: Stop does not pass a pid of <wildcard> to kill
    To kill(2), 0 means the caller's whole group, and -1 means every process it may signal.

    Given the pidfile holds the wildcard <wildcard>
    When I stop the daemon
    Then the command was not killed by a signal
    And the bystander is unharmed

    Examples:
      | wildcard |
      | 0        |
      | -1       |
