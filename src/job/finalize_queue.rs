//! The runs whose items wait for the store to finalize them.

use super::protocol::FinalizeLane;
use crate::model::Seq;
use crate::util::clock::BootInstant;
use std::time::Duration;

/// Within a stream of short runs, a group waits this long for more, unless it has this many items.
const MAX_GROUP_DELAY: Duration = Duration::from_millis(25);
const FULL_GROUP_SIZE: usize = 128;

/// The items of one run, or one item that fails without a run.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingRun {
    pub items: Vec<Seq>,
    pub has_survivors: bool,
}

#[derive(Default)]
pub struct FinalizeQueue {
    /// Their outcomes are not in the ledger yet.
    uncommitted: Vec<(FinalizeLane, PendingRun)>,
    resets: Vec<PendingRun>,
    grouped: Vec<PendingRun>,
    /// When the first of `grouped` was committed, and how many items they have.
    group: Option<(BootInstant, usize)>,
    /// Finalizing them failed, and is repeated at the given time.
    failed: Vec<(BootInstant, PendingRun)>,
    has_group_in_progress: bool,
    /// The resets that are queued or in progress.
    reset_count: usize,
    /// The items that are queued or in progress, without those in `failed`.
    item_count: usize,
    /// The items of `failed`, also while they are being finalized again.
    failed_items: std::collections::BTreeSet<Seq>,
}

impl FinalizeQueue {
    /// Queues `run`, to be finalized after the next commit.
    pub fn push_run(&mut self, lane: FinalizeLane, run: PendingRun) {
        self.reset_count += usize::from(lane == FinalizeLane::Reset);
        self.item_count += run.items.len();
        self.uncommitted.push((lane, run));
    }

    /// Queues `run` again, for `retry_at`.
    pub fn push_failed_run(&mut self, run: PendingRun, retry_at: BootInstant) {
        self.failed_items.extend(&run.items);
        self.failed.push((retry_at, run));
    }

    /// Releases the runs whose outcomes are now in the ledger.
    pub fn mark_committed(&mut self, now: BootInstant) {
        for (lane, run) in self.uncommitted.drain(..) {
            match lane {
                FinalizeLane::Reset => self.resets.push(run),
                FinalizeLane::Grouped => {
                    self.group.get_or_insert((now, 0)).1 += run.items.len();
                    self.grouped.push(run);
                }
            }
        }
    }

    /// Queues the failed runs that are due by `now`.
    pub fn expire_delays(&mut self, now: BootInstant) {
        for (_, run) in self.failed.extract_if(.., |(retry_at, _)| *retry_at <= now) {
            self.item_count += run.items.len();
            self.grouped.push(run);
        }
    }

    /// Returns the next runs to finalize. The caller reports them to `finish_runs`. With
    /// `may_linger`, a group waits for more runs until `get_group_deadline`.
    pub fn take_runs(
        &mut self,
        may_linger: bool,
        now: BootInstant,
    ) -> Option<(FinalizeLane, Vec<PendingRun>)> {
        if let Some(run) = self.resets.pop() {
            return Some((FinalizeLane::Reset, vec![run]));
        }
        let is_lingering = may_linger && self.get_group_deadline().is_some_and(|at| at > now);
        if self.has_group_in_progress || self.grouped.is_empty() || is_lingering {
            return None;
        }
        self.has_group_in_progress = true;
        self.group = None;
        Some((FinalizeLane::Grouped, std::mem::take(&mut self.grouped)))
    }

    /// Returns when the next group stops waiting for more runs, if the store is free for it.
    pub fn get_group_deadline(&self) -> Option<BootInstant> {
        let (committed_at, item_count) = self.group?;
        let is_open = !self.has_group_in_progress && item_count < FULL_GROUP_SIZE;
        is_open.then(|| committed_at + MAX_GROUP_DELAY)
    }

    /// Ends the finalization of `items`, which one call of `take_runs` returned.
    pub fn finish_runs(&mut self, lane: FinalizeLane, items: impl Iterator<Item = Seq>) {
        match lane {
            FinalizeLane::Reset => self.reset_count -= 1,
            FinalizeLane::Grouped => self.has_group_in_progress = false,
        }
        for seq in items {
            self.item_count -= 1;
            self.failed_items.remove(&seq);
        }
    }

    pub fn count_resets(&self) -> usize {
        self.reset_count
    }

    /// Counts the items that are queued or in progress.
    pub fn count_pending_items(&self) -> usize {
        self.item_count
    }

    /// Counts the items that wait for their finalization to be repeated.
    pub fn count_delayed_items(&self) -> usize {
        self.failed.iter().map(|(_, run)| run.items.len()).sum()
    }

    /// Returns true while the last finalization of some item has failed.
    pub fn has_failures(&self) -> bool {
        !self.failed_items.is_empty()
    }

    /// Returns true if the store has work that needs no further commit.
    pub fn has_committed_work(&self) -> bool {
        let uncommitted = self.uncommitted.iter().map(|(_, run)| run.items.len());
        self.item_count > uncommitted.sum()
    }

    /// Returns when the next failed run is due.
    pub fn get_deadline(&self) -> Option<BootInstant> {
        self.failed.iter().map(|(retry_at, _)| *retry_at).min()
    }
}
