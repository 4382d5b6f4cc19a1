@needs-curl @needs-openssl
Feature: The GitHub webhook
  A signed delivery makes the jobs that read its repository scan now. It is never an item itself.

  Background:
    Given a program "gh" with:
      """
      #!/bin/sh
      env >> "$ROOT/env.txt"
      [ "$1" != auth ] || exit 0
      echo "gh is offline" >&2
      exit 1
      """
    And a program "sign" with:
      """
      #!/bin/sh
      echo "X-Hub-Signature-256: sha256=$(openssl dgst -sha256 -hmac "${2:-open-sesame}" -r "$1" | cut -c-64)"
      """
    And a file "secret" with "open-sesame\n"
    And a file "one.json" with "{"repository": {"full_name": "Acme/One"}}"
    And a file "poll.toml" with:
      """
      webhook-secret-file = "secret"

      [[job]]
      name = "one"
      github = "acme/one"
      label = "triage"
      authorized-user = "operator"
      interval = "1h"
      shell = "touch ran"

      [[job]]
      name = "two"
      github = "acme/two"
      label = "triage"
      authorized-user = "operator"
      interval = "1h"
      shell = "touch ran"
      """
    And a daemon that listens on a free port
    And wait until the JSON from `poll status --format json` includes {"jobs": [{"errorsTotal": 1}, {"errorsTotal": 1}]}

  Scenario: A delivery wakes only the job that reads its repository
    Given a file "one.form" with "payload=%7B%22repository%22%3A+%7B%22full_name%22%3A%22acme%2Fone%22%7D%7D"
    Then these requests get these status codes:
      | -H "$(sign one.json)" -d @one.json -H 'Host: hooks.example' -H 'Via: 1.1 proxy' /webhook/github | 202 |
    And wait until the JSON from `curl -s ${URL}/status` includes {"jobs": [{"errorsTotal": 2}, {"errorsTotal": 1}]}
    And these requests get these status codes:
      | -H "$(sign one.form)" -d @one.form /webhook/github | 202 |
    And wait until the JSON from `curl -s ${URL}/status` includes {"jobs": [{"errorsTotal": 3}, {"errorsTotal": 1}]}
    And the file "ran" does not exist
    And `grep -r open-sesame env.txt .poll /proc/${PID}/cmdline /proc/${PID}/environ` exits 1

  Scenario: Anything else wakes nothing
    Given a file "ping.json" with "{"zen": "hello"}"
    And I successfully run `head -c 26214401 /dev/zero > big`
    Then these requests get these status codes:
      | -d @one.json /webhook/github                                                       | 403 |
      | -H "$(sign one.json wrong)" -d @one.json /webhook/github                           | 403 |
      | -H "$(sign ping.json)" -d @one.json /webhook/github                                | 403 |
      | -H 'X-Hub-Signature-256: sha256=' -d @one.json /webhook/github                     | 403 |
      | -H "$(sign big)" -H Expect: --data-binary @big /webhook/github                     | 413 |
      | -H "$(sign one.json)" -H 'Transfer-Encoding: gzip' -d @one.json /webhook/github    | 501 |
      | -H "$(sign big)" -H 'Transfer-Encoding: chunked' --data-binary @big /webhook/github | 413 |
      | -H "$(sign one.json)" -X POST /webhook/github                                      | 411 |
      | -H "$(sign secret)" --data-binary @secret /webhook/github                          | 400 |
      | /webhook/github                                                                    | 405 |
      | -H "$(sign ping.json)" -d @ping.json /webhook/github                               | 200 |
    When I successfully run `poll wake --wait`
    Then the JSON from `curl -s ${URL}/status` includes {"jobs": [{"errorsTotal": 2}, {"errorsTotal": 2}]}

  Scenario: A chunked delivery of 25 MB is accepted in constant memory
    Given I successfully run `{ printf '{"'; head -c 25000000 /dev/zero | tr '\0' x; printf '": 1, '; tail -c +2 one.json; } > big.json`
    And I save the output of `awk '/^VmHWM/ { print $2 }' /proc/${PID}/status` as PEAK_KB
    Then these requests get these status codes:
      | -H "$(sign big.json)" -H 'Transfer-Encoding: chunked' --data-binary @big.json /webhook/github | 202 |
    And wait until the JSON from `curl -s ${URL}/status` includes {"jobs": [{"errorsTotal": 2}, {"errorsTotal": 1}]}
    And `test "$(awk '/^VmHWM/ { print $2 }' /proc/${PID}/status)" -lt $((PEAK_KB + 8000))` succeeds

  Scenario: 100 Continue is sent, unless the headers already reject the delivery
    When I successfully run `curl -si -H 'Expect: 100-continue' -H "$(sign one.json)" -d @one.json ${URL}/webhook/github`
    Then stdout matches "\AHTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 202 Accepted"
    When I successfully run `curl -si -H 'Expect: 100-continue' -d @one.json ${URL}/webhook/github`
    Then stdout matches "\AHTTP/1.1 403 Forbidden"
