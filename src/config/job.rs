//! A validated job, with its defaults filled in. `resolver` constructs it.

use super::command::CommandTemplate;
use super::cron::Cron;
use super::directory::{Destination, DirectoryConfig, PathAliases};
use super::environment::Environment;
use super::github::{GitHubConfig, Repo};
use super::mail::MailConfig;
use super::schedule::CatchUp;
use super::shell::ShellCommand;
use super::spec::JobSpec;
use super::user::UserAccount;
use super::values::resolve_path;
use crate::util::text::escape_for_display;
use anyhow::{Result, ensure};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// Where a job's items come from.
#[derive(Clone, Debug, PartialEq)]
pub enum SourceConfig {
    /// The entries of a directory.
    Directory(Box<DirectoryConfig>),
    /// The lines that a script prints.
    Lines(LinesConfig),
    /// Events on GitHub issues and pull requests.
    GitHub(GitHubConfig),
    /// The schedule: each scheduled time is one item.
    Tick,
}

/// The kind of a job's source, as the ledger and the heartbeat store it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SourceKind {
    /// A directory.
    #[default]
    Dir,
    /// A listing.
    Lines,
    /// Events on GitHub.
    GitHub,
    /// No source: ticks of the clock.
    Tick,
}

impl SourceKind {
    /// Returns the stored name.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The settings of a job that reads a script's output.
#[derive(Clone, Debug, PartialEq)]
pub struct LinesConfig {
    /// The script that prints the listing.
    pub script: String,
    /// The field that identifies an item, if the lines are JSON objects.
    pub key: Option<String>,
    /// The field whose change makes a known key run again.
    pub version_key: Option<String>,
    /// The strict shell that runs `script`.
    pub shell: ShellCommand,
    pub(super) timeout: Option<Duration>,
}

impl LinesConfig {
    /// Returns the time limit of one listing, or `None` for no limit.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.timeout
    }
}

/// The value of `--executor`.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExecutorKind {
    /// A child process of the poller
    Local,
    /// A Slurm job
    Slurm,
}

/// Where a job's attempts run.
#[derive(Clone, Debug, PartialEq)]
pub enum ExecutorConfig {
    /// As child processes of the poller.
    Local,
    /// As Slurm jobs.
    Slurm {
        /// The user's options for `sbatch`.
        sbatch_arguments: Vec<String>,
    },
}

/// When a job scans its source.
#[derive(Clone, Debug, PartialEq)]
pub enum Trigger {
    /// At this interval, from the start of one scan to the start of the next.
    Interval(Duration),
    /// At the times of a crontab schedule.
    Cron(Cron),
    /// Once per boot or container start.
    Reboot,
}

/// How items are passed to processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// One process per item.
    Single,
    /// One process for up to this many items.
    Batch(usize),
    /// Long-lived processes that read items from stdin.
    Worker,
}

/// One source and one command.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    /// The unique name under which its history is kept.
    pub name: String,
    /// Whether `name` was given or derived from a crontab line, rather than defaulted.
    pub is_named: bool,
    /// The keys as given. The ledger stores them, so that `items` can rebuild the job.
    pub spec: JobSpec,
    /// Where the relative paths in `spec` start. Empty for the poller's working directory.
    pub base_directory: PathBuf,
    /// Where its items come from.
    pub source: SourceConfig,
    /// When it scans its source.
    pub trigger: Trigger,
    /// Whether a missed time runs late.
    pub catch_up: CatchUp,
    /// The upper bound of the random delay of each scheduled time.
    pub jitter: Option<Duration>,
    /// The time zone of a cron trigger. `None` follows the system's.
    pub time_zone: Option<TimeZone>,
    /// The program and its arguments. For a script, that is the shell.
    pub command: CommandTemplate,
    /// How items are passed to processes.
    pub mode: Mode,
    /// The maximum number of concurrent runs.
    pub parallel: usize,
    /// The number of failed attempts after which an item has failed.
    pub max_attempts: u32,
    /// The delay before the second attempt.
    pub retry_delay: Duration,
    /// The time limit of one attempt.
    pub item_timeout: Option<Duration>,
    /// Where results are published.
    pub output: Destination,
    /// Consecutive failures of distinct items that open the circuit breaker. 0 disables it.
    pub failure_threshold: usize,
    /// The minimum time between two starts, from `--rate-limit`.
    pub min_start_interval: Option<Duration>,
    /// The time without a success after which health is critical.
    pub max_idle: Option<Duration>,
    /// The time after completion at which an input is deleted from the done directory.
    pub retention: Option<Duration>,
    /// The script to run after an item succeeds.
    pub on_success: Option<String>,
    /// The script to run after an item fails.
    pub on_failure: Option<String>,
    /// Variables added to the poller's own for every command of the job.
    pub environment: Environment,
    /// Where commands run. Empty to inherit the poller's working directory.
    pub working_directory: PathBuf,
    /// The account to switch to. `None` if commands run as the poller's user.
    pub user: Option<Arc<UserAccount>>,
    /// Where a run's output is mailed.
    pub mail: Option<Arc<MailConfig>>,
    /// The command's standard input: the text after `%` in a crontab line.
    pub stdin: Option<Vec<u8>>,
    /// The directory below which a job that claims no files creates `{out}`: `--work-dir`, or
    /// `.poll-work` in the base directory with Slurm. `None` means the state root's.
    pub work_directory: Option<PathBuf>,
    /// Where attempts run.
    pub executor: ExecutorConfig,
}

impl Job {
    /// Returns a stable text that identifies a listing, or a set of repositories with their label.
    /// For a directory job it holds the canonical path; all timers have the same key.
    pub fn get_source_key(&self) -> String {
        let key = match &self.source {
            SourceConfig::Directory(directory) => json!([escape_for_display(&directory.real_path)]),
            SourceConfig::Lines(lines) => json!([lines.script, lines.key]),
            SourceConfig::GitHub(github) => {
                let repositories: BTreeSet<_> = github.repos.iter().map(Repo::get_key).collect();
                json!([repositories, github.label.to_lowercase()])
            }
            SourceConfig::Tick => json!([]),
        };
        format!("{} {key}", self.get_source_kind().as_str())
    }

    /// Returns the time zone of the job's cron trigger.
    pub fn get_time_zone(&self) -> TimeZone {
        self.time_zone.clone().unwrap_or_else(TimeZone::system)
    }

    /// Returns the directory settings, if the source is a directory.
    pub fn get_directory(&self) -> Option<&DirectoryConfig> {
        match &self.source {
            SourceConfig::Directory(directory) => Some(directory),
            _ => None,
        }
    }

    /// Returns true if `full_name` (`OWNER/REPO`) is one of the job's repositories.
    pub fn reads_repository(&self, full_name: &str) -> bool {
        matches!(&self.source, SourceConfig::GitHub(github) if github.reads_repository(full_name))
    }

    /// Returns the variant of `source`.
    pub fn get_source_kind(&self) -> SourceKind {
        match self.source {
            SourceConfig::Directory(_) => SourceKind::Dir,
            SourceConfig::Lines(_) => SourceKind::Lines,
            SourceConfig::GitHub(_) => SourceKind::GitHub,
            SourceConfig::Tick => SourceKind::Tick,
        }
    }

    /// Returns the directories that the job writes to, and its env-files.
    fn list_reserved_paths(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.output.path.clone()];
        paths.extend(self.work_directory.clone());
        paths.extend(
            self.spec
                .env_file
                .iter()
                .map(|path| resolve_path(&self.base_directory, path)),
        );
        if let Some(directory) = self.get_directory()
            && directory.claims_files()
        {
            paths.extend([directory.done.path.clone(), directory.failed.path.clone()]);
        }
        paths
    }
}

/// Fills in `sibling_jobs`, `reserved_paths` and the destinations' `relative_path` of each directory
/// job. `own_files` are the poller's files. Fails if a destination is the job's own directory.
pub fn resolve_shared_directories(jobs: &mut [Job], own_files: &[PathBuf]) -> Result<()> {
    let directories: Vec<DirectoryConfig> = jobs
        .iter()
        .filter_map(Job::get_directory)
        .cloned()
        .collect();
    if directories.is_empty() {
        return Ok(());
    }
    let reserved_paths: BTreeSet<PathBuf> = jobs
        .iter()
        .flat_map(Job::list_reserved_paths)
        .chain(own_files.iter().cloned())
        .collect();
    let reserved_aliases: Vec<_> = reserved_paths
        .iter()
        .map(|path| PathAliases::from_path(path))
        .collect();
    for job in jobs {
        let SourceConfig::Directory(directory) = &mut job.source else {
            continue;
        };
        directory.sibling_jobs = directories
            .iter()
            .filter(|other| other.real_path == directory.real_path)
            .map(|other| other.selection.clone())
            .collect();
        directory.reserved_paths = reserved_aliases
            .iter()
            .filter_map(|aliases| directory.get_relative_path(aliases))
            .filter(|relative_path| !relative_path.as_os_str().is_empty())
            .collect();
        [
            directory.done.relative_path,
            directory.failed.relative_path,
            job.output.relative_path,
        ] = [&directory.done, &directory.failed, &job.output].map(|destination| {
            directory.get_relative_path(&PathAliases::from_path(&destination.path))
        });
        for destination in [&directory.done, &directory.failed, &job.output] {
            ensure!(
                destination.relative_path.as_deref() != Some(Path::new("")),
                "job '{}' would take its own results in {} for new files; send them to another directory",
                job.name,
                escape_for_display(&destination.path)
            );
        }
    }
    Ok(())
}
