//! Translates inotify events. They bring the check of an entry forward, and show which files have
//! been written without a close. Scans find everything without them.

use crate::util::clock::BootInstant;
use crate::util::poll_set::{PollSet, ReadySet};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{Stat, lstat};
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A file is empty and has no writer for an instant while it is being created.
pub const CREATE_DEBOUNCE: Duration = Duration::from_millis(250);
/// Bounds one call, so that a flood of events does not delay the job's loop.
const MAX_EVENTS_PER_CALL: usize = 2000;

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// A file was created. `Modified` or `Finished` follows.
    Created,
    /// A file was closed after writing, or renamed into place.
    Finished,
    /// A file's content or metadata changed `CREATE_DEBOUNCE` ago, and it was not closed since.
    Modified,
    /// A file was deleted or renamed away.
    Removed,
    /// A directory was created, or its metadata changed.
    DirectoryChanged,
    /// A directory was renamed into place.
    DirectoryMovedIn,
    /// A directory was deleted or renamed away.
    DirectoryRemoved,
}

/// An event, with paths relative to the job's directory.
pub enum WatchEvent {
    /// An entry changed.
    Entry(PathBuf, Change),
    /// The job's directory itself changed.
    RootChanged,
    /// Events were lost.
    Overflow,
}

/// The watches on one directory tree.
#[derive(Default)]
pub struct Watch {
    inotify: Option<OwnedFd>,
    root: PathBuf,
    directories: HashMap<i32, PathBuf>,
    descriptors: BTreeMap<PathBuf, i32>,
    unclosed_files: HashSet<PathBuf>,
    /// When each of `modified_files` is reported, unless it is closed first.
    debounce_deadlines: VecDeque<(BootInstant, PathBuf)>,
    modified_files: HashSet<PathBuf>,
    /// The cookie of the rename that is moving an unclosed file.
    unclosed_rename: Option<u32>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(inotify) = self.inotify.take() {
            crate::util::inotify::release(inotify, self.directories.keys().copied());
        }
    }
}

impl Watch {
    /// Watches `directory` below `root`. If that fails, scans alone find its files.
    pub fn add_directory(&mut self, root: &Path, directory: &Path) {
        if self.inotify.is_none() {
            self.inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
            self.root = root.to_owned();
        }
        let Some(inotify) = &self.inotify else {
            return;
        };
        let writes =
            WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CLOSE_WRITE;
        let names =
            WatchFlags::MOVE | WatchFlags::DELETE | WatchFlags::MOVE_SELF | WatchFlags::EXCL_UNLINK;
        // Joining an empty path adds a slash, so only the root may be a symlink.
        let flags = writes | names | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        let Ok(descriptor) = inotify::add_watch(inotify, root.join(directory), flags) else {
            return;
        };
        if let Some(previous_path) = self.directories.insert(descriptor, directory.to_owned()) {
            self.descriptors.remove(&previous_path);
        }
        if let Some(replaced) = self.descriptors.insert(directory.to_owned(), descriptor) {
            self.directories.remove(&replaced);
            let _ = inotify::remove_watch(inotify, replaced);
        }
    }

    /// Removes the watches on `directory` and below, which would otherwise follow it elsewhere.
    pub fn remove_directory(&mut self, directory: &Path) {
        let following = self.descriptors.range(directory.to_owned()..);
        let below = following.take_while(|(path, _)| path.starts_with(directory));
        let below: Vec<i32> = below.map(|(_, descriptor)| *descriptor).collect();
        for descriptor in below {
            self.forget_descriptor(descriptor);
            if let Some(inotify) = &self.inotify {
                let _ = inotify::remove_watch(inotify, descriptor);
            }
        }
        self.unclosed_files
            .retain(|path| !path.starts_with(directory));
    }

    fn forget_descriptor(&mut self, descriptor: i32) {
        if let Some(path) = self.directories.remove(&descriptor) {
            self.descriptors.remove(&path);
        }
    }

    /// Registers the inotify descriptor.
    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        if let Some(inotify) = &self.inotify {
            poll_set.add_reader(inotify);
        }
    }

    /// Returns when the next debounced event is due.
    pub fn get_deadline(&self) -> Option<BootInstant> {
        self.debounce_deadlines
            .front()
            .map(|(deadline, _)| *deadline)
    }

    /// Returns true if the kernel has events.
    pub fn is_readable(&self, ready: &ReadySet) -> bool {
        self.inotify
            .as_ref()
            .is_some_and(|inotify| ready.contains(inotify))
    }

    /// Returns true if a write to `path` was reported, and no close after it.
    pub fn is_unclosed(&self, path: &Path) -> bool {
        self.unclosed_files.contains(path)
    }

    /// Returns the kernel's events, and the debounced ones that are due at `now`.
    pub fn collect_events(&mut self, ready: &ReadySet, now: BootInstant) -> Vec<WatchEvent> {
        let mut events = Vec::new();
        if self.is_readable(ready) {
            self.read_events(&mut events);
        }
        while events.len() < 2 * MAX_EVENTS_PER_CALL
            && let Some((_, path)) = self.debounce_deadlines.pop_front_if(|(due, _)| *due <= now)
        {
            if self.modified_files.remove(&path) {
                events.push(WatchEvent::Entry(path, Change::Modified));
            }
        }
        if self.modified_files.is_empty() {
            self.debounce_deadlines.clear();
        }
        events
    }

    fn read_events(&mut self, events: &mut Vec<WatchEvent>) {
        let Some(inotify) = self.inotify.take() else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&inotify, &mut buffer);
        for count in 0.. {
            // A read that returned only a few events has emptied the queue.
            let is_last_read = (1..32).contains(&count) || count >= MAX_EVENTS_PER_CALL;
            if is_last_read && reader.is_buffer_empty() {
                break;
            }
            let Ok(event) = reader.next() else { break };
            let name = event
                .file_name()
                .map(|name| OsStr::from_bytes(name.to_bytes()));
            events.extend(self.translate_event(event.wd(), event.events(), event.cookie(), name));
        }
        self.inotify = Some(inotify);
    }

    /// Setting only the mtime is reported as a write that no close follows. A real write leaves
    /// the mtime equal to the ctime.
    fn is_mtime_update(&self, path: &Path) -> bool {
        let times_differ =
            |stat: Stat| (stat.st_mtime, stat.st_mtime_nsec) != (stat.st_ctime, stat.st_ctime_nsec);
        !self.is_unclosed(path) && lstat(self.root.join(path)).is_ok_and(times_differ)
    }

    fn translate_event(
        &mut self,
        descriptor: i32,
        flags: ReadFlags,
        cookie: u32,
        name: Option<&OsStr>,
    ) -> Option<WatchEvent> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            // Closes were lost too, and a file must not wait for one indefinitely.
            self.unclosed_files.clear();
            return Some(WatchEvent::Overflow);
        }
        let directory = self.directories.get(&descriptor)?;
        let Some(name) = name else {
            let is_root = directory.as_os_str().is_empty();
            if flags.contains(ReadFlags::IGNORED) {
                self.forget_descriptor(descriptor);
            }
            return is_root.then_some(WatchEvent::RootChanged);
        };
        let path = directory.join(name);
        let is_removed = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
        let is_moved_in = flags.contains(ReadFlags::MOVED_TO);
        let change = match (flags.contains(ReadFlags::ISDIR), is_removed) {
            (true, true) => Change::DirectoryRemoved,
            (true, false) if is_moved_in => Change::DirectoryMovedIn,
            (true, false) => Change::DirectoryChanged,
            (false, true) => {
                self.modified_files.remove(&path);
                if self.unclosed_files.remove(&path) {
                    self.unclosed_rename = Some(cookie);
                }
                Change::Removed
            }
            (false, false) => {
                let arrives_unclosed = is_moved_in && self.unclosed_rename == Some(cookie);
                self.track_write(&path, flags, arrives_unclosed)?
            }
        };
        Some(WatchEvent::Entry(path, change))
    }

    /// Updates the state of the file `path`, and returns the change to report at once.
    fn track_write(&mut self, path: &Path, flags: ReadFlags, is_unclosed: bool) -> Option<Change> {
        if is_unclosed || flags.contains(ReadFlags::MODIFY) && !self.is_mtime_update(path) {
            self.unclosed_files.insert(path.to_owned());
        } else if flags.intersects(ReadFlags::CLOSE_WRITE | ReadFlags::MOVED_TO) {
            self.unclosed_files.remove(path);
            self.modified_files.remove(path);
            return Some(Change::Finished);
        }
        if self.modified_files.insert(path.to_owned()) {
            let deadline = BootInstant::now() + CREATE_DEBOUNCE;
            self.debounce_deadlines
                .push_back((deadline, path.to_owned()));
        }
        flags.contains(ReadFlags::CREATE).then_some(Change::Created)
    }
}
