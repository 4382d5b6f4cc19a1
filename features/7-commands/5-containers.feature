@root @namespace @needs-unshare
Feature: As pid 1 of a container
  "container" runs its arguments as pid 1 of a new pid namespace, and "inside" runs a second
  command there, as `docker exec` does. "init.pid" holds the outer pid of pid 1.

  Background:
    Given a directory "inbox"
    And a program "container" with:
      """
      #!/bin/sh
      unshare --pid --fork --mount-proc --kill-child "$@" &
      until init=$(grep -ls "^PPid:.$!$" /proc/[0-9]*/status); [ -n "$init" ] || [ ! -d /proc/$! ]; do sleep 0.05; done
      echo "$init" | cut -d / -f 3 > pid; mv pid init.pid
      wait $!
      """
    And a program "inside" with:
      """
      #!/bin/sh
      wait-for init.pid
      exec nsenter --target "$(cat init.pid)" --pid --mount --wd "$@"
      """

  Scenario: Orphans are reaped, whoever started them
    Given I run `container poll start --dir inbox --settle 0 --shell '(setsid wait-for go & echo $! > first.pid)'` in the background
    And a file "inbox/a" arrives
    And wait until the file "inbox/done/a" exists
    And I successfully run `inside sh -c 'wait-for go > /dev/null 2>&1 & echo $! > second.pid'`
    And `inside sh -c 'test -d /proc/$(cat first.pid) && test -d /proc/$(cat second.pid)'` succeeds
    When a file "go"
    Then wait until I successfully run `inside sh -c 'test ! -d /proc/$(cat first.pid) && test ! -d /proc/$(cat second.pid)'`

  Scenario: The log goes to stdout, health answers inside, and SIGTERM lets the running item finish
    Given I run `container poll start --dir inbox --settle 0 --shell 'echo working; wait-for go'` in the background
    And a file "inbox/a" arrives
    And wait until the background output contains "a | working"
    And `inside poll health` exits 0
    When I successfully run `kill -TERM $(cat init.pid)`
    And wait until `inside poll status` prints "stopping"
    And a file "go"
    Then the background command exits 0
    And the file "inbox/done/a" exists

  Scenario: --stop-timeout ends a slow item, which runs again in the next container at no cost
    Given I run `container poll start --stop-timeout 1s --dir inbox --settle 0 --attempts 1 --shell 'touch began; wait-for never'` in the background
    And a file "inbox/a" arrives
    When I successfully run `wait-for began; wait-for init.pid; kill -TERM $(cat init.pid)`
    Then the background command ends
    And `container poll start --once --dir inbox --attempts 1 -- true` succeeds
    And the file "inbox/done/a" exists

  Scenario: After a kill, the next container does not take a reused pid for the old command
    Given I run `container poll start --dir inbox --settle 0 --shell 'touch began; wait-for never'` in the background
    And a file "inbox/a" arrives
    And I successfully run `wait-for began; wait-for init.pid; inside poll wake; kill -KILL $(cat init.pid)`
    And the background command ends
    When I successfully run:
      """
      container sh -c 'for n in $(seq 60); do setsid sleep 600 & done; exec poll start --once --dir inbox -- true'
      """
    Then stdout does not contain "previous poller"
    And the file "inbox/done/a" exists
