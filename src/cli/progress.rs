//! The progress bar of `--once` on a terminal.

use crate::state::heartbeat::JobStatus;
use crate::supervisor::PollerHandle;
use indicatif::{ProgressBar, ProgressStyle};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

const REFRESH_INTERVAL: Duration = Duration::from_millis(100);

/// Stdout with an optional progress bar. A write does not garble the bar.
pub struct ProgressOutput {
    bar: Option<ProgressBar>,
    stdout: File,
}

impl ProgressOutput {
    /// There is a bar only if `is_once` and stderr is a terminal.
    pub fn new(is_once: bool, stdout: File) -> Self {
        let mut bar = None;
        if is_once
            && io::stderr().is_terminal()
            && let Ok(style) = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}")
        {
            bar = Some(ProgressBar::new(0).with_style(style));
        }
        Self { bar, stdout }
    }

    /// Returns another writer with the same bar.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            bar: self.bar.clone(),
            stdout: self.stdout.try_clone()?,
        })
    }

    /// Shows the progress of `poller` until `run_poller` returns.
    pub fn show_progress<T>(&self, poller: PollerHandle, run_poller: impl FnOnce() -> T) -> T {
        let Some(bar) = &self.bar else {
            return run_poller();
        };
        let thread_bar = bar.clone();
        std::thread::spawn(move || {
            while let Some(heartbeat) = poller.get_heartbeat()
                && !thread_bar.is_finished()
            {
                update_bar(&thread_bar, &heartbeat.jobs);
                std::thread::sleep(REFRESH_INTERVAL);
            }
        });
        let result = run_poller();
        bar.finish_and_clear();
        result
    }
}

fn update_bar(bar: &ProgressBar, jobs: &[JobStatus]) {
    let sum_counts = |get_count: fn(&JobStatus) -> u64| jobs.iter().map(get_count).sum::<u64>();
    let finished_count = sum_counts(|job| job.done_total + job.failures_total);
    bar.set_length(finished_count + sum_counts(|job| job.waiting + job.running));
    bar.set_position(finished_count);
    let current = jobs.iter().find_map(|job| job.current.as_ref());
    bar.set_message(match (current, sum_counts(|job| job.settling)) {
        (Some(current), _) => current.message.clone(),
        (None, 0) => String::new(),
        (None, count) => format!("{count} settling"),
    });
}

impl Write for ProgressOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &self.bar {
            Some(bar) => bar.suspend(|| self.stdout.write(bytes)),
            None => self.stdout.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
