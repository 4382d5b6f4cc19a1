Feature: Done files can be run again, and can expire

  Background:
    Given a file "inbox/a.csv" with "one"
    And a file "inbox/a.csv.sum"
    And a program "once" with:
      """
      #!/bin/sh
      poll start --once --dir inbox --settle 0 --sidecar '{/}.sum' "$@" \
        --shell 'echo $POLL_ID $POLL_NAME $(cat "$1" "$1.sum") >> ran; touch "$POLL_OUT/result"'
      """

  Rule: --retention

    Scenario: It deletes inputs and their sidecars, and no result or foreign file
      Given I successfully run `once --retention 1s; touch -d @0 inbox/done/foreign`
      When wait until `once --retention 1s; test ! -e inbox/done/a.csv` succeeds
      Then the directory "inbox/done" holds exactly "foreign, result"

    Scenario: The time counts from completion, whatever the mtime
      Given I successfully run `touch -d @0 inbox/a.csv`
      When I successfully run `once --retention 1h; once --retention 1h`
      Then the directory "inbox/done" holds exactly "a.csv, a.csv.sum, result"

    Scenario: It covers what was done before it was switched on
      Given I successfully run `once`
      Then wait until `once --retention 1s; test ! -e inbox/done/a.csv` succeeds

    Scenario: A running poller applies it at each scan
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --interval 200ms --retention 1s -- true`
      And wait until `poll items --state done` prints "a.csv"
      Then wait until the directory "inbox/done" is empty

    Scenario Outline: A file that has been <change> is kept
      Given I successfully run `echo x | tee inbox/b inbox/b.sum; once --retention 1h; cd inbox/done; cp -p a.csv ../../copy; <command>`
      When wait until `once --retention 1s; test ! -e inbox/done/b` succeeds
      Then the file "inbox/done/a.csv" exists

      Examples:
        | change                            | command                                       |
        | edited                            | echo more >> a.csv                            |
        | edited with its size and mtime    | printf two 1<> a.csv; touch -r ../../copy a.csv |
        | replaced by a copy                | mv ../../copy a.csv                           |

    Scenario: A file that is queued again does not expire
      Given I successfully run `echo x | tee inbox/b inbox/b.sum; once --retention 1h; poll pause; poll retry --done a.csv`
      And I successfully run `poll start --daemon --dir inbox --settle 0 --interval 200ms --retention 1s --shell 'cp "$1" seen'`
      When wait until `test ! -e inbox/done/b` succeeds
      And I successfully run `poll resume`
      Then wait until the file "seen" is "one"
      And wait until the directory "inbox/done" holds exactly "result, result.1"

    Scenario: Failed files are kept
      Given I run `poll start --once --dir inbox --settle 0 --attempts 1 --retention 1s -- grep -q one`
      When wait until `once --retention 1s; test ! -e inbox/done/a.csv` succeeds
      Then the directory "inbox/failed" holds exactly "a.csv.sum"

    Scenario: A tree expires whole, unless something in it has changed, and no symlink is followed
      Given I successfully run `mkdir -p trees/edited/sub trees/plain/sub target; echo x | tee trees/edited/sub/f trees/plain/sub/f target/f; ln -s "$PWD/target" trees/plain/link`
      And I successfully run `poll start --once --dir trees --directories --settle 0 --retention 1h -- true; echo x > trees/done/edited/sub/new`
      When wait until `poll start --once --dir trees --directories --retention 1s -- true; test ! -e trees/done/plain` succeeds
      Then the directory "trees/done" holds exactly "edited"
      And the file "target/f" exists

  Rule: poll retry --done

    Scenario: A numbered file runs under its original name, with its sidecar and a new id
      Given a file "inbox/done/a.csv" with "older"
      And I successfully run `once`
      When I successfully run `poll retry --done a.csv; once`
      Then `cut -d' ' -f2- ran | uniq -c` prints "2 a.csv onecontent"
      And `cut -d' ' -f1 ran | sort -u | wc -l` prints "2"
      And the file "inbox/done/a.csv" is "older"
      And the file "inbox/done/a.1.csv.sum" exists
      And the directory "inbox/.working" holds exactly "lock"

    Scenario: Another file that has taken its name is not run in its place
      Given I successfully run `once; mv inbox/done/a.csv moved; echo different > inbox/done/a.csv`
      When I run `poll retry --done a.csv; once`
      Then the file "ran" has 1 lines
      And the file "inbox/done/a.csv" is "different"
      And `poll items a.csv` prints "another file has replaced it"
