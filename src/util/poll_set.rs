//! One `poll(2)` with one deadline: the only way in which a loop sleeps.

use super::clock::BootInstant;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

#[derive(Default)]
pub struct PollSet<'a> {
    fds: Vec<PollFd<'a>>,
    deadline: Option<BootInstant>,
}

impl<'a> PollSet<'a> {
    pub fn add_reader(&mut self, fd: &'a impl AsFd) -> &mut Self {
        self.fds.push(PollFd::new(fd, PollFlags::IN));
        self
    }

    pub fn add_writer(&mut self, fd: &'a impl AsFd) -> &mut Self {
        self.fds.push(PollFd::new(fd, PollFlags::OUT));
        self
    }

    /// The earliest of all deadlines counts.
    pub fn add_deadline(&mut self, deadline: impl Into<Option<BootInstant>>) -> &mut Self {
        self.deadline = [self.deadline, deadline.into()].into_iter().flatten().min();
        self
    }

    /// Returns the earliest deadline.
    pub fn get_deadline(&self) -> Option<BootInstant> {
        self.deadline
    }

    /// Returns true if any descriptor is registered.
    pub fn has_fds(&self) -> bool {
        !self.fds.is_empty()
    }

    /// A signal ends the sleep early, with nothing ready.
    pub fn poll_events(&mut self) -> ReadySet {
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(BootInstant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        let _ = rustix::event::poll(&mut self.fds, timeout.as_ref());
        let ready = self.fds.iter().filter(|fd| !fd.revents().is_empty());
        ReadySet(ready.map(|fd| fd.as_fd().as_raw_fd()).collect())
    }
}

/// The descriptors that ended a sleep.
#[derive(Clone, Default)]
pub struct ReadySet(Vec<RawFd>);

impl ReadySet {
    pub fn contains(&self, fd: &impl AsFd) -> bool {
        self.0.contains(&fd.as_fd().as_raw_fd())
    }
}

/// Wakes another thread's sleep. It stays readable until it is silenced.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    pub fn notify(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Messages for a thread that sleeps in a [`PollSet`].
pub struct MessageQueue<T> {
    messages: std::sync::Mutex<Vec<T>>,
    event_fd: EventFd,
}

impl<T> MessageQueue<T> {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            messages: Default::default(),
            event_fd: EventFd::new()?,
        })
    }

    pub fn send(&self, message: T) {
        super::lock_mutex(&self.messages).push(message);
        self.event_fd.notify();
    }

    pub fn drain_messages(&self, ready: &ReadySet) -> Vec<T> {
        if ready.contains(&self.event_fd) {
            self.event_fd.reset();
        }
        std::mem::take(&mut super::lock_mutex(&self.messages))
    }
}

impl<T> AsFd for MessageQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event_fd.as_fd()
    }
}
