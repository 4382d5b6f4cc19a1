Feature: A crash while a file moves to the claim directory of its next attempt

  Scenario: A sidecar that has moved ahead of its file is not taken for a damaged input
    Given I successfully run `mkdir inbox; echo x > inbox/a; touch inbox/a.ok`
    And a file "poll.toml" with:
      """
      [[job]]
      dir = "inbox"
      settle = 0
      sidecar = "{/}.ok"
      retry-delay = "1h"
      shell = 'test -e fixed; test -e "$1.ok"'
      """
    And `poll start --once` exits 1
    When I successfully run `claim=$(dirname inbox/.working/*/a); mkdir "$claim.1"; mv "$claim/a.ok" "$claim.1/"`
    And I successfully run `touch fixed; poll retry a; poll start --once`
    Then the directory "inbox/done" holds exactly "a, a.ok"
