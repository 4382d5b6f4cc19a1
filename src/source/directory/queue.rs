//! The candidates of one job. Each is in exactly one of three sets: settling, blocked or ready.
//!
//! An entry is examined again whenever it leaves a set, so changes and removals need no tracking.

use super::blocked::{BlockedEntry, BlockedSet};
use super::heap::{HeapEntry, PathHeap};
use super::readiness::{
    BlockReason, Candidate, CheckLevel, Inspector, NETWORK_SETTLE, Observation, WriterStatus,
    get_sort_key, to_timestamp,
};
use super::watch::CREATE_DEBOUNCE;
use crate::fs::dir::split_path;
use crate::source::{SourceStatus, TakeOrder};
use crate::util::clock::{BootInstant, Clocks};
use crate::util::text::{escape_for_display, format_duration};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The kernel reports a close just before it stops counting the writer.
const MIN_RECHECK_DELAY: Duration = Duration::from_micros(200);
const MAX_RECHECK_DELAY: Duration = Duration::from_secs(30);
/// A writer that finishes before the recheck delay reaches this is not logged.
const MIN_LOGGED_DELAY: Duration = Duration::from_millis(200);
/// Bounds the entries that one call examines in vain, so that the job's loop is not delayed.
const MAX_CHECKS_PER_CALL: usize = 2000;

/// What caused the check of an entry.
#[derive(Clone, Copy, PartialEq)]
pub enum CheckTrigger {
    /// The kernel reported a close after writing, or a rename.
    WriteClosed,
    /// A scan, a timer or any other event.
    Other,
}

/// With `--ordered` and sidecars, the unready entries, which no newer one may overtake.
#[derive(Default)]
struct Barriers {
    sort_keys: HashMap<PathBuf, i64>,
    /// By key, directory and name, as in a `PathHeap`.
    sorted: BTreeSet<(i64, OsString, OsString)>,
}

impl Barriers {
    fn set_barrier(&mut self, path: &Path, sort_key: Option<i64>) {
        let (directory, name) = split_path(path);
        if let Some(old_key) = self.sort_keys.remove(path) {
            self.sorted
                .remove(&(old_key, directory.into(), name.into()));
        }
        if let Some(sort_key) = sort_key {
            self.sort_keys.insert(path.to_owned(), sort_key);
            self.sorted
                .insert((sort_key, directory.into(), name.into()));
        }
    }
}

/// The candidates, by relative path.
pub struct CandidateQueue {
    /// Examines the entries.
    pub inspector: Inspector,
    /// The entries that wait for more than their settle time.
    pub blocked: BlockedSet,
    /// Whether an entry was dropped because only a scan may compute its hash.
    pub needs_hashing: bool,
    settling: PathHeap<BootInstant>,
    ready: PathHeap<i64>,
    /// The hashes of the paths in `settling` and `ready`.
    queued_paths: HashSet<u64>,
    /// The hashes of the paths for which events, or the longer settle time, rule out a writer.
    trusted_paths: HashSet<u64>,
    hasher: RandomState,
    barriers: Option<Barriers>,
    arrival_count: u64,
    /// When `ready` last ceased to be empty.
    ready_since: Clocks,
    /// The longest settle time that has applied to an entry.
    max_settle_time: Duration,
    /// The first entry that began to wait since the last log line, and how many did.
    pending_log_message: Option<(String, usize)>,
}

impl AsMut<super::hierarchy::Hierarchy> for CandidateQueue {
    fn as_mut(&mut self) -> &mut super::hierarchy::Hierarchy {
        &mut self.inspector.hierarchy
    }
}

impl CandidateQueue {
    /// Creates an empty queue.
    pub fn new(inspector: Inspector, is_ordered: bool) -> Self {
        let has_barriers = is_ordered && !inspector.config.selection.sidecars.is_empty();
        Self {
            inspector,
            blocked: BlockedSet::default(),
            needs_hashing: false,
            settling: PathHeap::default(),
            ready: PathHeap::default(),
            queued_paths: HashSet::new(),
            trusted_paths: HashSet::new(),
            hasher: RandomState::new(),
            barriers: has_barriers.then(Barriers::default),
            arrival_count: 0,
            ready_since: Clocks::now(),
            max_settle_time: CREATE_DEBOUNCE,
            pending_log_message: None,
        }
    }

    /// Returns the hash by which sets hold `path`. Senders cannot predict it.
    pub fn hash_path(&self, path: &Path) -> u64 {
        self.hasher.hash_one(path.as_os_str())
    }

    /// Returns true if `path` is settling or ready.
    pub fn is_queued(&self, path: &Path) -> bool {
        !self.queued_paths.is_empty() && self.queued_paths.contains(&self.hash_path(path))
    }

    /// Returns true if `path` is blocked, also by a marker.
    pub fn is_blocked(&self, path: &Path) -> bool {
        let is_in_group = |marker| {
            self.blocked
                .contains_marker_file(&path.with_file_name(marker), self.hash_path(path))
        };
        self.blocked.contains(path) || self.inspector.get_file_marker().is_some_and(is_in_group)
    }

    /// Records whether events have covered every write to `path`.
    pub fn set_trusted(&mut self, path: &Path, is_trusted: bool) {
        if is_trusted && self.inspector.config.settle.is_none() {
            self.trusted_paths.insert(self.hash_path(path));
        } else if !self.trusted_paths.is_empty() {
            self.trusted_paths.remove(&self.hash_path(path));
        }
    }

    /// Called when events were lost.
    pub fn clear_trusted_paths(&mut self) {
        self.trusted_paths = HashSet::new();
    }

    /// Returns when `handle_timers` has work.
    pub fn get_deadline(&self) -> Option<BootInstant> {
        let recheck_at = self.blocked.get_next_recheck().map(|(time, _)| *time);
        self.settling
            .get_first_key()
            .into_iter()
            .chain(recheck_at)
            .min()
    }

    /// Returns the number of ready entries, or 0 while the oldest waits behind a barrier.
    fn count_takeable(&self) -> usize {
        match self
            .barriers
            .as_ref()
            .and_then(|barriers| barriers.sorted.first())
        {
            Some((key, directory, name))
                if self
                    .ready
                    .is_first_after(*key, &Path::new(directory).join(name)) =>
            {
                0
            }
            _ => self.ready.len(),
        }
    }

    /// Returns the status of the candidates, given the end of the last scan.
    pub fn get_status(&self, scanned_at: BootInstant) -> SourceStatus {
        let ready_count = self.count_takeable();
        let wait_limit = scanned_at + self.max_settle_time + Duration::from_millis(10);
        let oldest_ready = self.ready.get_first_key().map(|sort_key| {
            let modified_at = self.ready_since.to_boot_instant(to_timestamp(sort_key));
            modified_at.clamp(
                self.ready_since.boot,
                BootInstant::now().max(self.ready_since.boot),
            )
        });
        SourceStatus {
            ready_count,
            unready_count: self.settling.len() + self.blocked.len() + self.ready.len()
                - ready_count,
            arrival_count: self.arrival_count,
            expects_candidates: self.get_deadline().is_some_and(|next| next <= wait_limit),
            oldest_since: oldest_ready
                .into_iter()
                .chain(self.blocked.get_oldest_time())
                .min(),
            blocked: self.blocked.describe_oldest(),
            ..SourceStatus::default()
        }
    }

    /// Returns a log line about the entries that began to wait since the last call.
    pub fn take_log_message(&mut self) -> Option<String> {
        match self.pending_log_message.take()? {
            (message, 1) => Some(message),
            (message, count) => Some(format!("{message} (and {} more waiting)", count - 1)),
        }
    }

    fn add_log_message(&mut self, path: &Path, reason: impl Display) {
        let create_message = || (format!("{}: {reason}", escape_for_display(path)), 0);
        self.pending_log_message
            .get_or_insert_with(create_message)
            .1 += 1;
    }

    fn set_barrier(&mut self, path: &Path, sort_key: Option<i64>) {
        if let Some(barriers) = &mut self.barriers {
            barriers.set_barrier(path, sort_key);
        }
    }

    /// Examines `path`, which the filter selects, and puts it into the set where it belongs.
    pub fn check_entry(&mut self, path: &Path, trigger: CheckTrigger) {
        if self.is_queued(path) {
            return;
        }
        let previous = self.blocked.remove(path);
        if let Some(entry) = &previous
            && self.inspector.is_still_blocked(&entry.reason)
        {
            let delay = match (trigger, entry.recheck) {
                (CheckTrigger::Other, Some((_, delay))) => (delay * 2).min(MAX_RECHECK_DELAY),
                _ => MIN_RECHECK_DELAY,
            };
            let (reason, unchanged) = (entry.reason.clone(), entry.unchanged);
            return self.block_entry(path, reason, previous, unchanged, Some(delay));
        }
        let observation = self.inspector.observe_entry(path, CheckLevel::Metadata);
        self.place_entry(path, observation, previous, trigger);
    }

    /// Puts `path`, which is in no set, where `observation` says. `previous` is its last state.
    pub fn place_entry(
        &mut self,
        path: &Path,
        observation: Observation,
        previous: Option<BlockedEntry>,
        trigger: CheckTrigger,
    ) {
        if let Some(marker) = self.inspector.get_file_marker() {
            let (marker, path_hash) = (path.with_file_name(marker), self.hash_path(path));
            if let Observation::Blocked(reason @ BlockReason::Marker(_), _) = &observation {
                if self.blocked.insert_marker_file(&marker, path_hash) {
                    self.add_log_message(path, reason.describe_for(path));
                }
                return self.set_barrier(path, None);
            }
            self.blocked.remove_marker_file(&marker, path_hash);
        }
        match observation {
            Observation::Candidate(candidate) => {
                self.place_candidate(path, &candidate, previous, trigger);
            }
            Observation::Blocked(reason, stat) => {
                // Events do not reach the inside of a tree.
                let delay =
                    matches!(reason, BlockReason::TemporaryName(_)).then_some(CREATE_DEBOUNCE);
                self.set_barrier(path, stat.as_ref().map(get_sort_key));
                self.block_entry(path, reason, previous, None, delay);
            }
            other => {
                self.needs_hashing |= matches!(other, Observation::NeedsHash(..));
                self.set_barrier(path, None);
            }
        }
    }

    fn place_candidate(
        &mut self,
        path: &Path,
        candidate: &Candidate,
        previous: Option<BlockedEntry>,
        trigger: CheckTrigger,
    ) {
        let now = Clocks::now();
        let unchanged_since = match previous.as_ref().and_then(|entry| entry.unchanged) {
            Some((checksum, since)) if checksum == candidate.checksum => since,
            _ => self.inspector.get_unchanged_since(candidate, now),
        };
        let previous_reason = previous.as_ref().map(|entry| &entry.reason);
        let awaits_writer = previous_reason == Some(&BlockReason::UnknownWriter)
            && !self.trusted_paths.contains(&self.hash_path(path));
        let is_finished = trigger == CheckTrigger::WriteClosed;
        let due = unchanged_since
            + match awaits_writer {
                true => NETWORK_SETTLE,
                false => self.inspector.get_required_age(candidate, is_finished),
            };
        if due <= now.boot {
            if awaits_writer {
                self.set_trusted(path, true);
            }
            // Entries that could not be claimed go last, so that they cannot starve the others.
            let sort_key = match previous_reason {
                Some(BlockReason::ClaimError(_)) => i64::MAX,
                _ => get_sort_key(&candidate.snapshot.stat),
            };
            return self.push_ready(path, sort_key, candidate.checksum);
        }
        let settle_time = self.inspector.get_settle_time(candidate.mount_kind);
        self.max_settle_time = self.max_settle_time.max(settle_time);
        self.set_barrier(path, Some(get_sort_key(&candidate.snapshot.stat)));
        if awaits_writer || candidate.snapshot.is_empty {
            let reason = if awaits_writer {
                BlockReason::UnknownWriter
            } else {
                BlockReason::Empty
            };
            let unchanged = Some((candidate.checksum, unchanged_since));
            let delay = due.saturating_duration_since(now.boot);
            return self.block_entry(path, reason, previous, unchanged, Some(delay));
        }
        let message = std::fmt::from_fn(|formatter| {
            write!(
                formatter,
                "waiting {} for it to settle",
                format_duration(settle_time)
            )
        });
        self.add_log_message(path, message);
        self.queued_paths.insert(self.hash_path(path));
        self.settling.push(due, path, candidate.checksum);
    }

    fn push_ready(&mut self, path: &Path, sort_key: i64, checksum: u32) {
        if self.ready.len() == 0 {
            self.ready_since = Clocks::now();
        }
        self.set_barrier(path, None);
        self.queued_paths.insert(self.hash_path(path));
        self.ready.push(sort_key, path, checksum);
        self.arrival_count += 1;
    }

    fn block_entry(
        &mut self,
        path: &Path,
        reason: BlockReason,
        previous: Option<BlockedEntry>,
        unchanged: Option<(u32, BootInstant)>,
        delay: Option<Duration>,
    ) {
        let previous = previous.filter(|previous| previous.reason == reason);
        let is_logged = |delay: Option<Duration>| match reason {
            BlockReason::Writer(_) => delay >= Some(MIN_LOGGED_DELAY),
            // The job reports it as its error.
            BlockReason::ClaimError(_) => false,
            _ => true,
        };
        let was_logged = |entry: &BlockedEntry| is_logged(entry.recheck.map(|(_, delay)| delay));
        if is_logged(delay) && !previous.as_ref().is_some_and(was_logged) {
            self.add_log_message(path, reason.describe_for(path));
        }
        let now = BootInstant::now();
        let entry = BlockedEntry {
            reason,
            blocked_since: previous.map_or(now, |previous| previous.blocked_since),
            unchanged,
            recheck: delay.map(|delay| (now + delay, delay)),
        };
        self.blocked.insert(path, entry);
    }

    /// Blocks an entry that `pop_ready` returned and that cannot be claimed.
    pub fn block_unclaimable(&mut self, path: &Path, checksum: u32, error: String) {
        let unchanged = Some((checksum, BootInstant::now() - Duration::MAX));
        self.block_entry(path, BlockReason::ClaimError(error), None, unchanged, None);
    }

    /// Checks the entries that wait for `sidecar`.
    pub fn handle_sidecar_change(&mut self, sidecar: &Path) {
        for path in self.blocked.list_awaiting_sidecar(sidecar) {
            self.check_entry(&path, CheckTrigger::WriteClosed);
        }
    }

    /// Checks the blocked entries whose reason `is_selected`.
    pub fn recheck_blocked(&mut self, is_selected: impl Fn(&BlockReason) -> bool) {
        for path in self.blocked.list_paths(is_selected) {
            self.check_entry(&path, CheckTrigger::Other);
        }
    }

    /// Removes the ready entries that do not exist, which a scan does not encounter.
    pub fn remove_absent_entries(&mut self) {
        self.ready.retain(|path| {
            let exists = self.inspector.stat_path(path).is_some();
            if !exists {
                self.queued_paths
                    .remove(&self.hasher.hash_one(path.as_os_str()));
            }
            exists
        });
    }

    /// Promotes the entries that have settled at `now`, and rechecks the blocked ones that are due.
    pub fn handle_timers(&mut self, now: BootInstant) {
        for _ in 0..MAX_CHECKS_PER_CALL {
            if self.settling.get_first_key().is_some_and(|due| due <= now)
                && let Some(entry) = self.settling.pop_first()
            {
                if let Some(candidate) = self.verify_entry(&entry, CheckLevel::Metadata) {
                    let sort_key = get_sort_key(&candidate.snapshot.stat);
                    self.push_ready(&entry.path, sort_key, entry.checksum);
                }
            } else if let Some((due, path)) = self.blocked.get_next_recheck()
                && *due <= now
            {
                self.check_entry(&path.clone(), CheckTrigger::Other);
            } else {
                break;
            }
        }
    }

    /// Removes and returns a ready entry that is complete at this moment. If it returns `None`,
    /// no entry is ready, or fewer are than before.
    pub fn pop_ready(&mut self, order: TakeOrder) -> Option<(PathBuf, Candidate)> {
        // An entry that has changed may be ready again at once.
        for _ in 0..self.ready.len().min(MAX_CHECKS_PER_CALL) {
            let entry = match order {
                _ if self.count_takeable() == 0 => return None,
                TakeOrder::Newest if self.barriers.is_none() => self.ready.pop_last()?,
                _ => self.ready.pop_first()?,
            };
            if let Some(candidate) = self.verify_entry(&entry, CheckLevel::Full)
                && !self.block_for_writer(&entry.path, &candidate)
            {
                self.set_trusted(&entry.path, false);
                return Some((entry.path, candidate));
            }
        }
        None
    }

    /// Blocks a settled `candidate` and returns true if it has, or may have, a writer.
    fn block_for_writer(&mut self, path: &Path, candidate: &Candidate) -> bool {
        let may_have_writer = self.inspector.needs_network_settle(candidate)
            && !self.trusted_paths.contains(&self.hash_path(path));
        if !may_have_writer && !matches!(candidate.writer, WriterStatus::Present(_)) {
            return false;
        }
        let now = Clocks::now();
        let settled_since = now.boot - self.inspector.get_required_age(candidate, true);
        let unchanged_since = self
            .inspector
            .get_unchanged_since(candidate, now)
            .min(settled_since);
        let (reason, delay) = match &candidate.writer {
            WriterStatus::Present(file) => (BlockReason::Writer(file.clone()), MIN_RECHECK_DELAY),
            _ if unchanged_since + NETWORK_SETTLE <= now.boot => return false,
            _ => {
                self.max_settle_time = self.max_settle_time.max(NETWORK_SETTLE);
                let delay = (unchanged_since + NETWORK_SETTLE).saturating_duration_since(now.boot);
                (BlockReason::UnknownWriter, delay)
            }
        };
        self.set_barrier(path, Some(get_sort_key(&candidate.snapshot.stat)));
        let unchanged = Some((candidate.checksum, unchanged_since));
        self.block_entry(path, reason, None, unchanged, Some(delay));
        true
    }

    /// Examines an entry that has left its heap. If it has changed, it starts over.
    fn verify_entry(&mut self, entry: &HeapEntry, level: CheckLevel) -> Option<Candidate> {
        self.queued_paths.remove(&self.hash_path(&entry.path));
        if self.queued_paths.len() < self.queued_paths.capacity() / 8 {
            self.queued_paths.shrink_to(64);
        }
        match self.inspector.observe_entry(&entry.path, level) {
            Observation::Candidate(candidate) if candidate.checksum == entry.checksum => {
                return Some(candidate);
            }
            // Its wait has been logged already.
            observation @ Observation::Candidate(_) => {
                let message = self.pending_log_message.take();
                self.place_entry(&entry.path, observation, None, CheckTrigger::Other);
                self.pending_log_message = message;
            }
            observation => self.place_entry(&entry.path, observation, None, CheckTrigger::Other),
        }
        None
    }
}
