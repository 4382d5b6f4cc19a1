Feature: The directory's writers are not trusted
  A name is data, never code or an option, and a symlink is never followed.

  Background:
    Given a directory "inbox"

  Scenario Outline: Refused at start: <command>
    Then `poll start --once --dir inbox <command>` exits 2
    And stderr contains "<safe spelling>"

    Examples:
      | command                           | safe spelling |
      | -- sh -c 'gzip {}'                | "$1"          |
      | -- env bash -ec 'gzip {/}'        | "$1"          |
      | -- python3 -c 'open("{}")'        | sys.argv[1]   |
      | -- perl -e 'open F, "{}"'         | $ARGV[0]      |
      | -- ruby -e 'File.read("{}")'      | ARGV[0]       |
      | -- node -e 'read("{}")'           | process.argv  |
      | -- psql -c "copy t from '{}'"     | -v item={}    |
      | --shell 'gzip {}'                 | "$1"          |
      | --shell 'cp "$1" {out}'           | $POLL_OUT     |

  Scenario: A file's name never reads as an option
    Given a file "inbox/-n"
    When I successfully run `poll start --once --dir inbox --settle 0 -- echo {/}`
    Then stdout contains "| ./-n"

  Scenario: Any other item that would is failed, unless -- precedes it
    Then `poll start --once --list-command 'echo -rf' -- touch` exits 1
    And `poll items --state failed` prints "begins with '-'"
    When I successfully run `poll retry --all; poll start --once --list-command 'echo -rf' -- touch --`
    Then the file "-rf" exists

  @root
  Scenario: A .working directory that a sender made is refused
    Given I successfully run `mkdir inbox/.working; chown 65534 inbox/.working`
    Then `poll start --once --dir inbox -- true` exits 1
    And stderr contains "belongs to another user"

  @root
  Scenario: Files that cannot be claimed run the failure hook once, and are all claimed once they can be
    Given I successfully run `mkdir -p inbox/ro; echo x | tee inbox/ro/1 inbox/ro/2 inbox/ro/3; chmod 555 inbox/ro; chmod 777 . inbox`
    And I run `poll start --daemon --dir inbox --recursive --settle 0 --on-failure 'echo >> alerts' --shell 'wait-for go'` without privileges
    And wait until `poll health` exits 2
    When a file "inbox/slow" arrives
    And wait until I successfully run `poll status | grep -E 'on slow for ([6-9]|[0-9]{2})s'`
    Then `poll health` exits 2
    When I successfully run `chmod 777 inbox/ro; touch go`
    Then wait until the directory "inbox/done/ro" holds exactly "1, 2, 3"
    And the file "alerts" is one line

  Scenario: A file that cannot be claimed is an error, and the others go on
    Given I successfully run `chmod 777 . inbox; mkdir inbox/locked; echo x > inbox/locked/a; echo x > inbox/b`
    And I successfully run `chmod 555 inbox/locked`
    When I run `poll start --daemon --dir inbox --settle 0 --recursive -- true` without privileges
    Then wait until the file "inbox/done/b" exists
    And wait until `poll health` prints "cannot claim locked/a"
    And `poll items locked/a` prints "cannot claim"
    When I successfully run `chmod 777 inbox/locked; poll wake`
    Then wait until the file "inbox/done/locked/a" exists
    And wait until `poll health` exits 0

  Scenario: A path of more than 3000 bytes is skipped
    Given I successfully run `deep=inbox/$(for n in $(seq 12); do printf %0250d/ 0; done); mkdir -p $deep; echo x > $deep/a`
    When I successfully run `poll start --once --dir inbox --settle 0 --recursive -- false`
    Then `poll items --state skipped` prints "longer than 3000 bytes"

  Scenario: A directory more than 64 levels down is skipped
    Given I successfully run `deep=inbox/$(printf 'd/%.0s' $(seq 64)); mkdir -p $deep/d; echo x > $deep/near; echo x > $deep/d/far`
    When I successfully run `poll start --once --dir inbox --settle 0 --recursive -- true`
    Then `find inbox/done -type f -printf '[%f]'` prints "[near]"
    And `poll items --state skipped` prints "more than 64 levels"

  Rule: Any name works
    Background:
      Given a program "send" with:
        """
        #!/bin/sh
        cd "$1"
        for name in 'two words ' "it's \"quoted\"" '$(touch pwned)`touch pwned`' '-rf' '{out}{}' '*' 'back\slash' \
          "$(printf 'line\nbreak')" "$(printf '\033[2Jescape')" "$(printf 'latin\351')" "$(printf %0251d 0).txt"; do
          printf %s "$name" > "./$name"
        done
        """
      And I successfully run `mkdir sent; send sent; send inbox`

    Scenario: The command gets each name byte for byte
      When I successfully run `poll start --once --dir inbox --settle 0 --output-dir results -- cp {} {out}/{/}`
      Then stdout does not contain "line\nbreak"
      And `diff -r sent inbox/done && diff -r sent results` succeeds
      When I successfully run `send inbox; poll start --once --dir inbox --settle 0 --shell '[ "$(cat "$1")" = "$POLL_NAME" ]'`
      Then `find inbox/done -type f -printf x | wc -c` prints "22"
      And the file "pwned" does not exist

    Scenario: Each can fail, be listed on one line, and be retried by that name
      When I run `poll start --once --dir inbox --settle 0 --attempts 1 --failure-threshold 0 -- false > log`
      And I successfully run `poll items`
      Then stdout has 12 lines
      And `poll items | cat - log | LC_ALL=C tr -d '\12\40-\176' | wc -c | grep -x 0` succeeds
      And the JSON from `poll items --format json` has 11 entries with {"state": "failed"}
      When I successfully run `poll retry "$(poll items | grep -o 'latin[^ ]*')" "$(poll items | grep -o 'line[^ ]*')"`
      And I successfully run `poll retry --all; poll start --once --dir inbox -- true`
      Then `diff -r sent inbox/done` succeeds

  Rule: Planted symlinks
    Background:
      Given a directory "victim"

    Scenario Outline: One planted as <name> blocks finalizing until it is removed
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --attempts 1 -- <command>`
      When I successfully run `ln -s ../victim inbox/<name>; echo x > inbox/a`
      Then wait until `poll health` prints "<name> is a symlink"
      And the directory "victim" is empty
      When I successfully run `rm inbox/<name>; poll wake`
      Then wait until the file "inbox/<name>/a" exists

      Examples:
        | name   | command |
        | done   | true    |
        | failed | false   |

    Scenario: One planted as .working fails the start
      Given I successfully run `ln -s ../victim inbox/.working; echo x > inbox/a`
      Then `poll start --once --dir inbox --settle 0 -- true` exits 1
      And stderr contains ".working is a symlink"
      And the directory "victim" is empty

    Scenario: One swapped in for .working is not given to a command
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'touch ran'`
      And the poller has finished a cycle
      When I successfully run `mv inbox/.working stolen; ln -s ../stolen inbox/.working; echo x > inbox/a`
      Then wait until `poll health` prints ".working is a symlink"
      And the file "ran" does not exist

    Scenario: Those planted inside done/ are not followed
      Given I successfully run `mkdir inbox/done inbox/sub; cd inbox; ln -s ../../victim/a done/a; ln -s ../../victim done/sub`
      And a file "inbox/a"
      And a file "inbox/sub/b"
      When I successfully run `poll start --once --dir inbox --settle 0 --recursive -- true`
      Then the directory "victim" is empty
      And the directory "inbox/done" holds exactly "a, a.1, sub, sub.1"

    Scenario Outline: One swapped in for a waiting file's subdirectory leads nowhere, with --after <after>
      Given a file "victim/secret"
      And a file "inbox/sub/secret"
      And I successfully run:
        """
        touch victim/secret.ok
        poll start --daemon --dir inbox --settle 0 --recursive --after <after> --sidecar '{/}.ok' --shell 'touch ran'
        poll wake --wait
        """
      When I successfully run `mv inbox/sub away; ln -s ../victim inbox/sub; poll wake --wait`
      Then the file "ran" does not exist
      And `poll health` exits 0

      Examples:
        | after |
        | keep  |
        | move  |
