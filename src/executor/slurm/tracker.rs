//! The thread that submits a job's runs and polls the queue for them.
//!
//! It runs one Slurm command at a time, so every job that it has submitted is in the next listing
//! unless the controller has purged it.

use super::client;
use super::queue::QueueSnapshot;
use super::run_directory::RunDirectory;
use super::tracked_run::{CancelReason, Phase, TrackedRun, get_time_until_timeout};
use crate::config::Job;
use crate::executor::{DetachedRun, ExecutorEvent, RunRequest};
use crate::model::{Failure, RunId, RunResult};
use crate::state::log::Log;
use crate::util::cancellation::CancellationToken;
use crate::util::clock::BootInstant;
use crate::util::poll_set::{MessageQueue, PollSet};
use anyhow::Result;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// The interval between checks is a run's turnaround time divided by this.
const CHECKS_PER_TURNAROUND: u32 = 40;
const MIN_SUBMIT_BACKOFF: Duration = Duration::from_secs(1);
const MAX_SUBMIT_BACKOFF: Duration = Duration::from_mins(1);

/// A message to the tracker.
pub enum Request {
    /// Submit and track a run.
    Submit(RunRequest),
    /// Track the runs of an earlier poller.
    Reattach(Vec<DetachedRun>),
    /// Delete the directory of a run that has ended.
    Release(RunId),
    /// Detach every run that has a job, and end the others.
    Shutdown,
    /// Cancel every run.
    Cancel,
}

/// A message from the tracker.
pub enum Response {
    /// An event for the job.
    Event(ExecutorEvent),
    /// A `Request::Release` is complete.
    Released(RunId),
}

/// What the executor and its tracker share.
pub struct Channel {
    /// To the tracker.
    pub requests: MessageQueue<Request>,
    /// From the tracker.
    pub responses: MessageQueue<Response>,
    /// Aborts the Slurm command that delays a `Shutdown` or `Cancel`. Set after it is sent.
    pub shutdown: CancellationToken,
    /// Makes the tracker exit.
    pub closed: CancellationToken,
}

/// The state of the thread.
pub struct Tracker {
    job: Arc<Job>,
    log: Log,
    channel: Arc<Channel>,
    runs: BTreeMap<RunId, TrackedRun>,
    /// The directories of runs that have ended and are not released.
    ended_directories: BTreeMap<RunId, RunDirectory>,
    events: Vec<ExecutorEvent>,
    /// Set by `Request::Shutdown` and `Request::Cancel`.
    is_stopping: bool,
    is_cancelling: bool,
    next_check_at: BootInstant,
    next_submit_at: BootInstant,
    /// The delay after the next failure to launch a run.
    submit_backoff: Duration,
    /// When a run was last submitted, reattached or ended.
    last_change_at: BootInstant,
    /// The time from submission to result of the run that ended last.
    last_turnaround: Duration,
    /// Why the last submission failed.
    submit_error: Option<Failure>,
    /// Why the last check failed.
    check_error: Option<Failure>,
    /// The value of the last `ExecutorEvent::Error`. The outer `None` means that none was sent.
    reported_error: Option<Option<Failure>>,
}

impl Tracker {
    /// Starts a tracker, which runs until `Channel::closed` is cancelled.
    pub fn spawn_thread(job: &Arc<Job>, log: &Log) -> io::Result<Arc<Channel>> {
        let channel = Arc::new(Channel {
            requests: MessageQueue::new()?,
            responses: MessageQueue::new()?,
            shutdown: CancellationToken::new()?,
            closed: CancellationToken::new()?,
        });
        let now = BootInstant::now();
        let tracker = Self {
            job: Arc::clone(job),
            log: log.clone(),
            channel: Arc::clone(&channel),
            runs: BTreeMap::new(),
            ended_directories: BTreeMap::new(),
            events: Vec::new(),
            is_stopping: false,
            is_cancelling: false,
            next_check_at: now + MIN_CHECK_INTERVAL,
            next_submit_at: now,
            submit_backoff: MIN_SUBMIT_BACKOFF,
            last_change_at: now,
            last_turnaround: Duration::ZERO,
            submit_error: None,
            check_error: None,
            reported_error: None,
        };
        std::thread::Builder::new()
            .name("slurm".into())
            .spawn(|| tracker.run_loop())?;
        Ok(channel)
    }

    fn run_loop(mut self) {
        let channel = Arc::clone(&self.channel);
        loop {
            let ready = PollSet::default()
                .add_reader(&channel.requests)
                .add_reader(&channel.closed)
                .add_deadline(self.get_check_deadline())
                .add_deadline(self.get_submit_deadline())
                .poll_events();
            if channel.closed.is_cancelled() {
                return;
            }
            for request in channel.requests.drain_messages(&ready) {
                self.handle_request(request);
            }
            let cancellation = if self.is_cancelling {
                &channel.closed
            } else {
                &channel.shutdown
            };
            let is_due = |deadline: BootInstant| deadline <= BootInstant::now();
            if self.get_check_deadline().is_some_and(is_due) {
                self.check_queue(cancellation);
            } else if self.get_submit_deadline().is_some_and(is_due) {
                self.submit_next_run(cancellation);
            }
            self.send_events();
        }
    }

    fn get_check_deadline(&self) -> Option<BootInstant> {
        let may_have_job = |run: &TrackedRun| !matches!(run.phase, Phase::Unsubmitted);
        (self.runs.values().any(may_have_job)).then_some(self.next_check_at)
    }

    fn get_submit_deadline(&self) -> Option<BootInstant> {
        let is_unsubmitted = |run: &TrackedRun| matches!(run.phase, Phase::Unsubmitted);
        self.runs
            .values()
            .any(is_unsubmitted)
            .then_some(self.next_submit_at)
    }

    fn handle_request(&mut self, request: Request) {
        self.is_stopping |= matches!(request, Request::Shutdown | Request::Cancel);
        match request {
            Request::Submit(request) => {
                let run = TrackedRun::from_request(&self.job, request);
                self.runs.insert(run.run, run);
            }
            Request::Reattach(runs) => {
                for detached in runs {
                    let run = TrackedRun::from_detached(&self.job, detached);
                    self.runs.insert(run.run, run);
                }
                self.last_change_at = BootInstant::now();
                self.next_check_at = self.last_change_at;
            }
            Request::Release(run) => {
                if let Some(directory) = self.ended_directories.remove(&run) {
                    directory.remove_files();
                    if self.runs.is_empty() && self.ended_directories.is_empty() {
                        directory.remove_parent();
                    }
                }
                self.channel.responses.send(Response::Released(run));
            }
            Request::Shutdown if self.is_cancelling => {}
            Request::Shutdown => {
                for run in std::mem::take(&mut self.runs).into_values() {
                    match run.abandon_submission() {
                        Some(result) => self.end_run(run, result),
                        None => self.events.push(ExecutorEvent::Detached { run: run.run }),
                    }
                }
            }
            Request::Cancel => self.begin_cancellation(),
        }
    }

    fn begin_cancellation(&mut self) {
        self.is_cancelling = true;
        self.next_check_at = BootInstant::now();
        for run in self.runs.values_mut() {
            if matches!(run.phase, Phase::Unsubmitted) {
                run.phase = Phase::Unidentified;
            }
            run.cancel_reason.get_or_insert(CancelReason::ForcedStop);
            if let Some(directory) = &run.directory {
                // Without the marker, the next poller counts the cancelled job as an attempt.
                let _ = directory.mark_cancelled();
            }
        }
    }

    fn submit_next_run(&mut self, cancellation: &CancellationToken) {
        let mut runs = self.runs.values_mut();
        let Some(run) = runs.find(|run| matches!(run.phase, Phase::Unsubmitted)) else {
            return;
        };
        let run_id = run.run;
        match run.submit_job(&self.job, cancellation, &mut self.events) {
            Ok(result) => {
                self.submit_error = None;
                self.last_change_at = BootInstant::now();
                let check_at = self.last_change_at + self.get_check_interval();
                self.next_check_at = self.next_check_at.min(check_at);
                self.end_run_if_finished(run_id, result);
            }
            Err(_) if cancellation.is_cancelled() => {}
            Err(error) => {
                let failure = Failure::from(error);
                run.report_progress(failure.summary.clone(), &mut self.events);
                run.has_failed_submission = true;
                self.submit_error = Some(failure);
                self.delay_submissions();
            }
        }
    }

    fn delay_submissions(&mut self) {
        self.next_submit_at = BootInstant::now() + self.submit_backoff;
        self.submit_backoff = (self.submit_backoff * 2).min(MAX_SUBMIT_BACKOFF);
    }

    /// Short runs are checked often, and long ones seldom: every `squeue` loads the controller.
    fn get_check_interval(&self) -> Duration {
        let unchanged_for = BootInstant::now().saturating_duration_since(self.last_change_at);
        if self.is_cancelling {
            return MIN_CHECK_INTERVAL;
        }
        (unchanged_for.max(self.last_turnaround) / CHECKS_PER_TURNAROUND)
            .clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL)
    }

    fn check_queue(&mut self, cancellation: &CancellationToken) {
        let result = client::list_jobs(&self.job, cancellation)
            .and_then(|snapshot| self.apply_snapshot(&snapshot, cancellation));
        let mut interval = self.get_check_interval();
        match result {
            Ok(urgent_interval) => {
                self.check_error = None;
                interval = interval.min(urgent_interval.max(MIN_CHECK_INTERVAL));
            }
            Err(_) if cancellation.is_cancelled() => {}
            Err(error) => self.check_error = Some(error.into()),
        }
        self.next_check_at = BootInstant::now() + interval;
    }

    /// Advances every run, and cancels the jobs that must end. Returns the time until a run needs
    /// the next check. The error of one run does not hold up the others.
    fn apply_snapshot(
        &mut self,
        snapshot: &QueueSnapshot,
        cancellation: &CancellationToken,
    ) -> Result<Duration> {
        let item_timeout = self.job.item_timeout;
        let active_jobs = snapshot.index_active_jobs();
        let mut urgent_interval = Duration::MAX;
        let mut ids_to_cancel = Vec::new();
        let mut results = Vec::new();
        let mut has_launch_error = false;
        for run in self.runs.values_mut() {
            let result = match run.phase {
                Phase::Unsubmitted => continue,
                Phase::Unidentified => {
                    let active_job = active_jobs.get(run.job_name.as_str()).copied();
                    run.identify_job(active_job, &mut self.events)
                }
                Phase::Submitted(id) | Phase::AwaitingStatus { id, .. } => {
                    match snapshot.get_entry(id) {
                        Some(entry) if !entry.state.is_terminal() => {
                            run.handle_active_job(entry, item_timeout, &mut self.events);
                            if run.cancel_reason.is_some() {
                                ids_to_cancel.push(id);
                                urgent_interval = Duration::ZERO;
                            } else if let Some(left) = get_time_until_timeout(entry, item_timeout) {
                                urgent_interval = urgent_interval.min(left);
                            }
                            continue;
                        }
                        entry => {
                            let result =
                                run.handle_ended_job(id, entry, &self.log, &mut self.events);
                            has_launch_error |= matches!(run.phase, Phase::Unsubmitted);
                            result
                        }
                    }
                }
            };
            results.push((run.run, result));
        }
        if has_launch_error {
            self.delay_submissions();
        }
        let mut first_error = Ok(());
        for (run_id, result) in results {
            match result {
                Ok(result) => self.end_run_if_finished(run_id, result),
                Err(error) => first_error = first_error.and(Err(error)),
            }
        }
        if !ids_to_cancel.is_empty() {
            self.send_events();
            client::cancel_jobs(&self.job, &ids_to_cancel, cancellation)?;
        }
        first_error.map(|()| urgent_interval)
    }

    fn end_run_if_finished(&mut self, run_id: RunId, result: Option<RunResult>) {
        if let Some(result) = result
            && let Some(run) = self.runs.remove(&run_id)
        {
            self.end_run(run, result);
        }
    }

    fn end_run(&mut self, run: TrackedRun, result: RunResult) {
        self.last_change_at = BootInstant::now();
        self.last_turnaround = (self.last_change_at).saturating_duration_since(run.tracked_since);
        if let Some(directory) = run.directory {
            self.ended_directories.insert(run.run, directory);
        }
        self.events.push(ExecutorEvent::Ended {
            run: run.run,
            result,
        });
    }

    /// Sends the pending events, after any change of the executor's error.
    fn send_events(&mut self) {
        let has_no_job =
            |run: &TrackedRun| matches!(run.phase, Phase::Unsubmitted | Phase::Unidentified);
        if self.submit_error.is_some() && !self.runs.values().any(has_no_job) {
            self.submit_error = None;
        }
        // The error that made `--once` stop must outlast the runs that it concerns.
        if !self.is_stopping {
            let mut launch_errors = self.runs.values().map(|run| run.launch_error.as_ref());
            let error = (self.check_error.as_ref())
                .or(self.submit_error.as_ref())
                .or_else(|| launch_errors.find_map(|error| error));
            if error.is_none() {
                self.submit_backoff = MIN_SUBMIT_BACKOFF;
            }
            if self.reported_error.as_ref().map(Option::as_ref) != Some(error) {
                self.reported_error = Some(error.cloned());
                self.events.insert(0, ExecutorEvent::Error(error.cloned()));
            }
        }
        for event in self.events.drain(..) {
            self.channel.responses.send(Response::Event(event));
        }
    }
}
