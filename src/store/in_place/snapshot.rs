//! The metadata of a file or tree at one moment, and the hash of its content.

use crate::config::directory::Sidecar;
use crate::fs::dir::{
    Dir, check_depth, get_ctime_ns, get_file_type, get_mtime_ns, ignore_not_found, split_path,
};
use crate::model::version::FileVersion;
use crate::util::cancellation::CancellationToken;
use crate::util::compute_fingerprint;
use rustix::fs::{self, AtFlags, FileType, Stat, StatxFlags};
use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

const READ_BUFFER_BYTES: usize = 128 * 1024;

/// Where the attributes of an entry may come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttributeSource {
    /// The kernel's cache, which is always current on a local filesystem.
    Cache,
    /// The server of a network or FUSE filesystem.
    Server,
}

/// Returns the status of `name`, or `None` if it does not exist.
pub fn read_status(
    parent: &Dir,
    name: &OsStr,
    source: AttributeSource,
) -> io::Result<Option<Stat>> {
    if source == AttributeSource::Server {
        // This refreshes the cache. The call below reports any error.
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
        let _ = fs::statx(parent, name, flags, StatxFlags::BASIC_STATS);
    }
    parent.find_entry(name)
}

/// An entry inside a tree.
pub struct TreeEntry<'a> {
    /// The directory that holds it.
    pub parent: &'a Dir,
    /// Its path relative to the top of the tree.
    pub path: &'a Path,
    /// Its name in `parent`.
    pub name: &'a OsStr,
    /// Its status. A symlink is not followed.
    pub stat: &'a Stat,
}

type TreeVisitor<'a> = dyn FnMut(&TreeEntry) -> io::Result<()> + 'a;

/// Calls `visit` for everything below the directory `name`, in the order of the names. Entries
/// that disappear meanwhile are left out.
fn walk_tree(
    parent: &Dir,
    name: &OsStr,
    source: AttributeSource,
    path: &mut PathBuf,
    visit: &mut TreeVisitor,
) -> io::Result<()> {
    check_depth(path.iter().count())?;
    let Some(directory) = ignore_not_found(parent.open_child(name))? else {
        return Ok(());
    };
    for (name, _) in directory.list_entries()? {
        let Some(stat) = read_status(&directory, &name, source)? else {
            continue;
        };
        path.push(&name);
        visit(&TreeEntry {
            parent: &directory,
            path,
            name: &name,
            stat: &stat,
        })?;
        if get_file_type(&stat) == FileType::Directory {
            walk_tree(&directory, &name, source, path, visit)?;
        }
        path.pop();
    }
    Ok(())
}

/// Hashes `fields` in a way that is the same in every release, so the result may be stored.
pub fn hash_fields<const N: usize>(seed: u64, fields: [i64; N]) -> u64 {
    xxh3_64_with_seed(fields.map(i64::to_le_bytes).as_flattened(), seed)
}

/// How a [`Snapshot`] relates to a [`FileVersion`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison {
    /// The content is the same.
    Same,
    /// The content differs.
    Different,
    /// The metadata differs, and only a hash can tell whether the content does.
    NeedsHash,
}

/// The metadata of a regular file, or the combined metadata of a tree.
#[derive(Clone, Copy)]
pub struct Snapshot {
    /// The status of the file, or of the top directory.
    pub stat: Stat,
    /// Covers every size, mtime and ctime.
    pub fingerprint: u64,
    /// Covers the size and mtime of everything but directories.
    pub mtime_fingerprint: u64,
    /// The total size of the regular files.
    pub size: u64,
    /// The newest ctime.
    pub ctime_ns: i64,
    /// Whether a file has no bytes, or a tree has nothing but directories.
    pub is_empty: bool,
}

impl Snapshot {
    /// Creates the snapshot of a regular file.
    pub fn from_file(stat: Stat) -> Self {
        let mtime_fingerprint = hash_fields(0, [stat.st_size, get_mtime_ns(&stat)]);
        let ctime_ns = get_ctime_ns(&stat);
        Self {
            stat,
            fingerprint: hash_fields(mtime_fingerprint, [ctime_ns]),
            mtime_fingerprint,
            size: stat.st_size as u64,
            ctime_ns,
            is_empty: stat.st_size == 0,
        }
    }

    /// Walks the directory `name`, whose status is `stat`, and calls `visit` for each entry.
    pub fn from_tree(
        parent: &Dir,
        name: &OsStr,
        stat: Stat,
        source: AttributeSource,
        mut visit: impl FnMut(&TreeEntry),
    ) -> io::Result<Self> {
        let ctime_ns = get_ctime_ns(&stat);
        let mut tree = Self {
            stat,
            fingerprint: hash_fields(0, [ctime_ns]),
            mtime_fingerprint: 0,
            size: 0,
            ctime_ns,
            is_empty: true,
        };
        walk_tree(parent, name, source, &mut PathBuf::new(), &mut |entry| {
            let path_hash = xxh3_64(entry.path.as_os_str().as_bytes()) as i64;
            let own = Self::from_file(*entry.stat);
            let file_type = get_file_type(entry.stat);
            let is_directory = file_type == FileType::Directory;
            let content = if is_directory {
                0
            } else {
                own.mtime_fingerprint
            };
            tree.fingerprint = hash_fields(tree.fingerprint, [path_hash, own.fingerprint as i64]);
            tree.mtime_fingerprint =
                hash_fields(tree.mtime_fingerprint, [path_hash, content as i64]);
            tree.ctime_ns = tree.ctime_ns.max(own.ctime_ns);
            tree.is_empty &= is_directory;
            if file_type == FileType::RegularFile {
                tree.size = tree.size.wrapping_add(own.size);
            }
            visit(entry);
            Ok(())
        })?;
        Ok(tree)
    }

    /// Returns the snapshot of `name`, or `None` if it is neither a regular file nor a directory.
    pub fn capture(parent: &Dir, name: &OsStr) -> io::Result<Option<Self>> {
        let Some(stat) = parent.find_entry(name)? else {
            return Ok(None);
        };
        match get_file_type(&stat) {
            FileType::RegularFile => Ok(Some(Self::from_file(stat))),
            FileType::Directory => {
                Self::from_tree(parent, name, stat, AttributeSource::Cache, |_| {}).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Returns the version without a content hash.
    pub fn to_unhashed_version(self) -> FileVersion {
        FileVersion::Unhashed {
            fingerprint: self.fingerprint,
            mtime_fingerprint: self.mtime_fingerprint,
        }
    }

    /// Reads the content of `name` and returns its version, or `None` if `name` no longer matches
    /// this snapshot afterwards. Fails with `Interrupted` once `cancellation` is cancelled.
    pub fn compute_hashed_version(
        &self,
        parent: &Dir,
        name: &OsStr,
        cancellation: Option<&CancellationToken>,
    ) -> io::Result<Option<FileVersion>> {
        let mut hasher = ContentHasher {
            state: Xxh3Default::new(),
            buffer: vec![0; (self.size as usize).clamp(4096, READ_BUFFER_BYTES)],
            cancellation,
        };
        let result = if get_file_type(&self.stat) == FileType::Directory {
            let mut visit = |entry: &TreeEntry| hasher.add_tree_entry(entry);
            let source = AttributeSource::Cache;
            walk_tree(parent, name, source, &mut PathBuf::new(), &mut visit)
        } else {
            hasher.add_file(parent, name, self.size)
        };
        if Self::capture(parent, name)?.is_none_or(|after| after.fingerprint != self.fingerprint) {
            return Ok(None);
        }
        result?;
        Ok(Some(FileVersion::Hashed {
            fingerprint: self.fingerprint,
            wrapped_size: self.size as u32,
            content_hash: hasher.state.digest(),
        }))
    }

    /// Returns true if the regular file `name` is longer than `version`, and starts with it.
    pub fn has_prefix(&self, parent: &Dir, name: &OsStr, version: FileVersion) -> io::Result<bool> {
        let FileVersion::Hashed {
            wrapped_size,
            content_hash,
            ..
        } = version
        else {
            return Ok(false);
        };
        let growth = u64::from((self.size as u32).wrapping_sub(wrapped_size));
        if !get_file_type(&self.stat).is_file() || !(1..=self.size).contains(&growth) {
            return Ok(false);
        }
        let mut hasher = ContentHasher {
            state: Xxh3Default::new(),
            buffer: vec![0; READ_BUFFER_BYTES],
            cancellation: None,
        };
        hasher.add_file(parent, name, self.size - growth)?;
        Ok(hasher.state.digest() == content_hash)
    }

    /// Compares this snapshot of the relative `path` with `version`. `parent` and `sidecars` are
    /// used only for a legacy version.
    pub fn compare_version(
        &self,
        version: FileVersion,
        parent: &Dir,
        path: &Path,
        sidecars: &[Sidecar],
    ) -> Comparison {
        let is_same = match version {
            FileVersion::Legacy { stamp } => {
                self.matches_legacy_stamp(stamp, parent, path, sidecars)
            }
            FileVersion::Unhashed {
                mtime_fingerprint, ..
            } => mtime_fingerprint == self.mtime_fingerprint,
            FileVersion::Hashed { fingerprint, .. } if fingerprint == self.fingerprint => true,
            FileVersion::Hashed { wrapped_size, .. } if wrapped_size == self.size as u32 => {
                return Comparison::NeedsHash;
            }
            FileVersion::Hashed { .. } => false,
        };
        if is_same {
            Comparison::Same
        } else {
            Comparison::Different
        }
    }

    /// A legacy stamp is a chain over the file and then each sidecar. Any prefix of the chain
    /// matches, so that a sidecar which was added to the job since makes no difference.
    fn matches_legacy_stamp(
        &self,
        expected: u64,
        parent: &Dir,
        path: &Path,
        sidecars: &[Sidecar],
    ) -> bool {
        let mut stamp = compute_legacy_stamp(0, path, &self.stat);
        for sidecar in sidecars {
            if stamp == expected {
                break;
            }
            let name = sidecar.get_name(split_path(path).1);
            if let Ok(stat) = parent.stat_entry(&name) {
                stamp = compute_legacy_stamp(stamp, &path.with_file_name(name), &stat);
            }
        }
        stamp == expected
    }
}

fn compute_legacy_stamp(previous: u64, path: &Path, stat: &Stat) -> u64 {
    let fields = [
        previous as i64,
        stat.st_size,
        get_mtime_ns(stat),
        get_ctime_ns(stat),
    ];
    let fields = fields.map(i64::to_le_bytes);
    compute_fingerprint(&[fields.as_flattened(), path.as_os_str().as_bytes()])
}

struct ContentHasher<'a> {
    state: Xxh3Default,
    buffer: Vec<u8>,
    cancellation: Option<&'a CancellationToken>,
}

impl ContentHasher<'_> {
    /// Reads at most `size` bytes, so that a growing file cannot prolong the call.
    fn add_file(&mut self, parent: &Dir, name: &OsStr, size: u64) -> io::Result<()> {
        self.state.update(&size.to_le_bytes());
        let mut file = parent.open_file(name)?.take(size);
        loop {
            if self.cancellation.is_some_and(|token| token.is_cancelled()) {
                return Err(ErrorKind::Interrupted.into());
            }
            match file.read(&mut self.buffer) {
                Ok(0) => return Ok(()),
                Ok(byte_count) => self.state.update(&self.buffer[..byte_count]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn add_tree_entry(&mut self, entry: &TreeEntry) -> io::Result<()> {
        self.state.update(entry.path.as_os_str().as_bytes());
        self.state.update(&[0]);
        match get_file_type(entry.stat) {
            FileType::RegularFile => {
                self.add_file(entry.parent, entry.name, entry.stat.st_size as u64)?;
            }
            FileType::Symlink => {
                let target = fs::readlinkat(entry.parent, entry.name, Vec::new())?;
                self.state.update(target.as_bytes_with_nul());
            }
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{create_dir_all, write};

    fn hash_entry(parent: &Dir, name: &str) -> io::Result<u64> {
        let snapshot = Snapshot::capture(parent, name.as_ref())?.expect("the entry exists");
        match snapshot.compute_hashed_version(parent, name.as_ref(), None)? {
            Some(FileVersion::Hashed { content_hash, .. }) => Ok(content_hash),
            other => panic!("expected a hashed version, got {other:?}"),
        }
    }

    #[test]
    fn tree_hash_covers_names_and_content_only() -> io::Result<()> {
        let temp = tempfile::tempdir()?;
        let trees = [
            ("original", "x", "one"),
            ("copy", "x", "one"),
            ("renamed", "y", "one"),
            ("edited", "x", "two"),
        ];
        for (tree, name, content) in trees {
            create_dir_all(temp.path().join(tree).join("sub"))?;
            write(temp.path().join(tree).join("sub").join(name), content)?;
        }
        let root = Dir::open(temp.path())?;
        let expected = hash_entry(&root, "original")?;
        assert_eq!(hash_entry(&root, "copy")?, expected);
        assert_ne!(hash_entry(&root, "renamed")?, expected);
        assert_ne!(hash_entry(&root, "edited")?, expected);
        Ok(())
    }

    #[test]
    fn file_that_changed_after_its_snapshot_has_no_hashed_version() -> io::Result<()> {
        let temp = tempfile::tempdir()?;
        let root = Dir::open(temp.path())?;
        write(temp.path().join("a"), "one")?;
        let snapshot = Snapshot::capture(&root, "a".as_ref())?.expect("the file exists");
        write(temp.path().join("a"), "longer")?;
        assert_eq!(
            snapshot.compute_hashed_version(&root, "a".as_ref(), None)?,
            None
        );
        Ok(())
    }

    /// The expected value is from a ledger that release 0.1.0 wrote, with `--sidecar '{/}.ok'`.
    #[test]
    fn legacy_stamp_is_that_of_release_0_1_0() -> io::Result<()> {
        let mut stat = fs::stat(".")?;
        (stat.st_mtime, stat.st_mtime_nsec) = (1_799_265_716, 631_713_459);
        (stat.st_ctime, stat.st_ctime_nsec) = (1_799_265_716, 631_713_459);
        stat.st_size = 2;
        let file_stamp = compute_legacy_stamp(0, "a".as_ref(), &stat);
        stat.st_size = 0;
        let stamp = compute_legacy_stamp(file_stamp, "a.ok".as_ref(), &stat);
        assert_eq!(stamp, 0x74fe_a7df_6f16_bbee);
        Ok(())
    }
}
