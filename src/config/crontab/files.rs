//! Finds and reads the files of crontab paths.

use super::{CrontabFormat, CrontabPath};
use crate::config::text_file::read_text_file;
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, ensure};
use std::collections::HashSet;
use std::path::{Path, PathBuf};

/// The extensions of files that are meant to be skipped, besides those of package managers.
const BACKUP_EXTENSIONS: [&str; 4] = ["bak", "disabled", "old", "orig"];

/// One crontab, not yet parsed.
pub struct CrontabFile {
    pub path: PathBuf,
    pub format: CrontabFormat,
    pub content: Vec<u8>,
}

/// The crontabs of all paths.
pub struct CrontabFiles {
    pub files: Vec<CrontabFile>,
    /// One for each file that was skipped for its name, unless it is hidden or a backup.
    pub warnings: Vec<String>,
}

impl CrontabFiles {
    /// Reads the files of `crontabs`, in order.
    pub fn read_paths(crontabs: &[CrontabPath]) -> Result<Self> {
        let (mut files, mut skipped_paths) = (Vec::new(), Vec::new());
        let mut loaded_paths = HashSet::new();
        for CrontabPath { path, format } in crontabs {
            for path in list_files(path, &mut skipped_paths)? {
                ensure!(
                    loaded_paths.insert(path.canonicalize().unwrap_or(path.clone())),
                    "the crontab {} is given twice, so its commands would run twice; remove one",
                    escape_for_display(&path)
                );
                let content = read_text_file(&path, "the crontab", "check its path and mode")?;
                ensure!(
                    !content.is_empty() || path.is_file(),
                    "the crontab {} is a pipe or device with no content; save the crontab to a file",
                    escape_for_display(&path)
                );
                let format = *format;
                files.push(CrontabFile {
                    path,
                    format,
                    content,
                });
            }
        }
        // A file that its directory skips may also be given by its own path.
        skipped_paths.retain(|path| {
            path.canonicalize()
                .is_ok_and(|path| !loaded_paths.contains(&path))
        });
        let warnings = skipped_paths.iter().map(|path| {
            format!(
                "{} is skipped, as cron skips it; name it with only letters, digits, _ and -, or give its own path",
                escape_for_display(path)
            )
        });
        Ok(Self {
            files,
            warnings: warnings.collect(),
        })
    }
}

/// Returns `path`, or for a directory the files in it that Debian's cron reads from `/etc/cron.d`:
/// those named with only letters, digits, `_` and `-`. Appends its other files to `skipped_paths`,
/// except hidden ones and backups.
fn list_files(path: &Path, skipped_paths: &mut Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut entries = std::fs::read_dir(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .with_path_context("list the crontabs in", path, "check its mode")?;
    entries.sort_by_cached_key(|entry| entry.file_name());
    let mut paths = Vec::new();
    for entry in entries.iter().filter(|entry| entry.path().is_file()) {
        let name = entry.file_name();
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
        if name.as_encoded_bytes().iter().all(is_plain) {
            paths.push(entry.path());
        } else if !is_hidden_or_backup(&name.to_string_lossy()) {
            skipped_paths.push(entry.path());
        }
    }
    Ok(paths)
}

fn is_hidden_or_backup(name: &str) -> bool {
    let (_, extension) = name.rsplit_once('.').unwrap_or_default();
    name.starts_with(['.', '#'])
        || name.ends_with('~')
        || BACKUP_EXTENSIONS.contains(&extension)
        || ["dpkg-", "ucf-", "rpm"]
            .iter()
            .any(|prefix| extension.starts_with(prefix))
}
