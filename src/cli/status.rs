//! `poll status`

use super::{Format, JobSelection, print_line};
use crate::control::{self, JobStatus, SourceKind, StatePaths};
use crate::util::clock::get_elapsed;
use crate::util::text::{escape_for_display, format_duration_short};
use anyhow::Result;
use jiff::Timestamp;

/// Arguments of `poll status`.
#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    jobs: JobSelection,
    /// Text for people, or JSON
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Status {
    /// Prints the status. Returns 0 if a poller is running the selected jobs, and otherwise 1.
    pub fn run(self, paths: &StatePaths) -> Result<u8> {
        let mut status = control::status(paths)?;
        status.select_jobs(&self.jobs.names)?;
        print_line(match self.format {
            Format::Text => format_status(&status),
            Format::Json => serde_json::to_string_pretty(&status)?,
        });
        Ok(u8::from(
            !status.running || !status.inactive_jobs.is_empty(),
        ))
    }
}

fn format_status(status: &control::Status) -> String {
    let mut lines = Vec::new();
    let mut add_line = |label: &str, value: &str| {
        lines.push(format!("{label:<12}{}", escape_for_display(value)));
    };
    add_line("poller:", &format_poller(status));
    add_line("pidfile:", &format_pidfile(status));
    add_line(
        "logfile:",
        status
            .logfile
            .as_deref()
            .unwrap_or("none (it logs to stdout)"),
    );
    if let Some(time) = status.started_at
        && status.running
    {
        add_line("started:", &time.to_string());
    }
    add_line("last cycle:", &format_last_cycle(status));
    add_line("health:", &status.health.to_string());
    for job in &status.jobs {
        add_line("job:", &format_job(job, status.running));
    }
    lines.join("\n")
}

fn format_poller(status: &control::Status) -> String {
    let is_stopping = status
        .heartbeat
        .as_ref()
        .is_some_and(|heartbeat| heartbeat.stopping);
    match (status.running, status.pid) {
        (true, Some(pid)) if is_stopping => format!("running (pid {pid}), stopping"),
        (true, Some(pid)) => format!("running (pid {pid})"),
        (true, None) => "running (in another pid namespace)".into(),
        (false, _) => "not running".into(),
    }
}

fn format_pidfile(status: &control::Status) -> String {
    let cause = match status.recorded_pid {
        _ if !status.stale_pidfile => return status.pidfile.clone(),
        Some(pid) if is_alive(pid) => format!("pid {pid} now belongs to another process"),
        Some(pid) => format!("pid {pid} is not running"),
        None => "it holds no pid".into(),
    };
    format!("{} (stale — {cause})", status.pidfile)
}

/// Returns false for a zombie, which is the dead poller before it is reaped.
fn is_alive(pid: u32) -> bool {
    let stat = procfs::process::Process::new(pid as i32).and_then(|process| process.stat());
    stat.is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

fn format_age(time: Timestamp) -> String {
    format_duration_short(get_elapsed(time))
}

fn format_last_cycle(status: &control::Status) -> String {
    let Some(time) = status.last_cycle_at else {
        return "no cycle recorded yet".into();
    };
    let mut line = format!("{time} ({} ago)", format_age(time));
    if !status.running {
        return line + ", before it stopped";
    }
    let cycle = status.last_cycle.unwrap_or_default();
    let plural = if cycle.spawns == 1 { "" } else { "s" };
    line += &format!(
        " — {} item(s), {} spawn{plural}",
        cycle.items_seen, cycle.spawns
    );
    let reads_github = |job: &JobStatus| job.source == SourceKind::GitHub;
    if status.jobs.is_empty() || status.jobs.iter().any(reads_github) {
        line += &format!(", {} comment(s) forwarded", cycle.comments_forwarded);
    }
    line
}

fn format_job(job: &JobStatus, is_running: bool) -> String {
    let mut line = format!("{} — ", job.name);
    if job.paused {
        line += "paused; ";
    }
    line += &format!("{} waiting", job.waiting);
    if job.settling > 0 {
        line += &format!(" ({} settling)", job.settling);
    }
    // An item that was running when its poller died may have ended.
    let running_label = if is_running || job.running == 0 {
        "running"
    } else {
        "interrupted"
    };
    line += &format!(
        ", {} {running_label}, {} retrying, {} failed",
        job.running, job.retrying, job.failed
    );
    if let Some(item) = &job.current
        && is_running
    {
        line += &format!("; on {} for {}", item.message, format_age(item.started_at));
    }
    line += &match job.last_done_at {
        Some(time) => format!("; last done {} ago", format_age(time)),
        None => format!("; nothing done in {}", format_age(job.idle_since)),
    };
    if let Some(time) = job.next_run_at
        && is_running
    {
        line += &format!("; next run {time}");
    }
    if let Some(error) = &job.last_error {
        line += &format!(
            "; last error {} ago: {}",
            format_age(error.started_at),
            error.message
        );
    }
    line
}
