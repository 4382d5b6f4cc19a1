//! Assertions and waits for steps.

use std::fmt::Display;
use std::panic::panic_any;
use std::sync::OnceLock;
use std::time::Duration;

use crate::clock::Stopwatch;
use crate::subject::CommandKey;

/// Maximum time that a wait may be extended because the scenario's processes were starved.
const MAX_STARVED_TIME: Duration = Duration::from_secs(60);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

static WAIT_TIMEOUT: OnceLock<Duration> = OnceLock::new();

/// Called once, in the scenario's process.
pub(crate) fn set_wait_timeout(timeout: Duration) {
    WAIT_TIMEOUT.get_or_init(|| timeout);
}

/// Returns the timeout of each wait in the current scenario.
pub fn get_wait_timeout() -> Duration {
    *WAIT_TIMEOUT.get().expect("the runner sets the timeout")
}

/// Returns how many seconds a step may block outside a wait before SIGALRM ends the scenario.
pub(crate) fn get_block_timeout_seconds() -> u32 {
    let seconds = get_wait_timeout().as_secs_f64() * 3.0;
    (seconds as u32).max(3)
}

pub(crate) fn restart_block_timer() {
    nix::unistd::alarm::set(get_block_timeout_seconds());
}

/// The panic payload that ends a scenario early.
pub(crate) enum Abort {
    AssertionFailed(String),
    NotApplicable(String),
    NoVerdict(String),
    /// The subject's command for this key does not work.
    BrokenCommand(CommandKey, String),
    /// The name of the variable. `wait until` retries this, because `PID` is defined asynchronously.
    UndefinedVariable(String),
}

/// Fails the step.
pub fn fail(expected: impl Display, actual: impl Display) -> ! {
    let message = format!("expected: {expected}\nactual:   {actual}");
    panic_any(Abort::AssertionFailed(message))
}

/// Fails the step unless `condition` is true.
pub fn ensure(condition: bool, expected: impl Display, actual: impl Display) {
    if !condition {
        fail(expected, actual);
    }
}

/// Ends the scenario as `n/a`: the subject lacks the feature under test.
pub fn abort_as_not_applicable(reason: impl Display) -> ! {
    panic_any(Abort::NotApplicable(reason.to_string()))
}

/// Ends the scenario with an error in the subject or the machine. The run exits 2.
pub fn abort_without_verdict(reason: impl Display) -> ! {
    panic_any(Abort::NoVerdict(reason.to_string()))
}

/// As [`abort_without_verdict`], for an error in the subject's command for `key`.
pub(crate) fn abort_with_broken_command(key: CommandKey, reason: impl Display) -> ! {
    let message = format!("the subject's `{key}` {reason}");
    panic_any(Abort::BrokenCommand(key, message))
}

/// Repeats `probe` until it succeeds or the wait timeout expires, and returns its last result.
pub fn retry<T, E>(probe: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    retry_within(get_wait_timeout(), probe)
}

/// As [`retry`], with an explicit `timeout`.
///
/// Time that the scenario's processes spend waiting for a CPU or a disk does not count. If that
/// exceeds a minute, the scenario ends without a verdict.
pub fn retry_within<T, E>(
    timeout: Duration,
    mut probe: impl FnMut() -> Result<T, E>,
) -> Result<T, E> {
    let stopwatch = Stopwatch::start();
    let mut interval = Duration::from_millis(2);
    loop {
        restart_block_timer();
        let elapsed = stopwatch.read_elapsed();
        let result = probe();
        if result.is_ok() || elapsed.total - elapsed.starved > timeout {
            return result;
        }
        if elapsed.starved > MAX_STARVED_TIME {
            abort_without_verdict(format!(
                "the machine is overloaded: the scenario's processes waited for a CPU or a disk \
                 for over {MAX_STARVED_TIME:?}; lower --test-threads"
            ));
        }
        // An expensive probe runs less often, which leaves the CPU to other scenarios.
        let probe_time = stopwatch.read_elapsed().total - elapsed.total;
        std::thread::sleep(interval.max(probe_time.min(Duration::from_millis(250))));
        interval = (interval * 3 / 2).min(MAX_POLL_INTERVAL);
    }
}

/// Waits for `probe` to succeed, and fails the step on timeout. Its error is the actual state.
pub fn wait_until<T>(expected: impl Display, probe: impl FnMut() -> Result<T, String>) -> T {
    retry(probe).unwrap_or_else(|actual| {
        fail(
            format!("{expected}, within {:?}", get_wait_timeout()),
            actual,
        )
    })
}

/// Builds a probe's result: `Ok` if `condition` is true, otherwise the description of the actual state.
pub fn require(condition: bool, describe_actual: impl FnOnce() -> String) -> Result<(), String> {
    if condition {
        Ok(())
    } else {
        Err(describe_actual())
    }
}
