//! An issue's comments, reviews and inline comments, as one list in the order of publication.

use super::api_types::{Comment, Issue, Review};
use super::client::{Client, PAGE_SIZE};
use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// Ids are unique only within one kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PostKind {
    Comment,
    Review,
    Inline,
}

/// A post as it appears in the command's payload.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Post {
    kind: PostKind,
    id: u64,
    pub author: Option<String>,
    pub body: String,
    pub created_at: Timestamp,
    url: String,
    review_state: Option<String>,
    pub path: Option<String>,
    line: Option<u64>,
    /// The review that this post is, or that it belongs to.
    #[serde(skip)]
    pub review_id: Option<u64>,
}

impl Post {
    fn from_comment(kind: PostKind, comment: Comment) -> Self {
        Self {
            kind,
            id: comment.id,
            author: comment.user.map(|user| user.login),
            body: comment.body.unwrap_or_default(),
            created_at: comment.created_at,
            url: comment.html_url,
            review_state: None,
            path: comment.path,
            line: comment.line,
            review_id: comment.pull_request_review_id,
        }
    }

    /// Returns `None` for a draft, and for the empty review that GitHub creates around a single
    /// inline comment.
    fn from_review(review: Review) -> Option<Self> {
        let body = review.body.unwrap_or_default();
        if body.is_empty() && review.state == "COMMENTED" {
            return None;
        }
        Some(Self {
            kind: PostKind::Review,
            id: review.id,
            author: review.user.map(|user| user.login),
            body,
            created_at: review.submitted_at?,
            url: review.html_url,
            review_state: Some(review.state.to_lowercase()),
            path: None,
            line: None,
            review_id: Some(review.id),
        })
    }

    pub fn get_key(&self) -> (PostKind, u64) {
        (self.kind, self.id)
    }
}

pub struct Thread {
    pub posts: Vec<Post>,
    /// The ETag of each page of reviews.
    pub review_etags: Vec<Option<String>>,
}

/// Returns the conversation, or with `since` the comments created or edited from that time.
pub fn list_comments(
    client: &mut Client,
    issue: &Issue,
    since: Option<Timestamp>,
) -> Result<Vec<Post>> {
    if issue.comment_count == 0 {
        return Ok(Vec::new());
    }
    let filter = since
        .map(|since| format!("&since={since}"))
        .unwrap_or_default();
    let comments = client.list_entries(&format!("issues/{}/comments", issue.number), &filter)?;
    let convert = |comment| Post::from_comment(PostKind::Comment, comment);
    Ok(comments.into_iter().map(convert).collect())
}

/// Merges the conversation in `posts` with a pull request's reviews and inline comments.
pub fn merge_reviews(client: &mut Client, issue: &Issue, mut posts: Vec<Post>) -> Result<Thread> {
    let mut reviews = Vec::<Review>::new();
    let mut review_etags = Vec::new();
    // Reads up to a page that is not full: a full page keeps its ETag when another is appended.
    while issue.pull_request.is_some() && reviews.len() == review_etags.len() * PAGE_SIZE {
        let path = format_reviews_path(issue.number, review_etags.len());
        let response = client.get_resource(&path, None)?;
        reviews.extend(response.parse_json::<Vec<Review>>()?);
        review_etags.push(response.get_etag());
    }
    let submission_times: HashMap<_, _> = reviews
        .iter()
        .filter_map(|review| Some((review.id, review.submitted_at?)))
        .collect();
    if !submission_times.is_empty() {
        let path = format!("pulls/{}/comments", issue.number);
        for mut comment in client.list_entries::<Comment>(&path, "")? {
            // An inline comment is published when its review is submitted.
            if let Some(review_id) = comment.pull_request_review_id {
                let Some(&submitted_at) = submission_times.get(&review_id) else {
                    continue;
                };
                comment.created_at = submitted_at;
            }
            posts.push(Post::from_comment(PostKind::Inline, comment));
        }
    }
    posts.extend(reviews.into_iter().filter_map(Post::from_review));
    posts.sort_by_key(|post| (post.created_at, post.get_key()));
    posts.dedup_by_key(|post| post.get_key());
    Ok(Thread {
        posts,
        review_etags,
    })
}

/// Returns true if any page of reviews differs from its ETag. A review need not change the pull
/// request's entry in the listing.
pub fn have_reviews_changed(
    client: &mut Client,
    number: u64,
    etags: &[Option<String>],
) -> Result<bool> {
    for (index, etag) in etags.iter().enumerate() {
        let response = client.get_resource(&format_reviews_path(number, index), etag.as_deref())?;
        if !response.is_not_modified() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn format_reviews_path(number: u64, page_index: usize) -> String {
    format!(
        "pulls/{number}/reviews?per_page={PAGE_SIZE}&page={}",
        page_index + 1
    )
}
