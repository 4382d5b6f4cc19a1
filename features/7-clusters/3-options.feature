Feature: Options that cannot work with Slurm are refused at the start

  Scenario Outline: <options> is refused
    When I run `poll start --once --list-command true <options> -- true`
    Then the exit code is not 0
    And stderr is one line
    And stderr contains "<message>"

    Examples:
      | options                                   | message                       |
      | --executor slurm --worker                 | worker                        |
      | --sbatch-arg=--hold                       | executor                      |
      | --executor slurm --sbatch-arg=--array=1-9 | each attempt is one Slurm job |
      | --executor slurm --sbatch-arg=job.sh      | is not an option of sbatch    |

  Scenario: A host without Slurm's commands is refused
    When I run `env PATH=/nonexistent "$(command -v poll)" start --once --interval 1h --executor slurm -- /bin/true`
    Then the exit code is 1
    And stderr contains "requires sbatch"
