//! Lists the entries of a directory without changing anything, for `items` and `--dry-run`.

use super::claim_errors::ClaimErrors;
use super::destinations::Destinations;
use super::filter::{EntryClass, Filter};
use super::hierarchy::{Hierarchy, WalkEntry, walk_directory};
use super::readiness::{
    BlockReason, Candidate, CheckLevel, Inspector, NETWORK_SETTLE, Observation, WriterStatus,
    get_sort_key, to_timestamp,
};
use super::scan::hash_entry;
use crate::config::Job;
use crate::config::directory::DirectoryConfig;
use crate::fs::dir::{get_ctime_ns, split_path};
use crate::ledger::Ledger;
use crate::model::{Input, JobId, StateChanges, StateKind};
use crate::store::in_place::{SeenFiles, is_same_content, open_job_directory};
use crate::util::clock::Clocks;
use crate::util::text::{PathContext, escape_for_display, format_duration, format_os_error};
use anyhow::Result;
use jiff::Timestamp;
use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// An entry of the directory that is not in the ledger.
pub struct ListedEntry {
    /// Its path relative to the directory.
    pub name: PathBuf,
    /// Whether it will never become an item.
    pub is_skipped: bool,
    /// Why it is skipped or not ready. `None` if it only waits for its turn.
    pub reason: Option<String>,
    /// Whether it would run, given one settle time.
    pub would_run: bool,
    /// When it last changed.
    pub changed_at: Option<Timestamp>,
    /// Its position in the queue. `None` sorts last.
    sort_key: Option<i64>,
}

impl ListedEntry {
    fn from_skipped(inspector: &mut Inspector, path: &Path, reason: impl Into<String>) -> Self {
        Self {
            name: path.to_owned(),
            is_skipped: true,
            reason: Some(reason.into()),
            would_run: false,
            changed_at: inspector
                .stat_path(path)
                .map(|stat| to_timestamp(get_ctime_ns(&stat))),
            sort_key: None,
        }
    }

    fn from_candidate(inspector: &mut Inspector, path: &Path, candidate: &Candidate) -> Self {
        let now = Clocks::now();
        let needs_network_settle = inspector.needs_network_settle(candidate);
        let (settle_time, required_age) = match needs_network_settle {
            true => (NETWORK_SETTLE, NETWORK_SETTLE),
            false => (
                inspector.get_settle_time(candidate.mount_kind),
                inspector.get_required_age(candidate, true),
            ),
        };
        let due = inspector.get_unchanged_since(candidate, now) + required_age;
        let remaining = due.saturating_duration_since(now.boot);
        let describe = |reason: BlockReason| Some(reason.describe_for(path).to_string());
        let reason = match &candidate.writer {
            WriterStatus::Present(file) => describe(BlockReason::Writer(file.clone())),
            _ if remaining.is_zero() => None,
            _ if candidate.snapshot.is_empty => describe(BlockReason::Empty),
            _ => Some(format!(
                "settling: it must be unchanged for {}",
                format_duration(settle_time)
            )),
        };
        let has_writer = matches!(candidate.writer, WriterStatus::Present(_));
        Self {
            name: path.to_owned(),
            is_skipped: false,
            reason,
            would_run: !has_writer && remaining <= settle_time,
            changed_at: Some(to_timestamp(candidate.ctime_ns)),
            sort_key: Some(get_sort_key(&candidate.snapshot.stat)),
        }
    }
}

/// Describes a path that the filter selects, unless it is a kept file that was handled.
fn describe_item(inspector: &mut Inspector, path: &Path) -> Option<ListedEntry> {
    let mut observation = inspector.observe_entry(path, CheckLevel::Full);
    if let Observation::NeedsHash(old, snapshot) = observation
        && let Ok(Some(new)) = hash_entry(inspector, path, &snapshot, None)
        && !is_same_content(old, new)
    {
        inspector
            .seen
            .remove_version(path, old, &mut StateChanges::new());
        observation = inspector.observe_entry(path, CheckLevel::Full);
    }
    match observation {
        Observation::NotFound => None,
        Observation::Seen(..) | Observation::NeedsHash(..) => {
            let reason = "skipped by --skip-existing, or handled while the job kept files";
            let is_listed = inspector.config.claims_files();
            is_listed.then(|| ListedEntry::from_skipped(inspector, path, reason))
        }
        Observation::Skipped(reason) => Some(ListedEntry::from_skipped(inspector, path, reason)),
        Observation::Blocked(reason, stat) => Some(ListedEntry {
            name: path.to_owned(),
            is_skipped: false,
            reason: Some(reason.describe_for(path).to_string()),
            would_run: false,
            changed_at: stat.map(|stat| to_timestamp(get_ctime_ns(&stat))),
            sort_key: stat.as_ref().map(get_sort_key),
        }),
        Observation::Candidate(candidate) => {
            Some(ListedEntry::from_candidate(inspector, path, &candidate))
        }
    }
}

/// Marks the entries that `--ordered` holds behind one that is not ready.
fn apply_ordering(entries: &mut [ListedEntry]) {
    let is_barrier = |entry: &ListedEntry| !entry.is_skipped && !entry.would_run;
    let Some(index) = entries.iter().position(is_barrier) else {
        return;
    };
    let name = escape_for_display(&entries[index].name);
    for entry in entries[index..].iter_mut().filter(|entry| entry.would_run) {
        entry.would_run = false;
        entry.reason = Some(format!("waiting behind {name} (see --ordered)"));
    }
}

/// Returns the kept files that are listed by their open items.
fn list_open_kept_paths(ledger: &Ledger, job_id: JobId) -> Result<HashSet<PathBuf>> {
    use StateKind::{Failed, Failing, Retrying, Running, Succeeded, Waiting};
    let mut paths = HashSet::new();
    for kind in [Waiting, Running, Retrying, Succeeded, Failing, Failed] {
        ledger.visit_items(job_id, kind, |item| {
            if let Input::InPlace(_) = item.input {
                paths.insert(item.name.into());
            }
        })?;
    }
    Ok(paths)
}

/// Lists the entries, oldest first and without sidecars and markers. Changes nothing.
pub fn list_entries(
    job: &Job,
    config: &DirectoryConfig,
    job_id: JobId,
    ledger: &Ledger,
) -> Result<Vec<ListedEntry>> {
    let root = Arc::new(open_job_directory(config)?);
    let mut hierarchy = Hierarchy::new(root, Arc::new(Filter::new(config)?))?;
    hierarchy.destinations = Destinations::load(job, config, job_id, ledger)?;
    // An entry may be examined before the walk reaches its control file.
    hierarchy.has_seen_download = true;
    hierarchy.begin_scan();
    let seen = Arc::new(SeenFiles::load(ledger, job_id)?);
    let mut inspector = Inspector::new(Arc::new(config.clone()), hierarchy, seen);
    let kept_paths = match config.claims_files() {
        true => list_open_kept_paths(ledger, job_id)?,
        false => HashSet::new(),
    };
    let mut entries = Vec::new();
    let result = walk_directory(&mut inspector, Path::new(""), |inspector, entry| {
        entries.extend(match entry {
            WalkEntry::Leaf(path, EntryClass::Item) => describe_item(inspector, path)
                .filter(|entry| !(entry.is_skipped && kept_paths.contains(&entry.name))),
            WalkEntry::Leaf(path, EntryClass::Skipped(reason)) => {
                Some(ListedEntry::from_skipped(inspector, path, reason))
            }
            WalkEntry::Unreadable(path, error) => Some(ListedEntry::from_skipped(
                inspector,
                path,
                format_os_error(&error),
            )),
            WalkEntry::Leaf(..) | WalkEntry::Directory(_) => None,
        });
        ControlFlow::Continue(())
    });
    result.with_path_context("read the directory", &config.path, "check its mode")?;
    fn get_position(entry: &ListedEntry) -> impl Ord {
        let (directory, name) = split_path(&entry.name);
        (
            entry.sort_key.is_none(),
            entry.sort_key,
            directory.as_os_str(),
            name,
        )
    }
    entries.sort_unstable_by(|first, second| get_position(first).cmp(&get_position(second)));
    if job.spec.ordered && !config.selection.sidecars.is_empty() {
        apply_ordering(&mut entries);
    }
    let claim_errors = ClaimErrors::load(ledger, job_id)?;
    for entry in entries.iter_mut().filter(|entry| entry.would_run) {
        if let Some(summary) = claim_errors.get_summary(&entry.name) {
            entry.reason = Some(summary.clone());
        }
    }
    Ok(entries)
}
