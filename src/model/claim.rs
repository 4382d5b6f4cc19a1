//! The input of an item that is claimed by a rename.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::PathBuf;

/// The prefix of the state keys that hold a job's remembered mounts. `poll resume` deletes them.
pub const MOUNT_KEY_PREFIX: &[u8] = b"mount/";

/// The type of an item's input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    /// A regular file.
    #[default]
    File,
    /// A directory, with its whole tree.
    Directory,
}

/// Identifies the content of a file or tree. A rename does not change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContentVersion {
    /// The size in bytes. For a tree, the sum over its files.
    pub size: u64,
    /// The mtime in nanoseconds. For a tree, that of its newest file.
    pub mtime_ns: i64,
    /// The inode number, which only a local filesystem keeps stable.
    pub inode: u64,
    /// For a tree, a hash of the path, size and mtime of each file. For a file on a share, a hash
    /// of its first and last block.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<u64>,
    /// For a tree, the newest ctime in it, in nanoseconds. No later write has an older ctime.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree_ctime_ns: Option<i64>,
}

/// A sidecar that moves with its input, in the same directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimedSidecar {
    /// Its name in the job's directory and in a claim.
    #[serde(with = "stored_name")]
    pub name: OsString,
    /// Its name in the done or failed directory, which may have a number. In a claim, `name`.
    #[serde(with = "stored_name")]
    pub archived_name: OsString,
    /// Whether it is a copy, because another file still needed the original.
    pub is_copy: bool,
    /// Its version when it was archived.
    pub version: Option<ContentVersion>,
}

/// What kind of directory holds an input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClaimLocation {
    /// Its original directory, under a hidden name, because `.working` is on another filesystem.
    Staged,
    /// A claim directory of its own.
    Claim,
    /// A claim directory that it shares with the other items of one batch.
    Batch {
        /// The directory's name in `.working`.
        directory: String,
    },
    /// The done directory, or nowhere after `--after delete`.
    Done {
        /// When it was finalized, unless release 0.1.0 did that.
        completed_at: Option<Timestamp>,
    },
    /// The failed directory, or nowhere if it was lost.
    Failed,
}

/// Where a claimed file or directory is. Only the claimed store interprets it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimedInput {
    /// The absolute path of the input: in its claim, or in the done or failed directory. `None`
    /// once it has been deleted. It is not part of the encoding.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    /// The kind of directory that holds it.
    pub location: ClaimLocation,
    /// A file or a directory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: EntryKind,
    /// The number of times that it has moved to a new claim directory. Each attempt has its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub generation: u32,
    /// In a claim, the version that an attempt starts with; afterwards, the archived version.
    /// `None` until it is known.
    pub version: Option<ContentVersion>,
    /// Its sidecars. If there are none, those that the job's patterns name are used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sidecars: Vec<ClaimedSidecar>,
    /// Whether a sender appended to it during its last run, so that it must settle again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_grown: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl ClaimedInput {
    /// Creates the input of a file whose version and sidecars are unknown.
    pub fn new(path: Option<PathBuf>, location: ClaimLocation) -> Self {
        Self {
            path,
            location,
            kind: EntryKind::File,
            generation: 0,
            version: None,
            sidecars: Vec::new(),
            has_grown: false,
        }
    }

    /// Returns every field but `path` as JSON. The ledger stores `path` in its own column.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("every field has a JSON representation")
    }

    /// Reverses `encode`.
    pub fn decode(path: Option<PathBuf>, encoded: &str) -> serde_json::Result<Self> {
        Ok(Self {
            path,
            ..serde_json::from_str(encoded)?
        })
    }

    /// Converts the `id` and `path` columns of a row of ledger format 1. `is_done` is true for
    /// the state `done`.
    pub fn from_format_1(id: &str, path: Option<PathBuf>, is_done: bool) -> Self {
        let is_in_claim = path.iter().flatten().any(|component| component == id);
        let location = match (is_done, is_in_claim) {
            (true, _) => ClaimLocation::Done { completed_at: None },
            (false, true) => ClaimLocation::Claim,
            (false, false) => ClaimLocation::Failed,
        };
        Self::new(path, location)
    }

    /// Returns the input of a new item that repeats this done one, or `None` if it was deleted.
    pub fn to_rerun_input(&self) -> Option<Self> {
        let is_archived = matches!(self.location, ClaimLocation::Done { .. });
        (is_archived && self.path.is_some()).then(|| Self {
            generation: 0,
            ..self.clone()
        })
    }
}

/// Stores a file name as a string if it is UTF-8, and otherwise as an array of bytes.
pub mod stored_name {
    use serde::{Deserialize, Deserializer, Serializer};
    use std::ffi::{OsStr, OsString};
    use std::os::unix::ffi::{OsStrExt, OsStringExt};

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum StoredName {
        Text(String),
        Bytes(Vec<u8>),
    }

    /// Serializes `name`.
    pub fn serialize<S: Serializer>(name: &OsStr, serializer: S) -> Result<S::Ok, S::Error> {
        match name.to_str() {
            Some(text) => serializer.serialize_str(text),
            None => serializer.collect_seq(name.as_bytes()),
        }
    }

    /// Deserializes a name.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<OsString, D::Error> {
        Ok(match StoredName::deserialize(deserializer)? {
            StoredName::Text(text) => text.into(),
            StoredName::Bytes(bytes) => OsString::from_vec(bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::ffi::OsStringExt;

    #[test]
    fn encoding_preserves_names_that_are_not_utf8() {
        let mut input = ClaimedInput::new(Some("/in/failed/a".into()), ClaimLocation::Failed);
        input.sidecars.push(ClaimedSidecar {
            name: OsString::from_vec(b"a\xff.sum".to_vec()),
            archived_name: "a.1.sum".into(),
            is_copy: false,
            version: None,
        });
        let decoded = ClaimedInput::decode(input.path.clone(), &input.encode()).unwrap();
        assert_eq!(decoded, input);
    }

    #[test]
    fn format_1_path_determines_the_location() {
        let get_location =
            |path: &str| ClaimedInput::from_format_1("0123", Some(path.into()), false).location;
        assert_eq!(get_location("/in/.working/0123/a"), ClaimLocation::Claim);
        assert_eq!(get_location("/in/failed/a"), ClaimLocation::Failed);
    }
}
