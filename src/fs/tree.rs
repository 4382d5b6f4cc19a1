//! Operations on a file or a whole tree. No symlink is followed.

use super::dir::{Dir, check_depth, get_file_type, ignore_not_found};
use super::mount::MountKind;
use rustix::fs::{self, AtFlags, FileType, Stat, StatxFlags};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// An entry of a tree.
pub struct TreeEntry<'a> {
    /// The directory that holds it.
    pub parent: &'a Dir,
    /// Its name in `parent`.
    pub name: &'a OsStr,
    /// Its path below the root of the tree. Empty for the root.
    pub relative_path: &'a Path,
    /// Its status.
    pub stat: &'a Stat,
}

/// Calls `visit` for `name` and each entry below it, a directory before its entries. Entries that
/// disappear meanwhile are skipped.
pub fn visit_tree(
    parent: &Dir,
    name: &OsStr,
    mut visit: impl FnMut(&TreeEntry) -> io::Result<()>,
) -> io::Result<()> {
    visit_entry(parent, name, &mut PathBuf::new(), 0, &mut visit)
}

fn visit_entry(
    parent: &Dir,
    name: &OsStr,
    relative_path: &mut PathBuf,
    depth: usize,
    visit: &mut dyn FnMut(&TreeEntry) -> io::Result<()>,
) -> io::Result<()> {
    let Some(stat) = parent.find_entry(name)? else {
        return Ok(());
    };
    visit(&TreeEntry {
        parent,
        name,
        relative_path,
        stat: &stat,
    })?;
    if get_file_type(&stat) != FileType::Directory {
        return Ok(());
    }
    check_depth(depth)?;
    let directory = match ignore_not_found(parent.open_child(name)) {
        // Its entries are unknown, but it can still be renamed.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(()),
        other => other?,
    };
    let Some(directory) = directory else {
        return Ok(());
    };
    for (child_name, _) in directory.list_entries()? {
        relative_path.push(&child_name);
        visit_entry(&directory, &child_name, relative_path, depth + 1, visit)?;
        relative_path.pop();
    }
    Ok(())
}

/// Returns the number of entries in the tree `name`, including `name`.
pub fn count_entries(parent: &Dir, name: &OsStr) -> io::Result<usize> {
    let mut entry_count = 0;
    visit_tree(parent, name, |_| {
        entry_count += 1;
        Ok(())
    })?;
    Ok(entry_count)
}

/// Flushes the data of the regular file `name`, if it exists.
pub fn sync_file(parent: &Dir, name: &OsStr) -> io::Result<()> {
    match parent.open_file(name) {
        Ok(file) => file.sync_data(),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(fs::syncfs(parent)?),
        Err(error) => Err(error),
    }
}

/// Flushes the data of each regular file in the tree `name`.
pub fn sync_tree(parent: &Dir, name: &OsStr) -> io::Result<()> {
    visit_tree(parent, name, |entry| match get_file_type(entry.stat) {
        FileType::RegularFile => sync_file(entry.parent, entry.name),
        _ => Ok(()),
    })
}

/// The status of an entry, as far as it can be known.
pub struct CurrentStat {
    /// The status.
    pub stat: Stat,
    /// Whether the file cannot be read, which is how rclone reports that it has changed since its
    /// status was cached.
    pub is_outdated: bool,
}

/// Returns the status of `name`. On a share it comes from the server, and not from a cache.
pub fn find_current_entry(
    parent: &Dir,
    name: &OsStr,
    mount_kind: MountKind,
) -> io::Result<Option<CurrentStat>> {
    let mut is_outdated = false;
    if mount_kind.is_remote() {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
        let is_file = fs::statx(parent, name, flags, StatxFlags::BASIC_STATS)
            .is_ok_and(|status| FileType::from_raw_mode(status.stx_mode.into()).is_file());
        // Some FUSE servers have a cache of their own, which only a read bypasses.
        if is_file && let Ok(file) = parent.open_file(name) {
            is_outdated = file.read_at(&mut [0], 0).is_err();
            let _ = fs::statx(parent, name, flags, StatxFlags::BASIC_STATS);
        }
    }
    Ok(parent
        .find_entry(name)?
        .map(|stat| CurrentStat { stat, is_outdated }))
}
