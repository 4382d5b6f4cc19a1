Feature: At least once, and never twice at once
  SIGKILL leaves the poller's command running. The next poller repeats that item, under the same
  id, but only when the old command has gone.

  Background:
    Given a program "work" with:
      """
      #!/bin/sh
      echo "begin ${1##*/}" >> ran
      echo $$ > command.pid
      [ "${1##*/}" != slow ] || wait-for go
      echo "end ${1##*/}" >> ran
      """
    And a file "inbox/slow"

  Scenario Outline: The old command is waited for <case>
    Given I successfully run `poll start --daemon --dir inbox --settle 0 -P 2 --after <after> --shell 'echo $POLL_ID >> ids; exec <wrapper> work "$1"'`
    And wait until the file "ran" is "begin slow"
    And a file "inbox/early" arrives
    And wait until the JSON from `poll items --format json` has an entry with {"name": "early", "state": "done"}
    When I send SIGKILL to the poller
    And I successfully run `poll start --daemon <root> --dir inbox --settle 0 -P 2 --after <after> --shell 'echo $POLL_ID >> ids; work "$1"'`
    And a file "inbox/late" arrives
    Then wait until the file "ran" is "begin slow\nbegin early\nend early\nbegin late\nend late"
    And wait until `poll status <root>` prints "a command of the previous poller"
    When a file "go" arrives
    Then wait until the file "ran" contains "end late\nend slow\nbegin slow\nend slow"
    And `test $(head -n 1 ids) = $(tail -n 1 ids)` succeeds

    Examples:
      | case                              | after | wrapper                      | root               |
      | before its file runs again        | move  |                              |                    |
      | when files are kept               | keep  |                              |                    |
      | though it cleared its environment | move  | env -i PATH=$PATH ROOT=$ROOT |                    |
      | by a poller with a new state root | move  |                              | --state-root other |

  Scenario: A file that keeps killing the poller ends up failed
    Given I successfully run `mv inbox/slow inbox/killer; touch -d yesterday inbox/killer; echo x > inbox/innocent`
    When I run:
      """
      for run in 1 2 3 4 5; do
        poll start --once --dir inbox --settle 0 --shell '[ $POLL_NAME != killer ] || { echo >> kills; kill -KILL $PPID; }'
      done
      """
    Then the file "kills" has 3 lines
    And the directory "inbox/failed" holds exactly "killer"
    And the directory "inbox/done" holds exactly "innocent"
    And `poll items killer` prints "the poller died while it ran (3 time(s))"

  Rule: After SIGKILL in the middle of a file
    Background:
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'touch "$POLL_OUT/partial"; exec work "$1"'`
      And wait until the file "command.pid" is one line
      And I send SIGKILL to the poller

    Scenario: The crash costs no attempt, and the old command's results are dropped
      Then `poll items slow` prints "the poller died while it ran"
      When I successfully run `touch go; poll start --once --dir inbox --attempts 1 --shell 'touch "$POLL_OUT/try$POLL_ATTEMPT"'`
      Then the directory "inbox/done" holds exactly "slow, try1"

    Scenario: --item-timeout applies to the old command too
      When I successfully run `poll start --daemon --dir inbox --item-timeout 1s -- true`
      Then wait until the file "inbox/done/slow" exists
      And the process whose pid is in "command.pid" has gone

    Scenario: Stop --force ends the old command too
      Given I successfully run `poll start --daemon --dir inbox -- true`
      And wait until `poll status` prints "a command of the previous poller"
      When I successfully run `poll stop --force`
      Then wait until the process whose pid is in "command.pid" has gone

    Scenario: A stop while waiting does not forget the old command
      Given I successfully run `poll start --daemon --dir inbox -- work; poll wake --wait; poll restart; poll wake --wait`
      Then the file "ran" is "begin slow"
      When a file "go" arrives
      Then wait until the file "ran" is "begin slow\nend slow\nbegin slow\nend slow"

    Scenario: A claim that no job wants any more goes back to the directory
      When I successfully run `touch go; rm -r .poll; poll start --once --dir inbox --include '*.pdf' -- true`
      Then the file "inbox/slow" exists
