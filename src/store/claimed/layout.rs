//! The entries of `.working`. They describe themselves, so a poller with no ledger recovers them.
//!
//! ```text
//! ID/PATH            an input and its sidecars, under its path in the job's directory
//! ID.N/PATH          the same for a later attempt: each attempt has a path of its own
//! ID.out, ID.N.out   `{out}` of the attempt that this item leads
//! ID.left            what failed attempts left beside the input
//! GROUP.batch/PATH   the inputs of one batch, for their first attempt
//! GROUP.items        the ids and paths of those inputs
//! ID.items           the same for one input that `ID` alone would not identify
//! ```
//!
//! An id is 16 random hex digits and a checksum of the path, which tells the input from leftovers.

use crate::config::directory::Sidecar;
use crate::fs::dir::{Dir, split_path};
use crate::model::claim::{ClaimLocation, ClaimedInput, ClaimedSidecar, stored_name};
use crate::model::{Input, Item};
use crate::util::{compute_fingerprint, generate_random};
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The length of an item's id.
const ID_LENGTH: usize = 24;

/// The length of a batch's name.
const GROUP_LENGTH: usize = 16;

/// What an entry of `.working` is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryRole {
    /// The claim directory of one item.
    Claim {
        /// See `ClaimedInput::generation`.
        generation: u32,
    },
    /// The claim directory of a batch.
    Batch,
    /// A manifest.
    Manifest,
    /// An `{out}`.
    Output,
    /// Leftovers of failed attempts.
    Leftovers,
    /// The number that results get while they are published.
    Number,
}

/// Splits the name of an entry of `.working` into its id or group, and its role.
pub fn parse_entry_name(name: &OsStr) -> Option<(&str, EntryRole)> {
    let name = name.to_str()?;
    let key = name.split('.').next()?;
    let is_key = matches!(key.len(), ID_LENGTH | GROUP_LENGTH)
        && key.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !is_key {
        return None;
    }
    let suffixes: Vec<_> = name.split('.').skip(1).collect();
    let (generation, suffixes) = match suffixes.split_first() {
        Some((digits, rest)) if let Ok(generation) = digits.parse() => (generation, rest),
        _ => (0, &suffixes[..]),
    };
    let role = match suffixes {
        [] => EntryRole::Claim { generation },
        ["batch"] => EntryRole::Batch,
        ["items"] => EntryRole::Manifest,
        ["out"] => EntryRole::Output,
        ["left"] => EntryRole::Leftovers,
        ["number"] | ["batch" | "out" | "left", "number"] => EntryRole::Number,
        _ => return None,
    };
    Some((key, role))
}

/// Returns the id or group that `name` starts with, if `name` is not an entry of the layout: a
/// command has appended to the path of its `{out}` or claim directory.
pub fn parse_stray_name(name: &OsStr) -> Option<&str> {
    if parse_entry_name(name).is_some() {
        return None;
    }
    let bytes = name.as_bytes();
    let digit_count = bytes
        .iter()
        .take_while(|byte| byte.is_ascii_hexdigit())
        .count();
    let key_length = match digit_count {
        GROUP_LENGTH => GROUP_LENGTH,
        ID_LENGTH.. => ID_LENGTH,
        _ => return None,
    };
    str::from_utf8(&bytes[..key_length]).ok()
}

fn format_checksum(path: &Path) -> String {
    format!(
        "{:08x}",
        compute_fingerprint(&[path.as_os_str().as_bytes()]) as u32
    )
}

/// Returns a new id for the input at the relative `path`.
pub fn generate_id(path: &Path) -> String {
    format!("{:016x}{}", generate_random(), format_checksum(path))
}

/// Returns true if `id` was generated for `path`.
pub fn is_id_of(id: &str, path: &Path) -> bool {
    id.ends_with(&format_checksum(path))
}

/// Returns the name of a new batch directory.
pub fn generate_batch_name() -> String {
    format_batch_name(&format!("{:016x}", generate_random()))
}

/// Returns the name of the batch directory of `group`.
pub fn format_batch_name(group: &str) -> String {
    format!("{group}.batch")
}

/// Returns true if `key`, from `parse_entry_name`, is a group and not an id.
pub fn is_group(key: &str) -> bool {
    key.len() == GROUP_LENGTH
}

/// Returns true if `name` is that of a batch directory.
pub fn is_batch_name(name: &str) -> bool {
    name.ends_with(".batch")
}

/// Returns the name of the claim directory of the item `id` in `generation`.
pub fn format_claim_name(id: &str, generation: u32) -> String {
    match generation {
        0 => id.to_owned(),
        _ => format!("{id}.{generation}"),
    }
}

/// Returns the hidden name of a staged input (`index` 0) or of one of its sidecars.
pub fn format_staged_name(id: &str, index: usize) -> OsString {
    format!(".poll-{id}.{index}").into()
}

/// An item whose input is claimed.
pub trait ClaimedItem {
    /// Returns the input.
    fn get_claim(&self) -> &ClaimedInput;
    /// Returns the input, to change it.
    fn get_claim_mut(&mut self) -> &mut ClaimedInput;
    /// Returns the subdirectory of the job's directory that the input came from, and its name.
    fn split_name(&self) -> (&Path, &OsStr);
    /// Returns the name of the directory in `.working` that holds the input, if one does.
    fn get_claim_name(&self) -> Option<String>;
    /// Returns the name of the `{out}` of the current attempt.
    fn get_output_name(&self) -> OsString;
    /// Returns the name of the directory that holds the leftovers of failed attempts.
    fn get_leftovers_name(&self) -> OsString;
}

impl ClaimedItem for Item {
    fn get_claim(&self) -> &ClaimedInput {
        match &self.input {
            Input::Claimed(input) => input,
            _ => unreachable!("the claimed store is given only claimed inputs"),
        }
    }

    fn get_claim_mut(&mut self) -> &mut ClaimedInput {
        match &mut self.input {
            Input::Claimed(input) => input,
            _ => unreachable!("the claimed store is given only claimed inputs"),
        }
    }

    fn split_name(&self) -> (&Path, &OsStr) {
        split_path(Path::new(&self.name))
    }

    fn get_claim_name(&self) -> Option<String> {
        let input = self.get_claim();
        match &input.location {
            ClaimLocation::Claim => Some(format_claim_name(&self.id, input.generation)),
            ClaimLocation::Batch { directory } => Some(directory.clone()),
            _ => None,
        }
    }

    fn get_output_name(&self) -> OsString {
        (format_claim_name(&self.id, self.get_claim().generation) + ".out").into()
    }

    fn get_leftovers_name(&self) -> OsString {
        format!("{}.left", self.id).into()
    }
}

impl ClaimedSidecar {
    /// Creates the record of the sidecar `name` in a claim.
    pub fn new(name: OsString, is_copy: bool) -> Self {
        Self {
            archived_name: name.clone(),
            name,
            is_copy,
            version: None,
        }
    }
}

/// Returns the recorded sidecars of `item` or, if there are none, those that `patterns` name.
pub fn list_sidecars(item: &Item, patterns: &[Sidecar]) -> Vec<ClaimedSidecar> {
    let input = item.get_claim();
    if !input.sidecars.is_empty() {
        return input.sidecars.clone();
    }
    let name = item.split_name().1;
    let current_name = input.path.as_deref().and_then(Path::file_name);
    let sidecars = patterns.iter().map(|pattern| ClaimedSidecar {
        archived_name: pattern.get_numbered_name(name, current_name.unwrap_or(name)),
        ..ClaimedSidecar::new(pattern.get_name(name), false)
    });
    sidecars.collect()
}

/// One input in a manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ManifestEntry {
    /// The item's id.
    pub id: String,
    /// The item's name.
    #[serde(with = "stored_name")]
    pub name: OsString,
    /// Its sidecars.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sidecars: Vec<ClaimedSidecar>,
}

impl ManifestEntry {
    /// Describes `item`.
    pub fn from_item(item: &Item) -> Self {
        Self {
            id: item.id.clone(),
            name: item.name.clone(),
            sidecars: item.get_claim().sidecars.clone(),
        }
    }

    /// Returns the relative paths of the input and its sidecars.
    pub fn list_paths(&self) -> impl Iterator<Item = PathBuf> {
        let path = Path::new(&self.name);
        let sidecars = self
            .sidecars
            .iter()
            .map(|sidecar| path.with_file_name(&sidecar.name));
        std::iter::once(path.to_owned()).chain(sidecars)
    }
}

/// Returns the name of the manifest of the claim or batch directory `directory_name`.
pub fn get_manifest_name(directory_name: &str) -> OsString {
    Path::new(directory_name).with_extension("items").into()
}

/// Writes the manifest of `directory_name`.
pub fn write_manifest(
    working: &Dir,
    directory_name: &str,
    entries: &[ManifestEntry],
) -> io::Result<()> {
    let name = get_manifest_name(directory_name);
    let written = working.write_file(&name, &serde_json::to_vec(entries)?);
    written
        .map(drop)
        .inspect_err(|_| _ = working.remove_tree(&name))
}

/// Reads the manifest of `directory_name`. Returns `None` if it is missing or, as after a power
/// loss, incomplete.
pub fn read_manifest(
    working: &Dir,
    directory_name: &str,
) -> io::Result<Option<Vec<ManifestEntry>>> {
    let content = working.read_file(&get_manifest_name(directory_name))?;
    Ok(content.and_then(|content| serde_json::from_slice(&content).ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entry_names_are_parsed_and_foreign_ones_are_not() {
        let id = generate_id(Path::new("sub/a.csv"));
        assert!(is_id_of(&id, Path::new("sub/a.csv")));
        assert!(!is_id_of(&id, Path::new("a.csv")));
        let get_role = |name: String| parse_entry_name(name.as_ref()).map(|(_, role)| role);
        for generation in [0, 12] {
            let role = get_role(format_claim_name(&id, generation));
            assert_eq!(role, Some(EntryRole::Claim { generation }));
        }
        assert_eq!(get_role(format!("{id}.3.out")), Some(EntryRole::Output));
        assert_eq!(get_role(generate_batch_name()), Some(EntryRole::Batch));
        for name in ["lock", "owner", ".slurm", &format!("{id}.bak")] {
            assert_eq!(get_role(name.to_owned()), None, "{name}");
        }
    }

    #[test]
    fn stray_name_is_attributed_to_its_id() {
        let id = generate_id(Path::new("a"));
        for suffix in [
            ".out.gz",
            ".out.1",
            ".2.out.out",
            ".outa.csv",
            "a.csv",
            "-copy",
        ] {
            let name = format!("{id}{suffix}");
            assert_eq!(parse_stray_name(name.as_ref()), Some(&*id), "{name}");
        }
        for name in ["lock", &id, &format!("{id}.2.out.number")] {
            assert_eq!(parse_stray_name(name.as_ref()), None, "{name}");
        }
    }
}
