//! A machine with a driver that answers every effect at once, unless a test intervenes.

use crate::config::{Job, JobSpec};
use crate::executor::ExecutorEvent;
use crate::job::admission::JobErrorKind;
use crate::job::machine::{Audience, JobMachine};
use crate::job::policy::Policy;
use crate::job::protocol::{
    Effect, JobEvent, Notification, PageRequest, RecoveredClaims, RequestId, ScanReport,
    ScanRequest,
};
use crate::job::schedule::Schedule;
use crate::job::simulation::ModelLedger;
use crate::model::claim::{ClaimLocation, ClaimedInput};
use crate::model::{
    CacheEpoch, Failure, Input, Item, ItemEvent, ItemState, JobUpdate, Outcome, RunId, RunResult,
    Seq, StateChanges,
};
use crate::source::{Delivery, SourceStatus, TakeOrder};
use crate::state::heartbeat::JobStatus;
use crate::store::{Finalization, Preparation};
use crate::util::clock::{BootInstant, Clocks};
use jiff::Timestamp;
use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::Duration;

/// A full hour.
pub const START_TIME: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub const POLICY: Policy = Policy {
    parallel: 1,
    batch_size: 1,
    max_attempts: 3,
    retry_delay: Duration::from_secs(10),
    is_ordered: false,
    failure_threshold: 0,
    min_start_interval: None,
    max_idle: None,
    delivery: Delivery::Ledger,
    is_once: false,
    has_failure_hook: false,
    has_success_hook: false,
    has_private_names: false,
};

pub struct Fixture {
    pub machine: JobMachine,
    pub policy: Policy,
    pub job: Job,
    pub now: Clocks,
    pub ledger: ModelLedger,
    pub source: SourceStatus,
    /// The candidates of the source, oldest first.
    pub candidates: VecDeque<String>,
    /// The effects, by their first word, that fail.
    pub failing_effects: Vec<&'static str>,
    /// The effects, by their first word, that stay in `held_effects` until `release_effects`.
    pub slow_effects: Vec<&'static str>,
    pub held_effects: Vec<Effect>,
    /// The results of the next items to be prepared and finalized.
    pub preparations: VecDeque<Preparation>,
    pub finalizations: VecDeque<Finalization>,
    pub recovered_claims: RecoveredClaims,
    pub scan_report: ScanReport,
    pub scan_requests: Vec<ScanRequest>,
    /// The runs in progress, by the name of their first item.
    pub runs: BTreeMap<String, RunId>,
    pub run_duration: Duration,
    last_id: i64,
}

pub fn create_job(spec: JobSpec) -> Job {
    let run = vec!["true".into()];
    Job::from_stored_spec(JobSpec { run, ..spec }, Path::new("")).unwrap()
}

pub fn create_failure(summary: &str) -> Failure {
    Failure::new(summary)
}

fn join_names<'a>(items: impl IntoIterator<Item = &'a Item>) -> String {
    let names: Vec<_> = items.into_iter().map(Item::format_title).collect();
    names.join(" ")
}

fn describe_effect(effect: &Effect) -> String {
    match effect {
        Effect::Commit(_) => "commit".into(),
        Effect::LoadPage(PageRequest::Newest) => "load newest".into(),
        Effect::LoadPage(PageRequest::After(cursor)) => format!("load after {cursor}"),
        Effect::LoadSummary => "count".into(),
        Effect::Scan(_) => "scan".into(),
        Effect::Take { count, order } => format!("take {count} {order:?}"),
        Effect::TakeAhead {
            run_size,
            run_count,
        } => format!("ahead {run_count} x {run_size}"),
        Effect::CheckStorage => "check".into(),
        Effect::RecoverClaims => "recover".into(),
        Effect::Prepare {
            items,
            checks_program: false,
        } => format!("prepare {}", join_names(items)),
        Effect::Prepare { items, .. } => format!("prepare {} with check", join_names(items)),
        Effect::Submit { items, .. } => format!("submit {}", join_names(items)),
        Effect::Reattach { runs, .. } => {
            format!(
                "reattach {}",
                join_names(runs.iter().flat_map(|run| &run.items))
            )
        }
        Effect::ReleaseRun(_) => "forget".into(),
        Effect::Finalize { requests, .. } => {
            let groups: Vec<_> = requests.iter().map(|run| join_names(&run.items)).collect();
            format!("finalize {}", groups.join(" + "))
        }
        Effect::ReleaseClaims(items) => format!("release {}", join_names(items)),
        Effect::CancelScan => "cancel-scan".into(),
        Effect::BeginShutdown => "shutdown".into(),
        Effect::CancelRuns => "cancel-runs".into(),
        Effect::Respond(_) => "respond".into(),
        Effect::Notify(notification) => match notification {
            Notification::ItemChanged { item, .. } => {
                format!(
                    "log {} {}",
                    item.format_title(),
                    <&str>::from(item.state.get_kind())
                )
            }
            Notification::ItemRequeued { title, .. } => format!("log {title} requeued"),
            Notification::BatchFailed { size, .. } => format!("log batch of {size}"),
            Notification::ClaimNotReleased { title, .. } => format!("log {title} stays"),
            Notification::ErrorChanged(error) => format!("log error {:.6}", error.summary),
            Notification::ErrorCleared(error) => format!("log cleared {:.6}", error.summary),
            Notification::CycleEnded {
                is_notable: true, ..
            } => "log cycle".into(),
            Notification::CycleEnded { .. } => "cycle".into(),
        },
    }
}

impl Fixture {
    /// A job that scans every hour, after its first scan.
    pub fn new(policy: Policy) -> Self {
        let spec = JobSpec {
            list_command: Some("true".into()),
            interval: Some("1h".parse().unwrap()),
            ..JobSpec::default()
        };
        let mut fixture = Self::from_job(policy, create_job(spec));
        if !policy.is_once {
            fixture.run_effects();
        }
        fixture
    }

    pub fn from_job(policy: Policy, job: Job) -> Self {
        let now = Clocks {
            boot: BootInstant::ZERO + Duration::from_hours(24),
            wall: START_TIME,
        };
        let mut ledger = ModelLedger::default();
        ledger.job_record.idle_since = START_TIME;
        Self {
            machine: JobMachine::new(
                policy,
                Schedule::new(&job, None, now),
                ledger.load_state(),
                now,
            ),
            policy,
            job,
            now,
            ledger,
            source: SourceStatus::default(),
            candidates: VecDeque::new(),
            failing_effects: Vec::new(),
            slow_effects: Vec::new(),
            held_effects: Vec::new(),
            preparations: VecDeque::new(),
            finalizations: VecDeque::new(),
            recovered_claims: RecoveredClaims::default(),
            scan_report: ScanReport::default(),
            scan_requests: Vec::new(),
            runs: BTreeMap::new(),
            run_duration: Duration::from_secs(1),
            last_id: 0,
        }
    }

    /// Replaces the machine, as after a crash.
    pub fn restart_machine(&mut self) {
        let stored = self.ledger.load_state();
        let schedule = Schedule::new(&self.job, stored.scan_record.schedule.as_ref(), self.now);
        self.machine = JobMachine::new(self.policy, schedule, stored, self.now);
        self.held_effects.clear();
        self.send_source_status();
    }

    pub fn create_item(&mut self, name: &str) -> Item {
        self.last_id += 1;
        let input = match self.policy.delivery {
            Delivery::Candidates => Input::Claimed(ClaimedInput::new(None, ClaimLocation::Claim)),
            _ => Input::Inline { has_payload: false },
        };
        Item {
            id: format!("id-{name}"),
            ordering_key: name.split_once('@').map(|(key, _)| key.to_owned()),
            attempts_started_at: self.now.wall,
            ..Item::new(self.last_id, name, ItemEvent::New, input)
        }
    }

    /// Makes items available. A name `KEY@TEXT` has the ordering key `KEY`.
    pub fn add_items(&mut self, names: &str) -> String {
        for name in names.split(' ') {
            if self.policy.delivery == Delivery::Candidates {
                self.candidates.push_back(name.into());
                self.source.arrival_count += 1;
            } else {
                let item = self.create_item(name);
                self.ledger.items.insert(item.seq, item);
            }
        }
        match self.policy.delivery {
            Delivery::Candidates => self.send_source_status(),
            _ => self
                .machine
                .handle_event(JobEvent::Updated(JobUpdate::Rerun(Vec::new())), self.now),
        }
        self.run_effects()
    }

    pub fn send_source_status(&mut self) {
        self.source.ready_count = self.candidates.len();
        self.machine
            .handle_event(JobEvent::SourceChanged(self.source.clone()), self.now);
    }

    pub fn send_event(&mut self, event: JobEvent) -> String {
        self.machine.handle_event(event, self.now);
        self.run_effects()
    }

    pub fn send_executor_event(&mut self, event: ExecutorEvent) -> String {
        self.send_event(JobEvent::Executor(event, CacheEpoch(7)))
    }

    pub fn send_wake(&mut self, forces_tick: bool) -> String {
        let request = RequestId(1);
        self.send_event(JobEvent::Wake {
            request,
            forces_tick,
        })
    }

    pub fn send_update(&mut self, update: JobUpdate) -> String {
        if let Some(changes) = self.machine.flush_changes() {
            self.answer_effect(Effect::Commit(changes), Ok(()));
        }
        self.ledger.apply_update(&update);
        self.send_event(JobEvent::Updated(update))
    }

    pub fn end_run(&mut self, name: &str, outcome: Outcome) -> String {
        let run = self.runs.remove(name).expect("the run is in progress");
        let result = RunResult {
            duration: self.run_duration,
            ..RunResult::new(outcome, Failure::with_detail("exit", "secret"))
        };
        self.send_executor_event(ExecutorEvent::Ended { run, result })
    }

    pub fn advance_time(&mut self, milliseconds: u64) -> String {
        self.now.boot = self.now.boot + Duration::from_millis(milliseconds);
        self.now.wall += Duration::from_millis(milliseconds);
        self.run_effects()
    }

    /// Returns the milliseconds until the machine's deadline.
    pub fn get_timeout(&self) -> Option<u128> {
        let deadline = self.machine.get_deadline(self.now)?;
        Some(
            deadline
                .saturating_duration_since(self.now.boot)
                .as_millis(),
        )
    }

    pub fn get_status(&self) -> JobStatus {
        self.machine.build_status(Audience::Owner, self.now)
    }

    /// Returns the counts of waiting, running, retrying and failed items.
    pub fn get_counts(&self) -> [u64; 4] {
        let status = self.get_status();
        [
            status.waiting,
            status.running,
            status.retrying,
            status.failed,
        ]
    }

    pub fn get_stored_item(&self, name: &str) -> &Item {
        let mut items = self.ledger.items.values();
        items
            .rfind(|item| item.name == name)
            .expect("the item is stored")
    }

    pub fn get_seq(&self, name: &str) -> Seq {
        self.get_stored_item(name).seq
    }

    pub fn get_stored_state(&self, name: &str) -> &ItemState {
        &self.get_stored_item(name).state
    }

    /// Answers the held effects, and holds no more.
    pub fn release_effects(&mut self) -> String {
        self.slow_effects.clear();
        for effect in std::mem::take(&mut self.held_effects) {
            self.answer_effect(effect, Ok(()));
        }
        self.run_effects()
    }

    /// Returns the descriptions of the effects, until there are none.
    pub fn run_effects(&mut self) -> String {
        let mut descriptions = Vec::new();
        while let Some(effect) = self.machine.next_effect(self.now) {
            let description = describe_effect(&effect);
            let kind = description.split(' ').next().unwrap();
            if self.slow_effects.contains(&kind) {
                self.held_effects.push(effect);
            } else if self.failing_effects.contains(&kind) {
                self.answer_effect(effect, Err(create_failure(kind)));
            } else {
                self.answer_effect(effect, Ok(()));
            }
            descriptions.push(description);
            assert!(
                descriptions.len() < 50_000,
                "the machine does not run out of effects"
            );
        }
        assert_ne!(
            self.machine
                .get_deadline(self.now)
                .map(|at| at > self.now.boot),
            Some(false)
        );
        descriptions.join(", ")
    }

    fn answer_effect(&mut self, effect: Effect, result: Result<(), Failure>) {
        let state = StateChanges::new();
        let event = match effect {
            Effect::Commit(changes) => match result {
                Err(error) => JobEvent::CommitFailed(changes, error),
                Ok(()) => {
                    self.ledger.apply_changes(*changes);
                    JobEvent::Committed
                }
            },
            Effect::LoadPage(request) => {
                JobEvent::PageLoaded(request, result.map(|()| self.ledger.load_page(request)))
            }
            Effect::LoadSummary => {
                JobEvent::SummaryLoaded(result.map(|()| self.ledger.load_summary()))
            }
            Effect::Scan(request) => JobEvent::ScanEnded(self.scan_source(request, result)),
            Effect::Take { count, order } => JobEvent::Taken(self.take_items(count, order), state),
            Effect::TakeAhead {
                run_size,
                run_count,
            } => JobEvent::Taken(
                self.take_items(run_size * run_count, TakeOrder::Oldest),
                state,
            ),
            Effect::CheckStorage => JobEvent::StorageChecked(result),
            Effect::RecoverClaims => {
                let result = result.map_err(|error| (JobErrorKind::Recovery, error));
                JobEvent::ClaimsRecovered(
                    result.map(|()| std::mem::take(&mut self.recovered_claims)),
                )
            }
            Effect::Prepare { items, .. } => {
                self.last_id += 1;
                let results = items
                    .iter()
                    .map(|_| self.preparations.pop_front().unwrap_or(Preparation::Ready));
                let result = result.map(|()| results.collect());
                JobEvent::Prepared {
                    run: RunId(self.last_id),
                    result: result.map_err(|error| (JobErrorKind::Storage, error)),
                    items,
                    state,
                }
            }
            Effect::Submit { run, items } => {
                self.runs.insert(items[0].format_title(), run);
                JobEvent::Submitted(run, result)
            }
            Effect::Reattach { runs, .. } => {
                return self.runs.extend(
                    runs.iter()
                        .map(|run| (run.items[0].format_title(), run.run)),
                );
            }
            Effect::Finalize { lane, requests } => {
                let default = result.map_or_else(Finalization::Error, |()| Finalization::Complete);
                let items = requests.iter().flat_map(|request| &request.items);
                let results =
                    items.map(|_| self.finalizations.pop_front().unwrap_or(default.clone()));
                JobEvent::Finalized {
                    lane,
                    results: results.collect(),
                    requests,
                    state,
                }
            }
            Effect::ReleaseClaims(items) => {
                let results = items.into_iter().map(|item| (item, result.clone()));
                JobEvent::ClaimsReleased(results.collect(), state)
            }
            _ => return,
        };
        self.machine.handle_event(event, self.now);
    }

    fn scan_source(&mut self, request: ScanRequest, result: Result<(), Failure>) -> ScanReport {
        let mut report = std::mem::take(&mut self.scan_report);
        self.scan_requests.push(request.clone());
        if let Err(error) = result {
            report.error = Some((JobErrorKind::Source, error));
            return report;
        }
        report.is_program_usable = request.checks_program;
        if let Some(record) = request.record {
            self.ledger.scan_record = record;
        }
        let mut items = self.ledger.items.values();
        let has_open_item =
            items.any(|item| !item.state.is_closed() && item.state != ItemState::Failed);
        if self.policy.delivery == Delivery::Ticks && !has_open_item {
            let item = self.create_item("tick");
            self.ledger.items.insert(item.seq, item);
            report.has_changed_items = true;
        }
        report
    }

    fn take_items(&mut self, count: usize, order: TakeOrder) -> Vec<Item> {
        let mut items = Vec::new();
        while items.len() < count {
            let name = match order {
                TakeOrder::Oldest => self.candidates.pop_front(),
                TakeOrder::Newest => self.candidates.pop_back(),
            };
            let Some(name) = name else { break };
            items.push(self.create_item(&name));
        }
        self.send_source_status();
        items
    }
}
