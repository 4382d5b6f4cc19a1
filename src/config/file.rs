//! Reads `poll.toml`, with errors that name the line.

use super::http::Http;
use super::spec::JobSpec;
use super::suggestion::find_close_match;
use super::text_file::{format_location, read_text_file};
use super::validation::check_conflicts;
use super::{Settings, StartSettings};
use crate::util::text::escape_for_display;
use anyhow::{Result, anyhow};
use serde::Deserialize;
use std::path::{Path, PathBuf};
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, Error as TomlError};

const TABLE_NAMES: [&str; 3] = ["state", "defaults", "job"];

/// The tables, parsed to report their errors. Jobs are then built from the unparsed tables.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Tables {
    state: StateTable,
    defaults: JobSpec,
    job: Vec<JobSpec>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StateTable {
    root: Option<PathBuf>,
}

/// The parsed config, apart from `[state]`.
#[derive(Default)]
pub struct FileContent {
    pub settings: Settings,
    pub start: StartSettings,
    pub http: Http,
    /// Each `[[job]]` with the defaults that apply to it. The span is its byte range in the file.
    pub jobs: Vec<Spanned<JobSpec>>,
    /// The defaults that apply to the lines of a crontab.
    pub crontab_defaults: JobSpec,
}

/// The text of a config file.
pub struct ConfigFile {
    pub path: PathBuf,
    text: String,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = read_text_file(
            path,
            "the config",
            "check the path, or create one with `poll init`",
        )?;
        let text = String::from_utf8(bytes).map_err(|error| {
            let line_number = get_line_number(error.as_bytes(), error.utf8_error().valid_up_to());
            anyhow!(
                "{}: invalid UTF-8; save the file as UTF-8",
                format_location(path, line_number)
            )
        })?;
        Ok(Self {
            path: path.to_owned(),
            text,
        })
    }

    /// Returns the directory at which the config's relative paths start.
    pub fn get_directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn parse(&self) -> Result<FileContent> {
        parse_content(&self.text).map_err(|error| self.describe_error(&error))
    }

    /// Returns the path at `keys` (tables, then the key) even if other lines have errors, so that
    /// a broken config does not keep `status` and `stop` from finding the poller.
    pub fn recover_path(&self, keys: &[&str]) -> Result<Option<PathBuf>> {
        let (document, errors) = DeTable::parse_recoverable(&self.text);
        let document = DeValue::Table(document.into_inner());
        let value = keys.iter().try_fold(&document, |table, key| {
            table.get(*key).map(Spanned::get_ref)
        });
        let sets_key = |line: &str| {
            let dotted_key = line.split('=').next().unwrap_or_default().trim();
            dotted_key.rsplit('.').next() == keys.last().copied()
        };
        match value.and_then(DeValue::as_str) {
            Some(path)
                if !self
                    .text
                    .lines()
                    .any(|line| sets_key(line) && self.has_error_in(line, &errors)) =>
            {
                Ok(Some(path.into()))
            }
            None if value.is_none() && !self.text.lines().any(sets_key) => Ok(None),
            _ => self.parse().map(|_| None),
        }
    }

    /// Returns true if one of `errors` starts in `line`, which is a slice of the text.
    fn has_error_in(&self, line: &str, errors: &[TomlError]) -> bool {
        let range = self.text.substr_range(line).unwrap_or_default();
        errors
            .iter()
            .filter_map(TomlError::span)
            .any(|span| (range.start..=range.end).contains(&span.start))
    }

    /// Formats the file and line of the byte `offset`.
    pub fn format_location(&self, offset: usize) -> String {
        format_location(&self.path, get_line_number(self.text.as_bytes(), offset))
    }

    /// The message never quotes the line, which may hold a value of `env`.
    fn describe_error(&self, error: &TomlError) -> anyhow::Error {
        let offset = error.span().unwrap_or_default().start;
        let location = self.format_location(offset);
        let message = error.message();
        if let Some(rest) = message.strip_prefix("unknown field ") {
            let mut names = rest.split('`').skip(1).step_by(2);
            let key = names.next().unwrap_or_default();
            let suggestion = suggest_key(key, names.collect());
            return anyhow!(
                "{location}: unknown key '{:.60}'; {suggestion}",
                escape_for_display(key)
            );
        }
        let line_index = get_line_number(self.text.as_bytes(), offset) - 1;
        let line = self.text.lines().nth(line_index).unwrap_or_default().trim();
        let (key, value) = line.split_once('=').unwrap_or_default();
        let hint = match line {
            "[job]" => "; write [[job]]",
            "[[defaults]]" => "; write [defaults]",
            _ if line.contains(['“', '”', '‘', '’']) => "; use straight quotes",
            _ if line.contains('\u{a0}') => "; replace the no-break space with a plain one",
            _ if is_unquoted_text(value.trim()) => "; put text in quotes",
            _ => "",
        };
        match key.trim() {
            key if list_keys::<JobSpec>()
                .iter()
                .chain(&list_top_level_keys())
                .any(|known| known == key) =>
            {
                anyhow!("{location}: {key}: {message}{hint}")
            }
            _ => anyhow!("{location}: {message}{hint}"),
        }
    }
}

fn get_line_number(text: &[u8], offset: usize) -> usize {
    1 + text
        .iter()
        .take(offset)
        .filter(|&&byte| byte == b'\n')
        .count()
}

fn parse_content(text: &str) -> Result<FileContent, TomlError> {
    let mut document = DeTable::parse(text)?.into_inner();
    let http = take_keys(&mut document, &list_keys::<Http>());
    let start = take_keys(&mut document, &list_keys::<StartSettings>());
    let tables = take_keys(&mut document, &TABLE_NAMES);
    let settings = deserialize_table(document)?;
    deserialize_table::<Tables>(tables.clone())?;

    let get_value = |name| tables.get(name).map(Spanned::get_ref);
    let mut defaults = get_value("defaults")
        .and_then(DeValue::as_table)
        .cloned()
        .unwrap_or_default();
    let mut jobs = Vec::new();
    for job in get_value("job")
        .and_then(DeValue::as_array)
        .into_iter()
        .flatten()
    {
        let keys = job.get_ref().as_table().cloned().unwrap_or_default();
        jobs.push(Spanned::new(job.span(), apply_defaults(&keys, &defaults)?));
    }
    take_keys(
        &mut defaults,
        &["name", "dir", "list-command", "github", "worker"],
    );
    let crontab_line = DeTable::parse("cron = '@daily'\nshell = ':'")?.into_inner();
    Ok(FileContent {
        settings,
        start: deserialize_table(start)?,
        http: deserialize_table(http)?,
        jobs,
        crontab_defaults: JobSpec {
            cron: None,
            shell: None,
            ..apply_defaults(&crontab_line, &defaults)?
        },
    })
}

/// Moves the entries of `keys` out of `table`.
fn take_keys<'a>(table: &mut DeTable<'a>, keys: &[impl AsRef<str>]) -> DeTable<'a> {
    keys.iter()
        .filter_map(|key| table.remove_entry(key.as_ref()))
        .collect()
}

fn deserialize_table<'a, T: Deserialize<'a>>(table: DeTable<'a>) -> Result<T, TomlError> {
    T::deserialize(Deserializer::from(Spanned::new(0..0, table)))
}

/// Returns `job` completed by `defaults`. A default is left out if the job sets its key or has no
/// use for it. The variables of `env` are merged.
fn apply_defaults<'a>(job: &DeTable<'a>, defaults: &DeTable<'a>) -> Result<JobSpec, TomlError> {
    let mut merged = defaults.clone();
    let default_env = deserialize_table::<JobSpec>(take_keys(&mut merged, &["env"]))?.env;
    merged.extend(job.clone());
    loop {
        let mut spec: JobSpec = deserialize_table(merged.clone())?;
        let mut inherited_keys =
            check_conflicts(&spec).map_or_else(|conflict| conflict.removable_keys, |()| Vec::new());
        inherited_keys.retain(|key| !job.contains_key(*key));
        let [key] = inherited_keys[..] else {
            spec.env.splice(..0, default_env);
            return Ok(spec);
        };
        merged.remove(key);
    }
}

fn is_unquoted_text(value: &str) -> bool {
    !value.is_empty()
        && !value.starts_with(['"', '\'', '[', '{'])
        && value.parse::<toml::Value>().is_err()
}

/// Returns the config keys of the flags in `T`.
fn list_keys<T: clap::Args>() -> Vec<String> {
    let command = T::augment_args(clap::Command::new(""));
    command
        .get_arguments()
        .map(|flag| flag.get_id().as_str().replace('_', "-"))
        .collect()
}

fn list_top_level_keys() -> Vec<String> {
    [
        list_keys::<Settings>(),
        list_keys::<StartSettings>(),
        list_keys::<Http>(),
    ]
    .concat()
}

/// Returns the advice for the unknown `key` in a table that accepts `expected_keys`.
fn suggest_key(key: &str, expected_keys: Vec<&str>) -> String {
    let top_level_keys = list_top_level_keys();
    let synonym = match key {
        "daemon" | "foreground" | "detach" => {
            return "only the --daemon flag detaches, so remove it".into();
        }
        "root" | "state-root" => return "write it as 'root' under [state]".into(),
        _ if list_keys::<JobSpec>().iter().any(|known| known == key) => {
            return "it belongs under [[job]] or [defaults]".into();
        }
        _ if top_level_keys.iter().any(|known| known == key) => {
            return "it belongs at the top, before any [table]".into();
        }
        "command" | "cmd" | "exec" => Some("run"),
        "retries" | "tries" => Some("attempts"),
        "timeout" => Some("item-timeout"),
        "environment" => Some("env"),
        "cwd" | "workdir" => Some("working-directory"),
        "schedule" => Some("cron"),
        "directory" | "folder" => Some("dir"),
        _ => None,
    };
    let candidates = expected_keys
        .into_iter()
        .chain(TABLE_NAMES)
        .chain(top_level_keys.iter().map(String::as_str));
    match synonym.or_else(|| find_close_match(key, candidates)) {
        Some(nearest) => format!("did you mean '{nearest}'?"),
        None => "the keys are the flags in `poll start --help`".into(),
    }
}
