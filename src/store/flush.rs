//! Flushes the writes of a group of runs, before any result appears or any input is given up.

use super::mounts::apply_to_nearest;
use super::workspace::{CreatedEntries, Workspace};
use crate::fs::dir::Dir;
use crate::fs::tree::{sync_file, sync_tree};
use crate::model::{CacheEpoch, Failure, Item, ItemState};
use crate::util::text::format_os_error;
use rustix::fs::FileType;
use std::io;
use std::path::PathBuf;

/// Each `fdatasync` waits for a journal commit. One `syncfs` costs about as much as two of them,
/// but it also waits for what other programs have written.
const MAX_INDIVIDUAL_FLUSHES: usize = 3;

/// Flushes `results`, which are in `workspace`.
pub fn flush_results(workspace: &Workspace, results: &[&CreatedEntries]) -> io::Result<()> {
    let entries = || results.iter().flat_map(|created| &created.entries);
    let is_large = entries().count() > MAX_INDIVIDUAL_FLUSHES
        || entries().any(|(_, file_type)| file_type.is_dir());
    // A FUSE server never receives `syncfs`.
    if is_large && !workspace.mount_kind.is_remote() {
        return Ok(rustix::fs::syncfs(&workspace.dir)?);
    }
    for created in results {
        let directory = workspace.dir.open_subdirectory(created.get_path())?;
        for (name, file_type) in &created.entries {
            match file_type {
                FileType::RegularFile => sync_file(&directory, name)?,
                _ => sync_tree(&directory, name)?,
            }
        }
    }
    Ok(())
}

/// Flushes the filesystem of `workspace` and of each of `paths`, once each.
pub fn flush_filesystems(workspace: &Workspace, paths: &[PathBuf]) -> io::Result<()> {
    rustix::fs::syncfs(&workspace.dir)?;
    let mut devices = vec![rustix::fs::fstat(&workspace.dir)?.st_dev];
    for path in paths {
        // A filesystem that cannot be opened is reported when it is used.
        let Ok(directory) = apply_to_nearest(path, Dir::open) else {
            continue;
        };
        let device = rustix::fs::fstat(&directory)?.st_dev;
        if !devices.contains(&device) {
            rustix::fs::syncfs(&directory)?;
            devices.push(device);
        }
    }
    Ok(())
}

/// Returns the epoch of the writes of a succeeded `item` that are not flushed yet.
pub fn get_unsynced_epoch(item: &Item) -> Option<CacheEpoch> {
    match item.state {
        ItemState::Succeeded { unsynced, .. } => unsynced,
        _ => None,
    }
}

/// Records the `result` of a flush in `items`. After an error the kernel may have dropped the
/// data and report success the next time, so the writes are moved to an epoch that has ended.
pub fn record_flush(items: &mut [Item], result: &io::Result<()>) -> Result<(), Failure> {
    let mut was_unsynced = false;
    for item in items {
        if let ItemState::Succeeded { unsynced, .. } = &mut item.state
            && let Some(epoch) = unsynced.take()
        {
            was_unsynced = true;
            *unsynced = result
                .is_err()
                .then_some(CacheEpoch(epoch.0.wrapping_add(1)));
        }
    }
    match result {
        Err(error) if was_unsynced => Err(Failure::new(format!(
            "cannot flush the command's writes: {}; check the disk",
            format_os_error(error)
        ))),
        _ => Ok(()),
    }
}

/// Returns the reason for running an item again whose writes are from an epoch that has ended.
pub fn describe_unflushed_run() -> Failure {
    Failure::new(
        "its results may be incomplete: a reboot, a remount or a disk error preceded their flush",
    )
}

/// Returns the job's error for a failed step of finalizing. `object` is what could not be moved.
pub fn describe_move_error(object: &str, error: &io::Error) -> Failure {
    Failure::new(format!(
        "cannot move {object}: {}; this is retried, and the command is not run again",
        format_os_error(error)
    ))
}

/// Returns the reason for failing an item whose `{out}` cannot be listed as a directory.
pub fn describe_unusable_results(error: &io::Error) -> Failure {
    Failure::new(format!(
        "its results cannot be stored: {}",
        format_os_error(error)
    ))
}
