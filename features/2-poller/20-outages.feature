Feature: An outage does not use up a backlog
  When ten different items fail in a row, the job probes with one at a time. Here the command
  notes each run in "ran", and succeeds once the file "up" exists.

  Background:
    Given I successfully run `mkdir inbox; for n in $(seq 10 39); do echo x > inbox/$n; touch -d @$n inbox/$n; done`
    And a program "work" with:
      """
      #!/bin/sh
      echo "$POLL_NAME" >> ran
      [ -e up ] || [ "$POLL_NAME" = good ] || exit "${CODE:-1}"
      """

  Scenario Outline: After ten items exit <code>, only the newest runs, until wake probes and one success releases all
    When I successfully run `CODE=<code> poll start --daemon --dir inbox --settle 0 --retry-delay 1h --on-failure 'echo "$POLL_ERROR" >> alerts' -- work`
    Then wait until `poll health` exits 2
    And stdout contains "outage"
    And `paste -s -d , ran` prints "10,11,12,13,14,15,16,17,18,19,39\n"
    And the JSON from `poll items --format json` has an entry with {"name": "39", "attempts": 0}
    When I successfully run `poll wake --wait; touch up; poll wake --wait; poll health; poll stop`
    Then `ls inbox/done | wc -l` prints "30"
    And the file "alerts" is one line

    Examples:
      | code |
      | 1    |
      | 75   |

  Scenario: The job recovers by itself, and no item has failed
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --retry-delay 100ms --attempts 20 -- work`
    And wait until `poll health` exits 2
    When a file "up" arrives
    Then wait until `ls inbox/done | wc -l` prints "30"
    And wait until `poll health` exits 0

  Scenario: Thirty bad files do not keep a good arrival waiting
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --retry-delay 1h -- work`
    And wait until `poll health` exits 2
    When a file "inbox/good" arrives
    Then wait until the file "inbox/done/good" exists

  Scenario: With --once an outage exits 1 and leaves the rest, also at the next run
    Then `poll start --once --dir inbox --settle 0 --retry-delay 0 --attempts 1 -- work` exits 1
    And `poll start --once --dir inbox --settle 0 --retry-delay 1h --attempts 1 -- work` exits 1
    And `ls inbox/failed | wc -l` prints "10"
    And `ls -p inbox | grep -c '^[0-9]'` prints "18"

  Scenario Outline: Every item runs with <what>
    Then `CODE=<code> poll start --once --dir inbox --settle 0 --attempts 1 <flags> -- work` exits 1
    And `ls inbox/failed | wc -l` prints "30"

    Examples:
      | what          | code | flags                 |
      | exit 65       | 65   |                       |
      | the threshold off | 1 | --failure-threshold 0 |
