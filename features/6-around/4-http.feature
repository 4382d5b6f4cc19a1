@needs-curl
Feature: Status over HTTP
  With --listen, monitoring can ask what `status` and `health` would say. No request can block a job.

  Background:
    Given a poll.toml whose job runs `test "$POLL_NAME" != bad || exit 65` on each file in "inbox"

  Rule: The port is part of the start

    Scenario: Nothing listens unless asked
      Given I successfully run `poll start --daemon`
      Then `ps -L -o comm= -p ${PID}` succeeds
      And stdout does not contain "http"
      And the file ".poll/logs/poller.out" does not contain "listening"

    Scenario: A taken port fails the start, and a second poller is still named as such
      Given a daemon that listens on a free port
      Then `poll start --daemon --state-root other --listen ${PORT} -- true` exits 1
      And stderr contains "exited during startup: cannot listen on 127.0.0.1:${PORT}: Address already in use"
      And `poll status --state-root other` exits 1
      And `poll start --listen ${PORT}` exits 1
      And stderr contains "another poller is already running"

    Scenario: Restart keeps its own port, and does not stop a poller for one that is taken
      Given a daemon that listens on a free port
      And I successfully run `poll restart --listen ${PORT} && poll restart`
      And I successfully run `poll start --daemon --state-root other -- true`
      Then `poll restart --state-root other --listen ${PORT} -- true` exits 1
      And stderr contains "Address already in use"
      And `poll status --state-root other` exits 0

    Scenario: The address may be a key, and only a restart changes it
      Given I successfully run `sed -i '1i listen = 0' poll.toml && poll start --daemon`
      Then `poll logs` prints "listening on http://127.0.0.1:"
      And `sed -i 1d poll.toml && poll reload` exits 1
      And stderr contains "poll restart"

    Scenario Outline: <flags> is refused
      Then `poll start <flags>` exits <code>
      And stderr contains "<reason>"

      Examples:
        | flags                                      | code | reason                  |
        | --listen 99999                             | 2    | write a port            |
        | --public-host box                          | 2    | only with listen        |
        | --listen 0 --webhook-secret-file absent    | 1    | webhook secret absent   |
        | --listen 0 --webhook-secret-file /dev/null | 1    | /dev/null is empty      |

  Rule: The pages carry the facts of status and health

    Scenario: /status is status, and asking leaves the lock alone
      Given a daemon that listens on a free port
      Then the JSON from `curl -sf ${URL}/status` includes {"running": true, "pid": ${PID}, "health": {"level": "ok"}}
      And the JSON at "jobs.0.name" is "notes"
      And `grep -E "POSIX +ADVISORY +WRITE +${PID} .*:$(stat -c %i .poll/poll.pid) " /proc/${PID}/fdinfo/*` succeeds

    Scenario: /healthz fails when health is critical, and not for a warning
      Given a daemon that listens on a free port
      When a file "inbox/bad" arrives
      Then wait until `curl -s -w '%{http_code}' ${URL}/healthz` prints "waiting for `poll retry`\n200"
      And wait until `curl -s -w '%{http_code}' ${URL}/healthz?max-idle=0` prints "(--max-idle 0s); job notes: 1 failed item(s) waiting for `poll retry`\n503"

    Scenario: A probe that may not see the details gets only the level
      Given a daemon that listens on a free port
      And a file "inbox/bad" arrives
      And wait until `poll health` exits 1
      When I successfully run `curl -s -w '%{http_code}' -H 'Host: pod.example' ${URL}/healthz`
      Then stdout is "warning\n200"
      And wait until `curl -s -w '%{http_code}' -H 'Via: 1.1 proxy' ${URL}/healthz?max-idle=0` prints "503"
      And stdout is "critical\n503"

    Scenario: ?job= selects jobs, and an unknown name lists them only to a trusted peer
      Given I successfully run `printf '[[job]]\nname = "a b"\nlist-command = "false"\nrun = "true"\n' >> poll.toml`
      And a daemon that listens on a free port
      And wait until `poll health` exits 2
      Then these requests get these status codes:
        | /healthz                   | 503 |
        | /healthz?job=notes         | 200 |
        | /healthz?job=notes&job=a+b | 503 |
        | /status?job=absent         | 400 |
      And the JSON from `curl -sf ${URL}/status?job=a%20b` at "jobs.0.name" is "a b"
      And `curl -sf ${URL}/metrics?job=notes` prints "poll_job="notes""
      And stdout does not contain "a b"
      And `curl -s ${URL}/healthz?job=absent` prints "notes"
      When I successfully run `curl -s -H 'Host: pod.example' ${URL}/healthz?job=absent`
      Then stdout is "unknown job"

    Scenario: A misspelled parameter is refused, and a cache buster is ignored
      Given a daemon that listens on a free port
      Then these requests get these status codes:
        | /healthz?max_idle=1s                    | 400 |
        | /healthz?maxIdle=1s                     | 400 |
        | /healthz?--max-idle=1s                  | 400 |
        | /status?jobs=notes                      | 400 |
        | /metrics?JOB=notes                      | 400 |
        | /metrics?job%5B%5D=notes                | 400 |
        | /healthz?_=1&t=2&cb=3&nocache&max-age=0 | 200 |
      And `curl -s ${URL}/healthz?max_idle=1s` prints "unknown parameter 'max_idle'; write 'max-idle'"

    Scenario: Each response has a reason phrase and a Date
      Given a daemon that listens on a free port
      When I successfully run `curl -si ${URL}/absent`
      Then stdout matches "\AHTTP/1.1 404 Not Found\r\nDate: \w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT\r\n"

    Scenario: A listed line and a listing's stderr are not served
      Given a file "poll.toml" with:
        """
        [[job]]
        name = "line"
        list-command = "echo secret-line"
        shell = "exit 65"

        [[job]]
        name = "stderr"
        list-command = "echo secret-stderr >&2; exit 1"
        run = "true"
        """
      And a daemon that listens on a free port
      And wait until the JSON from `curl -s ${URL}/status` includes {"jobs": [{"failed": 1}, {"errorsTotal": 1}]}
      When I successfully run `curl -s ${URL}/status ${URL}/healthz ${URL}/metrics`
      Then stdout contains "the list command failed: exit 1"
      And stdout does not contain "secret"
      And wait until `poll logs` prints "secret-stderr"
      And `poll items` prints "secret-line"

    @needs-python3:prometheus_client
    Scenario: Prometheus's own parser accepts the metrics, whatever a job is called
      Given a program "parse" with:
        """
        #!/usr/bin/python3
        import sys
        from prometheus_client.parser import text_string_to_metric_families as families
        for family in families(sys.stdin.read()):
            for sample in family.samples:
                print(family.type, sample.name, *sample.labels.values(), sample.value)
        """
      And a daemon that listens on a free port, with `--name 'a "b", \c}' -- true`
      And I successfully run `poll wake --wait`
      When I successfully run `{ curl -sf ${URL}/metrics; poll health --format prometheus; } | parse`
      Then stdout contains "gauge poll_up 1" 2 times
      And stdout contains "counter poll_failed_tries_total a "b", \c} 0" 2 times

  Rule: Anything else is refused quickly

    Scenario: Requests that are not for this poller are refused
      Given a daemon that listens on a free port, with `--public-host box.example`
      Then these requests get these status codes:
        | -I /healthz                                  | 200 |
        | -H 'Host: box.example:8080' /metrics         | 200 |
        | -H 'Host: other.example' /status             | 403 |
        | -H 'X-Forwarded-For: 127.0.0.1' /status      | 403 |
        | -H 'Forwarded: for=127.0.0.1' /metrics       | 403 |
        | -H 'Via: 1.1 proxy' /status                  | 403 |
        | -X POST /status                              | 405 |
        | /healthz?max-idle=soon                       | 400 |
        | /                                            | 404 |
        | -d x /webhook/github                         | 404 |
        | -X 'NOT A METHOD' /status                    | 400 |
        | -H "Big: $(printf %20000s x \| tr ' ' x)" /status | 431 |

    Scenario: Clients that trickle delay neither a job nor another client, and time out
      Given a daemon that listens on a free port
      When 40 clients begin a request and never finish it
      And a file "inbox/a" arrives
      Then `curl -sf --max-time 4 ${URL}/healthz` prints "ok"
      And wait until the file "inbox/done/a" exists
      And `test "$(ls /proc/${PID}/task | wc -l)" -lt 30` succeeds
      And the last of them receives status "408", although it keeps sending
