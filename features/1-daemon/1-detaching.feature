@forking
Feature: Detaching
  A daemon detaches from whoever started it, so that nothing which happens to the caller happens to
  the daemon. Nothing in this directory is specific to one program: the commands and paths come
  from a subject file, and `start-daemon` is the subject's start command.

  Background:
    Given the daemon is installed

  @must @daemon-7 @control-start @catches-no-fork
  Scenario: The start returns and the daemon stays
    A start that never returns hangs the boot script or the deploy that called it.

    Given the ready command, if any, fails while nothing is running
    Then the daemon can be started

  @should @daemon-7 @catches-parent-stays
  Scenario: Init adopts the daemon
    A daemon that still has its first parent can be waited for, and killed, along with it.

    Given a script has started the daemon and is still running
    Then the daemon's parent is init

  @should @daemon-7 @catches-parent-stays
  Scenario: A subreaper adopts the daemon
    Service managers and container runtimes stand in for init, and the daemon must not need pid 1.

    Given the caller is a subreaper that never reaps
    And a running daemon
    Then the daemon's parent is that subreaper

  @must @daemon-7 @catches-no-setsid
  Scenario: The daemon has a session of its own
    Logging out signals the login session, and ends whatever stayed in it.

    Given a running daemon
    Then the daemon has a session of its own

  @should @daemon-7 @catches-single-fork
  Scenario: The daemon does not lead its session
    A session leader that opens a terminal, even as a log, can acquire it and be hung up on.

    Given a running daemon
    Then the daemon does not lead its session

  @must @daemon-7 @catches-no-setsid
  Scenario: The daemon has no terminal
    A daemon on a terminal writes over someone's prompt and receives their Ctrl-C.

    Given a script on a terminal has started the daemon and is still running
    Then the daemon has no terminal

  @must @daemon-7 @catches-exits-slowly-on-hangup @catches-no-setsid
  Scenario: The daemon survives a hang-up
    Otherwise a dropped ssh connection takes the service down.

    Given a script on a terminal has started the daemon and is still running
    When the terminal hangs up
    Then the daemon keeps serving

  @must @daemon-7 @catches-no-setsid
  Scenario: The daemon survives SIGKILL of the starter's process group
    CI runners and timeout(1) end a job by killing its whole group.

    Given a script has started the daemon and is still running
    When I send SIGKILL to the background command
    And the background command ends
    Then the daemon keeps serving

  @should @convention @catches-zombie-left
  Scenario: The start leaves no zombie
    In a container whose first process never reaps, every start would leak a pid for good.

    Given the caller is a subreaper that never reaps
    And a running daemon
    Then there is no zombie
