//! Runs the command: once per item or batch, in a worker, or as a Slurm job. An executor owns
//! processes, timeouts and the environment, and no method of it blocks.

mod arguments;
mod capture;
mod children;
mod hook_script;
mod hooks;
mod launcher;
mod local;
mod mail;
mod marker;
mod monitor;
mod orphans;
mod output;
mod pending_run;
mod process_table;
mod program;
mod protocol;
mod session;
mod slurm;
mod status;
mod tree;
mod worker;

pub use arguments::{expand_arguments, get_rejection_reason};
pub use capture::capture_job_output;
pub use children::reap_orphans;
pub use hooks::HookRunner;
pub use launcher::create_command;
pub use program::check_program;

use crate::config::Job;
use crate::model::{Failure, Item, ProcessIdentity, RunHandle, RunId, RunResult};
use crate::state::log::Log;
use crate::util::poll_set::{PollSet, ReadySet};
use anyhow::Result;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// The delay between SIGTERM and SIGKILL.
pub const KILL_DELAY: Duration = Duration::from_secs(5);

/// The poller raises its soft limit on descriptors up to this. Its children get the original one.
const MAX_DESCRIPTOR_COUNT: u64 = 65_536;

/// One item of a run. `{}` is `item.get_argument()`.
pub struct RunInput {
    /// The item, as committed for this run.
    pub item: Item,
    /// One line of JSON for the command's stdin.
    pub payload: Option<String>,
}

/// A run whose start is in the ledger.
pub struct RunRequest {
    /// The run.
    pub run: RunId,
    /// At least one.
    pub inputs: Vec<RunInput>,
    /// `{out}`: an empty directory, by its absolute path.
    pub output_directory: PathBuf,
}

/// A run that an earlier poller, or an earlier configuration of the job, left without a result.
#[derive(Clone, Debug)]
pub struct DetachedRun {
    /// The run.
    pub run: RunId,
    /// At least one. The first has the run's `output_directory`, if that is known.
    pub items: Vec<Item>,
    /// `None` if the poller died before it stored one, or the state root was lost.
    pub handle: Option<RunHandle>,
}

/// What an executor reports. Each submitted or reattached run gets exactly one `Ended` or
/// `Detached`.
#[derive(Clone, Debug)]
pub enum ExecutorEvent {
    /// The handle is committed before the next call of `collect_events`.
    Submitted {
        /// The run.
        run: RunId,
        /// How a later poller finds it.
        handle: RunHandle,
    },
    /// The run has left a queue. An executor without a queue does not report this.
    Dequeued {
        /// The run.
        run: RunId,
    },
    /// Every process that no run's handle names. Committed before the next `collect_events`.
    WorkersChanged(Vec<ProcessIdentity>),
    /// What `items` shows as the reason of the run's items.
    Progress {
        /// The run.
        run: RunId,
        /// Such as the process that it waits for.
        reason: Failure,
    },
    /// The run is over. Unless it succeeded, none of its processes exists.
    Ended {
        /// The run.
        run: RunId,
        /// A reattached run whose result cannot be known is `Crashed`.
        result: RunResult,
    },
    /// After `begin_shutdown`: the run goes on, and a later poller reattaches it.
    Detached {
        /// The run.
        run: RunId,
    },
    /// The executor cannot work, or with `None` it works again. Nothing is submitted meanwhile.
    Error(Option<Failure>),
}

/// Runs one job's commands. With nothing running it holds no descriptor and no thread.
pub trait Executor: Send {
    /// Starts a run. An error is the job's: nothing has started, and no attempt is used.
    fn submit_run(&mut self, request: RunRequest, events: &mut Vec<ExecutorEvent>) -> Result<()>;

    /// Resumes tracking `runs`. `workers` are the last `WorkersChanged` that were committed.
    fn reattach_runs(&mut self, runs: Vec<DetachedRun>, workers: &[ProcessIdentity]);

    /// The result of `run` is committed, so whatever was kept for reattaching can be deleted.
    fn release_run(&mut self, _run: RunId) {}

    /// The job is stopping: nothing more is submitted, idle workers are closed, and a run that
    /// can be reattached may be `Detached`.
    fn begin_shutdown(&mut self);

    /// Ends every run, as `Interrupted`. Called before or after `begin_shutdown`.
    fn cancel_runs(&mut self);

    /// Registers descriptors and deadlines. The deadline is immediate while events are pending.
    fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>);

    /// Logs output, enforces timeouts, and appends what has happened to `events`.
    fn collect_events(&mut self, ready: &ReadySet, events: &mut Vec<ExecutorEvent>);

    /// Returns a problem that fails no run, such as mail that could not be sent.
    fn get_warning(&self) -> Option<&Failure> {
        None
    }

    /// Returns true if there is no run, worker or other process to wait for.
    fn is_idle(&self) -> bool;
}

/// Prepares the process for running commands. Called once, after detaching and before any thread
/// starts a child.
pub fn initialize_process() -> Result<()> {
    children::become_subreaper();
    crate::daemon::sys::raise_descriptor_limit(MAX_DESCRIPTOR_COUNT);
    Ok(())
}

/// Runs the executor's start-up checks, and creates it. Starts no process that outlives the call.
pub fn open_executor(job: &Arc<Job>, log: &Log) -> Result<Box<dyn Executor>> {
    check_program(job)?;
    hook_script::check_hook_syntax(job)?;
    let local = Box::new(local::LocalExecutor::new(job, log));
    slurm::add_slurm_support(local, job, log)
}
