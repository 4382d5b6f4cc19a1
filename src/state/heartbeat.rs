//! The heartbeat: everything that `status` and `health` show, so that they never open the ledger.

mod file;

pub use crate::config::job::SourceKind;
pub use file::HeartbeatFiles;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const MAX_MESSAGE_BYTES: usize = 1000;

/// The content of the heartbeat file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    /// The poller's pid in its own namespace.
    pub pid: u32,
    /// When the poller started.
    pub started_at: Timestamp,
    /// The end of the latest cycle of any job.
    #[serde(default)]
    pub last_cycle_at: Option<Timestamp>,
    /// The shortest interval of any job; `None` if no job has one.
    #[serde(default, serialize_with = "serialize_seconds")]
    pub interval_seconds: Option<f64>,
    /// The sum of each job's latest cycle.
    #[serde(default)]
    pub last_cycle: Option<Cycle>,
    /// When this heartbeat was written.
    #[serde(default)]
    pub written_at: Option<Timestamp>,
    /// The process's start in clock ticks since boot, as procfs gives it.
    #[serde(default)]
    pub process_start: Option<u64>,
    /// Whether the poller has detached.
    #[serde(default)]
    pub daemon: bool,
    /// Whether the poller has been asked to stop.
    #[serde(default)]
    pub stopping: bool,
    /// The poller's working directory, to which `config` and `logfile` are relative.
    #[serde(default)]
    pub directory: String,
    /// The config file.
    #[serde(default)]
    pub config: Option<String>,
    /// `None` while the poller logs to stdout.
    #[serde(default)]
    pub logfile: Option<String>,
    /// The port of the HTTP listener.
    #[serde(default)]
    pub port: Option<u16>,
    /// Conditions of the poller that make health a warning.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Each job, in the order of the config. The file omits fields that have their defaults.
    #[serde(default, serialize_with = "file::serialize_compact_jobs")]
    pub jobs: Vec<JobStatus>,
    /// The names of the configured jobs that `start --job` left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unselected_jobs: Vec<String>,
}

/// Writes a whole number of seconds as 60 rather than 60.0.
pub fn serialize_seconds<S: serde::Serializer>(
    value: &Option<f64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match value {
        Some(seconds) if seconds.fract() == 0.0 => serializer.serialize_u64(*seconds as u64),
        other => other.serialize(serializer),
    }
}

/// What one cycle did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Cycle {
    /// The entries that the source held, new or not.
    pub items_seen: u64,
    /// The runs for new items and ticks.
    pub spawns: u64,
    /// The GitHub comments and reviews that were done.
    pub comments_forwarded: u64,
    /// The GitHub closures that were done.
    pub closures: u64,
    /// The failed attempts.
    pub failures: u64,
    /// The errors of the job.
    pub errors: u64,
    /// Whether a stop ended the cycle.
    pub interrupted: bool,
}

impl Cycle {
    /// Returns the sum of both cycles.
    pub(crate) fn add_cycle(self, other: Self) -> Self {
        Self {
            items_seen: self.items_seen + other.items_seen,
            spawns: self.spawns + other.spawns,
            comments_forwarded: self.comments_forwarded + other.comments_forwarded,
            closures: self.closures + other.closures,
            failures: self.failures + other.failures,
            errors: self.errors + other.errors,
            interrupted: self.interrupted || other.interrupted,
        }
    }
}

/// The state of one job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobStatus {
    /// The job's name.
    pub name: String,
    /// The kind of its source.
    pub source: SourceKind,
    /// The items that are queued or not ready.
    pub waiting: u64,
    /// Those of the waiting files that are not ready.
    pub settling: u64,
    /// The items whose command is running.
    pub running: u64,
    /// The items that wait for another attempt, or to be finalized again.
    pub retrying: u64,
    /// The items that wait for `poll retry`.
    pub failed: u64,
    /// The item that has been running longest.
    pub current: Option<TimestampedMessage>,
    /// The oldest item that is deferred.
    #[serde(rename = "putOff")]
    pub deferred: Option<TimestampedMessage>,
    /// The file that has been blocked longest, as `NAME: REASON`.
    #[serde(rename = "held")]
    pub blocked: Option<TimestampedMessage>,
    /// The error that currently keeps the job from working.
    pub error: Option<String>,
    /// The latest failed attempt or error, which may have ended.
    pub last_error: Option<TimestampedMessage>,
    /// The last success.
    pub last_done_at: Option<Timestamp>,
    /// The last success, or else the job's first start.
    pub idle_since: Timestamp,
    /// The start of the scan in progress.
    #[serde(rename = "lookingSince")]
    pub scan_started_at: Option<Timestamp>,
    /// The next time of a scheduled job.
    pub next_run_at: Option<Timestamp>,
    /// The end of the latest cycle.
    pub last_cycle_at: Option<Timestamp>,
    /// What the latest cycle did.
    pub last_cycle: Option<Cycle>,
    /// The items done since the job was started.
    pub done_total: u64,
    /// The failed attempts since the job was started.
    pub failures_total: u64,
    /// The errors since the job was started.
    pub errors_total: u64,
    /// Set by `poll pause`.
    pub paused: bool,
    /// Conditions that make health a warning, such as a failing hook.
    pub warnings: Vec<String>,
    /// When the item that has waited longest was found.
    pub oldest_waiting_since: Option<Timestamp>,
    /// The durations of the runs since the job was started.
    pub durations: DurationHistogram,
}

/// Counts runs by duration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DurationHistogram {
    /// The runs in each bucket; the last has those above every bound.
    pub counts: [u64; DurationHistogram::BOUNDS_SECONDS.len() + 1],
    /// The sum of the durations.
    pub seconds: f64,
}

impl DurationHistogram {
    /// The inclusive upper bound of each bucket.
    pub const BOUNDS_SECONDS: [f64; 9] = [0.01, 0.1, 1., 10., 60., 300., 1800., 7200., 86400.];

    /// Counts one run.
    pub(crate) fn add_duration(&mut self, duration: std::time::Duration) {
        let seconds = duration.as_secs_f64();
        self.counts[Self::BOUNDS_SECONDS.partition_point(|bound| *bound < seconds)] += 1;
        self.seconds += seconds;
    }
}

/// A description of a condition, and when it began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimestampedMessage {
    /// One escaped line.
    #[serde(rename = "what")]
    pub message: String,
    /// When the condition began, in whole seconds.
    #[serde(rename = "since")]
    pub started_at: Timestamp,
}

impl TimestampedMessage {
    /// Truncates `message` to `MAX_MESSAGE_BYTES`.
    pub(crate) fn new(mut message: String, started_at: Timestamp) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self {
            message,
            started_at: crate::util::clock::truncate_to_seconds(started_at),
        }
    }
}
