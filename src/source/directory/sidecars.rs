//! Finds the files that share a sidecar, as `a.csv` and `a.xml` share `{/.}.done`.

use super::readiness::Inspector;
use crate::config::directory::Sidecar;
use crate::fs::dir::{get_file_type, split_path};
use crate::store::claimed::SidecarRequest;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

/// Returns true if several files can have the same sidecar under this `pattern`.
pub fn can_be_shared(pattern: &Sidecar) -> bool {
    pattern.get_name("a.b".as_ref()) == pattern.get_name("a.c".as_ref())
}

/// The extensions with which each stem has been seen. It saves listing the directory for each
/// claim, and may name files that do not exist.
#[derive(Default)]
pub struct StemIndex {
    /// The hash of a directory and stem, and an index into `extensions`.
    entries: BTreeSet<(u64, u32)>,
    extensions: Vec<Option<OsString>>,
    extension_indexes: HashMap<Option<OsString>, u32>,
    hasher: RandomState,
}

impl StemIndex {
    fn hash_stem(&self, path: &Path) -> u64 {
        self.hasher
            .hash_one((split_path(path).0.as_os_str(), path.file_stem()))
    }

    /// Adds the relative `path`.
    pub fn insert_path(&mut self, path: &Path) {
        let extension = path.extension().map(OsStr::to_owned);
        let index = *self
            .extension_indexes
            .entry(extension)
            .or_insert_with_key(|extension| {
                self.extensions.push(extension.clone());
                self.extensions.len() as u32 - 1
            });
        self.entries.insert((self.hash_stem(path), index));
    }

    /// Reverses `insert_path`.
    pub fn remove_path(&mut self, path: &Path) {
        if let Some(&index) = self
            .extension_indexes
            .get(&path.extension().map(OsStr::to_owned))
        {
            self.entries.remove(&(self.hash_stem(path), index));
        }
    }

    /// Returns true if a claiming job has another entry whose sidecar is also `sidecar_name`.
    fn has_other_user(&self, inspector: &mut Inspector, path: &Path, sidecar_name: &OsStr) -> bool {
        let stem_hash = self.hash_stem(path);
        for &(_, index) in self.entries.range((stem_hash, 0)..=(stem_hash, u32::MAX)) {
            let mut name = path.file_stem().unwrap_or_default().to_owned();
            if let Some(extension) = &self.extensions[index as usize] {
                name.extend([".".as_ref(), extension.as_os_str()]);
            }
            let other = path.with_file_name(&name);
            if other == path {
                continue;
            }
            let Some(stat) = inspector.stat_path(&other) else {
                continue;
            };
            let filter = &inspector.hierarchy.filter;
            let class = filter.classify_entry(&other, get_file_type(&stat));
            if let Some(owner) = filter.get_owner(class)
                && owner.claims_files
                && owner
                    .sidecars
                    .iter()
                    .any(|pattern| pattern.get_name(&name) == sidecar_name)
            {
                return true;
            }
        }
        false
    }
}

/// Returns the sidecars to claim with `path`. `stems` is present if any can be shared.
pub fn list_sidecars(
    stems: Option<&StemIndex>,
    inspector: &mut Inspector,
    path: &Path,
) -> Vec<SidecarRequest> {
    let mut requests = Vec::new();
    for pattern in &inspector.config.clone().selection.sidecars {
        let name = pattern.get_name(split_path(path).1);
        let is_shared = stems.is_some_and(|stems| stems.has_other_user(inspector, path, &name));
        requests.push(SidecarRequest { name, is_shared });
    }
    requests
}
