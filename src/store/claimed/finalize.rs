//! Finalizes runs: flushes their writes as a group, publishes their results, and only then moves
//! or deletes their inputs.

mod unsuccessful;

use super::archive::{Archival, CopyPolicy};
use super::directory::OpenDirectory;
use super::inspection::{InputState, Inspection};
use super::layout::{ClaimedItem, get_manifest_name, is_batch_name, parse_entry_name};
use super::retention::record_expiry;
use super::sweep::StrayEntries;
use crate::config::directory::After;
use crate::config::job::Mode;
use crate::model::claim::ClaimLocation;
use crate::model::{Failure, Item, ItemState, StateChanges};
use crate::store::destination::Destinations;
use crate::store::flush::{
    describe_move_error, describe_unflushed_run, describe_unusable_results, flush_filesystems,
    flush_results, get_unsynced_epoch, record_flush,
};
use crate::store::mounts::{MountMonitor, invalidate_diverted_run};
use crate::store::publish::publish_results;
use crate::store::workspace::CreatedEntries;
use crate::store::{Finalization, FinalizeRequest, log_warning};
use crate::util::lock_mutex;
use crate::util::text::escape_for_display;
use jiff::Timestamp;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

/// What must be flushed before a succeeded run is finalized.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum FlushScope {
    /// Nothing.
    Nothing,
    /// Its results.
    Results,
    /// The job's filesystems, because the original input will not exist afterwards.
    Filesystems,
}

/// Finalizes one group of runs.
pub struct Finalizer<'a> {
    directory: &'a OpenDirectory,
    mounts: &'a MountMonitor,
    state: &'a mut StateChanges,
    destinations: Destinations<'a>,
    /// Listed at most once for the group.
    stray_entries: Option<StrayEntries>,
}

/// Returns true if the run of `items` has succeeded.
pub fn has_succeeded(items: &[Item]) -> bool {
    items
        .iter()
        .any(|item| matches!(item.state, ItemState::Succeeded { .. }))
}

impl OpenDirectory {
    /// Returns what must be flushed for the run of `items`.
    pub fn get_flush_scope(&self, items: &[Item], inspection: &Inspection) -> FlushScope {
        if items.iter().all(|item| get_unsynced_epoch(item).is_none()) {
            FlushScope::Nothing
        } else if self.config.after == After::Delete || !inspection.has_unchanged_inputs() {
            FlushScope::Filesystems
        } else if inspection.list_created().next().is_some() {
            FlushScope::Results
        } else {
            FlushScope::Nothing
        }
    }

    /// Finalizes a succeeded `item` whose input has already left its claim, for `path` if known.
    pub fn complete_archived(
        &self,
        item: &mut Item,
        path: Option<PathBuf>,
        state: &mut StateChanges,
    ) -> io::Result<()> {
        let claimed = item.clone();
        if self.config.after == After::Move {
            let mut destinations = Destinations::new(Some(&self.root));
            self.archive_remaining_sidecars(
                item,
                path.as_deref(),
                &self.config.done,
                CopyPolicy::Delete,
                &mut destinations,
            )?;
        } else {
            self.delete_input(item)?;
        }
        self.get_working().remove_tree(&item.get_leftovers_name())?;
        self.close_claim(&claimed);
        self.record_completion(item, path, state);
        Ok(())
    }

    fn delete_input(&self, item: &Item) -> io::Result<()> {
        let Some(origin) = self.open_origin(item)? else {
            return Ok(());
        };
        for (_, name) in &origin.sidecars {
            origin.get_dir().remove_tree(name)?;
        }
        self.create_transfer(origin.get_dir(), &origin.name, self.get_working())
            .delete_entry()
    }

    fn record_completion(&self, item: &mut Item, path: Option<PathBuf>, state: &mut StateChanges) {
        let input = item.get_claim_mut();
        input.path = path;
        input.location = ClaimLocation::Done {
            completed_at: Some(Timestamp::now()),
        };
        if self.context.job.retention.is_some() {
            record_expiry(input, state);
        }
    }
}

impl<'a> Finalizer<'a> {
    /// Creates a finalizer that appends its changes to `state`.
    pub fn new(
        directory: &'a OpenDirectory,
        mounts: &'a MountMonitor,
        state: &'a mut StateChanges,
    ) -> Self {
        Self {
            directory,
            mounts,
            state,
            destinations: Destinations::new(Some(&directory.root)),
            stray_entries: None,
        }
    }

    /// Finalizes `requests`, given one inspection of each.
    pub fn finalize_runs(
        mut self,
        requests: &mut [FinalizeRequest],
        inspections: Vec<io::Result<Inspection>>,
    ) -> Vec<Finalization> {
        let flush_result = self.flush_runs(requests, &inspections);
        let availability = self.mounts.check_mounts().map_err(Failure::from);
        let directory = self.directory;
        lock_mutex(&directory.state).sweep.is_clean = false;
        let has_moved = requests.iter().any(|request| has_succeeded(&request.items))
            && !directory.is_reachable();
        let mut finalizations = Vec::new();
        for (request, inspection) in requests.iter_mut().zip(inspections) {
            let identity = directory.workspace.identity;
            let is_diverted = has_moved
                && invalidate_diverted_run(&directory.context, identity, &mut request.items);
            let result = match inspection {
                Err(error) => Err(describe_move_error("finished files", &error)),
                Ok(inspection) if is_diverted => {
                    self.repeat_run(request, inspection, &describe_unflushed_run())
                }
                Ok(inspection) if has_succeeded(&request.items) => {
                    self.finalize_success(request, inspection, &flush_result, &availability)
                }
                Ok(inspection) => self.finalize_failure(request, inspection, &availability),
            };
            match result {
                Ok(results) => finalizations.extend(results),
                Err(failure) => {
                    finalizations.extend(vec![Finalization::Error(failure); request.items.len()])
                }
            }
        }
        finalizations
    }

    fn flush_runs(
        &self,
        requests: &[FinalizeRequest],
        inspections: &[io::Result<Inspection>],
    ) -> io::Result<()> {
        let workspace = &self.directory.workspace;
        let (mut group_scope, mut results) = (FlushScope::Nothing, Vec::new());
        for (request, inspection) in requests.iter().zip(inspections) {
            let Ok(inspection) = inspection else { continue };
            let scope = self.directory.get_flush_scope(&request.items, inspection);
            if scope > FlushScope::Nothing {
                results.extend(inspection.list_created());
            }
            group_scope = group_scope.max(scope);
        }
        if group_scope == FlushScope::Filesystems {
            flush_filesystems(workspace, &self.mounts.list_written_paths())?;
        }
        if group_scope == FlushScope::Results || workspace.mount_kind.is_remote() {
            flush_results(workspace, &results)?;
        }
        Ok(())
    }

    fn finalize_success(
        &mut self,
        request: &mut FinalizeRequest,
        inspection: Inspection,
        flush_result: &io::Result<()>,
        availability: &Result<(), Failure>,
    ) -> Result<Vec<Finalization>, Failure> {
        let item_count = request.items.len();
        let epoch = self.directory.get_cache_epoch();
        let mut epochs = request.items.iter().filter_map(get_unsynced_epoch);
        if epochs.any(|unsynced| unsynced != epoch) {
            // With no input and no result left, only the record of the finalization is missing.
            let is_finalized = inspection.list_created().next().is_none()
                && inspection
                    .inputs
                    .iter()
                    .all(|input| input.get_observation().is_none());
            if !is_finalized {
                return self.repeat_run(request, inspection, &describe_unflushed_run());
            }
        }
        if inspection
            .inputs
            .iter()
            .any(|input| matches!(input, InputState::Grown(_)))
        {
            let reason = Failure::new("a file of its batch grew while the command ran");
            return self.repeat_run(request, inspection, &reason);
        }
        if let Some(error) = inspection
            .outputs
            .iter()
            .find_map(|output| output.listing.as_ref().err())
        {
            return Ok(vec![
                Finalization::Failed(describe_unusable_results(error));
                item_count
            ]);
        }
        match self.directory.get_flush_scope(&request.items, &inspection) {
            FlushScope::Nothing => record_flush(&mut request.items, &Ok(()))?,
            _ => record_flush(&mut request.items, flush_result)?,
        }
        availability.clone()?;
        if self.directory.config.after == After::Delete || !inspection.has_unchanged_inputs() {
            let moved = self.move_stray_entries(&request.items, &inspection);
            if let Some(path) = moved.map_err(|error| describe_move_error("results", &error))? {
                let reason = Failure::new(format!(
                    "the command wrote beside {{out}}; write into that directory, as in {{out}}/NAME. What it wrote is in {}",
                    escape_for_display(&path)
                ));
                return Ok(vec![Finalization::Failed(reason); item_count]);
            }
        }
        let number = self
            .directory
            .replace_transient_links(&request.items, &inspection)
            .and_then(|()| self.publish_run(request, &inspection))
            .map_err(|error| describe_move_error("results", &error))?;
        let mut finalizations = Vec::with_capacity(item_count);
        let mut subdirectories = Vec::with_capacity(item_count);
        for (item, input) in request.items.iter_mut().zip(&inspection.inputs) {
            subdirectories.push(item.split_name().0.to_owned());
            finalizations.push(match self.complete_item(item, input, number) {
                Ok(()) => Finalization::Complete,
                Err(error) => Finalization::Error(describe_move_error("finished files", &error)),
            });
        }
        for claim in &inspection.claims {
            let indices = &claim.item_indices;
            if indices
                .iter()
                .all(|&index| finalizations[index] == Finalization::Complete)
            {
                let subdirectory = &subdirectories[indices[0]];
                let is_reusable = claim.listing.is_reusable
                    && !request.has_survivors
                    && indices.iter().all(|&index| {
                        subdirectories[index] == *subdirectory
                            && inspection.inputs[index].get_observation().is_some()
                    });
                self.release_claim_directory(&claim.name, subdirectory, is_reusable);
            }
        }
        Ok(finalizations)
    }

    /// Moves the stray entries of the run of `items` to the failed directory. Returns the new path
    /// of one of them.
    fn move_stray_entries(
        &mut self,
        items: &[Item],
        inspection: &Inspection,
    ) -> io::Result<Option<PathBuf>> {
        let strays = match &mut self.stray_entries {
            Some(strays) => strays,
            unlisted => unlisted.insert(self.directory.list_stray_entries()?),
        };
        let claims = inspection.claims.iter();
        let claim_keys = claims.filter_map(|claim| Some(parse_entry_name(claim.name.as_ref())?.0));
        let mut path = None;
        for key in items.iter().map(|item| &*item.id).chain(claim_keys) {
            for name in strays.remove(key).unwrap_or_default() {
                path = Some(self.directory.move_stray_entry(&name)?);
            }
        }
        Ok(path)
    }

    fn release_claim_directory(&self, name: &str, subdirectory: &Path, is_reusable: bool) {
        let directory = self.directory;
        let is_batch = is_batch_name(name);
        if is_batch && !is_reusable {
            return directory.remove_batch_directory(name);
        }
        if is_batch {
            let _ = directory
                .get_working()
                .remove_tree(&get_manifest_name(name));
        }
        directory
            .workspace
            .release_directory(name.as_ref(), subdirectory, is_reusable);
    }

    /// Publishes results and leftovers, and returns the number that conflicting names got.
    fn publish_run(
        &mut self,
        request: &mut FinalizeRequest,
        inspection: &Inspection,
    ) -> io::Result<u64> {
        let directory = self.directory;
        let job = &directory.context.job;
        // A batch's results are for many inputs, so they mirror no subdirectory.
        let lone_item = match &request.items[..] {
            [item] if !matches!(job.mode, Mode::Batch(_)) => Some(item.split_name()),
            _ => None,
        };
        let result_subdirectory = lone_item.map_or(Path::new(""), |(subdirectory, _)| subdirectory);
        let mut groups: BTreeMap<&Path, Vec<&CreatedEntries>> = BTreeMap::new();
        for listing in inspection.outputs.iter().flat_map(|output| &output.listing) {
            for created in &listing.created {
                groups.entry(result_subdirectory).or_default().push(created);
            }
        }
        for created in inspection.list_leftovers() {
            groups
                .entry(&created.subdirectory)
                .or_default()
                .push(created);
        }
        let mut input_number = 0;
        for (subdirectory, results) in groups {
            let destination = self
                .destinations
                .open_destination(&job.output, subdirectory)?;
            let is_beside_input = subdirectory == result_subdirectory
                && directory.config.after == After::Move
                && job.output.path == directory.config.done.path
                && inspection.inputs[0].get_observation().is_some();
            let input_name = lone_item.and_then(|(_, name)| is_beside_input.then_some(name));
            let number = publish_results(&directory.workspace, &results, &destination, input_name)?;
            if input_name.is_some() {
                input_number = number;
            }
        }
        for output in &inspection.outputs {
            let is_reusable = !request.has_survivors
                && output
                    .listing
                    .as_ref()
                    .is_ok_and(|listing| listing.is_reusable);
            directory
                .workspace
                .release_directory(&output.name, Path::new(""), is_reusable);
            request.items[output.item_index].output_directory = None;
        }
        Ok(input_number)
    }

    /// Moves the input of a succeeded `item` to the done directory, or deletes it.
    fn complete_item(
        &mut self,
        item: &mut Item,
        input: &InputState,
        preferred_number: u64,
    ) -> io::Result<()> {
        let directory = self.directory;
        if matches!(item.get_claim().location, ClaimLocation::Done { .. }) {
            return Ok(());
        }
        self.clear_growth_count(item);
        let is_moved = directory.config.after == After::Move;
        let (Some(observation), Some(origin)) =
            (input.get_observation(), directory.open_origin(item)?)
        else {
            let path = match is_moved {
                true => directory.find_in_destination(item, &directory.config.done, false)?,
                false => None,
            };
            return directory.complete_archived(item, path, self.state);
        };
        // Only an earlier attempt, or a claim that was moved, leaves these.
        if item.get_claim().generation > 0 || item.get_claim().version.is_none() {
            directory
                .get_working()
                .remove_tree(&item.get_leftovers_name())?;
            directory
                .get_working()
                .remove_tree(&get_manifest_name(&item.id))?;
        }
        let mut path = None;
        if is_moved {
            let done = self
                .destinations
                .open_destination(&directory.config.done, item.split_name().0)?;
            let archival = Archival {
                origin: &origin,
                observation: Some(observation),
                target: &done.dir,
                preferred_number,
                copy_policy: CopyPolicy::Delete,
            };
            path = Some(directory.move_input(item, &archival)?);
        } else {
            if directory.holds_new_files(item, input)? {
                let (subdirectory, name) = item.split_name();
                let output = &directory.context.job.output;
                let target = self.destinations.open_destination(output, subdirectory)?;
                let transfer =
                    directory.create_transfer(origin.get_dir(), &origin.name, &target.dir);
                let moved = transfer.move_entry(name)?;
                log_warning(
                    &directory.context,
                    format_args!(
                        "the command wrote in its input directory, so that was moved to {} instead of deleted; write results to {{out}}",
                        escape_for_display(target.dir.path.join(moved.name))
                    ),
                );
            }
            directory.delete_input(item)?;
        }
        directory.unregister_claim(item);
        directory.record_completion(item, path, self.state);
        Ok(())
    }
}
