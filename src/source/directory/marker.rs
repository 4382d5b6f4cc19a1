//! Finds the markers whose files have all been claimed (`--marker` without `--directories`).

use super::readiness::{Inspector, get_sort_key};
use crate::fs::dir::{get_ctime_ns, get_file_type, split_path};
use rustix::fs::Stat;
use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

/// Remembers, for each marker, the released file that is expected to be claimed last. While that
/// file exists, the directory is not listed again.
#[derive(Default)]
pub struct MarkerTracker {
    last_files: HashMap<PathBuf, OsString>,
}

impl MarkerTracker {
    /// Returns the status of the relative path `marker` if no file that it released remains.
    pub fn check_marker(&mut self, inspector: &mut Inspector, marker: &Path) -> Option<Stat> {
        let last_file = self.last_files.remove(marker);
        let (directory_path, marker_name) = split_path(marker);
        let directory = inspector.hierarchy.open_directory(directory_path).ok()?;
        let marker_stat = directory.stat_entry(marker_name).ok()?;
        let is_released = |stat: &Stat| get_ctime_ns(stat) <= get_ctime_ns(&marker_stat);
        if let Some(name) = last_file
            && directory
                .stat_entry(&name)
                .is_ok_and(|stat| is_released(&stat))
        {
            self.last_files.insert(marker.to_owned(), name);
            return None;
        }
        let filter = &inspector.hierarchy.filter;
        let mut newest: Option<(i64, OsString)> = None;
        let listing = directory.open_subdirectory("").ok()?;
        let result = listing.visit_entries(|name, file_type| {
            let class = filter.classify_entry(&directory_path.join(name), file_type);
            if file_type.is_file()
                && let Some(owner) = filter.get_owner(class)
                && owner.claims_files
                && owner.marker.as_deref() == Some(marker_name)
                && let Ok(stat) = directory.stat_entry(name)
                && is_released(&stat)
            {
                newest = newest
                    .take()
                    .max(Some((get_sort_key(&stat), name.to_owned())));
            }
            ControlFlow::Continue(())
        });
        if let Some((_, name)) = newest {
            self.last_files.insert(marker.to_owned(), name);
            return None;
        }
        (result.is_ok() && get_file_type(&marker_stat).is_file()).then_some(marker_stat)
    }
}
