@pid1
Feature: As pid 1
  The first process of a container receives only the signals that it has handlers for, and becomes
  the parent of every orphan in its pid namespace.

  Background:
    Given the daemon is installed

  @must @pid_namespaces-7 @catches-no-termination-handlers
  Scenario: As pid 1, the daemon handles SIGTERM
    Without a handler the signal is discarded, and every stop of the container ends in SIGKILL.

    Given a running daemon
    When I send SIGTERM to the daemon
    Then the daemon exits

  @should @pid_namespaces-7 @catches-no-termination-handlers
  Scenario: As pid 1, the daemon handles SIGINT
    Without a handler, Ctrl-C does nothing to an attached container.

    Given a running daemon
    When I send SIGINT to the daemon
    Then the daemon exits

  @must @pid_namespaces-7 @catches-reaps-only-own-children
  Scenario: As pid 1, the daemon reaps an orphan
    Each health check that leaves a process behind would leak a pid until the container's limit.

    Given a running daemon
    When 1 orphan dies in its pid namespace
    Then the daemon reaps every orphan

  @should @pid_namespaces-7 @catches-reaps-one-per-signal
  Scenario: As pid 1, the daemon reaps orphans that die together
    Signals are not queued, so one SIGCHLD can stand for many children.

    Given a running daemon
    When 10 orphans die at once in its pid namespace
    Then the daemon reaps every orphan

  @must @pid_namespaces-7 @catches-exits-with-any-child
  Scenario: As pid 1, the daemon survives the death of an orphan
    A daemon that takes every child for one of its workers shuts down, and the container with it.

    Given a running daemon
    When 1 orphan dies in its pid namespace
    Then the daemon keeps serving

  @must @convention @catches-start-trusts-pidfile
  Scenario: As pid 1, the daemon restarts after SIGKILL
    The stale pidfile on the container's volume names pid 1, which is always running.

    Given a daemon that has crashed
    Then the daemon can be started
