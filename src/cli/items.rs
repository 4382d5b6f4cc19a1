//! `poll items`

use super::table::TableWriter;
use super::{Format, JobSelection, load_config_jobs, print_error, to_usage_error};
use crate::config::GlobalArgs;
use crate::control::items::{DisplayState, ItemFilter, ItemQuery, ItemRow};
use crate::ledger::Ledger;
use crate::model::{Item, ItemEvent, ItemState};
use crate::util::clock::truncate_to_seconds;
use crate::util::text::{escape_for_display, format_error_chain};
use anyhow::{Result, bail};
use jiff::Timestamp;
use serde::Serialize;
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ffi::OsString;

/// Arguments of `poll items`.
#[derive(clap::Args)]
pub struct Items {
    /// Show this item's attempts and their output
    name: Option<OsString>,
    /// Only items in this state
    #[arg(long, value_name = "S")]
    state: Option<DisplayState>,
    #[command(flatten)]
    jobs: JobSelection,
    /// A table, or a JSON array
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct OutputRow<'a> {
    job: &'a str,
    name: Cow<'a, str>,
    state: DisplayState,
    attempts: u32,
    reason: Option<&'a str>,
    path: Option<Cow<'a, str>>,
    /// This and the next two are `None` for a directory entry that is not in the ledger.
    id: Option<&'a str>,
    event: Option<ItemEvent>,
    since: Option<Timestamp>,
    changed_at: Option<Timestamp>,
    #[serde(rename = "nextTryAt")]
    retry_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    history: Option<Vec<Attempt>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Attempt {
    started_at: Timestamp,
    milliseconds: u128,
    outcome: String,
    /// The end of the output, escaped.
    output: String,
}

impl Items {
    /// Prints the items, and returns the exit code.
    pub fn run(self, global_args: &GlobalArgs) -> Result<u8> {
        let paths = global_args.resolve_paths().map_err(to_usage_error)?;
        let query = ItemQuery::open(&paths, || load_config_jobs(global_args))?;
        let filter = ItemFilter {
            name: self.name.as_ref(),
            state: self.state,
            job_names: &self.jobs.names,
        };
        let header = format_columns(["JOB", "STATE", "ATTEMPTS", "CHANGED", "NAME", "REASON"]);
        let mut table = TableWriter::new(self.format, header);
        let mut matched_jobs = BTreeSet::new();
        let errors = query.visit_rows(&filter, |row| {
            let mut output = OutputRow::new(&row);
            if self.name.is_some() {
                output.history = Some(load_attempts(&query.ledger, row.item)?);
                matched_jobs.insert(row.job_name.to_owned());
            }
            Ok(table.write_row(&output, |output| output.format_text(&row))?)
        })?;
        match &self.name {
            // With an error, the item may be in the directory that could not be listed.
            Some(name) if table.row_count == 0 && errors.is_empty() => bail!(
                "no item is called '{}'; `poll items` lists them",
                escape_for_display(name)
            ),
            _ => table.finish("no items")?,
        }
        if matched_jobs.len() > 1 && self.jobs.names.is_empty() {
            print_error(format_args!(
                "the name matches items of several jobs ({}); select one with --job",
                Vec::from_iter(matched_jobs).join(", ")
            ));
        }
        for error in &errors {
            print_error(format_error_chain(error));
        }
        Ok(u8::from(!errors.is_empty()))
    }
}

/// Returns the finished attempts of `item`. A batch's output is shown for its first item.
fn load_attempts(ledger: &Ledger, item: Option<&Item>) -> Result<Vec<Attempt>> {
    let Some(item) = item else {
        return Ok(Vec::new());
    };
    let mut attempts = Vec::new();
    for run in ledger.list_item_runs(item.seq)? {
        let Some(result) = run.result else {
            continue;
        };
        let is_first = run.items.first().is_some_and(|(seq, _)| *seq == item.seq);
        attempts.push(Attempt {
            started_at: truncate_to_seconds(run.started_at),
            milliseconds: result.duration.as_millis(),
            outcome: result.reason.to_string(),
            output: if is_first {
                result.output
            } else {
                String::new()
            },
        });
    }
    Ok(attempts)
}

fn format_columns([job, state, attempts, changed_at, name, reason]: [&str; 6]) -> String {
    let mut line =
        format!("{job:<12} {state:<8} {attempts:>8}  {changed_at:<20}  {name:<30} {reason}");
    line.truncate(line.trim_end().len());
    line
}

impl<'a> OutputRow<'a> {
    fn new(row: &'a ItemRow) -> Self {
        let retry_at = match row.item.map(|item| &item.state) {
            Some(ItemState::Retrying { retry_at, .. }) if row.state == DisplayState::Retrying => {
                Some(truncate_to_seconds(*retry_at))
            }
            _ => None,
        };
        Self {
            job: row.job_name,
            name: row.name.to_string_lossy(),
            state: row.state,
            attempts: row.item.map_or(0, |item| item.counters.attempt_count),
            reason: row.reason.as_deref(),
            path: row.path.map(|path| path.to_string_lossy()),
            id: row.item.map(|item| item.id.as_str()),
            event: row.item.map(|item| item.event),
            since: row
                .item
                .map(|item| truncate_to_seconds(item.attempts_started_at)),
            changed_at: row.changed_at.map(truncate_to_seconds),
            retry_at,
            history: None,
        }
    }

    fn format_text(&self, row: &ItemRow) -> String {
        let mut reason = escape_for_display(self.reason.unwrap_or_default());
        if let Some(time) = self.retry_at {
            reason += &format!("; next attempt at {time}");
        }
        let mut text = format_columns([
            self.job,
            self.state.into(),
            &self.attempts.to_string(),
            &self
                .changed_at
                .map_or_else(|| "-".to_owned(), |time| time.to_string()),
            &row.item
                .map_or_else(|| escape_for_display(row.name), Item::format_title),
            &reason,
        ]);
        let Some(history) = &self.history else {
            return text;
        };
        if let Some(path) = row.path {
            text += &format!("\n  path: {}", escape_for_display(path));
        }
        if let Some(id) = self.id {
            text += &format!("\n  id:   {id}");
        }
        for attempt in history {
            let (time, outcome) = (attempt.started_at, escape_for_display(&attempt.outcome));
            text += &format!(
                "\n  attempt at {time}, {}ms: {outcome}",
                attempt.milliseconds
            );
            for line in attempt.output.lines() {
                text += &format!("\n    | {line}");
            }
        }
        text
    }
}
