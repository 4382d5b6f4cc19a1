//! Reacts to kernel events and timers between scans.

use super::SourceState;
use super::filter::EntryClass;
use super::hierarchy::{WalkEntry, walk_directory};
use super::names::ARIA2_SUFFIX;
use super::queue::{CandidateQueue, CheckTrigger};
use super::watch::{CREATE_DEBOUNCE, Change, WatchEvent};
use crate::fs::dir::{get_file_type, split_path};
use crate::store::claimed::WORKING_DIRECTORY;
use crate::util::clock::BootInstant;
use crate::util::poll_set::ReadySet;
use rustix::fs::FileType;
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

impl SourceState {
    /// Handles everything that is due. A directory that an event names is walked by the next call,
    /// for which `may_block` is true.
    pub(super) fn process_events(&mut self, queue: &mut CandidateQueue, ready: &ReadySet) {
        for directory in std::mem::take(&mut self.pending_directories) {
            self.walk_subdirectory(queue, &directory);
        }
        let now = BootInstant::now();
        for event in queue.inspector.watch.collect_events(ready, now) {
            match event {
                WatchEvent::Entry(path, change) => self.handle_change(queue, &path, change),
                WatchEvent::RootChanged => self.request_event_scan(),
                WatchEvent::Overflow => {
                    queue.clear_trusted_paths();
                    self.request_event_scan();
                }
            }
        }
        for path in self.seen.take_returned_paths() {
            if self.filter.classify_entry(&path, self.get_item_type()) == EntryClass::Item {
                queue.check_entry(&path, CheckTrigger::Other);
            }
        }
        if let Some(path) = self.claim_errors.take_due_path(now) {
            queue.check_entry(&path, CheckTrigger::Other);
        }
        queue.handle_timers(now);
        self.check_claim_error(queue);
    }

    fn get_item_type(&self) -> FileType {
        match self.config.takes_directories {
            true => FileType::Directory,
            false => FileType::RegularFile,
        }
    }

    /// The delay lets a process that is removing the directory finish.
    fn request_event_scan(&mut self) {
        if self.follows_events {
            self.request_rescan(CREATE_DEBOUNCE);
        }
    }

    /// Checks an item, unless it is new and only a scan may find new ones.
    fn check_item(&self, queue: &mut CandidateQueue, path: &Path, trigger: CheckTrigger) {
        if self.follows_events || queue.is_blocked(path) {
            queue.check_entry(path, trigger);
        }
    }

    fn walk_subdirectory(&mut self, queue: &mut CandidateQueue, start: &Path) {
        let start_mount = queue.inspector.hierarchy.find_sub_mount(start);
        // The next scan reports what cannot be read.
        let _ = walk_directory(queue, start, |queue, entry| {
            match entry {
                WalkEntry::Directory(path) => {
                    // Only a scan can apply `--skip-existing` to a mount that is new.
                    if self.context.job.spec.skip_existing
                        && queue.inspector.hierarchy.find_sub_mount(path) != start_mount
                    {
                        if self.follows_events {
                            self.request_rescan(Duration::ZERO);
                        }
                        return ControlFlow::Break(());
                    }
                    self.watch_directory(queue, path);
                }
                WalkEntry::Leaf(path, class) => {
                    self.index_entry(path, class);
                    if class == EntryClass::Item {
                        self.check_item(queue, path, CheckTrigger::Other);
                    }
                }
                WalkEntry::Unreadable(..) => {}
            }
            ControlFlow::Continue(())
        });
    }

    fn handle_change(&mut self, queue: &mut CandidateQueue, path: &Path, change: Change) {
        let (parent, name) = split_path(path);
        let is_nested = !parent.as_os_str().is_empty();
        if name == WORKING_DIRECTORY {
            if is_nested && change == Change::DirectoryChanged {
                // Another poller is starting there. The scan confirms or reverses this.
                queue.inspector.hierarchy.exclude_directory(parent);
            }
            if is_nested || change == Change::DirectoryRemoved {
                self.request_event_scan();
            }
        } else if self.config.takes_directories && is_nested {
            if change != Change::Created
                && self.filter.classify_entry(parent, FileType::Directory) == EntryClass::Item
            {
                self.check_item(queue, parent, CheckTrigger::Other);
            }
        } else if let Some(download) = path
            .as_os_str()
            .as_bytes()
            .strip_suffix(ARIA2_SUFFIX.as_bytes())
            && !self.config.selection.all_files
        {
            self.handle_download_change(queue, OsStr::from_bytes(download).as_ref(), change);
        } else if matches!(
            change,
            Change::DirectoryChanged | Change::DirectoryMovedIn | Change::DirectoryRemoved
        ) {
            self.handle_directory_change(queue, path, change);
        } else {
            self.handle_file_change(queue, path, change);
        }
    }

    /// Handles a `change` of the aria2 control file of `download`.
    fn handle_download_change(
        &mut self,
        queue: &mut CandidateQueue,
        download: &Path,
        change: Change,
    ) {
        queue.inspector.hierarchy.has_seen_download = true;
        if change == Change::Modified {
            return;
        }
        match queue
            .inspector
            .stat_path(download)
            .as_ref()
            .map(get_file_type)
        {
            Some(FileType::Directory) => {
                self.handle_directory_change(queue, download, Change::DirectoryChanged);
            }
            Some(_) => self.handle_file_change(queue, download, Change::Modified),
            None => {}
        }
    }

    fn handle_directory_change(&mut self, queue: &mut CandidateQueue, path: &Path, change: Change) {
        let hierarchy = &mut queue.inspector.hierarchy;
        hierarchy.close_cached_directories();
        if change == Change::DirectoryRemoved {
            queue.inspector.watch.remove_directory(path);
            queue.set_trusted(path, false);
            if queue.blocked.contains(path) {
                queue.check_entry(path, CheckTrigger::Other);
            }
            return;
        }
        match self.filter.classify_entry(path, FileType::Directory) {
            EntryClass::Reserved => hierarchy
                .destinations
                .refresh_internal_identities(&hierarchy.root),
            EntryClass::Subdirectory if self.follows_events => {
                self.pending_directories.insert(path.to_owned());
            }
            EntryClass::Item => {
                self.index_entry(path, EntryClass::Item);
                self.watch_tree(queue, path);
                if change == Change::DirectoryMovedIn {
                    queue.set_trusted(path, true);
                    self.check_item(queue, path, CheckTrigger::WriteClosed);
                } else {
                    self.check_item(queue, path, CheckTrigger::Other);
                }
            }
            _ => {}
        }
    }

    fn handle_file_change(&mut self, queue: &mut CandidateQueue, path: &Path, change: Change) {
        if change == Change::Removed {
            queue.set_trusted(path, false);
            if let Some(stems) = &mut self.stems {
                stems.remove_path(path);
            }
            if queue.is_blocked(path) {
                queue.check_entry(path, CheckTrigger::Other);
            }
            return;
        }
        let class = self.filter.classify_entry(path, FileType::RegularFile);
        self.index_entry(path, class);
        if class == EntryClass::Item && change != Change::Modified {
            queue.set_trusted(path, true);
        }
        match (class, change) {
            (_, Change::Created) => {}
            (EntryClass::Item, Change::Finished) => {
                self.check_item(queue, path, CheckTrigger::WriteClosed);
            }
            (EntryClass::Item, _) => self.check_item(queue, path, CheckTrigger::Other),
            (EntryClass::Sidecar, _) => queue.handle_sidecar_change(path),
            (EntryClass::Marker, _) if queue.inspector.get_file_marker() == path.file_name() => {
                self.pending_directories
                    .insert(split_path(path).0.to_owned());
            }
            _ => {}
        }
    }
}
