//! The messages between a job's state machine and its driver.

use super::admission::JobErrorKind;
use crate::executor::{DetachedRun, ExecutorEvent};
use crate::model::{
    CacheEpoch, Changes, Failure, Item, JobRecord, JobUpdate, ProcessIdentity, RunId, RunRecord,
    ScanRecord, Seq, StateChanges,
};
use crate::source::{SourceStatus, TakeOrder};
use crate::state::heartbeat::Cycle;
use crate::store::{Finalization, FinalizeRequest, Preparation};
use jiff::Timestamp;
use std::time::Duration;

/// What the ledger holds of a job when its machine is created.
#[derive(Default)]
pub struct StoredState {
    pub job_record: JobRecord,
    pub scan_record: ScanRecord,
    /// The items that are running, retrying or have succeeded.
    pub items: Vec<Item>,
    /// The run of every running item.
    pub runs: Vec<RunRecord>,
    pub backlog: BacklogSummary,
}

/// The items that scans and subcommands write to the ledger without the machine.
#[derive(Default)]
pub struct BacklogSummary {
    pub waiting_count: usize,
    pub failed_count: usize,
    pub oldest_failed: Option<Seq>,
    /// Every `Failing` item.
    pub failing_items: Vec<Item>,
}

/// Identifies a `wake` that awaits `Effect::Respond`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// How a job ends. A later mode overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum StopMode {
    /// The job has been removed: it tracks its runs to their end, and puts back every claim.
    Drain,
    /// It finishes its runs, and keeps the claims of items that have had one.
    Graceful,
    /// It also cancels its runs.
    Forced,
}

/// Which waiting items to read from the ledger.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PageRequest {
    /// The oldest after this one.
    After(Seq),
    Newest,
}

#[derive(Clone, Debug)]
pub struct ScanRequest {
    pub skips_existing: bool,
    pub scheduled_at: Option<Timestamp>,
    /// To be committed with the last items of a scan that succeeds, unless it is already stored.
    pub record: Option<ScanRecord>,
    /// Whether to check the command too, because no launch is left to show that it is repaired.
    pub checks_program: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ScanReport {
    /// Why the scan did not complete.
    pub error: Option<(JobErrorKind, Failure)>,
    /// Errors that affected only a part of it.
    pub partial_errors: Vec<Failure>,
    pub items_seen: u64,
    pub has_changed_items: bool,
    /// True if `checks_program` was set and the check passed.
    pub is_program_usable: bool,
}

/// What the machine asks of its driver. The driver reports the results of `Commit`, `LoadPage`,
/// `LoadSummary` and `Submit` before it asks for another effect. The others may take any time.
#[derive(Debug)]
pub enum Effect {
    Commit(Box<Changes>),
    LoadPage(PageRequest),
    LoadSummary,
    Scan(ScanRequest),
    Take {
        count: usize,
        order: TakeOrder,
    },
    /// Takes the items of `run_count` runs while others run. Its result is `JobEvent::Taken` too.
    TakeAhead {
        run_size: usize,
        run_count: usize,
    },
    CheckStorage,
    RecoverClaims,
    Prepare {
        items: Vec<Item>,
        /// Whether to check the command first, so that a launch that must fail records no run.
        checks_program: bool,
    },
    /// Follows the commit of the run's start.
    Submit {
        run: RunId,
        items: Vec<Item>,
    },
    Reattach {
        runs: Vec<DetachedRun>,
        workers: Vec<ProcessIdentity>,
    },
    /// Follows the commit of the run's result.
    ReleaseRun(RunId),
    /// Follows the commit of the items' outcomes.
    Finalize {
        lane: FinalizeLane,
        requests: Vec<FinalizeRequest>,
    },
    ReleaseClaims(Vec<Item>),
    CancelScan,
    /// Shuts the executor down.
    BeginShutdown,
    /// Cancels runs and hooks.
    CancelRuns,
    Respond(Vec<RequestId>),
    Notify(Notification),
}

/// Two kinds of finalization, so that slow flushes do not keep a slot from being freed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinalizeLane {
    /// The items of a run that did not succeed. The run keeps its slot until this is done, so that
    /// newer items cannot overtake them.
    Reset,
    /// Everything else, one group at a time.
    Grouped,
}

/// What the driver reports to the machine.
pub enum JobEvent {
    Wake {
        request: RequestId,
        /// Whether a tick runs even if it is not due.
        forces_tick: bool,
    },
    Stop(StopMode),
    /// The ledger has applied this, after `Commit` of all earlier changes.
    Updated(JobUpdate),
    Committed,
    CommitFailed(Box<Changes>, Failure),
    PageLoaded(PageRequest, Result<Vec<Item>, Failure>),
    SummaryLoaded(Result<BacklogSummary, Failure>),
    ScanEnded(ScanReport),
    SourceChanged(SourceStatus),
    StoreChanged {
        may_block: bool,
        needs_recovery: bool,
    },
    Taken(Vec<Item>, StateChanges),
    StorageChecked(Result<(), Failure>),
    ClaimsRecovered(Result<RecoveredClaims, (JobErrorKind, Failure)>),
    Prepared {
        /// An unused id.
        run: RunId,
        items: Vec<Item>,
        state: StateChanges,
        result: Result<Vec<Preparation>, (JobErrorKind, Failure)>,
    },
    Submitted(RunId, Result<(), Failure>),
    Executor(ExecutorEvent, CacheEpoch),
    Finalized {
        lane: FinalizeLane,
        requests: Vec<FinalizeRequest>,
        state: StateChanges,
        results: Vec<Finalization>,
    },
    ClaimsReleased(Vec<(Item, Result<(), Failure>)>, StateChanges),
    HooksPending(usize),
}

#[derive(Default)]
pub struct RecoveredClaims {
    /// Items that the ledger has moved to this job.
    pub items: Vec<Item>,
    /// The run of each of those that is running.
    pub runs: Vec<RunRecord>,
    /// Claims that the ledger does not know, each with an unused id.
    pub unrecorded: Vec<(RunId, Item)>,
}

/// What the log and the event log are told.
#[derive(Debug)]
pub enum Notification {
    /// The item is `Done`, `Failed` or `Retrying`. `duration` is that of its last run.
    ItemChanged {
        item: Box<Item>,
        duration: Option<Duration>,
    },
    /// A run of one item ended at no cost in attempts.
    ItemRequeued {
        title: String,
        reason: Failure,
    },
    BatchFailed {
        size: usize,
        reason: Failure,
    },
    ClaimNotReleased {
        title: String,
        error: Failure,
    },
    ErrorChanged(Failure),
    ErrorCleared(Failure),
    CycleEnded {
        cycle: Cycle,
        /// False for a cycle that did nothing new.
        is_notable: bool,
    },
}
