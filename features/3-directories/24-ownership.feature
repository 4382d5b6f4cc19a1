@root @namespace @needs-bindfs
Feature: A share has one owner, and a file that grows on it is not finalized
  Two FUSE mounts of one directory stand for two hosts: they share no lock.

  Background:
    Given I successfully run `mkdir server here there; bindfs server here; bindfs server there`
    And a program "other-host" with:
      """
      #!/bin/sh
      # Writes the owner record of a poller on another machine.
      printf '%-512s' '{"host":"nas2","pid":77,"machine":1,"boot":2,"pidNamespace":3,"startTime":4,"stateRoot":5,"token":6,"renewalCount":'$1'}' \
        1<> server/.working/owner
      """

  Scenario: A second poller is refused, with the name of the owner
    Given I successfully run `poll start --daemon --dir here --settle 0 -- true`
    When I run `poll start --once --state-root second --dir there -- true`
    Then the exit code is 1
    And stderr matches "another poller is already claiming from there \(pid \d+ on .+\)"
    When I successfully run `poll stop`
    Then `poll start --once --state-root second --dir there -- true` succeeds

  Scenario: A poller on the server itself is refused too
    Given I successfully run `poll start --daemon --dir here --settle 0 -- true`
    Then `poll start --once --state-root second --dir server -- true` exits 1
    And stderr contains "already claiming"

  Scenario: A restart on the same host after a crash is immediate
    Given I successfully run `poll start --daemon --dir here --settle 0 -- true`
    And the poller is running
    When I send SIGKILL to the poller
    And the poller has gone
    And I successfully run `echo x > here/a; poll start --once --dir here --settle 0 -- true`
    Then the directory "server/done" holds exactly "a"
    And the directory "server/.working" holds exactly "lock"

  Scenario: An owner on another host is recognized by its renewals
    Given I successfully run `mkdir server/.working; other-host 0`
    And I run `n=0; while sleep .2; do other-host $((n += 1)); done` in the background
    Then `poll start --daemon --dir here -- true` exits 1
    And stderr contains "pid 77 on nas2"

  @slow
  Scenario: An owner that has stopped renewing is replaced after 30 seconds
    Given I successfully run `mkdir server/.working; other-host 0; echo x > server/a`
    When I successfully run `poll start --daemon --dir here --settle 0 -- true`
    Then wait until `poll health` prints "has stopped renewing"
    And the file "server/a" exists
    And wait until the file "server/done/a" exists
    And wait until `poll health` exits 0

  Scenario: A poller that has been replaced starts nothing
    Given I successfully run `poll start --daemon --dir here --settle 0 --interval 200ms -- true`
    When I run `n=0; while other-host $((n += 1)); do sleep .2; done` in the background
    Then wait until `poll health` prints "another poller"
    When I run `echo x > here/a; poll wake --wait`
    Then the file "server/a" exists

  Scenario Outline: A file that grows under a command that <outcome> is run again, whole
    Given I successfully run `echo 1 > server/a`
    And a program "handler" with:
      """
      #!/bin/sh
      cp "$1" "$POLL_OUT/r"
      [ -e grown ] || { touch grown; echo 2 >> server/.working/$POLL_ID/a; exit <code>; }
      """
    When I successfully run `poll start --daemon --dir here --settle 0 --interval 200ms --attempts 1 --after delete --output-dir out -- handler`
    Then wait until the file "out/r" is "1\n2"
    And the directory "out" holds exactly "r"
    And the directory "server/failed" does not exist

    Examples:
      | outcome  | code |
      | succeeds | 0    |
      | fails    | 1    |

  Scenario: A command that always appends to its file fails, and does not loop
    Given I successfully run `echo 1 > server/a; poll start --daemon --dir here --settle 0 --interval 200ms --shell 'echo more >> "$1"'`
    Then wait until the file "server/failed/a" has 4 lines
    And wait until `poll items a` prints "grew during 3 runs in a row"

  Scenario: A command may still rewrite its file as a longer one
    When I successfully run `echo 1 > server/a; poll start --once --dir here --settle 0 --shell 'echo rewritten > "$1"'`
    Then the file "server/done/a" is "rewritten"

  Scenario: A deleted file that is still open in {out} is no result
    Given a program "handler" with:
      """
      #!/bin/sh
      echo >> ran; echo x > "$POLL_OUT/r"; echo x > "$POLL_OUT/.nfs000000000123456700000001"
      """
    When I successfully run `echo 1 > server/a; poll start --once --dir here --settle 0 -- handler`
    Then the directory "server/done" holds exactly "a, r"
    And the file "ran" has 1 lines
