//! Finalizes runs that have failed, or whose success cannot be trusted.

use super::Finalizer;
use crate::model::{Failure, Item, ItemState};
use crate::store::claimed::inspection::Inspection;
use crate::store::claimed::layout::ClaimedItem;
use crate::store::claimed::prepare::describe_grown_input;
use crate::store::claimed::reset::Condition;
use crate::store::flush::describe_move_error;
use crate::store::{Finalization, FinalizeRequest};
use std::os::unix::ffi::OsStrExt;

/// How often in a row a file on a share may grow under its command before its item fails. The
/// writer may be the command itself.
const MAX_GROWTH_COUNT: u32 = 3;

fn get_growth_key(item: &Item) -> Vec<u8> {
    [b"grown/", item.name.as_bytes()].concat()
}

impl Finalizer<'_> {
    /// Undoes a run that has succeeded but cannot be trusted, for `reason`.
    pub(super) fn repeat_run(
        &mut self,
        request: &mut FinalizeRequest,
        inspection: Inspection,
        reason: &Failure,
    ) -> Result<Vec<Finalization>, Failure> {
        let conditions = self.reset_run(request, inspection)?;
        let finalizations = request.items.iter_mut().zip(conditions).map(|(item, condition)| match condition {
            Condition::Usable => Finalization::Rerun(reason.clone()),
            Condition::Grown => self.handle_growth(item),
            Condition::Damaged(_) => Finalization::Failed(Failure::new(format!(
                "{reason}, and the command has changed or removed its input; everything is kept in the failed directory"
            ))),
        });
        Ok(finalizations.collect())
    }

    fn reset_run(
        &self,
        request: &mut FinalizeRequest,
        inspection: Inspection,
    ) -> Result<Vec<Condition>, Failure> {
        let conditions =
            self.directory
                .reset_run(&mut request.items, inspection, request.has_survivors);
        conditions.map_err(|error| describe_move_error("what an attempt left", &error))
    }

    /// Forgets the runs during which the input of the succeeded `item` grew.
    pub(super) fn clear_growth_count(&mut self, item: &Item) {
        if self.directory.workspace.mount_kind.is_remote() && self.get_growth_count(item) > 0 {
            self.state.insert(get_growth_key(item), None);
        }
    }

    fn get_growth_count(&self, item: &Item) -> u32 {
        let context = &self.directory.context;
        let values = context
            .ledger
            .get_state(context.job_id, &[&get_growth_key(item)]);
        let value = values.ok().and_then(|mut values| values.pop()?);
        value
            .and_then(|value| value.parse().ok())
            .unwrap_or_default()
    }

    /// Decides on an item whose input has grown. `prepare_run` puts the input back.
    fn handle_growth(&mut self, item: &mut Item) -> Finalization {
        if self.directory.workspace.mount_kind.is_remote() && !item.get_claim().has_grown {
            let growth_count = self.get_growth_count(item) + 1;
            let is_exhausted = growth_count >= MAX_GROWTH_COUNT;
            self.state.insert(
                get_growth_key(item),
                (!is_exhausted).then(|| growth_count.to_string()),
            );
            if is_exhausted {
                item.get_claim_mut().version = None;
                return Finalization::Failed(Failure::new(format!(
                    "the file grew during {MAX_GROWTH_COUNT} runs in a row; raise --settle, or keep the command from appending to it"
                )));
            }
        }
        item.get_claim_mut().has_grown = true;
        Finalization::Rerun(describe_grown_input())
    }

    /// Undoes a run that has not succeeded, and moves the inputs of `Failing` items.
    pub(super) fn finalize_failure(
        &mut self,
        request: &mut FinalizeRequest,
        inspection: Inspection,
        availability: &Result<(), Failure>,
    ) -> Result<Vec<Finalization>, Failure> {
        let conditions = self.reset_run(request, inspection)?;
        let mut finalizations = Vec::with_capacity(conditions.len());
        for (item, condition) in request.items.iter_mut().zip(conditions) {
            finalizations.push(match (condition, &item.state) {
                (Condition::Grown, _) => self.handle_growth(item),
                (_, ItemState::Failing) => match availability {
                    Err(failure) => Finalization::Error(failure.clone()),
                    Ok(()) => match self.directory.move_to_failed(item, &mut self.destinations) {
                        Ok(()) => Finalization::Complete,
                        Err(error) => {
                            Finalization::Error(describe_move_error("finished files", &error))
                        }
                    },
                },
                (Condition::Damaged(failure), _) => Finalization::Failed(failure),
                (Condition::Usable, _) => Finalization::Complete,
            });
        }
        Ok(finalizations)
    }
}
