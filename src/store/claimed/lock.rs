//! The right to claim from a directory, which the jobs of one poller share.

use super::owner::{OwnerObserver, Ownership, TakeoverPending, describe_refusal, remove_record};
use crate::fs::dir::{Dir, is_same_file};
use crate::fs::mount::MountKind;
use crate::model::JobId;
use crate::store::workspace::Workspace;
use crate::store::{JobContext, RunMode};
use crate::util::text::{PathContext, escape_for_display};
use crate::util::{generate_random, lock_mutex};
use anyhow::{Result, ensure};
use rustix::fs::{self, FlockOperation, Mode, OFlags, Stat};
use rustix::io::Errno;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::{Duration, Instant};

const LOCK_NAME: &str = "lock";

/// A killed poller's lock lives on in a half-spawned command until that has been loaded.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

type LockSlot = Arc<Mutex<Weak<DirectoryLock>>>;

/// The locks of this process, by the device and inode of their files. Acquiring one can hang, so
/// each has its own mutex.
static LOCK_SLOTS: Mutex<BTreeMap<(u64, u64), LockSlot>> = Mutex::new(BTreeMap::new());

/// Identifies one store's use of a directory. During a reload, one job has two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UserId(pub u64);

/// A claim that a job of this process holds, whether or not the ledger has it yet.
pub struct OpenClaim {
    /// The store that holds it.
    pub user: UserId,
    /// The subdirectory that its input came from.
    pub subdirectory: PathBuf,
}

/// What the jobs that share a directory know of each other.
#[derive(Default)]
pub struct Registry {
    /// The stores that have the directory open, with their jobs.
    pub users: HashMap<UserId, JobId>,
    /// By item id.
    pub open_claims: HashMap<String, OpenClaim>,
    /// The markers to finalize after the open claims from their directories, by relative path.
    pub pending_markers: HashMap<PathBuf, Stat>,
}

/// A held lock on `.working/lock`. Unlike a lock on a directory, it can hold between hosts.
pub struct DirectoryLock {
    /// Dropped before `_file`, so that the next holder of the lock finds no owner record.
    ownership: Option<Ownership>,
    _file: OwnedFd,
    identity: Stat,
    /// Held for reading while claim directories are created, and for writing during recovery.
    pub recovery_guard: RwLock<()>,
    /// Grows whenever claims may have lost their job.
    pub abandonment_count: AtomicU64,
    /// The jobs and their claims.
    pub registry: Mutex<Registry>,
}

impl DirectoryLock {
    /// Locks `workspace`, which is `.working` in `directory`, or shares this process's lock.
    pub fn acquire(
        context: &JobContext,
        workspace: &Workspace,
        directory: &Path,
        observer: &mut OwnerObserver,
    ) -> Result<Arc<Self>> {
        let working = &workspace.dir;
        let flags =
            OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = fs::openat(working, LOCK_NAME, flags, Mode::RUSR | Mode::WUSR)
            .with_path_context("lock", &working.path, "check its owner and mode")?;
        let identity = fs::fstat(&file)?;
        let slot = get_slot(&identity);
        let mut slot = lock_mutex(&slot);
        if let Some(lock) = slot.upgrade() {
            // A lock that was taken over is released once no job holds it.
            lock.check_ownership(directory)?;
            return Ok(lock);
        }
        let is_remote = workspace.mount_kind.is_remote();
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => break,
                // SMB answers EACCES.
                Err(Errno::WOULDBLOCK | Errno::ACCESS) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(Errno::WOULDBLOCK | Errno::ACCESS) => {
                    return Err(describe_refusal(working, directory));
                }
                // The owner record is enough.
                Err(Errno::NOLCK | Errno::NOSYS | Errno::OPNOTSUPP) if is_remote => break,
                result => result.with_path_context(
                    "lock",
                    &working.path,
                    "mount it with locking on, or use --after keep",
                )?,
            }
        }
        check_owner(working, is_owner_of_new_entries)?;
        // A record can also be there if this host is the server of another poller's share.
        observer.check_unowned(
            working,
            directory,
            &context.paths,
            context.mode == RunMode::Once,
        )?;
        let ownership = match is_remote {
            true => Some(Ownership::acquire(working, directory, &context.paths)?),
            false => remove_record(working).map(|()| None)?,
        };
        // Every spawned child closes its copy of `file`, and on FUSE that waits for the server, so
        // a hung mount would stop all jobs. The owner record protects the directory there. An
        // `O_PATH` descriptor sends no request when closed, and keeps the inode number stable.
        let file = match workspace.mount_kind {
            MountKind::Fuse => {
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                fs::openat(working, LOCK_NAME, flags, Mode::empty()).with_path_context(
                    "lock",
                    &working.path,
                    "check its mount",
                )?
            }
            _ => file,
        };
        let lock = Arc::new(Self {
            ownership,
            _file: file,
            identity,
            recovery_guard: RwLock::default(),
            abandonment_count: AtomicU64::new(0),
            registry: Mutex::default(),
        });
        *slot = Arc::downgrade(&lock);
        Ok(lock)
    }

    /// Returns true if the locked file is still the one in `working`, and nobody has taken over.
    pub fn is_held(&self, working: &Dir) -> bool {
        let current = working.stat_entry(LOCK_NAME.as_ref());
        current.is_ok_and(|current| is_same_file(&current, &self.identity)) && !self.is_taken_over()
    }

    /// Returns true if another poller has replaced the owner record. Does no I/O.
    pub fn is_taken_over(&self) -> bool {
        self.ownership.as_ref().is_some_and(Ownership::is_replaced)
    }

    /// Fails if another poller may take over `directory`. Does no I/O.
    pub fn check_ownership(&self, directory: &Path) -> Result<()> {
        let ownership = self.ownership.as_ref();
        ownership.map_or(Ok(()), |ownership| ownership.check_current(directory))
    }
}

fn get_slot(identity: &Stat) -> LockSlot {
    let mut slots = lock_mutex(&LOCK_SLOTS);
    slots.retain(|_, slot| Arc::strong_count(slot) > 1 || lock_mutex(slot).strong_count() > 0);
    slots
        .entry((identity.st_dev, identity.st_ino))
        .or_default()
        .clone()
}

/// Fails if `working` belongs to another user, unless `is_usual_owner` accepts that user's id.
fn check_owner(working: &Dir, is_usual_owner: impl Fn(&Dir, u32) -> bool) -> Result<()> {
    let uid = fs::fstat(working)?.st_uid;
    ensure!(
        uid == rustix::process::geteuid().as_raw() || is_usual_owner(working, uid),
        "{} belongs to another user, who could alter claimed files; chown it, or run as that user",
        escape_for_display(&working.path)
    );
    Ok(())
}

/// Returns true if what this process creates in `working` belongs to `uid`, as on a mount that
/// gives everything one owner.
fn is_owner_of_new_entries(working: &Dir, uid: u32) -> bool {
    let name = format!("probe-{:x}", generate_random());
    let created = working.create_directory(name.as_ref(), 0o700);
    let stat = created.and_then(|_| working.stat_entry(name.as_ref()));
    let _ = working.remove_directory(name.as_ref());
    stat.is_ok_and(|stat| stat.st_uid == uid)
}

/// Runs the checks of `DirectoryLock::acquire` without writing or locking.
pub fn inspect_lock(context: &JobContext, workspace: &Workspace, directory: &Path) -> Result<()> {
    let working = &workspace.dir;
    check_owner(working, |_, _| workspace.mount_kind != MountKind::Local)?;
    if let Some(stat) = working.find_entry(LOCK_NAME.as_ref())? {
        let file_id = (fs::major(stat.st_dev), fs::minor(stat.st_dev), stat.st_ino);
        let poller_pid = crate::daemon::recorded_pid(&context.paths.pidfile);
        let is_foreign = |pid: i32| {
            pid > 0 && pid as u32 != std::process::id() && Some(pid as u32) != poller_pid
        };
        let is_locked_elsewhere = procfs::locks().unwrap_or_default().iter().any(|lock| {
            (lock.devmaj, lock.devmin, lock.inode) == file_id && lock.pid.is_some_and(is_foreign)
        });
        if is_locked_elsewhere {
            return Err(describe_refusal(working, directory));
        }
    }
    match OwnerObserver::default().check_unowned(working, directory, &context.paths, false) {
        Err(error) if error.is::<TakeoverPending>() => Ok(()),
        result => result,
    }
}
