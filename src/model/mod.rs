//! The data types that every layer shares. Nothing here does I/O.

pub mod claim;
mod item;
mod record;
mod run;
pub mod version;

pub use item::{AttemptCounters, CacheEpoch, Input, Item, ItemEvent, ItemState, Seq, StateKind};
pub use record::{
    Changes, Hook, HookItem, HookKind, JobId, JobRecord, JobUpdate, ScanRecord, ScheduleRecord,
    StateChanges,
};
pub use run::{Failure, Outcome, ProcessIdentity, RunHandle, RunId, RunRecord, RunResult};
