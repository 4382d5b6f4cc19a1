//! Runs a job's pending hooks from the ledger, one at a time, beside its commands.
//!
//! A hook is deleted only after it has ended, so one that a crash cuts short runs again. The
//! identity of its process is stored, so that the next poller first waits for that process.

use super::hook_script::{get_option_name, get_script, spawn_hook};
use super::marker::RunMarker;
use super::monitor::TreeMonitor;
use super::output::BackgroundOutputs;
use super::process_table::{ProcessInfo, ProcessTable, is_from_this_boot};
use super::session::{Cleanup, Deadline, Session};
use super::status::TerminationReason;
use super::tree::{Lineage, ProcessTree};
use crate::config::Job;
use crate::ledger::{HookId, Ledger};
use crate::model::{Changes, Failure, Hook, HookKind, JobId, Outcome, ProcessIdentity};
use crate::state::log::{Level, Log};
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use crate::util::text::format_os_error;
use anyhow::{Context, Result};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

const HOOK_TIMEOUT: Duration = Duration::from_mins(5);
/// The delay after the ledger could not be used, or a hook could not be started.
const ERROR_BACKOFF: Duration = Duration::from_secs(5);
const READ_ERROR: &str = "cannot read the pending hooks";
/// The state key that holds the `ProcessIdentity` of the last hook while any hook is pending.
const PROCESS_KEY: &[u8] = b"hook-process";

/// A hook that an earlier poller started, and that still runs.
struct OrphanedHook {
    monitor: TreeMonitor,
    deadline: Option<Deadline>,
}

struct RunningHook {
    id: HookId,
    kind: HookKind,
    session: Session,
}

/// With nothing running it holds no descriptor.
pub struct HookRunner {
    job: Arc<Job>,
    job_id: JobId,
    ledger: Arc<Ledger>,
    log: Log,
    /// The job's hooks in the ledger. `None` until they have been counted.
    stored_count: Option<usize>,
    running: Option<Box<RunningHook>>,
    /// No hook starts before this one has ended.
    orphan: Option<Box<OrphanedHook>>,
    /// A hook that has run, and is still to be deleted.
    finished_id: Option<HookId>,
    /// The last hook that was run again because a signal ended it.
    repeated_id: Option<HookId>,
    backoff_until: Option<BootInstant>,
    is_cancelled: bool,
    /// The last failure of each kind of hook, oldest first.
    warnings: Vec<(HookKind, Failure)>,
    background_outputs: BackgroundOutputs,
}

impl HookRunner {
    /// Does no I/O. The first `handle_events` starts the hooks that an earlier poller left.
    pub fn new(job: &Arc<Job>, job_id: JobId, ledger: &Arc<Ledger>, log: &Log) -> Self {
        Self {
            job: job.clone(),
            job_id,
            ledger: ledger.clone(),
            log: log.clone(),
            stored_count: None,
            running: None,
            orphan: None,
            finished_id: None,
            repeated_id: None,
            backoff_until: None,
            is_cancelled: false,
            warnings: Vec::new(),
            background_outputs: BackgroundOutputs::default(),
        }
    }

    /// Reports that `count` hooks have been committed.
    pub fn add_pending(&mut self, count: usize) {
        if let Some(stored_count) = &mut self.stored_count {
            *stored_count += count;
        }
    }

    /// Registers descriptors and deadlines. The deadline is immediate while a hook can start.
    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        self.background_outputs.register_fds(poll_set);
        if let Some(hook) = &self.running {
            hook.session.register_fds(poll_set);
        } else if let Some(orphan) = &self.orphan {
            orphan.monitor.register_fds(poll_set);
            poll_set.add_deadline(orphan.deadline.map(|deadline| deadline.expires_at));
        } else if self.has_unstarted_hooks() {
            poll_set.add_deadline(self.backoff_until.unwrap_or_default());
        }
    }

    /// Logs output, deletes a hook that has ended from the ledger, and starts the next.
    pub fn handle_events(&mut self, ready: &ReadySet) {
        self.background_outputs.handle_events(ready, &self.log);
        if let Some(orphan) = &mut self.orphan {
            let table = ProcessTable::new();
            let expired = orphan.deadline.take_if(|deadline| deadline.has_expired());
            if expired.is_some() {
                orphan.monitor.expire(&table);
            }
            let is_abandoned = self.is_cancelled && orphan.monitor.is_stuck();
            if !orphan.monitor.handle_events(ready, &table) && !is_abandoned {
                return;
            }
            self.orphan = None;
        }
        if let Some(mut hook) = self.running.take() {
            let table = ProcessTable::new();
            if hook
                .session
                .handle_events(ready, Cleanup::Ignore, &table, &self.log)
            {
                self.finish_hook(*hook);
            } else if !(self.is_cancelled && hook.session.is_stuck()) {
                self.running = Some(hook);
                return;
            }
        }
        self.backoff_until
            .take_if(|until| *until <= BootInstant::now());
        if self.backoff_until.is_none()
            && let Err(error) = self.advance_queue()
        {
            self.backoff_until = Some(BootInstant::now() + ERROR_BACKOFF);
            self.log_warning(&Failure::from(error));
        }
    }

    /// Ends the running hook and starts no other. They stay in the ledger.
    pub fn cancel_hooks(&mut self) {
        self.is_cancelled = true;
        if let Some(orphan) = &mut self.orphan {
            orphan.monitor.expire(&ProcessTable::new());
        }
        if let Some(hook) = &mut self.running {
            hook.session
                .terminate(TerminationReason::Cancelled, &ProcessTable::new());
        }
    }

    /// Returns how many hooks are running or will run. The job does not exit before this is 0.
    /// Hooks that cannot be started at present are not counted; they stay in the ledger.
    pub fn count_pending(&self) -> usize {
        let running_count = usize::from(self.running.is_some() || self.orphan.is_some());
        if self.is_cancelled || self.backoff_until.is_some() {
            return running_count;
        }
        self.stored_count.unwrap_or(1).max(running_count)
    }

    /// Returns why the last hook of either kind failed, until one of that kind succeeds.
    pub fn get_warning(&self) -> Option<&Failure> {
        self.warnings.last().map(|(_, failure)| failure)
    }

    fn has_unstarted_hooks(&self) -> bool {
        !self.is_cancelled && self.stored_count != Some(0)
    }

    fn finish_hook(&mut self, hook: RunningHook) {
        let end = hook.session.finish(&self.log);
        self.background_outputs.add_output(end.output);
        // A shutdown may have signalled the hook together with the poller, so it gets a second run.
        let is_repeated =
            end.has_shutdown_status && self.repeated_id.replace(hook.id) != Some(hook.id);
        if is_repeated || end.result.outcome == Outcome::Interrupted {
            return;
        }
        self.finished_id = Some(hook.id);
        match end.result.outcome {
            Outcome::Success => self.warnings.retain(|(kind, _)| *kind != hook.kind),
            _ => self.record_failure(hook.kind, end.result.reason),
        }
    }

    /// Deletes the finished hook, and starts the next.
    fn advance_queue(&mut self) -> Result<()> {
        if let Some(id) = self.finished_id {
            self.ledger
                .delete_hook(id)
                .context("cannot record the end of a hook")?;
            self.finished_id = None;
            self.repeated_id = None;
            self.stored_count = self.stored_count.map(|count| count.saturating_sub(1));
            if self.stored_count == Some(0) {
                self.store_process(None);
            }
        }
        if self.stored_count.is_none() {
            let count = self.ledger.count_hooks(self.job_id).context(READ_ERROR)?;
            if count > 0 {
                self.orphan = self.find_orphan().context(READ_ERROR)?.map(Box::new);
            }
            self.stored_count = Some(count);
        }
        if self.orphan.is_some() || !self.has_unstarted_hooks() {
            return Ok(());
        }
        match self.ledger.get_next_hook(self.job_id).context(READ_ERROR)? {
            Some((id, hook)) => self.start_hook(id, &hook),
            None => self.stored_count = Some(0),
        }
        Ok(())
    }

    /// Returns the hook of an earlier poller, if its shell is still running.
    fn find_orphan(&self) -> Result<Option<OrphanedHook>> {
        let stored = self.ledger.get_state(self.job_id, &[PROCESS_KEY])?.pop();
        let parse_identity = |json: String| serde_json::from_str::<ProcessIdentity>(&json).ok();
        let Some(leader) = stored.flatten().and_then(parse_identity) else {
            return Ok(None);
        };
        let process = ProcessInfo::read(leader.pid)?;
        if !is_from_this_boot(&leader)
            || process.is_none_or(|process| process.started_at_ms > leader.alive_at)
        {
            return Ok(None);
        }
        self.log_warning(&Failure::new(format!(
            "waiting for a hook of the previous poller to end (pid {})",
            leader.pid
        )));
        Ok(Some(OrphanedHook {
            monitor: TreeMonitor::start_awaiting(ProcessTree {
                leaders: vec![leader],
                directories: Vec::new(),
                lineage: Lineage::Orphaned(RunMarker::new(&[])),
            }),
            deadline: Some(Deadline::from_timeout(HOOK_TIMEOUT)),
        }))
    }

    /// Sets or deletes `PROCESS_KEY`. An error is ignored, because the hook may be the alert about
    /// a full state disk.
    fn store_process(&self, identity: Option<ProcessIdentity>) {
        let json = identity.and_then(|identity| serde_json::to_string(&identity).ok());
        let changes = Changes {
            state: [(PROCESS_KEY.to_vec(), json)].into(),
            ..Changes::default()
        };
        let _ = self.ledger.commit(self.job_id, &changes);
    }

    fn start_hook(&mut self, id: HookId, hook: &Hook) {
        let kind = hook.kind;
        // The script may have been removed from the config since the hook was stored.
        let Some(script) = get_script(&self.job, kind) else {
            self.finished_id = Some(id);
            return;
        };
        let store_identity = |identity| self.store_process(Some(identity));
        match spawn_hook(&self.job, script, hook, store_identity) {
            Ok(mut session) => {
                session.deadline = Some(Deadline::from_timeout(HOOK_TIMEOUT));
                self.running = Some(Box::new(RunningHook { id, kind, session }));
            }
            Err(error) => {
                match error.kind() {
                    ErrorKind::ArgumentListTooLong | ErrorKind::InvalidInput => {
                        self.finished_id = Some(id);
                    }
                    _ => self.backoff_until = Some(BootInstant::now() + ERROR_BACKOFF),
                }
                let reason = Failure::new(format_os_error(&error));
                if self.get_warning() != Some(&describe_failure(kind, reason.clone())) {
                    self.record_failure(kind, reason);
                }
            }
        }
    }

    fn record_failure(&mut self, kind: HookKind, reason: Failure) {
        let failure = describe_failure(kind, reason);
        self.log_warning(&failure);
        self.warnings.retain(|(other_kind, _)| *other_kind != kind);
        self.warnings.push((kind, failure));
    }

    fn log_warning(&self, failure: &Failure) {
        self.log.line(
            Level::Warning,
            format_args!("[{}] {failure}", self.job.name),
        );
    }
}

fn describe_failure(kind: HookKind, reason: Failure) -> Failure {
    Failure {
        summary: format!(
            "the {} script failed: {}",
            get_option_name(kind),
            reason.summary
        ),
        detail: reason.detail,
    }
}
