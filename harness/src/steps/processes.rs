//! Signals to, and the state of, the daemon, which `poll`'s own scenarios call the poller.

use cucumber::{given, then, when};
use nix::sys::signal::Signal;

use crate::check::{ensure, wait_until};
use crate::kernel::{self, ProcessList};
use crate::world::World;

#[given(regex = r#"^the pidfile to watch is "([^"]+)"$"#)]
fn watch_pidfile(world: &mut World, path: String) {
    world.pidfile = Some(world.resolve_path(path));
    world.pid = None;
}

#[then(regex = r"^the (?:daemon|poller) is running$")]
fn assert_daemon_is_running(world: &mut World) {
    world.wait_for_daemon();
}

fn get_last_daemon_pid(world: &World) -> i32 {
    world.pid.expect("no daemon has been seen running")
}

/// Fails unless `pid` is alive once its pending signals have been delivered. `name` is for the message.
pub fn assert_survives(pid: i32, name: &str) {
    let expected = format!("{name} to be running still");
    wait_until(&expected, || {
        let status = procfs::process::Process::new(pid).and_then(|process| process.status());
        let pending = status.map_or(0, |status| (status.shdpnd | status.sigpnd) & !status.sigblk);
        let is_delivered = pending == 0 || !kernel::is_alive(pid);
        is_delivered
            .then_some(())
            .ok_or(format!("pending signals {pending:#x}"))
    });
    ensure(
        kernel::is_alive(pid),
        expected,
        kernel::describe_process(pid),
    );
}

#[then(regex = r"^the (?:daemon|poller) is still running$")]
fn assert_daemon_is_still_running(world: &mut World) {
    assert_survives(get_last_daemon_pid(world), "the daemon");
}

#[then(regex = r"^the (?:daemon|poller) has gone$")]
fn assert_daemon_has_exited(world: &mut World) {
    let pid = get_last_daemon_pid(world);
    ensure(
        !kernel::is_alive(pid),
        "the daemon to have ended",
        kernel::describe_process(pid),
    );
    kernel::wait_until_gone(pid);
}

#[when(regex = r"^I send (SIG\w+) to the (?:daemon|poller)$")]
pub fn signal_daemon(world: &mut World, signal: Signal) {
    let pid = world.wait_for_daemon();
    kernel::send_signal(pid, signal);
    match signal {
        Signal::SIGKILL => kernel::wait_until_gone(pid),
        Signal::SIGSTOP => wait_until("the daemon to be stopped", || {
            (kernel::read_stat(pid).state == 'T')
                .then_some(())
                .ok_or_else(|| kernel::describe_process(pid))
        }),
        _ => {}
    }
}

#[then("no process is left")]
fn assert_no_process(_: &mut World) {
    let left = kernel::list_scenario_processes();
    ensure(left.is_empty(), "no process", ProcessList(&left));
}

#[then(regex = r#"^(a|no) process named "([^"]+)" is running$"#)]
fn assert_named_process(_: &mut World, article: String, name: String) {
    let all = kernel::list_scenario_processes();
    let found = all.iter().any(|stat| stat.comm == name);
    ensure(
        found == (article == "a"),
        format!("{article} process named {name}"),
        ProcessList(&all),
    );
}

#[then(regex = r#"^the process whose pid is in "([^"]+)" (is running|has gone)$"#)]
fn assert_recorded_process(world: &mut World, path: String, state: String) {
    let pid = world
        .read_file(&path)
        .trim()
        .parse()
        .expect("the file holds a pid");
    if state == "is running" {
        assert_survives(pid, &format!("the process in {path}"));
    } else {
        ensure(
            !kernel::is_alive(pid),
            format!("{pid} to have ended"),
            kernel::describe_process(pid),
        );
    }
}
