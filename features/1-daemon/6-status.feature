Feature: Status
  Keep-alives and monitors act on the exit code of status, unattended, and many at a time.

  Background:
    Given the daemon is installed

  @must @lsb @control-status @catches-status-always-fails
  Scenario: Status reports a running daemon
    A status that always fails would pass every scenario that expects "not running".

    Given a running daemon
    Then status says that it is running

  @forking @must @lsb @catches-status-always-succeeds
  Scenario: Status follows the daemon through start and stop
    Everything else here assumes that the plain cases are right.

    Then status says that it is not running
    Given a running daemon
    Then status says that it is running
    When I stop the daemon
    And wait until the daemon has gone
    Then status says that it is not running

  @forking @must @lsb @catches-status-always-succeeds
  Scenario: Status sees a crash
    A crash leaves the pidfile behind, and is exactly when the answer matters.

    Given a daemon that has crashed
    Then status says that it is not running

  @forking @must @lsb @catches-status-trusts-pidfile
  Scenario: Status is not fooled by a reused pid
    The keep-alive would never restart the daemon.

    Given the pidfile names a bystander
    Then status says that it is not running

  @forking @must @lsb @catches-status-trusts-heartbeat
  Scenario: Status is not fooled by a fresh heartbeat
    A heartbeat says that the daemon was alive once, and anyone can touch a file.

    Given a daemon that has crashed
    And its heartbeat is fresh
    Then status says that it is not running

  @forking @should @convention @catches-status-deletes-pidfile
  Scenario: Status changes nothing on disk
    A status that removes stale files destroys the evidence of a crash, and races with a start.

    Given a daemon that has crashed
    Then asking for status changes nothing on disk

  @forking @must @lsb @catches-status-takes-lock
  Scenario: Concurrent status calls never report a dead daemon as running
    If asking means taking the lock, one caller mistakes another for the daemon.

    Given a daemon that has crashed
    And 4 monitors keep asking for status
    Then none of them is told that it is running, in up to 15 calls each

  @forking @must @convention @catches-status-takes-lock
  Scenario: Concurrent status calls never make a start fail
    If asking means taking the lock, a start mistakes the caller of status for a daemon.

    Given 3 monitors keep asking for status
    Then the daemon can be started and killed 5 times over
