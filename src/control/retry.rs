//! Selects the items of `poll retry`, and requests their change.

use super::names::ItemNames;
use super::selection::select_stored_jobs;
use super::watchdog::run_task;
use super::writer::LedgerWriter;
use crate::config::Job;
use crate::config::job::SourceConfig;
use crate::ledger::{Ledger, StoredJob};
use crate::model::{Input, Item, ItemEvent, ItemState, JobId, JobUpdate, StateKind};
use crate::state::paths::StatePaths;
use crate::util::compute_fingerprint;
use crate::util::text::escape_for_display;
use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::io::ErrorKind;

/// What to do with the selected items.
#[derive(Clone, Copy, PartialEq)]
pub enum RetryAction {
    /// Gives failed items new attempts, and ends the delay of retrying ones.
    Retry,
    /// Dismisses failed items, and the queued items without a claim of jobs that were removed.
    Dismiss,
    /// Runs done items again.
    Rerun {
        /// Only the items that were done at or after this time.
        since: Option<Timestamp>,
    },
}

/// The arguments of `poll retry`.
pub struct RetryRequest<'a> {
    /// What to do.
    pub action: RetryAction,
    /// The items; if it is empty, all that `action` applies to.
    pub item_names: &'a [OsString],
    /// The jobs; all if it is empty.
    pub job_names: &'a [String],
    /// Whether to select the items without changing them.
    pub is_dry_run: bool,
}

/// An item that a request applies to.
pub struct SelectedItem {
    /// The name of its job.
    pub job_name: String,
    /// The item, before the change.
    pub item: Item,
    job: JobId,
    is_job_configured: bool,
    /// The indexes of the names that match it.
    name_indexes: Vec<usize>,
}

/// The result of a request.
#[derive(Default)]
pub struct RetrySelection {
    /// The items that it applies to, oldest first.
    pub items: Vec<SelectedItem>,
    /// The done items that were left out because their files no longer exist.
    pub missing_count: usize,
}

/// Identifies the work of an item, which a rerun shares with its original.
#[derive(PartialEq, Eq, Hash)]
struct WorkKey {
    job: JobId,
    argument: OsString,
    event: &'static str,
    scheduled_at: Option<Timestamp>,
    payload_fingerprint: Option<u64>,
}

impl RetryRequest<'_> {
    /// Selects the items and, unless this is a dry run, changes them. If any name is wrong, nothing
    /// is changed.
    pub fn execute(&self, paths: &StatePaths) -> Result<RetrySelection> {
        if self.is_dry_run || !paths.ledger.try_exists().unwrap_or(true) {
            return self.select_items(&Ledger::open_read_only(&paths.ledger)?);
        }
        let writer = LedgerWriter::acquire(paths)?;
        let selection = self.select_items(&writer.ledger)?;
        let mut seqs_by_job = BTreeMap::<_, Vec<_>>::new();
        for selected in &selection.items {
            seqs_by_job
                .entry(selected.job.0)
                .or_default()
                .push(selected.item.seq);
        }
        let updates = seqs_by_job.into_iter().map(|(job, seqs)| {
            let update = match self.action {
                RetryAction::Retry => JobUpdate::Retry(seqs),
                RetryAction::Dismiss => JobUpdate::Dismiss(seqs),
                RetryAction::Rerun { .. } => JobUpdate::Rerun(seqs),
            };
            (JobId(job), update)
        });
        writer.apply_updates(updates.collect(), false)?;
        Ok(selection)
    }

    fn select_items(&self, ledger: &Ledger) -> Result<RetrySelection> {
        let stored_jobs = ledger.list_jobs()?;
        let jobs = select_stored_jobs(&stored_jobs, self.job_names)?;
        let (mut items, states) = match self.action {
            RetryAction::Retry => {
                let kinds = [StateKind::Failed, StateKind::Retrying];
                (
                    self.find_open_items(ledger, &jobs, &kinds)?,
                    "failed or retrying",
                )
            }
            RetryAction::Dismiss => (self.find_dismissible_items(ledger, &jobs)?, "failed"),
            RetryAction::Rerun { since } => (self.find_done_items(ledger, &jobs, since)?, "done"),
        };
        items.sort_by_key(|selected| selected.item.seq);
        self.remove_superseded_items(ledger, &jobs, &mut items)?;
        if let Some(name) = self.find_unmatched_name(&items) {
            let title = escape_for_display(name);
            match find_latest_state(ledger, &jobs, name)? {
                Some(state) => bail!("'{title}' {}", self.describe_mismatch(&state)),
                None => bail!("no {states} item is called '{title}'; see `poll items`"),
            }
        }
        if self.action != RetryAction::Dismiss {
            self.remove_unconfigured_items(&mut items)?;
        }
        self.check_ambiguous_names(&items)?;
        match self.action {
            RetryAction::Rerun { .. } => self.select_reruns(ledger, &jobs, items),
            _ => Ok(RetrySelection {
                items,
                missing_count: 0,
            }),
        }
    }

    fn match_item(&self, names: &ItemNames, job: &StoredJob, item: Item) -> Option<SelectedItem> {
        let name_indexes = names.match_item(&item);
        (self.item_names.is_empty() || !name_indexes.is_empty()).then(|| SelectedItem {
            job_name: job.name.clone(),
            item,
            job: job.id,
            is_job_configured: job.is_configured,
            name_indexes,
        })
    }

    fn find_open_items(
        &self,
        ledger: &Ledger,
        jobs: &HashMap<JobId, &StoredJob>,
        kinds: &[StateKind],
    ) -> Result<Vec<SelectedItem>> {
        let (names, mut items) = (ItemNames::new(self.item_names), Vec::new());
        for job in jobs.values() {
            for &kind in kinds {
                ledger.visit_items(job.id, kind, |item| {
                    items.extend(self.match_item(&names, job, item));
                })?;
            }
        }
        Ok(items)
    }

    fn find_dismissible_items(
        &self,
        ledger: &Ledger,
        jobs: &HashMap<JobId, &StoredJob>,
    ) -> Result<Vec<SelectedItem>> {
        let mut removed_jobs = jobs.clone();
        removed_jobs.retain(|_, job| !job.is_configured);
        let kinds = [StateKind::Waiting, StateKind::Retrying];
        let mut items = self.find_open_items(ledger, &removed_jobs, &kinds)?;
        // A poller puts a claimed file back, which closes its item.
        items.retain(|selected| !matches!(selected.item.input, Input::Claimed(_)));
        items.extend(self.find_open_items(ledger, jobs, &[StateKind::Failed])?);
        Ok(items)
    }

    /// Of several items for the same work, such as one and its rerun, selects only the latest, and
    /// none while that is unfinished.
    fn find_done_items(
        &self,
        ledger: &Ledger,
        jobs: &HashMap<JobId, &StoredJob>,
        since: Option<Timestamp>,
    ) -> Result<Vec<SelectedItem>> {
        let (names, mut items) = (ItemNames::new(self.item_names), HashMap::new());
        ledger.visit_all_items(|entry| {
            let Some(job) = jobs.get(&entry.job) else {
                return Ok(());
            };
            if entry.item.state == ItemState::Done {
                if since.is_none_or(|since| entry.changed_at >= since)
                    && let Some(selected) = self.match_item(&names, job, entry.item)
                {
                    items.insert(get_work_key(ledger, job.id, &selected.item)?, selected);
                }
            } else if !entry.item.state.is_closed() && !items.is_empty() {
                items.remove(&get_work_key(ledger, job.id, &entry.item)?);
            }
            Ok(())
        })?;
        Ok(items.into_values().collect())
    }

    /// Removes the outdated versions of `--version-key` objects that would run after the current
    /// one. A rerun keeps those that are named by id, and with only `since` runs all in order.
    fn remove_superseded_items(
        &self,
        ledger: &Ledger,
        jobs: &HashMap<JobId, &StoredJob>,
        items: &mut Vec<SelectedItem>,
    ) -> Result<()> {
        let may_be_removed = |item: &Item| match self.action {
            RetryAction::Retry => item.state == ItemState::Failed,
            RetryAction::Dismiss => false,
            RetryAction::Rerun { .. } => {
                !self.item_names.is_empty() && !self.item_names.iter().any(|name| *name == *item.id)
            }
        };
        let mut superseded_seqs = BTreeSet::new();
        for stored in jobs.values().filter(|job| job.spec.version_key.is_some()) {
            let job = Job::from_stored_spec(stored.spec.clone(), &stored.base_directory)?;
            let SourceConfig::Lines(config) = &job.source else {
                continue;
            };
            for SelectedItem { job, item, .. } in items.iter() {
                if *job == stored.id
                    && may_be_removed(item)
                    && config.is_superseded(ledger, *job, item.seq)?
                {
                    superseded_seqs.insert(item.seq);
                }
            }
        }
        items.retain(|selected| !superseded_seqs.contains(&selected.item.seq));
        Ok(())
    }

    /// Says why the action does not apply to an item in `state`.
    fn describe_mismatch(&self, state: &ItemState) -> &'static str {
        match (state, self.action) {
            (ItemState::Done, RetryAction::Rerun { .. }) => "was done before the time of --since",
            (ItemState::Done, _) => "is done; `poll retry --done` runs it again",
            (ItemState::Failed, RetryAction::Retry) => "has been superseded by a newer version",
            (ItemState::Failed, _) => "has failed; `poll retry` without --done runs it again",
            (ItemState::Waiting | ItemState::Retrying { .. }, _) => {
                "is already queued; see `poll items`"
            }
            (ItemState::Running { .. } | ItemState::Succeeded { .. } | ItemState::Failing, _) => {
                "is still in progress; see `poll items`"
            }
            (ItemState::Dismissed | ItemState::Skipped, _) => {
                "was dismissed or skipped; see `poll items`"
            }
        }
    }

    /// Returns the first name that matches none of `items`.
    fn find_unmatched_name(&self, items: &[SelectedItem]) -> Option<&OsString> {
        let mut is_matched = vec![false; self.item_names.len()];
        for &index in items.iter().flat_map(|selected| &selected.name_indexes) {
            is_matched[index] = true;
        }
        let index = is_matched.iter().position(|is_matched| !is_matched)?;
        Some(&self.item_names[index])
    }

    /// Removes the items that no job would run. Fails if a name, or the request, then has none.
    fn remove_unconfigured_items(&self, items: &mut Vec<SelectedItem>) -> Result<()> {
        let removed: Vec<_> = items
            .extract_if(.., |item| !item.is_job_configured)
            .collect();
        let mut is_runnable = vec![false; self.item_names.len()];
        for &index in items.iter().flat_map(|selected| &selected.name_indexes) {
            is_runnable[index] = true;
        }
        let is_needed = |selected: &&SelectedItem| {
            items.is_empty()
                || selected
                    .name_indexes
                    .iter()
                    .any(|&index| !is_runnable[index])
        };
        if let Some(selected) = removed.iter().find(is_needed) {
            bail!(
                "'{}' belongs to job '{}', which is no longer configured with that source; start \
                 that job again{}",
                selected.item.format_title(),
                selected.job_name,
                match (&selected.item.state, &selected.item.input) {
                    (ItemState::Done, _) | (ItemState::Retrying { .. }, Input::Claimed(_)) => "",
                    _ => ", or use --dismiss",
                }
            );
        }
        Ok(())
    }

    fn check_ambiguous_names(&self, items: &[SelectedItem]) -> Result<()> {
        if !self.job_names.is_empty() {
            return Ok(());
        }
        let mut jobs_by_name = vec![BTreeSet::new(); self.item_names.len()];
        for selected in items {
            for &index in &selected.name_indexes {
                jobs_by_name[index].insert(selected.job_name.as_str());
            }
        }
        for (name, jobs) in self.item_names.iter().zip(jobs_by_name) {
            ensure!(
                jobs.len() <= 1,
                "'{}' matches items of several jobs ({}); select one with --job",
                escape_for_display(name),
                Vec::from_iter(jobs).join(", ")
            );
        }
        Ok(())
    }

    /// Keeps the latest of `items` for each name and job, and of those the ones that have an input.
    fn select_reruns(
        &self,
        ledger: &Ledger,
        jobs: &HashMap<JobId, &StoredJob>,
        mut items: Vec<SelectedItem>,
    ) -> Result<RetrySelection> {
        let mut latest_seqs = HashMap::new();
        for selected in &items {
            for &index in &selected.name_indexes {
                latest_seqs.insert((selected.job, index), selected.item.seq);
            }
        }
        if !self.item_names.is_empty() {
            let seqs: BTreeSet<_> = latest_seqs.into_values().collect();
            items.retain(|selected| seqs.contains(&selected.item.seq));
        }
        let partition_items = move || -> (Vec<_>, Vec<_>) {
            items
                .into_iter()
                .partition(|selected| has_input(&selected.item))
        };
        let (items, missing) = run_task(partition_items)?
            .context("the directory of the done files does not respond; check its mount")?;
        if let Some(selected) = missing.iter().find(|item| !item.name_indexes.is_empty()) {
            // A rerun in progress has moved the file out of the done directory.
            if let Some(state) = find_latest_state(ledger, jobs, &selected.item.name)?
                && !state.is_closed()
            {
                let title = selected.item.format_title();
                bail!("'{title}' {}", self.describe_mismatch(&state));
            }
            bail!(
                "'{}' cannot run again: {}",
                selected.item.format_title(),
                match selected.item.get_path() {
                    Some(path) => format!("{} no longer exists", escape_for_display(path)),
                    None => "its file was deleted when it was done".to_owned(),
                }
            );
        }
        Ok(RetrySelection {
            items,
            missing_count: missing.len(),
        })
    }
}

/// Returns the state of the latest item of `jobs` that `name` matches.
fn find_latest_state(
    ledger: &Ledger,
    jobs: &HashMap<JobId, &StoredJob>,
    name: &OsString,
) -> Result<Option<ItemState>> {
    let (names, mut state) = (ItemNames::new(std::slice::from_ref(name)), None);
    ledger.visit_all_items(|entry| {
        if jobs.contains_key(&entry.job) && !names.match_item(&entry.item).is_empty() {
            state = Some(entry.item.state);
        }
        Ok(())
    })?;
    Ok(state)
}

fn get_work_key(ledger: &Ledger, job: JobId, item: &Item) -> Result<WorkKey> {
    let payload = match item.input {
        Input::Inline { has_payload: true } => ledger.get_payload(item.seq)?,
        _ => None,
    };
    Ok(WorkKey {
        job,
        argument: item.get_argument().to_owned(),
        event: <&str>::from(item.event),
        // A later file at the same path has replaced the earlier one, whichever scan found it.
        scheduled_at: match item.event {
            ItemEvent::Tick => item.scheduled_at,
            _ => None,
        },
        payload_fingerprint: payload.map(|json| compute_fingerprint(&[json.as_bytes()])),
    })
}

/// Returns false if the file or directory of `item` is known not to exist.
fn has_input(item: &Item) -> bool {
    match (&item.input, item.get_path()) {
        (Input::Inline { .. }, _) => true,
        (_, None) => false,
        (_, Some(path)) => {
            !matches!(path.symlink_metadata(), Err(error) if error.kind() == ErrorKind::NotFound)
        }
    }
}
