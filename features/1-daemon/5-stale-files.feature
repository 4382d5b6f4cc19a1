@forking
Feature: Stale and forged pidfiles
  A pidfile outlives crashes and reboots, its number gets reused, and other things can end up in
  its place.

  Background:
    Given the daemon is installed

  @must @daemon-7 @catches-refuses-stale-pidfile @catches-exits-after-stale-start
  Scenario: The daemon starts after a crash
    Otherwise every power cut needs a person to delete a file.

    Given a daemon that has crashed
    Then the daemon can be started

  @must @daemon-7 @catches-start-trusts-pidfile
  Scenario: The daemon starts when its old pid has been reused
    After a reboot, the old number usually belongs to some other process.

    Given the pidfile names a bystander
    Then the daemon can be started
    And the bystander is unharmed

  @should @convention @catches-refuses-stale-pidfile
  Scenario: The daemon starts over a pidfile full of rubbish
    A crash in mid-write, or a full disk, can leave anything there.

    Given the pidfile holds rubbish
    Then the daemon can be started

  @should @convention @catches-follows-symlink-late @catches-follows-symlink
  Scenario: A symlink in place of the pidfile is not written through
    Whoever can write to that directory could otherwise destroy any file that the daemon can write.

    Given a file "precious" with "keep me"
    And the pidfile is a symlink to "precious"
    When I start the daemon
    And the daemon has had its chance to write the pidfile
    Then the file "precious" is "keep me"

  @should @convention @catches-blocks-on-fifo
  Scenario: A FIFO in place of the pidfile does not hang status
    A monitor that hangs raises no alarm.

    Given the pidfile is a FIFO
    Then status says that it is not running
