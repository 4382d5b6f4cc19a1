Feature: Bad input
  A mistake gets one line that names it, the documented exit code, and no half-started poller.

  Background:
    Given a directory "inbox"

  Scenario Outline: Starting with <mistake>
    Then `poll start --daemon <arguments>` exits <code>
    And stderr contains "<named>"
    And stderr is one line
    And no process is left
    And there is no pidfile

    Examples:
      | mistake                   | arguments                          | code | named       |
      | a mistyped flag           | --dirr inbox -- true               | 2    | --dir       |
      | a bad duration            | --interval soon -- true            | 2    | soon        |
      | no job                    |                                    | 2    | poll.toml   |
      | no command                | --dir inbox                        | 2    | --shell     |
      | two commands              | --shell true -- true               | 2    | shell       |
      | a config that is missing  | --config absent.toml               | 2    | absent.toml |
      | a placeholder in a script | --dir inbox -- sh -c 'gzip {}'     | 2    | $1          |
      | a command without --      | --dir inbox cat                    | 2    | put -- before |
      | a batch that reads $1     | --dir inbox --batch 9 --shell 'rm "$1"' | 2 | only the first |
      | a batch that only counts  | --dir inbox --batch 9 --shell 'echo $#; rm "$1"' | 2 | only the first |
      | a batch that reads a name | --dir inbox --batch 9 --shell 'echo $POLL_ITEM' | 2 | only the first |
      | a batch that loses $0     | --dir inbox --batch 9 -- sh -c 'for f; do :; done' | 2 | $0 |
      | a directory that is missing  | --dir absent -- true               | 1    | absent      |
      | a command that is missing | --dir inbox -- no-such-program     | 1    | no-such     |
      | a root that cannot exist  | --state-root /dev/null/r -- true   | 1    | /dev/null/r |

  Scenario: Starting with a root that cannot be written
    Given I successfully run `mkdir -m 555 sealed`
    When I run `poll start --daemon --state-root sealed -- true` without privileges
    Then the exit code is 1
    And stderr contains "sealed"
    And stderr is one line
    And no process is left

  Scenario Outline: Starting with a script that <fault>
    Given I successfully run `printf '<text>' > script; chmod +x script`
    Then `poll start --daemon -- ./script` exits 1
    And stderr contains "<named>"

    Examples:
      | fault                     | text               | named                |
      | was saved on Windows      | #!/bin/sh\\r\\012  | Windows line endings |
      | names no interpreter      | echo hello         | #!/bin/sh            |
      | names one that is missing | #! /bin/no-such -e | /bin/no-such         |

  Scenario: A job's flag beside a config is explained
    Given a file "poll.toml" with "[[job]]\nrun = 'true'\n"
    Then `poll start --interval 5` exits 2
    And stderr contains "replace the jobs in poll.toml"

  Scenario: A mistyped key is shown with its line and the nearest spelling
    Given a file "poll.toml" with "[[job]]\nname = 'a'\nrun = ['true']\nintervall = '5s'\n"
    Then `poll start --daemon` exits 2
    And stderr matches "poll\.toml(:| line |, line )4\b.*intervall.*\binterval\b"
    And stderr is one line

  Scenario Outline: A config with <mistake>
    Given a file "poll.toml" with "<text>"
    Then `poll start` exits 2
    And stderr contains "<named>"
    And stderr is one line
    And the directory ".poll" does not exist

    Examples:
      | mistake               | text                                                                   | named     |
      | broken syntax         | [[job]\\n                                                               | poll.toml |
      | a key that detaches   | daemon = true\\n[[job]]\\nname = 'a'\\nshell = ':'                        | daemon    |
      | a job that detaches   | [[job]]\\nname = 'a'\\nshell = ':'\\ndaemon = true                        | daemon    |
      | text without quotes   | [[job]]\\ndir = inbox                                                   | in quotes |
      | another word for a key | [[job]]\\nretries = 3                                                  | attempts  |
      | a key like no other   | [[job]]\\nnice = 3                                                      | --help    |
      | two jobs of one name  | [[job]]\\nname = 'twin'\\nshell = ':'\\n[[job]]\\nname = 'twin'\\nshell = ':' | twin      |

  Scenario: Misuse of health is unknown, not critical
    Then `poll health --max-idle soon` exits 3

  Scenario Outline: poll <subcommand> needs a running poller
    Then `poll <subcommand>` exits 1
    And the output is one line
    And the directory ".poll" does not exist

    Examples:
      | subcommand |
      | stop   |
      | reload |
      | wake   |

  Scenario Outline: poll <subcommand> does not wait for a frozen poller
    Given I successfully run `poll start --daemon -- true`
    When I send SIGSTOP to the poller
    And wait until `poll health` exits 2
    Then `poll <subcommand>` exits 1
    And stderr contains "frozen"

    Examples:
      | subcommand |
      | reload |
      | wake   |
