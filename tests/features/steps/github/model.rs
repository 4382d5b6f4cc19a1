//! The data of the mock server, and its JSON form in GitHub's REST API.

use std::collections::{BTreeMap, HashMap};
use std::mem::{Discriminant, discriminant};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

pub const LABEL: &str = "needs agent: {repo} & co";
pub const OWN_LOGIN: &str = "robot";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum IssueState {
    #[default]
    Open,
    Closed,
    Merged,
    Deleted,
    Transferred,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PostKind {
    Comment,
    Review(&'static str),
    /// In the review with this id.
    Inline(u64),
}

#[derive(Clone)]
pub struct Post {
    pub kind: PostKind,
    pub id: u64,
    pub author: Option<String>,
    pub body: String,
    pub created_at: Timestamp,
    /// Included in the issue's comment count, but not yet in any response.
    pub is_delayed: bool,
}

#[derive(Clone, Default)]
pub struct Issue {
    pub id: u64,
    pub author: Option<String>,
    pub is_pull_request: bool,
    pub is_labelled: bool,
    /// Simulates a listing that is missing the issue.
    pub is_omitted_from_listings: bool,
    pub state: IssueState,
    pub updated_at: Timestamp,
    pub posts: Vec<Post>,
    /// The entries of `issues/N/events`.
    pub history: Vec<Value>,
    /// Includes deleted posts, because ids are not reused.
    pub post_counts: HashMap<Discriminant<PostKind>, u64>,
}

/// By `HOST/OWNER/REPO`, then by number.
pub type Repos = BTreeMap<String, BTreeMap<u64, Issue>>;

pub struct Model {
    /// Advances only with changes to the model, independently of the poller's clock.
    pub now: Timestamp,
    pub repos: Repos,
    last_id: u64,
}

impl Model {
    pub fn new() -> Self {
        let repos = [
            "github.com/acme/app",
            "github.com/acme/lib",
            "git.example/acme/app",
        ];
        Self {
            now: Timestamp::from_second(Timestamp::now().as_second() - 3600)
                .expect("a time near now"),
            repos: repos.map(|name| (name.into(), BTreeMap::new())).into(),
            last_id: 1 << 32,
        }
    }

    pub fn advance_clock(&mut self, seconds: i64) -> Timestamp {
        self.now += SignedDuration::from_secs(seconds);
        self.now
    }

    /// `name` is `#1`, `acme/lib#1` or `git.example/acme/app#1`.
    fn resolve_issue_name(&mut self, name: &str) -> (&mut BTreeMap<u64, Issue>, u64) {
        let (repo, number) = name.split_once('#').expect("an issue's name has a #");
        let repo = match repo.matches('/').count() {
            0 => "github.com/acme/app".into(),
            1 => format!("github.com/{repo}"),
            _ => repo.to_owned(),
        };
        (
            self.repos
                .get_mut(&repo)
                .expect("a repo of the mock server"),
            number.parse().expect("an issue's number"),
        )
    }

    pub fn get_issue(&mut self, name: &str) -> &mut Issue {
        let (issues, number) = self.resolve_issue_name(name);
        issues
            .get_mut(&number)
            .expect("an issue that has been opened")
    }

    /// Advances the clock by one second, sets the issue's `updated_at`, and returns the issue.
    pub fn touch_issue(&mut self, name: &str) -> &mut Issue {
        let now = self.advance_clock(1);
        let issue = self.get_issue(name);
        issue.updated_at = now;
        issue
    }

    pub fn open_issue(&mut self, name: &str, issue: Issue) {
        self.last_id += 1;
        let issue = Issue {
            id: self.last_id,
            updated_at: self.advance_clock(1),
            ..issue
        };
        let (issues, number) = self.resolve_issue_name(name);
        issues.insert(number, issue);
    }

    /// Does not change `updated_at`. Each kind counts its ids from 1, so ids of different kinds collide.
    pub fn add_post(
        &mut self,
        name: &str,
        kind: PostKind,
        author: Option<String>,
        body: &str,
    ) -> u64 {
        let (created_at, issue) = (self.now, self.get_issue(name));
        let count = issue.post_counts.entry(discriminant(&kind)).or_default();
        *count += 1;
        let id = (issue.id << 16) + *count;
        issue.posts.push(Post {
            kind,
            id,
            author,
            body: body.into(),
            created_at,
            is_delayed: false,
        });
        id
    }
}

fn format_user(login: Option<&str>) -> Value {
    login.map_or(
        Value::Null,
        |login| json!({"login": login, "id": 1, "type": "User", "site_admin": false}),
    )
}

impl Issue {
    pub fn get_api_state(&self) -> &'static str {
        if matches!(self.state, IssueState::Closed | IssueState::Merged) {
            "closed"
        } else {
            "open"
        }
    }

    pub fn to_json(&self, repo: &str, number: u64) -> Value {
        let labels = Vec::from_iter(
            self.is_labelled
                .then(|| json!({"id": 1, "name": LABEL, "color": "ededed"})),
        );
        let mut issue = json!({
            "id": self.id, "number": number, "html_url": format!("https://{repo}/issues/{number}"),
            "state": self.get_api_state(), "state_reason": (self.state == IssueState::Closed).then_some("completed"),
            "title": format!("Title {number}"), "body": (!self.is_pull_request).then(|| format!("Body {number}")),
            "user": format_user(self.author.as_deref()), "labels": labels, "locked": false, "updated_at": self.updated_at,
            "comments": self.posts.iter().filter(|post| post.kind == PostKind::Comment).count(),
        });
        if self.is_pull_request {
            issue["pull_request"] =
                json!({"merged_at": (self.state == IssueState::Merged).then_some(self.updated_at)});
        }
        issue
    }
}

impl Post {
    pub fn to_json(&self, repo: &str, number: u64) -> Value {
        let url = format!("https://{repo}/issues/{number}#{}", self.id);
        let mut post = json!({"id": self.id, "user": format_user(self.author.as_deref()), "body": self.body, "html_url": url});
        let extra_fields = match self.kind {
            PostKind::Comment => {
                json!({"created_at": self.created_at, "updated_at": self.created_at})
            }
            PostKind::Review(state @ "PENDING") => json!({"state": state}),
            PostKind::Review(state) => json!({"state": state, "submitted_at": self.created_at}),
            PostKind::Inline(review) => {
                json!({"created_at": self.created_at, "pull_request_review_id": review, "path": "src/main.rs", "line": 7})
            }
        };
        post.as_object_mut()
            .expect("an object")
            .extend(extra_fields.as_object().expect("an object").clone());
        post
    }
}
