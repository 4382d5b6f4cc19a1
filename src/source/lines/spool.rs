//! The output of one run of the list command, in an unlinked file in the state root.

use super::parser::MAX_LINE_BYTES;
use crate::config::job::LinesConfig;
use crate::executor;
use crate::model::Failure;
use crate::source::ScanTransaction;
use crate::store::RunMode;
use crate::util::text::PathContext;
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;

/// Offsets fit in a `u32` below this size.
const MAX_LISTING_BYTES: u64 = 1 << 30;
const READ_BUFFER_BYTES: usize = 64 * 1024;
const UTF8_BOM: &[u8] = "\u{feff}".as_bytes();
const UTF16_BOMS: [[u8; 2]; 2] = [[0xff, 0xfe], [0xfe, 0xff]];

pub struct Spool {
    file: File,
    has_nul_byte: bool,
}

/// The position of a line's text in the spool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub offset: u32,
    pub length: u32,
}

pub struct RawLine<'a> {
    /// Without a byte-order mark and the line ending. A line longer than [`MAX_LINE_BYTES`] is
    /// truncated to a length that still exceeds it.
    pub text: &'a [u8],
    pub span: Span,
    /// Starts at 1.
    pub number: u64,
    pub is_terminated: bool,
}

impl Spool {
    /// Runs the list command. Fails unless it exits 0 and its output is text.
    pub fn capture_listing(config: &LinesConfig, scan: &ScanTransaction) -> Result<Self> {
        let directory = match scan.context.mode {
            // The state root may not exist, and must not be changed.
            RunMode::Inspect => std::env::temp_dir(),
            _ => scan.context.paths.root.clone(),
        };
        let file = tempfile::tempfile_in(&directory).with_path_context(
            "store the listing in",
            &directory,
            "check that it is writable",
        )?;
        let mut spool = Self {
            file,
            has_nul_byte: false,
        };
        let mut command = executor::create_command(&config.shell.program, &scan.context.job);
        command
            .args(&config.shell.arguments)
            .arg(&config.script)
            .arg("sh");
        let captured = executor::capture_job_output(
            &scan.context.job,
            &command,
            None,
            &mut spool,
            MAX_LISTING_BYTES,
            config.get_timeout(),
            scan.cancellation,
        )
        .context("the list command failed")?;
        if captured.exit_code != Some(0) {
            let summary = match captured.exit_code {
                Some(code) => {
                    let hint = get_exit_hint(&config.script, code, !captured.stderr.is_empty());
                    format!("the list command failed: exit {code}{hint}")
                }
                None => "the list command failed: killed by a signal".to_owned(),
            };
            return Err(Failure::with_detail(summary, captured.stderr).into());
        }
        spool.check_encoding()?;
        Ok(spool)
    }

    fn check_encoding(&self) -> Result<()> {
        const HINT: &str = "if it is UTF-16, pipe it through `iconv -f UTF-16 -t UTF-8`";
        ensure!(
            !self.has_nul_byte,
            "the listing contains NUL bytes, so none of it is used; {HINT}, and do not use -print0"
        );
        let mut first_bytes = [0; 2];
        self.file.read_at(&mut first_bytes, 0)?;
        ensure!(
            !UTF16_BOMS.contains(&first_bytes),
            "the listing starts with a UTF-16 byte-order mark, so none of it is used; {HINT}"
        );
        Ok(())
    }

    /// Returns a reader at the first line. Readers are independent of each other.
    pub fn create_reader(&self) -> LineReader<'_> {
        let cursor = FileCursor {
            file: &self.file,
            offset: 0,
        };
        LineReader {
            reader: BufReader::with_capacity(READ_BUFFER_BYTES, cursor),
            buffer: Vec::new(),
            offset: 0,
            line_count: 0,
        }
    }
}

/// Explains an `exit_code` of `script` that errexit or pipefail may have made a failure.
fn get_exit_hint(script: &str, exit_code: i32, has_stderr: bool) -> &'static str {
    const SIGPIPE_EXIT_CODE: i32 = 128 + 13;
    match exit_code {
        SIGPIPE_EXIT_CODE => {
            " (SIGPIPE: under pipefail, a reader that exits early fails its pipe; replace \
             `head -n N` with `sed -n 1,Np`, or begin with `set +o pipefail`)"
        }
        1 if !has_stderr && script.contains("grep") => {
            " (grep exits 1 when nothing matches, which errexit and pipefail make a failure; write \
             `{ grep PATTERN || test $? = 1; }`)"
        }
        _ => "",
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.has_nul_byte |= bytes.contains(&0);
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads with `pread(2)`, so that it does not share the file's offset.
struct FileCursor<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for FileCursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}

/// Reads a spool forwards.
pub struct LineReader<'a> {
    reader: BufReader<FileCursor<'a>>,
    buffer: Vec<u8>,
    offset: usize,
    line_count: u64,
}

impl LineReader<'_> {
    /// Returns the next line, or `None` at the end.
    pub fn read_line(&mut self) -> io::Result<Option<RawLine<'_>>> {
        let max_length = MAX_LINE_BYTES + UTF8_BOM.len() + b"\r\n".len();
        self.buffer.clear();
        let mut limited = (&mut self.reader).take(max_length as u64);
        let length = limited.read_until(b'\n', &mut self.buffer)?;
        if length == 0 {
            return Ok(None);
        }
        let line_offset = self.offset;
        let is_terminated = self.buffer.ends_with(b"\n");
        self.offset += length;
        self.line_count += 1;
        if length == max_length && !is_terminated {
            self.offset += self.reader.skip_until(b'\n')?;
        }
        // Concatenated files have a byte-order mark on more than the first line.
        let text = self.buffer.strip_prefix(UTF8_BOM).unwrap_or(&self.buffer);
        let offset = (line_offset + length - text.len()) as u32;
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        Ok(Some(RawLine {
            text,
            span: Span {
                offset,
                length: text.len() as u32,
            },
            number: self.line_count,
            is_terminated,
        }))
    }

    /// Returns the text at `span`, which must not precede the previous one.
    pub fn read_span(&mut self, span: Span) -> io::Result<&[u8]> {
        let gap_length = span.offset as usize - self.offset;
        let buffered_length = self.reader.buffer().len();
        self.reader.consume(gap_length.min(buffered_length));
        if gap_length > buffered_length {
            self.reader.get_mut().offset = span.offset.into();
        }
        self.buffer.resize(span.length as usize, 0);
        self.reader.read_exact(&mut self.buffer)?;
        self.offset = (span.offset + span.length) as usize;
        Ok(&self.buffer)
    }
}
