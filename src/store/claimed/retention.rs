//! `--retention`: deletes inputs from the done directory some time after their completion.
//!
//! History may be pruned first, so each input has a record in the job's state. Its key starts with
//! the hour of completion, and a scan reads only the hours that are due.

use super::directory::OpenDirectory;
use super::version::Observation;
use crate::fs::dir::{Dir, split_path};
use crate::fs::mount::MountKind;
use crate::model::claim::{ClaimLocation, ClaimedInput, ContentVersion, EntryKind};
use crate::model::{Input, StateChanges};
use crate::store::JobContext;
use crate::store::mounts::commit_state;
use crate::util::cancellation::CancellationToken;
use crate::util::text::PathContext;
use anyhow::{Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use std::cell::LazyCell;
use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const RECORD_PREFIX: &[u8] = b"expiry/";

/// The length of `RECORD_PREFIX` and the hour.
const HOUR_PREFIX_LENGTH: usize = RECORD_PREFIX.len() + 9;

/// The state key that is present while every completion gets a record.
const IS_RECORDING_KEY: &[u8] = b"expiry-recording";

/// The number of changes that are committed together.
const COMMIT_SIZE: usize = 1000;

fn format_hour_prefix(time: Timestamp) -> Vec<u8> {
    let hour = time.as_second().max(0) / 3600;
    [RECORD_PREFIX, format!("{hour:08x}/").as_bytes()].concat()
}

fn get_completion_time(input: &ClaimedInput) -> Option<Timestamp> {
    match input.location {
        ClaimLocation::Done { completed_at } => completed_at,
        _ => None,
    }
}

/// Returns the key of the record of `input`, if it is in the done directory.
pub fn get_expiry_key(input: &ClaimedInput) -> Option<Vec<u8>> {
    let mut key = format_hour_prefix(get_completion_time(input)?);
    key.extend(input.path.as_ref()?.as_os_str().as_bytes());
    Some(key)
}

/// Adds the record of `input` to `state`, if it is in the done directory.
pub fn record_expiry(input: &ClaimedInput, state: &mut StateChanges) {
    if let Some(key) = get_expiry_key(input) {
        state.insert(key, Some(input.encode()));
    }
}

/// Which hours have records.
#[derive(Default)]
pub struct ExpiryIndex {
    /// The prefixes of those hours. `None` until the ledger has been read.
    hour_prefixes: Option<BTreeSet<Vec<u8>>>,
}

impl ExpiryIndex {
    /// Notes the hours of the records in `state`.
    pub fn add_records(&mut self, state: &StateChanges) {
        let Some(prefixes) = &mut self.hour_prefixes else {
            return;
        };
        for (key, value) in state {
            if value.is_some() && key.starts_with(RECORD_PREFIX) {
                prefixes.insert(key[..HOUR_PREFIX_LENGTH].to_vec());
            }
        }
    }

    /// Returns true once `set_loaded` has been called.
    pub fn is_loaded(&self) -> bool {
        self.hour_prefixes.is_some()
    }

    /// Adds the result of `load_hour_prefixes`.
    pub fn set_loaded(&mut self, prefixes: BTreeSet<Vec<u8>>) {
        self.hour_prefixes.get_or_insert_default().extend(prefixes);
    }

    /// Returns the prefixes of the hours in which an input may have completed before `cutoff`.
    pub fn list_due(&self, cutoff: Timestamp) -> Vec<Vec<u8>> {
        let prefixes = self.hour_prefixes.iter().flatten();
        let last_prefix = format_hour_prefix(cutoff);
        prefixes
            .take_while(|prefix| **prefix <= last_prefix)
            .cloned()
            .collect()
    }

    /// Forgets an hour that has no records, unless an uncommitted one may still be added to it.
    pub fn remove_hour(&mut self, prefix: &[u8]) {
        let recent = format_hour_prefix(Timestamp::now() - SignedDuration::from_hours(1));
        if let Some(prefixes) = &mut self.hour_prefixes
            && prefix < &recent[..]
        {
            prefixes.remove(prefix);
        }
    }
}

/// Returns the time before which an input must have completed to be older than `retention`.
pub fn get_cutoff(retention: Duration) -> Timestamp {
    Timestamp::now()
        .checked_sub(retention)
        .unwrap_or(Timestamp::UNIX_EPOCH)
}

/// Returns the prefixes of the hours that have records. If `--retention` has just been switched
/// on, first creates records for the done items in the history.
pub fn load_hour_prefixes(context: &JobContext) -> Result<BTreeSet<Vec<u8>>> {
    let (ledger, job_id) = (&context.ledger, context.job_id);
    let was_recording = ledger.get_state(job_id, &[IS_RECORDING_KEY])?[0].is_some();
    let is_recording = context.job.retention.is_some();
    let mut state = StateChanges::new();
    if is_recording && !was_recording {
        let mut result = Ok(());
        ledger.visit_done_items(job_id, |item, closed_at| {
            let Input::Claimed(mut input) = item.input else {
                return;
            };
            if let ClaimLocation::Done { completed_at } = &mut input.location {
                // The ledger stores whole seconds.
                completed_at.get_or_insert(closed_at + SignedDuration::from_secs(1));
            }
            record_expiry(&input, &mut state);
            if state.len() >= COMMIT_SIZE && result.is_ok() {
                result = commit_state(context, std::mem::take(&mut state));
            }
        })?;
        result?;
    }
    if is_recording != was_recording {
        state.insert(IS_RECORDING_KEY.to_vec(), is_recording.then(String::new));
    }
    commit_state(context, state)?;
    let mut prefixes = BTreeSet::from([format_hour_prefix(Timestamp::now())]);
    if is_recording {
        ledger.scan_state_prefix(job_id, RECORD_PREFIX, |mut key, _| {
            key.truncate(HOUR_PREFIX_LENGTH);
            prefixes.insert(key);
        })?;
    }
    Ok(prefixes)
}

/// Returns the paths in the done directory of the inputs that `poll retry --done` has queued.
fn list_queued_paths(context: &JobContext) -> Result<HashSet<PathBuf>> {
    let mut paths = HashSet::new();
    for (_, item) in context.ledger.list_claimed_items()? {
        if let Input::Claimed(input) = item.input
            && matches!(input.location, ClaimLocation::Done { .. })
        {
            paths.extend(input.path);
        }
    }
    Ok(paths)
}

impl OpenDirectory {
    /// Deletes the inputs of the hour `prefix` that completed before `cutoff` and are not queued
    /// again. Returns true if the hour has no records left.
    pub fn expire_hour(
        &self,
        prefix: &[u8],
        cutoff: Timestamp,
        cancellation: &CancellationToken,
    ) -> Result<bool> {
        let mut state = StateChanges::new();
        let (mut is_empty, mut result) = (true, Ok(()));
        let queued_paths = LazyCell::new(|| list_queued_paths(&self.context));
        self.context
            .ledger
            .scan_state_prefix(self.context.job_id, prefix, |key, value| {
                let path = Path::new(OsStr::from_bytes(&key[prefix.len()..]));
                if let Ok(input) = ClaimedInput::decode(None, &value)
                    && let Some(completed_at) = get_completion_time(&input)
                {
                    if completed_at > cutoff || cancellation.is_cancelled() {
                        return is_empty = false;
                    }
                    match &*queued_paths {
                        Ok(paths) if !paths.contains(path) => {}
                        Ok(_) => return is_empty = false,
                        Err(error) => {
                            is_empty = false;
                            return result = Err(anyhow!("{error:#}"));
                        }
                    }
                    let expired = self.expire_input(path, &input, completed_at);
                    if expired.is_err() {
                        is_empty = false;
                        return result = expired.with_path_context(
                            "delete the expired input",
                            path,
                            "check its directory's mode",
                        );
                    }
                }
                state.insert(key, None);
                if state.len() >= COMMIT_SIZE
                    && let Err(error) = commit_state(&self.context, std::mem::take(&mut state))
                {
                    result = Err(error);
                }
            })?;
        commit_state(&self.context, state)?;
        result.map(|()| is_empty)
    }

    /// Deletes the input at `path` and its sidecars, unless it has changed since `completed_at`.
    fn expire_input(
        &self,
        path: &Path,
        input: &ClaimedInput,
        completed_at: Timestamp,
    ) -> io::Result<()> {
        let (parent_path, name) = split_path(path);
        let Some(parent) = self.open_recorded_directory(parent_path)? else {
            return Ok(());
        };
        // Elsewhere the ctime is from another clock, or is not stored.
        let is_local = MountKind::from_fd(&parent)? == MountKind::Local;
        let max_ctime_ns = is_local.then(|| completed_at.as_nanosecond());
        let transfer = self.create_transfer(&parent, name, self.get_working());
        match is_unchanged(&parent, name, input.kind, input.version, max_ctime_ns)? {
            Some(false) => return Ok(()),
            // With no input, this completes a deletion that was interrupted.
            Some(true) | None => transfer.delete_entry()?,
        }
        for sidecar in input
            .sidecars
            .iter()
            .filter(|sidecar| sidecar.version.is_some())
        {
            let name = &sidecar.archived_name;
            if is_unchanged(
                &parent,
                name,
                EntryKind::File,
                sidecar.version,
                max_ctime_ns,
            )? == Some(true)
            {
                parent.remove_tree(name)?;
            }
        }
        Ok(())
    }
}

/// Returns whether `name` is known to be what was archived, or `None` if it does not exist. Release
/// 0.1.0 recorded no `version`, so only the ctime can tell for its inputs.
fn is_unchanged(
    parent: &Dir,
    name: &OsStr,
    kind: EntryKind,
    version: Option<ContentVersion>,
    max_ctime_ns: Option<i128>,
) -> io::Result<Option<bool>> {
    Ok(Observation::find(parent, name)?.map(|observation| {
        let has_same_version = match &version {
            Some(version) => observation.matches(kind, version),
            None => observation.kind == Some(kind) && max_ctime_ns.is_some(),
        };
        has_same_version && max_ctime_ns.is_none_or(|max| i128::from(observation.ctime_ns) <= max)
    }))
}
