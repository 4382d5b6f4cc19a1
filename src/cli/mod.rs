//! The command line. Each subcommand parses, calls and prints.

mod completions;
mod dry_run;
mod health;
mod history;
mod init;
mod items;
mod logs;
mod man;
mod pause;
mod progress;
mod restart;
mod retry;
mod since;
mod start;
mod status;
mod stop;
mod table;
mod tail;
mod unit;

use crate::config::suggestion::find_close_match;
use crate::config::{Config, GlobalArgs, Job, JobSpec};
use crate::control::selection::UnknownJob;
use crate::control::watchdog::run_task;
use crate::control::{self, StatePaths};
use crate::util::text::{escape_for_display, format_error_chain};
use anyhow::Result;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};
use std::io::Write;
use std::process::ExitCode;

const EXAMPLES: &str = r#"Examples:
  poll start --daemon --dir inbox -- convert {} {out}/{/.}.png
  poll start --interval 5m -- ./backup.sh
  poll status || poll start --daemon      # a keep-alive, with the job in poll.toml"#;

/// Runs a command for each new file, line, GitHub event or tick, and loses none
#[derive(Parser)]
#[command(name = "poll", version, after_help = EXAMPLES, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    subcommand: Subcommand,
    #[command(flatten)]
    global_args: GlobalArgs,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
enum Subcommand {
    /// Run the jobs, in the foreground unless --daemon is given
    Start(Box<start::Start>),
    /// End the poller between items, and wait until it has gone
    Stop(stop::Stop),
    /// Wait for running items, then start a daemon with only these arguments or, given none, its own
    Restart(Box<restart::Restart>),
    /// Reread the config and reopen the logs
    Reload,
    /// Say whether a poller is running (exit 0, else 1) and what it last did
    Status(status::Status),
    /// Say in one line whether it is healthy: exit 0 ok, 1 warning, 2 critical, 3 unknown
    Health(health::Health),
    /// List every known item, its state, and why it is there
    Items(items::Items),
    /// List the attempts of the last 30 days, newest last
    History(history::History),
    /// Run failed, retrying or done items again
    Retry(retry::Retry),
    /// Start no more items until `poll resume`, across restarts too
    Pause(pause::Pause),
    /// Resume the paused jobs or, if none is paused, accept changed mounts
    Resume(pause::Resume),
    /// Start a cycle now
    Wake {
        #[command(flatten)]
        jobs: JobSelection,
        /// Return when the cycle has ended
        #[arg(long)]
        wait: bool,
    },
    /// Show or follow the log, or the event log
    Logs(logs::Logs),
    /// Write a commented poll.toml, unless there is one
    Init,
    /// Print a systemd unit for this config, user, directory and PATH
    Unit(unit::Unit),
    /// Print a shell's completion script
    Completions(completions::Completions),
    /// Write the man pages
    #[command(hide = true)]
    Man(man::Man),
}

#[derive(clap::ValueEnum, Clone, Copy, Default, PartialEq)]
enum Format {
    #[default]
    Text,
    Json,
}

/// The `--job` flag.
#[derive(clap::Args)]
struct JobSelection {
    /// Only this job; repeatable
    #[arg(long = "job", id = "job", value_name = "NAME")]
    names: Vec<String>,
}

/// An error in the arguments or the config.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct UsageError(anyhow::Error);

fn to_usage_error(error: anyhow::Error) -> anyhow::Error {
    UsageError(error).into()
}

fn resolve_state_paths(global_args: &GlobalArgs) -> Result<StatePaths> {
    Ok(StatePaths::new(
        &global_args.resolve_paths().map_err(to_usage_error)?,
    ))
}

/// Returns the jobs of the config, or none if it is missing, invalid or names a mount that hangs.
fn load_config_jobs(global_args: &GlobalArgs) -> Vec<Job> {
    let global_args = global_args.clone();
    match run_task(move || Config::load(&global_args, &JobSpec::default())) {
        Ok(Some(Ok(config))) => config.jobs,
        _ => Vec::new(),
    }
}

/// Ignores write errors: a closed stdout does not change a subcommand's exit code.
fn print_line(line: impl std::fmt::Display) {
    let _ = std::io::stdout().write_all(format!("{line}\n").as_bytes());
}

fn print_error(line: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("poll: {line}\n").as_bytes());
}

/// Builds the whole command tree, for help, man pages and completions. A subcommand's arguments are
/// added lazily, when the doc comments of their structs would replace its description.
fn build_command() -> clap::Command {
    let mut command = Cli::command();
    let descriptions: Vec<_> = command
        .get_subcommands()
        .map(|subcommand| subcommand.get_about().cloned())
        .collect();
    command.build();
    for (subcommand, description) in command.get_subcommands_mut().zip(descriptions) {
        *subcommand = std::mem::take(subcommand)
            .about(description.unwrap_or_default())
            .long_about(None);
    }
    command
}

/// Runs the subcommand in the process's arguments.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return ExitCode::from(report_parse_error(error)),
    };
    let (error_exit_code, usage_exit_code) = match cli.subcommand {
        Subcommand::Status(_) => (4, 2),
        Subcommand::Health(_) => (3, 3),
        _ => (1, 2),
    };
    ExitCode::from(run(cli).unwrap_or_else(|error| {
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return 0;
        }
        print_error(format_error_chain(&error));
        if error.is::<UsageError>() || error.is::<UnknownJob>() {
            usage_exit_code
        } else {
            error_exit_code
        }
    }))
}

fn run(
    Cli {
        subcommand,
        global_args,
    }: Cli,
) -> Result<u8> {
    match subcommand {
        Subcommand::Start(start) => start.run(global_args),
        Subcommand::Stop(stop) => stop.run(&resolve_state_paths(&global_args)?),
        Subcommand::Restart(restart) => restart.run(&global_args),
        Subcommand::Reload => control::reload(&resolve_state_paths(&global_args)?)
            .map(|()| print_line("reloaded"))
            .map(|()| 0),
        Subcommand::Status(status) => status.run(&resolve_state_paths(&global_args)?),
        Subcommand::Health(health) => Ok(health.run(&global_args)),
        Subcommand::Items(items) => items.run(&global_args),
        Subcommand::Retry(retry) => retry.run(&resolve_state_paths(&global_args)?),
        Subcommand::History(history) => history.run(&resolve_state_paths(&global_args)?),
        Subcommand::Pause(pause) => pause.run(&global_args),
        Subcommand::Resume(resume) => resume.run(&global_args),
        Subcommand::Wake { jobs, wait } => {
            control::wake_jobs(&resolve_state_paths(&global_args)?, &jobs.names, wait)?;
            Ok(0)
        }
        Subcommand::Logs(logs) => logs.run(&resolve_state_paths(&global_args)?),
        Subcommand::Init => init::run(&global_args),
        Subcommand::Unit(unit) => unit.run(&global_args),
        Subcommand::Completions(completions) => completions.run(),
        Subcommand::Man(man) => man.run(),
    }
}

/// Prints help unchanged and a parse error as one line. Returns the exit code.
fn report_parse_error(mut error: clap::Error) -> u8 {
    if error.kind() == ErrorKind::DisplayHelp {
        error = build_command().try_get_matches().err().unwrap_or(error);
    }
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        let _ = error.print();
        return error.exit_code() as u8;
    }
    remove_distant_suggestions(&mut error);
    let text = error.to_string();
    let message_lines: Vec<_> = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .filter(|line| !line.is_empty() && !line.contains("as a value, use"))
        .collect();
    let message = message_lines
        .join("; ")
        .replace(":; ", ": ")
        .replace("; [", " [")
        .replace("tip: ", "");
    let subcommand = std::env::args_os()
        .skip(1)
        .find(|argument| {
            argument
                .to_str()
                .is_some_and(<Subcommand as clap::Subcommand>::has_subcommand)
        })
        .unwrap_or_default();
    let is_positional =
        error.kind() == ErrorKind::UnknownArgument && !message.contains("argument '-");
    let hint = if is_positional && (subcommand == "start" || subcommand == "restart") {
        "; put -- before the command"
    } else {
        ""
    };
    let help_command =
        format!("poll {} --help", escape_for_display(&subcommand)).replace("  ", " ");
    print_error(format_args!(
        "{}{hint}; see `{help_command}`",
        escape_for_display(message.trim_start_matches("error: "))
    ));
    if subcommand == "health" { 3 } else { 2 }
}

/// Keeps a suggestion only if it is a close spelling of the invalid argument, or completes it.
fn remove_distant_suggestions(error: &mut clap::Error) {
    for (invalid_kind, suggested_kind) in [
        (ContextKind::InvalidArg, ContextKind::SuggestedArg),
        (
            ContextKind::InvalidSubcommand,
            ContextKind::SuggestedSubcommand,
        ),
    ] {
        let invalid = error
            .get(invalid_kind)
            .map(ToString::to_string)
            .unwrap_or_default();
        let suggestions = match error.remove(suggested_kind) {
            Some(ContextValue::String(suggestion)) => vec![suggestion],
            Some(ContextValue::Strings(suggestions)) => suggestions,
            _ => continue,
        };
        let candidates = || suggestions.iter().map(String::as_str);
        if let Some(suggestion) = find_close_match(&invalid, candidates())
            .or_else(|| candidates().find(|candidate| candidate.starts_with(&invalid)))
        {
            error.insert(suggested_kind, ContextValue::String(suggestion.to_owned()));
        }
    }
}
