@needs-gh
Feature: No caps, and a small cost

  Background:
    Given a mock GitHub server
    And a job that records the events of acme/app
    And the job also has `batch = 1000`

  Scenario: An idle scan over 200 issues is one conditional request, and one for each open pull request
    Given maintainer opens issues #1 to #200
    And maintainer comments "old" on #7
    And maintainer opens pull request #201
    And maintainer opens pull request #202
    And 5 minutes pass on GitHub
    And I poll
    And #202 is merged
    And 5 minutes pass on GitHub
    And I poll
    When I poll
    Then the list of requests is:
      """
      304 /repos/acme/app/issues
      304 /repos/acme/app/pulls/201/reviews
      """
    And the JSON in ".poll/poll-status.json" at "lastCycle.itemsSeen" is 201

  Scenario: Each of 2,000 issues is new once, and a comment on the oldest costs three requests
    Given maintainer opens issues #1 to #2000
    And 5 minutes pass on GitHub
    When I poll
    Then the list of events has 2000 lines
    And `sort -u received.jsonl | wc -l` prints "2000"
    When maintainer comments "still here" on #1
    And I poll
    Then the list of events is "comment acme/app#1 still here"
    And the list of requests has 3 lines
    When 31 minutes pass on GitHub
    And I poll
    Then the list of requests contains "200 /repos/acme/app/issues\n" 20 times
    And the list of events is empty

  Scenario: An issue that has lost its label costs no quota at each full listing
    Given maintainer opens issue #1
    And I poll
    And #1 is unlabelled
    And 31 minutes pass on GitHub
    And I poll
    When 31 minutes pass on GitHub
    And I poll
    Then the list of requests contains "304 /repos/acme/app/issues/1"
    When #1 is closed
    And 31 minutes pass on GitHub
    And I poll
    Then the list of events is "closed acme/app#1"

  Scenario: Changes that fill more than a page are all read
    Given I poll
    When maintainer opens issues #1 to #250
    And I poll
    Then the list of events has 250 lines

  @needs-perl @exclusive
  Scenario: Each of 5,000 comments on one issue is forwarded once
    One issue's events never share a batch, so a worker saves 5,000 processes.

    Given I successfully run `sed -i 's/^batch = .*/worker = true/' poll.toml`
    And the job also has `shell = 'exec perl record.pl'`
    And a file "record.pl" with:
      """
      $| = 1;
      open my $received, ">>", "received.jsonl";
      while (<STDIN>) { syswrite $received, "$1\n" if /"json":(.*)}$/; print "ok\n" }
      """
    And maintainer opens issue #1
    And I poll
    When maintainer adds 5000 comments to #1
    And I poll
    Then the list of events has 5000 lines
    And `sort -u received.jsonl | wc -l` prints "5000"
    When the first comment on #1 is edited to "reworded"
    And maintainer comments "one more" on #1
    And I poll
    Then the list of events is "comment acme/app#1 one more"
    And the list of requests contains "/comments" once

  Scenario: A review behind a full page of reviews is found
    The full page keeps its ETag.

    Given maintainer opens pull request #1
    And maintainer adds 100 reviews to #1
    And I poll
    When maintainer approves #1 with "the 101st"
    And I poll
    Then the list of events is "comment acme/app#1 the 101st"
