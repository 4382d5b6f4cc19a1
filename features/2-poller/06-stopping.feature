Feature: Stopping between items
  A stop lets the running item finish and starts no other. Only --force, or a second Ctrl-C, cuts
  an item short. Here the command works on "first" until the file "go" appears.

  Background:
    Given a program "work" with:
      """
      #!/bin/sh
      echo "$POLL_NAME $POLL_ATTEMPT" >> begun
      wait-for go &
      echo $! > child.pid
      wait
      echo "$POLL_NAME" >> finished
      """
    And a poll.toml whose job runs `exec work` on each file in "inbox"
    And I successfully run `echo x > inbox/first; touch -d '1 minute ago' inbox/first; echo x > inbox/second`

  Rule: A daemon
    Background:
      Given I successfully run `poll start --daemon`
      And wait until the file "child.pid" is one line

    Scenario: Stop waits for the running item and starts no other
      When I run `poll stop` in the background
      And the poller has noticed that it must stop
      Then the background command is still running
      When a file "go" arrives
      Then the background command exits 0
      And the poller has gone
      And the file "finished" is "first"
      And the file "begun" is one line
      And the JSON in ".poll/poll-status.json" at "lastCycle.interrupted" is true
      And there is no pidfile

    Scenario: A clean stop repeats nothing and loses nothing
      When I send SIGTERM to the poller
      And the poller has noticed that it must stop
      And a file "go" arrives
      And wait until the poller has gone
      And I successfully run `poll start --once`
      Then the file "begun" is "first 1\nsecond 1"

    Scenario: Stop gives up at its timeout, and repeating it never forces
      Then `poll stop --timeout 200ms` exits 1
      And `poll stop --timeout 200ms` exits 1
      And `poll stop --timeout 200ms` exits 1
      And the poller is still running
      And the process whose pid is in "child.pid" is running
      When a file "go" arrives
      Then wait until the poller has gone
      And the file "finished" is "first"

    Scenario: Stop --force ends the command's whole group, and the attempt is not counted
      Then `poll stop --force` succeeds
      And the poller has gone
      And wait until no process is left
      And the file "finished" does not exist
      When a file "go" arrives
      And I successfully run `poll start --once`
      Then the file "begun" contains "first 1" 2 times

    Scenario: Restart waits for the running item, and names it
      Given the environment variable OLD is "${PID}"
      When I run `poll restart` in the background
      Then wait until the background output contains "first"
      When a file "go" arrives
      Then the background command exits 0
      And wait until the file "finished" is "first\nsecond"
      And the file ".poll/poll.pid" does not contain "${OLD}"

    Scenario: Restart checks its arguments before it stops anything
      Then `poll restart --dir inbox --interval soon -- true` exits 2
      When a file "go" arrives
      Then wait until the file "finished" is "first\nsecond"
      And the poller is still running

  Rule: In a terminal
    Background:
      Given I type `poll start` in a terminal
      And wait until the file "child.pid" is one line

    Scenario: Ctrl-C does not reach the command
      When I press Ctrl-C
      And the poller has noticed that it must stop
      And a file "go" arrives
      Then the prompt returns
      And the exit code is 0
      And the file "finished" is "first"
      And the file "begun" is one line

    Scenario: A second Ctrl-C ends the command
      When I press Ctrl-C
      And the poller has noticed that it must stop
      And I press Ctrl-C
      Then the prompt returns
      And wait until the process whose pid is in "child.pid" has gone
      And the file "finished" does not exist

    Scenario: Closing the terminal stops the poller, between items
      When the terminal hangs up
      And the poller has noticed that it must stop
      And a file "go" arrives
      Then wait until the poller has gone
      And the file "finished" is "first"

    Scenario: Restart refuses a foreground poller
      Then `poll restart` exits 1
      And stderr contains "foreground"
      And the poller is still running

  Rule: A command that will not stop
    Scenario: Stop --force follows TERM with KILL
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'trap "" TERM; exec work'`
      And wait until the file "child.pid" is one line
      Then `poll stop --force` succeeds
      And wait until no process is left
