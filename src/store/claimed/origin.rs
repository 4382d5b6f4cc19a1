//! Finds an item's input: where the ledger has it or, after a crash or a power loss, where it is.

use super::directory::OpenDirectory;
use super::layout::{
    ClaimedItem, EntryRole, format_claim_name, format_staged_name, get_manifest_name,
    list_sidecars, parse_entry_name,
};
use super::version::Observation;
use crate::config::directory::Destination;
use crate::fs::dir::{Dir, ignore_not_found, split_path};
use crate::fs::mount::MountKind;
use crate::fs::naming::format_numbered_name;
use crate::model::claim::{ClaimLocation, ClaimedSidecar};
use crate::model::{Failure, Item};
use crate::store::destination::open_existing;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// The directory that holds an input, and the current names of the input and its sidecars.
pub struct Origin<'a> {
    working: &'a Dir,
    /// `None` for a claim, whose names are relative to `working`.
    outside: Option<Dir>,
    /// The input.
    pub name: OsString,
    /// Each sidecar, with its current name. It may not exist.
    pub sidecars: Vec<(ClaimedSidecar, OsString)>,
}

impl Origin<'_> {
    /// Returns the directory to which the names are relative.
    pub fn get_dir(&self) -> &Dir {
        self.outside.as_ref().unwrap_or(self.working)
    }
}

/// What became of an input that is not where the ledger has it.
pub enum Whereabouts {
    /// It is in the done directory, under this path.
    Done(PathBuf),
    /// Its claim was undone by a power loss, so it is or will be another item.
    Unclaimed,
    /// It was not found.
    Unknown,
}

/// Returns the reason for failing an item whose input is gone.
pub fn describe_missing_input() -> Failure {
    Failure::new(
        "the file is no longer there: it was removed, or the job's directory is now another one",
    )
}

/// Converts the errors for a directory that is missing or was replaced to `None`.
fn ignore_absent(result: io::Result<Dir>) -> io::Result<Option<Dir>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotADirectory => Ok(None),
        other => ignore_not_found(other),
    }
}

impl OpenDirectory {
    /// Returns the sidecars of `item`.
    pub fn list_sidecars(&self, item: &Item) -> Vec<ClaimedSidecar> {
        list_sidecars(item, &self.config.selection.sidecars)
    }

    /// Returns where the ledger has the input of `item`, if that directory exists.
    pub fn open_origin(&self, item: &Item) -> io::Result<Option<Origin<'_>>> {
        let input = item.get_claim();
        let sidecars = self.list_sidecars(item).into_iter();
        let (outside, name, sidecars): (_, OsString, Vec<_>) =
            match (item.get_claim_name(), &input.location) {
                (Some(directory_name), _) => {
                    let path = Path::new(&directory_name).join(&item.name);
                    let sidecars = sidecars.map(|sidecar| {
                        let name = path.with_file_name(&sidecar.name).into();
                        (sidecar, name)
                    });
                    (None, path.clone().into(), sidecars.collect())
                }
                (None, ClaimLocation::Staged) => {
                    let Some(parent) =
                        ignore_absent(self.root.open_subdirectory(item.split_name().0))?
                    else {
                        return Ok(None);
                    };
                    let names = (1..).map(|index| format_staged_name(&item.id, index));
                    (
                        Some(parent),
                        format_staged_name(&item.id, 0),
                        sidecars.zip(names).collect(),
                    )
                }
                (None, _) => {
                    let Some((parent, name)) = self.open_archive_of(item)? else {
                        return Ok(None);
                    };
                    let sidecars = sidecars.map(|sidecar| {
                        let name = sidecar.archived_name.clone();
                        (sidecar, name)
                    });
                    (Some(parent), name, sidecars.collect())
                }
            };
        Ok(Some(Origin {
            working: self.get_working(),
            outside,
            name,
            sidecars,
        }))
    }

    /// Opens an absolute `path` that this store has recorded. No symlink below the job's directory
    /// or a destination is followed.
    pub fn open_recorded_directory(&self, path: &Path) -> io::Result<Option<Dir>> {
        if let Ok(relative_path) = path.strip_prefix(&self.root.path)
            && !relative_path.iter().any(|name| name == "..")
        {
            return ignore_absent(self.root.open_subdirectory(relative_path));
        }
        for destination in [&self.config.done, &self.config.failed] {
            if let Ok(subdirectory) = path.strip_prefix(std::path::absolute(&destination.path)?) {
                return self.open_archive(destination, subdirectory);
            }
        }
        ignore_absent(Dir::open(path))
    }

    fn open_archive(
        &self,
        destination: &Destination,
        subdirectory: &Path,
    ) -> io::Result<Option<Dir>> {
        let archive = open_existing(Some(&self.root), destination);
        ignore_absent(archive.and_then(|archive| archive.open_subdirectory(subdirectory)))
    }

    /// Returns the directory that holds an archived input, and its name there. The input may have
    /// been moved, with its directory or to a newly configured one.
    pub fn open_archive_of(&self, item: &Item) -> io::Result<Option<(Dir, OsString)>> {
        let input = item.get_claim();
        let Some((parent_path, name)) = input.path.as_deref().map(split_path) else {
            return Ok(None);
        };
        if let Some(parent) = self.open_recorded_directory(parent_path)?
            && parent.find_entry(name)?.is_some()
        {
            return Ok(Some((parent, name.to_owned())));
        }
        let destination = match input.location {
            ClaimLocation::Done { .. } => &self.config.done,
            _ => &self.config.failed,
        };
        match self.open_archive(destination, item.split_name().0)? {
            Some(parent) if parent.find_entry(name)?.is_some() => {
                Ok(Some((parent, name.to_owned())))
            }
            _ => Ok(None),
        }
    }

    /// Like `open_origin`, but only if the input is there. Follows it to another of its claim
    /// directories, to which it may have moved before that could be committed.
    pub fn find_origin(&self, item: &mut Item) -> io::Result<Option<Origin<'_>>> {
        if let Some(origin) = self.open_origin(item)?
            && origin.get_dir().find_entry(&origin.name)?.is_some()
        {
            return Ok(Some(origin));
        }
        let working = self.get_working();
        for (name, _) in working.open_subdirectory("")?.list_entries()? {
            if let Some((id, EntryRole::Claim { generation })) = parse_entry_name(&name)
                && id == item.id
                && working
                    .find_entry(Path::new(&name).join(&item.name).as_os_str())?
                    .is_some()
            {
                let previous = item.clone();
                self.record_claim(item, generation);
                self.remove_empty_claim(&previous);
                return self.open_origin(item);
            }
        }
        Ok(None)
    }

    /// Records that the input of `item` is in its own claim directory of `generation`.
    pub fn record_claim(&self, item: &mut Item, generation: u32) {
        let directory_path = self
            .get_working()
            .path
            .join(format_claim_name(&item.id, generation));
        let path = directory_path.join(&item.name);
        let input = item.get_claim_mut();
        if !matches!(
            input.location,
            ClaimLocation::Claim | ClaimLocation::Batch { .. }
        ) {
            // It may have been corrected, or copied from another filesystem.
            input.version = None;
        }
        for sidecar in &mut input.sidecars {
            *sidecar = ClaimedSidecar::new(std::mem::take(&mut sidecar.name), sidecar.is_copy);
        }
        (input.location, input.generation, input.path) =
            (ClaimLocation::Claim, generation, Some(path));
    }

    /// Removes the claim directory that `item` names, as far as it is empty.
    pub fn remove_empty_claim(&self, item: &Item) {
        let Some(name) = item.get_claim_name() else {
            return;
        };
        let is_removed = self
            .workspace
            .remove_empty_chain(name.as_ref(), item.split_name().0);
        if is_removed && matches!(item.get_claim().location, ClaimLocation::Batch { .. }) {
            let _ = self.get_working().remove_tree(&get_manifest_name(&name));
        }
    }

    /// Removes the batch directory `name` and its manifest, unless it holds a file.
    pub fn remove_batch_directory(&self, name: &str) {
        if matches!(
            remove_empty_directories(self.get_working(), name.as_ref(), 0),
            Ok(true)
        ) {
            let _ = self.get_working().remove_tree(&get_manifest_name(name));
        }
    }

    /// Returns the path of the input of `item` in `destination`, where a poller may have put it
    /// without a record. If it `may_be_changed`, it is also recognized by its inode, or by its name
    /// if it has no version.
    pub fn find_in_destination(
        &self,
        item: &Item,
        destination: &Destination,
        may_be_changed: bool,
    ) -> io::Result<Option<PathBuf>> {
        let input = item.get_claim();
        let has_stable_inodes = self.workspace.mount_kind == MountKind::Local;
        let is_input = |observation: &Observation| match &input.version {
            Some(version) => {
                observation.matches(input.kind, version)
                    || may_be_changed
                        && has_stable_inodes
                        && observation.version.inode == version.inode
            }
            None => may_be_changed,
        };
        let (subdirectory, name) = item.split_name();
        match self.open_archive(destination, subdirectory)? {
            Some(archive) => find_numbered_entry(&archive, name, is_input),
            None => Ok(None),
        }
    }

    /// Searches for the unchanged input of `item`, which is in none of its claim directories.
    pub fn find_whereabouts(&self, item: &Item) -> io::Result<Whereabouts> {
        if let Some(path) = self.find_in_destination(item, &self.config.done, false)? {
            return Ok(Whereabouts::Done(path));
        }
        let input = item.get_claim();
        let Some(version) = &input.version else {
            return Ok(Whereabouts::Unknown);
        };
        let working = self.get_working();
        let mut candidates = vec![(&*self.root, PathBuf::from(&item.name))];
        for (entry_name, _) in working.open_subdirectory("")?.list_entries()? {
            if let Some((_, EntryRole::Claim { .. } | EntryRole::Batch)) =
                parse_entry_name(&entry_name)
            {
                candidates.push((working, Path::new(&entry_name).join(&item.name)));
            }
        }
        for (parent, path) in candidates {
            let observation = Observation::find(parent, path.as_os_str())?;
            if observation.is_some_and(|observation| observation.matches(input.kind, version)) {
                return Ok(Whereabouts::Unclaimed);
            }
        }
        Ok(Whereabouts::Unknown)
    }
}

/// Returns the path of the last of `name` and its numbered names that `is_match` accepts.
fn find_numbered_entry(
    parent: &Dir,
    name: &OsStr,
    is_match: impl Fn(&Observation) -> bool,
) -> io::Result<Option<PathBuf>> {
    /// A run's results and sidecars can make its input skip numbers.
    const MAX_NUMBER_GAP: u64 = 16;
    let (mut found, mut last_used_number, mut number) = (None, 0, 0);
    while number <= last_used_number + MAX_NUMBER_GAP {
        let numbered_name = format_numbered_name(name, number);
        if let Some(observation) = Observation::find(parent, &numbered_name)? {
            last_used_number = number;
            if is_match(&observation) {
                found = Some(parent.path.join(numbered_name));
            }
        }
        number += 1;
    }
    Ok(found)
}

/// Removes `name` and the directories below it, as far as they hold nothing else. Returns true if
/// `name` no longer exists.
pub fn remove_empty_directories(parent: &Dir, name: &OsStr, depth: usize) -> io::Result<bool> {
    if ignore_not_found(parent.remove_directory(name)).is_ok() {
        return Ok(true);
    }
    crate::fs::dir::check_depth(depth)?;
    let directory = parent.open_child(name)?;
    for (child, file_type) in directory.list_entries()? {
        if !file_type.is_dir() || !remove_empty_directories(&directory, &child, depth + 1)? {
            return Ok(false);
        }
    }
    Ok(parent.remove_directory(name).is_ok())
}
