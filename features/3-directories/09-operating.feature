Feature: Asking why a file is still there, and doing something about it

  Background:
    Given a poll.toml whose job runs `echo "$POLL_NAME" >> ran; case $POLL_NAME in bad*) [ -e fixed ] || { echo no good; exit 65; };; later) exit 75;; slow) wait-for go;; esac` on each file in "inbox"

  Scenario: Items shows every state
    Given I successfully run `for name in good bad later .hidden; do echo x > inbox/$name; done; poll start --daemon; poll wake --wait`
    And a file "inbox/slow" arrives
    And wait until the file "ran" contains "slow"
    And a file "inbox/next" arrives
    When I successfully run `poll items --format json`
    Then the JSON has an entry with {"job": "notes", "name": "good", "state": "done", "attempts": 1, "reason": null, "path": "${ROOT}/inbox/done/good"}
    And the JSON has an entry with {"name": "bad", "state": "failed", "reason": "exit 65: no good", "path": "${ROOT}/inbox/failed/bad"}
    And the JSON has an entry with {"name": "later", "state": "retrying", "attempts": 0, "reason": "exit 75"}
    And the JSON has an entry with {"name": "slow", "state": "running"}
    And the JSON has an entry with {"name": "next", "state": "waiting", "reason": "waiting for its turn"}
    And the JSON has an entry with {"name": ".hidden", "state": "skipped"}
    When I successfully run `poll items --state failed`
    Then stdout has 2 lines
    And `poll items bad` prints "| no good"
    And `poll items unheard-of` exits 1

  Scenario: Items leaves out sidecars, and names a missing one while the file settles
    Given I successfully run `echo x > inbox/a; echo x > inbox/b; echo x > inbox/b.ok`
    And I successfully run `poll start --daemon --dir inbox --settle 1h --sidecar '{/}.ok' -- true`
    Then the JSON from `poll items --format json` has 2 entries with {"state": "waiting"}
    And stdout does not contain "b.ok"
    And `poll items a` prints "waiting for its sidecar a.ok"

  Scenario: Items works before any poller has run, and creates nothing
    Given a file "inbox/a"
    Then `poll items` prints "no poller is running"
    And the directory ".poll" does not exist
    And the directory "inbox" holds exactly "a"

  Scenario: Wake --wait returns when the cycle's work is done
    Given I successfully run `poll start --daemon; echo x > inbox/slow; wait-for ran`
    When I run `poll wake --wait && ls inbox/done` in the background
    And a file "go" arrives
    Then the background command exits 0
    And stdout contains "slow"

  Scenario: Reload lets the running file finish under the old command
    Given I successfully run `poll start --daemon; echo x > inbox/slow; wait-for ran`
    And a poll.toml whose job runs `echo "new $POLL_NAME" >> ran` on each file in "inbox"
    When I successfully run `poll reload; echo x > inbox/next; touch go`
    Then wait until the directory "inbox/done" holds exactly "slow, next"
    And the file "ran" is "slow\nnew next"

  Scenario: Restart --force repeats the running file at no cost
    Given I successfully run `poll start --daemon; echo x > inbox/slow; wait-for ran`
    When I successfully run `poll restart --force; touch go`
    Then wait until the JSON from `poll items --format json` has an entry with {"state": "done", "attempts": 1}
    And the file "ran" is "slow\nslow"

  Scenario: Idleness is not reset by a restart, only by a finished file
    Given I successfully run `poll start --daemon`
    And wait until `poll health --max-idle 2s` exits 2
    When I successfully run `poll restart`
    Then `poll health --max-idle 2s` exits 2
    When a file "inbox/a" arrives
    Then wait until `poll health --max-idle 2s` exits 0
    And `poll status` prints "last done"

  Scenario: A dry run says what it would run and what it would leave
    Given I successfully run `echo x > 'inbox/a b'; echo x > inbox/c.part`
    When I successfully run `poll start --dry-run --dir inbox -- cp {} {out}`
    Then stdout contains "would run: cp '${ROOT}/inbox/a b' OUT"
    And stdout contains "would leave c.part"
    And the directory "inbox" holds exactly "a b, c.part"

  Scenario: --once on a terminal shows progress
    Given I successfully run `echo x > inbox/first; touch -d yesterday inbox/first; echo x > inbox/slow`
    When I type `poll start --once` in a terminal
    Then wait until the screen contains "1/2 slow"
    When a file "go" arrives
    Then the prompt returns
    And the exit code is 0

  Scenario: --once on a terminal shows that a file is settling
    Given a file "inbox/a"
    When I type `poll start --once --dir inbox --settle 1h -- true` in a terminal
    Then wait until the screen contains "0/1 1 settling"

  Rule: Failed files wait for `poll retry`
    Background:
      Given I successfully run `echo x > inbox/bad1; echo x > inbox/bad2; poll start --daemon; poll wake --wait`

    Scenario: Retry reaches a running poller, and clears the warning
      Then `poll health` exits 1
      When I successfully run `touch fixed; poll retry bad1`
      Then wait until the directory "inbox/done" holds exactly "bad1"
      When I successfully run `poll retry --all`
      Then wait until `poll health` exits 0
      And wait until the directory "inbox/done" holds exactly "bad1, bad2"

    Scenario: Retry works with no poller, and takes a path
      When I successfully run `poll stop; touch fixed; poll retry inbox/failed/bad2; poll start --once`
      Then the directory "inbox/done" holds exactly "bad2"

    Scenario: One wrong name retries nothing
      Then `poll retry bad1 typo` exits 1
      And stderr contains "typo"
      And the JSON from `poll items --format json` has 2 entries with {"state": "failed"}

    Scenario: A file that is moved back manually and fails again is one failure, not two
      When I successfully run `mv inbox/failed/bad1 inbox`
      And wait until the file ".poll/logs/poller.out" contains "bad1: failed" 2 times
      And I successfully run `poll wake --wait; touch fixed; poll retry --all`
      Then wait until the directory "inbox/done" holds exactly "bad1, bad2"
      And I successfully run `poll wake --wait`
      And `poll health` exits 0
