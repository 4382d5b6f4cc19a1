//! The state that the ledger keeps between scans. Its keys and JSON names are a stored format.
//! Times are the server's, except in [`RateLimitBackoff`].

use super::thread::PostKind;
use crate::config::github::Repo;
use crate::source::ScanTransaction;
use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;

const CORRUPT_STATE: &str =
    "its state in the ledger is corrupt; give the job a new --name to start a new history";

/// How far a repository has been read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Cursor {
    /// The repository has not responded yet. `--skip-existing` applies as of this time.
    Skipping(Timestamp),
    Read {
        /// The label and the authorized users. A change of either forces a full listing.
        #[serde(rename = "terms")]
        filter_key: String,
        etag: Option<String>,
        listed_at: Timestamp,
        #[serde(rename = "swept_at")]
        fully_listed_at: Timestamp,
    },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum IssuePhase {
    /// Its author is not authorized, and it has had no `new` event.
    #[serde(rename = "Unvouched")]
    Unauthorized,
    /// Its `new` event is emitted.
    Open,
    /// Its `closed` event is emitted, or it has left the repository.
    Closed,
}

/// The part of an issue that shows whether it must be read again.
#[derive(Clone, Serialize, Deserialize)]
pub struct IssueSnapshot {
    pub id: u64,
    pub phase: IssuePhase,
    /// Whether it was open and labelled when last seen.
    pub is_listed: bool,
    pub updated_at: Timestamp,
    #[serde(rename = "comments")]
    pub comment_count: usize,
    pub read_at: Timestamp,
    /// The ETag of each page of a pull request's reviews.
    #[serde(rename = "reviews")]
    pub review_etags: Vec<Option<String>>,
    /// The issue's own ETag, while it is absent from the listing.
    pub etag: Option<String>,
}

/// The posts of one issue. Stored apart from [`IssueSnapshot`], which every scan loads.
#[derive(Default, Serialize, Deserialize)]
pub struct SeenPosts {
    #[serde(rename = "posts")]
    pub keys: BTreeSet<(PostKind, u64)>,
    /// The recent posts by `gh`'s own login that lacked the marker. A review is one post.
    #[serde(rename = "own")]
    pub own_post_times: Vec<Timestamp>,
    /// The reviews counted in `own_post_times`, by id: whether each exceeded the limit.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub own_reviews: BTreeMap<u64, bool>,
}

/// A host's rate limit. It is stored so that a restart or `--once` obeys it too.
#[derive(Serialize, Deserialize)]
pub struct RateLimitBackoff {
    pub until: Timestamp,
    /// Consecutive rate-limit responses.
    #[serde(rename = "strikes")]
    pub rate_limit_count: u32,
}

/// A key of the job's state, and the type of its value.
pub struct StateKey<T>(String, PhantomData<T>);

impl StateKey<RateLimitBackoff> {
    pub fn for_backoff(repo: &Repo) -> Self {
        Self(format!("github hold {}", repo.host), PhantomData)
    }
}

impl StateKey<Cursor> {
    pub fn for_cursor(repo: &Repo) -> Self {
        Self(format!("github cursor {}", repo.get_key()), PhantomData)
    }
}

impl StateKey<u64> {
    /// The number of the issue at which a scan was aborted.
    pub fn for_aborted_scan(repo: &Repo) -> Self {
        Self(format!("github stopped {}", repo.get_key()), PhantomData)
    }
}

impl StateKey<SeenPosts> {
    pub fn for_seen_posts(repo: &Repo, number: u64) -> Self {
        Self(
            format!("github heard {}#{number}", repo.get_key()),
            PhantomData,
        )
    }
}

impl StateKey<IssueSnapshot> {
    pub fn for_snapshot(repo: &Repo, number: u64) -> Self {
        Self(
            format!("{}{number}", format_snapshot_prefix(repo)),
            PhantomData,
        )
    }
}

impl<T: Serialize + DeserializeOwned> StateKey<T> {
    pub fn get_value(&self, transaction: &ScanTransaction) -> Result<Option<T>> {
        let stored = transaction.get_state(&[self.0.as_bytes()])?.pop().flatten();
        stored
            .map(|json| serde_json::from_str(&json).ok().context(CORRUPT_STATE))
            .transpose()
    }

    pub fn put_value(&self, transaction: &mut ScanTransaction, value: &T) -> Result<()> {
        transaction.put_state(self.0.clone().into_bytes(), serde_json::to_string(value)?);
        Ok(())
    }

    pub fn delete_value(&self, transaction: &mut ScanTransaction) {
        transaction.delete_state(self.0.clone().into_bytes());
    }
}

/// Returns the committed snapshots of `repo`, by issue number.
pub fn load_snapshots(
    repo: &Repo,
    transaction: &ScanTransaction,
) -> Result<BTreeMap<u64, IssueSnapshot>> {
    let prefix = format_snapshot_prefix(repo);
    let context = transaction.context;
    let mut entries = Vec::new();
    context
        .ledger
        .scan_state_prefix(context.job_id, prefix.as_bytes(), |key, json| {
            let number = String::from_utf8_lossy(&key[prefix.len()..]).parse().ok();
            entries.push(number.zip(serde_json::from_str(&json).ok()));
        })?;
    entries
        .into_iter()
        .collect::<Option<_>>()
        .context(CORRUPT_STATE)
}

fn format_snapshot_prefix(repo: &Repo) -> String {
    format!("github known {}#", repo.get_key())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) {
        let json = json.replace("TIME", "\"2027-01-01T00:00:00Z\"");
        let value: T = serde_json::from_str(&json).unwrap();
        assert_eq!(serde_json::to_string(&value).unwrap(), json);
    }

    #[test]
    fn values_keep_the_format_of_release_0_1() {
        assert_round_trip::<Cursor>(r#"{"Skipping":TIME}"#);
        assert_round_trip::<Cursor>(
            r#"{"Read":{"terms":"a,b","etag":null,"listed_at":TIME,"swept_at":TIME}}"#,
        );
        assert_round_trip::<IssueSnapshot>(concat!(
            r#"{"id":1,"phase":"Unvouched","is_listed":true,"updated_at":TIME,"comments":2,"#,
            r#""read_at":TIME,"reviews":["e"],"etag":null}"#
        ));
        assert_round_trip::<SeenPosts>(r#"{"posts":[["comment",1],["inline",1]],"own":[TIME]}"#);
        assert_round_trip::<RateLimitBackoff>(r#"{"until":TIME,"strikes":1}"#);
    }
}
