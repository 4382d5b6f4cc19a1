//! The command line: the harness's own options, and those that cargo and nextest pass to any test.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches};
use cucumber::gherkin::tagexpr::TagOperation;
use cucumber::tag::Ext;

use super::plan::Case;
use super::tags::parse_tag_expression;
use crate::project::get_project;
use crate::subject::{DEFAULT_SUBJECT_FILE, Mode, parse_timeout};

const AFTER_HELP: &str = "\
Begin with `daemon-check init`, edit daemon-check.toml, and run `daemon-check`.

Exit codes: 0 if no scenario failed unexpectedly; 1 if one did, or an expected failure passed;
2 for an error in the subject, a scenario without a verdict, or a run that judged nothing.";

/// Tests a Linux daemon against life-cycle scenarios: starting, stopping, signals, locks and logs
#[derive(clap::Parser)]
#[command(name = "daemon-check", version, args_override_self = true, after_help = AFTER_HELP)]
pub struct Options {
    /// Run only scenarios whose name contains one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Test the daemon that this file describes; repeat it to compare several [default: daemon-check.toml]
    #[arg(long, value_name = "FILE")]
    pub subject: Vec<PathBuf>,
    /// Run only scenarios that match a tag expression, such as '@must' or 'not @convention'
    #[arg(long, value_name = "EXPRESSION", value_parser = parse_tag_expression)]
    pub tags: Vec<TagOperation>,
    /// Add the scenarios in this directory to the built-in ones; repeatable
    #[arg(long, value_name = "DIR")]
    pub features: Vec<PathBuf>,
    /// Record this run's failures in the subject's expected-failures table
    #[arg(long, conflicts_with_all = ["compare", "self_test"])]
    pub update_baseline: bool,
    /// Print only the comparison table, and exit 0 despite failures [default subjects: tests/subjects]
    #[arg(long)]
    pub compare: bool,
    /// Test the harness itself: each fault of its test daemon must be caught
    #[arg(long, conflicts_with_all = ["subject", "compare", "features"])]
    pub self_test: bool,
    /// Write a JUnit report
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Write a JSON report
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// The limit of each wait, not counting time spent waiting for a CPU [default: the subject's, or 5s]
    #[arg(long, value_name = "DURATION", env = "DAEMON_CHECK_TIMEOUT", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,
    /// Keep the directories of failed scenarios
    #[arg(long)]
    pub keep: bool,
    /// Use a subreaper even where a pid namespace is available
    #[arg(long)]
    pub no_namespace: bool,
    /// How many scenarios run at once [default: 8 per core, at most 32]
    #[arg(long, value_name = "N")]
    test_threads: Option<NonZero<usize>>,
    /// Leave out scenarios whose name contains this
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,
    /// Filters must match the whole name
    #[arg(long)]
    exact: bool,
    /// Print the names and run nothing
    #[arg(long)]
    pub list: bool,
    /// Select only the scenarios that this machine has to skip
    #[arg(long)]
    pub ignored: bool,
    /// Print no line for a scenario that passes
    #[arg(long, short)]
    pub quiet: bool,

    #[arg(long = "nocapture", aliases = ["no-capture", "show-output", "include-ignored"])]
    #[arg(hide = true, action = clap::ArgAction::Count)]
    _libtest_flags: u8,
    #[arg(long = "format", alias = "color", hide = true)]
    _libtest_values: Vec<String>,
}

/// Write a commented subject file
#[derive(clap::Parser)]
#[command(name = "init")]
pub struct InitOptions {
    /// The file to create
    #[arg(default_value = DEFAULT_SUBJECT_FILE)]
    pub file: PathBuf,
    /// How the daemon is run
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
}

pub enum Invocation {
    Init(InitOptions),
    Run(Box<Options>),
}

/// Parses the process's arguments, and exits on a usage error.
pub fn parse_arguments() -> Invocation {
    let mut command = Options::command();
    // In a test binary, `init` is a filter: `cargo test init` passes it to every binary.
    if get_project().is_none() {
        command = command
            .subcommand(InitOptions::command())
            .args_conflicts_with_subcommands(true)
            .disable_help_subcommand(true);
    }
    let matches = command.get_matches();
    let invocation = match matches.subcommand() {
        Some((_, matches)) => InitOptions::from_arg_matches(matches).map(Invocation::Init),
        None => Options::from_arg_matches(&matches).map(|mut options| {
            if get_project().is_none() {
                let files = options
                    .filters
                    .extract_if(.., |filter| filter.ends_with(".toml"));
                options.subject.extend(files.map(PathBuf::from));
            }
            Invocation::Run(Box::new(options))
        }),
    };
    invocation.unwrap_or_else(|error| error.exit())
}

impl Options {
    pub fn selects_case(&self, case: &Case) -> bool {
        let matches_name = |filter: &String| {
            if self.exact {
                case.name == *filter
            } else {
                case.name.contains(filter)
            }
        };
        (self.filters.is_empty() || self.filters.iter().any(matches_name))
            && !self.skip.iter().any(matches_name)
            && self
                .tags
                .iter()
                .all(|expression| expression.eval(&case.scenario.tags))
    }

    /// Returns true in a plain `cargo test`, which runs the project's own scenarios.
    pub fn is_project_run(&self) -> bool {
        get_project().is_some() && self.subject.is_empty() && !self.compare && !self.self_test
    }

    /// Scenarios mostly wait, so many share a core. Each may use inotify, of which a user gets 128.
    pub fn get_concurrency(&self) -> usize {
        let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
        self.test_threads
            .map_or((8 * core_count).min(32), NonZero::get)
    }
}
