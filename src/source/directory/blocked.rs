//! The entries that wait for something other than their settle time, with the indexes by which
//! timers and events find them.

use super::readiness::BlockReason;
use crate::state::heartbeat::TimestampedMessage;
use crate::util::clock::BootInstant;
use crate::util::text::escape_for_display;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// The state of one blocked entry.
pub struct BlockedEntry {
    /// Why it is not ready.
    pub reason: BlockReason,
    /// Since when it has had this reason.
    pub blocked_since: BootInstant,
    /// Its checksum, and since when that has been the same.
    pub unchanged: Option<(u32, BootInstant)>,
    /// When it is examined again without an event, and the delay that led to that time.
    pub recheck: Option<(BootInstant, Duration)>,
}

impl BlockedEntry {
    /// Returns true if the reason does not end by itself.
    fn is_indefinite(&self) -> bool {
        !matches!(self.reason, BlockReason::Empty | BlockReason::UnknownWriter)
    }
}

/// The files of one directory that wait for its marker. There may be millions, so only the hashes
/// of their paths are held, and the directory is listed when the marker arrives.
struct MarkerGroup {
    path_hashes: HashSet<u64>,
    blocked_since: BootInstant,
}

/// The blocked entries of one job, by relative path.
#[derive(Default)]
pub struct BlockedSet {
    entries: HashMap<Arc<Path>, BlockedEntry>,
    by_recheck_time: BTreeSet<(BootInstant, Arc<Path>)>,
    /// Only entries whose reason is indefinite.
    by_age: BTreeSet<(BootInstant, Arc<Path>)>,
    by_sidecar: HashMap<Arc<Path>, Vec<Arc<Path>>>,
    /// By the path of the marker.
    marker_groups: HashMap<Arc<Path>, MarkerGroup>,
    marker_file_count: usize,
    /// The marker whose group is oldest.
    oldest_marker: Option<Arc<Path>>,
}

impl BlockedSet {
    /// Returns the number of blocked entries.
    pub fn len(&self) -> usize {
        self.entries.len() + self.marker_file_count
    }

    /// Returns true if `path` was given to `insert`.
    pub fn contains(&self, path: &Path) -> bool {
        self.entries.contains_key(path)
    }

    /// Adds `path`, which must not be present.
    pub fn insert(&mut self, path: &Path, entry: BlockedEntry) {
        let path: Arc<Path> = path.into();
        if let Some((time, _)) = entry.recheck {
            self.by_recheck_time.insert((time, path.clone()));
        }
        if entry.is_indefinite() {
            self.by_age.insert((entry.blocked_since, path.clone()));
        }
        if let BlockReason::Sidecar(sidecar) = &entry.reason {
            let waiting = self.by_sidecar.entry(sidecar.as_path().into()).or_default();
            waiting.push(path.clone());
        }
        self.entries.insert(path, entry);
    }

    /// Reverses `insert`.
    pub fn remove(&mut self, path: &Path) -> Option<BlockedEntry> {
        if self.entries.is_empty() {
            return None;
        }
        let (path, entry) = self.entries.remove_entry(path)?;
        if let Some((time, _)) = entry.recheck {
            self.by_recheck_time.remove(&(time, path.clone()));
        }
        if let BlockReason::Sidecar(sidecar) = &entry.reason
            && let Some(waiting) = self.by_sidecar.get_mut(sidecar.as_path())
        {
            waiting.retain(|other| *other != path);
            if waiting.is_empty() {
                self.by_sidecar.remove(sidecar.as_path());
            }
        }
        self.by_age.remove(&(entry.blocked_since, path));
        Some(entry)
    }

    /// Returns the paths whose reason `is_selected`.
    pub fn list_paths(&self, is_selected: impl Fn(&BlockReason) -> bool) -> Vec<Arc<Path>> {
        let selected = self
            .entries
            .iter()
            .filter(|(_, entry)| is_selected(&entry.reason));
        selected.map(|(path, _)| path.clone()).collect()
    }

    /// Returns the paths that wait for `sidecar`.
    pub fn list_awaiting_sidecar(&self, sidecar: &Path) -> Vec<Arc<Path>> {
        self.by_sidecar.get(sidecar).cloned().unwrap_or_default()
    }

    /// Returns the earliest recheck.
    pub fn get_next_recheck(&self) -> Option<&(BootInstant, Arc<Path>)> {
        self.by_recheck_time.first()
    }

    /// Adds a file to the group of `marker`. Returns false if it was present.
    pub fn insert_marker_file(&mut self, marker: &Path, path_hash: u64) -> bool {
        let marker: Arc<Path> = marker.into();
        self.oldest_marker.get_or_insert_with(|| marker.clone());
        let group = self
            .marker_groups
            .entry(marker)
            .or_insert_with(|| MarkerGroup {
                path_hashes: HashSet::new(),
                blocked_since: BootInstant::now(),
            });
        let is_new = group.path_hashes.insert(path_hash);
        self.marker_file_count += usize::from(is_new);
        is_new
    }

    /// Returns true if the group of `marker` has the file.
    pub fn contains_marker_file(&self, marker: &Path, path_hash: u64) -> bool {
        let group = self.marker_groups.get(marker);
        group.is_some_and(|group| group.path_hashes.contains(&path_hash))
    }

    /// Reverses `insert_marker_file`.
    pub fn remove_marker_file(&mut self, marker: &Path, path_hash: u64) {
        let Some(group) = self.marker_groups.get_mut(marker) else {
            return;
        };
        self.marker_file_count -= usize::from(group.path_hashes.remove(&path_hash));
        if group.path_hashes.is_empty() {
            self.marker_groups.remove(marker);
            // The next scan finds the oldest of the others.
            self.oldest_marker.take_if(|oldest| **oldest == *marker);
        }
    }

    /// Removes the files that are not in `found_hashes`, after a scan.
    pub fn retain_marker_files(&mut self, found_hashes: &HashSet<u64>) {
        self.marker_groups.retain(|_, group| {
            group.path_hashes.retain(|hash| found_hashes.contains(hash));
            !group.path_hashes.is_empty()
        });
        let groups = &self.marker_groups;
        self.marker_file_count = groups.values().map(|group| group.path_hashes.len()).sum();
        let oldest = groups.iter().min_by_key(|(_, group)| group.blocked_since);
        self.oldest_marker = oldest.map(|(marker, _)| marker.clone());
    }

    fn find_oldest_group(&self) -> Option<(&Path, &MarkerGroup)> {
        let marker = self.oldest_marker.as_ref()?;
        Some((marker, self.marker_groups.get(marker)?))
    }

    /// Returns when the longest indefinite wait began.
    pub fn get_oldest_time(&self) -> Option<BootInstant> {
        let entry_time = self.by_age.first().map(|(time, _)| *time);
        let group_time = self
            .find_oldest_group()
            .map(|(_, group)| group.blocked_since);
        entry_time.into_iter().chain(group_time).min()
    }

    /// Describes the longest indefinite wait, as `NAME: REASON`.
    pub fn describe_oldest(&self) -> Option<TimestampedMessage> {
        let time = self.get_oldest_time()?;
        let message = match self.by_age.first() {
            Some((entry_time, path)) if *entry_time == time => {
                let reason = self.entries[path].reason.describe_for(path);
                format!("{}: {reason}", escape_for_display(&**path))
            }
            _ => {
                let (marker, group) = self.find_oldest_group()?;
                let reason = BlockReason::Marker(marker.to_owned());
                format!(
                    "{} file(s): {}",
                    group.path_hashes.len(),
                    reason.describe_for(marker)
                )
            }
        };
        Some(TimestampedMessage::new(message, time.to_timestamp()))
    }
}
