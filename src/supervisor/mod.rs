//! The poller. Its main thread answers signals, requests and systemd, and writes the heartbeat. It
//! never touches a source or waits for a command, so none can delay it.

mod handle;
mod heartbeat_writer;
mod jobs;
pub mod preflight;
mod pruner;
mod reaper;
mod reload;
mod removed_jobs;
mod requests;
pub mod socket;
mod startup;

pub use handle::PollerHandle;
pub use startup::{StartOptions, report_blocked_start};

use crate::config::Config;
use crate::daemon::{Notifier, Signal, Signals};
use crate::executor::KILL_DELAY;
use crate::job::StopMode;
use crate::job::driver::{JobCommand, JobHandle, ReplyGuard};
use crate::state::events::Event;
use crate::state::heartbeat::{Heartbeat, JobStatus};
use crate::state::log::Level;
use crate::store::RunMode;
use crate::util::clock::{BootInstant, ClockStepMonitor};
use crate::util::poll_set::{MessageQueue, PollSet, ReadySet};
use crate::util::text::{format_duration, format_error_chain};
use anyhow::Result;
use handle::Message;
use heartbeat_writer::HeartbeatWriter;
use jobs::JobSupervisor;
use preflight::SharedContext;
use pruner::HistoryPruner;
use reaper::OrphanReaper;
use reload::ReloadState;
use std::io::{IsTerminal, stdout};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

/// How long a stop waits for a job that runs nothing but does not exit, as on a dead mount.
const IDLE_STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a forced stop waits for commands after SIGKILL.
const FORCED_STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// With this many jobs, a start and each heartbeat free enough memory to be worth returning.
const MIN_JOBS_FOR_TRIM: usize = 100;

/// A stop in progress.
#[derive(Clone, Copy)]
enum Stop {
    Graceful {
        since: BootInstant,
        /// When a job was last seen to have work.
        busy_at: BootInstant,
    },
    Forced {
        since: BootInstant,
    },
}

pub struct Poller {
    options: StartOptions,
    config: Config,
    shared: SharedContext,
    messages: Arc<MessageQueue<Message>>,
    jobs: JobSupervisor,
    signals: Signals,
    reaper: OrphanReaper,
    listener: UnixListener,
    clock_steps: ClockStepMonitor,
    notifier: Notifier,
    pruner: HistoryPruner,
    reload_state: ReloadState,
    /// About failed items of jobs that have left the config.
    removed_job_warnings: Vec<String>,
    stop: Option<Stop>,
    logs_to_terminal: bool,
    /// Last, so that the lock outlives everything else.
    heartbeat_writer: HeartbeatWriter,
}

impl Poller {
    pub fn get_handle(&self) -> PollerHandle {
        PollerHandle {
            messages: self.messages.clone(),
            log: self.shared.log.clone(),
        }
    }

    /// Runs until the poller stops. Returns true if the root is intact and, with `--once`, nothing
    /// failed.
    pub fn run_jobs(mut self) -> bool {
        let served = self.run_loop();
        if let Err(error) = &served {
            self.log_message(Level::Error, format_error_chain(error));
        }
        let mut is_success = served.is_ok();
        match self.write_heartbeat() {
            Err(_) => is_success = false,
            Ok(heartbeat) => {
                let _ = std::fs::remove_file(&self.shared.paths.socket);
                if self.options.mode == RunMode::Once {
                    is_success &= self.finish_single_cycle(&heartbeat.jobs);
                }
            }
        }
        self.log_message(Level::Info, "poller stopped");
        let pid = std::process::id();
        self.shared.log.event(&Event::Stopped { pid });
        self.shared.log.flush();
        is_success
    }

    /// Returns true if nothing failed.
    fn finish_single_cycle(&self, jobs: &[JobStatus]) -> bool {
        let unready_count: u64 = jobs.iter().map(|job| job.settling).sum();
        if unready_count > 0 {
            self.log_message(
                Level::Info,
                format_args!("{unready_count} file(s) were not ready; `poll items` says why"),
            );
        }
        for job in jobs.iter().filter(|job| job.paused) {
            self.log_message(
                Level::Warning,
                format_args!(
                    "[{}] the job is paused; `poll resume` lets it start items",
                    job.name
                ),
            );
        }
        if self.stop.is_none() {
            self.pruner.prune_now();
        }
        jobs.iter()
            .all(|job| job.failures_total == 0 && job.errors_total == 0)
    }

    fn run_loop(&mut self) -> Result<()> {
        self.notifier.ready();
        let watchdog_interval = self.notifier.watchdog_interval();
        let mut next_ping_at = watchdog_interval.map(|_| BootInstant::ZERO);
        let mut ready = ReadySet::default();
        loop {
            self.handle_events(&ready);
            self.activate_jobs()?;
            let stop_deadline = self.advance_stop();
            let job_deadline = self.jobs.start_due_jobs(&self.messages);
            // A crontab can be empty until the next reload.
            let may_exit = self.stop.is_some() || self.options.mode == RunMode::Once;
            if (may_exit && self.jobs.is_finished())
                || stop_deadline.is_some_and(|at| at <= BootInstant::now())
            {
                return Ok(());
            }
            if self.heartbeat_writer.handle_events(&ready) {
                self.update_heartbeat();
            }
            if self.options.mode == RunMode::Continuous {
                self.pruner.prune_if_due();
            }
            if next_ping_at.is_some_and(|at| at <= BootInstant::now()) {
                self.notifier.alive();
                next_ping_at = watchdog_interval.map(|interval| BootInstant::now() + interval);
            }
            let reload_deadline = self.reload_state.expire_requests();
            let mut poll_set = PollSet::default();
            for deadline in [stop_deadline, job_deadline, next_ping_at, reload_deadline] {
                poll_set.add_deadline(deadline);
            }
            self.heartbeat_writer.register_fds(&mut poll_set);
            self.reaper.register_fds(&mut poll_set);
            ready = poll_set
                .add_reader(&self.signals)
                .add_reader(&self.listener)
                .add_reader(&self.clock_steps)
                .add_reader(&*self.messages)
                .poll_events();
        }
    }

    fn handle_events(&mut self, ready: &ReadySet) {
        for signal in self.signals.pending() {
            match signal {
                // The terminal has hung up, and with it went the log and the way to stop the poller.
                Signal::Reload if self.logs_to_terminal && !stdout().is_terminal() => {
                    self.begin_stop()
                }
                Signal::Reload => self.request_reload(None),
                Signal::Stop => self.begin_stop(),
                Signal::Force => self.force_stop(),
            }
        }
        self.reaper.handle_events(ready);
        if ready.contains(&self.listener) {
            self.accept_connections();
        }
        if ready.contains(&self.clock_steps) {
            self.clock_steps.rearm();
            for entry in self.jobs.iter_current() {
                entry.handle.send_command(JobCommand::Recheck);
            }
            self.heartbeat_writer.schedule_heartbeat();
        }
        for message in self.messages.drain_messages(ready) {
            self.handle_message(message);
        }
    }

    fn activate_jobs(&mut self) -> Result<()> {
        let is_once = self.options.mode == RunMode::Once;
        let forces_tick = !self.options.selected_jobs.is_empty() || self.config.jobs.len() == 1;
        let has_reloaded = self.reload_state.has_reloaded;
        self.jobs.activate_jobs(|driver| {
            if has_reloaded {
                driver.reload_state()?;
            }
            if is_once {
                let reply = ReplyGuard::new(drop);
                driver
                    .get_handle()
                    .send_command(JobCommand::Wake { reply, forces_tick });
            }
            Ok(())
        })
    }

    fn accept_connections(&self) {
        while let Ok((stream, _)) = self.listener.accept() {
            let handle = self.get_handle();
            let serve = move || {
                drop(socket::serve_connection(stream, |request| {
                    handle.send_request(request)
                }))
            };
            // If no thread can be created, the caller finds its connection closed.
            let _ = crate::job::thread_pool::spawn_task(Box::new(serve));
        }
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::StatusChanged => self.heartbeat_writer.schedule_heartbeat(),
            Message::DriverExited(driver, exit) => {
                let job_id = driver.get_context().job_id;
                for command in self.jobs.handle_exit(driver, exit) {
                    if let JobCommand::Update {
                        update,
                        reply,
                        waits,
                    } = command
                    {
                        self.route_update(job_id, update, reply, waits);
                    }
                }
            }
            Message::Request(request, sender) => self.handle_request(request, sender),
            Message::GetHeartbeat(sender) => {
                let snapshots = self
                    .jobs
                    .collect_snapshots(|handle| handle.read_snapshot(Clone::clone));
                let statuses = snapshots.into_iter().map(|snapshot| snapshot.public_status);
                let _ = sender.send(self.build_heartbeat(statuses.collect()));
            }
            Message::WakeHandled(_, sender) if self.stop.is_some() => {
                let _ = sender.send(Err(requests::STOPPING.into()));
            }
            Message::WakeHandled(response, sender) | Message::UpdateHandled(response, sender) => {
                self.update_removed_job_warnings();
                self.update_heartbeat();
                let _ = sender.send(response);
            }
            Message::Reloaded(result) => self.finish_reload(*result),
        }
    }

    fn begin_stop(&mut self) {
        if self.stop.is_some() {
            return;
        }
        self.jobs.stop_jobs(StopMode::Graceful);
        let now = BootInstant::now();
        self.set_stop(Stop::Graceful {
            since: now,
            busy_at: now,
        });
        if self.jobs.has_work() {
            self.log_message(
                Level::Info,
                "stopping when running items have finished; a second Ctrl-C or `poll stop --force` ends them",
            );
        }
    }

    fn force_stop(&mut self) {
        if matches!(self.stop, Some(Stop::Forced { .. })) {
            return;
        }
        self.jobs.stop_jobs(StopMode::Forced);
        self.set_stop(Stop::Forced {
            since: BootInstant::now(),
        });
        self.log_message(Level::Warning, "forced stop: ending running commands");
    }

    fn set_stop(&mut self, stop: Stop) {
        if self.stop.replace(stop).is_none() {
            self.notifier.stopping();
            self.heartbeat_writer.template.stopping = true;
            self.heartbeat_writer.schedule_heartbeat();
        }
    }

    /// Applies `--stop-timeout`. Returns a past time if the poller must exit without the jobs that
    /// remain, and otherwise when to call this again.
    fn advance_stop(&mut self) -> Option<BootInstant> {
        let now = BootInstant::now();
        let (since, busy_at) = match self.stop? {
            Stop::Forced { since } => return Some(since + KILL_DELAY + FORCED_STOP_TIMEOUT),
            Stop::Graceful { since, busy_at } => (since, busy_at),
        };
        if !self.jobs.has_work() {
            return Some(busy_at + IDLE_STOP_TIMEOUT);
        }
        self.stop = Some(Stop::Graceful {
            since,
            busy_at: now,
        });
        // Work is checked again within the idle timeout, so that `busy_at` is never much too old.
        let recheck_at = now + IDLE_STOP_TIMEOUT / 4;
        let Some(timeout) = self.config.stop_timeout else {
            return Some(recheck_at);
        };
        if since + timeout > now {
            return Some(recheck_at.min(since + timeout + Duration::from_millis(1)));
        }
        self.log_message(
            Level::Warning,
            format_args!(
                "items are still running after {} (--stop-timeout)",
                format_duration(timeout)
            ),
        );
        self.force_stop();
        self.advance_stop()
    }

    fn build_heartbeat(&self, statuses: Vec<JobStatus>) -> Heartbeat {
        let mut warnings = self.shared.log.list_write_errors();
        warnings.extend(self.reload_state.warning.clone());
        warnings.extend_from_slice(&self.removed_job_warnings);
        let unselected = self.config.unselected_jobs.iter();
        Heartbeat {
            unselected_jobs: unselected.map(|job| job.name.clone()).collect(),
            ..self
                .heartbeat_writer
                .build_heartbeat(&self.config.jobs, statuses, warnings)
        }
    }

    /// Fails only if the state root has gone.
    fn write_heartbeat(&mut self) -> Result<Heartbeat> {
        let (mut public_jobs, mut owner_jobs) = (Vec::new(), Vec::new());
        for snapshot in self.jobs.collect_snapshots(JobHandle::take_snapshot) {
            owner_jobs.push(
                snapshot
                    .owner_status
                    .unwrap_or_else(|| snapshot.public_status.clone()),
            );
            public_jobs.push(snapshot.public_status);
        }
        let heartbeat = self.build_heartbeat(public_jobs);
        self.heartbeat_writer
            .write_heartbeat(&heartbeat, &owner_jobs, &self.shared.log)?;
        Ok(heartbeat)
    }

    /// Writes the heartbeat and tells systemd, or stops if the state root has gone.
    fn update_heartbeat(&mut self) {
        match self.write_heartbeat() {
            Ok(heartbeat) => {
                let sum =
                    |count: fn(&JobStatus) -> u64| heartbeat.jobs.iter().map(count).sum::<u64>();
                self.notifier.status(&format!(
                    "{} waiting, {} running, {} retrying, {} failed",
                    sum(|job| job.waiting),
                    sum(|job| job.running),
                    sum(|job| job.retrying),
                    sum(|job| job.failed),
                ));
            }
            Err(error) if self.stop.is_none() => {
                self.log_message(Level::Error, error);
                self.begin_stop();
            }
            Err(_) => {}
        }
        if self.config.jobs.len() >= MIN_JOBS_FOR_TRIM {
            crate::daemon::sys::release_free_memory();
        }
    }

    fn log_config_warnings(&self) {
        for warning in &self.config.warnings {
            self.log_message(Level::Warning, warning);
        }
    }

    fn log_message(&self, level: Level, message: impl std::fmt::Display) {
        self.shared.log.line(level, message);
    }
}
