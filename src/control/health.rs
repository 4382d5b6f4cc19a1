//! Derives a poller's health from its [`Status`].

use super::selection::UNSELECTED_JOB;
use super::status::Status;
use crate::state::heartbeat::JobStatus;
use crate::util::clock::get_elapsed;
use crate::util::text::{escape_for_display, format_duration, format_duration_short};
use serde::Serialize;
use std::fmt;
use std::time::Duration;

const MAX_HEARTBEAT_AGE: Duration = Duration::from_mins(3);
/// The time after which a running, deferred or blocked item is a warning.
const MAX_ITEM_AGE: Duration = Duration::from_hours(1);
/// Longer than the default timeout of every source.
const MAX_SCAN_DURATION: Duration = Duration::from_mins(30);

/// The severity of a poller's condition. The values are the exit codes of a Nagios plugin.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// Nothing needs attention.
    #[default]
    Ok = 0,
    /// The poller works, and something needs attention.
    Warning = 1,
    /// The poller or one of its jobs does not work.
    Critical = 2,
    /// The poller cannot be inspected.
    Unknown = 3,
}

/// What `poll health` shows. It displays as one line.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Health {
    /// The highest level of any reason.
    pub level: Level,
    /// The most severe first.
    pub reasons: Vec<String>,
}

impl fmt::Display for Health {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.level.into())?;
        if self.reasons.is_empty() {
            return Ok(());
        }
        // Nagios reads what follows a `|` as performance data.
        let reasons = escape_for_display(self.reasons.join("; ")).replace('|', r"\x7c");
        write!(formatter, " — {reasons}")
    }
}

type Finding = (Level, String);

impl Status {
    /// Returns the health. With `max_idle`, it is critical if no item has been done for that long.
    pub fn health(&self, max_idle: Option<Duration>) -> Health {
        if !self.running {
            return Health {
                level: Level::Critical,
                reasons: vec!["not running".into()],
            };
        }
        let mut findings = Vec::from_iter(self.check_liveness());
        let warnings = self
            .heartbeat
            .iter()
            .flat_map(|heartbeat| &heartbeat.warnings);
        findings.extend(warnings.map(|warning| (Level::Warning, warning.clone())));
        for job in &self.jobs {
            for (level, reason) in check_job(job) {
                findings.push((level, format!("job {}: {reason}", job.name)));
            }
        }
        for name in &self.inactive_jobs {
            findings.push((Level::Critical, format!("job {name}: {UNSELECTED_JOB}")));
        }
        findings.extend(max_idle.and_then(|max_idle| self.check_idle_time(max_idle)));
        findings.sort_by_key(|(level, _)| std::cmp::Reverse(*level));
        Health {
            level: findings.first().map_or(Level::Ok, |(level, _)| *level),
            reasons: findings.into_iter().map(|(_, reason)| reason).collect(),
        }
    }

    fn check_idle_time(&self, max_idle: Duration) -> Option<Finding> {
        let idle_time = get_elapsed(self.jobs.iter().map(|job| job.idle_since).max()?);
        // `idle_since` is truncated to seconds, so `idle_time` may be up to one too long.
        if idle_time <= max_idle.saturating_add(Duration::from_secs(1)) {
            return None;
        }
        let (idle_time, max_idle) = (format_duration_short(idle_time), format_duration(max_idle));
        Some((
            Level::Critical,
            format!("no item done for {idle_time} (--max-idle {max_idle})"),
        ))
    }

    /// Checks that the running poller executes and writes its heartbeat.
    fn check_liveness(&self) -> Option<Finding> {
        if self.is_suspended {
            return Some((Level::Critical, "frozen: the process is stopped".into()));
        }
        if self.pid.is_none() {
            return Some((
                Level::Unknown,
                "it runs in another pid namespace; ask there".into(),
            ));
        }
        let written_at = self.heartbeat.as_ref().map(|heartbeat| {
            let written_at = heartbeat.written_at.or(heartbeat.last_cycle_at);
            written_at.unwrap_or(heartbeat.started_at)
        });
        let age = written_at
            .max(self.touched_at)
            .map(get_elapsed)
            .unwrap_or_default();
        if age > MAX_HEARTBEAT_AGE {
            let age = format_duration_short(age);
            return Some((Level::Critical, format!("frozen: no heartbeat for {age}")));
        }
        let path = &self.status_file;
        let reason = match (written_at, self.touched_at) {
            (None, _) => {
                format!("no heartbeat from this run: it is starting, or {path} cannot be written")
            }
            (Some(written_at), Some(touched_at))
                if touched_at.as_second() > written_at.as_second() =>
            {
                format!("the heartbeat {path} cannot be written; is its disk full?")
            }
            _ => return None,
        };
        Some((Level::Warning, reason))
    }
}

fn check_job(job: &JobStatus) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(error) = &job.error {
        findings.push((Level::Critical, error.clone()));
    }
    if let Some(duration) = job.scan_started_at.map(get_elapsed)
        && duration > MAX_SCAN_DURATION
    {
        let duration = format_duration_short(duration);
        findings.push((
            Level::Critical,
            format!("its source has not answered for {duration}"),
        ));
    }
    let mut add_warning = |reason| findings.push((Level::Warning, reason));
    if job.paused {
        add_warning("paused until `poll resume`".to_owned());
    }
    if job.failed > 0 {
        add_warning(format!(
            "{} failed item(s) waiting for `poll retry`",
            job.failed
        ));
    }
    for (condition, predicate) in [
        (&job.current, " has been running"),
        (&job.deferred, " has been deferred"),
        (&job.blocked, ","),
    ] {
        if let Some(condition) = condition
            && let age = get_elapsed(condition.started_at)
            && age > MAX_ITEM_AGE
        {
            let age = format_duration_short(age);
            add_warning(format!("{}{predicate} for {age}", condition.message));
        }
    }
    for warning in &job.warnings {
        add_warning(warning.clone());
    }
    findings
}
