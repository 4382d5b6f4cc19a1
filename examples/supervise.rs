//! A program with threads that starts, inspects and stops a poller. `poll` must be on `PATH`.

use anyhow::{Context, Result, ensure};
use poll::control::{self, Layout, Start, Status};
use std::path::Path;
use std::time::Duration;

fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let paths = Layout::in_root(directory.path().join("state"));

    // Any thread may start the poller. Of several concurrent starts, exactly one succeeds.
    let start_results = std::thread::scope(|threads| {
        [(); 4]
            .map(|()| threads.spawn(|| start_poller(directory.path())))
            .map(|thread| thread.join().expect("no panic"))
    });
    let status = inspect_poller(&paths);
    let stopping = control::stop(&paths, false)?.context("no poller was running")?;
    ensure!(stopping.wait(Duration::from_secs(30)), "it did not stop");

    let (status, started_pids) = (status?, Vec::from_iter(start_results.into_iter().flatten()));
    ensure!(
        started_pids == [stopping.pid] && status.pid == Some(stopping.pid),
        "{started_pids:?} were started"
    );
    let log = std::fs::read_to_string(&paths.log)?;
    ensure!(
        log.contains("| hello"),
        "the command's output is not in the log"
    );
    println!("pid:         {}", stopping.pid);
    println!(
        "startedAt:   {}",
        status.started_at.context("no start time")?
    );
    println!("lastCycleAt: {}", status.last_cycle_at.context("no cycle")?);
    print!("{log}");
    Ok(())
}

fn start_poller(directory: &Path) -> Result<u32> {
    let arguments = [
        "--state-root",
        "state",
        "--list-command",
        "echo hello",
        "--",
        "echo",
    ];
    Start {
        directory: Some(directory.into()),
        ..Start::new("poll", arguments)
    }
    .daemon()
}

fn inspect_poller(paths: &Layout) -> Result<Status> {
    control::wake(paths, true)?;
    control::status(paths)
}
