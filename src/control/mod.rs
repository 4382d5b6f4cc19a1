//! Starts, stops and inspects a poller from another program. Every result is returned as a value,
//! and every function is safe to call from any thread.
//!
//! ```no_run
//! use poll::control::{self, Layout, Start};
//! use std::time::Duration;
//!
//! # fn main() -> anyhow::Result<()> {
//! let pid = Start::new("poll", ["--state-root", "state", "--dir", "inbox", "--", "gzip"]).daemon()?;
//! let paths = Layout::in_root("state");
//! assert_eq!(control::status(&paths)?.pid, Some(pid));
//! if let Some(stopping) = control::stop(&paths, false)? {
//!     stopping.wait(Duration::from_secs(30));
//! }
//! # Ok(()) }
//! ```

mod health;
pub(crate) mod items;
mod metrics;
mod names;
pub(crate) mod pause;
pub(crate) mod retry;
pub(crate) mod selection;
mod start;
mod status;
pub(crate) mod watchdog;
mod writer;

pub use crate::state::heartbeat::{
    Cycle, DurationHistogram, JobStatus, SourceKind, TimestampedMessage,
};
pub use crate::state::paths::StatePaths as Layout;
pub(crate) use crate::state::paths::StatePaths;
pub use health::{Health, Level};
pub use metrics::metrics;
pub use start::Start;
pub use status::{Status, status};

use crate::daemon::{self, Stopping};
use crate::supervisor::socket::{Request, send_request};
use crate::util::text::PathContext;
use anyhow::{Result, bail, ensure};
use std::time::Duration;

/// The time limit of a request that does not wait for items.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(9);

/// Asks the poller to finish its running items and exit or, with `force`, to terminate them.
/// Returns `None` if no poller is running; a stale pidfile is then removed.
pub fn stop(paths: &StatePaths, force: bool) -> Result<Option<Stopping>> {
    let stopping = daemon::stop(&paths.root, &paths.pidfile, force).with_path_context(
        "stop the poller of",
        &paths.root,
        "run this as its user, where it runs",
    )?;
    if stopping.is_none() {
        // The result is true even if this user may not remove the pidfile.
        let _ = daemon::sweep(&paths.root, &paths.pidfile);
    }
    Ok(stopping)
}

/// Starts a cycle of every job, as `poll wake` does. With `wait`, returns when they have ended.
pub fn wake(paths: &StatePaths, wait: bool) -> Result<()> {
    wake_jobs(paths, &[], wait)
}

/// Like [`wake`], for only the jobs called `job_names`. An empty list selects all.
pub fn wake_jobs(paths: &StatePaths, job_names: &[String], wait: bool) -> Result<()> {
    let mut status = status(paths)?;
    ensure_responsive(&status)?;
    status.select_jobs(job_names)?;
    if let Some(name) = status.inactive_jobs.first() {
        bail!("job '{name}' is {}", selection::UNSELECTED_JOB);
    }
    let request = Request::Wake {
        wait,
        repo: None,
        jobs: job_names.to_vec(),
    };
    send_request(paths, &request, (!wait).then_some(RESPONSE_TIMEOUT))
}

/// Makes the poller reopen its logs and reread its config. On an error the old config stays.
pub fn reload(paths: &StatePaths) -> Result<()> {
    ensure_responsive(&status(paths)?)?;
    send_request(paths, &Request::Reload, Some(RESPONSE_TIMEOUT))
}

/// Fails unless a poller is running and can respond to a request.
fn ensure_responsive(status: &Status) -> Result<()> {
    ensure!(
        status.running,
        "no poller is running; start one with `poll start`"
    );
    ensure!(
        !status.is_suspended,
        "the poller is frozen; resume it with `kill -CONT {}`",
        status.pid.unwrap_or_default()
    );
    Ok(())
}
