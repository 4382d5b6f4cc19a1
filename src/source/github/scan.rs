//! One scan of one repository: finds the issues that must be read, with the fewest requests.
//!
//! The listing is only a hint of what has changed. An issue that it does not account for is
//! requested by number, and only an issue's own `state` establishes that it is closed.

use super::api_types::Issue;
use super::client::{Client, PAGE_SIZE};
use super::state::{self, Cursor, IssuePhase, IssueSnapshot, StateKey};
use super::{MAX_REPLICATION_LAG, RepoScan, thread};
use crate::config::github::{GitHubConfig, Repo};
use crate::model::Failure;
use crate::source::ScanTransaction;
use crate::util::clock;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

const FULL_LISTING_INTERVAL: SignedDuration = SignedDuration::from_mins(30);
/// This many unreadable issues suggest an outage, so the scan is aborted. The next one resumes
/// after the last of them.
const MAX_ISSUE_ERRORS: usize = 3;

struct Listing {
    /// By number.
    issues: BTreeMap<u64, Issue>,
    /// It is expected to contain every open issue.
    is_full: bool,
    /// The label or the authorized users have changed.
    has_new_filter: bool,
}

impl Listing {
    /// Returns true if the entry `issue` shows that the thread must be read again.
    fn shows_change(&self, snapshot: &IssueSnapshot, issue: &Issue) -> bool {
        let differs = (issue.updated_at, issue.comment_count, issue.is_open())
            != (
                snapshot.updated_at,
                snapshot.comment_count,
                snapshot.is_listed,
            );
        let may_be_authorized =
            self.has_new_filter && issue.is_open() && snapshot.phase != IssuePhase::Open;
        // A response from a lagging replica must not reopen an issue.
        issue.updated_at >= snapshot.updated_at && (differs || may_be_authorized)
    }
}

/// Stages the events of `repo` in `transaction`. After an error, what is staged remains valid.
pub fn scan_repo(
    config: &GitHubConfig,
    repo: &Repo,
    transaction: &mut ScanTransaction,
) -> Result<()> {
    let cursor_key = StateKey::for_cursor(repo);
    let old_cursor = cursor_key.get_value(transaction)?;
    let skips_until = match old_cursor {
        None if transaction.skips_existing => {
            cursor_key.put_value(transaction, &Cursor::Skipping(clock::now()))?;
            Some(Timestamp::MAX)
        }
        Some(Cursor::Skipping(time)) => Some(time),
        _ => None,
    };
    let mut scan = RepoScan {
        config,
        snapshots: state::load_snapshots(repo, transaction)?,
        client: Client { repo, transaction },
        server_time: clock::now(),
        skips_until,
        own_identity: None,
    };
    let (listing, new_cursor) = scan.list_changed_issues(old_cursor.clone())?;
    let result = scan.visit_issues(listing);
    let listed_count = scan
        .snapshots
        .values()
        .filter(|snapshot| snapshot.is_listed)
        .count();
    transaction.items_seen += listed_count as u64;
    result?;
    if old_cursor.as_ref() != Some(&new_cursor) {
        cursor_key.put_value(transaction, &new_cursor)?;
    }
    Ok(())
}

impl RepoScan<'_, '_> {
    /// Returns the issues changed since `cursor`, and the cursor to store once they are read.
    fn list_changed_issues(&mut self, cursor: Option<Cursor>) -> Result<(Listing, Cursor)> {
        let filter_key = format!(
            "{},{}",
            self.config.label,
            self.config.authorized_users.join(",")
        );
        let (mut etag, mut listed_at, fully_listed_at) = match cursor {
            Some(Cursor::Read {
                filter_key: old_key,
                etag,
                listed_at,
                fully_listed_at,
            }) if old_key == filter_key => (etag, Some(listed_at), Some(fully_listed_at)),
            _ => (None, None, None),
        };
        let has_new_filter = listed_at.is_none();
        let label_filter = format!(
            "&labels={}",
            utf8_percent_encode(&self.config.label, NON_ALPHANUMERIC)
        );
        // There is no `since` parameter, because an ETag is valid only for an identical URL.
        let path = format!(
            "issues?per_page={PAGE_SIZE}{label_filter}&state=all&sort=updated&direction=desc"
        );
        let first_page = self.client.get_resource(&path, etag.as_deref())?;
        self.server_time = first_page.get_server_time();
        let fully_listed_at = fully_listed_at
            .filter(|time| self.server_time.duration_since(*time).abs() < FULL_LISTING_INTERVAL);
        let mut issues = Vec::<Issue>::new();
        let mut has_read_all_pages = false;
        if !first_page.is_not_modified() {
            etag = first_page.get_etag();
            let watermark = listed_at.replace(self.server_time);
            has_read_all_pages = self.client.visit_pages("issues", first_page, |page| {
                issues.extend(page);
                match (watermark, issues.last()) {
                    (Some(time), Some(oldest))
                        if time.duration_since(oldest.updated_at) <= MAX_REPLICATION_LAG =>
                    {
                        ControlFlow::Continue(())
                    }
                    _ => ControlFlow::Break(()),
                }
            })?;
        }
        if fully_listed_at.is_none() && !has_read_all_pages {
            // Edits do not change this order, so no issue can move to a page that is already read.
            let filter = format!("{label_filter}&state=open&sort=created&direction=asc");
            issues.extend(self.client.list_entries("issues", &filter)?);
        }
        // Of two entries for one issue, the map keeps the later one.
        issues.sort_by_key(|issue| issue.updated_at);
        let listing = Listing {
            issues: issues
                .into_iter()
                .map(|issue| (issue.number, issue))
                .collect(),
            is_full: fully_listed_at.is_none(),
            has_new_filter,
        };
        let cursor = Cursor::Read {
            filter_key,
            etag,
            listed_at: listed_at.unwrap_or(self.server_time),
            fully_listed_at: fully_listed_at.unwrap_or(self.server_time),
        };
        Ok((listing, cursor))
    }

    /// Visits each listed or known issue. Fails if any of them could not be read.
    fn visit_issues(&mut self, mut listing: Listing) -> Result<()> {
        let numbers: BTreeSet<_> = listing
            .issues
            .keys()
            .chain(self.snapshots.keys())
            .copied()
            .collect();
        let mut numbers = Vec::from_iter(numbers);
        let abort_key = StateKey::for_aborted_scan(self.client.repo);
        if let Some(aborted_at) = abort_key.get_value(self.client.transaction)? {
            let resume_index = numbers.partition_point(|&number| number <= aborted_at);
            numbers.rotate_left(resume_index);
            abort_key.delete_value(self.client.transaction);
        }
        let mut summaries = Vec::new();
        let mut detail = None;
        for number in numbers {
            if let Err(error) = self.visit_issue(number, listing.issues.remove(&number), &listing) {
                let failure = Failure::from(error);
                summaries.push(format!("#{number}: {}", failure.summary));
                detail = detail.or(failure.detail);
            }
            if summaries.len() == MAX_ISSUE_ERRORS {
                abort_key.put_value(self.client.transaction, &number)?;
                break;
            }
        }
        if summaries.is_empty() {
            return Ok(());
        }
        let summary = summaries.join("; ");
        Err(Failure { summary, detail }.into())
    }

    fn visit_issue(&mut self, number: u64, entry: Option<Issue>, listing: &Listing) -> Result<()> {
        // A repository that was deleted and recreated reuses its issue numbers.
        let snapshot = self
            .snapshots
            .get(&number)
            .filter(|snapshot| entry.as_ref().is_none_or(|issue| issue.id == snapshot.id));
        match (snapshot.cloned(), entry) {
            (None, Some(issue)) if issue.is_open() => self.read_issue(&issue, None),
            (None, _) => Ok(()),
            (Some(snapshot), Some(issue)) if listing.shows_change(&snapshot, &issue) => {
                self.read_issue(&issue, Some(snapshot))
            }
            (Some(snapshot), entry) => {
                let is_missing = listing.is_full
                    && entry.is_none()
                    && (snapshot.is_listed || snapshot.phase == IssuePhase::Open);
                let needs_refresh = is_missing
                    || self.needs_second_read(&snapshot)
                    || snapshot.is_listed
                        && thread::have_reviews_changed(
                            &mut self.client,
                            number,
                            &snapshot.review_etags,
                        )?;
                if !needs_refresh {
                    return Ok(());
                }
                self.refresh_issue(number, snapshot)
            }
        }
    }

    /// Returns true if the thread was read within the replication lag of its last change, and that
    /// lag has passed.
    fn needs_second_read(&self, snapshot: &IssueSnapshot) -> bool {
        let is_replicated =
            |time: Timestamp| time.duration_since(snapshot.updated_at) >= MAX_REPLICATION_LAG;
        (snapshot.comment_count > 0 || !snapshot.review_etags.is_empty())
            && !is_replicated(snapshot.read_at)
            && is_replicated(self.server_time)
    }
}
