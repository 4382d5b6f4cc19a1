//! Passes the requests of subcommands and of the HTTP server to the jobs.

use super::Poller;
use super::handle::Message;
use super::socket::{Request, Response};
use crate::job::driver::{JobCommand, ReplyGuard};
use crate::model::{JobId, JobUpdate};
use crate::util::text::{escape_for_display, format_error_chain};
use std::sync::Arc;
use std::sync::mpsc::Sender;

pub(super) const STOPPING: &str = "the poller is stopping";

impl Poller {
    pub(super) fn handle_request(&mut self, request: Request, sender: Sender<Response>) {
        match request {
            Request::Reload => self.request_reload(Some(sender)),
            Request::Update { updates, wait } => {
                let reply = self.create_reply(sender, Message::UpdateHandled);
                for (job_id, update) in updates {
                    self.route_update(job_id, update, reply.clone(), wait);
                }
            }
            Request::Wake { .. } if self.stop.is_some() => _ = sender.send(Err(STOPPING.into())),
            Request::Wake { wait, repo, jobs } => match self
                .check_job_names(&jobs)
                .and_then(|()| self.check_ticks_can_run(&jobs))
            {
                Err(message) => _ = sender.send(Err(message)),
                Ok(()) => {
                    if !wait {
                        let _ = sender.send(Ok(()));
                    }
                    let reply = self.create_reply(sender, Message::WakeHandled);
                    self.wake_jobs(repo.as_deref(), &jobs, &reply);
                }
            },
        }
    }

    /// The response follows a heartbeat that shows what the request did.
    fn create_reply(
        &self,
        sender: Sender<Response>,
        create_message: fn(Response, Sender<Response>) -> Message,
    ) -> Arc<ReplyGuard> {
        let messages = self.messages.clone();
        ReplyGuard::new(move |response| messages.send(create_message(response, sender.clone())))
    }

    fn check_job_names(&self, names: &[String]) -> Response {
        let known: Vec<&str> = self
            .config
            .jobs
            .iter()
            .map(|job| job.name.as_str())
            .collect();
        match names.iter().find(|name| !known.contains(&name.as_str())) {
            None => Ok(()),
            Some(name) => Err(format!(
                "the poller runs no job called '{}'; its jobs are: {}",
                escape_for_display(name),
                known.join(", ")
            )),
        }
    }

    /// A tick that is asked for by name must not be dropped silently.
    fn check_ticks_can_run(&self, names: &[String]) -> Response {
        for entry in self.jobs.iter_current() {
            let name = &entry.job.name;
            let is_paused = entry
                .handle
                .read_snapshot(|snapshot| snapshot.public_status.paused);
            if names.contains(name) && entry.is_scheduled() && is_paused {
                return Err(format!(
                    "job '{name}' is paused, so it would not run; use `poll resume --job` first"
                ));
            }
        }
        Ok(())
    }

    /// A tick that is not due runs only for a job that is named, or is the only one.
    fn wake_jobs(&self, repo: Option<&str>, names: &[String], reply: &Arc<ReplyGuard>) {
        let forces_tick = !names.is_empty() || self.config.jobs.len() == 1;
        for entry in self.jobs.iter_current() {
            let is_named = names.is_empty() || names.contains(&entry.job.name);
            if is_named && repo.is_none_or(|repo| entry.job.reads_repository(repo)) {
                let reply = reply.clone();
                entry
                    .handle
                    .send_command(JobCommand::Wake { reply, forces_tick });
            }
        }
    }

    /// The driver that owns the job's rows applies an update. With none, this thread does.
    pub(super) fn route_update(
        &self,
        job_id: JobId,
        update: JobUpdate,
        reply: Arc<ReplyGuard>,
        waits: bool,
    ) {
        let mut entries = self.jobs.iter_entries();
        if let Some(entry) = entries.find(|entry| entry.id == job_id && entry.is_active()) {
            entry.handle.send_command(JobCommand::Update {
                update,
                reply,
                waits,
            });
        } else if let Err(error) = self.shared.ledger.apply_update(job_id, &update) {
            reply.set_error(format_error_chain(&error));
        }
    }
}
