//! Selects the shell that runs a script.

use anyhow::{Context, Result};
use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

const SYSTEM_SHELL: &str = "/bin/sh";
const PIPEFAIL_OPTIONS: &[&str] = &["-e", "-o", "pipefail", "-c"];
/// Makes bash match dash, the `/bin/sh` that it replaces: no start-up file, errexit inside command
/// substitutions, and an `echo` that expands backslashes.
const BASH_OPTIONS: &[&str] = &["--norc", "-O", "inherit_errexit", "-O", "xpg_echo"];

/// A shell with its leading arguments. The script is the next argument.
#[derive(Clone, Debug, PartialEq)]
pub struct ShellCommand {
    /// The absolute path of the shell.
    pub program: String,
    /// The options, ending with `-c`.
    pub arguments: Vec<String>,
}

impl ShellCommand {
    fn new(program: &str, arguments: &[&str]) -> Self {
        Self {
            program: program.into(),
            arguments: arguments.iter().map(ToString::to_string).collect(),
        }
    }

    /// Returns `/bin/sh -c`, without errexit or pipefail, as hooks use it.
    pub fn create_lenient() -> Self {
        Self::new(SYSTEM_SHELL, &["-c"])
    }

    /// Returns a shell under which `script` fails when any of its steps fails.
    ///
    /// For a script that may contain a pipe, the first call runs the candidate shells to find one
    /// with pipefail, and fails if there is none.
    pub fn select_strict(script: &str) -> Result<Self> {
        static PIPEFAIL_SHELL: OnceLock<ShellCommand> = OnceLock::new();
        if !needs_pipefail(script) {
            return Ok(Self::new(SYSTEM_SHELL, &["-e", "-c"]));
        }
        if let Some(shell) = PIPEFAIL_SHELL.get() {
            return Ok(shell.clone());
        }
        let shell = find_pipefail_shell().context(
            "the script contains '|', but /bin/sh has no pipefail and bash was not found, so a failure \
             inside a pipe would count as success; install bash, or move the script into a file",
        )?;
        Ok(PIPEFAIL_SHELL.get_or_init(|| shell).clone())
    }

    /// Returns true if the shell runs and accepts its options.
    fn is_usable(&self) -> bool {
        let spawned = Command::new(&self.program)
            .args(&self.arguments)
            .arg("echo usable")
            .env_clear()
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn();
        let Ok(mut child) = spawned else {
            return false;
        };
        // The output decides, because the exit status is lost if SIGCHLD is ignored.
        let mut output = String::new();
        if let Some(mut stdout) = child.stdout.take() {
            let _ = stdout.read_to_string(&mut output);
        }
        let _ = child.wait();
        output == "usable\n"
    }
}

/// Returns true if `script` contains a `|` outside `||`, or names the option. Quoting is ignored,
/// because `eval` and command substitutions run quoted text.
fn needs_pipefail(script: &str) -> bool {
    script.replace("||", "").contains('|') || script.contains("pipefail")
}

fn find_pipefail_shell() -> Option<ShellCommand> {
    let system_shell = ShellCommand::new(SYSTEM_SHELL, PIPEFAIL_OPTIONS);
    if system_shell.is_usable() {
        return Some(system_shell);
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let options = [BASH_OPTIONS, PIPEFAIL_OPTIONS].concat();
    ["/bin", "/usr/bin"]
        .map(PathBuf::from)
        .into_iter()
        .chain(std::env::split_paths(&search_path))
        .filter(|directory| directory.is_absolute())
        .filter_map(|directory| {
            Some(ShellCommand::new(
                directory.join("bash").to_str()?,
                &options,
            ))
        })
        .find(ShellCommand::is_usable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_strict(script: &str) -> (bool, String) {
        let shell = ShellCommand::select_strict(script).unwrap();
        let output = Command::new(shell.program)
            .args(shell.arguments)
            .arg(script)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8(output.stdout).unwrap(),
        )
    }

    #[test]
    fn a_failed_step_ends_the_script() {
        for script in [
            "false; echo reached",
            "false | cat; echo reached",
            "false|cat||exit 1; echo reached",
            "x=$(false | cat); echo reached",
            "x=$(false; echo | cat); echo reached",
            "eval 'false | cat'; echo reached",
            ": <<E\ndon't\nE\nfalse | cat\necho 'reached'",
        ] {
            assert_eq!(run_strict(script), (false, String::new()), "{script}");
        }
    }

    #[test]
    fn a_script_can_opt_out() {
        for script in [
            "set +e; false; echo reached",
            "false || true; echo reached",
            "set +o pipefail; false | cat; echo reached",
            "set +o pipefail; echo reached",
        ] {
            assert_eq!(run_strict(script), (true, "reached\n".into()), "{script}");
        }
    }

    #[test]
    fn a_pipe_does_not_change_echo() {
        assert_eq!(run_strict(r"echo 'a\tb' | cat"), run_strict(r"echo 'a\tb'"));
    }
}
