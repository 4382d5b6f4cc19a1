Feature: Where files and results end up
  Results appear only after success, whole, and nothing is ever overwritten.

  Background:
    Given a file "inbox/a.txt" with "one"

  Scenario: The file and its results go to done/
    When I successfully run `poll start --once --dir inbox --settle 0 -- cp {} {out}/{/.}.copy`
    Then the directory "inbox/done" holds exactly "a.txt, a.copy"
    And the directory "inbox" holds exactly ".working, done"
    And the directory "inbox/.working" holds exactly "lock"

  Scenario: Results stay hidden until the command has succeeded
    Given I successfully run:
      """
      poll start --daemon --dir inbox --settle 0 --output-dir results \
        --shell 'mkdir "$POLL_OUT/tree"; echo half > "$POLL_OUT/tree/r"; touch begun; wait-for go; echo rest >> "$POLL_OUT/tree/r"'
      wait-for begun
      """
    Then the directory "results" does not exist
    When a file "go" arrives
    Then wait until the file "results/tree/r" is "half\nrest"

  Scenario: Each attempt starts with only the file, and an empty output directory
    When I run:
      """
      poll start --once --dir inbox --settle 0 --retry-delay 0 --shell '
        echo $(ls -A "${1%/*}") / $(ls -A "$POLL_OUT") >> found
        touch "$POLL_OUT/result$POLL_ATTEMPT" "$1.beside$POLL_ATTEMPT"
        [ $POLL_ATTEMPT = 3 ]'
      """
    Then the file "found" is "a.txt /\na.txt /\na.txt /"
    And the directory "inbox/done" holds exactly "a.txt, a.txt.beside3, result3"
    And the directory "inbox/.working" holds exactly "lock"

  Scenario: Leftovers go with the file to failed/, and partial results go nowhere
    When I run `poll start --once --dir inbox --settle 0 --attempts 2 --retry-delay 0 --shell 'touch "$1.log" "$POLL_OUT/r"; false'`
    Then the exit code is 1
    And the directory "inbox/failed" holds exactly "a.txt, a.txt.log, a.txt.1.log"
    And the directory "inbox/done" does not exist

  Scenario Outline: With --after <after>, what the command makes of the file is output
    When I successfully run `poll start --once --dir inbox --settle 0 --after <after> -- gzip`
    Then the directory "<destination>" holds exactly "a.txt.gz"

    Examples:
      | after  | destination |
      | move   | inbox/done  |
      | delete | out         |

  Scenario: --after delete removes only a file that succeeded
    Given a file "inbox/bad" with "two"
    When I run `poll start --once --dir inbox --settle 0 --after delete --attempts 1 -- grep -q one`
    Then the directory "inbox" holds exactly ".working, failed"
    And the directory "inbox/failed" holds exactly "bad"
    And the directory "out" does not exist

  Scenario: A command that moves the file into its results and then fails does not lose it
    When I run `poll start --once --dir inbox --settle 0 --retry-delay 0 --shell 'mv "$1" "$POLL_OUT/only-copy"; false'`
    Then the file "inbox/failed/only-copy" is "one"

  Scenario: A second upload of the name, even during the first one's run, is a new item
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'touch begun; wait-for go; cp "$1" "$POLL_OUT/r.out"'`
    When I successfully run `wait-for begun; echo two > inbox/a.txt; touch go`
    Then wait until the directory "inbox/done" holds exactly "a.txt, a.1.txt, r.out, r.1.out"
    And `cd inbox/done; echo $(cat a.txt) $(cat r.out) $(cat a.1.txt) $(cat r.1.out)` prints "one one two two"

  Scenario: A subdirectory may have the name of an earlier file
    Given I successfully run `poll start --once --dir inbox --settle 0 --recursive -- true`
    And a file "inbox/a.txt/b"
    And a file "inbox/a.txt/c"
    When I successfully run `poll start --once --dir inbox --settle 0 --recursive -- true`
    Then the file "inbox/done/a.txt" is "one"
    And the directory "inbox/done/a.1.txt" holds exactly "b, c"

  Scenario Outline: A command may leave <directory> read-only, as unpacking an archive can
    Given I successfully run `echo x | tee inbox/b inbox/c; chmod 777 . inbox`
    When I run `poll start --once --dir inbox --settle 0 --attempts 1 --output-dir out --shell 'touch "<path>/made" && chmod 555 "<path>"'` without privileges
    Then the exit code is 0
    And the directory "out" holds exactly "made, made.1, made.2"

    Examples:
      | directory            | path      |
      | its output directory | $POLL_OUT |
      | its file's directory | ${1%/*}   |

  Scenario: A command that replaces its output directory with a file has failed
    Then `poll start --once --dir inbox --settle 0 --attempts 1 --shell 'rmdir "$POLL_OUT"; touch "$POLL_OUT"'` exits 1
    And the file "inbox/failed/a.txt" exists

  Scenario: Results may hold a read-only directory, as unpacked archives do
    Given I successfully run `chmod 777 . inbox`
    When I run `poll start --once --dir inbox --settle 0 --shell 'cd "$POLL_OUT"; mkdir tree; touch tree/r; chmod 555 tree'` without privileges
    Then the exit code is 0
    And the file "inbox/done/tree/r" exists

  Scenario: A finalization that fails is retried, across a restart, without the command
    Given a file "archive" with "in the way"
    And I successfully run `poll start --daemon --dir inbox --settle 0 --done-dir archive --shell 'echo >> ran; touch "$POLL_OUT/r"'`
    Then wait until `poll health` exits 2
    And wait until `poll items a.txt` prints "archive"
    When I successfully run `poll restart; rm archive`
    Then wait until the directory "archive" holds exactly "a.txt, r"
    And the file "ran" has 1 lines
    And wait until `poll health` exits 0

  @root @namespace
  Scenario: Done, failed and output directories may be on another filesystem
    Given I successfully run `mkdir far; mount -t tmpfs none far; echo two > inbox/bad; chmod 640 inbox/a.txt; touch -d @86400 inbox/a.txt`
    And a program "once" with:
      """
      #!/bin/sh
      poll start --once --dir inbox --settle 0 --attempts 1 --done-dir far/done --failed-dir far/failed --output-dir far/out \
        --shell "grep -q '$1'"' "$1" && mkdir "$POLL_OUT/tree" && cp "$1" "$POLL_OUT/tree"'
      """
    When I run `once one`
    Then `stat -c '%a %Y' far/done/a.txt` prints "640 86400"
    And the file "far/out/tree/a.txt" is "one"
    And the directory "far/failed" holds exactly "bad"
    When I successfully run `poll retry bad; once two`
    Then the directory "far/failed" is empty
    And the directory "far/out" holds exactly "tree"
    And the directory "far/out/tree" holds exactly "a.txt, bad"
    And the directory "inbox/.working" holds exactly "lock"

  Rule: --after keep touches nothing
    Background:
      Given a program "once" with:
        """
        #!/bin/sh
        poll start --once --dir inbox --settle 0 --after keep --attempts 1 --shell 'grep -v bad "$1" >> ran'
        """

    Scenario: A kept file is handled again only when it changes
      When I successfully run `once; once`
      Then the file "ran" is "one"
      When I successfully run `touch -r inbox/a.txt date; printf two > inbox/a.txt; touch -r date inbox/a.txt; once; once`
      Then the file "ran" is "one\ntwo"
      And the directory "inbox" holds exactly "a.txt"

    @root @namespace
    Scenario: Only keep works in a read-only directory
      Given I successfully run `mount --bind -o ro inbox inbox`
      Then `poll start --once --dir inbox -- true` exits 1
      And stderr contains "--after keep"
      And `once` succeeds
      And the file "ran" is "one"

    Scenario: A failed file stays failed until it is corrected
      When I run `echo bad > inbox/a.txt; once; once`
      Then the JSON from `poll items --format json` has 1 entry with {"state": "failed"}
      When I successfully run `echo good > inbox/a.txt; once`
      Then the JSON from `poll items --format json` has no entry with {"state": "failed"}
      And the file "ran" is "good"

    Scenario: Two versions of a file never run at once
      Given I successfully run:
        """
        poll start --daemon --dir inbox --settle 0 --after keep -P 3 --shell 'echo $(cat "$1") >> ran; wait-for go'
        """
      And wait until the file "ran" is "one"
      When I successfully run `echo two > inbox/a.txt`
      And a file "inbox/b" arrives
      Then wait until the file "ran" is "one\ncontent"
      When a file "go" arrives
      Then wait until the file "ran" is "one\ncontent\ntwo"

    Scenario: Changing to keep does not hide a file that is still claimed
      Given I run `poll start --once --dir inbox --settle 0 --retry-delay 100ms --shell 'kill $PPID; exit 75'`
      When I successfully run `poll start --daemon --dir inbox --after keep -- true`
      Then wait until the file "inbox/a.txt" exists
      And wait until the JSON from `poll items --format json` has an entry with {"state": "done"}
