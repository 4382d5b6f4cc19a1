//! The store of items that have no claim. It manages only their `{out}`.

use super::destination::Destinations;
use super::flush::{
    describe_move_error, describe_unflushed_run, describe_unusable_results, flush_results,
    get_unsynced_epoch, record_flush,
};
use super::mounts::{MountMonitor, invalidate_diverted_run};
use super::publish::publish_results;
use super::work_directory::{
    create_workspace, is_temporary_workspace, open_workspace, resolve_workspace_path,
};
use super::workspace::{ExpectedPaths, Listing, Workspace};
use super::{Finalization, FinalizeRequest, ItemStore, JobContext, Preparation};
use crate::config::job::Mode;
use crate::fs::dir::{Dir, ignore_not_found, split_path};
use crate::fs::mount::DirectoryIdentity;
use crate::model::{CacheEpoch, Input, Item, ItemState, StateChanges};
use crate::util::text::PathContext;
use crate::util::{generate_random, lock_mutex};
use anyhow::Result;
use rustix::fs::{Gid, Uid};
use std::cell::LazyCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// Creates, flushes and publishes `{out}`, and never touches an input. The in-place store
/// delegates to it.
pub struct InlineStore {
    context: JobContext,
    mounts: MountMonitor,
    workspace_path: PathBuf,
    /// Open from the first run until the job is idle.
    workspace: Mutex<Option<Arc<Workspace>>>,
    /// By the id of the item that leads a run, the workspace in which that run was prepared.
    prepared_workspaces: Mutex<HashMap<String, DirectoryIdentity>>,
}

/// The `{out}` of a run that has ended.
struct RunOutput {
    /// The index, in its request, of the item that leads the run.
    item_index: usize,
    workspace: Arc<Workspace>,
    name: OsString,
    listing: Listing,
}

impl InlineStore {
    /// Runs the start-up checks. Opens no descriptor.
    pub fn open(context: &JobContext) -> Result<Self> {
        let workspace_path = resolve_workspace_path(context)?;
        Ok(Self {
            context: context.clone(),
            mounts: MountMonitor::load(context, workspace_path.clone())?,
            workspace_path,
            workspace: Mutex::default(),
            prepared_workspaces: Mutex::default(),
        })
    }

    /// Returns true if `check_available` has ever found the job's directory, in any poller.
    pub fn has_used_directory(&self) -> bool {
        self.mounts.has_used_directory()
    }

    /// Fails while the remembered mount of the job's directory is absent. Otherwise returns the
    /// mount point that holds it.
    pub fn check_source_mount(&self) -> Result<PathBuf> {
        self.mounts.check_source_mount()?;
        // A destination's error is reported by `check_available`.
        let _ = self.mounts.refresh_mounts();
        Ok(self.mounts.get_source_mount_point())
    }

    /// Sets `item.output_directory` to a new, empty directory.
    pub fn create_output_directory(&self, item: &mut Item) -> Result<()> {
        self.mounts.check_mounts()?;
        if self.context.job.work_directory.is_some() {
            let current = DirectoryIdentity::from_path(&self.workspace_path).ok();
            lock_mutex(&self.workspace).take_if(|workspace| Some(workspace.identity) != current);
        }
        let name = OsString::from(format!("{}.{:08x}.out", item.id, generate_random() as u32));
        let create = || {
            let workspace = self.get_workspace()?;
            if let Some(previous) = item.output_directory.as_deref().and_then(Path::file_name) {
                workspace.discard_directory(previous);
            }
            workspace.acquire_directory(&name, Path::new(""))?;
            if let Some(user) = &self.context.job.user {
                let owner = (Some(Uid::from_raw(user.uid)), Some(Gid::from_raw(user.gid)));
                rustix::fs::fchown(workspace.dir.open_child(&name)?, owner.0, owner.1)?;
            }
            lock_mutex(&self.prepared_workspaces).insert(item.id.clone(), workspace.identity);
            io::Result::Ok(())
        };
        let created = create().or_else(|_| {
            // The workspace may have been deleted or remounted since it was opened.
            lock_mutex(&self.workspace).take();
            create()
        });
        created.with_path_context(
            "create an output directory in",
            &self.workspace_path,
            "check its mode and free space",
        )?;
        item.output_directory = Some(self.workspace_path.join(name));
        Ok(())
    }

    fn get_workspace(&self) -> io::Result<Arc<Workspace>> {
        if let Some(workspace) = &*lock_mutex(&self.workspace) {
            return Ok(workspace.clone());
        }
        let workspace = create_workspace(&self.workspace_path, self.context.job.user.is_some())?;
        self.mounts.set_workspace_mount(workspace.identity.mount_id);
        Ok(lock_mutex(&self.workspace)
            .get_or_insert(Arc::new(workspace))
            .clone())
    }

    /// Finds the `{out}` of `item`, which an earlier configuration may have put elsewhere.
    fn locate_output(&self, item: &Item) -> io::Result<Option<(Arc<Workspace>, OsString)>> {
        let Some(path) = &item.output_directory else {
            return Ok(None);
        };
        let (parent, name) = split_path(path);
        if parent != self.workspace_path
            && let Some(workspace) = ignore_not_found(open_workspace(parent))?
        {
            return Ok(Some((Arc::new(workspace), name.to_owned())));
        }
        Ok(Some((self.get_workspace()?, name.to_owned())))
    }

    fn list_outputs(&self, items: &[Item]) -> io::Result<Vec<RunOutput>> {
        let mut outputs = Vec::new();
        for (item_index, item) in items.iter().enumerate() {
            let Some((workspace, name)) = self.locate_output(item)? else {
                continue;
            };
            let listing = match workspace.list_directory(&name, &ExpectedPaths::default()) {
                Err(_) if !has_succeeded(item) => Listing::default(),
                listing => listing?,
            };
            outputs.push(RunOutput {
                item_index,
                workspace,
                name,
                listing,
            });
        }
        Ok(outputs)
    }

    /// Invalidates each success among `requests` whose `{out}` has not kept its path.
    fn invalidate_diverted_runs(&self, requests: &mut [FinalizeRequest]) {
        let current = LazyCell::new(|| DirectoryIdentity::from_path(&self.workspace_path).ok());
        for request in requests {
            let mut prepared = None;
            for item in &request.items {
                prepared = lock_mutex(&self.prepared_workspaces)
                    .remove(&item.id)
                    .or(prepared);
            }
            if let Some(prepared) = prepared
                && request.items.iter().any(has_succeeded)
                && *current != Some(prepared)
                && invalidate_diverted_run(&self.context, prepared, &mut request.items)
            {
                lock_mutex(&self.workspace).take_if(|workspace| workspace.identity == prepared);
            }
        }
    }

    /// Lists the results of `request`, or returns the finalization of all its items.
    fn inspect_request(&self, request: &FinalizeRequest) -> Result<Vec<RunOutput>, Finalization> {
        if self.context.job.work_directory.is_some() {
            let checked = self.mounts.check_mounts();
            checked.map_err(|error| Finalization::Error(error.into()))?;
        }
        self.list_outputs(&request.items)
            .map_err(|error| match error.kind() {
                ErrorKind::NotADirectory => Finalization::Failed(describe_unusable_results(&error)),
                _ => {
                    lock_mutex(&self.workspace).take();
                    Finalization::Error(describe_move_error("results", &error))
                }
            })
    }

    fn publish_output<'a>(
        &'a self,
        item: &Item,
        output: &RunOutput,
        destinations: &mut Destinations<'a>,
    ) -> io::Result<()> {
        let job = &self.context.job;
        let is_mirrored =
            !matches!(item.input, Input::Inline { .. }) && !matches!(job.mode, Mode::Batch(_));
        let subdirectory = match is_mirrored {
            true => split_path(Path::new(&item.name)).0,
            false => Path::new(""),
        };
        let destination = destinations.open_destination(&job.output, subdirectory)?;
        let results: Vec<_> = output.listing.created.iter().collect();
        publish_results(&output.workspace, &results, &destination, None)?;
        if job.work_directory.is_some() || job.user.is_some() {
            // The ledger may be on another filesystem, and must not get ahead of the renames.
            destination.dir.sync_entries()?;
        }
        Ok(())
    }

    fn finalize_request<'a>(
        &'a self,
        request: &mut FinalizeRequest,
        outputs: &[RunOutput],
        flush_result: &io::Result<()>,
        destinations: &mut Destinations<'a>,
    ) -> Result<(), Finalization> {
        let is_untrusted = request
            .items
            .iter()
            .filter_map(get_unsynced_epoch)
            .any(|epoch| epoch != self.get_cache_epoch());
        if !is_untrusted {
            let has_results = outputs
                .iter()
                .any(|output| !output.listing.created.is_empty());
            let result = if has_results { flush_result } else { &Ok(()) };
            record_flush(&mut request.items, result).map_err(Finalization::Error)?;
        }
        for output in outputs {
            let item = &mut request.items[output.item_index];
            let has_results = !output.listing.created.is_empty();
            let is_published = has_succeeded(item) && !is_untrusted;
            if is_published && has_results {
                let checked = self.mounts.check_mounts();
                checked.map_err(|error| Finalization::Error(error.into()))?;
                self.publish_output(item, output, destinations)
                    .map_err(|error| Finalization::Error(describe_move_error("results", &error)))?;
            }
            let is_reusable = output.listing.is_reusable && !request.has_survivors;
            if is_published || is_reusable && !has_results {
                output
                    .workspace
                    .release_directory(&output.name, Path::new(""), is_reusable);
            } else {
                output.workspace.discard_directory(&output.name);
            }
            let workspace_path = &output.workspace.dir.path;
            if *workspace_path != self.workspace_path && is_temporary_workspace(workspace_path) {
                let _ = std::fs::remove_dir(workspace_path);
            }
            item.output_directory = None;
        }
        if is_untrusted {
            return Err(Finalization::Rerun(describe_unflushed_run()));
        }
        Ok(())
    }
}

fn has_succeeded(item: &Item) -> bool {
    matches!(item.state, ItemState::Succeeded { .. })
}

/// Flushes the unflushed results of all `requests`, with one call for each workspace.
fn flush_requests(
    requests: &[FinalizeRequest],
    inspections: &[Result<Vec<RunOutput>, Finalization>],
) -> io::Result<()> {
    let mut unflushed = Vec::new();
    for (request, outputs) in requests.iter().zip(inspections) {
        let outputs = outputs.iter().flatten();
        unflushed.extend(
            outputs
                .filter(|output| get_unsynced_epoch(&request.items[output.item_index]).is_some()),
        );
    }
    for group in
        unflushed.chunk_by(|first, second| Arc::ptr_eq(&first.workspace, &second.workspace))
    {
        let results: Vec<_> = group
            .iter()
            .flat_map(|output| &output.listing.created)
            .collect();
        flush_results(&group[0].workspace, &results)?;
    }
    Ok(())
}

impl ItemStore for InlineStore {
    fn may_block(&self) -> bool {
        self.mounts.has_remote_mount()
    }

    fn check_available(&self) -> Result<()> {
        self.mounts.refresh_mounts()
    }

    fn accept_mounts(&self) {
        self.mounts.accept_mounts();
    }

    fn get_cache_epoch(&self) -> CacheEpoch {
        self.mounts.get_cache_epoch()
    }

    fn is_quick_to_prepare(&self, _items: &[Item]) -> bool {
        !self.may_block()
    }

    fn prepare_run(
        &self,
        items: &mut [Item],
        _state: &mut StateChanges,
    ) -> Result<Vec<Preparation>> {
        if let Some(first) = items.first_mut() {
            self.create_output_directory(first)?;
        }
        Ok(vec![Preparation::Ready; items.len()])
    }

    fn is_quick_to_finalize(&self, request: &FinalizeRequest) -> bool {
        let is_empty = |output: &RunOutput| output.listing.created.is_empty();
        !self.may_block()
            && self
                .list_outputs(&request.items)
                .is_ok_and(|outputs| outputs.iter().all(is_empty))
    }

    fn finalize_runs(
        &self,
        requests: &mut [FinalizeRequest],
        _state: &mut StateChanges,
    ) -> Vec<Finalization> {
        self.invalidate_diverted_runs(requests);
        let inspections: Vec<_> = requests
            .iter()
            .map(|request| self.inspect_request(request))
            .collect();
        let flush_result = flush_requests(requests, &inspections);
        let has_results = inspections
            .iter()
            .flatten()
            .flatten()
            .any(|output| !output.listing.created.is_empty());
        let root = match self.context.job.get_directory() {
            Some(config) if has_results => Dir::open(&config.path).ok(),
            _ => None,
        };
        let mut destinations = Destinations::new(root.as_ref());
        let mut finalizations = Vec::new();
        for (request, outputs) in requests.iter_mut().zip(inspections) {
            let result = outputs.and_then(|outputs| {
                self.finalize_request(request, &outputs, &flush_result, &mut destinations)
            });
            let finalization = result.err().unwrap_or(Finalization::Complete);
            finalizations.extend(std::iter::repeat_n(finalization, request.items.len()));
        }
        finalizations
    }

    fn release_claim(&self, item: &mut Item, _state: &mut StateChanges) -> Result<()> {
        lock_mutex(&self.prepared_workspaces).remove(&item.id);
        Ok(())
    }

    fn release_resources(&self) {
        let workspace = lock_mutex(&self.workspace).take();
        if let Some(workspace) = workspace {
            workspace.remove_spares();
            if is_temporary_workspace(&self.workspace_path) {
                let _ = std::fs::remove_dir(&self.workspace_path);
            }
        }
    }
}
