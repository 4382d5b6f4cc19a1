//! The JSON and JUnit reports.

use std::fs;
use std::path::Path;

use anyhow::Context;
use junit_report::{Report, TestCase, TestSuite};
use serde_json::{Value, json};

use super::options::Options;
use super::outcome::{Outcome, Record};
use super::report::format_details;
use crate::subject::Mode;

/// Writes the reports that `--json` and `--junit` ask for.
pub fn write_reports(records: &[Record], options: &Options) -> anyhow::Result<()> {
    if let Some(path) = &options.json {
        let entries: Value = records.iter().map(create_json_entry).collect();
        write_file(path, format!("{entries:#}\n").as_bytes())?;
    }
    if let Some(path) = &options.junit {
        let mut xml = Vec::new();
        create_junit_report(records).write_xml(&mut xml)?;
        write_file(path, &xml)?;
    }
    Ok(())
}

fn write_file(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(path, content))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn create_json_entry(record: &Record) -> Value {
    let (subject, scenario) = (&record.case.subject, &record.case.scenario);
    let mut entry = json!({
        "subject": subject.name,
        "mode": subject.mode.to_string(),
        "feature": scenario.feature,
        "scenario": scenario.title,
        "level": scenario.get_level().map(|level| level.to_string()),
        "source": scenario.get_source(),
        "result": json!(record.outcome)["result"],
        "seconds": record.duration.as_secs_f64(),
    });
    if let Some(details) = format_details(record) {
        entry["detail"] = details.into();
    }
    entry
}

fn create_junit_report(records: &[Record]) -> Report {
    let get_suite_name = |Record { case, .. }: &Record| match case.subject.mode {
        Mode::Forking => format!("{}::{}", case.subject.name, case.scenario.feature),
        mode => format!("{} ({mode})::{}", case.subject.name, case.scenario.feature),
    };
    let mut report = Report::new();
    for feature in records.chunk_by(|left, right| get_suite_name(left) == get_suite_name(right)) {
        let mut suite = TestSuite::new(&get_suite_name(&feature[0]));
        suite.add_testcases(feature.iter().map(create_junit_case));
        report.add_testsuite(suite);
    }
    report
}

fn create_junit_case(record: &Record) -> TestCase {
    let (title, label) = (&record.case.scenario.title, record.outcome.get_label());
    let duration = record.duration.try_into().unwrap_or_default();
    // XML cannot carry most control characters, even escaped.
    let is_forbidden = |character: char| character.is_control() && character != '\n';
    let details = format_details(record)
        .unwrap_or_default()
        .replace(is_forbidden, "?");
    match record.outcome {
        Outcome::Passed => TestCase::success(title, duration),
        Outcome::Failed(_) | Outcome::UnexpectedPass(_) => {
            TestCase::failure(title, duration, "failure", &details)
        }
        Outcome::Error(_) => TestCase::error(title, duration, "error", &details),
        Outcome::ExpectedFailure(..) | Outcome::Skipped(_) | Outcome::NotApplicable(_) => {
            TestCase::skipped_with_cause(title, label, &details)
        }
    }
}
