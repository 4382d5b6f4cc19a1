//! Keeps the state root truthful: the pidfile in place, and the heartbeat fresh.

use crate::config::Job;
use crate::config::job::Trigger;
use crate::daemon::Lock;
use crate::state::heartbeat::{Cycle, Heartbeat, HeartbeatFiles, JobStatus};
use crate::state::log::{Level, Log};
use crate::state::paths::StatePaths;
use crate::util::clock::{self, BootInstant};
use crate::util::poll_set::{PollSet, ReadySet};
use crate::util::text::{escape_for_display, format_os_error};
use anyhow::{Result, ensure};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

const MAX_WRITE_INTERVAL: Duration = Duration::from_mins(1);
const WRITE_RETRY_DELAY: Duration = Duration::from_secs(2);
/// A busy poller writes this often, after a burst of `MAX_BURST` writes.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_BURST: u32 = 10;
/// A change waits this long, so that a quick item costs one write, after its command.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(5);
/// Lets `rm -r` finish, so that no file is put back into a root that is being deleted.
const REPAIR_DELAY: Duration = Duration::from_millis(250);

pub struct HeartbeatWriter {
    pub paths: Arc<StatePaths>,
    /// Everything in the heartbeat that does not come from the jobs.
    pub template: Heartbeat,
    lock: Lock,
    files: HeartbeatFiles,
    inotify: Option<OwnedFd>,
    /// Set after the pidfile or the ledger has been touched from outside.
    repair_at: Option<BootInstant>,
    next_write_at: BootInstant,
    earliest_write_at: BootInstant,
    is_failing: bool,
}

impl Drop for HeartbeatWriter {
    fn drop(&mut self) {
        if let Some(inotify) = self.inotify.take() {
            crate::util::inotify::release(inotify, []);
        }
    }
}

impl HeartbeatWriter {
    pub fn new(paths: Arc<StatePaths>, lock: Lock, template: Heartbeat) -> Self {
        let writer = Self {
            paths,
            template,
            lock,
            files: HeartbeatFiles::default(),
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            repair_at: None,
            next_write_at: BootInstant::ZERO,
            earliest_write_at: BootInstant::ZERO,
            is_failing: false,
        };
        writer.watch_files();
        writer
    }

    /// Without inotify, a deletion is noticed at the next write.
    fn watch_files(&self) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        for path in [&self.paths.pidfile, &self.paths.ledger] {
            let _ = inotify::add_watch(inotify, path, WatchFlags::ATTRIB | WatchFlags::MOVE_SELF);
        }
    }

    fn discard_events(&self) {
        if let Some(inotify) = &self.inotify {
            let _ = rustix::io::read(inotify, &mut [0; 4096]);
        }
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        if let Some(inotify) = &self.inotify {
            poll_set.add_reader(inotify);
        }
        poll_set.add_deadline(self.repair_at.unwrap_or(self.next_write_at));
    }

    /// Brings the next write forward, because a status has changed.
    pub fn schedule_heartbeat(&mut self) {
        let debounced = BootInstant::now() + DEBOUNCE_DELAY;
        self.next_write_at = self
            .next_write_at
            .min(self.earliest_write_at.max(debounced));
    }

    /// Returns true if a write is due.
    pub fn handle_events(&mut self, ready: &ReadySet) -> bool {
        if self
            .inotify
            .as_ref()
            .is_some_and(|inotify| ready.contains(inotify))
        {
            self.discard_events();
            let _ = self.lock.renew();
            self.repair_at
                .get_or_insert(BootInstant::now() + REPAIR_DELAY);
        }
        self.repair_at.unwrap_or(self.next_write_at) <= BootInstant::now()
    }

    pub fn build_heartbeat(
        &self,
        jobs: &[Job],
        statuses: Vec<JobStatus>,
        warnings: Vec<String>,
    ) -> Heartbeat {
        let intervals = jobs.iter().filter_map(|job| match job.trigger {
            Trigger::Interval(interval) => Some(interval),
            _ => None,
        });
        let cycles = statuses.iter().filter_map(|status| status.last_cycle);
        Heartbeat {
            last_cycle_at: statuses
                .iter()
                .filter_map(|status| status.last_cycle_at)
                .max(),
            interval_seconds: intervals.min().map(|interval| interval.as_secs_f64()),
            last_cycle: cycles.reduce(Cycle::add_cycle),
            written_at: Some(clock::now()),
            warnings,
            jobs: statuses,
            ..self.template.clone()
        }
    }

    /// Writes `heartbeat` and the owner's view of its jobs. Fails only if the root has gone, which
    /// the poller cannot outlive.
    pub fn write_heartbeat(
        &mut self,
        heartbeat: &Heartbeat,
        owner_jobs: &[JobStatus],
        log: &Log,
    ) -> Result<()> {
        let now = BootInstant::now();
        self.repair_at = None;
        self.next_write_at = now + MAX_WRITE_INTERVAL;
        let burst_start = now - MIN_WRITE_INTERVAL * MAX_BURST;
        self.earliest_write_at = self.earliest_write_at.max(burst_start) + MIN_WRITE_INTERVAL;
        ensure!(
            self.lock.guards(&self.paths.root) && self.paths.ledger.try_exists().unwrap_or(true),
            "the state root {} has been deleted or emptied; stopping",
            escape_for_display(&self.paths.root)
        );
        if self.lock.repair().unwrap_or_default() {
            let pidfile = escape_for_display(&self.paths.pidfile);
            log.line(
                Level::Warning,
                format_args!("put back the pidfile {pidfile}"),
            );
            self.watch_files();
        }
        let written = self.files.write_views(&self.paths, heartbeat, owner_jobs);
        let was_failing = std::mem::replace(&mut self.is_failing, written.is_err());
        if let Err(error) = written {
            // This needs no space, and tells `health` that the poller lives and the heartbeat is old.
            let _ = self.lock.touch();
            self.discard_events();
            self.next_write_at = now + WRITE_RETRY_DELAY;
            if !was_failing {
                let (path, cause) = (
                    escape_for_display(&self.paths.heartbeat),
                    format_os_error(&error),
                );
                log.line(
                    Level::Warning,
                    format_args!(
                        "cannot write the heartbeat {path}: {cause}; working on without it"
                    ),
                );
            }
        }
        Ok(())
    }
}
