//! The words of the log and the event log for what a job's machine reports.

use crate::config::Job;
use crate::job::protocol::Notification;
use crate::model::{Item, ItemState};
use crate::state::events::{Event, ItemFields};
use crate::state::log::{Level, Log};
use crate::util::text::format_duration;
use std::fmt::Display;
use std::time::Duration;

pub fn log_notification(log: &Log, job: &Job, notification: Notification) {
    let log_line = |level, message: &dyn Display| {
        log.line(level, format_args!("[{}] {message}", job.name));
    };
    match notification {
        Notification::ItemChanged { item, duration } => log_item(log, job, &item, duration),
        Notification::ItemRequeued { title, reason } => log_line(
            Level::Warning,
            &format_args!("{title}: {reason}; that attempt does not count"),
        ),
        Notification::BatchFailed { size, reason } => log_line(
            Level::Warning,
            &format_args!("a batch of {size} failed ({reason}); splitting it"),
        ),
        Notification::ClaimNotReleased { title, error } => log_line(
            Level::Warning,
            &format_args!("{title}: stays claimed: {error}"),
        ),
        Notification::ErrorChanged(error) => {
            log_line(Level::Error, &error);
            log.event(&Event::SourceError {
                job: &job.name,
                error: &error.to_string(),
            });
        }
        Notification::ErrorCleared(error) => {
            // What follows the semicolon is advice, which no longer applies.
            let cause = error.summary.split(';').next().unwrap_or_default();
            log_line(Level::Info, &format_args!("recovered from: {cause}"));
        }
        Notification::CycleEnded { cycle, is_notable } => {
            if is_notable {
                log.event(&Event::Cycle {
                    job: &job.name,
                    cycle,
                });
            }
        }
    }
}

fn log_item(log: &Log, job: &Job, item: &Item, duration: Option<Duration>) {
    let (name, title) = (&job.name, item.format_title());
    let fields = ItemFields::new(name, item, duration);
    let reason = fields.reason.as_deref().unwrap_or_default();
    let run_time = std::fmt::from_fn(|formatter| match duration {
        Some(duration) => write!(formatter, " (ran for {:.3}s)", duration.as_secs_f64()),
        None => Ok(()),
    });
    match item.state {
        ItemState::Retrying { delay, .. } => {
            let (delay, used) = (format_duration(delay), item.counters.attempt_count);
            log.line(
                Level::Warning,
                format_args!(
                    "[{name}] {title}: {reason}{run_time}; retrying in {delay} ({used} of {} attempts used)",
                    job.max_attempts
                ),
            );
            log.event(&Event::Retry(fields));
        }
        ItemState::Failed => {
            log.line(
                Level::Error,
                format_args!("[{name}] {title}: failed: {reason}{run_time}"),
            );
            log.event(&Event::Failed(fields));
        }
        _ => {
            log.line(
                Level::Info,
                format_args!("[{name}] {title}: done{run_time}"),
            );
            log.event(&Event::Done(fields));
        }
    }
}
