//! Running literal shell lines, and assertions on their results.

use std::fs;
use std::os::unix::process::CommandExt;

use cucumber::gherkin::Step;
use cucumber::{given, then, when};
use nix::sys::signal::Signal;

use super::{Text, TextAssertion, get_docstring};
use crate::check::ensure;
use crate::kernel;
use crate::project::get_programs;
use crate::shell::RunningCommand;
use crate::world::World;

const NOBODY_ID: u32 = 65534;

#[given(regex = r#"^the environment variable (\w+) is "(.*)"$"#)]
fn set_variable(world: &mut World, name: String, value: Text) {
    world.env.insert(name, value.0);
}

#[given(regex = r"^the environment variable (\w+) is not set$")]
fn remove_variable(world: &mut World, name: String) {
    world.env.remove(&name);
}

#[given(regex = r"^I save the output of `(.*)` as (\w+)$")]
fn save_output(world: &mut World, line: String, name: String) {
    let output = world.run_successfully(&line).get_stdout();
    world.env.insert(name, output.trim_end().into());
}

#[given(regex = r#"^a program "([^"]+)" with:$"#)]
fn install_program(world: &mut World, name: String, step: &Step) {
    world.install_program(&name, get_docstring(step));
}

#[when(regex = r"^I run `(.*)`$")]
fn run_line(world: &mut World, line: String) {
    world.run_command(&line);
}

#[when("I run:")]
fn run_script(world: &mut World, step: &Step) {
    world.run_command(get_docstring(step));
}

#[when(regex = r"^I successfully run `(.*)`$")]
#[then(regex = r"^`(.*)` succeeds$")]
fn run_successfully(world: &mut World, line: String) {
    world.run_successfully(&line);
}

#[when("I successfully run:")]
fn run_script_successfully(world: &mut World, step: &Step) {
    world.run_successfully(&format!("set -e\n{}", get_docstring(step)));
}

/// Runs the line as `nobody` if the harness is root, and as the current user otherwise.
#[when(regex = r"^I run `(.*)` without privileges$")]
fn run_unprivileged(world: &mut World, line: String) {
    let mut command = world.build_shell_command(&line);
    if nix::unistd::geteuid().is_root() {
        // The build directory may be closed to other users.
        for program in get_programs() {
            let link = world
                .bin_directory
                .join(program.file_name().unwrap_or_default());
            if link.is_symlink() {
                fs::remove_file(&link)
                    .and_then(|()| {
                        fs::hard_link(program, &link)
                            .or_else(|_| fs::copy(program, &link).map(drop))
                    })
                    .expect("the temporary directory is writable");
            }
        }
        command.uid(NOBODY_ID).gid(NOBODY_ID);
    }
    world.last_command = Some(RunningCommand::spawn(&line, command).wait_for_exit());
}

#[then(regex = r"^`(.*)` exits (\d+)$")]
fn assert_line_exit_code(world: &mut World, line: String, code: i32) {
    world.run_command(&line);
    assert_exit_code(world, code);
}

#[then(regex = r#"^`(.*)` prints "(.*)"$"#)]
fn assert_line_prints(world: &mut World, line: String, text: Text) {
    let finished = world.run_command(&line);
    let is_match = finished.get_stdout().contains(&text.0);
    ensure(
        is_match,
        format!("stdout to contain {:?}", text.0),
        finished,
    );
}

#[then(regex = r"^the exit code is (\d+)$")]
fn assert_exit_code(world: &mut World, code: i32) {
    ensure(
        world.get_last_command().get_exit_code() == code,
        format!("exit code {code}"),
        world.get_last_command(),
    );
}

#[then("the exit code is not 0")]
fn assert_failure_exit_code(world: &mut World) {
    ensure(
        world.get_last_command().get_exit_code() != 0 && world.get_last_command().was_executed(),
        "an exit code other than 0, 126 and 127",
        world.get_last_command(),
    );
}

#[then(regex = r"^(stdout|stderr|the output) ((?:contains|does|is|has|matches)\b.*)$")]
fn assert_output(world: &mut World, stream: String, assertion: String, step: &Step) {
    let last = world.get_last_command();
    let text = match stream.as_str() {
        "stdout" => last.get_stdout(),
        "stderr" => last.get_stderr(),
        _ => last.get_output(),
    };
    let name = format!(
        "{stream} of `{}` (exit code {})",
        last.line,
        last.get_exit_code()
    );
    TextAssertion::parse(&assertion, step).assert_matches(&name, &text);
}

#[when(regex = r"^I run `(.*)` in the background$")]
fn spawn_in_background(world: &mut World, line: String) {
    // A shell left in between would die of signals meant for the program, and hide its exit code.
    let first_word = line.split(' ').next().unwrap_or_default();
    let is_project_program = get_programs().iter().any(|path| path.ends_with(first_word));
    let is_single_program = is_project_program && !line.contains([';', '&', '|']);
    let line = if is_single_program {
        format!("exec {line}")
    } else {
        line
    };
    world.background.push(world.spawn_command(&line));
}

fn get_newest_background_command(world: &mut World) -> &mut RunningCommand {
    world
        .background
        .last_mut()
        .expect("no command is in the background")
}

#[then(regex = r"^the background output (.*)$")]
fn assert_background_output(world: &mut World, assertion: String, step: &Step) {
    TextAssertion::parse(&assertion, step).assert_matches(
        "the background output",
        &get_newest_background_command(world).read_output(),
    );
}

#[then("the background command is still running")]
fn assert_background_is_running(world: &mut World) {
    if let Some(finished) = get_newest_background_command(world).try_wait() {
        crate::check::fail("the command to be running", finished);
    }
}

#[when(regex = r"^I send (SIG\w+) to the background command$")]
fn signal_background(world: &mut World, signal: Signal) {
    kernel::send_group_signal(get_newest_background_command(world).get_pid(), signal);
}

#[then(regex = r"^the background command exits (\d+)$")]
fn assert_background_exit_code(world: &mut World, code: i32) {
    wait_for_background_exit(world);
    assert_exit_code(world, code);
}

#[then("the background command ends")]
fn wait_for_background_exit(world: &mut World) {
    let command = world
        .background
        .pop()
        .expect("no command is in the background");
    world.last_command = Some(command.wait_for_exit());
}
