//! From a free slot to a submitted run.

use super::JobMachine;
use crate::job::admission::{Admission, JobErrorKind};
use crate::job::breaker::ProbeTarget;
use crate::job::protocol::{Effect, PageRequest};
use crate::job::run_table::{Run, RunOrigin};
use crate::job::scheduler::Stage;
use crate::model::{
    AttemptCounters, Failure, Item, ItemEvent, ItemState, Outcome, RunId, RunRecord, Seq,
};
use crate::source::TakeOrder;
use crate::store::Preparation;
use crate::util::clock::{BootInstant, Clocks};
use std::time::Duration;

/// The most starts in one commit, so that exits and a stop are noticed between groups.
const MAX_STARTS_PER_COMMIT: usize = 16;
/// An item runs alone after this many crashes, so that it cannot take others with it.
const ISOLATION_CRASH_COUNT: u32 = 2;
/// Items are claimed ahead only while runs are shorter than this, when the claim's cost matters.
const CLAIM_AHEAD_DURATION: Duration = Duration::from_millis(100);
/// Runs that are shorter than this have their claims and their finalization done in groups.
const STREAMING_DURATION: Duration = Duration::from_millis(10);
/// While runs are that short, this many items are claimed whenever fewer than half are left.
const CLAIM_GROUP_SIZE: usize = 32;

/// A run that the store is preparing.
pub struct PendingStart {
    pub item_count: usize,
    origin: RunOrigin,
    is_exclusive: bool,
}

impl JobMachine {
    fn has_free_slot(&self) -> bool {
        let occupied_count = self.runs.count_runs() + self.finalize_queue.count_resets();
        occupied_count < self.policy.parallel && !self.runs.has_exclusive_run()
    }

    pub(super) fn check_admission(&self, now: Clocks) -> Admission {
        if self.stop_mode.is_some() {
            return Admission::Blocked;
        }
        let finalizing_count = self.finalize_queue.count_pending_items();
        self.admission.check_admission(finalizing_count, now.boot)
    }

    /// Returns true if an item could start, given admission and a slot.
    pub(super) fn has_startable_items(&self) -> bool {
        let has_candidates = self.intake.source.ready_count > 0;
        self.scheduler.get_next_item().is_some()
            || (has_candidates && self.scheduler.get_barrier().is_none())
            || (self.admission.breaker.get_outage().is_some() && self.scheduler.count_delayed() > 0)
    }

    pub(super) fn get_start_deadline(&self, now: Clocks) -> Option<BootInstant> {
        match self.check_admission(now) {
            Admission::Throttled(at) | Admission::Backoff(at) if self.has_startable_items() => {
                Some(at)
            }
            _ => None,
        }
    }

    pub(super) fn plan_start(&mut self, now: Clocks) -> Option<Effect> {
        // The rate limit counts from the last submission.
        let max_start_count = match self.policy.min_start_interval {
            Some(_) => 1,
            None => MAX_STARTS_PER_COMMIT,
        };
        if !self.has_free_slot()
            || self.pending_start.is_some()
            || self.runs.count_uncommitted() >= max_start_count
            || self.commit_buffer.is_full()
            || !self.intake.is_current()
            || self.needs_page()
            || (self.policy.is_ordered && !self.intake.unrecorded_followers.is_empty())
        {
            return None;
        }
        match self.check_admission(now) {
            Admission::Allow => self.plan_batch(),
            Admission::Probe(target) if !self.runs.has_probe() && !self.intake.is_taking() => {
                self.plan_probe(target, now)
            }
            _ => None,
        }
    }

    fn plan_batch(&mut self) -> Option<Effect> {
        let missing_count = self.scheduler.count_missing_items(Seq::MAX);
        if let Some(effect) = self.plan_take(missing_count, TakeOrder::Oldest) {
            return Some(effect);
        }
        if missing_count > 0 && self.intake.is_taking() {
            return None;
        }
        let batch = self.scheduler.select_batch();
        self.plan_preparation(batch, RunOrigin::Started)
    }

    fn plan_probe(&mut self, target: ProbeTarget, now: Clocks) -> Option<Effect> {
        // Each candidate, and whether it has never run.
        let candidates: Vec<(bool, Seq)> = self
            .scheduler
            .iter_probe_candidates()
            .map(|item| (item.reason.is_none(), item.seq))
            .collect();
        let oldest_new = candidates.iter().find(|(is_new, _)| *is_new);
        let &(_, seq) = match target {
            ProbeTarget::Unloaded => return self.plan_newest_intake(now),
            ProbeTarget::Newest if let Some(candidate) = candidates.iter().max() => candidate,
            // A pause has put back the claim that was taken for this probe.
            ProbeTarget::Newest => return self.plan_take(1, TakeOrder::Newest),
            ProbeTarget::After(_) if let Some(candidate) = oldest_new => candidate,
            ProbeTarget::After(_) if let Some(cursor) = self.intake.cursor => {
                return self.plan_after_commit(Effect::LoadPage(PageRequest::After(cursor)), now);
            }
            ProbeTarget::After(_) if self.intake.source.ready_count > 0 => {
                return self.plan_take(1, TakeOrder::Oldest);
            }
            ProbeTarget::After(last) => {
                let next = candidates.iter().find(|(_, seq)| *seq > last);
                next.or(candidates.first())?
            }
        };
        let effect = self.plan_preparation(vec![seq], RunOrigin::Probe)?;
        self.admission.breaker.set_target(ProbeTarget::After(seq));
        Some(effect)
    }

    /// Brings the newest item into the scheduler, and then probes with it.
    fn plan_newest_intake(&mut self, now: Clocks) -> Option<Effect> {
        // After a restart, the first scan shows what is newest.
        let is_scan_due = self.get_scan_deadline(now).is_some_and(|at| at <= now.boot);
        if self.scan_planner.is_first_scan_pending(is_scan_due) {
            return None;
        }
        let effect = if self.intake.cursor.is_some() {
            self.plan_after_commit(Effect::LoadPage(PageRequest::Newest), now)?
        } else if self.intake.source.ready_count > 0 {
            self.plan_take(1, TakeOrder::Newest)?
        } else {
            return self.plan_probe(ProbeTarget::Newest, now);
        };
        if !matches!(effect, Effect::Commit(_)) {
            self.admission.breaker.set_target(ProbeTarget::Newest);
        }
        Some(effect)
    }

    fn plan_preparation(&mut self, batch: Vec<Seq>, origin: RunOrigin) -> Option<Effect> {
        let crash_count = self
            .scheduler
            .get_item(*batch.first()?)
            .counters
            .crash_count;
        let is_exclusive = crash_count >= ISOLATION_CRASH_COUNT;
        if is_exclusive && self.runs.count_runs() > 0 {
            return None;
        }
        let mut items = Vec::with_capacity(batch.len());
        for seq in batch {
            self.scheduler.set_stage(seq, Stage::Active);
            self.intake.releasable_claims.remove(&seq);
            items.push(self.scheduler.get_item(seq).clone());
        }
        self.pending_start = Some(PendingStart {
            item_count: items.len(),
            origin,
            is_exclusive,
        });
        Some(Effect::Prepare {
            items,
            checks_program: self.admission.has_error(JobErrorKind::Launch),
        })
    }

    /// Returns true while very short runs follow each other without a gap.
    pub(super) fn is_streaming(&self) -> bool {
        let duration = self.statistics.last_run_duration;
        duration.is_some_and(|duration| duration < STREAMING_DURATION)
            && self.runs.has_own_runs()
            && self.stop_mode.is_none()
            && self.has_startable_items()
    }

    /// While short commands run, claims the items of the next runs.
    pub(super) fn plan_claim_ahead(&mut self, now: Clocks) -> Option<Effect> {
        let is_worthwhile =
            self.statistics.last_run_duration? < CLAIM_AHEAD_DURATION && self.runs.has_own_runs();
        let is_allowed = self.intake.cursor.is_none()
            && self.intake.is_current()
            && self.check_admission(now) == Admission::Allow;
        let run_size = self.policy.batch_size;
        let run_count = match self.is_streaming() {
            true => CLAIM_GROUP_SIZE.div_ceil(run_size),
            false => 1,
        };
        let is_low = self.scheduler.count_runnable() * 2 < run_size * run_count;
        (is_worthwhile && is_allowed && is_low && self.begin_take()).then_some(Effect::TakeAhead {
            run_size,
            run_count,
        })
    }

    pub(super) fn handle_preparation(
        &mut self,
        id: RunId,
        items: Vec<Item>,
        result: Result<Vec<Preparation>, (JobErrorKind, Failure)>,
        now: Clocks,
    ) {
        let Some(pending) = self.pending_start.take() else {
            return;
        };
        let batch: Vec<Seq> = items.iter().map(|item| item.seq).collect();
        for item in items {
            self.replace_item(item, now);
        }
        let preparations = match result {
            Ok(preparations) => preparations,
            Err((kind, error)) => {
                for seq in batch {
                    self.enqueue_item(seq, now);
                }
                return self.set_error(kind, error, now);
            }
        };
        self.statistics.begin_cycle();
        let mut attempts = Vec::with_capacity(batch.len());
        for (seq, preparation) in batch.into_iter().zip(preparations) {
            match preparation {
                Preparation::Ready => attempts.push((seq, self.mark_running(seq, id, now))),
                Preparation::Lost(reason) => {
                    self.end_without_run(seq, Outcome::Rejected, reason, now)
                }
                Preparation::Error(reason) => {
                    self.end_without_run(seq, Outcome::Deferred, reason, now)
                }
                Preparation::Obsolete(reason) => self.skip_item(seq, reason, now),
                Preparation::AlreadyDone => self.complete_item(seq, now),
            }
        }
        if attempts.is_empty() {
            return;
        }
        if self.policy.min_start_interval.is_some() {
            self.update_record(now, |record| record.last_start_at = Some(now.wall));
        }
        let record = RunRecord {
            id,
            items: attempts,
            started_at: now.wall,
            handle: None,
            is_crash_exempt: false,
            result: None,
        };
        self.commit_buffer.put_run(record.clone(), now.boot);
        self.runs.insert_run(Run {
            record,
            origin: pending.origin,
            started: now.boot,
            is_exclusive: pending.is_exclusive,
        });
    }

    /// Returns the item's `POLL_ATTEMPT`.
    fn mark_running(&mut self, seq: Seq, run: RunId, now: Clocks) -> u32 {
        self.commit_buffer.mark_item(seq, now.boot);
        let item = &mut self.scheduler.get_entry_mut(seq).item;
        if item.counters == AttemptCounters::default() && item.reason.is_none() {
            item.attempts_started_at = now.wall;
        }
        item.state = ItemState::Running { run };
        item.reason = None;
        item.counters.attempt_count + 1
    }

    /// The start is in the ledger before the command can do anything, such as kill the poller.
    pub(super) fn plan_submission(&mut self, now: Clocks) -> Option<Effect> {
        while let Some(id) = self.runs.take_committed() {
            if self.stop_mode.is_some() || self.admission.is_paused {
                let reason = Failure::new("not started, because the job was stopped or paused");
                self.abort_run(id, reason, now);
                continue;
            }
            let run = self.runs.get_run_mut(id)?;
            let items = run.iter_items();
            let items = items.map(|seq| self.scheduler.get_item(seq).clone());
            return Some(Effect::Submit {
                run: id,
                items: items.collect(),
            });
        }
        None
    }

    pub(super) fn handle_submission(
        &mut self,
        id: RunId,
        result: Result<(), Failure>,
        now: Clocks,
    ) {
        if let Err(error) = result {
            self.abort_run(id, error.clone(), now);
            return self.set_error(JobErrorKind::Launch, error, now);
        }
        self.clear_error(JobErrorKind::Launch);
        self.admission.record_start(now.boot);
        if let Some(run) = self.runs.get_run_mut(id) {
            let has_new_item = run.iter_items().any(|seq| {
                let event = self.scheduler.get_item(seq).event;
                matches!(event, ItemEvent::New | ItemEvent::Tick)
            });
            self.statistics
                .count_submission(run.record.items.len(), has_new_item);
        }
    }
}
