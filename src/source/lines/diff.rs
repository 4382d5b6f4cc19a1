//! Finds the lines of a listing that are new or have a new version, and adds them as items.
//!
//! The ledger's state is a B-tree, in which lookups in random order each read a page. So the keys
//! of a large chunk are sorted and looked up in order. The lines that turn out to be items are
//! then read again from the spool, in the order of the listing.

use super::parser::{Line, parse_line};
use super::spool::{Span, Spool};
use crate::config::job::LinesConfig;
use crate::ledger::Ledger;
use crate::model::{ItemEvent, JobId, Seq};
use crate::source::ScanTransaction;
use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;

/// Memory for a chunk whose keys arrive in random order. Each chunk is one pass over the B-tree.
const MAX_CHUNK_BYTES: usize = 24 << 20;
/// Memory for a chunk whose keys arrive sorted, where a larger one gains nothing.
const MAX_SORTED_CHUNK_BYTES: usize = 512 << 10;
/// Keys per ledger query, which bounds how long the ledger is locked.
const LOOKUP_BATCH_SIZE: usize = 1024;
/// Approximate memory of the uncommitted changes.
const MAX_UNCOMMITTED_BYTES: usize = 2 << 20;
/// Approximate memory of one uncommitted line, besides its text.
const LINE_OVERHEAD_BYTES: usize = 400;
/// A shorter name is stored whole, and a longer one as a prefix and a hash.
const MIN_HASHED_NAME_BYTES: usize = 96;
const HASHED_NAME_PREFIX_BYTES: usize = 64;

/// One line of the current chunk.
struct Entry {
    /// Eight bytes of the key, after the prefix that all keys of the chunk share.
    sort_prefix: u64,
    version: Option<u64>,
    span: Span,
    key_start: u32,
    key_end: u32,
}

impl Entry {
    fn get_key<'a>(&self, keys: &'a [u8]) -> &'a [u8] {
        &keys[self.key_start as usize..self.key_end as usize]
    }
}

/// How a line relates to the state that is stored for its key.
enum Change {
    Unchanged,
    New,
    NewVersion,
    /// The key is known, but has no version of this `--version-key` field.
    FirstVersion,
}

/// Compares one listing with the ledger, a chunk at a time.
pub struct ListingDiff<'a> {
    config: &'a LinesConfig,
    spool: &'a Spool,
    /// The concatenated keys of `entries`.
    keys: Vec<u8>,
    entries: Vec<Entry>,
    is_sorted: bool,
    /// Lines with a new version, by a hash of their key. They wait for the end of the listing,
    /// where the last line of each key wins; otherwise two lines would alternate at every scan.
    new_versions: HashMap<u64, Span>,
    key_hasher: RandomState,
    uncommitted_bytes: usize,
}

impl<'a> ListingDiff<'a> {
    pub fn new(config: &'a LinesConfig, spool: &'a Spool) -> Self {
        Self {
            config,
            spool,
            keys: Vec::new(),
            entries: Vec::new(),
            is_sorted: true,
            new_versions: HashMap::new(),
            key_hasher: RandomState::new(),
            uncommitted_bytes: 0,
        }
    }

    /// Adds the next line of the listing. Processes the chunk when it is full.
    pub fn add_line(&mut self, line: &Line, span: Span, scan: &mut ScanTransaction) -> Result<()> {
        let key_start = self.keys.len();
        append_state_key(&mut self.keys, &line.name);
        if self.is_sorted
            && let Some(previous) = self.entries.last()
        {
            self.is_sorted = previous.get_key(&self.keys) <= &self.keys[key_start..];
        }
        self.entries.push(Entry {
            sort_prefix: 0,
            version: line.version,
            span,
            key_start: key_start as u32,
            key_end: self.keys.len() as u32,
        });
        let max_bytes = if self.is_sorted {
            MAX_SORTED_CHUNK_BYTES
        } else {
            MAX_CHUNK_BYTES
        };
        if self.keys.len() + size_of_val(&self.entries[..]) >= max_bytes {
            let spans = self.find_new_lines(scan)?;
            self.add_items(spans, scan)?;
        }
        Ok(())
    }

    /// Processes the last chunk and the lines with a new version.
    pub fn commit_remaining_lines(mut self, scan: &mut ScanTransaction) -> Result<()> {
        let mut spans = self.find_new_lines(scan)?;
        spans.extend(std::mem::take(&mut self.new_versions).into_values());
        self.add_items(spans, scan)
    }

    /// Empties the chunk, and returns the lines whose key is new.
    fn find_new_lines(&mut self, scan: &mut ScanTransaction) -> Result<Vec<Span>> {
        let mut keys = std::mem::take(&mut self.keys);
        let mut entries = std::mem::take(&mut self.entries);
        if !self.is_sorted {
            sort_entries(&mut entries, &keys);
        }
        // Of equal keys the first line counts, or with versions the last.
        entries.dedup_by(|later, earlier| {
            let is_duplicate = later.sort_prefix == earlier.sort_prefix
                && later.get_key(&keys) == earlier.get_key(&keys);
            if is_duplicate && later.version.is_some() {
                std::mem::swap(later, earlier);
            }
            is_duplicate
        });
        let mut new_spans = Vec::new();
        for batch in entries.chunks(LOOKUP_BATCH_SIZE) {
            ensure!(
                !scan.cancellation.is_cancelled(),
                "the listing was interrupted"
            );
            let batch_keys: Vec<_> = batch.iter().map(|entry| entry.get_key(&keys)).collect();
            let stored_values = scan.get_state(&batch_keys)?;
            for ((entry, key), stored) in batch.iter().zip(batch_keys).zip(stored_values) {
                if !self.new_versions.is_empty() {
                    self.new_versions.remove(&self.key_hasher.hash_one(key));
                }
                match classify_change(self.config, entry.version, stored.as_deref()) {
                    Change::Unchanged => {}
                    Change::New if !scan.skips_existing => new_spans.push(entry.span),
                    Change::NewVersion if !scan.skips_existing => {
                        self.new_versions
                            .insert(self.key_hasher.hash_one(key), entry.span);
                    }
                    Change::New | Change::NewVersion | Change::FirstVersion => {
                        scan.put_state(key.to_vec(), format_state(self.config, entry.version));
                        self.limit_uncommitted_bytes(key.len(), scan)?;
                    }
                }
            }
        }
        keys.clear();
        entries.clear();
        (self.keys, self.entries, self.is_sorted) = (keys, entries, true);
        Ok(new_spans)
    }

    fn add_items(&mut self, mut spans: Vec<Span>, scan: &mut ScanTransaction) -> Result<()> {
        spans.sort_unstable();
        let mut reader = self.spool.create_reader();
        for span in spans {
            let text = reader.read_span(span)?;
            if let Ok(Some(line)) = parse_line(self.config, text) {
                add_item(self.config, &line, scan);
            }
            self.limit_uncommitted_bytes(text.len(), scan)?;
        }
        Ok(())
    }

    /// Accounts for a change of `byte_count` bytes, and commits once enough have accumulated.
    fn limit_uncommitted_bytes(
        &mut self,
        byte_count: usize,
        scan: &mut ScanTransaction,
    ) -> Result<()> {
        self.uncommitted_bytes += byte_count + LINE_OVERHEAD_BYTES;
        if self.uncommitted_bytes >= MAX_UNCOMMITTED_BYTES {
            self.uncommitted_bytes = 0;
            scan.commit()?;
            ensure!(
                !scan.cancellation.is_cancelled(),
                "the listing was interrupted"
            );
        }
        Ok(())
    }
}

/// Adds `line` as an item, together with the state that marks it as seen.
pub fn add_item(config: &LinesConfig, line: &Line, scan: &mut ScanTransaction) {
    let mut key = Vec::new();
    append_state_key(&mut key, &line.name);
    scan.put_state(key, format_state(config, line.version));
    let payload = line
        .payload
        .map(|json| String::from_utf8_lossy(json).into_owned());
    let item = scan.add_item(OsStr::from_bytes(&line.name), ItemEvent::New, payload);
    if line.version.is_some() {
        // The versions of one key run in order, and never overlap.
        item.ordering_key = Some(String::from_utf8_lossy(&line.name).into_owned());
    }
}

impl LinesConfig {
    /// Returns true if a later listing had another version of the object of the item `seq`.
    pub(crate) fn is_superseded(&self, ledger: &Ledger, job: JobId, seq: Seq) -> Result<bool> {
        let payload = ledger.get_payload(seq)?.unwrap_or_default();
        let Ok(Some(line)) = parse_line(self, payload.as_bytes()) else {
            return Ok(false);
        };
        let mut key = Vec::new();
        append_state_key(&mut key, &line.name);
        let stored = ledger.get_state(job, &[&key])?.pop().flatten();
        let change = classify_change(self, line.version, stored.as_deref());
        Ok(matches!(change, Change::NewVersion))
    }
}

/// Returns true if the job has seen an item called `name`.
pub fn is_name_known(name: &[u8], scan: &ScanTransaction) -> Result<bool> {
    let mut key = Vec::new();
    append_state_key(&mut key, name);
    Ok(scan.get_state(&[&key])?.pop().flatten().is_some())
}

/// Appends the state key of `name`. The format is stored, so it cannot change.
fn append_state_key(buffer: &mut Vec<u8>, name: &[u8]) {
    buffer.push(b'l');
    if name.len() < MIN_HASHED_NAME_BYTES {
        buffer.extend_from_slice(name);
    } else {
        buffer.extend_from_slice(&name[..HASHED_NAME_PREFIX_BYTES]);
        buffer.extend_from_slice(&Sha256::digest(name));
    }
}

/// Returns the state value of a line: `FIELD:FINGERPRINT`, or empty without `--version-key`.
fn format_state(config: &LinesConfig, version: Option<u64>) -> String {
    match (&config.version_key, version) {
        (Some(field), Some(version)) => format!("{field}:{version:x}"),
        _ => String::new(),
    }
}

fn classify_change(config: &LinesConfig, version: Option<u64>, stored: Option<&str>) -> Change {
    let Some(stored) = stored else {
        return Change::New;
    };
    if version.is_none() {
        return Change::Unchanged;
    }
    match stored.rsplit_once(':') {
        Some((field, digits)) if config.version_key.as_deref() == Some(field) => {
            if u64::from_str_radix(digits, 16).ok() == version {
                Change::Unchanged
            } else {
                Change::NewVersion
            }
        }
        _ => Change::FirstVersion,
    }
}

/// Sorts `entries` by key, and equal keys by position.
///
/// Comparing whole keys would miss the CPU cache at each step. This sorts by eight bytes at a
/// time, and reads the keys again only for the groups that tie.
fn sort_entries(entries: &mut [Entry], keys: &[u8]) {
    let mut unsorted_groups = vec![(entries, 0)];
    while let Some((group, sorted_length)) = unsorted_groups.pop() {
        let prefix_length = measure_common_prefix(group, keys, sorted_length);
        let mut has_suffix = false;
        for entry in group.iter_mut() {
            let suffix = entry.get_key(keys).get(prefix_length..).unwrap_or_default();
            let mut bytes = [0; 8];
            let length = suffix.len().min(bytes.len());
            bytes[..length].copy_from_slice(&suffix[..length]);
            entry.sort_prefix = u64::from_be_bytes(bytes);
            has_suffix |= length > 0;
        }
        if !has_suffix {
            group.sort_unstable_by_key(|entry| entry.span);
            continue;
        }
        group.sort_unstable_by_key(|entry| entry.sort_prefix);
        for ties in group.chunk_by_mut(|left, right| left.sort_prefix == right.sort_prefix) {
            if ties.len() > 1 {
                unsorted_groups.push((ties, prefix_length + 8));
            }
        }
    }
}

/// Returns the length of the prefix that the keys of `group` share, at least `known_length`.
fn measure_common_prefix(group: &[Entry], keys: &[u8], known_length: usize) -> usize {
    let mut suffixes = group
        .iter()
        .map(|entry| entry.get_key(keys).get(known_length..).unwrap_or_default());
    let mut common = suffixes.next().unwrap_or_default();
    for suffix in suffixes {
        while !suffix.starts_with(common) {
            common = &common[..common.len() - 1];
        }
    }
    known_length + common.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_keys_keep_their_stored_format() {
        let get_key = |name: &[u8]| {
            let mut key = Vec::new();
            append_state_key(&mut key, name);
            key
        };
        assert_eq!(get_key(&[b'x'; 95]), [&b"l"[..], &[b'x'; 95]].concat());
        let expected = [&b"l"[..], &[b'x'; 64], &Sha256::digest([b'x'; 96])].concat();
        assert_eq!(get_key(&[b'x'; 96]), expected);
    }

    #[test]
    fn entries_sort_like_a_stable_sort_of_their_keys() {
        let (mut keys, mut entries, mut expected) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..3000_u32 {
            let number = index.wrapping_mul(2_654_435_761) % 700;
            let directory = "long/shared/directory/".repeat(number as usize % 7);
            let key_start = keys.len() as u32;
            append_state_key(
                &mut keys,
                format!("s3://{directory}{}", number / 3).as_bytes(),
            );
            expected.push((keys[key_start as usize..].to_vec(), key_start));
            entries.push(Entry {
                sort_prefix: 0,
                version: None,
                span: Span {
                    offset: index,
                    length: 1,
                },
                key_start,
                key_end: keys.len() as u32,
            });
        }
        expected.sort();
        sort_entries(&mut entries, &keys);
        let actual = entries
            .iter()
            .map(|entry| (entry.get_key(&keys).to_vec(), entry.key_start));
        assert!(actual.eq(expected));
    }
}
