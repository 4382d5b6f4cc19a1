Feature: MAILTO in a crontab
  A run's output is mailed through sendmail. This one appends its arguments and input to "mail".

  Background:
    Given a program "sendmail" with:
      """
      #!/bin/sh
      { echo "sendmail $*"; cat; } >> "$ROOT/mail"
      [ ! -e "$ROOT/down" ] || { echo "the relay is down" >&2; exit 69; }
      """
    And I successfully run `echo "HOME=$ROOT" > jobs; echo 'MAILTO=ops@example.com,root' >> jobs; echo 'MAILFROM=cron@example.com' >> jobs`

  Scenario: Stdout and stderr are mailed unescaped, and are in the log too
    Given I successfully run `printf '%s\012' '@reboot echo "a	b"; echo .; echo Bcc: x@example.com >&2' >> jobs`
    When I successfully run `poll start --once --crontab jobs`
    Then the file "mail" matches "\Asendmail -i -f cron@example.com ops@example.com root\nFrom: cron@example.com\nTo: ops@example.com, root\nSubject: Cron <.+@.*> echo "
    And the file "mail" matches "auto-generated\n\na\tb\n\.\nBcc: x@example.com$"
    And stdout contains "| Bcc: x@example.com"

  Scenario: A run without output sends nothing
    When I successfully run `echo '@reboot touch ran' >> jobs; poll start --once --crontab jobs`
    Then the file "ran" exists
    And the file "mail" does not exist

  Scenario: With -n, only a failed run is mailed
    When I run `printf '%s\012' '@reboot -n echo passed' '@reboot -n echo failed; false' >> jobs; poll start --once --crontab jobs`
    Then the file "mail" contains "failed"
    And the file "mail" does not contain "passed"

  Scenario: Output longer than the kept tail is mailed whole
    When I successfully run `echo '@reboot seq 100000' >> jobs; poll start --once --crontab jobs > log`
    Then `sed '1,/^$/d' mail > body; seq 100000 | cmp - body` succeeds

  Scenario: A failure of sendmail is logged, and does not fail the run
    When I successfully run `touch down; echo '@reboot echo text' >> jobs; poll start --once --crontab jobs`
    Then stdout contains "cannot mail the output: sendmail: exit 69: the relay is down"

  Scenario: A failure of sendmail is a warning until a mail is sent
    When I successfully run `touch down; echo '@yearly echo text' >> jobs; poll start --daemon --crontab jobs; poll wake`
    Then wait until `poll health` exits 1
    And stdout contains "cannot mail the output: sendmail: exit 69"
    When I successfully run `rm down; poll wake`
    Then wait until `poll health` exits 0
