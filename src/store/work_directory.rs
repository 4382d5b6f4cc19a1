//! Where a job that claims nothing keeps its `{out}` directories.

use super::JobContext;
use super::workspace::Workspace;
use crate::config::user::UserAccount;
use crate::fs::dir::Dir;
use crate::fs::transfer::is_transfer_remnant;
use crate::ledger::Ledger;
use crate::model::{Input, StateKind};
use crate::state::paths::StatePaths;
use crate::util::generate_random;
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::{Access, Mode};
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Holds the workspace of a job whose `--user` cannot enter the state root. It survives a reboot.
const SHARED_TEMP_DIRECTORY: &str = "/var/tmp";
const TEMP_PREFIX: &str = "poll-work-";

/// Returns the absolute path of the job's workspace, after checking that it can be used.
pub fn resolve_workspace_path(context: &JobContext) -> Result<PathBuf> {
    let job = &context.job;
    let Some(work_directory) = &job.work_directory else {
        let path = std::path::absolute(&context.paths.work_directory)?;
        if let Some(user) = &job.user
            && let Some(root) = path.parent()
            && find_closed_ancestor(root, user).is_some()
        {
            let name = format!("{TEMP_PREFIX}{:016x}", generate_random());
            return Ok(Path::new(SHARED_TEMP_DIRECTORY).join(name));
        }
        return Ok(path);
    };
    let work_directory = std::path::absolute(work_directory)?;
    let existing = work_directory.ancestors().find(|path| path.exists());
    // With the trailing component, a file gives ENOTDIR.
    let existing = existing.unwrap_or(&work_directory).join(".");
    rustix::fs::access(&existing, Access::WRITE_OK).with_path_context(
        "use the work directory",
        &work_directory,
        "make it a writable directory, or choose another with --work-dir",
    )?;
    if let Some(user) = &job.user {
        let closed = find_closed_ancestor(&work_directory, user);
        ensure!(
            closed.is_none(),
            "user {} cannot reach the work directory, because it cannot enter {}; choose another with --work-dir",
            user.name,
            escape_for_display(closed.unwrap_or_default())
        );
    }
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    let mut name = utf8_percent_encode(&job.name, ESCAPED).to_string();
    name.truncate(crate::fs::dir::NAME_MAX);
    Ok(work_directory.join(name))
}

/// Returns a directory on the way to `path` whose mode does not let `user` enter it.
fn find_closed_ancestor(path: &Path, user: &UserAccount) -> Option<PathBuf> {
    let canonical = path.ancestors().find_map(|path| path.canonicalize().ok())?;
    let mut ancestors = path.ancestors().chain(canonical.ancestors());
    let closed = ancestors.find(|ancestor| {
        ancestor.metadata().is_ok_and(|metadata| {
            let search_bit = match (
                metadata.uid() == user.uid,
                user.groups.contains(&metadata.gid()),
            ) {
                (true, _) => 0o100,
                (false, true) => 0o010,
                (false, false) => 0o001,
            };
            metadata.mode() & search_bit == 0
        })
    });
    closed.map(Path::to_owned)
}

/// Returns true if `path` is a workspace in the shared temporary directory.
pub fn is_temporary_workspace(path: &Path) -> bool {
    let name = path.strip_prefix(SHARED_TEMP_DIRECTORY).ok();
    name.and_then(Path::to_str)
        .is_some_and(|name| name.starts_with(TEMP_PREFIX))
}

/// Opens the workspace at `path`, creating it if necessary. If it `is_for_other_user`, anyone may
/// enter it, and nobody may list it.
pub fn create_workspace(path: &Path, is_for_other_user: bool) -> io::Result<Workspace> {
    let mode = if is_for_other_user { 0o711 } else { 0o700 };
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    let workspace = open_workspace(path)?;
    if is_for_other_user {
        rustix::fs::fchmod(&workspace.dir, Mode::from_raw_mode(mode))?;
    }
    Ok(workspace)
}

/// Opens the existing workspace at `path`.
pub fn open_workspace(path: &Path) -> io::Result<Workspace> {
    if !is_temporary_workspace(path) {
        return Workspace::new(Dir::open(path)?, 0o700);
    }
    // Any user can create this name once it has been removed.
    let name = path.file_name().unwrap_or_default();
    let dir = Dir::open(Path::new(SHARED_TEMP_DIRECTORY))?.open_child(name)?;
    if rustix::fs::fstat(&dir)?.st_uid != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    Workspace::new(dir, 0o700)
}

/// Removes what earlier pollers left in the state root's work directory and no item refers to.
pub fn clean_work_directory(paths: &StatePaths, ledger: &Ledger) {
    let Ok(dir) = Dir::open(&paths.work_directory) else {
        return;
    };
    let entries = dir.list_entries().unwrap_or_default();
    if entries.is_empty() {
        return;
    }
    let Ok(open_ids) = list_open_ids(ledger) else {
        return;
    };
    for (name, _) in entries {
        // An entry whose name starts with a dot belongs to an executor or to an unfinished move.
        let is_hidden = name.as_encoded_bytes().starts_with(b".");
        let id = Path::new(&name).file_prefix().map(OsStr::to_owned);
        let is_unused_output =
            !is_hidden && id.is_some_and(|id| id.len() == 24 && !open_ids.contains(&id));
        if is_unused_output || open_ids.is_empty() && is_transfer_remnant(&name) {
            let _ = dir.remove_tree(&name);
        }
    }
}

/// Returns the ids of the items that may have an `{out}` in use.
fn list_open_ids(ledger: &Ledger) -> Result<HashSet<OsString>> {
    let mut ids = HashSet::new();
    for job in ledger.list_jobs()? {
        for kind in [StateKind::Running, StateKind::Succeeded] {
            ledger.visit_items(job.id, kind, |item| _ = ids.insert(item.id.into()))?;
        }
        // The `{out}` of a failed run may hold the only copy of a kept input.
        for kind in [StateKind::Waiting, StateKind::Retrying, StateKind::Failing] {
            ledger.visit_items(job.id, kind, |item| {
                if item.output_directory.is_some() && matches!(item.input, Input::InPlace(_)) {
                    ids.insert(item.id.into());
                }
            })?;
        }
    }
    Ok(ids)
}
