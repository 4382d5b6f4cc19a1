Feature: Under a supervisor
  The daemon is a child of systemd, runit or a container runtime, which signals it, collects its
  output and reads its exit code. It starts as a session leader, with stdin on /dev/null.

  Background:
    Given the daemon is installed

  @foreground @pid1 @must @daemon-7 @control-start @catches-daemonizes @catches-exits-on-end-of-input
  Scenario: The daemon stays in the foreground
    A supervisor takes the exit of its child for the end of the service, and kills what is left.

    Given the ready command, if any, fails while nothing is running
    Then the daemon can be started

  @foreground @notify @must @daemon-7 @catches-ignores-stop
  Scenario: SIGTERM ends the daemon in time
    After its timeout the supervisor sends SIGKILL, and work in progress is lost.

    Given a running daemon
    When I send SIGTERM to the daemon
    Then the daemon exits

  @foreground @notify @should @convention @catches-ignores-interrupt
  Scenario: SIGINT ends the daemon in time
    It is what Ctrl-C sends to a daemon that runs in a terminal.

    Given a running daemon
    When I send SIGINT to the daemon
    Then the daemon exits

  @foreground @notify @must @convention @catches-leaves-child
  Scenario: SIGTERM leaves no process behind
    Most supervisors signal only their own child. A worker that survives it keeps the port.

    Given a running daemon
    And the daemon has a child
    When I send SIGTERM to the daemon
    Then wait until no process is left

  @foreground @notify @must @convention @catches-refuses-stale-pidfile @catches-exits-after-stale-start
  Scenario: The daemon restarts after SIGKILL
    The supervisor restarts it at once after a crash or an out-of-memory kill, with no clean-up.

    Given a daemon that has crashed
    Then the daemon can be started

  @foreground @notify @should @systemd.service-5 @catches-fails-when-child-is-terminated
  Scenario: SIGTERM to every process at once is a clean stop
    By default systemd signals the whole service, so the daemon sees its children die as it stops.

    Given a running daemon
    And the daemon has a child
    When I send SIGTERM to every process
    Then the daemon exits
    And the exit code is 0

  @foreground @notify @should @convention @catches-no-lock
  Scenario: A second instance fails and leaves the first alone
    Someone runs the daemon by hand while the supervised one is up, on the same port and files.

    Given a running daemon
    Then a second instance exits
    And the exit code is not 0
    And the daemon keeps serving

  @foreground @notify @should @daemon-7 @catches-dies-of-hangup
  Scenario: SIGHUP does not end the daemon
    Operators and log rotation send it to ask for a reload.

    Given a running daemon
    When I send SIGHUP to the daemon
    Then the daemon keeps serving

  @foreground @notify @pid1
  Rule: In every supervised mode

    @should @daemon-7 @catches-stop-exits-nonzero
    Scenario: The daemon exits 0 after SIGTERM
      Any other result makes an ordinary stop look like a crash, or shows that it skipped its clean-up.

      Given a running daemon
      When I send SIGTERM to the daemon
      Then the daemon exits
      And the exit code is 0

    @should @convention @catches-waits-for-clients
    Scenario: An idle client does not hold up SIGTERM
      Connection pools keep idle connections open indefinitely, so every stop would end in SIGKILL.

      Given a running daemon
      And a client is connected to the daemon's port
      When I send SIGTERM to the daemon
      Then the daemon exits

    @must @daemon-7 @catches-failure-exits-zero
    Scenario: A failed start exits non-zero
      A supervisor neither restarts nor reports a service that exits 0.

      Given its start-up is bound to fail
      When I start the daemon
      Then the daemon does not come up
      And the exit code is not 0

    @should @convention @catches-silent-failure @catches-banner-only
    Scenario: A failed start prints the reason
      The journal or the container's log is the only place where the operator will look.

      Given the daemon has run once
      And its start-up is bound to fail
      When I start the daemon
      Then the daemon does not come up
      And it has printed a line that a successful start does not print

    @should @convention @catches-needs-home
    Scenario: The daemon starts without HOME
      A system service that runs as root is started without that variable.

      Given the environment variable HOME is not set
      Then the daemon can be started

    @must @convention @catches-no-reuse-address
    Scenario: The daemon restarts at once on the same port
      Without SO_REUSEADDR, the connections of the last run block the port for a minute.

      Given a running daemon
      And a client is connected to the daemon's port
      When I terminate the daemon
      Then the daemon can be started
      And the daemon's port accepts a connection

    @must @convention @catches-exits-on-client-reset
    Scenario: A client that resets its connection does not end the daemon
      The health checks of load balancers do that every few seconds.

      Given a running daemon
      And a client is connected to the daemon's port
      When the client resets its connection
      Then the daemon keeps serving

    @must @convention @catches-exits-on-continue
    Scenario: The daemon survives being suspended and resumed
      A debugger or SIGSTOP makes calls such as epoll_wait fail with EINTR, even without a handler.

      Given a running daemon
      When I send SIGSTOP to the daemon
      And I send SIGCONT to the daemon
      Then the daemon keeps serving

    @should @convention @catches-never-reaps
    Scenario: The daemon reaps its children
      Each zombie keeps a pid, and a service's limit on tasks is soon reached.

      Given a running daemon
      And the daemon has a child
      When its children are killed
      Then its children are reaped

    @should @daemon-7 @catches-logs-to-file
    Scenario: The daemon logs to its standard streams
      The supervisor collects nothing else, and a file in a container is deleted with it.

      Given the daemon's output goes to a pipe
      And a running daemon
      When the daemon is made to log a line
      And I terminate the daemon
      Then a new line has come through the pipe

    @should @convention @catches-buffers-output
    Scenario: Log lines are not held back in a buffer
      C and Python buffer stdout on a pipe, so lines arrive hours late, or never after a crash.

      Given the daemon's output goes to a pipe
      And a running daemon
      When the daemon is made to log a line
      Then wait until a new line has come through the pipe

    @must @convention @catches-exits-on-closed-output
    Scenario: A closed log pipe does not end the daemon
      After the log collector restarts, the next write raises SIGPIPE or fails with EPIPE.

      Given the daemon's output goes to a pipe
      And a running daemon
      And its log lines come through that pipe
      When the reader of that pipe exits
      And the daemon is made to log a line
      Then the daemon keeps serving
