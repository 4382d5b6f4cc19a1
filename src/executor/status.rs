//! From an exit status to the result of a run.

use crate::model::{Failure, Outcome, RunResult};
use crate::util::text::format_duration;
use signal_hook::low_level::signal_name;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

/// The maximum length of the line of output that a reason quotes.
const MAX_DETAIL_BYTES: usize = 200;
/// `EX_DATAERR` of `sysexits.h`.
const EXIT_REJECTED: i32 = 65;
/// `EX_TEMPFAIL` of `sysexits.h`.
const EXIT_DEFERRED: i32 = 75;

/// Why the poller ends a command.
#[derive(Clone, Debug)]
pub enum TerminationReason {
    /// It outlasted this limit.
    Timeout(Duration),
    /// A forced stop.
    Cancelled,
    /// A worker broke the protocol.
    ProtocolError(Failure),
}

impl TerminationReason {
    /// Replaces the outcome and the reason of `result`.
    pub fn apply_to(self, result: &mut RunResult) {
        (result.outcome, result.reason) = match self {
            Self::Timeout(limit) => {
                let summary = format!("timed out after {}", format_duration(limit));
                (Outcome::Timeout, build_failure(summary, &result.output))
            }
            Self::Cancelled => (Outcome::Interrupted, Failure::new("ended by a forced stop")),
            Self::ProtocolError(failure) => (Outcome::Failure, failure),
        };
    }
}

/// Returns a failure whose private detail is the start of the last line of the escaped `output`.
pub fn build_failure(summary: impl Into<String>, output: &str) -> Failure {
    let line = output.lines().rfind(|line| !line.trim().is_empty());
    let line = line.unwrap_or_default();
    Failure::with_detail(summary, &line[..line.floor_char_boundary(MAX_DETAIL_BYTES)])
}

/// Returns the result of a command that ended by itself. `output` is the escaped tail.
pub fn build_run_result(status: ExitStatus, duration: Duration, output: String) -> RunResult {
    let outcome = match status.code() {
        Some(0) => Outcome::Success,
        Some(EXIT_DEFERRED) => Outcome::Deferred,
        Some(EXIT_REJECTED) => Outcome::Rejected,
        _ => Outcome::Failure,
    };
    let summary = match (status.code(), status.signal().unwrap_or_default()) {
        (Some(code), _) => format!("exit {code}"),
        (None, number) => match signal_name(number) {
            Some(name) => format!("killed by signal {number} {name}"),
            None => format!("killed by signal {number}"),
        },
    };
    RunResult {
        outcome,
        reason: match outcome {
            Outcome::Success => Failure::new(summary),
            _ => build_failure(summary, &output),
        },
        exit_code: status.code(),
        duration,
        output,
        has_survivors: false,
    }
}

/// Returns true if `status` reports a signal that a shutdown sends, directly or as a shell does.
pub fn is_shutdown_status(status: ExitStatus) -> bool {
    use libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
    let signal = status.signal().or(status.code().map(|code| code - 128));
    matches!(signal, Some(SIGHUP | SIGINT | SIGQUIT | SIGKILL | SIGTERM))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_only_in_the_detail() {
        let output = format!("first\nx{}\n \n", "é".repeat(200));
        let result = build_run_result(ExitStatus::from_raw(3 << 8), Duration::ZERO, output);
        assert_eq!(result.reason.summary, "exit 3");
        assert_eq!(result.reason.detail, Some(format!("x{}", "é".repeat(99))));
    }

    #[test]
    fn shutdown_signals_are_recognized_directly_and_through_a_shell() {
        for (signal, expected) in [(libc::SIGTERM, true), (libc::SIGSEGV, false)] {
            for raw_status in [signal, (128 + signal) << 8] {
                assert_eq!(
                    is_shutdown_status(ExitStatus::from_raw(raw_status)),
                    expected
                );
            }
        }
        assert!(!is_shutdown_status(ExitStatus::from_raw(
            libc::SIGTERM << 8
        )));
    }
}
