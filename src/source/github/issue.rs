//! Reads one issue, and stages its events together with its state.

use super::api_types::{Issue, IssueEvent};
use super::events::{Event, EventBuilder};
use super::state::{IssuePhase, IssueSnapshot, SeenPosts, StateKey};
use super::thread::{self, Post, Thread};
use super::{MAX_REPLICATION_LAG, RepoScan};
use crate::model::ItemEvent;
use anyhow::Result;

/// Staged items are committed once there are this many, to bound memory.
const MAX_STAGED_ITEMS: usize = 256;

impl RepoScan<'_, '_> {
    /// Requests a known issue by its number, when the listing does not establish its state.
    pub(super) fn refresh_issue(&mut self, number: u64, snapshot: IssueSnapshot) -> Result<()> {
        let path = format!("issues/{number}");
        let response = self.client.get_resource(&path, snapshot.etag.as_deref())?;
        let issue = match response.status {
            304 => return Ok(()),
            404 | 410 => None,
            _ => Some(response.parse_json::<Issue>()?),
        };
        let is_open_phase = snapshot.phase == IssuePhase::Open;
        // After a transfer, `gh` follows the redirect to another issue.
        let issue = issue.filter(|issue| (issue.id, issue.number) == (snapshot.id, number));
        let closure = match issue {
            Some(issue) if issue.updated_at < snapshot.updated_at => return Ok(()),
            Some(issue) if issue.has_label(&self.config.label) => {
                return self.read_issue(&issue, Some(snapshot));
            }
            Some(issue) if is_open_phase && !issue.is_open() => {
                let builder = EventBuilder {
                    config: self.config,
                    repo: self.client.repo,
                    issue: &issue,
                };
                Some(builder.build_closed_event()?)
            }
            None if is_open_phase && response.status != 404 => Some(Event::create_skipped(
                ItemEvent::Closed,
                "it was deleted or transferred, which is not a closure",
            )),
            // The label was removed, or access was lost. Each full listing requests it again.
            _ => None,
        };
        let snapshot = IssueSnapshot {
            phase: if closure.is_some() {
                IssuePhase::Closed
            } else {
                snapshot.phase
            },
            is_listed: false,
            // A count of 0 makes the next read request the whole thread.
            comment_count: 0,
            review_etags: Vec::new(),
            etag: response.get_etag(),
            ..snapshot
        };
        self.stage_issue(number, snapshot, Vec::from_iter(closure))
    }

    /// Reads the thread of a labelled issue, and stages its events.
    pub(super) fn read_issue(
        &mut self,
        issue: &Issue,
        previous: Option<IssueSnapshot>,
    ) -> Result<()> {
        let builder = EventBuilder {
            config: self.config,
            repo: self.client.repo,
            issue,
        };
        let posts_key = StateKey::for_seen_posts(self.client.repo, issue.number);
        let forwarded = previous
            .as_ref()
            .filter(|snapshot| builder.forwards_posts(snapshot.phase));
        let mut seen_posts = match forwarded {
            Some(_) => posts_key
                .get_value(self.client.transaction)?
                .unwrap_or_default(),
            None => SeenPosts::default(),
        };
        let Thread {
            mut posts,
            review_etags,
        } = self.read_thread(issue, forwarded, &seen_posts)?;
        // Unauthorized posts are marked as seen too, so that authorizing a user replays nothing.
        posts.retain(|post| seen_posts.keys.insert(post.get_key()));
        let posts = builder.filter_authorized_posts(posts);
        let (phase, mut events) = match forwarded {
            Some(snapshot) => {
                self.forward_posts(&builder, snapshot.phase, &posts, &mut seen_posts)?
            }
            None => self.admit_issue(&builder, previous.as_ref(), &posts)?,
        };
        if previous.is_none()
            && self
                .skips_until
                .is_some_and(|time| issue.updated_at <= time)
        {
            events.clear();
        }
        posts_key.put_value(self.client.transaction, &seen_posts)?;
        let snapshot = IssueSnapshot {
            id: issue.id,
            phase,
            is_listed: issue.is_open(),
            updated_at: issue.updated_at,
            comment_count: issue.comment_count,
            read_at: self.server_time,
            review_etags,
            etag: None,
        };
        self.stage_issue(issue.number, snapshot, events)
    }

    /// Returns the next phase, with an event for each of `posts` and for a closure.
    fn forward_posts(
        &mut self,
        builder: &EventBuilder,
        phase: IssuePhase,
        posts: &[Post],
        seen_posts: &mut SeenPosts,
    ) -> Result<(IssuePhase, Vec<Event>)> {
        let mut events = Vec::new();
        for post in posts {
            let identity = match &self.own_identity {
                Some(identity) => identity,
                None => self.own_identity.insert(self.client.get_identity()?),
            };
            events.push(builder.build_comment_event(post, identity, seen_posts)?);
        }
        if builder.issue.is_open() {
            return Ok((IssuePhase::Open, events));
        }
        if phase == IssuePhase::Open {
            events.push(builder.build_closed_event()?);
        }
        Ok((IssuePhase::Closed, events))
    }

    /// Returns the next phase of an issue whose posts are not forwarded, with its `new` event if
    /// it is authorized. `thread` holds all of its authorized posts.
    fn admit_issue(
        &mut self,
        builder: &EventBuilder,
        previous: Option<&IssueSnapshot>,
        thread: &[Post],
    ) -> Result<(IssuePhase, Vec<Event>)> {
        let issue = builder.issue;
        let was_closed = previous.is_some_and(|snapshot| snapshot.phase == IssuePhase::Closed);
        let mut is_reopened = was_closed;
        let is_authorized = match thread.last() {
            _ if !issue.is_open() => false,
            _ if builder.is_author_authorized() => true,
            None => false,
            // An author can close and reopen an issue without any permission.
            Some(last_post) => {
                let history = self.list_issue_events(issue.number)?;
                let reopened_at = builder.find_unauthorized_reopen(&history, was_closed);
                is_reopened |= reopened_at.is_some();
                reopened_at.is_none_or(|time| last_post.created_at >= time)
            }
        };
        if is_authorized {
            return Ok((IssuePhase::Open, vec![builder.build_new_event(thread)?]));
        }
        let mut events = Vec::new();
        if previous.is_none_or(|snapshot| was_closed && !snapshot.is_listed) {
            events.push(builder.build_unauthorized_notice(is_reopened));
        }
        let phase = if was_closed {
            IssuePhase::Closed
        } else {
            IssuePhase::Unauthorized
        };
        Ok((phase, events))
    }

    /// Returns the issue's history, which is empty if the server has none for it.
    fn list_issue_events(&mut self, number: u64) -> Result<Vec<IssueEvent>> {
        let path = format!("issues/{number}/events");
        let first_page = self.client.get_first_page(&path, "")?;
        if first_page.status == 404 {
            return Ok(Vec::new());
        }
        self.client.collect_pages(&path, first_page)
    }

    /// With a `snapshot`, reads only the recent comments, unless their count shows a gap.
    fn read_thread(
        &mut self,
        issue: &Issue,
        snapshot: Option<&IssueSnapshot>,
        seen_posts: &SeenPosts,
    ) -> Result<Thread> {
        let since =
            snapshot.and_then(|snapshot| snapshot.read_at.checked_sub(MAX_REPLICATION_LAG).ok());
        let mut comments = thread::list_comments(&mut self.client, issue, since)?;
        let is_unseen = |post: &&Post| !seen_posts.keys.contains(&post.get_key());
        let unseen_count = comments.iter().filter(is_unseen).count();
        if let Some(snapshot) = snapshot
            && snapshot.comment_count.saturating_add(unseen_count) < issue.comment_count
        {
            comments = thread::list_comments(&mut self.client, issue, None)?;
        }
        thread::merge_reviews(&mut self.client, issue, comments)
    }

    fn stage_issue(
        &mut self,
        number: u64,
        snapshot: IssueSnapshot,
        events: Vec<Event>,
    ) -> Result<()> {
        let (repo, transaction) = (self.client.repo, &mut *self.client.transaction);
        for event in events {
            event.add_to_transaction(transaction, repo, number);
        }
        StateKey::for_snapshot(repo, number).put_value(transaction, &snapshot)?;
        self.snapshots.insert(number, snapshot);
        if transaction.changes.items.len() >= MAX_STAGED_ITEMS {
            transaction.commit()?;
        }
        Ok(())
    }
}
