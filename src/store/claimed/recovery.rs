//! Finds the claims that no running job holds.

use super::directory::OpenDirectory;
use super::layout::{
    ClaimedItem, EntryRole, ManifestEntry, format_batch_name, generate_id, get_manifest_name,
    is_group, is_id_of, parse_entry_name, read_manifest, write_manifest,
};
use super::origin::remove_empty_directories;
use super::reset::Condition;
use super::version::get_entry_kind;
use crate::fs::dir::get_file_type;
use crate::fs::mount::find_mount_point;
use crate::fs::transfer::is_transfer_remnant;
use crate::fs::tree::visit_tree;
use crate::model::claim::{ClaimLocation, ClaimedInput, ClaimedSidecar, EntryKind};
use crate::model::{Changes, Failure, Input, Item, ItemEvent, ItemState, JobId};
use crate::store::Recovery;
use crate::store::destination::Destinations;
use crate::util::lock_mutex;
use crate::util::text::PathContext;
use anyhow::Result;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

/// Which job of the poller selects a path.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(
    clippy::enum_variant_names,
    reason = "each answers the question of which job"
)]
pub enum Selection {
    /// The job that asks.
    ThisJob,
    /// Another job that claims from the same directory.
    SiblingJob,
    /// No job that claims files.
    NoJob,
}

/// Applies the filters of the claiming jobs to a path relative to the directory.
pub type Selector = Box<dyn Fn(&Path, EntryKind) -> Selection + Send + Sync>;

/// The entries of `.working` that start with one id or group.
type EntryGroup = Vec<(OsString, EntryRole)>;

/// A claim that the ledger does not have.
enum Unrecorded {
    /// Its input exists.
    Input(Item),
    /// It holds only what a command created, which must still reach a person.
    Remainder(Item),
}

impl OpenDirectory {
    /// Implements `ItemStore::recover_claims`.
    pub fn recover_claims(&self, selector: &Selector) -> Result<Recovery> {
        let _guard = self
            .lock
            .recovery_guard
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let abandonment_count = self.lock.abandonment_count.load(Ordering::SeqCst);
        let is_first_recovery = lock_mutex(&self.state).recovered_at.is_none();
        // Read before `.working`, so that an item which is finalized meanwhile is still known.
        let (mut known_ids, mut active_jobs): (HashSet<String>, HashSet<JobId>) = {
            let registry = lock_mutex(&self.lock.registry);
            (
                registry.open_claims.keys().cloned().collect(),
                registry.users.values().copied().collect(),
            )
        };
        let recorded = self.context.ledger.list_claimed_items()?;
        if recorded
            .iter()
            .any(|(job_id, _)| !active_jobs.contains(job_id))
        {
            let jobs = self.context.ledger.list_jobs()?;
            active_jobs.extend(
                jobs.iter()
                    .filter(|job| job.is_configured)
                    .map(|job| job.id),
            );
        }
        let mut recovery = Recovery::default();
        let mut restored = HashMap::new();
        for (job_id, item) in recorded {
            let is_held = !known_ids.insert(item.id.clone());
            if job_id == self.context.job_id && is_first_recovery && item.get_claim_name().is_some()
            {
                self.register_claim(&item);
                if !is_held {
                    restored.insert(item.id.clone(), item);
                }
            } else if !is_held && !active_jobs.contains(&job_id) && self.holds_claim_of(&item)? {
                self.adopt_item(job_id, item, selector, &mut recovery)?;
            }
        }
        let unrecorded = self
            .find_unrecorded(&known_ids, &restored)
            .with_path_context(
                "recover the claims in",
                &self.get_working().path,
                "check its mode and its mount",
            )?;
        for claim in unrecorded {
            match claim {
                Unrecorded::Remainder(item) => recovery.unrecorded.push(item),
                Unrecorded::Input(mut item) => {
                    match selector(Path::new(&item.name), item.get_claim().kind) {
                        Selection::ThisJob => recovery.unrecorded.push(item),
                        Selection::SiblingJob => {}
                        Selection::NoJob => self.release_claim(&mut item)?,
                    }
                }
            }
        }
        if !recovery.transferred.is_empty() {
            let seqs: Vec<_> = recovery.transferred.iter().map(|item| item.seq).collect();
            self.context
                .ledger
                .transfer_items(&seqs, self.context.job_id)?;
        }
        for item in recovery.transferred.iter().chain(&recovery.unrecorded) {
            self.register_claim(item);
        }
        lock_mutex(&self.state).recovered_at = Some(abandonment_count);
        Ok(recovery)
    }

    /// Implements `ItemStore::release_claim`. A damaged input goes to the failed directory.
    pub fn release_claim(&self, item: &mut Item) -> Result<()> {
        let released = self.reset_item(item).and_then(|condition| match condition {
            Condition::Damaged(_) => {
                self.move_to_failed(item, &mut Destinations::new(Some(&self.root)))
            }
            Condition::Usable | Condition::Grown => self.put_back(item),
        });
        released.with_path_context("put back the claimed file", &item.name, "this is retried")
    }

    /// Returns true if the claim of `item`, which may be of any directory, is in this one.
    fn holds_claim_of(&self, item: &Item) -> io::Result<bool> {
        let name = match item.get_claim().location {
            ClaimLocation::Staged => Some(get_manifest_name(&item.id)),
            _ => item.get_claim_name().map(OsString::from),
        };
        name.map_or(Ok(false), |name| {
            Ok(self.get_working().find_entry(&name)?.is_some())
        })
    }

    /// Decides on an item of the removed job `job_id`, whose claim is in this directory.
    fn adopt_item(
        &self,
        job_id: JobId,
        mut item: Item,
        selector: &Selector,
        recovery: &mut Recovery,
    ) -> Result<()> {
        let selection = selector(Path::new(&item.name), item.get_claim().kind);
        // Any job can finalize an item, but one that is interrupted runs again.
        let is_transferred = match item.state {
            ItemState::Succeeded { .. } | ItemState::Failing => true,
            ItemState::Running { .. } => selection == Selection::ThisJob,
            _ => false,
        };
        match selection {
            Selection::SiblingJob => Ok(()),
            _ if is_transferred => {
                recovery.transferred.push(item);
                Ok(())
            }
            // The attempts of another command say nothing about this job's.
            Selection::ThisJob => {
                let seq = self.context.ledger.allocate_seq();
                recovery.unrecorded.push(Item {
                    id: item.id.clone(),
                    output_directory: item.output_directory.clone(),
                    ..Item::new(seq, &item.name, item.event, item.input.clone())
                });
                self.skip_item(
                    job_id,
                    item,
                    format!("taken over by job {}", self.context.job.name),
                )
            }
            Selection::NoJob => {
                self.release_claim(&mut item)?;
                self.skip_item(
                    job_id,
                    item,
                    "no job selects the file any more, so it was put back".into(),
                )
            }
        }
    }

    /// Closes an item of the removed job `job_id`.
    fn skip_item(&self, job_id: JobId, mut item: Item, reason: String) -> Result<()> {
        item.state = ItemState::Skipped;
        item.reason = Some(Failure::new(reason));
        let changes = Changes {
            items: vec![item],
            ..Changes::default()
        };
        self.context.ledger.commit(job_id, &changes)
    }

    /// Returns the claims whose ids are not among `known_ids`, and removes empty ones.
    /// `restored` are this job's items from an earlier poller, by id.
    fn find_unrecorded(
        &self,
        known_ids: &HashSet<String>,
        restored: &HashMap<String, Item>,
    ) -> io::Result<Vec<Unrecorded>> {
        let working = self.get_working();
        let mut groups: BTreeMap<String, EntryGroup> = BTreeMap::new();
        let mut journal_names = Vec::new();
        for (name, _) in working.open_subdirectory("")?.list_entries()? {
            match parse_entry_name(&name) {
                Some((key, role)) => groups
                    .entry(key.to_owned())
                    .or_default()
                    .push((name.clone(), role)),
                None if is_transfer_remnant(&name) => journal_names.push(name),
                None => {}
            }
        }
        lock_mutex(&self.state)
            .sweep
            .inherit_journals(journal_names, groups.keys());
        let (batches, mut groups): (BTreeMap<_, _>, BTreeMap<_, _>) =
            groups.into_iter().partition(|(key, _)| is_group(key));
        let mut unrecorded = Vec::new();
        for group in batches.into_keys() {
            let directory_name = format_batch_name(&group);
            let items = self.recover_batch(&directory_name, known_ids)?;
            if items.is_none() {
                groups.extend(self.dissolve_batch(&directory_name)?);
            }
            for mut item in items.into_iter().flatten() {
                item.output_directory = self.find_output(groups.remove(&item.id).as_ref());
                unrecorded.push(Unrecorded::Input(item));
            }
        }
        for (id, entries) in groups {
            if let Some(item) = restored.get(&id) {
                self.remove_unused_directories(item, &entries);
            } else if !known_ids.contains(&id) {
                unrecorded.extend(self.recover_claim(&id, &entries)?);
            }
        }
        Ok(unrecorded)
    }

    /// Removes the empty directories among `entries` that `item` does not refer to: spares, and
    /// those of an attempt that was never committed.
    fn remove_unused_directories(&self, item: &Item, entries: &EntryGroup) {
        let claim_name = item.get_claim_name().map(OsString::from);
        let output_name = item.output_directory.as_deref().and_then(Path::file_name);
        for (name, role) in entries {
            let is_used = claim_name.as_ref() == Some(name) || output_name == Some(name);
            match role {
                EntryRole::Output if !is_used => _ = self.get_working().remove_directory(name),
                EntryRole::Claim { .. } if !is_used => {
                    self.workspace.remove_empty_chain(name, item.split_name().0);
                }
                _ => {}
            }
        }
    }

    fn create_recovered_item(&self, entry: ManifestEntry, location: ClaimLocation) -> Item {
        let input = ClaimedInput {
            sidecars: entry.sidecars,
            ..ClaimedInput::new(None, location)
        };
        Item {
            id: entry.id,
            ..Item::new(
                self.context.ledger.allocate_seq(),
                entry.name,
                ItemEvent::New,
                Input::Claimed(input),
            )
        }
    }

    /// Sets the path and kind of the input of `item`. Returns false if it does not exist.
    fn locate_recovered_input(&self, item: &mut Item) -> io::Result<bool> {
        let Some(origin) = self.open_origin(item)? else {
            return Ok(false);
        };
        let stat = origin.get_dir().find_entry(&origin.name)?;
        let mut sidecars = item.get_claim().sidecars.clone();
        // One that has not been moved yet is found through the job's patterns.
        for (_, name) in &origin.sidecars {
            if origin.get_dir().find_entry(name)?.is_none() {
                sidecars.clear();
            }
        }
        let input = item.get_claim_mut();
        input.sidecars = sidecars;
        input.path = Some(origin.get_dir().path.join(&origin.name));
        input.kind = stat.as_ref().and_then(get_entry_kind).unwrap_or_default();
        Ok(stat.is_some())
    }

    /// Returns the path of the latest `{out}` among `entries`.
    fn find_output(&self, entries: Option<&EntryGroup>) -> Option<PathBuf> {
        let outputs = entries?
            .iter()
            .filter(|(_, role)| *role == EntryRole::Output);
        let (name, _) = outputs.max_by_key(|(name, _)| (name.len(), name))?;
        Some(self.get_working().path.join(name))
    }

    /// Returns the unknown items in the batch directory `name`, or `None` if it has no items.
    fn recover_batch(
        &self,
        name: &str,
        known_ids: &HashSet<String>,
    ) -> io::Result<Option<Vec<Item>>> {
        let manifest = match read_manifest(self.get_working(), name)? {
            Some(manifest) => manifest,
            None => self.rebuild_manifest(name)?,
        };
        let mut items = Vec::new();
        let mut is_in_use = false;
        for entry in manifest {
            if known_ids.contains(&entry.id) {
                is_in_use = true;
                continue;
            }
            let location = ClaimLocation::Batch {
                directory: name.to_owned(),
            };
            let mut item = self.create_recovered_item(entry, location);
            if self.locate_recovered_input(&mut item)? {
                items.push(item);
            }
        }
        Ok((is_in_use || !items.is_empty()).then_some(items))
    }

    /// Removes a batch directory that has no items. If a command has left something in it, it
    /// becomes the claim directory of a new id, which is returned.
    fn dissolve_batch(&self, name: &str) -> io::Result<Option<(String, EntryGroup)>> {
        let working = self.get_working();
        let mut remainder = None;
        if !remove_empty_directories(working, name.as_ref(), 0)? {
            let id = Item::generate_id();
            working.rename_entry(name.as_ref(), working, id.as_ref())?;
            remainder = Some((
                id.clone(),
                vec![(id.into(), EntryRole::Claim { generation: 0 })],
            ));
        }
        working.remove_tree(&get_manifest_name(name))?;
        working.remove_tree(format!("{name}.number").as_ref())?;
        Ok(remainder)
    }

    /// Replaces a manifest that a power loss has destroyed. Each file that is neither in the ledger
    /// nor a sidecar becomes a new input.
    fn rebuild_manifest(&self, name: &str) -> io::Result<Vec<ManifestEntry>> {
        let mut manifest = Vec::new();
        for (_, item) in self
            .context
            .ledger
            .list_claimed_items()
            .map_err(io::Error::other)?
        {
            if item.get_claim_name().as_deref() == Some(name) {
                manifest.push(ManifestEntry::from_item(&item));
            }
        }
        let recorded_paths: HashSet<_> = manifest
            .iter()
            .flat_map(ManifestEntry::list_paths)
            .collect();
        let patterns = &self.config.selection.sidecars;
        visit_tree(self.get_working(), name.as_ref(), |entry| {
            let path = entry.relative_path;
            let is_input = match self.config.takes_directories {
                true => path.iter().count() == 1,
                false => !get_file_type(entry.stat).is_dir(),
            };
            let is_sidecar = patterns.iter().any(|pattern| pattern.matches(entry.name));
            if is_input && !is_sidecar && !recorded_paths.contains(path) {
                let sidecars = patterns
                    .iter()
                    .map(|pattern| ClaimedSidecar::new(pattern.get_name(entry.name), false));
                manifest.push(ManifestEntry {
                    id: generate_id(path),
                    name: path.into(),
                    sidecars: sidecars.collect(),
                });
            }
            Ok(())
        })?;
        write_manifest(self.get_working(), name, &manifest)?;
        Ok(manifest)
    }

    /// Returns the item that `entries` belong to, or removes them if they hold nothing.
    fn recover_claim(&self, id: &str, entries: &EntryGroup) -> io::Result<Option<Unrecorded>> {
        let working = self.get_working();
        let described = read_manifest(working, id)?.and_then(|mut entries| entries.pop());
        if let Some(entry) = &described {
            let mut item = self.create_recovered_item(entry.clone(), ClaimLocation::Staged);
            if self.locate_recovered_input(&mut item)? {
                return Ok(Some(Unrecorded::Input(item)));
            }
        }
        let mut claims: Vec<_> = entries
            .iter()
            .filter_map(|(name, role)| match role {
                EntryRole::Claim { generation } => Some((*generation, name)),
                _ => None,
            })
            .collect();
        claims.sort();
        for (generation, name) in claims.iter().rev() {
            let entry = match &described {
                Some(entry) => Some(entry.clone()),
                None => self.identify_input(id, name)?,
            };
            let Some(entry) = entry else { continue };
            let mut item = self.create_recovered_item(entry, ClaimLocation::Claim);
            item.get_claim_mut().generation = *generation;
            if self.locate_recovered_input(&mut item)? {
                item.output_directory = self.find_output(Some(entries));
                return Ok(Some(Unrecorded::Input(item)));
            }
        }
        // Only an absent mount explains a staged claim whose directory is on the same filesystem.
        let keeps_manifest = claims.is_empty()
            && !self.workspace.mount_kind.is_remote()
            && described.is_some_and(|entry| {
                let path = self.root.path.join(&entry.name);
                is_id_of(id, Path::new(&entry.name))
                    && find_mount_point(&path) == find_mount_point(&self.root.path)
            });
        let mut remainder = EntryGroup::new();
        for (name, role) in entries {
            match role {
                EntryRole::Manifest if keeps_manifest => {}
                EntryRole::Manifest | EntryRole::Number => working.remove_tree(name)?,
                _ if remove_empty_directories(working, name, 0).unwrap_or(false) => {}
                _ => remainder.push((name.clone(), *role)),
            }
        }
        if remainder.is_empty() {
            return Ok(None);
        }
        let entry = ManifestEntry {
            id: id.to_owned(),
            name: format!("claim-{id}").into(),
            sidecars: Vec::new(),
        };
        let mut item = self.create_recovered_item(entry, ClaimLocation::Claim);
        let generations = remainder.iter().filter_map(|(_, role)| match role {
            EntryRole::Claim { generation } => Some(*generation),
            _ => None,
        });
        item.get_claim_mut().generation = generations.max().unwrap_or_default();
        item.output_directory = self.find_output(Some(&remainder));
        Ok(Some(Unrecorded::Remainder(item)))
    }

    /// Finds the path in the claim directory `name` for which `id` was generated.
    fn identify_input(&self, id: &str, name: &OsStr) -> io::Result<Option<ManifestEntry>> {
        let mut found = None;
        visit_tree(self.get_working(), name, |entry| {
            if found.is_none() && is_id_of(id, entry.relative_path) {
                found = Some(ManifestEntry {
                    id: id.to_owned(),
                    name: entry.relative_path.into(),
                    sidecars: Vec::new(),
                });
            }
            Ok(())
        })?;
        Ok(found)
    }
}
