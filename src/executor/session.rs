//! One command in a session of its own, from its start until nothing of it is left to wait for.

use super::children::{Child, PidCursor, may_have_descendants};
use super::launcher::{Invocation, Launcher, StandardStreams};
use super::monitor::TreeMonitor;
use super::output::{Output, Pipe, Transcript};
use super::process_table::{ProcessTable, create_identity};
use super::status::{TerminationReason, build_run_result, is_shutdown_status};
use super::tree::{Lineage, ProcessTree};
use crate::model::{ProcessIdentity, RunResult};
use crate::state::log::Log;
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

/// What is done with the processes that remain when a session's leader has exited.
#[derive(Clone, Copy, PartialEq)]
pub enum Cleanup {
    /// They are waited for, as [`TreeMonitor::start_draining`] does.
    Drain,
    /// They are ended.
    Terminate,
    /// They are left running.
    Ignore,
}

/// When a command is ended.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub expires_at: BootInstant,
    pub timeout: Duration,
}

impl Deadline {
    /// Returns the deadline `timeout` from now.
    pub fn from_timeout(timeout: Duration) -> Self {
        Self {
            expires_at: BootInstant::now() + timeout,
            timeout,
        }
    }

    pub fn has_expired(&self) -> bool {
        self.expires_at <= BootInstant::now()
    }
}

/// How a session ended.
pub struct SessionEnd {
    pub result: RunResult,
    /// Whether the poller ended it.
    pub was_terminated: bool,
    /// Whether it died of a signal that a shutdown sends, and that the poller did not send.
    pub has_shutdown_status: bool,
    /// Still open if a background process holds it.
    pub output: Output,
}

/// A command, with its output and every process that it starts.
pub struct Session {
    child: Child,
    pub identity: ProcessIdentity,
    pub output: Output,
    /// Open until the leader is reaped, so that its exit is one event and not two.
    output_writer: Option<PipeWriter>,
    /// The claim directories and `{out}`.
    pub directories: Vec<PathBuf>,
    pub deadline: Option<Deadline>,
    started_at: BootInstant,
    termination: Option<TerminationReason>,
    /// Present once the poller ends the command, or the leader has exited and left a process.
    pub monitor: Option<TreeMonitor>,
}

impl Session {
    /// Starts a command. Its stderr is logged under `label`, and so is its stdout unless given.
    pub fn spawn(
        launcher: &mut Launcher,
        invocation: Invocation,
        stdin: Option<BorrowedFd>,
        stdout: Option<BorrowedFd>,
        label: &str,
    ) -> io::Result<Self> {
        let (pipe, writer) = Pipe::new()?;
        let streams = StandardStreams {
            stdin,
            stdout: stdout.unwrap_or(writer.as_fd()),
            stderr: writer.as_fd(),
        };
        let started_at = BootInstant::now();
        let child = launcher.spawn(invocation, streams)?;
        Ok(Self {
            identity: create_identity(child.get_pid()),
            child,
            output: Output {
                pipe,
                transcript: Transcript::new(label),
            },
            output_writer: Some(writer),
            directories: Vec::new(),
            deadline: None,
            started_at,
            termination: None,
            monitor: None,
        })
    }

    /// Returns true if the leader has not exited and is not being ended.
    pub fn is_running(&self) -> bool {
        self.child.get_status().is_none() && self.termination.is_none()
    }

    /// Returns why the poller is ending the session, if it is.
    pub fn get_termination_reason(&self) -> Option<&TerminationReason> {
        self.termination.as_ref()
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        self.output.pipe.register_fds(poll_set);
        if self.child.get_status().is_none() {
            poll_set.add_reader(&self.child);
        }
        if let Some(monitor) = &self.monitor {
            monitor.register_fds(poll_set);
        }
        poll_set.add_deadline(self.deadline.map(|deadline| deadline.expires_at));
    }

    /// Returns the leader's status, once, when it has exited. The caller then calls `clean_up`.
    pub fn reap_leader(&mut self, ready: &ReadySet) -> Option<ExitStatus> {
        if self.child.get_status().is_some() || !ready.contains(&self.child) {
            return None;
        }
        let status = self.child.try_reap()?;
        self.close_output_writer();
        Some(status)
    }

    /// Releases a descriptor, at the cost of one more wake-up when the command exits.
    pub fn close_output_writer(&mut self) {
        self.output_writer = None;
    }

    /// Applies `cleanup` to what the leader left, unless the session is already being ended.
    pub fn clean_up(&mut self, cleanup: Cleanup) {
        let start = PidCursor {
            time: self.started_at,
            last_pid: Some(self.identity.pid),
        };
        if self.monitor.is_some() || cleanup == Cleanup::Ignore || !may_have_descendants(start) {
            self.deadline = None;
            return;
        }
        self.monitor = Some(match cleanup {
            Cleanup::Drain => TreeMonitor::start_draining(self.describe_tree()),
            _ => TreeMonitor::start_terminating(self.describe_tree()),
        });
    }

    /// Logs output and enforces the deadline. Returns true when `finish` can be called.
    pub fn advance(&mut self, ready: &ReadySet, table: &ProcessTable, log: &Log) -> bool {
        self.output.handle_events(ready, log);
        if let Some(deadline) = self.deadline.take_if(|deadline| deadline.has_expired()) {
            self.terminate(TerminationReason::Timeout(deadline.timeout), table);
        }
        let monitor = self.monitor.as_mut();
        monitor.is_none_or(|monitor| monitor.handle_events(ready, table))
            && self.child.get_status().is_some()
    }

    /// Combines `reap_leader`, `clean_up` and `advance`. What a failed command leaves is ended.
    pub fn handle_events(
        &mut self,
        ready: &ReadySet,
        after_success: Cleanup,
        table: &ProcessTable,
        log: &Log,
    ) -> bool {
        match self.reap_leader(ready) {
            Some(status) if status.success() => self.clean_up(after_success),
            Some(_) => self.clean_up(Cleanup::Terminate),
            None => {}
        }
        self.advance(ready, table, log)
    }

    /// Ends the session for `reason`, unless its result is already decided.
    pub fn terminate(&mut self, reason: TerminationReason, table: &ProcessTable) {
        let is_cut_short = match &mut self.monitor {
            Some(monitor) => monitor.expire(table),
            None if self.child.get_status().is_some() => false,
            None => {
                self.monitor = Some(TreeMonitor::start_terminating(self.describe_tree()));
                true
            }
        };
        if is_cut_short {
            self.termination = Some(reason);
            self.deadline = None;
        }
    }

    /// Returns true if a process has outlasted SIGKILL.
    pub fn is_stuck(&self) -> bool {
        self.monitor.as_ref().is_some_and(TreeMonitor::is_stuck)
    }

    fn describe_tree(&self) -> ProcessTree {
        ProcessTree {
            leaders: vec![self.identity],
            directories: self.directories.clone(),
            lineage: Lineage::Command {
                started_at: self.started_at,
            },
        }
    }

    /// Returns the result. `advance` must have returned true.
    pub fn finish(mut self, log: &Log) -> SessionEnd {
        self.output.drain(log);
        let status = self.child.get_status().unwrap_or_default();
        let duration = BootInstant::now().saturating_duration_since(self.started_at);
        let mut result = build_run_result(status, duration, self.output.transcript.take_tail(log));
        result.has_survivors = self.monitor.is_some_and(|monitor| monitor.has_survivors());
        let was_terminated = self.termination.is_some();
        if let Some(reason) = self.termination {
            reason.apply_to(&mut result);
        }
        SessionEnd {
            result,
            was_terminated,
            has_shutdown_status: !was_terminated && is_shutdown_status(status),
            output: self.output,
        }
    }
}
