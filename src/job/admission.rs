//! Every reason not to start an item: a pause, the job's errors, the circuit breaker, the rate
//! limit, and backpressure.

use super::breaker::{CircuitBreaker, ProbeTarget};
use super::policy::Policy;
use crate::model::{Failure, JobRecord};
use crate::util::clock::{BootInstant, Clocks};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long an operation that failed through no fault of an item waits to be repeated.
pub const ERROR_BACKOFF: Duration = Duration::from_secs(2);
/// New items wait while this many hooks are pending.
pub const MAX_PENDING_HOOKS: usize = 1000;
/// New items wait while this many items are being finalized.
pub const MAX_FINALIZING_ITEMS: usize = 2048;

/// What can keep a job from working. The first is the most severe, and is the one that is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobErrorKind {
    /// A commit failed.
    LedgerWrite,
    /// A query failed.
    LedgerRead,
    /// A mount is absent or does not respond, or the state root's disk is full.
    Storage,
    /// Claims that an earlier poller left cannot be taken over.
    Recovery,
    Source,
    Executor,
    /// A run could not be prepared or submitted.
    Launch,
    Claim,
    Finalize,
    Outage,
    /// `--max-idle` has passed.
    Idle,
}

impl JobErrorKind {
    /// Returns true if nothing starts until the error is cleared.
    fn blocks_starts(self) -> bool {
        matches!(self, Self::LedgerWrite | Self::Storage | Self::Executor)
    }

    /// Returns true if the failed operation is repeated after `ERROR_BACKOFF`.
    fn needs_backoff(self) -> bool {
        matches!(
            self,
            Self::LedgerWrite | Self::LedgerRead | Self::Recovery | Self::Launch
        )
    }
}

/// Whether a run may start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    Allow,
    /// One item may run alone, at no cost in attempts.
    Probe(ProbeTarget),
    /// The rate limit allows a run at this time. The cycle goes on meanwhile.
    Throttled(BootInstant),
    /// Not before this time. The cycle ends meanwhile.
    Backoff(BootInstant),
    /// Not until hooks or finalization catch up. The cycle goes on meanwhile.
    Congested,
    /// Not until an event removes the cause.
    Blocked,
}

/// How an error compares with the last of its kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorChange {
    New,
    Changed,
    Repeated,
}

pub struct AdmissionControl {
    pub breaker: CircuitBreaker,
    pub is_paused: bool,
    pub pending_hook_count: usize,
    min_start_interval: Duration,
    next_start_at: BootInstant,
    backoff_until: BootInstant,
    errors: BTreeMap<JobErrorKind, Failure>,
}

impl AdmissionControl {
    /// Continues the pause, the outage and the rate limit that `record` holds.
    pub fn new(policy: &Policy, record: &JobRecord, now: Clocks) -> Self {
        let mut admission = Self {
            breaker: CircuitBreaker::new(policy, record.has_outage_alert),
            is_paused: record.is_paused,
            pending_hook_count: 0,
            min_start_interval: policy.min_start_interval.unwrap_or_default(),
            next_start_at: BootInstant::ZERO,
            backoff_until: BootInstant::ZERO,
            errors: BTreeMap::new(),
        };
        if let Some(last_start_at) = record.last_start_at {
            admission.record_start(now.to_boot_instant(last_start_at).min(now.boot));
        }
        if admission.breaker.get_outage().is_some() {
            let error = "outage: no item has succeeded since before the poller started, so one at a time runs as a probe";
            admission
                .errors
                .insert(JobErrorKind::Outage, Failure::new(error));
        }
        admission
    }

    /// Decides for a job that has a free slot and `finalizing_count` items to finalize.
    pub fn check_admission(&self, finalizing_count: usize, now: BootInstant) -> Admission {
        if self.is_paused || self.errors.keys().any(|kind| kind.blocks_starts()) {
            return Admission::Blocked;
        }
        let outage = self.breaker.get_outage();
        let probe_at = outage.map_or(BootInstant::ZERO, |outage| outage.probe_at);
        let resume_at = self.backoff_until.max(probe_at);
        if resume_at > now {
            return Admission::Backoff(resume_at);
        }
        if self.pending_hook_count >= MAX_PENDING_HOOKS || finalizing_count >= MAX_FINALIZING_ITEMS
        {
            return Admission::Congested;
        }
        if self.next_start_at > now {
            return Admission::Throttled(self.next_start_at);
        }
        outage.map_or(Admission::Allow, |outage| Admission::Probe(outage.target))
    }

    /// Counts the start of a run against the rate limit.
    pub fn record_start(&mut self, now: BootInstant) {
        self.next_start_at = now + self.min_start_interval;
    }

    /// Returns when failed operations are repeated, while that lies ahead.
    pub fn get_backoff_end(&self, now: BootInstant) -> Option<BootInstant> {
        (self.backoff_until > now).then_some(self.backoff_until)
    }

    /// Lets failed operations be repeated, and a probe run, now.
    pub fn cancel_backoff(&mut self) {
        self.backoff_until = BootInstant::ZERO;
        self.breaker.cancel_probe_delay();
    }

    pub fn set_error(
        &mut self,
        kind: JobErrorKind,
        error: Failure,
        now: BootInstant,
    ) -> ErrorChange {
        if kind.needs_backoff() {
            self.backoff_until = now + ERROR_BACKOFF;
        }
        match self.errors.insert(kind, error) {
            None => ErrorChange::New,
            Some(previous) if previous == self.errors[&kind] => ErrorChange::Repeated,
            Some(_) => ErrorChange::Changed,
        }
    }

    /// Returns the error that has ended.
    pub fn clear_error(&mut self, kind: JobErrorKind) -> Option<Failure> {
        self.errors.remove(&kind)
    }

    pub fn has_error(&self, kind: JobErrorKind) -> bool {
        self.errors.contains_key(&kind)
    }

    pub fn get_most_severe_error(&self) -> Option<&Failure> {
        self.errors.values().next()
    }
}
