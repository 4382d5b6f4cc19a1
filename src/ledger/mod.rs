//! The SQLite ledger. A commit survives SIGKILL; a durable one also survives power loss.

mod history;
mod jobs;
mod migrate;
mod open;
mod read;
mod relocate;
mod rows;
mod space;
#[cfg(test)]
mod tests;
mod update;
mod write;

pub use history::{ItemEntry, RunEntry};

use crate::config::JobSpec;
use crate::model::{JobId, RunId, Seq};
use crate::util::lock_mutex;
use crate::util::text::escape_for_display;
use anyhow::{Result, anyhow};
use jiff::Timestamp;
use rusqlite::{Connection, ErrorCode, Params, Row};
use space::Reserve;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};

/// A connection that all threads of a process share. No method holds it for long.
pub struct Ledger {
    connection: Mutex<Connection>,
    path: PathBuf,
    /// `None` if the ledger is read-only.
    reserve: Option<Reserve>,
    is_converted_copy: bool,
    last_seq: AtomicI64,
    last_run_id: AtomicI64,
}

/// A job that the ledger knows.
pub struct StoredJob {
    /// Its row.
    pub id: JobId,
    /// Its name.
    pub name: String,
    /// Its keys, as last started.
    pub spec: JobSpec,
    /// The absolute directory at which its relative paths start.
    pub base_directory: PathBuf,
    /// Whether the last poller's config had it.
    pub is_configured: bool,
}

/// A pending hook's row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HookId(JobId, i64);

impl Ledger {
    /// Returns true if this is a read-only snapshot of a ledger that has an earlier format.
    pub fn is_converted_copy(&self) -> bool {
        self.is_converted_copy
    }

    /// Returns a sequence number that no item has had. Does no I/O.
    pub fn allocate_seq(&self) -> Seq {
        self.last_seq.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Returns an id that is greater than that of every earlier run. Does no I/O.
    pub fn allocate_run_id(&self) -> RunId {
        let now = Timestamp::now().as_microsecond();
        self.last_run_id.fetch_max(now, Ordering::Relaxed);
        RunId(self.last_run_id.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn with_connection<T>(
        &self,
        action: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        action(&lock_mutex(&self.connection)).map_err(|error| describe_error(&self.path, &error))
    }

    fn query_rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        read_row: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.with_connection(|db| query_rows(db, sql, params, read_row))
    }
}

fn query_rows<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    read_row: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    db.prepare_cached(sql)?
        .query_map(params, read_row)?
        .collect()
}

fn execute_cached(db: &Connection, sql: &str, params: impl Params) -> rusqlite::Result<usize> {
    db.prepare_cached(sql)?.execute(params)
}

/// Runs `action` in a transaction. Unlike rusqlite's, it parses `BEGIN` and `COMMIT` only once.
/// The transaction is deferred, which is safe because a ledger has one writer.
fn run_transaction<T>(
    db: &Connection,
    action: impl FnOnce(&Connection) -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    execute_cached(db, "BEGIN", [])?;
    let result = action(db).and_then(|value| execute_cached(db, "COMMIT", []).map(|_| value));
    if result.is_err() && !db.is_autocommit() {
        db.execute_batch("ROLLBACK")?;
    }
    result
}

/// Returns the path of the ledger's companion file with `suffix`, such as `-wal`.
fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn describe_corruption(path: &Path) -> anyhow::Error {
    anyhow!(
        "the ledger {} is corrupt; restore a backup, or move it aside to start with no history",
        escape_for_display(path)
    )
}

fn describe_error(path: &Path, error: &rusqlite::Error) -> anyhow::Error {
    let hint = match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            return describe_corruption(path);
        }
        Some(ErrorCode::SystemIoFailure | ErrorCode::CannotOpen) if is_on_fuse(path) => {
            "the state root is on a FUSE mount that lacks the locks or shared memory maps that \
             SQLite needs; choose a local directory with --state-root"
        }
        _ => "check that its disk is writable and not full",
    };
    anyhow!(
        "cannot use the ledger {}: {error}; {hint}",
        escape_for_display(path)
    )
}

fn is_on_fuse(path: &Path) -> bool {
    const FUSE_SUPER_MAGIC: u32 = 0x6573_5546;
    rustix::fs::statfs(get_state_root(path))
        .is_ok_and(|filesystem| filesystem.f_type as u32 == FUSE_SUPER_MAGIC)
}

/// Returns the directory of the ledger at `path`.
fn get_state_root(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}
