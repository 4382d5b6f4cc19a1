Feature: The log and the event log
  The log is for people and the event log is for programs. Neither is allowed to block the work.

  Background:
    Given a poll.toml whose job runs `echo said; echo warned >&2` on each file in "inbox"

  Scenario: In the foreground the log is stdout, in UTC, with a command's lines labelled
    Given a file "inbox/memo"
    And the environment variable TZ is "XYZ-9"
    When I successfully run `date -u +%FT%H > hours; poll start --once > out; date -u +%FT%H >> hours`
    Then stderr is empty
    And the file "out" matches "^\d{4}-\d\d-\d\dT[\d:.]+Z .*notes.*memo.*said$"
    And the file "out" matches "^\d{4}-\d\d-\d\dT[\d:.]+Z .*notes.*memo.*warned$"
    And `grep -vFf hours out` exits 1

  Scenario: An idle poller logs nothing
    Given I successfully run `poll start --daemon`
    And a file "inbox/first" arrives
    And I successfully run `poll wake --wait`
    And wait until the file ".poll/logs/poller.out" matches "first.*done|done.*first"
    And I save the output of `wc -l < .poll/logs/poller.out` as LINES
    When I successfully run `poll wake --wait && poll wake --wait && poll wake --wait`
    Then the file ".poll/logs/poller.out" has ${LINES} lines

  Scenario: Control characters do not reach the log
    Given a file "inbox/a"
    When I successfully run `poll start --once --dir inbox --settle 0 --shell 'printf "red\033[31m\n"'`
    Then stdout contains "[31m"
    And stdout matches "\A[^\x1b]*\z"

  Scenario: A full disk under the log is a warning, and the work goes on
    Given I successfully run `poll start --daemon --logfile /dev/full`
    When a file "inbox/a" arrives
    Then wait until the file "inbox/done/a" exists
    And wait until `poll health` exits 1

  Scenario: A log reader that has stalled does not stop the work
    Given a file "inbox/a"
    And a file "inbox/b"
    When I run `poll start --dir inbox --settle 0 --shell 'seq -f %0200g 2000' | sleep 600` in the background
    Then wait until the directory "inbox/done" holds exactly "a, b"
    And wait until the JSON in ".poll/logs/events.jsonl" has 2 entries with {"event": "item.done"}
    And wait until `poll health` prints "the log cannot be written: its reader has stalled"
    And `poll stop` succeeds

  Scenario: A slow log reader loses no line
    The reader takes over 3 s for what is still buffered when the poller wants to exit.

    Given a file "inbox/a"
    And a program "read-slowly" with:
      """
      #!/bin/sh
      while [ "$(head -c 32768 | tee -a log | wc -c)" -gt 0 ]; do sleep 0.4; done
      """
    When I successfully run `poll start --once --dir inbox --settle 0 --shell 'seq -f %0200g 1500' | read-slowly`
    Then `sed -n 's/.* | 0*//p' log > actual; seq 1500 | cmp - actual` succeeds

  Scenario: SIGHUP reopens the log and the event log
    Given I successfully run `poll start --daemon`
    When I successfully run `mv .poll/logs rotated && mkdir .poll/logs`
    And I send SIGHUP to the poller
    And wait until the file ".poll/logs/poller.out" exists
    And a file "inbox/later" arrives
    Then wait until the file ".poll/logs/poller.out" contains "later"
    And wait until the file ".poll/logs/events.jsonl" contains "later"

  Scenario: The event log records a daemon's start, work and stop
    Given a file "inbox/a"
    When I successfully run `poll start --daemon && poll wake --wait && poll stop`
    Then the JSON in ".poll/logs/events.jsonl" has 1 entry with {"event": "poller.started", "daemon": true, "logfile": ".poll/logs/poller.out"}
    And the JSON in ".poll/logs/events.jsonl" has an entry with {"event": "poll.cycle"}
    And the JSON in ".poll/logs/events.jsonl" has 1 entry with {"event": "item.done"}
    And `tail -n 1 .poll/logs/events.jsonl` prints "poller.stopped"
    And `grep -vE '"ts": ?"[-0-9]{10}T[0-9:.]+Z"' .poll/logs/events.jsonl` exits 1

  Scenario: The event log tells a foreground start from a daemon
    When I successfully run `poll start --once`
    Then the JSON in ".poll/logs/events.jsonl" has 1 entry with {"event": "poller.started", "daemon": false}

  Scenario: A refused start is an event
    Given I successfully run `poll start --daemon`
    When I run `poll start --daemon`
    Then the JSON in ".poll/logs/events.jsonl" has 1 entry with {"event": "poller.blocked"}

  Scenario: Retries and failures are events
    Given a file "inbox/a"
    When I successfully run `poll start --daemon --dir inbox --settle 0 --attempts 3 --retry-delay 10ms -- false`
    Then wait until the JSON in ".poll/logs/events.jsonl" has 1 entry with {"event": "item.failed"}
    And the JSON in ".poll/logs/events.jsonl" has 2 entries with {"event": "item.retry"}

  Scenario: A source error is an event
    Then `poll start --once --list-command 'exit 3' -- true` exits 1
    And the JSON in ".poll/logs/events.jsonl" has 1 entry with {"event": "source.error"}

  Scenario: The event log can be turned off
    Given a file "poll.toml" with:
      """
      event-log = false

      [[job]]
      name = "tick"
      run = ["true"]
      """
    When I successfully run `poll start --once`
    Then the file ".poll/logs/events.jsonl" does not exist
