//! The entries that cannot be claimed. One is retried on a timer on behalf of all, and the errors
//! are stored so that `poll items` can show them.

use crate::ledger::Ledger;
use crate::model::{Failure, JobId, StateChanges};
use crate::util::clock::BootInstant;
use crate::util::text::escape_for_display;
use anyhow::Result;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The value is a JSON object that maps escaped paths to errors.
const STATE_KEY: &[u8] = b"claim-errors";
const MAX_STORED_ERRORS: usize = 100;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The claim errors of one job.
#[derive(Default)]
pub struct ClaimErrors {
    /// The entry that failed last, and its error.
    latest: Option<(PathBuf, Failure)>,
    retry_at: Option<BootInstant>,
    summaries: BTreeMap<String, String>,
    is_dirty: bool,
}

impl ClaimErrors {
    /// Loads the stored errors of `job`.
    pub fn load(ledger: &Ledger, job: JobId) -> Result<Self> {
        let value = ledger.get_state(job, &[STATE_KEY])?.pop().flatten();
        let summaries = value.and_then(|text| serde_json::from_str(&text).ok());
        Ok(Self {
            summaries: summaries.unwrap_or_default(),
            ..Self::default()
        })
    }

    /// Returns the stored error of `path`.
    pub fn get_summary(&self, path: &Path) -> Option<&String> {
        if self.summaries.is_empty() {
            return None;
        }
        self.summaries.get(&escape_for_display(path))
    }

    /// Returns the entry that failed last, and its error.
    pub fn get_latest(&self) -> Option<&(PathBuf, Failure)> {
        self.latest.as_ref()
    }

    /// Returns when `take_due_path` has a result.
    pub fn get_deadline(&self) -> Option<BootInstant> {
        self.retry_at
    }

    /// Returns the entry to retry, if that is due at `now`.
    pub fn take_due_path(&mut self, now: BootInstant) -> Option<PathBuf> {
        self.retry_at.take_if(|retry_at| *retry_at <= now)?;
        self.latest.as_ref().map(|(path, _)| path.clone())
    }

    /// Records that `path` cannot be claimed.
    pub fn insert_error(&mut self, path: &Path, failure: Failure) {
        if self.summaries.len() < MAX_STORED_ERRORS {
            let previous = self
                .summaries
                .insert(escape_for_display(path), failure.summary.clone());
            self.is_dirty |= previous.as_ref() != Some(&failure.summary);
        }
        let delay = match self.latest.replace((path.to_owned(), failure)) {
            Some(_) => RETRY_DELAY,
            None => FIRST_RETRY_DELAY,
        };
        self.retry_at = Some(BootInstant::now() + delay);
    }

    /// Records that `path` was claimed or removed. Returns true if it was the entry that failed
    /// last; the caller then retries the others.
    pub fn remove_error(&mut self, path: &Path) -> bool {
        if !self.summaries.is_empty() {
            self.is_dirty |= self.summaries.remove(&escape_for_display(path)).is_some();
        }
        let was_latest = self.latest.take_if(|(latest, _)| latest == path).is_some();
        if was_latest {
            self.retry_at = None;
        }
        was_latest
    }

    /// Adds the changes to `state`. Stored errors are dropped once no entry is failing.
    pub fn save_state(&mut self, state: &mut StateChanges) {
        if self.latest.is_none() && !self.summaries.is_empty() {
            self.summaries.clear();
            self.is_dirty = true;
        }
        if std::mem::take(&mut self.is_dirty) {
            let value = (!self.summaries.is_empty()).then(|| serde_json::json!(self.summaries));
            state.insert(STATE_KEY.to_vec(), value.map(|value| value.to_string()));
        }
    }
}
