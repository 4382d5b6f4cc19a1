//! Determines, from what a killed poller left on disk, the step that each open item had reached.

use crate::audit::{Verdict, read_journal};
use crate::fixture::Fixture;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// The file is in its claim directory, and the ledger has no row for it.
    Claimed,
    /// The attempt is in the ledger, and the command has not begun.
    AttemptRecorded,
    Running,
    /// The command has ended, and its result is not in the ledger.
    Exited,
    SuccessRecorded,
    HalfPublished,
    Published,
    /// The file has left its claim directory, and the ledger does not say so.
    Finalized,
}

/// Returns the name and state of each row. Reads a copy, so that the next poller has to recover
/// the ledger itself.
pub fn read_ledger(fixture: &Fixture) -> Vec<(String, String)> {
    let copy = tempfile::tempdir().unwrap();
    for name in ["ledger.db", "ledger.db-wal"] {
        let path = fixture.resolve_path(".poll").join(name);
        if path.exists() {
            fs::copy(path, copy.path().join(name)).unwrap();
        }
    }
    let connection = rusqlite::Connection::open(copy.path().join("ledger.db")).unwrap();
    // The first poller may have been killed before it created the table.
    let Ok(mut query) = connection.prepare("SELECT CAST(name AS TEXT), state FROM items") else {
        return Vec::new();
    };
    let rows = query.query_map([], |row| row.try_into()).unwrap();
    rows.map(Result::unwrap).collect()
}

/// Returns the step of each item that is between its claim and its completion.
pub fn inspect_items(fixture: &Fixture) -> BTreeMap<String, Step> {
    let journal = read_journal(fixture);
    let states = BTreeMap::from_iter(read_ledger(fixture));
    let mut claimed_names = BTreeSet::new();
    for directory in fixture.list_names("in/.working") {
        claimed_names.extend(fixture.list_names(&format!("in/.working/{directory}")));
    }
    let get_step = |item: &String| {
        let is_claimed = claimed_names.contains(item);
        let last_attempt = journal.get(item).and_then(|attempts| attempts.last());
        let last_attempt = last_attempt.filter(|attempt| attempt.generation == fixture.generation);
        let result_paths =
            ["a", "b"].map(|part| fixture.resolve_path(format!("results/{item}.{part}")));
        let published_count = result_paths.iter().filter(|path| path.exists()).count();
        Some(match states.get(item).map(String::as_str) {
            None if is_claimed => Step::Claimed,
            Some("running") => match last_attempt.map(|attempt| attempt.verdict) {
                None | Some(Some(Verdict::Failed)) => Step::AttemptRecorded,
                Some(None | Some(Verdict::Orphaned)) => Step::Running,
                Some(Some(Verdict::Succeeded)) => Step::Exited,
            },
            Some("succeeded") => match published_count {
                0 => Step::SuccessRecorded,
                1 => Step::HalfPublished,
                _ if fixture.job.claims_files() && !is_claimed => Step::Finalized,
                _ => Step::Published,
            },
            _ => return None,
        })
    };
    let items = fixture.items.iter();
    items
        .filter_map(|item| Some((item.clone(), get_step(item)?)))
        .collect()
}
