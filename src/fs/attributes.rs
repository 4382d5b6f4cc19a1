//! Ownership, modes, ACLs and extended attributes.

use super::dir::{Dir, get_file_type};
use super::tree::{TreeEntry, visit_tree};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::LazyLock;

const ACCESS_ACL: &CStr = c"system.posix_acl_access";
const DEFAULT_ACL: &CStr = c"system.posix_acl_default";

/// The tag of the owning group's entry in an ACL (see linux/posix_acl.h).
const ACL_GROUP_OBJ: u16 = 0x04;
const SETGID_BIT: u32 = 0o2000;
const GROUP_BITS: u32 = 0o070;

static UMASK: LazyLock<u32> = LazyLock::new(|| {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.ok().and_then(|status| status.umask).unwrap_or(0o022)
});

/// Which group a copy gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupPolicy {
    /// That of the original, where permitted.
    Preserve,
    /// The one that it gets from the directory in which it is created.
    Inherit,
}

/// Calls `read` with a small buffer and, if that is too small, with the largest that an attribute
/// or a list of names can need.
fn read_buffer(read: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> Option<Vec<u8>> {
    for capacity in [512, 64 * 1024] {
        let mut buffer = vec![0; capacity];
        match read(&mut buffer) {
            Ok(length) => {
                buffer.truncate(length);
                return Some(buffer);
            }
            Err(Errno::RANGE) => {}
            Err(_) => break,
        }
    }
    None
}

fn read_attribute(fd: impl AsFd, name: &CStr) -> Option<Vec<u8>> {
    read_buffer(|buffer| fs::fgetxattr(&fd, name, buffer))
}

/// Returns `mode` with the group bits, which hold the mask of `acl`, reduced to what the owning
/// group may do.
fn remove_acl_mask(mode: u32, acl: &[u8]) -> u32 {
    // A version number, and then entries of a tag, permissions and an id.
    let (entries, _) = acl.get(4..).unwrap_or_default().as_chunks::<8>();
    let group_entry = entries
        .iter()
        .find(|entry| u16::from_le_bytes([entry[0], entry[1]]) == ACL_GROUP_OBJ);
    let permissions = group_entry.map_or(0, |entry| u32::from(entry[2] & 0o7));
    mode & (!GROUP_BITS | permissions << 3)
}

/// Returns the access and modification times of `stat`.
pub fn get_timestamps(stat: &Stat) -> Timestamps {
    Timestamps {
        last_access: Timespec {
            tv_sec: stat.st_atime,
            tv_nsec: stat.st_atime_nsec as _,
        },
        last_modification: Timespec {
            tv_sec: stat.st_mtime,
            tv_nsec: stat.st_mtime_nsec as _,
        },
    }
}

/// Gives `copy` the owner, extended attributes, mode and times of `original`, whose status is
/// `stat`, as far as its filesystem and this user's privileges allow.
pub fn copy_attributes(original: BorrowedFd, stat: &Stat, copy: BorrowedFd, group: GroupPolicy) {
    let gid = (group == GroupPolicy::Preserve).then(|| Gid::from_raw(stat.st_gid));
    if fs::fchown(copy, Some(Uid::from_raw(stat.st_uid)), gid).is_err() {
        let _ = fs::fchown(copy, None, gid);
    }
    let is_directory = get_file_type(stat) == FileType::Directory;
    let mut mode = stat.st_mode & if is_directory { 0o3777 } else { 0o777 };
    let names = read_buffer(|buffer| fs::flistxattr(original, buffer)).unwrap_or_default();
    for name in names.split_inclusive(|&byte| byte == 0) {
        if let Ok(name) = CStr::from_bytes_with_nul(name)
            && let Some(value) = read_attribute(original, name)
            && fs::fsetxattr(copy, name, &value, XattrFlags::empty()).is_err()
            && name == ACCESS_ACL
        {
            mode = remove_acl_mask(mode, &value);
        }
    }
    let _ = fs::fchmod(copy, Mode::from_raw_mode(mode));
    let _ = fs::futimens(copy, &get_timestamps(stat));
}

/// Creates the directory `name`, no more accessible than `model`, unless the name exists. With no
/// `model`, only its owner can use it.
pub fn create_directory_like(parent: &Dir, name: &OsStr, model: Option<&Dir>) -> io::Result<()> {
    let Some(model) = model else {
        return parent.create_directory(name, 0o700).map(drop);
    };
    let model_stat = fs::fstat(model)?;
    let mut mode = model_stat.st_mode & 0o1777 | 0o700;
    if let Some(acl) = read_attribute(model, ACCESS_ACL) {
        mode = remove_acl_mask(mode, &acl);
    }
    // The bits that a group other than that of `model` may have.
    let foreign_group_mode = mode & (!GROUP_BITS | (mode & 0o007) << 3);
    let has_chosen_group = fs::fstat(parent)?.st_mode & SETGID_BIT != 0;
    if !parent.create_directory(name, mode)? || mode == foreign_group_mode || has_chosen_group {
        return Ok(());
    }
    let created = parent.open_child(name)?;
    let stat = fs::fstat(&created)?;
    if stat.st_gid != model_stat.st_gid
        && fs::fchown(&created, None, Some(Gid::from_raw(model_stat.st_gid))).is_err()
    {
        let _ = fs::fchmod(
            &created,
            Mode::from_raw_mode(stat.st_mode & foreign_group_mode),
        );
    }
    Ok(())
}

/// What a directory passes on to the entries that are created in it, but not to those that are
/// renamed into it.
pub struct Inheritance {
    /// Its group, if it is setgid.
    group: Option<Gid>,
    default_acl: Option<Vec<u8>>,
}

impl Inheritance {
    /// Reads the setgid bit and the default ACL of `directory`.
    pub fn read(directory: &Dir) -> io::Result<Self> {
        let stat = fs::fstat(directory)?;
        Ok(Self {
            group: (stat.st_mode & SETGID_BIT != 0).then(|| Gid::from_raw(stat.st_gid)),
            default_acl: read_attribute(directory, DEFAULT_ACL),
        })
    }

    /// Gives the tree `name` what it would have inherited. Returns `GroupPolicy::Inherit` if this
    /// user may not assign the group, so that only a copy can get it.
    pub fn apply_to_tree(&self, parent: &Dir, name: &OsStr) -> io::Result<GroupPolicy> {
        let mut policy = GroupPolicy::Preserve;
        if self.group.is_none() && self.default_acl.is_none() {
            return Ok(policy);
        }
        // An ACL that did not come from `parent` was set on purpose.
        let keeps_acls = read_attribute(parent, DEFAULT_ACL).is_none();
        visit_tree(parent, name, |entry| {
            if self.apply_to_entry(entry, keeps_acls) == Err(Errno::PERM) {
                policy = GroupPolicy::Inherit;
            }
            Ok(())
        })?;
        Ok(policy)
    }

    /// Returns the result of changing the group.
    fn apply_to_entry(&self, entry: &TreeEntry, keeps_acls: bool) -> rustix::io::Result<()> {
        let file_type = get_file_type(entry.stat);
        let is_directory = file_type.is_dir();
        // A hard link shares its attributes with a file that is not a result.
        if !is_directory && entry.stat.st_nlink > 1 {
            return Ok(());
        }
        let group = self.group.filter(|gid| gid.as_raw() != entry.stat.st_gid);
        let opened =
            (is_directory || file_type.is_file()).then(|| entry.parent.open_file(entry.name));
        let Some(Ok(file)) = opened else {
            return fs::chownat(
                entry.parent,
                entry.name,
                None,
                group,
                AtFlags::SYMLINK_NOFOLLOW,
            );
        };
        let result = group.map_or(Ok(()), |gid| fs::fchown(&file, None, Some(gid)));
        let mut mode = entry.stat.st_mode & 0o1777;
        if let Some(acl) = &self.default_acl
            && !(keeps_acls && read_attribute(&file, ACCESS_ACL).is_some())
            && fs::fsetxattr(&file, ACCESS_ACL, acl, XattrFlags::empty()).is_ok()
        {
            if is_directory {
                let _ = fs::fsetxattr(&file, DEFAULT_ACL, acl, XattrFlags::empty());
            }
            // A default ACL replaces the umask, so the mode that the command asked for applies.
            let requested_mode = [0o666, 0o777]
                .into_iter()
                .find(|requested| requested & !*UMASK == mode);
            mode = fs::fstat(&file)?.st_mode & requested_mode.unwrap_or(mode);
        }
        if is_directory && self.group.is_some() {
            mode |= SETGID_BIT;
        }
        let _ = fs::fchmod(&file, Mode::from_raw_mode(mode));
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mode_without_an_acl_has_the_permissions_of_the_group_entry() {
        let entries = [[1, 0, 6, 0], [2, 0, 6, 0], [4, 0, 4, 0], [0x10, 0, 6, 0]];
        let mut acl = vec![2, 0, 0, 0];
        for entry in entries {
            acl.extend(entry);
            acl.extend([0xff; 4]);
        }
        assert_eq!(remove_acl_mask(0o660, &acl), 0o640);
        assert_eq!(remove_acl_mask(0o664, &[]), 0o604);
    }
}
