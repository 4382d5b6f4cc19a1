//! The pidfile and its lock. Only pids of the harness's own children are written to it.

use std::fs;
use std::sync::Arc;

use cucumber::{given, then, when};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;

use crate::check::{abort_without_verdict, ensure, fail, require, retry, wait_until};
use crate::kernel;
use crate::shell::RunningCommand;
use crate::steps::processes::assert_survives;
use crate::world::{World, get_declared, read_text};

#[then(regex = r"^the (?:daemon|poller) holds a lock on the pidfile$")]
fn assert_pidfile_is_locked(world: &mut World) {
    let pid = world.wait_for_daemon();
    wait_until("a lock on the pidfile", || {
        let locked = kernel::list_locked_files(pid);
        let is_locked = locked
            .iter()
            .any(|path| kernel::is_same_file(path, world.get_pidfile()));
        require(is_locked, || format!("pid {pid} has locks on {locked:?}"))
    });
}

#[then("there is no pidfile")]
fn assert_no_pidfile(world: &mut World) {
    let path = world.get_pidfile();
    ensure(
        fs::symlink_metadata(path).is_err(),
        "no pidfile",
        format!("{:?}", read_text(path)),
    );
}

#[when("someone deletes the pidfile")]
fn delete_pidfile(world: &mut World) {
    fs::remove_file(world.get_pidfile()).expect("the pidfile exists");
}

#[given("the pidfile names a bystander")]
fn plant_bystander(world: &mut World) {
    let mut command = world.build_command("tail");
    command
        .args(["-f", "/dev/null"])
        .stdin(std::process::Stdio::null());
    // These signals have no effect by default. While blocked they stay pending, which procfs shows.
    let inert_signals = Signal::SIGWINCH | Signal::SIGURG | Signal::SIGCONT | Signal::SIGCHLD;
    inert_signals.thread_block().expect("the mask is valid");
    let bystander = RunningCommand::spawn("tail -f /dev/null", command);
    SigSet::empty()
        .thread_set_mask()
        .expect("the mask is valid");
    world.write_file(world.get_pidfile(), format!("{}\n", bystander.get_pid()));
    world
        .env
        .insert("BYSTANDER".into(), bystander.get_pid().to_string());
    world.bystander = Some(bystander);
}

#[then("the bystander is unharmed")]
fn assert_bystander_was_not_signalled(world: &mut World) {
    let pid = world
        .bystander
        .as_ref()
        .expect("the scenario has a bystander")
        .get_pid();
    assert_survives(pid, "the bystander");
    let pending = kernel::read_status(pid).shdpnd;
    let was_signalled = pending != 0 || kernel::read_stat(pid).state == 'T';
    let actual = format!(
        "pending signals {pending:#x}; {}",
        kernel::describe_process(pid)
    );
    ensure(!was_signalled, "no signal to the bystander", actual);
}

#[given(regex = r"^the pidfile holds the wildcard (0|-1)$")]
fn plant_wildcard(world: &mut World, wildcard: String) {
    if kernel::get_reaper_pid() != 1 {
        abort_without_verdict("this step is safe only in a scenario tagged @namespace");
    }
    // This process must survive a `kill -1` in order to report it.
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
        signal_hook::flag::register(signal, Arc::default()).expect("the signal can be caught");
    }
    plant_bystander(world);
    world.write_file(world.get_pidfile(), format!("{wildcard}\n"));
}

#[then("the command was not killed by a signal")]
fn assert_not_killed(world: &mut World) {
    let finished = world.get_last_command();
    ensure(
        !(129..=192).contains(&finished.get_exit_code()),
        "a normal exit",
        finished,
    );
}

#[given("the pidfile holds rubbish")]
fn plant_invalid_content(world: &mut World) {
    world.write_file(world.get_pidfile(), b"\xff\xfe not a pid \0".repeat(64));
}

#[given("the pidfile is a FIFO")]
fn plant_fifo(world: &mut World) {
    nix::unistd::mkfifo(world.get_pidfile(), Mode::from_bits_truncate(0o644))
        .expect("no pidfile exists");
}

#[given(regex = r#"^the pidfile is a symlink to "([^"]+)"$"#)]
fn plant_symlink(world: &mut World, target: String) {
    std::os::unix::fs::symlink(world.resolve_path(target), world.get_pidfile())
        .expect("no pidfile exists");
}

/// A daemon that keeps running without a pidfile makes this step last the whole wait timeout.
#[when("the daemon has had its chance to write the pidfile")]
fn wait_for_pidfile_write(world: &mut World) {
    let _ = retry(|| {
        let is_decided =
            world.read_recorded_pid().is_some() || kernel::list_scenario_processes().is_empty();
        require(is_decided, String::new)
    });
}

#[given("its heartbeat is fresh")]
fn refresh_heartbeat(world: &mut World) {
    let path = world.resolve_path(get_declared(world.subject.heartbeat.as_ref(), "heartbeat"));
    let content = fs::read(&path).unwrap_or_else(|error| fail("a heartbeat file", error));
    world.write_file(path, content);
}
