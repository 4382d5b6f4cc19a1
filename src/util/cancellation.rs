//! Tells a blocking operation on another thread to return.

use super::poll_set::EventFd;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};

/// A flag that can also be polled: its descriptor is readable once it is cancelled.
pub struct CancellationToken {
    is_cancelled: AtomicBool,
    event_fd: EventFd,
}

impl CancellationToken {
    /// Creates a token that is not cancelled.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            is_cancelled: AtomicBool::new(false),
            event_fd: EventFd::new()?,
        })
    }

    /// Cancels the token, permanently.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        self.event_fd.notify();
    }

    /// Returns true after `cancel`.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

impl AsFd for CancellationToken {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event_fd.as_fd()
    }
}
