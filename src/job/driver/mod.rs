//! The loop around a job's state machine. It owns the descriptors and writes the ledger, and it
//! never blocks on a source, a store or a command.

mod effects;
mod handle;
mod operations;
mod report;

pub use handle::{JobCommand, JobHandle, JobSnapshot, ReplyGuard};

use super::machine::{Audience, JobMachine};
use super::policy::Policy;
use super::protocol::{Effect, JobEvent, RequestId};
use super::schedule::Schedule;
use crate::executor::{self, Executor, ExecutorEvent, HookRunner};
use crate::model::{Failure, JobUpdate};
use crate::source::{self, Source};
use crate::state::heartbeat::JobStatus;
use crate::store::{ItemStore, JobContext};
use crate::util::cancellation::CancellationToken;
use crate::util::clock::{BootInstant, Clocks};
use crate::util::poll_set::{EventFd, PollSet, ReadySet};
use anyhow::Result;
use operations::JobStorage;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// The loop polls its descriptors after about this many effects.
const MAX_EFFECTS_PER_TURN: usize = 64;
/// While commands run, the status is published at most this often.
const MIN_PUBLISH_INTERVAL: Duration = Duration::from_millis(20);
/// A driver with no descriptors gives up its thread unless it is due again within this time.
const MIN_PARK_TIME: Duration = Duration::from_millis(500);

/// Why `JobDriver::run_loop` returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DriverExit {
    /// It needs no thread until a command, or this deadline.
    Parked(Option<BootInstant>),
    Finished,
}

/// Limits how often the status is built.
#[derive(Default)]
struct PublishState {
    published_at: BootInstant,
    /// Whether the published status shows a running item.
    shows_running: bool,
    /// Whether the status may have changed since.
    is_stale: bool,
}

pub struct JobDriver {
    policy: Policy,
    machine: JobMachine,
    storage: Arc<JobStorage>,
    /// `None` while an operation has it.
    source: Option<Box<dyn Source>>,
    postponed_source_effect: Option<Effect>,
    scan_cancellation: Option<Arc<CancellationToken>>,
    background_task_count: usize,
    executor: Box<dyn Executor>,
    executor_events: Vec<ExecutorEvent>,
    is_executor_shut_down: bool,
    hooks: HookRunner,
    handle: Arc<JobHandle>,
    publish_state: PublishState,
    on_status_change: Box<dyn Fn() + Send>,
    last_request: RequestId,
    wake_replies: BTreeMap<RequestId, Arc<ReplyGuard>>,
    /// Dropped once no item is running.
    quiescence_replies: Vec<Arc<ReplyGuard>>,
    /// Dropped once the status is published.
    due_replies: Vec<Arc<ReplyGuard>>,
}

/// A job that has passed its start-up checks. Nothing is claimed or run yet.
pub struct OpenedJob {
    pub context: JobContext,
    pub source: Box<dyn Source>,
    store: Arc<dyn ItemStore>,
    executor: Box<dyn Executor>,
}

impl OpenedJob {
    pub fn open(context: JobContext) -> Result<Self> {
        let executor = executor::open_executor(&context.job, &context.log)?;
        let (source, store) = source::open_source(&context)?;
        Ok(Self {
            context,
            source,
            store,
            executor,
        })
    }
}

impl JobDriver {
    /// `on_status_change` is called at the first change after each `JobHandle::take_snapshot`.
    pub fn new(opened: OpenedJob, on_status_change: Box<dyn Fn() + Send>) -> Result<Self> {
        let OpenedJob {
            context,
            source,
            store,
            executor,
        } = opened;
        let policy = Policy::from_job(&context.job, &*source, context.mode);
        let hooks = HookRunner::new(&context.job, context.job_id, &context.ledger, &context.log);
        let storage = Arc::new(JobStorage { context, store });
        let mut driver = Self {
            policy,
            machine: create_machine(policy, &storage)?,
            storage,
            source: Some(source),
            postponed_source_effect: None,
            scan_cancellation: None,
            background_task_count: 0,
            executor,
            executor_events: Vec::new(),
            is_executor_shut_down: false,
            hooks,
            handle: Arc::default(),
            publish_state: PublishState::default(),
            on_status_change,
            last_request: RequestId(0),
            wake_replies: BTreeMap::new(),
            quiescence_replies: Vec::new(),
            due_replies: Vec::new(),
        };
        driver.publish_status();
        Ok(driver)
    }

    /// Reads the ledger again before the first turn, because the job's predecessor has written it.
    pub fn reload_state(&mut self) -> Result<()> {
        self.machine = create_machine(self.policy, &self.storage)?;
        Ok(())
    }

    /// Called on a parked driver that is due and must wait for a thread.
    pub fn reserve_due_time(&mut self) {
        self.machine.reserve_due_time(Clocks::now());
    }

    pub fn get_context(&self) -> &JobContext {
        &self.storage.context
    }

    pub fn get_handle(&self) -> &Arc<JobHandle> {
        &self.handle
    }

    /// Runs the job on the calling thread until it is finished or has nothing to poll. `event_fd`
    /// wakes it meanwhile.
    pub fn run_loop(&mut self, event_fd: EventFd) -> DriverExit {
        let event_fd = Arc::new(event_fd);
        self.handle.lock_inbox().event_fd = Some(event_fd.clone());
        let mut ready = ReadySet::default();
        let exit = loop {
            if ready.contains(&*event_fd) {
                event_fd.reset();
            }
            self.handle_events(&ready);
            let has_more_effects = self.execute_effects();
            if !has_more_effects && self.try_finish() {
                break DriverExit::Finished;
            }
            self.publish_if_due();
            let mut poll_set = PollSet::default();
            self.register_fds(&mut poll_set);
            if has_more_effects {
                poll_set.add_deadline(BootInstant::ZERO);
            }
            let deadline = poll_set.get_deadline();
            let is_due_soon = deadline.is_some_and(|at| at < BootInstant::now() + MIN_PARK_TIME);
            if !poll_set.has_fds() && self.background_task_count == 0 && !is_due_soon {
                break DriverExit::Parked(deadline);
            }
            ready = poll_set.add_reader(&*event_fd).poll_events();
        };
        self.handle.lock_inbox().event_fd = None;
        exit
    }

    fn handle_events(&mut self, ready: &ReadySet) {
        let mut inbox = self.handle.lock_inbox();
        let commands = std::mem::take(&mut inbox.commands);
        let completions = std::mem::take(&mut inbox.completions);
        drop(inbox);
        for command in commands {
            self.handle_command(command);
        }
        self.executor
            .collect_events(ready, &mut self.executor_events);
        self.forward_executor_events();
        self.hooks.handle_events(ready);
        self.send_event(JobEvent::HooksPending(self.hooks.count_pending()));
        if let Some(source) = &self.source
            && source.has_events(ready, BootInstant::now())
        {
            self.handle_source_events(ready);
        }
        for completion in completions {
            self.background_task_count -= 1;
            self.handle_completion(completion);
        }
        self.report_store_state();
    }

    fn handle_command(&mut self, command: JobCommand) {
        match command {
            JobCommand::Wake { reply, forces_tick } => {
                self.last_request.0 += 1;
                let request = self.last_request;
                self.wake_replies.insert(request, reply);
                self.send_event(JobEvent::Wake {
                    request,
                    forces_tick,
                });
            }
            JobCommand::Update {
                update,
                reply,
                waits,
            } => {
                if let Err(error) = self.apply_update(update) {
                    reply.set_error(error.to_string());
                }
                match waits {
                    true => self.quiescence_replies.push(reply),
                    false => self.due_replies.push(reply),
                }
            }
            JobCommand::Stop(mode) => self.send_event(JobEvent::Stop(mode)),
            JobCommand::Recheck => {}
        }
    }

    fn apply_update(&mut self, update: JobUpdate) -> Result<(), Failure> {
        self.flush_changes()?;
        let context = &self.storage.context;
        context.ledger.apply_update(context.job_id, &update)?;
        if update == JobUpdate::Resume {
            self.storage.store.accept_mounts();
        }
        self.send_event(JobEvent::Updated(update));
        Ok(())
    }

    fn flush_changes(&mut self) -> Result<(), Failure> {
        match self.machine.flush_changes() {
            Some(changes) => self.commit_changes(changes),
            None => Ok(()),
        }
    }

    /// Returns true if the machine has more effects than one turn may take.
    fn execute_effects(&mut self) -> bool {
        let mut effect_count = 0;
        while let Some(effect) = self.machine.next_effect(Clocks::now()) {
            self.execute_effect(effect);
            effect_count += 1;
            if effect_count >= MAX_EFFECTS_PER_TURN && self.machine.can_yield() {
                return true;
            }
        }
        false
    }

    fn send_event(&mut self, event: JobEvent) {
        self.machine.handle_event(event, Clocks::now());
    }

    fn forward_executor_events(&mut self) {
        for event in self.executor_events.drain(..) {
            let epoch = self.storage.store.get_cache_epoch();
            self.machine
                .handle_event(JobEvent::Executor(event, epoch), Clocks::now());
        }
    }

    fn report_store_state(&mut self) {
        self.send_event(JobEvent::StoreChanged {
            may_block: self.storage.store.may_block(),
            needs_recovery: self.storage.store.needs_recovery(),
        });
    }

    fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        poll_set.add_deadline(self.machine.get_deadline(Clocks::now()));
        if self.publish_state.is_stale {
            poll_set.add_deadline(self.publish_state.published_at + MIN_PUBLISH_INTERVAL);
        }
        self.executor.register_fds(poll_set);
        self.hooks.register_fds(poll_set);
        if let Some(source) = &self.source {
            source.register_fds(poll_set);
        }
    }

    /// Returns true if the job has exited.
    fn try_finish(&mut self) -> bool {
        if !self.machine.is_finished() {
            return false;
        }
        self.shut_down_executor();
        if self.has_work() {
            return false;
        }
        self.publish_status();
        self.storage.store.release_resources();
        true
    }

    fn has_work(&self) -> bool {
        self.machine.has_active_items()
            || !self.executor.is_idle()
            || self.hooks.count_pending() > 0
    }

    /// A command can be observed as soon as it starts, so the status must already show it.
    fn publish_before_start(&mut self) {
        if !self.publish_state.shows_running {
            self.publish_status();
        }
    }

    fn publish_if_due(&mut self) {
        if !self.machine.has_active_items() {
            self.due_replies.append(&mut self.quiescence_replies);
        }
        let is_recent = BootInstant::now() < self.publish_state.published_at + MIN_PUBLISH_INTERVAL;
        if is_recent && self.machine.has_active_items() && self.due_replies.is_empty() {
            self.publish_state.is_stale = true;
            return;
        }
        self.publish_status();
        self.due_replies.clear();
    }

    fn publish_status(&mut self) {
        let now = Clocks::now();
        let job = &self.storage.context.job;
        let warnings = [self.hooks.get_warning(), self.executor.get_warning()];
        let build_status = |audience: Audience| JobStatus {
            name: job.name.clone(),
            source: job.get_source_kind(),
            warnings: warnings
                .iter()
                .flatten()
                .map(|warning| audience.format_failure(warning))
                .collect(),
            ..self.machine.build_status(audience, now)
        };
        let has_private_status =
            self.machine.has_private_status() || warnings.iter().any(Option::is_some);
        let snapshot = JobSnapshot {
            public_status: build_status(Audience::Public),
            owner_status: has_private_status.then(|| build_status(Audience::Owner)),
            has_work: self.has_work(),
            has_committed_claims: self.machine.has_committed_claims(),
        };
        self.publish_state = PublishState {
            published_at: now.boot,
            shows_running: snapshot.public_status.running > 0,
            is_stale: false,
        };
        if self.handle.publish_snapshot(snapshot) {
            (self.on_status_change)();
        }
    }
}

fn create_machine(policy: Policy, storage: &JobStorage) -> Result<JobMachine> {
    let (stored, now) = (storage.load_state()?, Clocks::now());
    let schedule = Schedule::new(
        &storage.context.job,
        stored.scan_record.schedule.as_ref(),
        now,
    );
    Ok(JobMachine::new(policy, schedule, stored, now))
}
