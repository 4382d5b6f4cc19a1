//! `poll start`

use super::{print_line, progress, to_usage_error};
use crate::config::http::Http;
use crate::config::values::DurationArg;
use crate::config::{Config, GlobalArgs, JobSpec, StartSettings};
use crate::control::{self, StatePaths};
use crate::daemon::{self, Side};
use crate::http;
use crate::state::log::{self, Target};
use crate::store::RunMode;
use crate::supervisor::{self, Poller, StartOptions, preflight};
use crate::util::text::{escape_for_display, format_error_chain};
use anyhow::{Result, anyhow};
use std::os::fd::AsFd;
use std::time::Duration;

const DEFAULT_READY_TIMEOUT: Duration = Duration::from_mins(1);
const MODE_HEADING: &str = "How to run";

const EXAMPLES: &str = r#"Examples:
  poll start --daemon --dir inbox -- convert {} {out}/{/.}.png
  poll start --once --dir scans --include '*.pdf' --shell 'gzip -c "$1" > "$POLL_OUT/$POLL_NAME.gz"'
  poll start --list-command 'cat urls.txt' -P 4 -- wget -P {out} {}
  poll start --github OWNER/REPO --label triage --authorized-user LOGIN -- ./triage.sh
  poll start --cron '30 2 * * *' -- ./backup.sh
  crontab -l > jobs && poll start --daemon --crontab jobs"#;

#[derive(clap::Args, Default, PartialEq)]
#[command(after_help = EXAMPLES)]
pub struct Start {
    /// Detach, and return once the poller is ready
    #[arg(long, overrides_with_all = ["foreground", "daemon"], help_heading = MODE_HEADING)]
    pub daemon: bool,
    /// Stay in the foreground, as a supervisor requires (the default)
    #[arg(long, overrides_with_all = ["foreground", "daemon"], help_heading = MODE_HEADING)]
    pub foreground: bool,
    /// Run one cycle, then exit: 1 if an item or a source failed
    #[arg(long, overrides_with = "once", help_heading = MODE_HEADING)]
    pub once: bool,
    /// Print what would run, and change nothing
    #[arg(long, overrides_with = "dry_run", help_heading = MODE_HEADING)]
    pub dry_run: bool,
    /// Run only this job of the config; repeatable
    #[arg(long = "job", value_name = "NAME", help_heading = MODE_HEADING)]
    pub selected_jobs: Vec<String>,
    /// How long --daemon waits for the poller to be ready [default: 60s]
    #[arg(long, value_name = "D", help_heading = MODE_HEADING)]
    pub ready_timeout: Option<DurationArg>,
    /// Run every start-up check, and exit. `restart` does this before it stops anything.
    #[arg(long, hide = true)]
    pub check: bool,
    #[command(flatten)]
    pub job_flags: JobSpec,
    #[command(flatten)]
    pub settings: StartSettings,
    #[command(flatten)]
    pub http: Http,
}

impl Start {
    pub fn run(self, global_args: GlobalArgs) -> Result<u8> {
        if self.daemon && self.once {
            return Err(to_usage_error(anyhow!(
                "--daemon and --once are mutually exclusive; remove one"
            )));
        }
        let options = StartOptions {
            global_args: GlobalArgs {
                http: self.http,
                start: self.settings,
                ..global_args
            },
            job_flags: self.job_flags,
            selected_jobs: self.selected_jobs,
            is_daemon: self.daemon,
            mode: if self.once {
                RunMode::Once
            } else {
                RunMode::Continuous
            },
        };
        let config = options.load_config().map_err(to_usage_error)?;
        if self.check {
            return check_start(&config).map(|()| 0);
        }
        if self.dry_run {
            return super::dry_run::run(&config);
        }
        if self.daemon {
            let timeout = self
                .ready_timeout
                .map_or(DEFAULT_READY_TIMEOUT, |timeout| timeout.0);
            return start_daemon(options, config, timeout);
        }
        let stdout = std::io::stdout().as_fd().try_clone_to_owned()?;
        let output = progress::ProgressOutput::new(self.once, stdout.into());
        let poller = open_poller(options, config, Box::new(output.try_clone()?))?;
        let is_success = output.show_progress(poller.get_handle(), || poller.run_jobs());
        Ok(u8::from(!is_success))
    }
}

/// Runs the checks of a start beside the poller that it would replace.
fn check_start(config: &Config) -> Result<()> {
    let paths = StatePaths::new(&config.paths);
    paths.create()?;
    log::check_log_files(config)?;
    let status = control::status(&paths)?;
    let port_in_use = match status.heartbeat {
        Some(heartbeat) if status.running => heartbeat.port,
        _ => None,
    };
    http::check(&config.http, port_in_use)?;
    preflight::inspect_jobs(config).map(drop)
}

fn open_poller(options: StartOptions, config: Config, console: Target) -> Result<Poller> {
    let (settings, paths) = (config.http.clone(), StatePaths::new(&config.paths));
    Poller::open(options, config, console, |poller| {
        http::start(&settings, paths, poller)
    })
}

fn start_daemon(options: StartOptions, config: Config, timeout: Duration) -> Result<u8> {
    let paths = StatePaths::new(&config.paths);
    if let Ok(Some(holder)) = daemon::holder(&paths.root, &paths.pidfile) {
        return Err(supervisor::report_blocked_start(&config, holder));
    }
    paths.create()?;
    let log_path = escape_for_display(&paths.log);
    let side = daemon::detach(log::open_log_file(&config)?, timeout);
    match side.map_err(|error| anyhow!("the poller {error} — see {log_path}"))? {
        Side::Starter { pid } => {
            print_line(format_args!(
                "poller started (pid {pid}); logging to {log_path}"
            ));
            Ok(0)
        }
        Side::Daemon(ready) => match open_poller(options, config, Box::new(std::io::sink())) {
            Err(error) => ready.fail(&format_error_chain(&error)),
            Ok(poller) => {
                ready.report()?;
                Ok(u8::from(!poller.run_jobs()))
            }
        },
    }
}
