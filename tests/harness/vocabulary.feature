Feature: The general steps
  Each one is used here on plain shell commands, so that it can be trusted before it meets a daemon.

  Scenario: Commands, their output and their variables
    Given the environment variable WHO is "world"
    And I save the output of `echo 7` as N
    When I run `echo "hello $WHO"; echo oops >&2; exit 3`
    Then the exit code is 3
    And stdout is "hello ${WHO}"
    And stderr is one line
    And the output contains "o" 4 times
    And stdout matches "^hel+o \w+$"
    And stdout does not contain "oops"
    And `exit $N` exits 7

  Scenario: Files, gates and background commands
    Given a file "a/b.txt" with:
      """
      one
        two
      """
    When I run `echo waiting; wait-for go; cp a/b.txt a/c.txt` in the background
    Then wait until the background output contains "waiting"
    And the background command is still running
    And the file "a/c.txt" does not exist
    When a file "go" arrives
    Then wait until the file "a/c.txt" is "one\n  two"
    And the directory "a" holds exactly "b.txt, c.txt"
    And the background command exits 0
    And no process is left

  Scenario: JSON
    Given a file "a.json" with "[{"n": 1, "o": {"x": null, "y": 2}}, {"n": 2}]"
    Then the JSON in "a.json" at "0.o.y" is 2
    And the JSON from `cat a.json` has 1 entry with {"o": {"x": null}}
    And the JSON has no entry with {"n": 3}
    And the JSON includes [{"n": 1}, {}]

  Scenario: A real terminal
    When I run `test -t 0 && echo "— yes"` in a terminal
    Then stdout is "— yes"
    When I type `sleep 600` in a terminal
    And wait until a process named "sleep" is running
    And I press Ctrl-C
    Then the prompt returns
    And the exit code is 130
    When I type `sleep 600` in a terminal
    And wait until a process named "sleep" is running
    And the terminal hangs up
    Then wait until no process is left
