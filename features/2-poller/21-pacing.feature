Feature: When work starts, and when it must not wait

  Scenario: --rate-limit spaces the starts, retries included
    When I run `poll start --once --list-command 'seq 3' -P 3 --attempts 2 --retry-delay 0 --rate-limit 5/s --shell 'false'`
    Then `poll history --format json | jq length` prints "6"
    And `poll start --once --name timed --list-command 'seq 4' -P 4 --rate-limit 5/s -- true & sleep 0.3; kill -0 $! && wait $!` succeeds

  Scenario: A listing is scanned while an item runs, so that free slots are used
    Given a file "listing" with "slow\n"
    And I successfully run `poll start --daemon --list-command 'cat listing' --interval 100ms -P 2 --shell 'touch "began-$1"; [ "$1" != slow ] || wait-for go'`
    And wait until the file "began-slow" exists
    When I successfully run `echo quick >> listing`
    Then wait until the file "began-quick" exists

  Scenario: A timeout fires while the job's listing hangs
    Given a program "list" with:
      """
      #!/bin/sh
      [ ! -e listed ] || wait-for never
      touch listed
      echo slow
      """
    When I successfully run `poll start --daemon --list-command list --interval 50ms --attempts 1 --item-timeout 1s --shell 'wait-for never'`
    Then wait until `poll items slow` prints "timed out after 1s"

  Scenario: With several jobs, wake and --once run a tick only if it is due or named
    Given a file "poll.toml" with:
      """
      [[job]]
      name = "lines"
      list-command = "echo >> scanned"
      run = ["true"]

      [[job]]
      name = "invoices"
      cron = "0 0 29 2 *"
      shell = "echo >> ran"
      """
    When I successfully run `poll start --daemon && poll wake --wait && poll stop && rm scanned && poll start --once`
    Then the file "scanned" is one line
    And the file "ran" does not exist
    When I successfully run `poll start --once --job invoices && poll start --daemon && poll wake --wait --job invoices`
    Then the file "ran" has 2 lines

  Scenario: --max-idle makes health critical and alerts once, with nobody asking
    When I successfully run `mkdir inbox; poll start --daemon --dir inbox --settle 0 --max-idle 2s --on-failure 'echo "$POLL_ERROR" >> alerts' -- true`
    Then wait until the file "alerts" contains "--max-idle"
    And wait until `poll health` exits 2
    When I successfully run `poll restart && poll wake --wait && poll stop`
    Then the file "alerts" is one line

  Scenario: --stop-timeout forces a stop, at no cost in attempts
    Given I successfully run `poll start --daemon --stop-timeout 300ms --list-command 'echo a' --shell 'touch began; wait-for never'`
    And wait until the file "began" exists
    When I successfully run `poll stop`
    Then the JSON from `poll items --format json` has an entry with {"state": "waiting", "attempts": 0}
    And wait until no process is left

  Scenario: A poller that is killed while it stops costs the item no crash
    Given a file "poll.toml" with "[[job]]\nlist-command = 'echo a'\nshell = 'echo >> began; wait-for go'\n"
    And I successfully run `poll start --daemon`
    And wait until the file "began" exists
    When I send SIGTERM to the poller
    And wait until `poll status --format json | jq .jobs[0].running` prints "1"
    And the poller has noticed that it must stop
    And I successfully run `poll pause`
    And I send SIGKILL to the poller
    And wait until the poller has gone
    And I successfully run `touch go; poll resume; poll start --once`
    Then `poll history --format json | jq -r '.[].outcome' | xargs` prints "interrupted success"

  Scenario: A listing that takes longer than the interval still ends its cycles
    When I successfully run `poll start --daemon --list-command 'sleep 0.2' --interval 50ms -- true`
    Then `poll wake --wait` succeeds

  Scenario: Waking a paused tick by name is refused
    Given I successfully run `poll start --daemon --name nightly --cron '0 0 29 2 *' -- true && poll pause`
    Then `poll wake --job nightly` exits 1
    And stderr contains "is paused"

  Scenario: Naming a crontab line does not start a second copy beside the first
    Given I successfully run `printf 'HOME=%s\n@reboot echo in >> ran; wait-for go; echo out >> ran\n' "$PWD" > jobs`
    And I successfully run `poll start --daemon --crontab jobs`
    And wait until the file "ran" exists
    When I successfully run `sed -i '2i # name: server' jobs && poll reload && poll pause && poll resume && touch go`
    Then wait until the file "ran" is "in\nout\nin\nout"
