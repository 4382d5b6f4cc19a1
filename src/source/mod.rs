//! Where items come from. A source discovers items and never runs the command for them.

pub mod directory;
mod github;
mod lines;
mod scan;
mod timer;

pub use scan::ScanTransaction;

use crate::config::job::SourceConfig;
use crate::model::{Failure, Item, StateChanges};
use crate::state::heartbeat::TimestampedMessage;
use crate::store::{self, ItemStore, JobContext};
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use anyhow::Result;
use std::sync::Arc;

/// How a source delivers its items.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delivery {
    /// A scan commits them to the ledger. Scans run beside commands.
    Ledger,
    /// Scans and events queue candidates in memory, and `take_items` makes them items.
    Candidates,
    /// Each scan is one item, and a newer item replaces an older. No scan runs during a cycle.
    Ticks,
}

/// Which candidates to take first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TakeOrder {
    /// The normal order.
    Oldest,
    /// For a probe during an outage.
    Newest,
}

/// A snapshot of a source's candidates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceStatus {
    /// Candidates that `take_items` may return now.
    pub ready_count: usize,
    /// Candidates that are settling or blocked.
    pub unready_count: usize,
    /// Grows whenever a candidate becomes ready.
    pub arrival_count: u64,
    /// Whether a candidate may become ready within one settle time of the last scan.
    pub expects_candidates: bool,
    /// When the candidate that has waited longest was found, approximately.
    pub oldest_since: Option<BootInstant>,
    /// When the source needs a scan that the schedule does not provide.
    pub rescan_at: Option<BootInstant>,
    /// The candidate that has been blocked longest, as `NAME: REASON`.
    pub blocked: Option<TimestampedMessage>,
    /// Why a candidate cannot be claimed, while that lasts. It is the job's error.
    pub claim_error: Option<Failure>,
}

/// One thread uses a source at a time. Only `Delivery::Candidates` needs the provided methods.
pub trait Source: Send {
    /// Returns how the source delivers items.
    fn get_delivery(&self) -> Delivery;

    /// Returns true if only the poller's user may read the names of its items.
    fn has_private_names(&self) -> bool {
        false
    }

    /// Scans once. May block. What is not committed when it returns an error is dropped.
    fn scan_source(&mut self, scan: &mut ScanTransaction) -> Result<()>;

    /// Returns true if `handle_events` or `take_items` can hang or be slow, as on a share. They
    /// then run off the job's loop. Does no I/O.
    fn may_block(&self) -> bool {
        false
    }

    /// Registers descriptors and deadlines.
    fn register_fds<'a>(&'a self, _poll_set: &mut PollSet<'a>) {}

    /// Returns true if a registered descriptor is in `ready` or a deadline has passed. Does no I/O.
    fn has_events(&self, _ready: &ReadySet, _now: BootInstant) -> bool {
        false
    }

    /// Handles kernel events and timers, in a few milliseconds unless `may_block`.
    fn handle_events(&mut self, _ready: &ReadySet) {}

    /// Claims up to `count` ready candidates, which are meant for one run, as waiting items. The
    /// items are committed together with `state`. If it returns none, `ready_count` has fallen.
    fn take_items(
        &mut self,
        _count: usize,
        _order: TakeOrder,
        _state: &mut StateChanges,
    ) -> Vec<Item> {
        Vec::new()
    }

    /// Returns the current snapshot. Called after every other method, so it is cheap.
    fn get_status(&self) -> SourceStatus {
        SourceStatus::default()
    }
}

/// Runs the start-up checks of the job's source and store, and opens them. Claims nothing.
pub fn open_source(context: &JobContext) -> Result<(Box<dyn Source>, Arc<dyn ItemStore>)> {
    let source = match &context.job.source {
        SourceConfig::Directory(config) => return directory::open_source(context, config),
        SourceConfig::Lines(config) => lines::open_source(context, config)?,
        SourceConfig::GitHub(config) => github::open_source(context, config)?,
        SourceConfig::Tick => Box::new(timer::TimerSource),
    };
    Ok((source, store::open_inline_store(context)?))
}
