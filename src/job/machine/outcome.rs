//! From the end of a run to items that have succeeded, have failed, or are due again.

use super::JobMachine;
use crate::executor::ExecutorEvent;
use crate::job::admission::JobErrorKind;
use crate::job::finalize_queue::PendingRun;
use crate::job::policy::Transition;
use crate::job::protocol::{Effect, FinalizeLane, Notification};
use crate::job::run_table::{Run, RunOrigin};
use crate::job::scheduler::Stage;
use crate::model::{CacheEpoch, Failure, ItemState, Outcome, RunId, RunRecord, RunResult, Seq};
use crate::util::clock::Clocks;

impl JobMachine {
    pub(super) fn handle_executor_event(
        &mut self,
        event: ExecutorEvent,
        epoch: CacheEpoch,
        now: Clocks,
    ) {
        match event {
            ExecutorEvent::Submitted { run, handle } => {
                self.update_run(run, now, |record| record.handle = Some(handle));
            }
            ExecutorEvent::Dequeued { run } => {
                self.update_run(run, now, |record| record.started_at = now.wall);
            }
            ExecutorEvent::WorkersChanged(workers) => {
                self.update_record(now, |record| record.workers = workers);
                self.commit_buffer.set_urgent();
            }
            ExecutorEvent::Progress { run, reason } => self.set_progress(run, reason, now),
            ExecutorEvent::Ended { run, result } => self.end_run(run, result, Some(epoch), now),
            // Its items stay `Reattached` or `Active`, and are left as the ledger has them.
            ExecutorEvent::Detached { run } => _ = self.runs.remove_run(run),
            ExecutorEvent::Error(error) => {
                self.update_error(JobErrorKind::Executor, error.map_or(Ok(()), Err), now);
            }
        }
    }

    fn update_run(&mut self, id: RunId, now: Clocks, update: impl FnOnce(&mut RunRecord)) {
        if let Some(run) = self.runs.get_run_mut(id) {
            update(&mut run.record);
            self.commit_buffer.put_run(run.record.clone(), now.boot);
        }
    }

    fn set_progress(&mut self, id: RunId, reason: Failure, now: Clocks) {
        let Some(run) = self.runs.get_run_mut(id) else {
            return;
        };
        for seq in run.iter_items() {
            self.scheduler.get_entry_mut(seq).item.reason = Some(reason.clone());
            self.commit_buffer.mark_item(seq, now.boot);
        }
    }

    /// Records the result of a run, and queues its items for the store. `epoch` is that of the
    /// command's writes, and `None` if no command ran.
    pub(super) fn end_run(
        &mut self,
        id: RunId,
        mut result: RunResult,
        epoch: Option<CacheEpoch>,
        now: Clocks,
    ) {
        let Some(mut run) = self.runs.remove_run(id) else {
            return;
        };
        if result.outcome == Outcome::Crashed && run.record.is_crash_exempt {
            result.outcome = Outcome::Interrupted;
        }
        let items: Vec<Seq> = run.iter_items().collect();
        let outcome = self.update_breaker(&run, &result, now);
        self.report_result(&run, &result, outcome, epoch.is_some(), now);
        for &seq in &items {
            let entry = self.scheduler.get_entry_mut(seq);
            entry.last_duration = Some(result.duration);
            entry.max_batch_size = match outcome {
                // The exit status does not identify the failing item, so bisect.
                Outcome::Failure | Outcome::Timeout | Outcome::Rejected => items.len().div_ceil(2),
                Outcome::Crashed => 1,
                Outcome::Success | Outcome::Deferred | Outcome::Interrupted => entry.max_batch_size,
            };
            let counters = &mut entry.item.counters;
            let transition = self.policy.apply_outcome(counters, outcome, items.len());
            entry.item.reason = match outcome {
                Outcome::Success => None,
                Outcome::Crashed => Some(Failure::new(format!(
                    "the poller died while it ran ({} time(s))",
                    counters.crash_count
                ))),
                _ => Some(result.reason.clone()),
            };
            if transition == Transition::Succeed {
                entry.item.state = ItemState::Succeeded {
                    run: id,
                    unsynced: epoch,
                };
            }
            self.apply_transition(seq, transition, now);
        }
        let lane = match outcome {
            Outcome::Success => FinalizeLane::Grouped,
            _ => FinalizeLane::Reset,
        };
        let has_survivors = result.has_survivors;
        self.finalize_queue.push_run(
            lane,
            PendingRun {
                items,
                has_survivors,
            },
        );
        self.effects_after_commit.push(Effect::ReleaseRun(id));
        self.admit_unrecorded_followers(now);
        run.record.result = Some(result);
        self.commit_buffer.put_run(run.record, now.boot);
    }

    /// Returns the outcome that counts for the items: during an outage, a failure costs nothing.
    fn update_breaker(&mut self, run: &Run, result: &RunResult, now: Clocks) -> Outcome {
        let breaker = &mut self.admission.breaker;
        match result.outcome {
            Outcome::Success => self.end_outage(now),
            Outcome::Failure | Outcome::Timeout | Outcome::Deferred => {
                let is_outage = breaker.get_outage().is_some();
                if run.origin == RunOrigin::Probe && is_outage {
                    breaker.record_failed_probe(run.record.items[0].0, now.boot);
                    self.set_error(JobErrorKind::Outage, self.describe_outage(result), now);
                }
                if run.origin == RunOrigin::Probe || is_outage {
                    return Outcome::Interrupted;
                }
                // A failed batch may have only one bad item.
                if run.record.items.len() == 1 || result.outcome == Outcome::Deferred {
                    for seq in run.iter_items() {
                        self.admission.breaker.record_failure(seq);
                    }
                }
            }
            Outcome::Rejected | Outcome::Interrupted | Outcome::Crashed => {}
        }
        result.outcome
    }

    fn describe_outage(&self, result: &RunResult) -> Failure {
        Failure {
            summary: format!(
                "outage: at least {} different items failed in a row, so one at a time runs as a \
                 probe, at no cost in attempts, until one succeeds (`poll wake` probes now); last \
                 probe: {}",
                self.policy.failure_threshold, result.reason.summary
            ),
            detail: result.reason.detail.clone(),
        }
    }

    fn end_outage(&mut self, now: Clocks) {
        let was_outage = self.admission.breaker.get_outage().is_some();
        for seq in self.admission.breaker.record_success() {
            if !self.scheduler.contains_item(seq) {
                self.admission.breaker.remove_item(seq);
            } else if was_outage {
                self.scheduler.cancel_retry_delay(seq);
            }
        }
        self.clear_error(JobErrorKind::Outage);
        self.update_record(now, |record| record.has_outage_alert = false);
    }

    /// Updates the statistics, and logs what no item's own line will say.
    fn report_result(
        &mut self,
        run: &Run,
        result: &RunResult,
        outcome: Outcome,
        has_run: bool,
        now: Clocks,
    ) {
        let (seq, size) = (run.record.items[0].0, run.record.items.len());
        if has_run && !matches!(result.outcome, Outcome::Crashed | Outcome::Interrupted) {
            self.statistics.count_duration(result.duration);
        }
        let has_failed = matches!(
            result.outcome,
            Outcome::Failure | Outcome::Timeout | Outcome::Rejected
        );
        if has_failed && size > 1 {
            let reason = result.reason.clone();
            self.notify(Notification::BatchFailed { size, reason });
        } else if has_failed {
            self.count_failure(seq, &result.reason, now);
        }
        if outcome == Outcome::Interrupted && size == 1 && has_run && run.is_own() {
            self.notify(Notification::ItemRequeued {
                title: self.scheduler.get_item(seq).format_title(),
                reason: result.reason.clone(),
            });
        }
    }

    /// Ends the attempt of an item that the store could not prepare.
    pub(super) fn end_without_run(
        &mut self,
        seq: Seq,
        outcome: Outcome,
        mut reason: Failure,
        now: Clocks,
    ) {
        let item = &mut self.scheduler.get_entry_mut(seq).item;
        if outcome == Outcome::Rejected
            && let Some(previous) = item.reason.take()
        {
            reason.summary = format!("{} (before that: {})", reason.summary, previous.summary);
            reason.detail = reason.detail.or(previous.detail);
        }
        item.reason = Some(reason.clone());
        let transition = self.policy.apply_outcome(&mut item.counters, outcome, 1);
        self.count_failure(seq, &reason, now);
        self.apply_transition(seq, transition, now);
        if transition == Transition::Fail {
            self.finalize_without_run(vec![seq], now);
        } else {
            self.enqueue_item(seq, now);
        }
    }

    /// Sets the state that follows from `transition`, unless that is `Succeeded`.
    fn apply_transition(&mut self, seq: Seq, transition: Transition, now: Clocks) {
        self.scheduler.set_stage(seq, Stage::Finalizing);
        self.commit_buffer.mark_item(seq, now.boot);
        let entry = self.scheduler.get_entry_mut(seq);
        match transition {
            Transition::Succeed => {}
            Transition::Fail => entry.item.state = ItemState::Failing,
            Transition::Requeue => entry.item.state = ItemState::Waiting,
            Transition::RetryAfter(delay) => {
                let retry_at = now.to_timestamp(now.boot + delay);
                entry.item.state = ItemState::Retrying { retry_at, delay };
                let notification = Notification::ItemChanged {
                    item: Box::new(entry.item.clone()),
                    duration: entry.last_duration,
                };
                self.notify(notification);
            }
        }
    }
}
