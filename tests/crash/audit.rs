//! Checks the commands' own journal, and the files at the end, against the guarantees.

use crate::crash_state::{Step, inspect_items, read_ledger};
use crate::fixture::Fixture;
use std::collections::{BTreeMap, BTreeSet};

/// How an attempt ended, according to its command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Succeeded,
    Failed,
    /// Its poller had been killed.
    Orphaned,
}

pub struct Attempt {
    pub generation: usize,
    id: String,
    /// `None` while it runs.
    pub verdict: Option<Verdict>,
}

/// Returns the attempts of each item. Panics if two of them overlapped.
pub fn read_journal(fixture: &Fixture) -> BTreeMap<String, Vec<Attempt>> {
    let mut items = BTreeMap::<_, Vec<Attempt>>::new();
    let journal = fixture.read_file("journal");
    for line in journal
        .split_inclusive('\n')
        .filter_map(|line| line.strip_suffix('\n'))
    {
        let [kind, item, generation, value] = Vec::from_iter(line.split(' '))[..] else {
            panic!("malformed journal line: {line}")
        };
        let attempts = items.entry(item.to_owned()).or_default();
        match kind {
            "begin" => {
                let is_alone = attempts.iter().all(|earlier| earlier.verdict.is_some());
                assert!(
                    is_alone,
                    "two commands ran {item} at once:\n{}",
                    fixture.read_file("log")
                );
                attempts.push(Attempt {
                    generation: generation.parse().unwrap(),
                    id: value.into(),
                    verdict: None,
                });
            }
            "end" => {
                attempts.last_mut().unwrap().verdict = Some(match value {
                    "ok" => Verdict::Succeeded,
                    "failed" => Verdict::Failed,
                    _ => Verdict::Orphaned,
                });
            }
            _ => panic!("{item} ran beside a child of its previous attempt: {line}"),
        }
    }
    items
}

/// The kills of one fixture.
#[derive(Default)]
pub struct Audit {
    /// The items' steps, by the generation that was killed.
    crash_states: BTreeMap<usize, BTreeMap<String, Step>>,
}

#[derive(Debug, Default)]
pub struct Statistics {
    pub kill_count: usize,
    pub item_count: usize,
    /// The attempts that followed one which had not failed.
    pub repeat_count: usize,
    /// The items that failed because an interrupted attempt had overwritten their input.
    pub damaged_count: usize,
    /// How many kills found an item at each step.
    pub kills_by_step: BTreeMap<Step, usize>,
}

impl Audit {
    pub fn record_kill(&mut self, fixture: &Fixture) {
        fixture.write_file(&format!("killed/{}", fixture.generation), "");
        self.crash_states
            .insert(fixture.generation, inspect_items(fixture));
    }

    /// Checks every guarantee, and adds to `statistics`. No item may be left to run.
    pub fn verify_fixture(self, fixture: &Fixture, statistics: &mut Statistics) {
        let journal = read_journal(fixture);
        let damaged_items = self.find_damaged_items(fixture, &journal);
        statistics.repeat_count += self.verify_attempts(fixture, &journal, &damaged_items);
        verify_files(fixture, &damaged_items);
        statistics.kill_count += self.crash_states.len();
        statistics.item_count += fixture.items.len();
        statistics.damaged_count += damaged_items.len();
        for steps in self.crash_states.values() {
            for step in BTreeSet::from_iter(steps.values()) {
                *statistics.kills_by_step.entry(*step).or_default() += 1;
            }
        }
    }

    fn was_in_flight(&self, item: &str, attempt: &Attempt) -> bool {
        let steps = self.crash_states.get(&attempt.generation);
        let step = steps.and_then(|steps| steps.get(item));
        step.is_some_and(|step| (Step::AttemptRecorded..=Step::Exited).contains(step))
    }

    /// Returns the items whose input was overwritten by an attempt that a kill interrupted. They
    /// must fail rather than run again.
    fn find_damaged_items(
        &self,
        fixture: &Fixture,
        journal: &BTreeMap<String, Vec<Attempt>>,
    ) -> BTreeSet<String> {
        let mut damaged_items = BTreeSet::new();
        for (item, attempts) in journal {
            if fixture.job.edits_inputs()
                && item.ends_with('8')
                && self.was_in_flight(item, &attempts[0])
            {
                assert_eq!(
                    attempts.len(),
                    1,
                    "{item} ran again on its overwritten input"
                );
                damaged_items.insert(item.clone());
            }
        }
        damaged_items
    }

    /// Returns the number of repeats.
    fn verify_attempts(
        &self,
        fixture: &Fixture,
        journal: &BTreeMap<String, Vec<Attempt>>,
        damaged_items: &BTreeSet<String>,
    ) -> usize {
        let log = fixture.read_file("log");
        let mut ids = BTreeSet::new();
        let mut repeats_by_generation = BTreeMap::<_, usize>::new();
        for item in &fixture.items {
            let attempts = journal
                .get(item)
                .unwrap_or_else(|| panic!("{item} was lost:\n{log}"));
            let (last, earlier) = attempts.split_last().unwrap();
            assert!(
                last.verdict == Some(Verdict::Succeeded) || damaged_items.contains(item),
                "the last attempt of {item} ended as {:?}:\n{log}",
                last.verdict
            );
            assert!(
                earlier.iter().all(|attempt| attempt.id == last.id),
                "{item} changed its POLL_ID"
            );
            assert!(
                fixture.job.has_flags("--batch") || ids.insert(&last.id),
                "{item} shares its POLL_ID"
            );
            for attempt in earlier
                .iter()
                .filter(|attempt| attempt.verdict != Some(Verdict::Failed))
            {
                assert!(
                    self.was_in_flight(item, attempt),
                    "{item} ran again, though it was not in flight at the end of poller {}",
                    attempt.generation
                );
                *repeats_by_generation.entry(attempt.generation).or_default() += 1;
            }
        }
        // A ledger that lags would show too many items as in flight.
        for (generation, count) in &repeats_by_generation {
            assert!(
                *count <= fixture.job.get_concurrency(),
                "killing poller {generation} repeated {count} items"
            );
        }
        repeats_by_generation.values().sum()
    }
}

fn append_suffixes<'a>(
    items: impl IntoIterator<Item = &'a String>,
    suffixes: &[&str],
) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for item in items {
        names.extend(suffixes.iter().map(|suffix| format!("{item}{suffix}")));
    }
    names
}

fn assert_directory(fixture: &Fixture, directory: &str, expected: &BTreeSet<String>) {
    let mut actual = fixture.list_names(directory);
    actual.retain(|name| {
        !matches!(
            (directory, &**name),
            ("in", "done" | "failed" | ".working") | ("in/.working", "lock")
        )
    });
    assert!(
        actual == *expected,
        "{directory} lacks {:?}, and has the unexpected {:?}:\n{}",
        Vec::from_iter(expected.difference(&actual)),
        Vec::from_iter(actual.difference(expected)),
        fixture.read_file("log")
    );
}

fn verify_files(fixture: &Fixture, damaged_items: &BTreeSet<String>) {
    let job = fixture.job;
    let done_items = Vec::from_iter(
        fixture
            .items
            .iter()
            .filter(|item| !damaged_items.contains(*item)),
    );
    let results = append_suffixes(done_items.iter().copied(), &[".a", ".b"]);
    assert_directory(fixture, "results", &results);
    for result in &results {
        let (item, _) = result.rsplit_once('.').unwrap();
        assert_eq!(
            fixture.read_file(&format!("results/{result}")),
            format!("{item} whole\n")
        );
    }
    let suffixes: &[_] = if job.has_flags("--sidecar") {
        &["", ".ok"]
    } else {
        &[""]
    };
    let (inputs, nothing) = (append_suffixes(done_items, suffixes), BTreeSet::new());
    let is_moved = job.claims_files() && !job.has_flags("--after delete");
    assert_directory(
        fixture,
        "in",
        if job.has_flags("--after keep") {
            &inputs
        } else {
            &nothing
        },
    );
    assert_directory(
        fixture,
        "in/done",
        if is_moved { &inputs } else { &nothing },
    );
    // A damaged input is kept together with all that its attempt wrote.
    let kept_suffixes = [suffixes, &[".a", ".b"]].concat();
    assert_directory(
        fixture,
        "in/failed",
        &append_suffixes(damaged_items, &kept_suffixes),
    );
    assert_directory(fixture, "in/.working", &nothing);
    assert_directory(fixture, ".poll/work", &nothing);
    let rows = read_ledger(fixture);
    assert_eq!(rows.len(), fixture.items.len(), "rows in the ledger");
    for (item, state) in rows {
        let expected = if damaged_items.contains(&item) {
            "failed"
        } else {
            "done"
        };
        assert_eq!(state, expected, "the state of {item}");
    }
}
