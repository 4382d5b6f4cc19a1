//! The directories that hold, or once held, finished files and results. They are never input.
//!
//! They are compared by identity, because a name may be case-insensitive, renamed or bind-mounted.
//!
//! | State key | Meaning |
//! |---|---|
//! | `destination:` + path | A current or former destination, relative to the job's directory |
//! | `destination-id:` + `INODE:BTIME` | A directory that was a destination, under any name |

use crate::config::Job;
use crate::config::directory::{DirectoryConfig, PathAliases};
use crate::fs::dir::Dir;
use crate::ledger::Ledger;
use crate::model::{JobId, StateChanges};
use anyhow::Result;
use rustix::fs::{self, AtFlags, CWD, FileType, Statx, StatxFlags};
use rustix::io::Errno;
use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const PATH_PREFIX: &[u8] = b"destination:";
const IDENTITY_PREFIX: &[u8] = b"destination-id:";

/// Returns the status of `path` with its birth time, from the kernel's cache if possible.
pub fn stat_directory(base: impl AsFd, path: &Path, flags: AtFlags) -> rustix::io::Result<Statx> {
    let mask = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    fs::statx(base, path, flags | AtFlags::STATX_DONT_SYNC, mask)
}

/// Returns an identity that survives a remount and is never reused, if the filesystem has one.
fn get_durable_identity(status: &Statx) -> Option<Vec<u8>> {
    let btime = status.stx_btime;
    let has_btime = status.stx_mask & StatxFlags::BTIME.bits() != 0 && btime.tv_sec != 0;
    has_btime.then(|| format!("{}:{}.{}", status.stx_ino, btime.tv_sec, btime.tv_nsec).into())
}

fn get_device(status: &Statx) -> (u32, u32) {
    (status.stx_dev_major, status.stx_dev_minor)
}

fn get_times(status: &Statx) -> [(i64, u32); 2] {
    [status.stx_mtime, status.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec))
}

fn list_destination_paths(job: &Job) -> Vec<PathBuf> {
    let mut paths = vec![job.output.path.clone()];
    if let Some(config) = job.get_directory().filter(|config| config.claims_files()) {
        paths.extend([config.done.path.clone(), config.failed.path.clone()]);
    }
    paths
}

/// The destinations that one job must not search.
#[derive(Default)]
pub struct Destinations {
    /// Relative to the job's directory.
    current_paths: BTreeSet<PathBuf>,
    former_paths: BTreeSet<PathBuf>,
    /// The job's destinations outside its directory, which a bind mount can bring inside.
    external_paths: Vec<PathBuf>,
    durable_identities: HashSet<Vec<u8>>,
    internal_statuses: Vec<(PathBuf, Statx)>,
    external_statuses: Vec<Statx>,
    unsaved_state: StateChanges,
}

impl Destinations {
    /// Loads the destinations of `job`. On its first start, it inherits those of all other jobs.
    pub fn load(
        job: &Job,
        config: &DirectoryConfig,
        job_id: JobId,
        ledger: &Ledger,
    ) -> Result<Self> {
        let get_relative_path = |path: &Path| {
            let relative_path = config.get_relative_path(&PathAliases::from_path(path));
            relative_path.filter(|path| !path.as_os_str().is_empty())
        };
        let mut loaded = Self {
            current_paths: config.reserved_paths.iter().cloned().collect(),
            ..Self::default()
        };
        loaded.load_state(ledger, job_id)?;
        let saved_paths = loaded.former_paths.clone();
        let saved_identities = loaded.durable_identities.clone();
        if !ledger.get_records(job_id)?.1.has_scanned || saved_paths.is_empty() {
            for stored in ledger.list_jobs()? {
                if stored.spec.dir.is_none() {
                    continue;
                }
                let Ok(other) = Job::from_stored_spec(stored.spec, &stored.base_directory) else {
                    continue;
                };
                // Resolving a path of an unrelated directory could hang on its mount.
                if other
                    .get_directory()
                    .is_some_and(|other| other.real_path == config.real_path)
                {
                    loaded.load_state(ledger, stored.id)?;
                    let paths = list_destination_paths(&other);
                    loaded
                        .former_paths
                        .extend(paths.iter().filter_map(|path| get_relative_path(path)));
                }
            }
        }
        for path in loaded.former_paths.union(&loaded.current_paths) {
            if !saved_paths.contains(path) {
                let key = [PATH_PREFIX, path.as_os_str().as_bytes()].concat();
                loaded.unsaved_state.insert(key, Some(String::new()));
            }
        }
        for identity in loaded.durable_identities.difference(&saved_identities) {
            let key = [IDENTITY_PREFIX, identity].concat();
            loaded.unsaved_state.insert(key, Some(String::new()));
        }
        loaded.former_paths = &loaded.former_paths - &loaded.current_paths;
        if config.selection.recursive || config.takes_directories {
            loaded.external_paths = list_destination_paths(job);
            loaded
                .external_paths
                .retain(|path| get_relative_path(path).is_none());
        }
        Ok(loaded)
    }

    fn load_state(&mut self, ledger: &Ledger, job_id: JobId) -> Result<()> {
        ledger.scan_state_prefix(job_id, PATH_PREFIX, |key, _| {
            self.former_paths
                .insert(OsStr::from_bytes(&key[PATH_PREFIX.len()..]).into());
        })?;
        ledger.scan_state_prefix(job_id, IDENTITY_PREFIX, |key, _| {
            self.durable_identities
                .insert(key[IDENTITY_PREFIX.len()..].to_vec());
        })
    }

    /// Reads the identities of the destinations outside the job's directory. May block.
    pub fn refresh_external_identities(&mut self) {
        let stat = |path: &PathBuf| stat_directory(CWD, path, AtFlags::empty()).ok();
        self.external_statuses = self.external_paths.iter().filter_map(stat).collect();
    }

    /// Reads the identities of the destinations in `root`. A former destination that was removed
    /// is forgotten, so that its name can be used for input.
    pub fn refresh_internal_identities(&mut self, root: &Dir) {
        self.internal_statuses.clear();
        let mut removed_paths = Vec::new();
        for path in self.current_paths.iter().chain(&self.former_paths) {
            match stat_directory(root, path, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(status) if FileType::from_raw_mode(status.stx_mode.into()).is_dir() => {
                    if let Some(identity) = get_durable_identity(&status)
                        && self.durable_identities.insert(identity.clone())
                    {
                        let key = [IDENTITY_PREFIX, &identity].concat();
                        self.unsaved_state.insert(key, Some(String::new()));
                    }
                    self.internal_statuses.push((path.clone(), status));
                }
                Err(Errno::NOENT) => removed_paths.push(path.clone()),
                _ => {}
            }
        }
        for path in removed_paths {
            if self.former_paths.remove(&path) {
                let key = [PATH_PREFIX, path.as_os_str().as_bytes()].concat();
                self.unsaved_state.insert(key, None);
            }
        }
    }

    /// Returns true if the directory at the relative `path`, with `status`, is a destination.
    pub fn is_destination(&self, root: &Dir, path: &Path, status: &Statx) -> bool {
        let is_same_inode = |other: &Statx| {
            (get_device(other), other.stx_ino) == (get_device(status), status.stx_ino)
        };
        // A case-insensitive FUSE filesystem can give each spelling its own inode number.
        let lower = path.to_string_lossy().to_lowercase();
        let is_other_spelling = |destination: &PathBuf| {
            destination.to_string_lossy().to_lowercase() == lower
                && stat_directory(root, destination, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|other| {
                    is_same_inode(&other)
                        || get_durable_identity(&other).is_none()
                            && get_times(&other) == get_times(status)
                })
        };
        self.internal_statuses
            .iter()
            .any(|(_, other)| is_same_inode(other))
            || self.external_statuses.iter().any(is_same_inode)
            || get_durable_identity(status).is_some_and(|id| self.durable_identities.contains(&id))
            || self
                .current_paths
                .iter()
                .chain(&self.former_paths)
                .any(is_other_spelling)
    }

    /// Returns true if a former destination is below the relative `path`.
    pub fn contains_former_destination(&self, path: &Path) -> bool {
        self.former_paths
            .iter()
            .any(|former| former.starts_with(path))
    }

    /// Moves the changes that are not in the ledger to `state`.
    pub fn save_state(&mut self, state: &mut StateChanges) {
        state.append(&mut self.unsaved_state);
    }
}
