Feature: One marker for all files of a directory
  Without --directories, --marker blocks every file until the marker arrives in its directory.

  Background:
    Given a file "inbox/a"
    And a file "inbox/b"
    And a file "poll.toml" with:
      """
      [[job]]
      dir = "inbox"
      marker = "_SUCCESS"
      settle = "0s"
      shell = 'echo "$POLL_RELATIVE_PATH" >> ran; test ! -e hold || wait-for "go-$POLL_NAME"'
      """

  Scenario: Files wait for the marker, which is finalized after the last of them
    Given I successfully run `touch hold go-a; poll start --daemon; poll wake --wait`
    Then `poll items a` prints "waiting for the marker _SUCCESS"
    And the JSON from `poll status --format json` at "jobs.0.waiting" is 2
    When I successfully run `touch inbox/_SUCCESS`
    Then wait until the file "ran" is "a\nb"
    And the file "inbox/_SUCCESS" exists
    When a file "go-b" arrives
    Then wait until the directory "inbox/done" holds exactly "a, b, _SUCCESS"

  Scenario: A file that arrives after the marker waits for the next one
    Given I successfully run:
      """
      touch inbox/_SUCCESS
      until echo x > inbox/late && [ -n "$(find inbox/late -cnewer inbox/_SUCCESS)" ]; do :; done
      """
    When I successfully run `poll start --once`
    Then the directory "inbox/done" holds exactly "a, b, _SUCCESS"
    When I successfully run `touch inbox/_SUCCESS; poll start --once`
    Then the file "ran" is "a\nb\nlate"

  Scenario: Each subdirectory has its own marker
    Given a file "inbox/complete/c"
    And a file "inbox/incomplete/d"
    When I successfully run `touch inbox/complete/_SUCCESS; echo 'recursive = true' >> poll.toml; poll start --once`
    Then the file "ran" is "complete/c"
    And the directory "inbox/done/complete" holds exactly "c, _SUCCESS"

  Scenario: A stop in the middle leaves the other files released
    Given I successfully run `for n in $(seq 20); do echo x > inbox/c$n; done; touch inbox/_SUCCESS`
    When I run `poll start --once --dir inbox --marker _SUCCESS --settle 0 --shell '[ "$POLL_NAME" != c5 ] || kill $PPID'`
    And I successfully run `poll start --once`
    Then the directory "inbox" holds exactly ".working, done"

  Scenario: With --after delete the marker is deleted
    When I successfully run `touch inbox/_SUCCESS; echo 'after = "delete"' >> poll.toml; poll start --once`
    Then the directory "inbox" holds exactly ".working"

  Scenario: With --after keep the marker stays, and a changed file needs a newer one
    Given I successfully run `touch inbox/_SUCCESS; echo 'after = "keep"' >> poll.toml; poll start --once`
    When I successfully run:
      """
      until echo changed > inbox/a && [ -n "$(find inbox/a -cnewer inbox/_SUCCESS)" ]; do :; done
      poll start --once
      """
    Then the file "ran" is "a\nb"
    When I successfully run `touch inbox/_SUCCESS; poll start --once`
    Then the file "ran" is "a\nb\na"
