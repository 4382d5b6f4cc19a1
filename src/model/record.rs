//! What a job stores besides its items and runs, and the unit in which all of it is committed.

use super::{Item, ItemEvent, ProcessIdentity, RunRecord, Seq};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;

/// A job's row in the ledger. One name has a separate row, and history, for each source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobId(pub i64);

/// Changes to a job's key-value state, which sources and stores use. `None` deletes the key.
pub type StateChanges = BTreeMap<Vec<u8>, Option<String>>;

/// The job-level state that the job's state machine stores.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobRecord {
    /// The last success, or else the job's first start.
    pub idle_since: Timestamp,
    /// The last success.
    pub last_done_at: Option<Timestamp>,
    /// The last start of a run, for a job with `--rate-limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_start_at: Option<Timestamp>,
    /// Set by `poll pause`.
    pub is_paused: bool,
    /// Whether `--on-failure` has been queued for the current idle period.
    pub has_idle_alert: bool,
    /// Whether `--on-failure` has been queued for the current outage.
    pub has_outage_alert: bool,
    /// Processes that may still exist and that no run's handle names, such as workers.
    pub workers: Vec<ProcessIdentity>,
}

/// The state of a job's scans. It is committed together with the items of a scan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScanRecord {
    /// Whether any scan has succeeded.
    pub has_scanned: bool,
    /// Whether a scheduled scan found candidates that exist only in memory, so that the job's
    /// successor must repeat it.
    pub is_scan_pending: bool,
    /// Present for a job whose scans must not be brought forward by a restart.
    pub schedule: Option<ScheduleRecord>,
}

/// What a schedule needs to continue after a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduleRecord {
    /// The last scan, or else when the schedule took effect.
    pub last_scan_at: Timestamp,
    /// Identifies the schedule, and for `@reboot` the boot, that `last_scan_at` belongs to.
    /// `None` matches the stored job's schedule.
    #[serde(default)]
    pub key: Option<String>,
}

/// Which script a hook runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HookKind {
    /// `--on-failure`.
    Failure,
    /// `--on-success`.
    Success,
}

/// A pending run of a hook. It is committed with its cause, and deleted after it has run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    /// The script.
    pub kind: HookKind,
    /// `POLL_ERROR`.
    pub error: Option<String>,
    /// `None` if the hook is about the job.
    pub item: Option<HookItem>,
}

/// What a hook is told about its item.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HookItem {
    /// `POLL_ID`.
    pub id: String,
    /// The item's name.
    pub name: OsString,
    /// `$1` and `POLL_ITEM`.
    pub argument: OsString,
    /// `POLL_EVENT`.
    pub event: ItemEvent,
    /// `POLL_ATTEMPT`.
    pub attempt: u32,
    /// `POLL_SCHEDULED_AT`.
    pub scheduled_at: Option<Timestamp>,
}

/// What one job writes in one transaction.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Inserted or updated, by `seq`.
    pub items: Vec<Item>,
    /// The JSON payloads of new items.
    pub payloads: Vec<(Seq, String)>,
    /// Inserted or updated, by `id`.
    pub runs: Vec<RunRecord>,
    /// Items to delete, if they are stored: claims that were put back before any run.
    pub deleted_items: Vec<Seq>,
    /// Items to dismiss, if they are `Failed`.
    pub dismissed_items: Vec<Seq>,
    /// Dismisses every `Failed` item with a lower sequence number.
    pub dismiss_before: Option<Seq>,
    /// The key-value state.
    pub state: StateChanges,
    /// Replaces the stored record.
    pub job_record: Option<JobRecord>,
    /// Replaces the stored record.
    pub scan_record: Option<ScanRecord>,
    /// Appended to the job's pending hooks.
    pub hooks: Vec<Hook>,
    /// Whether the commit must survive a power loss, and not only a crash.
    pub is_durable: bool,
}

/// A change that a subcommand requests. `Ledger::apply_update` applies it, in the running poller
/// or, if there is none, in the subcommand while it holds the lock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobUpdate {
    /// Gives `Failed` items a new set of attempts, and ends the delay of `Retrying` ones.
    Retry(Vec<Seq>),
    /// Dismisses `Failed` items.
    Dismiss(Vec<Seq>),
    /// Queues a new item, with a new id, for each of these `Done` items.
    Rerun(Vec<Seq>),
    /// Sets `JobRecord::is_paused`.
    Pause,
    /// Clears `JobRecord::is_paused`, and accepts the job's mounts as they are.
    Resume,
}
