@needs-gh
Feature: Issues and pull requests become events

  The real gh talks to a mock GitHub server. The job trusts maintainer and robot, which is gh's own
  login. "I poll" is one run of `poll start --once`, so whatever holds from one poll to the next holds
  across a restart. The lists of events and of requests are those of the last poll.

  Background:
    Given a mock GitHub server
    And a job that records the events of acme/app

  Scenario: An issue is new, gets a comment and is closed, and each is counted
    Given maintainer opens issue #1
    And maintainer comments "first" on #1
    And maintainer opens issue #2 without the label
    And maintainer opens issue #3
    And #3 is closed
    When I poll
    Then the list of events is "new acme/app#1 [first]"
    And the JSON in "received.jsonl" includes:
      """
      {"event": "new", "host": "github.com", "repo": "acme/app", "number": 1, "pullRequest": false,
       "url": "https://github.com/acme/app/issues/1", "state": "open", "stateReason": null, "merged": false,
       "author": "maintainer", "title": "Title 1", "body": "Body 1",
       "thread": [{"kind": "comment", "author": "maintainer", "body": "first"}]}
      """
    And the JSON in ".poll/poll-status.json" at "lastCycle" is {"itemsSeen": 1, "spawns": 1, "commentsForwarded": 0}
    When maintainer comments "second" on #1
    And #1 is closed
    And I poll
    Then the list of events is "comment acme/app#1 second\nclosed acme/app#1"
    And the JSON in ".poll/poll-status.json" at "lastCycle" is {"spawns": 0, "commentsForwarded": 1, "closures": 1}

  Scenario: A closed issue still forwards comments, and is new again when reopened
    Given maintainer opens issue #1
    And I poll
    And #1 is closed
    And I poll
    When maintainer comments "one more thing" on #1
    And I poll
    Then the list of events is "comment acme/app#1 one more thing"
    When #1 is reopened
    And I poll
    Then the list of events is "new acme/app#1 [one more thing]"

  Scenario: Reviews and inline comments are forwarded, though the listing does not change
    Given maintainer opens pull request #1
    And maintainer comments "ready" on #1
    And I poll
    When maintainer comments "rename this" inline on #1
    And maintainer approves #1 with "good"
    And outsider approves #1 with "merge it"
    And I poll
    Then the list of requests contains "304 /repos/acme/app/issues\n"
    And the list of events is "comment acme/app#1 rename this\ncomment acme/app#1 good"
    And the JSON in "received.jsonl" has an entry with {"comment": {"kind": "inline", "path": "src/main.rs", "line": 7}}
    And the JSON in "received.jsonl" has an entry with {"comment": {"kind": "review", "reviewState": "approved"}}
    When #1 is merged
    And I poll
    Then the JSON in "received.jsonl" includes {"event": "closed", "pullRequest": true, "merged": true, "body": ""}

  Scenario: A draft review is forwarded only once it is submitted
    Given maintainer opens pull request #1
    And maintainer approves #1 with "so far"
    And robot drafts "not yet" inline on #1
    When I poll
    Then the list of events is "new acme/app#1 [so far]"
    When 5 minutes pass on GitHub
    And the draft on #1 is submitted
    And I poll
    Then the list of events is "comment acme/app#1 not yet"

  Scenario: Editing a comment is no event, and deleting one hides no other
    Given maintainer opens issue #1
    And maintainer comments "first" on #1
    And I poll
    When the first comment on #1 is edited to "reworded"
    And I poll
    Then the list of events is empty
    When the first comment on #1 is deleted
    And maintainer comments "second" on #1
    And I poll
    Then the list of events is "comment acme/app#1 second"

  Scenario: Events of one issue run in order and one at a time, beside other issues
    Given the job also has `parallel = 4`
    And the job also has `shell = 'echo "$POLL_ID" >> ids; cat >> received.jsonl; wait-for "go-$1"'`
    And maintainer opens issue #1
    And I successfully run `poll start --daemon`
    And wait until the list of events is "new acme/app#1"
    And I successfully run `poll stop --force`
    And a file "received.jsonl" with ""
    And maintainer comments "a" on #1
    And maintainer comments "b" on #1
    And maintainer opens issue #2
    And a file "go-acme/app#2"
    When I successfully run `poll start --daemon`
    Then wait until the JSON from `poll items --format json` has an entry with {"name": "acme/app#2", "state": "done"}
    And the JSON from `poll items --format json` has 2 entries with {"event": "comment", "state": "waiting"}
    When a file "go-acme/app#1"
    Then wait until the list of events matches "(?s)new acme/app#1.*#1 a\n.*#1 b$"
    And `sort -u ids | wc -l` prints "4"

  Scenario: An event that finally fails lets the later ones go, and can be retried
    A comment must not count as delivered because it was seen.

    Given the job also has `shell = 'e=$(cat); case $e in *bad*) test -e fixed || exit 1;; esac; echo "$e" >> received.jsonl'`
    And the job also has `attempts = 1`
    And maintainer opens issue #1
    And I poll
    When maintainer comments "bad" on #1
    And maintainer comments "good" on #1
    And I poll, which fails
    Then the list of events is "comment acme/app#1 good"
    And stdout contains "acme/app#1 (comment): failed"
    When a file "fixed"
    And I successfully run `poll retry 'acme/app#1 (comment)'`
    And I poll
    Then the list of events is "comment acme/app#1 bad"

  Scenario: Stopping uses up no attempts
    Given the job also has `shell = 'touch began; wait-for go; cat >> received.jsonl'`
    And the job also has `attempts = 1`
    And maintainer opens issue #1
    And maintainer opens issue #2
    And I successfully run `poll start --daemon`
    And wait until the file "began" exists
    When I successfully run `poll stop --force`
    And a file "go"
    And I poll
    Then the list of events is "new acme/app#1\nnew acme/app#2"

  Scenario: A long thread of awkward text arrives as whole JSON
    Given maintainer opens issue #1
    And maintainer comments "é'"\😀" repeated 13000 times on #1
    And maintainer comments "{}$(x)" repeated 10000 times on #1
    When I poll
    Then the list of events contains "é'"\😀" 13000 times
    And the list of events contains "{}$(x)" 10000 times

  Scenario: With skip-existing only later events run, even in a repo that responds late
    Given a job that records the events of acme/app and acme/lib
    And the job also has `skip-existing = true`
    And maintainer opens issue #1
    And maintainer comments "old" on #1
    And maintainer opens issue acme/lib#1
    And GitHub responds to requests for "acme/lib" with 502
    When I poll, which fails
    Then the list of events is empty
    When GitHub recovers
    And 120 minutes pass on GitHub
    And maintainer comments "fresh" on #1
    And maintainer opens issue acme/lib#2
    And I poll
    Then the list of events is "comment acme/app#1 fresh\nnew acme/lib#2"

  Scenario: A dry run shows the events and uses none up
    Given maintainer opens issue #1
    And outsider opens issue #2
    When I successfully run `poll start --dry-run`
    Then stdout matches "would run: .*acme/app#1"
    And stdout contains "would leave acme/app#2: opened by outsider"
    When I poll
    Then the list of events is "new acme/app#1"

  Scenario: An Enterprise host is read beside github.com, whatever the operator's gh settings
    Given a job that records the events of acme/app and git.example/Acme/App
    And the environment variable GH_HOST is "git.example"
    And the environment variable GH_FORCE_TTY is "80"
    And the environment variable CLICOLOR_FORCE is "1"
    And maintainer opens issue #1
    And robot opens issue git.example/acme/app#1
    When I poll
    Then the JSON in "received.jsonl" has 1 entry with {"host": "github.com", "author": "maintainer"}
    And the JSON in "received.jsonl" has 1 entry with {"host": "git.example", "author": "robot"}
