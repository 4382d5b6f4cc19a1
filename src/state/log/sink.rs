//! A bounded buffer in front of one target.
//!
//! The writer thread starts when the buffer becomes non-empty and exits when it stays empty. An
//! idle poller therefore has no log thread, and a blocked target delays no other sink.

use super::Target;
use crate::util::{lock_mutex, text};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Buffer size from which command output is throttled and the writer skips [`BATCH_DELAY`].
const THROTTLE_BYTES: usize = 256 * 1024;
/// Buffer size from which `append` waits for the writer, or drops lines if the target is failing.
const MAX_BUFFER_BYTES: usize = 2 * 1024 * 1024;
/// Maximum size of one `write(2)`. Each completed call shows that the reader is not stalled.
const MAX_WRITE_BYTES: usize = 16 * 1024;
/// A write that blocks for this long marks the target as stalled.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// Maximum duration of `wait_for_capacity`.
const THROTTLE_TIMEOUT: Duration = Duration::from_millis(5);
/// Delay between writes, during which lines accumulate into one batch.
const BATCH_DELAY: Duration = Duration::from_millis(10);
/// Delay before a failed write is retried.
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    buffer: Vec<u8>,
    /// False if the log is disabled, in which case nothing is formatted.
    is_enabled: bool,
    /// The target of the next batch. `None` while the writer thread holds the current one.
    target: Option<Target>,
    has_writer_thread: bool,
    /// Start of the `write(2)` in progress.
    write_started_at: Option<Instant>,
    /// The number of batches that were written completely.
    written_batch_count: u64,
    /// A caller is waiting, so the writer skips its delay.
    is_urgent: bool,
    write_error: Option<String>,
    error_callback: Option<Box<dyn Fn() + Send>>,
}

impl State {
    fn set_write_error(&mut self, error: Option<String>) {
        if self.write_error == error {
            return;
        }
        self.write_error = error;
        if let Some(callback) = &self.error_callback {
            callback();
        }
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

/// Shared handle to one log's buffer.
#[derive(Clone, Default)]
pub(super) struct Sink(Arc<Shared>);

impl Sink {
    /// Creates a sink. With no `target` it discards everything.
    pub fn new(target: Option<Target>) -> Self {
        let sink = Self::default();
        sink.replace_target(target);
        sink
    }

    /// Directs later batches to `target`.
    pub fn replace_target(&self, target: Option<Target>) {
        let mut state = self.lock_state();
        state.is_enabled = target.is_some();
        state.target = Some(target.unwrap_or_else(|| Box::new(io::sink())));
    }

    pub fn set_error_callback(&self, callback: Box<dyn Fn() + Send>) {
        self.lock_state().error_callback = Some(callback);
    }

    pub fn get_write_error(&self) -> Option<String> {
        self.lock_state().write_error.clone()
    }

    /// Calls `format`, which must append whole lines, unless the buffer is full and the target
    /// is failing.
    pub fn append(&self, format: impl FnOnce(&mut Vec<u8>)) {
        let is_full = |state: &State| state.buffer.len() >= MAX_BUFFER_BYTES;
        let mut state = self.wait_while(is_full, None);
        if state.is_enabled && !is_full(&state) {
            format(&mut state.buffer);
            self.start_writer_thread(&mut state);
        }
    }

    /// See [`super::Log::wait_for_capacity`].
    pub fn wait_for_capacity(&self) -> bool {
        let is_behind = |state: &State| state.buffer.len() >= THROTTLE_BYTES;
        let state = self.wait_while(is_behind, Some(THROTTLE_TIMEOUT));
        !is_behind(&state) || state.write_error.is_some()
    }

    /// Waits until the lines appended before this call are written, or the target fails or stalls.
    pub fn flush(&self) {
        let state = self.lock_state();
        let pending_count =
            u64::from(state.write_started_at.is_some()) + u64::from(!state.buffer.is_empty());
        let expected_count = state.written_batch_count + pending_count;
        drop(state);
        drop(self.wait_while(|state| state.written_batch_count < expected_count, None));
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        lock_mutex(&self.0.state)
    }

    /// Waits until `condition` is false, the target fails or stalls, or `timeout` expires.
    fn wait_while(
        &self,
        condition: impl Fn(&State) -> bool,
        timeout: Option<Duration>,
    ) -> MutexGuard<'_, State> {
        let mut state = self.lock_state();
        let mut deadline = None;
        while condition(&state) {
            self.start_writer_thread(&mut state);
            let now = Instant::now();
            let stalls_at = state.write_started_at.unwrap_or(now) + WRITE_TIMEOUT;
            if state.write_error.is_none() && stalls_at <= now {
                state.set_write_error(Some("its reader has stalled".into()));
            }
            deadline = deadline.or(timeout.map(|timeout| now + timeout));
            if state.write_error.is_some() || deadline.is_some_and(|deadline| deadline <= now) {
                break;
            }
            state.is_urgent = true;
            self.0.changed.notify_all();
            let remaining = deadline.unwrap_or(stalls_at).min(stalls_at) - now;
            let waited = self.0.changed.wait_timeout(state, remaining);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        state
    }

    /// If the thread cannot be created, the lines stay buffered and the next call retries.
    fn start_writer_thread(&self, state: &mut State) {
        if state.has_writer_thread {
            return;
        }
        let sink = self.clone();
        let builder = std::thread::Builder::new().name("log".into());
        match builder.spawn(move || sink.run_writer()) {
            Ok(_) => state.has_writer_thread = true,
            Err(error) => state.set_write_error(Some(text::format_os_error(&error))),
        }
    }

    fn run_writer(&self) {
        // The remainder of a failed write stays in `batch`, so a full disk truncates no line.
        let mut batch = Vec::new();
        let mut state = self.lock_state();
        while !(batch.is_empty() && state.buffer.is_empty())
            && let Some(mut target) = state.target.take()
        {
            if batch.is_empty() {
                std::mem::swap(&mut batch, &mut state.buffer);
            }
            state.write_started_at = Some(Instant::now());
            if std::mem::take(&mut state.is_urgent) {
                self.0.changed.notify_all();
            }
            drop(state);
            let result = self.write_batch(&mut target, &mut batch);
            state = self.lock_state();
            state.write_started_at = None;
            state.written_batch_count += u64::from(batch.is_empty());
            state.target.get_or_insert(target);
            state.set_write_error(result.err().map(|error| text::format_os_error(&error)));
            self.0.changed.notify_all();
            let has_failed = !batch.is_empty();
            let delay = if has_failed { RETRY_DELAY } else { BATCH_DELAY };
            let waited = self.0.changed.wait_timeout_while(state, delay, |state| {
                has_failed
                    || state.buffer.is_empty()
                    || !state.is_urgent && state.buffer.len() < THROTTLE_BYTES
            });
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.buffer = Vec::new();
        state.has_writer_thread = false;
    }

    /// Writes `batch`, and removes the written bytes from it.
    fn write_batch(&self, target: &mut Target, batch: &mut Vec<u8>) -> io::Result<()> {
        let mut offset = 0;
        let result = loop {
            if offset == batch.len() {
                break target.flush();
            }
            if offset > 0 {
                self.lock_state().write_started_at = Some(Instant::now());
            }
            match target.write(take_whole_lines(&batch[offset..])) {
                Ok(0) => break Err(io::ErrorKind::WriteZero.into()),
                Ok(byte_count) => offset += byte_count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => break Err(error),
            }
        };
        batch.drain(..offset);
        result
    }
}

/// Returns the whole lines within the first [`MAX_WRITE_BYTES`], or all of `bytes` if there is none.
fn take_whole_lines(bytes: &[u8]) -> &[u8] {
    let head = &bytes[..bytes.len().min(MAX_WRITE_BYTES)];
    match head.iter().rposition(|&byte| byte == b'\n') {
        Some(index) => &bytes[..=index],
        None => bytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;

    #[test]
    fn concurrent_appends_arrive_whole_and_in_order() {
        let (mut reader, writer) = io::pipe().unwrap();
        let sink = Sink::new(Some(Box::new(writer)));
        let reader_thread = std::thread::spawn(move || {
            let mut text = String::new();
            reader.read_to_string(&mut text).unwrap();
            text
        });
        let format_line = |thread_index, index| format!("{thread_index} {index:0100}\n");
        std::thread::scope(|scope| {
            for thread_index in 0..2 {
                let sink = &sink;
                scope.spawn(move || {
                    for index in 0..20_000 {
                        sink.append(|buffer| {
                            buffer.extend(format_line(thread_index, index).bytes())
                        });
                    }
                });
            }
        });
        drop(sink);
        let text = reader_thread.join().unwrap();
        for (thread_index, prefix) in [(0, "0 "), (1, "1 ")] {
            let actual = text
                .split_inclusive('\n')
                .filter(|line| line.starts_with(prefix));
            assert!(actual.eq((0..20_000).map(|index| format_line(thread_index, index))));
        }
    }

    #[test]
    fn stalled_reader_throttles_first_and_then_drops_lines() {
        let (_reader, writer) = io::pipe().unwrap();
        let sink = Sink::new(Some(Box::new(writer)));
        let append_line = || sink.append(|buffer| buffer.extend(b"x\n".repeat(8192)));
        while sink.wait_for_capacity() {
            assert_eq!(sink.get_write_error(), None);
            append_line();
        }
        for _ in 0..1000 {
            append_line();
        }
        assert_eq!(sink.get_write_error().unwrap(), "its reader has stalled");
        assert!(sink.wait_for_capacity());
        assert!(sink.lock_state().buffer.len() < MAX_BUFFER_BYTES + 16384);
    }
}
