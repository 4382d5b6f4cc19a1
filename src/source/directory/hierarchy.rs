//! The open directory of a job, with what is known about its subdirectories: their mounts, and
//! which of them are not input.

use super::destinations::{Destinations, stat_directory};
use super::filter::{EntryClass, Filter};
use super::names::ARIA2_SUFFIX;
use crate::fs::dir::{Dir, split_path};
use crate::fs::mount::MountKind;
use crate::store::claimed::WORKING_DIRECTORY;
use rustix::fs::{AtFlags, FileType, StatxAttributes};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Bounds the descriptors that one job holds during an operation.
const MAX_CACHED_DIRECTORIES: usize = 32;

/// The reason for skipping an entry that aria2 is downloading.
pub const ARIA2_REASON: &str = "an unfinished download, with an .aria2 file beside it";

/// Returns true if `error` means that a path does not lead to a directory.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// What a walk reports.
pub enum WalkEntry<'a> {
    /// A directory that is about to be listed.
    Directory(&'a Path),
    /// An entry that is not searched.
    Leaf(&'a Path, EntryClass),
    /// A subdirectory that cannot be listed.
    Unreadable(&'a Path, io::Error),
}

/// The job's directory. Paths are relative to it.
pub struct Hierarchy {
    /// The directory.
    pub root: Arc<Dir>,
    /// Classifies names.
    pub filter: Arc<Filter>,
    /// The current and former destinations.
    pub destinations: Destinations,
    root_kind: MountKind,
    sub_mounts: BTreeMap<PathBuf, MountKind>,
    /// Subdirectories whose files are not input, although they may be queued.
    excluded_directories: HashSet<PathBuf>,
    /// The subdirectories that the present operation has opened.
    cached_directories: HashMap<OsString, Arc<Dir>>,
    /// Whether a walk or an event has shown an aria2 control file. Until then, no entry on a local
    /// filesystem is checked for one.
    pub has_seen_download: bool,
    takes_all_files: bool,
}

impl Hierarchy {
    /// Creates the hierarchy of `root`, with no subdirectory or destination known.
    pub fn new(root: Arc<Dir>, filter: Arc<Filter>) -> io::Result<Self> {
        Ok(Self {
            root_kind: MountKind::from_fd(&root)?,
            takes_all_files: filter
                .get_owner(EntryClass::Item)
                .is_some_and(|own| own.all_files),
            root,
            filter,
            destinations: Destinations::default(),
            sub_mounts: BTreeMap::new(),
            excluded_directories: HashSet::new(),
            cached_directories: HashMap::new(),
            has_seen_download: false,
        })
    }

    /// Forgets what a full walk finds again, and reads the identities of the destinations.
    pub fn begin_scan(&mut self) {
        self.cached_directories.clear();
        self.excluded_directories.clear();
        self.destinations.refresh_external_identities();
        self.destinations.refresh_internal_identities(&self.root);
    }

    /// Returns the innermost sub-mount that holds `path`.
    pub fn find_sub_mount<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        if self.sub_mounts.is_empty() {
            return None;
        }
        path.ancestors()
            .find(|ancestor| self.sub_mounts.contains_key(*ancestor))
    }

    /// Returns the kind of the filesystem that holds `path`.
    pub fn get_mount_kind(&self, path: &Path) -> MountKind {
        let sub_mount = self.find_sub_mount(path);
        sub_mount.map_or(self.root_kind, |sub_mount| self.sub_mounts[sub_mount])
    }

    /// Returns true if the directory or a sub-mount is on a network or FUSE filesystem.
    pub fn has_remote_mount(&self) -> bool {
        self.root_kind.is_remote() || self.sub_mounts.values().any(|kind| kind.is_remote())
    }

    /// Opens the subdirectory `path`. An excluded one is reported as `NotFound`.
    pub fn open_directory(&mut self, path: &Path) -> io::Result<Arc<Dir>> {
        if path.as_os_str().is_empty() {
            return Ok(self.root.clone());
        }
        if let Some(directory) = self.cached_directories.get(path.as_os_str()) {
            return Ok(directory.clone());
        }
        if self.is_excluded(path) {
            return Err(ErrorKind::NotFound.into());
        }
        let directory = Arc::new(self.root.open_subdirectory(path)?);
        self.cache_directory(path, &directory);
        Ok(directory)
    }

    fn cache_directory(&mut self, path: &Path, directory: &Arc<Dir>) {
        if self.cached_directories.len() >= MAX_CACHED_DIRECTORIES {
            self.cached_directories.clear();
        }
        self.cached_directories
            .insert(path.into(), directory.clone());
    }

    /// Closes the cached subdirectories, which may be renamed or unmounted before their next use.
    pub fn close_cached_directories(&mut self) {
        self.cached_directories.clear();
    }

    fn is_excluded(&self, path: &Path) -> bool {
        !self.excluded_directories.is_empty()
            && path
                .ancestors()
                .any(|ancestor| self.excluded_directories.contains(ancestor))
    }

    /// Hides the files below `path` until it is walked again.
    pub fn exclude_directory(&mut self, path: &Path) {
        self.cached_directories.clear();
        self.excluded_directories.insert(path.to_owned());
    }

    /// Returns true if aria2's control file is beside `path`, whose directory is `parent`.
    pub fn is_aria2_download(&self, parent: &Dir, path: &Path) -> bool {
        if self.takes_all_files || !self.has_seen_download && !self.get_mount_kind(path).is_remote()
        {
            return false;
        }
        let mut control_name = split_path(path).1.to_owned();
        control_name.push(ARIA2_SUFFIX);
        parent.stat_entry(&control_name).is_ok()
    }

    /// Records the mount of the subdirectory `path`, and returns why it is not input.
    pub fn examine_directory(
        &mut self,
        parent: &Dir,
        path: &Path,
    ) -> io::Result<Option<&'static str>> {
        let name = split_path(path).1;
        let status = stat_directory(parent, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW)?;
        if self.destinations.is_destination(&self.root, path, &status) {
            return Ok(Some("a current or former destination"));
        }
        if status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            let kind = MountKind::from_fd(parent.open_child(name)?)?;
            self.sub_mounts.insert(path.to_owned(), kind);
        } else {
            self.sub_mounts.remove(path);
        }
        let lock = Path::new(name).join(WORKING_DIRECTORY).join("lock");
        if parent.stat_entry(lock.as_os_str()).is_ok() {
            return Ok(Some(
                "another job claims files from it (it has .working/lock)",
            ));
        }
        Ok(self.is_aria2_download(parent, path).then_some(ARIA2_REASON))
    }

    /// Opens `path` for listing, or returns why it is not input.
    fn enter_directory(&mut self, path: &Path) -> io::Result<Result<Arc<Dir>, &'static str>> {
        if path.as_os_str().is_empty() {
            return Ok(Ok(Arc::new(self.root.open_subdirectory(path)?)));
        }
        let (parent_path, name) = split_path(path);
        let parent = self.open_directory(parent_path)?;
        if let Some(reason) = self.examine_directory(&parent, path)? {
            self.exclude_directory(path);
            return Ok(Err(reason));
        }
        self.excluded_directories.remove(path);
        let directory = Arc::new(parent.open_child(name)?);
        self.cache_directory(path, &directory);
        Ok(Ok(directory))
    }
}

/// Visits everything below `start` that the job could select. `owner` is passed on to `visit`.
/// Fails only if the job's directory itself cannot be listed.
pub fn walk_directory<T: AsMut<Hierarchy>>(
    owner: &mut T,
    start: &Path,
    mut visit: impl FnMut(&mut T, WalkEntry) -> ControlFlow<()>,
) -> io::Result<()> {
    let filter = owner.as_mut().filter.clone();
    let mut pending = vec![start.to_owned()];
    let mut flow = ControlFlow::Continue(());
    while flow.is_continue()
        && let Some(directory_path) = pending.pop()
    {
        let result = match owner.as_mut().enter_directory(&directory_path) {
            Ok(Ok(directory)) => {
                if visit(owner, WalkEntry::Directory(&directory_path)).is_break() {
                    break;
                }
                let mut path = PathBuf::new();
                directory.visit_entries(|name, file_type: FileType| {
                    path.clone_from(&directory_path);
                    path.push(name);
                    if name.as_bytes().ends_with(ARIA2_SUFFIX.as_bytes()) {
                        owner.as_mut().has_seen_download = true;
                    }
                    match filter.classify_entry(&path, file_type) {
                        EntryClass::Subdirectory => pending.push(path.clone()),
                        class => flow = visit(owner, WalkEntry::Leaf(&path, class)),
                    }
                    flow
                })
            }
            Ok(Err(reason)) => {
                flow = visit(
                    owner,
                    WalkEntry::Leaf(&directory_path, EntryClass::Skipped(reason)),
                );
                Ok(())
            }
            Err(error) => Err(error),
        };
        match result {
            Err(error) if directory_path.as_os_str().is_empty() => return Err(error),
            Err(error) if !is_absent(&error) => {
                flow = visit(owner, WalkEntry::Unreadable(&directory_path, error));
            }
            _ => {}
        }
    }
    Ok(())
}
