Feature: Under systemd
  poll tells the service manager what it is doing, writes for the journal, and prints its own unit.

  Background:
    Given a poll.toml whose job runs `env > env.txt; echo busy; wait-for go; exit 65` on each file in "inbox"

  Scenario Outline: The whole notify protocol, over <kind> socket
    Given a service manager that listens on <kind> socket and writes to "notifications"
    And the environment variable WATCHDOG_USEC is "150000"
    When I run `poll start` in the background
    Then wait until the file "notifications" contains "READY=1"
    And `poll status` exits 0
    And the file "notifications" contains "MAINPID=${PID}"
    When I successfully run `poll reload`
    Then wait until the file "notifications" matches "^RELOADING=1\nMONOTONIC_USEC=\d+\n(.*\n)*READY=1"
    When a file "inbox/long" arrives
    Then wait until the file "notifications" matches "^STATUS=0 waiting, 1 running.*\n((.*\n)*?WATCHDOG=1\n){4}"
    When I send SIGTERM to the poller
    Then wait until the file "notifications" matches "^STOPPING=1\n((.*\n)*?WATCHDOG=1\n){2}"
    And the file "env.txt" does not contain "NOTIFY_SOCKET"
    And the file "env.txt" does not contain "WATCHDOG"
    When a file "go"
    Then the background command exits 0

    Examples:
      | kind        |
      | a path      |
      | an abstract |

  Scenario: A start that fails is never reported ready
    Given a service manager that listens on a path socket and writes to "notifications"
    Then `poll start --dir absent -- true` exits 1
    When I run `poll start` in the background
    Then wait until the file "notifications" contains "STATUS="
    And the file "notifications" contains "READY=1" once

  Scenario: In the journal a line has its priority and no second timestamp
    Given a file "inbox/a"
    And a file "go"
    And a file "journal" with ""
    When I run `JOURNAL_STREAM=$(stat -c %d:%i journal) poll start --once >> journal`
    Then the file "journal" matches "\A<6>poller started"
    And the file "journal" matches "^<3>.*failed"
    And the file "journal" matches "\A(<\d>.*\n)+\z"

  Scenario: A journal that is not our stdout changes nothing
    The variable is inherited by everything in a desktop session.

    When I successfully run `JOURNAL_STREAM=1:1 poll start --once`
    Then stdout matches "\A\d{4}-\S+Z poller started"

  Scenario: The unit is for this config, user, directory and PATH
    Given I save the output of `id -un` as ME
    When I successfully run `poll unit --state-root state`
    Then stdout contains "Type=notify\nUser=${ME}\nWorkingDirectory=${ROOT}/\nEnvironment="PATH=${PATH}"\n"
    And stdout contains " start --config "${ROOT}/poll.toml" --state-root "${ROOT}/state"\nExecReload="
    And stdout contains "Restart=on-failure\nRestartSec=5\n"
    And stdout contains "\nRestartPreventExitStatus=2\n"
    And stdout contains "KillMode=mixed\nTimeoutStopSec=3630\n"
    When I successfully run `echo 'item-timeout = "5h"' >> poll.toml && poll unit --user`
    Then stdout contains "TimeoutStopSec=18030"
    And stdout contains "WantedBy=default.target"
    And stdout does not contain "User="

  Scenario: The unit requires the mounts of the state root, the source and the destinations
    systemd follows no symlinks in these paths.

    Given I successfully run `mkdir disk && ln -s disk link && echo 'output-dir = "link/../link/results"' >> poll.toml`
    When I successfully run `poll unit`
    Then stdout contains "RequiresMountsFor="${ROOT}/.poll"\n"
    And stdout contains "RequiresMountsFor="${ROOT}/disk/results"\n"
    And stdout contains "RequiresMountsFor="${ROOT}/inbox/done"\n"

  Scenario: The unit names the binary as it was invoked
    Given I successfully run `mkdir current && ln -s "$(command -v poll)" current/poll`
    Then `current/poll unit` prints "ExecStart="${ROOT}/current/poll" start"
    And `PATH="$ROOT/current:$PATH" poll unit` prints "ExecReload="${ROOT}/current/poll" reload"

  Scenario: The unit's stop timeout follows stop-timeout
    Then `sed -i '1i stop-timeout = "90s"' poll.toml && poll unit` prints "TimeoutStopSec=120\n"

  @needs-systemd-analyze
  Scenario: systemd reads awkward paths back as they are
    Given the environment variable ODD is "my 100%n $USER "q" \x"
    When I successfully run:
      """
      mkdir "$ODD" && cp poll.toml "$ODD"
      (cd "$ODD" && PATH="$PATH:/$ODD" poll unit) | grep -v '^User=nobody$' > odd.service
      systemd-analyze verify --man=no ./odd.service
      """
    Then the output is empty
    When I successfully run `SYSTEMD_LOG_LEVEL=debug systemd-analyze verify --man=no ./odd.service 2> /dev/null`
    Then stdout contains "WorkingDirectory: ${ROOT}/${ODD}\n"
    And stdout contains "RequiresMountsFor: ${ROOT}/${ODD}/poll.toml"
    And stdout contains "Environment: PATH=${PATH}:/${ODD}\n"
    And stdout contains "/my 100%n \$\$USER \"q\" \\x/poll.toml"

  Scenario: A path cannot add a line to the unit
    When I run `poll unit --state-root "$(printf 'x\nUser=other')"`
    Then the exit code is 1
    And stdout is empty
    And stderr contains "control character"

  Scenario: There is no unit without a job
    Then `rm poll.toml; poll unit` exits 2
    And stderr contains "poll init"
