//! What a job leaves behind when it is removed, renamed or given another source.

use super::Poller;
use super::startup::create_driver;
use crate::config::{Job, JobSpec};
use crate::job::StopMode;
use crate::ledger::StoredJob;
use crate::model::{JobId, StateKind};
use crate::state::log::Level;
use crate::util::text::format_error_chain;
use anyhow::Result;

impl Poller {
    /// Has each job that was removed while no poller ran finish its runs and put back its claims.
    pub(super) fn drain_removed_jobs(&mut self, job_ids: &[JobId]) -> Result<()> {
        let ledger = self.shared.ledger.clone();
        let mut stored_jobs = ledger.list_jobs()?;
        stored_jobs.retain(|stored| !stored.is_configured);
        if stored_jobs.is_empty() {
            return Ok(());
        }
        let claims = ledger.list_claimed_items()?;
        for stored in stored_jobs {
            let name = stored.name.clone();
            let mut has_work = claims.iter().any(|(job_id, _)| *job_id == stored.id);
            for kind in [StateKind::Running, StateKind::Succeeded] {
                has_work |= ledger.count_items(stored.id, kind)? > 0;
            }
            if has_work && let Err(error) = self.drain_removed_job(stored, job_ids) {
                let cause = format_error_chain(&error);
                self.log_message(
                    Level::Warning,
                    format_args!("[{name}] the job was removed, but its runs and claims cannot be finished: {cause}"),
                );
            }
        }
        Ok(())
    }

    fn drain_removed_job(&mut self, stored: StoredJob, job_ids: &[JobId]) -> Result<()> {
        // It runs no command, and its own may no longer exist.
        let spec = JobSpec {
            run: vec!["true".into()],
            shell: None,
            ..stored.spec
        };
        let mut job = Job::from_stored_spec(spec, &stored.base_directory)?;
        crate::config::job::resolve_shared_directories(std::slice::from_mut(&mut job), &[])?;
        if self
            .shared
            .get_stop_mode(&self.config, job_ids, stored.id, &job)
            == StopMode::Drain
        {
            let opened = self.shared.open_job(job, stored.id)?;
            self.jobs
                .add_removed_job(create_driver(opened, &self.messages)?);
        }
        Ok(())
    }

    /// Keeps failed items a warning when their job has left the config. A failed tick is not
    /// one, because nothing is left of it to run. A ledger error shows in the jobs themselves.
    pub(super) fn update_removed_job_warnings(&mut self) {
        let ledger = &self.shared.ledger;
        self.removed_job_warnings.clear();
        for stored in ledger.list_jobs().unwrap_or_default() {
            let spec = &stored.spec;
            let has_source =
                spec.dir.is_some() || spec.list_command.is_some() || !spec.github.is_empty();
            if !stored.is_configured
                && has_source
                && let Ok(count @ 1..) = ledger.count_items(stored.id, StateKind::Failed)
            {
                self.removed_job_warnings.push(format!(
                    "job '{}' has {count} failed item(s), and is no longer configured with that source; restore it, or use `poll retry --dismiss`",
                    stored.name
                ));
            }
        }
    }

    /// Logs what the jobs that are not among `job_ids` leave behind: a pause, or unfinished items
    /// that no directory takes back.
    pub(super) fn log_removed_jobs(&self, job_ids: &[JobId]) {
        for entry in self
            .jobs
            .iter_current()
            .filter(|entry| !job_ids.contains(&entry.id))
        {
            let status = entry
                .handle
                .read_snapshot(|snapshot| snapshot.public_status.clone());
            let (name, count) = (&status.name, status.waiting + status.retrying);
            if status.paused {
                self.log_message(
                    Level::Warning,
                    format_args!("[{name}] this paused job was removed or renamed; a job that replaces it is not paused"),
                );
            }
            if count > 0 && entry.job.get_directory().is_none() {
                self.log_message(
                    Level::Warning,
                    format_args!("[{name}] the job was removed or renamed; its {count} unfinished item(s) wait until it is restored"),
                );
            }
        }
    }
}
