Feature: Known behaviour of other daemons is detected
  These weaknesses were found without the harness, so they check it against the real world.

  Scenario Outline: <subject> fails "<title>"
    Then `daemon-check --subject "$REPO/tests/subjects/<subject>.toml" --timeout 5s "<title>"` exits 1
    And stdout matches "^actual: +<actual>"

    @needs-daemon
    Examples:
      | subject | title                                   | actual      |
      | daemon  | A second start fails                    | .* exited 0 |
      | daemon  | A start-up failure makes the start fail | .* exited 0 |
      | daemon  | Deleting the pidfile                    | 2 instances |

    @needs-daemonize
    Examples:
      | subject   | title                                   | actual           |
      | daemonize | Other inherited descriptors are closed  | .*leaked         |
      | daemonize | A start-up failure makes the start fail | (?s:.*) exited 0 |
      | daemonize | Deleting the pidfile                    | 2 instances      |

    @needs-start-stop-daemon
    Examples:
      | subject           | title                                   | actual           |
      | start-stop-daemon | A start-up failure makes the start fail | (?s:.*) exited 0 |
      | start-stop-daemon | Deleting the pidfile                    | 2 instances      |
