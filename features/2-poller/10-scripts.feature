Feature: A script fails when one of its steps fails
  Otherwise a failed copy would count as success, and its input would be deleted.

  Background:
    Given a file "inbox/a" with "the only copy"

  Scenario Outline: The input survives a failure <where>
    Given a file "script" with "<script>"
    When I run `poll start --once --dir inbox --settle 0 --attempts 1 --after delete --shell "$(cat script)"`
    Then the exit code is 1
    And the file "inbox/failed/a" is "the only copy"
    And the file "out/result" does not exist

    Examples:
      | where                     | script                                          |
      | in a pipe                 | gunzip < $1 \| sort > $POLL_OUT/result          |
      | in a sequence             | cp $1 absent/archive/; touch $POLL_OUT/result   |
      | in a command substitution | x=$(gunzip < $1 \| sort); touch $POLL_OUT/result |

  Scenario: A script can opt out
    When I successfully run `poll start --once --dir inbox --settle 0 --shell 'set +e +o pipefail; false; false | true'`
    Then the file "inbox/done/a" exists

  Scenario: A listing that fails inside a pipe is not an empty listing
    Given a file "poll.toml" with "[[job]]\nlist-command = 'cat remote | sort'\nskip-existing = true\nshell = 'echo $1 >> ran'\n"
    Then `poll start --once` exits 1
    When I successfully run `echo old > remote && poll start --once && echo new >> remote && poll start --once`
    Then the file "ran" is "new"

  Scenario: A hook continues after a failed step
    When I run `poll start --once --on-failure 'false; false | true; touch alerted' -- false`
    Then the file "alerted" exists

  @root @namespace @needs-dash
  Rule: Without a shell that has pipefail
    Background:
      Given a program "shell-without-pipefail" with:
        """
        #!${ROOT}/dash
        [ "$3" != pipefail ] && exec "${ROOT}/dash" "$@"
        """
      And I successfully run:
        """
        cp "$(command -v dash)" dash
        for bash in $(which -a bash); do mount --bind /dev/null "$bash"; done
        mount --bind "$(command -v shell-without-pipefail)" /bin/sh
        """

    Scenario Outline: A pipe in <flag> is refused at the start
      Then `poll start --once <flag> 'true | true' <command>` exits 2
      And stderr contains "install bash"
      And stderr is one line

      Examples:
        | flag           | command |
        | --shell        |         |
        | --list-command | -- true |

    Scenario: A script without a pipe runs
      When I successfully run `poll start --once --shell 'false || touch ran'`
      Then the file "ran" exists
