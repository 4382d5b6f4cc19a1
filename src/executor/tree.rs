//! Finds the processes of a run.
//!
//! The *members* of a tree are the processes in its leaders' sessions and process groups. A
//! *detached* process came from the run but has left those, as a daemon does; it is waited for or
//! ended only if it uses the run's directories.

use super::children::is_owned_child;
use super::marker::RunMarker;
use super::process_table::{ProcessInfo, Snapshot};
use crate::model::ProcessIdentity;
use crate::util::clock::BootInstant;
use std::path::PathBuf;

/// How the detached processes of a tree are recognized.
pub enum Lineage {
    /// Descendants of the poller that started since then, and belong to no other command.
    Command { started_at: BootInstant },
    /// As `Command`, for one request to the worker `pid`, which itself keeps running.
    Worker {
        started_at: BootInstant,
        pid: i32,
        /// The worker's own processes, which read a pipe, start during its first request.
        is_first_request: bool,
    },
    /// By their environment. The run was started by an earlier poller.
    Orphaned(RunMarker),
}

/// Describes the processes of one run.
pub struct ProcessTree {
    pub leaders: Vec<ProcessIdentity>,
    /// The claim directories and `{out}`.
    pub directories: Vec<PathBuf>,
    pub lineage: Lineage,
}

impl ProcessTree {
    /// Returns the members, and drops each leader whose id is free or has been reused.
    pub fn find_members<'a>(&mut self, snapshot: &'a Snapshot) -> Vec<&'a ProcessInfo> {
        self.leaders
            .retain(|leader| match snapshot.get_process(leader.pid) {
                Some(process) => process.started_at_ms <= leader.alive_at,
                None => snapshot
                    .processes
                    .iter()
                    .any(|process| process.is_led_by(leader.pid)),
            });
        let members = snapshot
            .processes
            .iter()
            .filter(|process| self.has_member(process));
        members.collect()
    }

    pub fn has_member(&self, process: &ProcessInfo) -> bool {
        self.leaders
            .iter()
            .any(|leader| process.is_led_by(leader.pid))
    }

    pub fn has_leader(&self, pid: i32) -> bool {
        self.leaders.iter().any(|leader| leader.pid == pid)
    }

    pub fn find_detached<'a>(&self, snapshot: &'a Snapshot) -> Vec<&'a ProcessInfo> {
        let others = snapshot
            .processes
            .iter()
            .filter(|process| !self.has_member(process));
        let (started_at, worker, is_first_request) = match self.lineage {
            Lineage::Orphaned(ref marker) => {
                let marked = others.filter(|process| marker.matches(process.get_variables()));
                return marked.collect();
            }
            Lineage::Command { started_at } => (started_at, None, false),
            Lineage::Worker {
                started_at,
                pid,
                is_first_request,
            } => (started_at, Some(pid), is_first_request),
        };
        let detached = others.filter(|process| {
            let is_in_worker = Some(process.session) == worker && process.pid != process.session;
            snapshot.own_descendants.contains(&process.pid)
                && process.is_started_since(started_at)
                && (is_in_worker || !is_owned_child(process.session))
                // A child that was just forked has not replaced the worker's stdin yet.
                && !(is_first_request && process.is_sleeping && process.has_piped_stdin())
        });
        detached.collect()
    }
}
