//! The changes that subcommands request.

use super::read::read_records;
use super::rows::{read_item, select_items};
use super::write::write_changes;
use super::{Ledger, execute_cached, query_rows};
use crate::model::claim::MOUNT_KEY_PREFIX;
use crate::model::{Changes, Input, Item, JobId, JobUpdate, Seq};
use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, params};

/// Bounds the time for which one update holds the connection.
const MAX_TRANSACTION_ITEMS: usize = 2000;

impl Ledger {
    /// Applies a subcommand's request. Items in any other state than it expects are left alone.
    pub fn apply_update(&self, job: JobId, update: &JobUpdate) -> Result<()> {
        match update {
            JobUpdate::Retry(items) => self.update_items(items, |db, seq| retry_item(db, job, seq)),
            JobUpdate::Rerun(items) => {
                self.update_items(items, |db, seq| self.rerun_item(db, job, seq))
            }
            JobUpdate::Dismiss(items) => {
                self.update_items(items, |db, seq| dismiss_item(db, job, seq))
            }
            JobUpdate::Pause => self.write_transaction(|db| set_paused(db, job, true)),
            JobUpdate::Resume => self.write_transaction(|db| resume_job(db, job)),
        }?;
        self.sync_commits()
    }

    fn update_items(
        &self,
        items: &[Seq],
        update_item: impl Fn(&Connection, Seq) -> rusqlite::Result<()>,
    ) -> Result<()> {
        for chunk in items.chunks(MAX_TRANSACTION_ITEMS) {
            self.write_transaction(|db| chunk.iter().try_for_each(|&seq| update_item(db, seq)))?;
        }
        Ok(())
    }

    fn rerun_item(&self, db: &Connection, job: JobId, seq: Seq) -> rusqlite::Result<()> {
        let sql = select_items!("WHERE seq = ? AND job = ? AND state = 'done'");
        let Some(done) = query_rows(db, sql, [seq, job.0], read_item)?.pop() else {
            return Ok(());
        };
        let input = match done.input {
            Input::Claimed(input) => match input.to_rerun_input() {
                Some(input) => Input::Claimed(input),
                None => return Ok(()),
            },
            other => other,
        };
        let item = Item {
            ordering_key: done.ordering_key,
            scheduled_at: done.scheduled_at,
            ..Item::new(self.allocate_seq(), done.name, done.event, input)
        };
        let sql = "INSERT INTO payloads SELECT ?, json FROM payloads WHERE item = ?";
        execute_cached(db, sql, [item.seq, seq])?;
        super::rows::write_items(db, job, &[item], Timestamp::now())
    }
}

fn retry_item(db: &Connection, job: JobId, seq: Seq) -> rusqlite::Result<()> {
    let params = [Timestamp::now().as_millisecond(), seq, job.0];
    let sql = "UPDATE items SET state = 'waiting', changed_at = ?1, started_at = ?1,
                   attempt_count = 0, deferral_count = 0, crash_count = 0, reason = NULL,
                   reason_detail = NULL
               WHERE seq = ?2 AND job = ?3 AND state = 'failed'";
    if execute_cached(db, sql, params)? == 0 {
        let sql = "UPDATE items SET changed_at = ?1, retry_at = ?1, state_data = 0
                   WHERE seq = ?2 AND job = ?3 AND state = 'retrying'";
        execute_cached(db, sql, params)?;
    }
    Ok(())
}

/// Dismisses a failed item, or skips a queued one that has no claim and whose job was removed.
fn dismiss_item(db: &Connection, job: JobId, seq: Seq) -> rusqlite::Result<()> {
    let sql = "UPDATE items SET state = 'skipped', is_open = 0, changed_at = ?1, retry_at = NULL,
                   state_data = NULL, reason = 'dismissed after its job was removed',
                   reason_detail = NULL
               WHERE seq = ?2 AND job = ?3 AND state IN ('waiting', 'retrying')
               AND input_kind != 'claimed' AND (SELECT position IS NULL FROM jobs WHERE id = ?3)";
    execute_cached(db, sql, [Timestamp::now().as_millisecond(), seq, job.0])?;
    let changes = Changes {
        dismissed_items: vec![seq],
        ..Changes::default()
    };
    write_changes(db, job, &changes)
}

fn resume_job(db: &Connection, job: JobId) -> rusqlite::Result<()> {
    // The store remembers the mounts again when it finds no key.
    let sql = "DELETE FROM state WHERE job = ?1 AND key >= ?2 AND substr(key, 1, length(?2)) = ?2";
    execute_cached(db, sql, params![job.0, MOUNT_KEY_PREFIX])?;
    set_paused(db, job, false)
}

fn set_paused(db: &Connection, job: JobId, is_paused: bool) -> rusqlite::Result<()> {
    let (mut record, _) = read_records(db, job)?;
    record.is_paused = is_paused;
    let changes = Changes {
        job_record: Some(record),
        ..Changes::default()
    };
    write_changes(db, job, &changes)
}
