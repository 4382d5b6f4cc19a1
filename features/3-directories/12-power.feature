@root @namespace @loop-device @needs-mkfs.ext4
Feature: Power loss may repeat recent items, but loses none
  The disk is an ext4 image. A copy of it, taken while it is mounted, has only what was really written.

  Background:
    Given I successfully run:
      """
      set -e
      truncate -s 16m image
      mkfs.ext4 -q -E lazy_itable_init=0 image
      mkdir disk
      mount -o loop,commit=600 image disk
      """
    And a program "cut-power" with:
      """
      #!/bin/sh -e
      cp image survived
      umount -l disk
      mount -o loop survived disk
      """

  Scenario Outline: Files and results are whole, with the state root <where>, <when>
    A rename can reach the disk before the data that it names, which leaves an empty result.

    Given the environment variable POLL_STATE_ROOT is "<root>"
    And the pidfile to watch is "<root>/poll.pid"
    And a file "poll.toml" with "[[job]]\ndir = 'disk/inbox'\nsettle = 0\nrun = ['cp', '{}', '{out}/{/}.copy']\n"
    And I successfully run `mkdir disk/inbox; for n in 1 2 3; do echo $n > disk/inbox/$n; done; sync -f disk`
    When I successfully run `poll start --daemon`
    And the poller is running
    And wait until the file "disk/inbox/done/3" exists
    And I send SIGKILL to the poller
    And the poller has gone
    And I successfully run `<flush> && cut-power && poll start --once`
    Then the directory "disk/inbox" holds exactly ".working, done"
    And I successfully run `cd disk/inbox/done && cat 1 2 3 1.copy 2.copy 3.copy`
    And stdout is "1\n2\n3\n1\n2\n3"

    Examples:
      | where           | root       | when                        | flush                       |
      | on that disk    | disk/state | before the journal's commit | true                        |
      | on that disk    | disk/state | after the journal's commit  | touch disk/x && sync disk/x |
      | on another disk | state      | before the journal's commit | true                        |
      | on another disk | state      | after the journal's commit  | touch disk/x && sync disk/x |

  Scenario: A line that was listed only once is still run
    Given the environment variable POLL_STATE_ROOT is "disk/state"
    And the pidfile to watch is "disk/state/poll.pid"
    And a file "poll.toml" with "[[job]]\nlist-command = 'cat list'\nshell = 'touch began; wait-for go; echo $1 >> ran'\n"
    And I successfully run `echo a > list; poll start --daemon; wait-for began`
    And the poller is running
    When I send SIGKILL to the poller
    And I successfully run `touch go; : > list`
    And wait until no process is left
    And I successfully run `rm -f ran && cut-power && poll start --once`
    Then the file "ran" is "a"

  Scenario Outline: What a command wrote is flushed before <event>
    Given I successfully run `mkdir disk/inbox disk/archive; seq 1000 | tee original > disk/inbox/a; sync -f disk`
    When I successfully run `poll start --once --dir disk/inbox --settle 0 <arguments>`
    And I successfully run `touch disk/x && sync disk/x && cut-power`
    Then `cmp original disk/archive/a` succeeds

    Examples:
      | event                           | arguments                                        |
      | its input is deleted            | --after delete -- cp {} disk/archive/            |
      | an input it deleted is done     | --shell 'cp "$1" disk/archive/; rm "$1"'         |
      | an input it overwrote is done   | --shell 'cp "$1" disk/archive/; echo new > "$1"' |

  Scenario: A file that is in the done directory is done, though the ledger lost the record
    Given a file "poll.toml" with "[[job]]\ndir = 'inbox'\nsettle = 0\nordered = true\nshell = 'echo $POLL_NAME >> ran; wait-for go'\n"
    And I successfully run `mkdir inbox; echo x > inbox/a; poll start --daemon; wait-for ran`
    And I successfully run `mkdir earlier; cp .poll/ledger.db .poll/ledger.db-wal earlier; touch go`
    And wait until the file "inbox/done/a" exists
    When I successfully run `poll stop; rm .poll/ledger.db*; cp earlier/* .poll; echo y > inbox/b; poll start --once`
    Then the file "ran" is "a\nb"
    And the JSON from `poll items --format json` has 2 entries with {"state": "done"}

  Scenario: A claim that the disk lost is no failure, and the file runs once more
    Given a file "poll.toml" with "[[job]]\ndir = 'disk/inbox'\nsettle = 0\nshell = 'touch began; wait-for go'\n"
    And I successfully run `mkdir disk/inbox; echo x > disk/inbox/a; sync -f disk; cp image before-claim`
    And I successfully run `poll start --daemon; wait-for began`
    And the poller is running
    When I send SIGKILL to the poller
    And I successfully run `touch go`
    And wait until no process is left
    And I successfully run `umount -l disk; mount -o loop before-claim disk; poll start --once`
    Then the directory "disk/inbox/done" holds exactly "a"
    And the JSON from `poll items --format json` has no entry with {"state": "failed"}
