Feature: Each new line of a command's output is an item
  The job lists the file "listing", and its command records each item in "ran", unless a scenario
  gives another --list-command or --shell.

  Background:
    Given a program "once" with:
      """
      #!/bin/sh
      case $* in *--list-command*) ;; *) set -- --list-command 'cat listing' "$@" ;; esac
      case $* in *--shell*) ;; *) set -- --shell 'echo "[$1]$(cat)" >> ran' "$@" ;; esac
      exec poll start --once "$@"
      """

  Rule: Plain lines

    Scenario: A line runs once, wherever it moves and even if it comes back
      Given a file "listing" with "b\na\nb\n"
      And I successfully run `once`
      When I successfully run `echo c > listing; once`
      And I successfully run `printf 'a\012d\012b\012' > listing; once`
      Then the file "ran" is "[b]\n[a]\n[c]\n[d]"
      And the JSON in ".poll/poll-status.json" at "lastCycle" is {"itemsSeen": 3, "spawns": 1}

    Scenario: Blank lines, CRLF, a byte-order mark and a missing last newline change nothing
      Given a file "listing" with "a\nb c\n"
      And I successfully run `once`
      When I successfully run `printf '\357\273\277a\r\012\r\012  \012b c\r\012d' > listing; once`
      Then the file "ran" is "[a]\n[b c]\n[d]"

    Scenario: Lines that end in a bare carriage return are not taken for one long item
      Then `printf 'a\rb\r' > listing; once` exits 1
      And stdout contains "line 1 has a carriage return"
      And the file "ran" does not exist

    Scenario: A line stays text
      Given I successfully run `printf '$(touch hit); caf\351\012' > listing`
      When I successfully run `poll start --once --list-command 'cat listing' -- sh -c 'echo "$1" > got' sh`
      Then `cmp listing got` succeeds
      And the file "hit" does not exist

    Scenario: Long lines that differ only at the end are different items
      Given I successfully run `printf '%0500d\012' 1 2 1 > listing`
      When I successfully run `once; once`
      Then the file "ran" has 2 lines

    Scenario: With --skip-existing only later lines run
      Given a file "listing" with "old\n"
      When I successfully run `once --skip-existing; echo new >> listing; once --skip-existing`
      Then the file "ran" is "[new]"

    Scenario: Results go to out/
      When I successfully run `poll start --once --list-command 'echo a/b.txt' -- touch {out}/{/}`
      Then the directory "out" holds exactly "b.txt"

    Scenario: A dry run uses nothing up
      Given a file "listing" with "a\n"
      Then `once --dry-run` prints "would run"
      When I successfully run `once`
      Then the file "ran" is "[a]"

    Scenario: A line is retried, fails and can be retried by hand, though the listing no longer has it
      Given a file "listing" with "a\n"
      And I run `once --retry-delay 0 --shell 'echo "$POLL_ID" >> ids; exit 1'`
      And a file "listing" with ""
      Then the JSON from `poll items --format json` has an entry with {"name": "a", "state": "failed", "attempts": 3}
      When I successfully run `poll retry a && once --shell 'echo "$POLL_ID" >> ids'`
      Then `uniq -c ids` prints " 4 "

    Scenario: Ten new lines among 100,000 are found
      Given I successfully run `seq 100000 > listing; once --skip-existing`
      When I successfully run `seq 100010 | shuf > listing; once`
      Then the file "ran" has 10 lines
      And the file "ran" contains "[100010]"

    Scenario: A shuffled listing runs in its own order, and each line once
      Given I successfully run `seq -f 'bucket/2027/report-%g' 3000 | shuf > unique; cat unique unique > listing`
      When I successfully run `once --batch 1000 --shell 'printf "%s\012" "$@" >> ran'`
      Then `cmp ran unique` succeeds

  Rule: A new last line with no newline is confirmed by a second listing

    Scenario: A half-written line is not an item
      Given I successfully run `printf '1001\01210' > listing`
      When I successfully run `once --list-command 'cat listing; echo 02 >> listing'`
      Then the file "ran" is "[1001]\n[1002]"

    Scenario: A line that is still growing waits for a later scan
      Given I successfully run `printf '1' > listing`
      When I successfully run `once --list-command 'cat listing; printf 0 >> listing'`
      Then the file "ran" does not exist
      When I successfully run `echo >> listing; once --list-command 'cat listing; printf 0 >> listing'`
      Then the file "ran" is "[100]"

    Scenario: A known line needs no confirmation
      Given I successfully run `printf a > listing`
      When I successfully run `for run in 1 2; do once --list-command 'cat listing; echo >> calls'; done`
      Then the file "ran" is "[a]"
      And the file "calls" has 3 lines

    Scenario: A script that prints each line only once loses none
      Given I successfully run `printf 'a\012b' > listing`
      When I successfully run `once --list-command 'cat listing; : > listing'`
      Then the file "ran" is "[a]\n[b]"

    Scenario: A half-written object is not an error
      Given I successfully run `printf '{"id": ' > listing`
      When I successfully run `once --key id --list-command 'cat listing; echo "7}" >> listing'`
      Then the file "ran" is "[7]{"id": 7}"

  Rule: With --version-key, an object runs again when that field changes

    Background:
      Given a program "scan" with:
        """
        #!/bin/sh
        printf '%s\n' "$@" > listing
        exec once --key id --version-key v
        """

    Scenario: Each change runs, also one back to an earlier value
      When I successfully run `scan '{"id":"a","v":1}' '{"id":"b","v":1}'`
      And I successfully run `scan '{"id":"a","v":2}' '{"id":"b","v":1,"other":0}'`
      And I successfully run `scan '{"id":"a","v":1}'; scan '{"id":"a","v":1}'`
      Then the file "ran" is:
        """
        [a]{"id":"a","v":1}
        [b]{"id":"b","v":1}
        [a]{"id":"a","v":2}
        [a]{"id":"a","v":1}
        """

    Scenario: Of several lines with one key the last counts, however far apart they are
      Given I successfully run `{ echo '{"id":"0","v":1}'; seq -f '{"id":"%06g","v":1}' 40000; echo '{"id":"0","v":2}'; } > listing`
      And I successfully run `once --key id --version-key v --skip-existing`
      When I successfully run `once --key id --version-key v`
      Then the file "ran" does not exist
      When I successfully run `echo '{"id":"0","v":3}' >> listing; once --key id --version-key v; once --key id --version-key v`
      Then the file "ran" is "[0]{"id":"0","v":3}"

    Scenario: Adding the option to a job repeats nothing
      Given I successfully run `echo '{"id":"a","v":1}' > listing; once --key id; rm ran`
      When I successfully run `scan '{"id":"a","v":1}'; scan '{"id":"a","v":2}'`
      Then the file "ran" is "[a]{"id":"a","v":2}"

    Scenario: A new version dismisses the failed older version of its key
      Given a program "load" with:
        """
        #!/bin/sh
        exec once --key id --version-key v --shell 'grep -v bad >> ran || exit 65'
        """
      And `printf '%s\012' '{"id":"a","v":"bad"}' '{"id":"b","v":"bad"}' > listing; load` exits 1
      When I successfully run `echo '{"id":"a","v":2}' > listing; load`
      Then the JSON from `poll items --format json` has 1 entry with {"name": "a", "state": "skipped"}
      And `poll retry --all` prints "1 failed item(s)"
      And the JSON from `poll items --state waiting --format json` includes [{"name": "b"}]

    Scenario: A version that fails after its successor was listed is not retried
      Given a file "listing" with "{"id":"a","v":"bad"}\n"
      And I successfully run `poll start --daemon --interval 1h --attempts 2 --retry-delay 1h --list-command 'cat listing' --key id --version-key v --shell 'grep -v bad >> ran'`
      And wait until `poll items a` prints "retrying"
      When I successfully run `echo '{"id":"a","v":2}' > listing; poll wake --wait; poll retry a`
      Then wait until the file "ran" is "{"id":"a","v":2}"
      And `poll retry --all` prints "0 failed item(s)"

    Scenario: An object without the field is malformed
      Then `scan '{"id":"a"}'` exits 1
      And stdout contains "line 1 has no value in the version field 'v'"

    Scenario: Versions of one key never overlap, while other keys run beside them
      Given a file "listing" with "{"id":"a","v":1}\n"
      And I successfully run `poll start --daemon -P 4 --interval 100ms --list-command 'cat listing' --key id --version-key v --shell 'cat >> ran; wait-for go'`
      And wait until the file "ran" is one line
      When I successfully run `printf '%s\012' '{"id":"a","v":2}' '{"id":"b","v":1}' > next; mv next listing`
      Then wait until the file "ran" is "{"id":"a","v":1}\n{"id":"b","v":1}"
      And the JSON from `poll items --format json` has 1 entry with {"name": "a", "state": "waiting"}
      When a file "go"
      Then wait until the file "ran" contains "{"id":"a","v":2}"

    @needs-rclone
    Scenario: The rclone recipe copies each new or changed object
      Given a file "rclone.conf" with "[remote]\ntype = local\n"
      And the environment variable RCLONE_CONFIG is "${ROOT}/rclone.conf"
      And a program "mirror" with:
        """
        #!/bin/sh
        exec poll start --once --list-command 'rclone lsjson --files-only remote:reports' \
          --key Path --version-key ModTime -- rclone copy remote:reports/{} {out}
        """
      And I successfully run `mkdir reports; mirror`
      And a file "reports/a b.csv" with "first"
      And a file "reports/c.csv" with "other"
      When I successfully run `mirror; mirror`
      Then the directory "out" holds exactly "a b.csv, c.csv"
      When I successfully run `rm out/*; printf second > 'reports/a b.csv'; mirror`
      Then the directory "out" holds exactly "a b.csv"
      And the file "out/a b.csv" is "second"

  Rule: JSON lines

    Scenario: The key identifies the item, and the object arrives on stdin
      Given a file "listing" with "{"id": "a", "size": 1}\n{"id": 7}\n"
      And I successfully run `once --key id`
      When a file "listing" with "{"size": 2, "id": "a"}\n{"id": "7"}\n"
      And I successfully run `once --key id`
      Then the file "ran" is "[a]{"id": "a", "size": 1}\n[7]{"id": 7}"

    Scenario: A command that never reads a large object is not blocked by it
      Given I successfully run `printf '{"id": 1, "text": "%0900000d"}' 0 > listing`
      Then `once --key id --shell true` succeeds

    Scenario Outline: A line that <fault> is reported with its number, and the others run
      Given I successfully run `{ echo '{"id": 1}'; echo; <line>; echo; echo '{"id": 2}'; } > listing`
      Then `once --key id` exits 1
      And stdout contains "line 3 <message>"
      And the file "ran" has 2 lines

      Examples:
        | fault             | line                                | message                       |
        | is cut short      | printf '{"id": '                    | is not a JSON object          |
        | lacks the key     | printf '{"ID": 3}'                  | has no string or whole number |
        | has a float as id | printf '{"id": 1e30}'               | has no string or whole number |
        | has a NUL         | printf '%s' '{"id": "\\u0000"}'     | has a NUL byte                |
        | has a huge id     | printf '{"id": "%040000d"}' 0       | has an item longer than 32    |
        | is huge           | printf '{"id": 3, "x": %02000000d}' | is longer than 1 MiB          |

  Rule: A listing that goes wrong is a source error

    Scenario: Nothing of a failed listing is used, and the job recovers
      Given a file "listing" with "a\nb\n"
      And I successfully run `poll start --daemon --list-command 'cat listing; cat present' --shell 'echo "$1" >> ran'`
      Then wait until `poll health` exits 2
      And stdout contains "the list command failed: exit 1: cat: present"
      And the file ".poll/poll-status.json" does not contain "present"
      And the file "ran" does not exist
      When I successfully run `touch present; poll wake --wait`
      Then the file "ran" is "a\nb"
      And `poll health` exits 0

    Scenario Outline: A listing in <encoding> is refused whole
      Given I successfully run `<command> > listing`
      Then `once` exits 1
      And stdout contains "iconv -f UTF-16"
      And the file "ran" does not exist

      Examples:
        | encoding                   | command                                                    |
        | UTF-16                     | echo Москва \| iconv -f UTF-8 -t UTF-16                    |
        | UTF-16 with no mark        | seq 2 \| iconv -f UTF-8 -t UTF-16BE                        |
        | UTF-16 with no NUL byte    | printf 'Москва' \| iconv -f UTF-8 -t UTF-16                |
        | UTF-8 with a late NUL byte | { seq 100000; head -c 1 /dev/zero; }                       |

    Scenario: A list-timeout of 0 is no limit
      When I successfully run `once --list-command 'sleep 0.1; echo a' --list-timeout 0`
      Then the file "ran" is "[a]"

    Scenario: A listing that hangs is ended, with all that it started
      Then `once --list-command 'echo a; wait-for never | cat' --list-timeout 300ms` exits 1
      And stdout contains "timed out after 300ms"
      And the file "ran" does not exist
      And wait until no process is left

    Scenario: A hung listing blocks neither another job nor stop
      Given a file "poll.toml" with:
        """
        [[job]]
        name = "hung"
        list-command = "touch listing; wait-for never"
        run = "true"

        [[job]]
        name = "tick"
        interval = "100ms"
        shell = "test ! -e listing || echo >> ticks"
        """
      When I successfully run `poll start --daemon`
      Then wait until the file "ticks" matches "\n\n\n"
      And `poll stop --timeout 10s` succeeds
      And wait until no process is left

  Rule: A failure that errexit or pipefail causes is explained

    Scenario: A reader that exits early
      Then `once --list-command 'yes | head -n 1'` exits 1
      And stdout contains "exit 141 (SIGPIPE: under pipefail"

    Scenario: A grep with no match
      Then `once --list-command 'echo a | grep b | sort'` exits 1
      And stdout contains "grep exits 1 when nothing matches"
      And `once --list-command 'echo a | { grep b || test $? = 1; } | sort'` succeeds
