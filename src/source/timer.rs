//! The source of a job that has none: each scan is one item.

use super::{Delivery, ScanTransaction, Source};
use crate::model::{ItemEvent, StateKind};
use anyhow::Result;

/// Adds a tick, named by its scheduled time, unless one is unfinished, so that ticks never accumulate.
pub struct TimerSource;

impl Source for TimerSource {
    fn get_delivery(&self) -> Delivery {
        Delivery::Ticks
    }

    fn scan_source(&mut self, scan: &mut ScanTransaction) -> Result<()> {
        use StateKind::{Failing, Retrying, Running, Succeeded, Waiting};
        scan.items_seen = 1;
        for kind in [Waiting, Running, Retrying, Succeeded, Failing] {
            if scan.context.ledger.count_items(scan.context.job_id, kind)? > 0 {
                return Ok(());
            }
        }
        let name = scan.scheduled_at.unwrap_or_else(crate::util::clock::now);
        scan.add_item(name.to_string(), ItemEvent::Tick, None);
        Ok(())
    }
}
