//! Moves an input and its sidecars out of their claim: to a destination, or back to their
//! directory.

use super::directory::OpenDirectory;
use super::layout::{ClaimedItem, get_manifest_name};
use super::origin::Origin;
use super::version::Observation;
use crate::config::directory::Destination;
use crate::fs::dir::{Dir, NAME_MAX};
use crate::fs::naming::{find_free_number, format_numbered_name};
use crate::model::Item;
use crate::model::claim::{ClaimLocation, ClaimedSidecar};
use crate::store::destination::{Destinations, add_path};
use crate::store::flush::flush_results;
use crate::store::publish::publish_results;
use crate::store::workspace::ExpectedPaths;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

/// What becomes of a sidecar that was copied into the claim.
#[derive(Clone, Copy, PartialEq)]
pub enum CopyPolicy {
    /// It moves like any other, because a retry needs it.
    Keep,
    /// It is deleted, because the original goes with another input.
    Delete,
}

/// An input that is to be moved.
pub struct Archival<'a> {
    /// Where it is.
    pub origin: &'a Origin<'a>,
    /// What it is, if that is known.
    pub observation: Option<Observation>,
    /// Where it goes.
    pub target: &'a Dir,
    /// The number that it gets if its name is taken and this one is not.
    pub preferred_number: u64,
    /// What becomes of copied sidecars.
    pub copy_policy: CopyPolicy,
}

impl OpenDirectory {
    /// Returns the name that `sidecar` has once its input, `name`, is called `new_name`.
    fn get_sidecar_name(
        &self,
        sidecar: &ClaimedSidecar,
        name: &OsStr,
        new_name: &OsStr,
    ) -> OsString {
        let mut patterns = self.config.selection.sidecars.iter();
        let pattern = patterns.find(|pattern| pattern.get_name(name) == sidecar.name);
        let numbered_name = pattern.map(|pattern| pattern.get_numbered_name(name, new_name));
        numbered_name
            .filter(|name| name.len() <= NAME_MAX)
            .unwrap_or_else(|| sidecar.name.clone())
    }

    /// Returns a name for the input at which its sidecars' names are free too.
    fn choose_name(&self, name: &OsStr, archival: &Archival) -> io::Result<OsString> {
        if archival.origin.sidecars.is_empty() && archival.preferred_number == 0 {
            return Ok(name.to_owned());
        }
        let is_taken = |number| {
            let new_name = format_numbered_name(name, number);
            for (sidecar, _) in &archival.origin.sidecars {
                let is_moved = !sidecar.is_copy || archival.copy_policy == CopyPolicy::Keep;
                let sidecar_name = self.get_sidecar_name(sidecar, name, &new_name);
                // A name that cannot be numbered along with the input is numbered by itself.
                let follows_input = number == 0 || sidecar_name != sidecar.name;
                if is_moved && follows_input && archival.target.find_entry(&sidecar_name)?.is_some()
                {
                    return Ok(true);
                }
            }
            Ok(archival.target.find_entry(&new_name)?.is_some())
        };
        let number = match archival.preferred_number {
            preferred if preferred > 0 && is_taken(0)? && !is_taken(preferred)? => preferred,
            _ => find_free_number(is_taken)?,
        };
        Ok(format_numbered_name(name, number))
    }

    /// Moves the input of `item`, and then its sidecars. Returns the input's new path, and records
    /// the new versions and the sidecars' names.
    pub fn move_input(&self, item: &mut Item, archival: &Archival) -> io::Result<PathBuf> {
        let (origin, target) = (archival.origin, archival.target);
        let move_all = |item: &mut Item| {
            let new_name = self.choose_name(item.split_name().1, archival)?;
            let moved = self
                .create_transfer(origin.get_dir(), &origin.name, target)
                .move_entry(&new_name)?;
            let observation = match archival.observation {
                Some(observation) if !moved.is_copy => Some(observation),
                _ => Observation::find(target, &moved.name)?,
            };
            if let Some(observation) = observation {
                let input = item.get_claim_mut();
                input.kind = observation.kind.unwrap_or_default();
                input.version = Some(observation.version);
            }
            self.move_sidecars(item, origin, target, &moved.name, archival.copy_policy)?;
            Ok(target.path.join(moved.name))
        };
        move_all(item).map_err(|error| add_path(&target.path, &error))
    }

    /// Moves the sidecars in `origin` to `target`, where their input is called `input_name`. One
    /// that is missing is assumed to be there already.
    pub fn move_sidecars(
        &self,
        item: &mut Item,
        origin: &Origin,
        target: &Dir,
        input_name: &OsStr,
        copy_policy: CopyPolicy,
    ) -> io::Result<()> {
        let source = origin.get_dir();
        let mut archived = Vec::new();
        for (sidecar, current_name) in &origin.sidecars {
            let mut sidecar = sidecar.clone();
            if sidecar.is_copy && copy_policy == CopyPolicy::Delete {
                source.remove_tree(current_name)?;
                archived.push(sidecar);
                continue;
            }
            sidecar.archived_name =
                self.get_sidecar_name(&sidecar, item.split_name().1, input_name);
            if source.find_entry(current_name)?.is_some() {
                let transfer = self.create_transfer(source, current_name, target);
                sidecar.archived_name = transfer.move_entry(&sidecar.archived_name)?.name;
            }
            if let Some(observation) = Observation::find(target, &sidecar.archived_name)? {
                sidecar.version = Some(observation.version);
                archived.push(sidecar);
            }
        }
        item.get_claim_mut().sidecars = archived;
        Ok(())
    }

    /// Moves the leftovers of the failed attempts of `item` to the failed directory.
    pub fn publish_leftovers<'a>(
        &'a self,
        item: &Item,
        destinations: &mut Destinations<'a>,
    ) -> io::Result<()> {
        let name = item.get_leftovers_name();
        let listing = self
            .workspace
            .list_directory(&name, &ExpectedPaths::default())?;
        let leftovers: Vec<_> = listing.created.iter().collect();
        if !leftovers.is_empty() {
            flush_results(&self.workspace, &leftovers)?;
            let failed = destinations.open_destination(&self.config.failed, item.split_name().0)?;
            publish_results(&self.workspace, &leftovers, &failed, None)?;
        }
        self.workspace
            .release_directory(&name, Path::new(""), false);
        Ok(())
    }

    /// Moves the input of `item` and its leftovers to the failed directory, if they exist.
    pub fn move_to_failed<'a>(
        &'a self,
        item: &mut Item,
        destinations: &mut Destinations<'a>,
    ) -> io::Result<()> {
        let origin = self.find_origin(item)?;
        let claimed = item.clone();
        let path = match (origin, &claimed.get_claim().location) {
            // A retry that failed before its input could be claimed.
            (Some(_), ClaimLocation::Failed) => claimed.get_claim().path.clone(),
            // A repetition of a done item that never started.
            (_, ClaimLocation::Done { .. }) => None,
            (Some(origin), _) => {
                let failed =
                    destinations.open_destination(&self.config.failed, claimed.split_name().0)?;
                let archival = Archival {
                    origin: &origin,
                    observation: None,
                    target: &failed.dir,
                    preferred_number: 0,
                    copy_policy: CopyPolicy::Keep,
                };
                Some(self.move_input(item, &archival)?)
            }
            (None, _) => {
                let path = self.find_in_destination(item, &self.config.failed, true)?;
                self.archive_remaining_sidecars(
                    item,
                    path.as_deref(),
                    &self.config.failed,
                    CopyPolicy::Keep,
                    destinations,
                )?;
                path
            }
        };
        // After the input, so that the input keeps its name.
        self.publish_leftovers(item, destinations)?;
        self.close_claim(&claimed);
        let input = item.get_claim_mut();
        (input.location, input.path, input.has_grown) = (ClaimLocation::Failed, path, false);
        Ok(())
    }

    /// Moves the sidecars of an input that has left its claim, to `input_path` if that is known.
    pub fn archive_remaining_sidecars<'a>(
        &'a self,
        item: &mut Item,
        input_path: Option<&Path>,
        destination: &'a Destination,
        copy_policy: CopyPolicy,
        destinations: &mut Destinations<'a>,
    ) -> io::Result<()> {
        let Some(origin) = self.open_origin(item)? else {
            return Ok(());
        };
        let mut has_remainder = input_path.is_some();
        for (_, name) in &origin.sidecars {
            has_remainder |= origin.get_dir().find_entry(name)?.is_some();
        }
        if !has_remainder {
            return Ok(());
        }
        let target = destinations.open_destination(destination, item.split_name().0)?;
        self.create_transfer(origin.get_dir(), &origin.name, &target.dir)
            .resume_move()?;
        let input_name = input_path
            .and_then(Path::file_name)
            .unwrap_or(item.split_name().1)
            .to_owned();
        self.move_sidecars(item, &origin, &target.dir, &input_name, copy_policy)
    }

    /// Moves the input of `item` back to the job's directory, and its leftovers to the failed one.
    pub fn put_back(&self, item: &mut Item) -> io::Result<()> {
        if matches!(
            item.get_claim().location,
            ClaimLocation::Done { .. } | ClaimLocation::Failed
        ) {
            return Ok(());
        }
        let mut destinations = Destinations::new(Some(&self.root));
        let is_unused = self.is_unused(item);
        if !is_unused {
            self.publish_leftovers(item, &mut destinations)?;
        }
        let origin = self.find_origin(item)?;
        let claimed = item.clone();
        if let Some(mut origin) = origin {
            let parent = self.root.create_subdirectory(item.split_name().0, 0o777)?;
            for (sidecar, _) in &mut origin.sidecars {
                // The original may have gone with its last input.
                sidecar.is_copy &= parent.find_entry(&sidecar.name)?.is_some();
            }
            let archival = Archival {
                origin: &origin,
                observation: None,
                target: &parent,
                preferred_number: 0,
                copy_policy: CopyPolicy::Delete,
            };
            self.move_input(item, &archival)?;
        }
        self.leave_unused_directory(&claimed);
        self.close_claim(&claimed);
        let input = item.get_claim_mut();
        (input.location, input.path) = (ClaimLocation::Failed, None);
        Ok(())
    }

    /// Removes what is left of the claim that `item` names, whose input has gone from it.
    pub fn close_claim(&self, item: &Item) {
        self.remove_empty_claim(item);
        let _ = self.get_working().remove_tree(&get_manifest_name(&item.id));
        self.unregister_claim(item);
    }
}
