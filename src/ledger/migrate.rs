//! The migration from format 1, which release 0.1.0 wrote.

use super::jobs::JobRow;
use super::open::create_schema;
use super::rows::{read_enum, read_json, read_path, to_timestamp, write_items, write_run};
use super::{execute_cached, get_state_root, query_rows, run_transaction};
use crate::config::Job;
use crate::model::claim::ClaimedInput;
use crate::model::version::InPlaceInput;
use crate::model::{
    AttemptCounters, Failure, Input, Item, ItemState, JobId, JobRecord, Outcome, RunId, RunRecord,
    RunResult, ScanRecord, ScheduleRecord, Seq, StateKind,
};
use jiff::Timestamp;
use rusqlite::{Connection, Row, params};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Converts the ledger of `db`, at `path`, in one transaction.
pub(super) fn migrate_in_place(db: &Connection, path: &Path) -> rusqlite::Result<()> {
    run_transaction(db, |db| {
        db.execute_batch(
            "DROP INDEX open_items; ALTER TABLE jobs RENAME TO old_jobs;
             ALTER TABLE items RENAME TO old_items",
        )?;
        create_schema(db)?;
        Migration::new(db, "old_", db, path).copy_tables()?;
        db.execute_batch(
            "DROP TABLE old_jobs; DROP TABLE old_items; DROP TABLE attempts; DROP TABLE seen",
        )
    })?;
    // The WAL holds the whole ledger. If this fails, a later checkpoint shrinks it.
    let _ = db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
    Ok(())
}

/// Returns a converted snapshot of the ledger of `old_db`, at `path`, in a temporary database.
pub(super) fn migrate_to_copy(old_db: &Connection, path: &Path) -> rusqlite::Result<Connection> {
    let db = Connection::open_in_memory()?;
    create_schema(&db)?;
    run_transaction(old_db, |old_db| {
        run_transaction(&db, |db| Migration::new(old_db, "", db, path).copy_tables())
    })?;
    Ok(db)
}

struct MigratedJob {
    id: JobId,
    /// The directory of a directory job.
    directory: Option<PathBuf>,
    max_delay: Duration,
}

struct Migration<'a> {
    source: &'a Connection,
    /// The prefix of the tables `jobs` and `items` in `source`.
    table_prefix: &'a str,
    target: &'a Connection,
    work_directory: PathBuf,
    jobs: HashMap<String, MigratedJob>,
    last_run_id: i64,
    /// The first and the last run of each item.
    run_ranges: HashMap<Seq, (RunId, RunId)>,
}

impl<'a> Migration<'a> {
    fn new(
        source: &'a Connection,
        table_prefix: &'a str,
        target: &'a Connection,
        path: &Path,
    ) -> Self {
        let work_directory = get_state_root(path).join("work");
        Self {
            source,
            table_prefix,
            target,
            work_directory: std::path::absolute(&work_directory).unwrap_or(work_directory),
            jobs: HashMap::new(),
            last_run_id: 0,
            run_ranges: HashMap::new(),
        }
    }

    fn copy_tables(mut self) -> rusqlite::Result<()> {
        self.copy_jobs()?;
        self.copy_attempts()?;
        self.copy_items()?;
        let mut select = self.source.prepare("SELECT job, key, value FROM seen")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            if let Some(job) = self.jobs.get(row.get_ref(0)?.as_str()?) {
                let params = params![job.id.0, row.get_ref(1)?, row.get_ref(2)?];
                execute_cached(self.target, "INSERT INTO state VALUES (?, ?, ?)", params)?;
            }
        }
        Ok(())
    }

    fn copy_jobs(&mut self) -> rusqlite::Result<()> {
        let sql = format!(
            "SELECT name, position, source, base, spec, idle_since, last_done, last_look,
             has_looked, processes FROM {}jobs ORDER BY name",
            self.table_prefix
        );
        for (id, (row, job, records)) in (1..).zip(query_rows(self.source, &sql, [], read_job)?) {
            row.insert_row(self.target, JobId(id), records)?;
            let retry_delay = job.map(|job| job.retry_delay).unwrap_or_default();
            let job = MigratedJob {
                id: JobId(id),
                directory: row.get_directory(),
                max_delay: retry_delay.max(Duration::from_hours(1)),
            };
            self.jobs.insert(row.name, job);
        }
        Ok(())
    }

    /// Gives each attempt a run of its own, because format 1 does not record batches.
    fn copy_attempts(&mut self) -> rusqlite::Result<()> {
        let mut select = self.source.prepare(&format!(
            "SELECT job, item, number, started, milliseconds, outcome, output
             FROM attempts JOIN {}items ON seq = item ORDER BY started, item, number",
            self.table_prefix
        ))?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let Some(job) = self.jobs.get(row.get_ref(0)?.as_str()?) else {
                continue;
            };
            let summary: String = row.get(5)?;
            let exit_code = summary
                .strip_prefix("exit ")
                .and_then(|code| code.parse().ok());
            let result = RunResult {
                exit_code,
                duration: Duration::from_millis(row.get::<_, i64>(4)?.cast_unsigned()),
                output: row.get(6)?,
                ..RunResult::new(classify_attempt(&summary), parse_reason(&summary))
            };
            let started_at = to_timestamp(row.get(3)?);
            self.add_run(job.id, (row.get(1)?, row.get(2)?), started_at, Some(result))?;
        }
        Ok(())
    }

    fn add_run(
        &mut self,
        job: JobId,
        (seq, attempt): (Seq, u32),
        started_at: Timestamp,
        result: Option<RunResult>,
    ) -> rusqlite::Result<RunId> {
        self.last_run_id = started_at.as_microsecond().max(self.last_run_id + 1);
        let id = RunId(self.last_run_id);
        self.run_ranges.entry(seq).or_insert((id, id)).1 = id;
        let run = RunRecord {
            id,
            items: vec![(seq, attempt)],
            started_at,
            handle: None,
            is_crash_exempt: false,
            result,
        };
        write_run(self.target, job, &run)?;
        Ok(id)
    }

    fn copy_items(&mut self) -> rusqlite::Result<()> {
        let mut select = self.source.prepare(&format!(
            "SELECT seq, job, id, name, event, lane, state, closed, tries, delays, crashes, reason,
             path, since, due, json FROM {}items ORDER BY seq",
            self.table_prefix
        ))?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            self.copy_item(row)?;
        }
        Ok(())
    }

    fn copy_item(&mut self, row: &Row) -> rusqlite::Result<()> {
        let Some(job) = self.jobs.get(row.get_ref(1)?.as_str()?) else {
            return Ok(());
        };
        let (job_id, max_delay) = (job.id, job.max_delay);
        let mut item = read_item(row, job.directory.is_some())?;
        let workspace = match (&item.input, &job.directory) {
            (Input::Claimed(_), Some(directory)) => directory.join(".working"),
            _ => self.work_directory.clone(),
        };
        let (seq, started_at) = (item.seq, item.attempts_started_at);
        let attempt_count = item.counters.attempt_count;
        item.state = match read_enum(row, 6)? {
            StateKind::Waiting => ItemState::Waiting,
            StateKind::Running => ItemState::Running {
                run: self.add_run(job_id, (seq, attempt_count + 1), started_at, None)?,
            },
            StateKind::Retrying => ItemState::Retrying {
                retry_at: row
                    .get::<_, Option<_>>(14)?
                    .map_or(started_at, to_timestamp),
                delay: max_delay,
            },
            StateKind::Succeeded => ItemState::Succeeded {
                run: match self.run_ranges.get(&seq) {
                    Some(&(_, last_run)) => last_run,
                    // A claim that was taken over from another job has no attempt of its own.
                    None => {
                        let result = RunResult::new(Outcome::Success, Failure::new("exit 0"));
                        self.add_run(job_id, (seq, 1), started_at, Some(result))?
                    }
                },
                unsynced: None,
            },
            StateKind::Failing => ItemState::Failing,
            StateKind::Done => ItemState::Done,
            StateKind::Failed => ItemState::Failed,
            StateKind::Dismissed => ItemState::Dismissed,
            StateKind::Skipped => ItemState::Skipped,
        };
        if let ItemState::Running { .. } | ItemState::Succeeded { .. } = item.state {
            item.output_directory = Some(workspace.join(format!("{}.out", item.id)));
        }
        let run_range = self.run_ranges.remove(&seq);
        let last_run_at = run_range.map(|(_, last_run)| to_timestamp(last_run.0 / 1000));
        let closed_at = row.get::<_, Option<_>>(7)?.map(to_timestamp);
        let changed_at = closed_at.or(last_run_at).unwrap_or(started_at);
        write_items(self.target, job_id, &[item], changed_at)?;
        if let Some((first_run, last_run)) = run_range {
            let sql = "UPDATE items SET first_run = ?, last_run = ? WHERE seq = ?";
            execute_cached(self.target, sql, [first_run.0, last_run.0, seq])?;
        }
        if let Some(json) = row.get_ref(15)?.as_str_or_null()? {
            let sql = "INSERT INTO payloads VALUES (?, ?)";
            execute_cached(self.target, sql, params![seq, json])?;
        }
        Ok(())
    }
}

fn read_job(row: &Row) -> rusqlite::Result<(JobRow, Option<Job>, (JobRecord, ScanRecord))> {
    let base_directory = read_path(row, 3)?.unwrap_or_default();
    let job = read_json(row, 4)
        .ok()
        .and_then(|spec| Job::from_stored_spec(spec, &base_directory).ok());
    let job_row = JobRow {
        name: row.get(0)?,
        source: row.get(2)?,
        source_key: job.as_ref().map(Job::get_source_key).unwrap_or_default(),
        location: None,
        position: row.get(1)?,
        base_directory,
        spec: row.get(4)?,
    };
    let record = JobRecord {
        idle_since: to_timestamp(row.get(5)?),
        last_done_at: row.get::<_, Option<_>>(6)?.map(to_timestamp),
        workers: read_json(row, 9).unwrap_or_default(),
        ..JobRecord::default()
    };
    // Format 1 marks a scan that must be repeated with the time 0.
    let last_scan_at: Option<i64> = row.get(7)?;
    let scan = ScanRecord {
        has_scanned: row.get(8)?,
        is_scan_pending: last_scan_at == Some(0),
        schedule: last_scan_at
            .filter(|&time| time != 0)
            .map(|time| ScheduleRecord {
                last_scan_at: to_timestamp(time),
                key: None,
            }),
    };
    Ok((job_row, job, (record, scan)))
}

/// Reads everything but the state. In format 1, a file is kept if it has an ordering key.
fn read_item(row: &Row, is_directory_job: bool) -> rusqlite::Result<Item> {
    let (id, ordering_key): (String, Option<String>) = (row.get(2)?, row.get(5)?);
    let input = match (read_path(row, 12)?, &ordering_key) {
        (Some(path), Some(_)) => Input::InPlace(InPlaceInput::from_format_1(path, &id)),
        (path, _) if path.is_some() || is_directory_job => {
            let is_done = read_enum::<StateKind>(row, 6)? == StateKind::Done;
            Input::Claimed(ClaimedInput::from_format_1(&id, path, is_done))
        }
        _ => Input::Inline {
            has_payload: row.get_ref(15)?.as_str_or_null()?.is_some(),
        },
    };
    let reason = row.get_ref(11)?.as_str_or_null()?.map(parse_reason);
    let name = read_path(row, 3)?.unwrap_or_default();
    Ok(Item {
        id,
        ordering_key,
        counters: AttemptCounters {
            attempt_count: row.get(8)?,
            deferral_count: row.get(9)?,
            crash_count: row.get(10)?,
        },
        reason,
        attempts_started_at: to_timestamp(row.get(13)?),
        ..Item::new(row.get(0)?, name, read_enum(row, 4)?, input)
    })
}

/// Derives the outcome from the text that format 1 has in its place: an exit status, or a
/// worker's reply.
fn classify_attempt(summary: &str) -> Outcome {
    let reply = summary
        .strip_prefix("the worker said: ")
        .and_then(|line| line.split([' ', ':', ',', '\\']).next());
    match (summary, reply) {
        ("exit 0", _) | (_, Some("ok")) => Outcome::Success,
        ("exit 75", _) | (_, Some("later")) => Outcome::Deferred,
        ("exit 65", _) | (_, Some("fail")) => Outcome::Rejected,
        ("ended by a forced stop", _) => Outcome::Interrupted,
        _ if summary.starts_with("timed out") => Outcome::Timeout,
        _ => Outcome::Failure,
    }
}

/// Treats what follows the first colon of `reason` as private, because it can be command output.
fn parse_reason(reason: &str) -> Failure {
    match reason.split_once(": ") {
        Some((summary, detail)) => Failure::with_detail(summary, detail),
        None => Failure::new(reason),
    }
}

#[cfg(test)]
mod tests {
    use crate::ledger::Ledger;
    use crate::model::{Input, Item, ItemState, StateKind};
    use anyhow::{Result, ensure};
    use rusqlite::Connection;
    use tempfile::TempDir;

    fn extract_fixture() -> Result<TempDir> {
        let archive = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/migration/format-1.tar.gz"
        );
        let root = tempfile::tempdir()?;
        let mut tar = std::process::Command::new("tar");
        tar.args(["--no-same-owner", "-xzf", archive]);
        ensure!(tar.current_dir(&root).status()?.success());
        Ok(root)
    }

    /// Returns each item with the name of its job.
    fn list_items(ledger: &Ledger) -> Result<Vec<(String, Item)>> {
        let (jobs, mut items) = (ledger.list_jobs()?, Vec::new());
        ledger.visit_all_items(|entry| {
            let job = jobs.iter().find(|job| job.id == entry.job).unwrap();
            items.push((job.name.clone(), entry.item));
            Ok(())
        })?;
        Ok(items)
    }

    fn query_texts(db: &Connection, sql: &str) -> rusqlite::Result<Vec<String>> {
        super::query_rows(db, sql, [], |row| row.get(0))
    }

    #[test]
    fn every_row_of_format_1_is_preserved() -> Result<()> {
        // A query of format 1, and one of format 2 with the same result.
        let queries = [
            (
                "SELECT concat_ws(' ', seq, job, id, name, event, lane, state, tries, delays, crashes,
                 path, since, reason, json) FROM items",
                "SELECT concat_ws(' ', seq, jobs.name, items.id, items.name, event, ordering_key, state,
                 attempt_count, deferral_count, crash_count, path, started_at,
                 reason || coalesce(': ' || reason_detail, ''), json)
                 FROM items JOIN jobs ON jobs.id = job LEFT JOIN payloads ON item = seq ORDER BY seq",
            ),
            (
                "SELECT concat_ws(' ', job, hex(key), value) FROM seen ORDER BY 1",
                "SELECT concat_ws(' ', name, hex(key), value) FROM state JOIN jobs ON id = job ORDER BY 1",
            ),
            (
                "SELECT concat_ws(' ', started, milliseconds, outcome, output) FROM attempts ORDER BY 1",
                "SELECT concat_ws(' ', started_at, microseconds / 1000, summary || coalesce(': ' || detail, ''), output)
                 FROM runs WHERE outcome IS NOT NULL ORDER BY 1",
            ),
        ];
        let (old_root, root) = (extract_fixture()?, extract_fixture()?);
        let old_db = Connection::open(old_root.path().join(".poll/ledger.db"))?;
        let ledger = Ledger::create(&root.path().join(".poll/ledger.db"))?;
        for (old_sql, sql) in queries {
            let expected = query_texts(&old_db, old_sql)?;
            assert!(!expected.is_empty());
            assert_eq!(ledger.with_connection(|db| query_texts(db, sql))?, expected);
        }
        Ok(())
    }

    #[test]
    fn items_get_inputs_and_runs() -> Result<()> {
        let root = extract_fixture()?;
        let path = root.path().join(".poll/ledger.db");
        let copied_items = list_items(&Ledger::open_read_only(&path)?)?;
        let ledger = Ledger::create(&path)?;
        let items = list_items(&ledger)?;
        assert_eq!(items, copied_items);
        let mut kinds: Vec<&str> = Vec::new();
        for (job_name, item) in &items {
            kinds.push(StateKind::from(&item.state).into());
            match item.input {
                Input::Claimed(_) => assert!(["files", "unfinalized"].contains(&job_name.as_str())),
                Input::InPlace(_) => assert_eq!(job_name, "kept"),
                Input::Inline { has_payload } => {
                    assert_eq!(ledger.get_payload(item.seq)?.is_some(), has_payload);
                }
            }
            if let ItemState::Running { run } = item.state {
                assert_eq!(ledger.get_open_run(run)?.unwrap().items, [(item.seq, 1)]);
            }
        }
        kinds.sort_unstable();
        kinds.dedup();
        assert_eq!(
            kinds.join(" "),
            "dismissed done failed failing retrying running skipped succeeded waiting"
        );
        for job in ledger.list_jobs()? {
            let (record, scan) = ledger.get_records(job.id)?;
            assert!(scan.has_scanned, "{}", job.name);
            assert_eq!(scan.schedule.is_some(), job.name == "tick");
            assert!(job.name != "files" || !record.workers.is_empty());
        }
        Ok(())
    }
}
