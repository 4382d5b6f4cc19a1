//! From a committed outcome to an item that is done, failed, or queued again.

use super::JobMachine;
use crate::job::admission::JobErrorKind;
use crate::job::finalize_queue::PendingRun;
use crate::job::protocol::{Effect, FinalizeLane, Notification};
use crate::job::scheduler::Entry;
use crate::model::{Failure, Hook, HookItem, HookKind, Item, ItemState, Seq};
use crate::source::Delivery;
use crate::store::{Finalization, FinalizeRequest};
use crate::util::clock::{Clocks, truncate_to_seconds};
use std::time::Duration;

/// A failed finalization is repeated after a quarter of the item's age, within these bounds.
const MIN_FINALIZE_DELAY: Duration = Duration::from_secs(1);
const MAX_FINALIZE_DELAY: Duration = Duration::from_mins(1);

impl JobMachine {
    pub(super) fn plan_finalization(&mut self, now: Clocks) -> Option<Effect> {
        let (lane, runs) = self
            .finalize_queue
            .take_runs(self.is_streaming(), now.boot)?;
        let mut requests = Vec::with_capacity(runs.len());
        for run in runs {
            let items = run.items.iter();
            requests.push(FinalizeRequest {
                items: items
                    .map(|seq| self.scheduler.get_item(*seq).clone())
                    .collect(),
                has_survivors: run.has_survivors,
            });
        }
        Some(Effect::Finalize { lane, requests })
    }

    pub(super) fn handle_finalization(
        &mut self,
        lane: FinalizeLane,
        requests: Vec<FinalizeRequest>,
        results: Vec<Finalization>,
        now: Clocks,
    ) {
        let items = requests.iter().flat_map(|request| &request.items);
        self.finalize_queue
            .finish_runs(lane, items.map(|item| item.seq));
        let mut results = results.into_iter();
        for request in requests {
            let mut unfinished = Vec::new();
            let mut last_error = None;
            for (item, result) in request.items.into_iter().zip(&mut results) {
                let seq = item.seq;
                self.replace_item(item, now);
                if let Err(error) = self.apply_finalization(seq, result, now) {
                    unfinished.push(seq);
                    last_error = Some(error);
                }
            }
            if let Some(error) = last_error {
                self.delay_finalization(unfinished, error, now);
            }
        }
        if !self.finalize_queue.has_failures() {
            self.clear_error(JobErrorKind::Finalize);
        }
    }

    /// An error means that the item must be finalized again, in its present state.
    fn apply_finalization(
        &mut self,
        seq: Seq,
        result: Finalization,
        now: Clocks,
    ) -> Result<(), Failure> {
        let item = &mut self.scheduler.get_entry_mut(seq).item;
        match (result, &item.state) {
            (Finalization::Complete, ItemState::Succeeded { .. }) => self.complete_item(seq, now),
            (Finalization::Complete, ItemState::Failing) => self.fail_item(seq, now),
            (Finalization::Error(error) | Finalization::Failed(error), ItemState::Failing) => {
                return Err(error);
            }
            (Finalization::Error(error), ItemState::Succeeded { .. }) => {
                item.reason = Some(error.clone());
                self.commit_buffer.mark_item(seq, now.boot);
                return Err(error);
            }
            (Finalization::Failed(reason), _) => {
                item.state = ItemState::Failing;
                item.reason = Some(reason.clone());
                self.count_failure(seq, &reason, now);
                self.finalize_without_run(vec![seq], now);
            }
            (Finalization::Rerun(reason), state) => {
                // The attempt that led to this state does not count.
                if *state != ItemState::Waiting {
                    item.counters.attempt_count = item.counters.attempt_count.saturating_sub(1);
                }
                item.state = ItemState::Waiting;
                item.reason = Some(reason.clone());
                let title = item.format_title();
                self.notify(Notification::ItemRequeued { title, reason });
                self.commit_buffer.mark_item(seq, now.boot);
                self.enqueue_item(seq, now);
            }
            // A reset that failed is repeated, and reported, when the item is next prepared.
            _ => self.enqueue_item(seq, now),
        }
        Ok(())
    }

    fn delay_finalization(&mut self, items: Vec<Seq>, error: Failure, now: Clocks) {
        let started_at = self.scheduler.get_item(items[0]).attempts_started_at;
        let age = now
            .boot
            .saturating_duration_since(now.to_boot_instant(started_at));
        let delay = (age / 4).clamp(MIN_FINALIZE_DELAY, MAX_FINALIZE_DELAY);
        let run = PendingRun {
            items,
            has_survivors: true,
        };
        self.finalize_queue.push_failed_run(run, now.boot + delay);
        self.set_error(JobErrorKind::Finalize, error, now);
    }

    /// Makes an item `Done`.
    pub(super) fn complete_item(&mut self, seq: Seq, now: Clocks) {
        let mut entry = self.remove_item(seq);
        entry.item.state = ItemState::Done;
        entry.item.reason = None;
        entry.item.counters.attempt_count = entry.item.counters.attempt_count.max(1);
        self.statistics.count_done(entry.item.event);
        let done_at = truncate_to_seconds(now.wall);
        self.update_record(now, |record| {
            record.idle_since = done_at;
            record.last_done_at = Some(done_at);
            record.has_idle_alert = false;
        });
        self.clear_error(JobErrorKind::Idle);
        let hook = self.policy.has_success_hook.then_some(HookKind::Success);
        self.store_result(entry, hook, now);
    }

    /// Makes an item `Failed`.
    fn fail_item(&mut self, seq: Seq, now: Clocks) {
        let item = self.scheduler.get_item(seq);
        if item.counters.attempt_count == 0
            && let Some(reason) = item.reason.clone()
        {
            self.count_failure(seq, &reason, now);
        }
        let mut entry = self.remove_item(seq);
        entry.item.state = ItemState::Failed;
        let hook = self.policy.has_failure_hook.then_some(HookKind::Failure);
        self.store_result(entry, hook, now);
        self.intake.failed_count += 1;
        self.scheduler.add_failed(seq);
        // Whoever reads of the failure may run `poll retry` at once.
        self.commit_buffer.set_urgent();
    }

    /// Makes an item `Skipped`.
    pub(super) fn skip_item(&mut self, seq: Seq, reason: Failure, now: Clocks) {
        let mut item = self.remove_item(seq).item;
        item.state = ItemState::Skipped;
        item.reason = Some(reason);
        self.commit_buffer.put_item(item, now.boot);
    }

    pub(super) fn remove_item(&mut self, seq: Seq) -> Entry {
        self.admission.breaker.remove_item(seq);
        self.scheduler.remove_item(seq)
    }

    /// Stores an item that is done or failed, in one commit with its hook.
    fn store_result(&mut self, entry: Entry, hook: Option<HookKind>, now: Clocks) {
        let item = entry.item;
        // Only the latest tick matters.
        if self.policy.delivery == Delivery::Ticks && self.intake.failed_count > 0 {
            self.commit_buffer.edit_changes(now.boot).dismiss_before = Some(item.seq);
            self.intake.failed_count = 0;
        }
        if let Some(kind) = hook {
            let hooks = &mut self.commit_buffer.edit_changes(now.boot).hooks;
            hooks.push(create_hook(kind, &item));
        }
        self.commit_buffer.put_item(item.clone(), now.boot);
        self.notify(Notification::ItemChanged {
            item: Box::new(item),
            duration: entry.last_duration,
        });
    }
}

fn create_hook(kind: HookKind, item: &Item) -> Hook {
    Hook {
        kind,
        error: item.reason.as_ref().map(Failure::to_string),
        item: Some(HookItem {
            id: item.id.clone(),
            name: item.name.clone(),
            argument: item.get_argument().to_owned(),
            event: item.event,
            attempt: item.counters.attempt_count,
            scheduled_at: item.scheduled_at,
        }),
    }
}
