//! Waits for the processes of a run, or ends them.

use super::KILL_DELAY;
use super::process_table::{Access, ProcessInfo, ProcessTable, Snapshot, create_identity};
use super::tree::{Lineage, ProcessTree};
use crate::model::{Failure, ProcessIdentity};
use crate::state::log::{Level, Log};
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use crate::util::text::escape_for_display;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// How long the members of a tree are waited for after its leader has exited.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a process that a worker started is given to open its files after the reply. It may be
/// a permanent helper, so only its use of the run's directories delays the run any longer.
const WORKER_DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// A process that exists this long after SIGKILL cannot be killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
/// No event reports a closed file, so the scan repeats at a delay that doubles between these.
const MIN_SCAN_DELAY: Duration = Duration::from_millis(20);
const MAX_SCAN_DELAY: Duration = Duration::from_secs(1);
/// A shorter wait is not reported.
const REPORT_DELAY: Duration = Duration::from_millis(250);
/// The most processes that one warning names.
const MAX_NAMED_PROCESS_COUNT: usize = 5;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Waits without limit for the leaders, which an earlier poller started.
    AwaitingLeaders,
    /// Waits for all members until `until`, and then for the users of the directories.
    Draining { until: BootInstant },
    /// Waits for all processes until `until`, and then ends the tree.
    Expiring { until: BootInstant },
    /// The next scan sends SIGTERM.
    TerminationPending,
    /// SIGTERM was sent. From `kill_at`, every scan sends SIGKILL.
    Terminating { kill_at: BootInstant },
    /// Nothing is left to wait for.
    Finished,
}

/// Why a process delays the end of a run.
#[derive(Clone, Copy)]
enum WaitReason {
    Orphan,
    Leftover,
    Holder,
    Signalled,
}

/// Follows a [`ProcessTree`] until the run can be reported as ended.
pub struct TreeMonitor {
    tree: ProcessTree,
    phase: Phase,
    created_at: BootInstant,
    scan_at: BootInstant,
    scan_delay: Duration,
    /// The pidfd of one process that is waited for. Its exit causes a scan.
    blocker: Option<OwnedFd>,
    wait_reason: Option<Failure>,
    reported_reason: Option<Failure>,
    has_survivors: bool,
    /// The names and pids of the members that are left running after a success.
    remaining_members: Vec<String>,
}

impl TreeMonitor {
    fn new(mut tree: ProcessTree, phase: Phase) -> Self {
        // The links in `/proc` are canonical.
        for directory in &mut tree.directories {
            if let Ok(canonical) = directory.canonicalize() {
                *directory = canonical;
            }
        }
        let now = BootInstant::now();
        Self {
            tree,
            phase,
            created_at: now,
            scan_at: now,
            scan_delay: MIN_SCAN_DELAY,
            blocker: None,
            wait_reason: None,
            reported_reason: None,
            has_survivors: true,
            remaining_members: Vec::new(),
        }
    }

    /// For a run that succeeded: waits for its processes, and kills none.
    pub fn start_draining(tree: ProcessTree) -> Self {
        let until = BootInstant::now() + DRAIN_TIMEOUT;
        Self::new(tree, Phase::Draining { until })
    }

    /// Sends SIGTERM to the tree, and SIGKILL after [`KILL_DELAY`].
    pub fn start_terminating(tree: ProcessTree) -> Self {
        let phase = match tree.lineage {
            Lineage::Worker { .. } => Phase::Expiring {
                until: BootInstant::now() + WORKER_DRAIN_TIMEOUT,
            },
            _ => Phase::TerminationPending,
        };
        Self::new(tree, phase)
    }

    /// Sends SIGKILL to the tree.
    pub fn start_killing(tree: ProcessTree) -> Self {
        let kill_at = BootInstant::now();
        Self::new(tree, Phase::Terminating { kill_at })
    }

    /// For a run of an earlier poller: waits for its leaders, and then ends what they left.
    pub fn start_awaiting(tree: ProcessTree) -> Self {
        Self::new(tree, Phase::AwaitingLeaders)
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        if self.phase == Phase::Finished {
            return;
        }
        if let Some(blocker) = &self.blocker {
            poll_set.add_reader(blocker);
        }
        poll_set.add_deadline(self.scan_at);
    }

    /// Scans if that is due. Returns true once nothing is left to wait for.
    pub fn handle_events(&mut self, ready: &ReadySet, table: &ProcessTable) -> bool {
        let has_exit = self.blocker.as_ref().is_some_and(|fd| ready.contains(fd));
        if has_exit || self.scan_at <= BootInstant::now() {
            self.scan_processes(table);
        }
        self.phase == Phase::Finished
    }

    /// Stops waiting, after a timeout or a forced stop. Returns true if that ends a process that
    /// the run's result depends on.
    pub fn expire(&mut self, table: &ProcessTable) -> bool {
        if let Phase::Draining { until } = &mut self.phase {
            *until = BootInstant::now();
            self.scan_processes(table);
        }
        if let Phase::TerminationPending | Phase::Terminating { .. } | Phase::Finished = self.phase
        {
            return false;
        }
        self.phase = Phase::TerminationPending;
        self.scan_processes(table);
        true
    }

    /// Returns true if a process may remain, once the monitor has finished.
    pub fn has_survivors(&self) -> bool {
        self.has_survivors
    }

    /// Logs a warning under `label` if the monitor has finished without waiting for a member.
    pub fn log_remaining_members(&self, label: &str, log: &Log) {
        if self.remaining_members.is_empty() {
            return;
        }
        log.line(
            Level::Warning,
            format_args!(
                "{label}: still running after the command exited 0, and not waited for: {}; the \
                 item is finalized, so later writes to {{out}} are lost; end the script with \
                 `wait`, or start a daemon with setsid",
                self.remaining_members.join(", ")
            ),
        );
    }

    /// Returns true if a process has outlasted SIGKILL, as on a hung mount or after `sudo`.
    pub fn is_stuck(&self) -> bool {
        matches!(self.phase, Phase::Terminating { kill_at } if kill_at + KILL_TIMEOUT <= BootInstant::now())
    }

    /// Returns what the run waits for, if that has changed since the last call.
    pub fn take_wait_reason(&mut self) -> Option<Failure> {
        if self.wait_reason.is_none() || self.wait_reason == self.reported_reason {
            return None;
        }
        self.reported_reason.clone_from(&self.wait_reason);
        self.wait_reason.clone()
    }

    fn scan_processes(&mut self, table: &ProcessTable) {
        if self.phase == Phase::Finished {
            return;
        }
        let now = BootInstant::now();
        self.blocker = None;
        match table.get_snapshot() {
            Some(snapshot) => match self.find_blocker(snapshot, now) {
                Some((process, reason)) => {
                    self.blocker = process.open_pidfd();
                    if self.blocker.is_none() {
                        self.scan_delay = MIN_SCAN_DELAY;
                    }
                    if let Some(description) = self.describe_wait(reason, now) {
                        self.wait_reason = Some(Failure::with_detail(
                            format!("waiting for {description} (pid {})", process.pid),
                            escape_for_display(&process.name),
                        ));
                    }
                }
                None => self.phase = Phase::Finished,
            },
            None => self.probe_groups(now),
        }
        self.scan_at = now + self.scan_delay;
        self.scan_delay = MAX_SCAN_DELAY.min(self.scan_delay * 2);
        if let Phase::Draining { until: deadline }
        | Phase::Expiring { until: deadline }
        | Phase::Terminating { kill_at: deadline } = self.phase
            && deadline > now
        {
            self.scan_at = self.scan_at.min(deadline);
        }
    }

    /// Returns what is waited for, or `None` while the wait is not worth reporting.
    fn describe_wait(&self, reason: WaitReason, now: BootInstant) -> Option<&'static str> {
        match reason {
            WaitReason::Orphan => Some("a command of the previous poller to end"),
            _ if now < self.created_at + REPORT_DELAY => None,
            WaitReason::Leftover => Some("a process that the command left running"),
            WaitReason::Holder => Some("a process that has the claim or {out} open"),
            WaitReason::Signalled => self
                .is_stuck()
                .then_some("a process that SIGKILL has not ended"),
        }
    }

    /// Advances the phase and sends its signals. Returns a process that must still be waited for.
    fn find_blocker<'a>(
        &mut self,
        snapshot: &'a Snapshot,
        now: BootInstant,
    ) -> Option<(&'a ProcessInfo, WaitReason)> {
        let members = self.tree.find_members(snapshot);
        if self.phase == Phase::AwaitingLeaders {
            if let Some(leader) = members
                .iter()
                .find(|member| self.tree.has_leader(member.pid))
            {
                return Some((leader, WaitReason::Orphan));
            }
            let until = now + DRAIN_TIMEOUT;
            self.phase = Phase::Expiring { until };
        }
        let detached = self.tree.find_detached(snapshot);
        let is_orphaned = matches!(self.tree.lineage, Lineage::Orphaned(_));
        self.has_survivors = is_orphaned || !members.is_empty() || !detached.is_empty();
        let find_holders = |candidates: &[&'a ProcessInfo], min_access| {
            let mut holders = candidates.to_vec();
            holders.retain(|process| process.get_access(&self.tree.directories) >= min_access);
            holders
        };
        match self.phase {
            Phase::Draining { until } | Phase::Expiring { until } if now < until => {
                let leftovers = match self.tree.lineage {
                    Lineage::Worker { .. } if now < self.created_at + WORKER_DRAIN_TIMEOUT => {
                        &detached
                    }
                    _ => &members,
                };
                return match leftovers.first() {
                    Some(process) if is_orphaned => Some((process, WaitReason::Orphan)),
                    Some(process) => Some((process, WaitReason::Leftover)),
                    None => Some((
                        find_holders(&detached, Access::Read).first()?,
                        WaitReason::Holder,
                    )),
                };
            }
            Phase::Draining { .. } => {
                // A daemon keeps the working directory that it was started in, so only a file
                // that it is writing delays the run any longer.
                let mut holders = find_holders(&members, Access::Unknown);
                holders.extend(find_holders(&detached, Access::Write));
                if holders.is_empty() {
                    let named = members.iter().take(MAX_NAMED_PROCESS_COUNT);
                    self.remaining_members = Vec::from_iter(named.map(|process| {
                        format!(
                            "{} (pid {})",
                            escape_for_display(&process.name),
                            process.pid
                        )
                    }));
                }
                return Some((holders.first()?, WaitReason::Holder));
            }
            Phase::Expiring { .. } => self.phase = Phase::TerminationPending,
            _ => {}
        }
        let holders = find_holders(&detached, Access::Read);
        let target = self.signal_processes(snapshot, &[members, holders].concat(), now)?;
        Some((target, WaitReason::Signalled))
    }

    /// Sends the signals that are due to `roots` and their descendants. Returns one of them.
    fn signal_processes<'a>(
        &mut self,
        snapshot: &'a Snapshot,
        roots: &[&ProcessInfo],
        now: BootInstant,
    ) -> Option<&'a ProcessInfo> {
        // A child that has its own session is ended too, while its parent shows where it is from.
        let root_pids = roots.iter().map(|process| process.pid);
        let mut target_pids = snapshot.find_descendants(root_pids.clone());
        target_pids.extend(root_pids);
        let targets = Vec::from_iter(
            target_pids
                .iter()
                .filter_map(|&pid| snapshot.get_process(pid)),
        );
        for target in &targets {
            if !self.tree.has_member(target) {
                self.tree.leaders.push(create_identity(target.pid));
            }
        }
        for &signal in self.take_due_signals(now) {
            for leader in &self.tree.leaders {
                if targets.iter().any(|target| target.group == leader.pid) {
                    signal_group(leader, signal);
                }
            }
            for target in &targets {
                if !self.tree.has_leader(target.group) {
                    target.send_signal(signal);
                }
            }
        }
        targets.into_iter().min_by_key(|target| target.pid)
    }

    /// SIGTERM is sent once, so that it spares the processes that a handler starts to clean up.
    fn take_due_signals(&mut self, now: BootInstant) -> &'static [Signal] {
        match self.phase {
            Phase::TerminationPending => {
                let kill_at = now + KILL_DELAY;
                self.phase = Phase::Terminating { kill_at };
                self.scan_delay = MIN_SCAN_DELAY;
                &[Signal::TERM, Signal::CONT]
            }
            Phase::Terminating { kill_at } if kill_at <= now => &[Signal::KILL],
            _ => &[],
        }
    }

    /// Without a process table, follows the leaders' process groups only.
    fn probe_groups(&mut self, now: BootInstant) {
        self.has_survivors = true;
        for &signal in self.take_due_signals(now) {
            for leader in &self.tree.leaders {
                signal_group(leader, signal);
            }
        }
        let has_members = self.tree.leaders.iter().any(|leader| {
            Pid::from_raw(leader.pid)
                .is_some_and(|id| test_kill_process_group(id) != Err(Errno::SRCH))
        });
        if !has_members {
            self.phase = Phase::Finished;
        }
    }
}

fn signal_group(leader: &ProcessIdentity, signal: Signal) {
    // `kill(-1)` would signal every process.
    if leader.pid > 1
        && let Some(group) = Pid::from_raw(leader.pid)
    {
        let _ = kill_process_group(group, signal);
    }
}
