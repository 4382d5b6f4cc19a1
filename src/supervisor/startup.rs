//! From a config to a poller that holds the lock and has touched no item yet.

use super::handle::{LoadedConfig, Message, PollerHandle};
use super::heartbeat_writer::HeartbeatWriter;
use super::jobs::JobSupervisor;
use super::preflight::{SharedContext, iter_all_jobs};
use super::pruner::HistoryPruner;
use super::reaper::OrphanReaper;
use super::reload::ReloadState;
use super::{Poller, socket};
use crate::config::{Config, GlobalArgs, Job, JobSpec};
use crate::daemon::{Holder, Lock, LockError, Notifier, Signals};
use crate::job::StopMode;
use crate::job::driver::{JobDriver, OpenedJob};
use crate::ledger::Ledger;
use crate::model::JobId;
use crate::state::events::Event;
use crate::state::heartbeat::Heartbeat;
use crate::state::log::{self, Level, Log, Target};
use crate::state::paths::StatePaths;
use crate::store::RunMode;
use crate::util::clock::{self, ClockStepMonitor};
use crate::util::poll_set::MessageQueue;
use crate::util::text::escape_for_display;
use anyhow::{Result, anyhow};
use std::io::IsTerminal;
use std::sync::Arc;

/// How the poller was asked to run. A reload starts from this again.
#[derive(Clone)]
pub struct StartOptions {
    pub global_args: GlobalArgs,
    pub job_flags: JobSpec,
    /// The names given with `--job`.
    pub selected_jobs: Vec<String>,
    pub is_daemon: bool,
    pub mode: RunMode,
}

impl StartOptions {
    pub fn load_config(&self) -> Result<Config> {
        let mut config = Config::load(&self.global_args, &self.job_flags)?;
        config.select_jobs(&self.selected_jobs)?;
        Ok(config)
    }
}

/// Records a start that `holder` blocks, and returns its error.
pub fn report_blocked_start(config: &Config, holder: Holder) -> anyhow::Error {
    let event = Event::Blocked {
        pid: std::process::id(),
        holder: holder.pid(),
    };
    log::append_event(config, &event);
    anyhow!("another poller is already running ({holder})")
}

pub(super) fn create_driver(
    opened: OpenedJob,
    messages: &Arc<MessageQueue<Message>>,
) -> Result<JobDriver> {
    let messages = messages.clone();
    JobDriver::new(
        opened,
        Box::new(move || messages.send(Message::StatusChanged)),
    )
}

/// Checks `config`, and creates a driver for each of its jobs that is not `is_running`.
pub(super) fn open_config(
    config: Config,
    shared: &SharedContext,
    messages: &Arc<MessageQueue<Message>>,
    is_running: impl Fn(&Job) -> bool,
) -> Result<LoadedConfig> {
    let (opened, job_ids) = shared.open_jobs(&config, is_running)?;
    let drivers = opened.into_iter().map(|job| create_driver(job, messages));
    Ok(LoadedConfig {
        drivers: drivers.collect::<Result<_>>()?,
        config,
        job_ids,
    })
}

/// Records that `config` has passed every check.
pub(super) fn store_config(config: &Config, job_ids: &[JobId], ledger: &Ledger) -> Result<()> {
    let jobs: Vec<_> = job_ids.iter().copied().zip(iter_all_jobs(config)).collect();
    ledger.set_configured_jobs(&jobs)
}

fn create_template(
    options: &StartOptions,
    config: &Config,
    paths: &StatePaths,
    port: Option<u16>,
) -> Heartbeat {
    let process = procfs::process::Process::myself();
    let directory = std::env::current_dir().unwrap_or_default();
    let has_log_file = log::uses_log_file(config, options.is_daemon);
    Heartbeat {
        pid: std::process::id(),
        started_at: clock::now(),
        process_start: process
            .and_then(|process| process.stat())
            .map(|stat| stat.starttime)
            .ok(),
        daemon: options.is_daemon,
        directory: directory.to_string_lossy().into_owned(),
        config: config
            .file
            .as_ref()
            .map(|file| file.to_string_lossy().into_owned()),
        logfile: has_log_file.then(|| paths.log.to_string_lossy().into_owned()),
        port,
        ..Heartbeat::default()
    }
}

impl Poller {
    /// Takes the lock, runs every check and writes the first heartbeat. Without a log file, the
    /// log goes to `console`. `start_server` is the caller's own last check, made under the lock;
    /// it returns any port that it has bound.
    pub fn open(
        options: StartOptions,
        config: Config,
        console: Target,
        start_server: impl FnOnce(PollerHandle) -> Result<Option<u16>>,
    ) -> Result<Self> {
        let paths = Arc::new(StatePaths::new(&config.paths));
        paths.create()?;
        let lock = Lock::acquire(&paths.root, &paths.pidfile).map_err(|error| match error {
            LockError::Held(holder) => report_blocked_start(&config, holder),
            other => anyhow!("{other}; check --state-root and --pidfile"),
        })?;
        let log = Log::open(&config, options.is_daemon, console)?;
        if lock.found_stale() {
            let pidfile = escape_for_display(&paths.pidfile);
            log.line(
                Level::Warning,
                format_args!("removed a stale pidfile ({pidfile})"),
            );
            log.flush();
        }
        crate::executor::initialize_process()?;
        let shared = SharedContext {
            ledger: Arc::new(Ledger::create(&paths.ledger)?),
            log: log.clone(),
            paths: paths.clone(),
            mode: options.mode,
        };
        crate::store::clean_work_directory(&paths, &shared.ledger);
        let messages = Arc::new(MessageQueue::new()?);
        let LoadedConfig {
            config,
            job_ids,
            drivers,
        } = open_config(config, &shared, &messages, |_| false)?;
        let port = start_server(PollerHandle {
            messages: messages.clone(),
            log,
        })?;
        store_config(&config, &job_ids, &shared.ledger)?;
        let template = create_template(&options, &config, &paths, port);
        let mut jobs = JobSupervisor::new();
        jobs.replace_jobs(&config.jobs, drivers, |_, _| StopMode::Graceful);
        let mut poller = Self {
            signals: Signals::install()?,
            reaper: OrphanReaper::install()?,
            listener: socket::bind_listener(&paths)?,
            clock_steps: ClockStepMonitor::new()?,
            notifier: Notifier::from_env(),
            pruner: HistoryPruner::new(shared.ledger.clone()),
            reload_state: ReloadState::default(),
            removed_job_warnings: Vec::new(),
            stop: None,
            logs_to_terminal: template.logfile.is_none() && std::io::stdout().is_terminal(),
            heartbeat_writer: HeartbeatWriter::new(paths, lock, template),
            options,
            config,
            shared,
            messages,
            jobs,
        };
        poller.drain_removed_jobs(&job_ids)?;
        poller.update_removed_job_warnings();
        poller.log_config_warnings();
        poller.announce_start()?;
        Ok(poller)
    }

    fn announce_start(&mut self) -> Result<()> {
        let (log, messages) = (self.shared.log.clone(), self.messages.clone());
        log.set_error_callback(move || messages.send(Message::StatusChanged));
        let names: Vec<_> = self
            .config
            .jobs
            .iter()
            .map(|job| job.name.as_str())
            .collect();
        let template = &self.heartbeat_writer.template;
        log.line(
            Level::Info,
            format_args!(
                "poller started (pid {}) with job(s): {}",
                template.pid,
                names.join(", ")
            ),
        );
        log.event(&Event::Started {
            pid: template.pid,
            daemon: template.daemon,
            logfile: template.logfile.as_deref(),
        });
        log.flush();
        self.write_heartbeat().map(drop)
    }
}
