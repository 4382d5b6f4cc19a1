//! The output of `squeue`: the state of each of the user's jobs.

use anyhow::{Context, Result};
use std::collections::HashMap;
use std::time::Duration;
use strum::EnumString;

/// The value of `squeue --Format`. A field without a width is not truncated.
pub const FORMAT: &str = "JobID:|,State:|,exit_code:|,TimeUsed:|,BatchHost:|,Name:|,Reason:";

/// A Slurm job id.
pub type SlurmJobId = u32;

/// A job's state, by the name that `squeue` prints.
#[derive(Clone, Debug, PartialEq, EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum JobState {
    /// In the queue.
    Pending,
    /// Executing its batch script.
    Running,
    /// The batch script exited 0.
    Completed,
    /// The batch script exited with another code, was killed, or could not be launched.
    Failed,
    /// Its node failed.
    NodeFail,
    /// Its node did not boot.
    BootFail,
    /// Ended by `scancel`.
    Cancelled,
    /// Ended by `sbatch --deadline`.
    Deadline,
    /// A process exceeded the memory limit.
    OutOfMemory,
    /// Ended in favour of another job.
    Preempted,
    /// Ended by Slurm's time limit.
    Timeout,
    /// Any other state, such as `COMPLETING` or `SUSPENDED`. The job may have processes.
    #[strum(default)]
    Other(String),
}

impl JobState {
    /// Returns true if Slurm has ended every process of the job, and will not start it again.
    pub fn is_terminal(&self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Other(_))
    }

    /// Returns the predicate of a sentence whose subject is the job.
    pub fn format_predicate(&self) -> String {
        let predicate = match self {
            Self::Pending => "is pending",
            Self::Running => "is running",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::NodeFail => "ended in a node failure",
            Self::BootFail => "ended in a boot failure",
            Self::Cancelled => "was cancelled",
            Self::Deadline => "missed its deadline",
            Self::OutOfMemory => "ran out of memory",
            Self::Preempted => "was preempted",
            Self::Timeout => "reached Slurm's time limit",
            Self::Other(name) => return format!("is {}", name.to_lowercase()),
        };
        predicate.to_owned()
    }
}

/// One line of `squeue`.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueEntry {
    /// The job.
    pub id: SlurmJobId,
    /// Its state.
    pub state: JobState,
    /// The batch script's status, as `wait(2)` encodes it.
    pub wait_status: i32,
    /// Whole seconds since the job left the queue, without suspensions.
    pub run_time: Duration,
    /// The node of the batch script, once there is one.
    pub node: Option<String>,
    /// The job's name.
    pub name: String,
    /// Why the job is pending.
    pub reason: Option<String>,
}

impl QueueEntry {
    /// Returns a sentence such as `Slurm job 12 is pending (Resources)`.
    pub fn format_state(&self) -> String {
        let sentence = format!("Slurm job {} {}", self.id, self.state.format_predicate());
        match (&self.state, &self.reason, &self.node) {
            (JobState::Pending, Some(reason), _) => format!("{sentence} ({reason})"),
            (_, _, Some(node)) => format!("{sentence} on {node}"),
            _ => sentence,
        }
    }
}

/// Every job of the user that the controller knows, including those that ended recently.
pub struct QueueSnapshot(HashMap<SlurmJobId, QueueEntry>);

impl QueueSnapshot {
    /// Parses output in [`FORMAT`]. A line that does not start with a job id is ignored: it is an
    /// array task, or the rest of a name that contains a line break. Any other malformed line is
    /// an error, since a job that is not listed counts as ended.
    pub fn parse_output(output: &str) -> Result<Self> {
        let mut entries = HashMap::new();
        for line in output.lines() {
            let (first_field, fields) = line.split_once('|').unwrap_or((line, ""));
            let Ok(id) = first_field.trim().parse() else {
                continue;
            };
            let entry = parse_entry(id, fields).with_context(|| {
                format!("squeue printed job {id} without the fields of --Format={FORMAT}")
            })?;
            entries.insert(id, entry);
        }
        Ok(Self(entries))
    }

    /// Returns `None` if the controller does not know the job.
    pub fn get_entry(&self, id: SlurmJobId) -> Option<&QueueEntry> {
        self.0.get(&id)
    }

    /// Maps each name to the newest job with that name that has not ended.
    pub fn index_active_jobs(&self) -> HashMap<&str, SlurmJobId> {
        let mut jobs = HashMap::new();
        for entry in self.0.values().filter(|entry| !entry.state.is_terminal()) {
            let newest_id = jobs.entry(entry.name.as_str()).or_insert(entry.id);
            *newest_id = entry.id.max(*newest_id);
        }
        jobs
    }
}

fn parse_entry(id: SlurmJobId, fields: &str) -> Option<QueueEntry> {
    let mut fields = fields.splitn(6, '|').map(str::trim);
    let parse_optional_text = |text: &str| match text {
        "" | "n/a" | "None" => None,
        _ => Some(crate::util::text::escape_for_display(text)),
    };
    Some(QueueEntry {
        id,
        state: fields.next()?.parse().ok()?,
        wait_status: fields.next()?.parse().unwrap_or_default(),
        // squeue prints INVALID while the local clock is behind the controller's.
        run_time: parse_run_time(fields.next()?).unwrap_or_default(),
        node: parse_optional_text(fields.next()?),
        name: fields.next()?.to_owned(),
        reason: fields.next().and_then(parse_optional_text),
    })
}

/// Parses `[[DAYS-]HOURS:]MINUTES:SECONDS`.
fn parse_run_time(text: &str) -> Option<Duration> {
    let mut seconds = 0;
    for (field, unit_seconds) in text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]) {
        seconds += u64::from(field.parse::<u32>().ok()?) * unit_seconds;
    }
    Some(Duration::from_secs(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUT: &str = "\
1|FAILED|51456|0:00|n1|poll-a|NonZeroExitCode
2|PENDING|0|0:00|n/a|poll-a|ReqNodeNotAvail, UnavailableNodes:n[1-2]
3|COMPLETING|0|1-02:03:04|n2|poll-b|None
4_[1-9]|PENDING|0|0:00|n/a|array|None
5|RUNNING|0|INVALID|n1|first line
second line|None
";

    #[test]
    fn parses_states_and_reasons() {
        let snapshot = QueueSnapshot::parse_output(OUTPUT).unwrap();
        let format_state = |id| snapshot.get_entry(id).unwrap().format_state();
        assert_eq!(format_state(1), "Slurm job 1 failed on n1");
        assert_eq!(
            format_state(2),
            "Slurm job 2 is pending (ReqNodeNotAvail, UnavailableNodes:n[1-2])"
        );
        assert_eq!(format_state(3), "Slurm job 3 is completing on n2");
        assert_eq!(snapshot.get_entry(3).unwrap().run_time.as_secs(), 93_784);
        assert_eq!(snapshot.get_entry(5).unwrap().run_time, Duration::ZERO);
        assert_eq!(snapshot.get_entry(4), None);
    }

    #[test]
    fn unknown_state_counts_as_active() {
        let snapshot = QueueSnapshot::parse_output(OUTPUT).unwrap();
        let jobs = snapshot.index_active_jobs();
        assert_eq!((jobs["poll-a"], jobs["poll-b"]), (2, 3));
    }

    #[test]
    fn truncated_line_is_an_error() {
        assert!(QueueSnapshot::parse_output("7|RUNNING|0").is_err());
    }
}
