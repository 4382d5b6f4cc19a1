@root @namespace
Feature: A share that another host uses too
  The mounts "mnt" and "other" are two clients of one server. `share remote` runs a command as another host.

  Background:
    Given the environment variable PATH is "${PATH}:${REPO}/testbeds"

  Scenario Outline: A second poller is refused, and told the owner, on <kind>
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox; echo x > mnt/inbox/a; share mount <kind> other 2`
    And I run `share remote poll --state-root remote start --dir other/inbox --settle 0 --shell 'echo remote >> runs; wait-for go'` in the background
    And wait until the file "runs" exists
    When I run `poll start --once --dir mnt/inbox --settle 0 --shell 'echo local >> runs'`
    Then the exit code is 1
    And the output contains "remote-host"
    When a file "go"
    Then wait until the file "server/inbox/done/a" exists
    And the file "runs" is "remote"

    @needs-bindfs @needs-mergerfs @needs-rclone @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | rclone   |
      | sshfs    |

    @guest
    Examples:
      | kind        |
      | nfs3        |
      | nfs3-nolock |
      | nfs4        |
      | smb         |

  Scenario Outline: A file that another host is appending to is not taken early on <kind>
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox; echo 1 > mnt/inbox/a.csv; ls -l mnt/inbox`
    And I run `for row in $(seq 2 40); do echo $row; sleep 0.2; done >> server/inbox/a.csv` in the background
    When I successfully run `poll start --daemon --dir mnt/inbox --settle 4s --interval 1s --after delete --shell 'wc -l < "$1" >> seen'`
    Then wait until the file "seen" is "40"

    @needs-bindfs @needs-mergerfs @needs-rclone @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | rclone   |
      | sshfs    |

    @guest
    Examples:
      | kind |
      | nfs3 |
      | nfs4 |
      | smb  |

  Scenario Outline: A file that grows under its command is not deleted on <kind>
    Given I successfully run `share mount <kind> mnt; mkdir mnt/inbox; echo first > mnt/inbox/a`
    And I run `exec >> server/inbox/a; touch opened; wait-for seen; echo second; touch go` in the background
    And wait until the file "opened" exists
    When I successfully run `poll start --daemon --dir mnt/inbox --settle 0 --retry-delay 0 --after delete --shell 'cat "$1" >> read; touch seen; wait-for go'`
    And wait until the file "go" exists
    And I successfully run `poll stop`
    Then `grep -rqx second read server/` succeeds

    @needs-bindfs @needs-mergerfs @needs-rclone @needs-sshfs
    Examples:
      | kind     |
      | bindfs   |
      | mergerfs |
      | rclone   |
      | sshfs    |

    @guest
    Examples:
      | kind |
      | nfs3 |
      | smb  |
