//! The text report.

use std::collections::HashSet;
use std::time::Duration;

use super::options::Options;
use super::outcome::{Failure, Outcome, Record};
use super::plan::Case;
use super::tags::Level;
use super::{print_line, table};

/// Counts the `records` whose outcome has `label`.
pub fn count_outcomes<'a>(records: impl IntoIterator<Item = &'a Record>, label: &str) -> usize {
    records
        .into_iter()
        .filter(|record| record.outcome.get_label() == label)
        .count()
}

pub fn print_progress(
    Record {
        case,
        outcome,
        duration,
    }: &Record,
    options: &Options,
) {
    let note = match outcome {
        _ if options.compare => return,
        Outcome::Passed | Outcome::ExpectedFailure(..) if options.quiet => return,
        Outcome::Skipped(reason)
        | Outcome::NotApplicable(reason)
        | Outcome::ExpectedFailure(_, reason) => reason.clone(),
        _ => format!("{:.1}s", duration.as_secs_f32()),
    };
    print_line(format!(
        "{:7} [{}] {} ({note})",
        outcome.get_label(),
        case.subject.name,
        case.name
    ));
}

pub fn print_suite_summary(records: &[Record], duration: Duration) {
    print_line(format!(
        "{} ({}): {}",
        records[0].case.subject.name,
        records[0].case.subject.mode,
        format_summary(records, duration)
    ));
}

/// Prints the errors, the failures with the most serious first, the tables and the totals.
pub fn print_report(results: &[Vec<Record>], duration: Duration, options: &Options) {
    let records = results.concat();
    print_errors(&records);
    if !options.compare {
        let mut failed: Vec<&Record> = records.iter().collect();
        failed.sort_by_key(|record| record.case.scenario.get_level().unwrap_or(Level::Should));
        for record in failed {
            if matches!(
                record.outcome,
                Outcome::Failed(_) | Outcome::UnexpectedPass(_)
            ) {
                print_details(record);
            }
        }
    }
    if options.is_project_run() || options.self_test {
        table::print_feature_table(&records);
    } else if options.compare || results.len() > 1 || !options.quiet {
        table::print_scenario_tables(results);
    }
    print_line(format!("\n{}", format_summary(&records, duration)));
}

/// Prints each distinct error once, since one fault in a subject affects many scenarios.
fn print_errors(records: &[Record]) {
    let mut printed = HashSet::new();
    for record in records {
        if let Outcome::Error(failure) = &record.outcome
            && printed.insert((&record.case.subject.name, &failure.message))
        {
            print_details(record);
        }
    }
}

fn print_details(record: &Record) {
    let (case, details) = (&record.case, format_details(record).unwrap_or_default());
    print_line(format!(
        "\n---- [{}] {}\n{details}",
        case.subject.name, case.name
    ));
}

/// Returns the explanation of any outcome other than a pass.
pub fn format_details(Record { case, outcome, .. }: &Record) -> Option<String> {
    Some(match outcome {
        Outcome::Passed => return None,
        Outcome::Failed(failure) => format_failure(case, failure),
        Outcome::ExpectedFailure(_, reason)
        | Outcome::Skipped(reason)
        | Outcome::NotApplicable(reason) => reason.clone(),
        Outcome::Error(failure) => format!(
            "{}error:    {}",
            format_step(case, failure),
            failure.message
        ),
        Outcome::UnexpectedPass(reason) => format!(
            "passed, but [expected-failures] in {} lists it: {reason}\nremove the entry, or run with --update-baseline",
            case.subject.path.display()
        ),
    })
}

fn format_step(case: &Case, failure: &Failure) -> String {
    let Some(step) = failure.step_index.map(|index| &case.scenario.steps[index]) else {
        return String::new();
    };
    let location = format!("{}:{}", case.scenario.file.display(), step.position.line);
    format!(
        "step:     {} {} ({location})\n",
        step.keyword.trim(),
        step.value
    )
}

fn format_failure(case: &Case, failure: &Failure) -> String {
    let scenario = &case.scenario;
    let mut text = String::new();
    if let Some(level) = scenario.get_level() {
        let source = scenario
            .get_source()
            .map(|source| format!(", from {source}"));
        text += &format!("level:    {level}{}\n", source.unwrap_or_default());
    }
    text += &(format_step(case, failure) + &failure.message);
    if let Some(rationale) = &scenario.rationale {
        text += &format!("\nwhy:      {rationale}");
    }
    text
}

fn format_summary(records: &[Record], duration: Duration) -> String {
    let [passed, failed, skipped, inapplicable] =
        ["ok", "FAILED", "skipped", "n/a"].map(|label| count_outcomes(records, label));
    let mut summary = format!(
        "{passed} passed, {failed} failed, {skipped} skipped, {inapplicable} not applicable"
    );
    for (label, description) in [
        ("xfail", "failed as expected"),
        ("XPASS", "passed unexpectedly"),
        ("ERROR", "without a verdict"),
    ] {
        if let count @ 1.. = count_outcomes(records, label) {
            summary += &format!(", {count} {description}");
        }
    }
    format!("{summary} in {:.1}s", duration.as_secs_f32())
}
