//! `poll man`, for packagers.

use crate::util::text::PathContext;
use std::path::PathBuf;

/// Arguments of `poll man`.
#[derive(clap::Args)]
pub struct Man {
    /// Where to write poll.1 and a page for each subcommand
    directory: PathBuf,
}

impl Man {
    /// Writes the pages, and returns the exit code.
    pub fn run(self) -> anyhow::Result<u8> {
        std::fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(super::build_command(), &self.directory))
            .with_path_context(
                "write man pages to",
                &self.directory,
                "name a writable directory",
            )?;
        Ok(0)
    }
}
