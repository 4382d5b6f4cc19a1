//! The promise, as assertions: nothing lost, no overlap, order kept, attempts counted exactly.

use super::world::{Location, World, get_input_index};
use crate::job::machine::Audience;
use crate::job::protocol::Effect;
use crate::model::{Changes, Item, ItemState, Outcome, RunRecord, StateKind};

impl World {
    fn is_running(&self, index: usize) -> bool {
        self.processes
            .iter()
            .any(|process| process.inputs.contains(&index))
    }

    fn get_stored_state(&self, item: &Item) -> Option<&ItemState> {
        self.ledger.items.get(&item.seq).map(|stored| &stored.state)
    }

    /// Checks what must be true before `effect` is carried out.
    pub fn check_effect(&mut self, effect: &Effect) {
        match effect {
            Effect::Prepare { items, .. } => self.check_selection(items),
            Effect::Submit { run, items } => {
                for item in items {
                    let expected = ItemState::Running { run: *run };
                    assert_eq!(
                        self.get_stored_state(item),
                        Some(&expected),
                        "the start is not committed"
                    );
                    assert!(
                        !self.is_running(get_input_index(item)),
                        "{item:?} overlaps itself"
                    );
                }
                self.check_admission();
            }
            Effect::Finalize { requests, .. } => {
                for item in requests.iter().flat_map(|request| &request.items) {
                    let stored = self.get_stored_state(item).map(ItemState::get_kind);
                    assert_eq!(
                        stored,
                        Some(item.state.get_kind()),
                        "the outcome is not committed"
                    );
                    assert!(
                        !self.is_running(get_input_index(item)),
                        "{item:?} is finalized while it runs"
                    );
                }
            }
            Effect::ReleaseClaims(items) => {
                for item in items {
                    assert!(
                        !self.is_running(get_input_index(item)),
                        "{item:?} is released while it runs"
                    );
                    assert_eq!(
                        self.get_stored_state(item),
                        None,
                        "a released claim is still stored"
                    );
                }
            }
            Effect::ReleaseRun(run) => {
                let stored = self.ledger.runs.get(run);
                assert!(
                    stored.is_none_or(|run| run.result.is_some()),
                    "the result is not committed"
                );
            }
            _ => {}
        }
    }

    fn check_admission(&mut self) {
        let (now, process_count) = (self.now.boot, self.processes.len());
        assert!(
            !self.ledger.job_record.is_paused,
            "a paused job starts a run"
        );
        let poller = self.get_poller();
        assert!(
            poller.stop_mode.is_none(),
            "a job that is stopping starts a run"
        );
        assert!(
            process_count < poller.policy.parallel,
            "more commands than --parallel"
        );
        if let (Some(interval), Some(last)) =
            (poller.policy.min_start_interval, poller.last_start_at)
        {
            assert!(last + interval <= now, "the rate limit is exceeded");
        }
    }

    fn check_selection(&mut self, items: &[Item]) {
        let policy = self.get_poller().policy;
        assert!((1..=policy.batch_size).contains(&items.len()));
        let batch: Vec<usize> = items.iter().map(get_input_index).collect();
        for &index in &batch {
            let input = &self.inputs[index];
            assert!(
                !self.is_running(index),
                "input {index} is prepared while it runs"
            );
            assert!(
                input.retry_at.is_none_or(|at| at <= self.now.boot),
                "input {index} is retried early"
            );
            let has_crashed = input.expected_counters.crash_count > 0;
            assert!(
                !has_crashed || batch.len() == 1,
                "input {index} joins a batch after a crash"
            );
            for (other_index, other) in self.inputs.iter().enumerate() {
                let is_older = other_index < index;
                if other_index != index
                    && other.ordering_key.is_some()
                    && other.ordering_key == input.ordering_key
                {
                    assert!(
                        !self.is_running(other_index) && !batch.contains(&other_index),
                        "a key overlaps"
                    );
                    let is_open = other.location == Location::Claimed && !other.was_retried;
                    assert!(
                        !(is_older && is_open),
                        "input {index} overtakes {other_index} of its key"
                    );
                }
                if is_older && policy.is_ordered && !batch.contains(&other_index) {
                    let is_finished = other.location == Location::Done || other.is_dismissed;
                    // Beside other runs, or batches, an older item may be running or waiting for its key.
                    let may_be_passed = other.location == Location::Claimed
                        && (policy.parallel > 1 || other.ordering_key.is_some())
                        && other.expected_counters.attempt_count
                            + other.expected_counters.deferral_count
                            == 0;
                    assert!(
                        is_finished || may_be_passed,
                        "input {index} overtakes {other_index}"
                    );
                }
            }
        }
    }

    /// Checks `changes` against the ledger as it is before them.
    pub fn check_commit(&mut self, changes: &Changes) {
        for run in &changes.runs {
            let was_open = self
                .ledger
                .runs
                .get(&run.id)
                .is_none_or(|stored| stored.result.is_none());
            assert!(was_open, "a run is written again after its result");
            self.count_run(run, changes);
        }
        for item in &changes.items {
            self.check_item(item);
        }
    }

    /// Updates the expected counters of the items of a run that has ended.
    fn count_run(&mut self, run: &RunRecord, changes: &Changes) {
        let Some(result) = &run.result else {
            return;
        };
        for (seq, attempt) in &run.items {
            let item = changes.items.iter().find(|item| item.seq == *seq);
            let item = item.expect("the items of a run are committed with its result");
            let input = &mut self.inputs[get_input_index(item)];
            let expected = &mut input.expected_counters;
            assert_eq!(
                *attempt,
                expected.attempt_count + 1,
                "POLL_ATTEMPT of {item:?}"
            );
            // During an outage these are free, which the unit tests of the breaker cover.
            let is_free = self.policy.failure_threshold > 0 && item.counters == *expected;
            match result.outcome {
                Outcome::Failure | Outcome::Timeout | Outcome::Deferred if is_free => {}
                Outcome::Success => expected.attempt_count += 1,
                Outcome::Failure | Outcome::Timeout | Outcome::Rejected => {
                    expected.attempt_count += u32::from(run.items.len() == 1);
                }
                Outcome::Deferred => expected.deferral_count += 1,
                Outcome::Crashed => expected.crash_count += 1,
                Outcome::Interrupted => {}
            }
            let is_rejected = result.outcome == Outcome::Rejected && run.items.len() == 1;
            let is_exhausted = expected.attempt_count >= self.policy.max_attempts
                || expected.crash_count >= self.policy.max_attempts.max(3);
            let should_fail = result.outcome != Outcome::Success && (is_rejected || is_exhausted);
            assert_eq!(
                item.state == ItemState::Failing,
                should_fail,
                "{item:?} after {result:?}"
            );
            input.retry_at = match item.state {
                // A probe ignores a delay, and a success during an outage cancels it.
                ItemState::Retrying { retry_at, .. }
                    if self.policy.failure_threshold == 0 && !self.has_clock_stepped =>
                {
                    Some(self.now.to_boot_instant(retry_at))
                }
                _ => None,
            };
        }
    }

    fn check_item(&mut self, item: &Item) {
        use StateKind::{Done, Failed, Failing, Succeeded};
        let stored = self.get_stored_state(item).map(ItemState::get_kind);
        let input = &mut self.inputs[get_input_index(item)];
        assert_eq!(
            item.counters, input.expected_counters,
            "the counters of {item:?}"
        );
        match (stored, item.state.get_kind()) {
            (Some(Succeeded), Done) => {
                assert_eq!(input.location, Location::Done);
                input.expected_hook_count += 1;
            }
            (Some(Failing), Failed) => {
                assert_eq!(input.location, Location::Failed);
                input.expected_hook_count += 1;
            }
            (_, Succeeded) => assert!(input.has_succeeded, "{item:?} has not succeeded"),
            (Some(Failing), Failing) => {}
            (Some(Succeeded | Failing | Done | Failed), _) | (_, Done | Failed) => {
                panic!("{item:?} follows the stored state {stored:?}")
            }
            _ => {}
        }
    }

    /// Checks a machine that has no effect left, and lets it exit if it is finished.
    pub fn check_quiescent_machine(&mut self) {
        let now = self.now;
        let owned_items = self.processes.iter().filter(|process| process.is_owned);
        let running_count: usize = owned_items.map(|process| process.inputs.len()).sum();
        let poller = self.get_poller();
        let deadline = poller.machine.get_deadline(now);
        assert!(
            deadline.is_none_or(|at| at > now.boot),
            "the loop would not sleep"
        );
        let status = poller.machine.build_status(Audience::Owner, now);
        assert!(
            status.running as usize >= running_count,
            "{status:?} hides a running item"
        );
        if poller.machine.is_finished() {
            assert_eq!(running_count, 0, "the job exits while a command runs");
            assert!(poller.open_requests.is_empty(), "a wake is not answered");
            self.end_poller();
        }
    }

    /// Returns true if every input is done, or failed and dismissed.
    pub fn is_complete(&self) -> bool {
        self.list_inputs(Location::Source).is_empty()
            && self.list_inputs(Location::Claimed).is_empty()
            && self
                .ledger
                .items
                .values()
                .all(|item| item.state.is_closed())
    }

    pub fn check_final_state(&mut self) {
        let mut indexes: Vec<usize> = self.ledger.items.values().map(get_input_index).collect();
        indexes.sort();
        assert!(
            indexes.into_iter().eq(0..self.inputs.len()),
            "each input has exactly one item"
        );
        for (index, input) in self.inputs.iter().enumerate() {
            assert!(
                input.is_dismissed || (input.has_succeeded && input.location == Location::Done)
            );
            let items = self
                .ledger
                .hooks
                .iter()
                .filter_map(|hook| hook.item.as_ref());
            let hook_count = items.filter(|item| item.id == index.to_string()).count();
            assert_eq!(
                hook_count, input.expected_hook_count,
                "the hooks of input {index}"
            );
        }
        let now = self.now;
        let status = self.get_poller().machine.build_status(Audience::Owner, now);
        let counts = [
            status.waiting,
            status.running,
            status.retrying,
            status.failed,
        ];
        assert_eq!(counts, [0; 4], "{status:?}");
    }
}
