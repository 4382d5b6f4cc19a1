//! Selects scenarios, runs each in its own sandbox, and reports.
//!
//! cucumber parses the features and matches and calls the steps. Its scheduler is not used: it
//! keeps every scenario in one process, where an orphaned daemon cannot be attributed to one.

mod catalog;
mod execute;
mod export;
mod lint;
mod needs;
mod options;
mod outcome;
mod plan;
mod report;
mod sandbox;
mod scheduler;
mod self_test;
mod table;
mod tags;
mod variables;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{bail, ensure};

use crate::subject::baseline::BaselineUpdate;
use crate::subject::template::write_template;
use options::{Invocation, Options};
use outcome::{Outcome, Record};
use plan::Suite;
use sandbox::Isolation;

/// Prints a line to stdout. A closed pipe is ignored, so that the run still cleans up.
fn print_line(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub fn run() -> anyhow::Result<ExitCode> {
    match options::parse_arguments() {
        Invocation::Run(options) => run_scenarios(&options),
        Invocation::Init(options) => {
            write_template(&options.file, options.mode)?;
            let file = options.file.display();
            print_line(format!(
                "wrote {file}; edit it, then run `daemon-check --subject {file}`"
            ));
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn run_scenarios(options: &Options) -> anyhow::Result<ExitCode> {
    let isolation = if options.no_namespace {
        Isolation::Subreaper
    } else {
        Isolation::detect()
    };
    let mut suites = plan::plan_suites(options)?;
    let count_cases =
        |suites: &[Suite]| suites.iter().map(|suite| suite.cases.len()).sum::<usize>();
    let known_count = count_cases(&suites);
    for suite in &mut suites {
        suite.cases.retain(|case| options.selects_case(case));
        if options.ignored {
            suite
                .cases
                .retain(|case| needs::find_unmet_need(case, isolation).is_some());
        }
    }
    if options.list {
        for case in suites.iter().flat_map(|suite| &suite.cases) {
            print_line(format!("{}: test", case.name));
        }
        return Ok(ExitCode::SUCCESS);
    }
    // `cargo test WORD` passes WORD to every test binary, and it may match only in another.
    let may_judge_nothing =
        options.is_project_run() && options.features.is_empty() && options.tags.is_empty();
    let selected_count = count_cases(&suites);
    if selected_count == 0 {
        ensure!(
            may_judge_nothing,
            "no scenario to run: {known_count} found, none selected"
        );
        print_line(format!("running 0 scenarios; {known_count} filtered out"));
        return Ok(ExitCode::SUCCESS);
    }
    suites.retain(|suite| !suite.cases.is_empty());

    print_line(format!(
        "running {selected_count} scenarios, each {isolation}"
    ));
    let started_at = Instant::now();
    let steps = execute::StepRegistry::compile();
    let mut results = Vec::new();
    for suite in &suites {
        let suite_started_at = Instant::now();
        let records = scheduler::run_suite(suite, &steps, isolation, options)?;
        if suites.len() > 1 {
            report::print_suite_summary(&records, suite_started_at.elapsed());
        }
        results.push(records);
    }
    report::print_report(&results, started_at.elapsed(), options);
    let records = results.concat();
    export::write_reports(&records, options)?;

    let error_count = records
        .iter()
        .filter(|record| matches!(record.outcome, Outcome::Error(_)))
        .count();
    ensure!(
        error_count == 0,
        "{error_count} scenario(s) ended without a verdict"
    );
    let is_judged =
        |records: &Vec<Record>| records.iter().any(|record| record.outcome.is_verdict());
    // A comparison includes daemons that are not installed.
    let is_excused = may_judge_nothing || (options.compare && results.iter().any(is_judged));
    if let Some(records) = results.iter().find(|records| !is_judged(records))
        && !is_excused
    {
        let name = &records[0].case.subject.name;
        bail!("nothing was judged for {name}: every scenario was skipped or not applicable");
    }
    if options.update_baseline {
        validate_controls(&records)?;
        for (suite, records) in suites.iter().zip(&results) {
            update_baseline(suite, records)?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let has_failed = !options.compare && records.iter().any(|record| record.outcome.fails_run());
    Ok(ExitCode::from(u8::from(has_failed)))
}

/// Fails if a control scenario failed. That failure cannot be told from an error in the subject, and
/// it leaves the scenarios that depend on the command without a verdict.
fn validate_controls(records: &[Record]) -> anyhow::Result<()> {
    for Record { case, outcome, .. } in records {
        if let Some(key) = case.scenario.get_controlled_command()
            && outcome.get_failure().is_some()
        {
            bail!(
                "{}: not updated, because `{key}` failed its control scenario {:?}; correct the subject or the daemon first",
                case.subject.path.display(),
                case.scenario.title
            );
        }
    }
    Ok(())
}

/// Adds the new failures to the subject file, and removes the entries that passed.
fn update_baseline(suite: &Suite, records: &[Record]) -> anyhow::Result<()> {
    let mut update = BaselineUpdate::default();
    for record in records {
        let title = record.case.scenario.title.clone();
        match &record.outcome {
            Outcome::Failed(failure) => update
                .added
                .push((title, failure.format_reason(&record.case))),
            Outcome::UnexpectedPass(_) => update.removed.push(title),
            _ => {}
        }
    }
    let (added_count, removed_count) = (update.added.len(), update.removed.len());
    let subject = &suite.cases[0].subject;
    if added_count + removed_count > 0 {
        update.write_to(subject)?;
    }
    let path = subject.path.display();
    print_line(format!(
        "{path}: {added_count} expected failure(s) added, {removed_count} removed"
    ));
    Ok(())
}
