Feature: A project that release 0.1.0 left behind
  The fixture is what that release wrote before it was killed, in another directory, with items in
  every state. tests/migration has the scenario that makes it.

  Background:
    Given I successfully run `tar -xzf "$REPO/tests/migration/format-1.tar.gz" --no-same-owner; touch go ran`
    And a program "run-once" with:
      """
      #!/bin/sh
      exec poll start --once --job files --job unfinalized --job lines --job worker
      """

  Scenario: Reading it changes nothing
    Given I successfully run `cp .poll/ledger.db .poll/ledger.db-wal .`
    Then `poll items bad --job files` prints "| no good"
    And `poll status` prints "unfinalized"
    And the JSON from `poll history --job worker --format json` includes [{"name": "one", "outcome": "success"}]
    And `cmp ledger.db .poll/ledger.db && cmp ledger.db-wal .poll/ledger.db-wal` succeeds

  Scenario: Unfinished items continue, and finished ones are not repeated
    When I run `run-once`
    Then `grep -v flaky ran | sort | paste -sd,` prints "files queued-file,files slow,lines queued,lines slow\n"
    And the JSON in "payload" includes {"k": "queued", "n": 1}
    And the directory "archive/done" holds exactly "result, result.out"
    And the directory "archive/failed" holds exactly "bad"
    And the directory "inbox/done" holds exactly "good, queued-file, slow, slow.files"
    When I successfully run `touch fixed; poll retry --all --job files; run-once`
    Then the directory "inbox/done" holds exactly "bad, flaky, good, queued-file, slow, slow.files"

  @needs-strace @needs-sqlite3
  Scenario: A kill at any write of the migration loses nothing
    `poll pause` migrates as a start does, and strace kills it at its first, second, third... write.

    Given a program "kill-at-each-write" with:
      """
      #!/bin/sh -e
      list_items() { poll items --state-root "$1" --format json 2>/dev/null | grep '"id":"' | cut -d, -f1-4; }
      expected=$(list_items .poll); count=0
      [ -n "$expected" ]
      until
        count=$((count + 1 + count / 4))
        rm -rf copy; cp -r .poll copy
        strace -f -o /dev/null -e trace=pwrite64 -e inject=pwrite64:signal=KILL:when=$count poll pause --state-root copy
      do
        [ "$(list_items copy)" = "$expected" ]
        echo "format $(sqlite3 copy/ledger.db 'PRAGMA user_version')"
        poll pause --state-root copy
        [ "$(list_items copy)" = "$expected" ]
      done
      """
    When I successfully run `kill-at-each-write`
    Then stdout contains "format 1"
    And stdout contains "format 2"
