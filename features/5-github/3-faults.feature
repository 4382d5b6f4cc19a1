@needs-gh
Feature: When gh or GitHub fails, nothing is lost or made up

  Background:
    Given a mock GitHub server
    And a job that records the events of acme/app
    And maintainer opens issue #1

  Scenario: A missing gh fails the start
    When I run `PATH="$(dirname "$(command -v poll)")" poll start --daemon`
    Then the exit code is 1
    And stderr contains "gh, which is not on PATH; install it"

  Scenario: A gh that is logged out fails the start
    When I run `env -u GH_TOKEN poll start --daemon`
    Then the exit code is 1
    And stderr contains "run `gh auth login --hostname github.com`"

  Scenario: An outage is a source error, and the poller recovers
    Given GitHub responds to requests for "/" with a disconnect
    When I successfully run `poll start --daemon`
    Then wait until `poll health` exits 2
    And stdout contains "cannot read acme/app"
    When GitHub recovers
    And I successfully run `poll wake --wait`
    Then the list of events is "new acme/app#1"
    And wait until `poll health` exits 0

  Scenario: A GitHub that never responds blocks neither another job nor stop
    Given GitHub responds to requests for "/" with no response
    And I successfully run `printf '[[job]]\nname = "tick"\ninterval = "100ms"\nshell = "touch ticked"\n' >> poll.toml`
    When I successfully run `poll start --daemon`
    And wait until the list of requests is one line
    And I successfully run `rm -f ticked`
    Then wait until the file "ticked" exists
    And `poll stop --timeout 10s` succeeds
    And wait until no process is left

  Scenario Outline: A repo that responds with <fault> fails the run, but not the other repo
    Given a job that records the events of acme/lib and acme/app
    And GitHub responds to requests for "acme/lib" with <fault>
    When I poll, which fails
    Then the list of events is "new acme/app#1"
    And the output matches "cannot read acme/lib: <message>"

    Examples:
      | fault | message                   |
      | 404   | HTTP 404 .*check the name |
      | 401   | HTTP 401 .*gh auth login  |

  Scenario: An issue that cannot be read blocks no other, and is read later
    Given maintainer opens issue #2
    And maintainer comments "kept" on #1
    And GitHub responds to requests for "issues/1/comments" with a truncated response
    When I poll, which fails
    Then the list of events is "new acme/app#2"
    When GitHub recovers
    And I poll
    Then the list of events is "new acme/app#1 [kept]"

  Scenario: Many issues that cannot be read do not keep the rest waiting for ever
    Given maintainer opens pull request #2
    And maintainer opens pull request #3
    And maintainer opens pull request #4
    And maintainer opens issue #5
    And GitHub responds to requests for "/reviews" with 403
    When I poll, which fails
    And I poll, which fails
    Then the list of events is "new acme/app#5"

  Scenario: A listing that breaks off closes nothing
    Given the job also has `batch = 500`
    And maintainer opens issues #1 to #101
    And I poll
    And 31 minutes pass on GitHub
    When GitHub responds to requests for "page=2" with 502
    And I poll, which fails
    Then the list of events is empty
    And the output contains "HTTP 502"

  Scenario: Absence from the listing is not a closure
    Given maintainer opens issues #1 to #6
    And maintainer opens issue acme/lib#1
    And acme/lib#1 is closed
    And I poll
    When #1 is left out of listings
    And #2 is deleted
    And #3 is transferred
    And #4 is unlabelled
    And #5 is unlabelled
    And #5 is closed
    And #6 is left out of listings
    And GitHub responds to requests for "issues/6" with 404
    And 31 minutes pass on GitHub
    And I poll
    Then the list of events is "closed acme/app#5"
    When I run `poll items --state skipped`
    Then stdout contains "deleted or transferred" 2 times

  Scenario: Comments wait while the label is off
    Given I poll
    When #1 is unlabelled
    And maintainer comments "meanwhile" on #1
    And 31 minutes pass on GitHub
    And I poll
    Then the list of events is empty
    When #1 is labelled
    And I poll
    Then the list of events is "comment acme/app#1 meanwhile"

  Scenario: A replica that lags reopens nothing
    Given I poll
    And #1 is closed
    And I poll
    When GitHub responds from a replica that has not seen #1 closed
    And I poll
    Then the list of requests is "200 /repos/acme/app/issues"
    And the list of events is empty

  Scenario: A comment is found though updated_at does not move
    Given I poll
    When maintainer comments "quick" on #1 within the same second
    And I poll
    Then the list of events is "comment acme/app#1 quick"

  Scenario: A comment that is counted before it is served is found by a second read
    Given I poll
    When maintainer comments "slow" on #1, which is served late
    And I poll
    Then the list of events is empty
    When GitHub recovers
    And 2 minutes pass on GitHub
    And I poll
    Then the list of events is "comment acme/app#1 slow"
    When I poll
    Then the list of requests is "304 /repos/acme/app/issues"

  Scenario: A rate limit stops all requests to its host, even after a restart
    Given a job that records the events of acme/app and acme/lib and git.example/acme/app
    And GitHub responds to requests for "/repos/acme/app/issues/1" with 403 and "Retry-After: 600"
    And maintainer comments "first" on #1
    When I poll, which fails
    Then the output contains "github.com has rate-limited gh's login; waiting until"
    And the list of requests does not contain "acme/lib"
    When GitHub recovers
    And I poll, which fails
    Then the list of requests is "304 /api/v3/repos/acme/app/issues"

  Scenario: Reading goes on when the rate limit is over
    Given GitHub responds to requests for "/" with 429 and "Retry-After: 1"
    And I poll, which fails
    When GitHub recovers
    Then wait until I poll
    And the list of events is "new acme/app#1"

  Scenario: The source outlives the retirement of an API version
    Recent releases of gh name a version of their own, so this wrapper replaces only that default.

    Given GitHub has retired the API version 2022-11-28
    And I save the output of `command -v gh` as REAL_GH
    And a program "gh" with:
      """
      #!/bin/sh
      case $* in
        auth* | *Api-Version*) exec "$REAL_GH" "$@" ;;
        *) exec "$REAL_GH" "$@" --header 'X-GitHub-Api-Version: 2026-03-10' ;;
      esac
      """
    And `gh api --header 'X-GitHub-Api-Version: 2022-11-28' repos/acme/app/issues` exits 1
    When I poll
    Then the list of events is "new acme/app#1"
