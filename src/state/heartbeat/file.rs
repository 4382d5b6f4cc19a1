//! The heartbeat's two files. Any user may read the heartbeat. Messages that contain listed lines
//! or command output go in a private file, which only the poller's user can merge into it.

use super::{Heartbeat, JobStatus, TimestampedMessage};
use crate::daemon::open_regular;
use crate::state::paths::StatePaths;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The fields of a `JobStatus` that can hold private text.
#[derive(PartialEq, Serialize, Deserialize)]
struct JobMessages {
    current: Option<TimestampedMessage>,
    deferred: Option<TimestampedMessage>,
    blocked: Option<TimestampedMessage>,
    last_error: Option<TimestampedMessage>,
    error: Option<String>,
    warnings: Vec<String>,
}

impl JobMessages {
    fn from_status(job: &JobStatus) -> Self {
        Self {
            current: job.current.clone(),
            deferred: job.deferred.clone(),
            blocked: job.blocked.clone(),
            last_error: job.last_error.clone(),
            error: job.error.clone(),
            warnings: job.warnings.clone(),
        }
    }

    /// Replaces the messages of `job`. The two files are not replaced atomically together, so this
    /// neither adds nor removes a condition.
    fn merge_into(self, job: &mut JobStatus) {
        fn replace_message<T>(public: &mut Option<T>, private: Option<T>) {
            if public.is_some() && private.is_some() {
                *public = private;
            }
        }
        replace_message(&mut job.current, self.current);
        replace_message(&mut job.deferred, self.deferred);
        replace_message(&mut job.blocked, self.blocked);
        replace_message(&mut job.last_error, self.last_error);
        replace_message(&mut job.error, self.error);
        if job.warnings.len() == self.warnings.len() {
            job.warnings = self.warnings;
        }
    }
}

/// The content of the private file.
#[derive(PartialEq, Serialize, Deserialize)]
struct PrivateView {
    /// With `started_at`, identifies the poller whose heartbeat this belongs to.
    pid: u32,
    started_at: Timestamp,
    /// By name, the jobs whose messages differ from the public ones.
    jobs: BTreeMap<String, JobMessages>,
}

/// Writes the heartbeat and the private file of one poller.
#[derive(Default)]
pub struct HeartbeatFiles {
    /// What the private file holds. `None` before the first write.
    private_view: Option<PrivateView>,
}

impl HeartbeatFiles {
    /// Replaces the heartbeat with `public`. `owner_jobs` has the same jobs in the same order, with
    /// private messages. The private file is written only if those differ and have changed.
    pub fn write_views(
        &mut self,
        paths: &StatePaths,
        public: &Heartbeat,
        owner_jobs: &[JobStatus],
    ) -> io::Result<()> {
        let jobs = owner_jobs.iter().zip(&public.jobs);
        let view = PrivateView {
            pid: public.pid,
            started_at: public.started_at,
            jobs: jobs
                .filter(|(owner_job, public_job)| owner_job != public_job)
                .map(|(job, _)| (job.name.clone(), JobMessages::from_status(job)))
                .collect(),
        };
        if self.private_view.as_ref() != Some(&view) {
            let is_written = !view.jobs.is_empty()
                && replace_file(&paths.private_heartbeat, &view, 0o600).is_ok();
            // Without the file, readers show the public messages.
            if !is_written {
                let _ = std::fs::remove_file(&paths.private_heartbeat);
            }
            self.private_view = (is_written || view.jobs.is_empty()).then_some(view);
        }
        public.write_public(paths)
    }
}

impl Heartbeat {
    /// Reads the heartbeat without the private messages.
    pub(crate) fn read_public(paths: &StatePaths) -> Option<Self> {
        read_json_file(&paths.heartbeat)
    }

    /// Replaces the heartbeat with `self`, which must have no private messages.
    pub(crate) fn write_public(&self, paths: &StatePaths) -> io::Result<()> {
        replace_file(&paths.heartbeat, self, 0o666)
    }

    /// Reads the heartbeat, with the private messages if this user can read them. Returns `None`
    /// if there is no valid heartbeat.
    pub(crate) fn read_views(paths: &StatePaths) -> Option<Self> {
        let mut heartbeat = Self::read_public(paths)?;
        if let Some(mut view) = read_json_file::<PrivateView>(&paths.private_heartbeat)
            && (view.pid, view.started_at) == (heartbeat.pid, heartbeat.started_at)
        {
            for job in &mut heartbeat.jobs {
                if let Some(messages) = view.jobs.remove(&job.name) {
                    messages.merge_into(job);
                }
            }
        }
        Some(heartbeat)
    }
}

fn read_json_file<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let file = open_regular(path).ok()??;
    let mut bytes = Vec::with_capacity(8192);
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

/// Replaces whatever is at `path`, atomically and without writing through it.
fn replace_file(path: &Path, value: &impl Serialize, mode: u32) -> io::Result<()> {
    if path
        .symlink_metadata()
        .is_ok_and(|old| old.file_type().is_char_device())
    {
        return Err(io::Error::other("it is a device"));
    }
    let mut json = serde_json::to_vec(value)?;
    json.push(b'\n');
    // One fixed name, so that kills cannot accumulate temporary files.
    let new_path = path.with_added_extension("new");
    let create_file = || {
        let mut options = File::options();
        options.write(true).create_new(true).mode(mode);
        options.open(&new_path)
    };
    let mut file = create_file().or_else(|_| {
        let _ = std::fs::remove_file(&new_path);
        create_file()
    })?;
    file.write_all(&json)
        .and_then(|()| std::fs::rename(&new_path, path))
        .inspect_err(|_| drop(std::fs::remove_file(&new_path)))
}

/// Serializes a job without the fields that have their defaults.
struct CompactJob<'a>(&'a JobStatus);

impl Serialize for CompactJob<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut map, default) = (serializer.serialize_map(None)?, JobStatus::default());
        macro_rules! serialize_fields {
            ($($field:ident = $key:literal),*) => {
                // The pattern is exhaustive, so a new field must be listed.
                let JobStatus { name, source, $($field),* } = self.0;
                map.serialize_entry("name", name)?;
                map.serialize_entry("source", source)?;
                $(if *$field != default.$field {
                    map.serialize_entry($key, $field)?;
                })*
            };
        }
        serialize_fields!(
            waiting = "waiting",
            settling = "settling",
            running = "running",
            retrying = "retrying",
            failed = "failed",
            current = "current",
            deferred = "putOff",
            blocked = "held",
            error = "error",
            last_error = "lastError",
            last_done_at = "lastDoneAt",
            idle_since = "idleSince",
            scan_started_at = "lookingSince",
            next_run_at = "nextRunAt",
            last_cycle_at = "lastCycleAt",
            last_cycle = "lastCycle",
            done_total = "doneTotal",
            failures_total = "failuresTotal",
            errors_total = "errorsTotal",
            paused = "paused",
            warnings = "warnings",
            oldest_waiting_since = "oldestWaitingSince",
            durations = "durations"
        );
        map.end()
    }
}

pub(super) fn serialize_compact_jobs<S: Serializer>(
    jobs: &[JobStatus],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(jobs.iter().map(CompactJob))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::heartbeat::Cycle;
    use std::os::unix::fs::MetadataExt;

    fn create_job(text: &str) -> JobStatus {
        let time = Timestamp::constant(1_700_000_000, 0);
        let message = Some(TimestampedMessage::new(text.into(), time));
        let mut job = JobStatus {
            name: "job".into(),
            waiting: 1,
            settling: 2,
            running: 3,
            retrying: 4,
            failed: 5,
            current: message.clone(),
            deferred: message.clone(),
            blocked: message.clone(),
            error: Some(text.into()),
            last_error: message,
            last_done_at: Some(time),
            idle_since: time,
            scan_started_at: Some(time),
            next_run_at: Some(time),
            last_cycle_at: Some(time),
            last_cycle: Some(Cycle::default()),
            done_total: 6,
            failures_total: 7,
            errors_total: 8,
            paused: true,
            warnings: vec![text.into()],
            oldest_waiting_since: Some(time),
            ..JobStatus::default()
        };
        job.durations
            .add_duration(std::time::Duration::from_secs(1));
        job
    }

    #[test]
    fn compact_job_has_the_same_keys_without_defaults() -> serde_json::Result<()> {
        let job = create_job("text");
        assert_eq!(
            serde_json::to_value(CompactJob(&job))?,
            serde_json::to_value(&job)?
        );
        let empty = serde_json::to_string(&CompactJob(&JobStatus::default()))?;
        assert_eq!(empty, r#"{"name":"","source":"dir"}"#);
        Ok(())
    }

    #[test]
    fn private_file_exists_only_while_the_views_differ() -> io::Result<()> {
        let root = tempfile::tempdir()?;
        let (paths, mut files) = (StatePaths::in_root(root.path()), HeartbeatFiles::default());
        let public = Heartbeat {
            jobs: vec![create_job("public")],
            ..Heartbeat::default()
        };
        files.write_views(&paths, &public, &[create_job("secret")])?;
        assert_eq!(paths.private_heartbeat.metadata()?.mode() & 0o777, 0o600);
        assert_eq!(Heartbeat::read_public(&paths).as_ref(), Some(&public));
        assert_eq!(
            Heartbeat::read_views(&paths).unwrap().jobs,
            [create_job("secret")]
        );
        files.write_views(&paths, &public, &public.jobs)?;
        assert!(!paths.private_heartbeat.exists());
        Ok(())
    }
}
