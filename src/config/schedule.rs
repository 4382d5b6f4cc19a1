//! The values of the options that say when a job runs.

use super::cron::Cron;
use super::values::{DurationArg, serialize_as_text};
use std::time::Duration;

/// The value of `--cron`.
#[derive(Clone, Debug, PartialEq)]
pub enum CronArg {
    /// Five fields, or a nickname for them.
    Times(Cron),
    /// `@reboot`.
    Reboot,
}

impl std::str::FromStr for CronArg {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("@reboot") {
            return Ok(Self::Reboot);
        }
        text.parse().map(Self::Times)
    }
}

impl std::fmt::Display for CronArg {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Times(cron) => cron.fmt(f),
            Self::Reboot => f.write_str("@reboot"),
        }
    }
}

serialize_as_text!(CronArg, "a crontab schedule such as \"30 2 * * *\"");

/// Whether a missed time runs late. Several missed times run once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CatchUp {
    /// It runs however late it is.
    Always,
    /// It is skipped.
    Never,
    /// It runs if it was missed by less than this.
    Within(Duration),
}

impl std::str::FromStr for CatchUp {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "true" => Ok(Self::Always),
            "false" => Ok(Self::Never),
            _ => match text.parse() {
                Ok(DurationArg(limit)) => Ok(Self::Within(limit)),
                Err(_) => Err("write true, false, or a duration such as 2h".into()),
            },
        }
    }
}

impl std::fmt::Display for CatchUp {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Always => f.write_str("true"),
            Self::Never => f.write_str("false"),
            Self::Within(limit) => DurationArg(*limit).fmt(f),
        }
    }
}

serialize_as_text!(CatchUp, "true, false or a duration");
