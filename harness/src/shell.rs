//! Child processes and their captured output.

use std::fmt;
use std::fs::File;
use std::io::PipeWriter;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Output};
use std::sync::mpsc;

use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::check::wait_until;
use crate::{kernel, sys};

/// A command in its own process group, which confines a faulty `kill 0`.
///
/// Its output goes to files, because a daemon that inherits a pipe keeps it open indefinitely.
#[derive(Debug)]
pub struct RunningCommand {
    line: String,
    child: Child,
    stdout: File,
    stderr: File,
}

impl RunningCommand {
    /// Spawns `command`. Failure messages name it as `line`.
    pub fn spawn(line: &str, mut command: Command) -> Self {
        command.process_group(0);
        Self::spawn_with_output(line, command, None)
    }

    /// Spawns `command` as a session leader. With `pipe`, stdout and stderr go there uncaptured.
    pub(crate) fn spawn_service(
        line: &str,
        mut command: Command,
        pipe: Option<PipeWriter>,
    ) -> Self {
        sys::set_new_session(&mut command);
        Self::spawn_with_output(line, command, pipe)
    }

    fn spawn_with_output(line: &str, mut command: Command, pipe: Option<PipeWriter>) -> Self {
        let spawn_child = || {
            let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
            match pipe {
                Some(pipe) => command.stdout(pipe.try_clone()?).stderr(pipe),
                None => command
                    .stdout(stdout.try_clone()?)
                    .stderr(stderr.try_clone()?),
            };
            let (line, child) = (line.into(), command.spawn()?);
            std::io::Result::Ok(Self {
                line,
                child,
                stdout,
                stderr,
            })
        };
        spawn_child().unwrap_or_else(|error| panic!("cannot run `{line}`: {error}"))
    }

    /// Spawns `command`, and calls `observe` as soon as it exits, with no polling delay.
    /// The receiver gets the result of `observe`.
    pub(crate) fn spawn_observed<T: Send + 'static>(
        line: &str,
        command: Command,
        observe: impl FnOnce() -> T + Send + 'static,
    ) -> (Self, mpsc::Receiver<T>) {
        let (command_sender, command_receiver) = mpsc::channel();
        let (result_sender, result_receiver) = mpsc::channel();
        let line = line.to_owned();
        // The thread spawns the command itself, so that it is already running when that exits.
        std::thread::spawn(move || {
            let running = Self::spawn(&line, command);
            let pid = Pid::from_raw(running.get_pid());
            let _ = command_sender.send(running);
            let _ = waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
            let _ = result_sender.send(observe());
        });
        let running = command_receiver.recv().expect("the command was spawned");
        (running, result_receiver)
    }

    /// Returns the pid, which is also the id of the process group.
    pub fn get_pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Returns stdout followed by stderr, as written so far.
    pub fn read_output(&self) -> String {
        let bytes = [read_capture(&self.stdout), read_capture(&self.stderr)].concat();
        String::from_utf8_lossy(&bytes).into()
    }

    /// Returns `None` while the command runs.
    pub fn try_wait(&mut self) -> Option<FinishedCommand> {
        let status = self
            .child
            .try_wait()
            .expect("the command is a child process")?;
        let (stdout, stderr) = (read_capture(&self.stdout), read_capture(&self.stderr));
        let (line, output) = (
            self.line.clone(),
            Output {
                status,
                stdout,
                stderr,
            },
        );
        Some(FinishedCommand { line, output })
    }

    /// As [`Self::try_wait`], as a probe for a wait: the error describes the running command.
    pub(crate) fn probe_exit(&mut self) -> Result<FinishedCommand, String> {
        self.try_wait().ok_or_else(|| {
            let process = kernel::describe_process(self.get_pid());
            format!("{process}; it printed {:.2000?}", self.read_output())
        })
    }

    /// Fails the step if the command has not exited within the wait timeout.
    pub fn wait_for_exit(mut self) -> FinishedCommand {
        wait_until(format!("`{}` to return", self.line), || self.probe_exit())
    }
}

/// Reads by position, because the file offset is shared with the writer.
fn read_capture(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().expect("the file is open").len() as usize];
    let length = file.read_at(&mut bytes, 0).expect("the file is readable");
    bytes.truncate(length);
    bytes
}

/// A command that has exited.
#[derive(Debug)]
pub struct FinishedCommand {
    /// The command as failure messages name it.
    pub line: String,
    /// The exit status and the captured streams.
    pub output: Output,
}

impl FinishedCommand {
    /// Returns the exit code as a shell reports it: 128 + N after signal N.
    pub fn get_exit_code(&self) -> i32 {
        let status = self.output.status;
        status
            .code()
            .unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
    }

    /// Returns false for exit codes 126 and 127, with which a shell reports that it could not run a program.
    pub fn was_executed(&self) -> bool {
        !matches!(self.get_exit_code(), 126 | 127)
    }

    /// Returns stdout, decoded lossily.
    pub fn get_stdout(&self) -> String {
        String::from_utf8_lossy(&self.output.stdout).into()
    }

    /// Returns stderr, decoded lossily.
    pub fn get_stderr(&self) -> String {
        String::from_utf8_lossy(&self.output.stderr).into()
    }

    /// Returns stdout followed by stderr.
    pub fn get_output(&self) -> String {
        self.get_stdout() + &self.get_stderr()
    }
}

impl fmt::Display for FinishedCommand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` exited {}", self.line, self.get_exit_code())?;
        for (name, text) in [("stdout", self.get_stdout()), ("stderr", self.get_stderr())] {
            for line in text.lines().take(60) {
                write!(f, "\n  {name}| {line}")?;
            }
        }
        Ok(())
    }
}
