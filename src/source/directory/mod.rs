//! A directory. Scans decide; kernel events only bring the check of one entry forward.
//!
//! | Module | Decides |
//! |---|---|
//! | `filter`, `names` | Which names are items |
//! | `hierarchy`, `destinations` | Which subdirectories are searched, and their mounts |
//! | `readiness` | Whether an entry is complete |
//! | `queue`, `heap`, `blocked` | When an entry is examined again, and the order of items |
//! | `scan`, `events`, `take` | The three ways in which the job drives the source |
//! | `listing` | What `poll items` and `--dry-run` show |

mod blocked;
mod claim_errors;
mod destinations;
mod events;
mod filter;
mod heap;
mod hierarchy;
mod listing;
mod marker;
mod names;
mod queue;
mod readiness;
mod scan;
mod scanned_mounts;
mod sidecars;
mod take;
mod watch;

pub use listing::{ListedEntry, list_entries};

use super::{Delivery, ScanTransaction, Source, SourceStatus, TakeOrder};
use crate::config::directory::DirectoryConfig;
use crate::config::job::Trigger;
use crate::fs::dir::Dir;
use crate::model::claim::EntryKind;
use crate::model::{Item, StateChanges};
use crate::state::log::Level;
use crate::store::claimed::{ClaimedStore, Selection, Selector};
use crate::store::in_place::{ClaimingStore, InPlaceStore, PathSelector, RunAdopter, SeenFiles};
use crate::store::{ItemStore, JobContext, RunMode};
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use anyhow::Result;
use claim_errors::ClaimErrors;
use destinations::Destinations;
use filter::{EntryClass, Filter};
use hierarchy::Hierarchy;
use marker::MarkerTracker;
use queue::CandidateQueue;
use readiness::Inspector;
use rustix::fs::FileType;
use scanned_mounts::ScannedMounts;
use sidecars::StemIndex;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// How often a directory that is unavailable is opened again.
const REOPEN_INTERVAL: Duration = Duration::from_secs(1);

/// Runs the start-up checks of the directory and its store, and opens both.
pub fn open_source(
    context: &JobContext,
    config: &DirectoryConfig,
) -> Result<(Box<dyn Source>, Arc<dyn ItemStore>)> {
    let (ledger, job_id) = (&*context.ledger, context.job_id);
    let filter = Arc::new(Filter::new(config)?);
    let seen = Arc::new(SeenFiles::load(ledger, job_id)?);
    let selector = create_path_selector(config, filter.clone());
    let adopter = RunAdopter::new(context, seen.clone(), selector);
    let (backend, store): (_, Arc<dyn ItemStore>) = if config.claims_files() {
        let claimed = Arc::new(ClaimedStore::open(
            context,
            config,
            create_selector(config)?,
        )?);
        let store = ClaimingStore {
            context: context.clone(),
            claimed: claimed.clone(),
            seen: seen.clone(),
            adopter,
        };
        (Backend::Claimed(claimed), Arc::new(store))
    } else {
        let store = Arc::new(InPlaceStore::open(context, config, seen.clone(), adopter)?);
        (Backend::InPlace(store.clone()), store)
    };
    let state = SourceState {
        follows_events: context.mode == RunMode::Continuous
            && matches!(context.job.trigger, Trigger::Interval(_)),
        context: context.clone(),
        config: Arc::new(config.clone()),
        backend,
        filter,
        seen,
        scanned_mounts: ScannedMounts::load(ledger, job_id)?,
        claim_errors: ClaimErrors::load(ledger, job_id)?,
        stems: None,
        markers: MarkerTracker::default(),
        pending_directories: BTreeSet::new(),
        is_available: false,
        rescan_at: None,
        scanned_at: BootInstant::default(),
        scan_duration: Duration::ZERO,
    };
    let source = DirectorySource {
        state,
        initial_destinations: Destinations::load(&context.job, config, job_id, ledger)?,
        queue: None,
    };
    Ok((Box::new(source), store))
}

/// Returns the test of whether a scan would find an item at a path.
fn create_path_selector(config: &DirectoryConfig, filter: Arc<Filter>) -> PathSelector {
    let file_type = match config.takes_directories {
        true => FileType::Directory,
        false => FileType::RegularFile,
    };
    Box::new(move |path| {
        let is_searched = |parent: &Path| {
            parent.as_os_str().is_empty()
                || filter.classify_entry(parent, FileType::Directory) == EntryClass::Subdirectory
        };
        filter.classify_entry(path, file_type) == EntryClass::Item
            && path.ancestors().skip(1).all(is_searched)
    })
}

/// Returns the filter with which the store assigns recovered claims to jobs.
fn create_selector(config: &DirectoryConfig) -> Result<Selector> {
    let mut claiming_jobs = config.clone();
    claiming_jobs.sibling_jobs.retain(|job| job.claims_files);
    let filter = Filter::new(&claiming_jobs)?;
    Ok(Box::new(move |path, kind| {
        let file_type = match kind {
            EntryKind::File => FileType::RegularFile,
            EntryKind::Directory => FileType::Directory,
        };
        let class = filter.classify_entry(path, file_type);
        match filter.get_owner(class) {
            Some(_) if class == EntryClass::Item => Selection::ThisJob,
            Some(owner) if owner.takes_directories == file_type.is_dir() => Selection::SiblingJob,
            _ => Selection::NoJob,
        }
    }))
}

/// The store that turns ready entries into items.
enum Backend {
    Claimed(Arc<ClaimedStore>),
    InPlace(Arc<InPlaceStore>),
}

impl Backend {
    /// Returns the directory and its mount point, or `None` while the previous one is in use.
    fn open_root(&self) -> Result<Option<(Arc<Dir>, PathBuf)>> {
        match self {
            Self::Claimed(store) => Ok(store
                .open_root()?
                .map(|root| (root, store.get_mount_point()))),
            Self::InPlace(store) => store.open_root().map(Some),
        }
    }

    fn may_block(&self) -> bool {
        match self {
            Self::Claimed(store) => store.may_block(),
            Self::InPlace(store) => store.may_block(),
        }
    }
}

/// The part of the source that outlives an open directory.
struct SourceState {
    context: JobContext,
    config: Arc<DirectoryConfig>,
    backend: Backend,
    filter: Arc<Filter>,
    seen: Arc<SeenFiles>,
    scanned_mounts: ScannedMounts,
    claim_errors: ClaimErrors,
    /// Present if claimed files can share a sidecar.
    stems: Option<StemIndex>,
    markers: MarkerTracker,
    /// Subdirectories to walk because of an event.
    pending_directories: BTreeSet<PathBuf>,
    /// False with `--once` or a cron trigger, where only a scan finds new entries.
    follows_events: bool,
    /// Whether the last scan succeeded, and the directory has not been found replaced since.
    is_available: bool,
    rescan_at: Option<BootInstant>,
    scanned_at: BootInstant,
    scan_duration: Duration,
}

impl SourceState {
    fn request_rescan(&mut self, delay: Duration) {
        let time = BootInstant::now() + delay;
        self.rescan_at = Some(self.rescan_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// Ends each operation on `queue`.
    fn finish_operation(&mut self, queue: &mut CandidateQueue) {
        queue.inspector.hierarchy.close_cached_directories();
        if std::mem::take(&mut queue.needs_hashing) && self.follows_events {
            // Bounds the share of time that scans take while metadata keeps changing.
            self.request_rescan(watch::CREATE_DEBOUNCE.max(self.scan_duration * 4));
        }
        if let Some(message) = queue.take_log_message() {
            let name = &self.context.job.name;
            self.context
                .log
                .line(Level::Info, format_args!("[{name}] {message}"));
        }
    }
}

struct DirectorySource {
    state: SourceState,
    /// Moves into `queue` at the first scan.
    initial_destinations: Destinations,
    /// The candidates of the directory that was opened last.
    queue: Option<CandidateQueue>,
}

impl DirectorySource {
    /// Starts a new queue unless the present one belongs to `root`.
    fn attach_directory(
        &mut self,
        root: Arc<Dir>,
    ) -> Result<(&mut SourceState, &mut CandidateQueue)> {
        let is_replaced =
            |queue: &mut CandidateQueue| !Arc::ptr_eq(&queue.inspector.hierarchy.root, &root);
        if let Some(previous) = self.queue.take_if(is_replaced) {
            self.initial_destinations = previous.inspector.hierarchy.destinations;
        }
        let state = &mut self.state;
        let queue = match self.queue.take() {
            Some(queue) => queue,
            None => {
                let mut hierarchy = Hierarchy::new(root, state.filter.clone())?;
                hierarchy.destinations = std::mem::take(&mut self.initial_destinations);
                let inspector = Inspector::new(state.config.clone(), hierarchy, state.seen.clone());
                CandidateQueue::new(inspector, state.context.job.spec.ordered)
            }
        };
        Ok((state, self.queue.insert(queue)))
    }

    /// Returns the queue while events and timers are handled.
    fn get_active_queue(&self) -> Option<&CandidateQueue> {
        self.state.is_available.then_some(self.queue.as_ref()?)
    }

    fn get_deadline(&self) -> Option<BootInstant> {
        let queue = self.get_active_queue()?;
        if !self.state.pending_directories.is_empty() || self.state.seen.has_returned_paths() {
            return Some(BootInstant::default());
        }
        let deadlines = [
            queue.get_deadline(),
            queue.inspector.watch.get_deadline(),
            self.state.claim_errors.get_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }
}

impl Source for DirectorySource {
    fn get_delivery(&self) -> Delivery {
        Delivery::Candidates
    }

    fn scan_source(&mut self, scan: &mut ScanTransaction) -> Result<()> {
        self.state.rescan_at = None;
        self.state.is_available = false;
        let result = self.state.backend.open_root().and_then(|opened| {
            let Some((root, mount_point)) = opened else {
                return Ok(());
            };
            let (state, queue) = self.attach_directory(root)?;
            let result = state.scan_directory(queue, &mount_point, scan);
            state.is_available = result.is_ok();
            state.finish_operation(queue);
            result
        });
        if !self.state.is_available {
            self.state.request_rescan(REOPEN_INTERVAL);
        }
        result
    }

    fn may_block(&self) -> bool {
        let has_remote_mount =
            |queue: &CandidateQueue| queue.inspector.hierarchy.has_remote_mount();
        self.state.config.takes_directories
            || !self.state.pending_directories.is_empty()
            || self.state.backend.may_block()
            || self.queue.as_ref().is_some_and(has_remote_mount)
    }

    fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        if let Some(queue) = self.get_active_queue() {
            queue.inspector.watch.register_fds(poll_set);
        }
        poll_set.add_deadline(self.get_deadline());
    }

    fn has_events(&self, ready: &ReadySet, now: BootInstant) -> bool {
        let is_readable = |queue: &CandidateQueue| queue.inspector.watch.is_readable(ready);
        self.get_active_queue().is_some_and(is_readable)
            || self.get_deadline().is_some_and(|deadline| deadline <= now)
    }

    fn handle_events(&mut self, ready: &ReadySet) {
        if let (true, Some(queue)) = (self.state.is_available, &mut self.queue) {
            self.state.process_events(queue, ready);
            self.state.finish_operation(queue);
        }
    }

    fn take_items(
        &mut self,
        count: usize,
        order: TakeOrder,
        state: &mut StateChanges,
    ) -> Vec<Item> {
        let (true, Some(queue)) = (self.state.is_available, &mut self.queue) else {
            return Vec::new();
        };
        let items = self.state.create_items(queue, count, order, state);
        self.state.finish_operation(queue);
        items
    }

    fn get_status(&self) -> SourceStatus {
        let mut status = match self.get_active_queue() {
            Some(queue) => queue.get_status(self.state.scanned_at),
            None => SourceStatus::default(),
        };
        status.expects_candidates |= self.get_deadline() == Some(BootInstant::default());
        status.rescan_at = self.state.rescan_at;
        status.claim_error = self
            .state
            .claim_errors
            .get_latest()
            .map(|(_, error)| error.clone());
        status
    }
}
