Feature: A command's variables, directory and user

  Scenario: POLL_RELATIVE_PATH is the file's path below the directory
    Given a file "inbox/2027/march/a.csv"
    When I successfully run `poll start --once --dir inbox --recursive --settle 0 --shell 'echo "$POLL_RELATIVE_PATH" > path'`
    Then the file "path" is "2027/march/a.csv"

  Scenario: A worker gets the relative path in its request
    Given a file "inbox/2027/a.csv"
    When I successfully run `poll start --once --dir inbox --recursive --settle 0 --worker --shell 'head -n 1 > request; echo ok'`
    Then the JSON in "request" includes {"name": "a.csv", "relativePath": "2027/a.csv"}

  Scenario: POLL_SCHEDULED_AT is the time of the schedule, and neither variable is inherited
    Given the environment variable POLL_SCHEDULED_AT is "inherited"
    And the environment variable POLL_RELATIVE_PATH is "inherited"
    When I successfully run `poll start --once --shell 'echo "$POLL_SCHEDULED_AT ${POLL_RELATIVE_PATH-unset}" > values'`
    Then the file "values" matches "\A\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ unset$"

  Scenario: The job's variables and working directory reach the listing, the command and the hooks
    Given a directory "work"
    And the environment variable COLOR is "red"
    When I successfully run:
      """
      poll start --once --env COLOR=blue --working-directory work \
        --list-command 'echo "listing $COLOR" >> seen; echo a' \
        --shell 'echo "command $COLOR" >> seen' --on-success 'echo "hook $COLOR" >> seen'
      """
    Then the file "work/seen" is "listing blue\ncommand blue\nhook blue"

  Scenario: The program is searched for in the job's PATH
    Given I successfully run `mkdir tools; printf '#!/bin/sh\necho found > result\n' > tools/private; chmod +x tools/private`
    When I successfully run `poll start --once --env "PATH=$ROOT/tools" -- private`
    Then the file "result" is "found"

  Scenario: A working directory that disappears is the job's error, and costs no attempt
    Given I successfully run `mkdir inbox work; poll start --daemon --dir inbox --settle 0 --attempts 1 --working-directory work -- true`
    When I successfully run `rmdir work; echo x > inbox/a`
    Then wait until `poll health` prints "working directory"
    When I successfully run `mkdir work; poll wake`
    Then wait until the file "inbox/done/a" exists

  Scenario: The text after % in a crontab line is the command's input
    Given a file "jobs" with:
      """
      @reboot cat > "$ROOT/received"%first%second
      """
    When I successfully run `HOME=$ROOT poll start --once --crontab jobs`
    Then the file "received" is "first\nsecond"

  Scenario: A job's descriptors are all closed once its commands have ended
    Given a directory "inbox"
    And I successfully run `poll start --daemon --dir inbox --settle 0 -P 4 --on-success true --shell 'echo output; sleep 0.1 &'`
    And the poller is running
    When I successfully run `for name in a b c d; do echo x > inbox/$name; done`
    Then wait until the directory "inbox/done" holds exactly "a, b, c, d"
    And wait until I successfully run `! ls -l /proc/${PID}/fd | grep -E 'pipe:|pidfd|memfd'`

  Scenario: The soft limit on descriptors does not bound --parallel, and commands inherit it
    When I successfully run:
      """
      ulimit -Sn 64
      poll start --daemon --list-command 'seq 50' -P 50 --shell 'ulimit -n >> limits; exec sleep 600'
      """
    Then wait until the file "limits" has 50 lines
    And `sort -u limits` prints "64"
    And `test "$(sort -u limits | wc -l)" = 1` succeeds

  Rule: --user

    Background:
      Given I successfully run `chmod 755 . ..; mkdir -m 777 shared`

    @root
    Scenario: The command has the user's IDs, groups and home, and can write its results
      When I successfully run:
        """
        poll start --once --user nobody --output-dir results \
          --shell '{ id -u; id -G; echo "$HOME"; } > "$POLL_OUT/identity"; echo reopened > /dev/stderr'
        """
      Then stdout contains "| reopened"
      And `{ id -u nobody; id -G nobody; getent passwd nobody | cut -d : -f 6; } | diff - results/identity` succeeds

    @root
    Scenario: The listing, a worker and the hooks run as the user too
      When I successfully run:
        """
        poll start --once --user nobody --list-command 'id -un >> shared/users; echo a' \
          --worker --shell 'read -r request; id -un >> shared/users; echo ok' --on-success 'id -un >> shared/users'
        """
      Then the file "shared/users" is "nobody\nnobody\nnobody"

    @root
    Scenario: The command cannot read the ledger, and inherits no descriptor of the poller
      When I successfully run `poll start --once --user nobody --shell '! cat .poll/ledger.db; exec ls /proc/self/fd > shared/descriptors'`
      Then stdout contains "Permission denied"
      And the file "shared/descriptors" is "0\n1\n2\n3"

    @root
    Scenario: Root publishes no result through a symlink that the user planted
      Given I successfully run `mkdir private; mkdir -m 777 results; echo secret > private/key; chmod 700 private`
      When I run:
        """
        poll start --once --user nobody --output-dir results --shell '
          ln -s ../private results/sub; mkdir "$POLL_OUT/sub"; echo x > "$POLL_OUT/sub/planted"
          ln -s "$ROOT/private/key" "$POLL_OUT/key"'
        """
      Then `find results -name planted` prints "planted"
      And the directory "private" holds exactly "key"
      And `test -L results/key && test "$(stat -c %U private/key)" = root` succeeds
