//! Gives each job a thread while it needs one. A job that replaces another starts only once that
//! one can no longer touch its items.

use super::handle::Message;
use crate::config::job::{Job, SourceConfig};
use crate::job::StopMode;
use crate::job::driver::{DriverExit, JobCommand, JobDriver, JobHandle, JobSnapshot};
use crate::job::thread_pool::spawn_task;
use crate::model::JobId;
use crate::util::clock::BootInstant;
use crate::util::lock_mutex;
use crate::util::poll_set::{EventFd, MessageQueue};
use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// At most this many scheduled jobs have had their thread for less than `START_WINDOW`. A thousand
/// short jobs that are due together then share a few threads, and long ones hold up no other.
const MAX_NEW_THREADS: usize = 16;
const START_WINDOW: Duration = Duration::from_millis(250);
/// The descriptors that a scheduled job needs at most, and those kept for everything else.
const FDS_PER_JOB: u64 = 8;
const RESERVED_FDS: u64 = 256;
/// The delay after a job could not be given a thread, or could not read the ledger.
const START_RETRY_DELAY: Duration = Duration::from_secs(1);

enum JobState {
    /// It waits for the jobs that it replaces.
    Pending(Box<JobDriver>),
    /// It waits for a command or the deadline, without a thread.
    Parked(Box<JobDriver>, Option<BootInstant>),
    /// It has had a thread since this time.
    Running(BootInstant),
    Finished,
}

pub struct JobEntry {
    pub job: Arc<Job>,
    pub id: JobId,
    pub handle: Arc<JobHandle>,
    /// Whether the config no longer has it, with these settings.
    pub is_retired: bool,
    state: JobState,
}

impl JobEntry {
    /// Returns true if its driver owns the job's rows in the ledger.
    pub fn is_active(&self) -> bool {
        matches!(self.state, JobState::Parked(..) | JobState::Running(_))
    }

    /// Returns true for a job with no source, of which a crontab can have thousands.
    pub fn is_scheduled(&self) -> bool {
        self.job.source == SourceConfig::Tick
    }

    /// Returns true if `new` must wait for this retired job to exit: they have the same name, the
    /// same listing or scheduled command, or could claim the same file.
    fn conflicts_with(&self, new: &Job) -> bool {
        let is_same_work = match &self.job.source {
            SourceConfig::Tick => {
                new.source == SourceConfig::Tick && self.job.command == new.command
            }
            SourceConfig::Lines(_) | SourceConfig::GitHub(_) => {
                self.job.get_source_key() == new.get_source_key()
            }
            SourceConfig::Directory(_) => false,
        };
        if self.job.name == new.name || is_same_work {
            return true;
        }
        let (Some(old_directory), Some(directory)) =
            (self.job.get_directory(), new.get_directory())
        else {
            return false;
        };
        if old_directory.real_path != directory.real_path {
            return false;
        }
        // A job leaves the recorded claims of its siblings alone.
        let mut siblings = directory.sibling_jobs.iter();
        let is_sibling = siblings.any(|sibling| sibling.job_name == self.job.name);
        let has_committed = self
            .handle
            .read_snapshot(|snapshot| snapshot.has_committed_claims);
        !(is_sibling && old_directory.claims_files() && has_committed)
    }

    fn stop_job(&mut self, mode: StopMode) {
        match self.state {
            JobState::Pending(_) => self.state = JobState::Finished,
            JobState::Parked(..) | JobState::Running(_) => {
                self.handle.send_command(JobCommand::Stop(mode))
            }
            JobState::Finished => {}
        }
    }
}

pub struct JobSupervisor {
    entries: Vec<JobEntry>,
    /// How many scheduled jobs can run at once within the limit on descriptors.
    max_scheduled_jobs: u64,
}

impl JobSupervisor {
    pub fn new() -> Self {
        let fd_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            entries: Vec::new(),
            max_scheduled_jobs: (fd_limit.saturating_sub(RESERVED_FDS) / FDS_PER_JOB).max(4),
        }
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = &JobEntry> {
        self.entries.iter()
    }

    /// Returns the jobs of the current config.
    pub fn iter_current(&self) -> impl Iterator<Item = &JobEntry> {
        self.entries.iter().filter(|entry| !entry.is_retired)
    }

    /// Makes `desired_jobs` the jobs. `drivers` are those of them that are not running as they
    /// are. `get_stop_mode` says how each of the others ends.
    pub fn replace_jobs(
        &mut self,
        desired_jobs: &[Job],
        drivers: Vec<JobDriver>,
        get_stop_mode: impl Fn(JobId, &Job) -> StopMode,
    ) {
        let names = desired_jobs.iter().map(|job| job.name.as_str());
        let indexes: HashMap<&str, usize> = names.zip(0..).collect();
        let get_index = |job: &Job| indexes.get(job.name.as_str()).copied();
        for entry in &mut self.entries {
            if get_index(&entry.job).is_none_or(|index| desired_jobs[index] != *entry.job) {
                entry.is_retired = true;
                entry.stop_job(get_stop_mode(entry.id, &entry.job));
            }
        }
        for driver in drivers {
            self.add_entry(driver);
        }
        self.entries
            .sort_by_cached_key(|entry| get_index(&entry.job));
    }

    /// Adds a job that an earlier poller had, so that it puts its claims back and exits.
    pub fn add_removed_job(&mut self, driver: JobDriver) {
        let entry = self.add_entry(driver);
        entry.is_retired = true;
        if let JobState::Pending(driver) = std::mem::replace(&mut entry.state, JobState::Finished) {
            entry.state = JobState::Parked(driver, None);
        }
        entry.stop_job(StopMode::Drain);
    }

    fn add_entry(&mut self, driver: JobDriver) -> &mut JobEntry {
        let context = driver.get_context();
        self.entries.push_mut(JobEntry {
            job: context.job.clone(),
            id: context.job_id,
            handle: driver.get_handle().clone(),
            is_retired: false,
            state: JobState::Pending(Box::new(driver)),
        })
    }

    /// Activates the pending jobs that nothing holds up. `activate` prepares each driver.
    pub fn activate_jobs(
        &mut self,
        mut activate: impl FnMut(&mut JobDriver) -> Result<()>,
    ) -> Result<()> {
        self.entries
            .retain(|entry| !entry.is_retired || entry.is_active());
        let retired: Vec<usize> = (0..self.entries.len())
            .filter(|index| self.entries[*index].is_retired)
            .collect();
        for index in 0..self.entries.len() {
            let entry = &self.entries[index];
            if !matches!(entry.state, JobState::Pending(_))
                || retired
                    .iter()
                    .any(|old| self.entries[*old].conflicts_with(&entry.job))
            {
                continue;
            }
            let state = &mut self.entries[index].state;
            if let JobState::Pending(driver) = state {
                activate(driver)?;
            }
            if let JobState::Pending(driver) = std::mem::replace(state, JobState::Finished) {
                *state = JobState::Parked(driver, Some(BootInstant::ZERO));
            }
        }
        Ok(())
    }

    /// Starts a thread for each parked job that is due, and returns when to call this again.
    pub fn start_due_jobs(&mut self, messages: &Arc<MessageQueue<Message>>) -> Option<BootInstant> {
        let now = BootInstant::now();
        let (mut thread_count, mut new_thread_count) = (0, 0);
        for entry in self.entries.iter().filter(|entry| entry.is_scheduled()) {
            if let JobState::Running(since) = entry.state {
                thread_count += 1;
                new_thread_count += usize::from(now < since + START_WINDOW);
            }
        }
        let mut next_deadline = None;
        for entry in &mut self.entries {
            let JobState::Parked(_, mut deadline) = entry.state else {
                continue;
            };
            if deadline.is_some_and(|deadline| deadline <= now) || entry.handle.has_commands() {
                let lacks_fds =
                    thread_count >= self.max_scheduled_jobs && !entry.handle.has_control_commands();
                if entry.is_scheduled() && (lacks_fds || new_thread_count >= MAX_NEW_THREADS) {
                    if let JobState::Parked(driver, _) = &mut entry.state {
                        driver.reserve_due_time();
                    }
                    deadline = Some(now + START_WINDOW);
                } else if start_thread(&mut entry.state, messages, now) {
                    thread_count += u64::from(entry.is_scheduled());
                    new_thread_count += usize::from(entry.is_scheduled());
                    continue;
                } else {
                    deadline = Some(now + START_RETRY_DELAY);
                }
            }
            next_deadline = [next_deadline, deadline].into_iter().flatten().min();
        }
        next_deadline
    }

    /// Takes back a driver whose thread has returned. Returns the commands that a finished one did
    /// not handle.
    pub fn handle_exit(&mut self, driver: Box<JobDriver>, exit: DriverExit) -> Vec<JobCommand> {
        let mut entries = self.entries.iter_mut();
        let Some(entry) = entries.find(|entry| Arc::ptr_eq(&entry.handle, driver.get_handle()))
        else {
            return Vec::new();
        };
        match exit {
            DriverExit::Parked(deadline) => {
                entry.state = JobState::Parked(driver, deadline);
                Vec::new()
            }
            DriverExit::Finished => {
                entry.state = JobState::Finished;
                entry.handle.take_commands()
            }
        }
    }

    pub fn stop_jobs(&mut self, mode: StopMode) {
        for entry in &mut self.entries {
            entry.stop_job(mode);
        }
    }

    pub fn is_finished(&self) -> bool {
        let mut entries = self.entries.iter();
        entries.all(|entry| matches!(entry.state, JobState::Finished))
    }

    pub fn has_work(&self) -> bool {
        let mut active = self.entries.iter().filter(|entry| entry.is_active());
        active.any(|entry| entry.handle.read_snapshot(|snapshot| snapshot.has_work))
    }

    /// Returns one snapshot for each name. A job that waits for its predecessor is shown as that.
    pub fn collect_snapshots(&self, read: impl Fn(&JobHandle) -> JobSnapshot) -> Vec<JobSnapshot> {
        let mut snapshots: Vec<_> = self
            .entries
            .iter()
            .map(|entry| read(&entry.handle))
            .collect();
        snapshots.dedup_by(|later, first| later.public_status.name == first.public_status.name);
        snapshots
    }
}

/// Runs a parked driver on a thread. Returns false, and leaves it parked, if resources are short.
fn start_thread(
    state: &mut JobState,
    messages: &Arc<MessageQueue<Message>>,
    now: BootInstant,
) -> bool {
    let Ok(event_fd) = EventFd::new() else {
        return false;
    };
    // Shared, so that the driver is not lost with a task that gets no thread.
    let slot = Arc::new(Mutex::new(std::mem::replace(state, JobState::Running(now))));
    let take_state =
        move |slot: &Mutex<JobState>| std::mem::replace(&mut *lock_mutex(slot), JobState::Finished);
    let (task_slot, messages) = (slot.clone(), messages.clone());
    let task = Box::new(move || {
        if let JobState::Parked(mut driver, _) = take_state(&task_slot) {
            let exit = driver.run_loop(event_fd);
            messages.send(Message::DriverExited(driver, exit));
        }
    });
    let is_started = spawn_task(task).is_ok();
    if !is_started {
        *state = take_state(&slot);
    }
    is_started
}
