//! Signals as values, read from a descriptor. Nothing is blocked, so children inherit no mask.

use crate::util::poll_set::PollSet;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::{backend::SignalDelivery, exfiltrator::SignalOnly};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// The request that a signal stands for, in order of increasing priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    /// SIGHUP.
    Reload,
    /// SIGTERM, however often, or a first SIGINT.
    Stop,
    /// SIGQUIT, or a second SIGINT.
    Force,
}

/// Its descriptor is readable when a signal has arrived.
pub struct Signals {
    delivery: SignalDelivery<UnixStream, SignalOnly>,
    has_received_sigint: bool,
}

impl Signals {
    /// Installs the handlers, and resets any signal that was inherited as ignored or blocked.
    pub fn install() -> io::Result<Self> {
        super::sys::reset_signals()?;
        let (read, write) = UnixStream::pair()?;
        let caught = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, caught)?;
        Ok(Self {
            delivery,
            has_received_sigint: false,
        })
    }

    /// Returns the signals received since the last call. Does not block.
    pub fn pending(&mut self) -> Vec<Signal> {
        let classify_signal = |number| match number {
            SIGHUP => Signal::Reload,
            SIGINT if std::mem::replace(&mut self.has_received_sigint, true) => Signal::Force,
            SIGQUIT => Signal::Force,
            _ => Signal::Stop,
        };
        self.delivery.pending().map(classify_signal).collect()
    }

    /// Blocks until a signal arrives. Of several, returns the one with the highest priority.
    pub fn wait(&mut self) -> Signal {
        loop {
            if let Some(signal) = self.pending().into_iter().max() {
                return signal;
            }
            PollSet::default().add_reader(self).poll_events();
        }
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.delivery.get_read().as_fd()
    }
}
