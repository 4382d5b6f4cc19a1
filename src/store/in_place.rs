//! The store of a job with `--after keep`. It never writes in the job's directory.
//!
//! An item stands for one version of a file or tree. The content is hashed before the first
//! attempt, so that a later change of metadata can be told from new content.

mod adoption;
mod claiming;
mod former_claims;
mod outputs;
mod seen;
mod snapshot;

pub use adoption::{PathSelector, RunAdopter};
pub use claiming::ClaimingStore;
pub use seen::{SeenFiles, is_same_content};
pub use snapshot::{AttributeSource, Comparison, Snapshot, hash_fields, read_status};

use super::inline::InlineStore;
use super::{Finalization, FinalizeRequest, ItemStore, JobContext, Preparation, Recovery, RunMode};
use crate::config::directory::{DirectoryConfig, Sidecar};
use crate::fs::dir::{Dir, is_same_file, split_path};
use crate::fs::mount::MountKind;
use crate::model::version::{FileVersion, InPlaceInput};
use crate::model::{CacheEpoch, Failure, Input, Item, StateChanges, StateKind};
use crate::util::cancellation::CancellationToken;
use crate::util::lock_mutex;
use crate::util::text::{PathContext, format_os_error};
use anyhow::Result;
use former_claims::is_claimed;
use outputs::OutputChecker;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use xxhash_rust::xxh3::xxh3_64;

/// A file that was rewritten during this many consecutive runs fails instead of running again.
const MAX_REWRITE_COUNT: u32 = 3;

/// Opens the directory of a job.
pub fn open_job_directory(config: &DirectoryConfig) -> Result<Dir> {
    let hint = "create or mount it, or correct its name";
    Dir::open(&config.path).with_path_context("read the directory", &config.path, hint)
}

/// Returns the parent directory and the snapshot of the relative `path`, if it exists.
fn capture_input(root: &Dir, path: &Path) -> io::Result<Option<(Dir, Snapshot)>> {
    let (directory, name) = split_path(path);
    match root.open_subdirectory(directory) {
        Ok(parent) => Ok(Snapshot::capture(&parent, name)?.map(|snapshot| (parent, snapshot))),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Returns the value for `InPlaceInput::sidecars`.
fn fingerprint_sidecars(parent: &Dir, path: &Path, sidecars: &[Sidecar]) -> Vec<(u64, u64)> {
    let fingerprint_sidecar = |sidecar: &Sidecar| {
        let name = sidecar.get_name(split_path(path).1);
        let snapshot = Snapshot::from_file(parent.stat_entry(&name).ok()?);
        Some((xxh3_64(name.as_bytes()), snapshot.mtime_fingerprint))
    };
    sidecars.iter().filter_map(fingerprint_sidecar).collect()
}

/// Compares the inputs of items with what is in the directory.
pub struct InputChecker<'a> {
    /// The job's directory.
    pub root: &'a Dir,
    /// The job's sidecar patterns.
    pub sidecars: &'a [Sidecar],
    /// The job's recorded versions.
    pub seen: &'a SeenFiles,
    /// Interrupts hashing.
    pub cancellation: Option<&'a CancellationToken>,
}

impl InputChecker<'_> {
    /// Returns the present version of `path` if it has the content of `version`.
    fn confirm_version(
        &self,
        parent: &Dir,
        path: &Path,
        snapshot: &Snapshot,
        version: FileVersion,
    ) -> io::Result<Option<FileVersion>> {
        let compare = |version| snapshot.compare_version(version, parent, path, self.sidecars);
        // Without a hash, a new ctime may mean a write that is still in progress.
        if let FileVersion::Unhashed { .. } = version {
            return Ok((version == snapshot.to_unhashed_version()).then_some(version));
        }
        let present = match compare(version) {
            Comparison::Same => return Ok(Some(version)),
            Comparison::Different => return Ok(None),
            Comparison::NeedsHash => match self.seen.get_version(path) {
                Some(recorded @ FileVersion::Hashed { .. })
                    if compare(recorded) == Comparison::Same =>
                {
                    Some(recorded)
                }
                _ => snapshot.compute_hashed_version(
                    parent,
                    split_path(path).1,
                    self.cancellation,
                )?,
            },
        };
        Ok(present.filter(|present| is_same_content(*present, version)))
    }

    /// Returns true if `path` has the content of `input`, and none of its sidecars was replaced.
    fn is_input_unchanged(&self, path: &Path, input: &InPlaceInput) -> io::Result<bool> {
        let Some((parent, snapshot)) = capture_input(self.root, path)? else {
            return Ok(false);
        };
        let is_replaced = |&(name, fingerprint): &(u64, u64)| {
            let mut earlier = input.sidecars.iter();
            earlier.any(|earlier| earlier.0 == name && earlier.1 != fingerprint)
        };
        let sidecars = fingerprint_sidecars(&parent, path, self.sidecars);
        if sidecars.iter().any(is_replaced) {
            return Ok(false);
        }
        let present = self.confirm_version(&parent, path, &snapshot, input.version)?;
        Ok(present.is_some())
    }

    /// Returns true if the failure of the item with `input` no longer applies to `path`.
    pub fn is_failure_obsolete(&self, path: &Path, input: &InPlaceInput) -> io::Result<bool> {
        let is_unchanged = self.is_input_unchanged(path, input)?;
        if !input.is_lost || !is_unchanged {
            return Ok(!input.is_lost && !is_unchanged);
        }
        let parent = self.root.open_subdirectory(split_path(path).0)?;
        Ok(fingerprint_sidecars(&parent, path, self.sidecars).len() == self.sidecars.len())
    }

    /// Updates `input` for an attempt. Returns `None` if `path` has changed or does not exist.
    fn refresh_input(&self, path: &Path, input: &mut InPlaceInput) -> io::Result<Option<Snapshot>> {
        let Some((parent, snapshot)) = capture_input(self.root, path)? else {
            return Ok(None);
        };
        let version = match self.confirm_version(&parent, path, &snapshot, input.version)? {
            version @ (None | Some(FileVersion::Hashed { .. })) => version,
            Some(_) => match snapshot.compute_hashed_version(&parent, split_path(path).1, None) {
                // The command may not need to read the file.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    Some(snapshot.to_unhashed_version())
                }
                result => result?,
            },
        };
        let Some(version) = version else {
            return Ok(None);
        };
        *input = InPlaceInput {
            path: self.root.path.join(path),
            version,
            sidecars: fingerprint_sidecars(&parent, path, self.sidecars),
            inode: Some(snapshot.stat.st_ino),
            is_lost: false,
        };
        Ok(Some(snapshot))
    }
}

/// Calls `store.prepare_run` for the items whose entry in `results` is `Ready`, and merges.
fn prepare_ready_items(
    store: &dyn ItemStore,
    items: &mut [Item],
    mut results: Vec<Preparation>,
    state: &mut StateChanges,
) -> Result<Vec<Preparation>> {
    let is_ready = |index: &usize| results[*index] == Preparation::Ready;
    let indexes: Vec<usize> = (0..items.len()).filter(is_ready).collect();
    if indexes.is_empty() {
        return Ok(results);
    }
    let mut ready_items: Vec<Item> = indexes.iter().map(|&index| items[index].clone()).collect();
    let ready_results = store.prepare_run(&mut ready_items, state);
    for (&index, item) in indexes.iter().zip(ready_items) {
        items[index] = item;
    }
    for (index, result) in indexes.into_iter().zip(ready_results?) {
        results[index] = result;
    }
    Ok(results)
}

/// The store of a job with `--after keep`.
pub struct InPlaceStore {
    context: JobContext,
    config: DirectoryConfig,
    adopter: RunAdopter,
    output_store: InlineStore,
    seen: Arc<SeenFiles>,
    root: Mutex<Option<Arc<Dir>>>,
    is_remote: AtomicBool,
}

impl InPlaceStore {
    /// Runs the start-up checks. If the job has used the directory before and it is absent, this
    /// succeeds and `open_root` fails until it is back.
    pub fn open(
        context: &JobContext,
        config: &DirectoryConfig,
        seen: Arc<SeenFiles>,
        adopter: RunAdopter,
    ) -> Result<Self> {
        if context.mode != RunMode::Inspect {
            former_claims::cancel_retry_delays(context)?;
        }
        let store = Self {
            context: context.clone(),
            adopter,
            config: config.clone(),
            output_store: InlineStore::open(context)?,
            seen,
            root: Mutex::default(),
            is_remote: AtomicBool::new(false),
        };
        match store.open_root() {
            Err(error) if !store.output_store.has_used_directory() => Err(error),
            _ => Ok(store),
        }
    }

    /// Returns the job's directory and its mount point. A directory that is not `Arc::ptr_eq` to
    /// the previous one is another directory.
    pub fn open_root(&self) -> Result<(Arc<Dir>, PathBuf)> {
        let mount_point = self.output_store.check_source_mount()?;
        let opened = open_job_directory(&self.config)?;
        let is_remote = MountKind::from_fd(&opened)?.is_remote();
        self.is_remote.store(is_remote, Ordering::Relaxed);
        let stat = rustix::fs::fstat(&opened)?;
        let previous = lock_mutex(&self.root).clone();
        let is_same = |root: &Arc<Dir>| {
            rustix::fs::fstat(root).is_ok_and(|previous| is_same_file(&previous, &stat))
        };
        let root = previous.filter(is_same).unwrap_or_else(|| Arc::new(opened));
        *lock_mutex(&self.root) = Some(root.clone());
        Ok((root, mount_point))
    }

    fn create_checker<'a>(&'a self, root: &'a Dir) -> OutputChecker<'a> {
        OutputChecker {
            context: &self.context,
            inputs: InputChecker {
                root,
                sidecars: &self.config.selection.sidecars,
                seen: &self.seen,
                cancellation: None,
            },
        }
    }

    fn prepare_item(
        &self,
        checker: &OutputChecker,
        item: &mut Item,
        state: &mut StateChanges,
    ) -> Preparation {
        if !is_claimed(item)
            && let Some(preparation) = checker.check_previous_attempt(item)
        {
            return preparation;
        }
        let Input::InPlace(input) = &mut item.input else {
            let preparation =
                former_claims::put_back_claim(&self.context, &self.config, item, state);
            self.seen.request_check(item.name.as_ref());
            return preparation;
        };
        let path = Path::new(&item.name);
        let old_version = input.version;
        let snapshot = match checker.inputs.refresh_input(path, input) {
            Ok(Some(snapshot)) => snapshot,
            Ok(None) => {
                self.seen.return_path(path, old_version, state);
                let reason = Failure::new("the file has since changed or been removed");
                return Preparation::Obsolete(reason);
            }
            Err(error) => {
                let reason = format!("cannot read the file: {}", format_os_error(&error));
                return Preparation::Error(Failure::new(reason));
            }
        };
        if input.version == old_version {
            return Preparation::Ready;
        }
        self.seen
            .replace_version(path, old_version, input.version, state);
        if matches!(old_version, FileVersion::Unhashed { .. })
            && let Some(rewrites) = self.seen.get_rewrites(path)
        {
            if rewrites.mtime_fingerprint != snapshot.mtime_fingerprint {
                self.seen.clear_rewrites(path, state);
            } else if rewrites.count >= MAX_REWRITE_COUNT {
                self.seen.clear_rewrites(path, state);
                return Preparation::Lost(Failure::new(format!(
                    "the file was rewritten during each of its last {} runs; a command that \
                     rewrites its input needs --after move, or must write to {{out}}",
                    rewrites.count
                )));
            }
        }
        Preparation::Ready
    }

    fn finalize_kept_runs(
        &self,
        requests: &mut [FinalizeRequest],
        state: &mut StateChanges,
    ) -> Vec<Finalization> {
        // The directory of the runs, even if it has been renamed since.
        let root = lock_mutex(&self.root).clone();
        let root = match root.map_or_else(|| self.open_root().map(|(root, _)| root), Ok) {
            Ok(root) => root,
            Err(error) => {
                let item_count = requests.iter().map(|request| request.items.len()).sum();
                return vec![Finalization::Error(error.into()); item_count];
            }
        };
        let checker = self.create_checker(&root);
        let results = checker.finalize_runs(&self.output_store, requests, state);
        let items = requests.iter().flat_map(|request| &request.items);
        for (item, result) in items.zip(&results) {
            // An item that is `Failed` is finalized again, and counted then.
            if let Finalization::Complete | Finalization::Rerun(_) = result {
                self.record_rewrite(&root, item, state);
            }
        }
        results
    }

    /// Counts the run that has ended if `item`'s file changed during it. A file that cannot be
    /// examined is not counted, which only delays the detection of a loop.
    fn record_rewrite(&self, root: &Dir, item: &Item, state: &mut StateChanges) {
        let path = Path::new(&item.name);
        if let Input::InPlace(input) = &item.input
            && let FileVersion::Hashed { fingerprint, .. } = input.version
            && let Ok(Some((_, after))) = capture_input(root, path)
            && after.fingerprint != fingerprint
        {
            self.seen.add_rewrite(path, after.mtime_fingerprint, state);
        }
    }
}

/// Returns true if finalizing `item`, whose `{out}` is empty, may read the content of its input.
fn may_need_hash(item: &Item) -> bool {
    let Input::InPlace(input) = &item.input else {
        return false;
    };
    let FileVersion::Hashed { fingerprint, .. } = input.version else {
        return false;
    };
    item.state.get_kind() != StateKind::Succeeded
        && rustix::fs::lstat(&input.path)
            .is_ok_and(|stat| Snapshot::from_file(stat).fingerprint != fingerprint)
}

impl ItemStore for InPlaceStore {
    fn may_block(&self) -> bool {
        self.is_remote.load(Ordering::Relaxed) || self.output_store.may_block()
    }

    fn check_available(&self) -> Result<()> {
        self.output_store.check_available()
    }

    fn accept_mounts(&self) {
        self.output_store.accept_mounts();
    }

    fn needs_recovery(&self) -> bool {
        self.adopter.is_pending()
    }

    fn recover_claims(&self) -> Result<Recovery> {
        self.open_root()?;
        Ok(Recovery {
            transferred: self.adopter.adopt_runs()?,
            ..Recovery::default()
        })
    }

    fn get_cache_epoch(&self) -> CacheEpoch {
        self.output_store.get_cache_epoch()
    }

    /// Preparing reads the content.
    fn is_quick_to_prepare(&self, _items: &[Item]) -> bool {
        false
    }

    fn prepare_run(
        &self,
        items: &mut [Item],
        state: &mut StateChanges,
    ) -> Result<Vec<Preparation>> {
        let (root, _) = self.open_root()?;
        let checker = self.create_checker(&root);
        let mut results = Vec::with_capacity(items.len());
        for item in items.iter_mut() {
            results.push(self.prepare_item(&checker, item, state));
        }
        prepare_ready_items(&self.output_store, items, results, state)
    }

    /// Finalizing examines the input, which may be a large tree or on a remote sub-mount.
    fn is_quick_to_finalize(&self, request: &FinalizeRequest) -> bool {
        let is_in_root = |item: &Item| !item.name.as_bytes().contains(&b'/');
        !self.config.takes_directories
            && !request.items.iter().any(is_claimed)
            && request.items.iter().all(is_in_root)
            && self.output_store.is_quick_to_finalize(request)
            && !request.items.iter().any(may_need_hash)
    }

    fn finalize_runs(
        &self,
        requests: &mut [FinalizeRequest],
        state: &mut StateChanges,
    ) -> Vec<Finalization> {
        let has_claim = |request: &FinalizeRequest| request.items.iter().any(is_claimed);
        let mut results = Vec::new();
        for group in requests.chunk_by_mut(|first, second| !has_claim(first) && !has_claim(second))
        {
            results.extend(match group {
                [request] if has_claim(request) => {
                    former_claims::finalize_claims(&self.context, &self.config, request, state)
                }
                _ => self.finalize_kept_runs(group, state),
            });
        }
        results
    }

    fn release_claim(&self, item: &mut Item, state: &mut StateChanges) -> Result<()> {
        let Input::InPlace(input) = &item.input else {
            let store = former_claims::open_claimed_store(&self.context, &self.config)?;
            return store.release_claim(item, state);
        };
        self.seen
            .return_path(item.name.as_ref(), input.version, state);
        Ok(())
    }

    fn release_resources(&self) {
        self.output_store.release_resources();
    }
}
