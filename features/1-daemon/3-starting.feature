@forking
Feature: The result of a start
  The exit code of the start is all that a script sees. Zero means that this call started the
  daemon and that it works.

  Background:
    Given the daemon is installed

  @must @daemon-7 @race @catches-late-pidfile @catches-pid-before-fork
  Scenario: The pidfile names the daemon when the start returns
    Scripts and service managers read it on the very next line.

    Then the pidfile names the daemon at the instant that the start returns

  @must @daemon-7 @race @catches-late-listen
  Scenario: The daemon serves when the start returns
    The next line of the script, or the next service in the boot, is its first client.

    Then the daemon serves at the instant that the start returns

  @must @daemon-7 @catches-failure-exits-zero @catches-ready-before-checks
  Scenario: A start-up failure makes the start fail
    Otherwise the deploy succeeds while the service is down.

    Given its start-up is bound to fail
    When I start the daemon
    Then the daemon does not come up
    And the exit code is not 0

  @should @convention @catches-banner-only @catches-silent-failure
  Scenario: A start-up failure is explained to the caller
    The person who typed the command should not have to search for the reason.

    Given the daemon has run once
    And its start-up is bound to fail
    When I start the daemon
    Then the daemon does not come up
    And it has printed a line that a successful start does not print

  @should @convention @catches-refusal-exits-zero
  Scenario: A second start fails
    Exit code 0 would say that the new version or config is now running, and it is not.

    Given a running daemon
    When I start the daemon
    Then the exit code is not 0
