//! Runs each attempt as a Slurm job.
//!
//! The executor only exchanges messages with a [`tracker`] thread, which runs Slurm's commands and
//! does all I/O on shared storage. Three rules keep an item from running twice or half:
//!
//! - Success comes only from the status file that the job writes after the command has exited.
//! - A run ends only when a successful `squeue` shows that its job has ended, or does not list it.
//! - A job executes the command only after creating the run's lock file exclusively. The tracker
//!   revokes a run whose job it cannot find by creating that file itself.

mod client;
mod preflight;
mod queue;
mod router;
mod run_directory;
mod tracked_run;
mod tracker;

use super::{DetachedRun, Executor, ExecutorEvent, RunRequest};
use crate::config::Job;
use crate::config::job::ExecutorConfig;
use crate::model::{Failure, ProcessIdentity, RunId};
use crate::state::log::Log;
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use anyhow::{Context, Result};
use router::ExecutorRouter;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tracker::{Channel, Request, Response, Tracker};

/// How long a stop waits for the tracker, which may be blocked on shared storage.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a forced stop waits for cancelled jobs to end. The next poller waits for the rest.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(7);
/// The delay before the tracker's thread is started again after a failure to start it.
const SPAWN_RETRY_DELAY: Duration = Duration::from_secs(5);

/// Runs the start-up checks for Slurm if `job` uses it, and returns an executor that submits to
/// the configured one of `local` and Slurm, and reattaches the runs of both.
pub fn add_slurm_support(
    local: Box<dyn Executor>,
    job: &Arc<Job>,
    log: &Log,
) -> Result<Box<dyn Executor>> {
    let submits_to_slurm = match &job.executor {
        ExecutorConfig::Local => false,
        ExecutorConfig::Slurm { sbatch_arguments } => {
            preflight::check_job(job, sbatch_arguments)?;
            true
        }
    };
    let slurm = Box::new(SlurmExecutor::new(job, log));
    Ok(Box::new(ExecutorRouter::new(
        local,
        slurm,
        submits_to_slurm,
    )))
}

/// The executor's end of the channel to a tracker. Dropping it makes the tracker exit.
struct TrackerHandle(Arc<Channel>);

impl Drop for TrackerHandle {
    fn drop(&mut self) {
        self.0.shutdown.cancel();
        self.0.closed.cancel();
    }
}

/// Whether the job is stopping. The runs that are open at `deadline` are detached.
#[derive(Clone, Copy)]
enum Lifecycle {
    Running,
    ShuttingDown { deadline: BootInstant },
    Cancelling { deadline: BootInstant },
}

struct SlurmExecutor {
    job: Arc<Job>,
    log: Log,
    lifecycle: Lifecycle,
    /// Exists while `open_runs` or `ended_runs` is not empty.
    tracker: Option<TrackerHandle>,
    /// Runs with neither an `Ended` nor a `Detached` event.
    open_runs: BTreeSet<RunId>,
    /// Runs that have ended, and whose run directories still exist.
    ended_runs: BTreeSet<RunId>,
    /// How many of `ended_runs` the tracker has been told to delete.
    pending_release_count: usize,
    /// Runs to reattach that no tracker has received, and when to start a tracker for them.
    unsent_runs: Option<(Vec<DetachedRun>, BootInstant)>,
    has_error: bool,
}

impl SlurmExecutor {
    fn new(job: &Arc<Job>, log: &Log) -> Self {
        Self {
            job: Arc::clone(job),
            log: log.clone(),
            lifecycle: Lifecycle::Running,
            tracker: None,
            open_runs: BTreeSet::new(),
            ended_runs: BTreeSet::new(),
            pending_release_count: 0,
            unsent_runs: None,
            has_error: false,
        }
    }

    fn get_deadline(&self) -> Option<BootInstant> {
        match self.lifecycle {
            Lifecycle::Running => None,
            Lifecycle::ShuttingDown { deadline } | Lifecycle::Cancelling { deadline } => {
                Some(deadline)
            }
        }
    }

    /// Returns the channel to the tracker, and starts one if there is none.
    fn get_or_spawn_tracker(&mut self) -> Result<&Channel> {
        let tracker = match self.tracker.take() {
            Some(tracker) => tracker,
            None => Tracker::spawn_thread(&self.job, &self.log)
                .map(TrackerHandle)
                .context("cannot start the thread that runs Slurm's commands")?,
        };
        Ok(&self.tracker.insert(tracker).0)
    }

    /// Passes `unsent_runs` to a tracker if they are due.
    fn send_reattach_request(&mut self) -> Result<()> {
        let now = BootInstant::now();
        let Some((runs, _)) = self.unsent_runs.take_if(|(_, due_at)| *due_at <= now) else {
            return Ok(());
        };
        match self.get_or_spawn_tracker() {
            Ok(channel) => channel.requests.send(Request::Reattach(runs)),
            Err(error) => {
                self.unsent_runs = Some((runs, now + SPAWN_RETRY_DELAY));
                return Err(error);
            }
        }
        Ok(())
    }

    fn send_stop_request(&self, request: Request) {
        if let Some(TrackerHandle(channel)) = &self.tracker {
            channel.requests.send(request);
            channel.shutdown.cancel();
        }
    }

    fn handle_response(&mut self, response: Response, events: &mut Vec<ExecutorEvent>) {
        match response {
            Response::Released(run) => {
                self.ended_runs.remove(&run);
                self.pending_release_count -= 1;
            }
            Response::Event(event) => {
                match &event {
                    ExecutorEvent::Ended { run, .. } => {
                        self.open_runs.remove(run);
                        self.ended_runs.insert(*run);
                    }
                    ExecutorEvent::Detached { run } => _ = self.open_runs.remove(run),
                    ExecutorEvent::Error(error) => self.has_error = error.is_some(),
                    _ => {}
                }
                events.push(event);
            }
        }
    }
}

impl Executor for SlurmExecutor {
    fn submit_run(&mut self, request: RunRequest, _: &mut Vec<ExecutorEvent>) -> Result<()> {
        let run = request.run;
        self.get_or_spawn_tracker()?
            .requests
            .send(Request::Submit(request));
        self.open_runs.insert(run);
        Ok(())
    }

    fn reattach_runs(&mut self, runs: Vec<DetachedRun>, _: &[ProcessIdentity]) {
        if runs.is_empty() {
            return;
        }
        self.open_runs.extend(runs.iter().map(|run| run.run));
        let (unsent_runs, _) = self.unsent_runs.get_or_insert_default();
        unsent_runs.extend(runs);
    }

    fn release_run(&mut self, run: RunId) {
        if let Some(TrackerHandle(channel)) = &self.tracker
            && self.ended_runs.contains(&run)
        {
            channel.requests.send(Request::Release(run));
            self.pending_release_count += 1;
        }
    }

    fn begin_shutdown(&mut self) {
        if let Lifecycle::Running = self.lifecycle {
            let deadline = BootInstant::now() + SHUTDOWN_TIMEOUT;
            self.lifecycle = Lifecycle::ShuttingDown { deadline };
            self.send_stop_request(Request::Shutdown);
        }
    }

    fn cancel_runs(&mut self) {
        if let Lifecycle::Running | Lifecycle::ShuttingDown { .. } = self.lifecycle {
            let deadline = BootInstant::now() + CANCEL_TIMEOUT;
            self.lifecycle = Lifecycle::Cancelling { deadline };
            // Runs that no tracker receives are detached at the deadline.
            let _ = self.send_reattach_request();
            self.send_stop_request(Request::Cancel);
        }
    }

    fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        if let Some(TrackerHandle(channel)) = &self.tracker {
            poll_set.add_reader(&channel.responses);
        }
        if !self.is_idle() {
            let unsent_due_at = self.unsent_runs.as_ref().map(|(_, due_at)| *due_at);
            poll_set.add_deadline(self.get_deadline().or(unsent_due_at));
        }
    }

    fn collect_events(&mut self, ready: &ReadySet, events: &mut Vec<ExecutorEvent>) {
        if let Lifecycle::Running = self.lifecycle
            && let Err(error) = self.send_reattach_request()
        {
            let event = ExecutorEvent::Error(Some(Failure::from(error)));
            self.handle_response(Response::Event(event), events);
        }
        if let Some(TrackerHandle(channel)) = &self.tracker {
            for response in channel.responses.drain_messages(ready) {
                self.handle_response(response, events);
            }
        }
        if (self.get_deadline()).is_some_and(|deadline| deadline <= BootInstant::now()) {
            for run in std::mem::take(&mut self.open_runs) {
                events.push(ExecutorEvent::Detached { run });
            }
            self.ended_runs.clear();
            self.pending_release_count = 0;
            self.unsent_runs = None;
        }
        if self.open_runs.is_empty() && self.ended_runs.is_empty() {
            self.tracker = None;
            if self.has_error && self.get_deadline().is_none() {
                self.handle_response(Response::Event(ExecutorEvent::Error(None)), events);
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.open_runs.is_empty() && self.pending_release_count == 0
    }
}
