//! Moves what a command has created to a destination, as if it had been written there.

use super::destination::{OpenDestination, add_path};
use super::workspace::{CreatedEntries, Workspace};
use crate::fs::attributes::GroupPolicy;
use crate::fs::dir::{Dir, check_depth, get_file_type, split_path};
use crate::fs::naming::{find_free_number, format_numbered_name};
use crate::fs::transfer::Transfer;
use rustix::fs::{Access, AtFlags, FileType, accessat};
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

/// The entries that move from one directory to another.
struct Level {
    /// Relative to the workspace.
    source_path: PathBuf,
    /// Relative to the destination.
    target_path: PathBuf,
    /// Each name, and whether it is taken in the target directory.
    names: Vec<(OsString, bool)>,
    /// Whether the source is a result that is merged into a directory of the same name.
    is_merged: bool,
}

/// The names and stems of the entries whose names are taken.
#[derive(Default)]
struct Conflicts<'a>(HashSet<&'a OsStr>);

impl<'a> Conflicts<'a> {
    fn add_name(&mut self, name: &'a OsStr) {
        self.0.extend([name, get_stem(name)]);
    }

    /// Returns true if `name` is taken or belongs with one that is, as `a.log` and `a.csv.log` do
    /// with `a.csv`.
    fn needs_number(&self, name: &OsStr) -> bool {
        self.0.contains(name) || self.0.contains(get_stem(name))
    }
}

/// Returns `name` without its last extension.
pub fn get_stem(name: &OsStr) -> &OsStr {
    Path::new(name).file_stem().unwrap_or(name)
}

/// Moves `results`, which are of one run, to `destination`. Directories merge. Entries whose names
/// are taken, and those with the same stem, all get one number, which is returned.
///
/// `input_name` is that of an input which goes to `destination` next. If it is taken, the number
/// is free for it too.
pub fn publish_results(
    workspace: &Workspace,
    results: &[&CreatedEntries],
    destination: &OpenDestination,
    input_name: Option<&OsStr>,
) -> io::Result<u64> {
    let publisher = Publisher {
        workspace,
        destination,
    };
    publisher
        .publish_results(results, input_name)
        .map_err(|error| add_path(&destination.dir.path, &error))
}

struct Publisher<'a> {
    workspace: &'a Workspace,
    destination: &'a OpenDestination,
}

impl Publisher<'_> {
    fn publish_results(
        &self,
        results: &[&CreatedEntries],
        input_name: Option<&OsStr>,
    ) -> io::Result<u64> {
        let target = &self.destination.dir;
        let mut levels = Vec::new();
        for created in results {
            let level = Level {
                source_path: created.get_path(),
                target_path: PathBuf::new(),
                names: Vec::new(),
                is_merged: false,
            };
            self.plan_level(level, &created.entries, target, &mut levels)?;
        }
        let mut conflicts = Conflicts::default();
        for (name, is_taken) in levels.iter().flat_map(|level| &level.names) {
            if *is_taken {
                conflicts.add_name(name);
            }
        }
        let mut taken_input_name = None;
        if let Some(name) = input_name
            && target.find_entry(name)?.is_some()
        {
            conflicts.add_name(name);
            taken_input_name = Some(name);
        }

        // A repetition after a failure sees only some of the results, so it reuses the number.
        let mut record_name = results[0].directory_name.clone();
        record_name.push(".number");
        let name_count: usize = levels.iter().map(|level| level.names.len()).sum();
        let mut number = 0;
        if !conflicts.0.is_empty() {
            let record = self.workspace.dir.read_file(&record_name)?;
            number = match record.and_then(|text| str::from_utf8(&text).ok()?.parse().ok()) {
                Some(number) => number,
                None => self.choose_number(&levels, &conflicts, taken_input_name)?,
            };
            if name_count > 1 {
                let _ = self
                    .workspace
                    .dir
                    .write_file(&record_name, number.to_string().as_bytes());
            }
        }
        for level in &levels {
            self.move_level(level, &conflicts, number)?;
        }
        if number > 0 {
            self.workspace.dir.remove_tree(&record_name)?;
        }
        Ok(number)
    }

    /// Appends `level` to `levels`, after a level for each of `entries` that merges.
    fn plan_level(
        &self,
        mut level: Level,
        entries: &[(OsString, FileType)],
        target: &Dir,
        levels: &mut Vec<Level>,
    ) -> io::Result<()> {
        check_depth(level.target_path.iter().count())?;
        for (name, file_type) in entries {
            let mut target_name = name.clone();
            let mut existing = target.find_entry(name)?;
            let is_taken = existing.is_some();
            let mut number = 0;
            while file_type.is_dir() && existing.is_some_and(|stat| !get_file_type(&stat).is_dir())
            {
                number += 1;
                target_name = format_numbered_name(name, number);
                existing = target.find_entry(&target_name)?;
            }
            if !file_type.is_dir() || existing.is_none() {
                level.names.push((name.clone(), is_taken));
                continue;
            }
            let parent = self.workspace.dir.open_subdirectory(&level.source_path)?;
            let child_entries = parent.open_writable_child(name)?.list_entries()?;
            let child_level = Level {
                source_path: level.source_path.join(name),
                target_path: level.target_path.join(&target_name),
                names: Vec::new(),
                is_merged: true,
            };
            drop(parent);
            let child_target = target.open_child(&target_name)?;
            if accessat(&child_target, c".", Access::WRITE_OK, AtFlags::empty()).is_err() {
                // An earlier result may be read-only, as the directories of an archive often are.
                target.open_writable_child(&target_name)?;
            }
            self.plan_level(child_level, &child_entries, &child_target, levels)?;
        }
        // While any entry is left, so is one whose conflict gives it its number.
        level.names.sort_by_key(|(_, is_taken)| *is_taken);
        levels.push(level);
        Ok(())
    }

    fn choose_number(
        &self,
        levels: &[Level],
        conflicts: &Conflicts,
        input_name: Option<&OsStr>,
    ) -> io::Result<u64> {
        let target = &self.destination.dir;
        let mut paths: Vec<(&Path, &OsStr)> = Vec::new();
        paths.extend(input_name.map(|name| (Path::new(""), name)));
        for level in levels {
            for (name, _) in &level.names {
                if conflicts.needs_number(name) {
                    paths.push((&level.target_path, name));
                }
            }
        }
        find_free_number(|number| {
            if number == 0 {
                return Ok(true);
            }
            for (parent, name) in &paths {
                let path = parent.join(format_numbered_name(name, number));
                if target.find_entry(path.as_os_str())?.is_some() {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    fn move_level(&self, level: &Level, conflicts: &Conflicts, number: u64) -> io::Result<()> {
        let source = self.workspace.dir.open_subdirectory(&level.source_path)?;
        let merge_target;
        let mut target = self.destination;
        if level.is_merged {
            merge_target = OpenDestination::new(target.dir.open_subdirectory(&level.target_path)?);
            target = &merge_target;
        }
        for (name, _) in &level.names {
            let name_number = if conflicts.needs_number(name) {
                number
            } else {
                0
            };
            let new_name = format_numbered_name(name, name_number);
            let transfer = Transfer {
                source: &source,
                name,
                target: &target.dir,
                journal: &self.workspace.dir,
            };
            match target.get_inheritance()?.apply_to_tree(&source, name)? {
                GroupPolicy::Preserve => transfer.move_entry(&new_name)?,
                GroupPolicy::Inherit => transfer.move_by_copy(&new_name, GroupPolicy::Inherit)?,
            };
        }
        if level.is_merged {
            let (parent, name) = split_path(&level.source_path);
            self.workspace
                .dir
                .open_subdirectory(parent)?
                .remove_directory(name)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::tree::visit_tree;
    use crate::store::workspace::ExpectedPaths;

    /// Publishes `results` to a directory that holds `existing`, and returns its files.
    fn publish(
        existing: &[&str],
        results: &[&str],
        input_name: Option<&str>,
    ) -> io::Result<Vec<String>> {
        let temp_directory = tempfile::tempdir()?;
        let root = Dir::open(temp_directory.path())?;
        for (directory, paths) in [("done", existing), ("work/out", results)] {
            for path in paths
                .iter()
                .map(|path| root.path.join(directory).join(path))
            {
                std::fs::create_dir_all(path.parent().unwrap())?;
                std::fs::write(path, "")?;
            }
        }
        let workspace = Workspace::new(root.open_subdirectory("work")?, 0o700)?;
        let listing = workspace.list_directory("out".as_ref(), &ExpectedPaths::default())?;
        let destination = OpenDestination::new(root.open_subdirectory("done")?);
        let input_name = input_name.map(OsStr::new);
        publish_results(&workspace, &[&listing.created[0]], &destination, input_name)?;
        workspace.dir.remove_directory("out".as_ref())?;
        root.remove_directory("work".as_ref())?;
        let mut files = Vec::new();
        visit_tree(&root, "done".as_ref(), |entry| {
            if get_file_type(entry.stat).is_file() {
                files.push(entry.relative_path.display().to_string());
            }
            Ok(())
        })?;
        files.retain(|path| !existing.contains(&path.as_str()));
        Ok(files)
    }

    #[test]
    fn conflicting_results_get_one_number_that_is_free_for_all() -> io::Result<()> {
        let published = publish(&["a.csv", "a.1.csv", "d/b"], &["a.csv", "d/b"], None)?;
        assert_eq!(published, ["a.2.csv", "d/b.2"]);
        Ok(())
    }

    #[test]
    fn result_with_a_conflicting_stem_is_numbered_and_others_are_not() -> io::Result<()> {
        let published = publish(&["a.csv"], &["a.csv", "a.errors", "b.csv"], None)?;
        assert_eq!(published, ["a.1.csv", "a.1.errors", "b.csv"]);
        Ok(())
    }

    #[test]
    fn result_gets_the_number_of_its_input() -> io::Result<()> {
        assert_eq!(publish(&["a.wav"], &["a.mp3"], Some("a.wav"))?, ["a.1.mp3"]);
        Ok(())
    }

    #[test]
    fn directory_merges_with_a_numbered_one_if_a_file_has_its_name() -> io::Result<()> {
        assert_eq!(publish(&["d", "d.1/a"], &["d/e/b"], None)?, ["d.1/e/b"]);
        Ok(())
    }
}
