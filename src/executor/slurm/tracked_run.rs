//! The state of one run, and what each listing of the queue means for it.

use super::client;
use super::queue::{JobState, QueueEntry, SlurmJobId};
use super::run_directory::{EXIT_RUN_DIRECTORY_MISSING, LockOwner, RunDirectory, RunStatus};
use crate::config::Job;
use crate::executor::status::{build_failure, build_run_result};
use crate::executor::{DetachedRun, ExecutorEvent, RunInput, RunRequest, arguments};
use crate::model::{Failure, Outcome, RunHandle, RunId, RunResult};
use crate::state::log::Log;
use crate::util::cancellation::CancellationToken;
use crate::util::clock::BootInstant;
use crate::util::text::{escape_for_display, format_duration};
use anyhow::Result;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

/// How long a status file may take to appear after its job has ended. By default, NFS caches the
/// absence of a name for up to 60 s.
const STATUS_TIMEOUT: Duration = Duration::from_secs(90);
/// The run time after which a job has passed the batch script's checks of its node.
const NODE_CHECK_DURATION: Duration = Duration::from_secs(10);

/// How far a run has come.
pub enum Phase {
    /// No job exists.
    Unsubmitted,
    /// A job may exist, but its id is unknown: `sbatch` failed, or its poller died.
    Unidentified,
    /// The job is in the queue or on a node.
    Submitted(SlurmJobId),
    /// The job has ended, and its status file may still appear until `deadline`.
    AwaitingStatus {
        /// The job.
        id: SlurmJobId,
        /// When the attempt counts as failed.
        deadline: BootInstant,
    },
}

/// Why the poller cancels a job.
#[derive(Clone, Copy, PartialEq)]
pub enum CancelReason {
    /// `--item-timeout` of this length expired.
    Timeout(Duration),
    /// `stop --force`.
    ForcedStop,
}

/// A run without a result.
pub struct TrackedRun {
    /// The run.
    pub run: RunId,
    /// How far it has come.
    pub phase: Phase,
    /// The name of its Slurm job, which is the same for every attempt of an item.
    pub job_name: String,
    /// `None` for a reattached run that has none. It ends once no job has its name.
    pub directory: Option<RunDirectory>,
    /// Set once the job is to be cancelled.
    pub cancel_reason: Option<CancelReason>,
    /// Why the command could not be started. It is the job's error.
    pub launch_error: Option<Failure>,
    /// Whether a submission has failed. It may have created a job nonetheless.
    pub has_failed_submission: bool,
    /// When this poller began to track the run.
    pub tracked_since: BootInstant,
    /// `None` for a reattached run, which is never submitted again.
    request: Option<RunRequest>,
    /// The digest of the invocation file, while the run directory is usable by a new job.
    invocation_digest: Option<String>,
    label: String,
    /// Whether `directory` belongs to a run that the ledger lacks. Its result is discarded.
    is_unrecorded: bool,
    is_dequeued: bool,
    last_progress: Option<String>,
}

impl TrackedRun {
    /// Creates a run that has yet to be submitted.
    pub fn from_request(job: &Job, request: RunRequest) -> Self {
        let mut run = Self::new(job, request.run, &request.inputs);
        let item_id = &request.inputs[0].item.id;
        run.directory = Some(RunDirectory::new(
            &request.output_directory,
            item_id,
            request.run,
        ));
        run.request = Some(request);
        run
    }

    /// Creates a run that an earlier poller began.
    pub fn from_detached(job: &Job, detached: DetachedRun) -> Self {
        let items = detached.items.into_iter();
        let inputs = Vec::from_iter(items.map(|item| RunInput {
            item,
            payload: None,
        }));
        let mut run = Self::new(job, detached.run, &inputs);
        let item = &inputs[0].item;
        run.directory = (item.output_directory.as_ref())
            .map(|output_directory| RunDirectory::new(output_directory, &item.id, detached.run));
        run.phase = match &detached.handle {
            Some(RunHandle::Slurm(id)) if let Ok(id) = id.parse() => Phase::Submitted(id),
            _ => Phase::Unidentified,
        };
        // The run was never submitted, or the ledger that had its id is lost.
        let is_absent = |directory: &mut RunDirectory| {
            detached.handle.is_none() && matches!(directory.path.try_exists(), Ok(false))
        };
        if let Some(directory) = run.directory.take_if(is_absent) {
            run.directory = directory.find_other_run(&item.id);
            run.is_unrecorded = true;
        }
        if (run.directory.as_ref()).is_some_and(RunDirectory::is_cancelled) {
            run.cancel_reason = Some(CancelReason::ForcedStop);
        }
        run
    }

    fn new(job: &Job, run: RunId, inputs: &[RunInput]) -> Self {
        Self {
            run,
            phase: Phase::Unsubmitted,
            job_name: format!("poll-{}", inputs[0].item.id),
            directory: None,
            cancel_reason: None,
            launch_error: None,
            has_failed_submission: false,
            tracked_since: BootInstant::now(),
            request: None,
            invocation_digest: None,
            label: arguments::format_label(job, inputs),
            is_unrecorded: false,
            is_dequeued: false,
            last_progress: None,
        }
    }

    /// Writes the run directory and runs `sbatch`. Requires `Phase::Unsubmitted`. Returns a result
    /// if the run cannot be submitted at all.
    pub fn submit_job(
        &mut self,
        job: &Job,
        cancellation: &CancellationToken,
        events: &mut Vec<ExecutorEvent>,
    ) -> Result<Option<RunResult>> {
        let (Some(request), Some(directory)) = (&self.request, &self.directory) else {
            return Ok(Some(build_unstarted_result()));
        };
        // The store prepares a new run, and so finds out what has become of the item.
        if (self.has_failed_submission || self.launch_error.is_some()) && has_missing_path(request)
        {
            return Ok(Some(build_unstarted_result()));
        }
        let digest = match self.invocation_digest.take() {
            Some(digest) => digest,
            None => directory.write_invocation(job, request)?,
        };
        let digest = self.invocation_digest.insert(digest);
        // A poller that replaces this one sees the directory, or no job is submitted.
        if cancellation.is_cancelled() {
            return Ok(None);
        }
        self.phase = Phase::Unidentified;
        let id = client::submit_job(job, &self.job_name, &directory.path, digest, cancellation)?;
        self.adopt_job(id, events);
        Ok(None)
    }

    /// Handles a listing for `Phase::Unidentified`. `active_job` has the run's name, if any has.
    pub fn identify_job(
        &mut self,
        active_job: Option<SlurmJobId>,
        events: &mut Vec<ExecutorEvent>,
    ) -> Result<Option<RunResult>> {
        if let Some(id) = active_job {
            self.adopt_job(id, events);
            return Ok(None);
        }
        // If a job still turns up, it competes with the resubmitted one for the lock.
        let is_resubmittable = self.request.is_some() && self.cancel_reason.is_none();
        let lock_owner = match &self.directory {
            Some(directory) if is_resubmittable => directory.read_lock()?,
            Some(directory) => directory.revoke_run()?,
            None => None,
        };
        match lock_owner {
            Some(LockOwner::Job(Some(id))) => self.adopt_job(id, events),
            None if is_resubmittable => self.phase = Phase::Unsubmitted,
            // The owner of an incomplete lock file is dead, or is found by name next time.
            Some(LockOwner::Job(None)) if !self.is_tracked_for(STATUS_TIMEOUT) => {}
            Some(LockOwner::Job(None) | LockOwner::Poller) | None => {
                return Ok(Some(build_unstarted_result()));
            }
        }
        Ok(None)
    }

    /// Handles a listing in which the run's job has not ended.
    pub fn handle_active_job(
        &mut self,
        entry: &QueueEntry,
        item_timeout: Option<Duration>,
        events: &mut Vec<ExecutorEvent>,
    ) {
        self.report_progress(entry.format_state(), events);
        if entry.state != JobState::Running {
            return;
        }
        if !std::mem::replace(&mut self.is_dequeued, true) {
            events.push(ExecutorEvent::Dequeued { run: self.run });
        }
        if entry.run_time >= NODE_CHECK_DURATION {
            self.launch_error = None;
        }
        if get_time_until_timeout(entry, item_timeout) == Some(Duration::ZERO) {
            self.cancel_reason = self
                .cancel_reason
                .or(item_timeout.map(CancelReason::Timeout));
        }
    }

    /// Handles a listing in which the job `id` has ended. `entry` is `None` if the controller has
    /// purged it. Returns `None` if the run continues: its status is awaited, another job has
    /// executed it, or it is submitted again.
    pub fn handle_ended_job(
        &mut self,
        id: SlurmJobId,
        entry: Option<&QueueEntry>,
        log: &Log,
        events: &mut Vec<ExecutorEvent>,
    ) -> Result<Option<RunResult>> {
        let (Some(directory), false) = (&self.directory, self.is_unrecorded) else {
            return Ok(Some(build_unstarted_result()));
        };
        let status = directory.read_status()?;
        let script_exit_code = entry.and_then(get_script_exit_code);
        let is_status_overdue = matches!(
            self.phase,
            Phase::AwaitingStatus { deadline, .. } if deadline <= BootInstant::now()
        );
        // A run that ends without a status is revoked first, so that no other job can execute it.
        let lock_owner = match (&status, script_exit_code) {
            (None, None | Some(EXIT_RUN_DIRECTORY_MISSING)) => directory.revoke_run()?,
            (None, _) if is_status_overdue => directory.revoke_run()?,
            _ => directory.read_lock()?,
        };
        if let Some(LockOwner::Job(Some(owner_id))) = lock_owner
            && owner_id != id
        {
            self.adopt_job(owner_id, events);
            return Ok(None);
        }

        // A command can exit 0 on the signal with which Slurm ends its job.
        let is_status_reliable = entry
            .is_none_or(|entry| script_exit_code.is_some() || entry.state == JobState::NodeFail);
        let node = entry.and_then(|entry| entry.node.as_deref());
        let node = node.map_or_else(|| "a node".to_owned(), |node| format!("node {node}"));
        let launch_error = match status {
            Some(RunStatus::Exited { code, duration }) if is_status_reliable => {
                let status = ExitStatus::from_raw(i32::from(code) << 8);
                let output = directory.log_output(&self.label, log);
                return Ok(Some(build_run_result(status, duration, output)));
            }
            Some(RunStatus::Exited { .. }) => None,
            Some(RunStatus::MissingPath(path)) => Some(format_missing_path(&node, &path)),
            Some(RunStatus::MissingProgram(path)) => Some(format!(
                "cannot run {} on {node}: it was not found, or is not executable; install it on every node",
                escape_for_display(path)
            )),
            Some(RunStatus::CorruptInvocation(path)) => Some(format!(
                "{node} read other content from {} than poll wrote; check the shared storage",
                escape_for_display(path)
            )),
            None if script_exit_code == Some(EXIT_RUN_DIRECTORY_MISSING)
                && !matches!(lock_owner, Some(LockOwner::Job(_))) =>
            {
                let workspace = directory.path.ancestors().nth(2);
                Some(format_missing_path(
                    &node,
                    workspace.unwrap_or(&directory.path),
                ))
            }
            None if lock_owner == Some(LockOwner::Poller)
                && entry.is_some_and(|entry| entry.state == JobState::Failed) =>
            {
                Some(format!(
                    "Slurm could not start the batch script of job {id} on {node}; check that the directories of --output and --error in --sbatch-arg exist, and see slurmd's log"
                ))
            }
            None => {
                let may_have_finished = entry.is_none() || script_exit_code.is_some();
                if may_have_finished && !is_status_overdue && lock_owner != Some(LockOwner::Poller)
                {
                    self.await_status(id, events);
                    return Ok(None);
                }
                None
            }
        };
        match launch_error {
            Some(summary) => Ok(self.handle_launch_error(summary, events)),
            None => Ok(Some(self.build_result_without_status(id, entry, log))),
        }
    }

    /// Decides what a graceful stop does with the run. Returns `None` if it is to be detached.
    pub fn abandon_submission(&self) -> Option<RunResult> {
        let is_revocable = match self.phase {
            Phase::Unsubmitted => true,
            Phase::Unidentified => self.has_failed_submission,
            Phase::Submitted(_) | Phase::AwaitingStatus { .. } => false,
        };
        let directory = self.directory.as_ref()?;
        let is_unstarted =
            is_revocable && matches!(directory.revoke_run(), Ok(None | Some(LockOwner::Poller)));
        is_unstarted.then(build_unstarted_result)
    }

    /// Sets the reason that `items` shows, if it has changed.
    pub fn report_progress(&mut self, summary: String, events: &mut Vec<ExecutorEvent>) {
        if self.last_progress.as_ref() != Some(&summary) {
            events.push(ExecutorEvent::Progress {
                run: self.run,
                reason: Failure::new(&summary),
            });
            self.last_progress = Some(summary);
        }
    }

    fn is_tracked_for(&self, duration: Duration) -> bool {
        self.tracked_since + duration <= BootInstant::now()
    }

    fn adopt_job(&mut self, id: SlurmJobId, events: &mut Vec<ExecutorEvent>) {
        self.phase = Phase::Submitted(id);
        events.push(ExecutorEvent::Submitted {
            run: self.run,
            handle: RunHandle::Slurm(id.to_string()),
        });
        self.report_progress(format!("Slurm job {id} is submitted"), events);
    }

    /// Starts the wait for the status file of the job `id`, unless it has started.
    fn await_status(&mut self, id: SlurmJobId, events: &mut Vec<ExecutorEvent>) {
        if let Phase::AwaitingStatus { .. } = self.phase {
            return;
        }
        let deadline = BootInstant::now() + STATUS_TIMEOUT;
        self.phase = Phase::AwaitingStatus { id, deadline };
        let summary = format!("Slurm job {id} has ended; waiting for its status file");
        self.report_progress(summary, events);
    }

    /// Queues the run for another submission. A reattached run ends instead, at no cost.
    fn handle_launch_error(
        &mut self,
        summary: String,
        events: &mut Vec<ExecutorEvent>,
    ) -> Option<RunResult> {
        let failure = Failure::new(&summary);
        if self.request.is_none() || self.cancel_reason.is_some() {
            return Some(RunResult::new(Outcome::Interrupted, failure));
        }
        self.report_progress(summary, events);
        self.launch_error = Some(failure);
        self.invocation_digest = None;
        self.is_dequeued = false;
        self.phase = Phase::Unsubmitted;
        None
    }

    fn build_result_without_status(
        &self,
        id: SlurmJobId,
        entry: Option<&QueueEntry>,
        log: &Log,
    ) -> RunResult {
        let (outcome, summary) = match (self.cancel_reason, entry) {
            (Some(CancelReason::ForcedStop), _) => (
                Outcome::Interrupted,
                format!("Slurm job {id} was cancelled by a forced stop"),
            ),
            (Some(CancelReason::Timeout(timeout)), _) => (
                Outcome::Timeout,
                format!("timed out after {}", format_duration(timeout)),
            ),
            (None, Some(entry)) if entry.state == JobState::Timeout => {
                (Outcome::Timeout, entry.format_state())
            }
            (None, Some(entry)) if get_script_exit_code(entry).is_none() => {
                (Outcome::Failure, entry.format_state())
            }
            (None, _) => (
                Outcome::Failure,
                format!("Slurm job {id} ended without writing its status file"),
            ),
        };
        let output = (self.directory.as_ref())
            .map(|directory| directory.log_output(&self.label, log))
            .unwrap_or_default();
        let reason = build_failure(summary, &output);
        RunResult {
            output,
            duration: entry.map(|entry| entry.run_time).unwrap_or_default(),
            // Slurm gives up on a node that it cannot reach, whether or not the node is dead.
            has_survivors: true,
            ..RunResult::new(outcome, reason)
        }
    }
}

/// Returns the run time that the running job `entry` has left under `item_timeout`.
pub fn get_time_until_timeout(
    entry: &QueueEntry,
    item_timeout: Option<Duration>,
) -> Option<Duration> {
    // `run_time` is a difference of whole seconds, so it can be too large by up to a second.
    let limit = item_timeout?.saturating_add(Duration::from_secs(1));
    (entry.state == JobState::Running).then(|| limit.saturating_sub(entry.run_time))
}

/// Returns the exit code of the batch script if it exited by itself.
fn get_script_exit_code(entry: &QueueEntry) -> Option<i32> {
    match entry.state {
        JobState::Completed | JobState::Failed => ExitStatus::from_raw(entry.wait_status).code(),
        _ => None,
    }
}

/// Returns true if `{out}` or an input of `request` does not exist on this host.
fn has_missing_path(request: &RunRequest) -> bool {
    let inputs = request.inputs.iter();
    let mut input_paths = inputs.filter_map(|input| input.item.get_path());
    !request.output_directory.exists() || input_paths.any(|path| !path.exists())
}

fn format_missing_path(node: &str, path: &Path) -> String {
    format!(
        "{node} cannot access {}; the working directory, --dir and --work-dir must be on storage that every node mounts at the same path",
        escape_for_display(path)
    )
}

/// Returns the result of a run that no job is known to have executed.
pub fn build_unstarted_result() -> RunResult {
    let reason = Failure::new("no Slurm job is known to have started the command");
    RunResult::new(Outcome::Interrupted, reason)
}
