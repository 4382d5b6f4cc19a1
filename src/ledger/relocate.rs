//! Updates the absolute paths of items after a project directory has moved.

use super::execute_cached;
use super::jobs::JobRow;
use super::rows::{read_path, to_bytes};
use crate::model::JobId;
use rusqlite::{Connection, params};
use std::path::PathBuf;

/// How the paths of one job have changed since it last started.
pub(super) struct MovedPaths {
    job: JobId,
    /// The old and the new path of the job's directory, if that has moved.
    directory: Option<(PathBuf, PathBuf)>,
    /// The old and the new base directory, which may be equal.
    base_directory: (PathBuf, PathBuf),
}

/// Compares two rows of `job`. Returns `None` if no path of an item can have changed.
pub(super) fn find_moved_paths(job: JobId, old: &JobRow, new: &JobRow) -> Option<MovedPaths> {
    let mut directory = None;
    if old.source_key != new.source_key {
        directory = old.get_directory().zip(new.get_directory());
    }
    (directory.is_some() || old.base_directory != new.base_directory).then(|| MovedPaths {
        job,
        directory,
        base_directory: (old.base_directory.clone(), new.base_directory.clone()),
    })
}

impl MovedPaths {
    /// Rewrites the paths of the job's items: of all if its directory moved, else of the open ones.
    pub(super) fn rebase_items(&self, db: &Connection) -> rusqlite::Result<()> {
        let mut select = db.prepare_cached(match self.directory {
            Some(_) => "SELECT seq, path, output_directory FROM items WHERE job = ?",
            None => {
                "SELECT seq, path, output_directory FROM items
                     WHERE is_open AND job = ? AND output_directory IS NOT NULL"
            }
        })?;
        let mut rows = select.query([self.job.0])?;
        while let Some(row) = rows.next()? {
            let path = read_path(row, 1)?.map(|path| self.rebase_path(path));
            let output_directory = read_path(row, 2)?.map(|path| self.rebase_path(path));
            let params = params![
                path.as_deref().map(to_bytes),
                output_directory.as_deref().map(to_bytes),
                row.get::<_, i64>(0)?,
            ];
            let sql = "UPDATE items SET path = ?, output_directory = ? WHERE seq = ?";
            execute_cached(db, sql, params)?;
        }
        Ok(())
    }

    fn rebase_path(&self, path: PathBuf) -> PathBuf {
        let replace_prefix =
            |(old, new): &(PathBuf, PathBuf)| Some(new.join(path.strip_prefix(old).ok()?));
        if let Some(rebased) = self.directory.as_ref().and_then(replace_prefix) {
            return rebased;
        }
        // The base directory also changes when a poller is only started from another directory.
        match replace_prefix(&self.base_directory) {
            Some(rebased) if (self.directory.is_some() || !path.exists()) && rebased.exists() => {
                rebased
            }
            _ => path,
        }
    }
}
