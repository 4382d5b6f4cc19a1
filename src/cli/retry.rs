//! `poll retry`

use super::since::parse_since;
use super::{JobSelection, print_error, print_line, to_usage_error};
use crate::control::StatePaths;
use crate::control::retry::{RetryAction, RetryRequest, SelectedItem};
use crate::model::ItemState;
use anyhow::{Result, anyhow};
use jiff::Timestamp;
use std::ffi::OsString;

const EXAMPLES: &str = "Examples:
  poll retry --all
  poll retry --done report.csv
  poll retry --done --since 2h --job scans --dry-run";

/// Arguments of `poll retry`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Retry {
    /// Items as `poll items` names them
    #[arg(value_name = "NAME", required_unless_present_any = ["all", "done"], conflicts_with = "all")]
    item_names: Vec<OsString>,
    /// Every failed or retrying item
    #[arg(long)]
    all: bool,
    /// Dismiss failed items instead, and the unfinished items of removed jobs
    #[arg(long)]
    dismiss: bool,
    /// Run done items again, each with a new POLL_ID
    #[arg(long, conflicts_with_all = ["all", "dismiss"])]
    done: bool,
    /// With --done: the items that were done within this duration, or since this time
    #[arg(long, value_name = "D|TIME", value_parser = parse_since, requires = "done", conflicts_with_all = ["all", "dismiss"])]
    since: Option<Timestamp>,
    /// List the items, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    jobs: JobSelection,
}

impl Retry {
    /// Changes or lists the items, and returns the exit code.
    pub fn run(self, paths: &StatePaths) -> Result<u8> {
        if self.done && self.item_names.is_empty() && self.since.is_none() {
            return Err(to_usage_error(anyhow!(
                "--done needs item names or --since"
            )));
        }
        let action = match (self.done, self.dismiss) {
            (true, _) => RetryAction::Rerun { since: self.since },
            (_, true) => RetryAction::Dismiss,
            _ => RetryAction::Retry,
        };
        let request = RetryRequest {
            action,
            item_names: &self.item_names,
            job_names: &self.jobs.names,
            is_dry_run: self.dry_run,
        };
        let selection = request.execute(paths)?;
        if self.dry_run {
            list_items(action, &selection.items);
        } else {
            print_line(format_summary(action, &selection.items));
        }
        if selection.missing_count > 0 {
            print_error(format_args!(
                "{} done item(s) cannot run again, because their files no longer exist",
                selection.missing_count
            ));
        }
        Ok(0)
    }
}

fn list_items(action: RetryAction, items: &[SelectedItem]) {
    let label = match action {
        RetryAction::Retry => "retry",
        RetryAction::Dismiss => "dismiss",
        RetryAction::Rerun { .. } => "rerun",
    };
    for SelectedItem { job_name, item, .. } in items {
        print_line(format_args!(
            "[{job_name}] would {label} {}",
            item.format_title()
        ));
    }
    if items.is_empty() {
        print_error("no items");
    }
}

fn format_summary(action: RetryAction, items: &[SelectedItem]) -> String {
    let is_failed = |selected: &&SelectedItem| selected.item.state == ItemState::Failed;
    let failed_count = items.iter().filter(is_failed).count();
    let failed = format!("{failed_count} failed item(s) will be tried again");
    match (action, items.len() - failed_count) {
        (RetryAction::Rerun { .. }, count) => format!("{count} done item(s) will run again"),
        (RetryAction::Dismiss, 0) => format!("{failed_count} failed item(s) dismissed"),
        (RetryAction::Dismiss, count) => format!(
            "{failed_count} failed item(s) dismissed, and {count} unfinished item(s) of removed jobs"
        ),
        (RetryAction::Retry, 0) => failed,
        (RetryAction::Retry, count) if failed_count == 0 => {
            format!("{count} retrying item(s) are due now")
        }
        (RetryAction::Retry, count) => format!("{failed}; {count} retrying item(s) are due now"),
    }
}
