Feature: Which files are items

  Background:
    Given a directory "inbox"

  Scenario: Temporary, hidden and system names are skipped, until --all-files
    Given I successfully run:
      """
      cd inbox
      for name in .hidden a~ '~$a.doc' '#a#' a.tmp a.part a.partial a.filepart a.crdownload a.download \
        a.incomplete Thumbs.db desktop.ini B.TMP real; do echo x > "$name"; done
      for name in @eaDir '#recycle' '$RECYCLE.BIN' 'System Volume Information' lost+found; do
        mkdir "$name"; echo x > "$name/inside"
      done
      """
    When I successfully run `poll start --once --dir inbox --settle 0 --recursive -- true`
    Then the directory "inbox/done" holds exactly "real"
    And the JSON from `poll items --format json` has 19 entries with {"state": "skipped"}
    When I successfully run `poll start --once --dir inbox --settle 0 --recursive --all-files -- true`
    Then the JSON from `poll items --format json` has 20 entries with {"state": "done"}

  Scenario: The unfinished files of download tools are skipped
    Given I successfully run:
      """
      cd inbox; mkdir _temporary torrent
      for name in 'a.mkv.!qB' 'b.mkv.!ut' '~uTorrentPartFile_1A.dat' c.opdownload d._COPYING_ _temporary/part-0 \
        e.mp4.ytdl e.mp4.part-Frag3 e.f137.mp4 e.temp.mp4 f.iso f.iso.aria2 torrent/g torrent.aria2 real; do
        echo x > "$name"
      done
      """
    When I successfully run `poll start --once --dir inbox --settle 0 --recursive -- true`
    Then the directory "inbox/done" holds exactly "real"
    And `poll items f.iso` prints ".aria2"

  Scenario: A download is taken when its .aria2 file is removed
    Given I successfully run `cd inbox; mkdir torrent; echo x | tee a.iso a.iso.aria2 torrent/b torrent.aria2`
    And I successfully run `poll start --daemon --dir inbox --settle 0 --recursive -- true; poll wake --wait`
    When I successfully run `rm inbox/*.aria2`
    Then wait until the directory "inbox/done" holds exactly "a.iso, torrent"

  Scenario: An --include that names a hidden file exactly takes it
    Given I successfully run `cd inbox; mkdir .config .git; echo x | tee .env .other .a.csv .config/b .git/.env`
    When I successfully run:
      """
      poll start --once --dir inbox --settle 0 --recursive --include .env --include '*.csv' --include .config/b -- true
      find inbox/done -type f -printf '%P\n' | LC_ALL=C sort > taken
      """
    Then the file "taken" is ".config/b\n.env"

  Scenario: A browser's download is taken when it gets its real name
    Given I successfully run `poll start --daemon --dir inbox --settle 0 -- true`
    When I successfully run `echo x > inbox/a.pdf.crdownload; poll wake --wait; mv inbox/a.pdf.crdownload inbox/a.pdf`
    Then wait until the directory "inbox/done" holds exactly "a.pdf"

  Scenario: Only regular files are items, even with --all-files
    Given a file "elsewhere/secret"
    And I successfully run `cd inbox; mkfifo fifo; ln -s ../elsewhere/secret link; ln -s ../elsewhere directory`
    When I successfully run `poll start --once --dir inbox --settle 0 --recursive --all-files --shell 'touch ran'`
    Then the file "ran" does not exist
    And the JSON from `poll items --format json` has 3 entries with {"state": "skipped", "reason": "not a regular file"}

  Scenario: Patterns ignore case, and without a slash match at any depth
    Given I successfully run:
      """
      cd inbox; mkdir -p sub/deep old csv/deep
      for name in a.PDF b.txt sub/deep/c.pdf sub/Draft-d.pdf old/e.pdf csv/f.csv csv/deep/g.csv; do echo x > $name; done
      """
    When I successfully run:
      """
      poll start --once --dir inbox --settle 0 --recursive \
        --include '*.pdf' --include 'csv/*.csv' --exclude 'draft-*' --exclude old -- true
      find inbox/done -type f -printf '%P\n' | sort > taken
      """
    Then the file "taken" is "a.PDF\ncsv/f.csv\nsub/deep/c.pdf"
    And `poll items b.txt` prints "--include"
    And `poll items sub/Draft-d.pdf` prints "--exclude"

  Scenario: Jobs share a directory, and the first that matches takes the file
    Given a file "poll.toml" with:
      """
      [[job]]
      name = "pdf"
      dir = "inbox"
      settle = "0s"
      include = ["*.pdf"]
      shell = 'echo "$POLL_NAME" >> "$POLL_JOB"'

      [[job]]
      name = "rest"
      dir = "./inbox/"
      settle = "0s"
      shell = 'echo "$POLL_NAME" >> "$POLL_JOB"'
      """
    And a file "inbox/a.pdf"
    And a file "inbox/b.txt"
    When I successfully run `poll start --once`
    Then the file "pdf" is "a.pdf"
    And the file "rest" is "b.txt"

  @needs-strace
  Scenario: A job that recovers a dead poller's claims ignores those that other jobs are creating
    A claim is an empty directory until its file is renamed into it. strace stretches that moment.

    Given I successfully run:
      """
      for n in $(seq 12); do
        printf '[[job]]\nname = "%s"\ndir = "inbox"\nsettle = 0\ninclude = "%s"\nrun = ["true"]\n' $n $n
        echo x > inbox/$n
      done > poll.toml
      """
    When I successfully run `strace -f -o /dev/null --trace=renameat2 --inject=renameat2:delay_enter=100ms poll start --once`
    Then the directory "inbox" holds exactly ".working, done"

  Scenario: A second poller may not claim from the directory, whatever its state root
    Given I successfully run `ln -s inbox alias; poll start --daemon --dir inbox -- true`
    Then `poll start --daemon --state-root other --dir alias -- true` exits 1
    And stderr contains "another poller is already claiming from alias"

  Scenario: The poller's own files are never items
    Given a file "inbox/a"
    When I successfully run:
      """
      cd inbox
      for round in 1 2; do
        poll start --once --state-root state --dir . --settle 0 --recursive --all-files --output-dir results \
          --shell 'echo "$POLL_NAME" >> ../ran; echo x > "$POLL_OUT/result"'
      done
      """
    Then the file "ran" is "a"

  Rule: A file waits for its sidecars, and they go where it goes
    Scenario: All sidecars must be there, and may be empty
      Given a file "inbox/a.csv"
      And a file "inbox/a.csv.sha256"
      And I successfully run:
        """
        poll start --daemon --dir inbox --settle 0 --sidecar '{/}.sha256' --sidecar '{/.}.done' --shell 'ls "${1%/*}" >> ran'
        poll wake --wait
        """
      Then `poll items a.csv` prints "waiting for its sidecar a.done"
      When I successfully run `touch inbox/a.done`
      Then wait until the directory "inbox/done" holds exactly "a.csv, a.csv.sha256, a.done"
      And the file "ran" is "a.csv\na.csv.sha256\na.done"

    Scenario: An hour without one is a warning
      Given a file "inbox/a"
      And I successfully run `poll start --daemon --dir inbox --sidecar '{/}.ok' -- true; poll wake --wait`
      And I save the output of `date -d '61 minutes ago' +%FT%TZ` as LONG_AGO
      Then `poll health` exits 0
      And wait until `sed -i 's/"since":"[^"]*/"since":"${LONG_AGO}/' .poll/poll-status.json && poll health` exits 1
      And stdout contains "waiting for its sidecar a.ok"

    Scenario: A sidecar that comes first is no item
      Given a file "inbox/a.ok"
      When I successfully run `poll start --once --dir inbox --settle 0 --sidecar '{/}.ok' -- false`
      Then the file "inbox/a.ok" exists

    Scenario: Sidecars follow a renumbered file into failed/, and back
      Given a file "inbox/failed/a.csv"
      And a file "inbox/a.csv"
      And a file "inbox/a.csv.ok"
      When I run `poll start --once --dir inbox --settle 0 --sidecar '{/}.ok' --attempts 1 -- false`
      Then the directory "inbox/failed" holds exactly "a.csv, a.1.csv, a.1.csv.ok"
      When I successfully run `poll retry a.csv; poll start --once --dir inbox --sidecar '{/}.ok' -- test -e {}.ok`
      Then the directory "inbox/done" holds exactly "a.csv, a.csv.ok"
      And the directory "inbox/failed" holds exactly "a.csv"

    Scenario: A stale sidecar in failed/ is not paired with a later file
      Given a file "inbox/failed/a.ok" with "stale"
      And a file "inbox/a"
      And a file "inbox/a.ok" with "fresh"
      When I run `poll start --once --dir inbox --settle 0 --sidecar '{/}.ok' --attempts 1 -- false`
      Then `poll retry a; poll start --once --dir inbox --sidecar '{/}.ok' -- cat {}.ok` prints "| fresh"

    Scenario: A file with no extension keeps its own sidecar when it gets a number
      Given I run `mkdir inbox; for n in 1 2; do echo $n | tee inbox/a inbox/a.done; poll start --once --dir inbox --settle 0 --sidecar '{/.}.done' --attempts 1 -- false; done`
      Then the directory "inbox/failed" holds exactly "a, a.done, a.1, a.1.done"
      And `poll retry a.1; poll start --once --dir inbox --sidecar '{/.}.done' -- cat {}.done` prints "| 2"

    Scenario: A sidecar whose name has no room for a number is still moved
      Given I successfully run `mkdir -p inbox/done; name=$(printf %0252d 0); echo x | tee inbox/done/$name inbox/$name inbox/$name.ok`
      When I successfully run `poll start --once --dir inbox --settle 0 --sidecar '{/}.ok' -- true`
      Then `ls inbox/done | wc -l` prints "3"

    Scenario Outline: A shared sidecar stays until its last file is claimed, <mode>
      Given I successfully run `cd inbox; echo x | tee a.csv a.xml a.done`
      When I successfully run:
        """
        poll start --once --dir inbox --settle 0 --sidecar '{/.}.done' <option> \
          --shell 'for file; do cat "${file%.*}.done"; done >> ran'
        """
      Then the file "ran" is "x\nx"
      And the directory "inbox/done" holds exactly "a.csv, a.xml, a.done"
      And the directory "inbox" holds exactly ".working, done"

      Examples:
        | mode          | option       |
        | one at a time | --parallel 1 |
        | in parallel   | --parallel 2 |
        | in a batch    | --batch 4    |

    Scenario: Two jobs share a sidecar
      Given I successfully run:
        """
        for type in csv xml; do
          printf '[[job]]\nname = "%s"\ndir = "inbox"\nsettle = 0\ninclude = "*.%s"\n' $type $type
          printf 'sidecar = "{/.}.done"\nafter = "delete"\nrun = ["true"]\n'
          for n in $(seq 20); do echo x | tee inbox/$n.$type inbox/$n.done; done > /dev/null
        done > poll.toml
        """
      When I successfully run `poll start --once`
      Then the directory "inbox" holds exactly ".working"

    Scenario: With --ordered a file does not overtake an older one that waits for its sidecar
      Given I successfully run `cd inbox; echo x | tee older newer newer.ok; touch -d yesterday older`
      And I successfully run:
        """
        poll start --daemon --dir inbox --settle 200ms --ordered --sidecar '{/}.ok' --shell 'echo "$POLL_NAME" >> ran'
        poll wake --wait
        """
      Then `poll items newer` prints "waiting behind older"
      When I successfully run `touch inbox/older.ok`
      Then wait until the file "ran" is "older\nnewer"

    Scenario: With --ordered the removal of the older file releases the newer
      Given I successfully run `cd inbox; echo x | tee older newer newer.ok; touch -d yesterday older`
      And I successfully run `poll start --daemon --dir inbox --settle 0 --ordered --sidecar '{/}.ok' -- true; poll wake --wait`
      When I successfully run `rm inbox/older`
      Then wait until the file "inbox/done/newer" exists

    Scenario: The listing omits sidecars
      Given I successfully run `cd inbox; echo x | tee a a.ok b.ok`
      When I successfully run `poll start --daemon --dir inbox --settle 1h --sidecar '{/}.ok' -- true`
      Then `poll items` prints "settling"
      And stdout does not contain ".ok"

    Scenario: The sender may remove a subdirectory once its file has been claimed
      Given a file "inbox/sub/a"
      And a file "inbox/sub/a.ok"
      When I successfully run:
        """
        poll start --daemon --dir inbox --settle 0 --recursive --sidecar '{/}.ok' --retry-delay 0 \
          --shell 'if rmdir inbox/sub; then exit 75; fi'
        """
      Then wait until the directory "inbox/done/sub" holds exactly "a, a.ok"
