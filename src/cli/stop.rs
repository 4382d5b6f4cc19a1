//! `poll stop`

use super::print_line;
use crate::config::values::DurationArg;
use crate::control::{self, StatePaths};
use crate::daemon::{self, Stopping};
use crate::util::text::escape_for_display;
use anyhow::{Result, bail};
use std::time::Duration;

/// A message names the running items of at most this many jobs.
const MAX_NAMED_JOBS: usize = 3;

#[derive(clap::Args)]
pub struct Stop {
    /// How long to wait for running items
    #[arg(long, value_name = "D", default_value = "30s")]
    timeout: DurationArg,
    /// End running commands (TERM, then KILL); their attempts do not count
    #[arg(long)]
    force: bool,
}

impl Stop {
    pub fn run(self, paths: &StatePaths) -> Result<u8> {
        let had_pidfile = paths.pidfile.symlink_metadata().is_ok();
        let Some(stopping) = control::stop(paths, self.force)? else {
            let is_removed = had_pidfile && paths.pidfile.symlink_metadata().is_err();
            bail!(
                "no poller is running{}",
                if is_removed {
                    "; removed a stale pidfile"
                } else {
                    ""
                }
            );
        };
        if !wait_for_exit(&stopping, paths, self.timeout.0) {
            let (pid, items) = (stopping.pid, format_running_items(paths));
            bail!(
                "the poller (pid {pid}) is still finishing {items} after {}; it will then stop, or use `poll stop --force`",
                self.timeout
            );
        }
        print_line(format_args!("poller stopped (pid {})", stopping.pid));
        Ok(0)
    }
}

/// Returns false if the poller still runs after `timeout`.
pub fn wait_for_exit(stopping: &Stopping, paths: &StatePaths, timeout: Duration) -> bool {
    let silent_time = timeout.min(Duration::from_millis(500));
    if !stopping.wait(silent_time) {
        if silent_time < timeout {
            print_line(format_args!(
                "waiting for {} to finish",
                format_running_items(paths)
            ));
        }
        if !stopping.wait(timeout - silent_time) {
            return false;
        }
    }
    // A poller that was stopped while still starting leaves its pidfile.
    if paths.pidfile.exists() {
        let _ = daemon::sweep(&paths.root, &paths.pidfile);
    }
    true
}

fn format_running_items(paths: &StatePaths) -> String {
    let jobs = control::status(paths)
        .map(|status| status.jobs)
        .unwrap_or_default();
    let describe = |job: &control::JobStatus| {
        let others = if job.running > 1 {
            format!(" and {} more", job.running - 1)
        } else {
            String::new()
        };
        Some(format!(
            "{}{others} (job {})",
            job.current.as_ref()?.message,
            job.name
        ))
    };
    let items: Vec<_> = jobs.iter().filter_map(describe).collect();
    match items.len() {
        0 => "its work".into(),
        1..=MAX_NAMED_JOBS => escape_for_display(items.join(", ")),
        count => format!(
            "{} and items of {} more jobs",
            escape_for_display(items[..MAX_NAMED_JOBS].join(", ")),
            count - MAX_NAMED_JOBS
        ),
    }
}
