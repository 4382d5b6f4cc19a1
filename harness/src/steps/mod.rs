//! Step definitions by topic. `docs/steps.md` lists them.

mod commands;
pub mod daemon;
mod files;
pub mod json;
mod processes;
mod terminal;

use std::convert::Infallible;
use std::str::FromStr;

use cucumber::gherkin::Step;
use predicates::prelude::*;

use crate::check::{abort_without_verdict, ensure};

/// Returns the block of text under `step`. It ends with a newline.
pub fn get_docstring(step: &Step) -> &str {
    step.docstring
        .as_deref()
        .expect("this step needs a block of text under it")
}

/// Quoted text in a step, in which `\n` is a line break.
pub struct Text(pub String);

impl FromStr for Text {
    type Err = Infallible;

    fn from_str(quoted: &str) -> Result<Self, Infallible> {
        Ok(Self(quoted.replace("\\n", "\n")))
    }
}

/// An assertion about text: the grammar shared by the steps on output, files and the terminal.
pub enum TextAssertion {
    /// `contains "TEXT"`.
    Contains(String),
    /// `does not contain "TEXT"`.
    Lacks(String),
    /// `contains "TEXT" N times`.
    Occurs(String, usize),
    /// `matches "REGEX"`, in multi-line mode.
    Matches(String),
    /// `is "TEXT"`, ignoring trailing line breaks.
    Is(String),
    /// `has N lines`.
    Lines(usize),
}

impl TextAssertion {
    /// Parses `words`, the end of `step`. Anything outside the grammar is an undefined step.
    pub fn parse(words: &str, step: &Step) -> Self {
        let get_block = || get_docstring(step).trim_end_matches('\n').to_owned();
        let reject_step = || -> ! {
            abort_without_verdict(format!(
                "undefined step: `{words}` is not an assertion about text"
            ))
        };
        let count = |number: Option<&str>| number.and_then(|n| n.trim().parse().ok());
        let Some(((operator, raw), after)) = words
            .rsplit_once('"')
            .and_then(|(rest, after)| Some((rest.split_once(" \"")?, after)))
        else {
            return match words {
                "contains:" => Self::Contains(get_block()),
                "is:" => Self::Is(get_block()),
                "is empty" => Self::Is(String::new()),
                "is one line" => Self::Lines(1),
                _ => {
                    let number = words
                        .strip_prefix("has ")
                        .and_then(|w| w.strip_suffix(" lines"));
                    Self::Lines(count(number).unwrap_or_else(|| reject_step()))
                }
            };
        };
        let Ok(Text(text)) = raw.parse();
        match (operator, after) {
            ("contains", "") => Self::Contains(text),
            ("contains", " once") => Self::Occurs(text, 1),
            ("contains", _) => Self::Occurs(
                text,
                count(after.strip_suffix(" times")).unwrap_or_else(|| reject_step()),
            ),
            ("does not contain", "") => Self::Lacks(text),
            ("matches", "") => Self::Matches(raw.into()),
            ("is", "") => Self::Is(text),
            _ => reject_step(),
        }
    }

    /// Fails the step unless the assertion is true of `text`, which the message calls `name`.
    pub fn assert_matches(&self, name: &str, text: &str) {
        use predicate::str::{contains, is_match};
        let (is_satisfied, description) = match self {
            Self::Contains(part) => (contains(part).eval(text), format!("contain {part:?}")),
            Self::Lacks(part) => (contains(part).not().eval(text), format!("lack {part:?}")),
            Self::Occurs(part, times) => (
                contains(part).count(*times).eval(text),
                format!("contain {part:?} {times} time(s)"),
            ),
            Self::Matches(pattern) => {
                let regex = is_match(format!("(?m){pattern}")).expect("a valid pattern");
                (regex.eval(text), format!("match /{pattern}/"))
            }
            Self::Is(whole) => (
                text.trim_end_matches('\n') == whole.trim_end_matches('\n'),
                format!("be {whole:?}"),
            ),
            Self::Lines(count) => (
                text.lines().count() == *count,
                format!("have {count} line(s)"),
            ),
        };
        let excerpt = format!("{text:.4000}")
            .trim_end()
            .replace('\n', "\n          ");
        ensure(
            is_satisfied,
            format!("{name} to {description}"),
            if text.is_empty() { "nothing" } else { &excerpt },
        );
    }
}
