//! The one map of a job's open items, and which of them run next.
//!
//! An item is in at most one run. Runs start oldest first, except that items with equal ordering
//! keys run one at a time and, in an ordered job, nothing passes an item that is delayed,
//! reattached, being finalized or failed.

use super::policy::Policy;
use crate::model::{Input, Item, Seq};
use crate::util::clock::BootInstant;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

/// What an open item is waiting for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// A free slot.
    Ready,
    /// This time.
    Delayed(BootInstant),
    /// The store or the executor: it is being prepared, run or put back.
    Active,
    /// The end of a run that an earlier poller started.
    Reattached,
    /// The commit of its outcome, and then the store.
    Finalizing,
}

/// An open item, with what is known about it only in memory.
pub struct Entry {
    pub item: Item,
    stage: Stage,
    /// The largest batch that it may join.
    pub max_batch_size: usize,
    /// The duration of its last run.
    pub last_duration: Option<Duration>,
}

/// The open items that share an ordering key.
#[derive(Default)]
struct OrderingGroup {
    members: BTreeSet<Seq>,
    /// The members that are neither ready nor delayed.
    active_items: BTreeSet<Seq>,
}

pub struct Scheduler {
    batch_size: usize,
    is_ordered: bool,
    entries: BTreeMap<Seq, Entry>,
    ready_count: usize,
    /// Ready, and first in their ordering group.
    runnable: BTreeSet<Seq>,
    timers: BTreeSet<(BootInstant, Seq)>,
    groups: HashMap<String, OrderingGroup>,
    /// The items that have been delayed at least once.
    deferred: BTreeSet<Seq>,
    /// The items that are reattached or finalizing.
    unresolved: BTreeSet<Seq>,
    oldest_failed: Option<Seq>,
}

impl Scheduler {
    pub fn new(policy: &Policy) -> Self {
        Self {
            batch_size: policy.batch_size,
            is_ordered: policy.is_ordered,
            entries: BTreeMap::new(),
            ready_count: 0,
            runnable: BTreeSet::new(),
            timers: BTreeSet::new(),
            groups: HashMap::new(),
            deferred: BTreeSet::new(),
            unresolved: BTreeSet::new(),
            oldest_failed: None,
        }
    }

    /// Adds an item that is not in the map.
    pub fn insert_item(&mut self, item: Item, stage: Stage) -> &mut Entry {
        let (seq, counters) = (item.seq, item.counters);
        if let Some(key) = &item.ordering_key {
            let group = self.groups.entry(key.clone()).or_default();
            group.members.insert(seq);
        }
        if counters.attempt_count > 0 || counters.deferral_count > 0 {
            self.deferred.insert(seq);
        }
        let has_failed_alone = counters.attempt_count > 0 || counters.crash_count > 0;
        let entry = Entry {
            item,
            stage: Stage::Active,
            max_batch_size: if has_failed_alone { 1 } else { self.batch_size },
            last_duration: None,
        };
        self.entries.insert(seq, entry);
        self.set_stage(seq, stage);
        self.get_entry_mut(seq)
    }

    /// Removes an item that is closed or failed.
    pub fn remove_item(&mut self, seq: Seq) -> Entry {
        self.set_stage(seq, Stage::Active);
        self.deferred.remove(&seq);
        let entry = self.entries.remove(&seq).expect("seq is an open item");
        if let Some(key) = &entry.item.ordering_key {
            self.update_group(key, seq);
        }
        entry
    }

    pub fn contains_item(&self, seq: Seq) -> bool {
        self.entries.contains_key(&seq)
    }

    /// `seq` must be in the map.
    pub fn get_item(&self, seq: Seq) -> &Item {
        &self.entries[&seq].item
    }

    /// `seq` must be in the map.
    pub fn get_entry_mut(&mut self, seq: Seq) -> &mut Entry {
        self.entries.get_mut(&seq).expect("seq is an open item")
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// `seq` must be in the map.
    pub fn set_stage(&mut self, seq: Seq, stage: Stage) {
        let entry = self.get_entry_mut(seq);
        let key = entry.item.ordering_key.clone();
        match std::mem::replace(&mut entry.stage, stage) {
            Stage::Ready => {
                self.ready_count -= 1;
                self.runnable.remove(&seq);
            }
            Stage::Delayed(due) => _ = self.timers.remove(&(due, seq)),
            Stage::Reattached | Stage::Finalizing => _ = self.unresolved.remove(&seq),
            Stage::Active => {}
        }
        match stage {
            Stage::Ready => {
                self.ready_count += 1;
                if key.is_none() {
                    self.runnable.insert(seq);
                }
            }
            Stage::Delayed(due) => {
                self.timers.insert((due, seq));
                self.deferred.insert(seq);
            }
            Stage::Reattached | Stage::Finalizing => _ = self.unresolved.insert(seq),
            Stage::Active => {}
        }
        if let Some(key) = key {
            self.update_group(&key, seq);
        }
    }

    /// After a change to `seq`, makes the group's first member runnable if no member is active.
    fn update_group(&mut self, key: &str, seq: Seq) {
        let Some(group) = self.groups.get_mut(key) else {
            return;
        };
        let entry = self.entries.get(&seq);
        if entry.is_none() {
            group.members.remove(&seq);
        }
        if entry.is_some_and(|entry| !entry.is_queued()) {
            group.active_items.insert(seq);
        } else {
            group.active_items.remove(&seq);
        }
        let mut members = group.members.iter();
        let Some(first) = members.next() else {
            self.groups.remove(key);
            return;
        };
        // A retried item can be inserted before the one that was first.
        if let Some(second) = members.next() {
            self.runnable.remove(second);
        }
        if group.active_items.is_empty() && self.entries[first].stage == Stage::Ready {
            self.runnable.insert(*first);
        } else {
            self.runnable.remove(first);
        }
    }

    /// Sets the oldest item that waits for `poll retry`.
    pub fn set_oldest_failed(&mut self, seq: Option<Seq>) {
        self.oldest_failed = seq;
    }

    /// Notes that `seq` now waits for `poll retry`.
    pub fn add_failed(&mut self, seq: Seq) {
        self.oldest_failed = Some(self.oldest_failed.map_or(seq, |oldest| oldest.min(seq)));
    }

    /// Returns the last item that may run in an ordered job, if any is holding up the rest.
    pub fn get_barrier(&self) -> Option<Seq> {
        if !self.is_ordered {
            return None;
        }
        let deferred = self.deferred.first().copied();
        let unresolved = self.unresolved.first().copied();
        [deferred, unresolved, self.oldest_failed]
            .into_iter()
            .flatten()
            .min()
    }

    /// Returns how many more items the next run could take, counting only those up to `last_seq`.
    pub fn count_missing_items(&self, last_seq: Seq) -> usize {
        let runnable = self.runnable.range(..=last_seq);
        self.batch_size - runnable.take(self.batch_size).count()
    }

    /// Returns the first item of the next run.
    pub fn get_next_item(&self) -> Option<&Item> {
        self.iter_startable().next().map(|entry| &entry.item)
    }

    fn iter_startable(&self) -> impl Iterator<Item = &Entry> {
        let last_seq = self.get_barrier().unwrap_or(Seq::MAX);
        let runnable = self.runnable.range(..=last_seq);
        runnable.map(|seq| &self.entries[seq])
    }

    /// Returns the items of the next run. No two have the same result name.
    pub fn select_batch(&self) -> Vec<Seq> {
        let mut batch = Vec::new();
        let mut result_names = HashSet::new();
        let mut max_size = self.batch_size;
        for entry in self.iter_startable().take(self.batch_size) {
            max_size = max_size.min(entry.max_batch_size);
            if batch.len() >= max_size {
                break;
            }
            if max_size == 1 || result_names.insert(get_result_name(&entry.item)) {
                batch.push(entry.item.seq);
            } else if self.is_ordered {
                break;
            }
        }
        batch
    }

    /// Returns the items that could run alone now if their delays were ignored, oldest first.
    pub fn iter_probe_candidates(&self) -> impl Iterator<Item = &Item> {
        let entries = self.entries.values().filter(|entry| entry.is_queued());
        entries.map(|entry| &entry.item).filter(|item| {
            item.ordering_key.as_ref().is_none_or(|key| {
                let group = &self.groups[key];
                group.active_items.is_empty() && group.members.first() == Some(&item.seq)
            })
        })
    }

    /// Makes the items whose delays have ended by `now` ready.
    pub fn expire_delays(&mut self, now: BootInstant) {
        while let Some(&(due, seq)) = self.timers.first()
            && due <= now
        {
            self.set_stage(seq, Stage::Ready);
        }
    }

    /// Makes `seq` ready if it is a delayed item.
    pub fn cancel_retry_delay(&mut self, seq: Seq) {
        let stage = self.entries.get(&seq).map(|entry| entry.stage);
        if matches!(stage, Some(Stage::Delayed(_))) {
            self.set_stage(seq, Stage::Ready);
        }
    }

    /// Returns the oldest open item with the ordering key `key`.
    pub fn get_group_head(&self, key: &str) -> Option<Seq> {
        self.groups.get(key)?.members.first().copied()
    }

    /// Returns when the next delay ends.
    pub fn get_deadline(&self) -> Option<BootInstant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn get_oldest_deferred(&self) -> Option<&Item> {
        self.deferred.first().map(|seq| self.get_item(*seq))
    }

    pub fn get_oldest_runnable(&self) -> Option<&Item> {
        self.runnable.first().map(|seq| self.get_item(*seq))
    }

    pub fn count_items(&self) -> usize {
        self.entries.len()
    }

    pub fn count_runnable(&self) -> usize {
        self.runnable.len()
    }

    pub fn count_ready(&self) -> usize {
        self.ready_count
    }

    pub fn count_delayed(&self) -> usize {
        self.timers.len()
    }
}

impl Entry {
    /// Returns true if the item is ready or delayed, so that no operation is using it.
    pub fn is_queued(&self) -> bool {
        matches!(self.stage, Stage::Ready | Stage::Delayed(_))
    }
}

/// Returns the name that a command is likely to give the item's result in a shared `{out}`.
fn get_result_name(item: &Item) -> OsString {
    let path = Path::new(&item.name);
    match item.input {
        Input::Inline { .. } => path.file_name().unwrap_or(&item.name).to_owned(),
        // The filesystem may ignore case.
        Input::Claimed(_) | Input::InPlace(_) => {
            path.file_stem().unwrap_or_default().to_ascii_lowercase()
        }
    }
}
