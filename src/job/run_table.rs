//! The runs that occupy a job's slots.

use crate::model::{RunId, RunRecord, Seq};
use crate::util::clock::BootInstant;
use std::collections::{BTreeMap, VecDeque};

/// Who started a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunOrigin {
    /// This machine.
    Started,
    /// This machine, during an outage.
    Probe,
    /// An earlier poller.
    Reattached,
}

pub struct Run {
    pub record: RunRecord,
    pub origin: RunOrigin,
    pub started: BootInstant,
    /// Whether nothing else may start while it runs.
    pub is_exclusive: bool,
}

impl Run {
    pub fn iter_items(&self) -> impl Iterator<Item = Seq> {
        self.record.items.iter().map(|(seq, _)| *seq)
    }

    /// Returns true if this machine started it.
    pub fn is_own(&self) -> bool {
        self.origin != RunOrigin::Reattached
    }
}

#[derive(Default)]
pub struct RunTable {
    runs: BTreeMap<RunId, Run>,
    /// Their starts are not in the ledger yet.
    uncommitted: Vec<RunId>,
    /// Their starts are, and they have not been submitted.
    committed: VecDeque<RunId>,
    item_count: usize,
    own_count: usize,
    probe_count: usize,
    exclusive_count: usize,
}

impl RunTable {
    /// Adds a run. One of this machine's waits for a commit before it can be submitted.
    pub fn insert_run(&mut self, run: Run) {
        if run.is_own() {
            self.own_count += 1;
            self.uncommitted.push(run.record.id);
        }
        self.item_count += run.record.items.len();
        self.probe_count += usize::from(run.origin == RunOrigin::Probe);
        self.exclusive_count += usize::from(run.is_exclusive);
        self.runs.insert(run.record.id, run);
    }

    pub fn remove_run(&mut self, id: RunId) -> Option<Run> {
        let run = self.runs.remove(&id)?;
        self.item_count -= run.record.items.len();
        self.own_count -= usize::from(run.is_own());
        self.probe_count -= usize::from(run.origin == RunOrigin::Probe);
        self.exclusive_count -= usize::from(run.is_exclusive);
        Some(run)
    }

    pub fn get_run_mut(&mut self, id: RunId) -> Option<&mut Run> {
        self.runs.get_mut(&id)
    }

    pub fn iter_runs_mut(&mut self) -> impl Iterator<Item = &mut Run> {
        self.runs.values_mut()
    }

    /// Returns the run that was recorded first.
    pub fn get_oldest_run(&self) -> Option<&Run> {
        self.runs.values().next()
    }

    /// Lets every inserted run be submitted.
    pub fn mark_committed(&mut self) {
        self.committed.extend(self.uncommitted.drain(..));
    }

    /// Returns the runs whose starts could not be committed. The caller ends them.
    pub fn take_uncommitted(&mut self) -> Vec<RunId> {
        std::mem::take(&mut self.uncommitted)
    }

    /// Returns the next run to submit.
    pub fn take_committed(&mut self) -> Option<RunId> {
        self.committed.pop_front()
    }

    pub fn count_uncommitted(&self) -> usize {
        self.uncommitted.len()
    }

    pub fn has_unsubmitted_runs(&self) -> bool {
        !self.uncommitted.is_empty() || !self.committed.is_empty()
    }

    pub fn count_runs(&self) -> usize {
        self.runs.len()
    }

    pub fn count_items(&self) -> usize {
        self.item_count
    }

    pub fn has_own_runs(&self) -> bool {
        self.own_count > 0
    }

    pub fn has_probe(&self) -> bool {
        self.probe_count > 0
    }

    pub fn has_reattached_runs(&self) -> bool {
        self.runs.len() > self.own_count
    }

    pub fn has_exclusive_run(&self) -> bool {
        self.exclusive_count > 0
    }
}
