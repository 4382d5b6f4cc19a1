//! The circuit breaker: during an outage a job probes with one item at a time, instead of using up
//! the attempts of its whole backlog.

use super::policy::{MIN_DEFER_DELAY, Policy, compute_backoff};
use crate::model::Seq;
use crate::util::clock::BootInstant;
use std::collections::BTreeSet;
use std::time::Duration;

const MAX_PROBE_DELAY: Duration = Duration::from_mins(5);
/// The minimum time between a failed probe and the probe of a new arrival.
const ARRIVAL_PROBE_DELAY: Duration = Duration::from_secs(1);

/// Which item the next probe takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeTarget {
    /// The newest item, which may still be in the source or the ledger.
    Unloaded,
    /// The newest item in the scheduler, preferring one that has never run.
    Newest,
    /// The oldest item that has never run, or else the next after this one.
    After(Seq),
}

/// The state of an open breaker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outage {
    pub target: ProbeTarget,
    pub probe_at: BootInstant,
    failed_probe_count: u32,
    last_failure_at: BootInstant,
}

impl Outage {
    const PROBE_NOW: Self = Self {
        target: ProbeTarget::Unloaded,
        probe_at: BootInstant::ZERO,
        failed_probe_count: 0,
        last_failure_at: BootInstant::ZERO,
    };
}

pub struct CircuitBreaker {
    threshold: usize,
    first_delay: Duration,
    /// The items that have failed or deferred since the last success.
    failed_items: BTreeSet<Seq>,
    /// Open items that failed before a later success. Their failures are no evidence of an outage.
    excluded_items: BTreeSet<Seq>,
    outage: Option<Outage>,
}

impl CircuitBreaker {
    /// `is_open` continues the outage of an earlier poller.
    pub fn new(policy: &Policy, is_open: bool) -> Self {
        let threshold = policy.failure_threshold;
        Self {
            threshold,
            first_delay: policy.retry_delay.max(MIN_DEFER_DELAY),
            failed_items: BTreeSet::new(),
            excluded_items: BTreeSet::new(),
            outage: (is_open && threshold > 0).then_some(Outage::PROBE_NOW),
        }
    }

    pub fn get_outage(&self) -> Option<Outage> {
        self.outage
    }

    /// Counts a failure or deferral that was not a probe.
    pub fn record_failure(&mut self, seq: Seq) {
        if self.threshold == 0 || self.excluded_items.contains(&seq) {
            return;
        }
        self.failed_items.insert(seq);
        if self.failed_items.len() >= self.threshold {
            self.outage.get_or_insert(Outage::PROBE_NOW);
        }
    }

    /// Doubles the delay before the next probe.
    pub fn record_failed_probe(&mut self, seq: Seq, now: BootInstant) {
        let Some(outage) = &mut self.outage else {
            return;
        };
        self.failed_items.insert(seq);
        outage.failed_probe_count += 1;
        outage.last_failure_at = now;
        let count = outage.failed_probe_count;
        let probe_at = now + compute_backoff(self.first_delay, count, MAX_PROBE_DELAY);
        outage.probe_at = match outage.target {
            // An item arrived during the probe.
            ProbeTarget::Unloaded | ProbeTarget::Newest => probe_at.min(now + ARRIVAL_PROBE_DELAY),
            ProbeTarget::After(_) => probe_at,
        };
    }

    /// Chooses the next probe.
    pub fn set_target(&mut self, target: ProbeTarget) {
        if let Some(outage) = &mut self.outage {
            outage.target = target;
        }
    }

    /// Closes the breaker, and returns the items that had failed. The caller passes those that are
    /// no longer open to `remove_item`.
    pub fn record_success(&mut self) -> BTreeSet<Seq> {
        self.outage = None;
        self.excluded_items.extend(&self.failed_items);
        std::mem::take(&mut self.failed_items)
    }

    /// Makes the new arrival the next probe, and brings that forward.
    pub fn record_arrival(&mut self) {
        if let Some(outage) = &mut self.outage {
            outage.target = ProbeTarget::Unloaded;
            let prompt_probe_at = outage.last_failure_at + ARRIVAL_PROBE_DELAY;
            outage.probe_at = outage.probe_at.min(prompt_probe_at);
        }
    }

    /// Ends the delay before the next probe.
    pub fn cancel_probe_delay(&mut self) {
        if let Some(outage) = &mut self.outage {
            outage.probe_at = BootInstant::ZERO;
        }
    }

    /// Forgets an item that is no longer open.
    pub fn remove_item(&mut self, seq: Seq) {
        self.excluded_items.remove(&seq);
    }
}
