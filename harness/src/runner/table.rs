//! The tables at the end of the text report, in Markdown.

use std::time::Duration;

use super::outcome::{Outcome, Record};
use super::print_line;
use super::report::count_outcomes;
use super::tags::Level;
use crate::project::get_programs;
use crate::subject::{Mode, Subject};
use crate::world::get_search_path;

const VERSION_TIMEOUT: Duration = Duration::from_secs(20);

type Row = Vec<String>;

fn create_row(labels: &[&str], cells: impl IntoIterator<Item = impl ToString>) -> Row {
    let labels = labels.iter().map(|label| label.to_string());
    labels
        .chain(cells.into_iter().map(|cell| cell.to_string()))
        .collect()
}

/// Prints a row of counts for each feature file.
pub fn print_feature_table(records: &[Record]) {
    let mut features: Vec<&str> = records
        .iter()
        .map(|record| record.case.scenario.feature.as_str())
        .collect();
    features.sort_unstable();
    features.dedup();
    let mut rows = vec![create_row(
        &["Feature"],
        ["Passed", "Failed", "Skipped", "n/a"],
    )];
    for feature in features {
        let own = || {
            records
                .iter()
                .filter(|record| record.case.scenario.feature == feature)
        };
        let [passed, skipped, inapplicable] =
            ["ok", "skipped", "n/a"].map(|label| count_outcomes(own(), label));
        let failed = own().count() - passed - skipped - inapplicable;
        rows.push(create_row(
            &[feature],
            [passed, failed, skipped, inapplicable],
        ));
    }
    print_table(&rows);
}

/// Prints a column for each subject, with one table for forking subjects and one for the others.
pub fn print_scenario_tables(results: &[Vec<Record>]) {
    let (forking, supervised): (Vec<&[Record]>, _) = results
        .iter()
        .map(Vec::as_slice)
        .partition(|records| records[0].case.subject.mode == Mode::Forking);
    for columns in [forking, supervised] {
        if !columns.is_empty() {
            print_table(&create_scenario_rows(&columns));
        }
    }
}

fn create_scenario_rows(columns: &[&[Record]]) -> Vec<Row> {
    let subjects = || columns.iter().map(|records| &records[0].case.subject);
    let mut rows = vec![
        create_row(
            &["Scenario", "Level"],
            subjects().map(|subject| &subject.name),
        ),
        create_row(
            &["Version", ""],
            subjects().map(|subject| read_version(subject).unwrap_or("?".into())),
        ),
        create_row(&["Mode", ""], subjects().map(|subject| subject.mode)),
    ];
    let mut scenarios: Vec<_> = columns
        .iter()
        .copied()
        .flatten()
        .map(|record| &record.case.scenario)
        .collect();
    scenarios.sort_by_key(|scenario| {
        let line = scenario.steps.last().map(|step| step.position.line);
        (
            scenario.get_level().unwrap_or(Level::Should),
            &scenario.file,
            line,
            &scenario.title,
        )
    });
    scenarios.dedup_by_key(|scenario| (&scenario.file, &scenario.title));
    for scenario in scenarios {
        let get_cell = |records: &&[Record]| {
            let record = records
                .iter()
                .find(|record| std::rc::Rc::ptr_eq(&record.case.scenario, scenario));
            record.map_or("", |record| record.outcome.get_label())
        };
        let level = scenario
            .get_level()
            .map(|level| level.to_string())
            .unwrap_or_default();
        rows.push(create_row(
            &[&scenario.title, &level],
            columns.iter().map(get_cell),
        ));
    }
    for level in [Level::Must, Level::Should] {
        let scores = columns.iter().map(|records| format_score(records, level));
        rows.push(create_row(&["Passed", &level.to_string()], scores));
    }
    rows
}

fn format_score(records: &[Record], level: Level) -> String {
    let is_counted = |record: &&Record| {
        record.outcome.is_verdict() && record.case.scenario.get_level() == Some(level)
    };
    let verdicts: Vec<&Outcome> = records
        .iter()
        .filter(is_counted)
        .map(|record| &record.outcome)
        .collect();
    let passed_count = verdicts
        .iter()
        .filter(|outcome| outcome.get_failure().is_none())
        .count();
    format!("{passed_count} of {}", verdicts.len())
}

/// Returns the first dotted number that the subject's `version` command prints.
fn read_version(subject: &Subject) -> Option<String> {
    let mut path = get_search_path();
    for directory in get_programs().iter().filter_map(|program| program.parent()) {
        path = format!("{}:{path}", directory.display());
    }
    let output = assert_cmd::Command::new("/bin/sh")
        .args(["-c", &format!("exec 2>&1; {}", subject.version.as_ref()?)])
        .env("PATH", path)
        .env("SUBJECT_DIR", &subject.directory)
        .timeout(VERSION_TIMEOUT)
        .output()
        .ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let numbers = text.split(|character: char| !character.is_ascii_digit() && character != '.');
    let mut numbers = numbers.map(|number| number.trim_matches('.'));
    numbers
        .find(|number| number.contains('.'))
        .map(String::from)
}

fn print_table(rows: &[Row]) {
    let get_width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..rows[0].len()).filter_map(get_width).collect();
    let separator: Row = widths.iter().map(|width| "-".repeat(*width)).collect();
    print_line("");
    for row in [&rows[0], &separator].into_iter().chain(&rows[1..]) {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("| {cell:width$} "));
        print_line(cells.collect::<String>() + "|");
    }
}
