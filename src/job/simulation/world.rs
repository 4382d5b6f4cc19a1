//! Everything outside the machine: inputs, processes, clocks and the operations in progress.

use super::Rng;
use super::ledger::ModelLedger;
use crate::config::{Job, JobSpec};
use crate::executor::DetachedRun;
use crate::job::machine::JobMachine;
use crate::job::policy::Policy;
use crate::job::protocol::{Effect, JobEvent, RequestId, StopMode};
use crate::job::schedule::Schedule;
use crate::model::claim::{ClaimLocation, ClaimedInput};
use crate::model::{AttemptCounters, Input, Item, ItemEvent, ItemState, Outcome, RunId, Seq};
use crate::source::{Delivery, SourceStatus};
use crate::util::clock::{BootInstant, Clocks};
use jiff::Timestamp;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

/// Gives the schedule of the scans: every minute.
static JOB: LazyLock<Job> = LazyLock::new(|| {
    let spec = JobSpec {
        list_command: Some("true".into()),
        run: vec!["true".into()],
        ..JobSpec::default()
    };
    Job::from_stored_spec(spec, Path::new("")).expect("a valid job")
});

/// Where an input is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Location {
    /// In the source, and in no claim or ledger row.
    Source,
    Claimed,
    Done,
    Failed,
}

/// One file or line. The names of its items are its index.
#[derive(Debug)]
pub struct ModelInput {
    pub location: Location,
    pub ordering_key: Option<String>,
    /// The outcomes of its next runs, the last first. After those it succeeds.
    pub outcomes: Vec<Outcome>,
    pub has_succeeded: bool,
    /// Whether `poll retry` has put it back behind newer items.
    pub was_retried: bool,
    pub is_dismissed: bool,
    /// What the committed runs say that its counters are.
    pub expected_counters: AttemptCounters,
    /// The earliest time of its next run, unless something has cancelled the delay.
    pub retry_at: Option<BootInstant>,
    pub expected_hook_count: usize,
}

/// A command that is running.
#[derive(Debug)]
pub struct ModelProcess {
    pub run: RunId,
    pub inputs: Vec<usize>,
    /// Whether the current machine started it.
    pub is_owned: bool,
    pub is_cancelled: bool,
}

/// An effect that another thread carries out.
pub enum Operation {
    Started(Effect),
    /// It has happened, and the machine does not know yet.
    Completed(Box<JobEvent>),
}

/// What a crash destroys.
pub struct ModelPoller {
    pub machine: JobMachine,
    pub policy: Policy,
    pub operations: Vec<Operation>,
    pub reattached_runs: Vec<DetachedRun>,
    pub needs_recovery: bool,
    pub stop_mode: Option<StopMode>,
    pub is_shutting_down: bool,
    pub last_start_at: Option<BootInstant>,
    pub open_requests: BTreeSet<RequestId>,
}

pub struct World {
    pub rng: Rng,
    pub now: Clocks,
    /// The settings of the next poller.
    pub policy: Policy,
    pub fault_percent: usize,
    pub crash_percent: usize,
    pub inputs: Vec<ModelInput>,
    pub processes: Vec<ModelProcess>,
    pub ledger: ModelLedger,
    pub poller: Option<ModelPoller>,
    pub has_clock_stepped: bool,
    pub last_id: i64,
    pub is_traced: bool,
}

pub fn get_input_index(item: &Item) -> usize {
    item.name.to_string_lossy().parse().expect("an index")
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let is_ordered = rng.is_chosen(25);
        let policy = Policy {
            parallel: 1,
            batch_size: 1,
            max_attempts: rng.choose_value(&[1, 2, 3, 4]),
            retry_delay: Duration::from_secs(rng.choose_value(&[0, 1, 10])),
            is_ordered,
            failure_threshold: if is_ordered {
                0
            } else {
                rng.choose_value(&[0, 0, 2, 3])
            },
            min_start_interval: rng.is_chosen(15).then_some(Duration::from_millis(200)),
            max_idle: rng.is_chosen(15).then_some(Duration::from_secs(100)),
            delivery: rng.choose_value(&[Delivery::Ledger, Delivery::Candidates]),
            is_once: false,
            has_failure_hook: true,
            has_success_hook: true,
            has_private_names: false,
        };
        let now = Clocks {
            boot: BootInstant::ZERO + Duration::from_secs(1000),
            wall: Timestamp::from_second(1_800_000_000).expect("a valid time"),
        };
        let mut world = Self {
            fault_percent: rng.choose_value(&[0, 0, 2, 10]),
            crash_percent: rng.choose_value(&[0, 0, 1, 4]),
            rng,
            now,
            policy,
            inputs: Vec::new(),
            processes: Vec::new(),
            ledger: ModelLedger::default(),
            poller: None,
            has_clock_stepped: false,
            last_id: 0,
            is_traced: std::env::var_os("SIMULATION_TRACE").is_some(),
        };
        world.ledger.job_record.idle_since = now.wall;
        world.edit_config();
        world
    }

    /// Changes the settings that a reload may change without making the checks ambiguous.
    pub fn edit_config(&mut self) {
        self.policy.parallel = self.rng.choose_value(&[1, 1, 2, 3]);
        self.policy.batch_size = self.rng.choose_value(&[1, 1, 2, 4]);
        self.policy.is_once = self.rng.is_chosen(15);
    }

    pub fn trace(&self, message: std::fmt::Arguments) {
        if self.is_traced {
            println!("{:?} {message}", self.now.boot);
        }
    }

    pub fn allocate_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn get_poller(&mut self) -> &mut ModelPoller {
        self.poller.as_mut().expect("a running poller")
    }

    pub fn start_poller(&mut self) {
        self.trace(format_args!("start {:?}", self.policy));
        let schedule = Schedule::new(&JOB, None, self.now);
        let needs_recovery = self.policy.delivery == Delivery::Candidates;
        self.poller = Some(ModelPoller {
            machine: JobMachine::new(self.policy, schedule, self.ledger.load_state(), self.now),
            policy: self.policy,
            operations: Vec::new(),
            reattached_runs: Vec::new(),
            needs_recovery,
            stop_mode: None,
            is_shutting_down: false,
            last_start_at: None,
            open_requests: BTreeSet::new(),
        });
        self.report_state();
        if self.policy.is_once {
            self.send_wake();
        }
    }

    /// The poller dies or exits. Its commands go on.
    pub fn end_poller(&mut self) {
        self.trace(format_args!("exit"));
        self.poller = None;
        for process in &mut self.processes {
            process.is_owned = false;
        }
    }

    pub fn send_event(&mut self, event: JobEvent) {
        let now = self.now;
        if let Some(poller) = &mut self.poller {
            poller.machine.handle_event(event, now);
        }
    }

    pub fn send_wake(&mut self) {
        let request = RequestId(self.allocate_id() as u64);
        self.get_poller().open_requests.insert(request);
        self.send_event(JobEvent::Wake {
            request,
            forces_tick: false,
        });
    }

    /// Tells the machine the state of the source and of the store.
    pub fn report_state(&mut self) {
        if self.policy.delivery != Delivery::Candidates || self.poller.is_none() {
            return;
        }
        let needs_recovery = self.get_poller().needs_recovery;
        self.send_event(JobEvent::StoreChanged {
            may_block: false,
            needs_recovery,
        });
        self.send_event(JobEvent::SourceChanged(SourceStatus {
            ready_count: self.list_inputs(Location::Source).len(),
            arrival_count: self.inputs.len() as u64,
            ..SourceStatus::default()
        }));
    }

    pub fn list_inputs(&self, location: Location) -> Vec<usize> {
        let indexes = 0..self.inputs.len();
        indexes
            .filter(|index| self.inputs[*index].location == location)
            .collect()
    }

    pub fn add_input(&mut self) {
        use Outcome::{Deferred, Failure, Rejected, Timeout};
        let outcome_count = self.rng.choose_value(&[0, 0, 0, 1, 2, 6]);
        let choices = [Failure, Failure, Failure, Timeout, Deferred, Rejected];
        let has_key = self.policy.delivery == Delivery::Ledger && self.rng.is_chosen(40);
        self.inputs.push(ModelInput {
            location: Location::Source,
            ordering_key: has_key.then(|| self.rng.choose_index(2).to_string()),
            outcomes: (0..outcome_count)
                .map(|_| self.rng.choose_value(&choices))
                .collect(),
            has_succeeded: false,
            was_retried: false,
            is_dismissed: false,
            expected_counters: AttemptCounters::default(),
            retry_at: None,
            expected_hook_count: 0,
        });
        self.report_state();
    }

    /// Takes an input out of the source, as a new item.
    pub fn create_item(&mut self, index: usize) -> Item {
        self.inputs[index].location = Location::Claimed;
        let seq: Seq = self.allocate_id();
        Item {
            seq,
            id: index.to_string(),
            name: index.to_string().into(),
            event: ItemEvent::New,
            ordering_key: self.inputs[index].ordering_key.clone(),
            input: match self.policy.delivery {
                Delivery::Candidates => {
                    Input::Claimed(ClaimedInput::new(None, ClaimLocation::Claim))
                }
                _ => Input::Inline { has_payload: false },
            },
            state: ItemState::Waiting,
            counters: AttemptCounters::default(),
            reason: None,
            attempts_started_at: self.now.wall,
            scheduled_at: None,
            output_directory: None,
        }
    }

    pub fn advance_time(&mut self, duration: Duration) {
        self.now.boot = self.now.boot + duration;
        self.now.wall += duration;
    }
}
