Feature: poll status
  Each shape of the output is a pair of snapshots in tests/snapshots, one text and one JSON.

  Background:
    Given a poll.toml whose job runs `case $POLL_NAME in bad) exit 65;; flaky) exit 1;; slow) touch begun; wait-for go;; esac` on each file in "inbox"

  Scenario: poll status reports a running poller, its pid and its last cycle
    Given a file "inbox/a"
    And I successfully run `poll start --daemon`
    And the poller has finished a cycle
    Then `poll status` exits 0
    And stdout contains "poller:     running (pid ${PID})"
    And stdout matches "^last cycle: \d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ \(.+\) — \d+ item\(s\), \d+ spawn"
    And the poller holds a lock on the pidfile
    And the JSON from `poll status --format json` includes {"running": true, "pid": ${PID}, "stalePidfile": false}

  Scenario: Status of an idle poller
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    Then status exits 0 and matches the snapshot "running"

  Scenario: Status where no poller has ever run
    Then status exits 1 and matches the snapshot "never-started"
    And the directory ".poll" does not exist

  Scenario: Status after a clean stop
    Given a file "inbox/a"
    And I successfully run `poll start --once`
    Then status exits 1 and matches the snapshot "stopped"

  Scenario: Status after a crash
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    And I send SIGKILL to the poller
    Then wait until `poll status` prints "(stale — pid ${PID} is not running)"
    And stdout contains ", before it stopped"
    And status exits 1 and matches the snapshot "stale"

  Scenario: Status when the stale pid belongs to another process
    Given the pidfile names a bystander
    And wait until a process named "tail" is running
    Then status exits 1 and matches the snapshot "reused-pid"
    And `poll status` prints "stale"
    And stdout does not contain "is not running"

  Scenario: Status of a poller without a heartbeat
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    And I send SIGSTOP to the poller
    And I successfully run `rm .poll/poll-status.json`
    Then status exits 0 and matches the snapshot "no-heartbeat"

  Scenario: Status of a foreground poller
    Given I run `poll start` in the background
    And the poller has finished a cycle
    Then status exits 0 and matches the snapshot "foreground"

  Scenario: Status of a poller in the middle of an item
    Given a file "inbox/slow"
    And I successfully run `poll start --daemon`
    And wait until `poll status` prints "slow"
    Then status exits 0 and matches the snapshot "busy"

  Scenario: Status with a failed item
    Given a file "inbox/bad"
    And `poll start --once` exits 1
    Then status exits 1 and matches the snapshot "failed-item"

  Scenario: Status with an item that is retrying
    Given a file "inbox/flaky"
    And `poll start --once` exits 1
    Then status exits 1 and matches the snapshot "retrying"

  Scenario: Status with a file that is still settling
    Given a file "inbox/a"
    And I successfully run `poll start --daemon --dir inbox --settle 1h -- true`
    And the poller has finished a cycle
    Then status exits 0 and matches the snapshot "settling"

  Scenario: Status with a failing source
    Given I successfully run `poll start --daemon --list-command 'echo unreachable >&2; exit 3' -- true`
    And the poller has finished a cycle
    Then status exits 0 and matches the snapshot "source-error"

  Scenario: Status of a job that waits for its schedule
    Given I successfully run `poll start --daemon --cron @yearly -- true`
    Then wait until `poll status` prints "next run"
    And status exits 0 and matches the snapshot "cron"

  Scenario: Status counts comments only when a job reads GitHub
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    And I send SIGSTOP to the poller
    And a heartbeat that says pid ${PID} has just finished a cycle of 1 items
    When I successfully run `sed -i 's/"source":"dir"/"source":"github"/' .poll/poll-status.json`
    Then `poll status` prints " — 1 item(s), 1 spawn, 0 comment(s) forwarded"
    And status exits 0 and matches the snapshot "github"

  Scenario: Status when the stale pidfile holds no pid
    Given a file ".poll/poll.pid" with "garbage"
    Then status exits 1 and matches the snapshot "no-pid"

  Scenario: Status of a poller that is stopping
    Given a file "inbox/slow"
    And I successfully run `poll start --daemon`
    And wait until the file "begun" exists
    When I send SIGTERM to the poller
    And the poller has noticed that it must stop
    Then status exits 0 and matches the snapshot "stopping"

  Scenario: Status after a crash in the middle of an item
    Given a file "inbox/slow"
    And I successfully run `poll start --daemon`
    And wait until `poll status` prints "slow"
    When I send SIGKILL to the poller
    Then status exits 1 and matches the snapshot "interrupted"

  @root @namespace @needs-unshare
  Scenario: Status from a container that cannot see the poller's pid
    Given I successfully run `poll start --daemon`
    And I save the output of `readlink -f "$(command -v poll)"` as REAL_POLL
    And a program "poll" with:
      """
      #!/bin/sh
      exec unshare --pid --fork --mount-proc "$REAL_POLL" "$@"
      """
    Then status exits 0 and matches the snapshot "other-namespace"
    And `poll stop` exits 1
    And the poller is still running

  Scenario: Status escapes control characters in an item's name
    Given I successfully run `echo x > "inbox/$(printf 'a\033[2Jb')"`
    And I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'wait-for go'`
    Then wait until `poll status` prints "[2Jb"
    And stdout matches "\A[^\x1b]*\z"

  Scenario: Status and health never open the ledger
    Given I successfully run `poll start --once`
    And a file ".poll/ledger.db" that hangs whoever opens it
    Then `poll status` prints "notes"
    And `poll health` exits 2

  Scenario: Status is quiet about a closed stdout
    When I run `mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; poll status >&4`
    Then stderr is empty

  Scenario: One line is a whole keep-alive
    When I successfully run `poll status || poll start --daemon`
    And I successfully run `poll status || poll start --daemon`
    Then stdout does not contain "poller started"
    And exactly one instance is running
