Feature: Only complete files
  A file is taken once it has been unchanged for the settle time and nobody has it open for writing.

  Background:
    Given a directory "inbox"
    And a program "keep-copy" with:
      """
      #!/bin/sh
      cat "$1" >> "got-$POLL_NAME"
      """

  Scenario: By default a file settles for five seconds, and says so
    Given I successfully run `poll start --daemon --dir inbox -- true`
    When a file "inbox/a" arrives
    Then wait until the file ".poll/logs/poller.out" contains "a: waiting 5s for it to settle"

  @root @namespace @needs-bindfs
  Scenario: On a FUSE mount it settles for a minute
    Given I successfully run `mkdir server; echo x > server/a; bindfs server inbox`
    When I successfully run `poll start --daemon --dir inbox -- true`
    Then wait until the file ".poll/logs/poller.out" contains "a: waiting 60s for it to settle"

  Scenario Outline: A date in the <when> neither shortens nor lengthens the settle time
    Given I successfully run `echo x > inbox/a; touch -d '<date>' inbox/a`
    And I successfully run `poll start --daemon --dir inbox --settle 1h -- true; poll wake --wait`
    Then `poll items a` prints "settling"
    When I successfully run `poll stop; poll start --once --dir inbox --settle 100ms -- true`
    Then the file "inbox/done/a" exists

    Examples:
      | when   | date       |
      | past   | 1 year ago |
      | future | 1 year     |

  Scenario: Every change starts the settle time again
    The command checks that a whole settle time has passed since the second write.

    Given a program "age" with:
      """
      #!/bin/sh
      echo $(( ($(date +%s%N) - $(cat last-change)) / 1000000 >= 1950 )) $(cat "$1") >> ages
      """
    And I successfully run `poll start --daemon --dir inbox --settle 2s -- age`
    When I successfully run `echo one > inbox/a; sleep 0.2; date +%s%N > last-change; echo two >> inbox/a`
    Then wait until the file "ages" is "1 one two"

  Scenario: --once waits one settle time for a fresh file
    When I successfully run `echo x > inbox/a; poll start --once --dir inbox --settle 700ms -- true`
    Then the file "inbox/done/a" exists

  Scenario Outline: A writer that began <when> the poller blocks its file, however long it pauses
    Given I successfully run `<first>`
    And I run `exec 3> inbox/a; echo first >&3; touch begun; wait-for go; echo second >&3` in the background
    And I successfully run `wait-for begun; <second>`
    Then wait until the file ".poll/logs/poller.out" contains "a: still open for writing"
    And `poll items a` prints "still open for writing"
    When a file "go" arrives
    Then wait until the file "got-a" is "first\nsecond"

    Examples:
      | when   | first                                                   | second                                                  |
      | after  | poll start --daemon --dir inbox --settle 0 -- keep-copy | true                                                    |
      | before | true                                                    | poll start --daemon --dir inbox --settle 0 -- keep-copy |

  Scenario: A reader does not block a file
    Given a file "inbox/a"
    When I successfully run `exec 3< inbox/a; poll start --once --dir inbox --settle 0 -- true`
    Then the file "inbox/done/a" exists

  Scenario: --once does not wait for a writer, and says what it left
    When I successfully run `exec 3> inbox/a; echo x >&3; poll start --once --dir inbox --settle 0 -- true`
    Then stdout contains "1 file(s) were not ready"
    And the file "inbox/a" exists

  Scenario: An empty file waits twelve settle times
    Given I successfully run `poll start --daemon --dir inbox --settle 100ms --shell 'date +%s%N > taken'`
    When I successfully run `date +%s%N > made; touch inbox/empty`
    Then wait until the file "inbox/done/empty" exists
    And `test $(($(cat taken) - $(cat made))) -gt 1150000000` succeeds
    And the file ".poll/logs/poller.out" contains "empty: empty"

  @root
  Rule: The kernel grants no lease on another user's file, so only events show a writer
    Background:
      Given I successfully run `chmod 777 . inbox`
      And I run `poll start --daemon --dir inbox --settle 0 -- keep-copy` without privileges
      And the poller has finished a cycle

    Scenario: Another user's writer blocks its file, even across a rename
      When I run `exec 3> inbox/a.part; echo first >&3; mv inbox/a.part inbox/a; wait-for go; echo second >&3` in the background
      Then wait until the file ".poll/logs/poller.out" contains "a: still open for writing"
      And I successfully run `poll wake --wait`
      And I run `poll items a` without privileges
      And stdout contains "still open for writing"
      When a file "go" arrives
      Then wait until the file "got-a" is "first\nsecond"

    Scenario: Setting a closed file's date is not writing
      The kernel reports a change of the mtime alone as a write, and no close ever follows it.

      When I send SIGSTOP to the poller
      And I successfully run `echo x > inbox/a; touch -c -m -d yesterday inbox/a`
      And I send SIGCONT to the poller
      Then wait until the file "inbox/done/a" exists

  @root
  Rule: A writer cannot be ruled out on another user's file that predates the watch
    Background:
      Given I successfully run `chmod 777 . inbox; echo x > inbox/old`

    Scenario: It gets the network settle time, and a file whose close was seen does not
      When I run `poll start --daemon --dir inbox -- true` without privileges
      And the poller has finished a cycle
      And I successfully run `echo x > inbox/new`
      Then wait until the file "inbox/done/new" exists
      And the file ".poll/logs/poller.out" contains "old: waiting 60s for it to settle, because another user"
      And the file "inbox/old" exists

    Scenario: --settle overrides that
      When I run `poll start --once --dir inbox --settle 100ms -- true` without privileges
      Then the file "inbox/done/old" exists

  @root
  Scenario: The listing shows why a file cannot be claimed
    Given I successfully run `chmod 777 . inbox; mkdir inbox/sub; echo x > inbox/sub/a`
    When I run `poll start --daemon --dir inbox --recursive --settle 0 -- true; poll wake --wait` without privileges
    And I run `poll items sub/a` without privileges
    Then stdout contains "cannot claim"

  Rule: Real uploaders, slowed down so that they pause between writes
    Background:
      Given I successfully run `head -c 300000 /dev/urandom > big; touch -d yesterday big`
      And I successfully run `poll start --daemon --dir inbox --settle 0 -- keep-copy`

    Scenario Outline: <tool> delivers one whole file
      With no settle time the file goes as it is closed, so rsync --inplace may complain that it
      could not set the date. Only what the command received is checked.

      When I run `<command>`
      Then wait until the file "inbox/done/big" exists
      And `cmp big got-big` succeeds
      And the directory "inbox/done" holds exactly "big"

      @needs-rsync
      Examples:
        | tool            | command                                     |
        | rsync           | rsync -a --bwlimit=300 big inbox/           |
        | rsync --inplace | rsync -a --inplace --bwlimit=300 big inbox/ |

      @needs-curl
      Examples:
        | tool | command                                                                                                  |
        | curl | (head -c 99999 big; sleep 0.6; tail -c +100000 big) \| curl -s --limit-rate 300k -T - file://$PWD/inbox/big |

    @needs-rsync
    Scenario: An rsync that is interrupted leaves nothing to take, and can be resumed
      When I run `rsync -a --partial-dir=.partial --bwlimit=150 big inbox/` in the background
      And wait until `find inbox -name '.big.*'` prints "big"
      And I send SIGTERM to the background command
      And the background command ends
      And I successfully run `poll wake --wait`
      Then the file "got-big" does not exist
      When I successfully run `rsync -a --partial-dir=.partial big inbox/`
      Then wait until `cmp big got-big` succeeds
