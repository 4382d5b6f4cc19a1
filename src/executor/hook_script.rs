//! Checks and starts the script of a hook.

use super::arguments::ItemVariables;
use super::launcher::{Invocation, Launcher, create_command};
use super::session::Session;
use crate::config::Job;
use crate::config::shell::ShellCommand;
use crate::model::{Hook, HookKind, ProcessIdentity};
use crate::util::lock_mutex;
use crate::util::text::{escape, format_os_error};
use anyhow::{Result, bail};
use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::Mutex;

/// Makes the shell wait for a line on stdin, and exit if the poller dies first. It has no newline,
/// so the script keeps its line numbers.
const SCRIPT_PREFIX: &str = "read -r POLL_START || exit; unset POLL_START; exec </dev/null; ";

/// Returns the name of the option that sets the script of `kind`.
pub fn get_option_name(kind: HookKind) -> &'static str {
    match kind {
        HookKind::Failure => "on-failure",
        HookKind::Success => "on-success",
    }
}

/// Returns the script of `kind`, if `job` has one.
pub fn get_script(job: &Job, kind: HookKind) -> Option<&str> {
    match kind {
        HookKind::Failure => job.on_failure.as_deref(),
        HookKind::Success => job.on_success.as_deref(),
    }
}

/// Fails if the shell cannot parse a hook of `job`. Each distinct script is parsed once.
pub fn check_hook_syntax(job: &Job) -> Result<()> {
    static VALID_SCRIPTS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    for kind in [HookKind::Failure, HookKind::Success] {
        let Some(script) = get_script(job, kind) else {
            continue;
        };
        if lock_mutex(&VALID_SCRIPTS).contains(script) {
            continue;
        }
        let option = get_option_name(kind);
        match find_syntax_error(script) {
            Ok(None) => _ = lock_mutex(&VALID_SCRIPTS).insert(script.to_owned()),
            Ok(Some(message)) => {
                bail!("the --{option} script is invalid: {message}; correct its syntax")
            }
            Err(error)
                if let ErrorKind::ArgumentListTooLong | ErrorKind::InvalidInput = error.kind() =>
            {
                let cause = format_os_error(&error);
                bail!("the --{option} script cannot be run: {cause}; move it into a file")
            }
            // Any other error may be temporary, and is reported when the hook runs.
            Err(_) => {}
        }
    }
    Ok(())
}

/// Runs `sh -n`, and returns the first line of its error.
fn find_syntax_error(script: &str) -> io::Result<Option<String>> {
    let shell = ShellCommand::create_lenient();
    let mut child = Command::new(shell.program)
        .arg("-n")
        .args(shell.arguments)
        .arg([SCRIPT_PREFIX, script].concat())
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut output = Vec::new();
    if let Some(mut stderr) = child.stderr.take() {
        let _ = stderr.read_to_end(&mut output);
    }
    // The exit status is lost if SIGCHLD is ignored. The output then decides.
    if child.wait().is_ok_and(|status| status.success()) || output.is_empty() {
        return Ok(None);
    }
    Ok(output.split(|&byte| byte == b'\n').next().map(escape))
}

/// Starts a shell for `hook`. `script` begins only after `store_identity` has returned.
pub fn spawn_hook(
    job: &Job,
    script: &str,
    hook: &Hook,
    store_identity: impl FnOnce(ProcessIdentity),
) -> io::Result<Session> {
    let shell = ShellCommand::create_lenient();
    let mut command = create_command(shell.program, job);
    let script = [SCRIPT_PREFIX, script].concat();
    command.args(shell.arguments).args([&script, "sh"]);
    let mut invocation = Invocation::default();
    if let Some(item) = &hook.item {
        invocation.arguments.push(item.argument.clone());
        invocation.variables = ItemVariables::from_hook_item(item).list_variables(job);
    }
    if let Some(error) = &hook.error {
        invocation.variables.push(("POLL_ERROR", error.into()));
    }
    let label = format!("[{}] {}", job.name, get_option_name(hook.kind));
    let mut launcher = Launcher::new(&command, job.user.clone())?;
    let (reader, mut writer) = io::pipe()?;
    let stdin = Some(reader.as_fd());
    let session = Session::spawn(&mut launcher, invocation, stdin, None, &label)?;
    store_identity(session.identity);
    writer.write_all(b"\n")?;
    Ok(session)
}
