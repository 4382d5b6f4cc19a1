@root @namespace
Feature: A file server that fails

  Background:
    Given the environment variable PATH is "${PATH}:${REPO}/testbeds"

  @slow
  Scenario Outline: While the server of <kind> does not respond, health is critical and subcommands answer
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox local`
    And a file "poll.toml" with:
      """
      [[job]]
      name = "share"
      dir = "mnt/inbox"
      settle = 0
      interval = "5s"
      run = ["true"]

      [[job]]
      name = "local"
      dir = "local"
      settle = 0
      run = ["true"]
      """
    And I successfully run `poll start --daemon`
    When I successfully run `share freeze <kind> mnt`
    Then `timeout 60 sh -c 'until poll health; [ $? = 2 ]; do sleep 1; done'` succeeds
    When a file "local/a" arrives
    Then wait until the file "local/done/a" exists
    And `timeout -s KILL 10 poll items` prints "done"
    And `timeout -s KILL 10 poll status` succeeds
    And `timeout -s KILL 10 poll reload; test $? -lt 124` succeeds
    When I successfully run `share thaw <kind> mnt; echo x > mnt/inbox/b`
    Then wait until the file "server/inbox/done/b" exists
    And wait until `poll health` exits 0
    When I successfully run `share freeze <kind> mnt; timeout -s KILL 10 poll stop --force; code=$?; share thaw <kind> mnt; test $code -lt 124`
    Then wait until `poll status` exits 1

    @needs-sshfs
    Examples:
      | kind  |
      | sshfs |

    @guest
    Examples:
      | kind |
      | nfs3 |
      | nfs4 |
      | smb  |

  Scenario Outline: After a restart of the <kind> server, a second poller does not adopt the running claim
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox; echo x > mnt/inbox/a`
    And I run `share remote poll --state-root remote start --dir mnt/inbox --settle 0 --shell 'echo remote >> runs; wait-for go'` in the background
    And wait until the file "runs" exists
    When I successfully run `share restart <kind>; share mount <kind> other 2`
    And I run `poll start --once --dir other/inbox --settle 0 --shell 'echo local >> runs'`
    Then the exit code is 1
    And the output contains "remote-host"
    When a file "go"
    Then wait until the file "server/inbox/done/a" exists
    And the file "runs" is "remote"

    @guest
    Examples:
      | kind |
      | nfs3 |
      | nfs4 |
      | smb  |
