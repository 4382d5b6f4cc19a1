//! Checks on JSON. An expected object names only the fields that matter.

use cucumber::gherkin::Step;
use cucumber::then;
use serde_json::Value;

use super::get_docstring;
use crate::check::{ensure, fail};
use crate::world::World;

fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| fail("JSON", format!("{error} in {text:?}")))
}

/// Objects may have more fields than `expected`; arrays match element by element.
pub fn includes_json(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            expected.iter().all(|(key, expected)| {
                actual
                    .get(key)
                    .is_some_and(|actual| includes_json(actual, expected))
            })
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual
                    .iter()
                    .zip(expected)
                    .all(|(a, w)| includes_json(a, w))
        }
        _ => actual == expected,
    }
}

/// Returns the text that a step names: a file, a fresh run of a command, or the last stdout.
fn read_json_source(world: &mut World, source: &str) -> String {
    if let Some(path) = source.strip_prefix(" in ") {
        world.read_file(path.trim_matches('"'))
    } else if let Some(line) = source.strip_prefix(" from ") {
        let finished = world.run_command(line.trim_matches('`'));
        ensure(
            finished.was_executed(),
            "a command that can be run",
            finished,
        );
        finished.get_stdout()
    } else {
        world.get_last_command().get_stdout()
    }
}

fn parse_expected(inline: &str, step: &Step) -> Value {
    parse_json(if inline == ":" {
        get_docstring(step)
    } else {
        inline
    })
}

#[then(regex = r#"^the JSON( in "[^"]+"| from `.*`|) at "([^"]+)" is( .+|:)$"#)]
fn assert_json_field(world: &mut World, source: String, path: String, value: String, step: &Step) {
    let (actual, expected) = (
        parse_json(&read_json_source(world, &source)),
        parse_expected(&value, step),
    );
    let found = actual.pointer(&format!("/{}", path.replace('.', "/")));
    let is_match = found.is_some_and(|found| includes_json(found, &expected));
    ensure(is_match, format!("{path} to be {expected}"), &actual);
}

#[then(regex = r#"^the JSON( in "[^"]+"| from `.*`|) includes( .+|:)$"#)]
fn assert_json_document(world: &mut World, source: String, value: String, step: &Step) {
    let (actual, expected) = (
        parse_json(&read_json_source(world, &source)),
        parse_expected(&value, step),
    );
    ensure(
        includes_json(&actual, &expected),
        format!("JSON that includes {expected}"),
        &actual,
    );
}

/// The entries are the elements of an array, or the lines of a JSON Lines file.
#[then(regex = r#"^the JSON( in "[^"]+"| from `.*`|) has (an|no|\d+) entr(?:y|ies) with( .+|:)$"#)]
fn assert_json_entries(
    world: &mut World,
    source: String,
    quantifier: String,
    value: String,
    step: &Step,
) {
    let (text, expected) = (
        read_json_source(world, &source),
        parse_expected(&value, step),
    );
    let entries = match serde_json::from_str(&text) {
        Ok(Value::Array(entries)) => entries,
        _ => text.lines().map(parse_json).collect(),
    };
    let found = entries
        .iter()
        .filter(|entry| includes_json(entry, &expected))
        .count();
    let is_match = match quantifier.as_str() {
        "an" => found > 0,
        "no" => found == 0,
        number => number.parse() == Ok(found),
    };
    ensure(
        is_match,
        format!("{quantifier} entry(s) with {expected}"),
        format!("{found} in {text:.4000}"),
    );
}
