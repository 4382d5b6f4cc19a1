//! Log files in the state root: readable only by their owner, and rotated by size.

use crate::daemon;
use crate::state::paths::StatePaths;
use crate::util::text::format_os_error;
use rustix::fs::OFlags;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Number of rotated files that are kept for each log.
pub const ROTATED_FILE_COUNT: usize = 3;
const PRIVATE_MODE: u32 = 0o600;

/// Returns `PATH.index`, where index 1 is the newest rotated file. Index 0 is `path` itself.
pub fn get_rotated_path(path: &Path, index: usize) -> PathBuf {
    match index {
        0 => path.to_owned(),
        _ => path.with_added_extension(index.to_string()),
    }
}

/// Opens `path` for appending, creating its directory. A new file has mode 0600.
pub(super) fn open_private_log(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    open_for_append(path)
}

/// A FIFO with no reader is an error instead of a blocking open.
fn open_for_append(path: &Path) -> io::Result<File> {
    let file = File::options()
        .append(true)
        .create(true)
        .mode(PRIVATE_MODE)
        .custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed())
        .open(path)?;
    rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

/// Removes group and other permissions from both logs and their rotated files.
///
/// Symlinks are skipped. Errors are ignored, because some filesystems have no modes.
pub(super) fn restrict_existing_logs(paths: &StatePaths) {
    for log_path in [&paths.log, &paths.events] {
        let (Some(directory), Some(log_name)) = (log_path.parent(), log_path.file_name()) else {
            continue;
        };
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .as_bytes()
                .starts_with(log_name.as_bytes())
                && let Ok(metadata) = entry.metadata()
                && metadata.is_file()
                && metadata.mode() & 0o077 != 0
            {
                let permissions = Permissions::from_mode(metadata.mode() & 0o700);
                let _ = fs::set_permissions(entry.path(), permissions);
            }
        }
    }
}

/// A log file that is renamed to `PATH.1` before a line would take it past `max_size`.
///
/// Rotation happens only between lines. If it fails, writing continues in the current file and
/// `flush` returns the error. A path that is a symlink or a special file is never rotated.
/// A file that has been deleted is created again by the next write.
pub(super) struct RotatingFile {
    file: File,
    /// Device and inode numbers of `file`.
    identity: (u64, u64),
    path: PathBuf,
    /// `None` disables rotation.
    max_size: Option<u64>,
    /// Stdout and stderr are redirected to each new file.
    redirects_output: bool,
    /// The last write ended inside a line.
    is_mid_line: bool,
    rotation_error: Option<io::Error>,
}

impl RotatingFile {
    /// `file` must have been opened from `path`, for appending.
    pub fn new(
        file: File,
        path: PathBuf,
        max_size: Option<u64>,
        redirects_output: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            identity: get_identity(&file.metadata()?),
            file,
            path,
            max_size,
            redirects_output,
            is_mid_line: false,
            rotation_error: None,
        })
    }

    /// Rotates if necessary, and returns the length of the prefix of `bytes` to write.
    fn prepare_write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(max_size) = self.max_size else {
            return Ok(bytes.len());
        };
        let first_line_length = match bytes.iter().position(|&byte| byte == b'\n') {
            Some(index) => index + 1,
            None => bytes.len(),
        };
        if self.is_mid_line {
            return Ok(first_line_length);
        }
        // The size is read each time, because other processes append to and truncate the file.
        let mut size = match fs::symlink_metadata(&self.path) {
            Ok(metadata) if !metadata.is_file() => return Ok(bytes.len()),
            Ok(metadata) => {
                if get_identity(&metadata) != self.identity {
                    self.reopen_path()?;
                }
                metadata.len()
            }
            Err(_) => self.file.metadata()?.len(),
        };
        if size > 0 && size + first_line_length as u64 > max_size {
            self.shift_files()?;
            self.reopen_path()?;
            size = 0;
        }
        let free_bytes = usize::try_from(max_size - size).unwrap_or(usize::MAX);
        let head = &bytes[..bytes.len().min(free_bytes)];
        let last_newline = head.iter().rposition(|&byte| byte == b'\n');
        Ok(last_newline.map_or(first_line_length, |index| index + 1))
    }

    /// Renames each file to the next index, up to the first unused one. Repeating this after a
    /// failure therefore discards no further file.
    fn shift_files(&self) -> io::Result<()> {
        let get_path = |index| get_rotated_path(&self.path, index);
        let unused_index = (0..ROTATED_FILE_COUNT)
            .find(|&index| get_path(index).symlink_metadata().is_err())
            .unwrap_or(ROTATED_FILE_COUNT);
        if unused_index == ROTATED_FILE_COUNT {
            // On ext4, a rename that replaces a file forces writeback of the renamed one.
            let _ = fs::remove_file(get_path(unused_index));
        }
        for index in (0..unused_index).rev() {
            fs::rename(get_path(index), get_path(index + 1))?;
        }
        Ok(())
    }

    /// Creates the file and its directory again if the file has no link left. It does not create
    /// the state root, whose deletion stops the poller.
    fn restore_deleted_file(&mut self) -> io::Result<()> {
        if self.file.metadata()?.nlink() > 0 {
            return Ok(());
        }
        if let Some(directory) = self.path.parent()
            && let Err(error) = fs::create_dir(directory)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error);
        }
        self.reopen_path()
    }

    fn reopen_path(&mut self) -> io::Result<()> {
        let file = open_for_append(&self.path)?;
        if self.redirects_output {
            daemon::redirect_output(&file)?;
        }
        self.identity = get_identity(&file.metadata()?);
        self.file = file;
        Ok(())
    }
}

impl Write for RotatingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.restore_deleted_file()?;
        let length = self.prepare_write(bytes).unwrap_or_else(|error| {
            self.rotation_error = Some(error);
            bytes.len()
        });
        let byte_count = self.file.write(&bytes[..length])?;
        if let Some(&last_byte) = bytes[..byte_count].last() {
            self.is_mid_line = last_byte != b'\n';
        }
        Ok(byte_count)
    }

    fn flush(&mut self) -> io::Result<()> {
        match self.rotation_error.take() {
            Some(error) => Err(io::Error::other(format!(
                "rotation failed: {}",
                format_os_error(&error)
            ))),
            None => Ok(()),
        }
    }
}

fn get_identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_log(max_size: u64) -> (tempfile::TempDir, PathBuf, RotatingFile) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log.out");
        let file = open_private_log(&path).unwrap();
        let log = RotatingFile::new(file, path.clone(), Some(max_size), false).unwrap();
        (directory, path, log)
    }

    fn read_files(path: &Path) -> Vec<String> {
        let read_file = |index| fs::read_to_string(get_rotated_path(path, index)).ok();
        (0..10).rev().filter_map(read_file).collect()
    }

    #[test]
    fn rotation_splits_between_lines_and_keeps_three_files() {
        let (_directory, path, mut log) = create_log(8);
        log.write_all(b"one\ntwo\nthree\nover the limit\na\nb\n")
            .unwrap();
        assert_eq!(
            read_files(&path),
            ["one\ntwo\n", "three\n", "over the limit\n", "a\nb\n"]
        );
        log.write_all(b"c\nd\ne\n").unwrap();
        assert_eq!(
            read_files(&path),
            ["three\n", "over the limit\n", "a\nb\nc\nd\n", "e\n"]
        );
    }

    #[test]
    fn partial_line_is_completed_in_the_same_file() {
        let (_directory, path, mut log) = create_log(4);
        log.write_all(b"abc").unwrap();
        log.write_all(b"def\ng\n").unwrap();
        assert_eq!(read_files(&path), ["abcdef\n", "g\n"]);
    }

    #[test]
    fn failed_rotation_is_reported_and_loses_no_line() {
        let (_directory, path, mut log) = create_log(2);
        let obstruction = get_rotated_path(&path, ROTATED_FILE_COUNT);
        fs::create_dir(&obstruction).unwrap();
        log.write_all(b"a\nb\nc\nd\ne\n").unwrap();
        assert!(
            log.flush()
                .unwrap_err()
                .to_string()
                .contains("rotation failed")
        );
        fs::remove_dir(&obstruction).unwrap();
        log.write_all(b"f\n").unwrap();
        log.flush().unwrap();
        assert_eq!(read_files(&path), ["a\n", "b\n", "c\nd\ne\n", "f\n"]);
    }

    #[test]
    fn symlink_is_not_rotated() {
        let (directory, path, mut log) = create_log(2);
        fs::rename(&path, directory.path().join("target")).unwrap();
        std::os::unix::fs::symlink("target", &path).unwrap();
        log.write_all(b"a\nb\n").unwrap();
        assert_eq!(read_files(&path), ["a\nb\n"]);
    }
}
