//! Reads the end of a log that grows, and that may be rotated, renamed or truncated meanwhile.

use crate::state::log::get_rotated_path;
use rustix::fs::OFlags;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const BLOCK_BYTES: usize = 64 * 1024;
/// A [`LineFilter`] sees at most this prefix of a line.
const FILTER_PREFIX_BYTES: usize = 4096;
/// Length of [`ReadPosition::preceding_bytes`].
const CHECKPOINT_BYTES: usize = 256;
/// Attempts to open all files of a log without a rotation in between.
const MAX_OPEN_ATTEMPTS: usize = 100;

/// Selects lines by their prefix.
pub type LineFilter = Box<dyn Fn(&[u8]) -> bool>;

/// A cursor in a log and its rotated files.
pub struct Tail {
    path: PathBuf,
    rotated_file_count: usize,
    /// The files that remain to be read, oldest first. The last one is kept open for appends.
    positions: Vec<ReadPosition>,
    filter: Option<LineFilter>,
    line_state: LineState,
}

/// The filter's decision about the current line.
enum LineState {
    /// The prefix so far.
    Undecided(Vec<u8>),
    Selected,
    Skipped,
}

struct ReadPosition {
    file: File,
    offset: u64,
    /// The bytes before `offset`. Comparing them detects a file that was truncated and has grown
    /// past `offset` again.
    preceding_bytes: Vec<u8>,
}

impl Tail {
    /// Creates a cursor at the start of the log `path`, which need not exist yet. Its older files
    /// are `PATH.1` to `PATH.rotated_file_count`.
    pub fn new(path: &Path, rotated_file_count: usize, filter: Option<LineFilter>) -> Self {
        Self {
            path: path.to_owned(),
            rotated_file_count,
            positions: Vec::new(),
            filter,
            line_state: LineState::Undecided(Vec::new()),
        }
    }

    /// Moves the cursor before the last `line_count` lines that pass the filter.
    pub fn seek_to_last_lines(&mut self, mut line_count: u64) -> io::Result<()> {
        self.positions.clear();
        for file in self.open_files()?.into_iter().rev() {
            let offset = find_last_lines(&file, &mut line_count, self.filter.as_ref())?;
            self.positions.insert(0, ReadPosition::new(file, offset)?);
            if line_count == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Copies the lines after the cursor to `output`, and advances the cursor.
    pub fn copy_appended_bytes(&mut self, output: &mut impl Write) -> io::Result<()> {
        // Checked before reading: once a newer file has content, the older ones are complete.
        for file in self.open_newer_files().unwrap_or_default() {
            self.positions.push(ReadPosition::new(file, 0)?);
        }
        let mut block = vec![0; BLOCK_BYTES];
        while let Some(position) = self.positions.first_mut() {
            match position.read_block(&mut block)? {
                0 if self.positions.len() == 1 => break,
                0 => drop(self.positions.remove(0)),
                length => self.write_filtered(&block[..length], output)?,
            }
        }
        Ok(())
    }

    fn write_filtered(&mut self, bytes: &[u8], output: &mut impl Write) -> io::Result<()> {
        let Some(filter) = &self.filter else {
            return output.write_all(bytes);
        };
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let ends_line = piece.ends_with(b"\n");
            match &mut self.line_state {
                LineState::Selected => output.write_all(piece)?,
                LineState::Skipped => {}
                LineState::Undecided(prefix) => {
                    prefix.extend_from_slice(piece);
                    if !ends_line && prefix.len() < FILTER_PREFIX_BYTES {
                        continue;
                    }
                    self.line_state = if filter(take_line_prefix(prefix)) {
                        output.write_all(prefix)?;
                        LineState::Selected
                    } else {
                        LineState::Skipped
                    };
                }
            }
            if ends_line {
                self.line_state = LineState::Undecided(Vec::new());
            }
        }
        Ok(())
    }

    /// Opens the log's files, oldest first. Fails if there is none.
    fn open_files(&self) -> io::Result<Vec<File>> {
        let read_identity = || {
            fs::metadata(&self.path)
                .map(|metadata| get_identity(&metadata))
                .ok()
        };
        let mut files = Vec::new();
        for _ in 0..MAX_OPEN_ATTEMPTS {
            files.clear();
            let identity_before = read_identity();
            let mut identities = Vec::new();
            // Newest first: rotation moves files in the same direction, so none is missed.
            for index in 0..=self.rotated_file_count {
                match open_regular_file(&get_rotated_path(&self.path, index)) {
                    Ok(file) => {
                        let identity = get_identity(&file.metadata()?);
                        if !identities.contains(&identity) {
                            identities.push(identity);
                            files.insert(0, file);
                        }
                    }
                    Err(error) if index == 0 && error.kind() != io::ErrorKind::NotFound => {
                        return Err(error);
                    }
                    Err(_) => {}
                }
            }
            if read_identity() == identity_before {
                break;
            }
        }
        if files.is_empty() {
            return Err(rustix::io::Errno::NOENT.into());
        }
        Ok(files)
    }

    /// Opens the non-empty files that were written after the newest open one, oldest first.
    fn open_newer_files(&self) -> io::Result<Vec<File>> {
        let Some(position) = self.positions.last() else {
            return self.open_files();
        };
        let open_metadata = position.file.metadata()?;
        let active_identity = get_identity(&fs::metadata(&self.path)?);
        if active_identity == get_identity(&open_metadata) {
            return Ok(Vec::new());
        }
        let mut newer_files = Vec::new();
        let mut is_past_open_file = false;
        for file in self.open_files()? {
            let metadata = file.metadata()?;
            if get_identity(&metadata) == get_identity(&open_metadata) {
                is_past_open_file = true;
                newer_files.clear();
                continue;
            }
            // If the open file was deleted or moved away, only mtime tells which files follow it.
            let is_newer = is_past_open_file
                || get_identity(&metadata) == active_identity
                || metadata.modified()? > open_metadata.modified()?;
            if is_newer && metadata.len() > 0 {
                newer_files.push(file);
            }
        }
        Ok(newer_files)
    }
}

impl ReadPosition {
    fn new(file: File, offset: u64) -> io::Result<Self> {
        Ok(Self {
            preceding_bytes: read_preceding_bytes(&file, offset)?,
            file,
            offset,
        })
    }

    /// Reads the next bytes into `block`. Restarts at offset 0 if the file was truncated.
    fn read_block(&mut self, block: &mut [u8]) -> io::Result<usize> {
        if read_preceding_bytes(&self.file, self.offset)? != self.preceding_bytes {
            self.offset = 0;
            self.preceding_bytes.clear();
        }
        let length = self.file.read_at(block, self.offset)?;
        self.offset += length as u64;
        let checkpoint = &mut self.preceding_bytes;
        checkpoint.extend(&block[length.saturating_sub(CHECKPOINT_BYTES)..length]);
        checkpoint.drain(..checkpoint.len().saturating_sub(CHECKPOINT_BYTES));
        Ok(length)
    }
}

fn get_identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Rejects a FIFO without blocking on it or consuming its data.
fn open_regular_file(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed())
        .open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}

fn read_preceding_bytes(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let start = offset.saturating_sub(CHECKPOINT_BYTES as u64);
    let mut bytes = vec![0; (offset - start) as usize];
    let length = file.read_at(&mut bytes, start)?;
    bytes.truncate(length);
    Ok(bytes)
}

/// Returns the first line of `bytes`, truncated to [`FILTER_PREFIX_BYTES`].
fn take_line_prefix(bytes: &[u8]) -> &[u8] {
    let head = &bytes[..bytes.len().min(FILTER_PREFIX_BYTES)];
    head.split(|&byte| byte == b'\n').next().unwrap_or(head)
}

/// Returns the offset of the last `line_count` lines that pass `filter`, and subtracts the number
/// found from `line_count`. Reads backwards, so the cost does not depend on the file's size.
fn find_last_lines(
    file: &File,
    line_count: &mut u64,
    filter: Option<&LineFilter>,
) -> io::Result<u64> {
    let mut end = file.metadata()?.len();
    if *line_count == 0 {
        return Ok(end);
    }
    let mut buffer = vec![0; 1 + BLOCK_BYTES + FILTER_PREFIX_BYTES];
    while end > 0 {
        // Tests each offset in `start..end`, which needs the byte before it and the prefix after it.
        let start = end.saturating_sub(BLOCK_BYTES as u64);
        let window_start = start.saturating_sub(1);
        let window_length = file.read_at(&mut buffer, window_start)?;
        let window = &buffer[..window_length];
        for offset in (start..end).rev() {
            let index = (offset - window_start) as usize;
            let starts_line = index < window.len() && (offset == 0 || window[index - 1] == b'\n');
            if starts_line && filter.is_none_or(|filter| filter(take_line_prefix(&window[index..])))
            {
                *line_count -= 1;
                if *line_count == 0 {
                    return Ok(offset);
                }
            }
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_tail(path: &Path, line_count: u64, filter: Option<LineFilter>) -> Tail {
        let mut tail = Tail::new(path, 3, filter);
        tail.seek_to_last_lines(line_count).unwrap();
        tail
    }

    fn read_appended(tail: &mut Tail) -> String {
        let mut bytes = Vec::new();
        tail.copy_appended_bytes(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    fn rotate_log(path: &Path, content: &str) {
        for index in (0..3).rev() {
            let _ = fs::rename(
                get_rotated_path(path, index),
                get_rotated_path(path, index + 1),
            );
        }
        fs::write(path, content).unwrap();
    }

    #[test]
    fn last_lines_are_found_across_blocks() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let long_lines = format!("{}\n", "x".repeat(BLOCK_BYTES - 1)).repeat(3);
        for text in ["", "\n", "a", "a\n\nb", "a\nb\nc\n", &long_lines] {
            fs::write(&file, text).unwrap();
            let lines: Vec<_> = text.split_inclusive('\n').collect();
            for count in 0..5 {
                let actual = read_appended(&mut open_tail(file.path(), count as u64, None));
                assert_eq!(actual, lines[lines.len().saturating_sub(count)..].concat());
            }
        }
    }

    #[test]
    fn filtered_lines_are_counted_across_rotated_files() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let long_line = format!("a{}\n", "b".repeat(2 * BLOCK_BYTES));
        let skipped_line = format!("b{}\n", "a".repeat(2 * BLOCK_BYTES));
        for content in ["a1\na2\nb\n", &long_line, &skipped_line, "a4\nb\n"] {
            rotate_log(&path, content);
        }
        let filter: LineFilter = Box::new(|line| line.starts_with(b"a"));
        let actual = read_appended(&mut open_tail(&path, 3, Some(filter)));
        assert_eq!(actual, format!("a2\n{long_line}a4\n"));
    }

    #[test]
    fn several_rotations_between_reads_lose_no_line() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        rotate_log(&path, "older\n");
        rotate_log(&path, "old\n");
        let mut tail = open_tail(&path, 0, None);
        rotate_log(&path, "1\n");
        rotate_log(&path, "2\n");
        assert_eq!(read_appended(&mut tail), "1\n2\n");
        assert_eq!(read_appended(&mut tail), "");
    }

    #[test]
    fn truncated_file_that_has_grown_again_is_read_from_its_start() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "old\n").unwrap();
        let mut tail = open_tail(file.path(), 0, None);
        fs::write(&file, "new and longer\n").unwrap();
        assert_eq!(read_appended(&mut tail), "new and longer\n");
    }

    #[test]
    fn renamed_file_is_read_until_its_successor_has_content() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let mut old_file = File::create(&path).unwrap();
        let mut tail = open_tail(&path, 0, None);
        fs::rename(&path, directory.path().join("moved")).unwrap();
        let mut new_file = File::create(&path).unwrap();
        assert_eq!(read_appended(&mut tail), "");
        old_file.write_all(b"late\n").unwrap();
        new_file.write_all(b"next\n").unwrap();
        assert_eq!(read_appended(&mut tail), "late\nnext\n");
    }
}
