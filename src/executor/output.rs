//! A command's output: logged line by line under a label, in constant memory.

use super::mail::MailBody;
use crate::state::log::{Log, OutputLogger};
use crate::util::poll_set::{PollSet, ReadySet};
use crate::util::text::escape;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use std::cell::RefCell;
use std::io::{self, PipeReader, PipeWriter};

/// The length of the end of the output that is kept for `poll items NAME`.
const MAX_TAIL_BYTES: usize = 4 * 1024;
/// The default capacity of a pipe.
const CHUNK_BYTES: usize = 64 * 1024;
/// Enough chunks for the largest pipe that an unprivileged process can request.
const MAX_CHUNK_COUNT: usize = 16;

thread_local! {
    /// Never initialized, so that only the pages that output reaches become resident.
    static CHUNK: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(CHUNK_BYTES));
}

/// The non-blocking read end of a pipe. It is closed at end of file.
pub struct Pipe(Option<PipeReader>);

impl Pipe {
    pub fn new() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&reader, rustix::fs::OFlags::NONBLOCK)?;
        Ok((Self(Some(reader)), writer))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        if let Some(reader) = &self.0 {
            poll_set.add_reader(reader);
        }
    }

    pub fn is_ready(&self, ready: &ReadySet) -> bool {
        self.0.as_ref().is_some_and(|reader| ready.contains(reader))
    }

    /// Passes one chunk to `consume`. Returns its length, which is 0 if nothing is available.
    pub fn read_chunk(&mut self, consume: impl FnOnce(&[u8])) -> usize {
        CHUNK.with_borrow_mut(|chunk| {
            let Some(reader) = &self.0 else {
                return 0;
            };
            chunk.clear();
            match rustix::io::read(reader, spare_capacity(chunk)) {
                Ok(1..) => consume(chunk),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(0) | Err(_) => self.0 = None,
            }
            chunk.len()
        })
    }

    /// Reads all that the pipe holds, but a bounded amount, so that a flood starves nothing.
    pub fn drain(&mut self, mut consume: impl FnMut(&[u8])) {
        for _ in 0..MAX_CHUNK_COUNT {
            if self.read_chunk(&mut consume) == 0 {
                return;
            }
        }
    }
}

/// Logs a stream, and keeps its tail.
pub struct Transcript {
    logger: OutputLogger,
    tail: Vec<u8>,
    /// A copy of the stream, if it is to be mailed.
    pub mail_body: Option<MailBody>,
}

impl Transcript {
    /// `label` starts with `[JOB] `.
    pub fn new(label: &str) -> Self {
        Self {
            logger: OutputLogger::new(label),
            tail: Vec::new(),
            mail_body: None,
        }
    }

    pub fn set_label(&mut self, label: &str) {
        self.logger.set_label(label);
    }

    pub fn append_bytes(&mut self, bytes: &[u8], log: &Log) {
        append_to_tail(&mut self.tail, bytes, MAX_TAIL_BYTES);
        if let Some(mail_body) = &mut self.mail_body {
            mail_body.append_bytes(bytes);
        }
        self.logger.append_bytes(bytes, log);
    }

    /// Ends the text of one run, and returns its last lines, escaped.
    pub fn take_tail(&mut self, log: &Log) -> String {
        self.logger.finish_line(log);
        let tail = std::mem::take(&mut self.tail);
        let lines = tail.trim_ascii_end().split(|&byte| byte == b'\n');
        Vec::from_iter(lines.map(|line| escape(line.trim_ascii_end()))).join("\n")
    }
}

/// Appends `bytes` to `tail`, and keeps its last `max_bytes`.
pub fn append_to_tail(tail: &mut Vec<u8>, bytes: &[u8], max_bytes: usize) {
    let bytes = &bytes[bytes.len().saturating_sub(max_bytes)..];
    tail.drain(..(tail.len() + bytes.len()).saturating_sub(max_bytes));
    tail.extend_from_slice(bytes);
}

/// A pipe whose contents go to a transcript.
pub struct Output {
    pub pipe: Pipe,
    pub transcript: Transcript,
}

impl Output {
    /// Reads one chunk if the pipe is ready and the log can take it.
    pub fn handle_events(&mut self, ready: &ReadySet, log: &Log) {
        if self.pipe.is_ready(ready) && log.wait_for_capacity() {
            self.pipe
                .read_chunk(|bytes| self.transcript.append_bytes(bytes, log));
            if !self.pipe.is_open() {
                self.transcript.logger.finish_line(log);
            }
        }
    }

    /// Reads all that the pipe holds, whatever the state of the log.
    pub fn drain(&mut self, log: &Log) {
        self.pipe
            .drain(|bytes| self.transcript.append_bytes(bytes, log));
    }
}

/// The pipes of finished commands that a background process still holds. They stay open, so that
/// its output is logged and it gets no SIGPIPE.
#[derive(Default)]
pub struct BackgroundOutputs(Vec<Output>);

impl BackgroundOutputs {
    /// Any further pipe is closed.
    const MAX_COUNT: usize = 64;

    pub fn add_output(&mut self, output: Output) {
        if output.pipe.is_open() && self.0.len() < Self::MAX_COUNT {
            self.0.push(output);
        }
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        for output in &self.0 {
            output.pipe.register_fds(poll_set);
        }
    }

    pub fn handle_events(&mut self, ready: &ReadySet, log: &Log) {
        self.0.retain_mut(|output| {
            output.handle_events(ready, log);
            output.pipe.is_open()
        });
    }
}
