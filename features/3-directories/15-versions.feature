Feature: Metadata is not a new version
  A kept or skipped file runs again when its content changes, and only then.

  Background:
    Given a file "inbox/a" with "one"
    And a program "once" with:
      """
      #!/bin/sh
      poll start --once --dir inbox --include a --settle 0 --after keep --attempts 1 "$@" \
        --shell 'echo $(cat "$1") >> ran; ! grep -qs bad "$1.sum"'
      """

  Scenario Outline: <change> runs nothing again
    When I successfully run `once; <command>; once; once`
    Then the file "ran" is "one"
    And the JSON from `poll items --format json` has no entry with {"state": "skipped"}

    Examples:
      | change                | command                      |
      | chmod                 | chmod 600 inbox/a            |
      | chown                 | chown -R $(id -u) inbox      |
      | A hard-link backup    | cp -al inbox backup          |
      | touch                 | touch -d yesterday inbox/a   |
      | A copy to another disk | mv inbox old; cp -r old inbox |

  Scenario: Adding or dropping --sidecar runs nothing again
    When I successfully run `touch inbox/a.sum; once --sidecar '{/}.sum'; once; once --sidecar '{/}.ok'`
    Then the file "ran" is "one"
    And the JSON from `poll items --format json` has no entry with {"state": "waiting"}

  Scenario: A running poller notices new content with the old size and mtime
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --after keep --shell 'echo $(cat "$1") >> ran'`
    And wait until the file "ran" is "one"
    When I successfully run `tr one two < inbox/a > new; touch -r inbox/a new; mv new inbox/a`
    Then wait until the file "ran" is "one\ntwo"

  Scenario Outline: A command that runs <command> on its file runs once
    When I successfully run:
      """
      poll start --daemon --dir inbox --settle 0 --after keep --shell 'echo run >> ran; <command>'
      poll wake --wait; poll wake --wait; poll wake --wait
      """
    Then the file "ran" is "run"

    Examples:
      | command              |
      | chmod 600 "$1"       |
      | touch "$1"           |
      | ln "$1" "$POLL_OUT/" |

  Scenario Outline: A command that rewrites its file and exits <code> fails after three runs
    When I successfully run `poll start --daemon --dir inbox --settle 0 --retry-delay 0 --after keep --shell 'echo run >> ran; echo x >> "$1"; exit <code>'`
    Then wait until `poll items --state failed` prints "rewritten during each of its last 3 runs"
    When I successfully run `poll wake --wait`
    Then the file "ran" is "run\nrun\nrun"

    Examples:
      | code |
      | 0    |
      | 1    |

  Scenario: The rewrites are counted across restarts
    When I run `for n in 1 2 3 4 5; do poll start --once --dir inbox --settle 0 --after keep --shell 'echo run >> ran; echo x >> "$1"'; done`
    Then the file "ran" is "run\nrun\nrun"

  Scenario: Changes between runs are not rewrites
    When I successfully run `for n in 1 2 3 4 5; do echo $n > inbox/a; once; done`
    Then the file "ran" is "1\n2\n3\n4\n5"

  Scenario: A failed file stays failed after chmod, and runs again when its sidecar is corrected
    Given I run `echo bad > inbox/a.sum; once --sidecar '{/}.sum'; chmod 600 inbox/a*; once --sidecar '{/}.sum'`
    Then the file "ran" is "one"
    And the JSON from `poll items --format json` has 1 entry with {"state": "failed"}
    When I successfully run `echo good > inbox/a.sum; once --sidecar '{/}.sum'`
    Then the file "ran" is "one\none"
    And the JSON from `poll items --format json` has no entry with {"state": "failed"}

  Scenario: A file that --skip-existing skipped stays skipped until it is written
    Given a program "once" with:
      """
      #!/bin/sh
      poll start --once --dir inbox --settle 0 --skip-existing --after delete -- true
      """
    When I successfully run `once; chmod 600 inbox/a; cp -al inbox backup; once`
    Then the file "inbox/a" exists
    When I successfully run `echo more >> inbox/a; once`
    Then the file "inbox/a" does not exist
