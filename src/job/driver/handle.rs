//! What a job's driver shares with the supervisor: commands in, status out.

use super::operations::Completion;
use crate::job::StopMode;
use crate::model::JobUpdate;
use crate::state::heartbeat::JobStatus;
use crate::util::lock_mutex;
use crate::util::poll_set::EventFd;
use std::sync::{Arc, Mutex, MutexGuard};

/// A request that several jobs share. It is answered when the last of them drops it.
pub struct ReplyGuard {
    respond: Box<dyn Fn(Result<(), String>) + Send + Sync>,
    result: Mutex<Result<(), String>>,
}

impl ReplyGuard {
    pub fn new(respond: impl Fn(Result<(), String>) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            respond: Box::new(respond),
            result: Mutex::new(Ok(())),
        })
    }

    /// Makes the response an error.
    pub fn set_error(&self, message: String) {
        *lock_mutex(&self.result) = Err(message);
    }
}

impl Drop for ReplyGuard {
    fn drop(&mut self) {
        (self.respond)(lock_mutex(&self.result).clone());
    }
}

pub enum JobCommand {
    /// Scans now, and replies at the end of the cycle.
    Wake {
        reply: Arc<ReplyGuard>,
        /// Whether a tick runs even if it is not due.
        forces_tick: bool,
    },
    /// Applies `update` to the ledger, and replies once the status shows it.
    Update {
        update: JobUpdate,
        reply: Arc<ReplyGuard>,
        /// Whether the reply also waits until no item is running.
        waits: bool,
    },
    Stop(StopMode),
    /// The wall clock has been set.
    Recheck,
}

/// What a driver last published.
#[derive(Clone, Default, PartialEq)]
pub struct JobSnapshot {
    pub public_status: JobStatus,
    /// `None` if it is the same as the public one.
    pub owner_status: Option<JobStatus>,
    /// Whether a stop must wait for the job. One that only waits for its source can be abandoned.
    pub has_work: bool,
    /// Whether it has stopped claiming, and the ledger has all of its claims.
    pub has_committed_claims: bool,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub commands: Vec<JobCommand>,
    pub completions: Vec<Completion>,
    /// Wakes the driver's thread. `None` while the driver is parked.
    pub event_fd: Option<Arc<EventFd>>,
}

#[derive(Default)]
pub struct JobHandle {
    inbox: Mutex<Inbox>,
    /// The snapshot, and whether it has changed since it was last read.
    snapshot: Mutex<(JobSnapshot, bool)>,
}

impl JobHandle {
    pub fn send_command(&self, command: JobCommand) {
        self.push_message(|inbox| inbox.commands.push(command));
    }

    pub(super) fn push_message(&self, push: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.lock_inbox();
        let was_empty = inbox.commands.is_empty() && inbox.completions.is_empty();
        push(&mut inbox);
        if was_empty && let Some(event_fd) = &inbox.event_fd {
            event_fd.notify();
        }
    }

    pub(super) fn lock_inbox(&self) -> MutexGuard<'_, Inbox> {
        lock_mutex(&self.inbox)
    }

    pub fn has_commands(&self) -> bool {
        !self.lock_inbox().commands.is_empty()
    }

    /// Returns true if a stop or an update is waiting, which no backlog of runs may delay.
    pub fn has_control_commands(&self) -> bool {
        let is_control = |command: &JobCommand| {
            matches!(command, JobCommand::Stop(_) | JobCommand::Update { .. })
        };
        self.lock_inbox().commands.iter().any(is_control)
    }

    /// Returns the commands that a driver which has exited did not handle.
    pub fn take_commands(&self) -> Vec<JobCommand> {
        std::mem::take(&mut self.lock_inbox().commands)
    }

    /// Returns true if this is the first change since `take_snapshot`.
    pub(super) fn publish_snapshot(&self, snapshot: JobSnapshot) -> bool {
        let (published, is_dirty) = &mut *lock_mutex(&self.snapshot);
        if *published == snapshot {
            return false;
        }
        *published = snapshot;
        !std::mem::replace(is_dirty, true)
    }

    /// Returns the snapshot. The driver reports its next change.
    pub fn take_snapshot(&self) -> JobSnapshot {
        let (snapshot, is_dirty) = &mut *lock_mutex(&self.snapshot);
        *is_dirty = false;
        snapshot.clone()
    }

    pub fn read_snapshot<T>(&self, read: impl FnOnce(&JobSnapshot) -> T) -> T {
        read(&lock_mutex(&self.snapshot).0)
    }
}
