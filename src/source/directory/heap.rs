//! A priority queue of paths that needs 24 bytes and the file name for each entry.

use crate::fs::dir::split_path;
use std::cmp::Ordering;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The number of removed entries below which their memory is not reclaimed.
const MIN_GARBAGE_COUNT: usize = 4096;

#[derive(Clone, Copy)]
struct Node<K> {
    key: K,
    name_offset: usize,
    directory_index: u32,
    checksum: u32,
}

/// An entry that was removed from a [`PathHeap`].
#[derive(Debug, PartialEq)]
pub struct HeapEntry {
    /// The path given to `push`.
    pub path: PathBuf,
    /// The checksum given to `push`.
    pub checksum: u32,
}

/// A binary min-heap, ordered by key, then directory, then name. `std`'s cannot be used, because
/// comparing two nodes needs the shared name buffer.
#[derive(Default)]
pub struct PathHeap<K> {
    nodes: Vec<Node<K>>,
    /// Each name follows its length, which takes two bytes.
    names: Vec<u8>,
    directories: Vec<Arc<OsStr>>,
    directory_indexes: HashMap<Arc<OsStr>, u32>,
    garbage_count: usize,
}

impl<K: Copy + Ord> PathHeap<K> {
    /// Returns the number of entries.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Returns the smallest key.
    pub fn get_first_key(&self) -> Option<K> {
        self.nodes.first().map(|node| node.key)
    }

    /// Returns true if the first entry sorts after `key` and `path`.
    pub fn is_first_after(&self, key: K, path: &Path) -> bool {
        let (directory, name) = split_path(path);
        let other = (key, (directory.as_os_str(), name));
        let first = self.nodes.first();
        first.is_some_and(|node| (node.key, self.get_parts(node)) > other)
    }

    /// Adds an entry.
    pub fn push(&mut self, key: K, path: &Path, checksum: u32) {
        let (directory, name) = split_path(path);
        let node = Node {
            key,
            name_offset: self.names.len(),
            directory_index: self.intern_directory(directory.as_os_str()),
            checksum,
        };
        self.names.extend((name.len() as u16).to_ne_bytes());
        self.names.extend(name.as_bytes());
        self.nodes.push(node);
        self.sift_up(self.nodes.len() - 1);
    }

    /// Removes the smallest entry.
    pub fn pop_first(&mut self) -> Option<HeapEntry> {
        (!self.nodes.is_empty()).then(|| self.remove_node(0))
    }

    /// Removes the largest entry, in linear time.
    pub fn pop_last(&mut self) -> Option<HeapEntry> {
        let leaves = self.nodes.len() / 2..self.nodes.len();
        let index = leaves.max_by(|&first, &second| self.compare_nodes(first, second))?;
        Some(self.remove_node(index))
    }

    /// Removes the entries for which `is_retained` returns false.
    pub fn retain(&mut self, mut is_retained: impl FnMut(&Path) -> bool) {
        let mut nodes = std::mem::take(&mut self.nodes);
        nodes.retain(|node| is_retained(&self.build_path(node)));
        self.nodes = nodes;
        self.compact_storage();
    }

    fn intern_directory(&mut self, directory: &OsStr) -> u32 {
        if self
            .directories
            .last()
            .is_some_and(|last| **last == *directory)
        {
            return self.directories.len() as u32 - 1;
        }
        if let Some(&index) = self.directory_indexes.get(directory) {
            return index;
        }
        let index = self.directories.len() as u32;
        let directory: Arc<OsStr> = directory.into();
        self.directory_indexes.insert(directory.clone(), index);
        self.directories.push(directory);
        index
    }

    fn get_name(&self, offset: usize) -> &[u8] {
        let length = u16::from_ne_bytes([self.names[offset], self.names[offset + 1]]);
        &self.names[offset + 2..][..length.into()]
    }

    fn get_parts(&self, node: &Node<K>) -> (&OsStr, &OsStr) {
        let name = OsStr::from_bytes(self.get_name(node.name_offset));
        (&self.directories[node.directory_index as usize], name)
    }

    fn build_path(&self, node: &Node<K>) -> PathBuf {
        let (directory, name) = self.get_parts(node);
        Path::new(directory).join(name)
    }

    fn compare_nodes(&self, first: usize, second: usize) -> Ordering {
        let (first, second) = (&self.nodes[first], &self.nodes[second]);
        let compare_paths = || self.get_parts(first).cmp(&self.get_parts(second));
        first.key.cmp(&second.key).then_with(compare_paths)
    }

    fn sift_up(&mut self, mut index: usize) {
        while index > 0 && self.compare_nodes(index, (index - 1) / 2).is_lt() {
            self.nodes.swap(index, (index - 1) / 2);
            index = (index - 1) / 2;
        }
    }

    fn sift_down(&mut self, mut index: usize) {
        loop {
            let children = 2 * index + 1..self.nodes.len().min(2 * index + 3);
            match children.min_by(|&first, &second| self.compare_nodes(first, second)) {
                Some(child) if self.compare_nodes(child, index).is_lt() => {
                    self.nodes.swap(child, index);
                    index = child;
                }
                _ => return,
            }
        }
    }

    fn remove_node(&mut self, index: usize) -> HeapEntry {
        let node = self.nodes.swap_remove(index);
        let entry = HeapEntry {
            path: self.build_path(&node),
            checksum: node.checksum,
        };
        if index < self.nodes.len() {
            self.sift_up(index);
            self.sift_down(index);
        }
        self.garbage_count += 1;
        if self.garbage_count > MIN_GARBAGE_COUNT.max(self.nodes.len() / 4) {
            self.compact_storage();
        }
        entry
    }

    /// Frees the names and directories of removed entries, in place, and restores the heap order.
    fn compact_storage(&mut self) {
        let old_directories = std::mem::take(&mut self.directories);
        self.directory_indexes = HashMap::new();
        self.nodes.sort_unstable_by_key(|node| node.name_offset);
        let mut end = 0;
        for index in 0..self.nodes.len() {
            let node = self.nodes[index];
            let length = 2 + self.get_name(node.name_offset).len();
            self.names
                .copy_within(node.name_offset..node.name_offset + length, end);
            let directory = &old_directories[node.directory_index as usize];
            self.nodes[index] = Node {
                name_offset: end,
                directory_index: self.intern_directory(directory),
                ..node
            };
            end += length;
        }
        self.names.truncate(end);
        self.names.shrink_to_fit();
        self.nodes.shrink_to_fit();
        self.garbage_count = 0;
        for index in (0..self.nodes.len() / 2).rev() {
            self.sift_down(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::in_place::hash_fields;
    use std::collections::BTreeSet;

    #[test]
    fn heap_agrees_with_a_sorted_set_across_compactions() {
        let mut heap = PathHeap::<i64>::default();
        let mut model = BTreeSet::new();
        for step in 0..40_000 {
            let random = hash_fields(1, [step]);
            let push_percentage = if step < 20_000 { 70 } else { 25 };
            if random % 100 < push_percentage {
                let key = (random >> 8) as i64 % 50;
                let directory = ["", "a", "a/b"][(random >> 32) as usize % 3];
                let name = format!("file-{step}");
                heap.push(key, &Path::new(directory).join(&name), step as u32);
                model.insert((key, directory, name, step as u32));
                continue;
            }
            let (actual, expected) = match step % 100 {
                0 => (heap.pop_last(), model.pop_last()),
                _ => (heap.pop_first(), model.pop_first()),
            };
            let expected = expected.map(|(_, directory, name, checksum)| HeapEntry {
                path: Path::new(directory).join(name),
                checksum,
            });
            assert_eq!(actual, expected, "step {step}");
        }
        assert!(heap.names.len() < 2 * MIN_GARBAGE_COUNT * 12);
    }
}
