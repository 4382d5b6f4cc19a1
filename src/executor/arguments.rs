//! From a command's template and its items to arguments, variables and stdin. Item text is only
//! ever copied, byte for byte, into one argument or one variable.

use super::RunInput;
use super::launcher::{Invocation, create_command};
use crate::config::command::{ArgumentTemplate, Placeholder, Segment};
use crate::config::job::{Job, Mode};
use crate::config::values::resolve_path;
use crate::model::{Failure, HookItem, Input, Item, ItemEvent};
use crate::util::clock::truncate_to_seconds;
use jiff::Timestamp;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// What a command, a worker or a hook is told about one item.
pub struct ItemVariables<'a> {
    pub id: &'a str,
    /// The value of `{}`.
    pub argument: &'a OsStr,
    pub event: ItemEvent,
    pub attempt: u32,
    item_name: &'a OsStr,
    scheduled_at: Option<Timestamp>,
}

impl<'a> ItemVariables<'a> {
    /// Describes the next attempt of `item`.
    pub fn from_item(item: &'a Item) -> Self {
        Self {
            id: &item.id,
            argument: item.get_argument(),
            event: item.event,
            attempt: item.counters.attempt_count + 1,
            item_name: &item.name,
            scheduled_at: item.scheduled_at,
        }
    }

    pub fn from_hook_item(item: &'a HookItem) -> Self {
        Self {
            id: &item.id,
            argument: &item.argument,
            event: item.event,
            attempt: item.attempt,
            item_name: &item.name,
            scheduled_at: item.scheduled_at,
        }
    }

    /// Returns `POLL_NAME`.
    pub fn get_file_name(&self) -> &'a OsStr {
        get_file_name(self.argument)
    }

    /// Returns `POLL_RELATIVE_PATH`, which only a directory job has.
    pub fn get_relative_path(&self, job: &Job) -> Option<&'a OsStr> {
        job.get_directory().map(|_| self.item_name)
    }

    /// Returns `POLL_SCHEDULED_AT`. The name of a tick is its scheduled time.
    pub fn get_scheduled_time(&self) -> Option<Timestamp> {
        let tick_time = match self.event {
            ItemEvent::Tick => self.item_name.to_str().and_then(|name| name.parse().ok()),
            _ => None,
        };
        tick_time.or(self.scheduled_at).map(truncate_to_seconds)
    }

    /// Returns the names and values of the variables.
    pub fn list_variables(&self, job: &Job) -> Vec<(&'static str, OsString)> {
        let mut variables = vec![
            ("POLL_ITEM", self.argument.into()),
            ("POLL_NAME", self.get_file_name().into()),
            ("POLL_EVENT", <&str>::from(self.event).into()),
            ("POLL_ATTEMPT", self.attempt.to_string().into()),
            ("POLL_ID", self.id.into()),
        ];
        if let Some(path) = self.get_relative_path(job) {
            variables.push(("POLL_RELATIVE_PATH", path.into()));
        }
        if let Some(time) = self.get_scheduled_time() {
            variables.push(("POLL_SCHEDULED_AT", time.to_string().into()));
        }
        variables
    }
}

/// Returns the job's program: an absolute path, or a name to search `PATH` for.
pub fn resolve_program(job: &Job) -> PathBuf {
    let program = Path::new(&job.command.program);
    if !job.command.program.contains('/') {
        return program.to_owned();
    }
    let path = resolve_path(&job.working_directory, program);
    std::path::absolute(&path).unwrap_or(path)
}

/// Returns the arguments after the program. An argument with an item's placeholder is repeated
/// for each of `items`.
pub fn expand_templates(job: &Job, items: &[&Item], output_directory: &Path) -> Vec<OsString> {
    let is_file = job.get_directory().is_some();
    let mut arguments = Vec::new();
    for template in &job.command.arguments {
        let expand = |item| expand_template(template, item, output_directory, is_file);
        if template.contains_item() {
            arguments.extend(items.iter().map(|item| expand(item.get_argument())));
        } else {
            arguments.push(expand("".as_ref()));
        }
    }
    arguments
}

/// Returns the program and arguments of a run, for `--dry-run`.
pub fn expand_arguments(job: &Job, items: &[&Item], output_directory: &Path) -> Vec<OsString> {
    let mut arguments = vec![resolve_program(job).into()];
    arguments.extend(expand_templates(job, items, output_directory));
    arguments
}

/// Returns the arguments and variables of a run that has its own process.
pub fn build_invocation(job: &Job, inputs: &[RunInput], output_directory: &Path) -> Invocation {
    let items = Vec::from_iter(inputs.iter().map(|input| &input.item));
    let mut variables = match (job.mode, &items[..]) {
        (Mode::Single, [item]) => ItemVariables::from_item(item).list_variables(job),
        _ => Vec::new(),
    };
    variables.push(("POLL_OUT", output_directory.into()));
    Invocation {
        arguments: expand_templates(job, &items, output_directory),
        variables,
    }
}

/// Returns the whole command of a run, for an executor that starts it elsewhere.
pub fn build_run_command(job: &Job, inputs: &[RunInput], output_directory: &Path) -> Command {
    let invocation = build_invocation(job, inputs, output_directory);
    let mut command = create_command(resolve_program(job), job);
    command
        .args(invocation.arguments)
        .envs(invocation.variables);
    command
}

/// Returns the stdin of a run: the job's own text, or one line for each payload. `None` stands for
/// `/dev/null`.
pub fn format_stdin(job: &Job, inputs: &[RunInput]) -> Option<Vec<u8>> {
    let mut lines = Vec::new();
    for payload in inputs.iter().flat_map(|input| &input.payload) {
        lines.extend_from_slice(payload.as_bytes());
        lines.push(b'\n');
    }
    job.stdin.clone().or((!lines.is_empty()).then_some(lines))
}

/// Returns the prefix of a run's lines in the log.
pub fn format_label(job: &Job, inputs: &[RunInput]) -> String {
    match inputs {
        [input] => format!("[{}] {}", job.name, input.item.format_title()),
        _ => format!("[{}] batch of {}", job.name, inputs.len()),
    }
}

/// Returns the directories that belong to a run alone: its claims and `output_directories`.
pub fn list_run_directories<'a>(
    items: impl IntoIterator<Item = &'a Item>,
    output_directories: impl IntoIterator<Item = &'a PathBuf>,
) -> Vec<PathBuf> {
    let mut directories = Vec::from_iter(output_directories.into_iter().cloned());
    for item in items {
        if let Input::Claimed(_) = item.input
            && let Some(claim_directory) = get_claim_directory(item)
            && directories
                .last()
                .is_none_or(|last| last != claim_directory)
        {
            directories.push(claim_directory.to_owned());
        }
    }
    directories
}

/// Returns the directory below which a claimed input has its relative path.
fn get_claim_directory(item: &Item) -> Option<&Path> {
    let (path, relative_path) = (item.get_path()?, Path::new(&item.name));
    if !path.ends_with(relative_path) {
        return path.parent();
    }
    path.ancestors().nth(relative_path.components().count())
}

/// Returns why the command cannot safely be given `item`, such as a line that reads as an option.
pub fn get_rejection_reason(job: &Job, item: &Item) -> Option<Failure> {
    if job.command.is_script || job.get_directory().is_some() {
        return None;
    }
    let templates = job.command.arguments.iter();
    let mut options = templates.take_while(|template| !template.is_option_terminator());
    let reads_as_option = options.any(|template| {
        template.starts_with_item()
            && expand_template(template, item.get_argument(), Path::new("/"), false)
                .as_bytes()
                .starts_with(b"-")
    });
    reads_as_option.then(|| {
        Failure::new(
            "it begins with '-', so the command would read it as an option; put -- before {}",
        )
    })
}

fn get_file_name(item: &OsStr) -> &OsStr {
    Path::new(item).file_name().unwrap_or_default()
}

fn remove_extension(item: &OsStr) -> &OsStr {
    let Some(extension) = Path::new(item).extension() else {
        return item;
    };
    let stem = item.as_bytes().strip_suffix(extension.as_bytes());
    let stem = stem.and_then(|stem| stem.strip_suffix(b"."));
    stem.map_or(item, OsStr::from_bytes)
}

/// With `is_file`, an argument that the item would start with `-` gets the prefix `./`.
fn expand_template(
    template: &ArgumentTemplate,
    item: &OsStr,
    output_directory: &Path,
    is_file: bool,
) -> OsString {
    let path = Path::new(item);
    let parts = template.0.iter().map(|segment| match segment {
        Segment::Literal(text) => text.as_ref(),
        Segment::Placeholder(Placeholder::Path) => item,
        Segment::Placeholder(Placeholder::Name) => get_file_name(item),
        Segment::Placeholder(Placeholder::Stem) => path.file_stem().unwrap_or_default(),
        Segment::Placeholder(Placeholder::PathWithoutExtension) => remove_extension(item),
        Segment::Placeholder(Placeholder::Parent) => match path.parent().map(Path::as_os_str) {
            Some(parent) if !parent.is_empty() => parent,
            _ => ".".as_ref(),
        },
        Segment::Placeholder(Placeholder::OutputDirectory) => output_directory.as_os_str(),
    });
    let argument: OsString = parts.collect();
    if is_file && template.starts_with_item() && argument.as_bytes().starts_with(b"-") {
        return Path::new(".").join(argument).into();
    }
    argument
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::command::{ArgumentMode, CommandTemplate};

    fn expand_text(template: &str, item: &str, is_file: bool) -> OsString {
        let arguments = ["echo".into(), template.into()];
        let command = CommandTemplate::from_arguments(&arguments, ArgumentMode::Item).unwrap();
        expand_template(
            &command.arguments[0],
            item.as_ref(),
            Path::new("/o"),
            is_file,
        )
    }

    #[test]
    fn placeholders_are_expanded_once() {
        assert_eq!(
            expand_text("{} {/} {/.} {.} {//} {out}", "/a.b/c.tar.gz", true),
            "/a.b/c.tar.gz c.tar.gz c.tar /a.b/c.tar /a.b /o"
        );
        assert_eq!(expand_text("{.} {//}", "plain", false), "plain .");
        assert_eq!(
            expand_text("{{}} {x} {{/}} {}", "{out}", false),
            "{} {x} {/} {out}"
        );
    }

    #[test]
    fn file_name_never_becomes_an_option() {
        assert_eq!(expand_text("{/}", "/in/-rf", true), "./-rf");
        assert_eq!(expand_text("--name={/}", "/in/-rf", true), "--name=-rf");
    }
}
