//! `--marker`: the file that releases a directory's files is finalized after the last of them.

use super::directory::OpenDirectory;
use super::retention::record_expiry;
use super::version::Observation;
use crate::config::directory::After;
use crate::fs::dir::{get_ctime_ns, get_mtime_ns, ignore_not_found, split_path};
use crate::model::StateChanges;
use crate::model::claim::{ClaimLocation, ClaimedInput};
use crate::store::destination::Destinations;
use crate::util::lock_mutex;
use crate::util::text::PathContext;
use anyhow::Result;
use jiff::Timestamp;
use rustix::fs::Stat;
use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

impl OpenDirectory {
    /// Finalizes the pending markers from whose directories no claim is open.
    pub fn finalize_markers(&self, state: &mut StateChanges) -> Result<()> {
        let mut result = Ok(());
        for (path, stat) in self.take_due_markers() {
            let finalized = self.finalize_marker(&path, &stat, state);
            result = result.and(finalized.with_path_context(
                "finalize the marker",
                &path,
                "this is retried",
            ));
        }
        result
    }

    fn take_due_markers(&self) -> Vec<(PathBuf, Stat)> {
        let registry = &mut *lock_mutex(&self.lock.registry);
        if registry.pending_markers.is_empty() {
            return Vec::new();
        }
        let claims = registry.open_claims.values();
        let busy_directories: HashSet<&Path> =
            claims.map(|claim| claim.subdirectory.as_path()).collect();
        let is_due = |path: &PathBuf, _: &mut Stat| !busy_directories.contains(split_path(path).0);
        registry.pending_markers.extract_if(is_due).collect()
    }

    fn finalize_marker(
        &self,
        path: &Path,
        expected: &Stat,
        state: &mut StateChanges,
    ) -> io::Result<()> {
        let (subdirectory, name) = split_path(path);
        let Some(parent) = ignore_not_found(self.root.open_subdirectory(subdirectory))? else {
            return Ok(());
        };
        // Another version of the marker releases files that may not be claimed yet.
        let get_version = |stat: &Stat| (stat.st_size, get_mtime_ns(stat), get_ctime_ns(stat));
        if parent.find_entry(name)?.as_ref().map(get_version) != Some(get_version(expected)) {
            return Ok(());
        }
        if self.config.after != After::Move {
            return parent.remove_tree(name);
        }
        let done = Destinations::new(Some(&self.root))
            .open_destination(&self.config.done, subdirectory)?;
        let moved = self
            .create_transfer(&parent, name, &done.dir)
            .move_entry(name)?;
        if self.context.job.retention.is_some()
            && let Some(observation) = Observation::find(&done.dir, &moved.name)?
        {
            let completed_at = Some(Timestamp::now());
            let input = ClaimedInput {
                version: Some(observation.version),
                ..ClaimedInput::new(
                    Some(done.dir.path.join(moved.name)),
                    ClaimLocation::Done { completed_at },
                )
            };
            record_expiry(&input, state);
        }
        Ok(())
    }
}
