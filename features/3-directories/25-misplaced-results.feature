Feature: A result that is not a plain entry of {out} is not lost with its input

  Background:
    Given a file "inbox/a" with "one"
    And a file "trees/run/a" with "one"
    And a file "trees/run/b" with "two"

  Scenario Outline: With --after <after>, <link> is published as a copy
    When I successfully run `poll start --once --dir inbox --settle 0 --after <after> --output-dir out --shell '<script>'`
    Then the file "out/<path>" is "one"
    And the directory "inbox/.working" holds exactly "lock"

    Examples:
      | after  | link                            | path | script                                            |
      | delete | a symlink to the input          | l    | ln -s "$1" "$POLL_OUT/l"                          |
      | move   | a symlink to the input          | l    | ln -s "$1" "$POLL_OUT/l"                          |
      | delete | a nested, relative symlink      | d/l  | mkdir "$POLL_OUT/d"; ln -sr "$1" "$POLL_OUT/d/l"  |
      | delete | a symlink beside the input      | a.l  | ln -s a "$1.l"                                    |
      | delete | an absolute symlink to a result | l    | cd "$POLL_OUT"; cp "$1" r; ln -s "$POLL_OUT/r" l  |

  Scenario: A symlink to an input directory is published as a copy
    When I successfully run `poll start --once --dir trees --directories --settle 0 --after delete --output-dir out --shell 'ln -s "$1" "$POLL_OUT/l"'`
    Then the directory "out/l" holds exactly "a, b"
    And the directory "trees/.working" holds exactly "lock"

  Scenario: Other symlinks stay symlinks
    When I successfully run `poll start --once --dir inbox --settle 0 --after delete --output-dir out --shell 'cd "$POLL_OUT"; cp "$1" r; ln -s r relative; ln -s /etc outside'`
    Then `readlink out/relative out/outside | xargs` prints "r /etc"

  Scenario Outline: An input is not deleted if its command wrote to {out}<suffix>
    When I run `poll start --once --dir inbox --settle 0 --after delete --shell 'gzip < "$1" > "${POLL_OUT}<suffix>"'`
    Then the exit code is 1
    And `poll items a` prints "wrote beside {out}"
    And the file "inbox/failed/a" is "one"
    And `zcat inbox/failed/*.out<suffix>` prints "one"
    And the directory "inbox/.working" holds exactly "lock"

    Examples:
      | suffix |
      | .gz    |
      | .1     |
      | a.gz   |

  Scenario: If the input is kept, what was written beside {out} is reported and moved
    When I successfully run `poll start --once --dir inbox --settle 0 --shell 'gzip < "$1" > "$POLL_OUT.gz"'`
    Then the output contains "wrote beside {out}"
    And the file "inbox/done/a" is "one"
    And `zcat inbox/failed/*.out.gz` prints "one"

  Scenario Outline: A tree in which the command ran <script> is published instead of deleted
    When I successfully run `poll start --once --dir trees --directories --settle 0 --after delete --output-dir out --shell 'cd "$1"; <script>'`
    Then the output contains "instead of deleted"
    And the directory "out/run" holds exactly "<names>"

    Examples:
      | script       | names      |
      | gzip -k a    | a, a.gz, b |
      | gzip a       | a.gz, b    |
      | cat a b > ab | a, ab, b   |

  Scenario: A tree from which the command only removed files is deleted
    When I successfully run `poll start --once --dir trees --directories --settle 100ms --after delete --output-dir out --shell 'mv "$1/a" taken'`
    Then the file "taken" is "one"
    And the directory "out" does not exist
    And the directory "trees/.working" holds exactly "lock"
