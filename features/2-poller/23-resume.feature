@root @namespace
Feature: Resume accepts the mounts of only the jobs that it names

  Scenario: While a job is paused, a bare resume leaves the absent mount of another alone
    Given a file "poll.toml" with:
      """
      [[job]]
      name = "paused"
      list-command = "true"
      run = ["true"]

      [[job]]
      name = "mounted"
      list-command = "cat listing"
      output-dir = "nas"
      shell = 'touch "$POLL_OUT/$1"'
      """
    And I successfully run `mkdir share nas; mount --bind share nas; echo a > listing`
    And I successfully run `poll start --daemon; poll wake --wait; poll pause --job paused`
    And I successfully run `umount nas; echo b >> listing; poll wake`
    And wait until `poll health` prints "is unmounted"
    When I successfully run `poll resume`
    Then stdout is "[paused] resumed, with its mounts as they are now"
    And I successfully run `poll restart`
    And wait until `poll health` prints "is unmounted"
    And the directory "nas" is empty
    When I successfully run `poll resume`
    Then stdout contains "[mounted] was not paused; accepted its mounts as they are now"
    And wait until the file "nas/b" exists
