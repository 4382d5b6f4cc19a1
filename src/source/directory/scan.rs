//! One scan of the directory. It runs off the job's loop, so it may read file contents.

use super::filter::EntryClass;
use super::hierarchy::{WalkEntry, walk_directory};
use super::queue::{CandidateQueue, CheckTrigger};
use super::readiness::{CheckLevel, Inspector, Observation};
use super::sidecars::{StemIndex, can_be_shared};
use super::{Backend, SourceState};
use crate::fs::dir::{ignore_not_found, split_path};
use crate::model::version::FileVersion;
use crate::model::{Failure, Input, StateKind};
use crate::source::ScanTransaction;
use crate::store::RunMode;
use crate::store::in_place::{InputChecker, Snapshot, is_same_content};
use crate::util::cancellation::CancellationToken;
use crate::util::clock::BootInstant;
use crate::util::text::{PathContext, escape_for_display, format_os_error};
use anyhow::{Result, ensure};
use std::collections::HashSet;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_REPORTED_DIRECTORIES: usize = 3;
/// The number of state keys after which a scan commits, to bound its memory.
const MAX_UNCOMMITTED_KEYS: usize = 10_000;
/// How long a scan hashes kept files that have a legacy version. The size and mtime stand for the
/// content of the others, so that an upgrade does not read a whole archive.
const MAX_CONVERSION_TIME: Duration = Duration::from_secs(10);

/// Returns the hashed version of `path`, or `None` if it does not match `snapshot` any more.
pub fn hash_entry(
    inspector: &mut Inspector,
    path: &Path,
    snapshot: &Snapshot,
    cancellation: Option<&CancellationToken>,
) -> io::Result<Option<FileVersion>> {
    let (directory, name) = split_path(path);
    let parent = inspector.hierarchy.open_directory(directory)?;
    snapshot.compute_hashed_version(&parent, name, cancellation)
}

/// What one walk accumulates.
struct ScanProgress {
    started_at: BootInstant,
    /// Whether `--skip-existing` applies to the directory that is being listed.
    skips_existing: bool,
    mount_points: HashSet<PathBuf>,
    markers: Vec<PathBuf>,
    /// The hashes of the paths that wait for a marker.
    marker_files: HashSet<u64>,
}

impl SourceState {
    /// Scans the directory of `queue`, which is on the mount at `mount_point`.
    pub(super) fn scan_directory(
        &mut self,
        queue: &mut CandidateQueue,
        mount_point: &Path,
        scan: &mut ScanTransaction,
    ) -> Result<()> {
        let mut progress = ScanProgress {
            started_at: BootInstant::now(),
            skips_existing: false,
            mount_points: HashSet::new(),
            markers: Vec::new(),
            marker_files: HashSet::new(),
        };
        let sidecars = &self.config.selection.sidecars;
        let shares_sidecars = self.config.claims_files() && sidecars.iter().any(can_be_shared);
        self.stems = shares_sidecars.then(StemIndex::default);
        self.pending_directories.clear();
        queue.inspector.hierarchy.begin_scan();
        queue.remove_absent_entries();
        queue.recheck_blocked(|_| true);
        self.dismiss_failures(queue, scan)?;
        self.seen.take_returned_paths();

        let mut commit_result = Ok(());
        let walk_result = walk_directory(queue, Path::new(""), |queue, entry| {
            self.visit_entry(queue, entry, mount_point, &mut progress, scan);
            if scan.changes.state.len() >= MAX_UNCOMMITTED_KEYS {
                commit_result = scan.commit();
            }
            match commit_result.is_err() || scan.cancellation.is_cancelled() {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
        commit_result?;
        // `seen` has these changes already, so they are stored even if the scan fails.
        queue
            .inspector
            .hierarchy
            .destinations
            .save_state(&mut scan.changes.state);
        scan.commit()?;
        let hint = "check its mode and its mount";
        walk_result.with_path_context("read the directory", &self.config.path, hint)?;
        ensure!(
            !scan.cancellation.is_cancelled(),
            "the scan was interrupted"
        );

        queue.blocked.retain_marker_files(&progress.marker_files);
        queue.needs_hashing = false;
        self.check_claim_error(queue);
        for marker in &progress.markers {
            if let Err(error) = self.finalize_marker(queue, marker) {
                scan.errors.push(error.into());
            }
        }
        let state = &mut scan.changes.state;
        let job = (&*self.context.ledger, self.context.job_id);
        self.seen.expire_versions(
            &queue.inspector.hierarchy.root,
            job,
            scan.cancellation,
            state,
        )?;
        self.claim_errors.save_state(state);
        self.scanned_mounts
            .save_state(&progress.mount_points, state);
        scan.commit()?;
        self.scanned_mounts.extend(progress.mount_points);

        self.scanned_at = BootInstant::now();
        self.scan_duration = self
            .scanned_at
            .saturating_duration_since(progress.started_at);
        let status = queue.get_status(self.scanned_at);
        scan.items_seen = (status.ready_count + status.unready_count) as u64;
        Ok(())
    }

    fn visit_entry(
        &mut self,
        queue: &mut CandidateQueue,
        entry: WalkEntry,
        root_mount_point: &Path,
        progress: &mut ScanProgress,
        scan: &mut ScanTransaction,
    ) {
        match entry {
            WalkEntry::Directory(path) => {
                self.watch_directory(queue, path);
                let mount_point = match queue.inspector.hierarchy.find_sub_mount(path) {
                    Some(sub_mount) => self.config.real_path.join(sub_mount),
                    None => root_mount_point.to_owned(),
                };
                progress.skips_existing = self.context.job.spec.skip_existing
                    && self.scanned_mounts.is_first_scan(&mount_point);
                progress.mount_points.insert(mount_point);
            }
            WalkEntry::Leaf(path, EntryClass::Marker) => progress.markers.push(path.to_owned()),
            WalkEntry::Leaf(path, class) => {
                self.index_entry(path, class);
                if class == EntryClass::Item
                    && !queue.is_queued(path)
                    && !queue.blocked.contains(path)
                {
                    self.scan_item(queue, path, progress, scan);
                }
            }
            WalkEntry::Unreadable(path, error) => {
                if scan.errors.len() < MAX_REPORTED_DIRECTORIES {
                    scan.errors.push(Failure::new(format!(
                        "cannot read the directory {}: {}; change its mode, or --exclude it",
                        escape_for_display(self.config.path.join(path)),
                        format_os_error(&error)
                    )));
                }
            }
        }
    }

    fn scan_item(
        &mut self,
        queue: &mut CandidateQueue,
        path: &Path,
        progress: &mut ScanProgress,
        scan: &mut ScanTransaction,
    ) {
        self.watch_tree(queue, path);
        let inspector = &mut queue.inspector;
        let (state, cancellation) = (&mut scan.changes.state, Some(scan.cancellation));
        let mut observation = inspector.observe_entry(path, CheckLevel::Metadata);
        if let Observation::NeedsHash(old, snapshot) = observation {
            match hash_entry(inspector, path, &snapshot, cancellation) {
                Ok(Some(new)) if is_same_content(old, new) => {
                    self.seen.replace_version(path, old, new, state);
                    self.seen.clear_rewrites(path, state);
                }
                Ok(Some(_)) => {
                    self.seen.remove_version(path, old, state);
                    observation = inspector.observe_entry(path, CheckLevel::Metadata);
                }
                // It is changing or unreadable. An event or the next scan leads here again.
                Ok(None) | Err(_) => {}
            }
        }
        match observation {
            Observation::Seen(old @ FileVersion::Legacy { .. }, snapshot)
                if self.seen.can_convert_legacy_version(path) =>
            {
                let is_hashed = !self.config.claims_files()
                    && BootInstant::now() < progress.started_at + MAX_CONVERSION_TIME;
                let hashed =
                    is_hashed.then(|| hash_entry(inspector, path, &snapshot, cancellation));
                let new = hashed.and_then(Result::ok).flatten();
                let new = new.unwrap_or(snapshot.to_unhashed_version());
                self.seen.replace_version(path, old, new, state);
            }
            Observation::Candidate(candidate) if progress.skips_existing => {
                let version = candidate.snapshot.to_unhashed_version();
                self.seen.insert_version(path, version, state);
            }
            observation => {
                queue.place_entry(path, observation, None, CheckTrigger::Other);
                if queue.inspector.get_file_marker().is_some() && queue.is_blocked(path) {
                    progress.marker_files.insert(queue.hash_path(path));
                }
            }
        }
    }

    /// Watches the subdirectory `path`.
    pub(super) fn watch_directory(&self, queue: &mut CandidateQueue, path: &Path) {
        if self.context.mode != RunMode::Inspect {
            let inspector = &mut queue.inspector;
            inspector
                .watch
                .add_directory(&inspector.hierarchy.root.path, path);
        }
    }

    /// Watches the top directory of a tree that has not been handled, where its marker arrives.
    pub(super) fn watch_tree(&self, queue: &mut CandidateQueue, path: &Path) {
        if self.config.takes_directories && self.seen.get_version(path).is_none() {
            self.watch_directory(queue, path);
        }
    }

    /// Records an entry that may share a sidecar with an item.
    pub(super) fn index_entry(&mut self, path: &Path, class: EntryClass) {
        if let (Some(stems), EntryClass::Item | EntryClass::Sibling(_)) = (&mut self.stems, class) {
            stems.insert_path(path);
        }
    }

    /// Dismisses the failed items whose input was removed or, if it is kept, changed. A kept input
    /// that its attempt lost stays failed until it is restored.
    fn dismiss_failures(&self, queue: &CandidateQueue, scan: &mut ScanTransaction) -> Result<()> {
        let changes = &mut scan.changes;
        if let Backend::Claimed(store) = &self.backend {
            changes
                .dismissed_items
                .extend(store.list_removed_failures()?);
        }
        let checker = InputChecker {
            root: &queue.inspector.hierarchy.root,
            sidecars: &self.config.selection.sidecars,
            seen: &self.seen,
            cancellation: Some(scan.cancellation),
        };
        let keeps_files = !self.config.claims_files();
        self.context
            .ledger
            .visit_items(self.context.job_id, StateKind::Failed, |item| {
                let path = Path::new(&item.name);
                match &item.input {
                    Input::InPlace(input) => {
                        if let Ok(true) = checker.is_failure_obsolete(path, input) {
                            // The file may only be absent for a while, and was never handled.
                            self.seen
                                .remove_version(path, input.version, &mut changes.state);
                            changes.dismissed_items.push(item.seq);
                        }
                    }
                    Input::Claimed(_) if keeps_files && let Some(path) = item.get_path() => {
                        if let Ok(None) = ignore_not_found(path.symlink_metadata()) {
                            changes.dismissed_items.push(item.seq);
                        }
                    }
                    _ => {}
                }
            })
    }
}
