//! The supervisor of the foreground, notify and pid1 modes, in which the daemon is a child process.

use std::fs;
use std::io::{PipeReader, PipeWriter, Read};
use std::process::{Command, Stdio};

use cucumber::{given, then, when};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;

use super::{notify, pid1};
use crate::check::{
    abort_as_not_applicable, abort_without_verdict, fail, require, retry, wait_until,
};
use crate::kernel::{self, ProcessList};
use crate::shell::RunningCommand;
use crate::subject::{CommandKey, Mode};
use crate::world::{World, require_executed};

#[derive(Default)]
struct Supervisor {
    /// `None` before the start, and once the exit has been collected.
    daemon: Option<RunningCommand>,
    /// The write end of the output pipe, until the next daemon takes it.
    next_output: Option<PipeWriter>,
    output_reader: Option<PipeReader>,
    /// What has been read from `output_reader`.
    piped_output: Vec<u8>,
    /// The length of the daemon's output before the last `write-log`.
    output_offset: usize,
}

/// bash replaces itself with the last command of a line, so the child process is the daemon.
fn build_start_command(world: &World) -> (String, Command) {
    let line = world.get_subject_command(CommandKey::Start);
    let mut command = world.build_command("bash");
    command.args(["-c", &line]).stdin(Stdio::null());
    (line, command)
}

fn spawn_instance(world: &mut World) -> RunningCommand {
    let (line, mut command) = build_start_command(world);
    let output = world.get_state::<Supervisor>().next_output.take();
    if world.subject.mode == Mode::Notify {
        notify::configure_command(world, &mut command);
    }
    if world.subject.mode == Mode::Pid1 {
        return pid1::spawn_as_init(&line, command, output);
    }
    RunningCommand::spawn_service(&line, command, output)
}

/// Starts the daemon without waiting for it.
pub fn launch_daemon(world: &mut World) {
    let daemon = spawn_instance(world);
    world.set_daemon_pid(daemon.get_pid());
    world.get_state::<Supervisor>().daemon = Some(daemon);
}

/// Fails the step, with the daemon's exit code and output, if the daemon has exited or begun to.
pub fn assert_has_not_exited(world: &mut World) {
    if world.pid.is_some_and(kernel::is_alive) {
        return;
    }
    wait_for_daemon_exit(world);
    let finished = world.get_last_command();
    require_executed(CommandKey::Start, finished);
    let remaining = kernel::list_scenario_processes();
    if remaining.is_empty() {
        fail("the daemon to keep running", finished);
    }
    let expected =
        "the daemon to stay in the foreground (for one that detaches, set mode = \"forking\")";
    fail(
        expected,
        format!(
            "{finished}\n          still running: {}",
            ProcessList(&remaining)
        ),
    );
}

/// Waits for what a supervisor can observe of a start: the program itself in place of the shell,
/// `READY=1` in notify mode, and the pidfile if there is one.
pub fn wait_for_startup(world: &mut World) {
    let pid = world.pid.expect("the daemon has been launched");
    let shell_arguments = format!(
        "bash\0-c\0{}\0",
        world.get_subject_command(CommandKey::Start)
    );
    let exec_result = retry(|| {
        assert_has_not_exited(world);
        let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        require(
            !arguments.is_empty() && arguments != shell_arguments.as_bytes(),
            String::new,
        )
    });
    if exec_result.is_err() {
        abort_without_verdict(
            "the subject's `start` leaves a shell between the supervisor and the daemon; put `exec` before its last command",
        );
    }
    if world.subject.mode == Mode::Notify {
        notify::wait_for_readiness(world);
    }
    if let Some(path) = world.pidfile.clone() {
        wait_until("the daemon to write its pidfile", || {
            assert_has_not_exited(world);
            path.metadata()
                .map_err(|error| format!("{}: {error}", path.display()))
        });
    }
}

/// The daemon becomes the last command.
#[then("the daemon exits")]
pub fn wait_for_daemon_exit(world: &mut World) {
    if let Some(daemon) = &mut world.get_state::<Supervisor>().daemon {
        world.last_command = Some(wait_until("the daemon to exit", || daemon.probe_exit()));
        world.get_state::<Supervisor>().daemon = None;
    }
}

#[when(regex = r"^I send (SIG\w+) to every process$")]
fn signal_every_process(_: &mut World, signal: Signal) {
    // Children first, so that the daemon can see one die before it gets the signal itself.
    for process in kernel::list_scenario_processes().iter().rev() {
        kernel::try_send_signal(process.pid, signal);
    }
}

/// The second instance becomes the last command.
#[then("a second instance exits")]
fn assert_second_instance_exits(world: &mut World) {
    let mut instance = spawn_instance(world);
    world.last_command = Some(wait_until("the second instance to exit", || {
        instance.probe_exit()
    }));
}

#[given("the daemon's output goes to a pipe")]
fn create_output_pipe(world: &mut World) {
    let (reader, writer) = std::io::pipe().expect("a pipe can be created");
    fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).expect("the pipe is open");
    // Nothing reads during the start, so the default 64 KiB could block a verbose daemon.
    let _ = fcntl(&reader, FcntlArg::F_SETPIPE_SZ(1 << 20));
    let supervisor = world.get_state::<Supervisor>();
    (supervisor.output_reader, supervisor.next_output) = (Some(reader), Some(writer));
}

#[when("the reader of that pipe exits")]
fn close_output_pipe(world: &mut World) {
    read_daemon_output(world);
    world
        .get_state::<Supervisor>()
        .output_reader
        .take()
        .expect("the daemon's output goes to a pipe");
}

/// Returns what the daemon has written to its pipe or, without one, to its captured streams.
pub fn read_daemon_output(world: &mut World) -> String {
    let supervisor = world.get_state::<Supervisor>();
    if let Some(reader) = &mut supervisor.output_reader {
        // Ends with `WouldBlock` once the pipe is empty.
        let _ = reader.read_to_end(&mut supervisor.piped_output);
    }
    let captured = supervisor.daemon.as_ref().map(RunningCommand::read_output);
    String::from_utf8_lossy(&supervisor.piped_output).into_owned() + &captured.unwrap_or_default()
}

#[when("the daemon is made to log a line")]
fn trigger_log_line(world: &mut World) {
    read_daemon_output(world);
    let supervisor = world.get_state::<Supervisor>();
    supervisor.output_offset = supervisor.piped_output.len();
    world.run_subject_command_successfully(CommandKey::WriteLog);
    kernel::wait_until_idle(kernel::list_scenario_processes);
}

/// Returns the output since the last `write-log` as an error unless it has a complete line.
fn probe_new_output_line(world: &mut World) -> Result<(), String> {
    read_daemon_output(world);
    let supervisor = world.get_state::<Supervisor>();
    let new_output = String::from_utf8_lossy(&supervisor.piped_output[supervisor.output_offset..]);
    require(new_output.contains('\n'), || format!("{new_output:?}"))
}

#[then("a new line has come through the pipe")]
fn assert_new_output_line(world: &mut World) {
    if let Err(actual) = probe_new_output_line(world) {
        fail(
            "a complete line on stdout or stderr after `write-log`",
            actual,
        );
    }
}

/// A daemon that does not write to the pipe would survive its closing without being tested.
#[given("its log lines come through that pipe")]
fn require_piped_log_lines(world: &mut World) {
    trigger_log_line(world);
    if retry(|| probe_new_output_line(world)).is_err() {
        abort_as_not_applicable("`write-log` causes no write to stdout or stderr");
    }
}
