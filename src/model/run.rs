//! A run: one execution of the command, for one item or a batch.

use super::Seq;
use crate::util::text::escape_for_display;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;
use strum::{EnumString, IntoStaticStr};

/// A run's row in the ledger, from `Ledger::allocate_run_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(pub i64);

/// What the end of a run means for its items.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    /// Exit 0.
    Success,
    /// Exit 75: the item is delayed, and no attempt is used.
    Deferred,
    /// Exit 65: the item fails without further attempts.
    Rejected,
    /// Any other exit status, or a signal. An attempt is used.
    Failure,
    /// `--item-timeout` expired. An attempt is used.
    Timeout,
    /// The run was ended by a stop, or never began. The item is queued again at no cost.
    Interrupted,
    /// The poller died during the run, so its result is unknown.
    Crashed,
}

/// Why something failed or waits. As an error, it keeps `detail` apart from what others may read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// Text that `poll` wrote, such as `exit 1`. Any user may read it.
    pub summary: String,
    /// Escaped text from a command or a listing. Only the poller's user may read it.
    pub detail: Option<String>,
}

impl Failure {
    /// Creates a failure with no private detail.
    pub fn new(summary: impl Into<String>) -> Self {
        Self {
            summary: summary.into(),
            detail: None,
        }
    }

    /// Creates a failure with a private `detail`, which is omitted if it is empty.
    pub fn with_detail(summary: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            summary: summary.into(),
            detail: Some(detail.into()).filter(|detail| !detail.is_empty()),
        }
    }
}

impl From<anyhow::Error> for Failure {
    /// Joins the chain of `error` into one line. The detail of a `Failure` in it stays private.
    fn from(error: anyhow::Error) -> Self {
        let mut summaries = Vec::new();
        let mut detail = None;
        for cause in error.chain() {
            match cause.downcast_ref::<Failure>() {
                Some(failure) => {
                    summaries.push(failure.summary.clone());
                    detail.clone_from(&failure.detail);
                }
                None => summaries.push(cause.to_string()),
            }
        }
        Self {
            summary: escape_for_display(summaries.join(": ")),
            detail,
        }
    }
}

impl fmt::Display for Failure {
    /// Writes the summary and the private detail.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.detail {
            Some(detail) => write!(formatter, "{}: {detail}", self.summary),
            None => formatter.write_str(&self.summary),
        }
    }
}

impl std::error::Error for Failure {}

/// How a run ended.
#[derive(Clone, Debug, PartialEq)]
pub struct RunResult {
    /// What it means for the items.
    pub outcome: Outcome,
    /// Such as `exit 1`. After a failure, the detail is the last line of output, up to 200 bytes.
    pub reason: Failure,
    /// The exit code, if the command exited.
    pub exit_code: Option<i32>,
    /// The time for which the command ran, without any time in a queue.
    pub duration: Duration,
    /// The last 4 KiB of output, escaped.
    pub output: String,
    /// Whether a process of the run may still exist. Its directories are then not reused.
    pub has_survivors: bool,
}

impl RunResult {
    /// Creates the result of a run that has no exit status and no output.
    pub fn new(outcome: Outcome, reason: Failure) -> Self {
        Self {
            outcome,
            reason,
            exit_code: None,
            duration: Duration::ZERO,
            output: String::new(),
            has_survivors: false,
        }
    }
}

/// Identifies a process after its poller has died, and never another process with the same pid.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    /// The pid, which is also the id of the command's session.
    pub pid: i32,
    /// The fingerprint of the boot id.
    pub boot: u64,
    /// Milliseconds after boot at which the process is known to have existed.
    pub alive_at: u64,
}

/// Lets a later poller find a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunHandle {
    /// A process on this host.
    Local(ProcessIdentity),
    /// A Slurm job id.
    Slurm(String),
}

/// A run in the ledger. It is first written before the command starts.
#[derive(Clone, Debug, PartialEq)]
pub struct RunRecord {
    /// The row.
    pub id: RunId,
    /// Each item, with its `POLL_ATTEMPT`.
    pub items: Vec<(Seq, u32)>,
    /// When the run was submitted or, once an executor reports it, when it left a queue.
    pub started_at: Timestamp,
    /// `None` until the executor reports it.
    pub handle: Option<RunHandle>,
    /// Whether a death of the poller is not counted against the items, as during a stop.
    pub is_crash_exempt: bool,
    /// `None` until the run has ended.
    pub result: Option<RunResult>,
}
