Feature: Operating one job at a time

  Background:
    Given a file "poll.toml" with:
      """
      [defaults]
      retry-delay = "1h"
      shell = '''
      echo "$POLL_JOB $POLL_NAME" >> ran
      case $POLL_NAME in
        bad) [ -e fixed ] || { echo no good; exit 65; };;
        flaky) [ -e fixed ];;
        slow) wait-for go;;
      esac
      '''

      [[job]]
      name = "files"
      dir = "inbox"
      settle = 0

      [[job]]
      name = "lines"
      list-command = "cat listing"
      """
    And I successfully run `mkdir inbox; touch listing ran`

  Rule: --job selects jobs
    Scenario Outline: An unknown job is an error of <subcommand> that lists the names
      Given I successfully run `poll start --daemon`
      Then `poll <subcommand> --job files --job typo` exits <code>
      And the output contains "no job is called 'typo'; the jobs are: files, lines"

      Examples:
        | subcommand  | code |
        | status      | 2    |
        | health      | 3    |
        | items       | 2    |
        | history     | 2    |
        | retry --all | 2    |
        | wake        | 2    |
        | pause       | 2    |
        | resume      | 2    |

    Scenario: Status, health and items show only that job
      Given I successfully run `echo bad > listing; echo x > inbox/good; poll start --daemon; poll wake --wait`
      Then `poll health --job lines` exits 1
      And `poll health --job files` exits 0
      And `poll status --job files` prints "files"
      And stdout does not contain "lines"
      And the JSON from `poll items --job files --format json` includes [{"name": "good"}]

    Scenario: A job that `start --job` left out is configured but not running
      Given I successfully run `echo x > inbox/a; poll start --daemon --job lines`
      Then `poll health --job files` exits 2
      And stdout contains "job files: configured but not running"
      And `poll health` exits 0
      And `poll status --job files` exits 1
      And `poll wake --job files` exits 1
      And stderr contains "configured but not running"
      And `poll items a` prints "its job is configured but not running"

    Scenario: The lines of a removed job can still be selected
      Given I successfully run `echo b > listing; poll start --daemon; poll wake --wait`
      When I successfully run `sed -i 's/"lines"/"renamed"/' poll.toml; poll restart`
      Then `poll logs --job lines` prints "[lines] b: done"
      And `poll logs --job typo` exits 2

    Scenario: Wake scans only that job
      Given I successfully run `poll start --daemon; poll wake --wait; echo new > listing`
      When I successfully run `poll wake --wait --job files`
      Then the file "ran" is empty
      When I successfully run `poll wake --wait --job lines`
      Then the file "ran" is "lines new"

    Scenario: A name that matches items of several jobs asks for --job
      Given `echo bad > listing; echo x > inbox/bad; poll start --once` exits 1
      Then `poll retry bad` exits 1
      And stderr contains "several jobs (files, lines); select one with --job"
      And `poll items bad` succeeds
      And stderr contains "select one with --job"
      When I successfully run `poll retry bad --job lines`
      Then the JSON from `poll items --state failed --format json` includes [{"job": "files"}]

  Rule: A pause lasts until resume
    Scenario: A paused job starts nothing, warns, and stays paused across a restart
      Given I successfully run `poll start --daemon; poll pause --job files`
      When I successfully run `echo x > inbox/a; echo b > listing; poll restart; poll wake --wait`
      Then the file "ran" is "lines b"
      And `poll health` exits 1
      And stdout contains "job files: paused"
      And `poll items a` prints "its job is paused"
      When I successfully run `poll resume`
      Then wait until the file "inbox/done/a" exists
      And `poll health` exits 0

    Scenario: Items names the pause or the rate limit that they wait for
      Given I successfully run `printf 'flaky\nb\n' > listing; echo 'rate-limit = "1/h"' >> poll.toml; poll start --daemon`
      Then wait until `poll items flaky` prints "retrying"
      And `poll items b` prints "--rate-limit 1/1h"
      When I successfully run `poll pause`
      Then `poll items b` prints "its job is paused"
      And `poll items flaky` prints "exit 1; its job is paused"

    Scenario: Pause --wait returns when the running item has finished
      Given I successfully run `echo x > inbox/slow; poll start --daemon`
      And wait until the file "ran" contains "slow"
      When I run `poll pause --wait && ls inbox/done` in the background
      And wait until `poll status` prints "files — paused"
      And I successfully run `echo x > inbox/next; touch go`
      Then the background command exits 0
      And stdout contains "slow"
      And the file "ran" is "files slow"

    Scenario: Pause works before any poller has run, and leaves no pidfile
      Given a file "inbox/a"
      Then `poll pause` prints "paused: files, lines"
      And there is no pidfile
      When I successfully run `poll start --once`
      Then the file "ran" is empty
      When I successfully run `poll resume --job files`
      Then `poll status` prints "lines — paused"
      And stdout does not contain "files — paused"
      When I successfully run `poll start --once`
      Then the file "ran" is "files a"

    Scenario: With no job at all, pause creates nothing
      Then `rm poll.toml; poll pause` exits 1
      And the directory ".poll" does not exist

  Rule: History has a row for each attempt
    Background:
      Given `printf 'good\nbad\nflaky\n' > listing; poll start --once` exits 1
      And I successfully run `touch fixed; poll retry flaky; poll start --once`

    Scenario: The newest attempt is last
      Then the JSON from `poll history --format json` includes:
        """
        [{"job": "lines", "name": "good", "attempt": 1, "outcome": "success", "exitCode": 0},
         {"name": "bad", "attempt": 1, "outcome": "rejected", "exitCode": 65},
         {"name": "flaky", "attempt": 1, "outcome": "failure", "exitCode": 1},
         {"name": "flaky", "attempt": 2, "outcome": "success", "exitCode": 0}]
        """
      And `poll history` succeeds
      And stdout matches "^\d{4}-\d\d-\d\dT[\d:]{8}Z +\d+\.\d{3}s  lines +bad +rejected \(exit 65\)$"

    Scenario: It can be limited to failures, a job or a time
      Then the JSON from `poll history --failed --since 1h --format json` includes [{"name": "bad"}, {"name": "flaky"}]
      And `poll history --job files --format json` prints "[]"
      And `poll history --since 2999-01-01 --format json` prints "[]"
      And `poll history --since yesteryear` exits 2

    Scenario: Items says when each item last changed
      Then `poll items` succeeds
      And stdout matches "^lines +done +2  \d{4}-\d\d-\d\dT[\d:]{8}Z  flaky$"

  Rule: Retry runs items again
    Scenario: It ends the delay of an item that is retrying
      Given I successfully run `echo x > inbox/flaky; poll start --daemon; poll wake --wait`
      When I successfully run `touch fixed; poll retry flaky`
      Then wait until the file "inbox/done/flaky" exists

    Scenario: A done file runs under its original name, with its sidecar and a new id
      Given a program "once" with:
        """
        #!/bin/sh
        exec poll start --once --dir inbox --settle 0 --sidecar '{/}.ok' --shell 'echo "${1##*/} $(cat "$1" "$1.ok")" | paste -sd" " >> ran; echo "$POLL_ID" >> ids'
        """
      And I successfully run `for n in 1 2; do echo $n > inbox/a; echo ok$n > inbox/a.ok; once; done`
      When I successfully run `poll retry --done a; once`
      Then the file "ran" is "a 1 ok1\na 2 ok2\na 2 ok2"
      And `sort -u ids | wc -l` prints "3"

    Scenario: A done object runs with its payload, once however often it ran before
      Given a program "once" with:
        """
        #!/bin/sh
        exec poll start --once --list-command 'echo {\"k\":\"a\",\"n\":1}' --key k --shell 'cat >> ran'
        """
      When I successfully run `once; poll retry --done --since 1h; once`
      And I successfully run `poll retry --done --since 1h; poll retry --done --since 1h; once`
      Then the file "ran" contains ""n":1" 3 times

    Scenario: A running poller reruns at once, and a dry run only lists
      Given I successfully run `echo b > listing; poll start --daemon; poll wake --wait`
      Then `poll retry --done --since 1h --dry-run` prints "[lines] would rerun b"
      And the JSON from `poll items --format json` includes [{"state": "done"}]
      When I successfully run `poll retry --done b`
      Then wait until the file "ran" is "lines b\nlines b"

    Scenario: A second rerun says that the first is queued or in progress
      Given I successfully run `touch go; echo x > inbox/slow; poll start --once; rm go; poll retry --done slow`
      Then `poll retry --done slow` exits 1
      And stderr contains "'slow' is already queued"
      When I successfully run `poll start --daemon`
      And wait until the file "ran" has 2 lines
      Then `poll retry --done slow` exits 1
      And stderr contains "'slow' is still in progress"
      And I successfully run `touch go`

    Scenario Outline: Dismiss gives up the queued items of a removed job, <case>
      Given I successfully run `printf 'flaky\nb\n' > listing; echo 'rate-limit = "1/h"' >> poll.toml; poll start --daemon`
      And wait until `poll items flaky` prints "retrying"
      Then `poll retry --dismiss --all` prints "0 failed item(s) dismissed"
      And `poll retry --dismiss b` exits 1
      When I successfully run `sed -i 's/"lines"/"other"/; s/cat listing/true/' poll.toml; poll restart; <command>`
      Then `poll retry --dismiss --all` prints "2 unfinished item(s) of removed jobs"
      And the JSON from `poll items --format json` has 2 entries with {"job": "lines", "state": "skipped"}

      Examples:
        | case           | command   |
        | with a poller  | true      |
        | with no poller | poll stop |

    Scenario: A done file that no longer exists cannot run again
      Given I successfully run `echo x > inbox/a; poll start --once; rm inbox/done/a`
      Then `poll retry --done a` exits 1
      And stderr contains "inbox/done/a no longer exists"
      And `poll retry --done --since 1h` prints "0 done item(s)"
      And stderr contains "1 done item(s) cannot run again"
      And `poll retry --done` exits 2

  Rule: Monitors can parse what they are given
    Scenario: The Nagios line has no vertical bar
      Given I successfully run `poll start --daemon --list-command 'echo "a|b" >&2; exit 1' -- true`
      Then wait until `poll health` prints "a\x7cb"
      And stdout does not contain "|"

    @needs-promtool
    Scenario: The metrics and the example alert rules pass promtool
      Given I successfully run `printf 'good\nslow\nnext\n' > listing; poll start --daemon`
      Then wait until `poll health --format prometheus | tee metrics` prints "poll_attempt_duration_seconds_bucket{poll_job="lines",le="+Inf"} 1"
      And wait until `poll health --format prometheus | grep -c '^poll_oldest_waiting_seconds{poll_job="lines"} [1-9]'` succeeds
      And `promtool check metrics < metrics` succeeds
      And `promtool check rules "$REPO/examples/alerts.yml"` succeeds
      And `for name in $(grep -o 'poll_[a-z_]*' "$REPO/examples/alerts.yml"); do grep -q $name metrics || exit 1; done` succeeds

  @root @namespace @needs-bindfs
  Scenario: Subcommands answer with what they know while a share hangs
    Given I successfully run `mkdir -p server/in share local; echo x > local/.hidden; printf '[[job]]\nname = "local"\ndir = "local"\n' >> poll.toml`
    And I successfully run `sed -i 's,"inbox","share/in",' poll.toml; echo good > listing`
    And I successfully run `bindfs -f -o attr_timeout=0,entry_timeout=0 server share > /dev/null 2>&1 & echo $! > bindfs.pid; wait-for share/in`
    And I successfully run `poll start --daemon; poll wake --wait; kill -STOP $(cat bindfs.pid)`
    Then `timeout 10 poll items` exits 1
    And stdout contains "good"
    And stdout contains ".hidden"
    And stderr contains "job 'files' does not respond"
    And `timeout 10 sh -c 'poll status && poll history && poll retry --done good && poll pause --job lines'` succeeds
    And I successfully run `kill -CONT $(cat bindfs.pid)`
