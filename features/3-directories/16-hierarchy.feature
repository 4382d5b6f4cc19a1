Feature: Destinations, other pollers and mounts inside the directory

  Background:
    Given a file "inbox/a"
    And a program "once" with:
      """
      #!/bin/sh
      poll start --once --dir inbox --recursive --settle 0 "$@" \
        --shell 'echo "$POLL_RELATIVE_PATH" >> ran; echo x > "$POLL_OUT/result"'
      """

  Rule: A current or former destination is never input
    Scenario Outline: After <change>
      When I successfully run `once; <command>`
      Then the file "ran" is "a"

      Examples:
        | change                        | command                                                    |
        | --done-dir is changed         | once --done-dir archive; once --done-dir archive           |
        | the job changes to keep       | once --after keep; once --after keep                       |
        | the job is renamed as well    | once --name new --done-dir archive                         |
        | the done directory is renamed | once; mv inbox/done inbox/last-year; once                  |

    Scenario: The listing gives the reason
      When I successfully run `once; once --done-dir archive`
      Then `poll items done` prints "a current or former destination"

    Scenario: The name of a former destination that was removed is free for input
      Given I successfully run `once; rm -r inbox/done; once --done-dir archive`
      And a file "inbox/done/b"
      When I successfully run `once --done-dir archive`
      Then the file "ran" is "a\ndone/b"

    @root @namespace
    Scenario: A destination that is bind-mounted into the directory
      Given I successfully run `mkdir archive inbox/view; mount --bind archive inbox/view`
      When I successfully run `once --done-dir archive; once --done-dir archive`
      Then the file "ran" is "a"

  Scenario: A subdirectory that another poller claims from is never input
    Given a file "inbox/theirs/b"
    And I successfully run `poll start --once --state-root other --dir inbox/theirs --settle 0 -- true`
    And a file "inbox/theirs/c"
    When I successfully run `once`
    Then the file "ran" is "a"
    And `poll items theirs` prints "another job claims files from it"

  Rule: --skip-existing applies to the first scan of each directory on each mount
    Scenario: Another directory
      Given I successfully run `mkdir trial; poll start --once --dir trial -- true`
      When I successfully run `once --skip-existing`
      Then the file "ran" does not exist

    @root @namespace
    Scenario: A mount that appears on the directory
      Given a file "share/old"
      And I successfully run `once --skip-existing; mount --bind share inbox; once --skip-existing`
      When I successfully run `echo x > inbox/new; once --skip-existing`
      Then the file "ran" is "new"

    @root @namespace
    Scenario: A mount that appears on a subdirectory
      Given a file "share/old"
      And I successfully run `mkdir inbox/sub; once --skip-existing; mount --bind share inbox/sub`
      When I successfully run `echo x > inbox/b; once --skip-existing; echo x > share/new; once --skip-existing`
      Then the file "ran" is "b\nsub/new"

  Rule: Each mount has its own rules
    @root @namespace @needs-bindfs
    Scenario: A FUSE sub-mount has the network settle time
      Given a file "server/b"
      And I successfully run `mkdir inbox/sub; bindfs server inbox/sub`
      When I successfully run `poll start --daemon --dir inbox --recursive -- true`
      Then wait until the file "inbox/done/a" exists
      And `poll items sub/b` prints "unchanged for 60s"

    @root @namespace
    Scenario: A file on a sub-mount is claimed
      Given a file "server/b"
      When I successfully run `mkdir inbox/sub; mount --bind server inbox/sub; once`
      Then the file "inbox/done/sub/b" exists

    @root @namespace @needs-bindfs
    Scenario: Cached attributes do not hide that a file has grown
      Given I successfully run `mkdir server mount; echo one > server/b; bindfs -o attr_timeout=300 server mount`
      When I successfully run:
        """
        poll start --daemon --dir mount --after keep --settle 2s --shell 'echo $(stat -c %s "$1") >> sizes'
        poll wake --wait
        echo two >> server/b
        """
      Then wait until the file "sizes" is "8"

  Scenario Outline: With --after <after>, a directory that was used before may be absent at the start
    Given I successfully run `once --after <after>; mv inbox away`
    When I successfully run `poll start --daemon --dir inbox --settle 0 --after <after> --shell 'echo "$POLL_NAME" >> ran'`
    Then wait until `poll health` exits 2
    And stdout contains "inbox"
    When I successfully run `echo x > away/b; mv away inbox`
    Then wait until the file "ran" is "a\nb"
    And `poll start --state-root new --once --dir nowhere --after <after> -- true` exits 1

    Examples:
      | after |
      | move  |
      | keep  |
