//! The subject's `status` command.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cucumber::{given, then};
use nix::sys::signal::Signal;

use super::lifecycle::start_successfully;
use crate::check::{ensure, require, wait_until};
use crate::kernel;
use crate::shell::RunningCommand;
use crate::steps::processes::signal_daemon;
use crate::subject::CommandKey;
use crate::world::World;

/// A slow `status` is called fewer times: after [`MIN_CALL_COUNT`] calls, for at most this long.
const MONITOR_TIME_BUDGET: Duration = Duration::from_secs(3);
const MIN_CALL_COUNT: usize = 3;

#[then(regex = r"^status says that it is (running|not running)$")]
fn assert_status(world: &mut World, expected_state: String) {
    let finished = world.run_subject_command(CommandKey::Status);
    let exit_code = finished.get_exit_code();
    if expected_state == "running" {
        ensure(exit_code == 0, "exit code 0", finished);
    } else {
        // A higher code means that the command was killed by a signal.
        ensure(
            (1..126).contains(&exit_code),
            "an exit code from 1 to 125",
            finished,
        );
    }
}

#[then("asking for status changes nothing on disk")]
fn assert_status_is_read_only(world: &mut World) {
    let before = snapshot_directory(&world.root);
    world.run_subject_command(CommandKey::Status);
    let after = snapshot_directory(&world.root);
    let is_changed = |path: &&PathBuf| before.get(*path) != after.get(*path);
    let changes: Vec<_> = before
        .keys()
        .chain(after.keys())
        .filter(is_changed)
        .collect();
    ensure(
        changes.is_empty(),
        "no file created, changed or removed",
        format!("{changes:?}"),
    );
}

/// Maps every path below `directory` to its size and ctime.
fn snapshot_directory(directory: &Path) -> BTreeMap<PathBuf, (u64, i64, i64)> {
    let mut snapshot = BTreeMap::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let metadata = entry.metadata().expect("no process is changing the root");
        snapshot.insert(
            entry.path(),
            (metadata.len(), metadata.ctime(), metadata.ctime_nsec()),
        );
        if metadata.is_dir() {
            snapshot.extend(snapshot_directory(&entry.path()));
        }
    }
    snapshot
}

/// Shell loops that print the exit code of each `status` call.
#[derive(Default)]
struct Monitors(Vec<RunningCommand>);

#[given(regex = r"^(\d+) monitors keep asking for status$")]
fn start_monitors(world: &mut World, count: usize) {
    let status = world.get_subject_command(CommandKey::Status);
    let line = format!("while :; do ({status}\n) >/dev/null 2>&1; echo $?; done");
    world.get_state::<Monitors>().0 = (0..count).map(|_| world.spawn_command(&line)).collect();
    wait_for_exit_codes(world, 1);
}

/// Returns all exit codes so far, one per line, once every monitor has made `call_count` calls or
/// the time budget is used up.
fn wait_for_exit_codes(world: &mut World, call_count: usize) -> String {
    let monitors = &world.get_state::<Monitors>().0;
    // The timeout applies to each call, since `status` may legitimately be slow.
    let started_at = Instant::now();
    for count in 1..=call_count {
        if count > MIN_CALL_COUNT && started_at.elapsed() > MONITOR_TIME_BUDGET {
            break;
        }
        wait_until(format!("call {count} of `status` to return"), || {
            let outputs: Vec<String> = monitors.iter().map(RunningCommand::read_output).collect();
            require(
                outputs.iter().all(|output| output.lines().count() >= count),
                || format!("{outputs:?}"),
            )
        });
    }
    monitors.iter().map(RunningCommand::read_output).collect()
}

#[then(regex = r"^none of them is told that it is running, in up to (\d+) calls each$")]
fn assert_never_running(world: &mut World, call_count: usize) {
    let exit_codes = wait_for_exit_codes(world, call_count);
    let success_count = exit_codes.lines().filter(|code| *code == "0").count();
    let actual = format!("{success_count} in {} calls", exit_codes.lines().count());
    ensure(success_count == 0, "no exit code 0", actual);
}

#[then(regex = r"^the daemon can be started and killed (\d+) times over$")]
fn start_and_kill_repeatedly(world: &mut World, round_count: usize) {
    for _ in 0..round_count {
        start_successfully(world);
        let pid = world.wait_for_daemon();
        let children = kernel::list_descendants(pid);
        signal_daemon(world, Signal::SIGKILL);
        for child in children {
            kernel::try_send_signal(child.pid, Signal::SIGKILL);
            kernel::wait_until_gone(child.pid);
        }
        kernel::wait_until_reaped(pid);
    }
}
