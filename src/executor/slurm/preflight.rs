//! The start-up checks of a job with `--executor slurm`. None contacts the controller, so a poller
//! can start during an outage.

use crate::config::Job;
use crate::executor::launcher::{create_command, list_program_paths};
use crate::util::text::escape_for_display;
use anyhow::{Result, bail, ensure};
use rustix::fs::{Access, access};

/// An option of sbatch that would break the tracking of a run.
struct ReservedOption {
    long_name: &'static str,
    short_name: Option<char>,
    reason: &'static str,
}

/// The short options of sbatch that take no value.
const SHORT_FLAGS: &str = "hHOQsvVW";

const RESERVED_OPTIONS: [ReservedOption; 13] = {
    const fn reserve_option(
        long_name: &'static str,
        short_name: Option<char>,
        reason: &'static str,
    ) -> ReservedOption {
        ReservedOption {
            long_name,
            short_name,
            reason,
        }
    }
    [
        reserve_option("array", Some('a'), "each attempt is one Slurm job"),
        reserve_option("chdir", Some('D'), "the job sets the working directory"),
        reserve_option("clusters", Some('M'), "only the default cluster is tracked"),
        reserve_option("dependency", Some('d'), "poll sets --dependency=singleton"),
        reserve_option("help", Some('h'), "nothing would be submitted"),
        reserve_option("job-name", Some('J'), "poll names each job after POLL_ID"),
        reserve_option("quiet", Some('Q'), "poll needs the job id"),
        reserve_option("requeue", None, "poll starts each attempt itself"),
        reserve_option("test-only", None, "nothing would be submitted"),
        reserve_option("usage", None, "nothing would be submitted"),
        reserve_option("version", Some('V'), "nothing would be submitted"),
        reserve_option("wait", Some('W'), "poll tracks jobs with squeue"),
        reserve_option("wrap", None, "poll supplies the batch script"),
    ]
};

impl ReservedOption {
    /// Returns true if `argument` is this option. sbatch also accepts a prefix of a long name.
    fn matches_argument(&self, argument: &str) -> bool {
        let Some(long_option) = argument.strip_prefix("--") else {
            // Short options can be bundled, up to the first that takes a value.
            for letter in argument.strip_prefix('-').unwrap_or_default().chars() {
                if Some(letter) == self.short_name {
                    return true;
                }
                if !SHORT_FLAGS.contains(letter) {
                    break;
                }
            }
            return false;
        };
        let (name, _) = long_option.split_once('=').unwrap_or((long_option, ""));
        !name.is_empty() && self.long_name.starts_with(name)
    }
}

/// Checks that Slurm's commands are installed, and that the job's options can work on a cluster.
pub fn check_job(job: &Job, sbatch_arguments: &[String]) -> Result<()> {
    check_sbatch_arguments(sbatch_arguments)?;
    ensure!(
        job.user.is_none(),
        "--executor slurm submits jobs as the poller's user; remove user, and start poll as that user"
    );
    for program in ["sbatch", "squeue", "scancel"] {
        let paths = list_program_paths(&create_command(program, job));
        let is_installed = (paths.iter())
            .any(|path| access(job.working_directory.join(path), Access::EXEC_OK).is_ok());
        ensure!(
            is_installed,
            "--executor slurm requires {program}, which was not found in PATH; run poll on a host that can submit jobs"
        );
    }
    Ok(())
}

fn check_sbatch_arguments(arguments: &[String]) -> Result<()> {
    let mut may_be_value = false;
    for argument in arguments {
        let escaped_argument = escape_for_display(argument);
        let is_option = argument.starts_with('-') && !matches!(argument.as_str(), "-" | "--");
        // sbatch would take any other argument for the batch script.
        ensure!(
            is_option || (may_be_value && !argument.starts_with('-')),
            "--sbatch-arg '{escaped_argument}' is not an option of sbatch; for example, use --sbatch-arg=--partition=gpu"
        );
        for option in &RESERVED_OPTIONS {
            if option.matches_argument(argument) {
                let reason = option.reason;
                bail!("--sbatch-arg '{escaped_argument}' is not supported: {reason}; remove it");
            }
        }
        may_be_value = is_option && !argument.contains('=');
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_accepted(arguments: &str) -> bool {
        let arguments: Vec<String> = arguments.split(' ').map(String::from).collect();
        check_sbatch_arguments(&arguments).is_ok()
    }

    #[test]
    fn accepts_resource_options() {
        for arguments in [
            "--partition=gpu --mem=4G",
            "-p gpu -c4 -vH -pQWa",
            "--time 10 --exclusive",
            "--wait-all-nodes=1 --deadline=now+1hour --account=array",
        ] {
            assert!(is_accepted(arguments), "{arguments}");
        }
    }

    #[test]
    fn rejects_reserved_options_and_operands() {
        for arguments in [
            "--array=1-4",
            "--arr=1-4",
            "-a1-4",
            "-J name",
            "--wait",
            "-vW",
            "-Q",
            "job.sh",
            "--mem=4G job.sh",
            "-p gpu job.sh",
            "--exclusive --",
        ] {
            assert!(!is_accepted(arguments), "{arguments}");
        }
    }
}
