//! The fast path from a command's pipe to the text log.

use super::{Level, Log};
use crate::util::text::{append_escaped, count_printable_prefix, escape_for_display};

/// A longer line is logged in pieces of this size.
const MAX_LINE_BYTES: usize = 8 * 1024;
/// The log's lock is released after this many formatted bytes.
const MAX_APPEND_BYTES: usize = 128 * 1024;

/// Logs one output stream as `TIMESTAMP LABEL | TEXT` lines, in constant memory.
///
/// The prefix is formatted once per chunk, and printable ASCII is copied without decoding.
pub struct OutputLogger {
    /// Escaped.
    label: String,
    /// The bytes after the last newline. At most [`MAX_LINE_BYTES`].
    partial_line: Vec<u8>,
}

impl OutputLogger {
    /// `label` starts with `[JOB] `, which `poll logs --job` matches.
    pub fn new(label: &str) -> Self {
        Self {
            label: escape_for_display(label),
            partial_line: Vec::new(),
        }
    }

    /// Changes the label of later lines.
    pub fn set_label(&mut self, label: &str) {
        self.label = escape_for_display(label);
    }

    /// Logs each line that `bytes` completes, and buffers the remainder.
    pub fn append_bytes(&mut self, mut bytes: &[u8], log: &Log) {
        if !self.partial_line.is_empty() {
            let head_length = find_newline(bytes).map_or(bytes.len(), |index| index + 1);
            let mut line = std::mem::take(&mut self.partial_line);
            line.extend_from_slice(&bytes[..head_length]);
            bytes = &bytes[head_length..];
            self.log_lines(&line, log);
        }
        self.log_lines(bytes, log);
    }

    /// Logs the buffered remainder as a line. Call it at the end of the stream or of a run.
    pub fn finish_line(&mut self, log: &Log) {
        if !self.partial_line.is_empty() {
            self.append_bytes(b"\n", log);
        }
    }

    fn log_lines(&mut self, bytes: &[u8], log: &Log) {
        let last_newline = bytes.iter().rposition(|&byte| byte == b'\n');
        let mut complete_length = last_newline.map_or(0, |index| index + 1);
        while bytes.len() - complete_length > MAX_LINE_BYTES {
            complete_length += find_split_index(&bytes[complete_length..]);
        }
        let (mut lines, remainder) = bytes.split_at(complete_length);
        self.partial_line.extend_from_slice(remainder);
        if lines.is_empty() {
            return;
        }
        let mut prefix = Vec::with_capacity(self.label.len() + 40);
        log.write_prefix(Level::Info, &mut prefix);
        prefix.extend_from_slice(self.label.as_bytes());
        prefix.extend_from_slice(b" | ");
        while !lines.is_empty() {
            // Stays empty if the log drops this chunk.
            let mut unformatted: &[u8] = &[];
            log.lines.append(|buffer| {
                let max_length = buffer.len() + MAX_APPEND_BYTES;
                unformatted = lines;
                while !unformatted.is_empty() && buffer.len() < max_length {
                    buffer.extend_from_slice(&prefix);
                    unformatted = format_line(unformatted, buffer);
                }
            });
            lines = unformatted;
        }
    }
}

/// Appends the first line of `bytes` to `buffer`, escaped, and returns the bytes after it.
fn format_line<'a>(bytes: &'a [u8], buffer: &mut Vec<u8>) -> &'a [u8] {
    let head = &bytes[..bytes.len().min(MAX_LINE_BYTES + 1)];
    let printable_length = count_printable_prefix(head);
    let (line, rest) = match find_newline(&head[printable_length..]) {
        Some(offset) => bytes.split_at(printable_length + offset + 1),
        None if bytes.len() <= MAX_LINE_BYTES => bytes.split_at(bytes.len()),
        None => bytes.split_at(find_split_index(bytes)),
    };
    let line = line.trim_ascii_end();
    let (printable, unchecked) = line.split_at(printable_length.min(line.len()));
    buffer.extend_from_slice(printable);
    append_escaped(buffer, unchecked);
    buffer.push(b'\n');
    rest
}

/// Returns where to split a line longer than [`MAX_LINE_BYTES`]: not inside a UTF-8 sequence.
fn find_split_index(line: &[u8]) -> usize {
    (MAX_LINE_BYTES - 3..=MAX_LINE_BYTES)
        .rfind(|&index| line[index] & 0xc0 != 0x80)
        .unwrap_or(MAX_LINE_BYTES)
}

fn find_newline(bytes: &[u8]) -> Option<usize> {
    bytes.iter().position(|&byte| byte == b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the text of each log line that `input` produces, read `chunk_size` bytes at a time.
    fn log_in_chunks(input: &[u8], chunk_size: usize) -> Vec<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = Log::start(Box::new(file.reopen().unwrap()), None, true).unwrap();
        let mut logger = OutputLogger::new("[job] a\n");
        for chunk in input.chunks(chunk_size) {
            logger.append_bytes(chunk, &log);
            assert!(logger.partial_line.len() <= MAX_LINE_BYTES);
        }
        logger.finish_line(&log);
        log.flush();
        let text = std::fs::read_to_string(&file).unwrap();
        let strip_prefix = |line: &str| line.strip_prefix(r"<6>[job] a\n | ").unwrap().to_owned();
        text.lines().map(strip_prefix).collect()
    }

    #[test]
    fn lines_do_not_depend_on_chunk_boundaries() {
        let full_line = "x".repeat(MAX_LINE_BYTES);
        let input = format!(
            "one \r\n\ncafé\t\x1b[2J\n{full_line}\n{}éz\nlast",
            &full_line[1..]
        );
        let expected = [
            "one",
            "",
            r"café\t\u{1b}[2J",
            &full_line,
            &full_line[1..],
            "éz",
            "last",
        ];
        for chunk_size in [1, 2, 7, 4096, MAX_LINE_BYTES, 1 << 20] {
            assert_eq!(
                log_in_chunks(input.as_bytes(), chunk_size),
                expected,
                "{chunk_size}"
            );
        }
    }

    #[test]
    fn output_larger_than_the_buffer_loses_no_line() {
        assert_eq!(
            log_in_chunks(&b"y\n".repeat(200_000), 1 << 20).len(),
            200_000
        );
        let unterminated = "z".repeat(100 * MAX_LINE_BYTES + 1);
        assert_eq!(
            log_in_chunks(unterminated.as_bytes(), 50_000).concat(),
            unterminated
        );
    }
}
