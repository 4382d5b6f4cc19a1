//! `poll restart`. The running poller is stopped only once the new one's arguments have passed
//! their checks.

use super::{print_line, resolve_state_paths, start::Start, to_usage_error};
use crate::config::{GlobalArgs, Settings};
use crate::control::{self, Status};
use anyhow::{Context, Result, anyhow, ensure};
use procfs::process::Process;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

#[derive(clap::Args)]
#[command(mut_args(|flag| match flag.get_id().as_str() {
    "daemon" | "foreground" | "once" | "dry_run" => flag.hide(true),
    _ => flag,
}))]
pub struct Restart {
    /// End running commands instead of waiting for them
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    start: Start,
}

impl Restart {
    pub fn run(self, global_args: &GlobalArgs) -> Result<u8> {
        if self.start.once || self.start.foreground || self.start.dry_run {
            return Err(to_usage_error(anyhow!(
                "restart always starts a daemon; remove --once, --foreground and --dry-run"
            )));
        }
        let paths = resolve_state_paths(global_args)?;
        let status = control::status(&paths)?;
        let mut start = control::Start::new(
            std::env::current_exe()?,
            strip_subcommand(std::env::args_os(), &["restart", "--force"]),
        );
        if status.running {
            let pid = status
                .pid
                .context("the poller runs in another pid namespace; restart it there")?;
            let process = Process::new(pid as i32)
                .ok()
                .filter(|process| process.uid().ok() == Some(rustix::process::geteuid().as_raw()));
            let process = process.with_context(|| {
                format!("the poller (pid {pid}) is another user's; restart it as that user")
            })?;
            let arguments = process.cmdline()?;
            let is_daemon = status.heartbeat.as_ref().map_or(
                arguments.iter().any(|word| word == "--daemon"),
                |heartbeat| heartbeat.daemon,
            );
            ensure!(
                is_daemon,
                "the poller (pid {pid}) runs in the foreground; restart it where it was started, or use `poll reload`"
            );
            if !self.has_new_arguments(global_args, &status) {
                let words = std::fs::read(format!("/proc/{pid}/cmdline"))?;
                let words = words
                    .strip_suffix(b"\0")
                    .unwrap_or(&words)
                    .split(|&byte| byte == 0);
                start.arguments = strip_subcommand(
                    words.map(|word| std::os::unix::ffi::OsStringExt::from_vec(word.to_vec())),
                    &["start"],
                );
                (start.directory, start.environment) = (
                    Some(process.cwd()?),
                    Some(process.environ()?.into_iter().collect()),
                );
            }
        }
        let checked = start.build_command("--check").status()?;
        if !checked.success() {
            return Ok(checked.code().unwrap_or(1) as u8);
        }
        if let Some(stopping) = control::stop(&paths, self.force)? {
            super::stop::wait_for_exit(&stopping, &paths, Duration::MAX);
            print_line(format_args!("poller stopped (pid {})", stopping.pid));
        }
        Err(start.build_command("--daemon").exec()).context("cannot start the new poller")
    }

    /// Flags that only print_line which poller is meant are not arguments for the new one.
    fn has_new_arguments(&self, global_args: &GlobalArgs, status: &Status) -> bool {
        let running_config = status.heartbeat.as_ref().and_then(|heartbeat| {
            Path::new(&heartbeat.directory)
                .join(heartbeat.config.as_ref()?)
                .canonicalize()
                .ok()
        });
        let is_new_config = global_args
            .config
            .as_ref()
            .is_some_and(|given| given.canonicalize().ok() != running_config);
        let settings = Settings {
            pidfile: None,
            status_file: None,
            ..global_args.settings.clone()
        };
        is_new_config
            || settings != Settings::default()
            || self.start
                != Start {
                    daemon: self.start.daemon,
                    ..Start::default()
                }
    }
}

/// Returns `line` without the program's name and the first occurrence of each of `words`.
fn strip_subcommand(line: impl Iterator<Item = OsString>, words: &[&str]) -> Vec<OsString> {
    let mut line: Vec<_> = line.skip(1).collect();
    for word in words {
        if let Some(index) = line
            .iter()
            .take_while(|given| *given != "--")
            .position(|given| given == word)
        {
            line.remove(index);
        }
    }
    // The caller adds `--daemon` again, so it must not accumulate.
    let flags = line.iter().take_while(|given| *given != "--").count();
    let rest = line.split_off(flags);
    line.into_iter()
        .filter(|flag| flag != "--daemon" && flag != "--foreground")
        .chain(rest)
        .collect()
}
