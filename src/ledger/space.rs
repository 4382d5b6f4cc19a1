//! Writing when the state disk is full. A reserve file holds enough space to record the results of
//! the runs in progress; while it is released, nothing new starts.

use super::{Ledger, append_suffix, describe_error, get_state_root, run_transaction};
use crate::util::lock_mutex;
use crate::util::text::PathContext;
use anyhow::{Result, bail};
use rusqlite::{Connection, ErrorCode};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

const MAX_RESERVE_BYTES: u64 = 1 << 20;
const MAX_WAL_BYTES: u64 = 3 << 20;
/// The reserve and the WAL each take at most this fraction of the disk, and of `ulimit -f`.
const CAPACITY_DIVISOR: u64 = 8;

/// The reserve file of a writable ledger.
pub(super) struct Reserve {
    path: PathBuf,
    /// The share of the disk that the reserve and the WAL may each use.
    share_bytes: u64,
    is_released: AtomicBool,
}

impl Reserve {
    /// Allocates the reserve beside the ledger at `ledger_path`. On a full disk it starts released.
    pub(super) fn create(ledger_path: &Path) -> Self {
        let disk_bytes = rustix::fs::statvfs(get_state_root(ledger_path))
            .map(|disk| disk.f_blocks.saturating_mul(disk.f_frsize))
            .ok()
            .filter(|&bytes| bytes > 0);
        let limits = [disk_bytes, getrlimit(Resource::Fsize).current];
        let capacity = limits.into_iter().flatten().min().unwrap_or(u64::MAX);
        let reserve = Self {
            path: append_suffix(ledger_path, "-reserve"),
            share_bytes: (capacity / CAPACITY_DIVISOR).max(4096),
            is_released: AtomicBool::new(true),
        };
        // `check_space` repeats this and reports the error.
        let _ = reserve.allocate_file();
        reserve
    }

    /// Returns the size at which the WAL is checkpointed and reused.
    pub(super) fn get_max_wal_bytes(&self) -> u64 {
        self.share_bytes.min(MAX_WAL_BYTES)
    }

    fn get_size(&self) -> u64 {
        self.share_bytes.min(MAX_RESERVE_BYTES)
    }

    fn allocate_file(&self) -> io::Result<()> {
        let size = self.get_size();
        // An existing reserve is not opened, because root may have created it in a subcommand.
        if !self
            .path
            .symlink_metadata()
            .is_ok_and(|file| file.len() >= size)
        {
            let _ = std::fs::remove_file(&self.path);
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&self.path)?;
            let result = match fallocate(&file, FallocateFlags::empty(), 0, size) {
                Err(Errno::OPNOTSUPP) => {
                    io::copy(&mut io::repeat(0).take(size), &mut file).map(drop)
                }
                other => other.map_err(Into::into),
            };
            result.inspect_err(|_| drop(std::fs::remove_file(&self.path)))?;
        }
        self.is_released.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Frees the reserve's blocks. Returns false if it was already released.
    fn release_file(&self) -> bool {
        let was_allocated = !self.is_released.swap(true, Ordering::Relaxed);
        if was_allocated {
            let _ = std::fs::remove_file(&self.path);
        }
        was_allocated
    }

    /// Assigns most of the freed blocks to the WAL, where a growing log cannot take them. The rest
    /// lets the heartbeat report the error.
    fn extend_wal(&self, wal_path: &Path) -> io::Result<()> {
        let wal = File::options().write(true).open(wal_path)?;
        let (offset, length) = (wal.metadata()?.len(), self.get_size() / 4 * 3);
        Ok(fallocate(&wal, FallocateFlags::KEEP_SIZE, offset, length)?)
    }
}

impl Ledger {
    /// Fails while the reserved space is released and cannot be restored. No run or scan starts
    /// meanwhile. Does no I/O while the reserve is in place.
    pub fn check_space(&self) -> Result<()> {
        let Some(reserve) = &self.reserve else {
            return Ok(());
        };
        if !reserve.is_released.load(Ordering::Relaxed) {
            return Ok(());
        }
        let _connection = lock_mutex(&self.connection);
        reserve.allocate_file().with_path_context(
            "reserve space for the ledger",
            &self.path,
            "check that its disk is writable and not full",
        )
    }

    /// Runs `action` in a transaction. After a write error it repeats it in a reused WAL, and then
    /// with the reserved space.
    pub(super) fn write_transaction<T>(
        &self,
        mut action: impl FnMut(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let Some(reserve) = &self.reserve else {
            bail!("the ledger is open read-only");
        };
        let db = lock_mutex(&self.connection);
        // After a complete checkpoint, the next transaction starts at the beginning of the WAL.
        let checkpoint_wal = || db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)").is_ok();
        let mut result = run_transaction(&db, &mut action);
        if is_write_error(&result) && checkpoint_wal() {
            result = run_transaction(&db, &mut action);
        }
        if is_write_error(&result) && reserve.release_file() {
            let _ = reserve.extend_wal(&append_suffix(&self.path, "-wal"));
            result = run_transaction(&db, &mut action);
        }
        drop(db);
        result.map_err(|error| describe_error(&self.path, &error))
    }

    /// Makes every commit so far survive a power loss, without holding the connection. A commit
    /// is in the WAL, or in the database after a checkpoint, which SQLite syncs itself.
    pub(super) fn sync_commits(&self) -> Result<()> {
        File::open(append_suffix(&self.path, "-wal"))
            .and_then(|wal| wal.sync_data())
            .with_path_context(
                "sync the ledger",
                &self.path,
                "check that its disk is writable and not full",
            )
    }
}

/// SQLite reports ENOSPC as a full disk, and EFBIG and EDQUOT as I/O errors.
fn is_write_error<T>(result: &rusqlite::Result<T>) -> bool {
    let code = result
        .as_ref()
        .err()
        .and_then(|error| error.sqlite_error_code());
    matches!(code, Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
}
