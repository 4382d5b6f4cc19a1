//! One schedule: random actions, and then no faults until every input is finished.

use super::effects::INJECTED_FAULT;
use super::world::{World, get_input_index};
use crate::job::admission::ERROR_BACKOFF;
use crate::job::machine::{Audience, PAGE_SIZE};
use crate::job::protocol::{JobEvent, StopMode};
use crate::model::{AttemptCounters, JobUpdate, StateKind};
use jiff::SignedDuration;
use std::time::Duration;

const ACTION_COUNT: usize = 70;
const MAX_FINAL_STEPS: usize = 20_000;
/// One schedule in this many has a backlog of more than one page.
const LARGE_BACKLOG_PERIOD: u64 = 1999;

pub fn run_schedule(seed: u64) {
    let mut world = World::new(seed);
    if seed % LARGE_BACKLOG_PERIOD == 1 {
        for _ in 0..PAGE_SIZE + 20 {
            world.add_input();
        }
    }
    for _ in 0..ACTION_COUNT {
        world.perform_action();
        world.run_effects();
    }
    (world.fault_percent, world.crash_percent) = (0, 0);
    world.policy.is_once = false;
    for _ in 0..MAX_FINAL_STEPS {
        let is_serving = world
            .poller
            .as_ref()
            .is_some_and(|poller| poller.stop_mode.is_none() && !poller.policy.is_once);
        if is_serving && world.is_complete() && !world.has_injected_error() {
            // The counts in the status are not reloaded during a backoff.
            world.advance_time(ERROR_BACKOFF);
            world.run_effects();
            return world.check_final_state();
        }
        world.make_progress();
        world.run_effects();
    }
    panic!("items are left: {:#?}", world.ledger.items);
}

impl World {
    fn perform_action(&mut self) {
        let number = self.rng.choose_index(100);
        match number {
            0..15 => self.add_input(),
            15..35 if !self.processes.is_empty() => {
                let index = self.rng.choose_index(self.processes.len());
                self.end_process(index);
            }
            35..42 => {
                let milliseconds = self.rng.choose_value(&[10, 300, 2500, 61_000]);
                self.advance_time(Duration::from_millis(milliseconds));
            }
            42 => self.step_clock(),
            _ if self.poller.is_none() => self.start_poller(),
            43 => self.stop_poller(StopMode::Forced),
            44..46 => {
                self.edit_config();
                self.stop_poller(StopMode::Graceful);
            }
            46 => self.apply_update(JobUpdate::Pause),
            47..51 => self.apply_update(JobUpdate::Resume),
            51..55 => self.resolve_failed_item(number.is_multiple_of(2)),
            55..62 => self.send_wake(),
            62..70 => self.report_reattached_runs(),
            _ => {
                let operation_count = self.get_poller().operations.len();
                if operation_count > 0 {
                    let index = self.rng.choose_index(operation_count);
                    self.advance_operation(index);
                }
            }
        }
    }

    /// Does the first thing that an operator or the passing of time would do.
    fn make_progress(&mut self) {
        if self.poller.is_none() {
            return self.start_poller();
        }
        if !self.get_poller().operations.is_empty() {
            self.advance_operation(0);
        } else if !self.processes.is_empty() {
            self.end_process(0);
        } else if !self.get_poller().reattached_runs.is_empty() {
            self.report_reattached_runs();
        } else if self.ledger.job_record.is_paused {
            self.apply_update(JobUpdate::Resume);
        } else if self.ledger.iter_items(StateKind::Failed).next().is_some() {
            let is_retried = self.rng.is_chosen(50);
            self.resolve_failed_item(is_retried);
        } else {
            let now = self.now;
            let deadline = self.get_poller().machine.get_deadline(now);
            let deadline = deadline.expect("the machine waits for nothing");
            self.advance_time(deadline.saturating_duration_since(now.boot));
        }
    }

    /// Returns true while an operation that was made to fail has not been repeated.
    fn has_injected_error(&mut self) -> bool {
        let now = self.now;
        let status = self.get_poller().machine.build_status(Audience::Owner, now);
        status.error.as_deref() == Some(INJECTED_FAULT)
    }

    fn step_clock(&mut self) {
        self.trace(format_args!("clock step"));
        self.now.wall += SignedDuration::from_hours(self.rng.choose_value(&[-48, -1, 1, 48]));
        self.has_clock_stepped = true;
        for input in &mut self.inputs {
            input.retry_at = None;
        }
    }

    fn stop_poller(&mut self, mode: StopMode) {
        self.trace(format_args!("{mode:?}"));
        self.get_poller().stop_mode = Some(mode);
        self.send_event(JobEvent::Stop(mode));
    }

    fn resolve_failed_item(&mut self, is_retried: bool) {
        let Some(item) = self.ledger.iter_items(StateKind::Failed).next() else {
            return;
        };
        let items = vec![item.seq];
        self.apply_update(match is_retried {
            true => JobUpdate::Retry(items),
            false => JobUpdate::Dismiss(items),
        });
    }

    fn apply_update(&mut self, update: JobUpdate) {
        if let Some(changes) = self.get_poller().machine.flush_changes()
            && !self.commit_changes(changes)
        {
            return;
        }
        self.trace(format_args!("{update:?}"));
        self.ledger.apply_update(&update);
        if let JobUpdate::Retry(items) | JobUpdate::Dismiss(items) = &update {
            let input = &mut self.inputs[get_input_index(&self.ledger.items[&items[0]])];
            if let JobUpdate::Retry(_) = update {
                input.was_retried = true;
                input.expected_counters = AttemptCounters::default();
            } else {
                input.is_dismissed = true;
            }
        }
        self.send_event(JobEvent::Updated(update));
    }
}
