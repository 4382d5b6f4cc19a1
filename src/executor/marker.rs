//! Recognizes the processes of an earlier poller's run by their environment.

use crate::model::Item;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Marks a worker, which has no `POLL_OUT`, with the parent of its output directories.
pub const WORKSPACE_VARIABLE: &str = "POLL_WORKSPACE";

/// The values that the environment of a run's processes has.
pub struct RunMarker {
    item_ids: Vec<String>,
    output_directory: Option<PathBuf>,
}

impl RunMarker {
    pub fn new(items: &[Item]) -> Self {
        Self {
            item_ids: items.iter().map(|item| item.id.clone()).collect(),
            output_directory: items.iter().find_map(|item| item.output_directory.clone()),
        }
    }

    /// Returns true if `POLL_OUT` is the run's. It is compared by item id too, because the earlier
    /// poller may have reached the directory by another path.
    pub fn matches(&self, environment: &HashMap<OsString, OsString>) -> bool {
        let Some(path) = environment.get(OsStr::new("POLL_OUT")).map(Path::new) else {
            return false;
        };
        let name = path.file_name().unwrap_or_default().as_bytes();
        let id_variable = environment.get(OsStr::new("POLL_ID"));
        self.output_directory.as_deref() == Some(path)
            || self.item_ids.iter().any(|id| {
                name.starts_with(id.as_bytes()) || id_variable.is_some_and(|value| value == &**id)
            })
    }
}

/// Returns the canonical workspace of a process that is, or came from, a worker. `POLL_JOB` is
/// not compared, because the job may have been renamed since.
pub fn get_worker_workspace(environment: &HashMap<OsString, OsString>) -> Option<PathBuf> {
    let workspace = environment.get(OsStr::new(WORKSPACE_VARIABLE))?;
    Path::new(workspace).canonicalize().ok()
}
