//! The test daemon's `start` subcommand.

use std::fs::File;
use std::io::{PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::process::{Command, exit};

use anyhow::{bail, ensure};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{self, ForkResult};

use super::Fault::*;
use super::lock::find_lock_holder;
use super::serve::{Parent, run_daemon};
use super::{is_any_on, wait_until_gone};
use crate::{kernel, sys};

/// What the daemon writes to the starter's pipe on success. Anything else is an error message.
pub const READY_REPORT: &str = "ready";

pub fn start_detached() -> anyhow::Result<()> {
    match find_lock_holder() {
        Some(_) if RefusalExitsZero.is_on() => return Ok(()),
        Some(holder) if ReplacesFirstInstance.is_on() => {
            kill(holder, Signal::SIGKILL)?;
            wait_until_gone(holder.as_raw());
        }
        _ => {}
    }
    let starter_pid = kernel::get_own_pid();
    let (mut reader, writer) = std::io::pipe()?;
    if NoFork.is_on() {
        return run_daemon(Parent::Starter {
            pid: starter_pid,
            pipe: writer,
        });
    }
    let ForkResult::Parent { child } = sys::fork()? else {
        if !is_any_on([NoSetsid, ExitsSlowlyOnHangup]) {
            unistd::setsid()?;
        }
        if SingleFork.is_off()
            && let ForkResult::Parent { child } = sys::fork()?
        {
            if ParentStays.is_on() {
                drop(writer);
                waitpid(child, None)?;
            }
            exit(0);
        }
        std::mem::forget(reader);
        reset_inherited_state(&writer)?;
        return run_daemon(Parent::Starter {
            pid: starter_pid,
            pipe: writer,
        });
    };
    drop(writer);
    if !is_any_on([SingleFork, ParentStays]) {
        let mut flags = WaitPidFlag::WEXITED;
        flags.set(WaitPidFlag::WNOWAIT, ZombieLeft.is_on());
        waitid(Id::Pid(child), flags)?;
    }
    let mut report = String::new();
    reader.read_to_string(&mut report)?;
    if report != READY_REPORT {
        bail!("the daemon did not start: {report}");
    }
    Ok(())
}

fn reset_inherited_state(pipe: &PipeWriter) -> anyhow::Result<()> {
    if KeepsStdin.is_off() {
        unistd::dup2_stdin(File::open("/dev/null")?)?;
    }
    redirect_output_to_log()?;
    if ChildKeepsDescriptor.is_on() {
        Command::new("sleep").arg("600").spawn()?;
    }
    let max_fd = if ClosesOnlyLowDescriptors.is_on() {
        255
    } else {
        i32::MAX
    };
    for (fd, _) in kernel::list_descriptors(kernel::get_own_pid()) {
        if (3..=max_fd).contains(&fd) && fd != pipe.as_raw_fd() && LeakedDescriptor.is_off() {
            // One of them was the listing's own, and is closed already.
            let _ = unistd::close(fd);
        }
    }
    ensure!(
        ClosesStdin.is_off() || unistd::close(0).is_ok(),
        "cannot close stdin"
    );
    if KeepsSignalMask.is_off() {
        SigSet::empty().thread_set_mask()?;
    }
    if KeepsIgnoredSignals.is_off() {
        for signal in Signal::iterator().filter(|signal| *signal != Signal::SIGPIPE) {
            sys::reset_signal(signal);
        }
    }
    Ok(())
}

pub fn redirect_output_to_log() -> anyhow::Result<()> {
    let log = File::options()
        .create(true)
        .write(true)
        .append(!is_any_on([LogWithoutAppend, TruncatedLog]))
        .truncate(TruncatedLog.is_on())
        .open(if LogToNull.is_on() {
            "/dev/null"
        } else {
            "daemon.log"
        })?;
    if KeepsStdout.is_off() {
        unistd::dup2_stdout(&log)?;
    }
    if RelaysOnlyChildStderr.is_on() {
        return Ok(unistd::dup2_stderr(File::create("/dev/null")?)?);
    }
    Ok(unistd::dup2_stderr(&log)?)
}
