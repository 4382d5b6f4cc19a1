@root @namespace @needs-slurmctld @needs-slurmd @needs-sbatch @needs-munged @needs-ip
Feature: Failures of a Slurm cluster
  An item is done only if its command exited 0, and never has two attempts at once.

  Background:
    The state root is hidden from the nodes, as a local disk would be. `work` records each attempt, writes half of its
    result, and writes the rest once the file "go" exists. It also records an attempt that overlaps another.

    Given a program "on" with:
      """
      #!/bin/sh
      exec "$REPO/testbeds/slurm" exec "$ROOT/cluster" "$@"
      """
    And a program "work" with:
      """
      #!/bin/sh
      exec 9> "$ROOT/$POLL_ID.lock"
      flock -n 9 || echo "overlap" >> "$ROOT/attempts"
      echo "half" >> "$POLL_OUT/$POLL_NAME.result"
      echo "$SLURMD_NODENAME" > "$ROOT/node"
      echo "$POLL_NAME $POLL_ATTEMPT" >> "$ROOT/attempts"
      wait-for go
      echo "rest" >> "$POLL_OUT/$POLL_NAME.result"
      """
    And I successfully run:
      """
      mkdir inbox .poll
      "$REPO/testbeds/slurm" up cluster
      for node in n1 n2; do on $node mount -t tmpfs hidden .poll; done
      """

  Scenario: A node crash is a failed attempt, and the next attempt gets an empty {out}
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until the file "attempts" exists
    When I successfully run:
      """
      "$REPO/testbeds/slurm" crash cluster "$(cat node)"
      # The controller does this by itself after SlurmdTimeout.
      on login scontrol update NodeName="$(cat node)" State=DOWN Reason=crashed
      touch go
      """
    Then wait until the file "inbox/done/a" exists
    And the file "inbox/done/a.result" is "half\nrest"
    And the file "attempts" is "a 1\na 2"
    And `on login poll items a` prints "Slurm job 1 ended in a node failure"

  Scenario: scancel of a queued job is a failed attempt
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --attempts 1 --sbatch-arg=--hold -- work`
    And wait until `on login poll items` prints "Slurm job 1"
    When I successfully run `on login scancel 1`
    Then wait until the file "inbox/failed/a" exists
    And `on login poll items a` prints "Slurm job 1 was cancelled"
    And the file "attempts" does not exist

  Scenario: A command that exits 0 when its job is cancelled has not succeeded
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --attempts 1 --shell 'trap "exit 0" TERM; work || true'`
    And wait until the file "attempts" exists
    When I successfully run `on login scancel 1`
    Then wait until the file "inbox/failed/a" exists
    And the file "inbox/done" does not exist

  Scenario: After --item-timeout, the job has gone before the next attempt
    The command ignores SIGTERM, so its job stays in COMPLETING until Slurm sends SIGKILL.

    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --item-timeout 1s --shell 'trap "" TERM; [ $POLL_ATTEMPT = 1 ] || touch go; work'`
    Then wait until the file "attempts" is "a 1\na 2"
    And wait until the file "inbox/done/a.result" is "half\nrest"
    And `on login poll items a` prints "timed out after 1s"

  Scenario: stop --force cancels running and queued jobs, at no cost in attempts
    Given I successfully run `echo x > inbox/a; echo x > inbox/b; on login scontrol update NodeName=n2 State=DRAIN Reason=test`
    And I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --parallel 2 --sbatch-arg=--exclusive -- work`
    And wait until the file "attempts" exists
    And wait until `on login poll items` prints "is pending"
    When I successfully run `on login poll stop --force`
    Then `on login squeue --noheader | wc -l` prints "0"
    When I successfully run `touch go; on login poll start --once --executor slurm --dir inbox --settle 0 -- work`
    Then the file "attempts" is "a 1\na 1\nb 1"
    And the file "inbox/done/a.result" is "half\nrest"

  Scenario Outline: After <event>, the next poller reattaches the job
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    When I successfully run `<command>`
    Then `on login squeue --noheader --format=%T` prints "RUNNING"
    When I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work; touch go`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"
    And the file "inbox/done/a.result" is "half\nrest"

    Examples:
      | event   | command |
      | stop    | on login poll stop --timeout 5s |
      | SIGKILL | on login sh -c 'kill -KILL $(cat .poll/poll.pid); flock .poll/poll.pid true' |

  Scenario: A job that ended while no poller ran counts, also after Slurm has forgotten it
    Given I successfully run `on login poll start --daemon --executor slurm --list-command 'echo a' --output-dir results -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    And I successfully run `on login poll stop; touch go`
    And wait until `on login squeue --noheader --states=all --format=%T` prints "COMPLETED"
    When I successfully run:
      """
      "$REPO/testbeds/slurm" crash cluster controller
      rm cluster/controller.spool/job_state*
      "$REPO/testbeds/slurm" boot cluster controller
      """
    And I successfully run `on login poll start --once --executor slurm --list-command 'echo a' --output-dir results -- work`
    Then the file "attempts" is "a 1"
    And the file "results/a.result" is "half\nrest"

  Scenario: A job that a reload changes reattaches its Slurm job
    Given a poll.toml whose job runs `work` on each file in "inbox"
    And I successfully run `echo 'executor = "slurm"' >> poll.toml; echo x > inbox/a; on login poll start --daemon`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    When I successfully run `echo 'attempts = 5' >> poll.toml; on login poll reload; touch go`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"

  Scenario: A job that a reload removes puts its file back only after its Slurm job has gone
    Given a poll.toml whose job runs `work` on each file in "inbox"
    And I successfully run `echo 'executor = "slurm"' >> poll.toml; echo x > inbox/a; on login poll start --daemon`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    When I successfully run:
      """
      printf '[[job]]\nname = "other"\nlist-command = "true"\nrun = ["true"]\n' > poll.toml
      on login poll reload
      """
    Then wait until `on login poll status` prints "other"
    And `[ ! -e inbox/a ] || [ -z "$(on login squeue --noheader)" ]` succeeds
    When I successfully run `touch go`
    Then wait until `test -e inbox/a || test -e inbox/done/a` succeeds

  Scenario: A poller that has lost its ledger waits for the Slurm job of a claim
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    When I successfully run `on login poll stop; rm -r .poll/*`
    And I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    Then wait until `on login poll status` prints "1 running"
    When I successfully run `touch go`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" does not contain "overlap"
    And wait until the directory "inbox/.working/.slurm" does not exist
    And the file "inbox/done/a.result" is "half\nrest"

  Scenario: stop --force cancels the jobs that a poller has reattached
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    When I successfully run `on login poll restart && on login poll stop --force`
    Then `on login squeue --noheader | wc -l` prints "0"

  Scenario: A poller with the local executor reattaches a Slurm job too
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    When I successfully run `on login poll stop; on login poll start --daemon --dir inbox --settle 0 -- work; touch go`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"

  Scenario Outline: The poller dies between submitting and recording, and the job <state>
    Given a program "sbatch" with:
      """
      #!/bin/sh
      "$(PATH=${PATH#*:} command -v sbatch)" "$@"
      exec sleep infinity
      """
    And I successfully run `echo x > inbox/a; <setup>; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until `on login squeue --noheader --states=all --format=%T` prints "<slurm state>"
    When I successfully run `on login sh -c 'kill -KILL $(cat .poll/poll.pid); flock .poll/poll.pid true'`
    And I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And I successfully run `touch go; on login scontrol update PartitionName=main State=UP`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"
    And `on login squeue --noheader --states=all | wc -l` prints "1"

    Examples:
      | state      | slurm state | setup                                                   |
      | is queued  | PENDING     | on login scontrol update PartitionName=main State=DOWN  |
      | is running | RUNNING     | true                                                    |
      | has ended  | COMPLETED   | touch go                                                |

  Scenario: The submission of a dead poller arrives after the next poller has run the item
    Given a program "sbatch" with:
      """
      #!/bin/sh
      mkdir "$ROOT/first" 2> /dev/null || exec "$(PATH=${PATH#*:} command -v sbatch)" "$@"
      cat > "$ROOT/first/script"
      printf '%s\0' "$@" > "$ROOT/first/arguments"
      exec sleep infinity
      """
    And I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until the file "first/arguments" exists
    When I successfully run `on login sh -c 'kill -KILL $(cat .poll/poll.pid); flock .poll/poll.pid true'`
    And I successfully run `touch go; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until the file "inbox/done/a" exists
    And I successfully run `on login xargs -0 -a first/arguments sbatch < first/script`
    Then wait until `on login squeue --noheader --states=all --format=%T` prints "FAILED"
    And the file "attempts" is "a 1"

  Scenario: sbatch reports an error although it has submitted the job
    Given a program "sbatch" with:
      """
      #!/bin/sh
      "$(PATH=${PATH#*:} command -v sbatch)" "$@" > /dev/null
      echo 'sbatch: error: Socket timed out on send/recv operation' >&2
      exit 1
      """
    When I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    Then wait until `on login poll items` prints "Slurm job 1 is running"
    And wait until `on login poll health` exits 0
    When I successfully run `touch go`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"

  Scenario: While the controller is down, nothing is assumed gone and no attempt is used
    Given I successfully run `sed -i '$a MessageTimeout=3' cluster/slurm.conf; echo x > inbox/a`
    And I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --parallel 2 --attempts 1 -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    When I successfully run `"$REPO/testbeds/slurm" halt cluster controller`
    And a file "inbox/b" arrives
    Then wait until `on login poll health` prints "Unable to contact slurm controller"
    And the exit code is 2
    And `on login poll items a` prints "running"
    When I successfully run `"$REPO/testbeds/slurm" boot cluster controller; touch go`
    Then wait until the directory "inbox/done" holds exactly "a, a.result, b, b.result"
    And the file "attempts" is "a 1\nb 1"
    And wait until `on login poll health` exits 0

  Scenario: stop --force returns while the controller is down, and the next poller cancels the job
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --attempts 1 -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    And I successfully run `"$REPO/testbeds/slurm" halt cluster controller`
    When I successfully run `on login poll stop --force --timeout 10s`
    And I successfully run `"$REPO/testbeds/slurm" boot cluster controller; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --attempts 1 -- work`
    Then wait until the file "attempts" is "a 1\na 1"

  Scenario: An option that Slurm refuses is the job's error
    Given I successfully run `echo x > inbox/a; touch go`
    When I run `on login poll start --once --executor slurm --dir inbox --settle 0 --attempts 1 --sbatch-arg=--partition=absent -- work`
    Then the exit code is 1
    And the output contains "Invalid partition name"
    And the output does not contain "recovered"
    When I successfully run `on login poll start --once --executor slurm --dir inbox --settle 0 --attempts 1 -- work`
    Then the file "attempts" is "a 1"

  Scenario: A batch script that Slurm cannot start is the job's error
    Given I successfully run `echo x > inbox/a; touch go`
    When I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --attempts 1 --sbatch-arg=--output=logs/%j.out -- work`
    Then wait until `on login poll health` prints "could not start the batch script"
    When a directory "logs"
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"

  Scenario Outline: A node that cannot see <what> is the job's error
    Given I successfully run `mkdir scratch tools; cp "$(command -v work)" tools; echo x > inbox/a; touch go`
    And I successfully run `for node in n1 n2; do on $node mount -t tmpfs hidden <directory>; done`
    When I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --after keep --work-dir scratch --attempts 1 -- tools/work`
    Then wait until `on login poll health` prints "<message>"
    And the exit code is 2
    When I successfully run `for node in n1 n2; do on $node umount --lazy <directory>; done`
    Then wait until the file "attempts" is "a 1"
    And wait until `on login poll health` exits 0

    Examples:
      | what        | directory | message                       |
      | {out}       | scratch   | cannot access ${ROOT}/scratch |
      | the input   | inbox     | cannot access ${ROOT}/inbox/a |
      | the command | tools     | tools/work on node n          |

  Scenario: A status file that becomes visible late is waited for
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --attempts 1 -- work`
    And wait until `on login poll items` prints "Slurm job 1 is running"
    And I successfully run `on login mount -t tmpfs stale inbox/.working/.slurm/*; touch go`
    And wait until `on login poll items` prints "waiting for its status file"
    When I successfully run `on login umount inbox/.working/.slurm/*`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"
