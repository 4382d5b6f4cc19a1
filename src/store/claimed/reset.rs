//! Undoes an attempt that did not succeed: restores its inputs, sets its leftovers aside, and
//! discards its results. If an input cannot be restored, nothing is discarded.

use super::directory::OpenDirectory;
use super::inspection::{InputState, Inspection};
use super::layout::{ClaimedItem, format_claim_name};
use super::origin::{Whereabouts, describe_missing_input};
use super::version::{Observation, get_entry_kind};
use crate::config::job::Mode;
use crate::fs::dir::Dir;
use crate::fs::transfer::rename_writable;
use crate::fs::tree::visit_tree;
use crate::model::claim::EntryKind;
use crate::model::{Failure, Item, ItemState};
use crate::store::publish::get_stem;
use crate::store::workspace::CreatedEntries;
use crate::util::lock_mutex;
use crate::util::text::escape_for_display;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

/// Whether an input can be given to another attempt.
#[derive(Clone, PartialEq)]
pub enum Condition {
    /// Yes, unless `prepare_run` finds otherwise.
    Usable,
    /// A sender appended to it, so it must settle again.
    Grown,
    /// No.
    Damaged(Failure),
}

/// Returns the reason for failing an item whose input an attempt has modified.
pub fn describe_damaged_input() -> Failure {
    Failure::new(
        "the command changed its input and did not succeed, so it is not run on that data; everything is kept in the failed directory",
    )
}

impl OpenDirectory {
    /// Undoes the attempt of `items`, and returns the condition of each input.
    pub fn reset_run(
        &self,
        items: &mut [Item],
        mut inspection: Inspection,
        has_survivors: bool,
    ) -> io::Result<Vec<Condition>> {
        let mut is_outdated = false;
        for (item, input) in items.iter_mut().zip(&inspection.inputs) {
            if matches!(input, InputState::Changed(_) | InputState::Missing) {
                is_outdated |= self.restore_original(item, &inspection)?
                    || matches!(input, InputState::Missing) && self.find_origin(item)?.is_some();
            }
        }
        if is_outdated {
            inspection = self.inspect_run(items)?;
        }
        let mut conditions = Vec::with_capacity(items.len());
        for (item, input) in items.iter().zip(&inspection.inputs) {
            conditions.push(self.get_condition(item, input, !inspection.outputs.is_empty())?);
        }
        let damaged_index = conditions
            .iter()
            .position(|condition| matches!(condition, Condition::Damaged(_)));
        self.set_aside_leftovers(items, &inspection, damaged_index)?;
        let mut damaged = damaged_index.map(|index| items[index].clone());
        if damaged.is_none() && has_survivors && inspection.list_created().next().is_some() {
            damaged = self.find_damaged_batch_member()?;
        }
        for output in &inspection.outputs {
            match (&damaged, &output.listing) {
                (None, Ok(listing)) if listing.created.is_empty() => {
                    let is_reusable = listing.is_reusable && !has_survivors;
                    self.workspace
                        .release_directory(&output.name, Path::new(""), is_reusable);
                }
                (None, _) => self.workspace.discard_directory(&output.name),
                // The results may hold the only copy of that input.
                (Some(damaged), Ok(listing)) => {
                    for created in &listing.created {
                        self.set_aside_entries(created, |_| damaged)?;
                    }
                    self.workspace
                        .release_directory(&output.name, Path::new(""), false);
                }
                (Some(damaged), Err(_)) => {
                    self.set_aside(self.get_working(), &output.name, damaged)?
                }
            }
            items[output.item_index].output_directory = None;
        }
        Ok(conditions)
    }

    /// After a restart the items of a failed batch are reset one by one, so the first must not
    /// discard results that may hold the only copy of another's input.
    fn find_damaged_batch_member(&self) -> io::Result<Option<Item>> {
        if !matches!(self.context.job.mode, Mode::Batch(_)) {
            return Ok(None);
        }
        let claimed_items = self.context.ledger.list_claimed_items();
        for (job_id, item) in claimed_items.map_err(io::Error::other)? {
            let is_open = lock_mutex(&self.lock.registry)
                .open_claims
                .contains_key(&item.id);
            let is_queued = !matches!(
                item.state,
                ItemState::Running { .. } | ItemState::Succeeded { .. }
            );
            if job_id == self.context.job_id
                && is_open
                && is_queued
                && matches!(
                    self.inspect_input(&item)?,
                    InputState::Changed(_) | InputState::Missing
                )
            {
                return Ok(Some(item));
            }
        }
        Ok(None)
    }

    /// Returns the reason for failing `item`, whose input is not in its claim. If the claim
    /// directory exists and `has_run` or it is a batch's, a command has removed the input.
    fn describe_removed_input(&self, item: &Item, has_run: bool) -> io::Result<Failure> {
        let name = item.get_claim_name().unwrap_or_default();
        let is_batch = matches!(self.context.job.mode, Mode::Batch(_));
        if !(has_run || is_batch) || self.get_working().find_entry(name.as_ref())?.is_none() {
            return Ok(describe_missing_input());
        }
        Ok(Failure::new(format!(
            "the {} moved or deleted the file and did not succeed, so it cannot run again; whatever that run left is in {}",
            if is_batch {
                "command of its batch"
            } else {
                "command"
            },
            escape_for_display(
                self.config
                    .failed
                    .path
                    .iter()
                    .chain(item.split_name().0)
                    .collect::<PathBuf>()
            )
        )))
    }

    fn get_condition(
        &self,
        item: &Item,
        input: &InputState,
        has_run: bool,
    ) -> io::Result<Condition> {
        Ok(match input {
            InputState::Unclaimed => Condition::Usable,
            InputState::Grown(_) => Condition::Grown,
            InputState::Changed(_) => Condition::Damaged(describe_damaged_input()),
            InputState::Missing => match self.find_whereabouts(item)? {
                // Results are published first, so with any left it was the command that moved it.
                Whereabouts::Done(_) | Whereabouts::Unclaimed
                    if !self.has_created_entries(item)? =>
                {
                    Condition::Usable
                }
                _ => Condition::Damaged(self.describe_removed_input(item, has_run)?),
            },
            InputState::Unchanged(_) | InputState::Extended(_)
                if self.has_all_sidecars(item)? =>
            {
                Condition::Usable
            }
            InputState::Unchanged(_) | InputState::Extended(_) => {
                Condition::Damaged(describe_damaged_input())
            }
        })
    }

    /// Returns true if the claim directory of `item` holds a leftover, or its `{out}` a result.
    fn has_created_entries(&self, item: &Item) -> io::Result<bool> {
        let inspection = self.inspect_run(std::slice::from_ref(item))?;
        Ok(inspection.list_created().next().is_some())
    }

    /// Sidecars move to the next claim directory before their input does, so after a crash they
    /// can be in either.
    fn has_all_sidecars(&self, item: &Item) -> io::Result<bool> {
        let input = item.get_claim();
        let is_in_directory = |directory_name: &OsStr, sidecar_name: &OsStr| {
            let path = Path::new(directory_name).join(&item.name);
            let entry = self
                .get_working()
                .find_entry(path.with_file_name(sidecar_name).as_os_str())?;
            io::Result::Ok(entry.is_some())
        };
        for sidecar in &input.sidecars {
            let current_name = item.get_claim_name().unwrap_or_default();
            let next_name = format_claim_name(&item.id, input.generation + 1);
            if !is_in_directory(current_name.as_ref(), &sidecar.name)?
                && !is_in_directory(next_name.as_ref(), &sidecar.name)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// If the original input of `item` is among the leftovers, renames it back, and returns true.
    fn restore_original(&self, item: &Item, inspection: &Inspection) -> io::Result<bool> {
        let working = self.get_working();
        let directory_name = item.get_claim_name().unwrap_or_default();
        let mut original = None;
        for created in inspection.list_leftovers() {
            if original.is_none() && created.directory_name == *directory_name {
                original = self.find_original(item, created)?;
            }
        }
        let Some(original_path) = original else {
            return Ok(false);
        };
        let (subdirectory, name) = item.split_name();
        let parent =
            working.create_subdirectory(Path::new(&directory_name).join(subdirectory), 0o777)?;
        if parent.find_entry(name)?.is_some() {
            self.set_aside(&parent, name, item)?;
        }
        rename_writable(working, original_path.as_os_str(), &parent, name)?;
        Ok(true)
    }

    /// Returns the path in `.working` of an entry of `created` that has the input's version.
    fn find_original(&self, item: &Item, created: &CreatedEntries) -> io::Result<Option<PathBuf>> {
        let input = item.get_claim();
        let Some(version) = &input.version else {
            return Ok(None);
        };
        let directory = self.get_working().open_subdirectory(created.get_path())?;
        let mut original = None;
        for (name, _) in &created.entries {
            visit_tree(&directory, name, |entry| {
                // Reading every directory of a tree as a tree would take quadratic time.
                let is_candidate = get_entry_kind(entry.stat) == Some(input.kind)
                    && (input.kind == EntryKind::File
                        || entry.relative_path.as_os_str().is_empty());
                if original.is_none()
                    && is_candidate
                    && Observation::read(entry.parent, entry.name, entry.stat)?
                        .matches(input.kind, version)
                {
                    original = Some(
                        created
                            .get_path()
                            .join(name)
                            .iter()
                            .chain(entry.relative_path)
                            .collect(),
                    );
                }
                Ok(())
            })?;
        }
        Ok(original)
    }

    /// In a batch directory a leftover goes with the input that it is named after, and otherwise
    /// with a damaged input, if there is one, so that a later success does not delete it.
    fn set_aside_leftovers(
        &self,
        items: &[Item],
        inspection: &Inspection,
        damaged_index: Option<usize>,
    ) -> io::Result<()> {
        for claim in inspection
            .claims
            .iter()
            .filter(|claim| !claim.listing.created.is_empty())
        {
            let mut items_by_name = HashMap::new();
            for item in claim.item_indices.iter().map(|&index| &items[index]) {
                let name = item.split_name().1;
                items_by_name.entry(get_stem(name)).or_insert(item);
                items_by_name.insert(name, item);
            }
            let default_index = match claim.item_indices[..] {
                [index] => index,
                _ => damaged_index.unwrap_or(claim.item_indices[0]),
            };
            for created in &claim.listing.created {
                self.set_aside_entries(created, |name| {
                    items_by_name
                        .get(get_stem(name))
                        .copied()
                        .unwrap_or(&items[default_index])
                })?;
            }
        }
        Ok(())
    }

    fn set_aside_entries<'a>(
        &self,
        created: &CreatedEntries,
        get_owner: impl Fn(&OsStr) -> &'a Item,
    ) -> io::Result<()> {
        let directory = self.get_working().open_subdirectory(created.get_path())?;
        for (name, _) in &created.entries {
            self.set_aside(&directory, name, get_owner(name))?;
        }
        Ok(())
    }

    fn set_aside(&self, parent: &Dir, name: &OsStr, owner: &Item) -> io::Result<()> {
        let leftovers = self
            .get_working()
            .create_subdirectory(owner.get_leftovers_name(), 0o700)?;
        self.create_transfer(parent, name, &leftovers)
            .move_entry(name)?;
        Ok(())
    }
}
