Feature: Reading and rotating the logs
  `poll logs` finds the log that is really in use, and keeps up with it through a rotation.

  Background:
    Given a poll.toml whose job runs `echo "saw $POLL_NAME"` on each file in "inbox"

  Scenario: The log in use is shown, wherever it is and from wherever one asks
    Given I successfully run `poll start --daemon --logfile elsewhere/my.log`
    Then `cd inbox && poll logs --state-root ../.poll -n 1` prints "poller started"
    And the JSON from `poll logs --events` has an entry with {"event": "poller.started"}

  Scenario: With no log to show, it says why
    Then `poll logs` exits 1
    And stderr contains "cannot read .poll/logs/poller.out"
    When I run `poll start` in the background
    And the poller has finished a cycle
    Then `poll logs` exits 1
    And stderr contains "logs to its stdout"

  Scenario: The last lines of a huge log come at once
    The file is sparse. Reading all of it would take minutes.

    Given I successfully run `mkdir -p .poll/logs && truncate -s 500G .poll/logs/poller.out`
    And I successfully run `printf '\none\ntwo\nthree\n' >> .poll/logs/poller.out`
    When I successfully run `poll logs -n 2`
    Then stdout is "two\nthree"

  Scenario Outline: Following survives rotation by <way>
    Given I successfully run `poll start --daemon`
    And I run `poll logs -f` in the background
    When a file "inbox/before" arrives
    Then wait until the background output contains "saw before"
    When I successfully run `<rotation>`
    And a file "inbox/after" arrives
    Then wait until the background output contains "saw after" once
    And the background output contains "saw before" once

    Examples:
      | way        | rotation                                        |
      | renaming   | mv .poll/logs/poller.out old.log && poll reload |
      | truncation | truncate -s 0 .poll/logs/poller.out             |

  Scenario: Following may begin before the poller, and ends with its reader
    When I run `poll logs -f | grep -m1 started` in the background
    And wait until the background output contains "waiting for .poll/logs/poller.out"
    And I successfully run `poll start --daemon`
    Then the background command exits 0

  @needs-logrotate
  Scenario: The shipped logrotate snippet loses no line of a busy poller
    Given a program "chatter" with:
      """
      #!/bin/sh
      n=0
      until [ -e enough ]; do n=$((n + 1)); echo "line $n"; [ $((n % 20)) != 0 ] || sleep 0.01; done
      echo $n > total
      """
    And I successfully run:
      """
      sed "s|/srv/poll|$ROOT|g; s|su poll poll|su $(id -un) $(id -gn)|" "$REPO/packaging/logrotate.conf" > rotate.conf
      poll start --daemon --interval 1h -- chatter
      for turn in 1 2 3 4; do
        until grep -qs ' line ' .poll/logs/poller.out; do sleep 0.02; done
        logrotate --force --state rotate.state rotate.conf
      done
      touch enough
      poll stop
      """
    Then the file ".poll/logs/poller.out.4.gz" exists
    And `gzip -cdf $(ls -r .poll/logs/poller.out*) | sed -n 's/.* line //p' > seen; seq "$(cat total)" | cmp - seen` succeeds
    And `gzip -cdf .poll/logs/events.jsonl.*` prints "poller.started"
    And the file ".poll/logs/events.jsonl" contains "poller.stopped"

  @needs-logrotate
  Scenario: After logrotate's copytruncate, the log goes on whole
    logrotate itself drops whatever arrives between its copy and its truncation, so the poller is
    at rest for that moment.

    Given a file "rotate.conf" with "${ROOT}/.poll/logs/poller.out {\n rotate 1\n copytruncate\n}\n"
    And I successfully run `poll start --daemon && cd inbox && seq 20 | xargs -I N sh -c 'echo > .N; mv .N aN' && poll wake --wait --config ../poll.toml`
    When I successfully run `logrotate --force --state rotate.state rotate.conf`
    And a file "inbox/b" arrives
    Then wait until the file ".poll/logs/poller.out" contains "saw b"
    And the file ".poll/logs/poller.out" matches "\A[^\x00]+\z"
    And the file ".poll/logs/poller.out.1" contains "saw a" 20 times
