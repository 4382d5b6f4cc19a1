//! Typing in an interactive shell.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Output};

use cucumber::gherkin::Step;
use cucumber::{then, when};

use super::TextAssertion;
use crate::shell::FinishedCommand;
use crate::terminal::Terminal;
use crate::world::World;

/// Returns the terminal, which is opened on first use, with the environment as it is then.
pub fn get_terminal(world: &mut World) -> &mut Terminal {
    let bash = world.build_command("bash");
    world
        .get_state::<Option<Terminal>>()
        .get_or_insert_with(|| Terminal::open(bash))
}

#[when(regex = r"^I type `(.*)` in a terminal$")]
fn type_line(world: &mut World, line: String) {
    get_terminal(world).type_line(&line);
}

#[when(regex = r"^I run `(.*)` in a terminal$")]
fn run_line(world: &mut World, line: String) {
    get_terminal(world).type_line(&line);
    wait_for_prompt(world);
}

/// What was typed becomes the last command, with all that the terminal showed as its stdout.
#[then("the prompt returns")]
fn wait_for_prompt(world: &mut World) {
    let (code, screen) = get_terminal(world).wait_for_prompt();
    let status = ExitStatus::from_raw(code << 8);
    let output = Output {
        status,
        stdout: screen.into(),
        stderr: Vec::new(),
    };
    world.last_command = Some(FinishedCommand {
        line: "the typed line".into(),
        output,
    });
}

#[when("I press Ctrl-C")]
fn send_interrupt(world: &mut World) {
    get_terminal(world).send_keys(b"\x03");
}

#[when("the terminal hangs up")]
fn close_terminal(world: &mut World) {
    world
        .get_state::<Option<Terminal>>()
        .take()
        .expect("no terminal is open")
        .hang_up();
}

#[then(regex = r"^the screen (.*)$")]
fn assert_screen(world: &mut World, assertion: String, step: &Step) {
    TextAssertion::parse(&assertion, step)
        .assert_matches("the screen", &get_terminal(world).read_screen());
}
