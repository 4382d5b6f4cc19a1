//! Fork, `setsid`, fork, and a pipe on which the daemon reports the result of its start-up.
//!
//! Either the starter learns the pid of a daemon that is ready, or no daemon is left.

use super::sys;
use crate::util::{clock::BootInstant, poll_set::PollSet, text};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{ForkResult, Pid};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

/// Which process [`detach`] has returned in.
pub enum Side {
    /// The caller's process. The daemon has reported ready.
    Starter {
        /// The daemon's pid.
        pid: u32,
    },
    /// The daemon. Run the start-up checks, then call [`Ready::report`] or [`Ready::fail`].
    Daemon(Ready),
}

/// Why no daemon is running after [`detach`].
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The daemon exited before it was ready, for this reason.
    #[error("exited during startup: {0}")]
    Exited(String),
    /// The daemon did not report within this timeout, and was killed.
    #[error("did not report ready within {}", text::format_duration(*.0))]
    Silent(Duration),
    /// A system call failed in the starter.
    #[error("could not detach: {}", text::format_os_error(.0))]
    Io(#[from] io::Error),
}

/// The daemon's end of the start-up pipe. If the starter exits before the report, the daemon is killed.
pub struct Ready(PipeWriter);

impl Ready {
    /// Lets the starter return. An error means that it has exited, and the daemon should too.
    pub fn report(mut self) -> io::Result<()> {
        sys::set_kill_on_reader_close(&self.0, false)?;
        self.0
            .write_all(format!("+{}\n", std::process::id()).as_bytes())
    }

    /// Writes `reason` to the starter and to the log, and exits with status 1.
    pub fn fail(mut self, reason: &dyn Display) -> ! {
        let _ = sys::set_kill_on_reader_close(&self.0, false);
        let _ = writeln!(
            io::stderr(),
            "{} failed to start: {reason}",
            crate::util::clock::now()
        );
        let _ = write!(self.0, "-{reason}");
        std::process::exit(1)
    }
}

/// Opens a log for appending, creating its directories. A FIFO with no reader fails without blocking.
pub fn open_log(path: &Path) -> io::Result<File> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let log = File::options()
        .append(true)
        .create(true)
        .mode(0o640)
        .custom_flags(flags)
        .open(path)?;
    rustix::fs::fcntl_setfl(&log, OFlags::APPEND)?;
    Ok(log)
}

/// Points stdout and stderr at `log`, as is needed after a rotation.
pub fn redirect_output(log: &File) -> io::Result<()> {
    rustix::stdio::dup2_stdout(log)?;
    Ok(rustix::stdio::dup2_stderr(log)?)
}

/// Returns twice: at once in a new daemon that writes to `log`, and in the caller when that
/// daemon has reported or `timeout` has passed. Call it before starting any thread.
///
/// Descriptors inherited from the program's own caller are closed; those it opened stay.
pub fn detach(log: File, timeout: Duration) -> Result<Side, StartError> {
    let (reader, writer) = io::pipe()?;
    if let ForkResult::Parent { child } = sys::fork()? {
        drop(writer);
        // With SIGCHLD ignored the kernel has reaped it already.
        let _ = nix::sys::wait::waitpid(child, None);
        return wait_for_report(reader, child, timeout).map(|pid| Side::Starter { pid });
    }
    drop(reader);
    let ready = Ready(writer);
    match become_daemon(&log, &ready) {
        Ok(()) => Ok(Side::Daemon(ready)),
        Err(error) => ready.fail(&error),
    }
}

fn become_daemon(log: &File, ready: &Ready) -> io::Result<()> {
    redirect_output(log)?;
    nix::unistd::setsid()?;
    // Only a session's leader can acquire a terminal, so the leader exits.
    if let ForkResult::Parent { .. } = sys::fork()? {
        sys::exit_now(0);
    }
    sys::set_kill_on_reader_close(&ready.0, true)?;
    let mut pipe = [PollFd::new(&ready.0, PollFlags::empty())];
    if rustix::event::poll(&mut pipe, Some(&Timespec::default()))? > 0 {
        return Err(io::Error::other("the start was interrupted"));
    }
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    sys::close_inherited_descriptors()?;
    sys::reset_signals()
}

/// Returns the daemon's pid. `group` is the intermediate process, which leads the daemon's process group.
fn wait_for_report(mut pipe: PipeReader, group: Pid, timeout: Duration) -> Result<u32, StartError> {
    let mut report = Vec::new();
    if !read_to_end(&mut pipe, &mut report, timeout)? {
        killpg(group, Signal::SIGKILL).map_err(io::Error::from)?;
        read_to_end(&mut pipe, &mut report, Duration::from_secs(5))?;
        return Err(StartError::Silent(timeout));
    }
    let report = String::from_utf8_lossy(&report);
    if let Some(pid) = report
        .strip_prefix('+')
        .and_then(|pid| pid.trim().parse().ok())
    {
        return Ok(pid);
    }
    let reason = report
        .strip_prefix('-')
        .unwrap_or("it was killed or crashed");
    Err(StartError::Exited(reason.to_owned()))
}

/// Reads `pipe` into `buffer`. Returns false if the pipe is still open after `timeout`.
fn read_to_end(pipe: &mut PipeReader, buffer: &mut Vec<u8>, timeout: Duration) -> io::Result<bool> {
    let deadline = BootInstant::now() + timeout;
    while BootInstant::now() < deadline {
        if PollSet::default()
            .add_reader(pipe)
            .add_deadline(deadline)
            .poll_events()
            .contains(pipe)
        {
            let mut chunk = [0; 1024];
            match pipe.read(&mut chunk)? {
                0 => return Ok(true),
                length => buffer.extend(&chunk[..length]),
            }
        }
    }
    Ok(false)
}
