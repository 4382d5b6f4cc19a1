//! A subject: the TOML file that says how to drive one daemon. `docs/harness.md` lists its keys.

pub mod baseline;
pub mod template;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use nix::unistd::{User, geteuid};
use serde::{Deserialize, Deserializer};

use baseline::ExpectedFailure;

/// The subject file that `init` writes, and that is read without `--subject`.
pub const DEFAULT_SUBJECT_FILE: &str = "daemon-check.toml";

/// How the daemon is run.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// `start` detaches the daemon and returns
    #[default]
    Forking,
    /// `start` is the daemon, as under runit or systemd's Type=simple
    Foreground,
    /// As foreground, with sd_notify(3) messages, as under systemd's Type=notify
    Notify,
    /// As foreground, as the first process of a container
    Pid1,
}

/// A key of the subject whose value is a shell command.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    Deserialize,
    serde::Serialize,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum CommandKey {
    Setup,
    Start,
    Ready,
    Stop,
    Status,
    BreakStartup,
    WriteLog,
    ReopenLog,
    SpawnChild,
}

impl CommandKey {
    /// The commands that every scenario needs in order to start the daemon.
    pub const STARTUP_KEYS: [Self; 3] = [Self::Setup, Self::Start, Self::Ready];
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Subject {
    pub name: String,
    #[serde(default)]
    pub mode: Mode,
    pub version: Option<String>,
    #[serde(default)]
    pub needs: Vec<String>,
    pub user: Option<String>,
    #[serde(default, deserialize_with = "deserialize_timeout")]
    pub timeout: Option<Duration>,
    setup: Option<CommandLine>,
    pub start: CommandLine,
    ready: Option<CommandLine>,
    stop: Option<CommandLine>,
    status: Option<CommandLine>,
    pub pidfile: Option<RelativePath>,
    pub log: Option<RelativePath>,
    pub heartbeat: Option<RelativePath>,
    break_startup: Option<CommandLine>,
    write_log: Option<CommandLine>,
    reopen_log: Option<CommandLine>,
    spawn_child: Option<CommandLine>,
    #[serde(default)]
    pub files: BTreeMap<RelativePath, String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Keyed by scenario title.
    #[serde(default)]
    pub expected_failures: BTreeMap<String, ExpectedFailure>,
    /// The subject file, as the user named it.
    #[serde(skip)]
    pub path: PathBuf,
    /// The absolute directory of the subject file.
    #[serde(skip)]
    pub directory: PathBuf,
}

impl Subject {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read the subject file {}", path.display()))?;
        let mut subject = Self::parse(&text, path)?;
        subject.directory = path.canonicalize()?;
        subject.directory.pop();
        subject
            .resolve_user()
            .with_context(|| path.display().to_string())?;
        Ok(subject)
    }

    /// Parses `text`. Errors name `path` and the line.
    pub fn parse(text: &str, path: &Path) -> anyhow::Result<Self> {
        let mut subject: Self = toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = 1 + text
                .bytes()
                .take(offset)
                .filter(|byte| *byte == b'\n')
                .count();
            anyhow!("{}:{line}: {}", path.display(), error.message())
        })?;
        ensure!(
            subject.mode != Mode::Forking || subject.pidfile.is_some(),
            "{}:1: missing field `pidfile`; for a daemon that does not fork, set mode = \"foreground\"",
            path.display()
        );
        subject.path = path.into();
        Ok(subject)
    }

    pub fn get_command(&self, key: CommandKey) -> Option<&str> {
        let command = match key {
            CommandKey::Start => return Some(&self.start.0),
            CommandKey::Setup => &self.setup,
            CommandKey::Ready => &self.ready,
            CommandKey::Stop => &self.stop,
            CommandKey::Status => &self.status,
            CommandKey::BreakStartup => &self.break_startup,
            CommandKey::WriteLog => &self.write_log,
            CommandKey::ReopenLog => &self.reopen_log,
            CommandKey::SpawnChild => &self.spawn_child,
        };
        command.as_ref().map(|line| line.0.as_str())
    }

    /// Returns the account to switch to: `None` without a `user` key, or when not run by root.
    pub fn resolve_user(&self) -> anyhow::Result<Option<User>> {
        match &self.user {
            Some(name) if geteuid().is_root() => {
                let user = User::from_name(name)?;
                Ok(Some(user.with_context(|| {
                    format!("user = {name:?}: no such user")
                })?))
            }
            _ => Ok(None),
        }
    }
}

/// Parses a duration such as `5s`, which must be positive and at most a day.
pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text)
        .map_err(|error| format!("invalid timeout '{text}': {error}"))?;
    if timeout.is_zero() || timeout > Duration::from_hours(24) {
        return Err(format!(
            "timeout must be greater than 0 and at most 24h, got '{text}'"
        ));
    }
    Ok(timeout)
}

fn deserialize_timeout<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let timeout = parse_timeout(&String::deserialize(input)?);
    timeout.map(Some).map_err(serde::de::Error::custom)
}

/// Non-empty shell source, without surrounding white space.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct CommandLine(pub String);

impl TryFrom<String> for CommandLine {
    type Error = &'static str;

    fn try_from(line: String) -> Result<Self, Self::Error> {
        match line.trim() {
            "" => Err("the command is empty; fill it in or remove the key"),
            line if line.contains('\0') => Err("a command cannot contain a NUL character"),
            line => Ok(Self(line.replace("\r\n", "\n"))),
        }
    }
}

/// A path inside the scenario's root. Scenarios delete and overwrite these files, so a subject
/// must not be able to name those of a daemon in production.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct RelativePath(String);

impl TryFrom<String> for RelativePath {
    type Error = String;

    fn try_from(path: String) -> Result<Self, String> {
        let is_plain = |component| matches!(component, Component::Normal(_) | Component::CurDir);
        let parsed = Path::new(&path);
        if parsed.file_name().is_some()
            && !path.contains(['$', '\0'])
            && parsed.components().all(is_plain)
        {
            Ok(Self(path))
        } else {
            Err(format!(
                "`{path}` must be a plain path relative to the temporary root"
            ))
        }
    }
}

impl AsRef<Path> for RelativePath {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_with_line(line: &str) -> anyhow::Result<Subject> {
        Subject::parse(
            &format!("name = 'x'\nstart = 'x'\n{line}\n"),
            Path::new("s.toml"),
        )
    }

    #[test]
    fn only_the_forking_mode_requires_a_pidfile() {
        assert!(parse_with_line("mode = 'forking'").is_err());
        for mode in ["foreground", "notify", "pid1"] {
            assert_eq!(
                parse_with_line(&format!("mode = '{mode}'"))
                    .unwrap()
                    .mode
                    .to_string(),
                mode
            );
        }
    }

    #[test]
    fn invalid_values_are_reported_with_their_line() {
        for line in [
            "mode = 'simple'",
            "timeout = '0s'",
            "timeout = 5",
            "stop = ' '",
            "log = '/var/log/x'",
            "log = '.'",
        ] {
            let message = parse_with_line(line).unwrap_err().to_string();
            assert!(message.starts_with("s.toml:3: "), "{line}: {message}");
        }
    }

    #[test]
    fn a_byte_order_mark_and_crlf_are_accepted() {
        let text = "\u{feff}name = 'x'\r\nmode = 'notify'\r\nstart = '''\r\na\r\nb\r\n'''";
        assert_eq!(
            Subject::parse(text, Path::new("s.toml")).unwrap().start.0,
            "a\nb"
        );
    }
}
