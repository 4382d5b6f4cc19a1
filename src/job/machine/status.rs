//! What a job reports about itself, and so what `status` and `health` show.

use super::JobMachine;
use crate::job::run_table::Run;
use crate::model::{Failure, Item, ItemEvent, RunHandle};
use crate::state::heartbeat::{Cycle, DurationHistogram, JobStatus, TimestampedMessage};
use crate::util::clock::{Clocks, truncate_to_seconds};
use jiff::Timestamp;
use std::time::Duration;

/// Who may read a status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Audience {
    /// Any user: it holds no command output and no listed line.
    Public,
    Owner,
}

impl Audience {
    pub fn format_failure(self, failure: &Failure) -> String {
        match self {
            Self::Public => failure.summary.clone(),
            Self::Owner => failure.to_string(),
        }
    }
}

struct LastError {
    item: Option<Item>,
    failure: Failure,
    occurred_at: Timestamp,
}

/// Counters since the job was started.
#[derive(Default)]
pub struct Statistics {
    /// The cycle in progress.
    cycle: Option<Cycle>,
    /// The items submitted in it, which a source can find without a scan.
    submitted_count: u64,
    last_cycle: Option<(Cycle, Timestamp)>,
    last_error: Option<LastError>,
    pub last_run_duration: Option<Duration>,
    durations: DurationHistogram,
    done_total: u64,
    failures_total: u64,
    errors_total: u64,
}

impl Statistics {
    /// Returns the cycle in progress, and begins one if there is none.
    pub fn begin_cycle(&mut self) -> &mut Cycle {
        self.cycle.get_or_insert_default()
    }

    pub fn is_in_cycle(&self) -> bool {
        self.cycle.is_some()
    }

    /// Returns the cycle that was in progress, and whether it did anything new.
    pub fn end_cycle(&mut self, is_interrupted: bool, now: Timestamp) -> Option<(Cycle, bool)> {
        let mut cycle = self.cycle.take()?;
        cycle.items_seen = cycle
            .items_seen
            .max(std::mem::take(&mut self.submitted_count));
        cycle.interrupted = is_interrupted;
        let had_errors = self.last_cycle.is_some_and(|(last, _)| last.errors > 0);
        let counts = [
            cycle.spawns,
            cycle.comments_forwarded,
            cycle.closures,
            cycle.failures,
        ];
        let is_notable = counts != [0; 4] || (cycle.errors > 0 && !had_errors) || is_interrupted;
        self.last_cycle = Some((cycle, truncate_to_seconds(now)));
        Some((cycle, is_notable))
    }

    pub fn count_scan(&mut self, items_seen: u64) {
        let cycle = self.begin_cycle();
        cycle.items_seen = cycle.items_seen.max(items_seen);
    }

    pub fn count_submission(&mut self, item_count: usize, has_new_item: bool) {
        self.begin_cycle().spawns += u64::from(has_new_item);
        self.submitted_count += item_count as u64;
    }

    pub fn count_duration(&mut self, duration: Duration) {
        self.last_run_duration = Some(duration);
        self.durations.add_duration(duration);
    }

    pub fn count_done(&mut self, event: ItemEvent) {
        self.done_total += 1;
        let cycle = self.begin_cycle();
        cycle.comments_forwarded += u64::from(event == ItemEvent::Comment);
        cycle.closures += u64::from(event == ItemEvent::Closed);
    }

    pub fn count_failure(&mut self) {
        self.failures_total += 1;
        self.begin_cycle().failures += 1;
    }

    /// An error that `is_repeated` counts only as the first of a cycle.
    pub fn count_error(&mut self, is_repeated: bool) {
        let cycle = self.begin_cycle();
        if !is_repeated || cycle.errors == 0 {
            cycle.errors += 1;
            self.errors_total += 1;
        }
    }

    pub fn set_last_error(&mut self, item: Option<&Item>, failure: &Failure, now: Timestamp) {
        self.last_error = Some(LastError {
            item: item.cloned(),
            failure: failure.clone(),
            occurred_at: now,
        });
    }
}

impl JobMachine {
    /// Returns true if the owner's status can differ from the public one.
    pub fn has_private_status(&self) -> bool {
        let last_error = self.statistics.last_error.as_ref();
        let failures = [
            last_error.map(|last| &last.failure),
            self.admission.get_most_severe_error(),
        ];
        self.policy.has_private_names
            || failures
                .into_iter()
                .flatten()
                .any(|failure| failure.detail.is_some())
    }

    /// Returns the status, without the job's name, source and warnings.
    pub fn build_status(&self, audience: Audience, now: Clocks) -> JobStatus {
        let (statistics, source) = (&self.statistics, &self.intake.source);
        let preparing_count = self
            .pending_start
            .as_ref()
            .map_or(0, |start| start.item_count);
        let queued_count = self.scheduler.count_ready()
            + self.intake.unloaded_count
            + self.intake.unrecorded_followers.len();
        let candidate_count = source.ready_count + source.unready_count;
        let delayed_count =
            self.scheduler.count_delayed() + self.finalize_queue.count_delayed_items();
        let deferred = self.scheduler.get_oldest_deferred();
        let error = self.admission.get_most_severe_error();
        JobStatus {
            waiting: (preparing_count + queued_count + candidate_count) as u64,
            settling: source.unready_count as u64,
            running: (self.runs.count_items() + self.finalize_queue.count_pending_items()) as u64,
            retrying: delayed_count as u64,
            failed: self.intake.failed_count as u64,
            current: self
                .runs
                .get_oldest_run()
                .map(|run| self.describe_run(run, audience, now)),
            deferred: deferred.map(|item| {
                TimestampedMessage::new(self.format_title(item, audience), item.attempts_started_at)
            }),
            blocked: source.blocked.clone(),
            error: error.map(|error| {
                TimestampedMessage::new(audience.format_failure(error), now.wall).message
            }),
            last_error: statistics
                .last_error
                .as_ref()
                .map(|last| self.describe_error(last, audience)),
            last_done_at: self.record.last_done_at,
            idle_since: truncate_to_seconds(self.record.idle_since),
            scan_started_at: self.scan_planner.get_scan_start().map(truncate_to_seconds),
            next_run_at: self.scan_planner.get_next_time(now),
            last_cycle_at: statistics.last_cycle.map(|(_, ended_at)| ended_at),
            last_cycle: statistics.last_cycle.map(|(cycle, _)| cycle),
            done_total: statistics.done_total,
            failures_total: statistics.failures_total,
            errors_total: statistics.errors_total,
            paused: self.record.is_paused,
            oldest_waiting_since: self.get_oldest_waiting_time(now),
            durations: statistics.durations.clone(),
            ..JobStatus::default()
        }
    }

    fn format_title(&self, item: &Item, audience: Audience) -> String {
        match audience {
            Audience::Public if self.policy.has_private_names => format!("item {}", item.id),
            Audience::Public | Audience::Owner => item.format_title(),
        }
    }

    fn describe_run(&self, run: &Run, audience: Audience, now: Clocks) -> TimestampedMessage {
        // An orphan's result will not count, unlike that of a job on a cluster.
        if !run.is_own() && !matches!(run.record.handle, Some(RunHandle::Slurm(_))) {
            let message = "a command of the previous poller".into();
            return TimestampedMessage::new(message, now.to_timestamp(run.started));
        }
        let item = self.scheduler.get_item(run.record.items[0].0);
        TimestampedMessage::new(self.format_title(item, audience), run.record.started_at)
    }

    fn describe_error(&self, last: &LastError, audience: Audience) -> TimestampedMessage {
        let mut message = audience.format_failure(&last.failure);
        if let Some(item) = &last.item {
            message = format!("{}: {message}", self.format_title(item, audience));
        }
        TimestampedMessage::new(message, last.occurred_at)
    }

    fn get_oldest_waiting_time(&self, now: Clocks) -> Option<Timestamp> {
        let items = [
            self.scheduler.get_oldest_runnable(),
            self.scheduler.get_oldest_deferred(),
        ];
        let item_times = items
            .into_iter()
            .flatten()
            .map(|item| item.attempts_started_at);
        let candidate_time = self
            .intake
            .source
            .oldest_since
            .map(|since| now.to_timestamp(since));
        item_times
            .chain(candidate_time)
            .min()
            .map(truncate_to_seconds)
    }
}
