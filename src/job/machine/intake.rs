//! How items enter the machine: from the ledger, from the source, and as claims that an earlier
//! poller left. Claims that no run needs leave again.

use super::JobMachine;
use crate::executor::DetachedRun;
use crate::job::admission::JobErrorKind;
use crate::job::finalize_queue::PendingRun;
use crate::job::protocol::{
    BacklogSummary, Effect, FinalizeLane, Notification, PageRequest, RecoveredClaims, StopMode,
};
use crate::job::run_table::{Run, RunOrigin};
use crate::job::scheduler::Stage;
use crate::model::{
    Failure, Input, Item, ItemState, ProcessIdentity, RunId, RunRecord, Seq, StateChanges,
};
use crate::source::{SourceStatus, TakeOrder};
use crate::util::clock::Clocks;
use std::collections::{BTreeMap, BTreeSet};

/// The most waiting items that one `Effect::LoadPage` returns. A shorter page is the last.
pub const PAGE_SIZE: usize = 256;

/// Whether the claims in the job's directory have been taken over.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ClaimRecovery {
    Needed,
    InProgress,
    Done,
}

/// What is known about the items that are not in the scheduler.
pub struct Intake {
    pub source: SourceStatus,
    /// Every waiting item up to this one has been loaded. `None` if all have.
    pub cursor: Option<Seq>,
    /// The waiting items that are only in the ledger.
    pub unloaded_count: usize,
    pub failed_count: usize,
    is_summary_stale: bool,
    recovery: ClaimRecovery,
    is_taking: bool,
    is_releasing: bool,
    /// The claims that go back when the job stops or pauses.
    pub releasable_claims: BTreeSet<Seq>,
    /// Unrecorded claims without an output directory. Each may be part of any reattached run.
    pub unrecorded_followers: Vec<Item>,
    /// Claims that have left the scheduler, and go back after the next commit.
    outgoing_claims: Vec<Item>,
    /// The workers that the earlier poller recorded.
    inherited_workers: Vec<ProcessIdentity>,
}

impl Intake {
    pub fn new(inherited_workers: Vec<ProcessIdentity>) -> Self {
        Self {
            source: SourceStatus::default(),
            cursor: None,
            unloaded_count: 0,
            failed_count: 0,
            is_summary_stale: false,
            recovery: ClaimRecovery::Done,
            is_taking: false,
            is_releasing: false,
            releasable_claims: BTreeSet::new(),
            unrecorded_followers: Vec::new(),
            outgoing_claims: Vec::new(),
            inherited_workers,
        }
    }

    /// A scan or a subcommand has changed items in the ledger.
    pub fn invalidate_summary(&mut self) {
        self.is_summary_stale = true;
    }

    pub fn set_needs_recovery(&mut self, needs_recovery: bool) {
        if self.recovery != ClaimRecovery::InProgress {
            self.recovery = match needs_recovery {
                true => ClaimRecovery::Needed,
                false => ClaimRecovery::Done,
            };
        }
    }

    /// Returns true while the source or the store works for it.
    pub fn is_busy(&self) -> bool {
        self.is_taking || self.is_releasing || self.recovery == ClaimRecovery::InProgress
    }

    /// Returns true if the machine knows every item that could be older than, or overlap, a run.
    pub fn is_current(&self) -> bool {
        !self.is_summary_stale
            && self.recovery == ClaimRecovery::Done
            && !self.has_outgoing_claims()
    }

    fn has_outgoing_claims(&self) -> bool {
        self.is_releasing || !self.outgoing_claims.is_empty()
    }

    pub fn is_taking(&self) -> bool {
        self.is_taking
    }
}

impl JobMachine {
    /// Recovers claims, and keeps the oldest waiting items of the ledger in the scheduler.
    pub(super) fn plan_intake(&mut self, now: Clocks) -> Option<Effect> {
        let is_draining = self.stop_mode == Some(StopMode::Drain);
        if (self.stop_mode.is_some() && !is_draining)
            || self.intake.has_outgoing_claims()
            || self.admission.get_backoff_end(now.boot).is_some()
        {
            return None;
        }
        if self.intake.recovery == ClaimRecovery::Needed && !self.has_storage_error() {
            let effect = self.plan_after_commit(Effect::RecoverClaims, now)?;
            if matches!(effect, Effect::RecoverClaims) {
                self.intake.recovery = ClaimRecovery::InProgress;
            }
            return Some(effect);
        }
        if self.intake.is_summary_stale {
            return self.plan_after_commit(Effect::LoadSummary, now);
        }
        let cursor = self.intake.cursor?;
        if !is_draining && !self.needs_page() {
            return None;
        }
        self.plan_after_commit(Effect::LoadPage(PageRequest::After(cursor)), now)
    }

    /// Returns true if the ledger may hold an item that belongs in the next run.
    pub(super) fn needs_page(&self) -> bool {
        self.intake.cursor.is_some_and(|cursor| {
            let is_allowed = self
                .scheduler
                .get_barrier()
                .is_none_or(|last| cursor < last);
            is_allowed && self.scheduler.count_missing_items(cursor) > 0
        })
    }

    /// Asks the source for `count` items.
    pub(super) fn plan_take(&mut self, count: usize, order: TakeOrder) -> Option<Effect> {
        (count > 0 && self.begin_take()).then_some(Effect::Take { count, order })
    }

    /// Returns true, and waits for `JobEvent::Taken`, if the source has items and is not in use.
    pub(super) fn begin_take(&mut self) -> bool {
        let can_take = self.intake.source.ready_count > 0
            && !self.intake.is_taking
            && self.scan_planner.get_scan_start().is_none()
            && self.scheduler.get_barrier().is_none();
        self.intake.is_taking |= can_take;
        can_take
    }

    pub(super) fn handle_taken_items(
        &mut self,
        items: Vec<Item>,
        state: StateChanges,
        now: Clocks,
    ) {
        self.intake.is_taking = false;
        self.commit_buffer.put_state(state, now.boot);
        self.add_new_items(items, now);
    }

    /// Adds items that the ledger does not have yet.
    fn add_new_items(&mut self, items: Vec<Item>, now: Clocks) {
        for mut item in items {
            // An older version need not wait out its delay to be found obsolete.
            if let Some(key) = &item.ordering_key
                && let Some(older) = self.scheduler.get_group_head(key)
            {
                self.scheduler.cancel_retry_delay(older);
            }
            if matches!(item.input, Input::Claimed(_)) {
                self.intake.releasable_claims.insert(item.seq);
            }
            item.scheduled_at = self.scan_planner.get_scheduled_time();
            self.commit_buffer.mark_item(item.seq, now.boot);
            self.restore_items(vec![item], Vec::new(), now);
        }
    }

    pub(super) fn handle_source_status(&mut self, status: SourceStatus, now: Clocks) {
        if status.arrival_count != self.intake.source.arrival_count {
            self.admission.breaker.record_arrival();
        }
        if status.claim_error != self.intake.source.claim_error {
            let result = status.claim_error.clone().map_or(Ok(()), Err);
            self.update_error(JobErrorKind::Claim, result, now);
        }
        self.intake.source = status;
    }

    pub(super) fn apply_summary(&mut self, summary: BacklogSummary, now: Clocks) {
        let entries = self.scheduler.iter_entries();
        let loaded_count = entries
            .filter(|entry| entry.item.state == ItemState::Waiting)
            .count();
        self.intake.is_summary_stale = false;
        self.intake.cursor = (summary.waiting_count > 0).then_some(0);
        self.intake.unloaded_count = summary.waiting_count.saturating_sub(loaded_count);
        self.intake.failed_count = summary.failed_count;
        self.scheduler.set_oldest_failed(summary.oldest_failed);
        self.restore_items(summary.failing_items, Vec::new(), now);
    }

    pub(super) fn apply_page(&mut self, request: PageRequest, mut items: Vec<Item>, now: Clocks) {
        match request {
            PageRequest::After(_) if items.len() < PAGE_SIZE => self.intake.cursor = None,
            PageRequest::After(_) => self.intake.cursor = items.last().map(|item| item.seq),
            // An older item with the same key may still be in the ledger.
            PageRequest::Newest => items.retain(|item| item.ordering_key.is_none()),
        }
        let count_before = self.scheduler.count_items();
        self.restore_items(items, Vec::new(), now);
        let loaded_count = self.scheduler.count_items() - count_before;
        self.intake.unloaded_count = match self.intake.cursor {
            Some(_) => self.intake.unloaded_count.saturating_sub(loaded_count),
            None => 0,
        };
    }

    /// Adds those of `items` that the scheduler lacks, in whatever open state they are. `runs` has
    /// the run of each running item.
    pub(super) fn restore_items(&mut self, items: Vec<Item>, runs: Vec<RunRecord>, now: Clocks) {
        let mut running = BTreeSet::new();
        let mut succeeded = BTreeMap::<RunId, Vec<Seq>>::new();
        for item in items {
            let (seq, state) = (item.seq, item.state.clone());
            if self.scheduler.contains_item(seq) {
                continue;
            }
            self.scheduler.insert_item(item, Stage::Finalizing);
            match state {
                ItemState::Running { .. } => _ = running.insert(seq),
                ItemState::Succeeded { run, .. } => succeeded.entry(run).or_default().push(seq),
                ItemState::Failing => self.finalize_without_run(vec![seq], now),
                _ => self.enqueue_item(seq, now),
            }
        }
        for items in succeeded.into_values() {
            self.finalize_without_run(items, now);
        }
        let mut reattached = Vec::new();
        for mut record in runs {
            record.items.retain(|(seq, _)| running.contains(seq));
            if !record.items.is_empty() {
                reattached.push(record);
            }
        }
        self.reattach_runs(reattached, now);
    }

    /// Queues items whose processes, if they had any, are unknown to this machine.
    pub(super) fn finalize_without_run(&mut self, items: Vec<Seq>, now: Clocks) {
        for seq in &items {
            self.scheduler.set_stage(*seq, Stage::Finalizing);
            self.commit_buffer.mark_item(*seq, now.boot);
        }
        self.commit_buffer.set_urgent();
        let run = PendingRun {
            items,
            has_survivors: true,
        };
        self.finalize_queue.push_run(FinalizeLane::Grouped, run);
    }

    /// Makes an item that is `Waiting` ready, and delays one that is `Retrying`.
    pub(super) fn enqueue_item(&mut self, seq: Seq, now: Clocks) {
        let item = &mut self.scheduler.get_entry_mut(seq).item;
        let mut stage = Stage::Ready;
        if let ItemState::Retrying { retry_at, delay } = &mut item.state {
            let latest = now.to_timestamp(now.boot + *delay);
            // The clock has been set back.
            if *retry_at > latest {
                *retry_at = latest;
                self.commit_buffer.mark_item(seq, now.boot);
            }
            stage = Stage::Delayed(now.to_boot_instant(*retry_at));
        }
        if self.stop_mode == Some(StopMode::Drain) && matches!(item.input, Input::Claimed(_)) {
            self.intake.releasable_claims.insert(seq);
        }
        self.scheduler.set_stage(seq, stage);
    }

    fn reattach_runs(&mut self, records: Vec<RunRecord>, now: Clocks) {
        let mut runs = Vec::new();
        for record in records {
            let mut items = Vec::new();
            for (seq, _) in &record.items {
                self.scheduler.set_stage(*seq, Stage::Reattached);
                items.push(self.scheduler.get_item(*seq).clone());
            }
            runs.push(DetachedRun {
                run: record.id,
                items,
                handle: record.handle.clone(),
            });
            self.runs.insert_run(Run {
                record,
                origin: RunOrigin::Reattached,
                started: now.boot,
                is_exclusive: false,
            });
        }
        if !runs.is_empty() {
            let workers = self.intake.inherited_workers.clone();
            self.urgent_effects
                .push_back(Effect::Reattach { runs, workers });
        }
    }

    pub(super) fn handle_recovered_claims(
        &mut self,
        result: Result<RecoveredClaims, (JobErrorKind, Failure)>,
        now: Clocks,
    ) {
        let claims = match result {
            Ok(claims) => claims,
            Err((kind, error)) => {
                self.intake.recovery = ClaimRecovery::Needed;
                return self.set_error(kind, error, now);
            }
        };
        self.clear_error(JobErrorKind::Recovery);
        self.intake.recovery = ClaimRecovery::Done;
        if !claims.items.is_empty() {
            self.intake.invalidate_summary();
        }
        self.restore_items(claims.items, claims.runs, now);
        let mut records = Vec::new();
        for (id, mut item) in claims.unrecorded {
            if item.output_directory.is_none() {
                self.intake.unrecorded_followers.push(item);
                continue;
            }
            // A poller with another ledger has started it, and its command may still run.
            let record = RunRecord {
                id,
                items: vec![(item.seq, 1)],
                started_at: now.wall,
                handle: None,
                is_crash_exempt: true,
                result: None,
            };
            item.state = ItemState::Running { run: id };
            self.commit_buffer.mark_item(item.seq, now.boot);
            self.commit_buffer.put_run(record.clone(), now.boot);
            records.push(record);
            self.scheduler.insert_item(item, Stage::Reattached);
        }
        self.reattach_runs(records, now);
        self.admit_unrecorded_followers(now);
    }

    /// Queues the unrecorded claims that led no run, once no batch can still have them.
    pub(super) fn admit_unrecorded_followers(&mut self, now: Clocks) {
        if !self.intake.unrecorded_followers.is_empty() && !self.runs.has_reattached_runs() {
            let items = std::mem::take(&mut self.intake.unrecorded_followers);
            self.add_new_items(items, now);
        }
    }

    /// Marks every queued claim for release, because the job has been removed.
    pub(super) fn mark_all_claims_releasable(&mut self) {
        for entry in self.scheduler.iter_entries() {
            if entry.is_queued() && matches!(entry.item.input, Input::Claimed(_)) {
                self.intake.releasable_claims.insert(entry.item.seq);
            }
        }
    }

    /// The row of a claim that has had no run is deleted before the claim goes back, so that a crash
    /// in between leaves an unrecorded claim and not an item without its input.
    pub(super) fn plan_claim_release(&mut self, now: Clocks) -> Option<Effect> {
        let takes_work = self.stop_mode.is_none() && !self.admission.is_paused;
        if !takes_work && !self.intake.is_taking {
            // Newest first, so that whatever stays claimed is older than all that has gone back.
            for seq in std::mem::take(&mut self.intake.releasable_claims)
                .into_iter()
                .rev()
            {
                let item = self.remove_item(seq).item;
                if item.reason.is_none() {
                    self.commit_buffer.delete_item(seq, now.boot);
                } else {
                    self.commit_buffer.put_item(item.clone(), now.boot);
                }
                self.intake.outgoing_claims.push(item);
            }
        }
        if self.intake.is_releasing || self.intake.outgoing_claims.is_empty() {
            return None;
        }
        if !self.commit_buffer.is_empty() {
            return self.plan_commit(now);
        }
        self.intake.is_releasing = true;
        Some(Effect::ReleaseClaims(std::mem::take(
            &mut self.intake.outgoing_claims,
        )))
    }

    pub(super) fn handle_released_claims(
        &mut self,
        results: Vec<(Item, Result<(), Failure>)>,
        now: Clocks,
    ) {
        self.intake.is_releasing = false;
        self.scan_planner.request_rescan();
        for (mut item, result) in results {
            let seq = item.seq;
            if let Err(error) = result {
                let title = item.format_title();
                self.notify(Notification::ClaimNotReleased { title, error });
                self.restore_items(vec![item], Vec::new(), now);
                self.commit_buffer.mark_item(seq, now.boot);
                self.intake.releasable_claims.remove(&seq);
            } else if item.reason.is_some() {
                item.state = ItemState::Skipped;
                item.reason = Some(Failure::new(
                    "put back, because its job was removed or has another directory",
                ));
                self.commit_buffer.put_item(item, now.boot);
            }
        }
    }

    /// Stores the version of an item that the store has returned.
    pub(super) fn replace_item(&mut self, item: Item, now: Clocks) {
        let entry = self.scheduler.get_entry_mut(item.seq);
        if entry.item != item {
            self.commit_buffer.mark_item(item.seq, now.boot);
            entry.item = item;
        }
    }
}
