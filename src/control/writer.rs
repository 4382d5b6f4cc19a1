//! The ledger has one writer. A subcommand sends its changes to the running poller or, if there is
//! none, makes them itself while it excludes pollers.

use super::{RESPONSE_TIMEOUT, ensure_responsive, status};
use crate::ledger::Ledger;
use crate::model::{JobId, JobUpdate};
use crate::state::heartbeat::Heartbeat;
use crate::state::paths::StatePaths;
use crate::supervisor::socket::{Request, send_request};
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, ensure};
use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

/// How long to wait for a poller that is starting or exiting, or for another subcommand.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Access to the ledger for a subcommand that changes it.
pub struct LedgerWriter<'a> {
    /// Writable only if `is_offline`. It is declared first, so that it closes before the lock.
    pub ledger: Ledger,
    paths: &'a StatePaths,
    /// The `flock` on the state root, if no poller runs. Unlike a poller's lock it has no pidfile
    /// and names no holder, so `status` does not see it, and a start waits for it.
    root_lock: Option<File>,
}

impl<'a> LedgerWriter<'a> {
    /// Finds the running poller or excludes one. The state root must exist. With no poller, this
    /// creates or migrates the ledger.
    pub fn acquire(paths: &'a StatePaths) -> Result<Self> {
        const HINT: &str = "run this as the poller's user";
        let root = File::open(&paths.root).with_path_context("open", &paths.root, HINT)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match root.try_lock() {
                Err(TryLockError::WouldBlock) => {}
                result => {
                    result.with_path_context("lock", &paths.root, HINT)?;
                    return Ok(Self {
                        ledger: Ledger::create(&paths.ledger)?,
                        paths,
                        root_lock: Some(root),
                    });
                }
            }
            // A poller writes its first heartbeat once its jobs are in the ledger.
            let (status, has_expired) = (status(paths)?, Instant::now() >= deadline);
            if status.running && (status.heartbeat.is_some() || status.pid.is_none() || has_expired)
            {
                ensure_responsive(&status)?;
                let ledger = Ledger::open_read_only(&paths.ledger)?;
                ensure!(
                    !ledger.is_converted_copy(),
                    "the running poller is of an earlier release; upgrade it with `poll restart`"
                );
                return Ok(Self {
                    ledger,
                    paths,
                    root_lock: None,
                });
            }
            ensure!(
                !has_expired,
                "another program holds a lock on {}; try again when it has finished",
                escape_for_display(&paths.root)
            );
            std::thread::sleep(LOCK_RETRY_INTERVAL);
        }
    }

    /// Returns true if no poller runs.
    pub fn is_offline(&self) -> bool {
        self.root_lock.is_some()
    }

    /// Applies `updates`. With `wait`, also waits until their jobs have no running items.
    pub fn apply_updates(&self, updates: Vec<(JobId, JobUpdate)>, wait: bool) -> Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        if !self.is_offline() {
            let timeout = (!wait).then_some(RESPONSE_TIMEOUT);
            return send_request(self.paths, &Request::Update { updates, wait }, timeout);
        }
        for (job, update) in &updates {
            self.ledger.apply_update(*job, update)?;
        }
        Ok(())
    }

    /// With no poller, sets `paused` of the jobs called `names` in the last poller's heartbeat, so
    /// that `status` agrees with the ledger.
    pub fn record_pause(&self, names: &HashSet<String>, is_paused: bool) {
        if self.is_offline()
            && let Some(mut heartbeat) = Heartbeat::read_public(self.paths)
        {
            for job in heartbeat
                .jobs
                .iter_mut()
                .filter(|job| names.contains(&job.name))
            {
                job.paused = is_paused;
            }
            // The next poller reads the ledger, so a failure affects only what `status` shows.
            let _ = heartbeat.write_public(self.paths);
        }
    }
}
