//! The files that stay in the directory although they need no run: kept ones, and those that
//! `--skip-existing` skipped. A job's source and its store share one instance.
//!
//! | State key | Value |
//! |---|---|
//! | `f` + path | The version, and after a space the Unix time since which the file is absent |
//! | `rewrite:` + path | The mtime fingerprint after the last run, and how many runs in a row changed it |
//! | `changed:` + path | How many runs with results in a row ended with other content than they began with |
//! | `released:` + path | The mtime fingerprint of a file that was put back after its marker arrived |
//! | `swept` | The Unix time of the last search for absent files |

use crate::fs::dir::Dir;
use crate::ledger::Ledger;
use crate::model::version::FileVersion;
use crate::model::{Input, JobId, StateChanges, StateKind};
use crate::util::cancellation::CancellationToken;
use crate::util::lock_mutex;
use anyhow::Result;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

const VERSION_PREFIX: &[u8] = b"f";
const RELEASED_PREFIX: &[u8] = b"released:";
const REWRITE_PREFIX: &[u8] = b"rewrite:";
const CHANGED_PREFIX: &[u8] = b"changed:";
const LAST_EXPIRY_KEY: &[u8] = b"swept";
const EXPIRY_INTERVAL_SECONDS: i64 = 86_400;
/// An absent file may be on a disk that is only unmounted, so its version is kept this long.
const MAX_ABSENCE_SECONDS: i64 = 30 * 86_400;

fn build_key(prefix: &[u8], path: &Path) -> Vec<u8> {
    [prefix, path.as_os_str().as_bytes()].concat()
}

fn get_key_path<'a>(prefix: &[u8], key: &'a [u8]) -> &'a Path {
    OsStr::from_bytes(&key[prefix.len()..]).as_ref()
}

/// Splits a stored value into the version and the start of the file's absence.
fn split_value(value: &str) -> (&str, Option<i64>) {
    match value.split_once(' ') {
        Some((version, absent_since)) => (version, absent_since.parse().ok()),
        None => (value, None),
    }
}

/// Returns true if both stand for the same content, as far as they can tell.
pub fn is_same_content(first: FileVersion, second: FileVersion) -> bool {
    let get_hash = |version| match version {
        FileVersion::Hashed { content_hash, .. } => Some(content_hash),
        _ => None,
    };
    first == second || get_hash(first).is_some_and(|hash| get_hash(second) == Some(hash))
}

/// The consecutive runs during which a kept file changed.
#[derive(Clone, Copy)]
pub struct Rewrites {
    /// The file's mtime fingerprint after the last of them.
    pub mtime_fingerprint: u64,
    /// Their number.
    pub count: u32,
}

#[derive(Default)]
struct Tables {
    rewrites: HashMap<u64, Rewrites>,
    changed_run_counts: HashMap<u64, u32>,
    versions: BTreeMap<u64, FileVersion>,
    released: HashMap<u64, u64>,
    returned_paths: Vec<PathBuf>,
}

/// The last version of each path. Paths are held as hashes, under a key that senders cannot know.
#[derive(Default)]
pub struct SeenFiles {
    tables: Mutex<Tables>,
    /// The paths of open items that have a legacy version.
    open_legacy_paths: HashSet<u64>,
    hasher: RandomState,
}

impl SeenFiles {
    /// Loads the state of `job`.
    pub fn load(ledger: &Ledger, job: JobId) -> Result<Self> {
        let mut seen = Self::default();
        let mut tables = Tables::default();
        let mut has_legacy_version = false;
        ledger.scan_state_prefix(job, VERSION_PREFIX, |key, value| {
            if let Ok(version) = split_value(&value).0.parse() {
                has_legacy_version |= matches!(version, FileVersion::Legacy { .. });
                let path_hash = seen.hash_path(get_key_path(VERSION_PREFIX, &key));
                tables.versions.insert(path_hash, version);
            }
        })?;
        ledger.scan_state_prefix(job, RELEASED_PREFIX, |key, value| {
            if let Ok(fingerprint) = value.parse() {
                let path_hash = seen.hash_path(get_key_path(RELEASED_PREFIX, &key));
                tables.released.insert(path_hash, fingerprint);
            }
        })?;
        ledger.scan_state_prefix(job, REWRITE_PREFIX, |key, value| {
            if let Some((fingerprint, count)) = value.split_once(' ')
                && let (Ok(mtime_fingerprint), Ok(count)) = (fingerprint.parse(), count.parse())
            {
                let path_hash = seen.hash_path(get_key_path(REWRITE_PREFIX, &key));
                tables.rewrites.insert(
                    path_hash,
                    Rewrites {
                        mtime_fingerprint,
                        count,
                    },
                );
            }
        })?;
        ledger.scan_state_prefix(job, CHANGED_PREFIX, |key, value| {
            if let Ok(count) = value.parse() {
                let path_hash = seen.hash_path(get_key_path(CHANGED_PREFIX, &key));
                tables.changed_run_counts.insert(path_hash, count);
            }
        })?;
        seen.tables = Mutex::new(tables);
        if has_legacy_version {
            use StateKind::{Failed, Failing, Retrying, Running, Waiting};
            for kind in [Waiting, Running, Retrying, Failing, Failed] {
                ledger.visit_items(job, kind, |item| {
                    if let Input::InPlace(input) = &item.input
                        && matches!(input.version, FileVersion::Legacy { .. })
                    {
                        let path_hash = seen.hash_path(item.name.as_ref());
                        seen.open_legacy_paths.insert(path_hash);
                    }
                })?;
            }
        }
        Ok(seen)
    }

    fn hash_path(&self, path: &Path) -> u64 {
        self.hasher.hash_one(path.as_os_str())
    }

    /// Returns the version of `path` that needs no run.
    pub fn get_version(&self, path: &Path) -> Option<FileVersion> {
        let tables = lock_mutex(&self.tables);
        if tables.versions.is_empty() {
            return None;
        }
        tables.versions.get(&self.hash_path(path)).copied()
    }

    /// Returns false if an open item shares the legacy version of `path`. The two must stay equal,
    /// or `remove_version` would not find the item's version.
    pub fn can_convert_legacy_version(&self, path: &Path) -> bool {
        !self.open_legacy_paths.contains(&self.hash_path(path))
    }

    /// Sets the version of `path`.
    pub fn insert_version(&self, path: &Path, version: FileVersion, state: &mut StateChanges) {
        let path_hash = self.hash_path(path);
        lock_mutex(&self.tables).versions.insert(path_hash, version);
        state.insert(build_key(VERSION_PREFIX, path), Some(version.to_string()));
    }

    /// Sets the version of `path` to `new` if it has the content of `old`. `None` removes it.
    fn swap_version(
        &self,
        path: &Path,
        old: FileVersion,
        new: Option<FileVersion>,
        state: &mut StateChanges,
    ) {
        let path_hash = self.hash_path(path);
        let versions = &mut lock_mutex(&self.tables).versions;
        let current = versions.get(&path_hash);
        if !current.is_some_and(|current| is_same_content(*current, old)) {
            return;
        }
        match new {
            Some(new) => versions.insert(path_hash, new),
            None => versions.remove(&path_hash),
        };
        let value = new.map(|version| version.to_string());
        state.insert(build_key(VERSION_PREFIX, path), value);
    }

    /// Replaces the version `old` of `path`, unless another one has been recorded since.
    pub fn replace_version(
        &self,
        path: &Path,
        old: FileVersion,
        new: FileVersion,
        state: &mut StateChanges,
    ) {
        self.swap_version(path, old, Some(new), state);
    }

    /// Removes the version `old` of `path`, unless another one has been recorded since.
    pub fn remove_version(&self, path: &Path, old: FileVersion, state: &mut StateChanges) {
        self.swap_version(path, old, None, state);
    }

    /// Returns the consecutive runs during which `path` changed.
    pub fn get_rewrites(&self, path: &Path) -> Option<Rewrites> {
        lock_mutex(&self.tables)
            .rewrites
            .get(&self.hash_path(path))
            .copied()
    }

    /// Counts a run during which `path` changed to `mtime_fingerprint`.
    pub fn add_rewrite(&self, path: &Path, mtime_fingerprint: u64, state: &mut StateChanges) {
        let count = self
            .get_rewrites(path)
            .map_or(1, |earlier| earlier.count.saturating_add(1));
        let rewrites = Rewrites {
            mtime_fingerprint,
            count,
        };
        lock_mutex(&self.tables)
            .rewrites
            .insert(self.hash_path(path), rewrites);
        let value = format!("{mtime_fingerprint} {count}");
        state.insert(build_key(REWRITE_PREFIX, path), Some(value));
    }

    /// Ends the sequence of rewrites of `path`.
    pub fn clear_rewrites(&self, path: &Path, state: &mut StateChanges) {
        if lock_mutex(&self.tables)
            .rewrites
            .remove(&self.hash_path(path))
            .is_some()
        {
            state.insert(build_key(REWRITE_PREFIX, path), None);
        }
    }

    /// Counts a run whose results may mix two versions of `path`, and returns the new count. Unlike
    /// that of `add_rewrite`, it continues across changes between runs.
    pub fn add_changed_run(&self, path: &Path, state: &mut StateChanges) -> u32 {
        let counts = &mut lock_mutex(&self.tables).changed_run_counts;
        let count = counts.entry(self.hash_path(path)).or_default();
        *count = count.saturating_add(1);
        state.insert(build_key(CHANGED_PREFIX, path), Some(count.to_string()));
        *count
    }

    /// Resets the count of `add_changed_run`.
    pub fn clear_changed_runs(&self, path: &Path, state: &mut StateChanges) {
        let counts = &mut lock_mutex(&self.tables).changed_run_counts;
        if counts.remove(&self.hash_path(path)).is_some() {
            state.insert(build_key(CHANGED_PREFIX, path), None);
        }
    }

    /// Removes `version`, which was not handled, and asks the source to examine `path` again.
    pub fn return_path(&self, path: &Path, version: FileVersion, state: &mut StateChanges) {
        self.remove_version(path, version, state);
        self.request_check(path);
    }

    /// Asks the source to examine `path` again.
    pub fn request_check(&self, path: &Path) {
        lock_mutex(&self.tables)
            .returned_paths
            .push(path.to_owned());
    }

    /// Returns true if `take_returned_paths` would return any.
    pub fn has_returned_paths(&self) -> bool {
        !lock_mutex(&self.tables).returned_paths.is_empty()
    }

    /// Removes and returns the paths given to `request_check`.
    pub fn take_returned_paths(&self) -> Vec<PathBuf> {
        std::mem::take(&mut lock_mutex(&self.tables).returned_paths)
    }

    /// Records that a marker has released `path`. Putting a claim back gives the file a ctime
    /// after the marker's, so the ctime cannot show this.
    pub fn mark_released(&self, path: &Path, mtime_fingerprint: u64, state: &mut StateChanges) {
        let released = &mut lock_mutex(&self.tables).released;
        released.insert(self.hash_path(path), mtime_fingerprint);
        let value = mtime_fingerprint.to_string();
        state.insert(build_key(RELEASED_PREFIX, path), Some(value));
    }

    /// Returns true if `mark_released` was called with these arguments.
    pub fn is_released(&self, path: &Path, mtime_fingerprint: u64) -> bool {
        lock_mutex(&self.tables).released.get(&self.hash_path(path)) == Some(&mtime_fingerprint)
    }

    /// Reverses `mark_released`.
    pub fn clear_released(&self, path: &Path, state: &mut StateChanges) {
        let released = &mut lock_mutex(&self.tables).released;
        if !released.is_empty() && released.remove(&self.hash_path(path)).is_some() {
            state.insert(build_key(RELEASED_PREFIX, path), None);
        }
    }

    /// At most once a day, removes the versions of files that have been absent for 30 days.
    pub fn expire_versions(
        &self,
        root: &Dir,
        (ledger, job): (&Ledger, JobId),
        cancellation: &CancellationToken,
        state: &mut StateChanges,
    ) -> Result<()> {
        if lock_mutex(&self.tables).versions.is_empty() {
            return Ok(());
        }
        let now = jiff::Timestamp::now().as_second();
        let last_expiry = ledger.get_state(job, &[LAST_EXPIRY_KEY])?.pop().flatten();
        let last_expiry = last_expiry.and_then(|text| text.parse::<i64>().ok());
        if last_expiry.is_some_and(|last| now.abs_diff(last) < EXPIRY_INTERVAL_SECONDS as u64) {
            return Ok(());
        }
        ledger.scan_state_prefix(job, VERSION_PREFIX, |key, value| {
            if cancellation.is_cancelled() || state.contains_key(&key) {
                return;
            }
            let path = get_key_path(VERSION_PREFIX, &key);
            let is_absent = matches!(root.find_entry(path.as_os_str()), Ok(None));
            match (split_value(&value), is_absent) {
                ((version, None), true) => {
                    state.insert(key, Some(format!("{version} {now}")));
                }
                ((version, Some(_)), false) => {
                    state.insert(key, Some(version.to_owned()));
                }
                ((_, Some(since)), true) if now.saturating_sub(since) > MAX_ABSENCE_SECONDS => {
                    lock_mutex(&self.tables)
                        .versions
                        .remove(&self.hash_path(path));
                    self.clear_rewrites(path, state);
                    self.clear_changed_runs(path, state);
                    state.insert(key, None);
                }
                _ => {}
            }
        })?;
        state.insert(LAST_EXPIRY_KEY.to_vec(), Some(now.to_string()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Job, JobSpec};
    use crate::model::Changes;

    #[test]
    fn legacy_keys_load_and_only_a_long_absence_expires() -> Result<()> {
        let temp = tempfile::tempdir()?;
        std::fs::write(temp.path().join("returned"), "x")?;
        let ledger = Ledger::create(&temp.path().join("ledger"))?;
        let spec: JobSpec = toml::from_str("dir = '.'\nrun = ['true']")?;
        let job = ledger.resolve_jobs(&[&Job::from_stored_spec(spec, temp.path())?])?[0];
        let rows = [
            ("freturned", "a 1"),
            ("fexpired", "b 1"),
            ("fabsent", "c"),
            ("swept", "1"),
        ];
        let changes = Changes {
            state: rows
                .map(|(key, value)| (key.into(), Some(value.into())))
                .into(),
            ..Changes::default()
        };
        ledger.commit(job, &changes)?;

        let seen = SeenFiles::load(&ledger, job)?;
        let mut state = StateChanges::new();
        let (root, cancellation) = (Dir::open(temp.path())?, CancellationToken::new()?);
        seen.expire_versions(&root, (&ledger, job), &cancellation, &mut state)?;

        let get_version = |name: &str| seen.get_version(name.as_ref());
        assert_eq!(
            get_version("returned"),
            Some(FileVersion::Legacy { stamp: 0xa })
        );
        assert_eq!(
            get_version("absent"),
            Some(FileVersion::Legacy { stamp: 0xc })
        );
        assert_eq!(get_version("expired"), None);
        let get_value = |key: &str| state[key.as_bytes()].as_deref();
        assert_eq!(get_value("freturned"), Some("a"));
        assert_eq!(get_value("fexpired"), None);
        assert!(get_value("fabsent").is_some_and(|value| value.starts_with("c ")));
        Ok(())
    }
}
