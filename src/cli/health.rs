//! `poll health`

use super::{JobSelection, print_line, resolve_state_paths};
use crate::config::{GlobalArgs, values::DurationArg};
use crate::control::{self, Level, metrics};
use crate::util::text::format_error_chain;
use anyhow::Result;

const EXAMPLES: &str = "Examples:
  poll health --job backup --max-idle 25h
  poll health --format prometheus";

#[derive(clap::ValueEnum, Clone, Copy, Default)]
enum Format {
    #[default]
    Text,
    Json,
    Prometheus,
}

/// Arguments of `poll health`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Health {
    #[command(flatten)]
    jobs: JobSelection,
    /// Critical if no item has been done for this long
    #[arg(long, value_name = "D")]
    max_idle: Option<DurationArg>,
    /// One line for people, JSON, or metrics
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Health {
    /// Prints the health, and returns its level. A monitor reads stdout, so errors go there too.
    pub fn run(self, global_args: &GlobalArgs) -> u8 {
        let status = self.get_status(global_args);
        let health = match &status {
            Ok(status) => status.health(self.max_idle.map(|duration| duration.0)),
            Err(error) => control::Health {
                level: Level::Unknown,
                reasons: vec![format_error_chain(error)],
            },
        };
        print_line(match self.format {
            Format::Text => health.to_string(),
            Format::Json => serde_json::to_string(&health).unwrap_or_default(),
            Format::Prometheus => metrics(status.as_ref().ok(), &health),
        });
        health.level as u8
    }

    fn get_status(&self, global_args: &GlobalArgs) -> Result<control::Status> {
        let mut status = control::status(&resolve_state_paths(global_args)?)?;
        status.select_jobs(&self.jobs.names)?;
        Ok(status)
    }
}
