//! Where an item's input and results are while it runs, and where they go afterwards.

pub mod claimed;
mod destination;
mod flush;
pub mod in_place;
pub mod inline;
mod mounts;
mod publish;
mod work_directory;
mod workspace;

pub use work_directory::clean_work_directory;

use crate::config::Job;
use crate::ledger::Ledger;
use crate::model::{CacheEpoch, Failure, Item, JobId, StateChanges};
use crate::state::log::{Level, Log};
use crate::state::paths::StatePaths;
use crate::util::cancellation::CancellationToken;
use anyhow::Result;
use std::sync::Arc;

/// What a job's source and store are opened for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunMode {
    /// A poller that runs until it is stopped.
    Continuous,
    /// `start --once`.
    Once,
    /// `--dry-run`, and the checks of `restart`: every start-up check runs, nothing is written,
    /// and no lock is taken. A lock that the poller of this state root holds is no error.
    Inspect,
}

/// What a source and a store know about their job.
#[derive(Clone)]
pub struct JobContext {
    /// The configuration.
    pub job: Arc<Job>,
    /// The job's row in `ledger`.
    pub job_id: JobId,
    /// Read-only with `RunMode::Inspect`.
    pub ledger: Arc<Ledger>,
    /// The poller's log. A job's lines start with `[NAME] `.
    pub log: Log,
    /// The state root.
    pub paths: Arc<StatePaths>,
    /// What the job is opened for.
    pub mode: RunMode,
}

/// Writes `message` to the log as a warning of the job of `context`.
fn log_warning(context: &JobContext, message: impl std::fmt::Display) {
    context.log.line(
        Level::Warning,
        format_args!("[{}] {message}", context.job.name),
    );
}

/// Whether an item can be given to the command.
#[derive(Clone, Debug, PartialEq)]
pub enum Preparation {
    /// Yes, as `item.get_argument()`.
    Ready,
    /// Never: its input is missing or damaged. The item fails.
    Lost(Failure),
    /// It no longer needs to run. The item is skipped.
    Obsolete(Failure),
    /// An earlier run succeeded and its input is finalized, but the ledger lost the record.
    AlreadyDone,
    /// Not now. The item is deferred.
    Error(Failure),
}

/// The items of one run that has ended, or one item that fails without a run.
#[derive(Clone, Debug)]
pub struct FinalizeRequest {
    /// In their committed states, which say what to do. `Succeeded`: flush, publish the results,
    /// and then move or delete the input. `Failing`: move the input to the failed directory.
    /// `Waiting` or `Retrying`: discard the results, and restore the input for the next attempt.
    pub items: Vec<Item>,
    /// Whether a process of the run may still exist, or that is unknown.
    pub has_survivors: bool,
}

/// The result of finalizing one item.
#[derive(Clone, Debug, PartialEq)]
pub enum Finalization {
    /// Everything that its state requires is done.
    Complete,
    /// Its success cannot be trusted, as after a power loss before the flush. It runs again.
    Rerun(Failure),
    /// Its input is damaged or its results are unusable. It becomes `Failing`, and is finalized
    /// again.
    Failed(Failure),
    /// A step failed. It is the job's error; finalizing is retried, and the command is not.
    Error(Failure),
}

/// Claims that the job takes over.
#[derive(Debug, Default)]
pub struct Recovery {
    /// Items of jobs that are no longer configured, already transferred in the ledger.
    pub transferred: Vec<Item>,
    /// Claims that the ledger does not know, as new waiting items under their old ids. Each has
    /// its `output_directory` if one exists, so that a command which still runs can be found.
    pub unrecorded: Vec<Item>,
}

/// The methods that do I/O are called from several threads, never for one item at once. Each can
/// be repeated after a crash at any point, given the item as it was last committed. Changes to
/// items and to `state` are committed together afterwards, also after an error.
pub trait ItemStore: Send + Sync {
    /// Returns true if any operation can hang or be slow, as on a share. All of them then run off
    /// the job's loop. Does no I/O.
    fn may_block(&self) -> bool;

    /// Fails while a remembered mount is absent. Called before each scan, and every few seconds
    /// after `prepare_run` or this has failed.
    fn check_available(&self) -> Result<()>;

    /// `poll resume`: the next operation remembers the mounts as they then are. Does no I/O.
    fn accept_mounts(&self);

    /// Returns true until `recover_claims` has succeeded for the open directory. Does no I/O.
    fn needs_recovery(&self) -> bool {
        false
    }

    /// Finds the claims that no running job owns. Puts back those that no job selects.
    fn recover_claims(&self) -> Result<Recovery> {
        Ok(Recovery::default())
    }

    /// Returns the current epoch. Does no I/O.
    fn get_cache_epoch(&self) -> CacheEpoch;

    /// Returns true if `prepare_run` needs only a few local metadata operations per item.
    fn is_quick_to_prepare(&self, items: &[Item]) -> bool;

    /// Makes `items` ready for one run, and returns one result for each. Sets `output_directory`
    /// of the first ready item to an empty directory. An error is the job's, and costs nothing.
    fn prepare_run(&self, items: &mut [Item], state: &mut StateChanges)
    -> Result<Vec<Preparation>>;

    /// Returns true if finalizing needs no flush and no copy. May list a local directory.
    fn is_quick_to_finalize(&self, request: &FinalizeRequest) -> bool;

    /// Finalizes `requests` in order, with one group of flushes. Returns one result for each item
    /// of each request, in order. Clears `unsynced` of an item once its writes are flushed.
    fn finalize_runs(
        &self,
        requests: &mut [FinalizeRequest],
        state: &mut StateChanges,
    ) -> Vec<Finalization>;

    /// Puts the claimed input of an item that is not running back into the job's directory.
    fn release_claim(&self, item: &mut Item, state: &mut StateChanges) -> Result<()>;

    /// Applies `--retention`. Called after each scan, on the scan's thread.
    fn expire_inputs(&self, _cancellation: &CancellationToken) -> Result<()> {
        Ok(())
    }

    /// The job is idle or exiting: removes directories that were kept for reuse, and closes every
    /// descriptor that an idle job does not need.
    fn release_resources(&self);
}

/// Opens the store of a job whose items have no file: lines, GitHub events and ticks.
pub fn open_inline_store(context: &JobContext) -> Result<Arc<dyn ItemStore>> {
    Ok(Arc::new(inline::InlineStore::open(context)?))
}
