//! Which row, and so which history, belongs to a job.
//!
//! A row is identified by the job's name and kind of source and, for a directory job, by the
//! directory. A listing or a set of repositories may change under a name that was given explicitly.

use super::read::{create_records, read_records};
use super::relocate::find_moved_paths;
use super::rows::{read_path, to_bytes, to_json};
use super::{Ledger, StoredJob, execute_cached, get_state_root, query_rows};
use crate::config::job::SourceKind;
use crate::config::{Job, JobSpec};
use crate::model::{JobId, JobRecord, ScanRecord};
use anyhow::{Result, bail};
use rusqlite::{Connection, params};
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

/// The columns of `jobs` that describe a job.
#[derive(PartialEq)]
pub(super) struct JobRow {
    pub name: String,
    pub source: String,
    pub source_key: String,
    /// `None` unless it is a directory job whose row was written in format 2.
    pub location: Option<PathBuf>,
    pub position: Option<i64>,
    pub base_directory: PathBuf,
    pub spec: String,
}

/// The directories against which the paths of a `JobRow` are resolved.
struct PathBases {
    working_directory: PathBuf,
    state_root: PathBuf,
}

impl JobRow {
    fn from_job(job: &Job, position: Option<i64>, bases: &PathBases) -> Self {
        let directory = job.get_directory();
        Self {
            name: job.name.clone(),
            source: job.get_source_kind().as_str().to_owned(),
            source_key: job.get_source_key(),
            location: directory.map(|config| to_relative(&config.real_path, &bases.state_root)),
            position,
            base_directory: bases.working_directory.join(&job.base_directory),
            spec: job.spec.to_json(),
        }
    }

    fn parse_spec(&self) -> Option<JobSpec> {
        serde_json::from_str(&self.spec).ok()
    }

    /// Returns the absolute path of a directory job's directory, as its items spell it.
    pub(super) fn get_directory(&self) -> Option<PathBuf> {
        let job = Job::from_stored_spec(self.parse_spec()?, &self.base_directory).ok()?;
        std::path::absolute(&job.get_directory()?.path).ok()
    }

    /// Returns true if `self` configured the same `dir` as `new` from a base directory that has
    /// moved. Format 1 kept one history per name, so its row need not have moved.
    fn has_moved_to(&self, new: &Self) -> bool {
        let get_dir = |row: &Self| row.parse_spec().map(|spec| spec.dir);
        get_dir(self) == get_dir(new)
            && (self.location.is_none() || matches!(self.base_directory.try_exists(), Ok(false)))
    }

    pub(super) fn insert_row(
        &self,
        db: &Connection,
        id: JobId,
        (record, scan): (JobRecord, ScanRecord),
    ) -> rusqlite::Result<()> {
        self.write_row(db, id)?;
        let params = params![id.0, to_json(&record)?, to_json(&scan)?];
        execute_cached(db, "INSERT INTO job_records VALUES (?, ?, ?)", params).map(drop)
    }

    fn write_row(&self, db: &Connection, id: JobId) -> rusqlite::Result<()> {
        let params = params![
            id.0,
            self.name,
            self.source,
            self.source_key,
            self.location.as_deref().map(to_bytes),
            self.position,
            to_bytes(&self.base_directory),
            self.spec,
        ];
        let sql = "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
        execute_cached(db, sql, params).map(drop)
    }
}

impl Ledger {
    /// Returns the row of each job, by name and source, and refuses a job that would inherit the
    /// history of another source. A new job gets an unconfigured row; in a read-only ledger it
    /// gets an unused id.
    pub fn resolve_jobs(&self, jobs: &[&Job]) -> Result<Vec<JobId>> {
        let bases = self.get_path_bases();
        let rows = self.with_connection(read_job_rows)?;
        let mut rows_by_name = HashMap::<&str, Vec<_>>::new();
        for entry in &rows {
            rows_by_name.entry(&entry.1.name).or_default().push(entry);
        }
        let mut last_id = rows.iter().map(|(id, _)| id.0).max().unwrap_or(0);
        let (mut ids, mut new_rows) = (Vec::new(), Vec::new());
        for job in jobs {
            let new = JobRow::from_job(job, None, &bases);
            let candidates = rows_by_name.get(&*job.name).map_or(&[][..], Vec::as_slice);
            self.check_source_change(job, &new, candidates)?;
            match find_row(job, &new, candidates) {
                Some(id) => ids.push(id),
                None => {
                    last_id += 1;
                    ids.push(JobId(last_id));
                    new_rows.push((JobId(last_id), new));
                }
            }
        }
        if self.reserve.is_some() && !new_rows.is_empty() {
            self.write_transaction(|db| {
                for (id, row) in &new_rows {
                    row.insert_row(db, *id, create_records())?;
                }
                Ok(())
            })?;
        }
        Ok(ids)
    }

    /// Refuses `job` if one of the `candidates`, which have its name, has a history that it would
    /// inherit by accident, or unfinished items that it would abandon.
    fn check_source_change(
        &self,
        job: &Job,
        new: &JobRow,
        candidates: &[&(JobId, JobRow)],
    ) -> Result<()> {
        for (id, old) in candidates {
            if old.source != new.source {
                let sql = "SELECT 1 FROM items WHERE is_open AND job = ? AND state != 'failed'";
                if old.position.is_some()
                    && old.source != SourceKind::Tick.as_str()
                    && self.with_connection(|db| db.prepare_cached(sql)?.exists([id.0]))?
                {
                    bail!(
                        "job '{}' has unfinished items from its earlier source ({}); let that \
                         finish, or give this job another --name",
                        job.name,
                        old.source
                    );
                }
                continue;
            }
            let difference = match job.get_source_kind() {
                SourceKind::Lines => "another --list-command or --key",
                SourceKind::GitHub => "other repositories or another --label",
                SourceKind::Dir | SourceKind::Tick => continue,
            };
            if !job.is_named
                && old.source_key != new.source_key
                && self.with_connection(|db| has_history(db, *id))?
            {
                bail!(
                    "the last unnamed job in this state root had {difference}, and this one would \
                     skip what that has seen; add `--name {}` to continue that history, or choose \
                     another --name for a new one",
                    job.name
                );
            }
        }
        Ok(())
    }

    /// Records the config that has passed its checks. Writes nothing if it is unchanged.
    pub fn set_configured_jobs(&self, jobs: &[(JobId, &Job)]) -> Result<()> {
        let bases = self.get_path_bases();
        let old_rows: HashMap<_, _> = self.with_connection(read_job_rows)?.into_iter().collect();
        let (mut changed_rows, mut moves) = (Vec::new(), Vec::new());
        for (position, (id, job)) in (0..).zip(jobs) {
            let (old, new) = (
                old_rows.get(id),
                JobRow::from_job(job, Some(position), &bases),
            );
            if old == Some(&new) {
                continue;
            }
            if let Some(old) = old {
                moves.extend(find_moved_paths(*id, old, &new));
            }
            changed_rows.push((*id, new));
        }
        let configured: HashSet<_> = jobs.iter().map(|(id, _)| id).collect();
        let removed: Vec<_> = old_rows
            .iter()
            .filter(|(id, row)| row.position.is_some() && !configured.contains(id))
            .collect();
        if changed_rows.is_empty() && removed.is_empty() {
            return Ok(());
        }
        self.write_transaction(|db| {
            for (id, row) in &changed_rows {
                row.write_row(db, *id)?;
            }
            for moved_paths in &moves {
                moved_paths.rebase_items(db)?;
            }
            for (id, _) in &removed {
                execute_cached(db, "UPDATE jobs SET position = NULL WHERE id = ?", [id.0])?;
            }
            Ok(())
        })
    }

    /// Returns every job: the configured ones first, in their order.
    pub fn list_jobs(&self) -> Result<Vec<StoredJob>> {
        let mut rows = self.with_connection(read_job_rows)?;
        rows.sort_by_key(|(_, row)| (row.position.is_none(), row.position));
        let jobs = rows.into_iter().map(|(id, row)| StoredJob {
            id,
            spec: row.parse_spec().unwrap_or_default(),
            is_configured: row.position.is_some(),
            name: row.name,
            base_directory: row.base_directory,
        });
        Ok(jobs.collect())
    }

    fn get_path_bases(&self) -> PathBases {
        let working_directory = std::env::current_dir().unwrap_or_default();
        let root = get_state_root(&self.path);
        PathBases {
            state_root: root
                .canonicalize()
                .unwrap_or_else(|_| working_directory.join(root)),
            working_directory,
        }
    }
}

fn read_job_rows(db: &Connection) -> rusqlite::Result<Vec<(JobId, JobRow)>> {
    query_rows(db, "SELECT * FROM jobs", [], |row| {
        let job = JobRow {
            name: row.get(1)?,
            source: row.get(2)?,
            source_key: row.get(3)?,
            location: read_path(row, 4)?,
            position: row.get(5)?,
            base_directory: read_path(row, 6)?.unwrap_or_default(),
            spec: row.get(7)?,
        };
        Ok((JobId(row.get(0)?), job))
    })
}

/// Returns the row among `candidates`, which have the name of `job`, that holds its history. A
/// directory is recognized by its absolute path, then by its path from the state root, and then by
/// its path from a base directory that has moved.
fn find_row(job: &Job, new: &JobRow, candidates: &[&(JobId, JobRow)]) -> Option<JobId> {
    let find_match = |is_match: &dyn Fn(&JobRow) -> bool| {
        let mut rows = candidates.iter().rev();
        rows.find(|(_, old)| old.source == new.source && is_match(old))
            .map(|(id, _)| *id)
    };
    if job.get_directory().is_none() {
        return find_match(&|_| true);
    }
    find_match(&|old| old.source_key == new.source_key)
        .or_else(|| find_match(&|old| old.location == new.location))
        .or_else(|| find_match(&|old| old.has_moved_to(new)))
}

fn has_history(db: &Connection, job: JobId) -> rusqlite::Result<bool> {
    let mut select_state = db.prepare_cached("SELECT 1 FROM state WHERE job = ?")?;
    Ok(read_records(db, job)?.1.has_scanned || select_state.exists([job.0])?)
}

/// Returns the path from the absolute directory `base` to the absolute `path`.
fn to_relative(path: &Path, base: &Path) -> PathBuf {
    let common_count = path.iter().zip(base).take_while(|(a, b)| a == b).count();
    let parents = base.iter().skip(common_count).map(|_| "..".as_ref());
    parents.chain(path.iter().skip(common_count)).collect()
}
