//! Mounts: their kind, their mount point and their identity.

use rustix::fs::{self, AtFlags, CWD, StatxAttributes, StatxFlags};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

/// `STATX_MNT_ID`, and `STATX_MNT_ID_UNIQUE`, which a kernel that has it prefers.
const MOUNT_ID_MASK: StatxFlags = StatxFlags::MNT_ID.union(StatxFlags::from_bits_retain(0x4000));

/// What a filesystem's metadata can be trusted for, by its magic number (see statfs(2)).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MountKind {
    /// Its ctime comes from this host's clock, and the kernel knows every writer.
    Local,
    /// Local, but it stores no ctime and no inode numbers.
    Fat,
    /// Served by a process, which may forward to another host.
    Fuse,
    /// Served by another host.
    Network,
}

impl MountKind {
    /// Returns the kind of the filesystem that holds `path`.
    pub fn from_path(path: &Path) -> io::Result<Self> {
        Ok(Self::from_magic(fs::statfs(path)?.f_type as u32))
    }

    /// Returns the kind of the filesystem that holds `fd`.
    pub fn from_fd(fd: impl AsFd) -> io::Result<Self> {
        Ok(Self::from_magic(fs::fstatfs(fd)?.f_type as u32))
    }

    fn from_magic(magic: u32) -> Self {
        match magic {
            // FAT, exFAT.
            0x4d44 | 0x2011_bab0 => Self::Fat,
            0x6573_5546 => Self::Fuse,
            // NFS, SMB, SMB2, CIFS.
            0x6969 | 0x517b | 0xfe53_4d42 | 0xff53_4d42 => Self::Network,
            // 9p, Ceph, AFS, kAFS, Lustre, vboxsf.
            0x0102_1997 | 0x00c3_6400 | 0x5346_414f | 0x6b41_4653 | 0x0bd0_0bd0 | 0x786f_4256 => {
                Self::Network
            }
            _ => Self::Local,
        }
    }

    /// Returns true if files can change without this kernel's knowledge, and calls can hang.
    pub fn is_remote(self) -> bool {
        matches!(self, Self::Fuse | Self::Network)
    }
}

/// Returns true if `path` is the root of a mount. Uses cached attributes.
pub fn is_mount_point(path: &Path) -> bool {
    fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Returns the canonical mount point of the nearest existing ancestor of the absolute `path`.
pub fn find_mount_point(path: &Path) -> PathBuf {
    let canonical = path.ancestors().find_map(|path| path.canonicalize().ok());
    let ancestors = canonical.iter().flat_map(|path| path.ancestors());
    let mut mount_points = ancestors.filter(|path| is_mount_point(path));
    mount_points.next().unwrap_or(Path::new("/")).to_owned()
}

/// Returns the id of the mount that holds `path`. From Linux 6.8, no later mount has the same id.
pub fn get_mount_id(path: &Path) -> io::Result<u64> {
    Ok(fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, MOUNT_ID_MASK)?.stx_mnt_id)
}

/// Identifies a directory and the mount through which it is reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DirectoryIdentity {
    /// See [`get_mount_id`].
    pub mount_id: u64,
    device: (u32, u32),
    inode: u64,
}

impl DirectoryIdentity {
    /// Returns the identity of what `path` leads to.
    pub fn from_path(path: &Path) -> io::Result<Self> {
        Self::read(CWD, path, AtFlags::empty())
    }

    /// Like `from_path`, but does not follow the last component of `path` if it is a symlink.
    pub fn from_entry(path: &Path) -> io::Result<Self> {
        Self::read(CWD, path, AtFlags::SYMLINK_NOFOLLOW)
    }

    /// Returns the identity of the open directory `fd`.
    pub fn from_fd(fd: impl AsFd) -> io::Result<Self> {
        Self::read(fd, Path::new(""), AtFlags::EMPTY_PATH)
    }

    fn read(fd: impl AsFd, path: &Path, flags: AtFlags) -> io::Result<Self> {
        let status = fs::statx(fd, path, flags, StatxFlags::BASIC_STATS | MOUNT_ID_MASK)?;
        Ok(Self {
            mount_id: status.stx_mnt_id,
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
        })
    }
}
