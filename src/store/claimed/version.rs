//! Reads and compares the versions of inputs.

use crate::fs::dir::{Dir, get_ctime_ns, get_file_type, get_mtime_ns};
use crate::fs::tree::visit_tree;
use crate::model::claim::{ContentVersion, EntryKind};
use crate::util::compute_fingerprint;
use rustix::fs::{FileType, Stat};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

const SAMPLE_BYTES: u64 = 4096;

/// Returns the kind of input that `stat` describes, if it can be one.
pub fn get_entry_kind(stat: &Stat) -> Option<EntryKind> {
    match get_file_type(stat) {
        FileType::RegularFile => Some(EntryKind::File),
        FileType::Directory => Some(EntryKind::Directory),
        _ => None,
    }
}

/// Returns the version of the file that `stat` describes.
pub fn get_file_version(stat: &Stat) -> ContentVersion {
    ContentVersion {
        size: stat.st_size as u64,
        mtime_ns: get_mtime_ns(stat),
        inode: stat.st_ino,
        digest: None,
        tree_ctime_ns: None,
    }
}

/// What is at a path.
#[derive(Clone, Copy)]
pub struct Observation {
    /// `None` for a symlink or a special file.
    pub kind: Option<EntryKind>,
    /// Its version.
    pub version: ContentVersion,
    /// The newest ctime in the file or tree, in nanoseconds.
    pub ctime_ns: i64,
}

impl Observation {
    /// Observes the entry `name`, whose status is `stat`. Reads a whole tree.
    pub fn read(parent: &Dir, name: &OsStr, stat: &Stat) -> io::Result<Self> {
        Self::read_older_files(parent, name, stat, i64::MAX)
    }

    /// Like `read`, but ignores the files of a tree whose mtime is after `max_mtime_ns`.
    pub fn read_older_files(
        parent: &Dir,
        name: &OsStr,
        stat: &Stat,
        max_mtime_ns: i64,
    ) -> io::Result<Self> {
        let mut observation = Self {
            kind: get_entry_kind(stat),
            version: get_file_version(stat),
            ctime_ns: get_ctime_ns(stat),
        };
        if observation.kind != Some(EntryKind::Directory) {
            return Ok(observation);
        }
        let (mut size, mut mtime_ns, mut digest) = (0_u64, 0, 0_u64);
        visit_tree(parent, name, |entry| {
            observation.ctime_ns = observation.ctime_ns.max(get_ctime_ns(entry.stat));
            let file = get_file_version(entry.stat);
            if !get_file_type(entry.stat).is_dir() && file.mtime_ns <= max_mtime_ns {
                size = size.saturating_add(file.size);
                mtime_ns = file.mtime_ns.max(mtime_ns);
                digest = digest.wrapping_add(compute_fingerprint(&[
                    entry.relative_path.as_os_str().as_bytes(),
                    &file.size.to_le_bytes(),
                    &file.mtime_ns.to_le_bytes(),
                ]));
            }
            Ok(())
        })?;
        observation.version = ContentVersion {
            size,
            mtime_ns,
            inode: stat.st_ino,
            digest: Some(digest),
            tree_ctime_ns: Some(observation.ctime_ns),
        };
        Ok(observation)
    }

    /// Observes the entry `name`, if it exists.
    pub fn find(parent: &Dir, name: &OsStr) -> io::Result<Option<Self>> {
        let stat = parent.find_entry(name)?;
        stat.map(|stat| Self::read(parent, name, &stat)).transpose()
    }

    /// Returns true if this is a `kind` with the content of `version`.
    pub fn matches(&self, kind: EntryKind, version: &ContentVersion) -> bool {
        self.kind == Some(kind)
            && (self.version.size, self.version.mtime_ns) == (version.size, version.mtime_ns)
            && (kind == EntryKind::File || self.version.digest == version.digest)
    }
}

/// Returns a hash of the first and last block of the first `size` bytes of the file `name`.
/// Appending to the file does not change it.
pub fn sample_content(parent: &Dir, name: &OsStr, size: u64) -> Option<u64> {
    let file = parent.open_file(name).ok()?;
    let length = size.min(SAMPLE_BYTES);
    let (mut head, mut tail) = (vec![0; length as usize], vec![0; length as usize]);
    file.read_exact_at(&mut head, 0).ok()?;
    file.read_exact_at(&mut tail, size - length).ok()?;
    Some(compute_fingerprint(&[&head, &tail]))
}
