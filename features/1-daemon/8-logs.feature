@forking
Feature: The log
  Once the terminal has gone, the log is the only place where a daemon can explain itself.

  Background:
    Given the daemon is installed

  @should @convention @catches-relays-only-child-stderr @catches-log-to-null
  Scenario: Stderr goes to the log
    Panics, failed assertions and the warnings of libraries go to stderr, not to the logger.

    Given a running daemon
    Then the daemon's stderr leads to the log

  @should @convention @catches-log-without-append @catches-truncated-log
  Scenario: A start appends to the log
    The lines just before a restart are the ones that explain the crash.

    Given the log has a line from an earlier run
    And a running daemon
    Then the log still begins with that line

  @should @logrotate-8 @catches-never-reopens-log
  Scenario: The log can be rotated by renaming it
    A daemon that keeps the old file fills the disk with a log that nobody can see.

    Given a running daemon
    And what the daemon says next reaches the log
    When the log is renamed and the daemon is told to reopen it
    Then the daemon does not have "rotated.log" open
    And what the daemon says next reaches the log

  @should @logrotate-8 @catches-log-without-append
  Scenario: The log can be rotated by truncating it
    Without O_APPEND, the next line lands at the old offset, behind a run of NUL bytes.

    Given a running daemon
    And what the daemon says next reaches the log
    When the log is copied and truncated
    Then what the daemon says next reaches the log
    And the log has no hole
