//! Flags, environment, `poll.toml` and crontabs, resolved into one validated [`Config`].

pub mod command;
pub mod cron;
mod crontab;
pub mod directory;
mod env_file;
pub mod environment;
mod file;
pub mod github;
pub mod http;
pub mod job;
pub mod mail;
mod resolver;
pub mod schedule;
pub mod shell;
mod spec;
pub mod suggestion;
#[cfg(test)]
mod tests;
mod text_file;
mod time_zone;
pub mod user;
mod validation;
pub mod values;

pub use job::Job;
pub use spec::JobSpec;

use crate::util::text::escape_for_display;
use anyhow::{Context, Result, bail, ensure};
use crontab::{CrontabFormat, CrontabPath};
use file::{ConfigFile, FileContent};
use http::Http;
use serde::Deserialize;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use values::{ByteSize, DurationArg, one_or_many, resolve_path};

const DEFAULT_LOG_MAX_BYTES: u64 = 10 << 20;
const MAX_JOB_COUNT: usize = 10_000;
const MAX_LISTED_NAMES: usize = 50;
const FILES_HEADING: &str = "Files";
const CRONTABS_HEADING: &str = "Crontabs";
const LIMITS_HEADING: &str = "Limits";

/// The flags that locate a poller. Every subcommand takes them.
#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
pub struct GlobalArgs {
    /// The config [default: poll.toml]
    #[arg(long, env = "POLL_CONFIG", value_name = "FILE", global = true, help_heading = FILES_HEADING)]
    pub config: Option<PathBuf>,
    /// The poller's own directory [default: .poll beside the config]
    #[arg(long, env = "POLL_STATE_ROOT", value_name = "DIR", global = true, help_heading = FILES_HEADING)]
    pub state_root: Option<PathBuf>,
    /// The flags that are also config keys.
    #[command(flatten)]
    pub settings: Settings,
    /// Only `start` has these flags, and it fills them in.
    #[arg(skip)]
    pub http: Http,
    /// Only `start` has these flags, and it fills them in.
    #[arg(skip)]
    pub start: StartSettings,
}

/// Flags of `start` that are also keys at the top of the config.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct StartSettings {
    /// Run each line of this crontab as a job; repeatable
    #[arg(long, value_name = "FILE", help_heading = CRONTABS_HEADING)]
    #[serde(deserialize_with = "one_or_many")]
    pub crontab: Vec<PathBuf>,
    /// The same for a crontab with a user column, or a directory of them such as /etc/cron.d
    #[arg(long, value_name = "FILE", help_heading = CRONTABS_HEADING)]
    #[serde(deserialize_with = "one_or_many")]
    pub system_crontab: Vec<PathBuf>,
    /// Rotate the logs in the state root at this size; 0 is off [default: 10MiB]
    #[arg(long, value_name = "SIZE", help_heading = LIMITS_HEADING)]
    pub log_max_size: Option<ByteSize>,
    /// Force a stop that takes longer than this
    #[arg(long, value_name = "D", help_heading = LIMITS_HEADING)]
    pub stop_timeout: Option<DurationArg>,
}

impl StartSettings {
    fn list_crontabs(&self, base_directory: &Path) -> Vec<CrontabPath> {
        let user_crontabs = self.crontab.iter().map(|path| (path, CrontabFormat::User));
        let system_crontabs = self
            .system_crontab
            .iter()
            .map(|path| (path, CrontabFormat::System));
        user_crontabs
            .chain(system_crontabs)
            .map(|(path, format)| CrontabPath {
                path: resolve_path(base_directory, path),
                format,
            })
            .collect()
    }
}

/// Flags of every subcommand that are also keys at the top of the config.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The pid and the lock [default: ROOT/poll.pid]
    #[arg(long, value_name = "FILE", global = true, help_heading = FILES_HEADING)]
    pub pidfile: Option<PathBuf>,
    /// The heartbeat [default: ROOT/poll-status.json]
    #[arg(long, value_name = "FILE", global = true, help_heading = FILES_HEADING)]
    pub status_file: Option<PathBuf>,
    /// The log [default: ROOT/logs/poller.out for a daemon, else stdout]
    #[arg(long, value_name = "FILE", global = true, help_heading = FILES_HEADING)]
    pub logfile: Option<PathBuf>,
    /// Whether to write ROOT/logs/events.jsonl [default: true]
    #[arg(long, value_name = "BOOL", global = true, help_heading = FILES_HEADING)]
    pub event_log: Option<bool>,
}

/// The state root, and the files that are configured outside it. Paths are not canonicalized.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Paths {
    /// The state root.
    pub root: PathBuf,
    /// The pidfile, unless it is the default.
    pub pidfile: Option<PathBuf>,
    /// The heartbeat, unless it is the default.
    pub status_file: Option<PathBuf>,
    /// The log, unless it is the default.
    pub logfile: Option<PathBuf>,
}

impl Paths {
    /// Returns the poller's own files, including `config`. They are never items.
    pub fn list_own_files(&self, config: Option<&PathBuf>) -> Vec<PathBuf> {
        let paths = [
            Some(&self.root),
            self.pidfile.as_ref(),
            self.status_file.as_ref(),
            self.logfile.as_ref(),
            config,
        ];
        paths.into_iter().flatten().cloned().collect()
    }
}

impl GlobalArgs {
    fn read_config_file(&self) -> Result<Option<ConfigFile>> {
        let default_path = Path::new("poll.toml");
        match &self.config {
            Some(path) => ConfigFile::read(path).map(Some),
            None if default_path.symlink_metadata().is_ok() => {
                ConfigFile::read(default_path).map(Some)
            }
            None => Ok(None),
        }
    }

    /// Returns the poller's paths. An error in the config matters only if it hides the state root.
    pub fn resolve_paths(&self) -> Result<Paths> {
        match self.read_config_file() {
            Err(_) if self.state_root.is_some() => self.resolve_paths_with(None),
            file => self.resolve_paths_with(file?.as_ref()),
        }
    }

    fn resolve_paths_with(&self, file: Option<&ConfigFile>) -> Result<Paths> {
        let base_directory = file.map_or(Path::new(""), ConfigFile::get_directory);
        let select_path = |flag: &Option<PathBuf>, keys: &[&str]| match (flag, file) {
            (None, Some(file)) => anyhow::Ok(
                file.recover_path(keys)?
                    .map(|path| resolve_path(base_directory, &path)),
            ),
            _ => Ok(flag.as_ref().map(|path| resolve_path(Path::new(""), path))),
        };
        let root = select_path(&self.state_root, &["state", "root"])?
            .unwrap_or_else(|| base_directory.join(".poll"));
        ensure!(
            !root.as_os_str().is_empty(),
            "the state root is empty; name a directory"
        );
        Ok(Paths {
            root,
            pidfile: select_path(&self.settings.pidfile, &["pidfile"]).unwrap_or_default(),
            status_file: select_path(&self.settings.status_file, &["status-file"])
                .unwrap_or_default(),
            logfile: select_path(&self.settings.logfile, &["logfile"]).unwrap_or_default(),
        })
    }
}

/// Everything that a poller is configured with.
#[derive(Clone, Debug)]
pub struct Config {
    /// The config file, if there is one.
    pub file: Option<PathBuf>,
    /// The state root and its files.
    pub paths: Paths,
    /// Whether the event log is written.
    pub event_log: bool,
    /// The HTTP listener's settings.
    pub http: Http,
    /// The size in bytes at which the logs in the state root rotate. `None` disables rotation.
    pub log_max_size: Option<u64>,
    /// The time after which a graceful stop becomes a forced one.
    pub stop_timeout: Option<Duration>,
    /// The jobs to run, in config order.
    pub jobs: Vec<Job>,
    /// The configured jobs that [`Config::select_jobs`] left out.
    pub unselected_jobs: Vec<Job>,
    /// Probable mistakes that do not prevent a start, for the log.
    pub warnings: Vec<String>,
}

impl Config {
    /// Loads and validates the config. A job in `job_flags`, or a crontab in `arguments`, replaces
    /// the file's jobs and crontabs.
    pub fn load(arguments: &GlobalArgs, job_flags: &JobSpec) -> Result<Self> {
        let file = arguments.read_config_file()?;
        let content = file
            .as_ref()
            .map(ConfigFile::parse)
            .transpose()?
            .unwrap_or_default();
        let base_directory = file
            .as_ref()
            .map_or(Path::new(""), ConfigFile::get_directory);

        let mut crontabs = arguments.start.list_crontabs(Path::new(""));
        let (mut jobs, warnings) = match &file {
            Some(file) if crontabs.is_empty() && *job_flags == JobSpec::default() => {
                crontabs = content.start.list_crontabs(base_directory);
                load_file_jobs(file, &content, &crontabs)?
            }
            Some(file) if crontabs.is_empty() && !job_flags.has_command() => bail!(
                "a job's flags replace the jobs in {}; set this there, or add -- COMMAND or --shell SCRIPT",
                escape_for_display(&file.path)
            ),
            _ => load_flag_jobs(
                job_flags,
                &crontabs,
                &content.crontab_defaults,
                base_directory,
            )?,
        };
        // A crontab whose lines are all commented out is valid, so that a reload can stop them.
        ensure!(
            !jobs.is_empty() || !crontabs.is_empty(),
            "there is no job; give one (poll start --dir inbox -- COMMAND) or add a [[job]] to poll.toml (poll init)"
        );
        check_job_count(jobs.len())?;
        jobs.shrink_to_fit();

        let paths = arguments.resolve_paths_with(file.as_ref())?;
        let http = arguments.http.merge_keys(content.http, base_directory)?;
        let file = file.map(|file| file.path);
        let mut own_files = paths.list_own_files(file.as_ref());
        own_files.extend(http.webhook_secret_file.clone());
        own_files.extend(crontabs.into_iter().map(|crontab| crontab.path));
        job::resolve_shared_directories(&mut jobs, &own_files)?;

        let log_max_size = arguments.start.log_max_size.or(content.start.log_max_size);
        let log_max_bytes = log_max_size.map_or(DEFAULT_LOG_MAX_BYTES, |size| size.0);
        Ok(Self {
            file,
            paths,
            event_log: arguments
                .settings
                .event_log
                .or(content.settings.event_log)
                .unwrap_or(true),
            http,
            log_max_size: (log_max_bytes > 0).then_some(log_max_bytes),
            stop_timeout: resolver::get_nonzero_duration(
                arguments.start.stop_timeout.or(content.start.stop_timeout),
            ),
            jobs,
            unselected_jobs: Vec::new(),
            warnings,
        })
    }

    /// Keeps the jobs in `names` and moves the others to `unselected_jobs`. An empty `names` keeps
    /// all. Fails, listing the configured names, if a name is unknown.
    pub fn select_jobs(&mut self, names: &[String]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let known_names: Vec<_> = self.jobs.iter().map(|job| job.name.as_str()).collect();
        if let Some(unknown) = names
            .iter()
            .find(|name| !known_names.contains(&name.as_str()))
        {
            let mut list = known_names[..known_names.len().min(MAX_LISTED_NAMES)].join(", ");
            if known_names.len() > MAX_LISTED_NAMES {
                list += &format!(" and {} more", known_names.len() - MAX_LISTED_NAMES);
            }
            bail!(
                "no job is named '{}'; the jobs are: {list}",
                escape_for_display(unknown)
            );
        }
        let unselected_jobs = self.jobs.extract_if(.., |job| !names.contains(&job.name));
        self.unselected_jobs.extend(unselected_jobs);
        Ok(())
    }
}

fn check_job_count(job_count: usize) -> Result<()> {
    ensure!(
        job_count <= MAX_JOB_COUNT,
        "there are more than {MAX_JOB_COUNT} jobs; spread them over several pollers"
    );
    Ok(())
}

/// Returns the jobs of the config's tables, followed by those of its `crontabs`, and any warnings.
fn load_file_jobs(
    file: &ConfigFile,
    content: &FileContent,
    crontabs: &[CrontabPath],
) -> Result<(Vec<Job>, Vec<String>)> {
    check_job_count(content.jobs.len())?;
    let mut jobs = Vec::new();
    let mut names = HashSet::new();
    for spec in &content.jobs {
        let format_location = || file.format_location(spec.span().start);
        let job =
            Job::new(spec.get_ref().clone(), file.get_directory()).with_context(format_location)?;
        ensure!(
            names.insert(job.name.clone()),
            "{}: a second job is named '{}'; give each job its own name",
            format_location(),
            job.name
        );
        jobs.push(job);
    }
    let warnings = crontab::append_jobs(
        &mut jobs,
        crontabs,
        &content.crontab_defaults,
        file.get_directory(),
    )?;
    Ok((jobs, warnings))
}

/// Returns the jobs given on the command line, and any warnings. Beside a crontab, `job_flags`
/// without a command apply to each of its lines, in place of `file_defaults`.
fn load_flag_jobs(
    job_flags: &JobSpec,
    crontabs: &[CrontabPath],
    file_defaults: &JobSpec,
    file_directory: &Path,
) -> Result<(Vec<Job>, Vec<String>)> {
    let mut jobs = Vec::new();
    if *job_flags != JobSpec::default() {
        if !crontabs.is_empty() && !job_flags.has_command() {
            let warnings = crontab::append_jobs(&mut jobs, crontabs, job_flags, Path::new(""))?;
            return Ok((jobs, warnings));
        }
        jobs.push(Job::new(job_flags.clone(), Path::new(""))?);
    }
    let warnings = crontab::append_jobs(&mut jobs, crontabs, file_defaults, file_directory)?;
    Ok((jobs, warnings))
}
