//! The settings of a job that reads a directory.

use super::spec::JobSpec;
use super::values::{resolve_path, serialize_as_text};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// What happens to an input after its command succeeds.
#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum After {
    /// Move it to the done directory
    #[default]
    Move,
    /// Delete it
    Delete,
    /// Leave it in place, and record its version
    Keep,
}

/// The value of `--include` or `--exclude`.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob {
    text: String,
    /// Matches lower-cased paths relative to the job's directory.
    pub pattern: globset::Glob,
}

impl std::str::FromStr for Glob {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim_end_matches('/').to_lowercase();
        let anchored = if lower.contains('/') {
            lower
                .trim_start_matches("./")
                .trim_start_matches('/')
                .to_owned()
        } else {
            format!("**/{lower}")
        };
        if lower.is_empty() || lower.len() > 4096 {
            return Err("write a pattern such as *.pdf".into());
        }
        match globset::GlobBuilder::new(&anchored)
            .literal_separator(true)
            .build()
        {
            Ok(pattern) => Ok(Self {
                text: text.to_owned(),
                pattern,
            }),
            Err(error) => Err(error.kind().to_string()),
        }
    }
}

impl std::fmt::Display for Glob {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

serialize_as_text!(Glob, "a pattern such as \"*.pdf\"");

/// The value of `--sidecar`: derives a sidecar's name from its file's name.
#[derive(Clone, Debug, PartialEq)]
pub struct Sidecar {
    prefix: String,
    drops_extension: bool,
    suffix: String,
}

impl Sidecar {
    /// Returns the name of the sidecar of the file `name`.
    pub fn get_name(&self, name: &OsStr) -> OsString {
        self.get_numbered_name(name, name)
    }

    /// Returns the sidecar's name after the file `original` was renamed to the numbered `name`. A
    /// number at the end of `name` does not count as an extension.
    pub fn get_numbered_name(&self, original: &OsStr, name: &OsStr) -> OsString {
        let has_same_extension = Path::new(name).extension() == Path::new(original).extension();
        let stem = match Path::new(name).file_stem() {
            Some(stem) if self.drops_extension && has_same_extension => stem,
            _ => name,
        };
        [self.prefix.as_ref(), stem, self.suffix.as_ref()]
            .into_iter()
            .collect()
    }

    /// Returns true if `name` has this sidecar's prefix and suffix.
    pub fn matches(&self, name: &OsStr) -> bool {
        let rest = name.as_bytes().strip_prefix(self.prefix.as_bytes());
        rest.is_some_and(|rest| rest.ends_with(self.suffix.as_bytes()))
    }
}

impl std::str::FromStr for Sidecar {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once("{/}").or(text.split_once("{/.}"));
        let is_valid_affix = |rest: String| !rest.is_empty() && !rest.contains(['/', '{', '\0']);
        match parts {
            Some((prefix, suffix)) if is_valid_affix([prefix, suffix].concat()) => Ok(Self {
                prefix: prefix.into(),
                drops_extension: text.contains("{/.}"),
                suffix: suffix.into(),
            }),
            _ => Err(
                "write a name with one {/} or {/.} in it, such as {/}.sha256 or {/.}.done".into(),
            ),
        }
    }
}

impl std::fmt::Display for Sidecar {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let placeholder = if self.drops_extension { "{/.}" } else { "{/}" };
        write!(f, "{}{placeholder}{}", self.prefix, self.suffix)
    }
}

serialize_as_text!(Sidecar, "a pattern such as \"{/}.sha256\"");

/// The settings that decide which entries of a directory belong to one job.
#[derive(Clone, Debug, PartialEq)]
pub struct FilterConfig {
    /// The job's name.
    pub job_name: String,
    /// An entry must match one of these, unless the list is empty.
    pub include: Vec<Glob>,
    /// An entry must match none of these.
    pub exclude: Vec<Glob>,
    /// The files that must accompany each item.
    pub sidecars: Vec<Sidecar>,
    /// Whether subdirectories are scanned.
    pub recursive: bool,
    /// Whether hidden and temporary names are items too.
    pub all_files: bool,
    /// Whether inputs are moved into a claim directory, which holds unless `after` is `keep`.
    pub claims_files: bool,
    /// Each subdirectory is one item (`--directories`).
    pub takes_directories: bool,
    /// The file name given with `--marker`.
    pub marker: Option<OsString>,
}

/// The settings of a job that reads a directory.
#[derive(Clone, Debug, PartialEq)]
pub struct DirectoryConfig {
    /// The directory, as given.
    pub path: PathBuf,
    /// `path` with its symlinks resolved. Equal for jobs that share a directory.
    pub real_path: PathBuf,
    /// Which entries belong to this job.
    pub selection: FilterConfig,
    /// The filters of every job on this directory, including this one, in order of precedence.
    pub sibling_jobs: Vec<FilterConfig>,
    /// The destinations and the poller's own files inside the directory, relative to it.
    pub reserved_paths: Vec<PathBuf>,
    /// Each subdirectory is one item (`--directories`).
    pub takes_directories: bool,
    /// The file name given with `--marker`.
    pub marker: Option<OsString>,
    /// The settle time. `None` selects the default for the mount.
    pub settle: Option<Duration>,
    /// What happens to an input after a success.
    pub after: After,
    /// Where finished inputs are moved.
    pub done: Destination,
    /// Where failed inputs are moved.
    pub failed: Destination,
}

impl DirectoryConfig {
    /// Resolves the directory keys of `spec`, whose relative paths start at `base`.
    pub fn new(job: &str, path: &Path, spec: &JobSpec, base: &Path) -> Result<Self> {
        let path = resolve_path(base, path);
        let after = spec.after.unwrap_or_default();
        let resolve_destination = |given: &Option<PathBuf>, default_name| match given {
            Some(given) => resolve_path(base, given),
            None => path.join(default_name),
        };
        let marker = spec.marker.as_ref().map(OsString::from);
        Ok(Self {
            real_path: PathAliases::from_path(&path).0.pop().unwrap_or_default(),
            selection: FilterConfig {
                job_name: job.to_owned(),
                include: spec.include.clone(),
                exclude: spec.exclude.clone(),
                sidecars: spec.sidecar.clone(),
                recursive: spec.recursive,
                all_files: spec.all_files,
                claims_files: after != After::Keep,
                takes_directories: spec.directories,
                marker: marker.clone(),
            },
            sibling_jobs: Vec::new(),
            reserved_paths: Vec::new(),
            takes_directories: spec.directories,
            marker,
            settle: spec.settle.map(|span| span.0),
            after,
            done: resolve_destination(&spec.done_dir, "done").into(),
            failed: resolve_destination(&spec.failed_dir, "failed").into(),
            path,
        })
    }

    /// Returns true if inputs are moved into a claim directory.
    pub fn claims_files(&self) -> bool {
        self.selection.claims_files
    }

    /// Returns the path of `aliases` relative to the directory, if any alias lies inside it. A
    /// symlink inside the directory therefore cannot make a path count as outside.
    pub fn get_relative_path(&self, aliases: &PathAliases) -> Option<PathBuf> {
        aliases
            .0
            .iter()
            .filter_map(|path| path.strip_prefix(&self.real_path).ok())
            .find(|relative_path| !relative_path.iter().any(|name| name == ".."))
            .map(Path::to_owned)
    }
}

/// A directory that files are moved to.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    /// The directory, as given.
    pub path: PathBuf,
    /// Its path relative to the job's directory, if it lies inside, where senders can plant symlinks.
    pub relative_path: Option<PathBuf>,
}

impl From<PathBuf> for Destination {
    fn from(path: PathBuf) -> Self {
        Self {
            path,
            relative_path: None,
        }
    }
}

/// The forms of one absolute path, ordered from no symlinks resolved to all resolved.
pub struct PathAliases(Vec<PathBuf>);

impl PathAliases {
    /// Resolves `path`, whose last components need not exist.
    pub fn from_path(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let resolve_ancestor = |ancestor: &Path| {
            Some(
                ancestor
                    .canonicalize()
                    .ok()?
                    .join(path.strip_prefix(ancestor).ok()?),
            )
        };
        let mut aliases: Vec<_> = path.ancestors().filter_map(resolve_ancestor).collect();
        aliases.reverse();
        Self(aliases)
    }
}
