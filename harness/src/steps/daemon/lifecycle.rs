//! Installing and starting the daemon, in any mode.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use cucumber::{given, then, when};
use nix::sys::signal::{SigSet, Signal};

use super::foreground;
use crate::check::{
    abort_with_broken_command, abort_without_verdict, ensure, fail, get_wait_timeout, require,
    retry, retry_within, wait_until,
};
use crate::kernel::{self, ProcessList};
use crate::shell::{FinishedCommand, RunningCommand};
use crate::steps::processes::assert_survives;
use crate::steps::terminal::get_terminal;
use crate::subject::{CommandKey, Mode};
use crate::world::{World, require_executed};

/// How long a daemon is watched for a delayed exit. Some check for signals only once a second.
const REACTION_TIMEOUT: Duration = Duration::from_millis(1200);
const MIN_SETUP_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts the daemon and then keeps running, as a deploy script would, so its process group stays.
const LINGERING_SCRIPT: &str = "start-daemon; echo \"start exited $?\"; exec tail -f /dev/null";

/// Writes `[files]`, runs `setup`, and installs the start command as the program `start-daemon`,
/// which a scenario can wrap: `start-daemon | cat`.
#[given("the daemon is installed")]
fn install_daemon(world: &mut World) {
    for key in CommandKey::STARTUP_KEYS {
        world.require_working_command(key);
    }
    let start = world.get_subject_command(CommandKey::Start);
    for (path, content) in &world.subject.files {
        world.write_file(path, world.expand_variables(content));
    }
    if let Some(line) = world.subject.get_command(CommandKey::Setup) {
        let mut setup = world.spawn_command(line);
        match retry_within(get_wait_timeout().max(MIN_SETUP_TIMEOUT), || {
            setup.probe_exit()
        }) {
            Ok(finished) if finished.get_exit_code() == 0 => {}
            Ok(finished) => {
                abort_with_broken_command(CommandKey::Setup, format!("failed: {finished}"))
            }
            Err(state) => {
                abort_with_broken_command(CommandKey::Setup, format!("timed out: {state}"))
            }
        }
    }
    if let Some(directory) = world.pidfile.as_ref().and_then(|path| path.parent()) {
        fs::create_dir_all(directory).expect("the root is writable");
    }
    // dash would clear the signal mask that some scenarios pass to the daemon.
    let quoted = shlex::try_quote(&start).expect("a command has no NUL");
    world.install_program(
        "start-daemon",
        &format!("#!/usr/bin/env bash\nexec bash -c {quoted}\n"),
    );
}

/// Reports that `ready` did not exit 0 within the wait timeout. That is a verdict on the daemon only
/// after the control scenario has shown that `ready` can succeed.
fn fail_ready_timeout(world: &World, actual: String) -> ! {
    let timeout = get_wait_timeout();
    if world.is_start_control {
        abort_with_broken_command(
            CommandKey::Ready,
            format!(
                "did not exit 0 within {timeout:?}; correct it, or raise `timeout` if the daemon starts slowly: {actual}"
            ),
        );
    }
    fail(format!("`ready` to exit 0, within {timeout:?}"), actual)
}

/// Runs the subject's `ready` once. Returns `None` if it declares none.
fn run_ready_command(world: &World) -> Option<FinishedCommand> {
    let line = world.subject.get_command(CommandKey::Ready)?;
    let mut command = world.spawn_command(line);
    let finished =
        retry(|| command.probe_exit()).unwrap_or_else(|state| fail_ready_timeout(world, state));
    require_executed(CommandKey::Ready, &finished);
    Some(finished)
}

#[given("the ready command, if any, fails while nothing is running")]
fn validate_ready_command(world: &mut World) {
    if let Some(finished) = run_ready_command(world)
        && finished.get_exit_code() == 0
    {
        abort_with_broken_command(
            CommandKey::Ready,
            format!("must fail before the daemon is started: {finished}"),
        );
    }
}

/// Waits until the daemon `pid` passes `ready` and is idle, and fails if it exits first.
///
/// Many daemons write their pidfile before they install signal handlers. That race must not decide
/// scenarios that are about something else.
pub fn wait_until_serving(world: &mut World, pid: i32) {
    let ready_result = retry(|| {
        assert_is_alive(world, pid);
        match run_ready_command(world) {
            Some(finished) if finished.get_exit_code() != 0 => Err(finished.to_string()),
            _ => Ok(()),
        }
    });
    if let Err(actual) = ready_result {
        assert_is_alive(world, pid);
        fail_ready_timeout(world, actual);
    }
    kernel::wait_until_idle(|| kernel::list_process_tree(pid));
    assert_is_alive(world, pid);
}

fn assert_is_alive(world: &mut World, pid: i32) {
    if world.subject.mode != Mode::Forking {
        foreground::assert_has_not_exited(world);
    }
    ensure(
        kernel::is_alive(pid),
        "the daemon to keep running",
        kernel::describe_process(pid),
    );
}

#[when("I start the daemon")]
fn start_daemon(world: &mut World) {
    if world.subject.mode == Mode::Forking {
        world.run_subject_command(CommandKey::Start);
    } else {
        foreground::launch_daemon(world);
    }
}

/// The pid of the daemon that `a running daemon` started last.
#[derive(Default)]
struct StartedDaemon(Option<i32>);

fn get_started_pid(world: &mut World) -> i32 {
    world
        .get_state::<StartedDaemon>()
        .0
        .expect("the scenario has started a daemon")
}

fn record_started_daemon(world: &mut World) {
    let pid = world.wait_for_daemon();
    wait_until_serving(world, pid);
    world.get_state::<StartedDaemon>().0 = Some(pid);
}

#[given("a running daemon")]
#[then("the daemon can be started")]
pub fn start_successfully(world: &mut World) {
    if world.subject.mode == Mode::Forking {
        let mut starter = world.spawn_command(&world.get_subject_command(CommandKey::Start));
        let expected =
            "`start` to return (for a daemon that does not fork, set mode = \"foreground\")";
        let finished = world
            .last_command
            .insert(wait_until(expected, || starter.probe_exit()));
        require_executed(CommandKey::Start, finished);
        ensure(finished.get_exit_code() == 0, "`start` to exit 0", finished);
    } else {
        foreground::launch_daemon(world);
        foreground::wait_for_startup(world);
    }
    record_started_daemon(world);
}

/// Unlike `the daemon is still running`, this rejects a replacement and a shutdown in progress.
#[then("the daemon keeps serving")]
fn assert_keeps_serving(world: &mut World) {
    let pid = get_started_pid(world);
    assert_survives(pid, "the daemon");
    let _ = retry_within(REACTION_TIMEOUT, || {
        require(!kernel::is_alive(pid), String::new)
    });
    wait_until_serving(world, pid);
}

#[then("the pidfile still names the daemon")]
fn assert_pidfile_is_unchanged(world: &mut World) {
    let (pid, recorded) = (get_started_pid(world), world.read_recorded_pid());
    ensure(
        recorded == Some(pid),
        format!("pid {pid}"),
        recorded.map_or("no pid".into(), kernel::describe_process),
    );
}

/// Sends SIGKILL to the daemon and to every other process of the scenario.
#[when("the daemon crashes")]
fn kill_all_processes(world: &mut World) {
    wait_until("every process to exit", || {
        let remaining = kernel::signal_scenario_processes(Signal::SIGKILL);
        require(remaining.is_empty(), || format!("pids {remaining:?}"))
    });
    if world.subject.mode != Mode::Forking {
        foreground::wait_for_daemon_exit(world);
    }
    kernel::wait_until_reaped(world.pid.expect("the scenario has started a daemon"));
}

/// Sends SIGTERM, and SIGKILL to whatever outlasts the wait timeout, as a supervisor does.
#[when("I terminate the daemon")]
fn terminate_daemon(world: &mut World) {
    let pid = world.wait_for_daemon();
    kernel::send_signal(pid, Signal::SIGTERM);
    let _ = retry(|| require(kernel::is_gone(pid), String::new));
    kill_all_processes(world);
}

#[given("a daemon that has crashed")]
fn start_and_crash(world: &mut World) {
    start_successfully(world);
    kill_all_processes(world);
}

/// The output of a start that succeeded, as returned by [`normalize_line`].
#[derive(Default)]
struct OrdinaryLines(HashSet<String>);

/// Keeps only the letters, so that pids and timestamps do not distinguish two lines.
fn normalize_line(line: &str) -> String {
    line.chars()
        .filter(|character| character.is_alphabetic())
        .collect()
}

#[given("the daemon has run once")]
fn start_and_terminate(world: &mut World) {
    start_successfully(world);
    terminate_daemon(world);
    let output = world.get_last_command().get_output();
    world.get_state::<OrdinaryLines>().0 = output.lines().map(normalize_line).collect();
}

#[then("it has printed a line that a successful start does not print")]
fn assert_output_explains(world: &mut World) {
    let output = world.get_last_command().get_output();
    let ordinary = &world.get_state::<OrdinaryLines>().0;
    let has_new_line = output
        .lines()
        .map(normalize_line)
        .any(|line| line.len() >= 3 && !ordinary.contains(&line));
    ensure(
        has_new_line,
        "a line that gives the reason",
        world.get_last_command(),
    );
}

#[given("its start-up is bound to fail")]
fn break_startup(world: &mut World) {
    world.run_subject_command_successfully(CommandKey::BreakStartup);
}

/// In the supervised modes, the daemon becomes the last command.
#[then("the daemon does not come up")]
fn assert_startup_fails(world: &mut World) {
    let expected = "every process to exit after `break-startup`";
    let result = retry(|| {
        let remaining = kernel::list_scenario_processes();
        require(remaining.is_empty(), || ProcessList(&remaining).to_string())
    });
    if let Err(remaining) = result {
        if run_ready_command(world).is_some_and(|finished| finished.get_exit_code() == 0) {
            abort_without_verdict(
                "the subject's `break-startup` has no effect: the daemon started, and `ready` exits 0",
            );
        }
        fail(
            format!("{expected}, within {:?}", get_wait_timeout()),
            remaining,
        );
    }
    if world.subject.mode != Mode::Forking {
        foreground::wait_for_daemon_exit(world);
    }
}

#[when(regex = r"^I start the daemon with (SIG\w+) and (SIG\w+) blocked$")]
fn start_with_signal_mask(world: &mut World, first: Signal, second: Signal) {
    (first | second).thread_block().expect("the mask is valid");
    let starter = RunningCommand::spawn("start-daemon", world.build_command("start-daemon"));
    SigSet::empty()
        .thread_set_mask()
        .expect("the mask is valid");
    world.last_command = Some(starter.wait_for_exit());
}

/// For a daemon that a scenario started through `start-daemon`.
#[then("the daemon comes up")]
fn assert_comes_up(world: &mut World) {
    record_started_daemon(world);
}

#[given("a script has started the daemon and is still running")]
fn start_from_script(world: &mut World) {
    let script = world.spawn_command(LINGERING_SCRIPT);
    wait_for_script(|| script.read_output());
    world.background.push(script);
    record_started_daemon(world);
}

#[given("a script on a terminal has started the daemon and is still running")]
fn start_from_terminal(world: &mut World) {
    get_terminal(world).type_line(&format!("sh -c '{LINGERING_SCRIPT}'"));
    wait_for_script(|| get_terminal(world).read_screen());
    record_started_daemon(world);
}

fn wait_for_script(mut read_output: impl FnMut() -> String) {
    wait_until("the start to exit 0", || {
        let output = read_output();
        require(output.contains("start exited 0"), || output.clone())
    });
}

/// The pids of the daemon's descendants after `spawn-child`.
#[derive(Default)]
pub struct DaemonChildren(pub Vec<i32>);

#[given("the daemon has a child")]
fn spawn_child(world: &mut World) {
    let pid = world.wait_for_daemon();
    world.run_subject_command_successfully(CommandKey::SpawnChild);
    world.get_state::<DaemonChildren>().0 = wait_until("a child of the daemon", || {
        kernel::wait_until_idle(|| kernel::list_process_tree(pid));
        let children = kernel::list_descendants(pid)
            .into_iter()
            .filter(kernel::is_living);
        let pids: Vec<i32> = children.map(|stat| stat.pid).collect();
        require(!pids.is_empty(), || "no child".into()).map(|()| pids)
    });
}

#[when("its children are killed")]
fn kill_children(world: &mut World) {
    for &pid in &world.get_state::<DaemonChildren>().0 {
        kernel::try_send_signal(pid, Signal::SIGKILL);
    }
}

/// A daemon that exits along with its children also leaves no zombie.
#[then("its children are reaped")]
fn assert_children_are_reaped(world: &mut World) {
    let daemon_pid = world.pid;
    let children = &world.get_state::<DaemonChildren>().0;
    wait_until("the daemon to reap its children", || {
        let mut zombies: Vec<_> = children
            .iter()
            .copied()
            .filter_map(kernel::try_read_stat)
            .collect();
        zombies.retain(|stat| Some(stat.ppid) == daemon_pid);
        require(zombies.is_empty(), || ProcessList(&zombies).to_string())
    });
}
