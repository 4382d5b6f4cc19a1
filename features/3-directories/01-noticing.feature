Feature: Discovering files
  A scan decides what there is to do. Kernel events only bring it forward, so nothing depends on
  them. Unless a scenario shortens it, the interval is a minute: longer than any step waits.

  Background:
    Given a poll.toml whose job runs `echo "$POLL_NAME" >> ran` on each file in "inbox"

  Scenario: Files that are there at the start are handled, oldest first
    Given I successfully run `cd inbox; for f in 2 3 1; do echo x > day$f; touch -d "$f days ago" day$f; done`
    When I successfully run `poll start --once`
    Then the file "ran" is "day3\nday2\nday1"
    And the directory "inbox/done" holds exactly "day1, day2, day3"

  Scenario: A new file does not wait for the interval
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    When a file "inbox/renamed" arrives
    And I successfully run `echo x > inbox/written; echo x > original; ln original inbox/linked`
    Then wait until the directory "inbox/done" holds exactly "renamed, written, linked"

  Scenario: A file whose events were lost in an overflow is still found
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    When I send SIGSTOP to the poller
    And I successfully run:
      """
      cd inbox
      yes '.a .b' | head -n $(($(cat /proc/sys/fs/inotify/max_queued_events) / 2 + 1)) | xargs touch
      """
    And a file "inbox/unannounced" arrives
    And I send SIGCONT to the poller
    Then wait until the file "ran" is "unannounced"

  @root @namespace @needs-bindfs
  Scenario: A mount that sends no events is scanned at the interval
    Given I successfully run `mkdir server; bindfs -o attr_timeout=0,entry_timeout=0 server inbox`
    And I successfully run `poll start --daemon --dir inbox --settle 100ms --interval 200ms -- true`
    And the poller has finished a cycle
    When a file "server/remote" arrives
    Then wait until the file "server/done/remote" exists

  Scenario: Subdirectories are skipped without --recursive
    Given a file "inbox/sub/deep"
    When I successfully run `poll start --once`
    Then the file "ran" does not exist
    And `poll items --state skipped` prints "--recursive"

  Scenario: With --recursive the layout is kept for results, done files and failed files
    Given a file "inbox/a/b/good"
    And a file "inbox/a/bad"
    When I run:
      """
      poll start --once --dir inbox --settle 0 --recursive --output-dir results \
        --shell '[ "$POLL_NAME" = good ] || exit 65; echo x > "$POLL_OUT/result"'
      """
    Then the directory "inbox/done/a/b" holds exactly "good"
    And the directory "inbox/failed/a" holds exactly "bad"
    And the directory "results/a/b" holds exactly "result"
    And the directory "inbox/.working" holds exactly "lock"

  Scenario: New subdirectories are watched, and the poller's own are not
    Given I successfully run `poll start --daemon --dir inbox --settle 0 --recursive --shell 'echo "$POLL_NAME" >> ran'`
    And the poller has finished a cycle
    When I successfully run `mkdir -p tree/a; echo x > tree/a/first; mv tree inbox`
    And wait until the file "inbox/done/tree/a/first" exists
    And a file "inbox/tree/a/second" arrives
    And wait until the file "inbox/done/tree/a/second" exists
    And I successfully run `poll wake --wait`
    Then the file "ran" is "first\nsecond"

  Scenario: A missing directory fails the start
    Then `poll start --daemon --dir nowhere -- true` exits 1
    And stderr contains "nowhere"
    And the directory "nowhere" does not exist

  Scenario: A directory that vanishes is an error until it is back
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    When I successfully run `rm -r inbox`
    Then wait until `poll health` exits 2
    And stdout contains "inbox"
    And the directory "inbox" does not exist
    When a file "inbox/back"
    Then wait until the file "inbox/done/back" exists
    And wait until `poll health` exits 0

  Scenario: A directory that is replaced is followed by its name
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    When I successfully run `mv inbox old; mkdir inbox; echo x > old/stale; echo x > inbox/fresh`
    Then wait until the file "inbox/done/fresh" exists
    And the file "ran" is "fresh"
    And the file "old/stale" exists

  Scenario: A claim in a directory that is replaced is reported, and stays there
    Given a file "inbox/a"
    And I successfully run `poll start --daemon --dir inbox --settle 0 --retry-delay 0 --shell 'touch begun; wait-for go; cat "$1"'`
    When I successfully run `wait-for begun; mv inbox old; mkdir inbox; touch go`
    Then wait until `poll items --state failed` prints "the job's directory is now another one"
    And `cat old/.working/*/a` prints "content"

  Scenario: A sender may delete .working
    Given I successfully run `poll start --daemon`
    And the poller has finished a cycle
    When I successfully run `rm -r inbox/.working; echo x > inbox/a`
    Then wait until the file "inbox/done/a" exists
    And wait until `poll health` exits 0

  @root @namespace
  Scenario: The empty directory under a mount is not mistaken for the mount
    Given I successfully run `mkdir disk; mount -t tmpfs none disk; mount --bind disk inbox`
    And I successfully run `poll start --daemon`
    And the poller has finished a cycle
    When I successfully run `umount -l inbox; echo x > inbox/underneath; poll wake --wait`
    Then `poll health` exits 2
    And stdout contains "unmounted"
    And the directory "inbox" holds exactly "underneath"
    When I successfully run `echo x > disk/back; mount --bind disk inbox`
    Then wait until the file "ran" is "back"
    And wait until `poll health` exits 0

  Scenario: --skip-existing skips the first scan's files, once
    Given a file "inbox/old"
    And I successfully run `poll start --once --dir inbox --settle 0 --skip-existing -- true`
    When a file "inbox/new" arrives
    And I successfully run `poll start --once --dir inbox --settle 0 --skip-existing -- true`
    Then the directory "inbox/done" holds exactly "new"
    And the JSON from `poll items --format json` has an entry with {"name": "old", "state": "skipped"}

  Scenario: With --cron a file waits for the time, or for a wake
    Given a file "inbox/a"
    And I successfully run `poll start --daemon --dir inbox --settle 0 --cron '0 0 29 2 *' -- true`
    Then the JSON from `poll items --format json` has an entry with {"name": "a", "state": "waiting"}
    When I successfully run `poll wake --wait`
    Then the file "inbox/done/a" exists
