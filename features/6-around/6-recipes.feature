Feature: The recipes in examples/ work as they are shipped
  Only their settle times are shortened.

  @needs-ocrmypdf @needs-gs
  Scenario: A scanner directory
    Given I successfully run:
      """
      sed 's/^settle = .*/settle = 0/' "$REPO/examples/scanner.toml" > poll.toml
      mkdir scans
      gs -q -sDEVICE=pdfimage8 -r150 -g600x150 -o scans/Scan1.PDF -c '/Helvetica 30 selectfont 20 25 moveto (Invoice 42) show showpage'
      """
    When I successfully run `poll start --once`
    Then `gs -q -sDEVICE=txtwrite -o - archive/Scan1.PDF` prints "Invoice"
    And the directory "scans/done" holds exactly "Scan1.PDF"

  Rule: Partner CSVs with checksums are loaded into SQLite

    Background:
      Given I successfully run `mkdir inbox; { cat "$REPO/examples/partner-csv.toml"; echo 'settle = 0'; } > poll.toml`

    @needs-sqlite3
    Scenario: A file is loaded once its checksum has come, however it was saved and whatever its name
      Given I successfully run `{ sed 's/$/\r/' "$REPO/examples/samples/orders.csv"; echo; } > "inbox/it's \"new\".csv"`
      When I successfully run `poll start --once`
      Then the file "orders.db" does not exist
      When I successfully run `cd inbox; for file in *.csv; do sha256sum "$file" > "$file.sha256"; done; cd ..; poll start --once`
      Then `sqlite3 orders.db 'SELECT count(*), sum(quantity) FROM orders'` prints "3|812"

    Scenario: A file that was cut short fails at once
      Given I successfully run `cd inbox; cp "$REPO/examples/samples/orders.csv" a.csv; sha256sum a.csv > a.csv.sha256; truncate -s -2 a.csv`
      Then `poll start --once` exits 1
      And stdout contains "a.csv: failed: exit 65: the checksum does not match"
      And the directory "inbox/failed" holds exactly "a.csv, a.csv.sha256"

    @needs-sqlite3
    Scenario: A file with a bad row loads none
      Given a file "inbox/a.csv" with "order,item,quantity\n1,bolt,4\n2,nut,many\n"
      Then `sha256sum inbox/a.csv > inbox/a.csv.sha256; poll start --once` exits 1
      And `sqlite3 orders.db 'SELECT count(*) FROM orders'` prints "0"

  Rule: Jobs by the clock

    Scenario: A nightly backup, which reports a failure and leaves no half archive
      Given a program "mail" with:
        """
        #!/bin/sh
        cat > mailed
        """
      And I successfully run `cp "$REPO/examples/nightly.toml" poll.toml`
      Then `poll start --once` exits 1
      And the file "mailed" contains "exit 2"
      And the directory "backups" does not exist
      When a file "data/table"
      And I successfully run `poll start --once`
      Then `tar -tzf backups/data-*.tgz` prints "data/table"

    Scenario: A keep-alive starts the poller, leaves it alone, and brings it back after a crash
      Given a file "poll/poll.toml" with "[[job]]\nrun = 'true'\n"
      And the pidfile to watch is "poll/.poll/poll.pid"
      And I successfully run `tail -n 1 "$REPO/examples/keep-alive.crontab" | cut -d ' ' -f 6- > each-minute`
      When I successfully run `sh each-minute && sh each-minute`
      Then the output is empty
      When I send SIGKILL to the poller
      And the poller has gone
      And I successfully run `sh each-minute`
      Then the file "poll/.poll/logs/poller.out" contains "poller started" 2 times
