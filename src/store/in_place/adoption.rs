//! Takes over the unfinished runs of kept files from jobs that are no longer configured. The job
//! then waits for their commands, as it does for those of its own earlier poller.

use super::SeenFiles;
use crate::fs::dir::split_path;
use crate::model::{Changes, Input, Item, JobId, StateKind};
use crate::store::{JobContext, RunMode};
use crate::util::lock_mutex;
use crate::util::text::escape_for_display;
use anyhow::Result;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// The directory jobs that this process has opened.
static OPENED_JOBS: Mutex<BTreeSet<i64>> = Mutex::new(BTreeSet::new());

/// Returns true if the job selects this path, which is relative to its directory.
pub type PathSelector = Box<dyn Fn(&Path) -> bool + Send + Sync>;

/// Searches once for the runs that one job takes over.
pub struct RunAdopter {
    context: JobContext,
    seen: Arc<SeenFiles>,
    selector: PathSelector,
    is_pending: AtomicBool,
}

impl RunAdopter {
    /// Does no I/O.
    pub fn new(context: &JobContext, seen: Arc<SeenFiles>, selector: PathSelector) -> Self {
        if context.mode != RunMode::Inspect {
            lock_mutex(&OPENED_JOBS).insert(context.job_id.0);
        }
        Self {
            context: context.clone(),
            seen,
            selector,
            is_pending: AtomicBool::new(true),
        }
    }

    /// Returns true until `adopt_runs` has succeeded.
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Relaxed)
    }

    /// Transfers the running and succeeded items whose files this job selects, and returns them.
    pub fn adopt_runs(&self) -> Result<Vec<Item>> {
        let JobContext { ledger, job_id, .. } = &self.context;
        if !self.is_pending() {
            return Ok(Vec::new());
        }
        let mut changes = Changes::default();
        for stored in ledger.list_jobs()? {
            if stored.is_configured
                || stored.id == *job_id
                || stored.spec.dir.is_none()
                || stored.spec.directories != self.context.job.spec.directories
            {
                continue;
            }
            for kind in [StateKind::Running, StateKind::Succeeded] {
                ledger.visit_items(stored.id, kind, |mut item| {
                    if let Some(path) = self.select_item(stored.id, &item)
                        && let Input::InPlace(input) = &item.input
                    {
                        self.seen
                            .insert_version(&path, input.version, &mut changes.state);
                        item.ordering_key = Some(escape_for_display(&path));
                        item.name = path.into();
                        changes.items.push(item);
                    }
                })?;
            }
        }
        if !changes.items.is_empty() {
            let seqs = Vec::from_iter(changes.items.iter().map(|item| item.seq));
            ledger.transfer_items(&seqs, *job_id)?;
            ledger.commit(*job_id, &changes)?;
        }
        self.is_pending.store(false, Ordering::Relaxed);
        Ok(changes.items)
    }

    /// Returns the path of `item` relative to this job's directory, if the job takes it over.
    fn select_item(&self, owner: JobId, item: &Item) -> Option<PathBuf> {
        let Input::InPlace(input) = &item.input else {
            return None;
        };
        let (parent, name) = split_path(&input.path);
        let real_path = parent.canonicalize().ok()?.join(name);
        let directory = &self.context.job.get_directory()?.real_path;
        let path = real_path.strip_prefix(directory).ok()?;
        // After a reload, only a predecessor on the same directory is known to have finished.
        let may_be_active = path != item.name && lock_mutex(&OPENED_JOBS).contains(&owner.0);
        (!may_be_active && (self.selector)(path)).then(|| path.to_owned())
    }
}
