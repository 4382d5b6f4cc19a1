//! Converts one issue's thread to events: authorization, the loop guard and the payload.
//! Does no I/O.

use super::api_types::{Issue, IssueEvent, IssueEventKind, IssueState};
use super::client::Identity;
use super::state::{IssuePhase, SeenPosts};
use super::thread::Post;
use crate::config::github::{GitHubConfig, Repo};
use crate::model::{Failure, ItemEvent, ItemState};
use crate::source::ScanTransaction;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

/// A post that contains this is the command's own, and is never forwarded.
const MARKER: &str = "<!-- poll -->";
const MAX_OWN_POSTS_PER_HOUR: usize = 10;

/// The command's stdin.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Payload<'a> {
    event: ItemEvent,
    host: &'a str,
    repo: &'a str,
    number: u64,
    url: &'a str,
    pull_request: bool,
    state: IssueState,
    state_reason: Option<&'a str>,
    merged: bool,
    author: Option<&'a str>,
    title: Option<&'a str>,
    body: Option<&'a str>,
    #[serde(flatten)]
    posts: Option<PayloadPosts<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum PayloadPosts<'a> {
    Thread(&'a [Post]),
    Comment(&'a Post),
}

/// An item that is not yet part of the scan's transaction.
pub struct Event {
    kind: ItemEvent,
    payload: Option<String>,
    state: ItemState,
    reason: Option<Failure>,
}

impl Event {
    /// Creates an item that is shown with `reason`, and never runs.
    pub fn create_skipped(kind: ItemEvent, reason: impl Into<String>) -> Self {
        Self {
            kind,
            payload: None,
            state: ItemState::Skipped,
            reason: Some(Failure::new(reason)),
        }
    }

    /// Adds the item. The items of one issue run in order, one at a time.
    pub fn add_to_transaction(self, transaction: &mut ScanTransaction, repo: &Repo, number: u64) {
        let item = transaction.add_item(format!("{}#{number}", repo.name), self.kind, self.payload);
        item.ordering_key = Some(format!("{}#{number}", repo.get_key()));
        item.state = self.state;
        item.reason = self.reason;
    }
}

pub struct EventBuilder<'a> {
    pub config: &'a GitHubConfig,
    pub repo: &'a Repo,
    pub issue: &'a Issue,
}

impl EventBuilder<'_> {
    fn get_author(&self) -> Option<&str> {
        self.issue.user.as_ref().map(|user| user.login.as_str())
    }

    fn is_authorized(&self, login: Option<&str>) -> bool {
        login.is_some_and(|login| self.config.is_authorized(login))
    }

    pub fn is_author_authorized(&self) -> bool {
        self.is_authorized(self.get_author())
    }

    /// Returns true if, in `phase`, each post is an event instead of a part of a `new` event.
    pub fn forwards_posts(&self, phase: IssuePhase) -> bool {
        phase == IssuePhase::Open || phase == IssuePhase::Closed && !self.issue.is_open()
    }

    /// Returns the posts that the command may see.
    pub fn filter_authorized_posts(&self, mut posts: Vec<Post>) -> Vec<Post> {
        posts.retain(|post| {
            self.is_authorized(post.author.as_deref()) && !post.body.contains(MARKER)
        });
        if !self.is_author_authorized() {
            // The file names are the author's text too.
            for post in &mut posts {
                post.path = None;
            }
        }
        posts
    }

    /// Returns when the open issue was last reopened, unless an authorized user did it. Only posts
    /// from that time authorize it again. `was_closed` tells whether a scan has seen it closed.
    pub fn find_unauthorized_reopen(
        &self,
        history: &[IssueEvent],
        was_closed: bool,
    ) -> Option<Timestamp> {
        let state_changes = history
            .iter()
            .filter(|event| event.kind != IssueEventKind::Other);
        match state_changes.max_by_key(|event| event.created_at) {
            Some(event) if event.kind == IssueEventKind::Reopened => {
                let actor = event.actor.as_ref().map(|user| user.login.as_str());
                (!self.is_authorized(actor)).then_some(event.created_at)
            }
            None if !was_closed => None,
            // The history lags behind the issue, so the actor is unknown.
            _ => Some(self.issue.updated_at),
        }
    }

    pub fn build_new_event(&self, thread: &[Post]) -> Result<Event> {
        self.build_event(ItemEvent::New, Some(PayloadPosts::Thread(thread)))
    }

    pub fn build_closed_event(&self) -> Result<Event> {
        self.build_event(ItemEvent::Closed, None)
    }

    /// Returns the skipped item that tells the operator why the issue has no `new` event.
    pub fn build_unauthorized_notice(&self, is_reopened: bool) -> Event {
        let cause = if is_reopened {
            "reopened by a user".to_owned()
        } else {
            format!(
                "opened by {},",
                self.get_author().unwrap_or("a deleted account")
            )
        };
        let reason =
            format!("{cause} who is not authorized; an authorized comment makes it a new item");
        Event::create_skipped(ItemEvent::New, reason)
    }

    /// Returns the event for `post`. It fails without a run if the loop guard rejects it.
    pub fn build_comment_event(
        &self,
        post: &Post,
        identity: &Identity,
        seen_posts: &mut SeenPosts,
    ) -> Result<Event> {
        let mut event = self.build_event(ItemEvent::Comment, Some(PayloadPosts::Comment(post)))?;
        let author = post.author.as_deref().unwrap_or_default();
        if identity.matches_login(author) && count_own_post(post, seen_posts) {
            event.state = ItemState::Failing;
            event.reason = Some(Failure::new(format!(
                "more than {MAX_OWN_POSTS_PER_HOUR} posts in an hour by gh's own login ({author}) indicate a loop; \
                 put {MARKER} in the command's replies, or use `poll retry` if a person wrote this"
            )));
        }
        Ok(event)
    }

    fn build_event(&self, kind: ItemEvent, posts: Option<PayloadPosts>) -> Result<Event> {
        let issue = self.issue;
        let includes_text = self.is_author_authorized();
        let payload = Payload {
            event: kind,
            host: &self.repo.host,
            repo: &self.repo.name,
            number: issue.number,
            url: &issue.html_url,
            pull_request: issue.pull_request.is_some(),
            state: issue.state,
            state_reason: issue.state_reason.as_deref(),
            merged: issue
                .pull_request
                .as_ref()
                .is_some_and(|pull| pull.merged_at.is_some()),
            author: self.get_author(),
            title: includes_text.then_some(&issue.title),
            body: includes_text.then(|| issue.body.as_deref().unwrap_or_default()),
            posts,
        };
        Ok(Event {
            kind,
            payload: Some(serde_json::to_string(&payload)?),
            state: ItemState::Waiting,
            reason: None,
        })
    }
}

/// Counts `post` for the loop guard, and returns true if it exceeds the limit. A review and its
/// inline comments count once, and share the result.
fn count_own_post(post: &Post, seen_posts: &mut SeenPosts) -> bool {
    if let Some(&exceeds_limit) = post
        .review_id
        .and_then(|id| seen_posts.own_reviews.get(&id))
    {
        return exceeds_limit;
    }
    let times = &mut seen_posts.own_post_times;
    times.retain(|time| post.created_at.duration_since(*time) < SignedDuration::from_hours(1));
    times.push(post.created_at);
    let exceeds_limit = times.len() > MAX_OWN_POSTS_PER_HOUR;
    if let Some(review_id) = post.review_id {
        seen_posts.own_reviews.insert(review_id, exceeds_limit);
    }
    exceeds_limit
}
