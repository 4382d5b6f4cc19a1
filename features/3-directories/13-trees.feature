Feature: Directories as items
  With --directories, each subdirectory is one item. It is ready when its whole tree is.

  Background:
    Given a file "inbox/run/sub/a" with "one"
    And a file "poll.toml" with:
      """
      [[job]]
      dir = "inbox"
      directories = true
      settle = "0s"
      shell = 'echo "$POLL_NAME" $(cat "$1/sub/a") >> ran'
      """

  Scenario: A tree is one item, and a loose file is none
    Given a file "inbox/loose"
    When I successfully run `poll start --once; poll start --once`
    Then the file "ran" is "run one"
    And the file "inbox/done/run/sub/a" is "one"
    And `poll items loose` prints "not a directory"

  Scenario: Patterns select the names of the trees
    Given a file "inbox/other/sub/a"
    And a file "inbox/run.part/sub/a"
    When I successfully run `echo 'include = "run*"' >> poll.toml; poll start --once`
    Then the file "ran" is "run one"

  Scenario: A tree that is renamed into the directory does not wait for the interval
    Given I successfully run `mv inbox/run staged; poll start --daemon`
    And the poller has finished a cycle
    When I successfully run `mv staged inbox/run`
    Then wait until the file "ran" is "run one"

  Scenario: A change deep in the tree restarts the settle time
    Given a program "age" with:
      """
      #!/bin/sh
      echo $(( ($(date +%s%N) - $(cat last-change)) / 1000000 >= 2950 )) $(cat "$1/sub/a") >> ages
      """
    When I successfully run:
      """
      echo one > inbox/run/sub/a
      poll start --daemon --dir inbox --directories --settle 3s -- age
      poll wake --wait
      date +%s%N > last-change; echo two >> inbox/run/sub/a
      """
    Then wait until the file "ages" is "1 one two"

  Scenario: A writer anywhere in the tree blocks it
    Given I run `exec 3> inbox/run/sub/a; echo first >&3; touch begun; wait-for go; echo second >&3` in the background
    And I successfully run `wait-for begun; poll start --daemon; poll wake --wait`
    Then `poll items run` prints "run/sub/a is still open for writing"
    When a file "go" arrives
    Then wait until the file "ran" is "run first second"

  Scenario Outline: The temporary name <name> blocks a tree until it is renamed
    Given a file "inbox/run/sub/<name>"
    And I successfully run `poll start --daemon; poll wake --wait`
    Then `poll items run` prints "holds the temporary name run/sub/<name>"
    And the file "ran" does not exist
    When I successfully run `mv inbox/run/sub/<name> inbox/run/sub/b`
    Then wait until the file "inbox/done/run/sub/b" exists

    Examples:
      | name      |
      | b.part    |
      | .b.Xk3pQz |

  Scenario: Hidden and system files do not block a tree
    Given I successfully run `cd inbox/run; touch .DS_Store Thumbs.db .env.sample`
    When I successfully run `poll start --once`
    Then the file "ran" is "run one"

  Scenario: A symlink in a tree is not followed
    Given a file "elsewhere/b.part"
    And I successfully run `ln -s "$PWD/elsewhere" inbox/run/link`
    When I successfully run `poll start --once`
    Then `test -L inbox/done/run/link` succeeds
    And the file "elsewhere/b.part" exists

  Scenario: A tree without files waits like an empty file
    Given I successfully run `mkdir -p inbox/bare/sub; poll start --daemon --dir inbox --directories --settle 1h -- true`
    Then `poll items bare` prints "empty"

  Scenario: With --marker a tree also needs that file, which may be empty
    Given I successfully run `echo 'marker = "COMPLETE"' >> poll.toml; poll start --daemon; poll wake --wait`
    Then `poll items run` prints "waiting for the marker run/COMPLETE"
    And the file "ran" does not exist
    When I successfully run `touch inbox/run/COMPLETE`
    Then wait until the directory "inbox/done/run" holds exactly "COMPLETE, sub"

  Scenario: A tree that holds a destination is not an item
    When I successfully run `echo 'output-dir = "inbox/run/results"' >> poll.toml; poll start --once`
    Then the file "ran" does not exist

  Scenario: A kept tree runs again only when its content changes
    Given I successfully run `echo 'after = "keep"' >> poll.toml; poll start --once`
    When I successfully run `chmod -R go-rwx inbox/run; touch inbox/run/sub/a; poll start --once`
    Then the file "ran" is "run one"
    When I successfully run `cp -p inbox/run/sub/a old; tr one two < old > inbox/run/sub/a; touch -r old inbox/run/sub/a; poll start --once`
    Then the file "ran" is "run one\nrun two"

  @needs-strace
  Scenario: A tree that lacks its marker is not walked
    Given I successfully run `echo 'marker = "COMPLETE"' >> poll.toml; touch inbox/run/sub/never-examined`
    When I successfully run `strace -f -o trace poll start --once`
    Then the file "trace" contains "COMPLETE"
    And the file "trace" does not contain "never-examined"
