//! A command with placeholders. Forms that would run an item's text as code are refused.

use super::shell::ShellCommand;
use anyhow::{Context, Result, bail, ensure};

/// A value that is substituted into an argument.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placeholder {
    /// `{}`: the item.
    Path,
    /// `{/}`: its file name.
    Name,
    /// `{/.}`: its file name without the extension.
    Stem,
    /// `{.}`: the item without the extension.
    PathWithoutExtension,
    /// `{//}`: its directory.
    Parent,
    /// `{out}`: the directory for results.
    OutputDirectory,
}

const PLACEHOLDER_TOKENS: [(&str, Placeholder); 6] = [
    ("{}", Placeholder::Path),
    ("{/}", Placeholder::Name),
    ("{/.}", Placeholder::Stem),
    ("{.}", Placeholder::PathWithoutExtension),
    ("{//}", Placeholder::Parent),
    ("{out}", Placeholder::OutputDirectory),
];

/// A part of an argument.
#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    /// Text that is copied unchanged.
    Literal(String),
    /// A value of the run.
    Placeholder(Placeholder),
}

impl Segment {
    fn is_item(&self) -> bool {
        matches!(self, Self::Placeholder(placeholder) if *placeholder != Placeholder::OutputDirectory)
    }
}

/// One argument: the concatenation of its segments.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgumentTemplate(pub Vec<Segment>);

impl ArgumentTemplate {
    fn from_literal(text: &str) -> Self {
        Self(vec![Segment::Literal(text.to_owned())])
    }

    /// A token in a second pair of braces, such as `{{}}`, is the literal token.
    fn parse(mut text: &str) -> Self {
        let (mut segments, mut literal) = (Vec::new(), String::new());
        while let Some(character) = text.chars().next() {
            let strip_escaped_token = |(token, _): &(&'static str, _)| {
                Some((
                    *token,
                    text.strip_prefix('{')?
                        .strip_prefix(token)?
                        .strip_prefix('}')?,
                ))
            };
            if let Some((token, rest)) = PLACEHOLDER_TOKENS.iter().find_map(strip_escaped_token) {
                literal.push_str(token);
                text = rest;
            } else if let Some((token, placeholder)) = PLACEHOLDER_TOKENS
                .iter()
                .find(|(token, _)| text.starts_with(token))
            {
                segments.push(Segment::Literal(std::mem::take(&mut literal)));
                segments.push(Segment::Placeholder(*placeholder));
                text = &text[token.len()..];
            } else {
                literal.push(character);
                text = &text[character.len_utf8()..];
            }
        }
        segments.push(Segment::Literal(literal));
        segments.retain(|segment| *segment != Segment::Literal(String::new()));
        Self(segments)
    }

    fn has_placeholder(&self) -> bool {
        self.0
            .iter()
            .any(|segment| matches!(segment, Segment::Placeholder(_)))
    }

    /// Returns true if any segment is derived from the item.
    pub fn contains_item(&self) -> bool {
        self.0.iter().any(Segment::is_item)
    }

    /// Returns true if the first segment is derived from the item.
    pub fn starts_with_item(&self) -> bool {
        self.0.first().is_some_and(Segment::is_item)
    }

    /// Returns true if the argument is `--`.
    pub fn is_option_terminator(&self) -> bool {
        matches!(&self.0[..], [Segment::Literal(text)] if text == "--")
    }
}

/// Which placeholders a job has values for.
#[derive(Clone, Copy, PartialEq)]
pub enum ArgumentMode {
    /// One item and `{out}`.
    Item,
    /// Several items and `{out}`.
    Batch,
    /// Only `{out}`, as for a tick.
    OutputOnly,
    /// None, as for a worker, which reads its items from stdin.
    None,
}

impl ArgumentMode {
    fn has_items(self) -> bool {
        matches!(self, Self::Item | Self::Batch)
    }

    /// Refuses a batch script that reads only one item, since the others would count as done.
    fn check_script(self, script: &str) -> Result<()> {
        let reads_one_item = contains_any(
            script,
            &[
                "$1",
                "${1",
                "$POLL_ITEM",
                "${POLL_ITEM}",
                "$POLL_NAME",
                "${POLL_NAME",
            ],
        );
        ensure!(
            self != Self::Batch || reads_all_parameters(script) || !reads_one_item,
            r#"with batch, "$1" is only the first item and POLL_ITEM is unset; write: for item in "$@"; do ...; done"#
        );
        Ok(())
    }
}

/// Returns true if `script` has `$@`, `$*`, a `shift` command, or a `for` loop without `in`.
fn reads_all_parameters(script: &str) -> bool {
    const KEYWORDS: [&str; 7] = ["do", "then", "else", "if", "while", "until", "{"];
    let iterates = |command: &str| {
        let words = command.split_whitespace();
        let words: Vec<_> = words.skip_while(|word| KEYWORDS.contains(word)).collect();
        matches!(words[..], ["shift", ..] | ["for", _] | ["for", _, "do", ..])
    };
    contains_any(script, &["$@", "${@", "$*", "${*"])
        || script.split([';', '&', '|', '(', ')', '\n']).any(iterates)
}

fn contains_any(text: &str, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| text.contains(pattern))
}

/// A program and the templates of its arguments.
#[derive(Clone, Debug, PartialEq)]
pub struct CommandTemplate {
    /// A path, or a name to look up in `PATH`.
    pub program: String,
    /// The arguments after the program.
    pub arguments: Vec<ArgumentTemplate>,
    /// Whether the program is a shell with a script. An item is then a positional parameter, which
    /// the shell never reads as an option.
    pub is_script: bool,
}

impl CommandTemplate {
    /// Validates the `--shell` script, and runs it under a strict shell.
    pub fn from_script(script: &str, mode: ArgumentMode) -> Result<Self> {
        ensure!(
            !script.trim().is_empty(),
            "the shell script is empty; write a command"
        );
        let reads_item = contains_any(script, &["$1", "${1", "$@", "${@", "POLL_"]);
        let has_item_token =
            mode.has_items() && !reads_item && ArgumentTemplate::parse(script).contains_item();
        let has_output_token =
            script.replace("${out}", "").contains("{out}") && !script.contains("POLL_OUT");
        ensure!(
            !has_item_token && !has_output_token,
            r#"a shell script has no placeholders; write "$1" for the item and "$POLL_OUT" for {{out}}"#
        );
        mode.check_script(script)?;
        let shell = ShellCommand::select_strict(script).context("shell")?;
        Ok(Self::from_shell(shell, script, mode))
    }

    /// Runs `script` under `shell` without validation, with the items as positional parameters.
    pub(super) fn from_shell(shell: ShellCommand, script: &str, mode: ArgumentMode) -> Self {
        let literals = shell
            .arguments
            .iter()
            .map(String::as_str)
            .chain([script, "sh"]);
        let mut arguments: Vec<_> = literals.map(ArgumentTemplate::from_literal).collect();
        if mode.has_items() {
            arguments.push(ArgumentTemplate::parse("{}"));
        }
        Self {
            program: shell.program,
            arguments,
            is_script: true,
        }
    }

    /// Runs `script` as cron does: `SHELL -c SCRIPT`.
    pub(super) fn from_crontab(shell: &str, script: &str) -> Self {
        Self {
            program: shell.to_owned(),
            arguments: ["-c", script].map(ArgumentTemplate::from_literal).into(),
            is_script: true,
        }
    }

    /// Validates a program and its arguments. If `mode` has items and no argument contains one,
    /// the item is appended.
    pub fn from_arguments(command_line: &[String], mode: ArgumentMode) -> Result<Self> {
        let program = command_line.first().context(
            "there is nothing to run; add -- COMMAND or --shell SCRIPT (in a config: run or shell)",
        )?;
        let mut texts: Vec<&str> = command_line.iter().map(String::as_str).collect();
        let mut templates: Vec<_> = texts
            .iter()
            .map(|text| ArgumentTemplate::parse(text))
            .collect();
        if mode.has_items() && !templates.iter().any(ArgumentTemplate::contains_item) {
            texts.push("{}");
            templates.push(ArgumentTemplate::parse("{}"));
        }
        ensure!(!program.is_empty(), "the command is empty; name a program");
        ensure!(
            !templates[0].has_placeholder(),
            "the program's name cannot be a placeholder; put a program before it"
        );
        check_inline_scripts(&texts, &templates, mode)?;
        match mode {
            ArgumentMode::OutputOnly if templates.iter().any(ArgumentTemplate::contains_item) => {
                bail!(
                    "a job with no source has no item for {{}}; add --dir, or write {{{{}}}} for plain braces"
                )
            }
            ArgumentMode::None if templates.iter().any(ArgumentTemplate::has_placeholder) => {
                bail!("a worker reads its items from stdin; remove the placeholders")
            }
            _ => Ok(Self {
                program: program.clone(),
                arguments: templates.split_off(1),
                is_script: false,
            }),
        }
    }
}

/// Refuses a placeholder in the inline script of any interpreter on the command line, and a shell
/// script that would receive the item as `$0`. `templates` are the parsed `texts`.
fn check_inline_scripts(
    texts: &[&str],
    templates: &[ArgumentTemplate],
    mode: ArgumentMode,
) -> Result<()> {
    for (index, program) in texts.iter().enumerate() {
        let Some((language, offset)) = find_script_argument(program, &texts[index + 1..]) else {
            continue;
        };
        let script_index = index + 1 + offset;
        let safe_form = language.get_safe_form();
        ensure!(
            !templates[script_index].has_placeholder(),
            "a placeholder in the script of {program} would run an item's text as code; write {safe_form}, or {{{{}}}} for plain braces"
        );
        if language != Language::Shell {
            continue;
        }
        let script = texts[script_index];
        let is_item_dollar_zero =
            matches!(&templates[script_index + 1..], [only] if only.contains_item());
        let needs_parameters = mode == ArgumentMode::Batch || contains_any(script, &["$1", "$@"]);
        ensure!(
            !(is_item_dollar_zero && needs_parameters),
            "the first argument after a shell's script is $0, not $1; write {safe_form}"
        );
        mode.check_script(script)?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Language {
    Shell,
    Python,
    Perl,
    Ruby,
    Node,
    Psql,
}

impl Language {
    fn from_program(program: &str) -> Option<Self> {
        let name = program
            .rsplit('/')
            .next()?
            .trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        Some(match name {
            "sh" | "bash" | "dash" | "ash" | "zsh" | "ksh" | "mksh" | "csh" | "tcsh" | "fish"
            | "su" | "runuser" | "flock" => Self::Shell,
            "python" | "pypy" => Self::Python,
            "perl" => Self::Perl,
            "ruby" => Self::Ruby,
            "node" | "nodejs" => Self::Node,
            "psql" => Self::Psql,
            _ => return None,
        })
    }

    /// Returns the short and long options that introduce a script.
    fn get_script_options(self) -> (&'static [char], &'static [&'static str]) {
        match self {
            Self::Shell | Self::Psql => (&['c'], &["--command"]),
            Self::Python => (&['c'], &[]),
            Self::Perl => (&['e', 'E'], &[]),
            Self::Ruby => (&['e'], &[]),
            Self::Node => (&['e', 'p'], &["--eval", "--print"]),
        }
    }

    fn get_safe_form(self) -> &'static str {
        match self {
            Self::Shell => r#"--shell 'COMMAND "$1"'"#,
            Self::Python => "python3 -c '... sys.argv[1] ...' {}",
            Self::Perl => "perl -e '... $ARGV[0] ...' {}",
            Self::Ruby => "ruby -e '... ARGV[0] ...' {}",
            Self::Node => "node -e '... process.argv[1] ...' {}",
            Self::Psql => "psql -v item={} -f FILE with :'item' in the file",
        }
    }
}

/// Returns the index in `arguments` of the inline script, if `program` is an interpreter with one.
/// Of several (`perl -e A -e B`), one with a placeholder takes precedence.
fn find_script_argument(program: &str, arguments: &[&str]) -> Option<(Language, usize)> {
    let language = Language::from_program(program)?;
    let (short, long) = language.get_script_options();
    let mut scripts = Vec::new();
    for (index, argument) in arguments.iter().enumerate() {
        let is_script_file = [".sh", ".py", ".pl", ".rb", ".js"]
            .iter()
            .any(|end| argument.ends_with(end));
        if is_script_file && !scripts.contains(&index) && language != Language::Psql {
            break;
        }
        let letters = argument.strip_prefix('-').unwrap_or_default();
        let cluster = letters
            .split(|c: char| !c.is_ascii_alphanumeric())
            .next()
            .unwrap_or_default();
        if cluster.contains(short) || long.iter().any(|option| argument.starts_with(option)) {
            let is_attached = cluster != letters && !long.contains(argument);
            let is_option = |text: &str| {
                language == Language::Shell && text.starts_with(['-', '+']) || text == "pipefail"
            };
            scripts.extend(if is_attached {
                Some(index)
            } else {
                (index + 1..arguments.len()).find(|&i| !is_option(arguments[i]))
            });
        }
    }
    let unsafe_first = scripts
        .iter()
        .find(|&&index| ArgumentTemplate::parse(arguments[index]).has_placeholder());
    unsafe_first
        .or(scripts.first())
        .map(|&index| (language, index))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_accepted(line: &str) -> bool {
        CommandTemplate::from_arguments(&shlex::split(line).unwrap(), ArgumentMode::Item).is_ok()
    }

    #[test]
    fn an_item_is_never_part_of_a_script() {
        for line in [
            "sh -c 'gzip {}'",
            "sh -c",
            "/bin/bash -euo pipefail -c 'gzip {/}'",
            "bash -c -x 'gzip {}'",
            "env A=b timeout 5 zsh -lc 'cat {}'",
            "python3.11 -c 'open(\"{}\")'",
            "python3 '-copen(\"{}\")'",
            "perl -e 1 -ne 'print {}'",
            "ruby -e 'puts \"{}\"'",
            "node --eval='f(\"{}\")'",
            "psql db -c \"copy t from '{}'\"",
            "sh -c 'gzip \"$1\"'",
            "sh -c 'gzip \"$@\"'",
            "{} --help",
        ] {
            assert!(!is_accepted(line), "{line}");
        }
    }

    #[test]
    fn an_item_may_follow_a_script() {
        for line in [
            "sh -c 'gzip \"$1\"' sh {}",
            "python3 -c 'print({{}})' {}",
            "python3 convert.py -c {}",
            "gzip -c {}",
            "psql -v item={} -f load.sql",
            "awk '{print $1}'",
        ] {
            assert!(is_accepted(line), "{line}");
        }
    }

    #[test]
    fn a_batch_script_that_reads_the_first_item_must_read_all() {
        for (script, expected) in [
            ("echo $#; echo $1", false),
            ("for size in 1 2; do echo $1; done", false),
            ("echo waiting for $1", false),
            ("./timeshift $1; echo night shift", false),
            ("echo ${POLL_NAME}", false),
            ("echo $1 $*", true),
            ("echo $1; for item; do echo $item; done", true),
            ("echo $1\nfor item do echo $item; done", true),
            ("while [ $# != 0 ]; do echo $1 && shift; done", true),
        ] {
            let result = ArgumentMode::Batch.check_script(script);
            assert_eq!(result.is_ok(), expected, "{script}");
        }
    }

    #[test]
    fn a_shell_script_with_braces_must_use_the_item() {
        assert!(CommandTemplate::from_script("gzip {}", ArgumentMode::Item).is_err());
        assert!(
            CommandTemplate::from_script(r#"find "$1" -exec gzip {} +"#, ArgumentMode::Item)
                .is_ok()
        );
        assert!(
            CommandTemplate::from_script("find . -exec gzip {} +", ArgumentMode::OutputOnly)
                .is_ok()
        );
    }
}
