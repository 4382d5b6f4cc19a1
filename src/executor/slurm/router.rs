//! Sends each run to the executor that it belongs to. A job can have runs of both, because
//! `--executor` can change while runs are in flight.

use crate::executor::{DetachedRun, Executor, ExecutorEvent, RunRequest};
use crate::model::{Failure, ProcessIdentity, RunHandle, RunId};
use crate::util::poll_set::{PollSet, ReadySet};
use anyhow::Result;

/// A local and a Slurm executor behind one interface.
pub struct ExecutorRouter {
    local: Box<dyn Executor>,
    slurm: Box<dyn Executor>,
    submits_to_slurm: bool,
}

impl ExecutorRouter {
    /// New runs, and detached runs without a handle, go to `slurm` if `submits_to_slurm` is true.
    pub fn new(local: Box<dyn Executor>, slurm: Box<dyn Executor>, submits_to_slurm: bool) -> Self {
        Self {
            local,
            slurm,
            submits_to_slurm,
        }
    }
}

impl Executor for ExecutorRouter {
    fn submit_run(&mut self, request: RunRequest, events: &mut Vec<ExecutorEvent>) -> Result<()> {
        if self.submits_to_slurm {
            self.slurm.submit_run(request, events)
        } else {
            self.local.submit_run(request, events)
        }
    }

    fn reattach_runs(&mut self, runs: Vec<DetachedRun>, workers: &[ProcessIdentity]) {
        let (slurm_runs, local_runs) = runs.into_iter().partition(|run| match run.handle {
            Some(RunHandle::Slurm(_)) => true,
            Some(RunHandle::Local(_)) => false,
            None => self.submits_to_slurm,
        });
        self.local.reattach_runs(local_runs, workers);
        self.slurm.reattach_runs(slurm_runs, &[]);
    }

    fn release_run(&mut self, run: RunId) {
        self.local.release_run(run);
        self.slurm.release_run(run);
    }

    fn begin_shutdown(&mut self) {
        self.local.begin_shutdown();
        self.slurm.begin_shutdown();
    }

    fn cancel_runs(&mut self) {
        self.local.cancel_runs();
        self.slurm.cancel_runs();
    }

    fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        self.local.register_fds(poll_set);
        self.slurm.register_fds(poll_set);
    }

    fn collect_events(&mut self, ready: &ReadySet, events: &mut Vec<ExecutorEvent>) {
        self.local.collect_events(ready, events);
        self.slurm.collect_events(ready, events);
    }

    fn get_warning(&self) -> Option<&Failure> {
        self.local.get_warning()
    }

    fn is_idle(&self) -> bool {
        self.local.is_idle() && self.slurm.is_idle()
    }
}
