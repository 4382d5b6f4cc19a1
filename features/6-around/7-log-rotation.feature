Feature: The logs in the state root rotate, and are private
  Each keeps three old files of log-max-size. A path given with --logfile is the operator's.

  Background:
    Given a poll.toml whose job runs `seq -f 'line %g' "$(cat "$1")"` on each file in "inbox"
    And a program "deliver" with:
      """
      #!/bin/sh
      echo "$2" > incoming
      mv incoming "inbox/$1"
      """

  Scenario: Rotation loses no line, and `logs` reads across the files
    Given I successfully run `deliver a 3000; poll start --daemon --log-max-size 50KiB`
    When I successfully run `poll wake --wait && poll stop`
    Then the file ".poll/logs/poller.out.2" exists
    And `find .poll/logs -size +51200c` succeeds
    And stdout is empty
    And `poll logs -n 10000 | sed -n 's/.* | line //p' > actual; seq 3000 | cmp - actual` succeeds

  Scenario: The default limit is 10 MiB and three old files
    Given I successfully run `mkdir -p .poll/logs && cd .poll/logs && truncate -s 10M poller.out`
    And I successfully run `cd .poll/logs && for n in 1 2 3; do echo "old $n" > poller.out.$n; done`
    When I successfully run `poll start --daemon`
    Then the directory ".poll/logs" holds exactly "events.jsonl, poller.out, poller.out.1, poller.out.2, poller.out.3"
    And the file ".poll/logs/poller.out.3" is "old 2"
    And the file ".poll/logs/poller.out" matches "\A\S+ poller started"

  Scenario: The event log rotates too, also in the foreground
    When I successfully run `poll start --once --log-max-size 4KiB --list-command 'seq 60' --batch 60 -- true`
    Then the file ".poll/logs/events.jsonl.1" exists
    And the JSON from `poll logs --events -n 1000` has 60 entries with {"event": "item.done"}

  Scenario: A daemon's stdout and stderr follow the rotation
    Given I successfully run `deliver a 1000; poll start --daemon --log-max-size 10KiB`
    And the daemon is running
    Then wait until `poll logs` prints "a: done"
    And the file ".poll/logs/poller.out.1" exists
    And `cd /proc/${PID}/fd && test 1 -ef "$ROOT/.poll/logs/poller.out" && test 2 -ef 1` succeeds

  Scenario: Following continues through several rotations at once
    Given I successfully run `poll start --daemon --log-max-size 50KiB`
    And I run `poll logs -f > followed` in the background
    And wait until the file "followed" contains "poller started"
    When I successfully run `deliver a 3000`
    Then wait until `sed -n 's/.* | line //p' followed > actual; seq 3000 | cmp - actual` succeeds

  Scenario: A reload changes the limit, and 0 turns rotation off
    Given I successfully run `sed -i '1i log-max-size = 0' poll.toml; deliver a 1000`
    And I successfully run `poll start --daemon && poll wake --wait`
    Then the file ".poll/logs/poller.out.1" does not exist
    When I successfully run `sed -i '1c log-max-size = "10KiB"' poll.toml; poll reload; deliver b 1`
    Then wait until the file ".poll/logs/poller.out.1" contains "line 1000"

  Scenario Outline: Deleted logs are created again, with log-max-size <size>
    Given I successfully run `poll start --daemon --log-max-size <size>`
    And the daemon is running
    And wait until the file ".poll/logs/poller.out" contains "poller started"
    When I successfully run `rm -r .poll/logs; deliver a 3`
    Then wait until the file ".poll/logs/poller.out" contains " | line " 3 times
    And wait until the file ".poll/logs/events.jsonl" contains "item.done"
    And `stat -c %a .poll/logs/poller.out` prints "600"
    And `test /proc/${PID}/fd/2 -ef .poll/logs/poller.out` succeeds

    Examples:
      | size  |
      | 10MiB |
      | 0     |

  Scenario: A deleted log that cannot be created again is a warning, and its lines wait
    Given I successfully run `poll start --daemon`
    When I successfully run `mv .poll/logs old; touch .poll/logs; rm -r old; deliver a 3`
    Then wait until `poll health` prints "the log cannot be written"
    When I successfully run `rm .poll/logs`
    Then wait until the file ".poll/logs/poller.out" contains " | line " 3 times
    And wait until `poll health` exits 0

  Scenario: A --logfile is neither rotated nor given another mode
    Given I successfully run `deliver a 1000; touch my.log; chmod 644 my.log`
    When I successfully run `poll start --once --logfile my.log --log-max-size 10KiB`
    Then the file "my.log" contains " | line " 1000 times
    And the file "my.log.1" does not exist
    And `stat -c %a my.log` prints "644"

  Scenario: Only the owner can read new, existing and rotated logs
    Given I successfully run `mkdir -p .poll/logs && cd .poll/logs && touch events.jsonl poller.out.7.gz && chmod 644 *`
    When I successfully run `umask 0; deliver a 1000; poll start --daemon --log-max-size 10KiB && poll wake --wait && poll stop`
    Then the file ".poll/logs/poller.out.3" exists
    And `stat -c %a .poll/logs/* | sort -u` succeeds
    And stdout is "600"

  Scenario: `logs --job` shows and counts only the lines of that job
    Given I successfully run `printf '[[job]]\nname = "other"\nlist-command = "echo x"\nshell = "echo [notes] forged"\n' >> poll.toml`
    And I successfully run `deliver a 5; poll start --daemon && poll wake --wait && poll stop`
    When I successfully run `poll logs --job notes -n 3`
    Then stdout matches "\A(\S+ \[notes\] .*\n){3}\z"
    And `poll logs --job notes` prints "line 1"
    And stdout does not contain "forged"
    And the JSON from `poll logs --events --job other` has 1 entry with {"event": "item.done"}
    And the JSON from `poll logs --events --job other --job notes` has 2 entries with {"event": "item.done"}
    When I run `poll logs --job absent`
    Then the exit code is not 0
    And stderr matches "absent.*notes.*other"
