//! Turns ready entries into items.

use super::queue::{CandidateQueue, CheckTrigger};
use super::readiness::BlockReason;
use super::sidecars::list_sidecars;
use super::watch::CREATE_DEBOUNCE;
use super::{Backend, SourceState};
use crate::model::version::InPlaceInput;
use crate::model::{Input, Item, ItemEvent, StateChanges};
use crate::source::TakeOrder;
use crate::store::RunMode;
use crate::store::claimed::{ClaimRequest, ClaimResult, ClaimedStore};
use crate::util::lock_mutex;
use crate::util::text::escape_for_display;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// Returns the lock under which the jobs on `directory` decide who takes a shared sidecar.
fn get_sidecar_lock(directory: &Path) -> Arc<Mutex<()>> {
    static LOCKS: Mutex<BTreeMap<PathBuf, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    lock_mutex(&LOCKS)
        .entry(directory.to_owned())
        .or_default()
        .clone()
}

impl SourceState {
    /// Returns up to `count` items, which are meant for one run.
    pub(super) fn create_items(
        &mut self,
        queue: &mut CandidateQueue,
        count: usize,
        order: TakeOrder,
        state: &mut StateChanges,
    ) -> Vec<Item> {
        let items = match &self.backend {
            Backend::InPlace(_) => self.create_kept_items(queue, count, order, state),
            Backend::Claimed(store) if store.can_claim() => {
                self.claim_items(&store.clone(), queue, count, order, state)
            }
            Backend::Claimed(_) => {
                self.is_available = false;
                self.request_rescan(CREATE_DEBOUNCE);
                Vec::new()
            }
        };
        self.check_claim_error(queue);
        self.claim_errors.save_state(state);
        queue.inspector.hierarchy.destinations.save_state(state);
        items
    }

    fn create_kept_items(
        &self,
        queue: &mut CandidateQueue,
        count: usize,
        order: TakeOrder,
        state: &mut StateChanges,
    ) -> Vec<Item> {
        let mut items = Vec::new();
        while items.len() < count
            && let Some((path, candidate)) = queue.pop_ready(order)
        {
            let version = candidate.snapshot.to_unhashed_version();
            self.seen.insert_version(&path, version, state);
            if self.config.takes_directories {
                queue.inspector.watch.remove_directory(&path);
            }
            let absolute_path = queue.inspector.hierarchy.root.path.join(&path);
            let input = Input::InPlace(InPlaceInput::new(absolute_path, version));
            let seq = self.context.ledger.allocate_seq();
            items.push(Item {
                // Two versions of one file never run at once.
                ordering_key: Some(escape_for_display(&path)),
                ..Item::new(seq, path, ItemEvent::New, input)
            });
        }
        items
    }

    fn claim_items(
        &mut self,
        store: &ClaimedStore,
        queue: &mut CandidateQueue,
        count: usize,
        order: TakeOrder,
        state: &mut StateChanges,
    ) -> Vec<Item> {
        let shares_with_siblings = self.stems.is_some() && self.config.sibling_jobs.len() > 1;
        let sidecar_lock = shares_with_siblings.then(|| get_sidecar_lock(&self.config.real_path));
        let _guard = sidecar_lock.as_deref().map(lock_mutex);
        let (mut requests, mut checksums) = (Vec::new(), Vec::new());
        while requests.len() < count
            && let Some((path, candidate)) = queue.pop_ready(order)
        {
            let sidecars = list_sidecars(self.stems.as_ref(), &mut queue.inspector, &path);
            let has_shared_sidecar = sidecars.iter().any(|sidecar| sidecar.is_shared);
            checksums.push(candidate.checksum);
            requests.push(ClaimRequest {
                path,
                stat: candidate.snapshot.stat,
                sidecars,
            });
            // Whether the next file is the sidecar's last depends on the result of this claim.
            if has_shared_sidecar {
                break;
            }
        }
        if requests.is_empty() {
            return Vec::new();
        }
        let results = store.claim_entries(&requests);
        let (mut items, mut markers) = (Vec::new(), BTreeSet::new());
        let mut retries_failed_claims = false;
        for ((request, result), checksum) in requests.iter().zip(results).zip(checksums) {
            let path = &request.path;
            match result {
                ClaimResult::Claimed(item) => {
                    items.push(*item);
                    self.seen.clear_released(path, state);
                    retries_failed_claims |= self.claim_errors.remove_error(path);
                    let marker = queue.inspector.get_file_marker();
                    markers.extend(marker.map(|marker| path.with_file_name(marker)));
                }
                // `.working` may be what is missing.
                ClaimResult::NotFound if self.follows_events => {
                    self.request_rescan(CREATE_DEBOUNCE)
                }
                ClaimResult::NotFound => {}
                ClaimResult::Changed => queue.check_entry(path, CheckTrigger::Other),
                ClaimResult::Error(failure) => {
                    queue.block_unclaimable(path, checksum, failure.summary.clone());
                    self.claim_errors.insert_error(path, failure);
                }
            }
        }
        if retries_failed_claims {
            queue.recheck_blocked(|reason| matches!(reason, BlockReason::ClaimError(_)));
        }
        for marker in markers {
            // The next scan repeats this, and reports the error.
            let _ = self.finalize_marker(queue, &marker);
        }
        items
    }

    /// Ends the job's claim error if its entry is no longer a candidate, and retries the others.
    pub(super) fn check_claim_error(&mut self, queue: &mut CandidateQueue) {
        if let Some((path, _)) = self.claim_errors.get_latest()
            && !queue.is_queued(path)
            && !queue.blocked.contains(path)
        {
            self.claim_errors.remove_error(&path.clone());
            queue.recheck_blocked(|reason| matches!(reason, BlockReason::ClaimError(_)));
        }
    }

    /// Passes `marker` to the store if it is the job's, and no file that it released remains.
    pub(super) fn finalize_marker(
        &mut self,
        queue: &mut CandidateQueue,
        marker: &Path,
    ) -> Result<()> {
        if let Backend::Claimed(store) = &self.backend
            && self.context.mode != RunMode::Inspect
            && queue.inspector.get_file_marker() == marker.file_name()
            && let Some(stat) = self.markers.check_marker(&mut queue.inspector, marker)
        {
            store.finalize_marker(marker, &stat)?;
        }
        Ok(())
    }
}
