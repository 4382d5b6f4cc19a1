//! Runs `sbatch`, `squeue` and `scancel`. Every function blocks.

use super::queue::{FORMAT, QueueSnapshot, SlurmJobId};
use crate::config::Job;
use crate::config::job::ExecutorConfig;
use crate::executor::capture::capture_job_output;
use crate::executor::create_command;
use crate::util::cancellation::CancellationToken;
use anyhow::{Context, Result, bail};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

const BATCH_SCRIPT: &str = include_str!("batch_script.sh");
/// Longer than the two minutes for which sbatch retries a controller whose queue is full.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(3);
const MAX_OUTPUT_BYTES: u64 = 256 << 20;
/// Prefixes of variables that would filter jobs, or act as options that the preflight refuses.
const REMOVED_VARIABLE_PREFIXES: [&str; 6] = [
    "SQUEUE_",
    "SCANCEL_",
    "SBATCH_ARRAY_INX",
    "SBATCH_CLUSTERS",
    "SBATCH_REQUEUE",
    "SBATCH_WAIT",
];

/// Submits the batch script for `run_directory` as a job called `name`. After an error the job
/// may exist nonetheless.
pub fn submit_job(
    job: &Job,
    name: &str,
    run_directory: &Path,
    invocation_digest: &str,
    cancellation: &CancellationToken,
) -> Result<SlurmJobId> {
    let mut command = create_slurm_command("sbatch", job);
    // Of two equal options the later wins, so the user can set --output but not --job-name.
    command.arg("--output=/dev/null");
    if let ExecutorConfig::Slurm { sbatch_arguments } = &job.executor {
        command.args(sbatch_arguments);
    }
    command
        .args(["--parsable", "--no-requeue", "--dependency=singleton"])
        .arg(format!("--job-name={name}"))
        .arg("/dev/stdin")
        .arg(run_directory)
        .arg(invocation_digest);
    let output = run_command(job, &command, Some(BATCH_SCRIPT.as_bytes()), cancellation)?;
    // The last line is `ID` or `ID;CLUSTER`. A site's wrapper may print others before it.
    let last_line = output.lines().next_back().unwrap_or_default();
    let (id, _) = last_line.split_once(';').unwrap_or((last_line, ""));
    id.trim()
        .parse()
        .with_context(|| format!("sbatch printed '{last_line:.200}' instead of a job id"))
}

/// Lists the user's jobs in every state and partition, with one `squeue`.
pub fn list_jobs(job: &Job, cancellation: &CancellationToken) -> Result<QueueSnapshot> {
    let mut command = create_slurm_command("squeue", job);
    command
        .args(["--noheader", "--all", "--states=all"])
        .arg(format!("--user={}", rustix::process::getuid().as_raw()))
        .arg(format!("--Format={FORMAT}"));
    QueueSnapshot::parse_output(&run_command(job, &command, None, cancellation)?)
}

/// Asks Slurm to end the jobs `ids`. Only a later listing shows that they have ended.
pub fn cancel_jobs(job: &Job, ids: &[SlurmJobId], cancellation: &CancellationToken) -> Result<()> {
    let mut command = create_slurm_command("scancel", job);
    command
        .arg("--quiet")
        .args(ids.iter().map(SlurmJobId::to_string));
    run_command(job, &command, None, cancellation).map(drop)
}

fn create_slurm_command(program: &str, job: &Job) -> Command {
    let mut command = create_command(program, job);
    let job_variables = job.environment.iter().cloned();
    for (name, _) in std::env::vars_os().chain(job_variables) {
        let has_prefix = |prefix: &&str| name.as_bytes().starts_with(prefix.as_bytes());
        if REMOVED_VARIABLE_PREFIXES.iter().any(has_prefix) {
            command.env_remove(name);
        }
    }
    command
}

/// Returns the stdout of `command`. Its stderr holds no item text, so it is part of the error.
fn run_command(
    job: &Job,
    command: &Command,
    stdin: Option<&[u8]>,
    cancellation: &CancellationToken,
) -> Result<String> {
    let program = command.get_program().display();
    let mut output = Vec::new();
    let captured = capture_job_output(
        job,
        command,
        stdin,
        &mut output,
        MAX_OUTPUT_BYTES,
        Some(COMMAND_TIMEOUT),
        cancellation,
    )
    .with_context(|| format!("{program} failed"))?;
    match captured.exit_code {
        Some(0) => Ok(String::from_utf8_lossy(&output).into_owned()),
        Some(code) => bail!("{program} exited {code}: {}", captured.stderr),
        None => bail!("{program} was killed by a signal"),
    }
}
