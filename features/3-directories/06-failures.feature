Feature: When the command fails
  Here "bad" is older than "good", and the command fails on it until the file "fixed" appears.

  Background:
    Given I successfully run `mkdir inbox; echo x > inbox/bad; touch -d yesterday inbox/bad; echo x > inbox/good`
    And a program "work" with:
      """
      #!/bin/sh
      echo "$POLL_NAME $POLL_ATTEMPT" >> ran
      [ "$POLL_NAME" != bad ] || [ -e fixed ] || { echo "it is broken" >&2; exit "${CODE:-1}"; }
      """

  Scenario: Three attempts with a doubling delay, then failed/
    When I successfully run `poll start --daemon --dir inbox --settle 0 --retry-delay 500ms -- work`
    Then wait until the file ".poll/logs/poller.out" contains "bad: failed: exit 1: it is broken"
    And the file ".poll/logs/poller.out" matches "retrying in 500ms \(1 of 3(.|\n)*retrying in 1s \(2 of 3"
    And the file "ran" contains "bad" 3 times
    And the directory "inbox/failed" holds exactly "bad"

  Scenario: A bad file waits ten seconds, and the rest do not wait for it
    Then `poll start --once --dir inbox --settle 0 -- work` exits 1
    And stdout contains "retrying in 10s"
    And the file "ran" is "bad 1\ngood 1"

  Scenario: The delay survives a restart
    When I run `for run in 1 2; do poll start --once --dir inbox --settle 0 --retry-delay 1h -- work; done`
    Then the file "ran" is "bad 1\ngood 1"
    And the JSON from `poll items --format json` has an entry with {"name": "bad", "state": "retrying", "attempts": 1}

  Scenario: The count survives restarts
    When I run `rm inbox/good; for run in 1 2 3 4; do poll start --once --dir inbox --settle 0 --retry-delay 0 --shell 'kill $PPID; work'; done`
    Then the file "ran" is "bad 1\nbad 2\nbad 3"

  Scenario: Exit 65 fails the file at once
    Then `CODE=65 poll start --once --dir inbox --settle 0 --retry-delay 0 -- work` exits 1
    And the file "ran" is "bad 1\ngood 1"
    And the directory "inbox/failed" holds exactly "bad"

  Scenario: Exit 75 backs off and costs no attempt
    When I successfully run `CODE=75 poll start --daemon --dir inbox --settle 0 --attempts 1 --retry-delay 100ms -- work`
    Then wait until the file ".poll/logs/poller.out" contains "retrying in 400ms (0 of 1 attempts used)"
    When a file "fixed" arrives
    Then wait until the file "inbox/done/bad" exists
    And the file "ran" does not contain "bad 2"

  Scenario: Death by a signal is a failed attempt
    When I run `poll start --once --dir inbox --settle 0 --attempts 1 --shell 'kill -KILL $$'`
    Then `poll items bad` prints "killed by signal 9"
    And the directory "inbox/failed" holds exactly "bad, good"

  Scenario: --item-timeout ends the whole group, and is a failed attempt
    When I run `poll start --once --dir inbox --settle 0 --attempts 1 --item-timeout 300ms --shell 'wait-for never & wait'`
    Then the exit code is 1
    And `poll items bad` prints "timed out after 300ms"
    And wait until no process is left

  Scenario: A command that cannot be launched is the job's error, and costs no attempt
    Given I successfully run `cp "$(command -v work)" tool; mv inbox later; mkdir inbox`
    And I successfully run `poll start --daemon --dir inbox --settle 0 --attempts 1 -- ./tool`
    When I successfully run `mv tool away; mv later/good inbox`
    Then wait until `poll health` exits 2
    And wait until `poll items good` prints "tool"
    When I successfully run `mv away tool`
    Then wait until the file "ran" is "good 1"
    And wait until `poll health` exits 0

  Scenario: --on-failure runs once, after the last attempt
    When I run:
      """
      poll start --once --dir inbox --settle 0 --retry-delay 0 --on-failure 'echo "$1: $POLL_ERROR" >> alarms' -- work
      """
    Then the file "alarms" is "${ROOT}/inbox/failed/bad: exit 1: it is broken"

  Scenario: --on-failure runs once when the source starts failing
    Given I successfully run `touch fixed; poll start --daemon --dir inbox --settle 0 --on-failure 'echo "$POLL_ERROR" >> alarms' -- work`
    And the poller has finished a cycle
    When I successfully run `mv inbox away; poll wake --wait; poll wake --wait; poll stop`
    Then the file "alarms" is one line
    And the file "alarms" contains "inbox"

  Scenario: With --ordered, later files wait behind a retrying one, and say so
    When I run `poll start --daemon --dir inbox --settle 0 --ordered --retry-delay 1h -- work; poll wake --wait`
    Then the file "ran" is "bad 1"
    And `poll items good` prints "behind bad"

  Scenario Outline: With --ordered, later files wait behind a failed one until <remedy>
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --ordered --attempts 1 -- work; poll wake --wait`
    And I successfully run `poll restart; poll wake --wait`
    Then the file "ran" is "bad 1"
    When I successfully run `<command>`
    Then wait until `paste -s -d , ran` prints "<ran>"
    And wait until `poll health` exits 0

    Examples:
      | remedy          | command                        | ran                |
      | it is retried   | touch fixed; poll retry bad    | bad 1,bad 1,good 1 |
      | it is dismissed | poll retry --dismiss bad       | bad 1,good 1       |
      | it is removed   | rm inbox/failed/bad; poll wake | bad 1,good 1       |

  Scenario: A file can be retried while the cycle in which it failed goes on
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --attempts 1 --parallel 2 --shell 'work && cp "$1" "$POLL_OUT/copy" && { [ "$POLL_NAME" = bad ] || wait-for go; }'`
    And wait until the file "inbox/failed/bad" exists
    And wait until `poll health` exits 1
    When I successfully run `touch fixed; poll retry bad`
    Then wait until the directory "inbox/done" holds exactly "bad, copy"
