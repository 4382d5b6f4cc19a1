//! Runs a job's commands and workers as children of the poller.

use super::arguments::{
    build_invocation, format_label, format_stdin, list_run_directories, resolve_program,
};
use super::launcher::{Invocation, Launcher, create_command, create_input_file};
use super::mail::{MailBody, MailSender};
use super::marker::WORKSPACE_VARIABLE;
use super::monitor::TreeMonitor;
use super::orphans::OrphanFinder;
use super::output::BackgroundOutputs;
use super::pending_run::{PendingRun, report_progress};
use super::process_table::ProcessTable;
use super::protocol::format_request;
use super::session::{Cleanup, Deadline, Session, SessionEnd};
use super::status::TerminationReason;
use super::worker::{Remainder, Request, Worker};
use super::{DetachedRun, Executor, ExecutorEvent, RunRequest};
use crate::config::Job;
use crate::config::job::Mode;
use crate::model::{Failure, Outcome, ProcessIdentity, RunHandle, RunId, RunResult};
use crate::state::log::Log;
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use crate::util::text::{PathContext, escape_for_display, format_os_error};
use anyhow::{Result, anyhow};
use rustix::io::Errno;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

/// A shutdown signals the poller and its commands in no fixed order. The result of a command that
/// died of such a signal is held this long, in case the poller's is still to come.
const SHUTDOWN_WINDOW: Duration = Duration::from_millis(500);

/// Only this many commands get a third descriptor; see `Session::close_output_writer`.
const MAX_OPEN_WRITER_COUNT: usize = 4;

/// A run with a process of its own.
struct CommandRun {
    run: RunId,
    label: String,
    session: Session,
}

/// A result that is reported at `release_at`, or at a shutdown as an interruption.
struct HeldResult {
    run: RunId,
    result: RunResult,
    release_at: BootInstant,
}

pub struct LocalExecutor {
    job: Arc<Job>,
    log: Log,
    is_shutting_down: bool,
    /// Whether `cancel_runs` was called. A run that cannot be killed is then detached.
    is_cancelled: bool,
    /// Created for the first run.
    launcher: Option<Launcher>,
    commands: Vec<CommandRun>,
    workers: Vec<Worker>,
    /// The runs of an earlier poller.
    orphans: Vec<PendingRun>,
    /// The workers of an earlier poller, which stay on record while `orphans` is not empty.
    orphaned_workers: Vec<ProcessIdentity>,
    held_results: Vec<HeldResult>,
    background_outputs: BackgroundOutputs,
    mail_sender: MailSender,
    /// Whether `collect_events` has work that no descriptor or deadline announces.
    needs_collection: bool,
}

impl LocalExecutor {
    pub fn new(job: &Arc<Job>, log: &Log) -> Self {
        Self {
            job: job.clone(),
            log: log.clone(),
            is_shutting_down: false,
            is_cancelled: false,
            launcher: None,
            commands: Vec::new(),
            workers: Vec::new(),
            orphans: Vec::new(),
            orphaned_workers: Vec::new(),
            held_results: Vec::new(),
            background_outputs: BackgroundOutputs::default(),
            mail_sender: MailSender::default(),
            needs_collection: false,
        }
    }

    fn get_launcher(&mut self) -> io::Result<&mut Launcher> {
        match &mut self.launcher {
            Some(launcher) => Ok(launcher),
            slot => {
                let command = create_command(resolve_program(&self.job), &self.job);
                Ok(slot.insert(Launcher::new(&command, self.job.user.clone())?))
            }
        }
    }

    fn start_command(
        &mut self,
        request: &RunRequest,
        events: &mut Vec<ExecutorEvent>,
    ) -> io::Result<()> {
        let (run, inputs) = (request.run, &request.inputs);
        let label = format_label(&self.job, inputs);
        let invocation = build_invocation(&self.job, inputs, &request.output_directory);
        let stdin = format_stdin(&self.job, inputs);
        let stdin = stdin.as_deref().map(create_input_file).transpose()?;
        let stdin = stdin.as_ref().map(AsFd::as_fd);
        let mut session = Session::spawn(self.get_launcher()?, invocation, stdin, None, &label)?;
        let items = inputs.iter().map(|input| &input.item);
        session.directories = list_run_directories(items, [&request.output_directory]);
        session.deadline = self.job.item_timeout.map(Deadline::from_timeout);
        if self.job.mail.is_some() {
            session.output.transcript.mail_body = Some(MailBody::default());
        }
        if self.commands.len() >= MAX_OPEN_WRITER_COUNT {
            session.close_output_writer();
        }
        let handle = RunHandle::Local(session.identity);
        events.push(ExecutorEvent::Submitted { run, handle });
        self.commands.push(CommandRun {
            run,
            label,
            session,
        });
        Ok(())
    }

    fn build_request(&self, request: &RunRequest) -> Request {
        let (input, output_directory) = (&request.inputs[0], &request.output_directory);
        Request {
            run: request.run,
            line: format_request(&self.job, input, output_directory),
            label: format_label(&self.job, &request.inputs),
            workspace: output_directory.parent().unwrap_or(output_directory).into(),
            directories: list_run_directories([&input.item], [output_directory]),
            timeout: self.job.item_timeout,
        }
    }

    /// Gives `request` to an available worker, or to a new one.
    fn dispatch_request(
        &mut self,
        request: Request,
        events: &mut Vec<ExecutorEvent>,
    ) -> io::Result<()> {
        if let Some(worker) = self.workers.iter_mut().find(|worker| worker.is_available()) {
            worker.assign_request(request);
            return Ok(());
        }
        let invocation = Invocation {
            arguments: super::arguments::expand_templates(&self.job, &[], &request.workspace),
            variables: vec![(WORKSPACE_VARIABLE, request.workspace.clone().into())],
        };
        let mut worker = Worker::spawn(self.get_launcher()?, invocation, &request.label)?;
        worker.assign_request(request);
        self.workers.push(worker);
        if self.orphans.is_empty() {
            self.orphaned_workers.clear();
        }
        let mut identities = self.orphaned_workers.clone();
        identities.extend(self.workers.iter().map(Worker::get_identity));
        events.push(ExecutorEvent::WorkersChanged(identities));
        Ok(())
    }

    fn describe_spawn_error(&self, error: &io::Error) -> anyhow::Error {
        let hint = match Errno::from_io_error(error) {
            Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE) => {
                "lower --parallel, or raise the resource limit"
            }
            Some(_) => "check that it is installed and executable",
            None => "check the job's working directory and user",
        };
        let program = escape_for_display(&self.job.command.program);
        anyhow!("cannot run {program}: {}; {hint}", format_os_error(error))
    }

    /// Reports the end of `run`, or holds it if a shutdown may be its cause.
    fn end_run(&mut self, run: RunId, mut end: SessionEnd, events: &mut Vec<ExecutorEvent>) {
        if let Some(body) = end.output.transcript.mail_body.take()
            && !self.is_cancelled
        {
            self.mail_sender
                .send_mail(body, end.result.outcome, &self.job, &self.log);
        }
        self.background_outputs.add_output(end.output);
        let result = end.result;
        if !end.has_shutdown_status {
            return events.push(ExecutorEvent::Ended { run, result });
        }
        self.held_results.push(HeldResult {
            run,
            result,
            release_at: BootInstant::now() + SHUTDOWN_WINDOW,
        });
    }

    fn collect_commands(
        &mut self,
        ready: &ReadySet,
        table: &ProcessTable,
        events: &mut Vec<ExecutorEvent>,
    ) {
        let mut index = 0;
        while let Some(command) = self.commands.get_mut(index) {
            let (run, session) = (command.run, &mut command.session);
            if session.handle_events(ready, Cleanup::Drain, table, &self.log) {
                if let Some(monitor) = &session.monitor {
                    monitor.log_remaining_members(&command.label, &self.log);
                }
                let end = self.commands.remove(index).session.finish(&self.log);
                self.end_run(run, end, events);
            } else if self.is_cancelled && session.is_stuck() {
                self.commands.remove(index);
                events.push(ExecutorEvent::Detached { run });
            } else {
                if let Some(monitor) = &mut session.monitor {
                    report_progress(run, &command.label, monitor, &self.log, events);
                }
                index += 1;
            }
        }
    }

    fn collect_workers(
        &mut self,
        ready: &ReadySet,
        table: &ProcessTable,
        events: &mut Vec<ExecutorEvent>,
    ) {
        let mut unread_requests = Vec::new();
        let mut index = 0;
        while let Some(worker) = self.workers.get_mut(index) {
            if worker.collect_events(ready, table, &self.log, events) {
                match self.workers.remove(index).finish(&self.log) {
                    (end, Remainder::Failed(run)) => self.end_run(run, end, events),
                    (end, remainder) => {
                        self.background_outputs.add_output(end.output);
                        if let Remainder::Unread(request) = remainder {
                            unread_requests.push(request);
                        }
                    }
                }
            } else if self.is_cancelled && worker.is_stuck() {
                let run = self.workers.remove(index).get_run();
                events.extend(run.map(|run| ExecutorEvent::Detached { run }));
            } else {
                if self.is_shutting_down && worker.get_run().is_none() {
                    worker.close_stdin();
                }
                index += 1;
            }
        }
        for request in unread_requests {
            let run = request.run;
            let is_active = !self.is_shutting_down && !self.is_cancelled;
            // If no worker can start, the next submission reports why.
            if !is_active || self.dispatch_request(request, events).is_err() {
                let reason = Failure::new("the worker exited before it read the item");
                let result = RunResult::new(Outcome::Interrupted, reason);
                events.push(ExecutorEvent::Ended { run, result });
            }
        }
    }

    fn collect_orphans(
        &mut self,
        ready: &ReadySet,
        table: &ProcessTable,
        events: &mut Vec<ExecutorEvent>,
    ) {
        self.orphans.retain_mut(|orphan| {
            if orphan.collect_events(ready, table, &self.log, events) {
                return false;
            }
            let detaches = if self.is_cancelled {
                orphan.monitor.is_stuck()
            } else {
                self.is_shutting_down
            };
            if detaches {
                events.push(ExecutorEvent::Detached { run: orphan.run });
            }
            !detaches
        });
    }

    fn release_results(&mut self, events: &mut Vec<ExecutorEvent>) {
        let is_stopping = self.is_shutting_down || self.is_cancelled;
        let is_due = |held: &mut HeldResult| is_stopping || held.release_at <= BootInstant::now();
        for HeldResult {
            run, mut result, ..
        } in self.held_results.extract_if(.., is_due)
        {
            if is_stopping {
                let summary = format!("interrupted by a shutdown ({})", result.reason.summary);
                (result.outcome, result.reason) = (Outcome::Interrupted, Failure::new(summary));
            }
            events.push(ExecutorEvent::Ended { run, result });
        }
    }
}

impl Executor for LocalExecutor {
    fn submit_run(&mut self, request: RunRequest, events: &mut Vec<ExecutorEvent>) -> Result<()> {
        if let Some(user) = &self.job.user {
            let path = &request.output_directory;
            std::os::unix::fs::lchown(path, Some(user.uid), Some(user.gid)).with_path_context(
                "change the owner of",
                path,
                "use a work directory on a filesystem where root may do that",
            )?;
        }
        let started = match self.job.mode {
            Mode::Worker => self.dispatch_request(self.build_request(&request), events),
            Mode::Single | Mode::Batch(_) => self.start_command(&request, events),
        };
        let Err(error) = started else {
            return Ok(());
        };
        // These errors are about the items. A batch that fails is split, which shortens it.
        if !matches!(
            error.kind(),
            ErrorKind::ArgumentListTooLong | ErrorKind::InvalidInput
        ) {
            return Err(self.describe_spawn_error(&error));
        }
        events.push(ExecutorEvent::Ended {
            run: request.run,
            result: RunResult::new(Outcome::Failure, Failure::new(format_os_error(&error))),
        });
        Ok(())
    }

    fn reattach_runs(&mut self, runs: Vec<DetachedRun>, workers: &[ProcessIdentity]) {
        if runs.is_empty() {
            return;
        }
        for worker in workers {
            let is_own = self.workers.iter().any(|own| own.get_identity() == *worker);
            if !is_own && !self.orphaned_workers.contains(worker) {
                self.orphaned_workers.push(*worker);
            }
        }
        let table = ProcessTable::new();
        let finder = OrphanFinder::new(table.get_snapshot());
        for run in runs {
            let title = run.items.first().map(|item| item.format_title());
            let reason = Failure::new("the poller died while it ran");
            self.orphans.push(PendingRun {
                run: run.run,
                label: format!("[{}] {}", self.job.name, title.unwrap_or_default()),
                result: RunResult::new(Outcome::Crashed, reason),
                monitor: TreeMonitor::start_awaiting(
                    finder.find_tree(&run, &self.orphaned_workers),
                ),
                deadline: self.job.item_timeout.map(Deadline::from_timeout),
            });
        }
    }

    fn begin_shutdown(&mut self) {
        self.is_shutting_down = true;
        self.needs_collection = true;
    }

    fn cancel_runs(&mut self) {
        self.is_cancelled = true;
        self.needs_collection = true;
        let table = ProcessTable::new();
        for command in &mut self.commands {
            command
                .session
                .terminate(TerminationReason::Cancelled, &table);
        }
        for worker in &mut self.workers {
            worker.terminate(TerminationReason::Cancelled, &table);
        }
        for orphan in &mut self.orphans {
            orphan.terminate(TerminationReason::Cancelled, &table);
        }
        self.mail_sender.cancel_mails(&table);
    }

    fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        for command in &self.commands {
            command.session.register_fds(poll_set);
        }
        for worker in &self.workers {
            worker.register_fds(poll_set);
        }
        for orphan in &self.orphans {
            orphan.register_fds(poll_set);
        }
        self.background_outputs.register_fds(poll_set);
        self.mail_sender.register_fds(poll_set);
        poll_set.add_deadline(self.held_results.first().map(|held| held.release_at));
        if self.needs_collection && !self.is_idle() {
            poll_set.add_deadline(BootInstant::default());
        }
    }

    fn collect_events(&mut self, ready: &ReadySet, events: &mut Vec<ExecutorEvent>) {
        self.needs_collection = false;
        let table = ProcessTable::new();
        self.background_outputs.handle_events(ready, &self.log);
        self.mail_sender
            .handle_events(ready, &table, &self.job, &self.log);
        self.collect_commands(ready, &table, events);
        self.collect_workers(ready, &table, events);
        self.collect_orphans(ready, &table, events);
        self.release_results(events);
    }

    fn get_warning(&self) -> Option<&Failure> {
        self.mail_sender.get_warning()
    }

    fn is_idle(&self) -> bool {
        self.commands.is_empty()
            && self.workers.is_empty()
            && self.orphans.is_empty()
            && self.held_results.is_empty()
            && self.mail_sender.is_idle()
    }
}
