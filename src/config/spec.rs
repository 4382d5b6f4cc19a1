//! A job as the user wrote it. Each field is a flag and the key of the same name.

use super::directory::{After, Glob, Sidecar};
use super::environment::{Assignment, deserialize_assignments};
use super::job::ExecutorKind;
use super::schedule::{CatchUp, CronArg};
use super::values::{Count, DurationArg, Rate, one_or_many};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::path::PathBuf;
use std::sync::LazyLock;

const SOURCE: &str = "Source (with none, the command runs once per cycle)";
const WHEN: &str = "Schedule";
const COMMAND: &str = "Command";
const FAILURE: &str = "Failures and alerts";
const DIRECTORY: &str = "With --dir";
const LINES: &str = "With --list-command";
const GITHUB: &str = "With --github";

/// The keys of one job, unvalidated.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct JobSpec {
    /// Each file in this directory is an item
    #[arg(long, help_heading = SOURCE)]
    pub dir: Option<PathBuf>,
    /// Each new line that this script prints is an item
    #[arg(long, value_name = "SCRIPT", help_heading = SOURCE)]
    pub list_command: Option<String>,
    /// Each event on a labelled issue or pull request is an item; repeatable
    #[arg(long, value_name = "[HOST/]OWNER/REPO", help_heading = SOURCE)]
    #[serde(deserialize_with = "one_or_many")]
    pub github: Vec<String>,

    /// Time between cycles [default: 60s]
    #[arg(long, value_name = "D", help_heading = WHEN)]
    pub interval: Option<DurationArg>,
    /// A crontab schedule, or @reboot
    #[arg(long, value_name = "EXPR", help_heading = WHEN)]
    pub cron: Option<CronArg>,
    /// The time zone of --cron, such as Europe/Berlin [default: the system's]
    #[arg(long, value_name = "NAME", help_heading = WHEN)]
    pub timezone: Option<String>,
    /// Whether a missed time runs once, late; with D, only if missed by less [default: true]
    #[arg(long, value_name = "true|false|D", help_heading = WHEN)]
    pub catch_up: Option<CatchUp>,
    /// Delay each scheduled time by a random duration of up to D
    #[arg(long, value_name = "D", help_heading = WHEN)]
    pub jitter: Option<DurationArg>,
    /// On the job's very first cycle, count what is already there as seen
    #[arg(long, help_heading = WHEN)]
    pub skip_existing: bool,

    /// The command. {} is the item, {/} its name, {/.} that without extension, {.} the item
    /// without extension, {//} its directory, and {out} an empty directory for results
    #[arg(last = true, value_name = "COMMAND", help_heading = COMMAND)]
    #[serde(deserialize_with = "one_or_many")]
    pub run: Vec<String>,
    /// A shell script that fails when a step fails, with the item as "$1" and the results directory as "$POLL_OUT"
    #[arg(long, value_name = "SCRIPT", help_heading = COMMAND)]
    pub shell: Option<String>,
    /// The job's name, under which its history is kept [default: default]
    #[arg(long, help_heading = COMMAND)]
    pub name: Option<String>,
    /// Where results move on success [default: the done directory, else out]
    #[arg(long, value_name = "DIR", help_heading = COMMAND)]
    pub output_dir: Option<PathBuf>,
    /// Items at once [default: 1]
    #[arg(short = 'P', long, value_name = "N", help_heading = COMMAND)]
    pub parallel: Option<Count>,
    /// Up to N items per run, as xargs does
    #[arg(long, value_name = "N", help_heading = COMMAND)]
    pub batch: Option<Count>,
    /// Keep the command alive: a JSON line per item in, a line with the outcome back
    #[arg(long, help_heading = COMMAND)]
    pub worker: bool,
    /// Space the starts evenly at this rate, retries included: 5/s, 30/m or 100/h
    #[arg(long, value_name = "N/UNIT", help_heading = COMMAND)]
    pub rate_limit: Option<Rate>,
    /// Set a variable for the job's commands; repeatable
    #[arg(long, value_name = "NAME=VALUE", help_heading = COMMAND)]
    #[serde(skip_serializing, deserialize_with = "deserialize_assignments")]
    pub env: Vec<Assignment>,
    /// Read variables from this file of NAME=VALUE lines; repeatable
    #[arg(long, value_name = "FILE", help_heading = COMMAND)]
    #[serde(deserialize_with = "one_or_many")]
    pub env_file: Vec<PathBuf>,
    /// Where the job's commands run [default: the config's directory]
    #[arg(long, value_name = "DIR", help_heading = COMMAND)]
    pub working_directory: Option<PathBuf>,
    /// Run the job's commands as this user; needs a root poller
    #[arg(long, value_name = "NAME", help_heading = COMMAND)]
    pub user: Option<String>,
    /// Where each attempt runs [default: local]
    #[arg(long, value_name = "KIND", help_heading = COMMAND)]
    pub executor: Option<ExecutorKind>,
    /// An option for sbatch, with --executor slurm; repeatable
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = COMMAND)]
    #[serde(deserialize_with = "one_or_many")]
    pub sbatch_arg: Vec<String>,
    /// Where {out} is created, unless the job claims files [default: ROOT/work; .poll-work with Slurm]
    #[arg(long, value_name = "DIR", help_heading = COMMAND)]
    pub work_dir: Option<PathBuf>,

    /// Attempts before an item has failed [default: 3]
    #[arg(long, value_name = "N", help_heading = FAILURE)]
    pub attempts: Option<Count>,
    /// Delay before the second attempt; it doubles, up to an hour [default: 10s]
    #[arg(long, value_name = "D", help_heading = FAILURE)]
    pub retry_delay: Option<DurationArg>,
    /// Terminate a command that runs longer than this, and count a failed attempt
    #[arg(long, value_name = "D", help_heading = FAILURE)]
    pub item_timeout: Option<DurationArg>,
    /// Later items wait behind one that is retrying or has failed
    #[arg(long, help_heading = FAILURE)]
    pub ordered: bool,
    /// Run this, with $POLL_ERROR, when an item finally fails or the source starts failing
    #[arg(long, value_name = "SCRIPT", help_heading = FAILURE)]
    pub on_failure: Option<String>,
    /// Run this after an item succeeds, for example to ping a dead-man service
    #[arg(long, value_name = "SCRIPT", help_heading = FAILURE)]
    pub on_success: Option<String>,
    /// Back off as a whole when N different items fail in a row; 0 is off [default: 10]
    #[arg(long, value_name = "N", help_heading = FAILURE)]
    pub failure_threshold: Option<u32>,
    /// Make health critical and run --on-failure when no item has succeeded for this long
    #[arg(long, value_name = "D", help_heading = FAILURE)]
    pub max_idle: Option<DurationArg>,

    /// Take only files that match, in any letter case; repeatable
    #[arg(long, value_name = "GLOB", help_heading = DIRECTORY)]
    #[serde(deserialize_with = "one_or_many")]
    pub include: Vec<Glob>,
    /// Ignore files and subdirectories that match; repeatable
    #[arg(long, value_name = "GLOB", help_heading = DIRECTORY)]
    #[serde(deserialize_with = "one_or_many")]
    pub exclude: Vec<Glob>,
    /// Scan subdirectories too
    #[arg(long, help_heading = DIRECTORY)]
    pub recursive: bool,
    /// How long a file must be unchanged [default: 5s; 60s on network and FUSE mounts]
    #[arg(long, value_name = "D", help_heading = DIRECTORY)]
    pub settle: Option<DurationArg>,
    /// A file that must be there too, such as {/}.sha256 or {/.}.done; repeatable
    #[arg(long, value_name = "PATTERN", help_heading = DIRECTORY)]
    #[serde(deserialize_with = "one_or_many")]
    pub sidecar: Vec<Sidecar>,
    /// What happens to a file that is done [default: move]
    #[arg(long, value_name = "WHAT", help_heading = DIRECTORY)]
    pub after: Option<After>,
    /// Where finished files go [default: DIR/done]
    #[arg(long, value_name = "DIR", help_heading = DIRECTORY)]
    pub done_dir: Option<PathBuf>,
    /// Where failed files go [default: DIR/failed]
    #[arg(long, value_name = "DIR", help_heading = DIRECTORY)]
    pub failed_dir: Option<PathBuf>,
    /// Also take dot files and uploaders' temporary names
    #[arg(long, help_heading = DIRECTORY)]
    pub all_files: bool,
    /// Each subdirectory is one item
    #[arg(long, help_heading = DIRECTORY)]
    pub directories: bool,
    /// Wait for a file of this name: in each item with --directories, else beside the files
    #[arg(long, value_name = "NAME", help_heading = DIRECTORY)]
    pub marker: Option<String>,
    /// Delete finished inputs from the done directory this long after completion
    #[arg(long, value_name = "D", help_heading = DIRECTORY)]
    pub retention: Option<DurationArg>,

    /// The lines are JSON objects, and this field identifies an item
    #[arg(long, value_name = "FIELD", help_heading = LINES)]
    pub key: Option<String>,
    /// Run an object again when this field changes; needs --key
    #[arg(long, value_name = "FIELD", help_heading = LINES)]
    pub version_key: Option<String>,
    /// Terminate a listing that runs longer than this; 0 is no limit [default: 5m]
    #[arg(long, value_name = "D", help_heading = LINES)]
    pub list_timeout: Option<DurationArg>,

    /// The label that marks an issue or pull request
    #[arg(long, help_heading = GITHUB)]
    pub label: Option<String>,
    /// A user whose issues and comments count; repeatable
    #[arg(long, value_name = "LOGIN", help_heading = GITHUB)]
    #[serde(deserialize_with = "one_or_many")]
    pub authorized_user: Vec<String>,
}

impl JobSpec {
    /// Returns the keys that are given, as a JSON object. `env` is never included.
    pub fn to_json(&self) -> String {
        static UNSET: LazyLock<Value> = LazyLock::new(|| json!(JobSpec::default()));
        let mut keys = serde_json::to_value(self).unwrap_or_default();
        if let Some(keys) = keys.as_object_mut() {
            keys.retain(|key, value| UNSET[key] != *value);
        }
        keys.to_string()
    }

    pub(super) fn has_source(&self) -> bool {
        self.dir.is_some() || self.list_command.is_some() || !self.github.is_empty()
    }

    pub(super) fn has_command(&self) -> bool {
        self.shell.is_some() || !self.run.is_empty()
    }
}
