Feature: An unchanged crontab runs, one job per line
  Lines with @reboot run at the first start, so these scenarios need not wait for a minute.
  Unit tests cover the syntax.

  Background:
    Given a directory "home"
    And the environment variable HOME is "${ROOT}/home"

  Rule: Lines run as cron runs them

    Scenario: A command gets its shell, directory, variables and input
      Given a file "jobs" with:
        """
        GREETING = "  two words "
        @reboot false; false | true; { pwd; echo "$0 $SHELL $# [$GREETING] $INHERITED {} 5\%"; cat; } > first%a%b\%
        SHELL=/bin/bash
        HOME=${ROOT}
        @reboot echo "$0" > second
        """
      When I successfully run `SHELL=/bin/false INHERITED=yes poll start --daemon --crontab jobs`
      Then wait until the file "home/first" is "${ROOT}/home\n/bin/sh /bin/sh 0 [  two words ] yes {} 5%\na\nb%"
      And wait until the file "second" is "/bin/bash"

    Scenario: A crontab with CRLF, a byte-order mark and no final newline works
      Given I successfully run `printf '\357\273\277A=b\r\n\r\n# name: windows\r\n@reboot\techo "$A $POLL_JOB" > ran' > jobs`
      When I successfully run `poll start --once --crontab jobs`
      Then the file "home/ran" is "b windows"

    Scenario: CRON_TZ sets the zone of the lines below it
      Given a file "jobs" with "0 12 29 2 * echo a\nCRON_TZ=XXX-5:30\n0 12 29 2 * echo b\n"
      When I successfully run `TZ=UTC0 poll start --daemon --crontab jobs`
      Then wait until `poll status` prints "-02-29T12:00:00Z"
      And `poll status` prints "-02-29T06:30:00Z"

    @root @namespace @needs-cron
    Scenario: Debian's cron gives the same arguments, input, directory, variables and user
      Given a program "record" with:
        """
        #!/bin/sh
        exec > "${ROOT}/results/$1.part"
        printf '[%s]\n' "$@"
        od -c
        pwd
        id
        env | grep -E '^(V_\w*|HOME|LOGNAME|PATH|SHELL)=' | sort
        mv "${ROOT}/results/$1.part" "${ROOT}/results/$1"
        """
      And a file "cron.d/template" with:
        """
        PATH=/usr/bin:/bin
        V_PLAIN = a  b
        V_QUOTED="  c'd"
        V_COMMENT=e # f
        V_LITERAL=$HOME/%g ~
        V_EMPTY=""
        LOGNAME=other
        @reboot root RECORD 1 "$0" 'a\\b' 'c\d' 'e\%f' {} "$V_PLAIN"%one%%t\%wo\\x\y%end
          @reboot	root	false; RECORD 2 # comment%
        @reboot daemon RECORD 3 'a'\\%x\\%y\
        SHELL=/bin/bash
        HOME=/usr
        V_PLAIN=changed
        @reboot root RECORD 4 "$0" {a,b}%z%
        """
      And I successfully run:
        """
        sed "s|RECORD|$ROOT/record|" cron.d/template > cron.d/jobs
        cp "$(command -v record)" record
        rm cron.d/template
        chmod 644 cron.d/jobs
        chmod 755 . .. record
        mkdir -m 777 results
        mount --bind cron.d /etc/cron.d
        mount --bind /dev/null /etc/crontab
        mount -t tmpfs none /run
        mount -t tmpfs none /var/spool/cron
        cron
        """
      And wait until the directory "results" holds exactly "1, 2, 3, 4"
      When I successfully run `mv results expected; mkdir -m 777 results; poll start --daemon --system-crontab cron.d/jobs`
      Then wait until the directory "results" holds exactly "1, 2, 3, 4"
      And `diff -r expected results` succeeds

  Rule: Each line is an ordinary job

    Scenario: A failure shows in health and items, and wake runs one line
      Given a file "jobs" with "# name: backup\n0 0 29 2 * echo disk full; exit 3\n0 0 29 2 * touch other\n"
      And I successfully run `poll start --daemon --crontab jobs`
      When I successfully run `poll wake --job backup --wait`
      Then wait until `poll health` exits 1
      And `poll items --job backup --format json` prints "disk full"
      And the file "home/other" does not exist

    Scenario: A reload keeps the names of moved and retimed lines
      Given a file "jobs" with "0 0 29 2 * /opt/backup.sh --all\n"
      And I successfully run `poll start --daemon --crontab jobs`
      And I save the output of `poll status | grep -Eo -m1 'backup\.sh-[0-9a-f]+'` as NAME
      And I successfully run `poll pause --job "$NAME"`
      When a file "jobs" with "@reboot touch added\n5 5 29 2 * /opt/backup.sh --all\n"
      And I successfully run `poll reload`
      Then wait until the file "home/added" exists
      And `poll status --job "$NAME"` prints "paused"

    Scenario: Commenting out one of two lines with one command changes nothing for the other
      Given a file "jobs" with "0 3 29 2 * true\n0 4 29 2 * true\n"
      And I successfully run `poll start --daemon --crontab jobs`
      And I save the output of `poll status | grep -Eo 'true-[-0-9a-f]+' | tail -n 1` as SECOND
      And I successfully run `poll pause --job "$(poll status | grep -Eo -m1 'true-[-0-9a-f]+')"`
      When I successfully run `sed -i '1s/^/#/' jobs; poll reload`
      Then wait until `poll health` exits 0
      And `poll status --job "$SECOND"` prints "${SECOND} "

    Scenario: A reload refuses a bad line and keeps the running jobs
      Given a file "jobs" with "# name: kept\n0 0 29 2 * touch ran\n"
      And I successfully run `poll start --daemon --crontab jobs`
      When I run `echo '0 25 * * * true' >> jobs; poll reload`
      Then the exit code is not 0
      And stderr contains "jobs line 3: the hour field '25'"
      When I successfully run `poll wake --wait`
      Then the file "home/ran" exists

    Scenario: Commenting out the last line leaves a poller with no job
      Given a file "jobs" with "# name: only\n0 0 29 2 * true\n"
      And I successfully run `poll start --daemon --crontab jobs`
      When I successfully run `sed -i 's/^0/#0/' jobs && poll reload`
      Then wait until the JSON from `poll status --format json` at "jobs" is []
      When I successfully run `echo '@reboot touch added' >> jobs && poll reload`
      Then wait until the file "home/added" exists

    Scenario: A crontab from a pipe is not emptied by a reload
      Given I successfully run `echo '0 0 29 2 * true' | poll start --daemon --crontab /dev/stdin`
      Then `poll reload` exits 1
      And stderr contains "save the crontab to a file"

    Scenario: The config names crontabs beside its jobs, and its defaults apply to their lines
      Given a file "project/jobs" with "@reboot echo $A > from-crontab\n"
      And a file "project/poll.toml" with:
        """
        crontab = "jobs"
        [defaults]
        env = { A = "default" }
        [[job]]
        shell = 'echo $A > from-table'
        """
      When I successfully run `poll start --daemon --config project/poll.toml`
      Then wait until the file "home/from-crontab" is "default"
      And wait until the file "project/from-table" is "default"

    Scenario: Job flags beside a crontab apply to each line
      Given a file "jobs" with "# name: first\n@reboot false\n"
      When I successfully run `poll start --daemon --crontab jobs --on-failure 'echo "$POLL_JOB" > alert'`
      Then wait until the file "home/alert" is "first"

    Scenario: A directory of system crontabs skips backup files
      Given I successfully run:
        """
        mkdir cron.d
        printf 'HOME=%s\n# name: live\n@reboot %s true\n' "$ROOT" "$(id -un)" > cron.d/job
        echo 'not a crontab' | tee cron.d/job.dpkg-old cron.d/job~
        """
      Then `poll start --dry-run --system-crontab cron.d` prints "[live] as user: "
      And stderr is empty

    Scenario: A file that a directory skips for its name is reported
      Given I successfully run `mkdir cron.d; echo "@daily $(id -un) true" > cron.d/backup.cron`
      Then `poll start --daemon --system-crontab cron.d` exits 2
      And stderr contains "there is no job: cron.d/backup.cron is skipped"
      When I successfully run `cp cron.d/backup.cron cron.d/other; poll start --dry-run --system-crontab cron.d`
      Then stderr contains "cron.d/backup.cron is skipped"

    Scenario: The example crontab works as it is shipped
      Given a file "home/notes/a"
      When I successfully run `poll start --once --crontab "$REPO/examples/jobs.crontab" --job weekly-archive`
      Then `tar -tzf home/backups/notes-2*.tgz` prints "notes/a"

    Scenario: A thousand lines need no thread each
      Given I successfully run `seq 1000 | sed 's/.*/0 0 29 2 * echo &/' > jobs`
      When I successfully run `poll start --daemon --crontab jobs`
      And the poller is running
      Then the JSON from `poll status --format json` at "jobs.999.failed" is 0
      And wait until `test "$(ls /proc/${PID}/task | wc -l)" -le 16` succeeds

  Rule: Mail

    Background:
      Given a program "sendmail" with:
        """
        #!/bin/sh
        { echo "arguments: $*"; cat; } > "${ROOT}/mail.$$" && mv "${ROOT}/mail.$$" "${ROOT}/mail"
        """

    Scenario: MAILTO receives a run's output
      Given a file "jobs" with "MAILTO=ops@example.com, root\nMAILFROM=cron@example.com\n@reboot echo out$((1 + 1)); echo err$((1 + 2)) >&2\n"
      When I successfully run `poll start --daemon --crontab jobs`
      Then wait until the file "mail" contains "out2\nerr3"
      And the file "mail" contains "To: ops@example.com, root"
      And the file "mail" matches "From: .*cron@example\.com"

    Scenario Outline: Nothing is mailed for <case>
      Given a file "jobs" with "<text>; touch ran"
      When I successfully run `poll start --once --crontab jobs`
      Then the file "home/ran" exists
      And the file "mail" does not exist

      Examples:
        | case                  | text                                 |
        | a silent run          | MAILTO=root\\n@reboot true           |
        | an empty MAILTO       | MAILTO=root\\nMAILTO=''\\n@reboot id |
        | no MAILTO             | @reboot id                           |
        | a success after -n    | MAILTO=root\\n@reboot -n id          |

  Rule: A bad crontab is refused

    Scenario Outline: A crontab with <mistake>
      Given a file "jobs" with "# comment\n<text>\n"
      Then `poll start --daemon <flag> jobs` exits 2
      And stderr contains "<message>"
      And stderr is one line
      And the directory ".poll" does not exist

      Examples:
        | mistake            | flag             | text                                   | message                                |
        | a bad field        | --crontab        | 61 * * * * true                        | jobs line 2: the minute field '61'     |
        | no command         | --crontab        | * * * * *                              | jobs line 2: expected a command        |
        | an unknown user    | --system-crontab | @daily no-such-user true               | jobs line 2: the user 'no-such-user'   |
        | a user column      | --crontab        | 0 2 * * * root echo hi                 | use --system-crontab                   |
        | a missing shell    | --crontab        | SHELL=/bin/nosuch\\n@daily true        | jobs line 2: the SHELL '/bin/nosuch'   |
        | a missing home     | --crontab        | HOME=/nosuch\\n@daily true             | jobs line 2: HOME is the working       |
        | a blank in a list  | --crontab        | 0, 30 * * * * true                     | without blanks, such as 0,30           |
        | a descending range | --crontab        | 0 22-2 * * * true                      | write 22-23,0-2                        |
        | a full day name    | --crontab        | 0 0 * * monday true                    | a name has three letters               |
        | an unknown zone    | --crontab        | CRON_TZ=Asia/Tokio                     | jobs line 2: cannot load the time zone |
        | an option as MAILTO | --crontab       | MAILTO=-oQ/tmp\\n@daily true           | MAILTO must hold only addresses        |
        | one name twice     | --crontab        | #name: a\\n@daily x\\n#name: a\\n@daily y | jobs line 5: a second job           |

    @root @namespace
    Scenario: MAILTO without sendmail fails the start
      Given a file "jobs" with "MAILTO=root\n@daily true\n"
      And I successfully run `for f in /usr/sbin/sendmail /usr/lib/sendmail; do ! test -e $f || mount --bind /dev/null $f; done`
      Then `poll start --daemon --crontab jobs` exits 2
      And stderr contains "there is no sendmail"

    @root
    Scenario: Only a root poller runs another user's lines
      Given a file "jobs" with "@daily daemon true\n"
      When I run `poll start --dry-run --system-crontab jobs` without privileges
      Then the exit code is 2
      And stderr contains "only a root poller"
