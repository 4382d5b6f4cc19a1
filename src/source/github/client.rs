//! GET requests through `gh api`: conditional, paginated, and suspended during a rate limit.
//!
//! No request names an API version. GitHub rejects a retired version with 410, and serves the
//! oldest supported one to a request without any, so the binary has no expiry date.

use super::api_types::User;
use super::response::{MAX_BACKOFF_SECONDS, Response};
use super::state::{RateLimitBackoff, StateKey};
use crate::config::Job;
use crate::config::github::Repo;
use crate::executor;
use crate::model::Failure;
use crate::source::ScanTransaction;
use crate::util::cancellation::CancellationToken;
use crate::util::clock;
use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use std::collections::HashSet;
use std::ops::ControlFlow;
use std::time::Duration;

/// GitHub's maximum `per_page`.
pub const PAGE_SIZE: usize = 100;
/// `gh` has no timeout of its own.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: u64 = 128 << 20;
const EXIT_NOT_LOGGED_IN: i32 = 4;
const EXIT_COMMAND_NOT_FOUND: i32 = 127;
/// These change the format of `gh`'s output.
const REMOVED_VARIABLES: [&str; 4] = ["CLICOLOR_FORCE", "GH_FORCE_TTY", "GH_DEBUG", "DEBUG"];

/// Checks that `gh` has a token for `host`. This needs no network, so an outage neither fails nor
/// delays a start. The shell discards the token, which therefore never enters this process.
pub fn check_login(job: &Job, host: &str) -> Result<()> {
    let mut command = executor::create_command("/bin/sh", job);
    command.args([
        "-c",
        r#"exec gh auth token --hostname "$1" >/dev/null"#,
        "sh",
        host,
    ]);
    let captured = executor::capture_job_output(
        job,
        &command,
        None,
        &mut std::io::sink(),
        0,
        Some(REQUEST_TIMEOUT),
        &CancellationToken::new()?,
    )
    .context("cannot run `gh auth token`")?;
    match captured.exit_code {
        Some(0) => Ok(()),
        Some(EXIT_COMMAND_NOT_FOUND) => {
            bail!("github needs gh, which is not on PATH; install it from cli.github.com")
        }
        _ => Err(Failure::with_detail(format_login_error(host), captured.stderr).into()),
    }
}

fn format_login_error(host: &str) -> String {
    format!("gh is not logged in to {host}; run `gh auth login --hostname {host}`")
}

/// Whose token `gh` uses.
pub enum Identity {
    User(String),
    /// An app's token has no login, so any bot may be the app itself.
    App,
}

impl Identity {
    /// Returns true if a post by `login` may have been made with this token.
    pub fn matches_login(&self, login: &str) -> bool {
        match self {
            Self::User(own_login) => own_login.eq_ignore_ascii_case(login),
            Self::App => login.ends_with("[bot]"),
        }
    }
}

/// The API of one repository, for one scan.
pub struct Client<'a, 'b> {
    pub repo: &'a Repo,
    pub transaction: &'a mut ScanTransaction<'b>,
}

impl Client<'_, '_> {
    /// Requests `repos/OWNER/REPO/{path}`, conditionally if `etag` is given.
    pub fn get_resource(&mut self, path: &str, etag: Option<&str>) -> Result<Response> {
        self.send_request(&format!("repos/{}/{path}", self.repo.name), etag)
    }

    pub fn get_identity(&mut self) -> Result<Identity> {
        let response = self.send_request("user", None)?;
        if response.status == 403 {
            return Ok(Identity::App);
        }
        Ok(Identity::User(response.parse_json::<User>()?.login))
    }

    /// Passes the page in `response` and each later page of `path` to `visit_page`, until that
    /// breaks. Returns true if no page was left unread.
    pub fn visit_pages<T: DeserializeOwned>(
        &mut self,
        path: &str,
        mut response: Response,
        mut visit_page: impl FnMut(Vec<T>) -> ControlFlow<()>,
    ) -> Result<bool> {
        let mut seen_queries = HashSet::new();
        loop {
            let flow = visit_page(response.parse_json()?);
            let Some(query) = response.get_next_query() else {
                return Ok(true);
            };
            if flow.is_break() {
                return Ok(false);
            }
            ensure!(
                seen_queries.insert(query.to_owned()),
                "pagination loop in GET {path}: the Link header repeats query '{query}'; check the proxy configuration"
            );
            // `gh` expands `:repo` and `{repo}` in a URL.
            let query = query.replace(':', "%3A").replace('{', "%7B");
            response = self.get_resource(&format!("{path}?{query}"), None)?;
        }
    }

    /// Requests the first page of `path`. `filter` is empty or starts with `&`.
    pub fn get_first_page(&mut self, path: &str, filter: &str) -> Result<Response> {
        self.get_resource(&format!("{path}?per_page={PAGE_SIZE}{filter}"), None)
    }

    /// Returns the entries of `first_page` and of every later page of `path`.
    pub fn collect_pages<T: DeserializeOwned>(
        &mut self,
        path: &str,
        first_page: Response,
    ) -> Result<Vec<T>> {
        let mut entries = Vec::new();
        self.visit_pages(path, first_page, |page| {
            entries.extend(page);
            ControlFlow::Continue(())
        })?;
        Ok(entries)
    }

    /// Returns the entries of every page of `path`. `filter` is empty or starts with `&`.
    pub fn list_entries<T: DeserializeOwned>(
        &mut self,
        path: &str,
        filter: &str,
    ) -> Result<Vec<T>> {
        let first_page = self.get_first_page(path, filter)?;
        self.collect_pages(path, first_page)
    }

    fn send_request(&mut self, path: &str, etag: Option<&str>) -> Result<Response> {
        let host = &self.repo.host;
        let backoff_key = StateKey::for_backoff(self.repo);
        let create_error = |backoff: &RateLimitBackoff| {
            anyhow!(
                "{host} has rate-limited gh's login; waiting until {}",
                backoff.until
            )
        };
        let mut rate_limit_count = 0;
        if let Some(backoff) = backoff_key.get_value(self.transaction)? {
            // A longer remainder than the maximum means that the clock was set back.
            let remaining_seconds = backoff.until.duration_since(clock::now()).as_secs();
            if (1..=MAX_BACKOFF_SECONDS + 1).contains(&remaining_seconds) {
                return Err(create_error(&backoff));
            }
            rate_limit_count = backoff.rate_limit_count;
        }
        let response = self.run_gh(path, etag)?;
        if let Some(seconds) = response.get_backoff_seconds(rate_limit_count) {
            let backoff = RateLimitBackoff {
                until: clock::now() + SignedDuration::from_secs(seconds + 1),
                rate_limit_count: rate_limit_count + 1,
            };
            backoff_key.put_value(self.transaction, &backoff)?;
            return Err(create_error(&backoff));
        }
        if rate_limit_count > 0 {
            backoff_key.delete_value(self.transaction);
        }
        ensure!(
            response.status != 401,
            "{}; {}",
            response.format_error(),
            format_login_error(host)
        );
        Ok(response)
    }

    fn run_gh(&self, path: &str, etag: Option<&str>) -> Result<Response> {
        let cancellation = self.transaction.cancellation;
        ensure!(!cancellation.is_cancelled(), "the scan was interrupted");
        let job = &self.transaction.context.job;
        let mut command = executor::create_command("gh", job);
        for name in REMOVED_VARIABLES {
            command.env_remove(name);
        }
        command
            .env("GH_NO_UPDATE_NOTIFIER", "1")
            .args(["api", "--include", "--hostname", &self.repo.host, path])
            .arg("--header=Accept: application/vnd.github+json")
            .args(etag.map(|etag| format!("--header=If-None-Match: {etag}")));
        let mut output = Vec::new();
        let captured = executor::capture_job_output(
            job,
            &command,
            None,
            &mut output,
            MAX_RESPONSE_BYTES,
            Some(REQUEST_TIMEOUT),
            cancellation,
        )
        .context("gh failed")?;
        match (Response::parse_output(&output), captured.exit_code) {
            // `gh` exits 1 for every status from 300, and for a truncated 200.
            (Some(response), code) if code == Some(0) || response.status >= 300 => Ok(response),
            (_, Some(EXIT_NOT_LOGGED_IN)) => bail!(format_login_error(&self.repo.host)),
            _ => {
                let resource = path.split_once('?').map_or(path, |(resource, _)| resource);
                let summary = format!("gh api {resource} returned an incomplete response");
                Err(Failure::with_detail(summary, captured.stderr).into())
            }
        }
    }
}
