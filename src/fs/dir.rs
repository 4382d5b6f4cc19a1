//! An open directory. Everything below it is reached by descriptor and no symlink is followed, so
//! a user who can write there cannot redirect an operation. A rename never overwrites.

use crate::util::text::escape_for_display;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, RenameFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The maximum length of one path component, in bytes.
pub const NAME_MAX: usize = 255;

/// The maximum depth of a tree that is traversed. It bounds the stack and the open descriptors.
pub const MAX_TREE_DEPTH: usize = 256;

const DIRECTORY_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// An open directory.
pub struct Dir {
    fd: OwnedFd,
    /// The absolute path by which it was opened.
    pub path: PathBuf,
}

/// Converts `ErrorKind::NotFound` to `None`.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Returns the type bits of `stat.st_mode`.
pub fn get_file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Returns true if both have the same device and inode numbers.
pub fn is_same_file(first: &Stat, second: &Stat) -> bool {
    (first.st_dev, first.st_ino) == (second.st_dev, second.st_ino)
}

/// Returns the mtime in nanoseconds since 1970, saturated.
pub fn get_mtime_ns(stat: &Stat) -> i64 {
    to_nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64)
}

/// Returns the ctime in nanoseconds since 1970, saturated.
pub fn get_ctime_ns(stat: &Stat) -> i64 {
    to_nanoseconds(stat.st_ctime, stat.st_ctime_nsec as i64)
}

fn to_nanoseconds(seconds: i64, nanoseconds: i64) -> i64 {
    seconds
        .saturating_mul(1_000_000_000)
        .saturating_add(nanoseconds)
}

/// Returns the parent of `path`, which may be empty, and its last component.
pub fn split_path(path: &Path) -> (&Path, &OsStr) {
    (
        path.parent().unwrap_or(Path::new("")),
        path.file_name().unwrap_or_default(),
    )
}

/// Fails if `depth` exceeds [`MAX_TREE_DEPTH`].
pub fn check_depth(depth: usize) -> io::Result<()> {
    if depth > MAX_TREE_DEPTH {
        let message = format!("the tree is more than {MAX_TREE_DEPTH} directories deep");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    Ok(())
}

impl Dir {
    /// Opens a path that the operator configured, so symlinks in it are followed.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            fd: fs::open(path, DIRECTORY_FLAGS, Mode::empty())?,
            path: std::path::absolute(path)?,
        })
    }

    /// Opens the subdirectory `name`. Fails with `NotADirectory` for a symlink or a file.
    pub fn open_child(&self, name: &OsStr) -> io::Result<Self> {
        let flags = DIRECTORY_FLAGS | OFlags::NOFOLLOW;
        match fs::openat(&self.fd, name, flags, Mode::empty()) {
            Ok(fd) => Ok(Self {
                fd,
                path: self.path.join(name),
            }),
            Err(Errno::NOTDIR | Errno::LOOP) => Err(io::Error::new(
                ErrorKind::NotADirectory,
                format!(
                    "{} is a symlink or a file, not a directory",
                    escape_for_display(name)
                ),
            )),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Opens the relative `path`, following no symlink. An empty `path` opens this directory
    /// again, with its own read position.
    pub fn open_subdirectory(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let mut names = path.iter();
        let Some(first) = names.next() else {
            return Ok(Self {
                fd: fs::openat(&self.fd, c".", DIRECTORY_FLAGS, Mode::empty())?,
                path: self.path.clone(),
            });
        };
        if names.clone().next().is_some() {
            let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
            match fs::openat2(&self.fd, path, DIRECTORY_FLAGS, Mode::empty(), resolve) {
                Ok(fd) => {
                    let path = self.path.join(path);
                    return Ok(Self { fd, path });
                }
                Err(Errno::NOENT) => return Err(Errno::NOENT.into()),
                // The loop names the offending component, and works where `openat2` is missing.
                Err(_) => {}
            }
        }
        names.try_fold(self.open_child(first)?, |dir, name| dir.open_child(name))
    }

    /// Opens the subdirectory `name`, first restoring its owner's permissions if a command or an
    /// unpacked archive has removed them.
    pub fn open_writable_child(&self, name: &OsStr) -> io::Result<Self> {
        let child = match self.open_child(name) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                // Root never gets here, so following a symlink would gain nobody a privilege.
                let mode = Mode::from_raw_mode(self.stat_entry(name)?.st_mode);
                let _ = fs::chmodat(&self.fd, name, mode | Mode::RWXU, AtFlags::empty());
                self.open_child(name)?
            }
            other => other?,
        };
        let mode = Mode::from_raw_mode(fs::fstat(&child)?.st_mode);
        if !mode.contains(Mode::RWXU) {
            let _ = fs::fchmod(&child, mode | Mode::RWXU);
        }
        Ok(child)
    }

    /// Creates the directory `name`. Returns false if an entry of that name exists.
    pub fn create_directory(&self, name: &OsStr, mode: u32) -> io::Result<bool> {
        match fs::mkdirat(&self.fd, name, Mode::from_raw_mode(mode)) {
            Ok(()) => Ok(true),
            Err(Errno::EXIST) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Opens the relative `path`, creating each missing component with `mode`.
    pub fn create_subdirectory(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<Self> {
        let mut current: Option<Self> = None;
        for name in path.as_ref() {
            let parent = current.as_ref().unwrap_or(self);
            current = Some(match ignore_not_found(parent.open_child(name))? {
                Some(child) => child,
                None => {
                    parent.create_directory(name, mode)?;
                    parent.open_child(name)?
                }
            });
        }
        current.map_or_else(|| self.open_subdirectory(""), Ok)
    }

    /// Returns the status of `name`, which is not followed if it is a symlink.
    pub fn stat_entry(&self, name: &OsStr) -> io::Result<Stat> {
        Ok(fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Returns the status of `name`, or `None` if no entry has or can have that name.
    pub fn find_entry(&self, name: &OsStr) -> io::Result<Option<Stat>> {
        match fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Ok(Some(stat)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Opens `name` for reading. Does not block on a FIFO, and fails on a symlink.
    pub fn open_file(&self, name: &OsStr) -> io::Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(fs::openat(&self.fd, name, flags, Mode::empty())?.into())
    }

    /// Creates `name` for writing. Fails if it exists.
    pub fn create_file(&self, name: &OsStr, mode: u32) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(fs::openat(&self.fd, name, flags, Mode::from_raw_mode(mode))?.into())
    }

    /// Returns the content of the file `name`, or `None` if it does not exist.
    pub fn read_file(&self, name: &OsStr) -> io::Result<Option<Vec<u8>>> {
        let Some(mut file) = ignore_not_found(self.open_file(name))? else {
            return Ok(None);
        };
        let mut content = Vec::new();
        file.read_to_end(&mut content)?;
        Ok(Some(content))
    }

    /// Creates or truncates the private file `name`, and writes `content` to it.
    pub fn write_file(&self, name: &OsStr, content: &[u8]) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW;
        let mut file = match fs::openat(
            &self.fd,
            name,
            flags | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        ) {
            // The client of a share has cached an entry that another host has removed.
            Err(Errno::NOENT | Errno::STALE) => self.create_file(name, 0o600)?,
            opened => File::from(opened?),
        };
        file.write_all(content)?;
        Ok(file)
    }

    /// Writes `content` over the start of the existing file `name`, which is never empty meanwhile.
    pub fn overwrite_file(&self, name: &OsStr, content: &[u8]) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file = File::from(fs::openat(&self.fd, name, flags, Mode::empty())?);
        file.write_all(content)?;
        Ok(file)
    }

    /// Calls `visit` for each entry, in constant memory. The directory must not have been listed
    /// since it was opened.
    pub fn visit_entries(
        &self,
        mut visit: impl FnMut(&OsStr, FileType) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut entries = RawDir::new(&self.fd, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let file_type = match entry.file_type() {
                _ if name == "." || name == ".." => continue,
                FileType::Unknown => self
                    .stat_entry(name)
                    .map_or(FileType::Unknown, |stat| get_file_type(&stat)),
                known => known,
            };
            if visit(name, file_type).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Returns the entries, sorted by name. The precondition is that of `visit_entries`.
    #[inline(never)] // Keeps the read buffer out of the stack frames of recursive callers.
    pub fn list_entries(&self) -> io::Result<Vec<(OsString, FileType)>> {
        let mut entries = Vec::new();
        self.visit_entries(|name, file_type| {
            entries.push((name.to_owned(), file_type));
            ControlFlow::Continue(())
        })?;
        entries.sort_unstable_by(|first, second| first.0.cmp(&second.0));
        Ok(entries)
    }

    /// Renames `name` to `new_name` in `target`. Fails with `AlreadyExists` if that is taken.
    pub fn rename_entry(&self, name: &OsStr, target: &Self, new_name: &OsStr) -> io::Result<()> {
        match fs::renameat_with(&self.fd, name, &target.fd, new_name, RenameFlags::NOREPLACE) {
            // NFS and some FUSE filesystems do not support the flag.
            Err(Errno::INVAL) if target.find_entry(new_name)?.is_some() => Err(Errno::EXIST.into()),
            Err(Errno::INVAL) => Ok(fs::renameat(&self.fd, name, &target.fd, new_name)?),
            other => Ok(other?),
        }
    }

    /// Removes the file or tree `name`, if it exists. Fails rather than enter another mount.
    pub fn remove_tree(&self, name: &OsStr) -> io::Result<()> {
        self.remove_tree_at_depth(name, 0)
    }

    fn remove_tree_at_depth(&self, name: &OsStr, depth: usize) -> io::Result<()> {
        match fs::unlinkat(&self.fd, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => return Ok(()),
            Err(Errno::ISDIR) => {}
            Err(errno) => return Err(errno.into()),
        }
        match fs::unlinkat(&self.fd, name, AtFlags::REMOVEDIR) {
            Ok(()) | Err(Errno::NOENT) => return Ok(()),
            // A mount point gives EBUSY even if it is not empty.
            Err(Errno::BUSY) => return Err(Errno::BUSY.into()),
            Err(_) => check_depth(depth)?,
        }
        let child = self.open_writable_child(name)?;
        for (entry, _) in child.list_entries()? {
            child.remove_tree_at_depth(&entry, depth + 1)?;
        }
        self.remove_directory(name)
    }

    /// Removes the directory `name`. Fails unless it is empty.
    pub fn remove_directory(&self, name: &OsStr) -> io::Result<()> {
        Ok(fs::unlinkat(&self.fd, name, AtFlags::REMOVEDIR)?)
    }

    /// Flushes the directory's entries. Succeeds on a filesystem that cannot, such as vboxsf.
    pub fn sync_entries(&self) -> io::Result<()> {
        match fs::fsync(&self.fd) {
            Ok(()) | Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
