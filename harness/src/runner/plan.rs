//! Pairs scenarios with subjects, as the options ask.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::ensure;

use super::catalog::{self, Scenario};
use super::options::Options;
use super::{self_test, tags};
use crate::project::{get_project, resolve_in_project};
use crate::subject::{DEFAULT_SUBJECT_FILE, Subject, baseline};

/// The default wait timeout for a subject. Many failures show only when it expires.
pub const SUBJECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The default wait timeout for a project's own scenarios, which are expected to pass.
pub const PROJECT_TIMEOUT: Duration = Duration::from_secs(20);

/// A scenario paired with a subject.
#[derive(Clone)]
pub struct Case {
    /// `directory::file::title`, which filters match.
    pub name: String,
    pub scenario: Rc<Scenario>,
    pub subject: Rc<Subject>,
    pub timeout: Duration,
    /// The subject has a planted fault that the scenario must catch.
    pub has_planted_fault: bool,
}

/// Cases that run concurrently with each other, and not with those of another suite.
pub struct Suite {
    pub cases: Vec<Case>,
    /// The control cases of the suite's one subject, selected or not. Empty if it has several subjects.
    pub controls: Vec<Case>,
}

impl Suite {
    pub fn from_cases(cases: Vec<Case>) -> Self {
        Self {
            cases,
            controls: Vec::new(),
        }
    }
}

/// Returns a case for each of `scenarios` that applies to the subject's mode.
pub fn create_cases(scenarios: &[Rc<Scenario>], subject: Subject, timeout: Duration) -> Vec<Case> {
    let subject = Rc::new(subject);
    let applicable = scenarios
        .iter()
        .filter(|scenario| scenario.applies_to_mode(subject.mode));
    let create_case = |scenario: &Rc<Scenario>| Case {
        name: format!("{}::{}", scenario.feature, scenario.title),
        scenario: scenario.clone(),
        subject: subject.clone(),
        timeout,
        has_planted_fault: false,
    };
    applicable.map(create_case).collect()
}

/// Appends the subject's mode to each name, to keep names unique within a suite.
pub fn append_mode_to_names(mut cases: Vec<Case>) -> Vec<Case> {
    for case in &mut cases {
        case.name += &format!(" ({})", case.subject.mode);
    }
    cases
}

/// Returns the suites to run, before filters are applied.
pub fn plan_suites(options: &Options) -> anyhow::Result<Vec<Suite>> {
    let built_in = catalog::load_built_in()?;
    let mut scenarios = built_in.clone();
    if options.is_project_run() {
        catalog::add_directory(&mut scenarios, &resolve_in_project("features"))?;
    }
    for directory in &options.features {
        catalog::add_directory(&mut scenarios, directory)?;
    }
    for expression in &options.tags {
        tags::validate_tags(expression, &|tag| {
            scenarios.iter().any(|scenario| scenario.has_tag(tag))
        })?;
    }
    if options.self_test {
        return Ok(vec![Suite::from_cases(self_test::plan_cases(
            &built_in,
            options.timeout,
        )?)]);
    }
    if let Some(project) = get_project()
        && options.is_project_run()
    {
        ensure!(
            !options.update_baseline,
            "--update-baseline requires --subject FILE"
        );
        let timeout = options.timeout.unwrap_or(PROJECT_TIMEOUT);
        let mut cases = Vec::new();
        for (index, path) in project.subjects.iter().enumerate() {
            let subject = Subject::load(&resolve_in_project(path))?;
            cases.extend(match index {
                0 => create_cases(&scenarios, subject, timeout),
                _ => append_mode_to_names(create_cases(&built_in, subject, timeout)),
            });
        }
        return Ok(vec![Suite::from_cases(cases)]);
    }
    let paths = list_subject_files(options)?;
    paths
        .iter()
        .map(|path| plan_subject_suite(path, &scenarios, options))
        .collect()
}

fn list_subject_files(options: &Options) -> anyhow::Result<Vec<PathBuf>> {
    if !options.subject.is_empty() {
        return Ok(options.subject.clone());
    }
    if options.compare {
        return catalog::list_files(&resolve_in_project("tests/subjects"), "toml");
    }
    ensure!(
        Path::new(DEFAULT_SUBJECT_FILE).exists(),
        "no {DEFAULT_SUBJECT_FILE} in this directory; create it with `daemon-check init`, or pass --subject FILE"
    );
    Ok(vec![DEFAULT_SUBJECT_FILE.into()])
}

fn plan_subject_suite(
    path: &Path,
    scenarios: &[Rc<Scenario>],
    options: &Options,
) -> anyhow::Result<Suite> {
    let subject = Subject::load(path)?;
    let timeout = options
        .timeout
        .or(subject.timeout)
        .unwrap_or(SUBJECT_TIMEOUT);
    let cases = create_cases(scenarios, subject.clone(), timeout);
    let titles: BTreeSet<&str> = cases
        .iter()
        .map(|case| case.scenario.title.as_str())
        .collect();
    baseline::validate_titles(&subject, &titles)?;
    let controls = cases
        .iter()
        .filter(|case| case.scenario.get_controlled_command().is_some());
    Ok(Suite {
        controls: controls.cloned().collect(),
        cases,
    })
}
