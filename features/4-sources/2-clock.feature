Feature: With no source, the command runs by the clock
  It is cron without overlap or lost output. Unit tests cover the schedules' syntax.

  Rule: Ticks

    Scenario: A tick adds no argument, and its output and results are kept
      When I successfully run `poll start --once -- sh -c 'echo "$# $POLL_EVENT"; echo x > "$POLL_OUT/dump"'`
      Then stdout contains "| 0 tick"
      And the directory "out" holds exactly "dump"

    Scenario: Runs never overlap, and those that were missed meanwhile do not pile up
      When I successfully run `poll start --daemon --interval 10ms --shell 'echo in >> ran; wait-for go; echo out >> ran'`
      Then wait until `poll status` prints "for 1s"
      And the file "ran" is "in"
      And the JSON from `poll items --format json` has 1 entry with {"event": "tick"}
      When a file "go"
      Then wait until the file "ran" matches "\A(in\nout\n){3}"

    Scenario: A restart waits for the next tick, and wake and --once run it now
      Given a file "poll.toml" with "[[job]]\ninterval = '1h'\nshell = 'echo >> ran'\n"
      And I successfully run `poll start --daemon`
      And the poller has finished a cycle
      When I successfully run `poll restart`
      Then `poll status` prints "next run"
      When I successfully run `poll wake --wait && poll stop && poll start --once`
      Then the file "ran" has 3 lines

    Scenario: A tick gets one attempt, and a later success clears its warning
      When I successfully run `poll start --daemon --interval 1h --retry-delay 0 --shell 'echo >> ran; test -e fixed'`
      Then wait until `poll health` exits 1
      When I successfully run `poll wake --wait`
      Then the file "ran" has 2 lines
      And the JSON from `poll status --format json` at "jobs.0.failed" is 1
      When I successfully run `touch fixed; poll wake --wait`
      Then `poll health` exits 0

    Scenario: A tick that a crash cut short runs again, once its old command has gone
      Given a file "poll.toml" with "[[job]]\ninterval = '1h'\nshell = 'echo in >> ran; wait-for go; echo out >> ran'\n"
      And I successfully run `poll start --daemon`
      And wait until the file "ran" exists
      When I send SIGKILL to the poller
      And the poller has gone
      And I successfully run `poll start --daemon`
      And wait until `poll logs` prints "waiting for a command of the previous poller"
      And a file "go"
      Then wait until the file "ran" is "in\nout\nin\nout"

    Scenario: A deferred tick never reaches the source that replaces the clock
      Given a file "poll.toml" with "[[job]]\nname = 'j'\nretry-delay = '50ms'\nshell = 'touch began; exit 75'\n"
      And I successfully run `poll start --daemon`
      And wait until the file "began" exists
      When a file "poll.toml" with "[[job]]\nname = 'j'\nlist-command = 'echo a'\nshell = 'echo $1 >> ran'\n"
      And I successfully run `poll reload && poll wake --wait && poll stop && poll start --once`
      Then the file "ran" is "a"

  Rule: --cron

    Scenario: A first start waits, and status shows the time, which is local
      Given the environment variable TZ is "XXX-5:30"
      When I successfully run `poll start --daemon --cron '0 12 29 feb *' --shell 'touch ran'`
      Then `poll status` prints "-02-29T06:30:00Z"
      When I successfully run `poll stop`
      Then the file "ran" does not exist

    Scenario: --timezone overrides the system's zone, and a dry run prints three times
      When I successfully run `TZ=UTC0 poll start --dry-run --cron '0 12 L feb *' --timezone XXX-5:30 -- true`
      Then stdout matches "next times: (\d{4}-02-2[89]T12:00:00\+05:30(, |\n)){3}"

    Scenario Outline: <zone> is refused rather than read as UTC
      Then `<variable> poll start --daemon --cron '0 7 * * *' <flag> -- true` exits 2
      And stderr contains "<zone>"
      And stderr is one line

      Examples:
        | zone       | variable      | flag                  |
        | Asia/Tokio | TZ=Asia/Tokio |                       |
        | CET-1CEST  | TZ=CET-1CEST  |                       |
        | Mars/Base  |               | --timezone Mars/Base  |
        | UTC+2      |               | --timezone UTC+2      |

    Scenario: @reboot runs at the first start and not at a restart
      Given a file "poll.toml" with "[[job]]\nname = 'boot'\ncron = '@reboot'\nshell = 'echo >> ran'\n[[job]]\nname = 'other'\nrun = 'true'\n"
      When I successfully run `poll start --once && poll start --daemon && poll wake --wait && poll stop`
      Then the file "ran" is one line

    @root @namespace @needs-unshare
    Scenario: @reboot runs again in a new container
      Given a file "poll.toml" with "[[job]]\nname = 'boot'\ncron = '@reboot'\nshell = 'echo >> ran'\n[[job]]\nname = 'other'\nrun = 'true'\n"
      When I successfully run `poll start --once && unshare --pid --fork --mount-proc poll start --once`
      Then the file "ran" has 2 lines

    Scenario Outline: <expression> is refused, by field
      Then `poll start --cron '<expression>' -- true` exits 2
      And stderr is one line
      And stderr contains "<message>"

      Examples:
        | expression          | message                       |
        | 0 25 * * *          | the hour field '25'           |
        | 0 0 * * friday      | the day of week field 'friday' |
        | 0 0 * * * backup.sh | five fields                   |
