//! `poll reload` and SIGHUP. The checks run on a thread, because they can block.

use super::Poller;
use super::handle::{LoadedConfig, Message};
use super::preflight::SharedContext;
use super::socket::Response;
use super::startup::{StartOptions, open_config, store_config};
use crate::config::{Config, Job};
use crate::job::thread_pool::spawn_task;
use crate::state::log::Level;
use crate::util::clock::BootInstant;
use crate::util::poll_set::MessageQueue;
use crate::util::text::{format_duration, format_error_chain};
use anyhow::{Result, anyhow, ensure};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

/// A caller is told after this long that the checks have not finished.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(8);

/// One request for a reload.
pub struct ReloadRequest {
    /// `None` for a signal, whose sender learns nothing of the result.
    pub sender: Option<Sender<Response>>,
    pub received_at: BootInstant,
}

#[derive(Default)]
pub struct ReloadState {
    /// The requests that the reload in progress serves.
    current: Vec<ReloadRequest>,
    /// The requests that arrived after it had read the config.
    queued: Vec<ReloadRequest>,
    /// Whether a reload has ever replaced jobs.
    pub has_reloaded: bool,
    /// Why the last reload was rejected, if no caller was told.
    pub warning: Option<String>,
}

impl ReloadState {
    /// Answers the callers that have waited too long, and returns when the next one will have.
    pub fn expire_requests(&mut self) -> Option<BootInstant> {
        let mut next_deadline = None;
        for request in self.current.iter_mut().chain(&mut self.queued) {
            let deadline = request.received_at + RESPONSE_TIMEOUT;
            if let Some(sender) = request.sender.take_if(|_| deadline <= BootInstant::now()) {
                let _ = sender.send(Err(format!(
                    "the checks of the config have not finished after {}, and the reload goes on; see `poll health` for a mount that hangs",
                    format_duration(RESPONSE_TIMEOUT)
                )));
            } else if request.sender.is_some() {
                next_deadline.get_or_insert(deadline);
            }
        }
        next_deadline
    }
}

/// Reopens the logs whatever becomes of the config, and opens the jobs that have changed.
fn load_changes(
    options: &StartOptions,
    old: &Config,
    running: &HashMap<String, Arc<Job>>,
    shared: &SharedContext,
    messages: &Arc<MessageQueue<Message>>,
) -> Result<LoadedConfig> {
    let loaded = options.load_config();
    let log_config = loaded.as_ref().ok().filter(|new| new.paths == old.paths);
    shared.log.reopen_files(log_config.unwrap_or(old))?;
    let config = loaded?;
    ensure!(
        config.paths == old.paths,
        "the state root and its files cannot move while the poller runs; use `poll restart`"
    );
    ensure!(
        config.http == old.http,
        "the HTTP settings cannot change while the poller runs; use `poll restart`"
    );
    let is_running = |job: &Job| {
        running
            .get(&job.name)
            .is_some_and(|running| **running == *job)
    };
    let loaded = open_config(config, shared, messages, is_running)?;
    store_config(&loaded.config, &loaded.job_ids, &shared.ledger)?;
    Ok(loaded)
}

impl Poller {
    pub(super) fn request_reload(&mut self, sender: Option<Sender<Response>>) {
        let received_at = BootInstant::now();
        self.reload_state.queued.push(ReloadRequest {
            sender,
            received_at,
        });
        self.start_reload();
    }

    fn start_reload(&mut self) {
        let state = &mut self.reload_state;
        if !state.current.is_empty() || state.queued.is_empty() {
            return;
        }
        state.current = std::mem::take(&mut state.queued);
        if self.stop.is_none() {
            self.notifier.reloading();
        }
        let (options, config) = (self.options.clone(), self.config.clone());
        let (shared, messages) = (self.shared.clone(), self.messages.clone());
        let entries = self.jobs.iter_current();
        let running = entries
            .map(|entry| (entry.job.name.clone(), entry.job.clone()))
            .collect();
        let task = Box::new(move || {
            let result = load_changes(&options, &config, &running, &shared, &messages);
            messages.send(Message::Reloaded(Box::new(result)));
        });
        if spawn_task(task).is_err() {
            self.finish_reload(Err(anyhow!(
                "no thread can be created; raise the limit on processes"
            )));
        }
    }

    pub(super) fn finish_reload(&mut self, result: Result<LoadedConfig>) {
        let response = match result {
            _ if self.stop.is_some() => Err("the poller is stopping".to_owned()),
            Err(error) => Err(format!(
                "{} (the old config stays)",
                format_error_chain(&error)
            )),
            Ok(LoadedConfig {
                config,
                job_ids,
                drivers,
            }) => {
                self.log_removed_jobs(&job_ids);
                let get_stop_mode =
                    |id, job: &Job| self.shared.get_stop_mode(&config, &job_ids, id, job);
                self.jobs.replace_jobs(&config.jobs, drivers, get_stop_mode);
                self.config = config;
                self.reload_state.has_reloaded = true;
                self.update_removed_job_warnings();
                self.log_config_warnings();
                Ok(())
            }
        };
        let requests = std::mem::take(&mut self.reload_state.current);
        match &response {
            Ok(()) => {
                self.log_message(Level::Info, "reloaded");
                self.reload_state.warning = None;
            }
            Err(cause) => {
                self.log_message(Level::Error, format_args!("cannot reload: {cause}"));
                if self.stop.is_none() && requests.iter().any(|request| request.sender.is_none()) {
                    // The cause can quote the config, which other users may not read.
                    let warning = "the last reload was rejected, and the old config stays; `poll logs` says why";
                    self.reload_state.warning = Some(warning.into());
                }
            }
        }
        if self.stop.is_none() {
            self.notifier.ready();
        }
        self.update_heartbeat();
        for sender in requests.into_iter().filter_map(|request| request.sender) {
            let _ = sender.send(response.clone());
        }
        self.start_reload();
    }
}
