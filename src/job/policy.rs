//! The settings that a job's state machine decides by, and the rules for counting attempts.

use crate::config::job::{Job, Mode};
use crate::model::{AttemptCounters, Outcome};
use crate::source::{Delivery, Source};
use crate::store::RunMode;
use std::time::Duration;

/// The retry delay stops doubling here, unless the first delay is longer.
const MAX_RETRY_DELAY: Duration = Duration::from_hours(1);
/// A deferral costs no attempt, so a retry delay of 0 would be a busy loop without this minimum.
pub const MIN_DEFER_DELAY: Duration = Duration::from_millis(100);
/// An item fails at this many crashes, or at `max_attempts` if that is more.
const MIN_CRASH_LIMIT: u32 = 3;

/// The part of a job's configuration that does not depend on how items are found or run.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub parallel: usize,
    pub batch_size: usize,
    pub max_attempts: u32,
    pub retry_delay: Duration,
    pub is_ordered: bool,
    /// 0 disables the circuit breaker.
    pub failure_threshold: usize,
    pub min_start_interval: Option<Duration>,
    pub max_idle: Option<Duration>,
    pub delivery: Delivery,
    /// Whether the job exits after one cycle.
    pub is_once: bool,
    pub has_failure_hook: bool,
    pub has_success_hook: bool,
    pub has_private_names: bool,
}

/// What the end of a run does to one of its items.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    Succeed,
    Fail,
    RetryAfter(Duration),
    /// Back in the queue, with no delay.
    Requeue,
}

impl Policy {
    pub fn from_job(job: &Job, source: &dyn Source, mode: RunMode) -> Self {
        let delivery = source.get_delivery();
        // A probe would overtake in an ordered job, and would repeat a tick off its schedule.
        let can_probe = !job.spec.ordered && delivery != Delivery::Ticks;
        Self {
            parallel: job.parallel,
            batch_size: match job.mode {
                Mode::Batch(size) => size,
                Mode::Single | Mode::Worker => 1,
            },
            max_attempts: job.max_attempts,
            retry_delay: job.retry_delay,
            is_ordered: job.spec.ordered,
            failure_threshold: if can_probe { job.failure_threshold } else { 0 },
            min_start_interval: job.min_start_interval,
            max_idle: job.max_idle,
            delivery,
            is_once: mode == RunMode::Once,
            has_failure_hook: job.on_failure.is_some(),
            has_success_hook: job.on_success.is_some(),
            has_private_names: source.has_private_names(),
        }
    }

    /// Updates `counters` for one item of a run of `run_size` items. The failure of a batch does
    /// not identify the failing item, so it costs no attempt.
    pub fn apply_outcome(
        &self,
        counters: &mut AttemptCounters,
        outcome: Outcome,
        run_size: usize,
    ) -> Transition {
        match outcome {
            Outcome::Interrupted => Transition::Requeue,
            Outcome::Success => {
                counters.attempt_count += 1;
                Transition::Succeed
            }
            Outcome::Crashed => {
                counters.crash_count += 1;
                if counters.crash_count < self.max_attempts.max(MIN_CRASH_LIMIT) {
                    Transition::Requeue
                } else {
                    Transition::Fail
                }
            }
            Outcome::Deferred => {
                counters.deferral_count += 1;
                let first_delay = self.retry_delay.max(MIN_DEFER_DELAY);
                let count = counters.deferral_count;
                Transition::RetryAfter(compute_backoff(first_delay, count, MAX_RETRY_DELAY))
            }
            Outcome::Failure | Outcome::Timeout | Outcome::Rejected if run_size > 1 => {
                Transition::Requeue
            }
            Outcome::Failure | Outcome::Timeout | Outcome::Rejected => {
                counters.attempt_count += 1;
                let count = counters.attempt_count;
                if outcome == Outcome::Rejected || count >= self.max_attempts {
                    return Transition::Fail;
                }
                Transition::RetryAfter(compute_backoff(self.retry_delay, count, MAX_RETRY_DELAY))
            }
        }
    }
}

/// Returns `first_delay * 2^(count - 1)`, at most the larger of `limit` and `first_delay`.
pub fn compute_backoff(first_delay: Duration, count: u32, limit: Duration) -> Duration {
    let factor = 2u32.saturating_pow(count.saturating_sub(1));
    first_delay
        .saturating_mul(factor)
        .min(limit.max(first_delay))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::JobSpec;
    use crate::source::ScanTransaction;

    struct StubSource(Delivery);

    impl Source for StubSource {
        fn get_delivery(&self) -> Delivery {
            self.0
        }

        fn scan_source(&mut self, _scan: &mut ScanTransaction) -> anyhow::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn the_breaker_is_off_where_a_probe_would_break_order_or_a_schedule() {
        for (ordered, delivery, mode, expected) in [
            (false, Delivery::Ledger, RunMode::Once, (10, true)),
            (true, Delivery::Ledger, RunMode::Continuous, (0, false)),
            (false, Delivery::Ticks, RunMode::Continuous, (0, false)),
        ] {
            let spec = JobSpec {
                list_command: Some("true".into()),
                run: vec!["true".into()],
                ordered,
                ..JobSpec::default()
            };
            let job = Job::from_stored_spec(spec, "".as_ref()).unwrap();
            let policy = Policy::from_job(&job, &StubSource(delivery), mode);
            assert_eq!((policy.failure_threshold, policy.is_once), expected);
        }
    }

    #[test]
    fn a_backoff_stops_doubling_at_the_limit_or_the_first_delay() {
        let seconds = Duration::from_secs;
        for (first, count, expected) in [(10, 3, 40), (10, u32::MAX, 3600), (7200, 2, 7200)] {
            assert_eq!(
                compute_backoff(seconds(first), count, MAX_RETRY_DELAY),
                seconds(expected)
            );
        }
    }
}
