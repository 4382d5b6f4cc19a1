//! `poll pause` and `poll resume`

use super::{JobSelection, load_config_jobs, print_line, resolve_state_paths};
use crate::config::GlobalArgs;
use crate::control::pause::{PauseAction, UpdatedJob, update_pause};
use anyhow::Result;

/// Arguments of `poll pause`.
#[derive(clap::Args)]
pub struct Pause {
    #[command(flatten)]
    jobs: JobSelection,
    /// Return when the running items have finished
    #[arg(long)]
    wait: bool,
}

/// Arguments of `poll resume`.
#[derive(clap::Args)]
pub struct Resume {
    #[command(flatten)]
    jobs: JobSelection,
}

impl Pause {
    /// Pauses the jobs, and returns the exit code.
    pub fn run(self, global_args: &GlobalArgs) -> Result<u8> {
        let action = PauseAction::Pause { wait: self.wait };
        let jobs = apply_action(global_args, &self.jobs, action)?;
        let names: Vec<_> = jobs.into_iter().map(|job| job.name).collect();
        print_line(format_args!("paused: {}", names.join(", ")));
        Ok(0)
    }
}

impl Resume {
    /// Resumes the jobs, and returns the exit code.
    pub fn run(self, global_args: &GlobalArgs) -> Result<u8> {
        for job in apply_action(global_args, &self.jobs, PauseAction::Resume)? {
            let result = if job.was_paused {
                "resumed, with its mounts as they are now"
            } else {
                "was not paused; accepted its mounts as they are now"
            };
            print_line(format_args!("[{}] {result}", job.name));
        }
        Ok(0)
    }
}

fn apply_action(
    global_args: &GlobalArgs,
    jobs: &JobSelection,
    action: PauseAction,
) -> Result<Vec<UpdatedJob>> {
    let paths = resolve_state_paths(global_args)?;
    update_pause(&paths, &jobs.names, action, || {
        load_config_jobs(global_args)
    })
}
