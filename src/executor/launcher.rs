//! Starts processes, each as the leader of a new session. What all of a job's processes share is
//! converted once.

use super::children::Child;
use crate::config::Job;
use crate::config::environment::Variable;
use crate::config::user::UserAccount;
use crate::daemon::Notifier;
use crate::daemon::sys::{self, Credentials, SpawnRequest, SpawnStep};
use crate::util::text::{escape_for_display, format_os_error};
use rustix::fs::{Gid, MemfdFlags, Uid};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

/// The variables that describe one run. None is inherited, or taken from a job's `env`.
const RUN_VARIABLES: [&str; 10] = [
    "POLL_ITEM",
    "POLL_NAME",
    "POLL_RELATIVE_PATH",
    "POLL_EVENT",
    "POLL_ATTEMPT",
    "POLL_ID",
    "POLL_SCHEDULED_AT",
    "POLL_OUT",
    "POLL_ERROR",
    super::marker::WORKSPACE_VARIABLE,
];
/// The search path if `PATH` is unset.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// The poller's environment: each name with its `NAME=VALUE` entry.
static INHERITED_ENVIRONMENT: LazyLock<Vec<(OsString, CString)>> = LazyLock::new(|| {
    let to_entry = |(name, value): Variable| Some((format_entry(&name, &value).ok()?, name));
    let entries = std::env::vars_os().filter_map(to_entry);
    entries.map(|(entry, name)| (name, entry)).collect()
});

/// Returns a command with the job's working directory and environment, and no variable of a run.
pub fn create_command(program: impl AsRef<OsStr>, job: &Job) -> Command {
    let mut command = Command::new(program);
    for name in Notifier::VARIABLES {
        command.env_remove(name);
    }
    command.envs(job.environment.iter().map(|(name, value)| (name, value)));
    for name in RUN_VARIABLES {
        command.env_remove(name);
    }
    command.env("POLL_JOB", &job.name);
    if !job.working_directory.as_os_str().is_empty() {
        command.current_dir(&job.working_directory);
    }
    command
}

/// Returns the paths at which the program of `command` is looked for, in order. Relative ones
/// start at its working directory.
pub fn list_program_paths(command: &Command) -> Vec<PathBuf> {
    let program = command.get_program();
    if program.as_bytes().contains(&b'/') {
        return vec![program.into()];
    }
    let search_path = match command.get_envs().find(|(name, _)| *name == "PATH") {
        Some((_, value)) => value.map(OsStr::to_owned),
        None => std::env::var_os("PATH"),
    };
    let search_path = search_path.unwrap_or_else(|| DEFAULT_PATH.into());
    let directories = std::env::split_paths(&search_path);
    directories
        .map(|directory| directory.join(program))
        .collect()
}

/// Returns an in-memory file that holds `bytes`, so that a command which never reads its input
/// blocks nothing.
pub fn create_input_file(bytes: &[u8]) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("stdin", MemfdFlags::CLOEXEC)?);
    file.write_all_at(bytes, 0)?;
    Ok(file)
}

fn format_entry(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    let entry = [name.as_bytes(), b"=", value.as_bytes()].concat();
    Ok(CString::new(entry)?)
}

fn to_c_string(text: impl Into<OsString>) -> io::Result<CString> {
    Ok(CString::new(text.into().into_vec())?)
}

/// The standard descriptors of a new process.
pub struct StandardStreams<'a> {
    /// `None` is `/dev/null`.
    pub stdin: Option<BorrowedFd<'a>>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
}

/// What one process gets in addition to its launcher's arguments and environment.
#[derive(Default)]
pub struct Invocation {
    pub arguments: Vec<OsString>,
    /// Each name is in `RUN_VARIABLES`.
    pub variables: Vec<(&'static str, OsString)>,
}

/// A program with its environment, working directory and user.
pub struct Launcher {
    /// The path that was executed last comes first.
    program_paths: Vec<CString>,
    /// Starts with the program's name.
    arguments: Vec<CString>,
    inherited_entries: Vec<&'static CStr>,
    added_entries: Vec<CString>,
    working_directory: Option<CString>,
    user: Option<Arc<UserAccount>>,
}

impl Launcher {
    /// Takes the program, arguments, variables and working directory from `command`.
    pub fn new(command: &Command, user: Option<Arc<UserAccount>>) -> io::Result<Self> {
        let changes = BTreeMap::from_iter(command.get_envs());
        let inherited = INHERITED_ENVIRONMENT.iter();
        let inherited = inherited.filter(|(name, _)| !changes.contains_key(name.as_os_str()));
        let added = changes
            .iter()
            .filter_map(|(name, value)| Some(format_entry(name, (*value)?)));
        let arguments = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        let program_paths = list_program_paths(command).into_iter();
        Ok(Self {
            program_paths: program_paths.map(to_c_string).collect::<io::Result<_>>()?,
            arguments: arguments.map(to_c_string).collect::<io::Result<_>>()?,
            inherited_entries: inherited.map(|(_, entry)| entry.as_c_str()).collect(),
            added_entries: added.collect::<io::Result<_>>()?,
            working_directory: command.get_current_dir().map(to_c_string).transpose()?,
            user,
        })
    }

    /// Starts the program. An error about the working directory or the user has the kind `Other`,
    /// and names it.
    pub fn spawn(&mut self, invocation: Invocation, streams: StandardStreams) -> io::Result<Child> {
        let arguments = invocation.arguments.into_iter().map(to_c_string);
        let arguments = arguments.collect::<io::Result<Vec<_>>>()?;
        let entries = invocation.variables.iter();
        let entries = entries.map(|(name, value)| format_entry(name.as_ref(), value));
        let entries = entries.collect::<io::Result<Vec<_>>>()?;
        let mut environment = self.inherited_entries.clone();
        environment.extend(
            self.added_entries
                .iter()
                .chain(&entries)
                .map(CString::as_c_str),
        );
        if let Some(user) = &self.user {
            // Opening `/dev/stdout` checks the owner of the pipe.
            for stream in [streams.stdout, streams.stderr]
                .into_iter()
                .chain(streams.stdin)
            {
                let (uid, gid) = (
                    Uid::from_raw_unchecked(user.uid),
                    Gid::from_raw_unchecked(user.gid),
                );
                let _ = rustix::fs::fchown(stream, Some(uid), Some(gid));
            }
        }
        let process = sys::spawn_session(&SpawnRequest {
            programs: &self.program_paths,
            arguments: &Vec::from_iter(
                self.arguments
                    .iter()
                    .chain(&arguments)
                    .map(CString::as_c_str),
            ),
            environment: &environment,
            working_directory: self.working_directory.as_deref(),
            credentials: self.user.as_ref().map(|user| Credentials {
                uid: user.uid,
                gid: user.gid,
                groups: &user.groups,
            }),
            stdin: streams.stdin,
            stdout: streams.stdout,
            stderr: streams.stderr,
        })
        .map_err(|(step, error)| self.describe_error(step, error))?;
        self.program_paths[..=process.program_index].rotate_right(1);
        Ok(Child::new(process))
    }

    fn describe_error(&self, step: SpawnStep, error: io::Error) -> io::Error {
        let action = match (step, &self.user, &self.working_directory) {
            (SpawnStep::Credentials, Some(user), _) => {
                format!("switch to user {}", escape_for_display(&user.name))
            }
            (SpawnStep::WorkingDirectory, _, Some(path)) => {
                let path = Path::new(OsStr::from_bytes(path.to_bytes()));
                format!("enter the working directory {}", escape_for_display(path))
            }
            _ => return error,
        };
        io::Error::other(format!("cannot {action}: {}", format_os_error(&error)))
    }
}
