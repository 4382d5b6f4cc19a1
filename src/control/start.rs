//! Starting a daemon by running the `poll` program. Forking would not be safe in a caller that has
//! threads.

use anyhow::{Context, Result, anyhow};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// One way to run `poll start`.
#[derive(Clone, Debug)]
pub struct Start {
    /// The path of `poll`, or its name if it is in `PATH`.
    pub program: PathBuf,
    /// What would follow `poll start`.
    pub arguments: Vec<OsString>,
    /// The caller's, unless given.
    pub directory: Option<PathBuf>,
    /// The caller's, unless given.
    pub environment: Option<Vec<(OsString, OsString)>>,
}

impl Start {
    /// `program` is the path of `poll`, or its name if it is in `PATH`.
    pub fn new(
        program: impl Into<PathBuf>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        let arguments = arguments.into_iter().map(Into::into).collect();
        Self {
            program: program.into(),
            arguments,
            directory: None,
            environment: None,
        }
    }

    /// Starts a daemon that appends its output to its log, and returns the pid that holds the
    /// lock. An error is the line that `poll start` printed; no poller is left behind.
    pub fn daemon(&self) -> Result<u32> {
        let output = self
            .build_command("--daemon")
            .output()
            .with_context(|| format!("cannot run {}", self.program.display()))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let pid = stdout
            .strip_prefix("poller started (pid ")
            .and_then(|rest| rest.split(')').next()?.parse().ok());
        pid.ok_or_else(|| {
            anyhow!(
                "{}",
                String::from_utf8_lossy(&output.stderr)
                    .trim()
                    .trim_start_matches("poll: ")
            )
        })
    }

    /// `flag` goes after the other flags, so that it wins, and before the command.
    pub(crate) fn build_command(&self, flag: &str) -> Command {
        let (flags, rest) = self.arguments.split_at(
            self.arguments
                .iter()
                .take_while(|argument| *argument != "--")
                .count(),
        );
        let mut command = Command::new(&self.program);
        command
            .arg("start")
            .args(flags)
            .arg(flag)
            .args(rest)
            .stdin(Stdio::null());
        if let Some(directory) = &self.directory {
            command.current_dir(directory);
        }
        if let Some(environment) = &self.environment {
            command.env_clear().envs(environment.iter().cloned());
        }
        command
    }
}
