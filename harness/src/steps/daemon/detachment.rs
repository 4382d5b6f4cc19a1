//! The daemon's parent, session, terminal, descriptors and signal settings, read from procfs.

use std::path::{Path, PathBuf};

use cucumber::{given, then};
use nix::sys::signal::Signal;

use crate::check::{ensure, require, wait_until};
use crate::kernel::{self, ProcessList, describe_process};
use crate::terminal::Terminal;
use crate::world::World;

/// In a pid namespace the reaper is pid 1. Without one, the subreaper takes the role of init.
#[then(regex = r"^the (?:daemon|poller)'s parent is init$")]
fn assert_parent_is_init(world: &mut World) {
    wait_for_parent(world.wait_for_daemon(), kernel::get_reaper_pid());
}

#[given("the caller is a subreaper that never reaps")]
fn become_subreaper(_: &mut World) {
    nix::sys::prctl::set_child_subreaper(true).expect("any process may be a subreaper");
}

#[then(regex = r"^the (?:daemon|poller)'s parent is that subreaper$")]
fn assert_parent_is_caller(world: &mut World) {
    wait_for_parent(world.wait_for_daemon(), kernel::get_own_pid());
}

fn wait_for_parent(pid: i32, parent_pid: i32) {
    wait_until(format!("parent {parent_pid}"), || {
        require(kernel::read_stat(pid).ppid == parent_pid, || {
            describe_process(pid)
        })
    });
}

#[then("there is no zombie")]
fn assert_no_zombie(_: &mut World) {
    let mut zombies = kernel::list_descendants(kernel::get_own_pid());
    ensure(
        !zombies.is_empty(),
        "a caller that has adopted the daemon",
        "a caller without children",
    );
    zombies.retain(|stat| stat.state == 'Z');
    ensure(zombies.is_empty(), "no zombie", ProcessList(&zombies));
}

#[then(regex = r"^the (?:daemon|poller) has a session of its own$")]
fn assert_own_session(world: &mut World) {
    let pid = world.wait_for_daemon();
    let mut caller_sessions = vec![kernel::read_stat(kernel::get_own_pid()).session];
    caller_sessions.extend(
        world
            .get_state::<Option<Terminal>>()
            .as_ref()
            .map(|terminal| terminal.shell_pid),
    );
    ensure(
        !caller_sessions.contains(&kernel::read_stat(pid).session),
        format!("a session other than the caller's {caller_sessions:?}"),
        describe_process(pid),
    );
}

#[then(regex = r"^the (?:daemon|poller) does not lead its session$")]
fn assert_not_session_leader(world: &mut World) {
    let pid = world.wait_for_daemon();
    ensure(
        kernel::read_stat(pid).session != pid,
        "a session id other than its pid",
        describe_process(pid),
    );
}

#[then(regex = r"^the (?:daemon|poller) has no terminal$")]
fn assert_no_terminal(world: &mut World) {
    let pid = world.wait_for_daemon();
    ensure(
        kernel::read_stat(pid).tty_nr == 0,
        "tty 0",
        describe_process(pid),
    );
    wait_until_closed(
        || vec![pid],
        "a terminal",
        |target| target.starts_with("/dev/pts"),
    );
}

#[then(regex = r"^the (?:daemon|poller)'s stdin is /dev/null$")]
fn assert_stdin_is_null(world: &mut World) {
    let pid = world.wait_for_daemon();
    wait_until("descriptor 0 on /dev/null", || {
        let descriptors = kernel::list_descriptors(pid);
        require(
            descriptors.contains(&(0, PathBuf::from("/dev/null"))),
            || format!("{descriptors:?}"),
        )
    });
}

#[then(regex = r#"^the (?:daemon|poller) does not have "([^"]+)" open$"#)]
fn assert_daemon_has_closed(world: &mut World, name: String) {
    let (pid, path) = (world.wait_for_daemon(), world.resolve_path(&name));
    wait_until_closed(|| vec![pid], &name, |target| target == path);
}

#[then(regex = r#"^no process has "([^"]+)" open$"#)]
fn assert_all_have_closed(world: &mut World, name: String) {
    let path = world.resolve_path(&name);
    let list_pids = || {
        kernel::list_scenario_processes()
            .iter()
            .map(|stat| stat.pid)
            .collect()
    };
    wait_until_closed(list_pids, &name, |target| target == path);
}

#[then("the daemon's descriptors 0, 1 and 2 are /dev/null or the log")]
fn assert_standard_descriptors_are_safe(world: &mut World) {
    let pid = world.wait_for_daemon();
    let log = world
        .subject
        .log
        .as_ref()
        .map(|log| world.resolve_path(log));
    wait_until("/dev/null or the log on each of 0, 1 and 2", || {
        let descriptors = kernel::list_descriptors(pid);
        let is_safe = |(fd, target): &&(i32, PathBuf)| {
            *fd <= 2 && (target == "/dev/null" || Some(target) == log.as_ref())
        };
        require(descriptors.iter().filter(is_safe).count() == 3, || {
            format!("{descriptors:?}")
        })
    });
}

/// Waits until no listed process has a descriptor whose target `is_forbidden`. Fails if none is alive.
fn wait_until_closed(
    list_pids: impl Fn() -> Vec<i32>,
    name: &str,
    is_forbidden: impl Fn(&Path) -> bool,
) {
    wait_until(format!("no descriptor on {name}"), || {
        let pids = list_pids();
        for &pid in &pids {
            let mut descriptors = kernel::list_descriptors(pid);
            descriptors.retain(|(_, target)| is_forbidden(target));
            require(descriptors.is_empty(), || {
                format!("{descriptors:?} in pid {pid}")
            })?;
        }
        ensure(
            pids.into_iter().any(kernel::is_alive),
            "a daemon to inspect",
            "no process",
        );
        Ok(())
    });
}

#[then(regex = r"^the (?:daemon|poller) does not (block|ignore) (SIG\w+)$")]
fn assert_signal_is_deliverable(world: &mut World, action: String, signal: Signal) {
    let pid = world.wait_for_daemon();
    wait_until(format!("the daemon not to {action} {signal}"), || {
        let status = kernel::read_status(pid);
        let mask = if action == "block" {
            status.sigblk
        } else {
            status.sigign
        };
        require(mask & (1 << (signal as i32 - 1)) == 0, || {
            format!(
                "SigBlk {:016x}, SigIgn {:016x}",
                status.sigblk, status.sigign
            )
        })
    });
}
