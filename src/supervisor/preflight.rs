//! The start-up checks of the jobs, which `start`, `restart`, `reload` and `--dry-run` share.

use crate::config::directory::DirectoryConfig;
use crate::config::{Config, Job};
use crate::job::StopMode;
use crate::job::driver::OpenedJob;
use crate::ledger::Ledger;
use crate::model::JobId;
use crate::state::log::Log;
use crate::state::paths::StatePaths;
use crate::store::{JobContext, RunMode};
use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, MemfdFlags, StatxFlags};
use rustix::io::Errno;
use rustix::process::PidfdFlags;
use std::sync::Arc;

/// What all jobs of one poller share.
#[derive(Clone)]
pub struct SharedContext {
    pub ledger: Arc<Ledger>,
    pub log: Log,
    pub paths: Arc<StatePaths>,
    pub mode: RunMode,
}

impl SharedContext {
    pub fn open_job(&self, job: Job, job_id: JobId) -> Result<OpenedJob> {
        OpenedJob::open(JobContext {
            job: Arc::new(job),
            job_id,
            ledger: self.ledger.clone(),
            log: self.log.clone(),
            paths: self.paths.clone(),
            mode: self.mode,
        })
    }

    /// Checks and opens the jobs of `config` that are not `is_running`. Returns them, and the row
    /// of each job, the unselected ones last.
    pub fn open_jobs(
        &self,
        config: &Config,
        is_running: impl Fn(&Job) -> bool,
    ) -> Result<(Vec<OpenedJob>, Vec<JobId>)> {
        check_kernel()?;
        let jobs: Vec<&Job> = iter_all_jobs(config).collect();
        let job_ids = self.ledger.resolve_jobs(&jobs)?;
        let mut opened = Vec::new();
        for (job, job_id) in config.jobs.iter().zip(&job_ids) {
            if is_running(job) {
                continue;
            }
            let mut result = self.open_job(job.clone(), *job_id);
            if config.jobs.len() > 1 {
                result = result.with_context(|| format!("job '{}'", job.name));
            }
            opened.push(result?);
        }
        Ok((opened, job_ids))
    }

    /// Returns how a job ends that `config`, whose rows are `job_ids`, does not run as it is.
    pub fn get_stop_mode(
        &self,
        config: &Config,
        job_ids: &[JobId],
        id: JobId,
        job: &Job,
    ) -> StopMode {
        // One cycle of other jobs is no decision to remove this one.
        let is_removed = !job_ids.contains(&id) && self.mode == RunMode::Continuous;
        let mut directories = iter_all_jobs(config).filter_map(Job::get_directory);
        let is_adopted = job
            .get_directory()
            .is_some_and(|old| directories.any(|new| can_adopt(new, old)));
        if is_removed && !is_adopted {
            return StopMode::Drain;
        }
        StopMode::Graceful
    }
}

/// Returns true if the store of a job on `new` takes over the runs of a removed job on `old`.
fn can_adopt(new: &DirectoryConfig, old: &DirectoryConfig) -> bool {
    if old.claims_files() {
        return new.claims_files() && new.real_path == old.real_path;
    }
    old.real_path.starts_with(&new.real_path) || new.real_path.starts_with(&old.real_path)
}

pub fn iter_all_jobs(config: &Config) -> impl Iterator<Item = &Job> {
    config.jobs.iter().chain(&config.unselected_jobs)
}

/// Runs every check of the jobs without the lock, also beside a running poller. Changes nothing.
pub fn inspect_jobs(config: &Config) -> Result<Vec<OpenedJob>> {
    let paths = Arc::new(StatePaths::new(&config.paths));
    let shared = SharedContext {
        ledger: Arc::new(Ledger::open_read_only(&paths.ledger)?),
        log: Log::start(Box::new(std::io::sink()), None, false)?,
        paths,
        mode: RunMode::Inspect,
    };
    Ok(shared.open_jobs(config, |_| false)?.0)
}

/// Refuses a kernel, or a seccomp filter, that lacks a system call which `poll` depends on.
fn check_kernel() -> Result<()> {
    let pid = rustix::process::getpid();
    let flags = rustix::fs::RenameFlags::NOREPLACE;
    let statx = rustix::fs::statx(CWD, "/", AtFlags::empty(), StatxFlags::MNT_ID);
    let statx_error = match statx {
        Ok(status) if status.stx_mask & StatxFlags::MNT_ID.bits() == 0 => Some(Errno::NOSYS),
        other => other.err(),
    };
    let results = [
        (
            "pidfd_open",
            "5.3",
            rustix::process::pidfd_open(pid, PidfdFlags::empty()).err(),
        ),
        ("statx with STATX_MNT_ID", "5.8", statx_error),
        (
            "memfd_create",
            "3.17",
            rustix::fs::memfd_create("check", MemfdFlags::CLOEXEC).err(),
        ),
        // With empty names it renames nothing, and fails with ENOENT.
        (
            "renameat2",
            "3.15",
            rustix::fs::renameat_with(CWD, "", CWD, "", flags).err(),
        ),
    ];
    for (name, version, error) in results {
        if let Some(Errno::NOSYS | Errno::PERM) = error {
            bail!(
                "the system call {name} (Linux {version}) is not available; upgrade the kernel, or allow it in the seccomp profile"
            );
        }
    }
    Ok(())
}
