Feature: The heartbeat and health
  The heartbeat says what the poller last did. poll health turns that into one line and an exit
  code for a monitor: 0 ok, 1 warning, 2 critical.

  Background:
    Given a poll.toml whose job runs `[ "$POLL_NAME" != bad ] || exit 65` on each file in "inbox"

  Scenario: The heartbeat counts the last cycle, and outlives the poller
    Given I successfully run `for name in a b bad; do echo x > inbox/$name; done`
    When I run `poll start --once`
    Then the JSON in ".poll/poll-status.json" includes:
      """
      {"intervalSeconds": 60,
       "lastCycle": {"itemsSeen": 3, "spawns": 3, "commentsForwarded": 0, "closures": 0,
                     "failures": 1, "errors": 0, "interrupted": false}}
      """
    And the file ".poll/poll-status.json" matches ""startedAt": ?"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ""
    And the file ".poll/poll-status.json" matches ""lastCycleAt": ?"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ""

  Scenario: The last cycle is the sum over all jobs
    Given a file "poll.toml" with:
      """
      [[job]]
      name = "left"
      list-command = "seq 2"
      run = ["true"]

      [[job]]
      name = "right"
      list-command = "seq 3"
      run = ["true"]
      """
    When I successfully run `poll start --once`
    Then the JSON in ".poll/poll-status.json" at "lastCycle" is {"itemsSeen": 5, "spawns": 5}
    And status exits 1 and matches the snapshot "two-jobs"

  Scenario: The heartbeat is replaced after a cycle, never rewritten in place
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    And I successfully run `ln .poll/poll-status.json held && cp held copy`
    When a file "inbox/bad" arrives
    Then wait until `cmp -s copy .poll/poll-status.json` exits 1
    And `cmp held copy` succeeds

  @slow
  Scenario: An idle poller replaces its heartbeat once a minute
    Otherwise a poller with nothing to do could not be told from a frozen one.

    Given I successfully run `poll start --daemon --interval 1h -- sh -c 'echo >> ticks'`
    And the poller has finished a cycle
    And I successfully run `touch -d '+30 seconds' later`
    Then wait until `test .poll/poll-status.json -nt later` succeeds
    And the file "ticks" is one line

  Scenario: A heartbeat that cannot be written costs one warning and no work
    Given a directory "beat"
    And I successfully run `poll start --daemon --status-file beat/status.json`
    When I successfully run `mv beat elsewhere && touch beat`
    And a file "inbox/a" arrives
    And I successfully run `poll wake --wait && poll wake --wait`
    Then wait until the file "inbox/done/a" exists
    And `poll health --status-file beat/status.json` exits 1
    When I successfully run `poll stop`
    Then the file ".poll/logs/poller.out" contains "beat/status.json" once

  Scenario: A working poller is healthy
    Given I successfully run `poll start --daemon`
    Then `poll health` exits 0
    And stdout is one line

  Scenario: No poller is critical
    Then `poll health` exits 2
    And stdout contains "not running"
    And stdout is one line

  Scenario: A frozen poller is running, but critical
    Given I successfully run `poll start --daemon`
    When I send SIGSTOP to the poller
    Then `poll status` exits 0
    And `poll health` exits 2
    When I send SIGCONT to the poller
    Then wait until `poll health` exits 0

  Scenario: A poller that has been silent for three minutes is critical
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    And a program "age-heartbeat" with:
      """
      #!/bin/sh
      past=$(date -d "$1" +%FT%TZ)
      sed -i "s/\"writtenAt\":\"[^\"]*/\"writtenAt\":\"$past/" .poll/poll-status.json
      touch -d "$past" .poll/poll.pid
      """
    Then wait until `age-heartbeat '200 seconds ago' && poll health` exits 2
    And stdout contains "no heartbeat for 3m"
    And `age-heartbeat '2 minutes ago' && poll health` exits 0

  Scenario: An item that has been running for over an hour is a warning
    Given a file "inbox/slow"
    And I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'wait-for go'`
    And wait until `poll status` prints "on slow"
    And I save the output of `date -d '61 minutes ago' +%FT%TZ` as LONG_AGO
    Then wait until `sed -i 's/"since":"[^"]*/"since":"${LONG_AGO}/' .poll/poll-status.json && poll health` exits 1
    And stdout contains "slow has been running"

  Scenario: An item that has been deferred for over an hour is a warning
    Given a file "inbox/shy"
    And I successfully run `poll start --daemon --dir inbox --settle 0 --retry-delay 1h --shell 'exit 75'; poll wake --wait`
    And I save the output of `date -d '61 minutes ago' +%FT%TZ` as LONG_AGO
    Then `poll health` exits 0
    And wait until `sed -i 's/"since":"[^"]*/"since":"${LONG_AGO}/' .poll/poll-status.json && poll health` exits 1
    And stdout contains "shy has been deferred"

  Scenario: A failed item is a warning
    Given a file "inbox/bad"
    When I successfully run `poll start --daemon`
    Then wait until `poll health` exits 1
    And stdout contains "failed"

  Scenario: A failing source is critical until it recovers
    Given I successfully run `poll start --daemon`
    When I successfully run `mv inbox away && poll wake`
    Then wait until `poll health` exits 2
    And I successfully run `poll wake --wait; poll wake --wait`
    And `poll status` prints "inbox"
    And the JSON in ".poll/poll-status.json" at "lastCycle.errors" is 1
    When I successfully run `mv away inbox && poll wake`
    Then wait until `poll health` exits 0

  Scenario: Doing nothing for longer than --max-idle is critical
    Given I successfully run `poll start --daemon`
    Then wait until `poll health --max-idle 1s` exits 2
    And `poll health --max-idle 1h` exits 0
