//! `poll completions`

use clap_complete::Shell;

const EXAMPLES: &str = "Examples:
  poll completions bash > ~/.local/share/bash-completion/completions/poll
  poll completions fish > ~/.config/fish/completions/poll.fish";

/// Arguments of `poll completions`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Completions {
    /// The shell to write them for
    shell: Shell,
}

impl Completions {
    /// Prints the script, and returns the exit code.
    pub fn run(self) -> anyhow::Result<u8> {
        // The generator panics if a write fails, so it is not given stdout.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::build_command(), "poll", &mut script);
        std::io::Write::write_all(&mut std::io::stdout(), &script)?;
        Ok(0)
    }
}
