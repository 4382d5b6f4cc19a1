//! Gives each attempt a claim directory and an `{out}` that no earlier attempt has had.

use super::directory::OpenDirectory;
use super::inspection::InputState;
use super::layout::{
    ClaimedItem, ManifestEntry, format_claim_name, get_manifest_name, is_id_of, write_manifest,
};
use super::origin::{Origin, Whereabouts, describe_missing_input};
use super::reset::{Condition, describe_damaged_input};
use super::retention::get_expiry_key;
use super::version::{Observation, get_entry_kind, sample_content};
use crate::fs::attributes::GroupPolicy;
use crate::fs::copy::copy_tree;
use crate::fs::dir::Dir;
use crate::fs::mount::MountKind;
use crate::model::claim::{ClaimLocation, ClaimedSidecar, EntryKind};
use crate::model::{Failure, Item, StateChanges};
use crate::store::Preparation;
use crate::util::lock_mutex;
use crate::util::text::{PathContext, format_os_error};
use anyhow::Result;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::Path;

/// Returns the reason for skipping an item whose input was put back because it grew.
pub fn describe_grown_input() -> Failure {
    Failure::new(
        "the file grew after it was claimed, so it goes back to its directory to settle again",
    )
}

impl OpenDirectory {
    /// Implements `ItemStore::prepare_run`.
    pub fn prepare_run(
        &self,
        items: &mut [Item],
        state: &mut StateChanges,
    ) -> Result<Vec<Preparation>> {
        let _guard = self.exclude_recovery();
        let uses_own_directory = self.take_unused_directories(items);
        let mut preparations = Vec::with_capacity(items.len());
        for (item, is_in_place) in items.iter_mut().zip(uses_own_directory) {
            let preparation = match is_in_place {
                true => self.record_version(item),
                false => self.prepare_new_claim(item, state),
            };
            preparations.push(preparation.unwrap_or_else(|error| {
                let cause = format_os_error(&error);
                Preparation::Error(Failure::new(format!(
                    "cannot prepare its claim directory: {cause}"
                )))
            }));
        }
        let is_ready = |preparation: &Preparation| *preparation == Preparation::Ready;
        if let Some(index) = preparations.iter().position(is_ready) {
            self.create_output_directory(&mut items[index])
                .with_path_context(
                    "create an output directory in",
                    &self.get_working().path,
                    "check its mode and free space",
                )?;
        }
        let running_ids = &mut lock_mutex(&self.state).running_ids;
        for (item, preparation) in items.iter().zip(&preparations) {
            if is_ready(preparation) {
                running_ids.insert(item.id.clone());
            }
        }
        Ok(preparations)
    }

    /// Returns for each item whether it can run where it is: in an unused directory that holds no
    /// input of another run. Marks those directories as used.
    fn take_unused_directories(&self, items: &[Item]) -> Vec<bool> {
        let names: Vec<_> = items.iter().map(Item::get_claim_name).collect();
        let mut input_counts = HashMap::new();
        for name in names.iter().flatten() {
            *input_counts.entry(name).or_default() += 1;
        }
        let unused = &mut lock_mutex(&self.state).unused_directories;
        input_counts.retain(|name, input_count| unused.get(*name) == Some(input_count));
        for name in input_counts.keys() {
            unused.remove(*name);
        }
        let is_taken = |name: &Option<String>| {
            name.as_ref()
                .is_some_and(|name| input_counts.contains_key(name))
        };
        names.iter().map(is_taken).collect()
    }

    fn create_output_directory(&self, item: &mut Item) -> io::Result<()> {
        let name = item.get_output_name();
        match self.workspace.acquire_directory(&name, Path::new("")) {
            // Its attempt was never committed, or was undone by a power loss.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.get_working().remove_tree(&name)?;
                self.workspace.acquire_directory(&name, Path::new(""))?;
            }
            result => result?,
        }
        item.output_directory = Some(self.get_working().path.join(name));
        Ok(())
    }

    /// Records the version that the attempt starts with, unless the claim has just done that.
    fn record_version(&self, item: &mut Item) -> io::Result<Preparation> {
        let is_remote = self.workspace.mount_kind.is_remote();
        if item.get_claim().version.is_some() && !is_remote {
            return Ok(Preparation::Ready);
        }
        let observation = match self.inspect_input(item)? {
            InputState::Grown(_) => return self.put_back_grown(item),
            input => input.get_observation(),
        };
        let path = Path::new(&item.get_claim_name().unwrap_or_default()).join(&item.name);
        let input = item.get_claim_mut();
        let Some(observation) =
            observation.filter(|observation| observation.kind == Some(input.kind))
        else {
            return Ok(Preparation::Lost(describe_missing_input()));
        };
        let mut version = observation.version;
        if is_remote && input.kind == EntryKind::File {
            version.digest = sample_content(self.get_working(), path.as_os_str(), version.size);
        }
        input.version = Some(version);
        Ok(Preparation::Ready)
    }

    fn put_back_grown(&self, item: &mut Item) -> io::Result<Preparation> {
        self.put_back(item)?;
        Ok(Preparation::Obsolete(describe_grown_input()))
    }

    /// Undoes what an earlier attempt may have left of `item`, and returns its input's condition.
    pub fn reset_item(&self, item: &mut Item) -> io::Result<Condition> {
        if self.is_unused(item) {
            return Ok(Condition::Usable);
        }
        // Listing a batch directory for each of its items would take quadratic time.
        if matches!(item.get_claim().location, ClaimLocation::Batch { .. })
            && item.output_directory.is_none()
        {
            match self.inspect_input(item)? {
                InputState::Unchanged(_) | InputState::Extended(_) => return Ok(Condition::Usable),
                _ => {}
            }
        }
        let items = std::slice::from_mut(item);
        let inspection = self.inspect_run(items)?;
        Ok(self.reset_run(items, inspection, true)?.remove(0))
    }

    /// Moves the input of `item` from wherever it is to a new claim directory.
    fn prepare_new_claim(
        &self,
        item: &mut Item,
        state: &mut StateChanges,
    ) -> io::Result<Preparation> {
        self.register_claim(item);
        match self.reset_item(item)? {
            Condition::Damaged(failure) => return Ok(Preparation::Lost(failure)),
            Condition::Grown => return self.put_back_grown(item),
            Condition::Usable if item.get_claim().has_grown => return self.put_back_grown(item),
            Condition::Usable => {}
        }
        let Some(origin) = self.find_origin(item)? else {
            return self.resolve_missing_input(item, state);
        };
        if let Some(failure) = self.check_origin(item, &origin)? {
            return Ok(Preparation::Lost(failure));
        }
        let previous = item.clone();
        let generation = previous.get_claim().generation + 1;
        let sidecars = self.gather_input(item, &origin, generation)?;
        self.leave_unused_directory(&previous);
        self.remove_empty_claim(&previous);
        if let Some(key) = get_expiry_key(previous.get_claim()) {
            state.insert(key, None);
        }
        item.get_claim_mut().sidecars = sidecars;
        self.record_claim(item, generation);
        self.record_version(item)
    }

    /// Returns why the entry at `origin` is not the input of `item`.
    fn check_origin(&self, item: &Item, origin: &Origin) -> io::Result<Option<Failure>> {
        let input = item.get_claim();
        let stat = origin.get_dir().stat_entry(&origin.name)?;
        if get_entry_kind(&stat) != Some(input.kind) {
            return Ok(Some(match input.location {
                ClaimLocation::Claim | ClaimLocation::Batch { .. } => describe_damaged_input(),
                _ => describe_missing_input(),
            }));
        }
        // Nobody tracks the done directory, so a later input may have the name by now.
        if let (ClaimLocation::Done { .. }, Some(version)) = (&input.location, &input.version)
            && !(stat.st_ino == version.inode
                && MountKind::from_fd(origin.get_dir())? == MountKind::Local)
            && !Observation::read(origin.get_dir(), &origin.name, &stat)?
                .matches(input.kind, version)
        {
            return Ok(Some(Failure::new(
                "another file has replaced it in the done directory; move that file to the job's directory to run it",
            )));
        }
        Ok(None)
    }

    /// Moves the sidecars and then the input to the claim directory of `generation`. Can be
    /// repeated. Returns the sidecars that are there.
    fn gather_input(
        &self,
        item: &Item,
        origin: &Origin,
        generation: u32,
    ) -> io::Result<Vec<ClaimedSidecar>> {
        let (working, input) = (self.get_working(), item.get_claim());
        let (subdirectory, name) = item.split_name();
        let directory_name = format_claim_name(&item.id, generation);
        let is_identified = is_id_of(&item.id, Path::new(&item.name));
        if !is_identified {
            write_manifest(working, &item.id, &[ManifestEntry::from_item(item)])?;
        }
        match self
            .workspace
            .acquire_directory(directory_name.as_ref(), subdirectory)
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => result?,
        }
        let target =
            working.create_subdirectory(Path::new(&directory_name).join(subdirectory), 0o777)?;
        let move_entry = |source: &Dir, current_name, new_name| {
            let transfer = self.create_transfer(source, current_name, &target);
            match target.find_entry(new_name)? {
                Some(_) if transfer.resume_move()?.is_some() => Ok(()),
                // Nothing but this item can have a staged name.
                Some(_) if input.location == ClaimLocation::Staged => transfer.delete_entry(),
                Some(_) => Ok(()),
                None => transfer.move_entry(new_name).map(drop),
            }
        };
        let is_file = |parent: &Dir, name| {
            io::Result::Ok(
                parent.find_entry(name)?.as_ref().and_then(get_entry_kind) == Some(EntryKind::File),
            )
        };
        // A crash may have come between the renames of the input and of its sidecars.
        let may_be_incomplete =
            input.generation == 0 && input.version.is_none() && item.counters.attempt_count == 0;
        let mut sidecars = Vec::new();
        for (sidecar, current_name) in &origin.sidecars {
            let source = origin.get_dir();
            let is_gathered = target.find_entry(&sidecar.name)?.is_some();
            if !is_file(source, current_name)? {
                if may_be_incomplete
                    && !is_gathered
                    && let Ok(parent) = self.root.open_subdirectory(subdirectory)
                    && is_file(&parent, &sidecar.name)?
                {
                    move_entry(&parent, &sidecar.name, &sidecar.name)?;
                }
            } else if !sidecar.is_copy || !matches!(input.location, ClaimLocation::Done { .. }) {
                move_entry(source, current_name, &sidecar.name)?;
            } else if !is_gathered {
                copy_tree(
                    source,
                    current_name,
                    &target,
                    &sidecar.name,
                    GroupPolicy::Preserve,
                )?;
            }
            if target.find_entry(&sidecar.name)?.is_some() {
                sidecars.push(sidecar.clone());
            }
        }
        move_entry(origin.get_dir(), &origin.name, name)?;
        if is_identified && input.location == ClaimLocation::Staged {
            working.remove_tree(&get_manifest_name(&item.id))?;
        }
        Ok(sidecars)
    }

    /// Decides on an item whose input is in none of its claim directories.
    fn resolve_missing_input(
        &self,
        item: &mut Item,
        state: &mut StateChanges,
    ) -> io::Result<Preparation> {
        if matches!(
            item.get_claim().location,
            ClaimLocation::Done { .. } | ClaimLocation::Failed
        ) {
            return Ok(Preparation::Lost(describe_missing_input()));
        }
        Ok(match self.find_whereabouts(item)? {
            Whereabouts::Done(path) => {
                self.complete_archived(item, Some(path), state)?;
                Preparation::AlreadyDone
            }
            Whereabouts::Unclaimed => {
                self.put_back(item)?;
                Preparation::Obsolete(Failure::new(
                    "its claim was undone, so the file is taken again as a new item",
                ))
            }
            Whereabouts::Unknown => Preparation::Lost(describe_missing_input()),
        })
    }
}
