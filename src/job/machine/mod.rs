//! A job's state machine. It does no I/O and reads no clock: the driver reports events, and
//! carries out the effects that `next_effect` returns.
//!
//! An item goes through: take, prepare, commit the start, submit, commit the outcome, finalize,
//! commit the end. Each step follows only once the one before it would survive SIGKILL, and each
//! can be repeated.

mod cycle;
mod finalize;
mod intake;
mod outcome;
mod start;
mod status;
#[cfg(test)]
mod tests;

pub use intake::PAGE_SIZE;
pub use status::Audience;

use super::admission::{AdmissionControl, ErrorChange, JobErrorKind};
use super::commit_buffer::CommitBuffer;
use super::finalize_queue::FinalizeQueue;
use super::policy::Policy;
use super::protocol::{Effect, JobEvent, Notification, RequestId, StopMode, StoredState};
use super::run_table::RunTable;
use super::scan_planner::ScanPlanner;
use super::schedule::Schedule;
use super::scheduler::Scheduler;
use super::storage_monitor::StorageMonitor;
use crate::model::{Changes, Failure, Hook, HookKind, JobRecord, JobUpdate, Outcome, RunResult};
use crate::util::clock::{BootInstant, Clocks};
use intake::Intake;
use start::PendingStart;
use status::Statistics;
use std::collections::VecDeque;

pub struct JobMachine {
    policy: Policy,
    /// `None` while the job takes new work.
    stop_mode: Option<StopMode>,
    record: JobRecord,
    scheduler: Scheduler,
    admission: AdmissionControl,
    intake: Intake,
    /// The run that the store is preparing.
    pending_start: Option<PendingStart>,
    runs: RunTable,
    finalize_queue: FinalizeQueue,
    commit_buffer: CommitBuffer,
    scan_planner: ScanPlanner,
    storage_monitor: StorageMonitor,
    statistics: Statistics,
    /// The `wake` requests that the end of the cycle answers.
    cycle_requests: Vec<RequestId>,
    /// Effects that precede all others.
    urgent_effects: VecDeque<Effect>,
    /// Effects that follow all others, and so any urgent commit.
    deferred_effects: VecDeque<Effect>,
    /// Effects that need the next commit to succeed.
    effects_after_commit: Vec<Effect>,
}

impl JobMachine {
    pub fn new(policy: Policy, schedule: Schedule, stored: StoredState, now: Clocks) -> Self {
        let mut machine = Self {
            policy,
            stop_mode: None,
            scheduler: Scheduler::new(&policy),
            admission: AdmissionControl::new(&policy, &stored.job_record, now),
            intake: Intake::new(stored.job_record.workers.clone()),
            pending_start: None,
            runs: RunTable::default(),
            finalize_queue: FinalizeQueue::default(),
            commit_buffer: CommitBuffer::default(),
            scan_planner: ScanPlanner::new(&policy, schedule, stored.scan_record),
            storage_monitor: StorageMonitor::new(now.boot),
            statistics: Statistics::default(),
            record: stored.job_record,
            cycle_requests: Vec::new(),
            urgent_effects: VecDeque::new(),
            deferred_effects: VecDeque::new(),
            effects_after_commit: Vec::new(),
        };
        if let Some(record) = machine.scan_planner.update_schedule_record() {
            machine.commit_buffer.edit_changes(now.boot).scan_record = Some(record);
        }
        machine.restore_items(stored.items, stored.runs, now);
        machine.apply_summary(stored.backlog, now);
        machine
    }

    pub fn handle_event(&mut self, event: JobEvent, now: Clocks) {
        match event {
            JobEvent::Wake {
                request,
                forces_tick,
            } => self.handle_wake(request, forces_tick, now),
            JobEvent::Stop(mode) => self.begin_stop(mode, now),
            JobEvent::Updated(update) => self.handle_update(update, now),
            JobEvent::Committed => self.handle_commit(now),
            JobEvent::CommitFailed(changes, error) => {
                self.handle_failed_commit(*changes, error, now)
            }
            JobEvent::PageLoaded(request, result) => {
                if let Some(items) = self.update_error(JobErrorKind::LedgerRead, result, now) {
                    self.apply_page(request, items, now);
                }
            }
            JobEvent::SummaryLoaded(result) => {
                if let Some(summary) = self.update_error(JobErrorKind::LedgerRead, result, now) {
                    self.apply_summary(summary, now);
                }
            }
            JobEvent::ScanEnded(report) => self.handle_scan_report(report, now),
            JobEvent::SourceChanged(status) => self.handle_source_status(status, now),
            JobEvent::StoreChanged {
                may_block,
                needs_recovery,
            } => {
                self.storage_monitor.may_block = may_block;
                self.intake.set_needs_recovery(needs_recovery);
            }
            JobEvent::Taken(items, state) => self.handle_taken_items(items, state, now),
            JobEvent::StorageChecked(result) => self.handle_storage_check(result, now),
            JobEvent::ClaimsRecovered(result) => self.handle_recovered_claims(result, now),
            JobEvent::Prepared {
                run,
                items,
                state,
                result,
            } => {
                self.commit_buffer.put_state(state, now.boot);
                self.handle_preparation(run, items, result, now);
            }
            JobEvent::Submitted(run, result) => self.handle_submission(run, result, now),
            JobEvent::Executor(event, epoch) => self.handle_executor_event(event, epoch, now),
            JobEvent::Finalized {
                lane,
                requests,
                state,
                results,
            } => {
                self.commit_buffer.put_state(state, now.boot);
                self.handle_finalization(lane, requests, results, now);
            }
            JobEvent::ClaimsReleased(results, state) => {
                self.commit_buffer.put_state(state, now.boot);
                self.handle_released_claims(results, now);
            }
            JobEvent::HooksPending(count) => self.admission.pending_hook_count = count,
        }
    }

    /// Returns what to do next, or `None` until an event or `get_deadline`. What delays the next
    /// command comes first.
    pub fn next_effect(&mut self, now: Clocks) -> Option<Effect> {
        self.scheduler.expire_delays(now.boot);
        self.finalize_queue.expire_delays(now.boot);
        self.check_idle_time(now);
        let steps = [
            Self::take_urgent_effect,
            Self::plan_submission,
            Self::plan_intake,
            Self::plan_start,
            Self::plan_due_commit,
            Self::plan_finalization,
            Self::plan_claim_release,
            Self::plan_storage_check,
            Self::plan_scan,
            Self::plan_claim_ahead,
            Self::plan_idle_commit,
            Self::plan_cycle_end,
        ];
        for step in steps {
            if let Some(effect) = step(self, now) {
                return Some(effect);
            }
        }
        self.deferred_effects.pop_front()
    }

    /// Returns when `next_effect` has work without any event. Valid after it returned `None`.
    pub fn get_deadline(&self, now: Clocks) -> Option<BootInstant> {
        let backoff_end = self.admission.get_backoff_end(now.boot);
        let commit_at = self.commit_buffer.get_deadline();
        let deadlines = [
            backoff_end,
            commit_at.filter(|_| self.can_commit(now)),
            self.scheduler.get_deadline(),
            self.finalize_queue.get_deadline(),
            self.finalize_queue.get_group_deadline(),
            self.storage_monitor.get_deadline(self.has_storage_error()),
            self.get_start_deadline(now),
            self.get_scan_deadline(now),
            self.get_idle_deadline(now),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Returns true if an item is being taken, prepared, run, finalized or put back.
    pub fn has_active_items(&self) -> bool {
        self.runs.count_runs() > 0 || self.has_store_operations()
    }

    /// Returns true if the driver may poll for events before `next_effect` has returned `None`: no
    /// run is between preparation and submission, and the handle of each is committed.
    pub fn can_yield(&self) -> bool {
        !self.runs.has_unsubmitted_runs() && !self.commit_buffer.is_urgent()
    }

    /// Returns true if a run that this machine started has not ended.
    pub fn has_own_runs(&self) -> bool {
        self.runs.has_own_runs()
    }

    /// Returns true once a job that was stopped, or has run its one cycle, has nothing left to do.
    /// Valid after `next_effect` returned `None`.
    pub fn is_finished(&self) -> bool {
        self.stop_mode.is_some()
            && !self.has_active_items()
            && self.scan_planner.get_scan_start().is_none()
    }

    /// Returns true if the job will claim nothing more, and the ledger has all of its claims.
    pub fn has_committed_claims(&self) -> bool {
        self.stop_mode.is_some() && !self.intake.is_busy() && self.commit_buffer.is_empty()
    }

    /// Returns the changes that must be committed before the ledger applies a `JobUpdate`.
    pub fn flush_changes(&mut self) -> Option<Box<Changes>> {
        if self.commit_buffer.is_empty() {
            return None;
        }
        Some(self.commit_buffer.take_changes(&self.scheduler))
    }

    fn has_store_operations(&self) -> bool {
        self.pending_start.is_some()
            || self.intake.is_busy()
            || self.finalize_queue.has_committed_work()
    }

    fn take_urgent_effect(&mut self, _now: Clocks) -> Option<Effect> {
        self.urgent_effects.pop_front()
    }

    fn can_commit(&self, now: Clocks) -> bool {
        !self.admission.has_error(JobErrorKind::LedgerWrite)
            || self.admission.get_backoff_end(now.boot).is_none()
    }

    fn plan_commit(&mut self, now: Clocks) -> Option<Effect> {
        if !self.can_commit(now) {
            return None;
        }
        self.flush_changes().map(Effect::Commit)
    }

    fn plan_due_commit(&mut self, now: Clocks) -> Option<Effect> {
        if self.commit_buffer.get_deadline()? > now.boot {
            return None;
        }
        self.plan_commit(now)
    }

    /// With no command running, no later commit is near enough to wait for.
    fn plan_idle_commit(&mut self, now: Clocks) -> Option<Effect> {
        if self.runs.has_own_runs() && self.stop_mode.is_none() {
            return None;
        }
        self.plan_commit(now)
    }

    /// Returns `effect`, which reads the ledger, or else the commit that must precede it.
    fn plan_after_commit(&mut self, effect: Effect, now: Clocks) -> Option<Effect> {
        if self.commit_buffer.is_empty() {
            return Some(effect);
        }
        self.plan_commit(now)
    }

    fn handle_commit(&mut self, now: Clocks) {
        self.clear_error(JobErrorKind::LedgerWrite);
        self.runs.mark_committed();
        self.finalize_queue.mark_committed(now.boot);
        self.deferred_effects
            .extend(self.effects_after_commit.drain(..));
    }

    fn handle_failed_commit(&mut self, changes: Changes, error: Failure, now: Clocks) {
        self.commit_buffer
            .restore_changes(changes, &self.scheduler, now.boot);
        for run in self.runs.take_uncommitted() {
            self.abort_run(run, error.clone(), now);
        }
        self.set_error(JobErrorKind::LedgerWrite, error, now);
    }

    /// Ends a run that was never submitted.
    fn abort_run(&mut self, run: crate::model::RunId, reason: Failure, now: Clocks) {
        self.end_run(run, RunResult::new(Outcome::Interrupted, reason), None, now);
    }

    fn handle_update(&mut self, update: JobUpdate, now: Clocks) {
        match update {
            JobUpdate::Pause | JobUpdate::Resume => {
                self.record.is_paused = update == JobUpdate::Pause;
                self.admission.is_paused = self.record.is_paused;
                if !self.record.is_paused {
                    self.cancel_backoffs();
                    self.scan_planner.repeat_failed_scan();
                    self.scan_planner.skip_missed_times(now);
                }
            }
            JobUpdate::Retry(items) => {
                for seq in items {
                    self.scheduler.cancel_retry_delay(seq);
                }
                self.admission.cancel_backoff();
                self.intake.invalidate_summary();
            }
            JobUpdate::Dismiss(_) | JobUpdate::Rerun(_) => self.intake.invalidate_summary(),
        }
    }

    /// Repeats every failed operation of the job now.
    fn cancel_backoffs(&mut self) {
        self.admission.cancel_backoff();
        self.storage_monitor.cancel_delay();
        self.finalize_queue.expire_delays(BootInstant::MAX);
    }

    /// Changes the job's record, and stores it if it differs.
    fn update_record(&mut self, now: Clocks, update: impl FnOnce(&mut JobRecord)) {
        let previous = self.record.clone();
        update(&mut self.record);
        if self.record != previous {
            self.commit_buffer.edit_changes(now.boot).job_record = Some(self.record.clone());
        }
    }

    fn notify(&mut self, notification: Notification) {
        self.deferred_effects
            .push_back(Effect::Notify(notification));
    }

    /// Sets or clears the error of `kind`, and returns the value of a result that is `Ok`.
    fn update_error<T>(
        &mut self,
        kind: JobErrorKind,
        result: Result<T, Failure>,
        now: Clocks,
    ) -> Option<T> {
        match result {
            Ok(value) => {
                self.clear_error(kind);
                Some(value)
            }
            Err(error) => {
                self.set_error(kind, error, now);
                None
            }
        }
    }

    /// Counts an error. Only a change is logged, and only a beginning runs `--on-failure`.
    fn set_error(&mut self, kind: JobErrorKind, error: Failure, now: Clocks) {
        let change = self.admission.set_error(kind, error.clone(), now.boot);
        self.statistics.count_error(change == ErrorChange::Repeated);
        if change == ErrorChange::Repeated {
            return;
        }
        // These two outlast a poller, so their alerts are remembered.
        let mut has_alert = change != ErrorChange::New;
        self.update_record(now, |record| match kind {
            JobErrorKind::Outage => {
                has_alert = std::mem::replace(&mut record.has_outage_alert, true)
            }
            JobErrorKind::Idle => has_alert = std::mem::replace(&mut record.has_idle_alert, true),
            _ => {}
        });
        if !has_alert && self.policy.has_failure_hook {
            self.commit_buffer.edit_changes(now.boot).hooks.push(Hook {
                kind: HookKind::Failure,
                error: Some(error.to_string()),
                item: None,
            });
        }
        self.statistics.set_last_error(None, &error, now.wall);
        self.notify(Notification::ErrorChanged(error));
    }

    fn clear_error(&mut self, kind: JobErrorKind) {
        if let Some(error) = self.admission.clear_error(kind) {
            self.notify(Notification::ErrorCleared(error));
        }
    }
}
