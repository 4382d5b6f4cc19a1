//! Creating, validating and opening the ledger's file.

use super::space::Reserve;
use super::{Ledger, append_suffix, describe_corruption, describe_error, migrate, run_transaction};
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, bail, ensure};
use rusqlite::{Connection, OpenFlags, config::DbConfig};
use rustix::fs::Access;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;

const FORMAT: i32 = 2;
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"poll");
/// A commit writes each page that it changed, so small pages make it cheap.
const PAGE_BYTES: u64 = 1024;
/// A start verifies a ledger up to this size. Damage to a larger one is found when it is read.
const MAX_VERIFIED_BYTES: u64 = 256 << 10;

impl Ledger {
    /// Opens the ledger for writing, creating or migrating it. The caller holds the poller's lock.
    pub fn create(path: &Path) -> Result<Self> {
        let describe = |error| describe_error(path, &error);
        let size = get_file_size(path)?;
        if size.is_none() {
            create_file(path)?;
        }
        let (mut db, format) = connect_to_file(path)?;
        if size.is_some_and(|size| size <= MAX_VERIFIED_BYTES) {
            let verdict: String = db
                .pragma_query_value(None, "quick_check", |row| row.get(0))
                .map_err(describe)?;
            ensure!(verdict == "ok", describe_corruption(path));
        }
        let reserve = Reserve::create(path);
        configure_writer(&mut db, reserve.get_max_wal_bytes()).map_err(describe)?;
        if format < FORMAT {
            migrate::migrate_in_place(&db, path).map_err(describe)?;
        }
        Self::from_connection(db, path, Some(reserve))
    }

    /// Opens the ledger without changing it, also beside a running poller of an earlier release.
    /// If there is none, returns an empty one in memory.
    pub fn open_read_only(path: &Path) -> Result<Self> {
        let describe = |error| describe_error(path, &error);
        let mut is_converted_copy = false;
        let db = if get_file_size(path)?.is_none() {
            let db = Connection::open_in_memory().map_err(describe)?;
            create_schema(&db).map_err(describe)?;
            db
        } else {
            match connect_to_file(path)? {
                (db, FORMAT) => db,
                (old_db, _) => {
                    is_converted_copy = true;
                    migrate::migrate_to_copy(&old_db, path).map_err(describe)?
                }
            }
        };
        db.execute_batch("PRAGMA query_only = 1")
            .map_err(describe)?;
        Ok(Self {
            is_converted_copy,
            ..Self::from_connection(db, path, None)?
        })
    }

    fn from_connection(db: Connection, path: &Path, reserve: Option<Reserve>) -> Result<Self> {
        db.set_prepared_statement_cache_capacity(32);
        let sql = "SELECT max(last_seq, coalesce((SELECT max(seq) FROM items), 0)),
                   coalesce((SELECT max(id) FROM runs), 0) FROM counters";
        let (last_seq, last_run_id): (i64, i64) = db
            .query_row(sql, [], |row| row.try_into())
            .map_err(|error| describe_error(path, &error))?;
        Ok(Self {
            connection: Mutex::new(db),
            path: path.to_owned(),
            reserve,
            is_converted_copy: false,
            last_seq: last_seq.into(),
            last_run_id: last_run_id.into(),
        })
    }
}

/// Creates the tables, and marks the database as a ledger of the current format.
pub(super) fn create_schema(db: &Connection) -> rusqlite::Result<()> {
    db.execute_batch(include_str!("schema.sql"))?;
    db.pragma_update(None, "user_version", FORMAT)?;
    db.pragma_update(None, "application_id", APPLICATION_ID)
}

/// Returns `None` if there is no ledger, and refuses an empty one. Does not open the file: closing
/// it would release the POSIX locks of this process's other connections.
fn get_file_size(path: &Path) -> Result<Option<u64>> {
    let access = rustix::fs::access(path, Access::READ_OK).map_err(io::Error::from);
    let size = match access.and_then(|()| path.metadata()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other
            .with_path_context("open the ledger", path, "run this as the poller's user")?
            .len(),
    };
    ensure!(
        size > 0,
        "the ledger {} is empty, so what has already run is unknown; restore a backup, or move it \
         aside to start with no history",
        escape_for_display(path)
    );
    Ok(Some(size))
}

/// Builds the ledger under another name, so that a kill never leaves an incomplete one.
fn create_file(path: &Path) -> Result<()> {
    const HINT: &str = "check that its disk is writable and not full";
    // SQLite would apply the WAL of a ledger that was moved aside to the new one.
    for suffix in ["-wal", "-shm", "-new"] {
        let _ = std::fs::remove_file(append_suffix(path, suffix));
    }
    let new_path = append_suffix(path, "-new");
    // SQLite gives its other files the mode of this one.
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&new_path)
        .with_path_context("create the ledger", path, HINT)?;
    let write_schema = || {
        let db = Connection::open(&new_path)?;
        db.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF"
        ))?;
        run_transaction(&db, create_schema)?;
        db.execute_batch("PRAGMA journal_mode = WAL")
    };
    write_schema().map_err(|error| describe_error(path, &error))?;
    file.sync_data()
        .and_then(|()| std::fs::rename(&new_path, path))
        .with_path_context("create the ledger", path, HINT)
}

/// Opens an existing ledger, and returns its format.
fn connect_to_file(path: &Path) -> Result<(Connection, i32)> {
    let connect = || {
        let has_wal = append_suffix(path, "-wal").exists();
        // A read-only connection could not remove the WAL and the index that it creates.
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let db = Connection::open_with_flags(path, flags)?;
        // Closing must not merge a crashed poller's WAL into a file that is only read, or refused.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_wal)?;
        let get_pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        let header = (get_pragma("user_version")?, get_pragma("application_id")?);
        Ok((db, header))
    };
    match connect().map_err(|error| describe_error(path, &error))? {
        (db, (format @ 1..=FORMAT, APPLICATION_ID)) => Ok((db, format)),
        (_, (format, _)) if format > FORMAT => bail!(
            "the ledger {} has format {format}, newer than this poll's {FORMAT}; upgrade poll, or \
             choose another --state-root",
            escape_for_display(path)
        ),
        _ => bail!(
            "{} is not a poll ledger; move it aside, or choose another --state-root",
            escape_for_display(path)
        ),
    }
}

fn configure_writer(db: &mut Connection, max_wal_bytes: u64) -> rusqlite::Result<()> {
    const FRAME_HEADER_BYTES: u64 = 24;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    // The margin keeps the last commit before a checkpoint below the limit, which avoids a
    // truncation and new blocks in every round.
    let page_count = max_wal_bytes / (PAGE_BYTES + FRAME_HEADER_BYTES) * 15 / 16;
    db.execute_batch(&format!(
        "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = {page_count};
         PRAGMA journal_size_limit = {max_wal_bytes}"
    ))
}
