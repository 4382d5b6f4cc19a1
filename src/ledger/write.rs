//! The writes of a running job.

use super::rows::{to_json, write_items, write_run};
use super::{HookId, Ledger, execute_cached};
use crate::model::{Changes, JobId, Seq};
use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, params};

impl Ledger {
    /// Writes `changes` in one transaction. On a full disk it releases reserved space and retries.
    /// After an error the same `changes` may be committed again.
    pub fn commit(&self, job: JobId, changes: &Changes) -> Result<()> {
        self.write_transaction(|db| write_changes(db, job, changes))?;
        if changes.is_durable {
            self.sync_commits()?;
        }
        Ok(())
    }

    /// Moves items, with their runs, to `job`.
    pub fn transfer_items(&self, items: &[Seq], job: JobId) -> Result<()> {
        self.write_transaction(|db| {
            for &seq in items {
                let sql = "UPDATE items SET job = ? WHERE seq = ?";
                execute_cached(db, sql, [job.0, seq])?;
                for run in super::history::find_item_runs(db, seq)? {
                    execute_cached(db, "UPDATE runs SET job = ? WHERE id = ?", [job.0, run.0])?;
                }
            }
            Ok(())
        })
    }

    /// Deletes a hook that has run.
    pub fn delete_hook(&self, HookId(job, id): HookId) -> Result<()> {
        let sql = "DELETE FROM hooks WHERE job = ? AND id = ?";
        self.write_transaction(|db| execute_cached(db, sql, [job.0, id]).map(drop))
    }
}

pub(super) fn write_changes(
    db: &Connection,
    job: JobId,
    changes: &Changes,
) -> rusqlite::Result<()> {
    let now = Timestamp::now();
    write_items(db, job, &changes.items, now)?;
    for (seq, json) in &changes.payloads {
        let sql = "INSERT OR REPLACE INTO payloads VALUES (?, ?)";
        execute_cached(db, sql, params![seq, json])?;
    }
    for run in &changes.runs {
        write_run(db, job, run)?;
    }
    for seq in &changes.deleted_items {
        execute_cached(db, "DELETE FROM items WHERE seq = ?", [seq])?;
    }
    for &seq in &changes.dismissed_items {
        let sql = "UPDATE items SET state = 'dismissed', is_open = 0, changed_at = ?
                   WHERE seq = ? AND job = ? AND state = 'failed'";
        execute_cached(db, sql, [now.as_millisecond(), seq, job.0])?;
    }
    if let Some(seq) = changes.dismiss_before {
        let sql = "UPDATE items SET state = 'dismissed', is_open = 0, changed_at = ?
                   WHERE is_open AND job = ? AND state = 'failed' AND seq < ?";
        execute_cached(db, sql, [now.as_millisecond(), job.0, seq])?;
    }
    for (key, value) in &changes.state {
        match value {
            Some(value) => {
                let sql = "INSERT OR REPLACE INTO state VALUES (?, ?, ?)";
                execute_cached(db, sql, params![job.0, key, value])?
            }
            None => {
                let sql = "DELETE FROM state WHERE job = ? AND key = ?";
                execute_cached(db, sql, params![job.0, key])?
            }
        };
    }
    if let Some(record) = &changes.job_record {
        let sql = "UPDATE job_records SET record = ? WHERE job = ?";
        execute_cached(db, sql, params![to_json(record)?, job.0])?;
    }
    if let Some(record) = &changes.scan_record {
        let sql = "UPDATE job_records SET scan = ? WHERE job = ?";
        execute_cached(db, sql, params![to_json(record)?, job.0])?;
    }
    for hook in &changes.hooks {
        let sql = "INSERT INTO hooks VALUES
                   (?1, coalesce((SELECT max(id) FROM hooks WHERE job = ?1), 0) + 1, ?2)";
        execute_cached(db, sql, params![job.0, to_json(hook)?])?;
    }
    Ok(())
}
