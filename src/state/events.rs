//! The events of the event log: one JSON object per line.

use super::heartbeat::Cycle;
use crate::model::{Failure, Item};
use serde::Serialize;
use std::borrow::Cow;
use std::time::Duration;

#[derive(Serialize)]
#[serde(tag = "event", rename_all_fields = "camelCase")]
pub enum Event<'a> {
    #[serde(rename = "poller.started")]
    Started {
        pid: u32,
        daemon: bool,
        logfile: Option<&'a str>,
    },
    #[serde(rename = "poller.stopped")]
    Stopped { pid: u32 },
    #[serde(rename = "poller.blocked")]
    Blocked { pid: u32, holder: Option<u32> },
    #[serde(rename = "poll.cycle")]
    Cycle {
        job: &'a str,
        #[serde(flatten)]
        cycle: Cycle,
    },
    #[serde(rename = "item.done")]
    Done(ItemFields<'a>),
    #[serde(rename = "item.retry")]
    Retry(ItemFields<'a>),
    #[serde(rename = "item.failed")]
    Failed(ItemFields<'a>),
    #[serde(rename = "source.error")]
    SourceError { job: &'a str, error: &'a str },
}

/// The fields of every `item.*` event.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ItemFields<'a> {
    job: &'a str,
    id: &'a str,
    name: Cow<'a, str>,
    attempts: u32,
    pub reason: Option<String>,
    /// `None` if this poller did not run the item.
    duration_seconds: Option<f64>,
}

impl<'a> ItemFields<'a> {
    /// `duration` is that of the item's last run.
    pub fn new(job: &'a str, item: &'a Item, duration: Option<Duration>) -> Self {
        Self {
            job,
            id: &item.id,
            name: item.name.to_string_lossy(),
            attempts: item.counters.attempt_count,
            reason: item.reason.as_ref().map(Failure::to_string),
            duration_seconds: duration.map(|duration| duration.as_millis() as f64 / 1000.0),
        }
    }
}

impl Event<'_> {
    /// Appends the event to `buffer` as one line, with the current time.
    pub fn write(&self, buffer: &mut Vec<u8>) {
        #[derive(Serialize)]
        struct Line<'a> {
            ts: jiff::Timestamp,
            #[serde(flatten)]
            event: &'a Event<'a>,
        }
        let line = Line {
            ts: crate::util::clock::now(),
            event: self,
        };
        // Writing to a `Vec` cannot fail.
        let _ = serde_json::to_writer(&mut *buffer, &line);
        buffer.push(b'\n');
    }
}
