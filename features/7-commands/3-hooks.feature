Feature: Hooks
  --on-success and --on-failure run at least once for each cause, beside the job's commands.

  Background:
    Given a directory "inbox"

  Scenario: --on-success runs once for each item, after its results are published
    Given I successfully run `echo x > inbox/a; echo x > inbox/b`
    When I successfully run:
      """
      poll start --once --dir inbox --settle 0 --output-dir results \
        --on-success 'ls "$1" "results/$POLL_NAME" > /dev/null && echo "$POLL_NAME $POLL_ATTEMPT" >> calls' -- cp {} {out}/
      """
    Then `sort calls` prints "a 1\nb 1\n"
    And the file "calls" has 2 lines

  Scenario: A hook is lenient, so a failed step does not end it
    When I successfully run `poll start --once --on-success 'false; false | true && touch reached' -- true`
    Then the file "reached" exists

  Scenario Outline: Pending hooks survive <event>
    Given I successfully run `for name in a b c; do echo x > inbox/$name; done`
    And a file "poll.toml" with:
      """
      [[job]]
      dir = "inbox"
      settle = 0
      attempts = 1
      run = ["false"]
      on-failure = 'touch began; wait-for go; echo "$POLL_NAME" >> alerts'
      """
    And I successfully run `poll start --daemon; wait-for began`
    And wait until the JSON from `poll items --format json` has 3 entries with {"state": "failed"}
    And the poller is running
    When I successfully run `<command>`
    And wait until the poller has gone
    And I run `touch go; poll start --once`
    Then `sort -u alerts | xargs` prints "a b c"
    When I run `poll start --once`
    Then `grep -c . alerts | grep -x '[34]'` succeeds

    Examples:
      | event         | command           |
      | a crash       | kill -KILL ${PID} |
      | a forced stop | poll stop --force |

  Scenario: After a crash, a hook that still runs is waited for before it runs again
    Given a file "inbox/a"
    And a file "poll.toml" with "[[job]]\ndir = 'inbox'\nsettle = 0\nrun = 'true'\non-success = 'echo start >> calls; wait-for go; echo end >> calls'\n"
    And I successfully run `poll start --daemon; wait-for calls`
    When I send SIGKILL to the poller
    And wait until the poller has gone
    And I successfully run `poll start --daemon`
    Then wait until `poll logs` prints "waiting for a hook of the previous poller"
    When a file "go"
    Then wait until the file "calls" is "start\nend\nstart\nend"

  Scenario Outline: A hook with a syntax error is refused by <arguments>
    Then `poll start <arguments> 'if then' -- touch ran` exits 1
    And stderr contains "script is invalid"
    And the file "ran" does not exist

    Examples:
      | arguments              |
      | --once --on-failure    |
      | --daemon --on-success  |
      | --dry-run --on-failure |

  Scenario: A hook that a signal ends runs once more
    When I successfully run `poll start --once --on-success 'echo >> calls; kill $$' -- true`
    Then the file "calls" has 2 lines
    And stdout contains "the on-success script failed: killed by signal 15" once

  Scenario: A failing hook is a warning until it succeeds, and its output stays private
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --on-success 'echo "secret-$POLL_NAME"; [ "$POLL_NAME" = good ]' -- true`
    When a file "inbox/bad" arrives
    Then wait until `poll health` exits 1
    And stdout contains "the on-success script failed: exit 1"
    And the file "inbox/done/bad" exists
    And the file ".poll/poll-status.json" does not contain "secret-bad"
    When a file "inbox/good" arrives
    Then wait until `poll health` exits 0

  Rule: The recipes in docs/alerts.md work as they are written

    Background:
      Given a program "extract-recipe" with:
        """
        #!/bin/sh
        sed -n "/^## $1/,/^\`\`\`\$/p" "$REPO/docs/alerts.md" | sed '1,/^```toml/d; $d' > poll.toml
        """

    Scenario: Mail
      Given a program "sendmail" with:
        """
        #!/bin/sh
        echo "$*" > "$ROOT/arguments"; cat > "$ROOT/message"
        """
      And a program "import-orders" with:
        """
        #!/bin/sh
        echo "no total in row 3" >&2; exit 65
        """
      And a file "inbox/a.csv"
      When I run `extract-recipe Mail; echo 'settle = 0' >> poll.toml; poll start --once`
      Then the file "arguments" is "-i ops@example.com"
      And the file "message" matches "\ATo: ops@example.com\nSubject: poll: orders failed\n\n.*a.csv\nexit 65: no total in row 3"

    @needs-curl @needs-python3
    Scenario: An HTTP ping
      Given a program "ping-service" with:
        """
        #!/usr/bin/env python3
        import http.server, os

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                with open("pings", "a") as pings:
                    print(self.command, self.path, f"[{body}]", file=pings)
                self.send_response(204)
                self.end_headers()

            do_POST = do_GET

        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        with open("new.env", "w") as variables:
            print(f"PING_URL=http://127.0.0.1:{server.server_port}/check", file=variables)
        os.rename("new.env", "ping.env")
        server.serve_forever()
        """
      And a program "run-backup" with:
        """
        #!/bin/sh
        [ ! -e full ] || { echo "the disk is full"; exit 1; }
        """
      And I run `ping-service` in the background
      When I successfully run `wait-for ping.env; extract-recipe 'An HTTP ping'; poll start --once`
      And I run `touch full; poll start --once`
      Then the file "pings" is "GET /check []\nPOST /check/fail [exit 1: the disk is full]"
