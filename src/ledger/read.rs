//! The queries of a running job. Long results are read in pages, so that no caller holds the
//! connection for long.

use super::rows::{JOB_COLUMN, read_item, read_json, select_items, to_timestamp};
use super::{HookId, Ledger, query_rows, run_transaction};
use crate::model::{Hook, Item, JobId, JobRecord, RunId, RunRecord, ScanRecord, Seq, StateKind};
use anyhow::Result;
use jiff::Timestamp;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, params};

/// The number of rows that one query of a paged read returns.
pub(super) const PAGE_ROWS: usize = 1024;

impl Ledger {
    /// Returns the job's stored records, or new ones.
    pub fn get_records(&self, job: JobId) -> Result<(JobRecord, ScanRecord)> {
        self.with_connection(|db| read_records(db, job))
    }

    /// Returns up to `limit` items in the open state `kind` with `seq > after`, oldest first.
    pub fn load_items(
        &self,
        job: JobId,
        kind: StateKind,
        after: Seq,
        limit: usize,
    ) -> Result<Vec<Item>> {
        let sql = select_items!(
            "INDEXED BY open_items WHERE is_open AND job = ? AND state = ? AND seq > ? ORDER BY seq"
        );
        self.load_first_items(sql, params![job.0, <&str>::from(kind), after], limit)
    }

    /// Returns the newest `limit` waiting items, newest first.
    pub fn load_newest_waiting(&self, job: JobId, limit: usize) -> Result<Vec<Item>> {
        let sql =
            select_items!("WHERE is_open AND job = ? AND state = 'waiting' ORDER BY seq DESC");
        self.load_first_items(sql, [job.0], limit)
    }

    /// Applies `limit` while stepping: SQLite recompiles a statement whose `LIMIT` is rebound.
    fn load_first_items(
        &self,
        sql: &str,
        params: impl rusqlite::Params,
        limit: usize,
    ) -> Result<Vec<Item>> {
        self.with_connection(|db| {
            db.prepare_cached(sql)?
                .query_map(params, read_item)?
                .take(limit)
                .collect()
        })
    }

    /// Calls `visit` for each item in the open state `kind`, oldest first, a page at a time.
    pub fn visit_items(
        &self,
        job: JobId,
        kind: StateKind,
        mut visit: impl FnMut(Item),
    ) -> Result<()> {
        let mut after = 0;
        loop {
            let page = self.load_items(job, kind, after, PAGE_ROWS)?;
            let is_last_page = page.len() < PAGE_ROWS;
            for item in page {
                after = item.seq;
                visit(item);
            }
            if is_last_page {
                return Ok(());
            }
        }
    }

    /// Counts the items in the open state `kind`.
    pub fn count_items(&self, job: JobId, kind: StateKind) -> Result<usize> {
        let sql = "SELECT count(*) FROM items WHERE is_open AND job = ? AND state = ?";
        self.count_rows(sql, params![job.0, <&str>::from(kind)])
    }

    fn count_rows(&self, sql: &str, params: impl rusqlite::Params) -> Result<usize> {
        let counts = self.query_rows(sql, params, |row| row.get::<_, u32>(0))?;
        Ok(counts.into_iter().sum::<u32>() as usize)
    }

    /// Returns every item of any job that is neither closed nor `Failed` and has a claimed input.
    pub fn list_claimed_items(&self) -> Result<Vec<(JobId, Item)>> {
        let sql = select_items!(
            "INDEXED BY open_items
             WHERE is_open AND job IN (SELECT id FROM jobs WHERE source = 'dir')
             AND state IN ('waiting', 'running', 'retrying', 'succeeded', 'failing')
             AND input_kind = 'claimed' ORDER BY seq"
        );
        self.query_rows(sql, [], |row| {
            Ok((JobId(row.get(JOB_COLUMN)?), read_item(row)?))
        })
    }

    /// Returns an item's JSON payload.
    pub fn get_payload(&self, item: Seq) -> Result<Option<String>> {
        let sql = "SELECT json FROM payloads WHERE item = ?";
        Ok(self.query_rows(sql, [item], |row| row.get(0))?.pop())
    }

    /// Returns a run that has no result yet.
    pub fn get_open_run(&self, run: RunId) -> Result<Option<RunRecord>> {
        let sql = "SELECT items, started_at, handle, is_crash_exempt FROM runs
                   WHERE id = ? AND outcome IS NULL";
        let mut runs = self.query_rows(sql, [run.0], |row| {
            Ok(RunRecord {
                id: run,
                items: read_json(row, 0)?,
                started_at: to_timestamp(row.get(1)?),
                handle: match row.get_ref(2)? {
                    ValueRef::Null => None,
                    _ => Some(read_json(row, 2)?),
                },
                is_crash_exempt: row.get(3)?,
                result: None,
            })
        })?;
        Ok(runs.pop())
    }

    /// Returns the value of each key. Sorted keys are found fastest.
    pub fn get_state(&self, job: JobId, keys: &[&[u8]]) -> Result<Vec<Option<String>>> {
        let mut values = Vec::with_capacity(keys.len());
        for chunk in keys.chunks(PAGE_ROWS) {
            let read_chunk = |db: &Connection| {
                let mut select =
                    db.prepare_cached("SELECT value FROM state WHERE job = ? AND key = ?")?;
                for key in chunk {
                    let value = select.query_row(params![job.0, key], |row| row.get(0));
                    values.push(value.optional()?);
                }
                Ok(())
            };
            self.with_connection(|db| run_transaction(db, read_chunk))?;
        }
        Ok(values)
    }

    /// Calls `visit` for each key that starts with `prefix`, in order, a page at a time.
    pub fn scan_state_prefix(
        &self,
        job: JobId,
        prefix: &[u8],
        mut visit: impl FnMut(Vec<u8>, String),
    ) -> Result<()> {
        let sql = "SELECT key, value FROM state WHERE job = ? AND key >= ? ORDER BY key";
        let mut first_key = prefix.to_vec();
        loop {
            let page: Vec<(Vec<u8>, String)> = self.with_connection(|db| {
                db.prepare_cached(sql)?
                    .query_map(params![job.0, first_key], |row| row.try_into())?
                    .take_while(|entry: &rusqlite::Result<(Vec<u8>, String)>| {
                        !matches!(entry, Ok((key, _)) if !key.starts_with(prefix))
                    })
                    .take(PAGE_ROWS)
                    .collect()
            })?;
            let next_key = page
                .get(PAGE_ROWS - 1)
                .map(|(key, _)| [key, &[0][..]].concat());
            for (key, value) in page {
                visit(key, value);
            }
            match next_key {
                Some(key) => first_key = key,
                None => return Ok(()),
            }
        }
    }

    /// Returns the job's oldest pending hook.
    pub fn get_next_hook(&self, job: JobId) -> Result<Option<(HookId, Hook)>> {
        let sql = "SELECT id, hook FROM hooks WHERE job = ? ORDER BY id LIMIT 1";
        let mut hooks = self.query_rows(sql, [job.0], |row| {
            Ok((HookId(job, row.get(0)?), read_json(row, 1)?))
        })?;
        Ok(hooks.pop())
    }

    /// Counts the job's pending hooks.
    pub fn count_hooks(&self, job: JobId) -> Result<usize> {
        self.count_rows("SELECT count(*) FROM hooks WHERE job = ?", [job.0])
    }
}

/// Returns the records of a job that starts for the first time.
pub(super) fn create_records() -> (JobRecord, ScanRecord) {
    let record = JobRecord {
        idle_since: Timestamp::now(),
        ..JobRecord::default()
    };
    (record, ScanRecord::default())
}

pub(super) fn read_records(
    db: &Connection,
    job: JobId,
) -> rusqlite::Result<(JobRecord, ScanRecord)> {
    let sql = "SELECT record, scan FROM job_records WHERE job = ?";
    let mut records = query_rows(db, sql, [job.0], |row| {
        Ok((read_json(row, 0)?, read_json(row, 1)?))
    })?;
    Ok(records.pop().unwrap_or_else(create_records))
}
