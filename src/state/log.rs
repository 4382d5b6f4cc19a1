//! The text log and the event log.
//!
//! Callers append to a bounded buffer, and a writer thread does the I/O. A full disk or a stalled
//! reader therefore drops lines and raises a warning, but does not stop a job.

mod file;
mod output;
mod sink;

pub use file::{ROTATED_FILE_COUNT, get_rotated_path};
pub use output::OutputLogger;

use super::events::Event;
use super::paths::StatePaths;
use crate::config::Config;
use crate::daemon;
use crate::util::clock;
use crate::util::text::{self, PathContext};
use anyhow::Result;
use file::RotatingFile;
use sink::Sink;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};

/// Destination of a log's bytes.
pub type Target = Box<dyn Write + Send>;

/// Severity of a line. The discriminants are the syslog priorities.
#[derive(Clone, Copy)]
pub enum Level {
    /// An item or a job failed.
    Error = 3,
    /// An abnormal condition that the poller recovers from.
    Warning = 4,
    /// Normal operation.
    Info = 6,
}

/// Shared handle to both logs.
#[derive(Clone)]
pub struct Log {
    lines: Sink,
    events: Sink,
    /// The journal adds its own timestamp and parses a `<priority>` prefix.
    is_journal: bool,
    /// Stdout and stderr are redirected to the text log.
    is_daemon: bool,
}

impl Log {
    /// Opens both logs. Call it with the poller's lock held, because only one process may rotate.
    ///
    /// The text log goes to `console` unless [`uses_log_file`] is true. With `is_daemon`, stdout
    /// and stderr are redirected to the log file, here and after each rotation.
    pub fn open(config: &Config, is_daemon: bool, console: Target) -> Result<Self> {
        file::restrict_existing_logs(&StatePaths::in_root(&config.paths.root));
        let text_log = open_text_target(config, is_daemon)?;
        Ok(Self {
            is_journal: text_log.is_none() && is_stdout_journal(),
            lines: Sink::new(Some(text_log.unwrap_or(console))),
            events: Sink::new(open_event_target(config)?),
            is_daemon,
        })
    }

    /// Reopens the log files by path, and applies `event-log` and `log-max-size` from `config`.
    /// `config.paths` must equal the paths that were passed to [`Self::open`].
    pub fn reopen_files(&self, config: &Config) -> Result<()> {
        if let Some(target) = open_text_target(config, self.is_daemon)? {
            self.lines.replace_target(Some(target));
        }
        self.events.replace_target(open_event_target(config)?);
        Ok(())
    }

    /// Creates a log that writes to the given targets, without rotation.
    pub fn start(lines: Target, events: Option<Target>, is_journal: bool) -> io::Result<Self> {
        Ok(Self {
            lines: Sink::new(Some(lines)),
            events: Sink::new(events),
            is_journal,
            is_daemon: false,
        })
    }

    /// Appends `message` to the text log as one line, with control characters escaped.
    ///
    /// A message about a job starts with `[NAME] `, which `poll logs --job` matches.
    pub fn line(&self, level: Level, message: impl Display) {
        let message = message.to_string();
        self.lines.append(|buffer| {
            self.write_prefix(level, buffer);
            text::append_escaped(buffer, message.as_bytes());
            buffer.push(b'\n');
        });
    }

    /// Appends `event` to the event log, if that is enabled.
    pub fn event(&self, event: &Event) {
        self.events.append(|buffer| event.write(buffer));
    }

    /// Backpressure for command output: call it before reading a command's pipe.
    ///
    /// Waits a few milliseconds at most. Returns false if the text log's reader is still behind;
    /// the caller then leaves the pipe unread for this iteration of its loop. Returns true for a
    /// log that is stalled or failing, which drops lines instead.
    pub fn wait_for_capacity(&self) -> bool {
        self.lines.wait_for_capacity()
    }

    /// Waits until all appended lines are written, or the target fails or stalls.
    pub fn flush(&self) {
        self.lines.flush();
        self.events.flush();
    }

    /// Registers `callback`, which is called whenever [`Self::list_write_errors`] changes.
    /// It must not use the log.
    pub fn set_error_callback(&self, callback: impl Fn() + Send + Clone + 'static) {
        self.lines.set_error_callback(Box::new(callback.clone()));
        self.events.set_error_callback(Box::new(callback));
    }

    /// Returns one message for each log that cannot be written at present.
    pub fn list_write_errors(&self) -> Vec<String> {
        let mut messages = Vec::new();
        for (name, sink) in [("log", &self.lines), ("event log", &self.events)] {
            if let Some(error) = sink.get_write_error() {
                messages.push(format!("the {name} cannot be written: {error}"));
            }
        }
        messages
    }

    fn write_prefix(&self, level: Level, buffer: &mut Vec<u8>) {
        // Writing to a `Vec` cannot fail.
        let _ = if self.is_journal {
            write!(buffer, "<{}>", level as u8)
        } else {
            write!(buffer, "{} ", clock::now())
        };
    }
}

/// Returns true if the text log is a file, and false if it is the console.
pub fn uses_log_file(config: &Config, is_daemon: bool) -> bool {
    is_daemon || config.paths.logfile.is_some()
}

/// Opens the text log's file for appending, without rotating it. Needs no lock.
pub fn open_log_file(config: &Config) -> Result<File> {
    let path = StatePaths::new(&config.paths).log;
    let opened = match config.paths.logfile {
        Some(_) => daemon::open_log(&path),
        None => file::open_private_log(&path),
    };
    opened.with_path_context(
        "open the log",
        &path,
        "choose a writable one with --logfile",
    )
}

/// Checks that [`Log::open`] can open its files. Needs no lock, and writes no line.
pub fn check_log_files(config: &Config) -> Result<()> {
    open_log_file(config)?;
    open_event_target(config).map(drop)
}

/// Appends one event from a process that does not hold the lock. Errors are ignored.
pub fn append_event(config: &Config, event: &Event) {
    if config.event_log
        && let Ok(mut file) = file::open_private_log(&StatePaths::new(&config.paths).events)
    {
        let mut line = Vec::new();
        event.write(&mut line);
        let _ = file.write_all(&line);
    }
}

fn open_text_target(config: &Config, is_daemon: bool) -> Result<Option<Target>> {
    if !uses_log_file(config, is_daemon) {
        return Ok(None);
    }
    let file = open_log_file(config)?;
    if is_daemon {
        daemon::redirect_output(&file)?;
    }
    if config.paths.logfile.is_some() {
        return Ok(Some(Box::new(file)));
    }
    let path = StatePaths::new(&config.paths).log;
    let file = RotatingFile::new(file, path, config.log_max_size, is_daemon)?;
    Ok(Some(Box::new(file)))
}

fn open_event_target(config: &Config) -> Result<Option<Target>> {
    if !config.event_log {
        return Ok(None);
    }
    let path = StatePaths::new(&config.paths).events;
    let file = file::open_private_log(&path).with_path_context(
        "open the event log",
        &path,
        "check its mode, or set event-log = false",
    )?;
    let file = RotatingFile::new(file, path, config.log_max_size, false)?;
    Ok(Some(Box::new(file)))
}

/// Returns true if stdout has the device and inode numbers that `$JOURNAL_STREAM` names.
fn is_stdout_journal() -> bool {
    let (Ok(journal), Ok(stat)) = (
        std::env::var("JOURNAL_STREAM"),
        rustix::fs::fstat(io::stdout()),
    ) else {
        return false;
    };
    journal == format!("{}:{}", stat.st_dev, stat.st_ino)
}
