//! The mounts on which a job has scanned its directory. `--skip-existing` applies to the others.

use crate::ledger::Ledger;
use crate::model::{JobId, StateChanges};
use anyhow::Result;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The rest of the key is a mount point.
const KEY_PREFIX: &[u8] = b"directory-seen:";

/// The mount points that completed scans have covered.
pub struct ScannedMounts {
    mount_points: HashSet<PathBuf>,
    /// Whether the job has scanned under release 0.1.0, which recorded no mounts.
    has_unrecorded_scan: bool,
}

impl ScannedMounts {
    /// Loads the state of `job`.
    pub fn load(ledger: &Ledger, job: JobId) -> Result<Self> {
        let mut mount_points = HashSet::new();
        ledger.scan_state_prefix(job, KEY_PREFIX, |key, _| {
            mount_points.insert(OsStr::from_bytes(&key[KEY_PREFIX.len()..]).into());
        })?;
        Ok(Self {
            has_unrecorded_scan: mount_points.is_empty() && ledger.get_records(job)?.1.has_scanned,
            mount_points,
        })
    }

    /// Returns true if no completed scan has covered `mount_point`.
    pub fn is_first_scan(&self, mount_point: &Path) -> bool {
        !self.has_unrecorded_scan && !self.mount_points.contains(mount_point)
    }

    /// Adds the keys for those of `mount_points` that are new to `state`.
    pub fn save_state(&self, mount_points: &HashSet<PathBuf>, state: &mut StateChanges) {
        for mount_point in mount_points.difference(&self.mount_points) {
            let key = [KEY_PREFIX, mount_point.as_os_str().as_bytes()].concat();
            state.insert(key, Some(String::new()));
        }
    }

    /// Adds `mount_points`, after the result of `save_state` has been committed.
    pub fn extend(&mut self, mount_points: HashSet<PathBuf>) {
        self.mount_points.extend(mount_points);
        self.has_unrecorded_scan = false;
    }
}
