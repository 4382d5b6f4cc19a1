Feature: A job's variables, working directory and defaults

  Scenario: env overrides env-file, which overrides the poller's environment
    Given I successfully run `printf '\357\273\277A=file\r\nexport B="two  words" # comment\r\nC=pa$$word' > vars`
    When I successfully run `A=poller B=poller D=poller poll start --once --env-file vars --env A=flag=1 --shell 'echo "$A,$B,$C,$D" > ran'`
    Then the file "ran" is "flag=1,two  words,pa$$word,poller"

  Scenario: The listing, the command and the hook get the variables and the working directory
    Given a directory "project/work"
    And a file "project/poll.toml" with:
      """
      [[job]]
      list-command = 'echo "$A $(basename "$PWD")"'
      shell = 'echo "$1 $A" > ran; echo result > "$POLL_OUT/result"'
      on-success = 'echo "$A" > hook'
      working-directory = "work"
      env = { A = "value" }
      """
    When I successfully run `poll start --once --config project/poll.toml`
    Then the file "project/work/ran" is "value work value"
    And the file "project/work/hook" is "value"
    And the file "project/out/result" is "result"

  Scenario: A file's path is valid in another working directory
    Given a file "inbox/a" with "content"
    And a directory "work"
    When I successfully run `poll start --once --dir inbox --settle 0 --working-directory work -- cp {} copy`
    Then the file "work/copy" is "content"

  Scenario: Values are neither stored nor shown
    Given a file "vars" with "A=hunter2-a\n"
    And a file "poll.toml" with "[[job]]\nenv-file = 'vars'\nenv = { B = 'hunter2-b' }\nshell = 'echo $A $B > ran; false'\n"
    When I successfully run `poll start --daemon`
    Then wait until `poll health` exits 1
    And the file "ran" is "hunter2-a hunter2-b"
    When I successfully run `for c in status items history; do poll $c --format json; done; poll start --dry-run; poll unit; poll stop`
    Then the output does not contain "hunter2"
    And `grep -r hunter2 .poll` exits 1

  Scenario: A reload reads the env-file again
    Given a file "vars" with "A=old\n"
    And I successfully run `poll start --daemon --cron '0 0 29 2 *' --env-file vars --shell 'echo $A > ran'`
    When I successfully run `echo A=new > vars && poll reload && poll wake --wait`
    Then the file "ran" is "new"

  Scenario: An env-file in the watched directory is not an item
    Given a file "inbox/vars" with "A=b\n"
    And a file "inbox/a"
    When I successfully run `poll start --once --dir inbox --settle 0 --env-file inbox/vars -- true`
    Then the directory "inbox/done" holds exactly "a"

  Scenario: A default applies to each job that can use it and does not set it
    Given a file "inbox/a"
    And a file "poll.toml" with:
      """
      [defaults]
      settle = 0
      interval = "1h"
      env = { A = "default", B = "default" }
      shell = 'echo "$A $B" > "$POLL_JOB"'

      [[job]]
      name = "files"
      dir = "inbox"

      [[job]]
      name = "timer"
      cron = "@reboot"
      env = { B = "own" }
      """
    When I successfully run `poll start --once`
    Then the file "files" is "default default"
    And the file "timer" is "default own"

  @root
  Scenario: A job runs as another user, with that user's groups and home, and can write results
    Given I successfully run `chmod 755 . ..`
    When I successfully run `poll start --once --user daemon --shell '{ id; echo "$HOME $LOGNAME"; } > "$POLL_OUT/who"'`
    Then `{ id daemon; echo ~daemon daemon; } | diff - out/who` succeeds

  Scenario Outline: Starting with <mistake>
    Given a directory "inbox"
    And a file "vars" with "A=b\nhunter2\n"
    Then `poll start --daemon <arguments> -- true` exits <code>
    And stderr contains "<message>"
    And stderr does not contain "hunter2"
    And stderr is one line
    And no process is left

    Examples:
      | mistake                     | arguments                              | code | message             |
      | a bad line in an env-file   | --env-file vars                        | 2    | vars line 2         |
      | a missing env-file          | --env-file absent                      | 2    | absent              |
      | a variable without a name   | --env =hunter2                         | 2    | NAME=VALUE          |
      | a missing working directory | --working-directory absent             | 1    | absent              |
      | a user for a directory      | --dir inbox --user root                | 2    | one poller per user |
      | a worker on Slurm           | --worker --executor slurm              | 2    | use batch           |
      | a repeated --key            | --list-command true --key a --key b    | 2    | --key               |
      | a repeated --dir            | --dir inbox --dir inbox                | 2    | --dir               |
