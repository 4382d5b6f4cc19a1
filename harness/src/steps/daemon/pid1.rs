//! Running the daemon as the first process of its own pid namespace.

use std::fs::File;
use std::io::PipeWriter;
use std::process::Command;

use cucumber::{then, when};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::Signal;
use nix::unistd::{getresuid, seteuid};

use crate::check::{ensure, require, wait_until};
use crate::kernel::{self, ProcessList};
use crate::shell::RunningCommand;
use crate::sys;
use crate::world::World;

/// Calls `enter_namespace`, which changes the pid namespace of future children, then `spawn_child`,
/// and then restores the namespace. Both run with the saved uid, which is 0 under a `user` key.
fn spawn_in_namespace<T>(
    enter_namespace: impl FnOnce() -> nix::Result<()>,
    spawn_child: impl FnOnce() -> T,
) -> T {
    let spawn_privileged = || {
        let uids = getresuid()?;
        seteuid(uids.saved)?;
        let own_namespace = File::open("/proc/self/ns/pid")?;
        enter_namespace()?;
        let child = spawn_child();
        setns(own_namespace, CloneFlags::CLONE_NEWPID)?;
        seteuid(uids.effective)?;
        nix::sys::prctl::set_dumpable(true)?;
        std::io::Result::Ok(child)
    };
    spawn_privileged().unwrap_or_else(|error| panic!("cannot switch the pid namespace: {error}"))
}

/// Spawns `command` as pid 1 of a new pid namespace, with its own `/proc`.
pub fn spawn_as_init(
    line: &str,
    mut command: Command,
    output: Option<PipeWriter>,
) -> RunningCommand {
    sys::set_private_proc(&mut command, nix::unistd::getuid());
    spawn_in_namespace(
        || unshare(CloneFlags::CLONE_NEWPID),
        || RunningCommand::spawn_service(line, command, output),
    )
}

#[derive(Default)]
struct Orphans(Vec<i32>);

/// Runs a shell in the daemon's namespace, as `docker exec` does, and has it exit before its
/// children. The daemon is suspended while they are killed, so it gets a single SIGCHLD.
#[when(regex = r"^(\d+) orphans? (?:dies|die at once) in its pid namespace$")]
fn create_and_kill_orphans(world: &mut World, count: usize) {
    let pid = world.wait_for_daemon();
    let namespace =
        File::open(format!("/proc/{pid}/ns/pid")).expect("the daemon's namespace is accessible");
    let line = "tail -f /dev/null & ".repeat(count);
    let mut command = world.build_shell_command(&line);
    sys::set_private_proc(&mut command, nix::unistd::getuid());
    let shell = spawn_in_namespace(
        || setns(namespace, CloneFlags::CLONE_NEWPID),
        || RunningCommand::spawn(&line, command),
    );
    let group_id = shell.get_pid();
    shell.wait_for_exit();
    let mut orphans = kernel::list_descendants(pid);
    orphans.retain(|stat| stat.pgrp == group_id);
    assert_eq!(
        orphans.len(),
        count,
        "the daemon must have adopted every orphan"
    );

    crate::steps::processes::signal_daemon(world, Signal::SIGSTOP);
    for orphan in &orphans {
        kernel::send_signal(orphan.pid, Signal::SIGKILL);
        kernel::wait_until_gone(orphan.pid);
    }
    kernel::send_signal(pid, Signal::SIGCONT);
    world.get_state::<Orphans>().0 = orphans.iter().map(|stat| stat.pid).collect();
}

#[then("the daemon reaps every orphan")]
fn assert_orphans_are_reaped(world: &mut World) {
    let pid = world.pid.expect("the scenario has started a daemon");
    let orphans = &world.get_state::<Orphans>().0;
    wait_until("no zombie", || {
        let zombies: Vec<_> = orphans
            .iter()
            .copied()
            .filter_map(kernel::try_read_stat)
            .collect();
        require(zombies.is_empty(), || ProcessList(&zombies).to_string())
    });
    // The exit of pid 1 also removes every zombie.
    ensure(
        kernel::is_alive(pid),
        "the daemon to keep running",
        kernel::describe_process(pid),
    );
}
