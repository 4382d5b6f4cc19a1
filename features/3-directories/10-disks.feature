Feature: Full disks and damaged ledgers

  Background:
    Given a directory "inbox"

  Scenario Outline: A ledger that is <what> is refused with a remedy, and left as it is
    Given I successfully run `poll start --once --dir inbox -- true; echo x > inbox/a`
    And I successfully run `<damage>; cp .poll/ledger.db before`
    Then `poll start --daemon --dir inbox --settle 0 -- true` exits 1
    And stderr contains "<remedy>"
    And `poll items` exits 1
    And `cmp before .poll/ledger.db` succeeds
    And the file "inbox/a" exists

    Examples:
      | what           | damage                                                          | remedy        |
      | not a database | seq 1000 > .poll/ledger.db                                      | move it aside |
      | cut short      | truncate -s 2048 .poll/ledger.db                                | move it aside |
      | overwritten    | seq 9999 \| dd of=.poll/ledger.db bs=1024 seek=2 conv=notrunc   | move it aside |
      | too new        | printf z \| dd of=.poll/ledger.db bs=1 seek=63 conv=notrunc     | upgrade poll  |

  @root @namespace
  Rule: A full disk loses nothing, shows in health, and needs no restart
    Background:
      Given I successfully run `mkdir small; mount -t tmpfs -o size=1m none small`
      And a program "fill" with:
        """
        #!/bin/sh
        ! cat /dev/zero > small/filler
        """

    Scenario: Under the state root
      Given the environment variable POLL_STATE_ROOT is "small/state"
      And I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'echo $POLL_NAME >> ran; wait-for go'`
      And I successfully run `echo x > inbox/1; wait-for ran`
      When I successfully run `fill; for n in 2 3 4 5 6; do echo x > inbox/$n; done; touch go`
      Then wait until `poll health` prints "full"
      And the exit code is not 0
      And `poll items` succeeds
      When I successfully run `rm small/filler`
      Then wait until the directory "inbox/done" holds exactly "1, 2, 3, 4, 5, 6"
      And the file "ran" has 6 lines
      And wait until `poll health` exits 0

    Scenario: Under the state root, when the poller then exits
      The ledger's reserved space holds the record of the success, so it is not repeated.

      Given the environment variable POLL_STATE_ROOT is "small/state"
      When I successfully run `echo x > inbox/a; poll start --once --dir inbox --settle 0 --shell fill`
      And I successfully run `rm small/filler; poll start --once --dir inbox --settle 0 -- false`
      Then the directory "inbox/done" holds exactly "a"

    Scenario: Under the log
      Given I successfully run `poll start --daemon --logfile small/log --dir inbox --settle 0 --shell 'seq 500'`
      When I successfully run `fill; echo x > inbox/a`
      Then wait until the file "inbox/done/a" exists
      And wait until `poll health` prints "the log cannot be written"
      When I successfully run `rm small/filler`
      Then wait until `poll health` exits 0
      And wait until the file "small/log" contains "a: done"

    Scenario: Under the done directory
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --done-dir small/done --shell 'echo >> ran; cp "$1" "$POLL_OUT/r"'`
      When I successfully run `fill; echo whole > inbox/a`
      Then wait until `poll health` prints "o space left"
      And the exit code is 2
      And `ls small/done | wc -l` prints "0"
      When I successfully run `rm small/filler`
      Then wait until the directory "small/done" holds exactly "a, r"
      And the file "small/done/a" is "whole"
      And the file "ran" has 1 lines
      And wait until `poll health` exits 0

    Scenario: Under the directory itself, with no space for a claim
      Given I successfully run `mount -o remount,nr_inodes=20 small; echo x > small/a.part; mkdir small/.filler`
      And I successfully run `poll start --daemon --dir small --settle 0 -- true`
      When I run `touch $(seq -f small/.filler/%g 20); mv small/a.part small/a`
      Then wait until `poll health` prints "o space left"
      When I successfully run `rm -r small/.filler`
      Then wait until the file "small/done/a" exists
      And wait until `poll health` exits 0
