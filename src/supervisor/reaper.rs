//! Reaps the orphans that the poller adopts as a subreaper or as pid 1.

use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Every command's exit raises SIGCHLD, which must not wake the main thread for each item.
const MIN_REAP_INTERVAL: Duration = Duration::from_millis(100);

pub struct OrphanReaper {
    /// Readable after SIGCHLD.
    signal_pipe: UnixStream,
    /// When to reap next. While it is set, the pipe is not polled.
    reap_at: Option<BootInstant>,
}

impl OrphanReaper {
    /// Call it after `Signals::install`, which resets every signal.
    pub fn install() -> io::Result<Self> {
        let (signal_pipe, writer) = UnixStream::pair()?;
        signal_pipe.set_nonblocking(true)?;
        signal_hook::low_level::pipe::register(signal_hook::consts::SIGCHLD, writer)?;
        Ok(Self {
            signal_pipe,
            // An entrypoint that ran `exec poll` may have left zombies.
            reap_at: Some(BootInstant::ZERO),
        })
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        match self.reap_at {
            Some(deadline) => poll_set.add_deadline(deadline),
            None => poll_set.add_reader(&self.signal_pipe),
        };
    }

    pub fn handle_events(&mut self, ready: &ReadySet) {
        let now = BootInstant::now();
        if !ready.contains(&self.signal_pipe) && self.reap_at.is_none_or(|at| at > now) {
            return;
        }
        let has_signals = self.signal_pipe.read(&mut [0; 4096]).is_ok();
        crate::executor::reap_orphans();
        self.reap_at = has_signals.then_some(now + MIN_REAP_INTERVAL);
    }
}
