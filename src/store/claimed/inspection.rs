//! Examines the directories of a run that has ended. Changes no input and no result.

use super::directory::OpenDirectory;
use super::layout::{ClaimedItem, read_manifest};
use super::version::{Observation, sample_content};
use crate::fs::dir::{get_ctime_ns, get_file_type};
use crate::fs::mount::MountKind;
use crate::fs::tree::{CurrentStat, find_current_entry, visit_tree};
use crate::model::Item;
use crate::model::claim::{ClaimLocation, EntryKind};
use crate::store::workspace::{CreatedEntries, ExpectedPaths, Listing};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;

/// An input, compared with the version that its attempt started with.
#[derive(Clone, Copy)]
pub enum InputState {
    /// It is the same, or that version is unknown.
    Unchanged(Observation),
    /// It is a tree that has additional files.
    Extended(Observation),
    /// It is a file to which a sender may have appended.
    Grown(Observation),
    /// It was modified or replaced.
    Changed(Observation),
    /// It is not in the claim directory that the item names.
    Missing,
    /// The item names no claim directory.
    Unclaimed,
}

impl InputState {
    /// Returns what is in the claim directory.
    pub fn get_observation(&self) -> Option<Observation> {
        match *self {
            Self::Unchanged(observation)
            | Self::Extended(observation)
            | Self::Grown(observation)
            | Self::Changed(observation) => Some(observation),
            Self::Missing | Self::Unclaimed => None,
        }
    }
}

/// A claim directory of a run.
pub struct InspectedClaim {
    /// Its name in `.working`.
    pub name: String,
    /// The indices of the run's items that it holds.
    pub item_indices: Vec<usize>,
    /// What the command left in it.
    pub listing: Listing,
}

/// An `{out}` of a run.
pub struct InspectedOutput {
    /// Its name in `.working`.
    pub name: OsString,
    /// The index of the item that leads the run.
    pub item_index: usize,
    /// Its content, or the error if it is no longer a directory.
    pub listing: io::Result<Listing>,
}

/// The state of a run's directories.
pub struct Inspection {
    /// One for each item.
    pub inputs: Vec<InputState>,
    /// The claim directories.
    pub claims: Vec<InspectedClaim>,
    /// The `{out}` directories: one, unless it is already finalized.
    pub outputs: Vec<InspectedOutput>,
}

impl Inspection {
    /// Returns what the command created beside its inputs.
    pub fn list_leftovers(&self) -> impl Iterator<Item = &CreatedEntries> {
        self.claims.iter().flat_map(|claim| &claim.listing.created)
    }

    /// Returns what the command created in `{out}`, and then its leftovers.
    pub fn list_created(&self) -> impl Iterator<Item = &CreatedEntries> {
        let listings = self.outputs.iter().flat_map(|output| &output.listing);
        listings
            .flat_map(|listing| &listing.created)
            .chain(self.list_leftovers())
    }

    /// Returns true if no input was modified, replaced or removed.
    pub fn has_unchanged_inputs(&self) -> bool {
        let mut inputs = self.inputs.iter();
        inputs.all(|input| matches!(input, InputState::Unchanged(_) | InputState::Unclaimed))
    }
}

impl OpenDirectory {
    /// Examines the directories of `items`, which are of one run.
    pub fn inspect_run(&self, items: &[Item]) -> io::Result<Inspection> {
        let mut members: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        let mut outputs = Vec::new();
        for (item_index, item) in items.iter().enumerate() {
            if let Some(name) = item.get_claim_name() {
                members.entry(name).or_default().push(item_index);
            }
            if let Some(name) = item.output_directory.as_deref().and_then(Path::file_name) {
                let listing = match self
                    .workspace
                    .list_directory(name, &ExpectedPaths::default())
                {
                    Err(error) if error.kind() != ErrorKind::NotADirectory => return Err(error),
                    listing => listing,
                };
                outputs.push(InspectedOutput {
                    name: name.to_owned(),
                    item_index,
                    listing,
                });
            }
        }
        let mut claims = Vec::new();
        for (name, item_indices) in members {
            claims.push(InspectedClaim {
                listing: self.list_claim(&name, items, &item_indices)?,
                name,
                item_indices,
            });
        }
        let inputs = items.iter().map(|item| self.inspect_input(item));
        Ok(Inspection {
            inputs: inputs.collect::<io::Result<_>>()?,
            claims,
            outputs,
        })
    }

    fn list_claim(
        &self,
        name: &str,
        items: &[Item],
        item_indices: &[usize],
    ) -> io::Result<Listing> {
        let mut expected = ExpectedPaths::default();
        for item in item_indices.iter().map(|&index| &items[index]) {
            let path = Path::new(&item.name);
            expected.add_input(path.to_owned());
            for sidecar in self.list_sidecars(item) {
                expected.add_input(path.with_file_name(sidecar.name));
            }
        }
        let list_directory =
            |expected: &ExpectedPaths| match self.workspace.list_directory(name.as_ref(), expected)
            {
                Err(error) if error.kind() == ErrorKind::NotADirectory => Ok(Listing::default()),
                listing => listing,
            };
        let listing = list_directory(&expected)?;
        let is_batch = matches!(
            items[item_indices[0]].get_claim().location,
            ClaimLocation::Batch { .. }
        );
        if !is_batch || listing.created.is_empty() {
            return Ok(listing);
        }
        // The other entries may be the inputs of items that are finalized separately.
        let Some(entries) = read_manifest(self.get_working(), name)? else {
            return Ok(Listing::default());
        };
        for path in entries.iter().flat_map(|entry| entry.list_paths()) {
            expected.add_input(path);
        }
        Ok(Listing {
            is_reusable: false,
            ..list_directory(&expected)?
        })
    }

    /// Returns true if the `input` of `item` is a tree in which a command may have created or
    /// rewritten a file. The mtime cannot tell, because gzip and tar preserve it.
    pub fn holds_new_files(&self, item: &Item, input: &InputState) -> io::Result<bool> {
        match input {
            InputState::Extended(_) => return Ok(true),
            InputState::Changed(observation) if observation.kind == Some(EntryKind::Directory) => {}
            _ => return Ok(false),
        }
        // Elsewhere the ctime may be a copy of the mtime, so every file counts as new.
        let min_ctime_ns = match (self.workspace.mount_kind, item.get_claim().version) {
            (MountKind::Local, Some(version)) => version.tree_ctime_ns,
            _ => None,
        };
        let path = Path::new(&item.get_claim_name().unwrap_or_default()).join(&item.name);
        let mut has_new_file = false;
        visit_tree(self.get_working(), path.as_os_str(), |entry| {
            has_new_file |= !get_file_type(entry.stat).is_dir()
                && min_ctime_ns.is_none_or(|min| get_ctime_ns(entry.stat) >= min);
            Ok(())
        })?;
        Ok(has_new_file)
    }

    /// Compares the input of `item` with its recorded version.
    pub fn inspect_input(&self, item: &Item) -> io::Result<InputState> {
        let Some(directory_name) = item.get_claim_name() else {
            return Ok(InputState::Unclaimed);
        };
        let (working, mount_kind) = (self.get_working(), self.workspace.mount_kind);
        let path = Path::new(&directory_name).join(&item.name);
        let path = path.as_os_str();
        let Some(CurrentStat { stat, is_outdated }) =
            find_current_entry(working, path, mount_kind)?
        else {
            return Ok(InputState::Missing);
        };
        let observation = Observation::read(working, path, &stat)?;
        if is_outdated {
            return Ok(InputState::Grown(observation));
        }
        let input = item.get_claim();
        let version = match &input.version {
            _ if observation.kind != Some(input.kind) => {
                return Ok(InputState::Changed(observation));
            }
            Some(version) if !observation.matches(input.kind, version) => version,
            _ => return Ok(InputState::Unchanged(observation)),
        };
        if input.kind == EntryKind::Directory {
            let older = Observation::read_older_files(working, path, &stat, version.mtime_ns)?;
            if older.matches(input.kind, version) {
                return Ok(InputState::Extended(observation));
            }
        } else if observation.version.size > version.size {
            // On a share the writer cannot be identified, but a sender only appends.
            let has_sender = match mount_kind.is_remote() {
                true => version.digest.is_none_or(|digest| {
                    sample_content(working, path, version.size) == Some(digest)
                }),
                false => {
                    working
                        .open_file(path)
                        .ok()
                        .and_then(crate::daemon::sys::has_writer)
                        == Some(true)
                }
            };
            if has_sender {
                return Ok(InputState::Grown(observation));
            }
        }
        Ok(InputState::Changed(observation))
    }
}
