//! The syntax of one crontab line, as crontab(5) of Debian's cron and of cronie defines it.

use super::CrontabFormat;
use crate::config::cron::check_separators;
use anyhow::{Context, Result, bail, ensure};

const BLANKS: [char; 2] = [' ', '\t'];

/// One line of a crontab.
#[derive(Debug, PartialEq)]
pub enum Line<'a> {
    Blank,
    /// The text after `#`.
    Comment(&'a str),
    Variable {
        name: &'a str,
        value: &'a str,
    },
    Entry(Entry<'a>),
}

/// A line that schedules a command.
#[derive(Debug, PartialEq)]
pub struct Entry<'a> {
    /// Five time fields, or one nickname.
    pub schedule_fields: Vec<&'a str>,
    /// The user column of a system crontab.
    pub user: Option<&'a str>,
    /// Whether `-n` precedes the command, which limits mail to failed runs.
    pub mails_only_failures: bool,
    /// The text before the first unescaped `%`, with escapes removed.
    pub command: String,
    /// The text after it, with each further `%` as a newline.
    pub stdin: Option<String>,
}

/// Parses `text`, which has no line terminator. Time fields are split but not validated.
pub fn parse_line(text: &str, format: CrontabFormat) -> Result<Line<'_>> {
    let text = text.trim_start_matches(BLANKS);
    match text.chars().next() {
        None => Ok(Line::Blank),
        Some('#') => Ok(Line::Comment(&text[1..])),
        Some('0'..='9' | '*' | '@' | '~' | '-') if !split_word(text).0.contains('=') => {
            // In cronie a leading `-` only suppresses the syslog message.
            parse_entry(text.strip_prefix('-').unwrap_or(text), format).map(Line::Entry)
        }
        Some(_) => parse_variable(text),
    }
}

/// Returns the first word of `text`, and the rest without leading blanks.
fn split_word(text: &str) -> (&str, &str) {
    let text = text.trim_start_matches(BLANKS);
    let (word, rest) = text.split_once(BLANKS).unwrap_or((text, ""));
    (word, rest.trim_start_matches(BLANKS))
}

/// Returns the text between matching quotes at both ends of `text`.
fn strip_quotes(text: &str) -> Option<&str> {
    ['"', '\'']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

fn parse_variable(text: &str) -> Result<Line<'_>> {
    let (name, value) = text.split_once('=').unwrap_or_default();
    let (name, value) = (name.trim_matches(BLANKS), value.trim_matches(BLANKS));
    let name = match strip_quotes(name) {
        Some(name) if !name.is_empty() => name,
        None if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic()) => name,
        _ if name.starts_with("export ") => bail!("a crontab has no 'export'; write NAME=VALUE"),
        _ => bail!(
            "expected five time fields and a command, NAME=VALUE, or a comment that starts with #"
        ),
    };
    let value = match strip_quotes(value) {
        Some(value) => value,
        None if value.starts_with(['"', '\'']) => {
            bail!(
                "the value of {name} starts with a quote but does not end with it; a comment needs its own line"
            )
        }
        None => value,
    };
    Ok(Line::Variable { name, value })
}

fn parse_entry(mut text: &str, format: CrontabFormat) -> Result<Entry<'_>> {
    let field_count = if text.starts_with('@') { 1 } else { 5 };
    let mut take_word = || {
        let word;
        (word, text) = split_word(text);
        (!word.is_empty()).then_some(word)
    };
    let schedule_fields: Vec<_> = (0..field_count)
        .map(|_| take_word())
        .collect::<Option<_>>()
        .context("expected five time fields (minute, hour, day of month, month, day of week) and a command")?;
    check_separators(&schedule_fields).map_err(anyhow::Error::msg)?;
    let user = match format {
        CrontabFormat::User => None,
        CrontabFormat::System => take_word(),
    };
    let mails_only_failures = split_word(text).0 == "-n";
    if mails_only_failures {
        text = split_word(text).1;
    }
    let (command, stdin) = split_command(text);
    let preceding = match format {
        CrontabFormat::User => "the schedule",
        CrontabFormat::System => "the schedule and the user",
    };
    ensure!(
        !command.trim().is_empty(),
        "expected a command after {preceding}"
    );
    ensure!(
        !user.unwrap_or(&command).starts_with('*'),
        "there are more than five time fields; a crontab has no seconds or year"
    );
    Ok(Entry {
        schedule_fields,
        user,
        mails_only_failures,
        command,
        stdin,
    })
}

/// Splits `text` into the command and its standard input. As in Debian's cron, `\\` is one
/// backslash in the command, and is not an escape in the input.
fn split_command(text: &str) -> (String, Option<String>) {
    let mut characters = text.chars().peekable();
    let mut command = String::new();
    while let Some(character) = characters.next() {
        match character {
            '%' => break,
            '\\' => command.push(
                characters
                    .next_if(|next| matches!(next, '%' | '\\'))
                    .unwrap_or('\\'),
            ),
            _ => command.push(character),
        }
    }
    let mut stdin = String::new();
    while let Some(character) = characters.next() {
        match character {
            '%' => stdin.push('\n'),
            '\\' if characters.next_if_eq(&'%').is_some() => stdin.push('%'),
            _ => stdin.push(character),
        }
    }
    if stdin.is_empty() {
        return (command, None);
    }
    if !stdin.ends_with('\n') {
        stdin.push('\n');
    }
    (command, Some(stdin))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_keep_inner_and_quoted_blanks() {
        for (text, name, value) in [
            ("A=b", "A", "b"),
            ("\t A \t= \tb  c \t", "A", "b  c"),
            ("A=\" b \" ", "A", " b "),
            ("A='b\" c'", "A", "b\" c"),
            ("A=b # c", "A", "b # c"),
            ("A=$HOME/%b=c", "A", "$HOME/%b=c"),
            ("A=", "A", ""),
            ("A=\"\"", "A", ""),
            ("'A B'=c", "A B", "c"),
            ("2FA=on", "2FA", "on"),
        ] {
            assert_eq!(
                parse_line(text, CrontabFormat::User).unwrap(),
                Line::Variable { name, value },
                "{text}"
            );
        }
    }

    #[test]
    fn percent_signs_separate_the_command_from_its_input() {
        for (text, command, stdin) in [
            (r"date +\%F", "date +%F", None),
            (r"a\\b\c\", r"a\b\c\", None),
            ("a%", "a", None),
            ("a%%", "a", Some("\n")),
            ("a %b%%c", "a ", Some("b\n\nc\n")),
            ("a%b%", "a", Some("b\n")),
            (r"a\\%b\%c\d\\%e\", r"a\", Some("b%c\\d\\%e\\\n")),
        ] {
            assert_eq!(
                split_command(text),
                (command.into(), stdin.map(String::from)),
                "{text}"
            );
        }
    }

    #[test]
    fn an_entry_has_a_schedule_a_user_and_a_command() {
        let expected = Entry {
            schedule_fields: vec!["*/5", "1", "*", "*", "mon"],
            user: Some("www-data"),
            mails_only_failures: true,
            command: "A=b  run # c".into(),
            stdin: None,
        };
        let text = " -*/5\t1  * * mon\twww-data -n A=b  run # c";
        assert_eq!(
            parse_line(text, CrontabFormat::System).unwrap(),
            Line::Entry(expected)
        );
    }
}
