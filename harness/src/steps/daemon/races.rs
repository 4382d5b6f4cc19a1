//! What is true at the instant that a start returns, and simultaneous starts.

use std::sync::mpsc::Receiver;

use cucumber::{then, when};
use nix::sys::signal::Signal;

use crate::check::{ensure, require, wait_until};
use crate::kernel::{self, ProcessList};
use crate::shell::RunningCommand;
use crate::subject::CommandKey;
use crate::world::{World, parse_pid, read_text, require_executed};

/// Spawns the subject's command for `key`. The receiver gets the result of `observe`, which is
/// called at the instant that the command exits.
pub fn spawn_observed<T: Send + 'static>(
    world: &World,
    key: CommandKey,
    observe: impl FnOnce() -> T + Send + 'static,
) -> (RunningCommand, Receiver<T>) {
    let line = world.get_subject_command(key);
    RunningCommand::spawn_observed(&line, world.build_shell_command(&line), observe)
}

/// Waits for a command from [`spawn_observed`], requires exit code 0, and returns the observation.
pub fn wait_for_observation<T>(
    world: &mut World,
    key: CommandKey,
    (command, receiver): (RunningCommand, Receiver<T>),
) -> T {
    let observation = wait_until(format!("`{key}` to return"), || {
        receiver
            .try_recv()
            .map_err(|_| kernel::describe_process(command.get_pid()))
    });
    let finished = world.last_command.insert(command.wait_for_exit());
    require_executed(key, finished);
    ensure(
        finished.get_exit_code() == 0,
        format!("`{key}` to exit 0"),
        finished,
    );
    observation
}

#[then("the pidfile names the daemon at the instant that the start returns")]
fn assert_pidfile_at_return(world: &mut World) {
    let pidfile = world.get_pidfile().to_owned();
    let starter = spawn_observed(world, CommandKey::Start, move || read_text(&pidfile));
    let content = wait_for_observation(world, CommandKey::Start, starter);
    let pid = content.as_deref().ok().and_then(parse_pid);
    ensure(
        pid.is_some(),
        "a pid in the pidfile",
        match content {
            Ok(text) => format!("{text:.80?}"),
            Err(error) => error.to_string(),
        },
    );
    // The pid must not be that of an intermediate process that is about to exit.
    kernel::wait_until_idle(kernel::list_scenario_processes);
    let running = kernel::list_scenario_processes();
    let is_running = running.iter().any(|stat| Some(stat.pid) == pid);
    let actual = format!(
        "{}; running: {}",
        pid.unwrap_or_default(),
        ProcessList(&running)
    );
    ensure(is_running, "the pid of the daemon", actual);
}

/// Stops every process of the scenario with SIGSTOP, and returns their pids.
pub fn suspend_scenario_processes() -> Vec<i32> {
    kernel::signal_scenario_processes(Signal::SIGSTOP)
}

/// Requires `ready` to succeed against the state that the daemon had when `suspended_pids` were stopped.
///
/// Starting a probe takes long enough for a daemon to finish starting. So the daemon resumes only
/// once the probe has exited or is blocked: a connection is refused unless the socket was listening.
pub fn assert_ready_when_suspended(world: &World, suspended_pids: &[i32]) {
    let probe = world.spawn_command(&world.get_subject_command(CommandKey::Ready));
    kernel::wait_until_idle(|| kernel::list_process_tree(probe.get_pid()));
    for &pid in suspended_pids {
        kernel::try_send_signal(pid, Signal::SIGCONT);
    }
    let finished = probe.wait_for_exit();
    require_executed(CommandKey::Ready, &finished);
    ensure(
        finished.get_exit_code() == 0,
        "`ready` to exit 0 at that instant",
        finished,
    );
}

#[then("the daemon serves at the instant that the start returns")]
fn assert_ready_at_return(world: &mut World) {
    world.get_subject_command(CommandKey::Ready);
    let starter = spawn_observed(world, CommandKey::Start, suspend_scenario_processes);
    let suspended_pids = wait_for_observation(world, CommandKey::Start, starter);
    assert_ready_when_suspended(world, &suspended_pids);
}

/// The exit codes of simultaneous starts.
#[derive(Default)]
struct StartExitCodes(Vec<i32>);

/// Every starter blocks on one pipe, so closing it releases them together.
#[when(regex = r"^I start the daemon (\d+) times at once$")]
fn start_concurrently(world: &mut World, count: usize) {
    let (reader, writer) = std::io::pipe().expect("a pipe can be created");
    let line = world.get_subject_command(CommandKey::Start);
    let spawn_starter = |_| {
        let mut command =
            world.build_shell_command(&format!("echo; read -r _; exec </dev/null; {line}"));
        command.stdin(reader.try_clone().expect("a descriptor is free"));
        RunningCommand::spawn(&line, command)
    };
    let starters: Vec<RunningCommand> = (0..count).map(spawn_starter).collect();
    wait_until(format!("{count} starters to block on the pipe"), || {
        let blocked_count = starters
            .iter()
            .filter(|starter| !starter.read_output().is_empty())
            .count();
        require(blocked_count == count, || blocked_count.to_string())
    });
    drop(writer);
    let exit_codes = starters
        .into_iter()
        .map(|starter| starter.wait_for_exit().get_exit_code());
    world.get_state::<StartExitCodes>().0 = exit_codes.collect();
}

#[then("exactly one of the starts succeeded")]
fn assert_one_start_succeeded(world: &mut World) {
    let exit_codes = &world.get_state::<StartExitCodes>().0;
    let success_count = exit_codes.iter().filter(|code| **code == 0).count();
    ensure(
        success_count == 1,
        "one exit code 0",
        format!("{exit_codes:?}"),
    );
}

/// An instance is a process tree whose root the reaper has adopted, or is about to.
fn probe_single_instance() -> Result<(), String> {
    let mut roots = kernel::list_scenario_processes();
    let parents: Vec<i32> = roots
        .iter()
        .map(|stat| stat.pid)
        .chain([kernel::get_own_pid()])
        .collect();
    roots.retain(|stat| !parents.contains(&stat.ppid));
    require(roots.len() == 1, || {
        format!("{} instances: {}", roots.len(), ProcessList(&roots))
    })
}

#[then("exactly one instance is running")]
fn assert_single_instance(_: &mut World) {
    wait_until("one instance", || {
        probe_single_instance()?;
        // The count also passes through one when every instance is exiting.
        kernel::wait_until_idle(kernel::list_scenario_processes);
        probe_single_instance()
    });
}
