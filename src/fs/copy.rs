//! A durable copy of a file or tree, with its attributes.

use super::attributes::{GroupPolicy, copy_attributes, get_timestamps};
use super::dir::{Dir, check_depth, get_file_type, get_mtime_ns};
use super::mount::MountKind;
use super::tree::count_entries;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Uid};
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;

/// Copies the file or tree `name` to `new_name` in `target`, and flushes the copy. Fails if a file
/// changes while it is read, or if the copy is incomplete at the end.
pub fn copy_tree(
    source: &Dir,
    name: &OsStr,
    target: &Dir,
    new_name: &OsStr,
    group: GroupPolicy,
) -> io::Result<()> {
    let is_directory = get_file_type(&source.stat_entry(name)?).is_dir();
    let mut copier = Copier {
        group,
        // One `syncfs` is faster for a tree, but a FUSE server never receives it.
        syncs_each_entry: !is_directory || MountKind::from_fd(target)?.is_remote(),
        entry_count: 0,
    };
    copier.copy_entry(source, name, target, new_name, 0)?;
    if !copier.syncs_each_entry {
        fs::syncfs(target)?;
    }
    if count_entries(target, new_name)? < copier.entry_count {
        return Err(io::Error::other(
            "the copy was deleted while it was written",
        ));
    }
    Ok(())
}

struct Copier {
    group: GroupPolicy,
    syncs_each_entry: bool,
    entry_count: usize,
}

impl Copier {
    fn copy_entry(
        &mut self,
        source: &Dir,
        name: &OsStr,
        target: &Dir,
        new_name: &OsStr,
        depth: usize,
    ) -> io::Result<()> {
        self.entry_count += 1;
        let stat = source.stat_entry(name)?;
        match get_file_type(&stat) {
            FileType::RegularFile => return self.copy_file(source, name, target, new_name),
            FileType::Directory => {
                check_depth(depth)?;
                fs::mkdirat(target, new_name, Mode::RWXU)?;
                let (original, copy) = (source.open_child(name)?, target.open_child(new_name)?);
                for (child, _) in original.list_entries()? {
                    self.copy_entry(&original, &child, &copy, &child, depth + 1)?;
                }
                copy_attributes(original.as_fd(), &stat, copy.as_fd(), self.group);
                if self.syncs_each_entry {
                    copy.sync_entries()?;
                }
                return Ok(());
            }
            FileType::Symlink => {
                fs::symlinkat(fs::readlinkat(source, name, Vec::new())?, target, new_name)?;
            }
            special => {
                let mode = Mode::from_raw_mode(stat.st_mode & 0o777);
                fs::mknodat(target, new_name, special, mode, stat.st_rdev)?;
            }
        }
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        let gid = (self.group == GroupPolicy::Preserve).then(|| Gid::from_raw(stat.st_gid));
        let _ = fs::chownat(
            target,
            new_name,
            Some(Uid::from_raw(stat.st_uid)),
            gid,
            flags,
        );
        let _ = fs::utimensat(target, new_name, &get_timestamps(&stat), flags);
        Ok(())
    }

    fn copy_file(
        &self,
        source: &Dir,
        name: &OsStr,
        target: &Dir,
        new_name: &OsStr,
    ) -> io::Result<()> {
        let mut original = source.open_file(name)?;
        let before = fs::fstat(&original)?;
        let mut copy = target.create_file(new_name, 0o600)?;
        let byte_count = io::copy(&mut original, &mut copy)?;
        let after = fs::fstat(&original)?;
        if byte_count != after.st_size as u64 || get_mtime_ns(&before) != get_mtime_ns(&after) {
            return Err(io::Error::other("the file changed while it was copied"));
        }
        copy_attributes(original.as_fd(), &before, copy.as_fd(), self.group);
        if self.syncs_each_entry {
            copy.sync_all()?;
        }
        Ok(())
    }
}
