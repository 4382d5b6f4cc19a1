//! Decides what becomes of the `{out}` of a run whose kept input has changed.
//!
//! A command can move its input into `{out}`, or replace it with a result. Such an `{out}` may hold
//! the only copy of the data, so it is renamed to `saved-*` instead of being deleted.

use super::{InputChecker, MAX_REWRITE_COUNT, Snapshot, capture_input, fingerprint_sidecars};
use crate::config::job::Mode;
use crate::fs::dir::{Dir, get_file_type, ignore_not_found, split_path};
use crate::fs::transfer::rename_writable;
use crate::fs::tree::{TreeEntry, visit_tree};
use crate::model::version::{FileVersion, InPlaceInput};
use crate::model::{Failure, Input, Item, ItemState, StateChanges};
use crate::state::log::Level;
use crate::store::flush::get_unsynced_epoch;
use crate::store::{Finalization, FinalizeRequest, ItemStore, JobContext, Preparation};
use crate::util::text::{escape_for_display, format_os_error};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_64;

/// How an input relates to the version that its attempt started with.
#[derive(Clone, Copy, PartialEq)]
enum InputCondition {
    Unchanged,
    /// The file has the old content, and more after it.
    Appended,
    Changed,
    /// It does not exist, but its directory does.
    Missing,
    /// Its directory does not exist.
    Unreachable,
}

/// An `{out}` that is not empty.
struct RunOutput {
    workspace: Dir,
    name: OsString,
    saved_name: OsString,
}

impl RunOutput {
    /// Opens the `{out}` of `items`, also if a finalization that was not committed has saved it.
    fn open(items: &[Item]) -> io::Result<Option<Self>> {
        let Some(path) = items.iter().find_map(|item| item.output_directory.as_ref()) else {
            return Ok(None);
        };
        let (parent, name) = split_path(path);
        let Some(workspace) = ignore_not_found(Dir::open(parent))? else {
            return Ok(None);
        };
        let saved_name = OsString::from_iter([OsStr::new("saved-"), name]);
        for name in [name.to_owned(), saved_name.clone()] {
            let Some(stat) = workspace.find_entry(&name)? else {
                continue;
            };
            let is_empty = get_file_type(&stat).is_dir()
                && (workspace.open_writable_child(&name)?.list_entries()?).is_empty();
            return Ok((!is_empty).then_some(Self {
                workspace,
                name,
                saved_name,
            }));
        }
        Ok(None)
    }

    /// Gives the directory a name that no cleanup deletes, and returns its escaped path.
    fn save_directory(&self) -> io::Result<String> {
        let workspace = &self.workspace;
        if self.name != self.saved_name {
            workspace.rename_entry(&self.name, workspace, &self.saved_name)?;
        }
        Ok(escape_for_display(workspace.path.join(&self.saved_name)))
    }

    /// Returns the path in the workspace of each entry, by its inode number.
    fn index_entries(&self) -> io::Result<HashMap<u64, PathBuf>> {
        let mut paths = HashMap::new();
        visit_tree(&self.workspace, &self.name, |entry: &TreeEntry| {
            let path = Path::new(&self.name).join(entry.relative_path);
            paths.insert(entry.stat.st_ino, path);
            Ok(())
        })?;
        Ok(paths)
    }

    /// Returns the parent and name of the entry that has the inode number and content of `input`.
    /// The number alone could have been reused.
    fn find_original(
        &self,
        index: &HashMap<u64, PathBuf>,
        input: &InPlaceInput,
    ) -> io::Result<Option<(Dir, OsString)>> {
        let Some(path) = input.inode.and_then(|inode| index.get(&inode)) else {
            return Ok(None);
        };
        let Some((parent, snapshot)) = capture_input(&self.workspace, path)? else {
            return Ok(None);
        };
        let name = split_path(path).1;
        let version = snapshot.compute_hashed_version(&parent, name, None);
        let is_original = version.is_ok_and(|version| {
            version.is_some_and(|version| super::is_same_content(version, input.version))
        });
        Ok(is_original.then(|| (parent, name.to_owned())))
    }
}

fn get_kept_input(item: &Item) -> Option<&InPlaceInput> {
    match &item.input {
        Input::InPlace(input) => Some(input),
        _ => None,
    }
}

fn describe_error(error: &io::Error) -> Failure {
    let cause = format_os_error(error);
    Failure::new(format!("cannot check the kept file after its run: {cause}"))
}

/// Checks kept inputs before their `{out}` is published or deleted.
pub struct OutputChecker<'a> {
    pub context: &'a JobContext,
    pub inputs: InputChecker<'a>,
}

impl OutputChecker<'_> {
    /// Finalizes `requests` through `store`, except for each `{out}` that must be saved.
    pub fn finalize_runs(
        &self,
        store: &dyn ItemStore,
        requests: &mut [FinalizeRequest],
        state: &mut StateChanges,
    ) -> Vec<Finalization> {
        let epoch = store.get_cache_epoch();
        let (mut results, mut delegated, mut indexes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, request) in requests.iter_mut().enumerate() {
            let items = &mut request.items;
            let overrides = match (&items[0].state, items.iter().find_map(get_unsynced_epoch)) {
                (_, Some(unsynced)) if unsynced == epoch => self.check_success(items, state),
                // Publishing has begun.
                (ItemState::Succeeded { .. }, None) => Ok(vec![None; items.len()]),
                _ => self.check_failure(items),
            };
            results.push(match overrides {
                Ok(overrides) => {
                    delegated.push(request.clone());
                    indexes.push(index);
                    overrides
                }
                Err(error) => vec![Some(Finalization::Error(describe_error(&error))); items.len()],
            });
        }
        let mut store_results = store.finalize_runs(&mut delegated, state).into_iter();
        for (index, request) in indexes.into_iter().zip(delegated) {
            for (slot, result) in results[index].iter_mut().zip(&mut store_results) {
                slot.get_or_insert(result);
            }
            requests[index] = request;
        }
        results.into_iter().flatten().flatten().collect()
    }

    /// Checks the `{out}` of an attempt of `item` that was never finalized. Returns a preparation
    /// if the item cannot run.
    pub fn check_previous_attempt(&self, item: &mut Item) -> Option<Preparation> {
        item.output_directory.as_ref()?;
        let items = std::slice::from_mut(item);
        let result = self.restore_inputs(items).and_then(|mut reasons| {
            // The other items of its batch are unknown, and their inputs may be in it.
            if let Mode::Batch(_) = self.context.job.mode
                && let Some(output) = RunOutput::open(items)?
            {
                let path = output.save_directory()?;
                self.log_saved_output(&items[0], "its batch was not finalized", &path);
            }
            Ok(reasons.pop().flatten())
        });
        match result {
            Ok(reason) => reason.map(Preparation::Lost),
            Err(error) => Some(Preparation::Error(describe_error(&error))),
        }
    }

    fn get_condition(&self, item: &Item) -> io::Result<InputCondition> {
        let Some(input) = get_kept_input(item) else {
            return Ok(InputCondition::Unchanged);
        };
        let (root, path) = (self.inputs.root, Path::new(&item.name));
        let (directory, name) = split_path(path);
        let Some((parent, snapshot)) = capture_input(root, path)? else {
            return Ok(match root.open_subdirectory(directory) {
                Ok(_) => InputCondition::Missing,
                Err(_) => InputCondition::Unreachable,
            });
        };
        let is_unchanged = match input.version {
            FileVersion::Unhashed {
                mtime_fingerprint, ..
            } => mtime_fingerprint == snapshot.mtime_fingerprint,
            version => (self.inputs)
                .confirm_version(&parent, path, &snapshot, version)?
                .is_some(),
        };
        Ok(if is_unchanged {
            InputCondition::Unchanged
        } else if snapshot.has_prefix(&parent, name, input.version)? {
            InputCondition::Appended
        } else {
            InputCondition::Changed
        })
    }

    /// Like `get_condition`, but an input that cannot be read any more has changed.
    fn list_conditions(&self, items: &[Item]) -> io::Result<Vec<InputCondition>> {
        let conditions = items.iter().map(|item| match self.get_condition(item) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Ok(InputCondition::Changed)
            }
            result => result,
        });
        conditions.collect()
    }

    /// Withholds the results of a success during which an input changed. Returns, for each item,
    /// the finalization that replaces the store's.
    fn check_success(
        &self,
        items: &mut [Item],
        state: &mut StateChanges,
    ) -> io::Result<Vec<Option<Finalization>>> {
        use InputCondition::{Appended, Changed, Missing, Unchanged, Unreachable};
        let (seen, no_overrides) = (self.inputs.seen, vec![None; items.len()]);
        let Some(output) = RunOutput::open(items)? else {
            return Ok(no_overrides);
        };
        let conditions = self.list_conditions(items)?;
        let (mut is_outdated, mut is_consumed) = (false, false);
        let index = match conditions.contains(&Changed) {
            true => output.index_entries()?,
            false => HashMap::new(),
        };
        let mut overrides = Vec::new();
        for (item, condition) in items.iter().zip(&conditions) {
            let path = Path::new(&item.name);
            let mut result = Finalization::Rerun(Failure::new(
                "the content changed during the run, so the results are not published",
            ));
            match (condition, get_kept_input(item)) {
                (Unchanged, _) | (_, None) => seen.clear_changed_runs(path, state),
                (Missing | Unreachable, _) => is_consumed = true,
                (_, Some(input)) if output.find_original(&index, input)?.is_some() => {
                    is_consumed = true;
                }
                _ => {
                    let count = seen.add_changed_run(path, state);
                    // A file that never stops growing would otherwise have no results.
                    is_outdated |= *condition == Changed || count < MAX_REWRITE_COUNT;
                    if *condition == Changed && count >= MAX_REWRITE_COUNT {
                        seen.clear_changed_runs(path, state);
                        result = Finalization::Failed(Failure::new(format!(
                            "the file was rewritten during each of its last {count} runs, so no \
                             results were published; use --after move, or a longer --settle"
                        )));
                    }
                }
            }
            overrides.push(Some(result));
        }
        // No other run can produce the results of an input that is gone.
        if is_consumed || !is_outdated {
            return Ok(no_overrides);
        }
        let path = output.save_directory()?;
        if conditions == [Appended] {
            output.workspace.remove_tree(&output.saved_name)?;
        } else {
            self.log_saved_output(&items[0], "the content changed during the run", &path);
        }
        Ok(overrides)
    }

    /// Applies `restore_inputs` to a run whose results are not published.
    fn check_failure(&self, items: &mut [Item]) -> io::Result<Vec<Option<Finalization>>> {
        if items.iter().all(|item| item.output_directory.is_none()) {
            return Ok(vec![None; items.len()]);
        }
        let reasons = self.restore_inputs(items)?;
        let mut overrides = Vec::new();
        for (item, mut reason) in items.iter_mut().zip(reasons) {
            if let (Some(reason), Some(previous)) = (&mut reason, &item.reason) {
                reason.summary += &format!(" (before that: {})", previous.summary);
                reason.detail.clone_from(&previous.detail);
            }
            if item.state == ItemState::Failing && reason.is_some() {
                item.reason = reason.take();
            }
            overrides.push(reason.map(Finalization::Failed));
        }
        Ok(overrides)
    }

    /// Moves inputs and sidecars back from `{out}`, and saves it unless all are then intact.
    /// Returns, for each item that must fail, the reason.
    fn restore_inputs(&self, items: &mut [Item]) -> io::Result<Vec<Option<Failure>>> {
        use InputCondition::{Appended, Changed, Missing, Unchanged, Unreachable};
        let mut conditions = self.list_conditions(items)?;
        let mut is_lost = Vec::from_iter(conditions.iter().map(|condition| *condition == Missing));
        let mut saved_path = None;
        if let Some(output) = RunOutput::open(items)? {
            let is_intact = |condition: &InputCondition| matches!(condition, Unchanged | Appended);
            let index = match conditions.iter().all(is_intact) {
                true => HashMap::new(),
                false => output.index_entries()?,
            };
            for ((item, condition), is_lost) in items.iter().zip(&mut conditions).zip(&mut is_lost)
            {
                let Some(input) = get_kept_input(item) else {
                    continue;
                };
                let path = Path::new(&item.name);
                let parent = self.inputs.root.open_subdirectory(split_path(path).0).ok();
                let original = match is_intact(condition) {
                    true => None,
                    false => output.find_original(&index, input)?,
                };
                if let (Some((source, name)), Some(parent)) = (&original, &parent)
                    && rename_writable(source, name, parent, split_path(path).1).is_ok()
                {
                    *condition = Unchanged;
                }
                let has_sidecars = parent
                    .is_some_and(|parent| self.restore_sidecars(&output, &parent, path, input));
                *is_lost = !has_sidecars
                    || match condition {
                        Unchanged | Appended => false,
                        Missing | Unreachable => true,
                        // Any other change of a file is taken for a new version.
                        Changed => original.is_some() || self.is_tree_job(),
                    };
            }
            let needs_saving = is_lost.contains(&true) || conditions.contains(&Changed);
            if needs_saving && let Some(output) = RunOutput::open(items)? {
                let path = output.save_directory()?;
                self.log_saved_output(&items[0], "the input changed during the attempt", &path);
                saved_path = Some(path);
            }
        }
        let mut summary =
            "the kept input was removed or damaged during an attempt that did not succeed"
                .to_owned();
        if let Some(path) = saved_path {
            summary += &format!("; that attempt's {{out}} is saved as {path}");
        }
        let mut reasons = Vec::new();
        for (item, is_lost) in items.iter_mut().zip(is_lost) {
            if let Input::InPlace(input) = &mut item.input {
                input.is_lost = is_lost;
            }
            reasons.push(is_lost.then(|| Failure::new(&summary)));
        }
        Ok(reasons)
    }

    fn is_tree_job(&self) -> bool {
        let config = self.context.job.get_directory();
        config.is_some_and(|config| config.takes_directories)
    }

    /// Moves missing sidecars back from the top of `output`, if they have their old size and mtime.
    /// Returns true if every sidecar of `input` then exists.
    fn restore_sidecars(
        &self,
        output: &RunOutput,
        parent: &Dir,
        path: &Path,
        input: &InPlaceInput,
    ) -> bool {
        for sidecar in self.inputs.sidecars {
            let name = sidecar.get_name(split_path(path).1);
            if let Ok(source) = output.workspace.open_child(&output.name)
                && let Ok(stat) = source.stat_entry(&name)
                && input.sidecars.contains(&(
                    xxh3_64(name.as_bytes()),
                    Snapshot::from_file(stat).mtime_fingerprint,
                ))
            {
                // This fails if the sidecar exists. The count below covers any other error.
                let _ = source.rename_entry(&name, parent, &name);
            }
        }
        let expected_count = input.sidecars.len().min(self.inputs.sidecars.len());
        fingerprint_sidecars(parent, path, self.inputs.sidecars).len() >= expected_count
    }

    fn log_saved_output(&self, item: &Item, cause: &str, path: &str) {
        let (job_name, title) = (&self.context.job.name, item.format_title());
        self.context.log.line(
            Level::Warning,
            format_args!(
                "[{job_name}] {title}: {cause}, so {{out}} is saved as {path}; delete it unless \
                 it holds data that is needed"
            ),
        );
    }
}
