@forking
Feature: One instance
  Two copies of a daemon do the same work twice and corrupt each other's files. Only a lock can
  prevent that, because only the kernel releases a lock the moment its holder dies.

  Background:
    Given the daemon is installed

  @should @convention @catches-no-lock
  Scenario: The pidfile is locked
    Without a lock, nobody can tell a live pidfile from one left by a crash.

    Given a running daemon
    Then the daemon holds a lock on the pidfile

  @must @lsb @catches-replaces-first-instance @catches-no-lock
  Scenario: A second start leaves the first daemon alone
    A keep-alive in cron starts the daemon every minute, whether or not it is running.

    Given a running daemon
    When I start the daemon
    Then exactly one instance is running
    And the daemon keeps serving
    And the pidfile still names the daemon

  @must @daemon-7 @race @exclusive @catches-no-lock
  Scenario: Twenty simultaneous starts give one daemon
    A boot script, a cron job and a person can all start it in the same instant.

    When I start the daemon 20 times at once
    Then exactly one instance is running

  @must @daemon-7 @race @exclusive @catches-no-lock
  Scenario: Twenty simultaneous starts on a stale pidfile give one daemon
    Each starter sees that the file is stale, and one deletes the fresh file of another.

    Given a daemon that has crashed
    When I start the daemon 20 times at once
    Then exactly one instance is running

  @should @convention @race @exclusive @catches-no-lock
  Scenario: Of twenty simultaneous starts, one reports success
    Each caller that is told of success goes on to act as the daemon's owner.

    When I start the daemon 20 times at once
    Then exactly one of the starts succeeded

  @should @convention @catches-lock-on-pidfile-only
  Scenario: Deleting the pidfile does not admit a second daemon
    Cleaners of temporary files delete pidfiles, and so do people who take them for stale.

    Given a running daemon
    When someone deletes the pidfile
    And I start the daemon
    Then exactly one instance is running
    And the daemon keeps serving

  @should @convention @catches-lock-inherited
  Scenario: A child that outlives the daemon does not block the next start
    A child that inherited the lock keeps the service down until somebody finds it.

    Given a running daemon
    And the daemon has a child
    When I send SIGKILL to the daemon
    Then the daemon can be started
