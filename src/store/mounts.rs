//! Remembers which mount holds each directory of a job. After an unmount, a path leads to the bare
//! mount point, which must be neither scanned nor written to.

use super::{JobContext, RunMode, log_warning};
use crate::fs::mount::{
    DirectoryIdentity, MountKind, find_mount_point, get_mount_id, is_mount_point,
};
use crate::model::claim::MOUNT_KEY_PREFIX;
use crate::model::{CacheEpoch, Changes, Item, ItemState, StateChanges};
use crate::util::text::{PathContext, escape_for_display};
use crate::util::{compute_fingerprint, generate_random, lock_mutex};
use anyhow::{Result, ensure};
use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};
use std::cell::LazyCell;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

/// The state key that is present once the job's directory has been opened.
const DIRECTORY_USED_KEY: &[u8] = b"directory-used";

/// The fingerprint of the kernel's boot id.
pub static BOOT_ID: LazyLock<u64> = LazyLock::new(|| {
    compute_fingerprint(&[&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()])
});

/// The mounts of one job's directories.
pub struct MountMonitor {
    context: JobContext,
    /// The absolute paths of the job's directories. The source directory, if any, is the first.
    directories: Vec<PathBuf>,
    /// The directory on whose filesystem `{out}` is.
    workspace_path: PathBuf,
    /// For each of `directories`, its mount point, unless that is `/`.
    mount_points: Mutex<Arc<Vec<Option<PathBuf>>>>,
    is_acceptance_pending: AtomicBool,
    has_refreshed: AtomicBool,
    has_used_directory: AtomicBool,
    has_remote_mount: AtomicBool,
    epoch: AtomicU64,
}

fn get_key(directory: &Path) -> Vec<u8> {
    [MOUNT_KEY_PREFIX, directory.as_os_str().as_bytes()].concat()
}

/// Returns `path` as text for the job's state.
fn encode_path(path: &Path) -> String {
    const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

fn decode_path(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}

/// Applies `action` to `path` or, if that cannot be reached, to its nearest ancestor that can.
pub fn apply_to_nearest<T>(path: &Path, action: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    for ancestor in path.ancestors() {
        match action(ancestor) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {}
            result => return result,
        }
    }
    Err(NotFound.into())
}

/// Returns the epoch of writes through the mount `mount_id`.
pub fn compute_epoch(mount_id: u64) -> CacheEpoch {
    CacheEpoch(compute_fingerprint(&[
        &BOOT_ID.to_le_bytes(),
        &mount_id.to_le_bytes(),
    ]))
}

/// Handles a run that was prepared in the workspace `prepared`, to which its paths no longer lead.
/// If it has succeeded and may have written elsewhere, ends the epoch of its `items`, so that they
/// run again, and returns true.
pub fn invalidate_diverted_run(
    context: &JobContext,
    prepared: DirectoryIdentity,
    items: &mut [Item],
) -> bool {
    let Some(output_path) = items.iter().find_map(|item| item.output_directory.clone()) else {
        return false;
    };
    let workspace_path = output_path.parent().unwrap_or(&output_path);
    let is_remounted = apply_to_nearest(workspace_path, get_mount_id)
        .is_ok_and(|mount_id| mount_id != prepared.mount_id);
    // After a rename, a write by path fails unless the command has created the path again.
    if !is_remounted && !output_path.exists() {
        return false;
    }
    let mut is_invalidated = false;
    for item in items {
        if let ItemState::Succeeded {
            unsynced: Some(epoch),
            ..
        } = &mut item.state
        {
            *epoch = CacheEpoch(generate_random());
            is_invalidated = true;
        }
    }
    if is_invalidated {
        let (event, location) = match is_remounted {
            true => ("unmounted or remounted", "below the bare mount point"),
            false => ("replaced", "in the new directory"),
        };
        log_warning(
            context,
            format_args!(
                "{} was {event} during a run, whose success does not count; what the command wrote to {} meanwhile stays {location}",
                escape_for_display(workspace_path),
                escape_for_display(&output_path)
            ),
        );
    }
    is_invalidated
}

impl MountMonitor {
    /// Loads the remembered mounts. `workspace_path` is absolute.
    pub fn load(context: &JobContext, workspace_path: PathBuf) -> Result<Self> {
        let job = &context.job;
        let mut configured = Vec::new();
        if let Some(config) = job.get_directory() {
            configured.push(&config.path);
            if config.claims_files() {
                configured.extend([&config.done.path, &config.failed.path]);
            }
        }
        configured.push(&job.output.path);
        configured.extend(&job.work_directory);
        let mut directories = Vec::new();
        for path in configured {
            let path = std::path::absolute(path)?;
            if !directories.contains(&path) {
                directories.push(path);
            }
        }
        let owned_keys: Vec<_> = directories.iter().map(|path| get_key(path)).collect();
        let mut keys: Vec<_> = owned_keys.iter().map(Vec::as_slice).collect();
        keys.push(DIRECTORY_USED_KEY);
        let mut values = context.ledger.get_state(context.job_id, &keys)?;
        let has_used_directory = values.pop().flatten().is_some();
        let mount_points = values.iter().map(|value| value.as_deref().map(decode_path));
        let monitor = Self {
            context: context.clone(),
            directories,
            workspace_path,
            mount_points: Mutex::new(Arc::new(mount_points.collect())),
            is_acceptance_pending: AtomicBool::new(false),
            has_refreshed: AtomicBool::new(false),
            has_used_directory: AtomicBool::new(has_used_directory),
            has_remote_mount: AtomicBool::new(false),
            epoch: AtomicU64::new(0),
        };
        // An unreachable filesystem is reported by the first `refresh_mounts`.
        let _ = monitor.probe_filesystems();
        monitor.remember_new_mounts()?;
        Ok(monitor)
    }

    /// Remembers the mount of each directory that has none yet, because the first run may be a day
    /// away. The state root's mount is left to that run, so a large crontab commits nothing here.
    fn remember_new_mounts(&self) -> Result<()> {
        let root_path = std::path::absolute(&self.context.paths.root)?;
        let root_mount_point = LazyCell::new(|| find_mount_point(&root_path));
        let mut mount_points = lock_mutex(&self.mount_points).to_vec();
        let mut state = StateChanges::new();
        for (directory, remembered) in self.directories.iter().zip(&mut mount_points) {
            if remembered.is_none()
                && let path = find_mount_point(directory)
                && path != Path::new("/")
                && path != *root_mount_point
            {
                state.insert(get_key(directory), Some(encode_path(&path)));
                *remembered = Some(path);
            }
        }
        *lock_mutex(&self.mount_points) = Arc::new(mount_points);
        commit_state(&self.context, state)
    }

    /// Returns true if a directory was on a network or FUSE mount at the last check.
    pub fn has_remote_mount(&self) -> bool {
        self.has_remote_mount.load(Ordering::Relaxed)
    }

    /// Returns true if a move from the job's directory to its destination `path` needs a copy.
    pub fn is_on_other_mount(&self, path: &Path) -> bool {
        let mount_points = lock_mutex(&self.mount_points);
        let mut directories = self.directories.iter().zip(mount_points.iter());
        directories.any(|(directory, mount_point)| {
            *mount_point != mount_points[0]
                && std::path::absolute(path).is_ok_and(|path| path == *directory)
        })
    }

    /// Returns the epoch of the workspace's filesystem at the last check.
    pub fn get_cache_epoch(&self) -> CacheEpoch {
        CacheEpoch(self.epoch.load(Ordering::Relaxed))
    }

    /// Records that the mount `mount_id` holds the workspace.
    pub fn set_workspace_mount(&self, mount_id: u64) {
        self.epoch
            .store(compute_epoch(mount_id).0, Ordering::Relaxed);
    }

    /// Makes the next check remember the mounts as they then are.
    pub fn accept_mounts(&self) {
        self.is_acceptance_pending.store(true, Ordering::SeqCst);
    }

    /// Returns true if any poller has opened the job's directory.
    pub fn has_used_directory(&self) -> bool {
        self.has_used_directory.load(Ordering::Relaxed)
    }

    /// Returns the remembered mount point of the job's directory.
    pub fn get_source_mount_point(&self) -> PathBuf {
        let mount_point = lock_mutex(&self.mount_points)[0].clone();
        mount_point.unwrap_or_else(|| "/".into())
    }

    /// Returns the paths on whose filesystems a command is expected to write.
    pub fn list_written_paths(&self) -> Vec<PathBuf> {
        let others = [
            &self.context.job.working_directory.join("."),
            &self.context.paths.root,
        ];
        let others = others.map(std::path::absolute).into_iter().flatten();
        self.directories.iter().cloned().chain(others).collect()
    }

    /// Fails while a remembered mount is absent. Makes one system call for each other than `/`.
    pub fn check_mounts(&self) -> Result<()> {
        if self.is_acceptance_pending.load(Ordering::SeqCst)
            || !self.has_refreshed.load(Ordering::Relaxed)
        {
            return self.refresh_mounts();
        }
        self.check_remembered(self.directories.len())
    }

    /// Like `check_mounts`, for the job's directory alone.
    pub fn check_source_mount(&self) -> Result<()> {
        if self.is_acceptance_pending.load(Ordering::SeqCst) {
            return self.refresh_mounts();
        }
        self.check_remembered(1)
    }

    /// Checks the first `directory_count` directories.
    fn check_remembered(&self, directory_count: usize) -> Result<()> {
        let mount_points = lock_mutex(&self.mount_points).clone();
        for (index, mount_point) in mount_points.iter().enumerate().take(directory_count) {
            let Some(path) = mount_point else { continue };
            ensure!(
                mount_points[..index].contains(mount_point) || is_mount_point(path),
                "the directory {} is unmounted; mount {} again, or accept the change with `poll resume --job {}`",
                escape_for_display(&self.directories[index]),
                escape_for_display(path),
                shlex::try_quote(&self.context.job.name).unwrap_or_default()
            );
        }
        Ok(())
    }

    /// Checks the remembered mounts, contacts the server of each share, and remembers new mounts.
    pub fn refresh_mounts(&self) -> Result<()> {
        let is_accepted = self.is_acceptance_pending.swap(false, Ordering::SeqCst);
        // Observed before the check, so that an unmount between the two is not remembered.
        let observed: Vec<_> = self
            .directories
            .iter()
            .map(|path| Some(find_mount_point(path)).filter(|path| path != Path::new("/")))
            .collect();
        if is_accepted {
            let remembered = lock_mutex(&self.mount_points).clone();
            self.remember_mounts(&observed)?;
            self.log_forgotten_mounts(&remembered);
        }
        self.check_remembered(self.directories.len())?;
        self.probe_filesystems()?;
        self.remember_mounts(&observed)?;
        self.has_refreshed.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Logs each of the `remembered` mount points that is absent, and so has just been given up.
    fn log_forgotten_mounts(&self, remembered: &[Option<PathBuf>]) {
        for (index, mount_point) in remembered.iter().enumerate() {
            if let Some(path) = mount_point
                && !remembered[..index].contains(mount_point)
                && !is_mount_point(path)
            {
                log_warning(
                    &self.context,
                    format_args!(
                        "`poll resume` accepted that {} is not mounted, so {} is used below the bare mount point",
                        escape_for_display(path),
                        escape_for_display(&self.directories[index])
                    ),
                );
            }
        }
    }

    fn remember_mounts(&self, observed: &[Option<PathBuf>]) -> Result<()> {
        let remembered = lock_mutex(&self.mount_points).clone();
        let mut state = StateChanges::new();
        for (index, mount_point) in observed.iter().enumerate() {
            if *mount_point != remembered[index] {
                let value = mount_point.as_deref().map(encode_path);
                state.insert(get_key(&self.directories[index]), value);
            }
        }
        let is_first_use = !self.has_used_directory()
            && self.context.job.get_directory().is_some()
            && self.directories[0].is_dir();
        if is_first_use {
            state.insert(DIRECTORY_USED_KEY.to_vec(), Some(String::new()));
        }
        commit_state(&self.context, state)?;
        *lock_mutex(&self.mount_points) = Arc::new(observed.to_vec());
        self.has_used_directory
            .fetch_or(is_first_use, Ordering::Relaxed);
        Ok(())
    }

    /// Updates the epoch and `has_remote_mount`. `statfs` is never answered from a cache.
    pub fn probe_filesystems(&self) -> Result<()> {
        let mount_id = apply_to_nearest(&self.workspace_path, get_mount_id).unwrap_or_default();
        self.set_workspace_mount(mount_id);
        let mut has_remote_mount = false;
        for path in &self.directories {
            let kind = apply_to_nearest(path, MountKind::from_path)
                .inspect_err(|_| self.has_remote_mount.store(true, Ordering::Relaxed))
                .with_path_context("reach", path, "check its mount and its server")?;
            has_remote_mount |= kind.is_remote();
        }
        self.has_remote_mount
            .store(has_remote_mount, Ordering::Relaxed);
        Ok(())
    }
}

/// Commits changes to the job's state that belong to no item. Does nothing in an inspection.
pub fn commit_state(context: &JobContext, state: StateChanges) -> Result<()> {
    if state.is_empty() || context.mode == RunMode::Inspect {
        return Ok(());
    }
    let changes = Changes {
        state,
        ..Changes::default()
    };
    context.ledger.commit(context.job_id, &changes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_mount_point_survives_encoding() {
        let path = PathBuf::from(OsString::from_vec(b"/mnt/50%25 \n\xff".to_vec()));
        assert_eq!(decode_path(&encode_path(&path)), path);
    }
}
