//! Clears `.working` of what belongs to no claim: stray entries, which a command has created beside
//! its directories as with `>"$POLL_OUT.gz"`, and the journal entries of interrupted moves.

use super::directory::OpenDirectory;
use super::layout::{parse_entry_name, parse_stray_name};
use crate::store::destination::Destinations;
use crate::store::log_warning;
use crate::store::mounts::MountMonitor;
use crate::util::lock_mutex;
use crate::util::text::{escape_for_display, format_os_error};
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

/// The names of stray entries, by the id or group that they start with.
pub type StrayEntries = HashMap<String, Vec<OsString>>;

/// What the next sweep has to do.
#[derive(Default)]
pub struct SweepState {
    /// Whether no run has ended since the last sweep.
    pub is_clean: bool,
    /// The journal entries that the last recovery found.
    journal_names: Vec<OsString>,
    /// The ids and groups that it found. A move of any of them may need one of those entries.
    journal_keys: HashSet<String>,
}

impl SweepState {
    /// Schedules the removal of `journal_names` for when `.working` has no entry of `keys`.
    pub fn inherit_journals<'a>(
        &mut self,
        journal_names: Vec<OsString>,
        keys: impl Iterator<Item = &'a String>,
    ) {
        if !journal_names.is_empty() {
            self.journal_keys = keys.cloned().collect();
        }
        self.journal_names = journal_names;
    }
}

fn group_stray_entries(names: &[OsString]) -> StrayEntries {
    let mut strays = StrayEntries::new();
    for name in names {
        if let Some(key) = parse_stray_name(name) {
            strays.entry(key.to_owned()).or_default().push(name.clone());
        }
    }
    strays
}

impl OpenDirectory {
    fn list_working_names(&self) -> io::Result<Vec<OsString>> {
        let entries = self.get_working().open_subdirectory("")?.list_entries()?;
        Ok(entries.into_iter().map(|(name, _)| name).collect())
    }

    /// Lists the stray entries of `.working`.
    pub fn list_stray_entries(&self) -> io::Result<StrayEntries> {
        Ok(group_stray_entries(&self.list_working_names()?))
    }

    /// Moves the stray entry `name` to the failed directory, logs that, and returns its new path.
    pub fn move_stray_entry(&self, name: &OsStr) -> io::Result<PathBuf> {
        let failed = Destinations::new(Some(&self.root))
            .open_destination(&self.config.failed, Path::new(""))?;
        let transfer = self.create_transfer(self.get_working(), name, &failed.dir);
        let path = failed.dir.path.join(transfer.move_entry(name)?.name);
        log_warning(
            &self.context,
            format_args!(
                "a command wrote beside {{out}}, which is a directory; that is not a result, and was moved to {}",
                escape_for_display(&path)
            ),
        );
        Ok(path)
    }

    /// Returns true while journal entries of an earlier poller await removal. Does no I/O.
    pub fn has_inherited_journals(&self) -> bool {
        !lock_mutex(&self.state).sweep.journal_names.is_empty()
    }

    /// Sweeps `.working`, if a run has ended or a journal entry is left since the last sweep. An
    /// error is logged, and the sweep is repeated after the next run.
    pub fn sweep_working(&self, mounts: &MountMonitor) {
        let is_clean = lock_mutex(&self.state).sweep.is_clean;
        if is_clean && !self.has_inherited_journals()
            || self.needs_recovery()
            || self.lock.check_ownership(&self.config.path).is_err()
            || mounts.check_mounts().is_err()
        {
            return;
        }
        lock_mutex(&self.state).sweep.is_clean = true;
        if let Err(error) = self.remove_unowned_entries() {
            log_warning(
                &self.context,
                format_args!(
                    "cannot clear {} of stray entries: {}",
                    escape_for_display(&self.get_working().path),
                    format_os_error(&error)
                ),
            );
        }
    }

    fn remove_unowned_entries(&self) -> io::Result<()> {
        let names = self.list_working_names()?;
        let present_keys: HashSet<_> = names
            .iter()
            .filter_map(|name| Some(parse_entry_name(name)?.0))
            .collect();
        let journal_names = {
            let sweep = &mut lock_mutex(&self.state).sweep;
            sweep
                .journal_keys
                .retain(|key| present_keys.contains(key.as_str()));
            match sweep.journal_keys.is_empty() {
                true => std::mem::take(&mut sweep.journal_names),
                false => Vec::new(),
            }
        };
        for name in journal_names {
            self.get_working().remove_tree(&name)?;
        }
        for (key, stray_names) in group_stray_entries(&names) {
            // A command that still runs may be using them as temporary files.
            if present_keys.contains(key.as_str()) {
                lock_mutex(&self.state).sweep.is_clean = false;
                continue;
            }
            for name in stray_names {
                if self.get_working().find_entry(&name)?.is_some() {
                    self.move_stray_entry(&name)?;
                }
            }
        }
        Ok(())
    }
}
