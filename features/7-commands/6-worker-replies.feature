Feature: A worker's replies belong to its requests

  Background:
    Given I successfully run `mkdir inbox; echo x | tee inbox/a inbox/b; touch -d @1 inbox/a`

  Scenario: A reply that precedes the reading of its request ends the worker, at no cost to the item
    Given a program "serve" with:
      """
      #!/bin/sh
      while read -r line; do
        echo "$line" >> requests
        echo ok
        [ "$(wc -l < requests)" = 2 ] || { wait-for go; echo ok; wait-for never; }
      done
      """
    And I successfully run `poll start --daemon --dir inbox --settle 0 --attempts 1 --worker -- serve`
    And wait until the JSON from `poll items --format json` has an entry with {"name": "b", "state": "running"}
    When a file "go"
    Then wait until the file "inbox/done/b" exists
    And the file "requests" has 2 lines
    And `poll logs` prints "answered before it read the request"

  Scenario: A worker that does not flush gets a hint
    When I successfully run `poll start --daemon --dir inbox --settle 0 --worker -- sed 's/.*/ok/'`
    And wait until I successfully run `poll status | grep -E 'on a for ([6-9]|[0-9]{2})s'`
    Then wait until `poll items` prints "flush stdout"

  Scenario: A process that a worker started is waited for while other processes start on the host
    Given a program "serve" with:
      """
      #!/bin/sh
      while read -r line; do
        out=${line#*'"out":"'}
        for n in $(seq 20); do /bin/true; done
        { (wait-for go; echo whole) & } > "${out%%'"'*}/result"
        echo ok
      done
      """
    And I successfully run `rm inbox/b; poll start --daemon --dir inbox --settle 0 --output-dir results --worker -- serve`
    And wait until `poll items` prints "waiting for a process"
    When a file "go"
    Then wait until the file "results/result" is "whole"
