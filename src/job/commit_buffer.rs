//! The changes that a job has not committed yet. A commit that fails loses none of them.

use super::scheduler::Scheduler;
use crate::model::{Changes, Item, RunRecord, Seq, StateChanges};
use crate::util::clock::BootInstant;
use std::collections::BTreeSet;
use std::time::Duration;

/// The maximum delay of changes that nothing waits for, while commands are running.
const MAX_COMMIT_DELAY: Duration = Duration::from_millis(50);
/// A commit is due once this many items have changed.
const MAX_BUFFERED_ITEMS: usize = 4096;

#[derive(Default)]
pub struct CommitBuffer {
    /// Its `items` are those that have left the scheduler.
    changes: Changes,
    /// The changed items that are in the scheduler.
    changed_items: BTreeSet<Seq>,
    changed_since: Option<BootInstant>,
    is_urgent: bool,
}

impl CommitBuffer {
    /// Returns the changes, for adding to them.
    pub fn edit_changes(&mut self, now: BootInstant) -> &mut Changes {
        self.changed_since.get_or_insert(now);
        &mut self.changes
    }

    /// Notes a change to an item in the scheduler.
    pub fn mark_item(&mut self, seq: Seq, now: BootInstant) {
        self.changed_since.get_or_insert(now);
        self.changed_items.insert(seq);
    }

    /// Stores the last state of an item that has left the scheduler.
    pub fn put_item(&mut self, item: Item, now: BootInstant) {
        self.changed_items.remove(&item.seq);
        self.edit_changes(now).items.push(item);
    }

    /// Deletes an item that has left the scheduler.
    pub fn delete_item(&mut self, seq: Seq, now: BootInstant) {
        self.changed_items.remove(&seq);
        self.edit_changes(now).deleted_items.push(seq);
    }

    /// Stores a run, and makes the commit urgent.
    pub fn put_run(&mut self, record: RunRecord, now: BootInstant) {
        let runs = &mut self.edit_changes(now).runs;
        runs.retain(|buffered| buffered.id != record.id);
        runs.push(record);
        self.is_urgent = true;
    }

    pub fn put_state(&mut self, state: StateChanges, now: BootInstant) {
        if !state.is_empty() {
            self.edit_changes(now).state.extend(state);
        }
    }

    /// Makes the commit due now, because something waits for it.
    pub fn set_urgent(&mut self) {
        self.is_urgent = !self.is_empty();
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    pub fn is_empty(&self) -> bool {
        self.changed_since.is_none()
    }

    pub fn is_full(&self) -> bool {
        self.changed_items.len() + self.changes.items.len() >= MAX_BUFFERED_ITEMS
    }

    /// Returns when the changes must be committed.
    pub fn get_deadline(&self) -> Option<BootInstant> {
        let changed_since = self.changed_since?;
        if self.is_urgent || self.is_full() {
            return Some(changed_since);
        }
        Some(changed_since + MAX_COMMIT_DELAY)
    }

    /// Empties the buffer into one transaction.
    pub fn take_changes(&mut self, scheduler: &Scheduler) -> Box<Changes> {
        let mut buffer = std::mem::take(self);
        for seq in buffer.changed_items {
            buffer.changes.items.push(scheduler.get_item(seq).clone());
        }
        Box::new(buffer.changes)
    }

    /// Takes back the transaction that `take_changes` has just returned.
    pub fn restore_changes(
        &mut self,
        mut changes: Changes,
        scheduler: &Scheduler,
        now: BootInstant,
    ) {
        let open_items = changes
            .items
            .extract_if(.., |item| scheduler.contains_item(item.seq));
        self.changed_items = open_items.map(|item| item.seq).collect();
        *self.edit_changes(now) = changes;
        self.is_urgent = true;
    }
}
