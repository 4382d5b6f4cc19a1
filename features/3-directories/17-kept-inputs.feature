Feature: A kept input that changes or disappears during its attempt
  With --after keep there is no claim, so the command and the sender both reach the only copy.

  Background:
    Given a file "inbox/a" with "one"
    And a program "once" with:
      """
      #!/bin/sh
      exec poll start --once --dir inbox --settle 0 --after keep --retry-delay 0 --output-dir results "$@"
      """

  Rule: An attempt that does not succeed loses nothing

    Scenario: An input and its sidecar are moved back from {out} for each attempt
      Given a file "inbox/a.ok" with "sum"
      When I run `once --attempts 2 --sidecar '{/}.ok' --shell 'echo $(cat "$1") >> ran; mv "$1" "$1.ok" "$POLL_OUT/"; exit 1'`
      Then the file "ran" is "one\none"
      And the directory "inbox" holds exactly "a, a.ok"
      And the directory ".poll/work" is empty

    Scenario Outline: An input is moved back from {out} after <event>
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --after keep --shell 'mv "$1" "$POLL_OUT/b"; touch began; wait-for go'`
      And I successfully run `wait-for began`
      And the poller is running
      When I successfully run `<command>`
      And wait until the poller has gone
      And I successfully run `touch go; once <options> -- cp {} {out}/`
      Then the file "inbox/a" is "one"
      And the file "results/a" is "one"

      Examples:
        | event                | command           | options    |
        | a forced stop        | poll stop --force |            |
        | a crash              | kill -KILL ${PID} |            |
        | a crash and a rename | kill -KILL ${PID} | --name new |

    Scenario Outline: {out} is saved and the item stays failed when <case>
      When I run `once <options> --shell '<script>; exit 1'; once <options> -- true`
      Then `poll items --state failed` prints ".poll/work/saved-"
      And `cat .poll/work/saved-*/r` prints "one"

      Examples:
        | case                       | options      | script                                  |
        | the input is gone          |              | cp "$1" "$POLL_OUT/r"; rm "$1"          |
        | it was the last attempt    | --attempts 1 | cp "$1" "$POLL_OUT/r"; rm "$1"          |
        | the input's name is taken  |              | mv "$1" "$POLL_OUT/r"; echo new > "$1"  |

    Scenario: A part of a kept tree is saved
      Given I successfully run `mkdir inbox/tree; mv inbox/a inbox/tree; echo x > inbox/tree/b`
      When I run `once --directories --shell 'test -e "$1/a" || exit 0; mv "$1/a" "$POLL_OUT/"; exit 1'`
      Then `poll items --state failed` prints ".poll/work/saved-"
      And `cat .poll/work/saved-*/a` prints "one"

    Scenario: An input that the command replaced with another file warns until it is restored
      Given I successfully run `poll start --daemon --dir inbox --exclude '*.gz' --settle 0 --after keep --shell 'test ! -e fixed || exec touch ran; gzip "$1"; exit 1'`
      And wait until `poll items --state failed` prints "removed or damaged"
      When I successfully run `poll wake --wait`
      Then `poll health` exits 1
      When I successfully run `touch fixed; gunzip inbox/a.gz`
      Then wait until the file "ran" exists
      And wait until `poll health` exits 0

  Rule: Results stand for one version

    Scenario Outline: Only the new version's results are published after <change>
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --after keep --output-dir results --shell 'cat "$1" > "$POLL_OUT/r"; touch began; wait-for go; cat "$1" >> "$POLL_OUT/r"'`
      When I successfully run `wait-for began; <command>; touch go`
      Then wait until `cat inbox/a inbox/a | cmp - results/r` succeeds
      And the directory "results" holds exactly "r"

      Examples:
        | change       | command                        |
        | an overwrite | echo two > inbox/a             |
        | a rename     | echo two > new; mv new inbox/a |
        | an append    | echo two >> inbox/a            |

    Scenario: A command that edits its input once has the results of its second run published
      When I successfully run `for n in 1 2; do once --shell 'sed -i s/one/two/ "$1"; cp "$1" "$POLL_OUT/r"'; done`
      Then the directory "results" holds exactly "r"
      And the file "results/r" is "two"

    Scenario: The results of a command that empties its input are saved
      When I successfully run `once --shell 'test -s "$1" || exit 0; cp "$1" "$POLL_OUT/r"; : > "$1"'`
      Then stdout contains "is saved as"
      And `cat .poll/work/saved-*/r` prints "one"

    Scenario: A command may move its input into {out} and succeed
      When I successfully run `once -- mv {} {out}/`
      Then the file "results/a" is "one"

    Scenario: A file that grows during every run has results from the third run on
      When I run `for n in 1 2 3; do echo between >> inbox/a; once --shell 'echo >> ran; wc -l < ran > "$POLL_OUT/r"; echo during >> "$1"'; done`
      Then the file "results/r" is "3"

    Scenario: A file that is rewritten during every run fails with that reason
      When I run `for n in 1 2 3; do echo $n > inbox/a; once --shell 'touch "$POLL_OUT/r"; echo $$ > "$1"'; done`
      Then stdout contains "so no results were published"
      And the file "results/r" does not exist

  Rule: The job changes

    Scenario Outline: A command of the previous poller is waited for after a rename and <change>
      Given I successfully run `poll start --daemon --name old --dir inbox --settle 0 --after keep --shell 'exec 9> lock; flock 9; touch began; wait-for go'`
      And I successfully run `wait-for began`
      When I send SIGKILL to the poller
      And wait until the poller has gone
      And I successfully run `poll start --daemon --name new --settle 0 <options> --shell 'flock -n lock true || echo overlap >> ran; echo run >> ran'`
      Then wait until `poll items` prints "waiting for a command of the previous poller"
      And the file "ran" does not exist
      When a file "go"
      Then wait until the file "ran" exists
      When I successfully run `poll wake --wait`
      Then the file "ran" is "run"

      Examples:
        | change            | options                                            |
        | no other change   | --dir inbox --after keep                           |
        | a change to move  | --dir inbox                                        |
        | a wider directory | --dir . --recursive --include inbox/a --after keep |

    Scenario: Changing to keep puts back a claim that waits for its retry
      Given I run `poll start --once --dir inbox --settle 0 --after delete --retry-delay 1h -- false`
      When I successfully run `poll start --daemon --dir inbox --settle 0 --after keep --output-dir results -- cp {} {out}/`
      Then wait until the file "results/a" is "one"
      And the file "inbox/a" is "one"
      And the directory "inbox/.working" holds exactly "lock"

    Scenario: After a change from keep, a failed file is listed once
      Given I run `once --attempts 1 -- false; poll start --once --dir inbox --settle 0 --after delete -- true`
      Then the JSON from `poll items --format json` has 1 entry with {"state": "failed"}
      And the JSON from `poll items --format json` has no entry with {"state": "skipped"}
