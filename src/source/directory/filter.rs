//! Classifies a path by its name and type alone. Does no I/O.

use super::names::is_skipped_name;
use crate::config::directory::{DirectoryConfig, FilterConfig, Glob};
use crate::store::claimed::WORKING_DIRECTORY;
use anyhow::Result;
use globset::GlobSet;
use rustix::fs::FileType;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Leaves room for the directory's own path within the kernel's limit of 4096.
const MAX_PATH_BYTES: usize = 3000;
/// Recovering a claim takes a descriptor for each level, and a sender must not exhaust them.
const MAX_DEPTH: usize = 64;
/// The prefix of staged claims and partial copies.
const STORE_PREFIX: &[u8] = b".poll-";

/// What a path is to one job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryClass {
    /// A file, or with `--directories` a tree, that the job selects.
    Item,
    /// A directory that the job searches.
    Subdirectory,
    /// A sidecar of any job on the directory.
    Sidecar,
    /// The marker of any job on the directory.
    Marker,
    /// An item or subdirectory of the job with this index in `DirectoryConfig::sibling_jobs`.
    Sibling(usize),
    /// A destination, or one of the poller's own files.
    Reserved,
    /// No job selects it, for this reason.
    Skipped(&'static str),
}

/// The compiled filter of one job.
struct Rules {
    config: FilterConfig,
    include: GlobSet,
    exclude: GlobSet,
    /// The `--include` patterns that have no wildcard, in lower case.
    literal_includes: Vec<String>,
}

impl Rules {
    fn new(config: &FilterConfig) -> Result<Self> {
        let compile = |globs: &[Glob]| GlobSet::new(globs.iter().map(|glob| &glob.pattern));
        let patterns = config.include.iter().map(|glob| glob.pattern.glob());
        let is_literal = |pattern: &&str| {
            let rest = pattern.strip_prefix("**/").unwrap_or(pattern);
            !rest.contains(['*', '?', '[', '{', '\\'])
        };
        Ok(Self {
            include: compile(&config.include)?,
            exclude: compile(&config.exclude)?,
            literal_includes: patterns.filter(is_literal).map(str::to_owned).collect(),
            config: config.clone(),
        })
    }

    /// Returns true if `path` has a skipped name that no `--include` spells out.
    fn has_skipped_name(&self, path: &str, is_searched: bool) -> bool {
        if self.config.all_files || !path.split('/').any(is_skipped_name) {
            return false;
        }
        let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
        let names_path = |literal: &String| match literal.strip_prefix("**/") {
            Some(rest) => !is_searched && rest == name && !parent.split('/').any(is_skipped_name),
            None if is_searched => literal
                .strip_prefix(path)
                .is_some_and(|rest| rest.starts_with('/')),
            None => literal == path,
        };
        !self.literal_includes.iter().any(names_path)
    }

    /// Returns why the job neither takes nor searches `path`, which is in lower case.
    fn get_skip_reason(&self, path: &str, is_directory: bool) -> Option<&'static str> {
        let takes_directories = self.config.takes_directories;
        let is_searched = is_directory && !takes_directories;
        let is_nested = path.contains('/');
        let is_excluded = || {
            let mut ancestors = path.match_indices('/').map(|(index, _)| &path[..index]);
            self.exclude.is_match(path) || ancestors.any(|ancestor| self.exclude.is_match(ancestor))
        };
        if self.has_skipped_name(path, is_searched) {
            Some("a hidden, temporary or system name (see --all-files)")
        } else if takes_directories && (!is_directory || is_nested) {
            Some("not a directory (see --directories)")
        } else if !self.config.recursive && (is_searched || is_nested) {
            Some("a subdirectory (see --recursive)")
        } else if !self.exclude.is_empty() && is_excluded() {
            Some("matches --exclude")
        } else if !is_searched && !self.include.is_empty() && !self.include.is_match(path) {
            Some("does not match --include")
        } else {
            None
        }
    }
}

/// The filters of all jobs on one directory, as one of them sees it.
pub struct Filter {
    /// An entry belongs to the first job that selects it.
    rules: Vec<Rules>,
    own_index: usize,
    reserved_paths: Vec<PathBuf>,
}

impl Filter {
    /// Compiles the filters of `config.sibling_jobs`.
    pub fn new(config: &DirectoryConfig) -> Result<Self> {
        let mut rules = config
            .sibling_jobs
            .iter()
            .map(Rules::new)
            .collect::<Result<Vec<_>>>()?;
        let own_index = rules
            .iter()
            .position(|rules| rules.config == config.selection);
        let own_index = own_index.unwrap_or(rules.len());
        if own_index == rules.len() {
            rules.push(Rules::new(&config.selection)?);
        }
        Ok(Self {
            rules,
            own_index,
            reserved_paths: config.reserved_paths.clone(),
        })
    }

    /// Returns the settings of the job whose entry has this `class`.
    pub fn get_owner(&self, class: EntryClass) -> Option<&FilterConfig> {
        match class {
            EntryClass::Item => Some(&self.rules[self.own_index].config),
            EntryClass::Sibling(index) => Some(&self.rules[index].config),
            _ => None,
        }
    }

    /// Classifies the relative `path`.
    pub fn classify_entry(&self, path: &Path, file_type: FileType) -> EntryClass {
        let name = path.file_name().unwrap_or_default();
        let is_reserved = |reserved: &PathBuf| reserved.as_os_str() == path.as_os_str();
        if name == WORKING_DIRECTORY
            || name.as_bytes().starts_with(STORE_PREFIX)
            || self.reserved_paths.iter().any(is_reserved)
        {
            return EntryClass::Reserved;
        }
        let is_directory = file_type == FileType::Directory;
        if !is_directory {
            if file_type != FileType::RegularFile {
                return EntryClass::Skipped("not a regular file");
            }
            for Rules { config, .. } in &self.rules {
                if !config.takes_directories && config.marker.as_deref() == Some(name) {
                    return EntryClass::Marker;
                }
                if config.sidecars.iter().any(|sidecar| sidecar.matches(name)) {
                    return EntryClass::Sidecar;
                }
            }
        }
        if path.as_os_str().len() > MAX_PATH_BYTES {
            return EntryClass::Skipped("its path is longer than 3000 bytes");
        }
        if is_directory && path.iter().count() > MAX_DEPTH {
            return EntryClass::Skipped("a directory more than 64 levels deep");
        }
        self.find_selecting_job(path, is_directory)
    }

    fn find_selecting_job(&self, path: &Path, is_directory: bool) -> EntryClass {
        let lower = path.to_string_lossy().to_lowercase();
        let selects = |rules: &Rules| rules.get_skip_reason(&lower, is_directory).is_none();
        let takes =
            |rules: &Rules| rules.config.takes_directories == is_directory && selects(rules);
        match self.rules.iter().position(takes) {
            Some(_)
                if is_directory && self.reserved_paths.iter().any(|own| own.starts_with(path)) =>
            {
                return EntryClass::Reserved;
            }
            Some(index) if index == self.own_index => return EntryClass::Item,
            Some(index) => return EntryClass::Sibling(index),
            None => {}
        }
        match self.rules[self.own_index].get_skip_reason(&lower, is_directory) {
            None => EntryClass::Subdirectory,
            Some(reason) => match self.rules.iter().position(selects) {
                Some(index) => EntryClass::Sibling(index),
                None => EntryClass::Skipped(reason),
            },
        }
    }
}
