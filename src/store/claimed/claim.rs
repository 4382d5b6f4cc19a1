//! Claims ready entries: one rename each, into a directory in `.working`.

use super::directory::OpenDirectory;
use super::layout::{
    ClaimedItem, ManifestEntry, format_staged_name, generate_batch_name, generate_id,
    get_manifest_name, write_manifest,
};
use super::version::{get_entry_kind, get_file_version};
use crate::fs::attributes::GroupPolicy;
use crate::fs::copy::copy_tree;
use crate::fs::dir::{Dir, get_mtime_ns, ignore_not_found, split_path};
use crate::fs::mount::MountKind;
use crate::fs::transfer::rename_writable;
use crate::fs::tree::{find_current_entry, sync_file};
use crate::model::claim::{ClaimLocation, ClaimedInput, ClaimedSidecar, EntryKind};
use crate::model::{Failure, Input, Item, ItemEvent};
use crate::util::lock_mutex;
use crate::util::text::{escape_for_display, format_os_error};
use rustix::fs::Stat;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// A sidecar to claim, in the directory of its file.
pub struct SidecarRequest {
    /// Its file name.
    pub name: OsString,
    /// Whether another file still needs it. It is then copied into the claim, and not moved.
    pub is_shared: bool,
}

/// A ready entry to claim.
pub struct ClaimRequest {
    /// Its path relative to the job's directory.
    pub path: PathBuf,
    /// The status with which it was found ready.
    pub stat: Stat,
    /// Its sidecars.
    pub sidecars: Vec<SidecarRequest>,
}

/// The result of one [`ClaimRequest`].
pub enum ClaimResult {
    /// A waiting item, with its sequence number.
    Claimed(Box<Item>),
    /// The entry no longer exists.
    NotFound,
    /// The entry differs from `ClaimRequest::stat`. It is in its directory, and must settle again.
    Changed,
    /// The entry is in its directory, and cannot be claimed.
    Error(Failure),
}

/// Returns true if `current` is the version that was found ready as `expected`.
fn is_same_version(expected: &Stat, current: &Stat, mount_kind: MountKind) -> bool {
    let kind = get_entry_kind(current);
    // Some FUSE filesystems set the mtime in a rename.
    let has_same_content = kind == Some(EntryKind::Directory)
        || expected.st_size == current.st_size
            && (mount_kind == MountKind::Fuse || get_mtime_ns(expected) == get_mtime_ns(current));
    kind.is_some()
        && kind == get_entry_kind(expected)
        && has_same_content
        && (mount_kind != MountKind::Local || expected.st_ino == current.st_ino)
}

/// The batch directory that is being filled.
struct OpenBatch {
    name: String,
    subdirectories: HashSet<PathBuf>,
    input_count: usize,
}

impl OpenDirectory {
    /// Claims the entries of one run, and returns one result for each.
    pub fn claim_entries(&self, requests: &[ClaimRequest]) -> Vec<ClaimResult> {
        let _guard = self.exclude_recovery();
        let mut items: Vec<_> = requests
            .iter()
            .map(|request| self.create_item(request))
            .collect();
        let mut batch = self.create_batch(&mut items);
        let mut parent = None;
        let mut results = Vec::with_capacity(requests.len());
        for (request, item) in requests.iter().zip(items) {
            let result = self.claim_entry(request, item, batch.as_mut(), &mut parent);
            results.push(result.unwrap_or_else(|error| {
                ClaimResult::Error(Failure::new(format!(
                    "cannot claim {}: {}; check its directory's mode and free space",
                    escape_for_display(&request.path),
                    format_os_error(&error)
                )))
            }));
        }
        match batch {
            Some(batch) if batch.input_count == 0 => self.remove_batch_directory(&batch.name),
            Some(batch) => {
                lock_mutex(&self.state)
                    .unused_directories
                    .insert(batch.name, batch.input_count);
            }
            None => {}
        }
        results
    }

    fn create_item(&self, request: &ClaimRequest) -> Item {
        let sidecars = request.sidecars.iter();
        let input = ClaimedInput {
            kind: get_entry_kind(&request.stat).unwrap_or_default(),
            sidecars: sidecars
                .map(|sidecar| ClaimedSidecar::new(sidecar.name.clone(), sidecar.is_shared))
                .collect(),
            ..ClaimedInput::new(None, ClaimLocation::Claim)
        };
        let seq = self.context.ledger.allocate_seq();
        Item {
            id: generate_id(&request.path),
            ..Item::new(seq, &request.path, ItemEvent::New, Input::Claimed(input))
        }
    }

    /// Creates a directory for `items`, if there are several, and assigns to it each item that has
    /// no sidecar in common with an earlier one. If that fails, each item gets its own.
    fn create_batch(&self, items: &mut [Item]) -> Option<OpenBatch> {
        if items.len() < 2 {
            return None;
        }
        let mut sidecar_paths = HashSet::new();
        let (mut members, mut entries) = (Vec::new(), Vec::new());
        for item in items {
            let entry = ManifestEntry::from_item(item);
            if entry
                .list_paths()
                .skip(1)
                .all(|path| sidecar_paths.insert(path))
            {
                entries.push(entry);
                members.push(item);
            }
        }
        let name = generate_batch_name();
        write_manifest(self.get_working(), &name, &entries).ok()?;
        if self
            .workspace
            .acquire_directory(name.as_ref(), Path::new(""))
            .is_err()
        {
            self.remove_batch_directory(&name);
            return None;
        }
        for item in members {
            item.get_claim_mut().location = ClaimLocation::Batch {
                directory: name.clone(),
            };
        }
        Some(OpenBatch {
            name,
            subdirectories: HashSet::from([PathBuf::new()]),
            input_count: 0,
        })
    }

    /// `cached_parent` is the subdirectory of the previous entry.
    fn claim_entry(
        &self,
        request: &ClaimRequest,
        mut item: Item,
        batch: Option<&mut OpenBatch>,
        cached_parent: &mut Option<(PathBuf, Dir)>,
    ) -> io::Result<ClaimResult> {
        let (subdirectory, name) = split_path(&request.path);
        let parent = match cached_parent {
            _ if subdirectory.as_os_str().is_empty() => &*self.root,
            Some((path, parent)) if path.as_os_str() == subdirectory.as_os_str() => &*parent,
            _ => match ignore_not_found(self.root.open_subdirectory(subdirectory))? {
                Some(parent) => &cached_parent.insert((subdirectory.to_owned(), parent)).1,
                None => return Ok(ClaimResult::NotFound),
            },
        };
        let working = self.get_working();
        let directory_name = item.get_claim_name().unwrap_or_default();
        let mut batch = batch.filter(|batch| batch.name == directory_name);
        let claimed_path = Path::new(&directory_name).join(&request.path);
        match &mut batch {
            Some(batch) if batch.subdirectories.contains(subdirectory) => {}
            Some(batch) => {
                working.create_subdirectory(Path::new(&batch.name).join(subdirectory), 0o777)?;
                batch.subdirectories.insert(subdirectory.to_owned());
            }
            None => self
                .workspace
                .acquire_directory(directory_name.as_ref(), subdirectory)?,
        }
        let release_directory = || {
            if batch.is_none() {
                self.workspace
                    .release_directory(directory_name.as_ref(), subdirectory, false);
            }
        };
        if let Err(error) = rename_writable(parent, name, working, claimed_path.as_os_str()) {
            release_directory();
            return match error.kind() {
                ErrorKind::CrossesDevices => self.stage_entry(parent, request, item),
                ErrorKind::NotFound if parent.find_entry(name)?.is_none() => {
                    Ok(ClaimResult::NotFound)
                }
                _ => Err(error),
            };
        }
        item.get_claim_mut().path = Some(working.path.join(&claimed_path));
        let paths = ManifestEntry::from_item(&item)
            .list_paths()
            .collect::<Vec<_>>();
        let targets: Vec<_> = paths
            .iter()
            .map(|path| Path::new(&directory_name).join(path).into())
            .collect();
        let completed = self.complete_claim(
            parent,
            request,
            &mut item,
            working,
            &targets,
            self.workspace.mount_kind,
        );
        if let Some(result) = completed {
            release_directory();
            return result;
        }
        match batch {
            Some(batch) => batch.input_count += 1,
            None => {
                _ = lock_mutex(&self.state)
                    .unused_directories
                    .insert(directory_name, 1)
            }
        }
        self.register_claim(&item);
        Ok(ClaimResult::Claimed(Box::new(item)))
    }

    /// Claims an entry that cannot be renamed into `.working`, by renaming it to a hidden name in
    /// its own directory. `prepare_run` copies it.
    fn stage_entry(
        &self,
        parent: &Dir,
        request: &ClaimRequest,
        mut item: Item,
    ) -> io::Result<ClaimResult> {
        let working = self.get_working();
        let mount_kind = MountKind::from_fd(parent)?;
        write_manifest(working, &item.id, &[ManifestEntry::from_item(&item)])?;
        // The manifest is the only record of the hidden name, and it is on another filesystem.
        sync_file(working, &get_manifest_name(&item.id))?;
        let targets: Vec<_> = (0..=request.sidecars.len())
            .map(|index| format_staged_name(&item.id, index))
            .collect();
        let input = item.get_claim_mut();
        input.location = ClaimLocation::Staged;
        input.path = Some(parent.path.join(&targets[0]));
        let abandoned = match parent.rename_entry(item.split_name().1, parent, &targets[0]) {
            Ok(()) => self.complete_claim(parent, request, &mut item, parent, &targets, mount_kind),
            Err(error) if error.kind() == ErrorKind::NotFound => Some(Ok(ClaimResult::NotFound)),
            Err(error) => Some(Err(error)),
        };
        if let Some(result) = abandoned {
            working.remove_tree(&get_manifest_name(&item.id))?;
            return result;
        }
        self.register_claim(&item);
        Ok(ClaimResult::Claimed(Box::new(item)))
    }

    /// Checks the input, which has been renamed to `target_names[0]` in `target`, and moves its
    /// sidecars to the other names. If either fails, puts everything back and returns the result.
    fn complete_claim(
        &self,
        parent: &Dir,
        request: &ClaimRequest,
        item: &mut Item,
        target: &Dir,
        target_names: &[OsString],
        mount_kind: MountKind,
    ) -> Option<io::Result<ClaimResult>> {
        let sidecars = || request.sidecars.iter().zip(&target_names[1..]);
        let mut moved_count = 0;
        let mut complete = || {
            let stat = match find_current_entry(target, &target_names[0], mount_kind)? {
                Some(current)
                    if !current.is_outdated
                        && is_same_version(&request.stat, &current.stat, mount_kind) =>
                {
                    current.stat
                }
                _ => return Ok(false),
            };
            let input = item.get_claim_mut();
            input.version = (input.kind == EntryKind::File).then(|| get_file_version(&stat));
            for (sidecar, target_name) in sidecars() {
                let stat = parent.find_entry(&sidecar.name)?;
                if stat.as_ref().and_then(get_entry_kind) != Some(EntryKind::File) {
                    return Ok(false);
                }
                let moved = match sidecar.is_shared {
                    true => Err(ErrorKind::CrossesDevices.into()),
                    false => parent.rename_entry(&sidecar.name, target, target_name),
                };
                match moved {
                    Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                        copy_tree(
                            parent,
                            &sidecar.name,
                            target,
                            target_name,
                            GroupPolicy::Preserve,
                        )
                        .inspect_err(|_| _ = target.remove_tree(target_name))?;
                        if !sidecar.is_shared {
                            parent.remove_tree(&sidecar.name)?;
                        }
                    }
                    moved => moved?,
                }
                moved_count += 1;
            }
            io::Result::Ok(true)
        };
        let result = match complete() {
            Ok(true) => return None,
            Ok(false) => Ok(ClaimResult::Changed),
            Err(error) => Err(error),
        };
        // If the input cannot be put back it stays claimed, and `prepare_run` examines it.
        let transfer = self.create_transfer(target, &target_names[0], parent);
        transfer.move_entry(item.split_name().1).ok()?;
        for (sidecar, target_name) in sidecars().take(moved_count) {
            let _ = match sidecar.is_shared {
                true => target.remove_tree(target_name),
                false => self
                    .create_transfer(target, target_name, parent)
                    .move_entry(&sidecar.name)
                    .map(drop),
            };
        }
        Some(result)
    }
}
