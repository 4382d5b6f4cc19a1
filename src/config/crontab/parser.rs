//! Parses a whole crontab, and pairs each entry with the variables and the name that precede it.

use super::CrontabFormat;
use super::line::{Entry, Line, parse_line};
use super::name::hash_entry;
use crate::config::check_job_count;
use crate::config::schedule::CronArg;
use crate::config::text_file::format_location;
use crate::config::time_zone::load_time_zone;
use crate::config::values::DurationArg;
use crate::util::text::escape_for_display;
use anyhow::{Context, Result, anyhow, ensure};
use std::path::Path;
use std::time::Duration;

pub const DEFAULT_SHELL: &str = "/bin/sh";
/// The values that a bare `~` chooses from, for each time field.
const RANDOM_RANGES: [(u32, u32); 5] = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 6)];

/// A parsed crontab.
#[derive(Default)]
pub struct Crontab<'a> {
    /// The names and values of all assignments, in order.
    pub variables: Vec<(&'a str, &'a str)>,
    pub entries: Vec<ScheduledEntry<'a>>,
    /// The unnamed entries that are commented out.
    pub commented_entries: Vec<(Entry<'a>, CronArg)>,
}

/// An entry with its context in the file.
pub struct ScheduledEntry<'a> {
    pub line_number: usize,
    pub syntax: Entry<'a>,
    pub schedule: CronArg,
    /// The name from a `# name:` comment.
    pub given_name: Option<String>,
    /// The number of [`Crontab::variables`] that precede the entry.
    pub variable_count: usize,
    pub settings: EntrySettings<'a>,
}

/// The current values of the variables that cron interprets. An empty value counts as unset.
#[derive(Clone, Copy, Default)]
pub struct EntrySettings<'a> {
    pub shell: Option<&'a str>,
    pub home: Option<&'a str>,
    pub mail_to: Option<&'a str>,
    pub mail_from: Option<&'a str>,
    pub time_zone: Option<&'a str>,
    pub random_delay: Option<DurationArg>,
}

#[derive(Default)]
struct Parser<'a> {
    crontab: Crontab<'a>,
    settings: EntrySettings<'a>,
    pending_name: Option<String>,
}

/// Parses `content`, which has LF line endings. An error names `path` and the line.
pub fn parse_crontab<'a>(
    path: &Path,
    content: &'a [u8],
    format: CrontabFormat,
) -> Result<Crontab<'a>> {
    let mut parser = Parser::default();
    for (bytes, line_number) in content.split(|&byte| byte == b'\n').zip(1..) {
        parser
            .add_line(bytes, line_number, format)
            .with_context(|| format_location(path, line_number))?;
    }
    Ok(parser.crontab)
}

impl<'a> Parser<'a> {
    fn add_line(
        &mut self,
        bytes: &'a [u8],
        line_number: usize,
        format: CrontabFormat,
    ) -> Result<()> {
        let Ok(text) = str::from_utf8(bytes) else {
            ensure!(
                bytes.trim_ascii_start().starts_with(b"#"),
                "invalid UTF-8; save the file as UTF-8"
            );
            return Ok(());
        };
        let line = parse_line(text, format).map_err(|error| add_blank_hint(error, text))?;
        match line {
            Line::Blank => self.pending_name = None,
            Line::Comment(comment) => self.add_comment(comment, format),
            Line::Variable { name, value } => self.add_variable(name, value)?,
            Line::Entry(syntax) => {
                check_job_count(self.crontab.entries.len() + 1)?;
                self.crontab.entries.push(ScheduledEntry {
                    line_number,
                    schedule: parse_schedule(&syntax)
                        .map_err(|error| add_blank_hint(error, text))?,
                    syntax,
                    given_name: self.pending_name.take(),
                    variable_count: self.crontab.variables.len(),
                    settings: self.settings,
                });
            }
        }
        Ok(())
    }

    fn add_comment(&mut self, comment: &'a str, format: CrontabFormat) {
        if let Some((key, name)) = comment.split_once(':')
            && key.trim().eq_ignore_ascii_case("name")
        {
            self.pending_name = Some(name.trim().to_owned());
        } else if let Ok(Line::Entry(entry)) = parse_line(comment.trim_start_matches('#'), format)
            && let Ok(schedule) = parse_schedule(&entry)
        {
            // The name belongs to this commented-out entry, not to the next one.
            if self.pending_name.take().is_none() {
                self.crontab.commented_entries.push((entry, schedule));
            }
        }
    }

    fn add_variable(&mut self, name: &'a str, value: &'a str) -> Result<()> {
        let setting = (!value.is_empty()).then_some(value);
        match name {
            // Cron does not let a crontab override it.
            "LOGNAME" => return Ok(()),
            "SHELL" => {
                ensure!(
                    !value.starts_with('/') || Path::new(value).is_file(),
                    "the SHELL '{}' was not found; install it, or correct the path",
                    escape_for_display(value)
                );
                self.settings.shell = setting;
            }
            "HOME" => {
                ensure!(
                    value.is_empty() || Path::new(value).is_dir(),
                    "HOME is the working directory, and '{}' is not a directory; create it, or correct the path",
                    escape_for_display(value)
                );
                self.settings.home = setting;
            }
            "MAILTO" => self.settings.mail_to = setting,
            "MAILFROM" => self.settings.mail_from = setting,
            "CRON_TZ" => {
                setting.map(load_time_zone).transpose()?;
                self.settings.time_zone = setting;
            }
            "RANDOM_DELAY" => {
                let minutes = setting.map(str::parse::<u16>).transpose().ok();
                let minutes = minutes.context("RANDOM_DELAY must be a whole number of minutes")?;
                self.settings.random_delay =
                    minutes.map(|minutes| DurationArg(Duration::from_mins(minutes.into())));
            }
            _ => {}
        }
        self.crontab.variables.push((name, value));
        Ok(())
    }
}

/// Points out a no-break space in `text`, which looks like a separator but is none.
fn add_blank_hint(error: anyhow::Error, text: &str) -> anyhow::Error {
    if text.contains('\u{a0}') {
        return anyhow!("{error}; replace the line's no-break spaces with plain ones");
    }
    error
}

fn parse_schedule(entry: &Entry) -> Result<CronArg> {
    let mut fields = Vec::new();
    for (field, range) in entry.schedule_fields.iter().zip(RANDOM_RANGES) {
        let elements = field
            .split(',')
            .map(|element| choose_random_value(element, range, entry));
        fields.push(elements.collect::<Vec<_>>().join(","));
    }
    fields.join(" ").parse().map_err(anyhow::Error::msg)
}

/// Replaces cronie's `LOW~HIGH` with a value in that range, and returns anything else unchanged.
/// The value depends only on `entry`, so a reload does not change the schedule.
fn choose_random_value(element: &str, (min, max): (u32, u32), entry: &Entry) -> String {
    let parse_bound = |text: &str, default| match text {
        "" => Some(default),
        _ => text.parse::<u8>().ok().map(u32::from),
    };
    if let Some((low, high)) = element.split_once('~')
        && let (Some(low), Some(high)) = (parse_bound(low, min), parse_bound(high, max))
        && low <= high
    {
        return (low + hash_entry(entry) % (high - low + 1)).to_string();
    }
    element.to_owned()
}
