@needs-gh @needs-tmux @needs-jq
Feature: The recipe with one tmux session for each issue

  Scenario: A session gets its issue and later comments as text, and ends with the issue
    Given a mock GitHub server
    And a job that records the events of acme/app
    And the job also has `shell = 'exec "$REPO/examples/github-tmux.sh" agent'`
    And the environment variable TMUX_TMPDIR is "${ROOT}"
    And a program "agent" with:
      """
      #!/bin/sh
      exec cat >> "heard-${ISSUE#*#}"
      """
    And maintainer opens issue #1
    And maintainer comments "first" on #1
    And maintainer opens issue #10
    When I poll
    Then wait until the file "heard-1" is "https://github.com/acme/app/issues/1\nTitle 1\nBody 1\nmaintainer: first"
    When maintainer comments on #1:
      """
      C-c; $(touch ran) café
      second line
      """
    And maintainer comments "before<DEL>after" on #1
    And I poll
    Then wait until the file "heard-1" contains "maintainer: C-c; $(touch ran) café\nsecond line\nmaintainer: beforeafter\n"
    And the file "ran" does not exist
    And the file "heard-10" does not contain "second line"
    When #1 is closed
    And I poll
    Then `tmux -L poll list-sessions -F '#S'` prints "github%2Ecom/acme/app/10"

  Scenario: A tmux server that runs as its own service owns the sessions
    The poller's unit then holds none of their processes, so its restart leaves them running.

    Given a mock GitHub server
    And a job that records the events of acme/app
    And the job also has `shell = 'exec "$REPO/examples/github-tmux.sh" agent'`
    And the environment variable TMUX_TMPDIR is "${ROOT}"
    And a program "agent" with:
      """
      #!/bin/sh
      echo "$PPID" > parent.pid
      exec cat
      """
    And I run `echo $$ > server.pid; exec tmux -D -L poll` in the background
    And wait until `tmux -L poll list-sessions` succeeds
    And maintainer opens issue #1
    When I poll
    Then wait until `cmp parent.pid server.pid` succeeds
