Feature: Configuration and the state root
  Flags and poll.toml say the same things in the same words. The state root is found the same way
  by every subcommand, so that status and stop reach the poller that start made.

  Background:
    Given a file "project/inbox/a"
    And a file "project/poll.toml" with:
      """
      [[job]]
      name = "notes"
      dir = "inbox"
      settle = "0s"
      shell = 'echo "$POLL_JOB" > ran'
      """

  Scenario Outline: The config is found through <way>, and its paths start at its directory
    When I successfully run `<command>`
    Then the file "project/ran" is "notes"
    And the file "project/inbox/done/a" exists
    And the directory "project/.poll" exists
    And the directory ".poll" does not exist

    Examples:
      | way                   | command                                                         |
      | the working directory | cd project && poll start --once                                 |
      | POLL_CONFIG           | POLL_CONFIG=project/poll.toml poll start --once                 |
      | --config              | POLL_CONFIG=absent poll start --once --config project/poll.toml |

  Scenario Outline: The state root comes from <way>
    Given I successfully run `printf '[state]\nroot = "by-key"\n' >> project/poll.toml`
    When I successfully run `<variable> poll start --once --config project/poll.toml <flag>`
    Then `find . -name ledger.db` succeeds
    And stdout is "./<root>/ledger.db"

    Examples:
      | way                   | variable               | flag                 | root           |
      | the flag, first       | POLL_STATE_ROOT=by-env | --state-root by-flag | by-flag        |
      | the environment, next | POLL_STATE_ROOT=by-env |                      | by-env         |
      | the config, last      |                        |                      | project/by-key |

  Scenario: A job on the command line replaces the file's, and is called default
    When I successfully run `cd project && poll start --once --shell 'echo "$POLL_JOB" > ran'`
    Then the file "project/ran" is "default"
    And the file "project/inbox/a" exists

  Scenario: History is kept by job name
    When I successfully run:
      """
      for name in one one two; do
        poll start --once --name $name --list-command 'echo x' --shell 'echo "$POLL_JOB" >> ran'
      done
      """
    Then the file "ran" is "one\ntwo"

  Scenario: The pidfile and the heartbeat can be moved, and print as they were given
    Given the environment variable WHERE is "--pidfile run/my.pid --status-file run/my.json"
    And the pidfile to watch is "run/my.pid"
    When I successfully run `poll start --daemon $WHERE -- true`
    Then the JSON from `poll status --format json $WHERE` includes {"pid": ${PID}, "pidfile": "run/my.pid", "statusFile": "run/my.json"}
    And the JSON in "run/my.json" at "pid" is ${PID}
    And the file ".poll/poll.pid" does not exist
    And `poll stop --pidfile run/my.pid` succeeds

  Scenario: A broken config does not prevent status or stop
    Given the environment variable POLL_CONFIG is "project/poll.toml"
    And I successfully run `poll start --daemon`
    When I successfully run `echo 'setle = 1' >> project/poll.toml`
    Then `poll status` exits 0
    And `poll stop` exits 0

  Scenario: Reload takes a good config and keeps the old one over a bad one
    Given the environment variable POLL_CONFIG is "project/poll.toml"
    And I successfully run `poll start --daemon`
    When I successfully run `sed -i 's/> ran/> reloaded/' project/poll.toml && poll reload`
    And I run `sed -i 's/settle/setle/' project/poll.toml && poll reload`
    Then the exit code is not 0
    And stderr contains "setle"
    When a file "project/inbox/b" arrives
    Then wait until the file "project/reloaded" is "notes"

  Scenario: A dry run says what would run and changes nothing
    When I successfully run `cd project && poll start --dry-run`
    Then stdout contains "inbox/a"
    And the directory "project" holds exactly "inbox, poll.toml"
    And the directory "project/inbox" holds exactly "a"
