Feature: An attempt is its whole process tree
  Each attempt has its own session. What a failed attempt started is ended before the next one, and
  what a successful one still writes is waited for.

  Background:
    Given a file "inbox/a"
    # Runs until "go" exists, and holds "lock" meanwhile. Its arguments are a prefix such as setsid.
    And a program "start-child" with:
      """
      #!/bin/sh
      "$@" sh -c 'exec 9> "$ROOT/lock"; flock 9; echo $$ > "$ROOT/child.pid"; wait-for go' &
      wait-for child.pid
      """

  Scenario: The command leads a session, so a prompt fails instead of hanging
    When I run `poll start --once --dir inbox --settle 0 --attempts 1 --shell 'read answer < /dev/tty'` in a terminal
    Then wait until the file "inbox/failed/a" exists

  Rule: After a failure, every process of the attempt has gone before the next attempt

    Scenario Outline: <case>
      Given a program "work" with:
        """
        #!/bin/sh
        [ "$POLL_ATTEMPT" = 1 ] || exec flock -n "$ROOT/lock" true
        <first attempt>
        exit 1
        """
      When I run `poll start --once --dir inbox --settle 0 --attempts 2 --retry-delay 0 <options> -- work`
      Then the file "inbox/done/a" exists
      And the process whose pid is in "child.pid" has gone

      Examples:
        | case                                          | options           | first attempt                                |
        | A background child                            |                   | start-child                                  |
        | A child in another process group              |                   | start-child timeout 600                      |
        | A child with an empty environment             |                   | start-child env -i PATH="$PATH" ROOT="$ROOT" |
        | A child that ignores SIGTERM                  |                   | trap '' TERM; start-child                    |
        | A daemon that uses the output directory       |                   | cd "$POLL_OUT"; start-child setsid           |
        | A child in another group, after a timeout     | --item-timeout 3s | start-child timeout 600; wait-for never      |
        | A child with its own session, after a timeout | --item-timeout 3s | set -- setsid; . start-child; wait-for never |

    Scenario: A daemon that uses neither the claim nor the output directory is left running
      When I run `poll start --once --dir inbox --settle 0 --attempts 1 --shell 'start-child setsid; exit 1'`
      Then the file "inbox/failed/a" exists
      And the process whose pid is in "child.pid" is running

    Scenario: The processes of another attempt are left alone
      Given a file "inbox/b"
      And a program "work" with:
        """
        #!/bin/sh
        [ "$POLL_NAME" = b ] || { start-child; exec wait-for go; }
        wait-for child.pid
        wait-for never &
        exit 65
        """
      When I successfully run `poll start --daemon --dir inbox --settle 0 -P 2 -- work`
      Then wait until the file "inbox/failed/b" exists
      And the process whose pid is in "child.pid" is running

    Scenario: A forced stop ends a child in another process group
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'start-child timeout 600; wait-for never'`
      And I successfully run `wait-for child.pid`
      When I successfully run `poll stop --force`
      Then `flock -n lock true` succeeds

    Scenario: A forced stop ends the children of many jobs at once
      Given I successfully run `for n in $(seq 40); do echo "@reboot flock -s lock timeout 600 sh -c 'echo $n >> began; sleep 600' & wait"; done > jobs`
      And I successfully run `HOME=$ROOT poll start --daemon --crontab jobs`
      And wait until the file "began" has 40 lines
      When I successfully run `poll stop --force`
      Then `flock -n lock true` succeeds

    Scenario Outline: After a crash of the poller, a child that outlives its command is ended: <case>
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'echo $$ > leader.pid; start-child <prefix>; wait-for crashed'`
      And I successfully run `wait-for child.pid; poll wake`
      When I send SIGKILL to the poller
      And a file "crashed"
      And wait until the process whose pid is in "leader.pid" has gone
      Then `poll start --once <options> --dir inbox --attempts 1 --shell 'flock -n lock true'` succeeds
      And stdout contains "waiting for a command of the previous poller"
      And the file "inbox/done/a" exists

      Examples:
        | case                        | prefix                             | options            |
        | in another process group    | timeout 600                        |                    |
        | with an empty environment   | env -i PATH="$PATH" ROOT="$ROOT"   |                    |
        | found from a new state root |                                    | --state-root other |

    Scenario: A command that leads only a process group, as in release 0.1.0, is waited for
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell 'echo "$$" > leader.pid; echo "$POLL_OUT" > out; wait-for crashed'`
      And I successfully run `wait-for out`
      And I run `POLL_OUT=$(cat out) timeout 600 sh -c 'touch began; wait-for go' & echo $$ > bystander.pid; wait-for never` in the background
      And I successfully run `wait-for began`
      When I send SIGKILL to the poller
      And a file "crashed"
      And wait until the process whose pid is in "leader.pid" has gone
      And I successfully run `poll start --daemon --state-root other --dir inbox -- true`
      Then wait until `poll status --state-root other` prints "a command of the previous poller"
      When a file "go"
      Then wait until the file "inbox/done/a" exists
      And the process whose pid is in "bystander.pid" is running

  Rule: After exit 0, the attempt is over when nothing of it uses its directories

    Scenario: A result that a child writes shortly after the exit is published
      When I successfully run:
        """
        poll start --once --dir inbox --settle 0 --output-dir results --shell '
          leader=$$
          (while kill -0 $leader 2> /dev/null; do sleep 0.05; done; echo late > "$POLL_OUT/result") &'
        """
      Then the file "results/result" is "late"

    Scenario Outline: A process that <case> is waited for, and items names it
      Given I successfully run `poll start --daemon --dir inbox --settle 0 --shell '<script>'`
      Then wait until `poll items` prints "has the claim or {out} open (pid "
      And the file "inbox/done/a" does not exist
      When a file "go"
      Then wait until the file "inbox/done/a" exists

      Examples:
        | case                                 | script                             |
        | writes a result                      | start-child > "$POLL_OUT/result"   |
        | reads the input                      | start-child 3< "$1"                |
        | has {out} as its working directory   | cd "$POLL_OUT"; start-child        |

    Scenario: A process that closes its result and keeps running is not waited for any longer
      Given a program "work" with:
        """
        #!/bin/sh
        sh -c 'echo $$ > child.pid; wait-for go; echo whole; exec wait-for never > /dev/null' > "$POLL_OUT/result" &
        """
      And I successfully run `poll start --daemon --dir inbox --settle 0 --output-dir results -- work`
      And wait until `poll items` prints "has the claim or {out} open"
      When a file "go"
      Then wait until the file "results/result" is "whole"
      And the process whose pid is in "child.pid" is running

    Scenario: --item-timeout bounds the wait, and the incomplete result is not published
      When I run `poll start --once --dir inbox --settle 0 --attempts 1 --item-timeout 3s --output-dir results --shell 'start-child > "$POLL_OUT/result"'`
      Then stdout contains "timed out after 3s"
      And the file "inbox/failed/a" exists
      And the file "results/result" does not exist
      And the process whose pid is in "child.pid" has gone

    Scenario: --item-timeout does not fail a success for a child that uses nothing of it
      When I successfully run `poll start --once --dir inbox --settle 0 --item-timeout 4s --shell 'start-child'`
      Then the process whose pid is in "child.pid" is running

    Scenario: A process of the session that is left running is named in a warning
      When I successfully run `poll start --once --dir inbox --settle 0 --shell 'start-child' > log`
      Then `grep "not waited for: .*sh (pid $(cat child.pid))" log` succeeds

    Scenario: A daemon that only started in the output directory is left running
      When I successfully run `poll start --once --dir inbox --settle 0 --shell 'cd "$POLL_OUT"; start-child setsid'`
      Then the file "inbox/done/a" exists
      And the process whose pid is in "child.pid" is running

    Scenario: A daemon that is writing a result is waited for until it has finished
      Given a program "work" with:
        """
        #!/bin/sh
        setsid sh -c 'wait-for go; echo whole' > "$POLL_OUT/result" &
        """
      And I successfully run `poll start --daemon --dir inbox --settle 0 --output-dir results -- work`
      And wait until I successfully run `poll status | grep -E 'on a for ([7-9]|[0-9]{2})s'`
      When a file "go"
      Then wait until the file "results/result" is "whole"

    Scenario: A process that is left running cannot write among another item's results
      Given I successfully run `echo x > inbox/b; touch -d @1 inbox/a`
      And a program "work" with:
        """
        #!/bin/sh
        cd "$POLL_OUT"
        if [ "$POLL_NAME" = a ]; then
          setsid sh -c 'wait-for began; echo a > result; touch "$ROOT/wrote"' &
        else
          echo b > result; touch "$ROOT/began"; wait-for wrote
        fi
        """
      When I successfully run `poll start --once --dir inbox --settle 0 --after keep --output-dir results -- work`
      Then the file "results/result" is "b"

  Rule: A command that the poller's own shutdown kills has not failed

    Scenario Outline: <case>
      Given a file "poll.toml" with:
        """
        [[job]]
        interval = "1d"
        shell = '[ ! -e command.pid ] || exec touch repeated; <trap> echo $$ > pid; mv pid command.pid; wait-for never'
        """
      And I successfully run `poll start --daemon; wait-for command.pid`
      And the poller is running
      When I successfully run `kill <order>`
      And wait until the poller has gone
      And I successfully run `poll start --daemon`
      Then wait until the file "repeated" exists
      And `poll health` exits 0

      Examples:
        | case                             | trap                  | order                                |
        | The poller is signalled first    |                       | -TERM ${PID} -$(cat command.pid)     |
        | The command is signalled first   |                       | -TERM -$(cat command.pid) ${PID}     |
        | A shell reports the signal as 143 | trap "exit 143" TERM; | -TERM ${PID} -$(cat command.pid)     |

    Scenario: Without a shutdown, a killed command has failed
      Then `poll start --once --dir inbox --settle 0 --attempts 1 --shell 'kill $$'` exits 1
      And stdout contains "killed by signal 15 SIGTERM"

  Scenario: A command can wait for an orphan of its own to disappear
    When I successfully run:
      """
      poll start --once --dir inbox --settle 0 --shell '
        (sleep 0.1 & echo $! > orphan.pid)
        while kill -0 "$(cat orphan.pid)" 2> /dev/null; do sleep 0.05; done'
      """
    Then the file "inbox/done/a" exists
