//! How other threads reach the poller's main thread.

use super::socket::{Request, Response};
use crate::config::Config;
use crate::job::driver::{DriverExit, JobDriver};
use crate::model::JobId;
use crate::state::heartbeat::Heartbeat;
use crate::state::log::{Level, Log};
use crate::util::poll_set::MessageQueue;
use anyhow::Result;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

/// How long `get_heartbeat` waits for the main thread.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// A config that has passed its checks.
pub struct LoadedConfig {
    pub config: Config,
    /// The row of each job of `config.jobs`, and then of `config.unselected_jobs`.
    pub job_ids: Vec<JobId>,
    /// The jobs that are not running with these settings yet.
    pub drivers: Vec<JobDriver>,
}

pub enum Message {
    StatusChanged,
    DriverExited(Box<JobDriver>, DriverExit),
    Request(Request, Sender<Response>),
    GetHeartbeat(Sender<Heartbeat>),
    /// Every job has ended the cycle that a `wake` began, or has stopped.
    WakeHandled(Response, Sender<Response>),
    /// Every job has applied its update.
    UpdateHandled(Response, Sender<Response>),
    Reloaded(Box<Result<LoadedConfig>>),
}

/// Reaches the poller from other threads of its own process.
#[derive(Clone)]
pub struct PollerHandle {
    pub(super) messages: Arc<MessageQueue<Message>>,
    pub(super) log: Log,
}

impl PollerHandle {
    /// Waits for the response, and for the log lines that precede it.
    pub fn send_request(&self, request: Request) -> Response {
        let (sender, receiver) = channel();
        self.messages.send(Message::Request(request, sender));
        let response = receiver.recv();
        self.log.flush();
        response.unwrap_or(Err("the poller has stopped".into()))
    }

    pub fn log_message(&self, message: impl std::fmt::Display) {
        self.log.line(Level::Info, message);
    }

    /// Returns the public heartbeat as it would be written now, or `None` if the poller does not
    /// respond.
    pub fn get_heartbeat(&self) -> Option<Heartbeat> {
        let (sender, receiver) = channel();
        self.messages.send(Message::GetHeartbeat(sender));
        receiver.recv_timeout(HEARTBEAT_TIMEOUT).ok()
    }
}
