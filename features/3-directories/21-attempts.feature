Feature: An attempt cannot damage its input, or another attempt

  Background:
    Given a file "inbox/a.txt" with "original"

  Scenario Outline: The original is restored after a failed attempt has <action>
    When I run `poll start --once --dir inbox --settle 0 --retry-delay 0 --shell 'if [ $POLL_ATTEMPT = 1 ]; then <script>; exit 1; fi; cp "$1" seen'`
    Then the file "seen" is "original"
    And the directory "inbox/done" holds exactly "a.txt"
    And the directory "inbox/.working" holds exactly "lock"

    Examples:
      | action                   | script                                            |
      | replaced it              | mv "$1" "$1.orig"; echo half > "$1"               |
      | renamed it               | mv "$1" "$1.tmp"                                  |
      | moved it to a directory  | mkdir "${1%/*}/backup"; mv "$1" "${1%/*}/backup"  |
      | edited it with a backup  | sed -i.bak s/original/half/ "$1"                  |

  Scenario Outline: An input that <event> is not run again, and everything is kept
    When I run `poll start --once --dir inbox --settle 0 --retry-delay 0 --shell 'echo >> ran; cp "$1" "$1.copy"; cp "$1" "$POLL_OUT/r"; echo half > "$1"; exit <code>'`
    Then the exit code is 1
    And the file "ran" has 1 lines
    And the directory "inbox/failed" holds exactly "a.txt, a.txt.copy, r"
    And the file "inbox/failed/a.txt.copy" is "original"
    And `poll items a.txt` prints "changed its input"

    Examples:
      | event                        | code |
      | a failed attempt overwrote   | 1    |
      | a deferred attempt overwrote | 75   |

  Scenario: After the last attempt it is the original that is in the failed directory
    When I run `poll start --once --dir inbox --settle 0 --attempts 1 --shell 'mv "$1" "$1.orig"; echo half > "$1"; false'`
    Then the file "inbox/failed/a.txt" is "original"
    And the file "inbox/failed/a.1.txt" is "half"

  Scenario Outline: A tree in which a failed attempt has <action> runs <run_count> time(s)
    Given a file "trees/run/sub/data" with "original"
    And I successfully run `touch -d '1 minute ago' trees/run/sub/data`
    When I run `poll start --once --dir trees --directories --settle 0 --retry-delay 0 --shell 'echo >> ran; [ $POLL_ATTEMPT = 2 ] || { <script>; false; }'`
    Then the file "ran" has <run_count> lines
    And the directory "trees/<destination>" holds exactly "run"

    Examples:
      | action          | script                    | run_count | destination |
      | added a file    | touch "$1/log"            | 2         | done        |
      | renamed the top | mv "$1" "$1.busy"         | 2         | done        |
      | edited a file   | echo half > "$1/sub/data" | 1         | failed      |
      | deleted a file  | rm "$1/sub/data"          | 1         | failed      |

  Scenario: A failed file may be corrected before it is retried
    Given I run `poll start --once --dir inbox --settle 0 --attempts 1 -- grep -q corrected`
    When I successfully run `echo corrected > inbox/failed/a.txt; poll retry a.txt; poll start --once --dir inbox --settle 0 -- grep -q corrected`
    Then the file "inbox/done/a.txt" is "corrected"

  Scenario: A failed batch that moved one input into its results loses none
    Given a file "inbox/b.txt" with "second"
    And a file "inbox/c.txt" with "third"
    When I run `poll start --once --dir inbox --settle 0 --batch 3 --retry-delay 0 --shell ': "$@"; [ $# != 3 ] || { mv "${1%/*}/c.txt" "$POLL_OUT/only-copy"; false; }'`
    Then the directory "inbox/done" holds exactly "a.txt, b.txt"
    And the file "inbox/failed/only-copy" is "third"
    And the directory "inbox/.working" holds exactly "lock"

  Scenario: A file that a failed batch has consumed fails with that reason
    Given a file "inbox/b.txt" with "second"
    When I run `poll start --once --dir inbox --settle 0 --batch 2 --retry-delay 0 --shell ': "$@"; [ $# = 1 ] || { gzip "${1%/*}/a.txt"; false; }'`
    Then `poll items a.txt` prints "the command of its batch moved or deleted the file"
    And `poll items a.txt` prints "inbox/failed"
    And `zcat inbox/failed/a.txt.gz` prints "original"
    And the directory "inbox/done" holds exactly "b.txt"

  Scenario: The files of a batch share one claim directory
    Given I successfully run `mkdir inbox/sub; echo x | tee inbox/b inbox/sub/c`
    When I successfully run `poll start --once --dir inbox --recursive --settle 0 --batch 3 --shell 'printf "%s\n" "$@" > arguments; for f; do touch "$f.log"; done'`
    Then `sed 's|.*/.working/||; s|/.*||' arguments | uniq -c` prints "3 "
    And the directory "inbox/done" holds exactly "a.txt, a.txt.log, b, b.log, sub"
    And the directory "inbox/done/sub" holds exactly "c, c.log"
    And the directory "inbox/.working" holds exactly "lock"

  Scenario Outline: Each attempt has paths of its own, with <arguments>
    When I run `poll start --once <arguments> --retry-delay 0 --attempts 3 --shell 'echo "$POLL_OUT" >> outputs; echo "$1" >> inputs; false'`
    Then `sort -u outputs | wc -l` prints "3"
    And `sort -u inputs | wc -l` prints "<input_path_count>"

    Examples:
      | arguments                           | input_path_count |
      | --dir inbox --settle 0              | 3                |
      | --dir inbox --settle 0 --after keep | 1                |
      | --list-command 'echo line'          | 1                |

  Scenario Outline: A process that outlives its attempt cannot write among later results, with --after <after>
    Given a file "inbox/b.txt" arrives
    And a program "handler" with:
      """
      #!/bin/sh
      if [ -e first ]; then touch go; wait-for written; echo own > "$POLL_OUT/r"; exit; fi
      touch first
      setsid sh -c 'wait-for go; echo foreign | tee "$POLL_OUT/late" "$0.late"; touch written' "${POLL_OUT%.out}/x" <&- >/dev/null 2>&1 &
      """
    When I successfully run `poll start --once --dir inbox --settle 0 --after <after> --output-dir out -- handler`
    Then the directory "out" holds exactly "r"

    Examples:
      | after |
      | move  |
      | keep  |

  Rule: Claims describe themselves

    Background:
      Given a program "crash" with:
        """
        #!/bin/sh
        poll start --once --dir inbox --recursive --settle 0 --retry-delay 0 "$@" --shell '
          for path; do touch "$path.leftover"; done
          [ -z "$FAIL_FIRST" ] || [ $POLL_ATTEMPT = 2 ]
          poll items --format json | grep -Eo "\"[0-9a-f]{24}\"" | sort > ids-before; kill -9 $PPID'
        rm -r .poll
        """

    Scenario Outline: <claims> are recovered without a ledger, under their ids
      Given I successfully run `mkdir inbox/sub; echo x > inbox/sub/b; echo x > inbox/sub/b.sum; echo x > inbox/a.txt.sum`
      And I successfully run `FAIL_FIRST=<fails_first> crash --sidecar '{/}.sum' <arguments>`
      When I successfully run `poll start --once --dir inbox --recursive --settle 0 --sidecar '{/}.sum' --shell 'test -e "$1.sum"; echo $POLL_ID >> ids-after'`
      Then the directory "inbox/done" holds exactly "a.txt, a.txt.sum, sub"
      And the directory "inbox/done/sub" holds exactly "b, b.sum"
      And `test -s ids-before && for id in $(tr -d '"' < ids-before); do grep -q $id ids-after || exit; done` succeeds
      And the directory "inbox/.working" holds exactly "lock"

      Examples:
        | claims              | arguments | fails_first |
        | First attempts      |           |             |
        | Later attempts      |           | yes         |
        | The files of a batch | --batch 2 |             |

    Scenario: A batch whose manifest a power loss has emptied loses no file
      Given a file "inbox/b"
      And I successfully run `crash --batch 2; rm inbox/.working/*.batch/*.leftover; truncate -s 0 inbox/.working/*.items`
      When I successfully run `poll start --once --dir inbox --settle 0 -- true`
      Then the directory "inbox/done" holds exactly "a.txt, b"
      And the directory "inbox/.working" holds exactly "lock"

    Scenario: The directories of an attempt that was never committed are removed
      Given I run `poll start --once --dir inbox --settle 0 --retry-delay 0 --shell 'echo $POLL_ID > id; kill -9 $PPID'`
      And I successfully run `mkdir inbox/.working/$(cat id).7 inbox/.working/$(cat id).7.out`
      When I successfully run `poll start --once --dir inbox --settle 0 -- true`
      Then the directory "inbox/done" holds exactly "a.txt"
      And the directory "inbox/.working" holds exactly "lock"

    Scenario: The claim directories of release 0.1.0 are recovered
      Given I successfully run:
        """
        id=0123456789abcdef$(printf '\005\0\0\0sub/b' | sha256sum | cut -c9-16); echo $id > expected-id
        mkdir -m 700 inbox/.working; cd inbox/.working; mkdir -p $id/sub $id.out $id.left
        echo claimed > $id/sub/b; touch $id/sub/b.tmp $id.out/half $id.left/b.log
        """
      When I successfully run `poll start --once --dir inbox --recursive --settle 0 --include b --shell 'echo $POLL_ID > id'`
      Then `cmp id expected-id` succeeds
      And the directory "inbox/done/sub" holds exactly "b"
      And the directory "inbox/.working" holds exactly "lock"
