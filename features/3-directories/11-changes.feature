Feature: Changing a job, or its directory, while files are unfinished
  Here "a" fails until the file "fixed" appears, and its retry is an hour away.

  Background:
    Given a file "inbox/a"
    And a file "poll.toml" with:
      """
      [[job]]
      name = "old"
      dir = "inbox"
      settle = 0
      retry-delay = "1h"
      shell = 'test -e fixed && echo "$POLL_NAME" >> ran'
      """

  Rule: With --after keep

    Background:
      Given I successfully run `echo 'after = "keep"' >> poll.toml`

    Scenario: A file that is absent when its retry is due runs when it is back
      Given I successfully run `mkdir inbox/sub; mv inbox/a inbox/sub; echo 'recursive = true' >> poll.toml; sed -i s/1h/100ms/ poll.toml`
      And I successfully run `echo 'attempts = 99' >> poll.toml; poll start --daemon; poll wake --wait`
      When I successfully run `mv inbox/sub away`
      And wait until `poll items --state skipped` prints "sub/a"
      And I successfully run `poll stop; mv away inbox/sub; touch fixed; poll start --once`
      Then the file "ran" is "a"

    Scenario: A corrected file does not wait out the old version's delay
      Given I successfully run `poll start --daemon; poll wake --wait`
      When I successfully run `touch fixed; echo corrected > inbox/a`
      Then wait until the file "ran" is "a"

    Scenario: Changing to move takes up a file that had failed
      Given I run `echo 'attempts = 1' >> poll.toml; poll start --once`
      When I successfully run `sed -i /keep/d poll.toml; touch fixed; poll retry a; poll start --once`
      Then the directory "inbox/done" holds exactly "a"

    Scenario: Changing to move does not lose results that were waiting to be published
      Given I run `touch res; poll start --once --dir inbox --settle 0 --output-dir res --after keep --shell 'touch "$POLL_OUT/r"'`
      When I successfully run `rm res; poll start --once --dir inbox --settle 0 --output-dir res -- false`
      Then the directory "res" holds exactly "r"

    Scenario: Changing to keep does not call a file done that is still claimed
      Given I run `touch res; poll start --once --dir inbox --settle 0 --output-dir res --shell 'touch "$POLL_OUT/r"'`
      Then `rm res; poll start --once --dir inbox --output-dir res --after keep -- false` exits 1
      And stdout contains "change it back"

  Rule: A job is renamed

    Scenario: A file that had succeeded is only finalized
      Given I run `touch fixed inbox/done; echo 'exclude = "done"' >> poll.toml; poll start --once`
      When I successfully run `rm inbox/done; sed -i s/old/new/ poll.toml; poll start --once`
      Then the directory "inbox/done" holds exactly "a"
      And the file "ran" is "a"

    Scenario: The record of a claim that is put back is closed too
      Given I run `poll start --once`
      When I successfully run `poll start --once --dir inbox --include other -- true`
      Then the JSON from `poll items --format json` has an entry with {"job": "old", "state": "skipped"}

    Scenario: It takes over the claims, and the old records are closed
      Given I run `poll start --once`
      When I successfully run `sed -i s/old/new/ poll.toml; touch fixed; poll start --once`
      Then the JSON from `poll items --format json` includes [{"job": "old", "state": "skipped"}, {"job": "new", "state": "done"}]

    Scenario: Retry does not promise what no job will do
      Given I run `echo 'attempts = 1' >> poll.toml; poll start --once`
      When I successfully run `sed -i s/old/new/ poll.toml; poll start --once`
      Then `poll retry a` exits 1
      And stderr contains "job 'old', which is no longer configured"
      And `poll retry --dismiss a` succeeds

  Rule: A failed file is still found

    Background:
      Given I run `echo 'attempts = 1' >> poll.toml; poll start --once; touch fixed`

    Scenario: After the failed directory has changed
      When I successfully run `echo 'failed-dir = "elsewhere"' >> poll.toml; poll retry a; poll start --once`
      Then the directory "inbox/done" holds exactly "a"

    Scenario: After it has been moved into a new failed directory
      When I successfully run `mkdir bad; mv inbox/failed/a bad; echo 'failed-dir = "bad"' >> poll.toml; poll retry a; poll start --once`
      Then the directory "inbox/done" holds exactly "a"

    Scenario: After everything has moved
      When I successfully run `mkdir new; mv .poll poll.toml inbox fixed new; cd new; poll start --once; poll retry a; poll start --once`
      Then the directory "new/inbox/done" holds exactly "a"

  Rule: A reload

    Scenario: A cron job goes on with the cycle that it was in
      Given a file "inbox/b"
      And a file "poll.toml" with "[[job]]\ndir = 'inbox'\nsettle = 0\ncron = '0 0 29 2 *'\nshell = 'touch began; wait-for go'\n"
      And I successfully run `poll start --daemon; poll wake; wait-for began`
      When I successfully run `echo 'attempts = 5' >> poll.toml; poll reload; touch go`
      Then wait until the directory "inbox/done" holds exactly "a, b"
      When I successfully run `poll wake --wait; echo x > inbox/c; poll restart; poll stop`
      Then the file "inbox/c" exists

    Scenario: A job that waits for its predecessor survives the removal of .working
      Given a file "poll.toml" with "[[job]]\ndir = 'inbox'\nsettle = 0\nshell = 'touch began; wait-for go'\n"
      And I successfully run `poll start --daemon; wait-for began; echo 'attempts = 5' >> poll.toml; poll reload`
      When I successfully run `rm -r inbox/.working; echo x > inbox/b; touch go`
      Then wait until the file "inbox/done/b" exists

    Scenario: A slow job does not block another on the same directory
      Given a file "poll.toml" with:
        """
        [[job]]
        name = "slow"
        dir = "inbox"
        settle = 0
        include = "a"
        shell = "echo >> began; wait-for go"

        [[job]]
        name = "quick"
        dir = "inbox"
        settle = 0
        run = "true"
        """
      And I successfully run `poll start --daemon; wait-for began`
      When I successfully run `echo 'exclude = "z"' >> poll.toml; poll reload; echo x > inbox/b`
      Then wait until the directory "inbox/done" holds exactly "b"
      When a file "go"
      Then wait until the directory "inbox/done" holds exactly "a, b"
      And the file "began" is one line

  Rule: Status stays true

    Scenario: Files that are removed while they wait behind a failed one are no longer counted
      Given I successfully run `printf 'ordered = true\012attempts = 1\012' >> poll.toml; poll start --daemon; poll wake --wait`
      When I successfully run `echo x > inbox/b; poll wake --wait; rm inbox/b; poll wake --wait`
      Then the JSON from `poll status --format json` at "jobs.0.waiting" is 0

    Scenario: A command that has been repaired is no longer an error, though nothing is left to run
      Given I successfully run `cp /bin/true tool; poll start --daemon --dir inbox --settle 0 --after keep -- ./tool; poll wake --wait`
      And I successfully run `mv tool away; echo x > inbox/b`
      And wait until `poll health` exits 2
      When I successfully run `rm inbox/b; mv away tool`
      Then wait until `poll wake --wait; poll health` exits 0

    Scenario: A claim that cannot be put back is the job's error until it can
      Given I run `poll start --once --dir inbox --settle 0 --shell 'touch "$1.left"; exit 1'`
      And I successfully run `rm -r .poll; touch inbox/failed fixed; echo x > inbox/b; echo 'include = "b"' >> poll.toml`
      When I successfully run `poll start --daemon; poll wake --wait`
      Then `poll health` exits 2
      And stdout contains "failed is a symlink or a file"
      When I successfully run `rm inbox/failed`
      Then wait until the file "ran" is "b"
      And wait until `poll health` exits 0

  Rule: A job is removed

    Scenario: A reload puts its claimed files back
      Given I successfully run `poll start --daemon; poll wake --wait`
      And wait until `poll items --state retrying` prints "exit 1"
      When a file "poll.toml" with "[[job]]\nname = 'timer'\ninterval = '1h'\nrun = 'true'\n"
      And I successfully run `poll reload`
      Then wait until the file "inbox/a" exists
      And wait until the directory "inbox/.working" holds exactly "lock"
