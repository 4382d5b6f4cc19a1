//! The `daemon-check` command.

fn main() -> std::process::ExitCode {
    daemon_check::run_command_line(None)
}
