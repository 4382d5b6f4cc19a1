//! The model ledger. A commit is atomic, and survives a crash.

use crate::job::machine::PAGE_SIZE;
use crate::job::protocol::{BacklogSummary, PageRequest, StoredState};
use crate::model::{
    AttemptCounters, Changes, Hook, Item, ItemState, JobRecord, JobUpdate, RunId, RunRecord,
    ScanRecord, Seq, StateChanges, StateKind,
};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct ModelLedger {
    pub items: BTreeMap<Seq, Item>,
    pub runs: BTreeMap<RunId, RunRecord>,
    pub job_record: JobRecord,
    pub scan_record: ScanRecord,
    pub hooks: Vec<Hook>,
    pub state: StateChanges,
}

impl ModelLedger {
    pub fn apply_changes(&mut self, changes: Changes) {
        for item in changes.items {
            self.items.insert(item.seq, item);
        }
        for item in self
            .items
            .range_mut(..changes.dismiss_before.unwrap_or(0))
            .map(|(_, item)| item)
        {
            if item.state == ItemState::Failed {
                item.state = ItemState::Dismissed;
            }
        }
        self.state.extend(changes.state);
        for seq in changes.deleted_items {
            self.items.remove(&seq);
        }
        for run in changes.runs {
            self.runs.insert(run.id, run);
        }
        if let Some(record) = changes.job_record {
            self.job_record = record;
        }
        if let Some(record) = changes.scan_record {
            self.scan_record = record;
        }
        self.hooks.extend(changes.hooks);
    }

    pub fn apply_update(&mut self, update: &JobUpdate) {
        match update {
            JobUpdate::Pause => self.job_record.is_paused = true,
            JobUpdate::Resume => self.job_record.is_paused = false,
            JobUpdate::Rerun(_) => {}
            JobUpdate::Retry(items) | JobUpdate::Dismiss(items) => {
                let item = self.items.get_mut(&items[0]).expect("a stored item");
                if item.state != ItemState::Failed {
                    return;
                }
                if let JobUpdate::Dismiss(_) = update {
                    item.state = ItemState::Dismissed;
                } else {
                    item.state = ItemState::Waiting;
                    item.counters = AttemptCounters::default();
                    item.reason = None;
                }
            }
        }
    }

    pub fn iter_items(&self, kind: StateKind) -> impl DoubleEndedIterator<Item = &Item> {
        let items = self.items.values();
        items.filter(move |item| item.state.get_kind() == kind)
    }

    pub fn load_page(&self, request: PageRequest) -> Vec<Item> {
        let waiting = self.iter_items(StateKind::Waiting);
        match request {
            PageRequest::Newest => waiting.rev().take(1).cloned().collect(),
            PageRequest::After(cursor) => {
                let later = waiting.filter(|item| item.seq > cursor);
                later.take(PAGE_SIZE).cloned().collect()
            }
        }
    }

    pub fn load_summary(&self) -> BacklogSummary {
        BacklogSummary {
            waiting_count: self.iter_items(StateKind::Waiting).count(),
            failed_count: self.iter_items(StateKind::Failed).count(),
            oldest_failed: self
                .iter_items(StateKind::Failed)
                .next()
                .map(|item| item.seq),
            failing_items: self.iter_items(StateKind::Failing).cloned().collect(),
        }
    }

    pub fn load_state(&self) -> StoredState {
        let kinds = [
            StateKind::Running,
            StateKind::Retrying,
            StateKind::Succeeded,
        ];
        let items = kinds.into_iter().flat_map(|kind| self.iter_items(kind));
        let open_runs = self.runs.values().filter(|run| run.result.is_none());
        StoredState {
            job_record: self.job_record.clone(),
            scan_record: self.scan_record.clone(),
            items: items.cloned().collect(),
            runs: open_runs.cloned().collect(),
            backlog: self.load_summary(),
        }
    }
}
