//! Runs the Gherkin scenarios against `poll`. `testing-plan.md` is the guide.

mod steps;

use daemon_check::Project;

fn main() -> std::process::ExitCode {
    daemon_check::run_command_line(Some(Project {
        directory: env!("CARGO_MANIFEST_DIR").into(),
        subjects: ["poll", "poll-foreground", "poll-notify", "poll-pid1"]
            .map(|name| format!("tests/subjects/{name}.toml").into())
            .into(),
        programs: vec![assert_cmd::cargo::cargo_bin!("poll").into()],
    }))
}
