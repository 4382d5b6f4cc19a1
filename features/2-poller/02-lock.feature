Feature: The lock is the only proof of life
  Files can be stale or forged. poll asks the kernel who holds the lock, and believes nothing else.

  Background:
    Given a poll.toml whose job runs `echo $$ > command.pid; wait-for go` on each file in "inbox"

  Scenario: A forged heartbeat does not make a dead poller look alive
    Given I successfully run `poll start --daemon`
    And I send SIGKILL to the poller
    And the pidfile names a bystander
    And a heartbeat that says pid ${BYSTANDER} has just finished a cycle of 77 items
    Then `poll status` exits 1
    And stdout contains "poller:     not running"
    And the JSON from `poll status --format json` includes {"running": false, "pid": null, "stalePidfile": true}
    And `poll health` exits 2
    And `poll stop` exits 1
    And the bystander is unharmed

  Scenario: Another process's heartbeat is not taken for the running poller's
    Given I successfully run `poll start --daemon`
    And I send SIGSTOP to the poller
    And a heartbeat that says pid 1 has just finished a cycle of 77 items
    Then `poll status` exits 0
    And stdout contains "running (pid ${PID})"
    And stdout contains "last cycle: no cycle recorded yet"

  Scenario: The heartbeat of an earlier run with the same pid is not taken for this run's
    Given I successfully run `poll start --daemon`
    And I send SIGSTOP to the poller
    And a file ".poll/poll-status.json" with:
      """
      {"pid": ${PID}, "startedAt": "2020-01-01T00:00:00Z", "lastCycleAt": "2020-01-01T00:01:00Z", "intervalSeconds": 60,
       "lastCycle": {"itemsSeen": 77, "spawns": 0, "commentsForwarded": 0, "closures": 0, "failures": 0, "errors": 0, "interrupted": false}}
      """
    Then `poll status` prints "last cycle: no cycle recorded yet"

  Scenario: The pid that is shown comes from the kernel
    Given I successfully run `poll start --daemon`
    And I send SIGSTOP to the poller
    And the pidfile names a bystander
    Then the JSON from `poll status --format json` includes {"running": true, "pid": ${PID}, "recordedPid": ${BYSTANDER}}

  Scenario: Scripts can test the lock with flock
    Given I successfully run `poll start --daemon`
    Then `flock -n .poll/poll.pid true` exits 1
    When I send SIGKILL to the poller
    Then `flock -n .poll/poll.pid true` exits 0

  Scenario: A deleted pidfile is put back
    Given I successfully run `poll start --daemon`
    When someone deletes the pidfile
    Then wait until the file ".poll/poll.pid" is "${PID}"
    And the poller holds a lock on the pidfile
    And `poll stop` succeeds

  Scenario: A poller whose root has been deleted says so and stops
    Given I run `poll start` in the background
    And the poller has finished a cycle
    When I successfully run `mv .poll doomed && rm -r doomed`
    Then the background command ends
    And the output matches "\.poll.*(deleted|removed|gone)"
    And the directory ".poll" does not exist

  Scenario: Pollers with different roots run side by side
    Given I successfully run `poll start --daemon`
    And a directory "other"
    When I successfully run `poll start --daemon --state-root second --dir other -- true`
    And I successfully run `poll stop --state-root second`
    Then the poller is still running

  @root
  Scenario: Another user gets the right answer
    Given I successfully run `poll start --daemon`
    When I run `poll status` without privileges
    Then the exit code is 0
    And stdout contains "running (pid ${PID})"
    When I send SIGKILL to the poller
    And I run `poll status` without privileges
    Then the exit code is 1

  @root
  Scenario: Restart refuses another user's poller
    Given I successfully run `chmod 777 . inbox`
    And I run `poll start --daemon` without privileges
    And the poller is running
    Then `poll restart` exits 1
    And stderr contains "user"
    And the poller is still running

  Scenario: Status does not guess about a root that it cannot read
    Given I successfully run `poll start --daemon && chmod 0 .poll`
    When I run `poll status` without privileges
    Then the exit code is 4
    When I run `poll health` without privileges
    Then the exit code is 3

  Scenario: A command that outlives the poller does not hold the lock
    Given a file "inbox/a"
    And I successfully run `poll start --daemon`
    And wait until the file "command.pid" is one line
    Then `ls -l /proc/$(cat command.pid)/fd` succeeds
    And stdout does not contain ".poll"
    When I send SIGKILL to the poller
    Then `poll status` exits 1
    And `flock -n .poll/poll.pid true` succeeds

  Rule: start and stop remove a stale pidfile; status only reports it
    Background:
      Given I successfully run `poll start --daemon`
      And I send SIGKILL to the poller

    Scenario: A daemon logs that it removed a stale pidfile
      When I successfully run `poll start --daemon`
      Then wait until the file ".poll/logs/poller.out" contains "removed a stale pidfile" once

    Scenario: A foreground start logs that it removed a stale pidfile
      Then `poll start --once` prints "removed a stale pidfile"
      When I successfully run `poll start --once`
      Then stdout does not contain "stale"

    Scenario: Stop removes a stale pidfile
      Then `poll status` exits 1
      And the file ".poll/poll.pid" exists
      And `poll stop` exits 1
      And there is no pidfile

  Rule: Odd things in place of the pidfile or heartbeat harm nothing
    Scenario Outline: <thing> in place of <file>
      Given a directory ".poll"
      And a file "precious" with "keep me"
      And I successfully run `cd .poll && <make> <file>`
      Then `poll status` exits 1
      And stdout contains "no cycle recorded yet"
      And `poll health` exits 2
      And `poll stop` exits 1
      When I run `poll start --once`
      Then the command was not killed by a signal
      And stderr does not contain "panicked"
      And the file "precious" is "keep me"

      Examples:
        | thing       | make              | file             |
        | A FIFO      | mkfifo            | poll.pid         |
        | A FIFO      | mkfifo            | poll-status.json |
        | A symlink   | ln -s ../precious | poll.pid         |
        | A symlink   | ln -s ../precious | poll-status.json |
        | A huge file | truncate -s 64G   | poll.pid         |
        | A huge file | truncate -s 64G   | poll-status.json |
        | Rubbish     | echo '{"pid' >    | poll.pid         |
        | Rubbish     | echo '{"pid' >    | poll-status.json |
