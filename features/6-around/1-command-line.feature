Feature: A well-behaved command line
  poll sets itself up, explains itself, and fits into pipes and shells like any other Unix tool.

  Scenario: Init writes a config that works as it stands
    When I successfully run `poll init`
    And I successfully run `echo hello > inbox/note && sed -i 's/^# settle = "5s"/settle = 0/' poll.toml`
    And I successfully run `poll start --once`
    Then `gzip -dc out/note.gz` prints "hello"

  Scenario: Every setting that init suggests is valid
    Given a program "convert" with:
      """
      #!/bin/sh
      """
    When I successfully run `poll init`
    And I successfully run `sed -i -E '/^shell/d; s/^# ([a-z-]+ = |\[\[)/\1/' poll.toml`
    Then `poll unit` prints "poll (inbox, nightly)"

  Scenario Outline: Init never overwrites <what>
    Given a file "precious" with "mine"
    And I successfully run `<command> precious poll.toml`
    Then `poll init` exits 1
    And stderr contains "poll.toml already exists"
    And the file "poll.toml" is "mine"

    Examples:
      | what     | command |
      | a config | cp      |
      | a link   | ln -s   |

  Scenario: A config works as people really save it
    It has a byte-order mark, CRLF inside a script, bare seconds, one string for a list, and ~/.

    Given a file "inbox/a.txt"
    And a file "clean.toml" with:
      """
      [[job]]
      dir = "~/inbox"
      include = "*.txt"
      interval = 60
      settle = "0s"
      shell = '''
      cp "$1" ../copy
      '''
      """
    When I successfully run `mkdir etc; { printf '\357\273\277'; sed 's/$/\r/' clean.toml; } > etc/poll.toml`
    And I successfully run `poll start --once --config etc/poll.toml`
    Then the file "copy" is "content"

  Scenario: A config that is not UTF-8 is refused with the remedy
    Then `printf '\377\376[\0[\0' > poll.toml; poll start` exits 2
    And stderr contains "save it as UTF-8"

  Scenario: Help is grouped by topic, with examples
    When I successfully run `poll start --help`
    Then stdout matches "^Failures and alerts:\n(.*\n)+With --dir:\n(.*\n)+HTTP:\n(.*\n)+Examples:\n  poll start "
    And stdout matches "\ARun the jobs, "
    And stdout does not contain "--check"

  @needs-script
  Scenario: Help is styled only on a terminal, and NO_COLOR turns that off
    Given the environment variable TERM is "xterm"
    When I successfully run `script -qec 'poll --help' /dev/null`
    Then stdout matches "\x1b\[1m"
    When I successfully run `poll --help; NO_COLOR=1 script -qec 'poll --help' /dev/null`
    Then stdout contains "Examples:" 2 times
    And stdout matches "\A[^\x1b]+\z"

  Scenario: A closed pipe is quiet
    Given I successfully run `poll init && touch inbox/.hidden && poll start --daemon`
    When I successfully run:
      """
      mkfifo pipe
      exec 3<> pipe 4> pipe 3<&-
      for subcommand in --help status health items 'history --format json' logs 'logs -f' unit 'completions bash' 'start --dry-run'; do
        poll $subcommand >&4
      done
      """
    Then stderr is empty

  Scenario: Completions work in bash
    Then `bash -c '. <(poll completions bash); COMP_WORDS=(poll start --sett) COMP_CWORD=2; _poll poll --sett start; echo $COMPREPLY'` prints "--settle"

  @needs-fish
  Scenario: Completions work in fish
    Then `fish --no-config -c 'poll completions fish | source; complete -C "poll start --sett"'` prints "--settle"

  @needs-zsh
  Scenario: Completions are valid zsh
    Then `poll completions zsh > _poll && zsh -n _poll` succeeds
    And the file "_poll" contains "--settle="

  @needs-man
  Scenario: There is a man page for each subcommand
    When I successfully run `poll man pages`
    Then `man -l pages/poll-start.1` prints "--settle"
    And stderr is empty
    And the file "pages/poll.1" contains "poll\-logs(1)"
    And the file "pages/poll-man.1" does not exist

  Scenario: Only a close spelling is suggested
    Then `poll status --formt json` exits 2
    And stderr contains "'--format'"
    And `poll histroy` exits 2
    And stderr contains "'history'"
    And `poll start --interesting` exits 2
    And stderr does not contain "similar"
