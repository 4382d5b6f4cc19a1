Feature: What poll leaves on disk
  Everything that poll generates is declared, and stays inside the state root.

  Background:
    Given a poll.toml whose job runs `gzip < "$1" > "$POLL_OUT/$POLL_NAME.gz"` on each file in "inbox"

  Scenario: A daemon drains a directory
    Given I successfully run `poll start --daemon`
    When a file "inbox/report.csv" arrives
    Then wait until the directory "inbox/done" holds exactly "report.csv, report.csv.gz"
    And `gunzip < inbox/done/report.csv.gz` prints "content"
    And `poll status && poll stop` succeeds
    And the directory "." holds exactly ".poll, inbox, poll.toml"

  Scenario: A real run generates exactly the paths that the manual lists
    A unit test holds the manual's table against the one in the code.

    Given I successfully run `poll start --daemon --list-command 'echo a' --shell 'touch begun; wait-for go'`
    And wait until the file "begun" exists
    Then wait until the state root holds exactly the paths in "docs/state.md"
    When a file "go" arrives
    And I successfully run `poll stop`
    Then the directory ".poll" holds exactly ".gitignore, ledger.db, ledger.db-reserve, logs, poll-status.json, work"

  Scenario: The ledger and the control socket are private, whatever the umask
    When I successfully run `umask 0; poll start --daemon`
    Then `stat -c %a .poll/ledger.db* .poll/control.sock | sort -u` succeeds
    And stdout is "600"

  Scenario: The control socket works in a root with a very long path
    Given I save the output of `printf '%0120d/%0120d' 1 2` as POLL_STATE_ROOT
    When I successfully run `poll start --daemon`
    Then `poll wake --wait` succeeds
    And `test -S "$POLL_STATE_ROOT/control.sock"` succeeds

  Scenario: A ledger that has moved after a clean stop still knows what was seen
    Given I successfully run `poll start --once --list-command 'echo a' --shell 'echo "$1" >> ran'`
    When I successfully run `mkdir moved && cp .poll/ledger.db moved && rm -r .poll`
    And I successfully run `poll start --once --state-root moved --name default --list-command 'echo a; echo b' --shell 'echo "$1" >> ran'`
    Then the file "ran" is "a\nb"

  @needs-git
  Scenario: The root stays out of git
    When I successfully run `git init -q && poll start --once -- true`
    Then `git status --porcelain --untracked-files=all` succeeds
    And stdout is "?? poll.toml"
