//! Runs a command for its output, as a source or the Slurm executor does.

use super::children::{Child, PidCursor, may_have_descendants};
use super::launcher::{Invocation, Launcher, StandardStreams, create_input_file};
use super::monitor::TreeMonitor;
use super::output::{Pipe, append_to_tail};
use super::process_table::{ProcessTable, create_identity};
use super::tree::{Lineage, ProcessTree};
use crate::config::Job;
use crate::util::cancellation::CancellationToken;
use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use crate::util::text::{escape, format_duration, format_os_error};
use anyhow::{Result, bail, ensure};
use std::io::Write;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::Duration;

const MAX_STDERR_BYTES: usize = 500;

/// How a captured command ended.
pub struct Captured {
    /// `None` if a signal killed it.
    pub exit_code: Option<i32>,
    /// The last 500 bytes of its stderr, escaped.
    pub stderr: String,
}

/// Runs `command` as the job's user, and copies its stdout to `output`. Only the program,
/// arguments, variables and working directory of `command` are used.
///
/// Blocks. Fails if the command prints more than `max_bytes`, outlasts `timeout`, or
/// `cancellation` is cancelled. Unless it exits with 0, its remaining processes are killed.
pub fn capture_job_output(
    job: &Job,
    command: &Command,
    stdin: Option<&[u8]>,
    output: &mut dyn Write,
    max_bytes: u64,
    timeout: Option<Duration>,
    cancellation: &CancellationToken,
) -> Result<Captured> {
    let mut launcher = Launcher::new(command, job.user.clone())?;
    let stdin = stdin.map(create_input_file).transpose()?;
    let (stdout, stdout_writer) = Pipe::new()?;
    let (stderr, stderr_writer) = Pipe::new()?;
    let streams = StandardStreams {
        stdin: stdin.as_ref().map(AsFd::as_fd),
        stdout: stdout_writer.as_fd(),
        stderr: stderr_writer.as_fd(),
    };
    let started_at = BootInstant::now();
    let mut child = launcher.spawn(Invocation::default(), streams)?;
    drop((stdout_writer, stderr_writer));
    let identity = create_identity(child.get_pid());
    let pipes = (stdout, stderr);
    let captured = copy_output(&mut child, pipes, output, max_bytes, timeout, cancellation);
    let start = PidCursor {
        time: started_at,
        last_pid: Some(identity.pid),
    };
    let needs_kill = match child.get_status() {
        Some(status) => !status.success() && may_have_descendants(start),
        None => true,
    };
    if needs_kill {
        kill_tree(ProcessTree {
            leaders: vec![identity],
            directories: Vec::new(),
            lineage: Lineage::Command { started_at },
        });
    }
    captured
}

/// Copies stdout to `output` until `child` has exited.
fn copy_output(
    child: &mut Child,
    (mut stdout, mut stderr): (Pipe, Pipe),
    output: &mut dyn Write,
    max_bytes: u64,
    timeout: Option<Duration>,
    cancellation: &CancellationToken,
) -> Result<Captured> {
    let started_at = BootInstant::now();
    let mut byte_count = 0;
    let mut stderr_tail = Vec::new();
    loop {
        let mut poll_set = PollSet::default();
        stdout.register_fds(&mut poll_set);
        stderr.register_fds(&mut poll_set);
        poll_set.add_reader(child).add_reader(cancellation);
        poll_set.add_deadline(timeout.map(|timeout| started_at + timeout));
        let ready = poll_set.poll_events();
        let status = ready.contains(child).then(|| child.try_reap()).flatten();
        let mut write_result = Ok(());
        if status.is_some() || stdout.is_ready(&ready) {
            stdout.drain(|bytes| {
                byte_count += bytes.len() as u64;
                if write_result.is_ok() {
                    write_result = output.write_all(bytes);
                }
            });
        }
        if status.is_some() || stderr.is_ready(&ready) {
            stderr.drain(|bytes| append_to_tail(&mut stderr_tail, bytes, MAX_STDERR_BYTES));
        }
        if let Err(error) = write_result {
            bail!("its output cannot be stored: {}", format_os_error(&error));
        }
        ensure!(
            byte_count <= max_bytes,
            "it printed more than the limit of {} MiB",
            max_bytes >> 20
        );
        if let Some(status) = status {
            return Ok(Captured {
                exit_code: status.code(),
                stderr: escape(stderr_tail.trim_ascii()),
            });
        }
        ensure!(!cancellation.is_cancelled(), "it was interrupted");
        if let Some(timeout) = timeout
            && started_at + timeout <= BootInstant::now()
        {
            bail!("it timed out after {}", format_duration(timeout));
        }
    }
}

/// Blocks until every process of `tree` has gone, or one has outlasted SIGKILL.
fn kill_tree(tree: ProcessTree) {
    let mut monitor = TreeMonitor::start_killing(tree);
    let mut ready = ReadySet::default();
    while !monitor.handle_events(&ready, &ProcessTable::new()) && !monitor.is_stuck() {
        let mut poll_set = PollSet::default();
        monitor.register_fds(&mut poll_set);
        ready = poll_set.poll_events();
    }
}
