@root @namespace @needs-slurmctld @needs-slurmd @needs-sbatch @needs-munged @needs-ip
Feature: Running items as Slurm jobs
  With `--executor slurm`, a command gets what it would get locally, and its exit code means the same.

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

  Scenario: A file is processed on a node, and its result is published
    Given I successfully run `echo x > inbox/a; touch go`
    When I successfully run `on login poll start --once --executor slurm --dir inbox --settle 0 -- work`
    Then the file "node" matches "^n[12]$"
    And the directory "inbox/done" holds exactly "a, a.result"
    And the file "inbox/done/a.result" is "half\nrest"
    And `find . -name .slurm | wc -l` prints "0"

  Scenario Outline: {out} is on shared storage for <source>
    Given I successfully run `echo x > inbox/a`
    When I successfully run `on login poll start --once --executor slurm <options> --output-dir results --shell 'hostname > "$POLL_OUT/host"'`
    Then the file "results/host" matches "^n[12]$"

    Examples:
      | source      | options                              |
      | a kept file | --dir inbox --settle 0 --after keep  |
      | a line      | --list-command 'echo a'              |
      | a tick      | --interval 1h --work-dir scratch     |

  Scenario: The variables, stdin and the working directory are those of a local run
    Given a file "list" with:
      """
      {"name":"a b","size":3}
      """
    And a program "describe" with:
      """
      #!/bin/sh
      { pwd; umask; printf '[%s]\n' "$@"; cat; env | grep -E '^(POLL_|COLOUR)' | sed -E 's/^(POLL_(ID|OUT))=.+/\1/' | sort; } > "$POLL_OUT/run"
      """
    When I successfully run:
      """
      set -- --list-command 'cat list' --key name --env COLOUR=red -- describe '' 'two words' {}
      on login poll --state-root local-state start --once --output-dir local "$@"
      on login poll start --once --executor slurm --sbatch-arg=--export=PATH --output-dir remote "$@"
      """
    Then `diff local/run remote/run` succeeds
    And the file "remote/run" contains "size":3"
    And the file "remote/run" contains "COLOUR=red"

  Scenario: Item text is never shell text, and is not shown to Slurm
    Given I successfully run:
      """
      printf x > "inbox/$(printf 'secret $(touch injected) `touch injected` \047;touch injected;\047 "%%j" \377\n#SBATCH --hold')"
      ls -b inbox > expected
      """
    When I successfully run `on login poll start --once --executor slurm --dir inbox --settle 0 --output-dir results -- cp {} {out}`
    Then `ls -b results | cmp - expected` succeeds
    And the file "injected" does not exist
    When I successfully run `on login scontrol show job`
    Then stdout contains "JobName=poll-"
    And stdout does not contain "secret"

  Scenario: Exit 65 fails the item at once, and items shows the output
    Given I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --shell 'echo to-stdout; echo to-stderr >&2; exit 65'`
    When a file "inbox/a" arrives
    Then wait until the file "inbox/failed/a" exists
    And wait until the JSON from `on login poll items --format json` has an entry with {"state": "failed", "attempts": 1}
    When I successfully run `on login poll items a`
    Then stdout contains "exit 65"
    And stdout contains "to-stdout"
    And stdout contains "to-stderr"
    And wait until the file ".poll/logs/poller.out" contains "a | to-stdout"

  Scenario: Exit 75 uses no attempt
    Given I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --attempts 1 --shell 'echo $POLL_ATTEMPT >> attempts; mkdir deferred && exit 75; true'`
    When a file "inbox/a" arrives
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "1\n1"

  Scenario: A batch is one Slurm job, and a failing one is split
    Given I successfully run `for name in a bad; do echo $name > inbox/$name; done`
    When I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --batch 5 --attempts 1 --shell 'echo $# >> sizes; grep -q bad "$@" && exit 1; true'`
    Then wait until the file "inbox/failed/bad" exists
    And wait until the file "inbox/done/a" exists
    And the file "sizes" is "2\n1\n1"

  Scenario: A background process finishes its result before the job ends
    Given I successfully run `echo x > inbox/a`
    When I successfully run `on login poll start --once --executor slurm --dir inbox --settle 0 --shell '(sleep 2; echo late) > "$POLL_OUT/result" &'`
    Then the file "inbox/done/result" is "late"

  Scenario: The files of a run are private
    Given I successfully run `echo x > inbox/a; on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until the file "attempts" exists
    Then `stat -c %a inbox/.working/.slurm inbox/.working/.slurm/*` prints "700\n700"

  Scenario: A job does not execute an invocation file that has changed
    Given I successfully run `echo x > inbox/a; touch go; on login scontrol update PartitionName=main State=DOWN`
    And I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 -- work`
    And wait until `on login poll items` prints "is pending"
    When I successfully run `sed -i 's/argument=work/argument=true/' inbox/.working/.slurm/*/invocation`
    And I successfully run `on login scontrol update PartitionName=main State=UP`
    Then wait until the file "inbox/done/a" exists
    And the file "attempts" is "a 1"

  Scenario: --parallel bounds the jobs in flight, and items shows each job's id and reason
    Given I successfully run `for name in a b c; do echo x > inbox/$name; done`
    When I successfully run `SQUEUE_PARTITION=other on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --parallel 2 --sbatch-arg=--hold -- work`
    Then wait until `on login poll items` prints "Slurm job 1 is pending (JobHeldUser)"
    And wait until `on login poll items` prints "Slurm job 2 is pending (JobHeldUser)"
    And `on login squeue --noheader | wc -l` prints "2"
    When I successfully run `on login scontrol release 1`
    Then wait until `on login poll items` prints "Slurm job 1 is running on n"

  Scenario: Time in the queue does not count toward --item-timeout
    Given I successfully run `echo x > inbox/a; touch go`
    When I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --attempts 1 --item-timeout 4s --sbatch-arg=--begin=now+7 -- work`
    Then wait until the file "inbox/done/a" exists

  Scenario: Queued jobs cost no process, and one squeue per check
    Given a program "squeue" with:
      """
      #!/bin/sh
      echo "$@" >> "$ROOT/squeue-calls"
      exec "$(PATH=${PATH#*:} command -v squeue)" "$@"
      """
    And I successfully run `for name in $(seq 50); do echo x > inbox/$name; done`
    When I successfully run `on login poll start --daemon --executor slurm --dir inbox --settle 0 --retry-delay 0 --parallel 50 --sbatch-arg=--hold -- work`
    Then wait until `on login poll items | grep -c JobHeldUser` prints "50"
    And `test $(wc -l < squeue-calls) -lt 40` succeeds
    And `sort -u squeue-calls | wc -l` prints "1"
    And `on login pgrep -c sbatch` exits 1
