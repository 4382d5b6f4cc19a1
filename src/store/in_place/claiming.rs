//! Adapts the claimed store to the state that it shares with kept files: items from when the job
//! had `--after keep`, and files that a marker has released.

use super::outputs::OutputChecker;
use super::{InputChecker, RunAdopter, SeenFiles, Snapshot, prepare_ready_items};
use crate::model::{CacheEpoch, Failure, Input, Item, StateChanges};
use crate::store::claimed::ClaimedStore;
use crate::store::inline::InlineStore;
use crate::store::{Finalization, FinalizeRequest, ItemStore, JobContext, Preparation, Recovery};
use crate::util::cancellation::CancellationToken;
use anyhow::{Context, Result};
use std::sync::Arc;

/// The store of a job with `--after move` or `--after delete`.
pub struct ClaimingStore {
    /// The job.
    pub context: JobContext,
    /// Handles every claimed item.
    pub claimed: Arc<ClaimedStore>,
    /// Shared with the job's source.
    pub seen: Arc<SeenFiles>,
    /// Finds the kept files that a command of a removed job may still use.
    pub adopter: RunAdopter,
}

fn has_kept_item(items: &[Item]) -> bool {
    items
        .iter()
        .any(|item| matches!(item.input, Input::InPlace(_)))
}

impl ClaimingStore {
    fn call_with_checker<T>(&self, function: impl FnOnce(&OutputChecker) -> T) -> Result<T> {
        let root = self.claimed.open_root()?;
        let root = root.context("the job's directory was replaced")?;
        let config = self.context.job.get_directory();
        Ok(function(&OutputChecker {
            context: &self.context,
            inputs: InputChecker {
                root: &root,
                sidecars: config.map_or(&[], |config| &config.selection.sidecars),
                seen: &self.seen,
                cancellation: None,
            },
        }))
    }

    /// Publishes or discards the results of a run of kept files.
    fn finalize_kept_run(
        &self,
        request: &mut FinalizeRequest,
        state: &mut StateChanges,
    ) -> Vec<Finalization> {
        let results = InlineStore::open(&self.context).and_then(|store| {
            let requests = std::slice::from_mut(request);
            self.call_with_checker(|checker| checker.finalize_runs(&store, requests, state))
        });
        match results {
            Ok(results) => results,
            Err(error) => vec![Finalization::Error(error.into()); request.items.len()],
        }
    }
}

impl ItemStore for ClaimingStore {
    fn may_block(&self) -> bool {
        self.claimed.may_block()
    }

    fn check_available(&self) -> Result<()> {
        self.claimed.check_available()
    }

    fn accept_mounts(&self) {
        self.claimed.accept_mounts();
    }

    fn needs_recovery(&self) -> bool {
        self.adopter.is_pending() || self.claimed.needs_recovery()
    }

    fn recover_claims(&self) -> Result<Recovery> {
        let mut recovery = self.claimed.recover_claims()?;
        // The claims are transferred already, so an error must not drop them.
        match self.adopter.adopt_runs() {
            Ok(items) => recovery.transferred.extend(items),
            Err(error) if recovery.transferred.is_empty() && recovery.unrecorded.is_empty() => {
                return Err(error);
            }
            Err(_) => {}
        }
        Ok(recovery)
    }

    fn get_cache_epoch(&self) -> CacheEpoch {
        self.claimed.get_cache_epoch()
    }

    fn is_quick_to_prepare(&self, items: &[Item]) -> bool {
        !has_kept_item(items) && self.claimed.is_quick_to_prepare(items)
    }

    fn prepare_run(
        &self,
        items: &mut [Item],
        state: &mut StateChanges,
    ) -> Result<Vec<Preparation>> {
        if !has_kept_item(items) {
            return self.claimed.prepare_run(items, state);
        }
        let mut results = vec![Preparation::Ready; items.len()];
        for (item, result) in items.iter_mut().zip(&mut results) {
            if let Input::InPlace(_) = item.input
                && let Some(preparation) =
                    self.call_with_checker(|checker| checker.check_previous_attempt(item))?
            {
                *result = preparation;
                continue;
            }
            if let Input::InPlace(input) = &item.input {
                self.seen
                    .return_path(item.name.as_ref(), input.version, state);
                let reason = "the job no longer keeps files, so the file is claimed as a new item";
                *result = Preparation::Obsolete(Failure::new(reason));
            }
        }
        prepare_ready_items(&*self.claimed, items, results, state)
    }

    fn is_quick_to_finalize(&self, request: &FinalizeRequest) -> bool {
        !has_kept_item(&request.items) && self.claimed.is_quick_to_finalize(request)
    }

    fn finalize_runs(
        &self,
        requests: &mut [FinalizeRequest],
        state: &mut StateChanges,
    ) -> Vec<Finalization> {
        let are_claimed = |first: &FinalizeRequest, second: &FinalizeRequest| {
            !has_kept_item(&first.items) && !has_kept_item(&second.items)
        };
        let mut results = Vec::new();
        for group in requests.chunk_by_mut(are_claimed) {
            results.extend(match group {
                [request] if has_kept_item(&request.items) => {
                    self.finalize_kept_run(request, state)
                }
                _ => self.claimed.finalize_runs(group, state),
            });
        }
        results
    }

    fn release_claim(&self, item: &mut Item, state: &mut StateChanges) -> Result<()> {
        if let Input::InPlace(input) = &item.input {
            self.seen
                .return_path(item.name.as_ref(), input.version, state);
            return Ok(());
        }
        let config = self.context.job.get_directory();
        if config.is_some_and(|config| config.marker.is_some() && !config.takes_directories)
            && let Some(Ok(stat)) = item.get_path().map(rustix::fs::lstat)
        {
            let fingerprint = Snapshot::from_file(stat).mtime_fingerprint;
            self.seen
                .mark_released(item.name.as_ref(), fingerprint, state);
        }
        self.claimed.release_claim(item, state)
    }

    fn expire_inputs(&self, cancellation: &CancellationToken) -> Result<()> {
        self.claimed.expire_inputs(cancellation)
    }

    fn release_resources(&self) {
        self.claimed.release_resources();
    }
}
