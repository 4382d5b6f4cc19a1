//! The log file and its rotation.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use cucumber::{given, then, when};

use crate::check::{abort_without_verdict, ensure, fail, require, retry, wait_until};
use crate::kernel;
use crate::subject::CommandKey;
use crate::world::{World, get_declared, read_text};

const OLD_LINE: &str = "a line from the previous run\n";
const STDERR_MARKER: &str = "daemon-check wrote this line to descriptor 2\n";

fn get_log_path(world: &World) -> PathBuf {
    world.resolve_path(get_declared(world.subject.log.as_ref(), "log"))
}

#[given("the log has a line from an earlier run")]
fn seed_log(world: &mut World) {
    world.write_file(get_log_path(world), OLD_LINE);
}

/// An untouched log proves nothing: the daemon must have written to it, or have it open for appending.
#[then("the log still begins with that line")]
fn assert_log_keeps_old_line(world: &mut World) {
    let (path, pid) = (get_log_path(world), world.wait_for_daemon());
    if world.subject.get_command(CommandKey::WriteLog).is_some() {
        world.run_subject_command_successfully(CommandKey::WriteLog);
    }
    let evidence = retry(|| {
        let text = read_text(&path).unwrap_or_default();
        if text != OLD_LINE {
            ensure(
                text.starts_with(OLD_LINE),
                format!("{OLD_LINE:?}"),
                format!("{text:.200?}"),
            );
            return Ok(());
        }
        for process in kernel::list_process_tree(pid) {
            let descriptors = kernel::list_descriptors(process.pid);
            if let Some((fd, _)) = descriptors.iter().find(|(_, target)| *target == path) {
                let actual = format!(
                    "descriptor {fd} of pid {} is at offset 0, without O_APPEND",
                    process.pid
                );
                ensure(
                    !would_overwrite(process.pid, *fd),
                    "the log to be open for appending",
                    actual,
                );
                return Ok(());
            }
        }
        Err(())
    });
    if evidence.is_err() {
        abort_without_verdict(
            "the daemon neither writes nor opens the subject's `log`; check the path, or declare `write-log`",
        );
    }
}

/// Returns true if the next write to descriptor `fd` of `pid` would land at the start of the file.
fn would_overwrite(pid: i32, fd: i32) -> bool {
    let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).unwrap_or_default();
    let get_field = |name| {
        info.lines()
            .find_map(|line| line.strip_prefix(name))
            .map(str::trim)
    };
    let flags = get_field("flags:").and_then(|octal| i32::from_str_radix(octal, 8).ok());
    get_field("pos:") == Some("0") && flags.is_some_and(|flags| flags & libc::O_APPEND == 0)
}

/// Descriptor 2 must be the log, or a pipe from which a line written to it reaches the log.
#[then(regex = r"^the (?:daemon|poller)'s stderr leads to the log$")]
fn assert_stderr_is_logged(world: &mut World) {
    let (path, pid) = (get_log_path(world), world.wait_for_daemon());
    let descriptors = kernel::list_descriptors(pid);
    let target = match descriptors.iter().find(|(fd, _)| *fd == 2) {
        Some((_, target)) if *target == path => return,
        Some((_, target)) if target.to_string_lossy().starts_with("pipe:") => target.display(),
        Some((_, target)) => fail("descriptor 2 on the log", target.display()),
        None => fail("descriptor 2 on the log", "a closed descriptor"),
    };
    let pipe = File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(format!("/proc/{pid}/fd/2"));
    if let Err(error) = pipe.and_then(|mut pipe| pipe.write_all(STDERR_MARKER.as_bytes())) {
        fail(
            "descriptor 2 to accept a line",
            format!("{target}: {error}"),
        );
    }
    wait_until("a line written to descriptor 2 to reach the log", || {
        let text = read_text(&path).unwrap_or_default();
        require(text.contains(STDERR_MARKER.trim_end()), || {
            format!("{target}, which is not relayed")
        })
    });
}

#[then("what the daemon says next reaches the log")]
fn assert_log_grows(world: &mut World) {
    let path = get_log_path(world);
    let get_size = || fs::metadata(&path).map_or(0, |metadata| metadata.len());
    let old_size = get_size();
    world.run_subject_command_successfully(CommandKey::WriteLog);
    wait_until("the log to grow after `write-log`", || {
        require(get_size() > old_size, || {
            format!("{} bytes, from {old_size}", get_size())
        })
    });
}

#[when("the log is renamed and the daemon is told to reopen it")]
fn rotate_by_renaming(world: &mut World) {
    fs::rename(get_log_path(world), world.resolve_path("rotated.log")).expect("the log exists");
    world.run_subject_command_successfully(CommandKey::ReopenLog);
    let pid = world.wait_for_daemon();
    kernel::wait_until_idle(|| kernel::list_process_tree(pid));
}

#[when("the log is copied and truncated")]
fn rotate_by_truncating(world: &mut World) {
    let path = get_log_path(world);
    fs::copy(&path, world.resolve_path("rotated.log")).expect("the log exists");
    world.write_file(path, "");
}

#[then("the log has no hole")]
fn assert_log_has_no_hole(world: &mut World) {
    let nul_count = world.read_file(get_log_path(world)).matches('\0').count();
    ensure(
        nul_count == 0,
        "no NUL byte",
        format!("{nul_count} NUL bytes"),
    );
}
