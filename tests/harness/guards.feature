Feature: The runner reports true results, and cleans up
  `daemon-check` is the stand-alone command, here run on small features and subjects. `harness` is the
  same executable as `cargo test` runs it.

  Background:
    Given a file "daemon-check.toml" with "name = 'x'\nstart = 'true'\npidfile = 'pid'\n"

  Scenario: An undefined step fails the run
    Given a file "f/a.feature" with "Feature: F\n  Scenario: S\n    Given a step that nobody wrote\n"
    Then `daemon-check f::a:: --features f` exits 2
    And stdout contains "undefined step: a step that nobody wrote"
    And stdout contains "1 without a verdict"

  Scenario: A run of no scenarios fails
    Given a directory "empty"
    Then `daemon-check --features empty` exits 2
    And stderr contains "empty contains no .feature file"
    And `daemon-check "no title is like this"` exits 2
    And stderr contains "no scenario to run"
    And `harness --subject daemon-check.toml "no title is like this"` exits 2

  Scenario: Under cargo test, a filter may match only in another test binary
    Then `harness "no title is like this"` exits 0
    And `harness --list init` exits 0
    And the directory "." holds exactly "daemon-check.toml"

  Scenario: Every general check can fail
    Given a file "f/a.feature" with:
      """
      Feature: F
        Scenario Outline: S
          Given a file "d/a" with "{"n": 1}"
          When I run `echo one; echo two`
          Then <check>

          Examples:
            | check                                           |
            | the exit code is 1                              |
            | the exit code is not 0                          |
            | stdout contains "three"                         |
            | stdout contains "o" once                        |
            | stdout does not contain "two"                   |
            | stdout is "one"                                 |
            | stdout is one line                              |
            | stdout is empty                                 |
            | stderr matches "one"                            |
            | `false` succeeds                                |
            | `echo a` prints "b"                             |
            | the file "d" exists                             |
            | the file "d/a" does not exist                   |
            | the file "d/b" does not contain "x"             |
            | the directory "d" is empty                         |
            | the directory "d" holds exactly "a, b"             |
            | the JSON in "d/a" at "m" is null                |
            | the JSON in "d/a" includes {"n": 2}             |
            | the JSON in "d/a" has no entry with {"n": 1}    |
            | the JSON from `absent` has no entry with 1      |
            | a process named "sleep" is running              |
            | wait until the file "d/b" exists                |
      """
    Then `daemon-check f::a:: --features f --timeout 2s` exits 1
    And stdout contains "0 passed, 22 failed"
    And stdout contains "\nexpected: " 22 times

  Scenario Outline: A bad subject file is refused with its line
    Given a file "s.toml" with "name = 'x'\nstart = 'true'\n<third line>\n"
    Then `daemon-check --subject s.toml` exits 2
    And stderr contains "<message>"

    Examples:
      | third line                 | message                                        |
      | pidfil = 'a'               | s.toml:3: unknown field `pidfil`               |
      | pidfile = 7                | s.toml:3: invalid type                         |
      | pidfile = '../outside.pid' | s.toml:3: `../outside.pid` must be a plain path |
      | stop = 'true'              | s.toml:1: missing field `pidfile`              |

  @needs-python3
  Scenario: A second instance is counted while it is still forking
    Given a file "s.toml" with:
      """
      name = "x"
      start = "python3 relay.py"
      pidfile = "pid"

      [files]
      "relay.py" = '''
      import os, time
      for _ in range(100):
          if os.fork():
              os._exit(0)
      os.write(os.open("pid", os.O_WRONLY | os.O_CREAT), b"%d\n" % os.getpid())
      time.sleep(600)
      '''
      """
    Then `daemon-check --subject s.toml --timeout 10s "Deleting the pidfile"` exits 1
    And stdout matches "^actual: +2 instances"

  Scenario: What a subject does not declare is not applicable, in every report
    Given a file "s.toml" with "name = 'x'\nstart = 'sleep 600 & echo $! > pid'\npidfile = 'pid'\n"
    Then `daemon-check --subject s.toml --json r.json --junit r.xml "Stop never signals"` exits 2
    And stderr contains "nothing was judged for x"
    And stdout contains "0 passed, 0 failed, 0 skipped, 1 not applicable"
    And the JSON in "r.json" includes [{"result": "not-applicable", "detail": "the subject declares no `stop`"}]
    And the file "r.xml" contains "<skipped"

  Scenario: A failure says what was expected, what the kernel showed and why it matters
    When I successfully run `{ cat "$REPO/harness/src/faulty/subject.toml"; printf '[env]\nFAULT = "single-fork"\n'; } > s.toml`
    Then `daemon-check --subject s.toml --junit r.xml "does not lead"` exits 1
    And stdout contains "expected: a session id other than its pid"
    And stdout matches "^actual: +pid \d+ .* session \d+"
    And stdout contains "why:      A session leader"
    And the file "r.xml" contains "<failure"

  Scenario: A missing program skips a scenario, but fails it in CI
    Given a file "f/a.feature" with "Feature: F\n  Scenario: R\n    Then `true` succeeds\n  @needs-no-such-program\n  Scenario: S\n    Then `true` succeeds\n"
    Then `daemon-check f::a:: --features f` exits 0
    And stdout contains "`no-such-program` is not installed"
    And stdout contains "1 passed, 0 failed, 1 skipped"
    And `CI=true daemon-check f::a:: --features f` exits 2

  Scenario: A step that blocks is ended at its deadline
    Given a file "f/a.feature" with "Feature: F\n  Scenario: S\n    Given I run `mkfifo pipe`\n    And a file "pipe"\n"
    Then `daemon-check f::a:: --features f --timeout 2s` exits 1
    And stdout contains "blocked for over 6s"

  Scenario: A process from outside the scenario is never signalled
    Given I run `echo $$ > outsider; exec sleep 600` in the background
    And wait until the file "outsider" is one line
    And a file "f/a.feature" with:
      """
      Feature: F
        Scenario: S
          Given I successfully run `cp ${ROOT}/outsider pid`
          And I run `exec sleep 600` in the background
          And the pidfile to watch is "pid"
          When I send SIGKILL to the daemon
      """
    Then `daemon-check f::a:: --features f --no-namespace --timeout 2s` exits 1
    And stdout contains "expected: a pidfile that names a running daemon"
    And the process whose pid is in "outsider" is running

  Scenario: Time that a scenario spends waiting for a CPU does not count towards a timeout
    Six shells share one core, and each needs a fixed amount of CPU time, well within the timeout.

    Given a program "spin" with:
      """
      #!/bin/sh
      until read -r _ _ _ _ _ _ _ _ _ _ _ _ _ user system _ < /proc/$$/stat && [ $((user + system)) -ge 30 ]; do :; done
      """
    And a file "f/a.feature" with:
      """
      Feature: F
        Scenario: S
          Then `for i in 1 2 3 4 5 6; do spin & done; wait` succeeds
      """
    And I save the output of `taskset -cp $$ | sed 's/.*: //; s/[,-].*//'` as CORE
    Then `taskset -c $CORE daemon-check f::a:: --features f --timeout 1s` exits 0

  Scenario: An exclusive scenario runs alone, and a race is repeated
    Given a file "f/a.feature" with:
      """
      Feature: F
        @exclusive
        Scenario: Alone
          Then `echo alone >> ${ROOT}/order` succeeds
        @race
        Scenario: Repeated
          Then `echo repeated >> ${ROOT}/order` succeeds
      """
    Then `daemon-check f::a:: --features f` exits 0
    And the file "order" matches "\A(repeated\n){10}alone\n\z"

  Scenario: Each scenario has its own port
    Given a file "f/a.feature" with:
      """
      Feature: F
        Scenario Outline: S
          Then `echo $PORT >> ${ROOT}/ports; until [ $(wc -l < ${ROOT}/ports) = 3 ]; do sleep 0.05; done` succeeds

          Examples:
            | n |
            | 1 |
            | 2 |
            | 3 |
      """
    Then `daemon-check f::a:: --features f --test-threads 3` exits 0
    And `echo $PORT | sort -u - ports` succeeds
    And stdout matches "\A(\d{5}\n){4}\z"

  @namespace @needs-ipcmk
  Scenario: Shared memory does not outlive its scenario
    Given a file "f/a.feature" with "Feature: F\n  Scenario: S\n    Then `ipcmk -M 4096 && touch /dev/shm/leak` succeeds\n"
    Then `daemon-check f::a:: --features f` exits 0
    And the file "/proc/sysvipc/shm" is one line
    And the file "/dev/shm/leak" does not exist

  Rule: Nothing outlives its scenario
    Background:
      Given a file "f/a.feature" with:
        """
        Feature: F
          Scenario: S
            Given I successfully run `trap '' TERM HUP; setsid sh -c 'sleep 600 & exec sleep 600' &`
            And wait until a process named "sleep" is running
            And a file "${ROOT}/started"
            Then I run `until [ -e ${ROOT}/go ]; do sleep 0.05; done`
        """
      And the environment variable TMPDIR is "${ROOT}"

    Scenario Outline: A daemon that ignores stop is ended with its scenario
      Given a file "go"
      Then `daemon-check f::a:: --features f <option>` exits 0
      And no process is left
      And the directory "." holds exactly "daemon-check.toml, f, go, started"

      Examples:
        | option         |
        | --quiet        |
        | --no-namespace |

    Scenario Outline: Killing the runner ends the scenarios in flight
      Given I run `exec daemon-check f::a:: --features f <option>` in the background
      And wait until the file "started" exists
      When I send SIGKILL to the background command
      Then wait until no process is left

      Examples:
        | option         |
        | --quiet        |
        | --no-namespace |
