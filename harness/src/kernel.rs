//! Process and lock state as procfs reports it, and signals confined to the scenario.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::{self, Signal};
use nix::unistd::{Pid, getppid};
use procfs::process::{Process, Stat, StatFlags, Status};

use crate::check::{abort_without_verdict, ensure, fail, require, retry, wait_until};

/// Minimum time between the two samples that show a process tree to be idle.
const IDLE_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the process that adopts this scenario's orphans: pid 1 of its namespace, or a subreaper.
pub fn get_reaper_pid() -> i32 {
    getppid().as_raw()
}

/// Returns the pid of the process that runs the steps.
pub fn get_own_pid() -> i32 {
    Pid::this().as_raw()
}

/// Reads `/proc/PID/stat`, or returns `None` if there is no such process.
pub fn try_read_stat(pid: i32) -> Option<Stat> {
    Process::new(pid).and_then(|process| process.stat()).ok()
}

/// Reads `/proc/PID/stat`. Fails the step if there is no such process.
pub fn read_stat(pid: i32) -> Stat {
    try_read_stat(pid).unwrap_or_else(|| fail(format!("a process {pid}"), "none"))
}

/// Reads `/proc/PID/status`. Fails the step if there is no such process.
pub fn read_status(pid: i32) -> Status {
    let status = Process::new(pid).and_then(|process| process.status());
    status.unwrap_or_else(|error| fail(format!("a process {pid}"), error))
}

/// Returns true if `pid` exists and has not begun to exit. Unlike `kill(pid, 0)`, it rejects zombies.
pub fn is_alive(pid: i32) -> bool {
    try_read_stat(pid).is_some_and(|stat| is_living(&stat))
}

/// As [`is_alive`], for a `stat` that has been read already.
pub fn is_living(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') && stat.flags & StatFlags::PF_EXITING.bits() == 0
}

/// Stricter than `!is_alive`: every thread has ended, so its files and locks are released.
pub fn is_gone(pid: i32) -> bool {
    try_read_stat(pid).is_none_or(|stat| matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1)
}

/// Waits for [`is_gone`].
pub fn wait_until_gone(pid: i32) {
    wait_until(format!("process {pid} to end"), || {
        is_gone(pid)
            .then_some(())
            .ok_or_else(|| describe_process(pid))
    });
}

/// Waits until `pid` is not even a zombie, which some daemons mistake for a running process.
pub fn wait_until_reaped(pid: i32) {
    wait_until(format!("process {pid} to be reaped"), || {
        try_read_stat(pid).map_or(Ok(()), |_| Err(describe_process(pid)))
    });
}

/// Lists `/proc` until no new pid appears: one listing misses the child of a process that forks and exits.
fn list_all_processes() -> Vec<Stat> {
    let (mut seen, mut all) = (HashSet::new(), Vec::new());
    loop {
        let entries = fs::read_dir("/proc").expect("/proc is readable").flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let new: Vec<i32> = pids.filter(|pid| seen.insert(*pid)).collect();
        if new.is_empty() {
            return all;
        }
        all.extend(new.into_iter().filter_map(try_read_stat));
    }
}

/// Lists every process below `ancestor`, zombies included, parents first.
pub fn list_descendants(ancestor: i32) -> Vec<Stat> {
    let mut rest = list_all_processes();
    let mut found: Vec<Stat> = rest.extract_if(.., |stat| stat.ppid == ancestor).collect();
    let mut next = 0;
    while let Some(parent) = found.get(next).map(|stat| stat.pid) {
        found.extend(rest.extract_if(.., |stat| stat.ppid == parent));
        next += 1;
    }
    found
}

/// Lists the live processes that this scenario started, directly or not, in any session.
pub fn list_scenario_processes() -> Vec<Stat> {
    let mut all = list_descendants(get_reaper_pid());
    all.retain(|stat| stat.pid != get_own_pid() && is_living(stat));
    all
}

/// Lists the live processes among `pid` and its descendants.
pub fn list_process_tree(pid: i32) -> Vec<Stat> {
    let tree = try_read_stat(pid).into_iter().chain(list_descendants(pid));
    tree.filter(is_living).collect()
}

/// Returns the CPU time, by thread id, of each thread of `processes` that needs a CPU or a disk.
pub(crate) fn list_runnable_threads(processes: &[Stat]) -> HashMap<i32, Duration> {
    let mut threads = HashMap::new();
    for process in processes {
        let tasks = Process::new(process.pid).and_then(|process| process.tasks());
        for stat in tasks
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|task| task.stat())
        {
            if matches!(stat.state, 'R' | 'D') {
                let ticks = (stat.utime + stat.stime) as f64;
                let seconds = ticks / procfs::ticks_per_second() as f64;
                threads.insert(stat.pid, Duration::from_secs_f64(seconds));
            }
        }
    }
    threads
}

/// Waits until no thread of the listed processes is runnable, in two samples at least 100 ms apart.
///
/// This is how the harness knows that a daemon has finished reacting. A daemon that is never idle
/// delays the step by the wait timeout, and does not fail it.
pub fn wait_until_idle(list_processes: impl Fn() -> Vec<Stat>) {
    let mut first_idle_at = None;
    let _ = retry(|| {
        let processes = list_processes();
        let is_idle = list_runnable_threads(&processes).is_empty()
            && first_idle_at.get_or_insert_with(Instant::now).elapsed() >= IDLE_INTERVAL;
        require(is_idle || processes.is_empty(), String::new)
    });
}

/// Sends `signal` to every process of the scenario, and returns their pids.
pub(crate) fn signal_scenario_processes(signal: Signal) -> Vec<i32> {
    let pids: Vec<i32> = list_scenario_processes()
        .iter()
        .map(|stat| stat.pid)
        .collect();
    for &pid in &pids {
        try_send_signal(pid, signal);
    }
    pids
}

/// Returns true if `pid` was started by this scenario, directly or not.
pub fn is_scenario_process(pid: i32) -> bool {
    let mut ancestors = std::iter::successors(try_read_stat(pid), |stat| try_read_stat(stat.ppid));
    pid != get_own_pid() && ancestors.any(|stat| stat.ppid == get_reaper_pid())
}

/// Sends `signal`. Fails the step instead if `pid` is not a process of this scenario.
pub fn send_signal(pid: i32, signal: Signal) {
    ensure(
        is_scenario_process(pid),
        "a process of this scenario",
        describe_process(pid),
    );
    signal::kill(Pid::from_raw(pid), signal).expect("the signal is sent");
}

/// As [`send_signal`], but does nothing if `pid` has exited or is not a process of this scenario.
pub fn try_send_signal(pid: i32, signal: Signal) {
    if is_scenario_process(pid) {
        let _ = signal::kill(Pid::from_raw(pid), signal);
    }
}

/// Signals the group that `leader`, an unreaped child of this process, leads.
pub fn send_group_signal(leader: i32, signal: Signal) {
    ensure(
        is_scenario_process(leader),
        "a process of this scenario",
        describe_process(leader),
    );
    signal::killpg(Pid::from_raw(leader), signal).expect("the signal is sent");
}

/// Lists each open descriptor of `pid` with its target. Empty if the process has exited.
pub fn list_descriptors(pid: i32) -> Vec<(i32, PathBuf)> {
    let entries = match fs::read_dir(format!("/proc/{pid}/fd")) {
        Ok(entries) => entries.flatten(),
        // The procfs entries of an exiting process belong to root.
        Err(error) if is_alive(pid) => abort_without_verdict(format!(
            "cannot read /proc/{pid}/fd: {error}; a daemon that is not dumpable can be inspected only by root"
        )),
        Err(_) => return Vec::new(),
    };
    let read_target = |entry: fs::DirEntry| {
        Some((
            entry.file_name().to_str()?.parse().ok()?,
            fs::read_link(entry.path()).ok()?,
        ))
    };
    entries.filter_map(read_target).collect()
}

/// Lists the files on which `pid` holds a lock of any kind. Trying the lock instead would disturb it,
/// and `/proc/locks` skips entries while other processes come and go.
pub fn list_locked_files(pid: i32) -> Vec<PathBuf> {
    let is_locked = |fd: i32| {
        fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).is_ok_and(|s| s.contains("\nlock:"))
    };
    let held = list_descriptors(pid)
        .into_iter()
        .filter(|(fd, _)| is_locked(*fd));
    held.map(|(_, path)| path).collect()
}

/// Returns true if both paths exist and have the same device and inode.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let get_identity = |path| fs::metadata(path).ok().map(|meta| (meta.dev(), meta.ino()));
    get_identity(a).is_some() && get_identity(a) == get_identity(b)
}

/// Formats `pid` for a failure message.
pub fn describe_process(pid: i32) -> String {
    try_read_stat(pid).map_or(format!("no process {pid}"), |stat| {
        ProcessList(&[stat]).to_string()
    })
}

/// Formats processes for a failure message, one per line.
pub struct ProcessList<'a>(pub &'a [Stat]);

impl fmt::Display for ProcessList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let format_line = |s: &Stat| {
            format!(
                "pid {} ({}): state {}, parent {}, group {}, session {}, tty {}",
                s.pid, s.comm, s.state, s.ppid, s.pgrp, s.session, s.tty_nr
            )
        };
        match self.0 {
            [] => f.write_str("no process"),
            all => f.write_str(
                &all.iter()
                    .map(format_line)
                    .collect::<Vec<_>>()
                    .join("\n          "),
            ),
        }
    }
}
