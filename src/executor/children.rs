//! The poller's children: those that it started, and the orphans that it adopts as a subreaper.
//!
//! Whatever outlives a command has a topmost ancestor that the poller has adopted. A command that
//! left no adopted child has therefore left nothing, which is decided here without reading the
//! state of every process.

use super::process_table::{ProcessInfo, list_pids};
use crate::daemon::sys::SpawnedProcess;
use crate::util::clock::BootInstant;
use crate::util::lock_mutex;
use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, getpid, waitid, waitpid};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

/// Pids are assumed not to wrap around completely within this time.
const MAX_CURSOR_AGE: Duration = Duration::from_millis(250);
/// Listing `/proc` is cheaper than probing more pids than this.
const MAX_PROBE_COUNT: i32 = 256;
/// Reading the kernel's lists of children is cheaper than probing more pids than this.
const MAX_DIRECT_PROBE_COUNT: i32 = 6;

#[derive(Clone, Copy, PartialEq)]
enum ChildState {
    /// A `Child` will reap it.
    Owned,
    /// `reap_orphans` reaped it, and keeps the status for its `Child`.
    Reaped(ExitStatus),
    /// Its `Child` was dropped before it exited.
    Abandoned,
}

/// The children that were started here, by pid. No child is reaped while this is locked.
static CHILDREN: Mutex<BTreeMap<i32, ChildState>> = Mutex::new(BTreeMap::new());
static IS_SUBREAPER: AtomicBool = AtomicBool::new(false);
/// `/proc/loadavg`, whose last field is the pid that was allocated last.
static LOADAVG: OnceLock<File> = OnceLock::new();

/// Makes this process adopt its orphaned descendants. If the kernel refuses, the end of every run
/// costs a scan of `/proc`.
pub fn become_subreaper() {
    let result = rustix::process::set_child_subreaper(Some(getpid()));
    IS_SUBREAPER.store(result.is_ok(), Ordering::Relaxed);
    // LXCFS mounts a file over it whose last field is up to five seconds old.
    if let Ok(file) = File::open("/proc/loadavg")
        && rustix::fs::fstatfs(&file).is_ok_and(|stat| stat.f_type == rustix::fs::PROC_SUPER_MAGIC)
    {
        let _ = LOADAVG.set(file);
    }
}

/// Reaps the exited orphans that this process has adopted. Call it on the main thread, which is
/// the one that adopts them. It takes no exit status from a child of another thread.
pub fn reap_orphans() {
    let options =
        WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WNOTHREAD.cast_unsigned());
    let mut children = lock_mutex(&CHILDREN);
    children.retain(|&pid, state| *state != ChildState::Abandoned || reap_child(pid).is_none());
    while let Ok(Some((pid, status))) = rustix::process::wait(options) {
        // The main thread also inherits the children of a thread that has exited.
        if let Some(state @ ChildState::Owned) = children.get_mut(&pid.as_raw_pid()) {
            *state = ChildState::Reaped(ExitStatus::from_raw(status.as_raw()));
        }
    }
}

/// Returns the status of the child `pid` if it has exited. A status that is lost counts as a kill.
fn reap_child(pid: i32) -> Option<ExitStatus> {
    match waitpid(Some(Pid::from_raw(pid)?), WaitOptions::NOHANG) {
        Ok(exit) => exit.map(|(_, status)| ExitStatus::from_raw(status.as_raw())),
        Err(_) => Some(ExitStatus::from_raw(libc::SIGKILL)),
    }
}

/// Returns true if `pid` is a [`Child`] that has not been reaped.
pub fn is_owned_child(pid: i32) -> bool {
    lock_mutex(&CHILDREN).get(&pid) == Some(&ChildState::Owned)
}

/// A child that leads its own session. Its descriptor is readable once it has exited.
pub struct Child {
    pid: i32,
    pidfd: OwnedFd,
    status: Option<ExitStatus>,
}

impl Child {
    /// Must be called on the thread that spawned `process`.
    pub fn new(process: SpawnedProcess) -> Self {
        let pid = process.pid.as_raw_pid();
        lock_mutex(&CHILDREN).insert(pid, ChildState::Owned);
        Self {
            pid,
            pidfd: process.pidfd,
            status: None,
        }
    }

    pub fn get_pid(&self) -> i32 {
        self.pid
    }

    /// Returns the exit status, once `try_reap` has obtained it.
    pub fn get_status(&self) -> Option<ExitStatus> {
        self.status
    }

    /// Reaps the child if it has exited. Does not block.
    pub fn try_reap(&mut self) -> Option<ExitStatus> {
        if self.status.is_none() {
            let mut children = lock_mutex(&CHILDREN);
            self.status = match children.get(&self.pid) {
                Some(ChildState::Reaped(status)) => Some(*status),
                _ => reap_child(self.pid),
            };
            if self.status.is_some() {
                children.remove(&self.pid);
            }
        }
        self.status
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.try_reap().is_none() {
            lock_mutex(&CHILDREN).insert(self.pid, ChildState::Abandoned);
        }
    }
}

/// A point in time, with a pid below those of all processes that start later, until pids wrap.
#[derive(Clone, Copy)]
pub struct PidCursor {
    pub time: BootInstant,
    pub last_pid: Option<i32>,
}

impl PidCursor {
    /// Returns the current position. Costs one system call.
    pub fn read() -> Self {
        let time = BootInstant::now();
        let last_pid = LOADAVG.get().and_then(|file| {
            let mut buffer = [0; 128];
            let length = file.read_at(&mut buffer, 0).ok()?;
            let text = str::from_utf8(&buffer[..length]).ok()?;
            text.split_ascii_whitespace().next_back()?.parse().ok()
        });
        Self {
            time,
            // gVisor always reports 0.
            last_pid: last_pid.filter(|&pid| pid > 0),
        }
    }

    /// Returns the pids that were allocated between `self` and `end`, if they are known.
    fn get_pid_range(self, end: Self) -> Option<Range<i32>> {
        let (first, last) = (self.last_pid?, end.last_pid?);
        let is_recent = end.time.saturating_duration_since(self.time) <= MAX_CURSOR_AGE;
        (is_recent && first <= last).then_some(first + 1..last + 1)
    }
}

/// Appends the children of the thread at `task_path` to `pids`.
fn read_children(task_path: &Path, pids: &mut Vec<i32>) -> io::Result<()> {
    let text = io::read_to_string(File::open(task_path.join("children"))?)?;
    pids.extend(text.split_ascii_whitespace().flat_map(str::parse::<i32>));
    Ok(())
}

/// Returns `pids` and their descendants. Fails if one disappears, because the kernel may then have
/// omitted its sibling.
fn expand_descendants(mut pids: Vec<i32>) -> io::Result<Vec<i32>> {
    let mut index = 0;
    while let Some(pid) = pids.get(index) {
        for task in std::fs::read_dir(format!("/proc/{pid}/task"))? {
            read_children(&task?.path(), &mut pids)?;
        }
        index += 1;
    }
    Ok(pids)
}

/// Returns the tree of `worker` and those of the adopted children. Fails on a kernel without
/// `CONFIG_PROC_CHILDREN`.
fn list_descendants(
    worker: Option<i32>,
    children: &BTreeMap<i32, ChildState>,
) -> io::Result<Vec<i32>> {
    let mut pids = expand_descendants(Vec::from_iter(worker))?;
    // Read second, so that a process which is adopted meanwhile is in one of the two lists.
    let mut adopted = Vec::new();
    let main_task = format!("/proc/self/task/{}", std::process::id());
    read_children(main_task.as_ref(), &mut adopted)?;
    adopted.retain(|pid| !children.contains_key(pid));
    pids.extend(expand_descendants(adopted)?);
    Ok(pids)
}

/// Returns a superset of the adopted processes and descendants of `worker` whose pids are in
/// `range`. The cost does not grow with the number of other processes on the host.
fn list_candidates(
    range: Option<Range<i32>>,
    worker: Option<i32>,
    children: &BTreeMap<i32, ChildState>,
) -> io::Result<Vec<i32>> {
    let pid_count = range
        .as_ref()
        .map_or(i32::MAX, |pids| pids.end - pids.start);
    if pid_count > MAX_DIRECT_PROBE_COUNT
        && let Ok(mut pids) = list_descendants(worker, children)
    {
        if let Some(range) = range {
            pids.retain(|pid| *pid >= range.start);
        }
        return Ok(pids);
    }
    match range {
        Some(range) if pid_count <= MAX_PROBE_COUNT => Ok(range.collect()),
        _ => list_pids(),
    }
}

/// Returns true unless `id` certainly matches no child, whether running or a zombie.
fn may_match_child(id: WaitId) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(id, options), Err(Errno::CHILD))
}

/// Returns false only if a reaped command that started at `start` has no descendant left.
pub fn may_have_descendants(start: PidCursor) -> bool {
    if IS_SUBREAPER.load(Ordering::Relaxed) && !may_match_child(WaitId::All) {
        return false;
    }
    probe_new_processes(start, None).0
}

/// Returns false only if no process that `worker` started since `start` is left. Also returns the
/// current position.
pub fn may_have_new_descendants(worker: i32, start: PidCursor) -> (bool, PidCursor) {
    probe_new_processes(start, Some(worker))
}

fn probe_new_processes(start: PidCursor, worker: Option<i32>) -> (bool, PidCursor) {
    // With the lock held, an adopted child that forks and exits meanwhile is found as a zombie.
    let children = lock_mutex(&CHILDREN);
    let end = PidCursor::read();
    let (true, Ok(pids)) = (
        IS_SUBREAPER.load(Ordering::Relaxed),
        list_candidates(start.get_pid_range(end), worker, &children),
    ) else {
        return (true, end);
    };
    for raw_pid in pids {
        let (Some(pid), false) = (Pid::from_raw(raw_pid), children.contains_key(&raw_pid)) else {
            continue;
        };
        let mut may_belong_to_worker = false;
        if let Some(worker) = worker {
            // rustix cannot represent the session 0 of a kernel thread.
            let Ok(session) = nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(raw_pid))) else {
                continue;
            };
            // A child of the worker is in the worker's session, or leads its own.
            may_belong_to_worker = [worker, raw_pid].contains(&session.as_raw());
        }
        if !may_belong_to_worker && !may_match_child(WaitId::Pid(pid)) {
            continue;
        }
        let Ok(Some(process)) = ProcessInfo::read(raw_pid) else {
            return (true, end);
        };
        let is_related = !may_belong_to_worker
            || [Some(process.session), Some(process.parent)].contains(&worker)
            || may_match_child(WaitId::Pid(pid));
        // An orphan in the session of a command that still runs belongs to that command.
        let is_foreign = children.contains_key(&process.session) && Some(process.session) != worker;
        if is_related && !is_foreign && process.is_started_since(start.time) {
            return (true, end);
        }
    }
    (false, end)
}
