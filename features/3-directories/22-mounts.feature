@root @namespace
Feature: Mounts are remembered
  After an unmount a path leads to the bare mount point, which is neither scanned nor written to.

  Background:
    Given I successfully run `mkdir inbox share nas; mount --bind share nas`

  Scenario: A restart without the directory's mount is critical, and work resumes by itself
    Given I successfully run `echo x > nas/a; poll start --once --dir nas --settle 0 -- true; umount nas; echo x > share/b`
    When I successfully run `poll start --daemon --dir nas --settle 0 -- true`
    Then wait until `poll health` exits 2
    And stdout contains "poll resume --job default"
    And the directory "nas" is empty
    When I successfully run `mount --bind share nas`
    Then wait until the file "share/done/b" exists
    And wait until `poll health` exits 0

  Scenario Outline: Nothing is written below the bare mount point of <option>
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --attempts 1 <option> nas/deep/er --shell 'echo >> ran; wait-for go; cp "$1" "$POLL_OUT/<result>"; <last_step>'`
    And I successfully run `echo x > inbox/a; wait-for ran`
    When I successfully run `umount -l nas; touch go`
    Then wait until `poll health` prints "is unmounted"
    And the directory "nas" is empty
    When I successfully run `mount --bind share nas`
    Then wait until the file "share/deep/er/a" exists
    And the file "ran" has 1 lines

    Examples:
      | option       | result | last_step |
      | --output-dir | a      | true      |
      | --done-dir   | r      | true      |
      | --failed-dir | r      | false     |

  Scenario: The results of a job without files wait for their mount too
    Given I successfully run `poll start --once --list-command 'echo a' --output-dir nas --shell 'touch "$POLL_OUT/$1"'; umount nas`
    When I successfully run `poll start --daemon --name default --list-command 'echo b' --output-dir nas --shell 'touch "$POLL_OUT/$1"'`
    Then wait until `poll health` prints "is unmounted"
    And the directory "nas" is empty
    When I successfully run `mount --bind share nas`
    Then wait until the directory "share" holds exactly "a, b"

  Scenario: A failed item is not dismissed while the failed directory is unmounted
    Given I run `echo x > inbox/a; poll start --once --dir inbox --settle 0 --attempts 1 --failed-dir nas -- false`
    When I run `umount nas; poll start --once --dir inbox --settle 0 --failed-dir nas -- true`
    Then the JSON from `poll items --format json` has 1 entry with {"state": "failed"}

  Scenario: A remount with another device number is no error
    Given I successfully run `poll start --once --dir inbox --done-dir nas -- true; umount nas; mount -t tmpfs none nas`
    When I successfully run `echo x > inbox/a; poll start --once --dir inbox --settle 0 --done-dir nas -- true`
    Then the file "nas/a" exists

  Scenario: poll resume accepts a deliberate change
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --done-dir nas -- true; poll wake --wait`
    And I successfully run `umount nas; echo x > inbox/a`
    And wait until `poll health` prints "is unmounted"
    When I successfully run `poll resume`
    Then wait until the file "nas/a" exists
    And wait until `poll health` exits 0
    And wait until `poll logs` prints "nas is not mounted"

  Scenario: A mount is remembered from the start, before the job has run
    Given I successfully run `poll start --daemon --cron @yearly --output-dir nas/new --shell 'date > "$POLL_OUT/x"'`
    When I successfully run `umount nas; poll wake`
    Then wait until `poll health` prints "is unmounted"
    And the directory "nas" is empty
    When I successfully run `mount --bind share nas`
    Then wait until the file "share/new/x" exists

  Scenario: The mount of --work-dir is remembered from the start, and across a restart
    Given a file "poll.toml" with:
      """
      [[job]]
      name = "j"
      list-command = "cat list"
      work-dir = "nas"
      shell = 'touch "$POLL_OUT/$1"'
      output-dir = "out"
      """
    And I successfully run `touch list; poll start --daemon`
    When I successfully run `umount -l nas; poll stop; echo a > list; poll start --daemon; poll wake`
    Then wait until `poll health` prints "is unmounted"
    And the directory "nas" is empty
    When I successfully run `mount --bind share nas; poll wake`
    Then wait until the file "out/a" exists
    And the directory "share/j" exists

  Scenario: poll resume accepts it with no poller running
    Given I successfully run `poll start --once --dir nas -- true; umount nas; echo x > nas/a`
    And `poll start --once --dir nas --settle 0 -- true` exits 1
    When I successfully run `poll resume; poll start --once --dir nas --settle 0 -- true`
    Then the file "nas/done/a" exists

  Scenario: A copy that is deleted from the done directory before it is complete is made again
    Given I successfully run `mount -t tmpfs -o size=1m none nas; head -c 900k /dev/zero > nas/filler; head -c 500k /dev/urandom | tee original > inbox/a`
    And I successfully run `poll start --daemon --dir inbox --settle 0 --done-dir nas/done --shell 'echo >> ran'`
    And wait until `poll health` prints "o space left"
    When I successfully run `rm -r nas/done nas/filler`
    Then wait until `cmp original nas/done/a` succeeds
    And the file "ran" has 1 lines

  Rule: A success does not count if its paths led elsewhere during the run

    Background:
      Given a program "convert" with:
        """
        #!/bin/sh -e
        echo >> ran
        for part in 1 2 3; do
          wait-for go$part
          mkdir -p "$POLL_OUT"
          echo $part > "$POLL_OUT/$part"
          touch wrote$part
        done
        """
      And I successfully run `touch go1`

    Scenario Outline: The mount of <subject> returns <time> the run ends
      Given I successfully run `echo x > <directory>/a; poll start --daemon --dir <directory> --settle 0 --interval 200ms --output-dir out <options> -- convert`
      When I successfully run `wait-for wrote1; umount -l nas; touch go2; wait-for wrote2`
      And wait until `poll health` prints "is unmounted"
      And I successfully run `<before_end>; touch go3`
      And wait until `poll logs` prints "stays below the bare mount point"
      And I successfully run `<after_end>`
      Then wait until the directory "out" holds exactly "1, 2, 3"
      And the file "ran" has 2 lines

      Examples:
        | subject    | time   | directory | options                     | before_end             | after_end              |
        | the claim  | after  | nas       | --after delete              | true                   | mount --bind share nas |
        | the claim  | before | nas       | --after delete              | mount --bind share nas | true                   |
        | --work-dir | after  | inbox     | --after keep --work-dir nas | true                   | mount --bind share nas |
        | --work-dir | before | inbox     | --after keep --work-dir nas | mount --bind share nas | true                   |

    Scenario: The directory is renamed, and the command creates its path again
      Given I successfully run `echo x > inbox/a; poll start --daemon --dir inbox --settle 0 --after delete --output-dir out -- convert`
      When I successfully run `wait-for wrote1; mv inbox renamed; touch go2 go3`
      Then wait until `poll logs` prints "was replaced during a run"
      And `find renamed -name a` prints "/a"
      And the directory "out" does not exist

  Rule: A file on a mount below the directory is claimed by a copy

    Background:
      Given I successfully run `mkdir inbox/partner; mount --bind share inbox/partner; echo data > share/a; echo sum > share/a.sum`

    Scenario: With its sidecar
      When I successfully run `poll start --once --dir inbox --recursive --settle 0 --sidecar '{/}.sum' --shell 'cat "$1" "$1.sum" > seen'`
      Then the file "seen" is "data\nsum"
      And the directory "inbox/done/partner" holds exactly "a, a.sum"
      And the directory "share" is empty
      And the directory "inbox/.working" holds exactly "lock"

    @needs-strace
    Scenario Outline: Once, when the poller is killed at call <count> of <call> and the ledger is lost
      Given I run `strace -f -o /dev/null -P "$PWD/inbox/partner" -e inject=<call>:signal=KILL:when=<count> poll start --once --dir inbox --recursive --settle 0 --sidecar '{/}.sum' -- true`
      And the directory "inbox/done" does not exist
      When I successfully run `rm -r .poll; poll start --once --dir inbox --recursive --settle 0 --sidecar '{/}.sum' --shell 'cat "$1" "$1.sum" >> seen'`
      Then the file "seen" is "data\nsum"
      And the directory "inbox/done/partner" holds exactly "a, a.sum"
      And the directory "share" is empty

      Examples:
        | call      | count |
        | renameat2 | 2     |
        | renameat2 | 3     |
        | unlinkat  | 1     |
        | unlinkat  | 2     |

  @needs-strace
  Rule: A move to another filesystem survives a kill at each of its steps

    Background:
      Given a program "kill-at-each" with:
        """
        #!/bin/sh -e
        # Kills the poller at the first call of $1, then at the second, and so on. Each time, the
        # next poller must leave one whole copy of the tree, and nothing else.
        mkdir -p original/lane; seq 100 | tee original/1 > original/lane/2; ln -s /etc original/link
        count=1
        while :; do
          rm -rf .poll inbox/run nas/*; cp -a original inbox/run
          if strace -f -o /dev/null -e inject=$1:signal=KILL:when=$count \
            poll start --once --dir inbox --directories --settle 0 --done-dir nas -- true; then break; fi
          poll start --once --dir inbox --directories --settle 0 --done-dir nas -- true
          test "$(ls -A nas inbox/.working | xargs)" = "inbox/.working: lock nas: run"
          diff -r --no-dereference original nas/run
          count=$((count + $2))
        done
        test $count -gt 1
        """

    Scenario Outline: A tree arrives whole and once, with kills at <call>
      Then `kill-at-each <call> <step>` succeeds

      Examples:
        | call      | step |
        | symlinkat | 1    |
        | syncfs    | 1    |
        | fsync     | 1    |
        | renameat2 | 1    |
        | unlinkat  | 2    |

    Scenario: No journal entry outlives the move of a result
      Given I run `echo x > inbox/a; strace -f -o /dev/null -P "$PWD/nas" -e inject=fsync:signal=KILL poll start --once --dir inbox --settle 0 --done-dir nas --shell 'echo r > "$POLL_OUT/r"'`
      And `ls -A inbox/.working` prints ".copy"
      # As if the poller had been killed one step later.
      And I successfully run `rm inbox/.working/*.out/r`
      When I successfully run `poll start --once --dir inbox --settle 0 --done-dir nas -- false`
      Then the directory "nas" holds exactly "a, r"
      And the directory "inbox/.working" holds exactly "lock"

    Scenario: A directory that refuses fsync never gets a second copy
      Given I run `echo x > inbox/a; strace -f -o /dev/null -P "$PWD/nas" -e inject=fsync:error=EIO poll start --once --dir inbox --settle 0 --done-dir nas -- true`
      And stdout contains "Input/output error"
      When I successfully run `poll start --once --dir inbox --settle 0 --done-dir nas -- false`
      Then the directory "nas" holds exactly "a"
      And the directory "inbox/.working" holds exactly "lock"

    Scenario: A filesystem that cannot flush a directory at all is usable
      When I successfully run `echo x > inbox/a; strace -f -o /dev/null -P "$PWD/nas" -e inject=fsync:error=EINVAL poll start --once --dir inbox --settle 0 --done-dir nas -- true`
      Then the directory "nas" holds exactly "a"

  @needs-strace
  Rule: Results are trusted only as long as the page cache that holds them

    Background:
      Given a file "nas/a"
      And a file "poll.toml" with:
        """
        [[job]]
        dir = "nas"
        settle = 0
        shell = 'echo >> ran; cd "$POLL_OUT"; touch 1 2 3 4'
        """

    Scenario Outline: After <event> before the flush, the command has run <run_count> time(s)
      Given I run `strace -f -o /dev/null -P "$PWD/nas/.working" -e inject=syncfs:<fault> poll start --once`
      And the directory "nas/done" does not exist
      When I successfully run `<command>; poll start --once`
      Then the file "ran" has <run_count> lines
      And the directory "nas/done" holds exactly "a, 1, 2, 3, 4"

      Examples:
        | event                   | fault       | command                            | run_count |
        | a crash                 | signal=KILL | true                               | 1         |
        | a crash and a remount   | signal=KILL | umount nas; mount --bind share nas | 2         |
        | a disk error            | error=EIO   | true                               | 2         |
