//! A run whose result is known, but which has processes to wait for.

use super::ExecutorEvent;
use super::monitor::TreeMonitor;
use super::process_table::ProcessTable;
use super::session::Deadline;
use super::status::TerminationReason;
use crate::model::{Outcome, RunId, RunResult};
use crate::state::log::{Level, Log};
use crate::util::poll_set::{PollSet, ReadySet};

/// A request that a worker has replied to, or a run of an earlier poller.
pub struct PendingRun {
    pub run: RunId,
    /// Starts with `[JOB] `.
    pub label: String,
    pub result: RunResult,
    pub monitor: TreeMonitor,
    pub deadline: Option<Deadline>,
}

impl PendingRun {
    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        self.monitor.register_fds(poll_set);
        poll_set.add_deadline(self.deadline.map(|deadline| deadline.expires_at));
    }

    /// Ends the processes that are still waited for. After a timeout, a crashed run keeps its
    /// outcome. The caller must call `collect_events` next.
    pub fn terminate(&mut self, reason: TerminationReason, table: &ProcessTable) {
        let keeps_outcome = self.result.outcome == Outcome::Crashed
            && matches!(reason, TerminationReason::Timeout(_));
        if self.monitor.expire(table) && !keeps_outcome {
            reason.apply_to(&mut self.result);
        }
        self.deadline = None;
    }

    /// Appends `Progress` and `Ended` to `events`. Returns true after `Ended`.
    pub fn collect_events(
        &mut self,
        ready: &ReadySet,
        table: &ProcessTable,
        log: &Log,
        events: &mut Vec<ExecutorEvent>,
    ) -> bool {
        if let Some(deadline) = self.deadline.filter(Deadline::has_expired) {
            self.terminate(TerminationReason::Timeout(deadline.timeout), table);
        }
        if !self.monitor.handle_events(ready, table) {
            report_progress(self.run, &self.label, &mut self.monitor, log, events);
            return false;
        }
        self.result.has_survivors = self.monitor.has_survivors();
        events.push(ExecutorEvent::Ended {
            run: self.run,
            result: self.result.clone(),
        });
        true
    }
}

/// Logs and reports what `run` waits for, if that has changed.
pub fn report_progress(
    run: RunId,
    label: &str,
    monitor: &mut TreeMonitor,
    log: &Log,
    events: &mut Vec<ExecutorEvent>,
) {
    if let Some(reason) = monitor.take_wait_reason() {
        log.line(Level::Warning, format_args!("{label}: {reason}"));
        events.push(ExecutorEvent::Progress { run, reason });
    }
}
