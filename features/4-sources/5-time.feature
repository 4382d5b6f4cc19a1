@needs-cc
Feature: Clock steps, daylight saving and the passing of days
  A test may not set the machine's clock, so a preloaded library shifts the wall clock of the scenario's own commands.

  Background:
    Given a file "shift.c" with:
      """
      #include <stdlib.h>
      #include <sys/syscall.h>
      #include <time.h>
      #include <unistd.h>

      int clock_gettime(clockid_t clock, struct timespec *now) {
          char seconds[32] = "";
          int failed = syscall(SYS_clock_gettime, clock, now);
          if (!failed && clock == CLOCK_REALTIME && readlink("${ROOT}/shift", seconds, sizeof seconds - 1) > 0)
              now->tv_sec += atol(seconds);
          return failed;
      }
      """
    And a program "set-clock" with:
      """
      #!/bin/sh -e
      unset LD_PRELOAD
      ln -sfn -- $(($(date -d "$1" +%s) - $(date +%s))) shift
      """
    And I successfully run `cc -shared -fPIC -o shift.so shift.c`
    And the environment variable LD_PRELOAD is "${ROOT}/shift.so"

  Scenario: An interval goes on when the clock is set back
    Given I successfully run `poll start --daemon --interval 100ms --shell 'date +%Y'`
    And the poller has finished a cycle
    When I successfully run `set-clock 2001-06-01`
    Then wait until `test "$(grep -c '^2001-.*| 2001$' .poll/logs/poller.out)" -ge 3` succeeds

  Scenario: The kernel is asked to wake the poller when the clock is set or the machine resumes
    A sleep does not count the time suspended. Both events end a wall-clock timer with these flags.

    Given I successfully run `poll start --daemon --interval 1h -- true`
    And the poller is running
    When I successfully run `cat /proc/${PID}/fdinfo/* || true`
    Then stdout matches "clockid: 0\s+ticks: \d+\s+settime flags: 03"

  Scenario Outline: A time that daylight saving <what> runs once
    Given the environment variable TZ is "CET-1CEST,M3.5.0,M10.5.0/3"
    And a file "poll.toml" with "[[job]]\ncron = '30 2 * * *'\nshell = 'echo >> ran'\n"
    When I successfully run `set-clock <before> && poll start --once && rm ran && poll start --daemon`
    Then `poll status` prints "<due>"
    When I successfully run `poll stop && set-clock <after> && poll start --daemon`
    Then wait until `poll status` prints "<next>"
    And wait until the file "ran" is one line

    Examples:
      | what    | before            | due                  | after             | next                 |
      | skips   | 2030-03-31T00:00Z | 2030-03-31T01:00:00Z | 2030-03-31T01:05Z | 2030-04-01T00:30:00Z |
      | repeats | 2030-10-27T00:00Z | 2030-10-27T00:30:00Z | 2030-10-27T01:05Z | 2030-10-28T01:30:00Z |

  Scenario Outline: With <schedule> and catch-up = <catch-up>, times missed while no poller ran give <count> run
    Given a file "poll.toml" with:
      """
      [[job]]
      name = "daily"
      <schedule>
      catch-up = <catch-up>
      shell = 'echo "$POLL_SCHEDULED_AT" >> ran'

      [[job]]
      name = "other"
      run = "true"
      """
    And the environment variable TZ is "UTC0"
    And I successfully run `set-clock 2030-01-01T02:30:05Z && poll start --once && : > ran`
    When I successfully run `set-clock 2030-01-09T04:30Z && poll start --once && poll start --once`
    Then `test "$(grep -c ^2030-01-09T02:3 ran) $(wc -l < ran)" = "<count> <count>"` succeeds

    Examples:
      | schedule            | catch-up | count |
      | cron = "30 2 * * *" | true     | 1     |
      | cron = "30 2 * * *" | false    | 0     |
      | cron = "30 2 * * *" | "3h"     | 1     |
      | cron = "30 2 * * *" | "1h"     | 0     |
      | interval = "1d"     | true     | 1     |
      | interval = "1d"     | false    | 0     |

  Scenario: A changed schedule does not run for a time before the change
    Given the environment variable TZ is "UTC0"
    And a file "poll.toml" with "[[job]]\ncron = '0 0 29 2 *'\nshell = 'touch ran'\n"
    And I successfully run `set-clock 2030-01-01T00:00Z && poll start --daemon`
    When I successfully run `set-clock 2030-01-01T12:00Z && sed -i 's/0 0 29 2/0 6 * */' poll.toml && poll reload`
    Then wait until `poll status` prints "2030-01-02T06:00:00Z"
    When I successfully run `poll stop`
    Then the file "ran" does not exist

  Scenario: A crontab line runs at its minute, and not for a minute missed while no poller ran
    Given the environment variable TZ is "UTC0"
    And a file "jobs" with "HOME=${ROOT}\n0 * * * * echo $POLL_SCHEDULED_AT >> ran\n@reboot true\n"
    And I successfully run `set-clock 2030-01-01T00:30Z && poll start --daemon --crontab jobs && poll stop`
    When I successfully run `set-clock 2030-01-01T01:00:10Z && poll start --daemon --crontab jobs`
    Then wait until `poll status` prints "2030-01-01T02:00:00Z"
    When I successfully run `set-clock 2030-01-01T02:00:01Z && poll wake`
    Then wait until the file "ran" is "2030-01-01T02:00:00Z"

  Scenario: A crontab line skips a minute that passes during its own run
    Given the environment variable TZ is "UTC0"
    And a file "jobs" with "HOME=${ROOT}\n0 * * * * echo >> ran; wait-for go\n"
    And I successfully run `set-clock 2030-01-01T00:30Z && poll start --daemon --crontab jobs && poll wake`
    And wait until the file "ran" exists
    When I successfully run `set-clock 2030-01-01T01:00:05Z && touch go`
    Then wait until `poll status` prints "2030-01-01T02:00:00Z"
    When I successfully run `poll stop`
    Then the file "ran" is one line

  Scenario: Jitter delays a time, and a restart keeps the delay
    Given the environment variable TZ is "UTC0"
    And a file "poll.toml" with "[[job]]\ncron = '@yearly'\njitter = '300d'\nrun = 'true'\n"
    When I successfully run `set-clock 2030-06-01 && poll start --daemon`
    Then wait until `poll status` prints "2031-"
    And I save the output of `poll status | grep -o '2031-.*Z'` as DUE
    And `test "$DUE" != 2031-01-01T00:00:00Z` succeeds
    When I successfully run `poll restart`
    Then wait until `poll status | grep "$DUE"` succeeds

  Scenario: History goes after 30 days, and what prevents a repeat stays
    Given a file "poll.toml" with "[[job]]\nlist-command = 'echo a'\nshell = 'echo $1 >> ran'\n"
    When I successfully run `poll start --once && set-clock '29 days' && poll start --once`
    Then the JSON from `poll items --format json` has 1 entry with {"name": "a", "state": "done"}
    When I successfully run `set-clock '31 days' && poll start --once && poll start --once`
    Then the JSON from `poll items --format json` has no entry with {"name": "a"}
    And the file "ran" is "a"
