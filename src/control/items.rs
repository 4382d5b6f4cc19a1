//! Every known item: those in the ledger, and the entries of directories that are not in it yet.

use super::names::ItemNames;
use super::selection::{UNSELECTED_JOB, select_stored_jobs};
use super::watchdog::run_tasks;
use crate::config::job::resolve_shared_directories;
use crate::config::{Job, Paths};
use crate::ledger::{ItemEntry, Ledger, StoredJob};
use crate::model::{Failure, Item, ItemState, JobId};
use crate::source::directory::{ListedEntry, list_entries};
use crate::state::heartbeat::JobStatus;
use crate::state::paths::StatePaths;
use crate::util::text::escape_for_display;
use anyhow::{Error, Result, anyhow};
use jiff::Timestamp;
use serde::Serialize;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// A little over the time within which a busy job commits a file that it has claimed ahead. Until
/// then the file is in neither the directory nor the ledger.
const CLAIM_COMMIT_DELAY: Duration = Duration::from_millis(75);

/// An item's state as users see it.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DisplayState {
    Waiting,
    Running,
    Retrying,
    Failed,
    Done,
    Skipped,
}

/// One item or directory entry.
pub struct ItemRow<'a> {
    /// The name of its job.
    pub job_name: &'a str,
    /// Its name.
    pub name: &'a OsStr,
    /// Its state.
    pub state: DisplayState,
    /// Why it is in that state.
    pub reason: Option<String>,
    /// The current path of a file or directory.
    pub path: Option<&'a Path>,
    /// When its state or, for a directory entry, its file last changed.
    pub changed_at: Option<Timestamp>,
    /// `None` for a directory entry that is not in the ledger.
    pub item: Option<&'a Item>,
}

/// Which rows to return.
pub struct ItemFilter<'a> {
    /// Only the items with this name.
    pub name: Option<&'a OsString>,
    /// Only the items in this state.
    pub state: Option<DisplayState>,
    /// Only the items of these jobs; all if it is empty.
    pub job_names: &'a [String],
}

/// A read-only view of one poller's items.
pub struct ItemQuery {
    /// The ledger.
    pub ledger: Arc<Ledger>,
    jobs: Vec<StoredJob>,
    paused_jobs: HashSet<JobId>,
    /// The names of the jobs that `start --job` left out of the running poller.
    unselected_jobs: HashSet<String>,
    /// By name. `None` if no poller is running.
    job_statuses: Option<HashMap<String, JobStatus>>,
    /// The poller's own files, which are never items.
    own_files: Vec<PathBuf>,
}

impl ItemQuery {
    /// The jobs are the last poller's or, if none has run, those of `load_config_jobs`.
    pub fn open(paths: &Paths, load_config_jobs: impl FnOnce() -> Vec<Job>) -> Result<Self> {
        let state_paths = StatePaths::new(paths);
        let ledger = Ledger::open_read_only(&state_paths.ledger)?;
        let mut jobs = ledger.list_jobs()?;
        if !jobs.iter().any(|job| job.is_configured) {
            let config_jobs = load_config_jobs();
            let ids = ledger.resolve_jobs(&config_jobs.iter().collect::<Vec<_>>());
            for (id, job) in ids.unwrap_or_default().into_iter().zip(config_jobs) {
                jobs.retain(|stored| stored.id != id);
                jobs.push(StoredJob {
                    id,
                    name: job.name,
                    spec: job.spec,
                    base_directory: job.base_directory,
                    is_configured: true,
                });
            }
        }
        let mut paused_jobs = HashSet::new();
        for job in &jobs {
            if ledger.get_records(job.id)?.0.is_paused {
                paused_jobs.insert(job.id);
            }
        }
        let status = super::status(&state_paths)?;
        let mut unselected_jobs = HashSet::new();
        if status.running {
            unselected_jobs.extend(status.get_unselected_jobs().iter().cloned());
        }
        let mut own_files = paths.list_own_files(None);
        if let Some(heartbeat) = status.heartbeat {
            let files = [heartbeat.config, heartbeat.logfile].into_iter().flatten();
            own_files.extend(files.map(|file| Path::new(&heartbeat.directory).join(file)));
        }
        let job_statuses = status.jobs.into_iter().map(|job| (job.name.clone(), job));
        Ok(Self {
            ledger: Arc::new(ledger),
            jobs,
            paused_jobs,
            unselected_jobs,
            job_statuses: status.running.then(|| job_statuses.collect()),
            own_files,
        })
    }

    /// Calls `visit` for each row that passes `filter`: first the ledger's, oldest first, and then
    /// the directories'. Returns the errors of the directories that could not be listed.
    pub fn visit_rows(
        &self,
        filter: &ItemFilter,
        mut visit: impl FnMut(ItemRow) -> Result<()>,
    ) -> Result<Vec<Error>> {
        let jobs = select_stored_jobs(&self.jobs, filter.job_names)?;
        let names = filter
            .name
            .map(|name| ItemNames::new(std::slice::from_ref(name)));
        let has_state = |state| filter.state.is_none_or(|expected| expected == state);
        // The directories are read first, so that a file that is claimed meanwhile is not missed.
        let (listed_at, mut listings) = (Timestamp::now().as_millisecond(), Vec::new());
        if has_state(DisplayState::Waiting) || has_state(DisplayState::Skipped) {
            listings = self.list_directories(&jobs)?;
        }
        let is_busy = |job| {
            self.get_job_status(job)
                .is_some_and(|job| job.running + job.waiting > job.settling)
        };
        if listings.iter().any(|(job, _)| is_busy(job)) {
            std::thread::sleep(CLAIM_COMMIT_DELAY);
        }
        let mut claimed_entries = HashSet::new();
        // For each `--ordered` job, why the items after its first unsuccessful one wait.
        let mut order_reasons = HashMap::new();
        self.ledger.visit_all_items(|entry| {
            let ItemEntry { item, .. } = &entry;
            let Some(job) = jobs.get(&entry.job) else {
                return Ok(());
            };
            if item.attempts_started_at.as_millisecond() >= listed_at {
                claimed_entries.insert((job.id, item.name.clone()));
            }
            let (state, reason) = self.describe_item(job, item, order_reasons.get(&job.id));
            if job.spec.ordered && matches!(state, DisplayState::Retrying | DisplayState::Failed) {
                order_reasons.entry(job.id).or_insert_with(|| {
                    format!("behind {} (--ordered)", escape_for_display(&item.name))
                });
            }
            if !has_state(state)
                || names
                    .as_ref()
                    .is_some_and(|names| names.match_item(item).is_empty())
            {
                return Ok(());
            }
            visit(ItemRow {
                job_name: &job.name,
                name: &item.name,
                state,
                reason,
                path: item.get_path(),
                changed_at: Some(entry.changed_at),
                item: Some(item),
            })
        })?;
        let mut errors = Vec::new();
        for (job, listing) in listings {
            let (directory, entries) = match listing {
                Ok(listing) => listing,
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            };
            for entry in entries {
                if !claimed_entries.is_empty()
                    && claimed_entries.contains(&(job.id, entry.name.clone().into()))
                {
                    continue;
                }
                let (name, path) = (entry.name.as_os_str(), directory.join(&entry.name));
                let (state, reason) = self.describe_entry(job, &entry, order_reasons.get(&job.id));
                let is_named = |names: &ItemNames| {
                    let title = escape_for_display(name);
                    let aliases = [name, path.as_os_str(), title.as_ref()];
                    !names
                        .match_aliases(aliases.into_iter().chain(path.file_name()))
                        .is_empty()
                };
                if has_state(state) && names.as_ref().is_none_or(is_named) {
                    visit(ItemRow {
                        job_name: &job.name,
                        name,
                        state,
                        reason,
                        path: Some(&path),
                        changed_at: entry.changed_at,
                        item: None,
                    })?;
                }
            }
        }
        Ok(errors)
    }

    fn describe_item(
        &self,
        job: &StoredJob,
        item: &Item,
        order_reason: Option<&String>,
    ) -> (DisplayState, Option<String>) {
        use DisplayState::{Done, Failed, Retrying, Running, Skipped, Waiting};
        let is_running = self.job_statuses.is_some() && !self.unselected_jobs.contains(&job.name);
        let reason = item.reason.as_ref().map(Failure::to_string);
        let create_waiting = |reason: &str| (Waiting, Some(reason.to_owned()));
        match item.state {
            ItemState::Done => (Done, reason),
            ItemState::Failed => (Failed, reason),
            ItemState::Skipped => (Skipped, reason),
            ItemState::Dismissed => {
                let reason = reason.unwrap_or_default();
                (
                    Skipped,
                    Some(format!("failed, then dismissed or superseded: {reason}")),
                )
            }
            _ if !job.is_configured => create_waiting("its job is no longer configured"),
            ItemState::Waiting => {
                let reason = self.append_suspension(job, reason);
                let reason = reason.unwrap_or_else(|| self.get_wait_reason(job, order_reason));
                (Waiting, Some(reason))
            }
            ItemState::Running { .. } if is_running => (Running, reason),
            ItemState::Running { .. } => match (job.spec.executor, reason) {
                (Some(crate::config::job::ExecutorKind::Slurm), reason) => {
                    let reason = reason.as_deref().unwrap_or("submitted to Slurm");
                    (
                        Running,
                        Some(format!("{reason}; the next poller reattaches")),
                    )
                }
                _ => create_waiting("the poller died while it ran"),
            },
            ItemState::Retrying { .. } => (Retrying, self.append_suspension(job, reason)),
            ItemState::Succeeded { .. } if reason.is_some() => (Retrying, reason),
            ItemState::Succeeded { .. } if is_running => (Running, None),
            ItemState::Succeeded { .. } => {
                create_waiting("succeeded; the next poller will finalize it")
            }
            ItemState::Failing => (
                Retrying,
                reason.map(|reason| format!("{reason}; failed, and being finalized")),
            ),
        }
    }

    fn describe_entry(
        &self,
        job: &StoredJob,
        entry: &ListedEntry,
        order_reason: Option<&String>,
    ) -> (DisplayState, Option<String>) {
        if entry.is_skipped {
            return (DisplayState::Skipped, entry.reason.clone());
        }
        // The poller knows causes that a listing cannot see, such as a claim that failed.
        let block_reason = self.get_job_status(job).and_then(|status| {
            let message = &status.blocked.as_ref()?.message;
            let reason = message.strip_prefix(&escape_for_display(&entry.name))?;
            reason.strip_prefix(": ").map(str::to_owned)
        });
        let reason = self
            .append_suspension(job, block_reason.or_else(|| entry.reason.clone()))
            .unwrap_or_else(|| self.get_wait_reason(job, order_reason));
        (DisplayState::Waiting, Some(reason))
    }

    fn get_job_status(&self, job: &StoredJob) -> Option<&JobStatus> {
        self.job_statuses.as_ref()?.get(&job.name)
    }

    /// Returns `reason`, followed by the cause if `job` starts no item until an operator acts.
    fn append_suspension(&self, job: &StoredJob, reason: Option<String>) -> Option<String> {
        let suspension = if self.unselected_jobs.contains(&job.name) {
            format!("its job is {UNSELECTED_JOB}")
        } else if self.paused_jobs.contains(&job.id) {
            "its job is paused".to_owned()
        } else {
            return reason;
        };
        Some(match reason {
            Some(reason) => format!("{reason}; {suspension}"),
            None => suspension,
        })
    }

    /// Returns why a ready item of `job`, which is neither paused nor unselected, has not started.
    fn get_wait_reason(&self, job: &StoredJob, order_reason: Option<&String>) -> String {
        if let Some(reason) = order_reason {
            return reason.clone();
        }
        if self.job_statuses.is_none() {
            return "no poller is running".to_owned();
        }
        match self.get_job_status(job) {
            Some(JobStatus {
                running: 0,
                error: Some(error),
                ..
            }) => error.clone(),
            Some(status)
                if let Some(rate) = job.spec.rate_limit
                    && (status.waiting > status.settling || status.next_run_at.is_none()) =>
            {
                format!("waiting for its turn under --rate-limit {rate}")
            }
            Some(JobStatus {
                running: 0,
                next_run_at: Some(time),
                ..
            }) => {
                format!("the job's next scan is at {time}")
            }
            _ => "waiting for its turn".to_owned(),
        }
    }

    /// Lists the directory of each configured job in `selected`. Every path is first resolved on a
    /// thread of its own job, so that a mount that hangs affects only the jobs that use it.
    fn list_directories(
        &self,
        selected: &HashMap<JobId, &StoredJob>,
    ) -> Result<Vec<(&StoredJob, Result<DirectoryListing>)>> {
        let is_listed = |job: &StoredJob| {
            job.is_configured && job.spec.dir.is_some() && selected.contains_key(&job.id)
        };
        if !self.jobs.iter().any(is_listed) {
            return Ok(Vec::new());
        }
        // A job without a directory matters too, because its results are never items.
        let stored_jobs: Vec<_> = self.jobs.iter().filter(|job| job.is_configured).collect();
        let loaded_jobs = run_tasks(stored_jobs.iter().map(|stored| {
            let (spec, base_directory) = (stored.spec.clone(), stored.base_directory.clone());
            move || load_job(spec, &base_directory)
        }))?;
        let (mut listings, mut owners, mut jobs) = (Vec::new(), Vec::new(), Vec::new());
        for (stored, loaded) in stored_jobs.into_iter().zip(loaded_jobs) {
            match loaded.unwrap_or_else(|| Err(describe_timeout(stored))) {
                Ok(job) => {
                    owners.push(stored);
                    jobs.push(job);
                }
                Err(error) if is_listed(stored) => listings.push((stored, Err(error))),
                Err(_) => {}
            }
        }
        let own_files = self.own_files.clone();
        let resolve_jobs = move || resolve_shared_directories(&mut jobs, &own_files).map(|()| jobs);
        let jobs = match super::watchdog::run_task(resolve_jobs)? {
            Some(jobs) => jobs?,
            None => Vec::new(),
        };
        let listed_jobs = owners
            .iter()
            .zip(jobs)
            .filter(|(stored, _)| is_listed(stored));
        let mut results = run_tasks(listed_jobs.map(|(stored, job)| {
            let (job_id, ledger) = (stored.id, Arc::clone(&self.ledger));
            move || list_directory(&job, job_id, &ledger)
        }))?
        .into_iter();
        for stored in owners.into_iter().filter(|stored| is_listed(stored)) {
            let result = results.next().flatten();
            listings.push((
                stored,
                result.unwrap_or_else(|| Err(describe_timeout(stored))),
            ));
        }
        Ok(listings)
    }
}

/// The absolute path of a directory, and its entries.
type DirectoryListing = (PathBuf, Vec<ListedEntry>);

/// Rebuilds a stored job, and accesses each path that `resolve_shared_directories` will access.
fn load_job(spec: crate::config::JobSpec, base_directory: &Path) -> Result<Job> {
    let mut job = Job::from_stored_spec(spec, base_directory)?;
    resolve_shared_directories(std::slice::from_mut(&mut job), &[])?;
    for path in job.work_directory.iter().chain([&job.output.path]) {
        let _ = path.canonicalize();
    }
    Ok(job)
}

fn list_directory(job: &Job, job_id: JobId, ledger: &Ledger) -> Result<DirectoryListing> {
    let Some(config) = job.get_directory() else {
        return Ok(DirectoryListing::default());
    };
    let entries = list_entries(job, config, job_id, ledger)?;
    Ok((std::path::absolute(&config.path)?, entries))
}

fn describe_timeout(job: &StoredJob) -> Error {
    anyhow!(
        "the directory {} of job '{}' does not respond, so its unclaimed files are not listed; \
         check its mount",
        escape_for_display(job.spec.dir.as_deref().unwrap_or(Path::new(""))),
        job.name
    )
}
