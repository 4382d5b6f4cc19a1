//! What a source may do during one scan. New items and the source's state are committed together,
//! so after a crash the ledger has both or neither.

use crate::model::{Changes, Failure, Input, Item, ItemEvent};
use crate::store::{JobContext, RunMode};
use crate::util::cancellation::CancellationToken;
use anyhow::Result;
use jiff::Timestamp;
use std::ffi::OsString;

/// The uncommitted changes and the statistics of one scan.
pub struct ScanTransaction<'a> {
    /// The job. With `RunMode::Inspect` nothing is committed, and `changes` accumulates.
    pub context: &'a JobContext,
    /// Cancelled when the job stops.
    pub cancellation: &'a CancellationToken,
    /// Whether the job has `--skip-existing` and no scan of it has succeeded yet.
    pub skips_existing: bool,
    /// The time of the schedule that this scan is for.
    pub scheduled_at: Option<Timestamp>,
    /// How many entries the source held, new or not.
    pub items_seen: u64,
    /// Errors that affected only a part of the scan.
    pub errors: Vec<Failure>,
    /// What the next `commit` writes.
    pub changes: Changes,
    /// Whether a commit has added or dismissed items.
    pub has_changed_items: bool,
}

impl<'a> ScanTransaction<'a> {
    /// Begins a scan.
    pub fn new(context: &'a JobContext, cancellation: &'a CancellationToken) -> Self {
        Self {
            context,
            cancellation,
            skips_existing: false,
            scheduled_at: None,
            items_seen: 0,
            errors: Vec::new(),
            changes: Changes::default(),
            has_changed_items: false,
        }
    }

    /// Adds a waiting item, and returns it for changes. Items run in the order of these calls. A
    /// `Skipped` item is only shown, and a `Failing` one fails without a run; both need a reason.
    pub fn add_item(
        &mut self,
        name: impl Into<OsString>,
        event: ItemEvent,
        payload: Option<String>,
    ) -> &mut Item {
        let seq = self.context.ledger.allocate_seq();
        let has_payload = payload.is_some();
        if let Some(payload) = payload {
            self.changes.payloads.push((seq, payload));
        }
        self.changes.items.push_mut(Item {
            scheduled_at: self.scheduled_at,
            ..Item::new(seq, name, event, Input::Inline { has_payload })
        })
    }

    /// Returns the value of each key, with this scan's uncommitted changes.
    pub fn get_state(&self, keys: &[&[u8]]) -> Result<Vec<Option<String>>> {
        let mut values = self.context.ledger.get_state(self.context.job_id, keys)?;
        for (key, value) in keys.iter().zip(&mut values) {
            if let Some(changed) = self.changes.state.get(*key) {
                value.clone_from(changed);
            }
        }
        Ok(values)
    }

    /// Sets a key of the job's state.
    pub fn put_state(&mut self, key: Vec<u8>, value: String) {
        self.changes.state.insert(key, Some(value));
    }

    /// Deletes a key of the job's state.
    pub fn delete_state(&mut self, key: Vec<u8>) {
        self.changes.state.insert(key, None);
    }

    /// The driver commits after a scan that succeeds. A source commits earlier to bound memory, or
    /// to keep what a later error must not undo.
    pub fn commit(&mut self) -> Result<()> {
        let changes = &mut self.changes;
        let changes_items = !changes.items.is_empty() || !changes.dismissed_items.is_empty();
        let is_empty = !changes_items && changes.state.is_empty() && changes.scan_record.is_none();
        if is_empty || self.context.mode == RunMode::Inspect {
            return Ok(());
        }
        // A source may never offer an item again, so the item must survive a power loss.
        changes.is_durable = !changes.items.is_empty();
        self.context.ledger.commit(self.context.job_id, changes)?;
        *changes = Changes::default();
        self.has_changed_items |= changes_items;
        Ok(())
    }
}
