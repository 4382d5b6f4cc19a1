//! The store of files and directories that are claimed by a rename.

mod archive;
mod claim;
mod directory;
mod dismissal;
mod finalize;
mod inspection;
mod layout;
mod links;
mod lock;
mod marker;
mod origin;
mod owner;
mod prepare;
mod recovery;
mod reset;
mod retention;
mod sweep;
mod version;

pub use claim::{ClaimRequest, ClaimResult, SidecarRequest};
pub use recovery::{Selection, Selector};

use super::mounts::{MountMonitor, commit_state};
use super::{Finalization, FinalizeRequest, ItemStore, JobContext, Preparation, Recovery, RunMode};
use crate::config::directory::DirectoryConfig;
use crate::fs::dir::Dir;
use crate::model::claim::{ClaimLocation, EntryKind};
use crate::model::{CacheEpoch, Failure, Item, StateChanges, StateKind};
use crate::util::cancellation::CancellationToken;
use crate::util::lock_mutex;
use crate::util::text::{escape_for_display, format_error_chain};
use anyhow::{Result, anyhow};
use directory::{OpenDirectory, inspect_directory, open_root};
use finalize::{Finalizer, FlushScope};
use inspection::Inspection;
use layout::ClaimedItem;
use owner::{OwnerObserver, TakeoverPending};
use retention::{ExpiryIndex, get_cutoff, load_hour_prefixes};
use rustix::fs::Stat;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The directory, in a job's directory, that holds its claims.
pub const WORKING_DIRECTORY: &str = ".working";

/// The time for which the inspection of `is_quick_to_finalize` also serves `finalize_runs`.
const MAX_INSPECTION_AGE: Duration = Duration::from_millis(10);

/// The inspection of a lone item that is about to be finalized.
struct CachedInspection {
    output_directory: Option<PathBuf>,
    inspection: Inspection,
    inspected_at: Instant,
}

/// The store of a job with `--after move` or `--after delete`.
pub struct ClaimedStore {
    context: JobContext,
    config: Arc<DirectoryConfig>,
    selector: Selector,
    mounts: MountMonitor,
    /// `None` in an inspection, and while the directory cannot be opened.
    current: Mutex<Option<Arc<OpenDirectory>>>,
    /// The directory before the last reopening, while it has claims that no attempt has used.
    previous: Mutex<Option<Arc<OpenDirectory>>>,
    /// Also held while the directory is opened.
    owner_observer: Mutex<OwnerObserver>,
    cached_inspection: Mutex<Option<CachedInspection>>,
    expiry_index: Mutex<ExpiryIndex>,
}

impl ClaimedStore {
    /// Runs the start-up checks, and locks the directory. If the job has used the directory before
    /// and it or its mount is absent, this succeeds and `open_root` fails until it is back.
    pub fn open(
        context: &JobContext,
        config: &DirectoryConfig,
        selector: Selector,
    ) -> Result<Self> {
        let store = Self {
            context: context.clone(),
            config: Arc::new(config.clone()),
            selector,
            mounts: MountMonitor::load(context, std::path::absolute(&config.path)?)?,
            current: Mutex::default(),
            previous: Mutex::default(),
            owner_observer: Mutex::default(),
            cached_inspection: Mutex::default(),
            expiry_index: Mutex::default(),
        };
        let root = match store
            .mounts
            .check_source_mount()
            .and_then(|()| open_root(config))
        {
            Err(_) if store.mounts.has_used_directory() => return Ok(store),
            root => root?,
        };
        if context.mode == RunMode::Inspect {
            inspect_directory(context, config, &root)?;
            return Ok(store);
        }
        match store.open_directory() {
            Err(error) if !error.is::<TakeoverPending>() => Err(error),
            _ => Ok(store),
        }
    }

    fn get_current(&self) -> Option<Arc<OpenDirectory>> {
        lock_mutex(&self.current).clone()
    }

    /// Returns the directory that the path leads to, or `None` while runs in another have yet to be
    /// finalized.
    fn open_directory(&self) -> Result<Option<Arc<OpenDirectory>>> {
        let mut observer = lock_mutex(&self.owner_observer);
        self.mounts.check_source_mount()?;
        let current = self.get_current();
        if let Some(current) = &current
            && current.is_reachable()
            && current.lock.is_held(current.get_working())
        {
            current.lock.check_ownership(&self.config.path)?;
            return Ok(Some(current.clone()));
        }
        let root = open_root(&self.config)?;
        if let Some(current) = current {
            let state = lock_mutex(&current.state);
            if !state.running_ids.is_empty() {
                current.lock.check_ownership(&self.config.path)?;
                return Ok(None);
            }
            // After a takeover the claims are another poller's, and the lock must be released.
            let can_put_back = !state.unused_directories.is_empty() && !current.is_reachable();
            drop(state);
            lock_mutex(&self.current).take();
            *lock_mutex(&self.previous) = can_put_back.then_some(current);
        }
        let opened = Arc::new(OpenDirectory::open(
            &self.context,
            &self.config,
            root,
            &mut observer,
        )?);
        *lock_mutex(&self.current) = Some(opened.clone());
        // An absent destination is reported by `check_available`.
        let _ = self.mounts.refresh_mounts();
        Ok(Some(opened))
    }

    /// Returns the directory in which commands find their inputs, after as few checks as possible.
    fn get_reachable_directory(&self) -> Result<Arc<OpenDirectory>> {
        if let Some(current) = self.get_current()
            && current.lock.check_ownership(&self.config.path).is_ok()
            && current.is_reachable()
        {
            return Ok(current);
        }
        self.open_directory()?.ok_or_else(|| {
            anyhow!(
                "the directory {} was replaced; waiting for the commands that run in the previous one",
                escape_for_display(&self.config.path)
            )
        })
    }

    /// Returns the directory that holds the claims of `items`, even if it has been renamed.
    fn get_directory_of(&self, items: &[Item]) -> Result<Arc<OpenDirectory>> {
        if let Some(current) = self.get_current()
            && items
                .first()
                .is_some_and(|item| lock_mutex(&current.state).running_ids.contains(&item.id))
        {
            return Ok(current);
        }
        self.get_reachable_directory()
    }

    /// Returns the job's directory, after checking its mount and reopening it if its path leads
    /// elsewhere. A result that is not `Arc::ptr_eq` to the previous one is another directory.
    /// Returns `None` while runs in the previous directory have yet to be finalized.
    pub fn open_root(&self) -> Result<Option<Arc<Dir>>> {
        if self.context.mode == RunMode::Inspect {
            self.mounts.check_source_mount()?;
            return Ok(Some(Arc::new(open_root(&self.config)?)));
        }
        Ok(self
            .open_directory()?
            .map(|directory| directory.root.clone()))
    }

    /// Returns true if `claim_entries` may be called: the path still leads to the open directory,
    /// this poller owns it, and its claims are recovered. Makes one system call.
    pub fn can_claim(&self) -> bool {
        self.get_current().is_some_and(|directory| {
            lock_mutex(&directory.state).recovered_at.is_some()
                && directory.lock.check_ownership(&self.config.path).is_ok()
                && directory.is_reachable()
        })
    }

    /// Returns the mount point that held the directory at the last `open_root`.
    pub fn get_mount_point(&self) -> PathBuf {
        self.mounts.get_source_mount_point()
    }

    /// Claims the entries of one run, and returns one result for each.
    pub fn claim_entries(&self, requests: &[ClaimRequest]) -> Vec<ClaimResult> {
        match self.get_current() {
            Some(directory) => directory.claim_entries(requests),
            None => requests.iter().map(|_| ClaimResult::NotFound).collect(),
        }
    }

    /// Finalizes the marker at the relative `path` as soon as no claim from its directory is open,
    /// unless it then differs from `stat`. Call it once every file that it released is claimed.
    pub fn finalize_marker(&self, path: &Path, stat: &Stat) -> Result<()> {
        let directory = self.get_reachable_directory()?;
        lock_mutex(&directory.lock.registry)
            .pending_markers
            .insert(path.to_owned(), *stat);
        if directory.needs_recovery() {
            return Ok(());
        }
        self.mounts.check_mounts()?;
        let mut state = StateChanges::new();
        let result = directory.finalize_markers(&mut state);
        lock_mutex(&self.expiry_index).add_records(&state);
        commit_state(&self.context, state).and(result)
    }

    /// If `item` was claimed ahead from a directory that has since been replaced, puts it back
    /// there and returns true.
    fn return_to_previous_directory(&self, item: &mut Item) -> bool {
        let Some(previous) = lock_mutex(&self.previous).clone() else {
            return false;
        };
        let is_returned = previous.is_unused(item) && previous.put_back(item).is_ok();
        if lock_mutex(&previous.state).unused_directories.is_empty() {
            lock_mutex(&self.previous).take();
        }
        is_returned
    }

    fn inspect_request(
        &self,
        directory: &OpenDirectory,
        request: &FinalizeRequest,
    ) -> std::io::Result<Inspection> {
        let cached = lock_mutex(&self.cached_inspection).take_if(|cached| {
            matches!(&request.items[..], [item] if item.output_directory == cached.output_directory)
        });
        match cached {
            Some(cached) if cached.inspected_at.elapsed() < MAX_INSPECTION_AGE => {
                Ok(cached.inspection)
            }
            _ => directory.inspect_run(&request.items),
        }
    }
}

impl ItemStore for ClaimedStore {
    fn may_block(&self) -> bool {
        self.mounts.has_remote_mount()
    }

    fn check_available(&self) -> Result<()> {
        self.mounts.refresh_mounts()?;
        self.open_root().map(drop)
    }

    fn accept_mounts(&self) {
        self.mounts.accept_mounts();
    }

    fn needs_recovery(&self) -> bool {
        self.get_current()
            .is_none_or(|directory| directory.needs_recovery())
    }

    fn recover_claims(&self) -> Result<Recovery> {
        self.get_reachable_directory()?
            .recover_claims(&self.selector)
    }

    fn get_cache_epoch(&self) -> CacheEpoch {
        // The open directory is not replaced before its runs are finalized.
        let current = self.get_current();
        current.map_or_else(
            || self.mounts.get_cache_epoch(),
            |current| current.get_cache_epoch(),
        )
    }

    fn is_quick_to_prepare(&self, items: &[Item]) -> bool {
        let is_claimed_file = |item: &Item| {
            let input = item.get_claim();
            input.kind == EntryKind::File
                && matches!(
                    input.location,
                    ClaimLocation::Claim | ClaimLocation::Batch { .. }
                )
                && item.output_directory.is_none()
        };
        !self.may_block() && items.iter().all(is_claimed_file)
    }

    fn prepare_run(
        &self,
        items: &mut [Item],
        state: &mut StateChanges,
    ) -> Result<Vec<Preparation>> {
        self.mounts.check_mounts()?;
        let directory = self.get_reachable_directory()?;
        if lock_mutex(&self.previous).is_none() {
            return directory.prepare_run(items, state);
        }
        let mut preparations = vec![None; items.len()];
        let mut remaining = Vec::new();
        for (item, preparation) in items.iter_mut().zip(&mut preparations) {
            if self.return_to_previous_directory(item) {
                let reason = "the job's directory was replaced, so the file was put back into the previous one";
                *preparation = Some(Preparation::Obsolete(Failure::new(reason)));
            } else {
                remaining.push(item.clone());
            }
        }
        let mut prepared = directory
            .prepare_run(&mut remaining, state)?
            .into_iter()
            .zip(remaining);
        for (item, slot) in items.iter_mut().zip(&mut preparations) {
            if slot.is_none()
                && let Some((preparation, prepared_item)) = prepared.next()
            {
                (*slot, *item) = (Some(preparation), prepared_item);
            }
        }
        Ok(preparations.into_iter().flatten().collect())
    }

    fn is_quick_to_finalize(&self, request: &FinalizeRequest) -> bool {
        let ([item], Some(directory)) = (&request.items[..], self.get_current()) else {
            return false;
        };
        let destination = match item.state.get_kind() {
            StateKind::Succeeded => &self.config.done,
            _ => &self.config.failed,
        };
        if self.may_block()
            || self.mounts.is_on_other_mount(&destination.path)
            || item.get_claim().kind != EntryKind::File
        {
            return false;
        }
        let Ok(inspection) = directory.inspect_run(&request.items) else {
            return false;
        };
        let is_quick = inspection.list_created().next().is_none()
            && inspection
                .inputs
                .iter()
                .all(|input| input.get_observation().is_some())
            && directory.get_flush_scope(&request.items, &inspection) == FlushScope::Nothing
            && (item.get_claim().generation == 0 || item.state.get_kind() != StateKind::Failing);
        if is_quick && !request.has_survivors && item.output_directory.is_some() {
            *lock_mutex(&self.cached_inspection) = Some(CachedInspection {
                output_directory: item.output_directory.clone(),
                inspection,
                inspected_at: Instant::now(),
            });
        }
        is_quick
    }

    fn finalize_runs(
        &self,
        requests: &mut [FinalizeRequest],
        state: &mut StateChanges,
    ) -> Vec<Finalization> {
        let first_items = requests.first().map_or(&[][..], |request| &request.items);
        let directory = self.get_directory_of(first_items).and_then(|directory| {
            if directory.lock.is_taken_over() {
                directory.lock.check_ownership(&self.config.path)?;
            }
            Ok(directory)
        });
        let finalizations = match &directory {
            Ok(directory) => {
                let inspections = requests
                    .iter()
                    .map(|request| self.inspect_request(directory, request))
                    .collect();
                Finalizer::new(directory, &self.mounts, state).finalize_runs(requests, inspections)
            }
            Err(error) => {
                let failure = Failure::new(format_error_chain(error));
                vec![
                    Finalization::Error(failure);
                    requests.iter().map(|request| request.items.len()).sum()
                ]
            }
        };
        if let Some(current) = self.get_current() {
            let running_ids = &mut lock_mutex(&current.state).running_ids;
            for item in requests.iter().flat_map(|request| &request.items) {
                running_ids.remove(&item.id);
            }
        }
        if let Ok(directory) = directory
            && finalizations.contains(&Finalization::Complete)
        {
            // The next scan requests a marker that is left again, and reports the error.
            let _ = directory.finalize_markers(state);
        }
        lock_mutex(&self.expiry_index).add_records(state);
        finalizations
    }

    fn release_claim(&self, item: &mut Item, _state: &mut StateChanges) -> Result<()> {
        if self.return_to_previous_directory(item) {
            return Ok(());
        }
        let directory = self.get_directory_of(std::slice::from_ref(item))?;
        // The input needs its marker again.
        let subdirectory = item.split_name().0;
        lock_mutex(&directory.lock.registry)
            .pending_markers
            .retain(|path, _| path.parent() != Some(subdirectory));
        lock_mutex(&directory.state).running_ids.remove(&item.id);
        directory.release_claim(item)
    }

    fn expire_inputs(&self, cancellation: &CancellationToken) -> Result<()> {
        if let Some(directory) = self.get_current() {
            directory.sweep_working(&self.mounts);
        }
        if !lock_mutex(&self.expiry_index).is_loaded() {
            let prefixes = load_hour_prefixes(&self.context)?;
            lock_mutex(&self.expiry_index).set_loaded(prefixes);
        }
        let Some(cutoff) = self.context.job.retention.map(get_cutoff) else {
            return Ok(());
        };
        let due_prefixes = lock_mutex(&self.expiry_index).list_due(cutoff);
        let mut result = Ok(());
        for prefix in due_prefixes {
            self.mounts.check_mounts()?;
            match self
                .get_reachable_directory()?
                .expire_hour(&prefix, cutoff, cancellation)
            {
                Ok(true) => lock_mutex(&self.expiry_index).remove_hour(&prefix),
                Ok(false) => {}
                Err(error) => result = Err(error),
            }
        }
        result
    }

    fn release_resources(&self) {
        if let Some(directory) = self.get_current() {
            directory.workspace.remove_spares();
            // No scan follows the runs of `--once`.
            if self.context.mode == RunMode::Once || directory.has_inherited_journals() {
                directory.sweep_working(&self.mounts);
            }
        }
    }
}
