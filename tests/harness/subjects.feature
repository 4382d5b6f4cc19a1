Feature: Subjects, baselines and selection
  The subject is the test daemon. `with-fault NAME` plants a fault in it, and `set-key KEY VALUE`
  sets a key of its subject file.

  Background:
    Given I successfully run `cp "$REPO/harness/src/faulty/subject.toml" daemon-check.toml`
    And a program "with-fault" with:
      """
      #!/bin/sh
      printf '[env]\nFAULT = "%s"\n' "$1" >> daemon-check.toml
      """
    And a program "set-key" with:
      """
      #!/bin/sh
      rest=$(grep -v "^$1 = " daemon-check.toml)
      printf "%s = '%s'\n%s\n" "$1" "$2" "$rest" > daemon-check.toml
      """

  Rule: An error in the subject is never a verdict

    Scenario Outline: A broken <key> passes nothing: <value>
      When I successfully run `set-key <key> '<value>'`
      Then `daemon-check --timeout 2s "<title>"` exits 2
      And stdout contains "<message>"
      And stdout matches "^0 passed"

      Examples:
        | key           | value               | title                    | message                                 |
        | stop          | fualty-daemon stop  | Stop never signals       | the subject's `stop` cannot be run      |
        | stop          | faulty-daemon stpo  | Stop fails when nothing  | `stop` did not pass its control         |
        | status        | fualty-daemon       | Status sees a crash      | the subject's `status` cannot be run    |
        | status        | faulty-daemon stats | Status sees a crash      | `status` did not pass its control       |
        | start         | faulty-daemon strat | makes the start fail     | `start` did not pass its control        |
        | start         | faulty-daemon run   | A second start fails     | set mode = "foreground"                 |
        | ready         | true                | The daemon serves when   | `ready` must fail before                |
        | ready         | test -e typo        | A second start fails     | `ready` did not exit 0 within           |
        | setup         | exit 3              | A second start fails     | the subject's `setup` failed            |
        | break-startup | true                | makes the start fail     | `break-startup` has no effect           |
        | log           | other.log           | A start appends          | neither writes nor opens                |

    Scenario: A forking daemon in a supervised mode is told to change its mode
      When I successfully run `set-key mode foreground`
      Then `daemon-check "exits 0 after SIGTERM"` exits 2
      And stdout contains "set mode = "forking""

    Scenario: A shell between the supervisor and the daemon is reported
      When I successfully run `set-key mode foreground; set-key start 'faulty-daemon run; exit'`
      Then `daemon-check --timeout 2s "exits 0 after SIGTERM"` exits 2
      And stdout contains "put `exec` before its last command"

    Scenario: A baseline cannot hide an error
      When I successfully run `set-key stop absent; cp daemon-check.toml before`
      Then `daemon-check --update-baseline "Stop never signals"` exits 2
      And `cmp before daemon-check.toml` succeeds

  Rule: Expected failures

    Scenario: A baseline is written, accepts its failures, and rejects an unexpected pass
      Given I successfully run `with-fault single-fork`
      Then `daemon-check session` exits 1
      And `daemon-check session --update-baseline` prints "1 expected failure(s) added, 0 removed"
      And the file "daemon-check.toml" contains "[expected-failures]\n"The daemon does not lead its session" = "fails at: "
      And the file "daemon-check.toml" contains "# The test daemon"
      And `daemon-check session --json r.json` exits 0
      And stdout contains "1 passed, 0 failed, 0 skipped, 0 not applicable, 1 failed as expected"
      And the JSON in "r.json" has 1 entry with {"result": "expected-failure", "level": "should", "source": "daemon(7)"}
      When I successfully run `sed -i /^FAULT/d daemon-check.toml`
      Then `daemon-check session --junit r.xml` exits 1
      And stdout contains "1 passed unexpectedly"
      And the file "r.xml" contains "<failure"
      And `daemon-check session --update-baseline` prints "0 expected failure(s) added, 1 removed"
      And `daemon-check session` exits 0

    Scenario: Updating a baseline keeps the entries of scenarios that did not run
      Given I successfully run `printf '[expected-failures]\n"Stdin is /dev/null" = "by design"\n' >> daemon-check.toml`
      And I successfully run `with-fault single-fork`
      Then `daemon-check session --update-baseline` exits 0
      And the file "daemon-check.toml" contains ""Stdin is /dev/null" = "by design""

    Scenario: An intermittent failure may pass
      Given I successfully run `printf '[expected-failures]\n"Stdin is /dev/null" = { reason = "r", intermittent = true }\n' >> daemon-check.toml`
      Then `daemon-check Stdin` exits 0

    Scenario: An unknown title is an error, even when it is filtered out
      Given I successfully run `printf '[expected-failures]\n"The pidfile is lokced" = "r"\n' >> daemon-check.toml`
      Then `daemon-check Stdin` exits 2
      And stderr contains "did you mean "The pidfile is locked"?"
      And `daemon-check Stdin --update-baseline` exits 2
      And the file "daemon-check.toml" contains ""The pidfile is lokced" = "r""

  Rule: Selection and reports

    Scenario: Tags select scenarios
      Then `daemon-check --list --tags '@must and @lsb'` prints "Status sees a crash"
      And stdout does not contain "The pidfile is locked"
      And stdout does not contain "SIGTERM ends the daemon"
      And `daemon-check --tags mustt` exits 2
      And stderr contains "no scenario is tagged @mustt"

    Scenario: A failure of a must scenario is reported first
      Given I successfully run `with-fault no-lock`
      Then `daemon-check -q --timeout 2s "pidfile is locked" "leaves the first daemon alone"` exits 1
      And stdout matches "(?s)^level: +must, from LSB.*^level: +should"

    Scenario: Each --features adds to the built-in scenarios
      Given a file "a/a.feature" with "Feature: A\n  Scenario: Mine\n    Given the daemon is installed\n    And a running daemon\n    Then `faulty-daemon ready` succeeds\n"
      And a file "b/b.feature" with "Feature: B\n  Scenario: Mine too\n    Then `true` succeeds\n"
      Then `daemon-check --features a --features b Mine Stdin` exits 0
      And stdout contains "3 passed"

    Scenario: Setup runs before each scenario, with a shared cache
      Given I successfully run `set-key setup 'echo >> "$CACHE/runs"; wc -l < "$CACHE/runs" >> "$SUBJECT_DIR/counts"'`
      Then `daemon-check --test-threads 1 Stdin` exits 0
      And the file "counts" is "1\n2\n3\n4"

    @root
    Scenario Outline: The daemon runs as the subject's user, in mode <mode>
      Given I successfully run `set-key user nobody; set-key mode <mode>`
      And I successfully run `set-key start 'grep -E "^Uid:(.65534){4}$" /proc/self/status && exec faulty-daemon <subcommand>'`
      Then `daemon-check "<title>"` exits 0

      Examples:
        | mode    | subcommand | title              |
        | forking | start      | Stop never signals |
        | pid1    | run        | reaps an orphan    |
