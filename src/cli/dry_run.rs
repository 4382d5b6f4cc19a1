//! `poll start --dry-run`: scans each source once, and claims, stores and runs nothing.

use super::print_error;
use crate::config::job::{Mode, Trigger};
use crate::config::{Config, Job};
use crate::executor;
use crate::job::schedule::Schedule;
use crate::model::{Failure, Input, Item, ItemEvent, ItemState, ScheduleRecord, StateKind};
use crate::source::{ScanTransaction, Source, directory::list_entries};
use crate::store::JobContext;
use crate::supervisor::preflight;
use crate::util::cancellation::CancellationToken;
use crate::util::clock::Clocks;
use crate::util::text::{escape_for_display, format_error_chain};
use anyhow::Result;
use std::io::{BufWriter, Write};
use std::path::Path;

const PRINTED_TIME_COUNT: usize = 3;

/// What one job would do.
#[derive(Default)]
struct Preview {
    runnable_items: Vec<Item>,
    /// The name of each entry that would not run, with the reason.
    ignored_entries: Vec<(String, String)>,
    /// The value of the `next times` line, for a job that runs by the clock.
    next_times: Option<String>,
    errors: Vec<String>,
}

/// Prints the preview of each job. Returns 1 if a scan failed.
pub fn run(config: &Config) -> Result<u8> {
    let opened_jobs = preflight::inspect_jobs(config)?;
    let mut stdout = BufWriter::new(std::io::stdout().lock());
    let mut exit_code = 0;
    for warning in &config.warnings {
        print_error(warning);
    }
    if config.jobs.is_empty() {
        writeln!(stdout, "would run nothing: no crontab line has a command")?;
    }
    for mut opened_job in opened_jobs {
        let job = &opened_job.context.job;
        let mut preview = Preview::default();
        if let Err(error) = preview.inspect_job(&opened_job.context, opened_job.source.as_mut()) {
            preview.errors.push(format_error_chain(&error));
        }
        preview.write_lines(job, &mut stdout)?;
        stdout.flush()?;
        for error in &preview.errors {
            print_error(format_args!("job '{}': {error}", job.name));
            exit_code = 1;
        }
    }
    stdout.flush()?;
    Ok(exit_code)
}

impl Preview {
    fn inspect_job(&mut self, context: &JobContext, source: &mut dyn Source) -> Result<()> {
        let JobContext {
            job,
            job_id,
            ledger,
            ..
        } = context;
        let (_, scan_record) = ledger.get_records(*job_id)?;
        self.next_times = format_next_times(job, scan_record.schedule.as_ref());
        for kind in [StateKind::Running, StateKind::Retrying, StateKind::Waiting] {
            ledger.visit_items(*job_id, kind, |item| self.runnable_items.push(item))?;
        }
        if let Some(directory) = job.get_directory() {
            for entry in list_entries(job, directory, *job_id, ledger)? {
                if entry.would_run {
                    let path = std::path::absolute(directory.path.join(&entry.name))?;
                    let input = Input::Inline { has_payload: false };
                    self.runnable_items
                        .push(Item::new(0, path, ItemEvent::New, input));
                } else {
                    let reason = escape_for_display(entry.reason.unwrap_or_default());
                    self.ignored_entries
                        .push((escape_for_display(&entry.name), reason));
                }
            }
            return Ok(());
        }
        let cancellation = CancellationToken::new()?;
        let mut scan = ScanTransaction::new(context, &cancellation);
        scan.skips_existing = job.spec.skip_existing && !scan_record.has_scanned;
        source.scan_source(&mut scan)?;
        self.errors.extend(scan.errors.iter().map(format_failure));
        for item in scan.changes.items {
            let rejection = match item.state {
                ItemState::Waiting => executor::get_rejection_reason(job, &item),
                _ => item.reason.clone(),
            };
            match rejection {
                Some(reason) => self
                    .ignored_entries
                    .push((item.format_title(), format_failure(&reason))),
                None => self.runnable_items.push(item),
            }
        }
        Ok(())
    }

    fn write_lines(&self, job: &Job, output: &mut impl Write) -> std::io::Result<()> {
        let name = &job.name;
        for (entry, reason) in &self.ignored_entries {
            writeln!(output, "[{name}] would leave {entry}: {reason}")?;
        }
        if self.runnable_items.is_empty() {
            writeln!(output, "[{name}] would run nothing")?;
        }
        let batch_size = match job.mode {
            Mode::Batch(size) => size,
            Mode::Single | Mode::Worker => 1,
        };
        for batch in self.runnable_items.chunks(batch_size) {
            writeln!(output, "[{name}] would run: {}", format_run(job, batch))?;
        }
        if let Some(user) = &job.spec.user {
            writeln!(output, "[{name}] as user: {}", escape_for_display(user))?;
        }
        if let Some(times) = &self.next_times {
            writeln!(output, "[{name}] next times: {times}")?;
        }
        Ok(())
    }
}

fn format_failure(failure: &Failure) -> String {
    escape_for_display(match &failure.detail {
        Some(detail) => format!("{}: {detail}", failure.summary),
        None => failure.summary.clone(),
    })
}

/// Formats the command line of one run, quoted for a shell.
fn format_run(job: &Job, items: &[Item]) -> String {
    let arguments = executor::expand_arguments(job, &Vec::from_iter(items), Path::new("OUT"));
    let arguments: Vec<_> = arguments.iter().map(escape_for_display).collect();
    let line = shlex::try_join(arguments.iter().map(String::as_str)).unwrap_or_default();
    match job.mode {
        Mode::Worker => format!("{line} (sent {})", escape_for_display(&items[0].name)),
        Mode::Single | Mode::Batch(_) => line,
    }
}

/// Formats the next times in the job's zone, with jitter, as if a poller started now. Returns
/// `None` for a source that is scanned at an interval.
fn format_next_times(job: &Job, stored: Option<&ScheduleRecord>) -> Option<String> {
    let mut now = Clocks::now();
    let mut schedule = Schedule::new(job, stored, now);
    schedule.get_record()?;
    // Applies a step of the clock since the stored scan.
    schedule.get_due_time(now);
    let mut times = Vec::new();
    while times.len() < PRINTED_TIME_COUNT
        && let Some(deadline) = schedule.get_deadline(now)
    {
        let boot = deadline.max(now.boot);
        now = Clocks {
            boot,
            wall: now.to_timestamp(boot),
        };
        let local_time = now.wall.to_zoned_datetime(job.get_time_zone());
        times.push(local_time.strftime("%Y-%m-%dT%H:%M:%S%:z").to_string());
        schedule.record_scan(now, false);
    }
    if job.trigger == Trigger::Reboot {
        times.push("each later boot".into());
    } else if times.is_empty() {
        times.push("none; the date never occurs".into());
    }
    Some(times.join(", "))
}
