//! How a scenario ended, and the file that carries this from its process to the runner.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::Case;
use crate::subject::CommandKey;
use crate::subject::baseline::ExpectedFailure;

const OUTCOME_FILE: &str = "outcome";
/// Receives the stdout and stderr of the scenario's own process.
pub const OUTPUT_FILE: &str = "output";

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "result", content = "detail", rename_all = "kebab-case")]
pub enum Outcome {
    Passed,
    Failed(Failure),
    /// Failed, and listed in `[expected-failures]` with this reason.
    ExpectedFailure(Failure, String),
    /// Passed, but listed in `[expected-failures]` with this reason.
    UnexpectedPass(String),
    /// No verdict, because of a fault in the subject, the feature file or the machine.
    Error(Failure),
    /// The machine lacks something.
    Skipped(String),
    /// The subject lacks something.
    NotApplicable(String),
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Failure {
    /// An index into the scenario's steps.
    pub step_index: Option<usize>,
    pub message: String,
    /// The subject's command that caused the error, if the step identified one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broken_command: Option<CommandKey>,
}

impl Failure {
    pub fn without_step(message: impl Into<String>) -> Self {
        Self {
            step_index: None,
            message: message.into(),
            broken_command: None,
        }
    }

    /// Returns one line for `[expected-failures]`, without pids or temporary paths.
    pub fn format_reason(&self, case: &Case) -> String {
        match self.step_index {
            Some(index) => format!("fails at: {}", case.scenario.steps[index].value),
            None => self.message.lines().next().unwrap_or_default().into(),
        }
    }
}

#[derive(Clone)]
pub struct Record {
    pub case: Case,
    pub outcome: Outcome,
    pub duration: Duration,
}

impl Outcome {
    pub fn get_failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) | Self::ExpectedFailure(failure, _) | Self::Error(failure) => {
                Some(failure)
            }
            _ => None,
        }
    }

    pub fn is_verdict(&self) -> bool {
        !matches!(
            self,
            Self::Error(_) | Self::Skipped(_) | Self::NotApplicable(_)
        )
    }

    pub fn fails_run(&self) -> bool {
        matches!(
            self,
            Self::Failed(_) | Self::UnexpectedPass(_) | Self::Error(_)
        )
    }

    /// Returns the word for progress lines and tables.
    pub fn get_label(&self) -> &'static str {
        match self {
            Self::Passed => "ok",
            Self::Failed(_) => "FAILED",
            Self::ExpectedFailure(..) => "xfail",
            Self::UnexpectedPass(_) => "XPASS",
            Self::Error(_) => "ERROR",
            Self::Skipped(_) => "skipped",
            Self::NotApplicable(_) => "n/a",
        }
    }

    /// Reclassifies a verdict whose scenario has an `entry` in `[expected-failures]`.
    pub fn apply_baseline(self, entry: Option<&ExpectedFailure>) -> Self {
        match (self, entry) {
            (Self::Failed(failure), Some(entry)) => {
                Self::ExpectedFailure(failure, entry.get_reason().into())
            }
            (Self::Passed, Some(entry)) if !entry.is_intermittent() => {
                Self::UnexpectedPass(entry.get_reason().into())
            }
            (outcome, _) => outcome,
        }
    }

    pub fn save(&self, temp_directory: &Path) -> anyhow::Result<()> {
        Ok(fs::write(
            temp_directory.join(OUTCOME_FILE),
            serde_json::to_vec(self)?,
        )?)
    }

    /// Reads what [`Self::save`] wrote. The output of the scenario's process is appended to a failure.
    pub fn load(temp_directory: &Path) -> Self {
        let saved = fs::read(temp_directory.join(OUTCOME_FILE)).unwrap_or_default();
        let mut outcome = serde_json::from_slice(&saved)
            .unwrap_or_else(|_| Self::Error(Failure::without_step("the scenario left no outcome")));
        if let Self::Failed(failure) | Self::Error(failure) = &mut outcome {
            let output = fs::read_to_string(temp_directory.join(OUTPUT_FILE)).unwrap_or_default();
            failure.message = format!("{}\n{output}", failure.message).trim_end().into();
        }
        outcome
    }
}
