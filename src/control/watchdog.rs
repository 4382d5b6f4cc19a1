//! Runs filesystem operations on threads, so that a subcommand outlives a mount that hangs.

use rustix::time::{ClockId, clock_gettime};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Tasks are abandoned after this many consecutive checks without progress.
const MAX_STALLED_CHECKS: u32 = 3;
/// The CPU time per check that counts as progress. A fixed timeout would also end the listing of a
/// directory that is only large.
const MIN_PROGRESS: Duration = Duration::from_millis(1);

/// Runs each task on its own thread. The result of a task is `None` if the process stopped making
/// progress before it returned; its thread is then abandoned.
pub fn run_tasks<T, F>(tasks: impl IntoIterator<Item = F>) -> std::io::Result<Vec<Option<T>>>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let (sender, receiver) = mpsc::channel();
    let mut results = Vec::new();
    for (index, task) in tasks.into_iter().enumerate() {
        let sender = sender.clone();
        std::thread::Builder::new().spawn(move || drop(sender.send((index, task()))))?;
        results.push(None);
    }
    drop(sender);
    let mut stalled_count = 0;
    while stalled_count < MAX_STALLED_CHECKS {
        let cpu_time = get_cpu_time();
        match receiver.recv_timeout(CHECK_INTERVAL) {
            Ok((index, result)) => results[index] = Some(result),
            Err(RecvTimeoutError::Disconnected) => break,
            Err(_) if get_cpu_time() - cpu_time < MIN_PROGRESS => stalled_count += 1,
            Err(_) => stalled_count = 0,
        }
    }
    Ok(results)
}

/// Runs one task as [`run_tasks`] does.
pub fn run_task<T: Send + 'static>(
    task: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<Option<T>> {
    Ok(run_tasks([task])?.pop().flatten())
}

fn get_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}
