Feature: Results arrive as if they had been written in the output directory

  Background:
    Given a file "inbox/a" with "one"

  Scenario: Directories in {out} merge at every depth
    Given a file "inbox/b" with "two"
    When I successfully run `poll start --once --dir inbox --settle 0 --output-dir out --shell 'mkdir -p "$POLL_OUT/x/y"; cp "$1" "$POLL_OUT/x/y"; touch "$POLL_OUT/x/log"'`
    Then the directory "out" holds exactly "x"
    And the directory "out/x" holds exactly "y, log, log.1"
    And the directory "out/x/y" holds exactly "a, b"
    And the directory "inbox/.working" holds exactly "lock"

  Scenario: A directory of results does not merge through a symlink
    Given I successfully run `mkdir out elsewhere; ln -s ../elsewhere out/x`
    When I successfully run `poll start --once --dir inbox --settle 0 --output-dir out --shell 'mkdir "$POLL_OUT/x"; cp "$1" "$POLL_OUT/x"'`
    Then the directory "elsewhere" is empty
    And the file "out/x.1/a" is "one"

  Scenario: Read-only directories merge too
    Given I successfully run `echo two > inbox/b; chmod 777 . inbox`
    When I run `poll start --once --dir inbox --settle 0 --output-dir out --shell 'mkdir "$POLL_OUT/x"; cp "$1" "$POLL_OUT/x"; chmod 555 "$POLL_OUT/x"'` without privileges
    Then the exit code is 0
    And the directory "out/x" holds exactly "a, b"

  Scenario: The conflicting results of one run get one number, with their input
    Given a file "inbox/done/a"
    And a file "inbox/done/report.csv"
    And a file "inbox/done/report.1.csv"
    When I successfully run `poll start --once --dir inbox --settle 0 --shell 'cd "$POLL_OUT"; touch report.csv report.errors other; touch "$1.log"'`
    Then the directory "inbox/done" holds exactly "a, report.csv, report.1.csv, a.2, a.2.log, report.2.csv, report.2.errors, other"

  @root @namespace
  Scenario: Results keep their number when a full disk interrupts them
    Given I successfully run `mkdir out; mount -t tmpfs -o size=1m none out; touch out/r.1st out/r.2nd; head -c 900k /dev/zero > out/filler`
    And I successfully run `poll start --daemon --dir inbox --settle 0 --output-dir out --shell 'cd "$POLL_OUT"; echo x > r.1st; head -c 500k /dev/zero > r.2nd'`
    And wait until `poll health` prints "o space left"
    When I successfully run `rm out/filler`
    Then wait until the directory "out" holds exactly "r.1st, r.2nd, r.1.1st, r.1.2nd"

  @root
  Scenario: Results take the group of a setgid output directory
    Given I successfully run `mkdir out; chgrp 2000 out; chmod 2770 out`
    When I successfully run `poll start --once --dir inbox --settle 0 --output-dir out --shell 'cd "$POLL_OUT"; mkdir tree; touch r tree/r; ln -s r link'`
    Then `stat -c %g out/r out/link out/tree out/tree/r | uniq` prints "2000"
    And `find out ! -group 2000 | wc -l` prints "0"
    And `test -g out/tree` succeeds

  @root
  Scenario: They take it even if the poller's user is not in that group
    Given I successfully run `mkdir out; chgrp 2000 out; chmod 2777 out; chmod 777 . inbox`
    When I run `poll start --once --dir inbox --settle 0 --output-dir out --shell 'cd "$POLL_OUT"; mkdir tree; touch r tree/r'` without privileges
    Then the exit code is 0
    And the file "out/tree/r" exists
    And `find out ! -group 2000 | wc -l` prints "0"

  @needs-getfacl
  Scenario: Results take the default ACL of the output directory
    Given I successfully run `mkdir out; setfacl -d -m u:1234:rwx,o::- out; cd out; mkdir direct; touch direct/r`
    When I successfully run `poll start --once --dir inbox --settle 0 --output-dir out --shell 'cd "$POLL_OUT"; mkdir tree; touch tree/r'`
    And I successfully run `cd out; getfacl -c direct direct/r > ../expected; getfacl -c tree tree/r > ../actual`
    Then `diff expected actual` succeeds

  @root @namespace @needs-getfacl @needs-python3
  Scenario: A move to another filesystem keeps the ACL and extended attributes
    Given I successfully run:
      """
      mkdir far; mount -t tmpfs none far
      setfacl -m u:1234:rw,g::- inbox/a; getfacl -c inbox/a > expected
      python3 -c 'import os; os.setxattr("inbox/a", "trusted.origin", 2000 * b"x")'
      """
    When I successfully run `poll start --once --dir inbox --settle 0 --done-dir far -- true`
    Then `getfacl -c far/a | diff expected -` succeeds
    And `python3 -c 'import os; print(len(os.getxattr("far/a", "trusted.origin")))'` prints "2000"

  @root @namespace @needs-getfacl
  Scenario: Where an ACL cannot be kept, its mask does not become the group's permissions
    Given I successfully run `mkdir far; mount -t ramfs none far; setfacl -m u:1234:rw,g::-,o::- inbox/a`
    When I successfully run `poll start --once --dir inbox --settle 0 --done-dir far -- true`
    Then `stat -c %a far/a` prints "600"

  Scenario: A destination is no more open than the directory that its files came from
    Given I successfully run `mkdir -m 700 inbox/alice; echo x > inbox/alice/good; echo x > inbox/alice/bad; chmod 750 inbox`
    When I run `umask 022; poll start --once --dir inbox --recursive --settle 0 --attempts 1 --done-dir archive --output-dir out --shell 'cp "$1" "$POLL_OUT"; [ $POLL_NAME != bad ]'`
    Then `echo $(stat -c %a archive out inbox/failed)` prints "750 750 750"
    And `echo $(stat -c %a archive/alice out/alice inbox/failed/alice)` prints "700 700 700"

  @root
  Scenario: It gets that directory's group along with its mode
    Given I successfully run `chgrp 2000 inbox; chmod 750 inbox`
    When I successfully run `umask 022; poll start --once --dir inbox --settle 0 -- true`
    Then `stat -c '%a %g' inbox/done` prints "750 2000"

  @root
  Scenario Outline: A job's --user can write to {out}, with the state root in a directory of mode <mode>
    Given I successfully run `chmod 755 . ..; mkdir -m <mode> parent`
    When I successfully run `poll start --once --state-root parent/state --user nobody --shell 'id -un > "$POLL_OUT/r"; echo "$POLL_OUT" > "$POLL_OUT/path"'`
    Then the file "out/r" is "nobody"
    And `test -e "$(cat out/path)"` exits 1

    Examples:
      | mode |
      | 755  |
      | 700  |

  Scenario: --work-dir holds {out} for a job that claims nothing
    When I successfully run `poll start --once --name 'a/b' --work-dir scratch --shell 'echo "$POLL_OUT" > "$POLL_OUT/path"'`
    Then the file "out/path" contains "/scratch/a%2Fb/"
    And the directory "scratch/a%2Fb" is empty
