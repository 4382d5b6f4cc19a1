//! Tests the scenarios: a correct daemon must pass them all, and each planted fault must be caught.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use cucumber::gherkin::StepType;
use strum::IntoEnumIterator;

use super::catalog::{self, Scenario};
use super::outcome::{Failure, Outcome};
use super::plan::{Case, PROJECT_TIMEOUT, append_mode_to_names, create_cases};
use crate::faulty::Fault;
use crate::project::{get_project, resolve_in_project};
use crate::subject::{CommandLine, Mode, Subject};

/// Most faults show only when a wait expires, and the test daemon reacts in milliseconds.
const FAULT_TIMEOUT: Duration = Duration::from_secs(3);

fn create_subject(mode: Mode) -> anyhow::Result<Subject> {
    let mut subject = Subject::parse(
        include_str!("../faulty/subject.toml"),
        Path::new("subject.toml"),
    )?;
    subject.mode = mode;
    if mode != Mode::Forking {
        subject.start = CommandLine("faulty-daemon run".into());
    }
    Ok(subject)
}

pub fn plan_cases(
    built_in: &[Rc<Scenario>],
    timeout: Option<Duration>,
) -> anyhow::Result<Vec<Case>> {
    let mut cases = Vec::new();
    for scenario in built_in {
        let mut modes = Mode::value_variants().iter().copied();
        let mode = modes
            .find(|mode| scenario.applies_to_mode(*mode))
            .unwrap_or_default();
        for name in scenario
            .tags
            .iter()
            .filter_map(|tag| tag.strip_prefix("catches-"))
        {
            name.parse::<Fault>()
                .with_context(|| format!("@catches-{name} names no fault"))?;
            let mut subject = create_subject(mode)?;
            subject.env.insert(Fault::VARIABLE.into(), name.into());
            cases.push(Case {
                name: format!("faults::{name}::{}", scenario.title),
                scenario: scenario.clone(),
                subject: Rc::new(subject),
                timeout: timeout.unwrap_or(FAULT_TIMEOUT),
                has_planted_fault: true,
            });
        }
    }
    for fault in Fault::iter() {
        let tag = format!("catches-{fault}");
        ensure!(
            built_in.iter().any(|scenario| scenario.has_tag(&tag)),
            "no scenario is tagged @{tag}"
        );
    }
    let timeout = timeout.unwrap_or(PROJECT_TIMEOUT);
    for &mode in Mode::value_variants() {
        cases.extend(append_mode_to_names(create_cases(
            built_in,
            create_subject(mode)?,
            timeout,
        )));
    }
    if get_project().is_some() {
        let mut scenarios = Vec::new();
        catalog::add_directory(&mut scenarios, &resolve_in_project("tests/harness"))?;
        // These wait for whole runs of the harness.
        cases.extend(create_cases(
            &scenarios,
            create_subject(Mode::Forking)?,
            3 * timeout,
        ));
    }
    Ok(cases)
}

/// Returns `Passed` if the planted fault was caught, which requires a failed `Then` step.
pub fn invert_outcome(case: &Case, outcome: Outcome) -> Outcome {
    match outcome {
        Outcome::Passed | Outcome::NotApplicable(_) => {
            Outcome::Failed(Failure::without_step("the planted fault was not caught"))
        }
        Outcome::Failed(Failure {
            step_index: Some(index),
            ..
        }) if case.scenario.steps[index].ty == StepType::Then => Outcome::Passed,
        other => other,
    }
}
