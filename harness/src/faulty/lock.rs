//! The test daemon's lock and pidfile.

use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Context;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::Fault::*;
use super::is_any_on;

pub const PIDFILE: &str = "daemon.pid";

const WHOLE_FILE_LOCK: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as _,
    l_whence: 0,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};

fn open_pidfile(options: &mut OpenOptions) -> std::io::Result<File> {
    let mut flags = 0;
    if !is_any_on([FollowsSymlink, FollowsSymlinkLate]) {
        flags |= libc::O_NOFOLLOW;
    }
    if BlocksOnFifo.is_off() {
        flags |= libc::O_NONBLOCK;
    }
    options.read(true).custom_flags(flags).open(PIDFILE)
}

/// Returns the process that holds the pidfile's lock, if it is in this pid namespace.
pub fn find_lock_holder() -> Option<Pid> {
    let mut lock = WHOLE_FILE_LOCK;
    fcntl(
        open_pidfile(&mut File::options()).ok()?,
        FcntlArg::F_GETLK(&mut lock),
    )
    .ok()?;
    (lock.l_type != libc::F_UNLCK as libc::c_short && lock.l_pid > 0)
        .then(|| Pid::from_raw(lock.l_pid))
}

/// The faulty way to find the daemon: returns the pid in the file, if such a process exists.
pub fn find_recorded_process() -> Option<Pid> {
    let mut text = String::new();
    open_pidfile(&mut File::options())
        .ok()?
        .read_to_string(&mut text)
        .ok()?;
    let pid = Pid::from_raw(text.trim().parse().ok()?);
    kill(pid, None).ok().map(|()| pid)
}

/// Writes `pid` to the pidfile, and returns the locked files. The directory's lock excludes a
/// second daemon, and the pidfile's identifies the first.
pub fn acquire_lock(pid: i32) -> anyhow::Result<[File; 2]> {
    let directory = File::open(".")?;
    if !is_any_on([NoLock, LockOnPidfileOnly]) {
        directory.try_lock().context("already running")?;
    }
    if LockInherited.is_on() {
        fcntl(&directory, FcntlArg::F_SETFD(FdFlag::empty()))?;
    }
    let mut pidfile = open_pidfile(File::options().write(true).create(true))?;
    if NoLock.is_off() {
        fcntl(&pidfile, FcntlArg::F_SETLK(&WHOLE_FILE_LOCK)).context("already running")?;
    }
    pidfile.set_len(0)?;
    pidfile.write_all(format!("{pid}\n").as_bytes())?;
    Ok([directory, pidfile])
}
