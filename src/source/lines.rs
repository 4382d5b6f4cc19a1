//! The output of a script: each new line is an item.
//!
//! The output is spooled to a file first, so that nothing of a failed listing is used and memory
//! does not grow with its length.
//!
//! A new last line without a newline may be half-written. It is stored as the pending line, and
//! the next listing resolves it: it is dropped if a longer line has replaced it, and is an item
//! otherwise.

mod diff;
mod parser;
mod spool;

use super::{Delivery, ScanTransaction, Source};
use crate::config::job::LinesConfig;
use crate::model::{Failure, StateKind};
use crate::store::JobContext;
use crate::util::clock::BootInstant;
use crate::util::poll_set::PollSet;
use anyhow::{Result, ensure};
use diff::ListingDiff;
use parser::parse_line;
use spool::Spool;
use std::time::Duration;

/// State key of the pending line, whose value is in hex. The keys of lines start with `l`.
const PENDING_LINE_KEY: &[u8] = b"unterminated line";
/// Minimum time between the listing that ends in a pending line and the one that resolves it.
const CONFIRMATION_DELAY: Duration = Duration::from_secs(1);
/// The source error names at most this many malformed lines.
const MAX_REPORTED_LINES: usize = 3;

/// Opens the source. It has no start-up checks.
pub fn open_source(_context: &JobContext, config: &LinesConfig) -> Result<Box<dyn Source>> {
    Ok(Box::new(LinesSource {
        config: config.clone(),
        confirm_at: None,
    }))
}

struct LinesSource {
    config: LinesConfig,
    /// The earliest time for the next listing, if the last one left a pending line.
    confirm_at: Option<BootInstant>,
}

impl Source for LinesSource {
    fn get_delivery(&self) -> Delivery {
        Delivery::Ledger
    }

    fn has_private_names(&self) -> bool {
        true
    }

    fn scan_source(&mut self, scan: &mut ScanTransaction) -> Result<()> {
        self.run_listing(scan)?;
        if self.confirm_at.is_some() {
            scan.errors.clear();
            self.run_listing(scan)?;
        }
        self.dismiss_superseded_items(scan)
    }
}

impl LinesSource {
    /// Runs the script once, and commits the new items.
    fn run_listing(&mut self, scan: &mut ScanTransaction) -> Result<()> {
        self.wait_for_confirmation_delay(scan)?;
        let spool = Spool::capture_listing(&self.config, scan)?;
        let pending_line = self.resolve_pending_line(&spool, scan)?;
        let mut diff = ListingDiff::new(&self.config, &spool);
        let mut reader = spool.create_reader();
        let mut malformed_lines = MalformedLines::default();
        let mut unterminated_line = None;
        scan.items_seen = 0;
        while let Some(raw_line) = reader.read_line()? {
            let parsed = parse_line(&self.config, raw_line.text);
            let is_complete = raw_line.is_terminated
                || scan.skips_existing
                || pending_line.as_deref() == Some(raw_line.text);
            match parsed {
                Ok(None) => {}
                Ok(Some(line)) => {
                    scan.items_seen += 1;
                    // A JSON object that parses is complete, with or without a newline.
                    if is_complete || self.config.key.is_some() {
                        diff.add_line(&line, raw_line.span, scan)?;
                    } else {
                        unterminated_line = Some(raw_line.text.to_vec());
                    }
                }
                Err(parser::LineError::NotAnObject) if !is_complete => {
                    unterminated_line = Some(raw_line.text.to_vec());
                }
                Err(error) => malformed_lines.add_line(raw_line.number, &error),
            }
        }
        diff.commit_remaining_lines(scan)?;
        scan.errors.extend(malformed_lines.into_failure());
        if pending_line.is_some() {
            scan.delete_state(PENDING_LINE_KEY.to_vec());
        }
        if let Some(text) = unterminated_line
            && (self.config.key.is_some() || !diff::is_name_known(&text, scan)?)
        {
            scan.put_state(PENDING_LINE_KEY.to_vec(), hex::encode(text));
            self.confirm_at = Some(BootInstant::now() + CONFIRMATION_DELAY);
        }
        scan.commit()
    }

    /// Dismisses the failed items whose object has a newer version, which a retry would overwrite.
    fn dismiss_superseded_items(&self, scan: &mut ScanTransaction) -> Result<()> {
        if self.config.version_key.is_none() {
            return Ok(());
        }
        let JobContext { ledger, job_id, .. } = scan.context;
        let mut failed_seqs = Vec::new();
        ledger.visit_items(*job_id, StateKind::Failed, |item| {
            failed_seqs.push(item.seq)
        })?;
        for seq in failed_seqs {
            if self.config.is_superseded(ledger, *job_id, seq)? {
                scan.changes.dismissed_items.push(seq);
            }
        }
        scan.commit()
    }

    fn wait_for_confirmation_delay(&mut self, scan: &ScanTransaction) -> Result<()> {
        let Some(deadline) = self.confirm_at.take() else {
            return Ok(());
        };
        while BootInstant::now() < deadline {
            PollSet::default()
                .add_reader(scan.cancellation)
                .add_deadline(deadline)
                .poll_events();
            ensure!(
                !scan.cancellation.is_cancelled(),
                "the listing was interrupted"
            );
        }
        Ok(())
    }

    /// Returns the stored pending line. If `spool` has neither that line nor a continuation of it,
    /// adds it as an item, because a script that drains a queue prints each line only once.
    fn resolve_pending_line(
        &self,
        spool: &Spool,
        scan: &mut ScanTransaction,
    ) -> Result<Option<Vec<u8>>> {
        let stored = scan.get_state(&[PENDING_LINE_KEY])?.pop().flatten();
        let Some(text) = stored.and_then(|digits| hex::decode(digits).ok()) else {
            return Ok(None);
        };
        let mut reader = spool.create_reader();
        while let Some(raw_line) = reader.read_line()? {
            if raw_line.text.starts_with(&text) {
                return Ok(Some(text));
            }
        }
        if let Ok(Some(line)) = parse_line(&self.config, &text)
            && !diff::is_name_known(&line.name, scan)?
        {
            diff::add_item(&self.config, &line, scan);
        }
        Ok(Some(text))
    }
}

/// The malformed lines of one listing. The messages hold line numbers and never a line's text.
#[derive(Default)]
struct MalformedLines {
    count: usize,
    messages: Vec<String>,
}

impl MalformedLines {
    fn add_line(&mut self, line_number: u64, error: &parser::LineError) {
        self.count += 1;
        if self.messages.len() < MAX_REPORTED_LINES {
            self.messages.push(format!("line {line_number} {error}"));
        }
    }

    fn into_failure(self) -> Option<Failure> {
        if self.count == 0 {
            return None;
        }
        Some(Failure::new(format!(
            "the listing has {} malformed line(s): {}",
            self.count,
            self.messages.join("; ")
        )))
    }
}
