//! When a job next scans its source. Does no I/O after `new`.

mod host;
#[cfg(test)]
mod tests;

use crate::config::Job;
use crate::config::cron::Cron;
use crate::config::job::{SourceKind, Trigger};
use crate::config::schedule::CatchUp;
use crate::model::ScheduleRecord;
use crate::util::clock::{BootInstant, Clocks, truncate_to_seconds};
use host::HostIdentity;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::Duration;

/// After the clock is set back by at most this, no time runs twice. A larger step is a correction,
/// and the schedule follows the new time.
const MAX_BACKWARD_STEP: SignedDuration = SignedDuration::from_hours(3);
/// The same for an hourly schedule, for which a gap is worse than a repeated time.
const MAX_HOURLY_BACKWARD_STEP: SignedDuration = SignedDuration::from_mins(1);
/// The delay after a failed scan of a cron job, whose next time may be a year away.
const SCAN_RETRY_DELAY: Duration = Duration::from_mins(1);
/// A time that an idle job notices within this delay is late rather than missed.
const IDLE_TOLERANCE: Duration = Duration::from_mins(1);
/// The same for a time that passed before the job started, as during a restart.
const START_TOLERANCE: Duration = Duration::from_secs(1);
/// The record key of an `@reboot` job that has not run. Afterwards the boot ID is appended.
const REBOOT_KEY: &str = "@reboot";

/// The times of one job's scans. However many were missed, at most one is due.
#[derive(Clone)]
pub struct Schedule {
    plan: Plan,
    /// `None` for a source that is scanned at an interval.
    record: Option<ScheduleRecord>,
    catch_up: CatchUp,
    jitter: Jitter,
    /// When a failed scan is repeated.
    retry_at: Option<BootInstant>,
}

#[derive(Clone)]
enum Plan {
    Interval(IntervalPlan),
    Cron(CronPlan),
    /// `due_at` is `None` once the job has run in this boot, whose record key is `boot_key`.
    Reboot {
        due_at: Option<BootInstant>,
        boot_key: String,
    },
}

/// Runs on the boot clock, so that it ignores steps of the wall clock.
#[derive(Clone)]
struct IntervalPlan {
    interval: Duration,
    /// The next time, without jitter.
    next_at: BootInstant,
}

#[derive(Clone)]
struct CronPlan {
    cron: Cron,
    zone: TimeZone,
    /// Every time up to this one has run or was skipped.
    handled_until: Timestamp,
    /// `None` if the date never occurs.
    next: Option<CronTime>,
}

#[derive(Clone, Copy)]
struct CronTime {
    scheduled_at: Timestamp,
    /// `scheduled_at` plus jitter.
    due_at: Timestamp,
}

/// A pseudo-random delay that is a function of the scheduled time, so a restart does not change it.
#[derive(Clone, Copy)]
struct Jitter {
    max_delay: Duration,
    seed: u64,
}

impl Schedule {
    /// Continues from `stored`. Without it, an interval is due at once and cron waits for its time.
    /// If `stored` belongs to another schedule, no time before `now` is due.
    pub fn new(job: &Job, stored: Option<&ScheduleRecord>, now: Clocks) -> Self {
        Self::with_host(job, stored, now, HostIdentity::get_current())
    }

    fn with_host(
        job: &Job,
        stored: Option<&ScheduleRecord>,
        now: Clocks,
        host: &HostIdentity,
    ) -> Self {
        let jitter = Jitter {
            max_delay: job.jitter.unwrap_or_default(),
            seed: compute_hash((&host.location, &job.base_directory, &job.name)),
        };
        let has_record = job.get_source_kind() == SourceKind::Tick
            || !matches!(job.trigger, Trigger::Interval(_));
        let stored = if has_record { stored } else { None };
        let (plan, record) = match &job.trigger {
            Trigger::Interval(interval) => resume_interval(*interval, stored, now),
            Trigger::Cron(cron) => resume_cron(cron, job, jitter, stored, now),
            Trigger::Reboot => resume_reboot(&host.boot_id, jitter, stored, now),
        };
        let mut schedule = Self {
            plan,
            record: has_record.then_some(record),
            catch_up: job.catch_up,
            jitter,
            retry_at: None,
        };
        schedule.skip_overdue_times(START_TOLERANCE, now);
        schedule
    }

    /// Returns the scheduled time of the scan that is due, if one is. Skips the missed times that
    /// `--catch-up` excludes, and follows a clock step. If it returns `None`, `get_deadline` is
    /// later than `now`.
    pub fn get_due_time(&mut self, now: Clocks) -> Option<Timestamp> {
        if let Plan::Cron(plan) = &mut self.plan
            && plan.is_clock_corrected(now.wall)
        {
            plan.plan_after(now.wall, self.jitter);
        }
        self.skip_overdue_times(IDLE_TOLERANCE, now);
        if self.get_deadline(now)? > now.boot {
            return None;
        }
        Some(truncate_to_seconds(match &self.plan {
            Plan::Interval(plan) => now.to_timestamp(plan.find_latest_time(now.boot)),
            Plan::Cron(plan) => plan.find_latest_time(now.wall),
            Plan::Reboot { .. } => now.wall,
        }))
    }

    /// Skips the times up to `now` that `--catch-up` excludes. Call it when the job becomes able to
    /// scan again, after a run or a pause: a time that passed meanwhile was missed, however recently.
    pub fn skip_missed_times(&mut self, now: Clocks) {
        self.skip_overdue_times(Duration::ZERO, now);
    }

    /// Skips the times that are overdue by more than both `tolerance` and the catch-up limit.
    fn skip_overdue_times(&mut self, tolerance: Duration, now: Clocks) {
        let max_lateness = match self.catch_up {
            CatchUp::Always => return,
            CatchUp::Never => tolerance,
            CatchUp::Within(limit) => limit.max(tolerance),
        };
        let cutoff = now.boot - max_lateness;
        match &mut self.plan {
            Plan::Interval(plan) => plan.skip_until(cutoff, self.jitter),
            Plan::Cron(plan) => plan.skip_until(now.to_timestamp(cutoff), self.jitter),
            Plan::Reboot { .. } => {}
        }
    }

    /// Records a scheduled or requested scan that began at `started`.
    pub fn record_scan(&mut self, started: Clocks, has_failed: bool) {
        self.retry_at = has_failed.then(|| started.boot + SCAN_RETRY_DELAY);
        let mut scanned_at = started.wall;
        match &mut self.plan {
            Plan::Interval(plan) => {
                self.retry_at = None;
                plan.record_scan(started.boot);
            }
            Plan::Cron(plan) => {
                if !plan.is_clock_corrected(started.wall) {
                    scanned_at = scanned_at.max(plan.handled_until);
                }
                plan.plan_after(scanned_at, self.jitter);
            }
            Plan::Reboot { due_at, boot_key } => {
                *due_at = None;
                self.record = Some(create_record(boot_key.clone(), scanned_at));
            }
        }
        if let Some(record) = &mut self.record {
            record.last_scan_at = scanned_at;
        }
    }

    /// Returns when the next scan is due.
    pub fn get_deadline(&self, now: Clocks) -> Option<BootInstant> {
        let planned_at = match &self.plan {
            Plan::Interval(plan) => Some(plan.get_due_at(self.jitter)),
            Plan::Cron(plan) => plan.next.map(|next| now.to_boot_instant(next.due_at)),
            Plan::Reboot { due_at, .. } => *due_at,
        };
        planned_at.into_iter().chain(self.retry_at).min()
    }

    /// Returns the time of the next scan, for a job that has a record.
    pub fn get_next_time(&self, now: Clocks) -> Option<Timestamp> {
        self.record.as_ref()?;
        Some(truncate_to_seconds(
            now.to_timestamp(self.get_deadline(now)?),
        ))
    }

    /// Returns what to store. `None` for a source that is scanned at an interval, which a restart
    /// may scan early.
    pub fn get_record(&self) -> Option<ScheduleRecord> {
        self.record.clone()
    }
}

fn create_record(key: String, last_scan_at: Timestamp) -> ScheduleRecord {
    ScheduleRecord {
        last_scan_at,
        key: Some(key),
    }
}

/// Returns true if `stored` was written under the schedule `key`.
fn has_key(stored: &ScheduleRecord, key: &str) -> bool {
    stored
        .key
        .as_ref()
        .is_none_or(|stored_key| stored_key == key)
}

fn resume_interval(
    interval: Duration,
    stored: Option<&ScheduleRecord>,
    now: Clocks,
) -> (Plan, ScheduleRecord) {
    let key = format!("interval {}", interval.as_nanos());
    let last_at = match stored {
        // As if one interval had just passed, so that a crash before the first scan loses nothing.
        None => now.boot - interval,
        Some(stored) => {
            let last_at = now.to_boot_instant(stored.last_scan_at).min(now.boot);
            let is_overdue = last_at + interval <= now.boot;
            if is_overdue && !has_key(stored, &key) {
                now.boot
            } else {
                last_at
            }
        }
    };
    let plan = IntervalPlan {
        interval,
        next_at: last_at + interval,
    };
    (
        Plan::Interval(plan),
        create_record(key, now.to_timestamp(last_at)),
    )
}

fn resume_cron(
    cron: &Cron,
    job: &Job,
    jitter: Jitter,
    stored: Option<&ScheduleRecord>,
    now: Clocks,
) -> (Plan, ScheduleRecord) {
    let zone = job.get_time_zone();
    // Two fixed instants identify a zone by its offsets, whether or not it has a name.
    let offsets = [1_800_000_000, 1_815_000_000]
        .map(|second| zone.to_offset(Timestamp::constant(second, 0)).seconds());
    let key = format!("cron {} {offsets:?}", cron.get_normalized_text());
    let last_scan_at = match stored {
        Some(stored) if has_key(stored, &key) => stored.last_scan_at,
        _ => now.wall,
    };
    let mut plan = CronPlan {
        cron: cron.clone(),
        zone,
        handled_until: last_scan_at,
        next: None,
    };
    plan.plan_after(last_scan_at, jitter);
    (Plan::Cron(plan), create_record(key, last_scan_at))
}

fn resume_reboot(
    boot_id: &str,
    jitter: Jitter,
    stored: Option<&ScheduleRecord>,
    now: Clocks,
) -> (Plan, ScheduleRecord) {
    let boot_key = format!("{REBOOT_KEY} {boot_id}");
    // A job that was changed to `@reboot` waits for the next boot.
    let is_due = stored.is_none_or(|stored| {
        stored
            .key
            .as_ref()
            .is_some_and(|key| key.starts_with(REBOOT_KEY) && *key != boot_key)
    });
    let key = if is_due { REBOOT_KEY } else { &boot_key };
    let record = create_record(
        key.to_owned(),
        stored.map_or(now.wall, |stored| stored.last_scan_at),
    );
    let due_at = is_due.then(|| now.boot + jitter.compute_delay(boot_id, Duration::MAX));
    (Plan::Reboot { due_at, boot_key }, record)
}

impl IntervalPlan {
    fn get_due_at(&self, jitter: Jitter) -> BootInstant {
        let since_boot = self
            .next_at
            .saturating_duration_since(BootInstant::default());
        self.next_at + jitter.compute_delay(since_boot, self.interval)
    }

    /// Returns the last time at or before `limit`, or `next_at` if that is later.
    fn find_latest_time(&self, limit: BootInstant) -> BootInstant {
        let overdue = limit.saturating_duration_since(self.next_at);
        let remainder = Duration::from_nanos_u128(overdue.as_nanos() % self.interval.as_nanos());
        self.next_at + (overdue - remainder)
    }

    /// Skips the times that were due before `cutoff`.
    fn skip_until(&mut self, cutoff: BootInstant, jitter: Jitter) {
        self.next_at = self.find_latest_time(cutoff);
        if self.get_due_at(jitter) < cutoff {
            self.next_at = self.next_at + self.interval;
        }
    }

    fn record_scan(&mut self, started_at: BootInstant) {
        // A scan that is slightly late keeps the phase, so that an hourly job does not drift.
        let is_on_schedule = (self.next_at..self.next_at + self.interval).contains(&started_at);
        self.next_at = if is_on_schedule {
            self.next_at
        } else {
            started_at
        } + self.interval;
    }
}

impl CronPlan {
    fn find_next_time(&self, time: Timestamp) -> Option<Timestamp> {
        self.cron.find_next_time(time, self.zone.clone())
    }

    fn plan_after(&mut self, time: Timestamp, jitter: Jitter) {
        self.handled_until = time;
        self.next = self.find_next_time(time).map(|scheduled_at| CronTime {
            scheduled_at,
            due_at: self.add_jitter(scheduled_at, jitter),
        });
    }

    fn add_jitter(&self, scheduled_at: Timestamp, jitter: Jitter) -> Timestamp {
        if jitter.max_delay.is_zero() {
            return scheduled_at;
        }
        let following = self.find_next_time(scheduled_at).unwrap_or(Timestamp::MAX);
        let period = following.duration_since(scheduled_at).unsigned_abs();
        let delay = jitter.compute_delay(scheduled_at.as_second(), period);
        scheduled_at.checked_add(delay).unwrap_or(scheduled_at)
    }

    /// Skips the times that were due before `cutoff`.
    fn skip_until(&mut self, cutoff: Timestamp, jitter: Jitter) {
        if self.next.is_none_or(|next| next.due_at >= cutoff) {
            return;
        }
        // Jitter is shorter than the period, so only the latest time can be due after `cutoff`.
        if !jitter.max_delay.is_zero() {
            let scheduled_at = self.find_latest_time(cutoff);
            let due_at = self.add_jitter(scheduled_at, jitter);
            if due_at >= cutoff {
                self.next = Some(CronTime {
                    scheduled_at,
                    due_at,
                });
                return;
            }
        }
        // A time equal to `cutoff` is not skipped.
        self.plan_after(
            cutoff
                .checked_sub(Duration::from_nanos(1))
                .unwrap_or(cutoff),
            jitter,
        );
    }

    /// Returns the last unhandled time at or before `limit`, or `limit` if there is none.
    fn find_latest_time(&self, limit: Timestamp) -> Timestamp {
        let find_first_after = |time| self.find_next_time(time).filter(|next| *next <= limit);
        let Some(mut latest) = self
            .next
            .map(|next| next.scheduled_at)
            .filter(|next| *next <= limit)
        else {
            return limit;
        };
        // Bisects with forward searches, which define the times around daylight saving. No time
        // lies between `upper_bound` and `limit`.
        let mut upper_bound = limit;
        while let Some(next) = find_first_after(latest) {
            let middle = Timestamp::from_second(next.as_second().midpoint(upper_bound.as_second()))
                .unwrap_or(next);
            match find_first_after(middle) {
                Some(later) => latest = later,
                None => (latest, upper_bound) = (next, middle),
            }
        }
        latest
    }

    /// Returns true if the wall clock was set back too far to wait for `handled_until`.
    fn is_clock_corrected(&self, now: Timestamp) -> bool {
        let max_step = if self.cron.is_hourly {
            MAX_HOURLY_BACKWARD_STEP
        } else {
            MAX_BACKWARD_STEP
        };
        self.handled_until.duration_since(now) > max_step
    }
}

impl Jitter {
    /// Returns the delay of the time `key`. It is shorter than `period`, so no time is dropped.
    fn compute_delay(self, key: impl Hash, period: Duration) -> Duration {
        let bound_nanos = self.max_delay.min(period).as_nanos();
        let nanos = u128::from(compute_hash((self.seed, key))).checked_rem(bound_nanos);
        Duration::from_nanos_u128(nanos.unwrap_or(0))
    }
}

fn compute_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
