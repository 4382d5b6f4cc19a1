//! Events on labelled issues and pull requests, read through the operator's `gh`.
//!
//! An issue's events and its stored state are staged together, after its last request. A scan may
//! therefore fail or be cancelled at any point: finished issues are kept, and the rest are found
//! again, because a repository's cursor advances only when all of it has been read.

mod api_types;
mod client;
mod events;
mod issue;
mod response;
mod scan;
mod state;
mod thread;

use super::{Delivery, ScanTransaction, Source};
use crate::config::github::GitHubConfig;
use crate::model::Failure;
use crate::store::JobContext;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use std::collections::{BTreeMap, BTreeSet};

/// The longest time that a change is assumed to take to appear in GitHub's responses.
const MAX_REPLICATION_LAG: SignedDuration = SignedDuration::from_secs(60);

/// Checks that `gh` is logged in to each host, and opens the source.
pub fn open_source(context: &JobContext, config: &GitHubConfig) -> Result<Box<dyn Source>> {
    let hosts: BTreeSet<_> = config.repos.iter().map(|repo| &repo.host).collect();
    for host in hosts {
        client::check_login(&context.job, host)?;
    }
    Ok(Box::new(GitHubSource(config.clone())))
}

struct GitHubSource(GitHubConfig);

impl Source for GitHubSource {
    fn get_delivery(&self) -> Delivery {
        Delivery::Ledger
    }

    fn scan_source(&mut self, transaction: &mut ScanTransaction) -> Result<()> {
        for repo in &self.0.repos {
            if let Err(error) = scan::scan_repo(&self.0, repo, transaction) {
                let error = error.context(format!("cannot read {repo}"));
                transaction.errors.push(Failure::from(error));
            }
        }
        Ok(())
    }
}

/// One scan of one repository.
struct RepoScan<'a, 'b> {
    config: &'a GitHubConfig,
    client: client::Client<'a, 'b>,
    /// By issue number.
    snapshots: BTreeMap<u64, state::IssueSnapshot>,
    /// The server's time at the start of the scan.
    server_time: Timestamp,
    /// With `--skip-existing`: an issue that is unchanged since this time produces no item.
    skips_until: Option<Timestamp>,
    /// Requested when it is first needed.
    own_identity: Option<client::Identity>,
}
