//! Deletes expired history from the ledger, on a thread, about once an hour.

use crate::job::thread_pool::spawn_task;
use crate::ledger::Ledger;
use jiff::{SignedDuration, Timestamp};
use std::sync::{Arc, Weak};

const PRUNE_INTERVAL: SignedDuration = SignedDuration::from_hours(1);

pub struct HistoryPruner {
    ledger: Arc<Ledger>,
    /// History expires by the wall clock, so this is a time of that clock.
    pruned_at: Option<Timestamp>,
    /// The pruning in progress ends when this is dropped.
    liveness: Arc<()>,
}

impl HistoryPruner {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self {
            ledger,
            pruned_at: None,
            liveness: Arc::new(()),
        }
    }

    /// Starts pruning if it is due. An error can wait for the next hour, and a lasting one shows
    /// at the next commit.
    pub fn prune_if_due(&mut self) {
        let now = Timestamp::now();
        let is_recent = |last: Timestamp| now.duration_since(last).abs() < PRUNE_INTERVAL;
        if self.pruned_at.is_some_and(is_recent) {
            return;
        }
        self.pruned_at = Some(now);
        let (ledger, liveness) = (self.ledger.clone(), Arc::downgrade(&self.liveness));
        let is_cancelled = move || Weak::strong_count(&liveness) == 0;
        let _ = spawn_task(Box::new(move || drop(ledger.prune_history(is_cancelled))));
    }

    /// Prunes on the calling thread, for a poller that runs only one cycle.
    pub fn prune_now(&self) {
        let _ = self.ledger.prune_history(|| false);
    }
}
