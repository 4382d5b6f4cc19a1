//! When a job checks its mounts: regularly if one can hang, and while one is absent.

use super::admission::ERROR_BACKOFF;
use crate::util::clock::BootInstant;
use std::time::Duration;

/// With `CHECK_TIMEOUT`, this makes health critical within a minute of a server's death.
const CHECK_INTERVAL: Duration = Duration::from_secs(25);
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone, Copy, Debug, PartialEq)]
enum CheckState {
    /// The last check ended at this time.
    Idle(BootInstant),
    /// A check started at this time.
    Running(BootInstant),
    /// The check in progress has been reported as hung.
    TimedOut,
}

/// What is due.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StorageAction {
    StartCheck,
    ReportTimeout,
}

pub struct StorageMonitor {
    pub may_block: bool,
    state: CheckState,
}

impl StorageMonitor {
    pub fn new(now: BootInstant) -> Self {
        Self {
            may_block: false,
            state: CheckState::Idle(now),
        }
    }

    /// `has_error` says whether the job has a storage error.
    pub fn get_deadline(&self, has_error: bool) -> Option<BootInstant> {
        match self.state {
            CheckState::Idle(ended) if has_error => Some(ended + ERROR_BACKOFF),
            CheckState::Idle(ended) if self.may_block => Some(ended + CHECK_INTERVAL),
            CheckState::Running(started) => Some(started + CHECK_TIMEOUT),
            CheckState::Idle(_) | CheckState::TimedOut => None,
        }
    }

    pub fn take_action(&mut self, has_error: bool, now: BootInstant) -> Option<StorageAction> {
        if self.get_deadline(has_error)? > now {
            return None;
        }
        if let CheckState::Running(_) = self.state {
            self.state = CheckState::TimedOut;
            return Some(StorageAction::ReportTimeout);
        }
        self.state = CheckState::Running(now);
        Some(StorageAction::StartCheck)
    }

    pub fn finish_check(&mut self, now: BootInstant) {
        self.state = CheckState::Idle(now);
    }

    /// Makes the next check due now, if one is needed at all.
    pub fn cancel_delay(&mut self) {
        if let CheckState::Idle(ended) = &mut self.state {
            *ended = BootInstant::ZERO - CHECK_INTERVAL;
        }
    }
}
