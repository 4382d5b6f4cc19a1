@needs-poll-0.1.0 @needs-gh
Feature: Upgrading from the real release 0.1.0
  These scenarios need that release on PATH as poll-0.1.0, so they are not in the default suite:

      cargo test --test features -- --features tests/migration release-0.1.0

  The first leaves target/format-1.tar.gz, which is the fixture beside this file.

  Background:
    Given a mock GitHub server
    And maintainer opens issue #1
    And outsider opens issue #2
    And a file "handle" with:
      """
      echo "$POLL_JOB $POLL_NAME" >> ran
      case $POLL_NAME in
        bad*) [ -e fixed ] || { echo no good; exit 65; };;
        flaky) [ -e fixed ] || exit 1;;
        slow) echo partial > "$POLL_OUT/slow.$POLL_JOB"; wait-for go;;
        result) echo whole > "$POLL_OUT/result.out";;
        queued) cat > payload;;
      esac
      """
    And a file "poll.toml" with:
      """
      [[job]]
      name = "files"
      dir = "inbox"
      settle = 0
      retry-delay = "1h"
      run = ["sh", "handle"]

      [[job]]
      name = "unfinalized"
      dir = "second"
      settle = 0
      done-dir = "archive/done"
      failed-dir = "archive/failed"
      run = ["sh", "handle"]

      [[job]]
      name = "kept"
      dir = "kept"
      settle = 0
      after = "keep"
      run = ["sh", "handle"]

      [[job]]
      name = "lines"
      list-command = "cat listing"
      key = "k"
      run = ["sh", "handle"]

      [[job]]
      name = "worker"
      list-command = "echo one"
      worker = true
      shell = 'while read -r line; do echo worker one >> ran; echo ok; done'

      [[job]]
      name = "tick"
      cron = "0 0 29 2 *"
      shell = 'echo tick >> ran'

      [[job]]
      name = "github"
      github = "acme/app"
      label = "${LABEL}"
      authorized-user = "maintainer"
      run = ["sh", "handle"]
      """
    And I successfully run:
      """
      mkdir inbox second kept archive
      for name in inbox/good inbox/bad inbox/bad-dismissed inbox/flaky kept/good kept/bad; do echo x > $name; done
      echo '{"k":"good"}' > listing
      poll-0.1.0 start --daemon && poll-0.1.0 wake --wait && poll-0.1.0 retry --dismiss bad-dismissed
      rm -r archive; touch archive
      echo x > second/result; echo x > second/bad; echo x > inbox/slow
      printf '{"k":"%s","n":1}\n' slow queued >> listing
      """
    And wait until the file "ran" contains "files slow"
    And wait until the JSON from `poll-0.1.0 items --format json` has 2 entries with {"job": "unfinalized", "state": "retrying"}
    And a file "inbox/queued-file" arrives

  Scenario: After a crash, every state continues and nothing that finished is repeated
    Given I successfully run `poll-0.1.0 wake`
    And wait until the file "ran" contains "lines slow"
    And wait until the file "ran" contains "tick" 2 times
    And wait until the JSON from `poll-0.1.0 items --format json` has 2 entries with {"job": "tick", "state": "done"}
    When I send SIGKILL to the poller
    And wait until the poller has gone
    And I successfully run `tar -czf "$REPO/target/format-1.tar.gz" --owner 0 --group 0 .poll/ledger.db .poll/ledger.db-wal .poll/poll-status.json .poll/work poll.toml handle listing inbox second kept`
    And maintainer comments "after the upgrade" on #1
    And I successfully run `rm ran archive; touch go; poll start --daemon; poll wake --wait`
    Then wait until `sort ran | paste -sd,` prints "files queued-file,files slow,github app#1,lines queued,lines slow"
    And wait until the directory "archive/done" holds exactly "result, result.out"
    And the directory "archive/failed" holds exactly "bad"
    And the JSON from `poll items --job github --format json` has 1 entry with {"name": "acme/app#1", "event": "new"}
    And the file "ran" has 5 lines

  Scenario: The new subcommands read a running poller's ledger, and restart upgrades it
    Then the JSON from `poll items --format json` has an entry with {"job": "files", "name": "slow", "state": "running"}
    And `poll history --failed` prints "rejected (exit 65)"
    And `poll status` prints "on slow"
    And `poll pause` exits 1
    And stderr contains "poll restart"
    When I successfully run `touch go; rm archive; poll restart && poll wake --wait`
    Then `sqlite3 .poll/ledger.db 'PRAGMA user_version'` prints "2"
    And `sort ran | uniq -d | wc -l` prints "0"
    And wait until the directory "archive/done" holds exactly "result, result.out"
