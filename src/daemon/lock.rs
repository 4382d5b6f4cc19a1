//! One daemon per directory.
//!
//! `flock` on the directory provides the exclusion, even if the pidfile is deleted. POSIX locks on the
//! pidfile and the directory let the kernel name the holder. `flock` on the pidfile serves scripts.
//! The pidfile is created or removed only under the directory's `flock`.

use super::holder::{Holder, find_directory_holder, find_pidfile_holder};
use crate::fs::dir::{ignore_not_found, is_same_file};
use crate::util::text;
use rustix::fs::{FlockOperation as Op, fcntl_lock, flock};
use rustix::io::Errno;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

const FLOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// Held for as long as the daemon lives. Dropping it removes the pidfile.
pub struct Lock {
    directory: File,
    pidfile: File,
    path: PathBuf,
    found_stale: bool,
}

/// Why [`Lock::acquire`] failed.
#[derive(Debug, thiserror::Error)]
pub enum LockError {
    /// Another daemon holds the lock.
    #[error("already running ({0})")]
    Held(Holder),
    /// A system call failed.
    #[error("cannot lock {}: {}", text::escape_for_display(.path), text::format_os_error(.error))]
    Io {
        /// The directory or the pidfile.
        path: PathBuf,
        /// The cause.
        error: io::Error,
    },
}

fn attach_path(path: &Path) -> impl Fn(io::Error) -> LockError {
    |error| LockError::Io {
        path: path.to_owned(),
        error,
    }
}

impl Lock {
    /// Takes the lock and writes `pidfile`. `directory` must exist, on a local filesystem.
    /// Call it after detaching: a child does not inherit POSIX locks.
    pub fn acquire(directory: &Path, pidfile: &Path) -> Result<Self, LockError> {
        let handle = File::open(directory).map_err(attach_path(directory))?;
        if let Some(holder) =
            take_flock(&handle, find_directory_holder).map_err(attach_path(directory))?
        {
            return Err(LockError::Held(holder));
        }
        if let Some(holder) = find_pidfile_holder(pidfile).map_err(attach_path(pidfile))? {
            return Err(LockError::Held(holder));
        }
        fcntl_lock(&handle, Op::NonBlockingLockShared)
            .map_err(|e| attach_path(directory)(e.into()))?;
        let found_stale = remove_pidfile(pidfile).map_err(attach_path(pidfile))?;
        let file = create_pidfile(pidfile).map_err(attach_path(pidfile))?;
        Ok(Self {
            directory: handle,
            pidfile: file,
            path: pidfile.to_owned(),
            found_stale,
        })
    }

    /// Returns true if [`Self::acquire`] removed a stale pidfile.
    pub fn found_stale(&self) -> bool {
        self.found_stale
    }

    /// Returns true if `directory` still names the directory that was locked.
    pub fn guards(&self, directory: &Path) -> bool {
        match rustix::fs::stat(directory) {
            Ok(named) => {
                rustix::fs::fstat(&self.directory).is_ok_and(|held| is_same_file(&held, &named))
            }
            Err(errno) => errno != Errno::NOENT && errno != Errno::NOTDIR,
        }
    }

    /// Retakes the directory's POSIX lock, which identifies the holder while the pidfile is missing.
    /// It is released whenever this process closes the directory, as SQLite does after syncing it.
    pub(crate) fn renew(&self) -> io::Result<()> {
        Ok(fcntl_lock(&self.directory, Op::NonBlockingLockShared)?)
    }

    /// Recreates the pidfile if it was deleted or replaced. Returns true if it did.
    pub fn repair(&mut self) -> io::Result<bool> {
        self.renew()?;
        if self.is_pidfile_intact() {
            return Ok(false);
        }
        remove_pidfile(&self.path)?;
        self.pidfile = create_pidfile(&self.path)?;
        Ok(true)
    }

    /// Sets the pidfile's mtime to the current time: a liveness signal that needs no free space.
    pub fn touch(&self) -> io::Result<()> {
        self.pidfile.set_modified(SystemTime::now())
    }

    fn is_pidfile_intact(&self) -> bool {
        let (named, held) = (
            rustix::fs::lstat(&self.path),
            rustix::fs::fstat(&self.pidfile),
        );
        matches!((named, held), (Ok(named), Ok(held)) if is_same_file(&named, &held))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.is_pidfile_intact() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Removes `pidfile` if no daemon holds the lock. Returns true if a file was removed.
pub fn sweep(directory: &Path, pidfile: &Path) -> io::Result<bool> {
    let Some(directory) = ignore_not_found(File::open(directory))? else {
        return Ok(false);
    };
    if flock(&directory, Op::NonBlockingLockExclusive).is_err()
        || find_pidfile_holder(pidfile)?.is_some()
    {
        return Ok(false);
    }
    remove_pidfile(pidfile)
}

/// Takes the `flock` on `file`, or returns its holder. A holder that `find_holder` cannot identify
/// ([`sweep`], or a script's probe) is waited for, up to [`FLOCK_TIMEOUT`].
fn take_flock(
    file: &File,
    find_holder: fn(&File) -> io::Result<Option<Holder>>,
) -> io::Result<Option<Holder>> {
    let started_at = Instant::now();
    loop {
        match flock(file, Op::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => {}
            other => return Ok(other.map(|()| None)?),
        }
        if let Some(holder) = find_holder(file)? {
            return Ok(Some(holder));
        }
        if started_at.elapsed() > FLOCK_TIMEOUT {
            return Err(io::Error::other("another program holds a lock on it"));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn remove_pidfile(path: &Path) -> io::Result<bool> {
    let Some(metadata) = ignore_not_found(path.symlink_metadata())? else {
        return Ok(false);
    };
    if metadata.file_type().is_char_device() || metadata.file_type().is_block_device() {
        return Err(io::Error::other("it is a device"));
    }
    Ok(ignore_not_found(std::fs::remove_file(path))?.is_some())
}

fn create_pidfile(path: &Path) -> io::Result<File> {
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o644)
        .open(path)?;
    let mut write_and_lock = || {
        file.write_all(format!("{}\n", std::process::id()).as_bytes())?;
        fcntl_lock(&file, Op::NonBlockingLockExclusive)?;
        take_flock(&file, |_| Ok(None))
    };
    write_and_lock().inspect_err(|_| drop(std::fs::remove_file(path)))?;
    Ok(file)
}
