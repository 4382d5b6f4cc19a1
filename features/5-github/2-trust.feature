@needs-gh
Feature: Only authorized users reach the command

  Background:
    Given a mock GitHub server
    And a job that records the events of acme/app

  Scenario Outline: A job that could not work, or would trust the wrong people, is refused: <message>
    When I run `poll start --once <flags> -- true`
    Then the exit code is 2
    And stderr contains "<message>"

    Examples:
      | flags                                                         | message                     |
      | --github acme/app --label x                                   | one --authorized-user LOGIN |
      | --github acme/app --authorized-user maintainer                | add --label LABEL           |
      | --github acme --label x --authorized-user maintainer          | write OWNER/REPO            |
      | --github acme/app --label x,y --authorized-user maintainer    | several labels              |
      | --github acme/app --label x --authorized-user maintainer,robot | is not a login             |
      | --github acme/app --label x --authorized-user ghost           | every deleted account       |

  Scenario: Logins ignore case, and outsiders, look-alike bots and deleted accounts are ignored
    Given MainTainer opens issue #1
    And outsider comments "early" on #1
    And a deleted account opens issue #2
    When I poll
    Then the list of events is "new acme/app#1"
    When outsider comments "do this" on #1
    And a deleted account comments "and this" on #1
    And maintainer[bot] comments "and that" on #1
    And MAINTAINER comments "only this" on #1
    And I poll
    Then the list of events is "comment acme/app#1 only this"

  Scenario: An outsider's pull request waits for an authorized comment, and comes without the outsider's text
    Given outsider opens pull request #1
    And outsider comments "please" on #1
    And robot comments "Thanks! <!-- poll -->" on #1
    When I poll
    Then the list of events is empty
    When I run `poll items --state skipped`
    Then stdout matches "acme/app#1 +opened by outsider, who is not authorized"
    When maintainer comments "look at this" inline on #1
    And I poll
    Then the list of events is "new acme/app#1 [look at this]"
    And the JSON in "received.jsonl" includes {"author": "outsider", "title": null, "body": null, "thread": [{"path": null}]}

  Scenario: A maintainer's comments on an outsider's issue are forwarded
    Given outsider opens issue #1
    And maintainer comments "take it" on #1
    And I poll
    When maintainer comments "and test it" on #1
    And I poll
    Then the list of events is "comment acme/app#1 and test it"
    And the file "received.jsonl" does not contain "Body 1"

  Scenario: An outsider's issue that never ran is not closed either
    Given outsider opens issue #1
    And I poll
    When #1 is closed
    And I poll
    Then the list of events is empty

  Scenario: Authorizing someone admits their waiting issue and replays none of their comments
    Given maintainer opens issue #1
    And newcomer comments "old" on #1
    And newcomer opens issue #2
    And I poll
    When the job also has `authorized-user = ["maintainer", "newcomer"]`
    And I poll
    Then the list of events is "new acme/app#2"
    When newcomer comments "fresh" on #1
    And I poll
    Then the list of events is "comment acme/app#1 fresh"

  Scenario: Authorizing someone admits an outsider's issue on which they had commented
    Given outsider opens issue #1
    And newcomer comments "take it" on #1
    And 5 minutes pass on GitHub
    And I poll
    When the job also has `authorized-user = ["newcomer"]`
    And I poll
    Then the list of events is "new acme/app#1 [take it]"

  Scenario: A reply with the marker never comes back
    Given maintainer opens pull request #1
    And I poll
    When robot comments "Done. <!-- poll -->" on #1
    And robot comments "Renamed. <!-- poll -->" inline on #1
    And robot comments "typed by the operator" on #1
    And I poll
    Then the list of events is "comment acme/app#1 typed by the operator"

  Scenario: A command that forgets the marker is stopped after ten replies in an hour
    Given maintainer opens issue #1
    And I poll
    When robot adds 10 comments to #1
    And I poll
    Then the list of events has 10 lines
    When robot comments "eleventh" on #1
    And maintainer comments "stop that" on #1
    And I poll, which fails
    Then the list of events is "comment acme/app#1 stop that"
    When I run `poll items --state failed`
    Then stdout contains "put <!-- poll --> in the command's replies"
    When 60 minutes pass on GitHub
    And robot comments "an hour later" on #1
    And I poll
    Then the list of events is "comment acme/app#1 an hour later"

  Scenario: With an app's token, which has no user, the guard applies to bots
    Given the job also has `authorized-user = ["maintainer", "builder[bot]"]`
    And GitHub responds to requests for "/user" with 403
    And maintainer opens issue #1
    And I poll
    When builder[bot] adds 11 comments to #1
    And I poll, which fails
    Then the list of events has 10 lines

  Scenario: A review counts as one post, however many inline comments it has
    Given maintainer opens pull request #1
    And I poll
    When robot submits a review with 12 inline comments on #1
    And robot adds 8 comments to #1
    And robot submits a review with 2 inline comments on #1
    And I poll
    Then the list of events has 24 lines
    When robot submits a review with 2 inline comments on #1
    And I poll, which fails
    Then the list of events is empty

  Scenario: An outsider who closes and reopens an issue starts nothing
    Given outsider opens issue #1
    And maintainer comments "take it" on #1
    And I poll
    When outsider closes #1
    And I poll
    Then the list of events is "closed acme/app#1"
    When outsider reopens #1
    And I poll
    Then the list of events is empty
    And `poll items --state skipped` prints "reopened by a user who is not authorized"
    When outsider closes #1
    And I poll
    Then the list of events is empty
    When outsider reopens #1
    And outsider comments "again" on #1
    And I poll
    Then the list of events is empty
    When maintainer comments "go on" on #1
    And I poll
    Then the list of events is "new acme/app#1 [take it, go on]"

  Scenario: The comment with which a maintainer closed an outsider's issue does not authorize it
    Given outsider opens pull request #1
    And I poll
    When maintainer comments "no, thanks" on #1
    And maintainer closes #1
    And outsider reopens #1
    And I poll
    Then the list of events is empty

  Scenario: An outsider's issue is new again when an authorized user reopens it
    Given outsider opens issue #1
    And maintainer comments "take it" on #1
    And I poll
    And outsider closes #1
    And I poll
    When maintainer reopens #1
    And I poll
    Then the list of events is "new acme/app#1 [take it]"

  Scenario: A reopen whose actor is unknown starts nothing
    Given outsider opens issue #1
    And maintainer comments "take it" on #1
    And I poll
    And #1 is closed
    And I poll
    When #1 is reopened
    And I poll
    Then the list of events is empty
