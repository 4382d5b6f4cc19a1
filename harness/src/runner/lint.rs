//! Rejects feature files in which the Gherkin parser would silently discard steps or scenarios.
//!
//! The parser accepts any text under a header as its description, including a step or a header
//! with a misspelt keyword.

use std::path::Path;

use anyhow::{bail, ensure};
use cucumber::gherkin::Feature;
use strsim::damerau_levenshtein;

use super::execute::StepRegistry;

const STEP_KEYWORDS: &[&str] = &["given", "when", "then", "and", "but"];
/// The maximum edit distance between a step keyword and a misspelling of it.
const MAX_STEP_KEYWORD_DISTANCE: usize = 2;
const HEADER_KEYWORDS: &[&str] = &[
    "background",
    "example",
    "examples",
    "feature",
    "rule",
    "scenario",
    "scenario outline",
    "scenario template",
];

thread_local! {
    static STEP_REGISTRY: StepRegistry = StepRegistry::compile();
}

/// Validates `feature`, parsed from `source`, before its outlines are expanded. An error names
/// `file` and the line.
pub fn validate_feature(file: &Path, source: &str, feature: &Feature) -> anyhow::Result<()> {
    let file = file.display();
    let validate_description = |header_line: usize, description: &Option<String>| {
        let Some((text, kind)) = description.as_deref().and_then(find_misparsed_line) else {
            return Ok(());
        };
        let mut following_lines = source.lines().skip(header_line);
        let offset = following_lines.position(|line| line.trim() == text);
        let line = header_line + offset.map_or(0, |offset| offset + 1);
        bail!(
            "{file}:{line}: {text:?} looks like a {kind}, but is parsed as a description and would \
             be ignored; correct its keyword or the header above it, or reword it if it is prose"
        )
    };
    validate_description(feature.position.line, &feature.description)?;
    let mut backgrounds = Vec::from_iter(&feature.background);
    let mut scenarios = Vec::from_iter(&feature.scenarios);
    for rule in &feature.rules {
        validate_description(rule.position.line, &rule.description)?;
        backgrounds.extend(&rule.background);
        scenarios.extend(&rule.scenarios);
    }
    for background in backgrounds {
        validate_description(background.position.line, &background.description)?;
    }
    let line = feature.position.line;
    ensure!(
        !scenarios.is_empty(),
        "{file}:{line}: the feature has no scenarios"
    );
    for scenario in scenarios {
        let line = scenario.position.line;
        validate_description(line, &scenario.description)?;
        ensure!(
            !scenario.steps.is_empty(),
            "{file}:{line}: the scenario has no steps"
        );
        let is_outline = scenario.keyword.starts_with("Scenario ");
        ensure!(
            !is_outline || !scenario.examples.is_empty(),
            "{file}:{line}: the scenario outline has no `Examples:`"
        );
        for examples in &scenario.examples {
            let line = examples.position.line;
            validate_description(line, &examples.description)?;
            let row_count = examples.table.as_ref().map_or(0, |table| table.rows.len());
            ensure!(
                row_count > 1,
                "{file}:{line}: the examples need a header row and at least one row of values"
            );
        }
    }
    Ok(())
}

/// Returns the first line of `description` that is not prose, and the name of what it resembles.
fn find_misparsed_line(description: &str) -> Option<(&str, &'static str)> {
    let lines: Vec<&str> = description.lines().map(str::trim).collect();
    let last_sentence_end = lines.iter().rposition(|line| ends_sentence(line));
    for (index, &line) in lines.iter().enumerate() {
        if resembles_header(line) {
            return Some((line, "header"));
        }
        // Wrapped prose can start with "and" or "when", but its sentence ends on a later line.
        let is_in_sentence = last_sentence_end.is_some_and(|end_index| index <= end_index);
        if (!is_in_sentence && starts_with_step_keyword(line))
            || (!ends_sentence(line) && matches_step_definition(line))
        {
            return Some((line, "step"));
        }
    }
    None
}

fn ends_sentence(line: &str) -> bool {
    line.trim_end_matches(')').ends_with(['.', '?', '!'])
}

/// Returns true if the text before the first colon is a header keyword, with at most one edit for
/// every four characters.
fn resembles_header(line: &str) -> bool {
    let Some((prefix, _)) = line.split_once(':') else {
        return false;
    };
    let prefix = prefix.trim_end().to_lowercase();
    HEADER_KEYWORDS
        .iter()
        .any(|keyword| damerau_levenshtein(keyword, &prefix) <= keyword.len() / 4)
}

/// Returns the first word in lowercase, without a trailing colon or comma, and the remaining text.
fn split_first_word(line: &str) -> (String, &str) {
    let (word, remainder) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let word = word.trim_end_matches([':', ',']).to_lowercase();
    (word, remainder.trim_start())
}

fn starts_with_step_keyword(line: &str) -> bool {
    STEP_KEYWORDS.contains(&split_first_word(line).0.as_str())
}

/// Returns true if `line` is a defined step whose keyword is missing or misspelt. The edit distance
/// alone is not sufficient: "The" is one edit from "Then".
fn matches_step_definition(line: &str) -> bool {
    let (word, remainder) = split_first_word(line);
    let resembles_keyword = STEP_KEYWORDS
        .iter()
        .any(|keyword| damerau_levenshtein(keyword, &word) <= MAX_STEP_KEYWORD_DISTANCE);
    STEP_REGISTRY.with(|registry| {
        registry.is_defined(line) || (resembles_keyword && registry.is_defined(remainder))
    })
}

#[cfg(test)]
mod tests {
    use cucumber::gherkin::GherkinEnv;

    use super::*;

    /// `body` starts at line 2, and is followed by a valid scenario.
    fn validate_body(body: &str) -> anyhow::Result<()> {
        let source = format!("Feature: F\n{body}\nScenario: Valid\nThen `true` succeeds\n");
        let feature = Feature::parse(&source, GherkinEnv::default()).expect(body);
        validate_feature(Path::new("f"), &source, &feature)
    }

    #[test]
    fn discarded_steps_and_scenarios_are_rejected_with_their_line() {
        for (body, expected_line) in [
            ("Scenaro: first\nThen `false` succeeds", 2),
            ("scenario: first", 2),
            ("Senario Outlin: first", 2),
            ("Prose.\n\n# comment\nBackgroud:\nGiven a", 5),
            ("Test first\nGiven an undefined step", 3),
            ("Rule: R\nScenaro: first\nThen a", 3),
            ("Background:\ngiven a\nAnd b", 3),
            ("Rule: R\nBackground:\nGIVEN a\nAnd b", 4),
            ("Scenario: S\nthen `false` succeeds\nAnd a", 3),
            ("Scenario: S\nthen `false` succeeds\nProse.\nAnd a", 3),
            ("Scenario: S\nProse\nThe `false` succeeds\nAnd a", 4),
            ("Scenario: S\nGvien a running daemon\nAnd a", 3),
            ("Scenario: S\nThn wait until no process is left\nAnd a", 3),
            ("Scenario: S\n`false` succeeds\nAnd a", 3),
            ("Scenario: S", 2),
            ("Scenario Outline: S\nThen <a>", 2),
            ("Scenario Outline: S\nThen <a>\nExamples:\n| a |", 4),
        ] {
            let message = validate_body(body).expect_err(body).to_string();
            let expected_prefix = format!("f:{expected_line}: ");
            assert!(message.starts_with(&expected_prefix), "{body}: {message}");
        }
    }

    #[test]
    fn prose_is_accepted() {
        for body in [
            "The daemon reloads its configuration",
            "When it reloads, it keeps its pid.",
            "It reloads\nand keeps its pid, even\nwhen that fails.",
            "Note: any signal will do",
        ] {
            validate_body(body).expect(body);
        }
    }

    #[test]
    fn a_feature_without_scenarios_is_rejected() {
        let source = "Feature: F\n";
        let feature = Feature::parse(source, GherkinEnv::default()).unwrap();
        let error = validate_feature(Path::new("f"), source, &feature).unwrap_err();
        assert_eq!(error.to_string(), "f:1: the feature has no scenarios");
    }
}
