//! Finished items and runs: the queries of subcommands, and expiry.

use super::read::PAGE_ROWS;
use super::rows::{
    CHANGED_AT_COLUMN, JOB_COLUMN, read_enum, read_item, read_json, select_items, to_timestamp,
};
use super::{Ledger, execute_cached, query_rows};
use crate::model::{Failure, Item, ItemState, JobId, Outcome, RunId, RunResult, Seq};
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, Row, params};
use std::time::Duration;

const RETENTION: SignedDuration = SignedDuration::from_hours(30 * 24);
/// `items NAME` shows this many attempts, which a failed item keeps until it is closed.
const MAX_ITEM_RUNS: usize = 20;
/// The delay between allocation and start above which a run is in the index `late_runs`.
const LATE_START_MILLISECONDS: i64 = 60_000;

/// A stored item.
pub struct ItemEntry {
    /// Its job.
    pub job: JobId,
    /// The item.
    pub item: Item,
    /// When it was last written.
    pub changed_at: Timestamp,
}

/// A stored run.
pub struct RunEntry {
    /// Its job.
    pub job: JobId,
    /// When it started.
    pub started_at: Timestamp,
    /// Each item, with its `POLL_ATTEMPT`.
    pub items: Vec<(Seq, u32)>,
    /// `None` until the run has ended.
    pub result: Option<RunResult>,
}

impl Ledger {
    /// Calls `visit` for every item of every job, oldest first, a page at a time.
    pub fn visit_all_items(&self, mut visit: impl FnMut(ItemEntry) -> Result<()>) -> Result<()> {
        let sql = select_items!("WHERE seq > ? ORDER BY seq LIMIT 1024");
        let mut after = 0;
        loop {
            let page = self.query_rows(sql, [after], read_item_entry)?;
            if page.is_empty() {
                return Ok(());
            }
            for entry in page {
                after = entry.item.seq;
                visit(entry)?;
            }
        }
    }

    /// Calls `visit` for each `Done` item of `job` with the time of its completion, oldest first.
    pub fn visit_done_items(
        &self,
        job: JobId,
        mut visit: impl FnMut(Item, Timestamp),
    ) -> Result<()> {
        self.visit_all_items(|entry| {
            if entry.job == job && entry.item.state == ItemState::Done {
                visit(entry.item, entry.changed_at);
            }
            Ok(())
        })
    }

    /// Returns the latest runs of an item, oldest first.
    pub fn list_item_runs(&self, item: Seq) -> Result<Vec<RunEntry>> {
        self.with_connection(|db| {
            let mut runs = Vec::new();
            for run in find_item_runs(db, item)?.into_iter().rev() {
                runs.extend(load_run(db, run)?);
            }
            Ok(runs)
        })
    }

    /// Calls `visit` for each run that started at or after `since` and that `is_selected` accepts,
    /// in the order of their starts, with those of its items that are stored and their attempts.
    pub fn visit_runs(
        &self,
        since: Option<Timestamp>,
        is_selected: impl Fn(JobId, Option<Outcome>) -> bool,
        mut visit: impl FnMut(&RunEntry, &[(Item, u32)]) -> Result<()>,
    ) -> Result<()> {
        let since = since.unwrap_or(Timestamp::UNIX_EPOCH).as_millisecond();
        let first_id = (since - LATE_START_MILLISECONDS) * 1000;
        let sql = "SELECT started_at, id, job, outcome FROM runs NOT INDEXED
                   WHERE id >= ?1 AND started_at >= ?2
                   UNION ALL SELECT started_at, id, job, outcome FROM runs INDEXED BY late_runs
                   WHERE started_at > id / 1000 + 60000 AND started_at >= ?2 AND id < ?1";
        let mut starts: Vec<(i64, i64)> = Vec::new();
        self.with_connection(|db| {
            let mut select = db.prepare(sql)?;
            let mut rows = select.query([first_id, since])?;
            while let Some(row) = rows.next()? {
                if is_selected(JobId(row.get(2)?), read_outcome(row, 3)?) {
                    starts.push((row.get(0)?, row.get(1)?));
                }
            }
            Ok(())
        })?;
        starts.sort_unstable();
        // No transaction is open during `visit`: a slow reader would keep the WAL from being reused.
        for chunk in starts.chunks(PAGE_ROWS / 8) {
            let load_page = |db: &Connection| {
                let mut page = Vec::new();
                for &(_, id) in chunk {
                    if let Some(run) = load_run(db, RunId(id))? {
                        page.push((load_run_items(db, &run)?, run));
                    }
                }
                Ok(page)
            };
            for (items, run) in self.with_connection(|db| super::run_transaction(db, load_page))? {
                visit(&run, &items)?;
            }
        }
        Ok(())
    }

    /// Deletes expired history in short transactions, until none is left or `is_cancelled`.
    pub fn prune_history(&self, is_cancelled: impl Fn() -> bool) -> Result<()> {
        self.prune_before(Timestamp::now() - RETENTION, is_cancelled)
    }

    /// Deletes the runs that started, and the items that were closed, before `cutoff`.
    pub(super) fn prune_before(
        &self,
        cutoff: Timestamp,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<()> {
        for prune_page in [prune_runs, prune_items] {
            let mut next = Some(0);
            while let Some(after) = next
                && !is_cancelled()
            {
                next =
                    self.write_transaction(|db| prune_page(db, after, cutoff.as_millisecond()))?;
                // The mutex is not fair, so a job's commit needs this to get it.
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

fn read_item_entry(row: &Row) -> rusqlite::Result<ItemEntry> {
    Ok(ItemEntry {
        job: JobId(row.get(JOB_COLUMN)?),
        item: read_item(row)?,
        changed_at: to_timestamp(row.get(CHANGED_AT_COLUMN)?),
    })
}

fn read_outcome(row: &Row, column: usize) -> rusqlite::Result<Option<Outcome>> {
    match row.get_ref(column)? {
        ValueRef::Null => Ok(None),
        _ => read_enum(row, column).map(Some),
    }
}

fn load_run(db: &Connection, run: RunId) -> rusqlite::Result<Option<RunEntry>> {
    let sql = "SELECT job, started_at, items, outcome, summary, exit_code, microseconds, output,
               detail FROM runs WHERE id = ?";
    let read_run = |row: &Row| {
        let result = match read_outcome(row, 3)? {
            Some(outcome) => Some(RunResult {
                exit_code: row.get(5)?,
                duration: Duration::from_micros(row.get::<_, i64>(6)?.cast_unsigned()),
                output: row.get(7)?,
                ..RunResult::new(
                    outcome,
                    Failure {
                        summary: row.get(4)?,
                        detail: row.get(8)?,
                    },
                )
            }),
            None => None,
        };
        Ok(RunEntry {
            job: JobId(row.get(0)?),
            started_at: to_timestamp(row.get(1)?),
            items: read_json(row, 2)?,
            result,
        })
    };
    Ok(query_rows(db, sql, [run.0], read_run)?.pop())
}

fn load_run_items(db: &Connection, run: &RunEntry) -> rusqlite::Result<Vec<(Item, u32)>> {
    let mut select = db.prepare_cached(select_items!("WHERE seq = ?"))?;
    let mut items = Vec::new();
    for &(seq, attempt) in &run.items {
        let item = select.query_row([seq], read_item).optional()?;
        items.extend(item.map(|item| (item, attempt)));
    }
    Ok(items)
}

/// Returns the latest `MAX_ITEM_RUNS` runs of `item`, newest first. Items have no index of their
/// runs, which would cost a page per commit; this reads the runs between their first and last.
pub(super) fn find_item_runs(db: &Connection, item: Seq) -> rusqlite::Result<Vec<RunId>> {
    let sql = "SELECT runs.id FROM items AS item CROSS JOIN runs
               WHERE item.seq = ? AND runs.id BETWEEN item.first_run AND item.last_run
               AND instr(runs.items, ?) ORDER BY runs.id DESC";
    db.prepare_cached(sql)?
        .query_map(params![item, format!("[{item},")], |row| {
            row.get(0).map(RunId)
        })?
        .take(MAX_ITEM_RUNS)
        .collect()
}

/// Deletes the expired runs of the page after the id `after`. Returns the page's last id, or `None`
/// if no later run can have expired. Unfinished runs and those of failed items stay.
fn prune_runs(db: &Connection, after: i64, cutoff: i64) -> rusqlite::Result<Option<i64>> {
    let sql = "SELECT id, started_at, outcome IS NOT NULL, items FROM runs
               WHERE id > ? ORDER BY id LIMIT 256";
    let page: Vec<(i64, i64, bool, _)> = query_rows(db, sql, [after], |row| {
        let items: Vec<(Seq, u32)> = read_json(row, 3)?;
        Ok((row.get(0)?, row.get(1)?, row.get(2)?, items))
    })?;
    let mut select_state = db.prepare_cached("SELECT state FROM items WHERE seq = ?")?;
    let mut has_old_run = false;
    for (id, started_at, has_ended, items) in &page {
        if *started_at >= cutoff {
            continue;
        }
        has_old_run = true;
        let mut is_needed = false;
        for (seq, _) in items {
            let state: Option<String> =
                select_state.query_row([seq], |row| row.get(0)).optional()?;
            is_needed |= match state.as_deref() {
                Some("failed") => true,
                Some("running") => !has_ended,
                _ => false,
            };
        }
        if !is_needed {
            execute_cached(db, "DELETE FROM runs WHERE id = ?", [id])?;
        }
    }
    match page.last() {
        Some((id, ..)) if has_old_run || id / 1000 < cutoff => Ok(Some(*id)),
        _ => Ok(None),
    }
}

/// Deletes the expired items of the page after the sequence number `after`. Returns the page's last
/// one, or `None` if no later item can have expired.
fn prune_items(db: &Connection, after: Seq, cutoff: i64) -> rusqlite::Result<Option<Seq>> {
    let sql = "SELECT seq, NOT is_open AND changed_at < ?2,
                   min(started_at, changed_at, coalesce(first_run / 1000, changed_at)) < ?2
               FROM items WHERE seq > ?1 ORDER BY seq LIMIT 256";
    let page: Vec<(Seq, bool, bool)> = query_rows(db, sql, [after, cutoff], |row| row.try_into())?;
    for (seq, ..) in page.iter().filter(|(_, is_expired, _)| *is_expired) {
        execute_cached(db, "UPDATE counters SET last_seq = max(last_seq, ?)", [seq])?;
        execute_cached(db, "DELETE FROM items WHERE seq = ?", [seq])?;
        execute_cached(db, "DELETE FROM payloads WHERE item = ?", [seq])?;
    }
    // Later items were found later, so a page without an old item is the last that matters.
    match page.last() {
        Some((seq, ..)) if page.iter().any(|(.., is_old)| *is_old) => Ok(Some(*seq)),
        _ => Ok(None),
    }
}
