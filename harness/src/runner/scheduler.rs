//! Decides when each case of a suite runs, and how often.
//!
//! Control cases run first, then the ordinary cases concurrently, then `@exclusive` cases one at a
//! time. A `@race` case is repeated until it fails or has used its rounds.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Context;
use tempfile::TempDir;

use super::execute::{ScenarioContext, StepRegistry};
use super::options::Options;
use super::outcome::{Outcome, Record};
use super::plan::{Case, Suite};
use super::sandbox::{Isolation, Sandbox, create_temp_directory};
use super::{needs, report, self_test};
use crate::subject::CommandKey;

const MAX_RACE_ROUNDS: u32 = 10;
/// An `@exclusive` case adds to the duration of the run, so it starts no round after this long.
const EXCLUSIVE_RACE_TIME_BUDGET: Duration = Duration::from_millis(1500);

struct Scheduler<'a> {
    steps: &'a StepRegistry,
    isolation: Isolation,
    options: &'a Options,
    /// `$CACHE`.
    cache_directory: Option<TempDir>,
    broken_commands: BTreeSet<CommandKey>,
}

struct RunningCase<'a> {
    case: &'a Case,
    sandbox: Sandbox,
    /// Starts at 1.
    round: u32,
    started_at: Instant,
}

impl RunningCase<'_> {
    fn needs_another_round(&self) -> bool {
        let scenario = &self.case.scenario;
        let is_over_budget =
            scenario.has_tag("exclusive") && self.started_at.elapsed() > EXCLUSIVE_RACE_TIME_BUDGET;
        scenario.has_tag("race") && self.round < MAX_RACE_ROUNDS && !is_over_budget
    }
}

/// Runs `suite`, and returns its records in the order of its cases. A control case that was not
/// selected has a record only if it failed.
pub fn run_suite(
    suite: &Suite,
    steps: &StepRegistry,
    isolation: Isolation,
    options: &Options,
) -> anyhow::Result<Vec<Record>> {
    let mut scheduler = Scheduler {
        steps,
        isolation,
        options,
        cache_directory: None,
        broken_commands: BTreeSet::new(),
    };
    if suite
        .cases
        .iter()
        .any(|case| case.subject.get_command(CommandKey::Setup).is_some())
    {
        scheduler.cache_directory = Some(create_temp_directory()?);
    }
    let get_index = |case: &Case| {
        suite
            .cases
            .iter()
            .position(|selected| selected.name == case.name)
    };
    let mut controls: Vec<&Case> = Vec::new();
    if suite.cases.iter().any(|case| case.scenario.uses_subject()) {
        controls.extend(&suite.controls);
        controls.sort_by_key(|case| case.scenario.get_controlled_command());
    }

    let mut records = Vec::new();
    for control in &controls {
        for record in scheduler.run_cases(vec![control], 1, false)? {
            let failure = record.outcome.get_failure();
            // If the daemon cannot be started, a later control has no result of its own to add.
            let is_startup_broken = CommandKey::STARTUP_KEYS
                .iter()
                .any(|key| scheduler.broken_commands.contains(key));
            let is_root_cause = failure.is_some() && !is_startup_broken;
            if let Some(failure) = failure {
                let controlled_command = control.scenario.get_controlled_command();
                scheduler
                    .broken_commands
                    .extend(failure.broken_command.or(controlled_command));
            }
            if is_root_cause || get_index(control).is_some() {
                report::print_progress(&record, options);
                records.push(record);
            }
        }
    }
    let (exclusive, mut concurrent): (Vec<&Case>, Vec<&Case>) = suite
        .cases
        .iter()
        .filter(|case| !controls.iter().any(|control| control.name == case.name))
        .partition(|case| case.scenario.has_tag("exclusive"));
    // Repeated cases take longest, so they start first.
    concurrent.sort_by_key(|case| !case.scenario.has_tag("race"));
    records.extend(scheduler.run_cases(concurrent, options.get_concurrency(), true)?);
    records.extend(scheduler.run_cases(exclusive, 1, true)?);
    records.sort_by_cached_key(|record| get_index(&record.case));
    Ok(records)
}

impl Scheduler<'_> {
    /// Runs `cases`, `concurrency` at a time, and returns their records in order of completion.
    fn run_cases(
        &self,
        cases: Vec<&Case>,
        concurrency: usize,
        prints_progress: bool,
    ) -> anyhow::Result<Vec<Record>> {
        let mut queue = VecDeque::from(cases);
        let mut running = HashMap::new();
        let mut records = Vec::new();
        while !(queue.is_empty() && running.is_empty()) {
            let record = if running.len() < concurrency
                && let Some(case) = queue.pop_front()
            {
                let Some(outcome) = needs::check_needs(case, self.isolation) else {
                    let sandbox = self.launch_case(case)?;
                    running.insert(
                        sandbox.pid,
                        RunningCase {
                            case,
                            sandbox,
                            round: 1,
                            started_at: Instant::now(),
                        },
                    );
                    continue;
                };
                Record {
                    case: case.clone(),
                    outcome,
                    duration: Duration::ZERO,
                }
            } else {
                let status = nix::sys::wait::wait().context("cannot wait for a scenario")?;
                let Some(mut finished) = status.pid().and_then(|pid| running.remove(&pid)) else {
                    continue;
                };
                let outcome = Outcome::load(finished.sandbox.get_directory());
                if matches!(outcome, Outcome::Passed) && finished.needs_another_round() {
                    finished.sandbox.clean_up(false)?;
                    finished.sandbox = self.launch_case(finished.case)?;
                    finished.round += 1;
                    running.insert(finished.sandbox.pid, finished);
                    continue;
                }
                self.finish_case(finished, outcome)?
            };
            if prints_progress {
                report::print_progress(&record, self.options);
            }
            records.push(record);
        }
        Ok(records)
    }

    fn launch_case(&self, case: &Case) -> anyhow::Result<Sandbox> {
        Sandbox::launch(self.isolation, |temp_directory| {
            let context = ScenarioContext {
                temp_directory,
                cache_directory: self.cache_directory.as_ref().map(TempDir::path),
                broken_commands: &self.broken_commands,
            };
            self.steps.run_case(case, &context)
        })
    }

    fn finish_case(&self, finished: RunningCase, outcome: Outcome) -> anyhow::Result<Record> {
        let RunningCase {
            case,
            sandbox,
            started_at,
            ..
        } = finished;
        let outcome = if case.has_planted_fault {
            self_test::invert_outcome(case, outcome)
        } else {
            outcome.apply_baseline(case.subject.expected_failures.get(&case.scenario.title))
        };
        sandbox.clean_up(self.options.keep && outcome.get_failure().is_some())?;
        Ok(Record {
            case: case.clone(),
            outcome,
            duration: started_at.elapsed(),
        })
    }
}
