Feature: What the command is given

  Background:
    Given a file "inbox/a.tar.gz"
    And a program "show" with:
      """
      #!/bin/sh
      printf '%s\n' "$@" | sed "s|$ROOT/inbox/.working/[0-9a-f]*|CLAIM|" > arguments
      """

  Scenario: Placeholders
    When I successfully run `poll start --once --dir inbox --settle 0 -- show {} {/} {/.} {.} {//} {out}/x '{{}}' '{other}'`
    Then the file "arguments" is "CLAIM/a.tar.gz\na.tar.gz\na.tar\nCLAIM/a.tar\nCLAIM\nCLAIM.out/x\n{}\n{other}"

  Scenario: With no placeholder for the item, it comes last
    When I successfully run `poll start --once --dir inbox --settle 0 -- show -o {out}`
    Then the file "arguments" is "-o\nCLAIM.out\nCLAIM/a.tar.gz"

  Scenario: Variables
    When I successfully run:
      """
      poll start --once --name scans --dir inbox --settle 0 \
        --shell 'show "$1" "$POLL_ITEM" "$POLL_NAME" "$POLL_JOB" "$POLL_EVENT" "$POLL_ATTEMPT" "$POLL_OUT"'
      """
    Then the file "arguments" is "CLAIM/a.tar.gz\nCLAIM/a.tar.gz\na.tar.gz\nscans\nnew\n1\nCLAIM.out"

  Scenario: POLL_ID is the same on every attempt, and differs for a second upload of the name
    Given a program "once" with:
      """
      #!/bin/sh
      poll start --once --dir inbox --settle 0 --retry-delay 0 --shell 'echo $POLL_ID >> ids; [ $POLL_ATTEMPT = 2 ]'
      """
    When I run `once; echo x > inbox/a.tar.gz; once`
    Then `uniq -c ids | awk '{printf "%s,", $1}'` prints "2,2,"

  Scenario: It has its own session, default signals and no input
    When I successfully run:
      """
      trap '' INT QUIT
      echo typed | poll start --once --dir inbox --settle 0 --shell '
        readlink /proc/$$/fd/0 > properties
        [ "$(cut -d " " -f 5,6 /proc/$$/stat)" = "$$ $$" ] && echo leader >> properties
        exec grep -E "^Sig(Blk|Ign)" /proc/self/status >> properties'
      """
    Then the file "properties" matches "\A/dev/null\nleader\nSigBlk:\s0+\nSigIgn:\s0+([01]80000000)?$"

  Scenario: A child that only keeps the output open is left running
    When I successfully run `poll start --once --dir inbox --settle 0 --shell 'wait-for never & echo $! > child.pid'`
    Then the file "inbox/done/a.tar.gz" exists
    And the process whose pid is in "child.pid" is running

  Scenario: Its output is shown to the poller's user, and is not in the heartbeat
    When I run `TOKEN=hunter2 poll start --once --dir inbox --settle 0 --attempts 1 --shell 'echo "token $TOKEN" >&2; exit 3'`
    Then `poll items` prints "exit 3: token hunter2"
    And the file ".poll/poll-status.json" contains "exit 3"
    And the file ".poll/poll-status.json" does not contain "hunter2"

  Scenario: --parallel runs that many at once, and no more
    Given I successfully run `for name in b c d e; do echo x > inbox/$name; done`
    When I successfully run `poll start --daemon --dir inbox --settle 0 -P 3 --shell 'echo >> begun; wait-for go'`
    Then wait until the JSON from `poll status --format json` at "jobs.0" is {"running": 3, "waiting": 2}
    And wait until the file "begun" has 3 lines
    When a file "go" arrives
    Then wait until the directory "inbox/done" holds exactly "a.tar.gz, b, c, d, e"

  Scenario: A slow job and a broken one do not block a third
    Given a file "poll.toml" with:
      """
      job = [
        { name = "slow", dir = "inbox", settle = "0s", shell = "touch begun; wait-for never" },
        { name = "broken", dir = "gone", run = ["true"] },
        { name = "quick", dir = "other", settle = "0s", run = ["true"] },
      ]
      """
    And I successfully run `mkdir gone other; poll start --daemon; wait-for begun; mv gone away`
    And wait until `poll health` exits 2
    When a file "other/b" arrives
    Then wait until the file "other/done/b" exists

  Scenario Outline: <flood> does not grow the poller
    Given I successfully run `poll start --daemon --logfile /dev/null --dir inbox --settle 0 --shell 'wait-for go; <command>'`
    And the poller is running
    And I save the output of `awk '/VmHWM/ {print $2}' /proc/${PID}/status` as BEFORE
    When a file "go" arrives
    Then wait until the file "inbox/done/a.tar.gz" exists
    And `awk '/VmHWM/ {print $2; exit $2 > ${BEFORE} + 5000}' /proc/${PID}/status` succeeds
    And `test $(poll items a.tar.gz | wc -c) -lt 6000` succeeds

    Examples:
      | flood               | command                                   |
      | A flood of lines    | seq -f %0999.0f 10000                     |
      | A line without end  | head -c 10000000 /dev/zero \| tr -c x x   |
