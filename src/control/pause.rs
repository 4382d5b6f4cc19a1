//! Pausing and resuming jobs, with or without a running poller.

use super::selection::check_job_names;
use super::writer::LedgerWriter;
use crate::config::Job;
use crate::model::{JobId, JobUpdate};
use crate::state::paths::StatePaths;
use anyhow::{Result, ensure};
use std::collections::HashSet;

/// What to do with the selected jobs.
#[derive(Clone, Copy, PartialEq)]
pub enum PauseAction {
    /// Starts no more items.
    Pause {
        /// Whether to return only when no item is running.
        wait: bool,
    },
    /// Ends a pause, and accepts changed mounts.
    Resume,
}

/// A job that an action was applied to.
pub struct UpdatedJob {
    /// Its name.
    pub name: String,
    /// Whether it was paused before the action.
    pub was_paused: bool,
}

/// Applies `action` to the jobs called `job_names`, and returns them. An empty `job_names` selects
/// all jobs, except that `Resume` selects only the paused ones if there are any. With no poller,
/// the jobs are the last poller's and those of `load_config_jobs`.
pub fn update_pause(
    paths: &StatePaths,
    job_names: &[String],
    action: PauseAction,
    load_config_jobs: impl Fn() -> Vec<Job>,
) -> Result<Vec<UpdatedJob>> {
    const NO_JOB: &str =
        "there is no job: no poller has run in this state root, and no config has one";
    let mut config_jobs = None;
    if !paths.ledger.try_exists().unwrap_or(true) {
        let jobs = config_jobs.insert(load_config_jobs());
        ensure!(!jobs.is_empty(), NO_JOB);
        check_job_names(job_names, jobs.iter().map(|job| job.name.as_str()))?;
        paths.create()?;
    }
    let writer = LedgerWriter::acquire(paths)?;
    let mut config_ids = Vec::new();
    if writer.is_offline() {
        let jobs = config_jobs.unwrap_or_else(load_config_jobs);
        // A start refuses the config if this fails, so its jobs need no pause.
        let ids = writer.ledger.resolve_jobs(&jobs.iter().collect::<Vec<_>>());
        config_ids = ids.unwrap_or_default();
    }
    let mut jobs: Vec<(JobId, UpdatedJob)> = Vec::new();
    for job in writer.ledger.list_jobs()? {
        let was_paused = writer.ledger.get_records(job.id)?.0.is_paused;
        // A job that left the config while paused must not return paused after a `resume`.
        let is_left_paused = action == PauseAction::Resume && writer.is_offline() && was_paused;
        if job.is_configured || is_left_paused || config_ids.contains(&job.id) {
            let name = job.name;
            jobs.push((job.id, UpdatedJob { name, was_paused }));
        }
    }
    ensure!(!jobs.is_empty(), NO_JOB);
    check_job_names(job_names, jobs.iter().map(|(_, job)| job.name.as_str()))?;
    if !job_names.is_empty() {
        jobs.retain(|(_, job)| job_names.contains(&job.name));
    } else if action == PauseAction::Resume && jobs.iter().any(|(_, job)| job.was_paused) {
        // `JobUpdate::Resume` would accept the absent mounts of the other jobs.
        jobs.retain(|(_, job)| job.was_paused);
    }
    let update = match action {
        PauseAction::Pause { .. } => JobUpdate::Pause,
        PauseAction::Resume => JobUpdate::Resume,
    };
    let updates = jobs.iter().map(|(id, _)| (*id, update.clone())).collect();
    writer.apply_updates(updates, action == PauseAction::Pause { wait: true })?;
    // One name has a row for each source that it has had.
    let mut seen_names = HashSet::new();
    jobs.retain(|(_, job)| seen_names.insert(job.name.clone()));
    writer.record_pause(&seen_names, action != PauseAction::Resume);
    Ok(jobs.into_iter().map(|(_, job)| job).collect())
}
