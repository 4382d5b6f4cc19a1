//! A command that stays alive, and handles one request at a time.

use super::children::{PidCursor, may_have_new_descendants};
use super::launcher::{Invocation, Launcher};
use super::monitor::TreeMonitor;
use super::output::Pipe;
use super::pending_run::PendingRun;
use super::process_table::ProcessTable;
use super::protocol::parse_reply;
use super::session::{Cleanup, Deadline, Session, SessionEnd};
use super::status::{TerminationReason, build_failure};
use super::tree::{Lineage, ProcessTree};
use super::{ExecutorEvent, KILL_DELAY};
use crate::model::{Failure, Outcome, ProcessIdentity, RunId, RunResult};
use crate::state::log::{Level, Log};
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use std::io::{self, ErrorKind, PipeWriter, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

/// The rest of a longer reply is dropped.
const MAX_REPLY_BYTES: usize = 4096;
/// The pid position that was read at the last reply is reused for this long.
const MAX_CURSOR_REUSE: Duration = Duration::from_millis(10);
/// A first request that has no reply after this long gets a hint about buffering.
const FLUSH_HINT_DELAY: Duration = Duration::from_secs(10);

/// One run, in a form that any worker can be given.
pub struct Request {
    pub run: RunId,
    pub line: Vec<u8>,
    pub label: String,
    /// The parent of `{out}`.
    pub workspace: PathBuf,
    /// The claim directory and `{out}`.
    pub directories: Vec<PathBuf>,
    pub timeout: Option<Duration>,
}

/// A request that awaits its reply.
struct Assignment {
    request: Request,
    started_at: BootInstant,
    sent_length: usize,
    reply: Vec<u8>,
    /// Set when the worker exits, if it had replied before and read none of this request.
    is_unread: bool,
    /// When the hint about buffering is due.
    hint_at: Option<BootInstant>,
}

/// Returns true if all that was sent of `assignment` is still in the pipe `stdin`.
fn is_request_unread(stdin: &PipeWriter, assignment: &Assignment) -> bool {
    rustix::io::ioctl_fionread(stdin).unwrap_or_default() >= assignment.sent_length as u64
}

/// What an exited worker leaves undone.
pub enum Remainder {
    /// It had no request.
    Nothing,
    /// It exited between two requests, so another worker can take this one.
    Unread(Request),
    /// It may have begun this run, which ends as the worker did.
    Failed(RunId),
}

pub struct Worker {
    session: Session,
    stdin: Option<PipeWriter>,
    stdout: Pipe,
    assignment: Option<Assignment>,
    /// The last request, while processes that it started are waited for.
    pending_run: Option<PendingRun>,
    cursor: PidCursor,
    has_replied: bool,
}

impl Worker {
    pub fn spawn(launcher: &mut Launcher, invocation: Invocation, label: &str) -> io::Result<Self> {
        let (stdin_reader, stdin) = io::pipe()?;
        rustix::fs::fcntl_setfl(&stdin, rustix::fs::OFlags::NONBLOCK)?;
        let (stdout, stdout_writer) = Pipe::new()?;
        let cursor = PidCursor::read();
        let (reader, writer) = (stdin_reader.as_fd(), stdout_writer.as_fd());
        let mut session = Session::spawn(launcher, invocation, Some(reader), Some(writer), label)?;
        session.close_output_writer();
        Ok(Self {
            session,
            stdin: Some(stdin),
            stdout,
            assignment: None,
            pending_run: None,
            cursor,
            has_replied: false,
        })
    }

    pub fn get_identity(&self) -> ProcessIdentity {
        self.session.identity
    }

    /// Returns the run that has not been reported as ended, if there is one.
    pub fn get_run(&self) -> Option<RunId> {
        let assigned = self
            .assignment
            .as_ref()
            .map(|assignment| assignment.request.run);
        assigned.or(self.pending_run.as_ref().map(|pending| pending.run))
    }

    /// Returns true if it can be given a request.
    pub fn is_available(&self) -> bool {
        self.get_run().is_none()
            && self.stdin.is_some()
            && self.stdout.is_open()
            && self.session.is_running()
    }

    /// Returns true if a process has outlasted SIGKILL.
    pub fn is_stuck(&self) -> bool {
        let pending_run = self.pending_run.as_ref();
        self.session.is_stuck() || pending_run.is_some_and(|pending| pending.monitor.is_stuck())
    }

    /// Sends `request`. A new worker gets it only in the next `collect_events`, so that its
    /// identity is committed before it does any work.
    pub fn assign_request(&mut self, request: Request) {
        let started_at = BootInstant::now();
        if self.has_replied && self.cursor.time + MAX_CURSOR_REUSE < started_at {
            self.cursor = PidCursor::read();
        }
        self.session.output.transcript.set_label(&request.label);
        self.session.deadline = request.timeout.map(Deadline::from_timeout);
        self.session.directories.clone_from(&request.directories);
        self.assignment = Some(Assignment {
            request,
            started_at,
            sent_length: 0,
            reply: Vec::new(),
            is_unread: false,
            hint_at: (!self.has_replied).then(|| started_at + FLUSH_HINT_DELAY),
        });
        if self.has_replied {
            self.send_request();
        }
    }

    fn send_request(&mut self) {
        let (Some(stdin), Some(assignment)) = (&mut self.stdin, &mut self.assignment) else {
            return;
        };
        match stdin.write(&assignment.request.line[assignment.sent_length..]) {
            Ok(byte_count) => assignment.sent_length += byte_count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => {
                self.record_unread_request();
                self.close_stdin();
            }
        }
    }

    /// Must be called while stdin is open, and only once the worker can read no more of it.
    fn record_unread_request(&mut self) {
        if let (Some(stdin), Some(assignment)) = (&self.stdin, &mut self.assignment) {
            assignment.is_unread = self.has_replied && is_request_unread(stdin, assignment);
        }
    }

    fn report_missing_reply(&mut self, log: &Log, events: &mut Vec<ExecutorEvent>) {
        if let Some(assignment) = &mut self.assignment
            && let Some(_) = assignment.hint_at.take_if(|at| *at <= BootInstant::now())
        {
            let Request { run, ref label, .. } = assignment.request;
            let reason = Failure::new(
                "the worker has not answered its first request; unless it is still working, make \
                 it flush stdout after each answer",
            );
            log.line(Level::Warning, format_args!("{label}: {reason}"));
            events.push(ExecutorEvent::Progress { run, reason });
        }
    }

    /// Tells the worker to exit, and ends it if it has not after [`KILL_DELAY`].
    pub fn close_stdin(&mut self) {
        if self.stdin.take().is_some() {
            self.limit_lifetime();
        }
    }

    fn limit_lifetime(&mut self) {
        if self.session.is_running() {
            self.session.deadline = Some(Deadline::from_timeout(KILL_DELAY));
        }
    }

    /// Ends the worker and its run.
    pub fn terminate(&mut self, reason: TerminationReason, table: &ProcessTable) {
        if let Some(pending_run) = &mut self.pending_run {
            pending_run.terminate(reason.clone(), table);
        }
        self.session.terminate(reason, table);
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        // `poll` tests stdout first, so stderr that precedes a reply is ready together with it.
        self.stdout.register_fds(poll_set);
        self.session.register_fds(poll_set);
        poll_set.add_deadline(
            self.assignment
                .as_ref()
                .and_then(|assigned| assigned.hint_at),
        );
        if let (Some(stdin), Some(assignment)) = (&self.stdin, &self.assignment)
            && assignment.sent_length < assignment.request.line.len()
        {
            poll_set.add_writer(stdin);
        }
        if let Some(pending_run) = &self.pending_run {
            pending_run.register_fds(poll_set);
        }
    }

    /// Exchanges data with the worker. Returns true when `finish` can be called.
    pub fn collect_events(
        &mut self,
        ready: &ReadySet,
        table: &ProcessTable,
        log: &Log,
        events: &mut Vec<ExecutorEvent>,
    ) -> bool {
        if self
            .stdin
            .as_ref()
            .is_some_and(|stdin| ready.contains(stdin))
        {
            self.send_request();
        }
        let has_exited = self.session.reap_leader(ready).is_some();
        if has_exited || self.stdout.is_ready(ready) {
            if has_exited || self.session.output.pipe.is_ready(ready) {
                self.session.output.drain(log);
            }
            self.read_stdout(has_exited, table, log, events);
        }
        if has_exited {
            self.record_unread_request();
            self.stdin = None;
            self.session.clean_up(match &self.assignment {
                Some(assignment) if !assignment.is_unread => Cleanup::Terminate,
                _ => Cleanup::Ignore,
            });
        }
        self.report_missing_reply(log, events);
        let is_over = self.session.advance(ready, table, log);
        if let Some(pending_run) = &mut self.pending_run {
            // Ending the worker's session also ends the processes that its last request left.
            if let Some(reason) = self.session.get_termination_reason() {
                pending_run.terminate(reason.clone(), table);
            }
            if pending_run.collect_events(ready, table, log, events) {
                self.pending_run = None;
            }
        }
        is_over && self.pending_run.is_none()
    }

    fn read_stdout(
        &mut self,
        has_exited: bool,
        table: &ProcessTable,
        log: &Log,
        events: &mut Vec<ExecutorEvent>,
    ) {
        let was_open = self.stdout.is_open();
        let mut is_reply_complete = false;
        let mut surplus = Vec::new();
        let split_lines = |bytes: &[u8]| {
            for part in bytes.split_inclusive(|&byte| byte == b'\n') {
                let buffer = match &mut self.assignment {
                    Some(assignment) if !is_reply_complete => {
                        is_reply_complete = part.ends_with(b"\n");
                        &mut assignment.reply
                    }
                    _ => &mut surplus,
                };
                buffer.extend(part.iter().take(MAX_REPLY_BYTES - buffer.len()));
            }
        };
        if has_exited {
            self.stdout.drain(split_lines);
        } else {
            self.stdout.read_chunk(split_lines);
        }
        // A reply that comes after SIGTERM may be about work that the signal cut short.
        if is_reply_complete && self.session.get_termination_reason().is_none() {
            self.handle_reply(table, log, events);
        }
        if !surplus.trim_ascii().is_empty() {
            // It would be taken for the reply to the next request.
            self.session.output.transcript.append_bytes(&surplus, log);
            let failure = Failure::new("the worker printed a line that answers no item");
            self.terminate(TerminationReason::ProtocolError(failure), table);
        }
        if was_open && !self.stdout.is_open() {
            match self.assignment {
                Some(_) => self.limit_lifetime(),
                None => self.close_stdin(),
            }
        }
    }

    fn handle_reply(&mut self, table: &ProcessTable, log: &Log, events: &mut Vec<ExecutorEvent>) {
        let Some(assignment) = self.assignment.take() else {
            return;
        };
        let mut reply = parse_reply(&assignment.reply);
        if reply.is_ok()
            && let Some(stdin) = &self.stdin
            && is_request_unread(stdin, &assignment)
        {
            let failure = Failure::new("the worker answered before it read the request");
            let label = &assignment.request.label;
            log.line(Level::Warning, format_args!("{label}: {failure}"));
            reply = Err(failure);
        }
        let (outcome, reason) = match reply {
            Ok(reply) => reply,
            Err(failure) => {
                self.assignment = Some(assignment);
                return self.terminate(TerminationReason::ProtocolError(failure), table);
            }
        };
        let request = assignment.request;
        let result = RunResult {
            duration: BootInstant::now().saturating_duration_since(assignment.started_at),
            output: self.session.output.transcript.take_tail(log),
            ..RunResult::new(outcome, reason)
        };
        self.session.directories.clear();
        self.session.deadline = None;
        if self.stdin.is_none() || assignment.sent_length < request.line.len() {
            self.stdin = None;
            self.limit_lifetime();
        }
        let (pid, start) = (self.session.identity.pid, self.cursor);
        let is_first_request = !std::mem::replace(&mut self.has_replied, true);
        let has_new_processes;
        (has_new_processes, self.cursor) = may_have_new_descendants(pid, start);
        if !has_new_processes {
            let run = request.run;
            return events.push(ExecutorEvent::Ended { run, result });
        }
        let tree = ProcessTree {
            leaders: Vec::new(),
            directories: request.directories,
            lineage: Lineage::Worker {
                started_at: start.time,
                pid,
                is_first_request,
            },
        };
        self.pending_run = Some(PendingRun {
            run: request.run,
            label: request.label,
            result,
            monitor: match outcome {
                Outcome::Success => TreeMonitor::start_draining(tree),
                _ => TreeMonitor::start_terminating(tree),
            },
            deadline: request.timeout.map(|timeout| Deadline {
                expires_at: assignment.started_at + timeout,
                timeout,
            }),
        });
    }

    /// Returns how the worker ended. `collect_events` must have returned true.
    pub fn finish(self, log: &Log) -> (SessionEnd, Remainder) {
        let mut end = self.session.finish(log);
        let Some(assignment) = self.assignment else {
            return (end, Remainder::Nothing);
        };
        if assignment.is_unread {
            return (end, Remainder::Unread(assignment.request));
        }
        let result = &mut end.result;
        result.duration = BootInstant::now().saturating_duration_since(assignment.started_at);
        if !end.was_terminated {
            let summary = format!("the worker died ({})", result.reason.summary);
            result.reason = build_failure(summary, &result.output);
            result.outcome = Outcome::Failure;
        }
        (end, Remainder::Failed(assignment.request.run))
    }
}
