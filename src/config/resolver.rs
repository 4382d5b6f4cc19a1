//! Turns a [`JobSpec`] into a [`Job`]: validates it, fills in defaults, and looks up what it names.

use super::command::{ArgumentMode, CommandTemplate};
use super::directory::{After, DirectoryConfig};
use super::env_file::read_env_file;
use super::environment::{Environment, Variable};
use super::github::GitHubConfig;
use super::job::{ExecutorConfig, ExecutorKind, Job, LinesConfig, Mode, SourceConfig, Trigger};
use super::schedule::{CatchUp, CronArg};
use super::shell::ShellCommand;
use super::spec::JobSpec;
use super::time_zone::{check_system_time_zone, load_time_zone};
use super::user::UserAccount;
use super::validation::check_conflicts;
use super::values::{DurationArg, resolve_path};
use crate::util::text::escape_for_display;
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

const DEFAULT_NAME: &str = "default";
const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(10);
const DEFAULT_LIST_TIMEOUT: DurationArg = DurationArg(Duration::from_mins(5));
const DEFAULT_FAILURE_THRESHOLD: u32 = 10;
const MAX_NAME_BYTES: usize = 100;

impl Job {
    /// Validates `spec`, whose relative paths start at `base_directory`. Reads its env-files, and
    /// looks up its user, shell and time zone.
    pub fn new(spec: JobSpec, base_directory: &Path) -> Result<Self> {
        check_conflicts(&spec)?;
        check_values(&spec)?;
        let command = match &spec.shell {
            Some(script) => CommandTemplate::from_script(script, get_argument_mode(&spec))?,
            None => CommandTemplate::from_arguments(&spec.run, get_argument_mode(&spec))?,
        };
        let mut job = Self::assemble(spec, base_directory, command)?;
        if let [program] = &job.spec.run[..] {
            ensure!(
                !program.contains(' ')
                    || resolve_path(&job.working_directory, program.as_ref()).exists(),
                "the command '{program}' is one word; give each argument by itself, or use shell"
            );
        }
        if let SourceConfig::Lines(lines) = &mut job.source {
            lines.shell = ShellCommand::select_strict(&lines.script).context("list-command")?;
        }
        job.resolve_time_zone()?;
        let account = job
            .spec
            .user
            .as_deref()
            .map(UserAccount::from_name)
            .transpose()?;
        let account_variables = account.iter().flat_map(UserAccount::list_variables);
        job.environment = account_variables
            .chain(read_variables(&job.spec, base_directory)?)
            .collect();
        if let Some(account) = account {
            job.user = select_user_switch(account)?;
        }
        Ok(job)
    }

    /// Rebuilds a job from the spec in the ledger, for inspection only. It has no environment, user
    /// or strict shell, and does not depend on any of them being available.
    pub fn from_stored_spec(spec: JobSpec, base_directory: &Path) -> Result<Self> {
        let mode = get_argument_mode(&spec);
        let command = match &spec.shell {
            Some(script) => {
                CommandTemplate::from_shell(ShellCommand::create_lenient(), script, mode)
            }
            None => CommandTemplate::from_arguments(&spec.run, mode)?,
        };
        Self::assemble(spec, base_directory, command)
    }

    /// Loads the zone that the spec names. Without one, checks the system's if a cron trigger needs it.
    pub(super) fn resolve_time_zone(&mut self) -> Result<()> {
        let name = self.spec.timezone.as_deref();
        self.time_zone = name.map(load_time_zone).transpose()?;
        if self.time_zone.is_none() && matches!(self.trigger, Trigger::Cron(_)) {
            check_system_time_zone()?;
        }
        Ok(())
    }

    /// Fills in every field that needs no look-up.
    pub(super) fn assemble(
        spec: JobSpec,
        base_directory: &Path,
        command: CommandTemplate,
    ) -> Result<Self> {
        let name = spec.name.as_deref().unwrap_or(DEFAULT_NAME).to_owned();
        check_name(&name)?;
        let source = build_source(&name, &spec, base_directory)?;
        let resolve = |path| resolve_path(base_directory, path);
        let output_directory = match (&spec.output_dir, &source) {
            (Some(path), _) => resolve(path),
            (None, SourceConfig::Directory(directory)) if directory.after == After::Move => {
                directory.done.path.clone()
            }
            (None, _) => base_directory.join("out"),
        };
        let default_attempts = if source == SourceConfig::Tick { 1 } else { 3 };
        Ok(Self {
            name,
            is_named: spec.name.is_some(),
            base_directory: base_directory.to_owned(),
            source,
            trigger: match &spec.cron {
                Some(CronArg::Times(cron)) => Trigger::Cron(cron.clone()),
                Some(CronArg::Reboot) => Trigger::Reboot,
                None => Trigger::Interval(
                    spec.interval
                        .map_or(DEFAULT_INTERVAL, |interval| interval.0),
                ),
            },
            catch_up: spec.catch_up.unwrap_or(CatchUp::Always),
            jitter: get_nonzero_duration(spec.jitter),
            time_zone: None,
            command,
            mode: match spec.batch {
                Some(size) => Mode::Batch(size.0 as usize),
                None if spec.worker => Mode::Worker,
                None => Mode::Single,
            },
            parallel: spec.parallel.map_or(1, |count| count.0 as usize),
            max_attempts: spec.attempts.map_or(default_attempts, |count| count.0),
            retry_delay: spec
                .retry_delay
                .map_or(DEFAULT_RETRY_DELAY, |delay| delay.0),
            item_timeout: get_nonzero_duration(spec.item_timeout),
            output: output_directory.into(),
            failure_threshold: spec.failure_threshold.unwrap_or(DEFAULT_FAILURE_THRESHOLD) as usize,
            min_start_interval: spec.rate_limit.map(|rate| rate.get_interval()),
            max_idle: get_nonzero_duration(spec.max_idle),
            retention: get_nonzero_duration(spec.retention),
            on_success: spec.on_success.clone().filter(|script| !script.is_empty()),
            on_failure: spec.on_failure.clone().filter(|script| !script.is_empty()),
            environment: Environment::default(),
            working_directory: spec
                .working_directory
                .as_deref()
                .map_or(base_directory.to_owned(), resolve),
            user: None,
            mail: None,
            stdin: None,
            work_directory: match (&spec.work_dir, spec.executor) {
                (Some(path), _) => Some(resolve(path)),
                (None, Some(ExecutorKind::Slurm)) => Some(base_directory.join(".poll-work")),
                (None, _) => None,
            },
            executor: match spec.executor {
                Some(ExecutorKind::Slurm) => ExecutorConfig::Slurm {
                    sbatch_arguments: spec.sbatch_arg.clone(),
                },
                Some(ExecutorKind::Local) | None => ExecutorConfig::Local,
            },
            spec,
        })
    }
}

/// Maps 0, which turns a limit off, to `None`.
pub(super) fn get_nonzero_duration(value: Option<DurationArg>) -> Option<Duration> {
    value
        .map(|value| value.0)
        .filter(|duration| !duration.is_zero())
}

/// Returns the variables of the env-files, followed by those of `env`.
pub(super) fn read_variables(spec: &JobSpec, base_directory: &Path) -> Result<Vec<Variable>> {
    let mut variables = Vec::new();
    for path in &spec.env_file {
        variables.extend(read_env_file(&resolve_path(base_directory, path))?);
    }
    for assignment in &spec.env {
        variables.push(assignment.to_variable()?);
    }
    Ok(variables)
}

/// Returns `account` if commands must switch to it, and `None` if it is the poller's own. Fails if
/// the poller cannot switch.
pub(super) fn select_user_switch(account: UserAccount) -> Result<Option<Arc<UserAccount>>> {
    if account.is_current() {
        return Ok(None);
    }
    ensure!(
        rustix::process::geteuid().is_root(),
        "only a root poller can run a command as the user '{}'; start it as root or as that user",
        account.name
    );
    Ok(Some(Arc::new(account)))
}

fn check_name(name: &str) -> Result<()> {
    let shown_name = escape_for_display(name);
    ensure!(
        !name.trim().is_empty() && name.len() <= MAX_NAME_BYTES && shown_name == name,
        "a job's name must be 1 to {MAX_NAME_BYTES} printable characters, got '{shown_name:.120}'"
    );
    Ok(())
}

/// Refuses values that parse but cannot be meant.
pub(super) fn check_values(spec: &JobSpec) -> Result<()> {
    if let Some(interval) = spec.interval {
        ensure!(
            !interval.0.is_zero(),
            "interval must be greater than 0, got {interval}; for example, use 100ms"
        );
    }
    if let Some(CronArg::Times(cron)) = &spec.cron {
        ensure!(
            cron.has_occurrence(),
            "cron '{cron}': the day of month never occurs in that month"
        );
    }
    if let Some(zone) = &spec.timezone
        && let Some(offset) = zone.strip_prefix("UTC").or(zone.strip_prefix("GMT"))
        && offset.starts_with(['+', '-'])
    {
        bail!(
            "timezone '{}' is ambiguous, because POSIX inverts the sign of the offset; use a name such as Europe/Berlin",
            escape_for_display(zone)
        );
    }
    if let Some(marker) = &spec.marker {
        ensure!(
            !matches!(marker.as_str(), "" | "." | "..")
                && !marker.contains(['/', '\0'])
                && marker.len() <= 255,
            "marker must be one file name without '/', such as RTAComplete.txt, got '{}'",
            escape_for_display(marker)
        );
    }
    ensure!(
        spec.version_key.is_none() || spec.version_key != spec.key,
        "version-key and key name the same field; set version-key to a field that changes with the content"
    );
    let texts = [
        ("list-command", &spec.list_command),
        ("key", &spec.key),
        ("version-key", &spec.version_key),
    ];
    for (key, text) in texts {
        ensure!(
            text.as_ref().is_none_or(|text| !text.trim().is_empty()),
            "{key} is empty; give it a value"
        );
    }
    let paths = [
        ("dir", &spec.dir),
        ("working-directory", &spec.working_directory),
        ("work-dir", &spec.work_dir),
    ];
    for (key, path) in paths {
        ensure!(
            path.as_ref()
                .is_none_or(|path| !path.as_os_str().is_empty()),
            "{key} is empty; name a directory"
        );
    }
    Ok(())
}

fn get_argument_mode(spec: &JobSpec) -> ArgumentMode {
    if spec.worker {
        ArgumentMode::None
    } else if !spec.has_source() {
        ArgumentMode::OutputOnly
    } else if spec.batch.is_some_and(|size| size.0 > 1) {
        ArgumentMode::Batch
    } else {
        ArgumentMode::Item
    }
}

fn build_source(job_name: &str, spec: &JobSpec, base_directory: &Path) -> Result<SourceConfig> {
    if let Some(path) = &spec.dir {
        let directory = DirectoryConfig::new(job_name, path, spec, base_directory)?;
        return Ok(SourceConfig::Directory(Box::new(directory)));
    }
    if let Some(script) = &spec.list_command {
        return Ok(SourceConfig::Lines(LinesConfig {
            script: script.clone(),
            key: spec.key.clone(),
            version_key: spec.version_key.clone(),
            shell: ShellCommand::create_lenient(),
            timeout: get_nonzero_duration(spec.list_timeout.or(Some(DEFAULT_LIST_TIMEOUT))),
        }));
    }
    if !spec.github.is_empty() {
        return Ok(SourceConfig::GitHub(GitHubConfig::new(spec)?));
    }
    Ok(SourceConfig::Tick)
}
