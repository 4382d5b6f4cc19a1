//! `poll logs`

use super::print_error;
use super::tail::{LineFilter, Tail};
use crate::control::selection::check_job_names;
use crate::control::{self, StatePaths};
use crate::ledger::Ledger;
use crate::state::log::ROTATED_FILE_COUNT;
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::io::{self, Write};
use std::path::PathBuf;

/// `--follow` polls, because inotify reports nothing on network mounts.
const FOLLOW_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

const EXAMPLES: &str = "Examples:
  poll logs -f
  poll logs --job backup -n 100
  poll logs --events -n 1000 | grep item.failed";

/// Arguments of `poll logs`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Logs {
    /// How many of the last lines to show
    #[arg(short = 'n', long = "lines", value_name = "N", default_value_t = 20)]
    line_count: u64,
    /// Keep showing new lines, across rotations and restarts
    #[arg(short, long)]
    follow: bool,
    /// Show the event log: one JSON object per line
    #[arg(long)]
    events: bool,
    /// Show only the lines of this job; repeatable
    #[arg(long = "job", value_name = "NAME")]
    job_names: Vec<String>,
}

impl Logs {
    /// Prints the log, and returns the exit code.
    pub fn run(self, paths: &StatePaths) -> Result<u8> {
        let filter = self.create_job_filter(paths)?;
        let (path, missing_hint) = if self.events {
            (
                paths.events.clone(),
                "a poller writes it unless event-log is false",
            )
        } else {
            (
                find_text_log(paths)?,
                "a poller writes it with --daemon or --logfile",
            )
        };
        // The files beside a `--logfile` are not the poller's.
        let is_in_state_root = self.events || path == StatePaths::in_root(&paths.root).log;
        let rotated_file_count = if is_in_state_root {
            ROTATED_FILE_COUNT
        } else {
            0
        };
        let mut tail = Tail::new(&path, rotated_file_count, filter);
        match tail.seek_to_last_lines(self.line_count) {
            Err(error) if self.follow && error.kind() == io::ErrorKind::NotFound => {
                print_error(format_args!(
                    "waiting for {} to appear",
                    escape_for_display(&path)
                ));
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(error).with_path_context(
                    "read",
                    &path,
                    "run this as the poller's user",
                );
            }
            result => result.with_path_context("read", &path, missing_hint)?,
        }
        let mut stdout = io::BufWriter::new(io::stdout().lock());
        loop {
            tail.copy_appended_bytes(&mut stdout)?;
            stdout.flush()?;
            if !self.follow || wait_for_hangup(stdout.get_ref()) {
                return Ok(0);
            }
        }
    }

    /// Returns `None` without `--job`. Fails if a name is unknown.
    fn create_job_filter(&self, paths: &StatePaths) -> Result<Option<LineFilter>> {
        if self.job_names.is_empty() {
            return Ok(None);
        }
        check_logged_job_names(paths, &self.job_names)?;
        let names = self.job_names.iter();
        if self.events {
            // A quote inside a JSON string is escaped, so only the member itself can match.
            let format_member = |name: &String| format!(r#","job":{}"#, serde_json::json!(name));
            let members: Vec<_> = names.map(format_member).collect();
            return Ok(Some(Box::new(move |line| {
                let line = String::from_utf8_lossy(line);
                members.iter().any(|member| line.contains(member))
            })));
        }
        let tags: Vec<_> = names.map(|name| format!("[{name}] ")).collect();
        Ok(Some(Box::new(move |line| {
            let message = line
                .splitn(2, |&byte| byte == b' ')
                .nth(1)
                .unwrap_or_default();
            tags.iter().any(|tag| message.starts_with(tag.as_bytes()))
        })))
    }
}

/// Fails if one of `names` is neither a job of the last poller nor a removed one. The lines of a
/// removed job stay in the log, and only the ledger has its name.
fn check_logged_job_names(paths: &StatePaths, names: &[String]) -> Result<()> {
    let status = control::status(paths)?;
    if status.jobs.is_empty() || check_job_names(names, status.iter_job_names()).is_ok() {
        return Ok(());
    }
    // The reader of a `--logfile` may have no access to the ledger.
    let stored_jobs = Ledger::open_read_only(&paths.ledger)
        .and_then(|ledger| ledger.list_jobs())
        .unwrap_or_default();
    let stored_names = stored_jobs.iter().map(|job| job.name.as_str());
    Ok(check_job_names(
        names,
        status.iter_job_names().chain(stored_names),
    )?)
}

/// Returns the path of the text log that the current or last poller used.
fn find_text_log(paths: &StatePaths) -> Result<PathBuf> {
    let logfile = control::status(paths)?
        .logfile
        .context("the poller logs to its stdout; look there (or in journalctl), or use --events")?;
    // The status has the path as lossy UTF-8, and possibly relative to another directory.
    for known_path in [paths.log.clone(), StatePaths::in_root(&paths.root).log] {
        let is_same_file = || {
            let canonical_path = known_path.canonicalize();
            canonical_path.is_ok_and(|path| std::fs::canonicalize(&logfile).ok() == Some(path))
        };
        if logfile == known_path.to_string_lossy() || is_same_file() {
            return Ok(known_path);
        }
    }
    Ok(logfile.into())
}

/// Sleeps for [`FOLLOW_INTERVAL`]. Returns true if the reader of `stdout` has exited, so that
/// `poll logs -f | head -1` ends even if the log is idle.
fn wait_for_hangup(stdout: &io::StdoutLock) -> bool {
    let mut poll_fds = [PollFd::new(stdout, PollFlags::empty())];
    rustix::event::poll(&mut poll_fds, Some(&FOLLOW_INTERVAL)) == Ok(1)
}
