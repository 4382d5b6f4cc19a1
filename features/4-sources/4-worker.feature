Feature: A command that stays alive
  With --worker the command reads a line of JSON for each item, and answers with a line. This one
  keeps what it is sent in "sent", and runs each item's file as a script that gives the answer.

  Background:
    Given a directory "inbox"
    And a program "serve" with:
      """
      #!/bin/sh
      echo $$ >> pids
      while read -r line; do
        printf '%s\n' "$line" >> sent
        item=${line#*'"item":"'} out=${line#*'"out":"'}
        out=${out%%'"'*}
        . "${item%%'"'*}"
      done
      touch read-eof
      """
    And a file "poll.toml" with:
      """
      [[job]]
      dir = "inbox"
      settle = 0
      retry-delay = 0
      attempts = 2
      worker = true
      run = "serve"
      """

  Scenario: One process handles every item, and is told when there are no more
    Given a file "inbox/a" with "echo x > $out/result; echo working >&2; echo ok"
    And a file "inbox/b" with "test -e $out/result && echo fail || echo ok"
    When I successfully run `poll start --once`
    Then stdout contains "a | working"
    And the file "pids" is one line
    And the directory "inbox/done" holds exactly "a, b, result"
    And the JSON in "sent" has an entry with {"name": "a", "event": "new", "attempt": 1, "json": null}
    And the file "read-eof" exists

  Scenario: The source's JSON comes with the item
    Given a file "listing" with "{"id": "./a", "size": 3}"
    And a file "a" with "echo ok"
    When I successfully run `poll start --once --list-command 'cat listing' --key id --worker -- serve`
    Then the JSON in "sent" includes {"item": "./a", "json": {"id": "./a", "size": 3}}

  Scenario Outline: The answer "<answer>" means <meaning>
    Given a file "inbox/a" with "[ -e again ] && echo ok || { touch again; echo '<answer>'; }"
    When I successfully run `poll start --daemon`
    Then wait until the JSON from `poll items --format json` has an entry with {"state": "<state>", "attempts": <attempts>}
    And `poll items a` prints "the worker said: <answer>"
    And the file "pids" is one line

    Examples:
      | answer         | meaning                | state  | attempts |
      | ok, 3 rows     | done                   | done   | 1     |
      | retry no lock  | a failed attempt       | done   | 2     |
      | later          | deferred, at no cost   | done   | 1     |
      | fail: no total | failed at once         | failed | 1     |

  Scenario Outline: A worker that <fault> costs that item an attempt, and is replaced
    Given a file "inbox/a" with "echo x > $out/partial; <script>"
    And a file "inbox/b" with "echo ok"
    And I successfully run `echo 'item-timeout = "3s"' >> poll.toml; sed -i 's/attempts = 2/attempts = 1/' poll.toml`
    Then `poll start --once` exits 1
    And stdout contains "<reason>"
    And the directory "inbox/failed" holds exactly "a"
    And the directory "inbox/done" holds exactly "b"
    And the file "pids" has 2 lines

    Examples:
      | fault          | script         | reason                                  |
      | dies           | exit 0         | the worker died (exit 0)                |
      | hangs          | wait-for never | timed out after 3s                      |
      | logs to stdout | echo working   | it must answer ok, retry, later or fail |

  Scenario: A surplus line is never taken for the next item's answer
    Given a file "inbox/a" with "printf 'ok\012ok\012'"
    And a file "inbox/b" with "echo fail"
    When I run `poll start --once`
    Then the directory "inbox/failed" holds exactly "b"

  Scenario: A worker that ends between items costs no item an attempt
    Given a file "inbox/a" with "echo ok; exec >&-; wait-for go; exit"
    And I successfully run `poll start --daemon; poll wake --wait; touch go; cp pids pid`
    And wait until the process whose pid is in "pid" has gone
    When I successfully run `echo 'echo ok' > b; mv b inbox`
    Then wait until the JSON from `poll items --format json` has 2 entries with {"state": "done", "attempts": 1}

  Scenario Outline: A worker that <case> after each reply costs the next item nothing
    Given I successfully run `for name in 1 2 3 4 5 6; do echo x > inbox/$name; done`
    When I successfully run `poll start --once --dir inbox --settle 0 --attempts 1 --worker --shell 'read -r line; echo ok; <script>'`
    Then the directory "inbox/done" holds exactly "1, 2, 3, 4, 5, 6"
    And the JSON from `poll history --format json` has 6 entries with {"outcome": "success"}

    Examples:
      | case                   | script              |
      | exits                  | exit                |
      | cleans up, and exits 3 | sleep 0.2; exit 3   |
      | closes its stdin       | exec <&-; sleep 0.2 |

  Scenario: A worker that dies on a later item costs that item an attempt
    Given a file "inbox/a" with "echo ok"
    And a file "inbox/b" with "echo >> b-ran; exit 3"
    When I run `touch -d @1 inbox/a; poll start --once`
    Then the directory "inbox/failed" holds exactly "b"
    And the file "b-ran" has 2 lines

  Scenario: A worker that exits without reading anything uses attempts, and is not restarted without end
    Given a file "inbox/a"
    Then `poll start --once --dir inbox --settle 0 --attempts 2 --retry-delay 0 --worker --shell 'echo >> starts'` exits 1
    And the file "starts" has 2 lines

  Scenario: A result that a child of the worker still writes is waited for
    Given a file "inbox/a" with "{ wait-for go; echo whole; } > $out/result & echo ok"
    And I successfully run `poll start --daemon`
    And wait until `poll items` prints "has the claim or {out} open"
    And the file "inbox/done/result" does not exist
    When a file "go"
    Then wait until the file "inbox/done/result" is "whole"

  Scenario: After "retry", a child that uses the output directory is ended, and the worker is not
    Given a file "inbox/a" with:
      """
      if [ -e locked ]; then flock -n lock echo ok || echo fail; else
        (cd $out; exec flock $ROOT/lock sh -c 'touch $ROOT/locked; wait-for never') >&2 &
        wait-for locked; echo retry
      fi
      """
    When I run `poll start --once`
    Then the file "inbox/done/a" exists
    And the file "pids" is one line

  Scenario: A helper that the worker starts and keeps is left running
    Given a file "inbox/a" with "wait-for never >&2 & echo $! > helper.pid; echo ok"
    When I successfully run `poll start --once`
    Then the process whose pid is in "helper.pid" is running

  Scenario Outline: The worker's text is not in the heartbeat: <line>
    Given a file "inbox/a" with "echo <line>"
    When I run `poll start --once`
    Then `poll items a` prints "hunter2"
    And the file ".poll/poll-status.json" does not contain "hunter2"

    Examples:
      | line         |
      | fail hunter2 |
      | hunter2      |

  Scenario: --parallel runs that many workers
    Given a file "inbox/a" with "touch a; wait-for b; echo ok"
    And a file "inbox/b" with "touch b; wait-for a; echo ok"
    And a file "inbox/c" with "echo ok"
    When I successfully run `echo 'parallel = 2' >> poll.toml; poll start --once`
    Then the directory "inbox/done" holds exactly "a, b, c"
    And the file "pids" has 2 lines

  Scenario: Stop waits for the answer, and ends a worker that ignores the end of its input
    Given a file "inbox/a" with "touch began; wait-for go; echo ok; wait-for never"
    And I successfully run `poll start --daemon`
    And wait until the file "began" exists
    When I run `poll stop` in the background
    And the poller has noticed that it must stop
    And a file "go"
    Then the background command exits 0
    And the directory "inbox/done" holds exactly "a"
    And wait until no process is left

  @needs-python3
  Scenario: The Python example handles any name
    Given I successfully run `printf abc > "inbox/$(printf 'caf\351 "1"\012.txt')"`
    When I successfully run `poll start --once --dir inbox --settle 0 --worker -- "$REPO/examples/worker.py"`
    Then `cat inbox/done/*.sha256` prints "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"

  Scenario: A dead poller's worker is waited for, even with a new state root
    Given a file "inbox/a" with "echo in >> ran; wait-for go; echo out >> ran; echo ok"
    And I successfully run `poll start --daemon; wait-for ran`
    When I send SIGKILL to the poller
    And the poller has gone
    And I run `poll start --once --state-root other` in the background
    And wait until the background output contains "waiting for a command of the previous poller"
    And a file "go"
    Then the background command exits 0
    And the file "ran" is "in\nout\nin\nout"

  Scenario: One job does not wait for the worker that another left behind
    Given a file "a" with "touch began; wait-for go; echo ok"
    And a file "poll.toml" with:
      """
      [[job]]
      name = "slow"
      list-command = "echo ./a"
      worker = true
      run = "serve"

      [[job]]
      name = "quick"
      list-command = "echo b"
      shell = 'test -e killed || { wait-for began; touch killed; kill -KILL $PPID; }'
      """
    When I run `poll start; poll start --daemon`
    Then wait until the JSON from `poll items --format json` has an entry with {"job": "quick", "state": "done"}
