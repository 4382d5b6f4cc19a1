//! `status` and `health` in Prometheus's text format. The only unbounded label is the job's name.

use super::{DurationHistogram, Health, JobStatus, Status};
use crate::util::clock::get_elapsed;
use crate::util::text::escape_for_display;
use jiff::Timestamp;
use std::fmt::Display;

/// A metric with at most one sample per job: its name, help text and value.
type JobMetric = (&'static str, &'static str, fn(&JobStatus) -> Option<i64>);

const JOB_METRICS: [JobMetric; 8] = [
    (
        "job_failing",
        "Whether an error keeps the job from working.",
        |job| Some(job.error.is_some().into()),
    ),
    ("job_paused", "Whether the job is paused.", |job| {
        Some(job.paused.into())
    }),
    (
        "oldest_waiting_seconds",
        "The age of the oldest waiting item; 0 if none waits.",
        |job| {
            let age = job
                .oldest_waiting_since
                .map(get_elapsed)
                .unwrap_or_default();
            Some(age.as_secs() as i64)
        },
    ),
    (
        "last_cycle_timestamp_seconds",
        "When the last cycle ended.",
        |job| job.last_cycle_at.map(Timestamp::as_second),
    ),
    (
        "last_done_timestamp_seconds",
        "When an item was last done.",
        |job| job.last_done_at.map(Timestamp::as_second),
    ),
    ("items_done_total", "Items done.", |job| {
        Some(job.done_total as i64)
    }),
    ("failed_tries_total", "Attempts that failed.", |job| {
        Some(job.failures_total as i64)
    }),
    (
        "source_errors_total",
        "Errors of the job, as opposed to an item.",
        |job| Some(job.errors_total as i64),
    ),
];

/// The text being built. A family's header is written with its first sample.
#[derive(Default)]
struct Exposition {
    lines: Vec<String>,
    family_name: &'static str,
    pending_header: Option<String>,
}

impl Exposition {
    fn begin_family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family_name = name;
        self.pending_header = Some(format!(
            "# HELP poll_{name} {help}\n# TYPE poll_{name} {kind}"
        ));
    }

    /// `suffix` is what follows the family's name: any `_bucket` or the like, and the labels.
    fn add_sample(&mut self, suffix: impl Display, value: impl Display) {
        self.lines.extend(self.pending_header.take());
        self.lines
            .push(format!("poll_{}{suffix} {value}", self.family_name));
    }

    fn add_gauge(&mut self, name: &'static str, help: &str, value: Option<i64>) {
        self.begin_family(name, "gauge", help);
        if let Some(value) = value {
            self.add_sample("", value);
        }
    }

    fn add_histogram(&mut self, label: &str, histogram: &DurationHistogram) {
        let bounds = DurationHistogram::BOUNDS_SECONDS.iter().map(f64::to_string);
        let mut total_count = 0u64;
        for (bound, count) in bounds.chain(["+Inf".to_owned()]).zip(histogram.counts) {
            total_count = total_count.saturating_add(count);
            self.add_sample(
                format_args!("_bucket{{{label},le=\"{bound}\"}}"),
                total_count,
            );
        }
        self.add_sample(format_args!("_sum{{{label}}}"), histogram.seconds);
        self.add_sample(format_args!("_count{{{label}}}"), total_count);
    }
}

/// Returns the metrics, without a final newline. `status` is `None` if it could not be read.
pub fn metrics(status: Option<&Status>, health: &Health) -> String {
    let mut text = Exposition::default();
    let is_up = status.map(|status| status.running.into());
    text.add_gauge("up", "Whether a poller holds the lock.", is_up);
    let level = Some(health.level as i64);
    text.add_gauge("health", "0 ok, 1 warning, 2 critical, 3 unknown.", level);
    let running = status.filter(|status| status.running);
    let start_time = running.and_then(|status| Some(status.started_at?.as_second()));
    text.add_gauge("start_time_seconds", "When the poller started.", start_time);

    let jobs = status.iter().flat_map(|status| &status.jobs);
    let jobs: Vec<_> = jobs.map(|job| (format_job_label(job), job)).collect();
    text.begin_family("items", "gauge", "Open items.");
    for (label, job) in &jobs {
        for (state, count) in [
            ("waiting", job.waiting),
            ("running", job.running),
            ("retrying", job.retrying),
            ("failed", job.failed),
        ] {
            text.add_sample(format_args!("{{{label},state=\"{state}\"}}"), count);
        }
    }
    for (name, help, get_value) in JOB_METRICS {
        let is_counter = name.ends_with("_total");
        text.begin_family(name, if is_counter { "counter" } else { "gauge" }, help);
        for (label, job) in &jobs {
            if let Some(value) = get_value(job) {
                text.add_sample(format_args!("{{{label}}}"), value);
            }
        }
    }
    text.begin_family(
        "attempt_duration_seconds",
        "histogram",
        "The durations of the command's runs.",
    );
    for (label, job) in &jobs {
        text.add_histogram(label, &job.durations);
    }
    text.lines.join("\n")
}

/// The label is `poll_job`, because Prometheus reserves `job` for the scrape target.
fn format_job_label(job: &JobStatus) -> String {
    let name = escape_for_display(&job.name);
    format!(
        "poll_job=\"{}\"",
        name.replace('\\', r"\\").replace('"', "\\\"")
    )
}
