@guest @root
Feature: The generated unit under a real systemd
  A scenario has its own pid namespace, so `on-host` has systemd run a command outside it. The poller runs as the account "service".

  Scenario Outline: A <manager> service starts, reloads, is restarted after a crash, and finishes its item on a stop
    Given a program "on-host" with:
      """
      #!/bin/sh
      SYSTEMCTL_FORCE_BUS=1 exec systemd-run --quiet --wait --pipe --collect --same-dir \
        --setenv="PATH=$PATH" --setenv="XDG_RUNTIME_DIR=/run/user/$(id -u service)" "$@"
      """
    And a program "manage" with:
      """
      #!/bin/sh
      exec on-host <run as> systemctl <flag> "$@"
      """
    And a poll.toml whose job runs `echo "$POLL_NAME $POLL_ATTEMPT" >> attempts; until [ -e "$POLL_NAME.go" ]; do sleep 1; done` on each file in "inbox"
    And I successfully run:
      """
      id service || useradd --create-home service
      on-host loginctl enable-linger service
      on-host systemctl start "user@$(id -u service)"
      cp --remove-destination "$(realpath "$(command -v poll)")" "$(command -v poll)"
      chown -R service .
      on-host --uid=service poll unit <flag> > poll.service
      on-host <run as> install -D -m 644 poll.service <unit directory>/poll.service
      manage daemon-reload
      """
    When I successfully run `manage enable --now poll`
    Then `on-host --uid=service poll status` succeeds
    And `manage reload poll` succeeds
    And `cp poll.toml valid.toml; echo '[' >> poll.toml; ! manage reload poll && mv valid.toml poll.toml` succeeds

    When a file "inbox/a" arrives
    Then wait until `manage show --property=StatusText poll` prints "1 running"
    When I successfully run `manage kill --kill-whom=main --signal=KILL poll`
    Then wait until the file "attempts" is "a 1\na 1"
    And `manage show --property=NRestarts poll` prints "NRestarts=1"

    When I successfully run `manage stop --no-block poll`
    And wait until `manage is-active poll` prints "deactivating"
    And a file "a.go"
    Then wait until `manage is-active poll` prints "inactive"
    And `manage show --property=Result poll` prints "Result=success"
    And the file "inbox/done/a" exists
    And `on-host journalctl --output=cat <journal unit>=poll.service` prints "a: done"
    And `manage disable poll && rm <unit directory>/poll.service` succeeds

    Examples:
      | manager | flag   | run as        | unit directory                     | journal unit       |
      | system  |        |               | /etc/systemd/system                | _SYSTEMD_UNIT      |
      | user    | --user | --uid=service | /home/service/.config/systemd/user | _SYSTEMD_USER_UNIT |
