//! An item: one unit of work, whatever its source.

use super::claim::ClaimedInput;
use super::version::InPlaceInput;
use super::{Failure, RunId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;
use strum::{EnumDiscriminants, EnumString, IntoStaticStr};

/// An item's sequence number: its position in the queue, and its row in the ledger.
pub type Seq = i64;

/// The value of `POLL_EVENT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ItemEvent {
    /// A new file, line or issue.
    New,
    /// A comment or review on GitHub.
    Comment,
    /// A closed issue or pull request.
    Closed,
    /// A scheduled run with no source.
    Tick,
}

/// Identifies one lifetime of the page cache of a job's filesystems. Writes that were not flushed
/// are intact if the epoch is unchanged, and may be lost otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheEpoch(pub u64);

/// The stored state of an item.
#[derive(Clone, Debug, PartialEq, EnumDiscriminants)]
#[strum_discriminants(
    name(StateKind),
    doc = "An [`ItemState`] without its data.",
    derive(EnumString, IntoStaticStr),
    strum(serialize_all = "lowercase")
)]
pub enum ItemState {
    /// Queued.
    Waiting,
    /// Part of a run whose result is not recorded.
    Running {
        /// The run.
        run: RunId,
    },
    /// Delayed before its next attempt.
    Retrying {
        /// When the delay ends.
        retry_at: Timestamp,
        /// The length of the delay, which bounds the wait if the clock is set back.
        delay: Duration,
    },
    /// The command succeeded, and the item is not finalized yet.
    Succeeded {
        /// The run. The items of one run are finalized together.
        run: RunId,
        /// The epoch of the command's writes, until they are known to be flushed.
        unsynced: Option<CacheEpoch>,
    },
    /// It has no attempt left, and is not finalized yet.
    Failing,
    /// It succeeded and is finalized.
    Done,
    /// It failed, and waits for `poll retry`.
    Failed,
    /// It failed and was dismissed.
    Dismissed,
    /// It will not run, for the item's `reason`.
    Skipped,
}

impl ItemState {
    /// Returns the state without its data.
    pub fn get_kind(&self) -> StateKind {
        self.into()
    }

    /// Returns true if the item is only history.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Done | Self::Dismissed | Self::Skipped)
    }
}

/// Counters since the item last received a new set of attempts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AttemptCounters {
    /// The failed attempts, plus the successful one.
    pub attempt_count: u32,
    /// The runs that ended in a deferral.
    pub deferral_count: u32,
    /// The runs during which the poller died.
    pub crash_count: u32,
}

/// What the command is given.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The item's name. Any JSON payload is in the ledger, and is loaded only for a run.
    Inline {
        /// Whether the ledger has a payload for the item.
        has_payload: bool,
    },
    /// A file or directory that was claimed by a rename.
    Claimed(ClaimedInput),
    /// A file or directory that stays where it is.
    InPlace(InPlaceInput),
}

/// One unit of work.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    /// From `Ledger::allocate_seq`.
    pub seq: Seq,
    /// `POLL_ID`: 24 hex digits, which are opaque.
    pub id: String,
    /// The line, the issue, or the path relative to the job's directory.
    pub name: OsString,
    /// `POLL_EVENT`.
    pub event: ItemEvent,
    /// Items with equal keys run in order, one at a time.
    pub ordering_key: Option<String>,
    /// What the command is given.
    pub input: Input,
    /// The stored state.
    pub state: ItemState,
    /// The attempts used.
    pub counters: AttemptCounters,
    /// Why it is in its state: the last failure, or what a running item waits for.
    pub reason: Option<Failure>,
    /// When this set of attempts began; before that, when the item was found.
    pub attempts_started_at: Timestamp,
    /// `POLL_SCHEDULED_AT`, if a scheduled scan found the item.
    pub scheduled_at: Option<Timestamp>,
    /// The `{out}` of the run that this item leads, until the store publishes or discards it.
    pub output_directory: Option<PathBuf>,
}

impl Item {
    /// Creates a waiting item with a random id.
    pub fn new(seq: Seq, name: impl Into<OsString>, event: ItemEvent, input: Input) -> Self {
        Self {
            seq,
            id: Self::generate_id(),
            name: name.into(),
            event,
            ordering_key: None,
            input,
            state: ItemState::Waiting,
            counters: AttemptCounters::default(),
            reason: None,
            attempts_started_at: Timestamp::now(),
            scheduled_at: None,
            output_directory: None,
        }
    }

    /// Returns a new value for `POLL_ID`.
    pub fn generate_id() -> String {
        use crate::util::generate_random;
        format!("{:016x}{:08x}", generate_random(), generate_random() as u32)
    }

    /// Returns the escaped name, with the event where one name can have several.
    pub fn format_title(&self) -> String {
        let name = crate::util::text::escape_for_display(&self.name);
        match self.event {
            ItemEvent::Comment | ItemEvent::Closed => {
                format!("{name} ({})", <&str>::from(self.event))
            }
            ItemEvent::New | ItemEvent::Tick => name,
        }
    }

    /// Returns the current path of a file or directory.
    pub fn get_path(&self) -> Option<&Path> {
        match &self.input {
            Input::Inline { .. } => None,
            Input::Claimed(input) => input.path.as_deref(),
            Input::InPlace(input) => Some(&input.path),
        }
    }

    /// Returns the value of `{}`: the current path if there is one, and otherwise the name.
    pub fn get_argument(&self) -> &OsStr {
        self.get_path().map_or(&self.name, Path::as_os_str)
    }
}
