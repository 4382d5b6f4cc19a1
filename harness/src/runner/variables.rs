//! Finds references to undefined variables in the expected values of a step.

use cucumber::gherkin::Step;

/// Returns the name of the first `${NAME}` that remains in `step` after expansion. A command in
/// backticks is excluded, because the shell expands its variables.
pub fn find_unexpanded_variable(step: &Step) -> Option<&str> {
    let (before_command, after_command) = match step.value.split_once('`') {
        Some((before, remainder)) if !before.contains('"') => {
            let after = remainder.split_once("` ").map_or("", |(_, after)| after);
            (before, after)
        }
        _ => (step.value.as_str(), ""),
    };
    let docstring = step.docstring.as_deref().unwrap_or_default();
    [before_command, after_command, docstring]
        .into_iter()
        .flat_map(|text| text.split("${").skip(1))
        .filter_map(|reference| Some(reference.split_once('}')?.0))
        .find(|name| is_identifier(name))
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || character == '_')
}
