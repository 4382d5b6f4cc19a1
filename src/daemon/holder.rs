//! Querying which process holds a [`Lock`](super::Lock), and stopping that process.
//!
//! A query takes no lock and writes nothing. The holder must never query its own lock: closing any
//! descriptor of a file drops the process's POSIX lock on it.

use crate::util::{clock::BootInstant, poll_set::PollSet};
use nix::fcntl::{FcntlArg, fcntl};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

/// The live process that holds a lock, as the kernel reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// Its pid in the caller's pid namespace.
    Pid(u32),
    /// It is outside the caller's pid namespace, and cannot be signalled.
    Elsewhere,
}

impl Holder {
    /// Returns `None` for a holder in another pid namespace.
    pub fn pid(self) -> Option<u32> {
        match self {
            Self::Pid(pid) => Some(pid),
            Self::Elsewhere => None,
        }
    }
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Pid(pid) => write!(f, "pid {pid}"),
            Self::Elsewhere => f.write_str("in another pid namespace"),
        }
    }
}

/// Opens a regular file. Returns `None`, without blocking, if `path` is missing or of another type.
pub(crate) fn open_regular(path: &Path) -> io::Result<Option<File>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    match File::options().read(true).custom_flags(flags).open(path) {
        Ok(file) => Ok(file.metadata()?.is_file().then_some(file)),
        Err(e) => match Errno::from_io_error(&e) {
            Some(Errno::NOENT | Errno::LOOP | Errno::NXIO | Errno::NOTDIR) => Ok(None),
            _ => Err(e),
        },
    }
}

/// Returns the holder of a POSIX lock on `file` that conflicts with `lock_type`.
fn find_conflicting_holder(file: &File, lock_type: libc::c_int) -> io::Result<Option<Holder>> {
    let mut lock = libc::flock {
        l_type: lock_type as _,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
    Ok(match lock.l_pid {
        _ if lock.l_type == libc::F_UNLCK as libc::c_short => None,
        pid @ 1.. => Some(Holder::Pid(pid as u32)),
        _ => Some(Holder::Elsewhere),
    })
}

pub(super) fn find_pidfile_holder(pidfile: &Path) -> io::Result<Option<Holder>> {
    open_regular(pidfile)?.map_or(Ok(None), |file| {
        find_conflicting_holder(&file, libc::F_RDLCK)
    })
}

pub(super) fn find_directory_holder(directory: &File) -> io::Result<Option<Holder>> {
    find_conflicting_holder(directory, libc::F_WRLCK)
}

/// Returns the daemon that holds the lock on `directory` and `pidfile`, if one does.
pub fn holder(directory: &Path, pidfile: &Path) -> io::Result<Option<Holder>> {
    let by_pidfile = find_pidfile_holder(pidfile);
    if let Ok(Some(_)) = by_pidfile {
        return by_pidfile;
    }
    // The directory's lock identifies the holder while the pidfile is missing.
    let directory = File::options()
        .read(true)
        .custom_flags(libc::O_DIRECTORY)
        .open(directory);
    match directory.and_then(|directory| find_directory_holder(&directory)) {
        Ok(Some(holder)) => Ok(Some(holder)),
        _ => by_pidfile,
    }
}

/// Returns the pid written in `pidfile`. It may be stale or forged, so use it only in messages.
pub fn recorded_pid(pidfile: &Path) -> Option<u32> {
    let mut text = String::new();
    open_regular(pidfile)
        .ok()??
        .take(32)
        .read_to_string(&mut text)
        .ok()?;
    text.trim()
        .parse::<i32>()
        .ok()
        .filter(|&pid| pid > 0)
        .map(|pid| pid as u32)
}

/// A daemon that has been signalled to stop.
pub struct Stopping {
    /// The daemon's pid.
    pub pid: u32,
    pidfd: OwnedFd,
}

impl Stopping {
    /// Waits until the process has exited. Returns false if it is still running after `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let deadline = BootInstant::now() + timeout;
        loop {
            let has_exited = PollSet::default()
                .add_reader(&self.pidfd)
                .add_deadline(deadline)
                .poll_events()
                .contains(&self.pidfd);
            if has_exited || BootInstant::now() >= deadline {
                return has_exited;
            }
        }
    }
}

/// Sends the holder SIGTERM, or SIGQUIT if `force`. Returns `None` if no process holds the lock.
pub fn stop(directory: &Path, pidfile: &Path, force: bool) -> io::Result<Option<Stopping>> {
    while let Some(current_holder) = holder(directory, pidfile)? {
        let Some(pid) = current_holder
            .pid()
            .and_then(|pid| Pid::from_raw(pid as i32))
        else {
            return Err(io::Error::other("it runs in another pid namespace"));
        };
        let pidfd = match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH) => continue,
            other => other?,
        };
        // The pid may have been reused before the pidfd was opened.
        if holder(directory, pidfile)? != Some(current_holder) {
            continue;
        }
        for signal in [
            if force { Signal::QUIT } else { Signal::TERM },
            Signal::CONT,
        ] {
            match pidfd_send_signal(&pidfd, signal) {
                Ok(()) | Err(Errno::SRCH) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        return Ok(Some(Stopping {
            pid: pid.as_raw_pid() as u32,
            pidfd,
        }));
    }
    Ok(None)
}
