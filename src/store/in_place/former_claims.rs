//! The claims that a job made before it changed to `--after keep`. They are put back.

use crate::config::directory::DirectoryConfig;
use crate::model::claim::ClaimLocation;
use crate::model::{Failure, Input, Item, ItemState, JobUpdate, StateChanges, StateKind};
use crate::store::claimed::{ClaimedStore, Selection};
use crate::store::{Finalization, FinalizeRequest, ItemStore, JobContext, Preparation};
use crate::util::text::escape_for_display;
use anyhow::Result;

/// Returns true if the input of `item` is claimed.
pub fn is_claimed(item: &Item) -> bool {
    matches!(item.input, Input::Claimed(_))
}

/// Ends the retry delays of the job's claims, so that `put_back_claim` is reached at once.
pub fn cancel_retry_delays(context: &JobContext) -> Result<()> {
    let (ledger, mut seqs) = (&context.ledger, Vec::new());
    ledger.visit_items(context.job_id, StateKind::Retrying, |item| {
        if is_claimed(&item) {
            seqs.push(item.seq);
        }
    })?;
    ledger.apply_update(context.job_id, &JobUpdate::Retry(seqs))
}

/// Opens the claimed store, which locks the directory until it is dropped.
pub fn open_claimed_store(context: &JobContext, config: &DirectoryConfig) -> Result<ClaimedStore> {
    ClaimedStore::open(context, config, Box::new(|_, _| Selection::NoJob))
}

/// Returns true if the input of `item` is in the done or failed directory, or nowhere.
fn is_archived(item: &Item) -> bool {
    matches!(&item.input, Input::Claimed(input)
        if matches!(input.location, ClaimLocation::Done { .. } | ClaimLocation::Failed))
}

/// Puts back the input of `item`, unless it is archived. The item itself never runs.
pub fn put_back_claim(
    context: &JobContext,
    config: &DirectoryConfig,
    item: &mut Item,
    state: &mut StateChanges,
) -> Preparation {
    if !is_archived(item)
        && let Err(error) =
            open_claimed_store(context, config).and_then(|store| store.release_claim(item, state))
    {
        return Preparation::Error(error.into());
    }
    match item.get_path() {
        Some(path) => Preparation::Lost(Failure::new(format!(
            "the job changed to after = \"keep\", and the file is at {}; move it back to run it",
            escape_for_display(path)
        ))),
        None => Preparation::Obsolete(Failure::new(
            "put back, because the job changed to after = \"keep\"",
        )),
    }
}

/// Finalizes a run of claims. One that succeeded needs the `--after` that it was claimed with.
pub fn finalize_claims(
    context: &JobContext,
    config: &DirectoryConfig,
    request: &mut FinalizeRequest,
    state: &mut StateChanges,
) -> Vec<Finalization> {
    let error = match request.items[0].state {
        ItemState::Succeeded { .. } => Failure::new(
            "it was claimed before the job changed to after = \"keep\"; \
             change it back to \"move\" or \"delete\" to finalize it",
        ),
        _ if request.items.iter().all(is_archived) => {
            return vec![Finalization::Complete; request.items.len()];
        }
        _ => match open_claimed_store(context, config) {
            Ok(store) => return store.finalize_runs(std::slice::from_mut(request), state),
            Err(error) => error.into(),
        },
    };
    vec![Finalization::Error(error); request.items.len()]
}
