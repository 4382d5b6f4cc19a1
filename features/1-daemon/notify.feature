@notify
Feature: Readiness notification
  Under Type=notify, systemd starts dependent services when the daemon sends READY=1 to
  $NOTIFY_SOCKET, and kills the daemon if that message or a watchdog ping is late.

  Background:
    Given the daemon is installed

  @must @sd_notify-3 @control-start @catches-never-ready @catches-daemonizes
  Scenario: The daemon reports READY=1
    Otherwise systemd waits for its start timeout, and then kills it.

    Given the ready command, if any, fails while nothing is running
    Then the daemon can be started

  @must @sd_notify-3 @race @catches-late-listen
  Scenario: READY=1 comes only when the daemon serves
    The services that were waiting for it connect at once.

    Then the daemon serves at the instant that it reports READY=1

  @must @sd_notify-3 @catches-ready-before-checks
  Scenario: A failed start never reports READY=1
    Otherwise systemctl start succeeds while the service is down.

    Given its start-up is bound to fail
    When I start the daemon
    Then the daemon does not come up
    And the service manager has not received "READY=1"

  @should @systemd.service-5 @catches-ready-from-child
  Scenario: READY=1 comes from the main process
    Unless the unit sets NotifyAccess=all, systemd discards messages from any other.

    Given a running daemon
    Then READY=1 came from the main process

  @should @sd_notify-3 @catches-no-abstract-socket
  Scenario: The notification socket may be abstract
    A name that starts with @ is in the abstract namespace, and is not a path.

    Given the service manager listens on an abstract socket
    Then the daemon can be started

  @should @sd_notify-3 @catches-requires-notify-socket
  Scenario: The daemon runs without NOTIFY_SOCKET
    The same command must work in a terminal and under other supervisors.

    Given there is no service manager
    Then the daemon can be started

  @should @sd_notify-3 @catches-no-watchdog @catches-slow-watchdog
  Scenario: The watchdog is pinged
    With WatchdogSec set, systemd kills a daemon that does not ping within WATCHDOG_USEC.

    Given a watchdog with a timeout of 2 seconds
    And a running daemon
    Then the watchdog is pinged in time, 3 times in a row

  @should @sd_notify-3 @catches-leaks-notify-socket
  Scenario: NOTIFY_SOCKET does not reach child programs
    A child that speaks the protocol would report its own state as the service's.

    Given a running daemon
    And the daemon has a child
    Then no program that the daemon runs has NOTIFY_SOCKET

  @must @sd_notify-3 @catches-reload-never-ready
  Scenario: A reload ends with READY=1
    Otherwise the service stays in the reloading state, and systemctl reload times out.

    Given a running daemon
    When I send SIGHUP to the daemon
    Then any RELOADING=1 is followed by READY=1

  @should @sd_notify-3 @catches-no-stopping
  Scenario: The daemon reports STOPPING=1
    Without it, a daemon that is shutting down still shows as active.

    Given a running daemon
    When I send SIGTERM to the daemon
    Then the service manager has received "STOPPING=1"
