//! `poll history`

use super::since::parse_since;
use super::table::TableWriter;
use super::{Format, JobSelection};
use crate::control::selection::select_stored_jobs;
use crate::control::{self, StatePaths};
use crate::ledger::{Ledger, RunEntry};
use crate::model::{Item, Outcome};
use crate::util::clock::truncate_to_seconds;
use crate::util::text::escape_for_display;
use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use std::borrow::Cow;
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  poll history --since 12h
  poll history --job backup --failed --since 2027-01-04 --format json";

/// Arguments of `poll history`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct History {
    #[command(flatten)]
    jobs: JobSelection,
    /// Only attempts that started within this duration, or since this time
    #[arg(long, value_name = "D|TIME", value_parser = parse_since)]
    since: Option<Timestamp>,
    /// Only attempts that failed
    #[arg(long)]
    failed: bool,
    /// A table, or a JSON array
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AttemptRow<'a> {
    job: &'a str,
    name: Cow<'a, str>,
    id: &'a str,
    attempt: u32,
    started_at: Timestamp,
    duration_seconds: Option<f64>,
    outcome: &'static str,
    exit_code: Option<i32>,
    reason: Option<String>,
}

impl History {
    /// Prints one row for each attempt, and returns the exit code.
    pub fn run(self, paths: &StatePaths) -> Result<u8> {
        let ledger = Ledger::open_read_only(&paths.ledger)?;
        let stored_jobs = ledger.list_jobs()?;
        let jobs = select_stored_jobs(&stored_jobs, &self.jobs.names)?;
        let open_outcome = if control::status(paths)?.running {
            "running"
        } else {
            "unknown"
        };
        let header = format_columns("STARTED", "DURATION", "JOB", "ITEM", "OUTCOME");
        let mut table = TableWriter::new(self.format, header);
        let is_selected =
            |job, outcome| jobs.contains_key(&job) && (!self.failed || is_failure(outcome));
        ledger.visit_runs(self.since, is_selected, |run, items| {
            let Some(job) = jobs.get(&run.job) else {
                return Ok(());
            };
            let result = run.result.as_ref();
            for (item, attempt) in items {
                let row = AttemptRow {
                    job: &job.name,
                    name: item.name.to_string_lossy(),
                    id: &item.id,
                    attempt: *attempt,
                    started_at: truncate_to_seconds(run.started_at),
                    duration_seconds: get_duration(run).map(|duration| duration.as_secs_f64()),
                    outcome: result.map_or(open_outcome, |result| result.outcome.into()),
                    exit_code: result.and_then(|result| result.exit_code),
                    reason: result.map(|result| result.reason.to_string()),
                };
                table.write_row(&row, |row| format_row(row, run, item))?;
            }
            Ok(())
        })?;
        table.finish("no attempts")?;
        Ok(0)
    }
}

fn is_failure(outcome: Option<Outcome>) -> bool {
    use Outcome::{Crashed, Failure, Rejected, Timeout};
    matches!(outcome, Some(Failure | Rejected | Timeout | Crashed))
}

/// Returns `None` if the run has not ended, or if nobody observed its end.
fn get_duration(run: &RunEntry) -> Option<Duration> {
    let result = run.result.as_ref()?;
    (result.outcome != Outcome::Crashed).then_some(result.duration)
}

fn format_columns(
    started_at: &str,
    duration: &str,
    job: &str,
    item: &str,
    outcome: &str,
) -> String {
    format!("{started_at:<20} {duration:>9}  {job:<12} {item:<30} {outcome}")
}

fn format_row(row: &AttemptRow, run: &RunEntry, item: &Item) -> String {
    let duration = match get_duration(run) {
        None => "-".to_owned(),
        Some(duration) => match duration.as_secs() {
            ..60 => format!("{:.3}s", duration.as_secs_f64()),
            seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
            seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        },
    };
    let outcome = match &run.result {
        Some(result) if result.outcome != Outcome::Success => {
            format!(
                "{} ({})",
                row.outcome,
                escape_for_display(result.reason.to_string())
            )
        }
        _ => row.outcome.to_owned(),
    };
    let started_at = row.started_at.to_string();
    format_columns(
        &started_at,
        &duration,
        row.job,
        &item.format_title(),
        &outcome,
    )
}
