//! Parses an env-file. Nothing in it is expanded, and no error quotes a value.

use super::environment::{Variable, is_variable_name};
use super::text_file::{format_location, read_text_file};
use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

/// Returns the variables in the file `path`, in order.
pub fn read_env_file(path: &Path) -> Result<Vec<Variable>> {
    let content = read_text_file(path, "the env-file", "check its path and mode")?;
    parse_env_file(path, &content)
}

fn parse_env_file(path: &Path, content: &[u8]) -> Result<Vec<Variable>> {
    let mut variables = Vec::new();
    let mut lines = content.split(|&byte| byte == b'\n').zip(1..);
    while let Some((line, line_number)) = lines.next() {
        let line = line.trim_ascii_start();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        let variable = parse_variable(line, &mut lines.by_ref().map(|(line, _)| line));
        variables.push(variable.with_context(|| format_location(path, line_number))?);
    }
    Ok(variables)
}

/// Parses `[export] NAME=VALUE`. A quoted value may continue in `next_lines`.
fn parse_variable<'a>(
    line: &'a [u8],
    next_lines: &mut impl Iterator<Item = &'a [u8]>,
) -> Result<Variable> {
    const EXPECTED: &str = "expected NAME=VALUE, with a name of letters, digits and underscores";
    let equals_index = line
        .iter()
        .position(|&byte| byte == b'=')
        .context(EXPECTED)?;
    let (name, text) = (line[..equals_index].trim_ascii(), &line[equals_index + 1..]);
    let name = match name.strip_prefix(b"export") {
        Some([b' ' | b'\t', rest @ ..]) => rest.trim_ascii(),
        _ => name,
    };
    ensure!(is_variable_name(name), EXPECTED);
    let value = match text.trim_ascii_start() {
        [quote @ (b'"' | b'\''), rest @ ..] => parse_quoted_value(*quote, rest, next_lines)?,
        _ => strip_comment(text).trim_ascii().to_vec(),
    };
    Ok((OsString::from_vec(name.to_vec()), OsString::from_vec(value)))
}

/// Returns `text` up to the first `#` that follows a blank.
fn strip_comment(text: &[u8]) -> &[u8] {
    let comment_index = text
        .windows(2)
        .position(|pair| matches!(pair, [b' ' | b'\t', b'#']));
    &text[..comment_index.unwrap_or(text.len())]
}

/// Reads a value from after its opening `quote`. As in the shell, a backslash escapes only
/// `"`, `\`, `$` and `` ` ``, and only within double quotes.
fn parse_quoted_value<'a>(
    quote: u8,
    mut text: &'a [u8],
    next_lines: &mut impl Iterator<Item = &'a [u8]>,
) -> Result<Vec<u8>> {
    let mut value = Vec::new();
    loop {
        let byte;
        (byte, text) = match text {
            [b'\\', escaped @ (b'"' | b'\\' | b'$' | b'`'), rest @ ..] if quote == b'"' => {
                (*escaped, rest)
            }
            [last, rest @ ..] if *last == quote => {
                ensure!(
                    strip_comment(rest).trim_ascii().is_empty(),
                    "text follows the closing quote; put the whole value in one pair of quotes"
                );
                return Ok(value);
            }
            [next, rest @ ..] => (*next, rest),
            [] => match next_lines.next() {
                Some(line) => (b'\n', line),
                None => bail!("the value has no closing quote; add one"),
            },
        };
        value.push(byte);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_literally() {
        for (text, expected) in [
            ("A=b", "b"),
            ("  export\tA = b c  \n", "b c"),
            ("# comment\n\nA=", ""),
            ("A= # comment", ""),
            ("A=b=c#d # comment", "b=c#d"),
            ("A=#b", "#b"),
            ("A=pa$$word$HOME", "pa$$word$HOME"),
            ("A=it's", "it's"),
            (r"A=' b\' # comment", r" b\"),
            (r#"A="b \"c\" \\ \$d \n # e""#, r#"b "c" \ $d \n # e"#),
            ("A=\"b\n\n# c\"\n", "b\n\n# c"),
        ] {
            let variables = parse_env_file(Path::new("f"), text.as_bytes()).unwrap();
            assert_eq!(variables, [("A".into(), expected.into())], "{text}");
        }
    }

    #[test]
    fn an_error_names_the_line_and_omits_the_value() {
        for (line, expected) in [
            ("secret", "NAME=VALUE"),
            ("A: secret=", "NAME=VALUE"),
            ("=secret", "NAME=VALUE"),
            ("A='secret", "no closing quote"),
            ("A='a'secret", "follows the closing quote"),
        ] {
            let text = format!("B='x\ny'\n{line}\n");
            let error = parse_env_file(Path::new("f"), text.as_bytes()).unwrap_err();
            let message = format!("{error:#}");
            assert!(
                message.starts_with("f line 3: ") && message.contains(expected),
                "{message}"
            );
            assert!(!message.contains("secret"), "{message}");
        }
    }
}
