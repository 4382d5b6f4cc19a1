//! A private directory that holds the directories of runs: claims and `{out}`.

use crate::fs::dir::{Dir, ignore_not_found};
use crate::fs::mount::{DirectoryIdentity, MountKind};
use crate::fs::transfer::is_transfer_remnant;
use crate::util::lock_mutex;
use rustix::fs::{FileType, Stat};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

const MAX_SPARE_COUNT: usize = 256;

/// A directory that has grown beyond this size is slow to list even when it is empty.
const MAX_REUSED_DIRECTORY_BYTES: i64 = 64 * 1024;

/// A spare directory keeps its last path until it is reused, so one that is older is listed again.
const MAX_UNCHECKED_SPARE_AGE: Duration = Duration::from_millis(10);

/// An emptied directory. Renaming it costs a fraction of creating one and removing another.
struct Spare {
    name: OsString,
    /// The chain of empty subdirectories in it.
    subdirectory: PathBuf,
    released_at: Instant,
}

/// Why a path is expected in a run's directory.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Input,
    Ancestor,
}

/// The relative paths of the inputs and sidecars in a directory.
#[derive(Default)]
pub struct ExpectedPaths(HashMap<PathBuf, Role>);

impl ExpectedPaths {
    /// Adds an input or a sidecar.
    pub fn add_input(&mut self, path: PathBuf) {
        self.add_directory(path.parent().unwrap_or(Path::new("")));
        self.0.insert(path, Role::Input);
    }

    fn add_directory(&mut self, path: &Path) {
        for ancestor in path.ancestors() {
            if ancestor.as_os_str().is_empty() || self.0.contains_key(ancestor) {
                break;
            }
            self.0.insert(ancestor.to_owned(), Role::Ancestor);
        }
    }
}

/// Entries that a command has created in one directory.
#[derive(Clone)]
pub struct CreatedEntries {
    /// The run's directory, in the workspace.
    pub directory_name: OsString,
    /// The subdirectory of that directory which holds the entries.
    pub subdirectory: PathBuf,
    /// At least one.
    pub entries: Vec<(OsString, FileType)>,
}

impl CreatedEntries {
    /// Returns the path of the entries' directory, relative to the workspace.
    pub fn get_path(&self) -> PathBuf {
        Path::new(&self.directory_name).join(&self.subdirectory)
    }
}

/// What a run's directory holds besides its inputs.
#[derive(Default)]
pub struct Listing {
    /// Results or leftovers.
    pub created: Vec<CreatedEntries>,
    /// Whether the directory exists as it was created, and is empty once `created` is moved.
    pub is_reusable: bool,
}

/// A directory of run directories.
pub struct Workspace {
    /// The directory.
    pub dir: Dir,
    /// Its filesystem.
    pub mount_kind: MountKind,
    /// Its identity when it was opened.
    pub identity: DirectoryIdentity,
    directory_mode: u32,
    /// The mode, owner and group of a new directory.
    initial_attributes: OnceLock<[u32; 3]>,
    spares: Mutex<Vec<Spare>>,
    /// Directories that could not be removed yet, such as one with a deleted file that is open.
    unremoved: Mutex<Vec<OsString>>,
}

fn get_attributes(stat: &Stat) -> [u32; 3] {
    [stat.st_mode, stat.st_uid, stat.st_gid]
}

/// Returns the number of leading components that two paths share.
fn count_common_components(first: &Path, second: &Path) -> usize {
    let pairs = first.iter().zip(second);
    pairs.take_while(|(first, second)| first == second).count()
}

impl Workspace {
    /// Wraps `dir`, in which directories are created with `directory_mode`.
    pub fn new(dir: Dir, directory_mode: u32) -> io::Result<Self> {
        Ok(Self {
            mount_kind: MountKind::from_fd(&dir)?,
            identity: DirectoryIdentity::from_fd(&dir)?,
            dir,
            directory_mode,
            initial_attributes: OnceLock::new(),
            spares: Mutex::default(),
            unremoved: Mutex::default(),
        })
    }

    /// Provides the directory `name`, which holds only the empty chain `subdirectory`. Fails with
    /// `AlreadyExists` if `name` is taken.
    pub fn acquire_directory(&self, name: &OsStr, subdirectory: &Path) -> io::Result<()> {
        let path = Path::new(name);
        let mut existing_count = 0;
        match self.reuse_spare(name, subdirectory) {
            Some(mut chain) => {
                existing_count = count_common_components(&chain, subdirectory);
                for _ in existing_count..chain.iter().count() {
                    self.dir.remove_directory(path.join(&chain).as_os_str())?;
                    chain.pop();
                }
            }
            None if !self.dir.create_directory(name, self.directory_mode)? => {
                return Err(ErrorKind::AlreadyExists.into());
            }
            None if self.initial_attributes.get().is_none() => {
                let attributes = get_attributes(&self.dir.stat_entry(name)?);
                self.initial_attributes.get_or_init(|| attributes);
            }
            None => {}
        }
        let mut current = path.to_owned();
        for (index, component) in subdirectory.iter().enumerate() {
            current.push(component);
            if index >= existing_count {
                self.dir
                    .create_directory(current.as_os_str(), self.directory_mode)?;
            }
        }
        Ok(())
    }

    /// Renames the spare that is most similar to `subdirectory` to `name`, and returns its chain.
    fn reuse_spare(&self, name: &OsStr, subdirectory: &Path) -> Option<PathBuf> {
        let spare = {
            let mut spares = lock_mutex(&self.spares);
            let exact_index = spares
                .iter()
                .rposition(|spare| spare.subdirectory.as_os_str() == subdirectory.as_os_str());
            let index = exact_index.or_else(|| {
                (0..spares.len()).min_by_key(|&index| {
                    let chain = &spares[index].subdirectory;
                    let common_count = count_common_components(chain, subdirectory);
                    chain.iter().count() as isize - 2 * common_count as isize
                })
            })?;
            spares.remove(index)
        };
        if self.dir.rename_entry(&spare.name, &self.dir, name).is_err() {
            self.remove_empty_chain(&spare.name, &spare.subdirectory);
            return None;
        }
        if spare.released_at.elapsed() > MAX_UNCHECKED_SPARE_AGE {
            let mut expected = ExpectedPaths::default();
            expected.add_directory(&spare.subdirectory);
            let listing = self.list_directory(name, &expected);
            if !listing.is_ok_and(|listing| listing.is_reusable && listing.created.is_empty()) {
                let _ = self.dir.rename_entry(name, &self.dir, &spare.name);
                self.remove_empty_chain(&spare.name, &spare.subdirectory);
                return None;
            }
        }
        Some(spare.subdirectory)
    }

    /// Gives up the directory `name`, which should hold only the empty chain `subdirectory`. If it
    /// `is_reusable`, that is known, and no process of its run exists.
    pub fn release_directory(&self, name: &OsStr, subdirectory: &Path, is_reusable: bool) {
        if is_reusable && !self.mount_kind.is_remote() {
            let mut spares = lock_mutex(&self.spares);
            if spares.len() < MAX_SPARE_COUNT {
                spares.push(Spare {
                    name: name.to_owned(),
                    subdirectory: subdirectory.to_owned(),
                    released_at: Instant::now(),
                });
                return;
            }
        }
        if !self.remove_empty_chain(name, subdirectory) {
            self.defer_removal(name);
        }
    }

    /// Removes the empty directories from `subdirectory` up to `name`. Returns true if `name` no
    /// longer exists.
    pub fn remove_empty_chain(&self, name: &OsStr, subdirectory: &Path) -> bool {
        for ancestor in subdirectory.ancestors() {
            let path = Path::new(name).join(ancestor);
            if ignore_not_found(self.dir.remove_directory(path.as_os_str())).is_err() {
                return false;
            }
        }
        true
    }

    /// Deletes the directory `name` with its content.
    pub fn discard_directory(&self, name: &OsStr) {
        if self.dir.remove_tree(name).is_err() {
            self.defer_removal(name);
        }
    }

    fn defer_removal(&self, name: &OsStr) {
        let mut unremoved = lock_mutex(&self.unremoved);
        if unremoved.len() < MAX_SPARE_COUNT {
            unremoved.push(name.to_owned());
        }
    }

    /// Removes the spare directories, and those that have become empty since they were released.
    pub fn remove_spares(&self) {
        let spares = std::mem::take(&mut *lock_mutex(&self.spares));
        for spare in spares {
            self.remove_empty_chain(&spare.name, &spare.subdirectory);
        }
        let unremoved = std::mem::take(&mut *lock_mutex(&self.unremoved));
        for name in unremoved {
            self.release_directory(&name, Path::new(""), false);
        }
    }

    /// Lists what the directory `name` holds besides `expected`. A missing one holds nothing. Fails
    /// with `NotADirectory` if a command has replaced it.
    pub fn list_directory(&self, name: &OsStr, expected: &ExpectedPaths) -> io::Result<Listing> {
        let mut listing = Listing {
            created: Vec::new(),
            is_reusable: true,
        };
        let mut ancestor_count = 0;
        if let Some(directory) = self.open_run_directory(&self.dir, name, &mut listing)? {
            let level = (name, Path::new(""));
            ancestor_count = self.list_level(&directory, level, expected, &mut listing)?;
        }
        let roles = expected.0.values();
        listing.is_reusable &=
            roles.filter(|role| **role == Role::Ancestor).count() == ancestor_count;
        Ok(listing)
    }

    fn open_run_directory(
        &self,
        parent: &Dir,
        name: &OsStr,
        listing: &mut Listing,
    ) -> io::Result<Option<Dir>> {
        if let Ok(directory) = parent.open_child(name)
            && let Ok(stat) = rustix::fs::fstat(&directory)
            && self.initial_attributes.get() == Some(&get_attributes(&stat))
        {
            listing.is_reusable &= stat.st_size <= MAX_REUSED_DIRECTORY_BYTES;
            return Ok(Some(directory));
        }
        listing.is_reusable = false;
        ignore_not_found(parent.open_writable_child(name))
    }

    /// Returns the number of expected subdirectories that it has entered.
    fn list_level(
        &self,
        directory: &Dir,
        (directory_name, subdirectory): (&OsStr, &Path),
        expected: &ExpectedPaths,
        listing: &mut Listing,
    ) -> io::Result<usize> {
        let mut entries = Vec::new();
        let mut ancestor_count = 0;
        for (name, file_type) in directory.list_entries()? {
            let path = subdirectory.join(&name);
            match expected.0.get(&path) {
                Some(Role::Input) => {}
                Some(Role::Ancestor) if file_type.is_dir() => {
                    if let Some(child) = self.open_run_directory(directory, &name, listing)? {
                        let level = (directory_name, path.as_path());
                        ancestor_count += 1 + self.list_level(&child, level, expected, listing)?;
                    }
                }
                _ if is_transfer_remnant(&name) => directory.remove_tree(&name)?,
                _ if self.mount_kind.is_remote() && is_deleted(directory, &name, file_type) => {
                    listing.is_reusable = false;
                }
                _ => entries.push((name, file_type)),
            }
        }
        if !entries.is_empty() {
            listing.created.push(CreatedEntries {
                directory_name: directory_name.to_owned(),
                subdirectory: subdirectory.to_owned(),
                entries,
            });
        }
        Ok(ancestor_count)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.remove_spares();
    }
}

/// Returns true if `name`, on a share, is a deleted file that is still open. NFS, FUSE and newer
/// SMB clients rename such a file; otherwise SMB lists it and refuses to open it.
fn is_deleted(directory: &Dir, name: &OsStr, file_type: FileType) -> bool {
    let has_hidden_name = [".nfs", ".fuse_hidden", ".__smb"].iter().any(|prefix| {
        let suffix = name.as_bytes().strip_prefix(prefix.as_bytes());
        suffix.is_some_and(|suffix| suffix.len() >= 4 && suffix.iter().all(u8::is_ascii_hexdigit))
    });
    let is_pending = || matches!(ignore_not_found(directory.open_file(name)), Ok(None));
    has_hidden_name
        || matches!(file_type, FileType::RegularFile | FileType::Unknown) && is_pending()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_inode(workspace: &Workspace, name: &str) -> io::Result<u64> {
        Ok(workspace.dir.stat_entry(name.as_ref())?.st_ino)
    }

    #[test]
    fn spare_is_renamed_and_gets_the_requested_subdirectories() -> io::Result<()> {
        let temp_directory = tempfile::tempdir()?;
        let workspace = Workspace::new(Dir::open(temp_directory.path())?, 0o700)?;
        workspace.acquire_directory("first".as_ref(), "a/b".as_ref())?;
        let inode = get_inode(&workspace, "first/a")?;
        workspace.release_directory("first".as_ref(), "a/b".as_ref(), true);
        workspace.acquire_directory("second".as_ref(), "a/c".as_ref())?;
        assert_eq!(get_inode(&workspace, "second/a")?, inode);
        assert!(temp_directory.path().join("second/a/c").is_dir());
        assert!(!temp_directory.path().join("second/a/b").exists());
        assert!(!temp_directory.path().join("first").exists());
        Ok(())
    }

    #[test]
    fn spare_that_was_written_to_is_neither_reused_nor_removed() -> io::Result<()> {
        let temp_directory = tempfile::tempdir()?;
        let workspace = Workspace::new(Dir::open(temp_directory.path())?, 0o700)?;
        workspace.acquire_directory("first".as_ref(), "".as_ref())?;
        workspace.release_directory("first".as_ref(), "".as_ref(), true);
        lock_mutex(&workspace.spares)[0].released_at -= 2 * MAX_UNCHECKED_SPARE_AGE;
        std::fs::write(temp_directory.path().join("first/late"), "")?;
        workspace.acquire_directory("second".as_ref(), "".as_ref())?;
        assert!(!temp_directory.path().join("second/late").exists());
        assert!(temp_directory.path().join("first/late").exists());
        Ok(())
    }
}
