@root @namespace
Feature: A directory on a share, or on a filesystem without POSIX semantics
  `share` is testbeds/share. It mounts the directory "server".

  Background:
    Given the environment variable PATH is "${PATH}:${REPO}/testbeds"

  Scenario Outline: Files, sidecars and results move on <kind>
    Given I successfully run:
      """
      share mount <kind> mnt
      mkdir -p mnt/inbox/done
      echo old > mnt/inbox/done/good.csv
      for name in good bad; do echo $name > mnt/inbox/$name.csv; echo sum > mnt/inbox/$name.csv.sha256; done
      """
    When I run `poll start --once --dir mnt/inbox --settle 0 --sidecar '{/}.sha256' --attempts 1 --shell 'grep good "$1" > "$POLL_OUT/result"'`
    Then the exit code is 1
    And the directory "mnt/inbox/done" holds exactly "good.csv, good.1.csv, good.1.csv.sha256, result"
    And the directory "mnt/inbox/failed" holds exactly "bad.csv, bad.csv.sha256"
    And `cat mnt/inbox/done/good.csv mnt/inbox/done/good.1.csv mnt/inbox/done/result` prints "old\ngood\ngood\n"

    @needs-bindfs @needs-mergerfs @needs-rclone @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | rclone   |
      | sshfs    |

    @guest
    Examples:
      | kind  |
      | nfs3  |
      | nfs4  |
      | smb   |
      | exfat |
      | vfat  |

  Scenario Outline: A kept file runs once per version on <kind>
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox; echo first > mnt/inbox/a`
    When I successfully run:
      """
      run_once() { poll start --once --dir mnt/inbox --settle 0 --after keep --shell 'cat "$1" >> seen'; }
      run_once
      run_once
      echo second > mnt/inbox/a
      run_once
      run_once
      """
    Then the file "seen" is "first\nsecond"

    @needs-bindfs @needs-mergerfs @needs-rclone @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | rclone   |
      | sshfs    |

    @guest
    Examples:
      | kind  |
      | nfs3  |
      | nfs4  |
      | smb   |
      | exfat |
      | vfat  |

  Scenario Outline: After SIGKILL, a poller on the same host recovers the claim at once on <kind>
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox; echo x > mnt/inbox/a`
    And I successfully run `poll start --daemon --dir mnt/inbox --settle 0 --shell 'echo half > "$POLL_OUT/stale"; touch started; wait-for go'`
    And wait until the file "started" exists
    When I successfully run `kill -KILL $(cat .poll/poll.pid); flock .poll/poll.pid true; touch go`
    And I successfully run `poll start --once --dir mnt/inbox --settle 0 -- cp {} {out}/result`
    Then the directory "mnt/inbox/done" holds exactly "a, result"

    @needs-bindfs @needs-mergerfs @needs-rclone @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | rclone   |
      | sshfs    |

    @guest
    Examples:
      | kind  |
      | nfs3  |
      | nfs4  |
      | smb   |
      | exfat |
      | vfat  |

  Scenario Outline: A deleted file that is still open in {out} does not repeat the command on <kind>
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox; echo x > mnt/inbox/a`
    And I run `wait-for out-path; cd "$(cat out-path)"; exec 3> scratch; rm scratch; cd "$ROOT"; touch opened; wait-for close` in the background
    And a program "process" with:
      """
      #!/bin/sh
      echo run >> runs
      echo result > "$POLL_OUT/result"
      echo "$POLL_OUT" > out-path.tmp && mv out-path.tmp out-path
      wait-for opened
      """
    When I successfully run `poll start --daemon --dir mnt/inbox --settle 0 --retry-delay 0 -- process`
    And wait until `poll items --format json | grep -E '"(done|retrying)"'` succeeds
    And a file "close"
    Then wait until the JSON from `poll items --format json` has an entry with {"state": "done"}
    And the directory "mnt/inbox/done" holds exactly "a, result"
    And the file "runs" has 1 lines

    @needs-bindfs @needs-mergerfs @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | sshfs    |

    @guest
    Examples:
      | kind |
      | nfs3 |
      | nfs4 |
      | smb  |

  Scenario Outline: With --recursive, a file on a sub-mount of <kind> is processed
    Given I successfully run `share mount <kind> inbox/partner; echo x > inbox/partner/a`
    When I successfully run `poll start --once --dir inbox --recursive --settle 0 -- cp {} {out}/result`
    Then the directory "inbox/done/partner" holds exactly "a, result"
    And the file "inbox/partner/a" does not exist

    @needs-bindfs @needs-mergerfs @needs-rclone @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | rclone   |
      | sshfs    |

    @guest
    Examples:
      | kind  |
      | nfs3  |
      | nfs4  |
      | smb   |
      | exfat |
      | vfat  |

  @needs-mergerfs
  Scenario: A file on another branch of a path-preserving mergerfs pool is claimed
    Given I successfully run:
      """
      mkdir -p pool disk1 disk2
      for disk in disk1 disk2; do mount -t tmpfs $disk $disk; mkdir $disk/inbox; echo $disk > $disk/inbox/$disk.txt; done
      mergerfs -o category.create=epff,minfreespace=1M "$ROOT/disk1:$ROOT/disk2" pool
      """
    When I successfully run `poll start --once --dir pool/inbox --settle 0 --shell 'cat "$1" >> seen'`
    Then the directory "pool/inbox/done" holds exactly "disk1.txt, disk2.txt"
    And `sort seen` prints "disk1\ndisk2\n"
    And `find disk1 disk2 -name '*.txt' | wc -l` prints "2"

  @needs-rclone
  Scenario: A state root on an unsuitable FUSE mount is refused with the cause
    Given I successfully run `share mount rclone mnt; mkdir inbox`
    When I run `poll --state-root mnt/state start --once --dir inbox -- true`
    Then the exit code is 1
    And stderr contains "FUSE"
