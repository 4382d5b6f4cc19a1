//! Finds the commands that have outlived their poller. Their items do not run until they are gone.
//!
//! A stored identity finds a command whatever it does to its environment. The environment finds
//! one whose identity was never stored, or was stored in another state root.

use super::DetachedRun;
use super::arguments::list_run_directories;
use super::children::is_owned_child;
use super::marker::{RunMarker, get_worker_workspace};
use super::process_table::{Access, ProcessInfo, Snapshot, create_identity, is_from_this_boot};
use super::tree::{Lineage, ProcessTree};
use crate::model::{ProcessIdentity, RunHandle};
use std::collections::HashSet;
use std::path::PathBuf;

/// A session id is assumed not to be reused within this time after its leader started.
const MIN_PID_REUSE_MS: u64 = 10 * 60 * 1000;

struct Candidate<'a> {
    process: &'a ProcessInfo,
    /// Set if the process came from a worker.
    workspace: Option<PathBuf>,
}

/// The processes that may be from an earlier poller.
pub struct OrphanFinder<'a> {
    /// `None` if `/proc` cannot be read.
    candidates: Option<Vec<Candidate<'a>>>,
}

impl<'a> OrphanFinder<'a> {
    pub fn new(snapshot: Option<&'a Snapshot>) -> Self {
        let poller = ProcessInfo::read(std::process::id().cast_signed());
        let own_group = poller.ok().flatten().map(|poller| poller.group);
        let read_candidate = |process: &'a ProcessInfo| {
            if process.group <= 1
                || Some(process.group) == own_group
                || is_owned_child(process.session)
            {
                return None;
            }
            Some(Candidate {
                process,
                workspace: get_worker_workspace(process.get_variables()),
            })
        };
        Self {
            candidates: snapshot.map(|snapshot| {
                snapshot
                    .processes
                    .iter()
                    .filter_map(read_candidate)
                    .collect()
            }),
        }
    }

    /// Returns the tree of `run`. Any of `workers` may be handling a run that has no handle.
    pub fn find_tree(&self, run: &DetachedRun, workers: &[ProcessIdentity]) -> ProcessTree {
        let marker = RunMarker::new(&run.items);
        let output_directories = run.items.iter().flat_map(|item| &item.output_directory);
        let mut directories = list_run_directories(&run.items, output_directories);
        for directory in &mut directories {
            if let Ok(canonical) = directory.canonicalize() {
                *directory = canonical;
            }
        }
        let is_marked = |candidate: &Candidate| {
            let workspace = candidate.workspace.as_ref();
            marker.matches(candidate.process.get_variables())
                || workspace.is_some_and(|workspace| {
                    directories.iter().any(|path| path.starts_with(workspace))
                })
        };
        let mut leaders = match &run.handle {
            Some(RunHandle::Local(identity)) => vec![*identity],
            _ => workers.to_vec(),
        };
        leaders.retain(|leader| is_from_this_boot(leader) && !is_owned_child(leader.pid));
        if let Some(candidates) = &self.candidates {
            // Once a session is empty, an unrelated daemon can get its id. A session without its
            // leader therefore counts only with evidence that it is the run's.
            leaders.retain(|leader| {
                candidates.iter().any(|candidate| {
                    let process = candidate.process;
                    process.is_led_by(leader.pid)
                        && (process.started_at_ms <= leader.alive_at + MIN_PID_REUSE_MS
                            || is_marked(candidate)
                            || process.get_access(&directories) >= Access::Read)
                })
            });
            if run.handle.is_none() {
                // A daemon that a worker started has the worker's variables, but not its stdin.
                let marked = candidates.iter().filter(|candidate| {
                    is_marked(candidate)
                        && (candidate.workspace.is_none() || candidate.process.has_piped_stdin())
                });
                let marked = Vec::from_iter(marked.map(|candidate| candidate.process));
                // A marked session leader is the leader of its group, and so covers its session.
                // The session of a command of release 0.1.0 is the poller's, and is not covered.
                let groups: HashSet<_> = marked.iter().map(|process| process.group).collect();
                leaders.extend(groups.into_iter().map(create_identity));
            }
        }
        ProcessTree {
            leaders,
            directories,
            lineage: Lineage::Orphaned(marker),
        }
    }
}
