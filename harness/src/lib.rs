//! Runs Gherkin scenarios against real processes. `docs/harness.md` is the manual.
//!
//! A test binary adds steps with cucumber's attributes, on functions that take [`World`], and calls
//! [`run_command_line`] with its [`Project`].

#![deny(missing_docs, clippy::needless_for_each)]

#[cfg(panic = "abort")]
compile_error!("daemon-check fails a step by unwinding; build it with panic = \"unwind\"");

pub mod check;
mod clock;
mod faulty;
pub mod kernel;
mod port;
mod project;
mod runner;
pub mod shell;
mod steps;
mod subject;
#[allow(unsafe_code)]
mod sys;
mod terminal;
mod world;

use std::path::PathBuf;
use std::process::ExitCode;

pub use project::Project;
pub use steps::json::includes_json;
pub use steps::{Text, TextAssertion, get_docstring};
pub use world::{World, read_text};

/// Parses the process's arguments and runs the selected scenarios. Call it before starting a thread.
///
/// `project` is `None` for the stand-alone command. Scenarios reach the current executable through
/// symlinks: as `daemon-check` it ignores `project`, and as `faulty-daemon` it is the test daemon.
pub fn run_command_line(project: Option<Project>) -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if program.ends_with("faulty-daemon") {
        return faulty::run_subcommand();
    }
    if let Some(project) = project
        && !program.ends_with("daemon-check")
    {
        project::set_project(project);
    }
    runner::run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
