Feature: Several items in one run
  With --batch the command gets up to N items, as from xargs. It records each run in "ran", and exits
  with $CODE, if that is set, on reaching the item "3".

  Background:
    Given I successfully run `mkdir inbox; for n in 1 2 3 4 5; do echo $n > inbox/$n; touch -d @$n inbox/$n; done`
    And a program "work" with:
      """
      #!/bin/sh
      echo $(basename -a "$@") >> ran
      for item; do
        cp "$item" "$POLL_OUT/${item##*/}.copy"
        [ "${item##*/}" != 3 ] || [ -z "$CODE" ] || exit "$CODE"
      done
      """

  Scenario: Batches are full, oldest first, and a short one does not wait
    When I successfully run `poll start --once --dir inbox --settle 0 --batch 2 -- work`
    Then the file "ran" is "1 2\n3 4\n5"
    And the directory "inbox/done" holds exactly "1, 2, 3, 4, 5, 1.copy, 2.copy, 3.copy, 4.copy, 5.copy"
    And the JSON in ".poll/poll-status.json" at "lastCycle" is {"itemsSeen": 5, "spawns": 3}

  Scenario: An argument with a placeholder is repeated for each item
    When I successfully run `poll start --once --list-command 'echo a/b; echo c' --batch 9 -- echo first --in={/} last`
    Then stdout contains "batch of 2 | first --in=b --in=c last"

  Scenario: The per-item variables are unset, even if the poller inherited them
    When I successfully run `POLL_ID=x poll start --once --list-command 'echo a' --batch 2 --shell 'env > env.txt'`
    Then `grep -o '^POLL_[A-Z]*' env.txt | sort | xargs` prints "POLL_JOB POLL_OUT\n"
    And the file "env.txt" does not contain "POLL_ID"

  Scenario: JSON arrives on stdin, a line for each item
    Given a file "listing" with "{"id": 1}\n{"id": 2}\n"
    When I successfully run `poll start --once --list-command 'cat listing' --key id --batch 9 --shell 'cat > got'`
    Then `cmp listing got` succeeds

  Scenario Outline: A batch that exits <code> is split until the failing item runs alone, at no cost to the others
    Then `CODE=<code> poll start --once --dir inbox --settle 0 --batch 4 --attempts 1 --output-dir out -- work` exits 1
    And the file "ran" matches "\A1 2 3 4\n1 2\n3 4\n3\n"
    And the directory "inbox/failed" holds exactly "3"
    And the directory "out" holds exactly "1.copy, 2.copy, 4.copy, 5.copy"
    And the JSON from `poll items --format json` has 4 entries with {"state": "done", "attempts": 1}

    Examples:
      | code |
      | 1    |
      | 65   |

  Scenario: A batch that exits 75 is deferred whole, at no cost in attempts
    When I successfully run `CODE=75 poll start --daemon --dir inbox --settle 0 --batch 4 --retry-delay 100ms --output-dir out -- work`
    Then wait until I successfully run `test $(grep -c '^1 2 3 4$' ran) -ge 2`
    And the file "ran" does not contain "1 2\n"
    And the JSON from `poll items --format json` has an entry with {"name": "3", "attempts": 0}

  Scenario: A batch stays within the kernel's limit on arguments
    When I successfully run `poll start --once --list-command 'seq -f %030000.0f 300' --batch 300 --logfile log --shell 'echo $# >> ran'`
    Then `awk '{ sum += $1 } END { print sum " in " (NR > 1 ? "several" : "one") }' ran` prints "300 in several"
    And the JSON in ".poll/poll-status.json" at "lastCycle.failures" is 0

  Scenario: Stop lets the running batch finish, and starts no other
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --batch 2 --shell 'touch began; wait-for go'`
    And wait until the file "began" exists
    When I run `poll stop` in the background
    And the poller has noticed that it must stop
    And a file "go"
    Then the background command exits 0
    And the directory "inbox/done" holds exactly "1, 2"
