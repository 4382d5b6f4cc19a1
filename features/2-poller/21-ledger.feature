Feature: The ledger keeps each history apart, and stays usable

  Rule: History belongs to its source
    Scenario: An unnamed job with another listing is refused, with both ways out
      Given I successfully run `poll start --once --list-command 'seq 2' --shell 'echo "$1" >> first'`
      Then `poll start --once --list-command 'seq 3' --shell 'echo "$1" >> second'` exits 1
      And stderr contains "`--name default` to continue that history, or choose another --name"
      And the file "second" does not exist
      When I successfully run `poll start --once --name default --list-command 'seq 3' --shell 'echo "$1" >> second'`
      And I successfully run `poll start --once --name other --list-command 'seq 2' --shell 'echo "$1" >> third'`
      Then the file "second" is "3"
      And the file "third" is "1\n2"

    Scenario: A listing that never worked can be corrected
      Given `poll start --once --list-command 'sqe 2' -- true` exits 1
      Then `poll start --once --list-command 'seq 2' -- true` succeeds

    Scenario: Each directory has its own history, which moves with the project
      Given I successfully run `mkdir -p old/a old/b; echo x > old/a/one; ln old/a/one old/b/one`
      And a program "keep" with:
        """
        #!/bin/sh
        exec poll start --once --dir "$1" --after keep --settle 0 --shell 'echo "$1" >> "$ROOT/ran"'
        """
      When I successfully run `cd old; keep a; keep b; keep a`
      And I successfully run `mv old new; cd new; keep b; keep a`
      Then the file "ran" is "${ROOT}/old/a/one\n${ROOT}/old/b/one"

  Rule: An empty ledger is never taken for a first start
    Scenario: A ledger that was truncated to nothing is refused
      Given I successfully run `poll start --once --list-command 'seq 3' --shell 'echo "$1" >> ran'; : > .poll/ledger.db`
      Then `poll start --once --list-command 'seq 3' --shell 'echo "$1" >> ran'` exits 1
      And stderr contains "is empty"
      And the file "ran" has 3 lines

    @needs-strace
    Scenario: A kill during the first start leaves no empty ledger
      Given `strace -f -o /dev/null -e trace=pwrite64 -e inject=pwrite64:signal=KILL:when=1 poll start --once -- true` exits 137
      Then `poll start --once -- true` succeeds

  Rule: It needs little space
    Scenario: The WAL stays within a file size limit
      When I successfully run `ulimit -f 4096; poll start --once --list-command 'seq 2000' --worker --shell 'while read -r line; do echo ok; done' > /dev/null`
      Then `poll items --state done | grep -c ' done '` prints "2000"

    @needs-prlimit
    Scenario: The WAL is reused after a write error
      The limit is lowered after the start, so the WAL reaches it before its own.

      Given I successfully run `touch listing; poll start --daemon --list-command 'cat listing' --worker --shell 'while read -r line; do echo ok; done'`
      When I successfully run `prlimit --pid $(cat .poll/poll.pid) --fsize=500000 && seq 500 > listing && poll wake --wait`
      Then `poll items --state done | grep -c ' done '` prints "500"
      And `stat -c %s .poll/ledger.db-wal` prints "500000"
      And `poll health` exits 0

    @root @namespace
    Scenario: A stop with a full state disk repeats nothing that succeeded
      Given I successfully run `mkdir small; mount -t tmpfs -o size=4m none small`
      And the environment variable POLL_STATE_ROOT is "small/state"
      And a poll.toml whose job runs `echo "$POLL_NAME" >> ran; wait-for go; seq 50000` on each file in "inbox"
      And I successfully run `echo 'parallel = 4' >> poll.toml; for n in 1 2 3 4; do echo x > inbox/$n; done; poll start --daemon`
      And wait until the file "ran" has 4 lines
      When I successfully run `! cat /dev/zero > small/filler && touch go && poll stop`
      And I successfully run `rm small/filler; poll start --once`
      Then the directory "inbox/done" holds exactly "1, 2, 3, 4"
      And the file "ran" has 4 lines

  @root @namespace @needs-mergerfs
  Scenario: A state root on a FUSE mount without shared memory maps is named as the cause
    Given I successfully run `mkdir server share; mergerfs -o direct_io server share`
    Then `poll start --once --state-root share/state -- true` exits 1
    And stderr contains "FUSE mount"
    And stderr contains "--state-root"

  @root @needs-setpriv
  Scenario: Only the owner sees listed lines and a listing's stderr
    Given a file "poll.toml" with:
      """
      [[job]]
      name = "line"
      list-command = 'echo "https://example.invalid/?signature=$TOKEN-line"'
      run = ["false"]

      [[job]]
      name = "stderr"
      list-command = 'echo "cannot connect with $TOKEN-stderr" >&2; exit 1'
      run = ["true"]
      """
    And I successfully run `umask 022; TOKEN=secret poll start --daemon; poll wake --wait`
    Then wait until `poll status` prints "secret-line"
    And wait until `poll health` prints "secret-stderr"
    And `cd .poll; setpriv --reuid 65534 --regid 65534 --clear-groups grep -rsl -e secret- -e startedAt .` prints "poll-status.json"
    And stdout is one line
    And the file ".poll/poll-status.json" does not contain "secret-"
