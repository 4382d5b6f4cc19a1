Feature: Changing the jobs loses nothing

  Background:
    Given I successfully run `mkdir a b; echo x > a/file`
    And a file "both.toml" with:
      """
      [[job]]
      name = "a"
      dir = "a"
      settle = 0
      retry-delay = "1h"
      run = ["false"]

      [[job]]
      name = "b"
      dir = "b"
      run = ["true"]
      """
    And a file "one.toml" with "[[job]]\nname = 'b'\ndir = 'b'\nrun = ['true']\n"
    And I successfully run `cp both.toml poll.toml; poll start --daemon; poll wake --wait; test ! -e a/file`

  Scenario Outline: A job that is removed <when> puts its claimed files back
    When I successfully run `<command>`
    Then wait until the file "a/file" is "x"
    And wait until `poll items file` prints "its job was removed"

    Examples:
      | when                 | command                                            |
      | by a reload          | cp one.toml poll.toml; poll reload                 |
      | while no poller runs | poll stop; cp one.toml poll.toml; poll start --daemon |

  Scenario Outline: A job that is only left out by <flags> keeps its claims and its attempts
    When I successfully run `poll stop; poll start <flags>; poll wake --wait; poll stop; poll start --daemon`
    Then the file "a/file" does not exist
    And the JSON from `poll items --format json` has an entry with {"name": "file", "state": "retrying", "attempts": 1}

    Examples:
      | flags                     |
      | --daemon --job b          |
      | --once --config one.toml  |

  Scenario: A SIGHUP that is rejected is a warning until a reload succeeds
    When I successfully run `echo 'no such key' >> poll.toml`
    And I send SIGHUP to the poller
    Then wait until `poll health; true` prints "reload was rejected"
    When I successfully run `cp both.toml poll.toml; poll reload`
    Then `poll health` exits 0

  Scenario: A restart that could not claim its directory leaves the old poller running
    Given I successfully run `mkdir c; poll start --daemon --state-root other --dir c -- true`
    Then `poll restart --dir c -- true` exits 1
    And stderr contains "already claiming"
    And `poll status && poll stop --state-root other` succeeds

  @needs-strace
  Scenario: A kernel without a system call that poll needs is refused by name
    Then `strace -f -o trace -e trace=pidfd_open -e inject=pidfd_open:error=ENOSYS poll start --state-root other --once -- true` exits 1
    And stderr contains "pidfd_open (Linux 5.3) is not available"

  Scenario: A failed item stays a warning when its job is renamed, until it is dismissed
    Given I successfully run `sed -i '/retry-delay/s/.*/attempts = 1/' poll.toml; poll restart; poll retry file; poll wake --wait`
    And wait until the file "a/failed/file" exists
    When I successfully run `sed -i 's/name = "a"/name = "renamed"/' poll.toml; poll reload`
    Then `poll health` exits 1
    And stdout contains "job 'a' has 1 failed item(s)"
    When I successfully run `poll retry --dismiss file`
    Then `poll health` exits 0

  Scenario: A listing that is renamed after a crash waits for the command of its old name
    Given a program "work" with:
      """
      #!/bin/sh
      echo in >> ran; wait-for go; echo out >> ran
      """
    And I successfully run `poll restart --name old --list-command 'echo line' -- work`
    And wait until the file "ran" exists
    When I send SIGKILL to the poller
    And wait until the poller has gone
    And I successfully run `poll start --daemon --name new --list-command 'echo line' -- work`
    And wait until `poll logs` prints "waiting for a command of the previous poller"
    And a file "go"
    Then wait until the file "ran" is "in\nout\nin\nout"
