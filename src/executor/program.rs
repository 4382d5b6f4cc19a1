//! The start-up check of a job's program.

use super::arguments::resolve_program;
use super::launcher::{create_command, list_program_paths};
use crate::config::Job;
use crate::util::text::escape_for_display;
use anyhow::{Context, Result, ensure};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The length of the prefix in which the kernel looks for an interpreter line.
const MAX_INTERPRETER_LINE_BYTES: u64 = 256;

/// Checks that the job's command exists and can be executed.
pub fn check_program(job: &Job) -> Result<()> {
    let directory = &job.working_directory;
    ensure!(
        directory.as_os_str().is_empty() || directory.is_dir(),
        "the working directory {} does not exist; create it, or change working-directory",
        escape_for_display(directory)
    );
    let program = resolve_program(job);
    let name = escape_for_display(&job.command.program);
    if program.is_absolute() {
        ensure!(
            program.exists(),
            "the command {name} was not found; check its path"
        );
        ensure!(
            is_executable(&program),
            "the command {name} is not executable; run chmod +x on it"
        );
        return check_interpreter_line(&program, &name);
    }
    let path = list_program_paths(&create_command(program, job))
        .into_iter()
        .map(|path| job.working_directory.join(path))
        .find(|path| is_executable(path))
        .with_context(|| {
            format!("the command {name} was not found in PATH; install it, or give its path")
        })?;
    check_interpreter_line(&path, &name)
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

/// Names the mistakes for which `execve` would only report a missing or malformed file.
fn check_interpreter_line(program: &Path, name: &str) -> Result<()> {
    let mut head = Vec::new();
    if let Ok(file) = File::open(program) {
        let _ = file.take(MAX_INTERPRETER_LINE_BYTES).read_to_end(&mut head);
    }
    let Some(rest) = head.strip_prefix(b"#!") else {
        let is_binary = head.is_empty() || head.contains(&0);
        ensure!(
            is_binary,
            "the script {name} names no interpreter; begin it with #!/bin/sh, with nothing before"
        );
        return Ok(());
    };
    let line = rest.split(|&byte| byte == b'\n').next().unwrap_or_default();
    ensure!(
        !line.ends_with(b"\r"),
        "the script {name} has Windows line endings; save it with LF"
    );
    let interpreter = line.trim_ascii().split(u8::is_ascii_whitespace).next();
    let interpreter = Path::new(OsStr::from_bytes(interpreter.unwrap_or_default()));
    ensure!(
        interpreter.is_relative() || interpreter.exists(),
        "the script {name} needs {}, which was not found; install it, or correct the #! line",
        escape_for_display(interpreter)
    );
    Ok(())
}
