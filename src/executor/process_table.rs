//! Other processes, as `/proc` shows them.

use crate::model::ProcessIdentity;
use crate::util::clock::BootInstant;
use crate::util::lock_mutex;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

/// The maximum number of listings of `/proc` for one snapshot.
const MAX_LISTING_COUNT: usize = 8;

static BOOT_FINGERPRINT: LazyLock<u64> = LazyLock::new(|| {
    let boot_id = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    crate::util::compute_fingerprint(&[&boot_id])
});

/// Returns the identity of the process `pid`, which must exist or have existed a moment ago.
pub fn create_identity(pid: i32) -> ProcessIdentity {
    ProcessIdentity {
        pid,
        boot: *BOOT_FINGERPRINT,
        alive_at: to_milliseconds(BootInstant::now()),
    }
}

/// Returns false if `identity` is from an earlier boot or an earlier pid namespace.
pub fn is_from_this_boot(identity: &ProcessIdentity) -> bool {
    let is_namespace_newer =
        matches!(ProcessInfo::read(1), Ok(Some(init)) if init.started_at_ms > identity.alive_at);
    identity.boot == *BOOT_FINGERPRINT && !is_namespace_newer
}

fn to_milliseconds(instant: BootInstant) -> u64 {
    let elapsed = instant.saturating_duration_since(BootInstant::default());
    elapsed.as_millis() as u64
}

/// How a process uses a set of directories. A later variant is a stronger use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// It has nothing in them open.
    None,
    /// Its descriptors cannot be inspected, as after `sudo`.
    Unknown,
    /// It has one as its working directory, or has an entry open for reading.
    Read,
    /// It has a file in one open for writing.
    Write,
}

/// The fields of `/proc/PID/stat` that relate processes to each other. Other files of the process
/// are read on first use.
pub struct ProcessInfo {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// Milliseconds after boot, rounded down to a clock tick.
    pub started_at_ms: u64,
    /// Whether it is blocked in an interruptible wait.
    pub is_sleeping: bool,
    /// Chosen by the process, so untrusted.
    pub name: String,
    variables: OnceLock<HashMap<OsString, OsString>>,
    /// Its working directory and open files. `None` if they cannot be inspected.
    used_paths: OnceLock<Option<Vec<(PathBuf, Access)>>>,
}

impl ProcessInfo {
    /// Returns `None` if the process has exited or is hidden.
    pub fn read(pid: i32) -> io::Result<Option<Self>> {
        let bytes = match fs::read(format!("/proc/{pid}/stat")) {
            Ok(bytes) => bytes,
            Err(error) => {
                return match Errno::from_io_error(&error) {
                    Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(None),
                    _ => Err(error),
                };
            }
        };
        let stat = Stat::from_read(&bytes[..]).map_err(io::Error::other)?;
        // A process whose main thread has exited is shown as a zombie while its other threads run.
        if matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1 {
            return Ok(None);
        }
        Ok(Some(Self {
            pid,
            parent: stat.ppid,
            group: stat.pgrp,
            session: stat.session,
            started_at_ms: stat.starttime * 1000 / procfs::ticks_per_second(),
            is_sleeping: stat.state == 'S',
            name: stat.comm,
            variables: OnceLock::new(),
            used_paths: OnceLock::new(),
        }))
    }

    /// Returns true unless the process certainly started before `instant`.
    pub fn is_started_since(&self, instant: BootInstant) -> bool {
        self.started_at_ms + 1000 / procfs::ticks_per_second() >= to_milliseconds(instant)
    }

    /// Returns true if this is the process `leader`, or is in its session or process group.
    pub fn is_led_by(&self, leader: i32) -> bool {
        [self.pid, self.group, self.session].contains(&leader)
    }

    /// Returns a pidfd of this process, and never of a later one with the same pid.
    pub fn open_pidfd(&self) -> Option<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()?;
        let current = Self::read(self.pid).ok()??;
        (current.started_at_ms == self.started_at_ms).then_some(pidfd)
    }

    /// Sends `signal`, unless the process has exited.
    pub fn send_signal(&self, signal: Signal) {
        if let Some(pidfd) = self.open_pidfd() {
            let _ = pidfd_send_signal(pidfd, signal);
        }
    }

    /// Returns the `POLL_` variables that the process was executed with, if they can be read.
    pub fn get_variables(&self) -> &HashMap<OsString, OsString> {
        self.variables.get_or_init(|| {
            let process = procfs::process::Process::new(self.pid);
            let environment = process.and_then(|process| process.environ());
            let variables = environment.into_iter().flatten();
            variables
                .filter(|(name, _)| name.as_bytes().starts_with(b"POLL_"))
                .collect()
        })
    }

    /// Returns true if descriptor 0 is an anonymous pipe.
    pub fn has_piped_stdin(&self) -> bool {
        let target = fs::read_link(format!("/proc/{}/fd/0", self.pid));
        target.is_ok_and(|target| target.as_os_str().as_bytes().starts_with(b"pipe:"))
    }

    /// Returns the strongest use of the canonical `directories`.
    pub fn get_access(&self, directories: &[PathBuf]) -> Access {
        if directories.is_empty() {
            return Access::None;
        }
        let Some(used_paths) = self.used_paths.get_or_init(|| self.read_used_paths()) else {
            return Access::Unknown;
        };
        let is_inside = |path: &Path| {
            directories
                .iter()
                .any(|directory| path.starts_with(directory))
        };
        let uses = used_paths.iter().filter(|(path, _)| is_inside(path));
        uses.map(|(_, access)| *access)
            .max()
            .unwrap_or(Access::None)
    }

    /// Only reads links in `/proc`, so a hung mount that the process uses does not block it.
    fn read_used_paths(&self) -> Option<Vec<(PathBuf, Access)>> {
        let process_directory = PathBuf::from(format!("/proc/{}", self.pid));
        let descriptors = match fs::read_dir(process_directory.join("fd")) {
            Ok(descriptors) => descriptors,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Some(Vec::new()),
            Err(_) => return None,
        };
        let mut used_paths = Vec::new();
        for descriptor in descriptors.flatten() {
            if let Ok(path) = fs::read_link(descriptor.path())
                && path.is_absolute()
            {
                // The mode of the link itself is the access mode of the descriptor.
                let access = match descriptor.metadata() {
                    Ok(link) if link.mode() & 0o200 != 0 => Access::Write,
                    _ => Access::Read,
                };
                used_paths.push((path, access));
            }
        }
        if let Ok(path) = fs::read_link(process_directory.join("cwd")) {
            used_paths.push((path, Access::Read));
        }
        Some(used_paths)
    }
}

/// Returns the pid of every process, including zombies.
pub fn list_pids() -> io::Result<Vec<i32>> {
    let mut pids = Vec::new();
    for entry in fs::read_dir("/proc")? {
        if let Some(Ok(pid)) = entry?.file_name().to_str().map(str::parse) {
            pids.push(pid);
        }
    }
    Ok(pids)
}

/// The live processes at one time.
pub struct Snapshot {
    /// In order of pid.
    pub processes: Vec<ProcessInfo>,
    started_at: BootInstant,
    children_by_parent: HashMap<i32, Vec<i32>>,
    /// The descendants of this process.
    pub own_descendants: HashSet<i32>,
}

impl Snapshot {
    fn read() -> io::Result<Self> {
        let mut snapshot = Self {
            started_at: BootInstant::now(),
            processes: read_processes()?,
            children_by_parent: HashMap::new(),
            own_descendants: HashSet::new(),
        };
        for process in &snapshot.processes {
            let siblings = snapshot.children_by_parent.entry(process.parent);
            siblings.or_default().push(process.pid);
        }
        snapshot.own_descendants = snapshot.find_descendants([std::process::id().cast_signed()]);
        Ok(snapshot)
    }

    pub fn get_process(&self, pid: i32) -> Option<&ProcessInfo> {
        let index = self
            .processes
            .binary_search_by_key(&pid, |process| process.pid);
        index.ok().map(|index| &self.processes[index])
    }

    /// Returns the pids of all descendants of `ancestors`.
    pub fn find_descendants(&self, ancestors: impl IntoIterator<Item = i32>) -> HashSet<i32> {
        let mut descendants = HashSet::new();
        let mut unvisited = Vec::from_iter(ancestors);
        while let Some(pid) = unvisited.pop() {
            for &child in self.children_by_parent.get(&pid).into_iter().flatten() {
                if descendants.insert(child) {
                    unvisited.push(child);
                }
            }
        }
        descendants
    }
}

/// A [`Snapshot`] that is no older than this value, taken on first use. All runs of a job share
/// one per loop iteration, and jobs that need one at the same time share it too.
pub struct ProcessTable {
    created_at: BootInstant,
    snapshot: OnceCell<Option<Arc<Snapshot>>>,
}

impl ProcessTable {
    /// Does no I/O.
    pub fn new() -> Self {
        Self {
            created_at: BootInstant::now(),
            snapshot: OnceCell::new(),
        }
    }

    /// Returns `None` if `/proc` cannot be read or belongs to another pid namespace.
    pub fn get_snapshot(&self) -> Option<&Snapshot> {
        static LATEST: Mutex<Weak<Snapshot>> = Mutex::new(Weak::new());
        let acquire_snapshot = || {
            let mut latest = lock_mutex(&LATEST);
            if let Some(snapshot) = latest.upgrade()
                && snapshot.started_at >= self.created_at
            {
                return Some(snapshot);
            }
            let snapshot = Arc::new(Snapshot::read().ok()?);
            *latest = Arc::downgrade(&snapshot);
            Some(snapshot)
        };
        self.snapshot.get_or_init(acquire_snapshot).as_deref()
    }
}

fn read_processes() -> io::Result<Vec<ProcessInfo>> {
    if fs::read_link("/proc/self")? != Path::new(&std::process::id().to_string()) {
        return Err(io::Error::other("/proc is from another pid namespace"));
    }
    let mut processes = Vec::new();
    let mut listed_pids = HashSet::new();
    for _ in 0..MAX_LISTING_COUNT {
        // A process that exited after it was listed may have left a child that was not listed.
        let mut is_complete = true;
        for pid in list_pids()? {
            if listed_pids.insert(pid) {
                match ProcessInfo::read(pid)? {
                    Some(process) => processes.push(process),
                    None => is_complete = false,
                }
            }
        }
        if is_complete {
            break;
        }
    }
    processes.sort_by_key(|process| process.pid);
    Ok(processes)
}
