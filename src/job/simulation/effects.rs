//! The model driver: what each effect does to the world.

use super::world::{Location, ModelProcess, Operation, World, get_input_index};
use crate::executor::ExecutorEvent;
use crate::job::admission::JobErrorKind;
use crate::job::protocol::{Effect, JobEvent, RecoveredClaims, ScanReport, ScanRequest};
use crate::model::{
    CacheEpoch, Changes, Failure, Item, ItemState, Outcome, ProcessIdentity, RunHandle, RunId,
    RunResult, StateChanges,
};
use crate::source::{Delivery, TakeOrder};
use crate::store::{Finalization, Preparation};
use std::time::Duration;

pub const INJECTED_FAULT: &str = "injected fault";
/// More effects than this without an event is a busy loop.
const MAX_EFFECTS: usize = 100_000;

impl World {
    fn inject_fault(&mut self) -> Result<(), Failure> {
        match self.rng.is_chosen(self.fault_percent) {
            true => Err(Failure::new(INJECTED_FAULT)),
            false => Ok(()),
        }
    }

    /// Returns true if the poller has died.
    fn inject_crash(&mut self) -> bool {
        if self.poller.is_some() && self.rng.is_chosen(self.crash_percent) {
            self.end_poller();
        }
        self.poller.is_none()
    }

    /// Carries out effects until the machine has none, or the poller dies or exits.
    pub fn run_effects(&mut self) {
        for _ in 0..MAX_EFFECTS {
            let now = self.now;
            let Some(poller) = &mut self.poller else {
                return;
            };
            let Some(effect) = poller.machine.next_effect(now) else {
                return self.check_quiescent_machine();
            };
            self.trace(format_args!("{effect:?}"));
            if !self.inject_crash() {
                self.execute_effect(effect);
            }
        }
        panic!("the machine does not run out of effects");
    }

    fn execute_effect(&mut self, effect: Effect) {
        self.check_effect(&effect);
        match effect {
            Effect::Commit(changes) => _ = self.commit_changes(changes),
            Effect::LoadPage(request) => {
                let page = self.inject_fault().map(|()| self.ledger.load_page(request));
                self.send_event(JobEvent::PageLoaded(request, page));
            }
            Effect::LoadSummary => {
                let summary = self.inject_fault().map(|()| self.ledger.load_summary());
                self.send_event(JobEvent::SummaryLoaded(summary));
            }
            Effect::Submit { run, items } => self.submit_run(run, &items),
            Effect::Reattach { runs, .. } => self.get_poller().reattached_runs.extend(runs),
            Effect::BeginShutdown => self.get_poller().is_shutting_down = true,
            Effect::CancelRuns => {
                for process in &mut self.processes {
                    process.is_cancelled = true;
                }
            }
            Effect::Respond(requests) => {
                for request in requests {
                    assert!(self.get_poller().open_requests.remove(&request));
                }
            }
            Effect::ReleaseRun(_) | Effect::CancelScan | Effect::Notify(_) => {}
            _ if self.rng.is_chosen(50) => {
                self.get_poller()
                    .operations
                    .push(Operation::Started(effect));
            }
            _ => {
                let event = self.perform_operation(effect);
                self.deliver_event(event);
            }
        }
    }

    /// Returns true if the changes are committed and the poller lives.
    pub fn commit_changes(&mut self, changes: Box<Changes>) -> bool {
        if let Err(error) = self.inject_fault() {
            self.trace(format_args!("commit failed"));
            self.send_event(JobEvent::CommitFailed(changes, error));
            return false;
        }
        self.check_commit(&changes);
        self.ledger.apply_changes(*changes);
        self.send_event(JobEvent::Committed);
        !self.inject_crash()
    }

    fn submit_run(&mut self, run: RunId, items: &[Item]) {
        let result = self.inject_fault();
        let has_started = result.is_ok();
        self.send_event(JobEvent::Submitted(run, result));
        if !has_started {
            return;
        }
        self.get_poller().last_start_at = Some(self.now.boot);
        self.processes.push(ModelProcess {
            run,
            inputs: items.iter().map(get_input_index).collect(),
            is_owned: true,
            is_cancelled: false,
        });
        let handle = RunHandle::Local(ProcessIdentity {
            pid: run.0 as i32,
            boot: 0,
            alive_at: 0,
        });
        self.send_executor_event(ExecutorEvent::Submitted { run, handle });
    }

    fn send_executor_event(&mut self, event: ExecutorEvent) {
        self.trace(format_args!("{event:?}"));
        self.send_event(JobEvent::Executor(event, CacheEpoch(0)));
    }

    /// Takes the operation at `index` one step further.
    pub fn advance_operation(&mut self, index: usize) {
        match self.get_poller().operations.remove(index) {
            Operation::Started(effect) => {
                let event = self.perform_operation(effect);
                self.get_poller()
                    .operations
                    .push(Operation::Completed(Box::new(event)));
            }
            Operation::Completed(event) => self.deliver_event(*event),
        }
    }

    fn deliver_event(&mut self, event: JobEvent) {
        if self.inject_crash() {
            return;
        }
        if let JobEvent::ClaimsRecovered(Ok(_)) = event {
            self.get_poller().needs_recovery = false;
        }
        self.send_event(event);
        self.report_state();
    }

    fn perform_operation(&mut self, effect: Effect) -> JobEvent {
        let state = StateChanges::new();
        match effect {
            Effect::Scan(request) => JobEvent::ScanEnded(self.scan_source(request)),
            Effect::Take { count, order } => {
                let mut indexes = self.list_inputs(Location::Source);
                if order == TakeOrder::Newest {
                    indexes.reverse();
                }
                indexes.truncate(count);
                let items = indexes.into_iter().map(|index| self.create_item(index));
                JobEvent::Taken(items.collect(), state)
            }
            Effect::TakeAhead {
                run_size,
                run_count,
            } => {
                let (count, order) = (run_size * run_count, TakeOrder::Oldest);
                self.perform_operation(Effect::Take { count, order })
            }
            Effect::CheckStorage => JobEvent::StorageChecked(self.inject_fault()),
            Effect::RecoverClaims => {
                let result = self
                    .inject_fault()
                    .map_err(|error| (JobErrorKind::Recovery, error));
                JobEvent::ClaimsRecovered(result.map(|()| self.recover_claims()))
            }
            Effect::Prepare { items, .. } => {
                let kind = self
                    .rng
                    .choose_value(&[JobErrorKind::Storage, JobErrorKind::Launch]);
                let result = self.inject_fault().map_err(|error| (kind, error));
                for item in &items {
                    let input = &mut self.inputs[get_input_index(item)];
                    assert!(
                        input.location == Location::Claimed || input.was_retried,
                        "{item:?} is prepared without its input"
                    );
                    input.location = Location::Claimed;
                }
                JobEvent::Prepared {
                    run: RunId(self.allocate_id()),
                    result: result.map(|()| vec![Preparation::Ready; items.len()]),
                    items,
                    state,
                }
            }
            Effect::Finalize { lane, requests } => {
                let items = requests.iter().flat_map(|request| &request.items);
                let results = items.map(|item| self.finalize_item(item)).collect();
                JobEvent::Finalized {
                    lane,
                    requests,
                    state,
                    results,
                }
            }
            Effect::ReleaseClaims(items) => {
                let mut results = Vec::new();
                let mut result = Ok(());
                for item in items {
                    if result.is_ok() || !self.policy.is_ordered {
                        result = self.inject_fault();
                    }
                    if result.is_ok() {
                        self.inputs[get_input_index(&item)].location = Location::Source;
                    }
                    results.push((item, result.clone()));
                }
                JobEvent::ClaimsReleased(results, state)
            }
            other => panic!("{other:?} is no operation"),
        }
    }

    fn scan_source(&mut self, request: ScanRequest) -> ScanReport {
        let mut report = ScanReport::default();
        if let Err(error) = self.inject_fault() {
            report.error = Some((JobErrorKind::Source, error));
            return report;
        }
        report.is_program_usable = request.checks_program;
        if let Some(record) = request.record {
            self.ledger.scan_record = record;
        }
        if self.policy.delivery == Delivery::Ledger {
            for index in self.list_inputs(Location::Source) {
                let item = self.create_item(index);
                self.ledger.items.insert(item.seq, item);
                report.has_changed_items = true;
            }
        }
        report
    }

    fn recover_claims(&mut self) -> RecoveredClaims {
        let mut claims = RecoveredClaims::default();
        for index in self.list_inputs(Location::Claimed) {
            let mut items = self.ledger.items.values();
            if !items.any(|item| get_input_index(item) == index) {
                let mut item = self.create_item(index);
                if claims.unrecorded.is_empty() && self.rng.is_chosen(50) {
                    item.output_directory = Some("out".into());
                }
                claims.unrecorded.push((RunId(self.allocate_id()), item));
            }
        }
        claims
    }

    fn finalize_item(&mut self, item: &Item) -> Finalization {
        if let Err(error) = self.inject_fault() {
            return Finalization::Error(error);
        }
        let input = &mut self.inputs[get_input_index(item)];
        match item.state {
            ItemState::Succeeded { .. } => input.location = Location::Done,
            ItemState::Failing => input.location = Location::Failed,
            _ => {}
        }
        Finalization::Complete
    }

    /// The command at `index` exits.
    pub fn end_process(&mut self, index: usize) {
        let process = self.processes.remove(index);
        let mut outcomes = process.inputs.iter();
        let outcome = match process.is_cancelled {
            true => Outcome::Interrupted,
            false => outcomes
                .find_map(|index| self.inputs[*index].outcomes.pop())
                .unwrap_or(Outcome::Success),
        };
        for index in process.inputs {
            self.inputs[index].has_succeeded |= outcome == Outcome::Success;
        }
        if process.is_owned {
            let result = RunResult {
                duration: Duration::from_millis(self.rng.choose_value(&[1, 1, 500])),
                ..RunResult::new(outcome, Failure::new("exit"))
            };
            self.send_executor_event(ExecutorEvent::Ended {
                run: process.run,
                result,
            });
        }
    }

    /// Ends the reattached runs whose commands have gone, or detaches them during a shutdown.
    pub fn report_reattached_runs(&mut self) {
        for detached in std::mem::take(&mut self.get_poller().reattached_runs) {
            let run = detached.run;
            let index = get_input_index(&detached.items[0]);
            if !self
                .processes
                .iter()
                .any(|process| process.inputs.contains(&index))
            {
                let result = RunResult::new(Outcome::Crashed, Failure::new("crash"));
                self.send_executor_event(ExecutorEvent::Ended { run, result });
            } else if self.get_poller().is_shutting_down {
                self.send_executor_event(ExecutorEvent::Detached { run });
            } else {
                self.get_poller().reattached_runs.push(detached);
            }
        }
    }
}
