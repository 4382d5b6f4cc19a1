//! The tags that the runner interprets, and `--tags`.

use anyhow::bail;
use cucumber::gherkin::tagexpr::TagOperation;

/// How serious a failure is. Ordered most serious first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// A failure can cause an outage, data loss, or a signal to the wrong process.
    Must,
    /// A failure is an inconvenience, or matters only with some callers.
    Should,
}

/// The tags that name where a requirement comes from, each with its name in reports.
pub const SOURCES: [(&str, &str); 7] = [
    ("daemon-7", "daemon(7)"),
    ("lsb", "LSB"),
    ("sd_notify-3", "sd_notify(3)"),
    ("systemd.service-5", "systemd.service(5)"),
    ("pid_namespaces-7", "pid_namespaces(7)"),
    ("logrotate-8", "logrotate(8)"),
    ("convention", "convention"),
];

/// Parses a Cucumber tag expression. The `@` may be omitted, and a comma means `or`.
pub fn parse_tag_expression(text: &str) -> Result<TagOperation, String> {
    let spaced = text
        .replace('(', " ( ")
        .replace(')', " ) ")
        .replace(',', " or ");
    let add_prefix = |word: &str| match word {
        "and" | "or" | "not" | "(" | ")" => word.to_owned(),
        tag => format!("@{}", tag.trim_start_matches('@')),
    };
    let words: Vec<String> = spaced.split_whitespace().map(add_prefix).collect();
    let expression = words.join(" ").parse();
    expression.map_err(|_| "expected a tag expression such as '@must and not @lsb'".into())
}

/// Fails if `expression` names a tag for which `is_known` is false.
pub fn validate_tags(
    expression: &TagOperation,
    is_known: &dyn Fn(&str) -> bool,
) -> anyhow::Result<()> {
    match expression {
        TagOperation::And(left, right) | TagOperation::Or(left, right) => {
            validate_tags(left, is_known)?;
            validate_tags(right, is_known)
        }
        TagOperation::Not(operand) => validate_tags(operand, is_known),
        TagOperation::Tag(tag) if is_known(tag) => Ok(()),
        TagOperation::Tag(tag) => bail!("--tags: no scenario is tagged @{tag}"),
    }
}

#[cfg(test)]
mod tests {
    use cucumber::tag::Ext;

    use super::*;

    #[test]
    fn expressions_are_evaluated_with_or_without_the_prefix() {
        for (text, expected) in [
            ("@must", true),
            ("should", false),
            ("should,must", true),
            ("@must and not @lsb", false),
            ("not (should or daemon-7)", true),
        ] {
            assert_eq!(
                parse_tag_expression(text).unwrap().eval(["must", "lsb"]),
                expected,
                "{text}"
            );
        }
        assert!(parse_tag_expression("must and").is_err());
    }
}
