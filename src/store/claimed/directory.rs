//! The job's directory as it was when it was opened, with its `.working` and its lock.

use super::WORKING_DIRECTORY;
use super::layout::ClaimedItem;
use super::lock::{DirectoryLock, OpenClaim, UserId, inspect_lock};
use super::owner::OwnerObserver;
use super::sweep::SweepState;
use crate::config::directory::DirectoryConfig;
use crate::fs::dir::{Dir, ignore_not_found};
use crate::fs::mount::DirectoryIdentity;
use crate::fs::transfer::Transfer;
use crate::model::{CacheEpoch, Item};
use crate::store::JobContext;
use crate::store::mounts::compute_epoch;
use crate::store::workspace::Workspace;
use crate::util::text::PathContext;
use crate::util::{generate_random, lock_mutex};
use anyhow::Result;
use rustix::fs::{self, Access};
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError, RwLockReadGuard};

const WRITE_HINT: &str = "make it writable, or use --after keep";
const WORKING_HINT: &str = "remove it, or run as its owner";

/// `.working` is private, and a claim may be mounted into a container that has another user.
const CLAIM_DIRECTORY_MODE: u32 = 0o777;

/// What a store knows about its claims beyond the ledger.
#[derive(Default)]
pub struct ClaimState {
    /// The claim directories that this store created and no attempt has used, each with the number
    /// of inputs in it.
    pub unused_directories: HashMap<String, usize>,
    /// The ids of the items that are prepared, and whose finalization has not been attempted.
    pub running_ids: HashSet<String>,
    /// The lock's `abandonment_count` at the last recovery.
    pub recovered_at: Option<u64>,
    /// What the next sweep of `.working` has to do.
    pub sweep: SweepState,
}

/// An open, locked directory.
pub struct OpenDirectory {
    /// The job.
    pub context: JobContext,
    /// Its directory's settings.
    pub config: Arc<DirectoryConfig>,
    /// The directory.
    pub root: Arc<Dir>,
    /// `.working`. Dropped before `lock`.
    pub workspace: Workspace,
    /// Shared with the sibling jobs.
    pub lock: Arc<DirectoryLock>,
    /// The state of this store's claims.
    pub state: Mutex<ClaimState>,
    user: UserId,
}

/// Opens the directory of `config`, which may not be writable.
pub fn open_root(config: &DirectoryConfig) -> Result<Dir> {
    Dir::open(&config.path).with_path_context(
        "read the directory",
        &config.path,
        "create or mount it, or correct its name",
    )
}

fn check_writable(config: &DirectoryConfig) -> Result<()> {
    fs::access(&config.path, Access::WRITE_OK).with_path_context(
        "claim files from",
        &config.path,
        WRITE_HINT,
    )
}

/// Runs the checks of `OpenDirectory::open` without writing or locking.
pub fn inspect_directory(context: &JobContext, config: &DirectoryConfig, root: &Dir) -> Result<()> {
    check_writable(config)?;
    let working = ignore_not_found(root.open_child(WORKING_DIRECTORY.as_ref())).with_path_context(
        "claim files from",
        &config.path,
        WORKING_HINT,
    )?;
    match working {
        Some(working) => inspect_lock(
            context,
            &Workspace::new(working, CLAIM_DIRECTORY_MODE)?,
            &config.path,
        ),
        None => Ok(()),
    }
}

impl OpenDirectory {
    /// Creates `.working` in `root`, and locks it.
    pub fn open(
        context: &JobContext,
        config: &Arc<DirectoryConfig>,
        root: Dir,
        observer: &mut OwnerObserver,
    ) -> Result<Self> {
        let path = &config.path;
        check_writable(config)?;
        root.create_directory(WORKING_DIRECTORY.as_ref(), 0o700)
            .with_path_context("claim files from", path, WRITE_HINT)?;
        let workspace = root
            .open_child(WORKING_DIRECTORY.as_ref())
            .and_then(|working| Workspace::new(working, CLAIM_DIRECTORY_MODE))
            .with_path_context("claim files from", path, WORKING_HINT)?;
        let lock = DirectoryLock::acquire(context, &workspace, path, observer)?;
        let user = UserId(generate_random());
        lock_mutex(&lock.registry)
            .users
            .insert(user, context.job_id);
        Ok(Self {
            context: context.clone(),
            config: config.clone(),
            root: Arc::new(root),
            workspace,
            lock,
            state: Mutex::default(),
            user,
        })
    }

    /// Returns `.working`.
    pub fn get_working(&self) -> &Dir {
        &self.workspace.dir
    }

    /// Returns true if the paths that commands are given still lead to this directory, through the
    /// same mount. A symlink that a sender has put in place of `.working` does not.
    pub fn is_reachable(&self) -> bool {
        DirectoryIdentity::from_entry(&self.get_working().path)
            .is_ok_and(|current| current == self.workspace.identity)
    }

    /// Returns the epoch of the writes of the runs that are prepared in this directory.
    pub fn get_cache_epoch(&self) -> CacheEpoch {
        compute_epoch(self.workspace.identity.mount_id)
    }

    /// Returns true if claims may exist that no job has examined. Does no I/O.
    pub fn needs_recovery(&self) -> bool {
        lock_mutex(&self.state).recovered_at
            != Some(self.lock.abandonment_count.load(Ordering::SeqCst))
    }

    /// Excludes recovery, which would take a directory that is being filled for an abandoned one.
    pub fn exclude_recovery(&self) -> RwLockReadGuard<'_, ()> {
        self.lock
            .recovery_guard
            .read()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the sibling jobs that this store holds the claim of `item`.
    pub fn register_claim(&self, item: &Item) {
        let claim = OpenClaim {
            user: self.user,
            subdirectory: item.split_name().0.to_owned(),
        };
        lock_mutex(&self.lock.registry)
            .open_claims
            .insert(item.id.clone(), claim);
    }

    /// Reverses `register_claim`.
    pub fn unregister_claim(&self, item: &Item) {
        lock_mutex(&self.lock.registry).open_claims.remove(&item.id);
    }

    /// Returns true if no attempt has used the claim directory of `item`.
    pub fn is_unused(&self, item: &Item) -> bool {
        let name = item.get_claim_name();
        name.is_some_and(|name| {
            lock_mutex(&self.state)
                .unused_directories
                .contains_key(&name)
        })
    }

    /// Records that the input of `item` leaves its claim directory. Returns true if no attempt has
    /// used that directory.
    pub fn leave_unused_directory(&self, item: &Item) -> bool {
        let Some(name) = item.get_claim_name() else {
            return false;
        };
        let directories = &mut lock_mutex(&self.state).unused_directories;
        match directories.get_mut(&name) {
            None => return false,
            Some(1) => _ = directories.remove(&name),
            Some(input_count) => *input_count -= 1,
        }
        true
    }

    /// Describes a move of `name` from `source` to `target`.
    pub fn create_transfer<'a>(
        &'a self,
        source: &'a Dir,
        name: &'a OsStr,
        target: &'a Dir,
    ) -> Transfer<'a> {
        Transfer {
            source,
            name,
            target,
            journal: self.get_working(),
        }
    }
}

impl Drop for OpenDirectory {
    fn drop(&mut self) {
        let mut registry = lock_mutex(&self.lock.registry);
        registry.users.remove(&self.user);
        let claim_count = registry.open_claims.len();
        registry
            .open_claims
            .retain(|_, claim| claim.user != self.user);
        if registry.open_claims.len() < claim_count {
            self.lock.abandonment_count.fetch_add(1, Ordering::SeqCst);
        }
    }
}
