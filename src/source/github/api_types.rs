//! The fields of GitHub's responses that the source uses.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct User {
    pub login: String,
}

#[derive(Deserialize)]
pub struct ApiError {
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IssueState {
    Open,
    Closed,
}

/// An issue or a pull request.
#[derive(Deserialize)]
pub struct Issue {
    pub id: u64,
    pub number: u64,
    pub state: IssueState,
    pub state_reason: Option<String>,
    pub title: String,
    pub body: Option<String>,
    /// `None` for a deleted account.
    pub user: Option<User>,
    pub labels: Vec<Label>,
    /// Excludes reviews and inline comments.
    #[serde(rename = "comments")]
    pub comment_count: usize,
    pub updated_at: Timestamp,
    pub html_url: String,
    pub pull_request: Option<PullRequest>,
}

impl Issue {
    pub fn is_open(&self) -> bool {
        self.state == IssueState::Open
    }

    /// Ignores case, as GitHub does.
    pub fn has_label(&self, label: &str) -> bool {
        self.labels
            .iter()
            .any(|(Label::Name(name) | Label::Object { name })| {
                name.to_lowercase() == label.to_lowercase()
            })
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Label {
    Name(String),
    Object {
        #[serde(default)]
        name: String,
    },
}

#[derive(Deserialize)]
pub struct PullRequest {
    pub merged_at: Option<Timestamp>,
}

/// A comment in the conversation, or an inline comment of a review.
#[derive(Deserialize)]
pub struct Comment {
    pub id: u64,
    pub user: Option<User>,
    pub body: Option<String>,
    pub created_at: Timestamp,
    pub html_url: String,
    pub pull_request_review_id: Option<u64>,
    pub path: Option<String>,
    pub line: Option<u64>,
}

#[derive(Deserialize)]
pub struct Review {
    pub id: u64,
    pub user: Option<User>,
    pub body: Option<String>,
    pub state: String,
    /// Absent for a draft.
    pub submitted_at: Option<Timestamp>,
    pub html_url: String,
}

/// An entry of `issues/N/events`.
#[derive(Deserialize)]
pub struct IssueEvent {
    #[serde(rename = "event")]
    pub kind: IssueEventKind,
    pub actor: Option<User>,
    pub created_at: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IssueEventKind {
    Closed,
    Reopened,
    #[serde(other)]
    Other,
}
