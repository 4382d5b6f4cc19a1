//! Finds the failed items that an operator has dismissed by removing their inputs.

use super::ClaimedStore;
use crate::model::claim::ClaimLocation;
use crate::model::{Input, Seq, StateKind};
use anyhow::Result;
use std::collections::HashMap;

impl ClaimedStore {
    /// Returns the failed items whose input was removed from the failed directory, to be
    /// dismissed. Returns none while a mount is absent.
    pub fn list_removed_failures(&self) -> Result<Vec<Seq>> {
        let Some(directory) = self.get_current() else {
            return Ok(Vec::new());
        };
        let (mut removed, mut owners) = (Vec::new(), HashMap::new());
        self.context
            .ledger
            .visit_items(self.context.job_id, StateKind::Failed, |item| {
                let Input::Claimed(input) = &item.input else {
                    return;
                };
                let (Some(path), ClaimLocation::Failed) = (&input.path, &input.location) else {
                    return;
                };
                if path.symlink_metadata().is_err()
                    && matches!(directory.open_archive_of(&item), Ok(None))
                {
                    removed.push(item.seq);
                } else {
                    // Nothing is overwritten, so an earlier input with this path has been removed.
                    removed.extend(owners.insert(path.clone(), item.seq));
                }
            })?;
        // Checked last, so that an unmount during the search is noticed too.
        if !removed.is_empty() && (self.mounts.check_mounts().is_err() || !directory.is_reachable())
        {
            removed.clear();
        }
        Ok(removed)
    }
}
