//! Replaces the symlinks among a run's results that would dangle once the run is finalized.

use super::directory::OpenDirectory;
use super::inspection::Inspection;
use super::layout::ClaimedItem;
use crate::fs::attributes::GroupPolicy;
use crate::fs::copy::copy_tree;
use crate::fs::dir::{get_file_type, split_path};
use crate::fs::tree::visit_tree;
use crate::model::Item;
use rustix::fs::{self, Mode};
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

/// Returns the entry of `.working` that holds the relative `path`.
fn get_run_directory(path: &Path) -> &OsStr {
    path.iter().next().unwrap_or_default()
}

impl OpenDirectory {
    /// Replaces each result or leftover that is a symlink into the directories of the run of
    /// `items` with a copy of its target. A relative symlink to another entry that is published
    /// from the same directory stays. Can be repeated.
    pub fn replace_transient_links(
        &self,
        items: &[Item],
        inspection: &Inspection,
    ) -> io::Result<()> {
        let link_paths = self.list_created_links(inspection)?;
        if link_paths.is_empty() {
            return Ok(());
        }
        let working_path = self.get_working().path.canonicalize()?;
        let claim_names = inspection
            .claims
            .iter()
            .map(|claim| OsStr::new(&claim.name));
        let output_names = inspection.outputs.iter().map(|output| &*output.name);
        let run_directories: HashSet<_> = claim_names.chain(output_names).collect();
        let input_paths = self.list_input_paths(items);
        let temporary_name = OsString::from(format!(".poll-{}.partial", items[0].id));
        for link_path in link_paths {
            let absolute_path = working_path.join(&link_path);
            let Ok(resolved) = absolute_path.canonicalize() else {
                continue;
            };
            let Ok(target_path) = resolved.strip_prefix(&working_path) else {
                continue;
            };
            let target_directory = get_run_directory(target_path);
            // A directory cannot be copied into itself.
            if !run_directories.contains(target_directory) || link_path.starts_with(target_path) {
                continue;
            }
            if target_directory != get_run_directory(&link_path)
                || target_path
                    .ancestors()
                    .any(|path| input_paths.contains(path))
                || absolute_path.read_link()?.is_absolute()
            {
                self.replace_link(&link_path, target_path, &temporary_name)?;
            }
        }
        Ok(())
    }

    /// Returns the paths in `.working` of the symlinks that the run has created.
    fn list_created_links(&self, inspection: &Inspection) -> io::Result<Vec<PathBuf>> {
        let mut link_paths = Vec::new();
        for created in inspection.list_created() {
            for (name, _) in created
                .entries
                .iter()
                .filter(|(_, file_type)| !file_type.is_file())
            {
                let path = created.get_path().join(name);
                visit_tree(self.get_working(), path.as_os_str(), |entry| {
                    if get_file_type(entry.stat).is_symlink() {
                        link_paths.push(path.iter().chain(entry.relative_path).collect());
                    }
                    Ok(())
                })?;
            }
        }
        Ok(link_paths)
    }

    /// Returns the paths in `.working` of the inputs and sidecars of `items`.
    fn list_input_paths(&self, items: &[Item]) -> HashSet<PathBuf> {
        let mut paths = HashSet::new();
        for item in items {
            let Some(claim_name) = item.get_claim_name() else {
                continue;
            };
            let path = Path::new(&claim_name).join(&item.name);
            for sidecar in self.list_sidecars(item) {
                paths.insert(path.with_file_name(sidecar.name));
            }
            paths.insert(path);
        }
        paths
    }

    /// Copies `target_path` to `temporary_name`, and renames that to `link_path`. All are relative
    /// to `.working`.
    fn replace_link(
        &self,
        link_path: &Path,
        target_path: &Path,
        temporary_name: &OsStr,
    ) -> io::Result<()> {
        let working = self.get_working();
        let (source_path, source_name) = split_path(target_path);
        let source = working.open_subdirectory(source_path)?;
        working.remove_tree(temporary_name)?;
        copy_tree(
            &source,
            source_name,
            working,
            temporary_name,
            GroupPolicy::Preserve,
        )?;
        let (parent_path, link_name) = split_path(link_path);
        let parent = working.open_subdirectory(parent_path)?;
        let mode = Mode::from_raw_mode(fs::fstat(&parent)?.st_mode);
        let is_read_only = !mode.contains(Mode::WUSR);
        if is_read_only {
            fs::fchmod(&parent, mode | Mode::WUSR)?;
        }
        // An exchange also works for a directory, and never leaves the name without an entry.
        let flags = fs::RenameFlags::EXCHANGE;
        if fs::renameat_with(working, temporary_name, &parent, link_name, flags).is_err() {
            if get_file_type(&working.stat_entry(temporary_name)?).is_dir() {
                parent.remove_tree(link_name)?;
            }
            fs::renameat(working, temporary_name, &parent, link_name)?;
        }
        if is_read_only {
            fs::fchmod(&parent, mode)?;
        }
        working.remove_tree(temporary_name)
    }
}
