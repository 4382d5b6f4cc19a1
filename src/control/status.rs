//! The lock decides whether a poller runs. The heartbeat only adds detail, and while the lock is
//! held it counts only if the holder wrote it.

use super::health::Health;
use super::selection::check_job_names;
use crate::daemon::{self, Holder};
use crate::state::heartbeat::{Cycle, Heartbeat, JobStatus};
use crate::state::paths::StatePaths;
use crate::util::text::PathContext;
use anyhow::Result;
use jiff::Timestamp;
use procfs::FromRead;
use procfs::process::{Process, Stat};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// What `poll status` shows. It serializes as `--format json` prints it.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Whether a poller holds the lock.
    pub running: bool,
    /// The holder, from the kernel. `None` if there is none, or it is in another pid namespace.
    pub pid: Option<u32>,
    /// The number in the pidfile.
    pub recorded_pid: Option<u32>,
    /// Whether there is a pidfile and no poller.
    pub stale_pidfile: bool,
    /// The path of the pidfile.
    pub pidfile: String,
    /// The path of the log. `None` while the poller logs to stdout.
    pub logfile: Option<String>,
    /// The path of the heartbeat.
    pub status_file: String,
    /// When the running or last poller started.
    pub started_at: Option<Timestamp>,
    /// The end of the latest cycle of any job.
    pub last_cycle_at: Option<Timestamp>,
    /// The shortest interval of any job.
    #[serde(serialize_with = "crate::state::heartbeat::serialize_seconds")]
    pub interval_seconds: Option<f64>,
    /// The sum of each job's latest cycle.
    pub last_cycle: Option<Cycle>,
    /// The health, without a limit on idle time.
    pub health: Health,
    /// Each job, in the order of the config.
    pub jobs: Vec<JobStatus>,
    /// The heartbeat, whose jobs have been moved to `jobs`.
    #[serde(skip)]
    pub(crate) heartbeat: Option<Heartbeat>,
    /// The jobs that `select_jobs` asked for and that `start --job` left out.
    #[serde(skip)]
    pub(crate) inactive_jobs: Vec<String>,
    /// Whether a signal has stopped the process.
    #[serde(skip)]
    pub(crate) is_suspended: bool,
    /// The pidfile's mtime, which a poller updates while it cannot write its heartbeat.
    #[serde(skip)]
    pub(crate) touched_at: Option<Timestamp>,
}

/// Returns the status of the poller of `paths`, and changes nothing on disk. An error means that it
/// is unknown whether a poller runs.
pub fn status(paths: &StatePaths) -> Result<Status> {
    let mut holder = find_holder(paths)?;
    let pidfile = paths.pidfile.symlink_metadata().ok();
    let recorded_pid = daemon::recorded_pid(&paths.pidfile);
    if holder.is_none() && pidfile.is_some() {
        // The pidfile may belong to a poller that started after the first query.
        holder = find_holder(paths)?;
    }
    let pid = holder.and_then(Holder::pid);
    let process = pid.and_then(|pid| Stat::from_file(format!("/proc/{pid}/stat")).ok());
    let heartbeat = Heartbeat::read_views(paths).filter(|heartbeat| {
        holder.is_none() || pid.is_some_and(|pid| is_written_by(heartbeat, pid, process.as_ref()))
    });
    let mut status = Status {
        pid,
        recorded_pid,
        stale_pidfile: holder.is_none() && pidfile.is_some(),
        is_suspended: process.is_some_and(|stat| stat.state == 'T'),
        touched_at: pidfile.and_then(|file| file.modified().ok()?.try_into().ok()),
        ..Status::assemble_fields(paths, heartbeat, holder.is_some())
    };
    status.health = status.health(None);
    Ok(status)
}

fn find_holder(paths: &StatePaths) -> Result<Option<Holder>> {
    daemon::holder(&paths.root, &paths.pidfile).with_path_context(
        "tell whether a poller holds",
        &paths.pidfile,
        "run this as a user who can read it",
    )
}

fn is_written_by(heartbeat: &Heartbeat, pid: u32, process: Option<&Stat>) -> bool {
    // A poller in a container has another pid in its own namespace.
    let get_inner_pid = || Process::new(pid as i32).ok()?.status().ok()?.nspid?.pop();
    let is_same_pid = heartbeat.pid == pid || get_inner_pid() == Some(heartbeat.pid as i32);
    // Procfs may hide other users' processes.
    is_same_pid && process.is_none_or(|stat| heartbeat.process_start == Some(stat.starttime))
}

impl Status {
    /// Keeps only the jobs called `names`, or all if it is empty, and recomputes health and the
    /// last cycle. An unknown name is an error that lists the names, if any job is known.
    pub fn select_jobs(&mut self, names: &[String]) -> Result<()> {
        if names.is_empty() || self.jobs.is_empty() {
            return Ok(());
        }
        check_job_names(names, self.iter_job_names())?;
        let unselected_jobs = self.get_unselected_jobs().iter();
        self.inactive_jobs = unselected_jobs
            .filter(|name| names.contains(name))
            .cloned()
            .collect();
        self.jobs.retain(|job| names.contains(&job.name));
        self.last_cycle_at = self.jobs.iter().filter_map(|job| job.last_cycle_at).max();
        let cycles = self.jobs.iter().filter_map(|job| job.last_cycle);
        self.last_cycle = cycles.reduce(Cycle::add_cycle);
        self.health = self.health(None);
        Ok(())
    }

    /// Returns the names of the configured jobs that `start --job` left out.
    pub(crate) fn get_unselected_jobs(&self) -> &[String] {
        self.heartbeat
            .as_ref()
            .map_or(&[], |heartbeat| &heartbeat.unselected_jobs)
    }

    /// Returns the names of `jobs` and of the unselected jobs.
    pub(crate) fn iter_job_names(&self) -> impl Iterator<Item = &str> {
        let names = self.jobs.iter().map(|job| &job.name);
        names.chain(self.get_unselected_jobs()).map(String::as_str)
    }

    /// Builds the status from a heartbeat alone, for a poller, which must not probe its own lock.
    pub(crate) fn from_own_heartbeat(paths: &StatePaths, heartbeat: Heartbeat) -> Self {
        let mut status = Self::assemble_fields(paths, Some(heartbeat), true);
        status.health = status.health(None);
        status
    }

    /// Fills in what `heartbeat` determines, except health.
    fn assemble_fields(
        paths: &StatePaths,
        mut heartbeat: Option<Heartbeat>,
        running: bool,
    ) -> Self {
        let format_path = |path: &Path| path.to_string_lossy().into_owned();
        let jobs = heartbeat
            .as_mut()
            .map(|heartbeat| std::mem::take(&mut heartbeat.jobs));
        let details = heartbeat.as_ref();
        let pid = details.and_then(|heartbeat| running.then_some(heartbeat.pid));
        let logfile = match details.map(|heartbeat| (&heartbeat.directory, &heartbeat.logfile)) {
            Some((_, None)) if running => None,
            Some((directory, Some(logfile))) => Some(resolve_poller_path(
                directory.as_ref(),
                logfile.as_ref(),
                &paths.log,
            )),
            _ => Some(paths.log.clone()),
        };
        Self {
            running,
            pid,
            recorded_pid: pid,
            stale_pidfile: false,
            pidfile: format_path(&paths.pidfile),
            logfile: logfile.as_deref().map(format_path),
            status_file: format_path(&paths.heartbeat),
            started_at: details.map(|heartbeat| heartbeat.started_at),
            last_cycle_at: details.and_then(|heartbeat| heartbeat.last_cycle_at),
            interval_seconds: details.and_then(|heartbeat| heartbeat.interval_seconds),
            last_cycle: details.and_then(|heartbeat| heartbeat.last_cycle),
            health: Health::default(),
            jobs: jobs.unwrap_or_default(),
            heartbeat,
            inactive_jobs: Vec::new(),
            is_suspended: false,
            touched_at: None,
        }
    }
}

/// Converts `path`, which is relative to `poller_directory`, to one that is valid in this process's
/// working directory. It prefers the spelling `default_path`, and then `path`.
fn resolve_poller_path(poller_directory: &Path, path: &Path, default_path: &Path) -> PathBuf {
    let working_directory = std::env::current_dir().unwrap_or_default();
    let absolute_path = poller_directory.join(path);
    [default_path, path]
        .into_iter()
        .find(|spelling| working_directory.join(spelling) == absolute_path)
        .map_or(absolute_path.clone(), Path::to_owned)
}
