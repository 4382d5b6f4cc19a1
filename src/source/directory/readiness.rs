//! Decides whether an entry is complete: it has its sidecars and marker, it has been unchanged
//! for long enough, and nothing has it open for writing.

use super::hierarchy::{ARIA2_REASON, Hierarchy, is_absent};
use super::names::is_temporary_in_tree;
use super::watch::{CREATE_DEBOUNCE, Watch};
use crate::config::directory::DirectoryConfig;
use crate::fs::dir::{Dir, get_ctime_ns, get_file_type, get_mtime_ns, split_path};
use crate::fs::mount::MountKind;
use crate::model::version::FileVersion;
use crate::store::in_place::{
    AttributeSource, Comparison, SeenFiles, Snapshot, hash_fields, read_status,
};
use crate::util::clock::{BootInstant, Clocks};
use crate::util::text::{escape_for_display, format_duration, format_os_error};
use jiff::Timestamp;
use rustix::fs::{FileType, Stat};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

const LOCAL_SETTLE: Duration = Duration::from_secs(5);
/// The default settle time wherever a writer cannot be ruled out.
pub const NETWORK_SETTLE: Duration = Duration::from_secs(60);
/// An empty entry may be a placeholder, so it waits this many settle times.
const EMPTY_SETTLE_FACTOR: u32 = 12;

/// Why an entry is not ready, other than its settle time. Paths are relative to the directory.
#[derive(Clone, Debug, PartialEq)]
pub enum BlockReason {
    /// It has no content.
    Empty,
    /// This file, which is the entry, its sidecar or a part of it, is open for writing.
    Writer(PathBuf),
    /// It may have a writer that neither a lease nor an event can show.
    UnknownWriter,
    /// This sidecar does not exist.
    Sidecar(PathBuf),
    /// This marker does not exist, or is older than the file.
    Marker(PathBuf),
    /// The tree holds this temporary name.
    TemporaryName(PathBuf),
    /// It cannot be examined.
    Unreadable(String),
    /// It cannot be claimed.
    ClaimError(String),
}

impl BlockReason {
    /// Returns the text for the entry at `path`.
    pub fn describe_for(&self, path: &Path) -> impl fmt::Display {
        fmt::from_fn(move |formatter| match self {
            Self::Empty => write!(
                formatter,
                "empty, so it waits {EMPTY_SETTLE_FACTOR} settle times"
            ),
            Self::Writer(file) if file == path => formatter.write_str("still open for writing"),
            Self::Writer(file) => {
                write!(
                    formatter,
                    "{} is still open for writing",
                    escape_for_display(file)
                )
            }
            Self::UnknownWriter => write!(
                formatter,
                "waiting {} for it to settle, because another user may have it open (see --settle)",
                format_duration(NETWORK_SETTLE)
            ),
            Self::Sidecar(file) => {
                write!(
                    formatter,
                    "waiting for its sidecar {}",
                    escape_for_display(file)
                )
            }
            Self::Marker(file) => {
                write!(
                    formatter,
                    "waiting for the marker {}",
                    escape_for_display(file)
                )
            }
            Self::TemporaryName(file) => {
                write!(
                    formatter,
                    "holds the temporary name {}",
                    escape_for_display(file)
                )
            }
            Self::Unreadable(error) => write!(formatter, "cannot be read: {error}"),
            Self::ClaimError(error) => formatter.write_str(error),
        })
    }
}

/// How thoroughly an entry is examined.
#[derive(Clone, Copy, PartialEq)]
pub enum CheckLevel {
    /// Cached attributes only.
    Metadata,
    /// As immediately before a claim: the server's attributes, and writers too.
    Full,
}

/// Whether anything has an entry open for writing.
#[derive(Clone, PartialEq)]
pub enum WriterStatus {
    /// Nothing has, or the check was not requested.
    Absent,
    /// No lease could be taken, and no event shows a writer.
    Unknown,
    /// This file is open for writing.
    Present(PathBuf),
}

/// An entry that has everything it needs, except perhaps its settle time.
pub struct Candidate {
    /// The entry, without its sidecars.
    pub snapshot: Snapshot,
    /// Changes whenever the entry or one of its sidecars does.
    pub checksum: u32,
    /// The newest ctime of the entry and its sidecars.
    pub ctime_ns: i64,
    /// The kind of its filesystem.
    pub mount_kind: MountKind,
    /// Determined only with `CheckLevel::Full`.
    pub writer: WriterStatus,
}

/// Returns the key by which entries run: the mtime, or the ctime if that is earlier.
pub fn get_sort_key(stat: &Stat) -> i64 {
    get_mtime_ns(stat).min(get_ctime_ns(stat))
}

/// Converts a file time.
pub fn to_timestamp(time_ns: i64) -> Timestamp {
    Timestamp::from_nanosecond(time_ns.into()).unwrap_or(Timestamp::MAX)
}

/// The result of examining a path that the filter selects.
pub enum Observation {
    /// It does not exist, or has another type.
    NotFound,
    /// It is not an item, for this reason.
    Skipped(&'static str),
    /// It has this version, which needs no run.
    Seen(FileVersion, Snapshot),
    /// Only its hash can tell whether it still has this version.
    NeedsHash(FileVersion, Snapshot),
    /// It is incomplete. The status is absent if it cannot be read.
    Blocked(BlockReason, Option<Stat>),
    /// It is complete once it has settled.
    Candidate(Candidate),
}

/// Examines the entries of one job. Paths are relative to its directory.
pub struct Inspector {
    /// The job's settings.
    pub config: Arc<DirectoryConfig>,
    /// The directory.
    pub hierarchy: Hierarchy,
    /// Its events.
    pub watch: Watch,
    /// The versions that need no run.
    pub seen: Arc<SeenFiles>,
    /// The boot-clock time of the Unix epoch, which moves when the wall clock is set.
    epoch: BootInstant,
    last_clock_step: Option<BootInstant>,
}

impl AsMut<Hierarchy> for Inspector {
    fn as_mut(&mut self) -> &mut Hierarchy {
        &mut self.hierarchy
    }
}

impl Inspector {
    /// Creates an inspector that watches nothing yet.
    pub fn new(config: Arc<DirectoryConfig>, hierarchy: Hierarchy, seen: Arc<SeenFiles>) -> Self {
        Self {
            config,
            hierarchy,
            watch: Watch::default(),
            seen,
            epoch: BootInstant::from_timestamp(Timestamp::UNIX_EPOCH),
            last_clock_step: None,
        }
    }

    /// Examines `path`.
    pub fn observe_entry(&mut self, path: &Path, level: CheckLevel) -> Observation {
        match self.read_entry(path, level) {
            Ok(observation) => observation,
            Err(error) if is_absent(&error) => Observation::NotFound,
            Err(error) => {
                Observation::Blocked(BlockReason::Unreadable(format_os_error(&error)), None)
            }
        }
    }

    /// Returns the status of `path`, if it can be read.
    pub fn stat_path(&mut self, path: &Path) -> Option<Stat> {
        let (directory, name) = split_path(path);
        self.hierarchy
            .open_directory(directory)
            .ok()?
            .stat_entry(name)
            .ok()
    }

    fn read_entry(&mut self, path: &Path, level: CheckLevel) -> io::Result<Observation> {
        let (directory, name) = split_path(path);
        let parent = self.hierarchy.open_directory(directory)?;
        let source = match level {
            CheckLevel::Full if self.hierarchy.get_mount_kind(path).is_remote() => {
                AttributeSource::Server
            }
            _ => AttributeSource::Cache,
        };
        let Some(stat) = read_status(&parent, name, source)? else {
            return Ok(Observation::NotFound);
        };
        let mut writer = WriterStatus::Absent;
        let snapshot = match (get_file_type(&stat), self.config.takes_directories) {
            (FileType::RegularFile, false) => Snapshot::from_file(stat),
            (FileType::Directory, true) => {
                match self.read_tree(&parent, path, stat, (level, source), &mut writer)? {
                    Ok(snapshot) => snapshot,
                    Err(observation) => return Ok(*observation),
                }
            }
            _ => return Ok(Observation::NotFound),
        };
        let sidecars = &self.config.selection.sidecars;
        if let Some(version) = self.seen.get_version(path) {
            match snapshot.compare_version(version, &parent, path, sidecars) {
                Comparison::Same => return Ok(Observation::Seen(version, snapshot)),
                Comparison::NeedsHash => return Ok(Observation::NeedsHash(version, snapshot)),
                Comparison::Different => {}
            }
        }
        if let Some(marker) = self.find_awaited_marker(&parent, path, &snapshot)? {
            return Ok(Observation::Blocked(
                BlockReason::Marker(marker),
                Some(stat),
            ));
        }
        let mount_kind = self.hierarchy.get_mount_kind(path);
        if level == CheckLevel::Full && !self.config.takes_directories {
            if self.hierarchy.is_aria2_download(&parent, path) {
                return Ok(Observation::Skipped(ARIA2_REASON));
            }
            writer = self.probe_writer(&parent, path);
        }
        let (mut fingerprint, mut ctime_ns) = (snapshot.fingerprint, snapshot.ctime_ns);
        for sidecar in sidecars {
            let sidecar_name = sidecar.get_name(name);
            let sidecar_path = path.with_file_name(&sidecar_name);
            let status = read_status(&parent, &sidecar_name, source)?;
            let Some(status) = status.filter(|stat| get_file_type(stat).is_file()) else {
                return Ok(Observation::Blocked(
                    BlockReason::Sidecar(sidecar_path),
                    Some(stat),
                ));
            };
            let sidecar = Snapshot::from_file(status);
            fingerprint = hash_fields(fingerprint, [sidecar.fingerprint as i64]);
            ctime_ns = ctime_ns.max(sidecar.ctime_ns);
            if level == CheckLevel::Full
                && let present @ WriterStatus::Present(_) =
                    self.probe_writer(&parent, &sidecar_path)
            {
                writer = present;
            }
        }
        Ok(Observation::Candidate(Candidate {
            snapshot,
            checksum: fingerprint as u32,
            ctime_ns,
            mount_kind,
            writer,
        }))
    }

    /// Walks the tree at `path` once, unless a cheaper check shows that it is not a candidate.
    fn read_tree(
        &mut self,
        parent: &Dir,
        path: &Path,
        stat: Stat,
        (level, source): (CheckLevel, AttributeSource),
        writer: &mut WriterStatus,
    ) -> io::Result<Result<Snapshot, Box<Observation>>> {
        let name = split_path(path).1;
        let block = |reason| Ok(Err(Box::new(Observation::Blocked(reason, Some(stat)))));
        if let Some(reason) = self.hierarchy.examine_directory(parent, path)? {
            return Ok(Err(Box::new(Observation::Skipped(reason))));
        }
        if self
            .hierarchy
            .destinations
            .contains_former_destination(path)
        {
            return Ok(Err(Box::new(Observation::Skipped(
                "holds a former destination",
            ))));
        }
        let marker = self.config.marker.as_deref();
        if let Some(marker) = marker {
            let status = read_status(&parent.open_child(name)?, marker, source)?;
            if !status.is_some_and(|status| get_file_type(&status).is_file()) {
                return block(BlockReason::Marker(path.join(marker)));
            }
        }
        let mut temporary_path = None;
        let snapshot = Snapshot::from_tree(parent, name, stat, source, |entry| {
            if temporary_path.is_some() {
                return;
            }
            if !self.config.selection.all_files
                && Some(entry.path.as_os_str()) != marker
                && is_temporary_in_tree(&entry.name.to_string_lossy())
            {
                temporary_path = Some(path.join(entry.path));
            } else if level == CheckLevel::Full
                && get_file_type(entry.stat).is_file()
                && !matches!(writer, WriterStatus::Present(_))
            {
                match self.probe_writer(entry.parent, &path.join(entry.path)) {
                    WriterStatus::Absent => {}
                    status => *writer = status,
                }
            }
        })?;
        match temporary_path {
            Some(temporary_path) => block(BlockReason::TemporaryName(temporary_path)),
            None => Ok(Ok(snapshot)),
        }
    }

    /// Returns the marker of the files in one directory, if the job has one.
    pub fn get_file_marker(&self) -> Option<&OsStr> {
        match self.config.takes_directories {
            true => None,
            false => self.config.marker.as_deref(),
        }
    }

    /// Returns the path of the marker if it has not released the file at `path`.
    fn find_awaited_marker(
        &self,
        parent: &Dir,
        path: &Path,
        file: &Snapshot,
    ) -> io::Result<Option<PathBuf>> {
        let Some(marker) = self.get_file_marker() else {
            return Ok(None);
        };
        let is_later =
            |stat: Stat| get_file_type(&stat).is_file() && get_ctime_ns(&stat) >= file.ctime_ns;
        let is_released = parent.find_entry(marker)?.is_some_and(is_later)
            || self.seen.is_released(path, file.mtime_fingerprint);
        Ok((!is_released).then(|| path.with_file_name(marker)))
    }

    /// The kernel refuses a read lease on a file that is open for writing. It grants none on
    /// another user's file, and a network filesystem refuses leases for reasons of its own.
    fn probe_writer(&self, parent: &Dir, path: &Path) -> WriterStatus {
        let file = match self.hierarchy.get_mount_kind(path) {
            MountKind::Network => None,
            _ => parent.open_file(split_path(path).1).ok(),
        };
        match file.and_then(crate::daemon::sys::has_writer) {
            Some(false) => WriterStatus::Absent,
            None if !self.watch.is_unclosed(path) => WriterStatus::Unknown,
            _ => WriterStatus::Present(path.to_owned()),
        }
    }

    /// Returns true if one lookup shows that `reason` still applies, which saves walking a tree.
    pub fn is_still_blocked(&mut self, reason: &BlockReason) -> bool {
        match reason {
            BlockReason::TemporaryName(path) => self.stat_path(path).is_some(),
            BlockReason::Writer(path) => {
                let parent = self.hierarchy.open_directory(split_path(path).0);
                parent.is_ok_and(|parent| {
                    matches!(self.probe_writer(&parent, path), WriterStatus::Present(_))
                })
            }
            _ => false,
        }
    }

    /// Returns the settle time on a filesystem of this `kind`.
    pub fn get_settle_time(&self, kind: MountKind) -> Duration {
        let default = if kind.is_remote() {
            NETWORK_SETTLE
        } else {
            LOCAL_SETTLE
        };
        self.config.settle.unwrap_or(default)
    }

    /// Returns true if `candidate` must be unchanged for `NETWORK_SETTLE`, which is longer than
    /// its settle time, unless events have shown who wrote it.
    pub fn needs_network_settle(&self, candidate: &Candidate) -> bool {
        candidate.writer == WriterStatus::Unknown
            && self.config.settle.is_none()
            && !candidate.mount_kind.is_remote()
    }

    /// Returns how long `candidate` must be unchanged. `is_finished` is true if the kernel has
    /// just reported a close or a rename.
    pub fn get_required_age(&self, candidate: &Candidate, is_finished: bool) -> Duration {
        let settle = self.get_settle_time(candidate.mount_kind);
        match (candidate.snapshot.is_empty, is_finished) {
            (false, _) => settle,
            (true, true) => settle.saturating_mul(EMPTY_SETTLE_FACTOR),
            (true, false) => settle
                .saturating_mul(EMPTY_SETTLE_FACTOR)
                .max(CREATE_DEBOUNCE),
        }
    }

    /// Returns since when `candidate` is known to be unchanged, if it is seen for the first time.
    /// A local ctime comes from this host's clock and no sender can set it, but it proves nothing
    /// across a clock step.
    pub fn get_unchanged_since(&mut self, candidate: &Candidate, now: Clocks) -> BootInstant {
        if candidate.mount_kind != MountKind::Local {
            return now.boot;
        }
        let epoch = now.to_boot_instant(Timestamp::UNIX_EPOCH);
        let step = epoch
            .max(self.epoch)
            .saturating_duration_since(epoch.min(self.epoch));
        if step > Duration::from_secs(1) {
            (self.epoch, self.last_clock_step) = (epoch, Some(now.boot));
        }
        let changed_at = now
            .to_boot_instant(to_timestamp(candidate.ctime_ns))
            .min(now.boot);
        self.last_clock_step
            .map_or(changed_at, |step| step.max(changed_at))
    }
}
