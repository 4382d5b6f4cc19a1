//! Loads crontabs. Each line that schedules a command becomes a [`Job`].

mod files;
mod line;
mod name;
mod parser;
#[cfg(test)]
mod tests;

use super::command::CommandTemplate;
use super::environment::{Environment, Variable};
use super::mail::{MailConfig, find_sendmail, parse_addresses};
use super::resolver::{check_values, read_variables, select_user_switch};
use super::schedule::{CatchUp, CronArg};
use super::text_file::format_location;
use super::user::UserAccount;
use super::validation::check_conflicts;
use super::{Job, JobSpec, check_job_count};
use crate::util::text::escape_for_display;
use anyhow::{Context, Result, bail, ensure};
use files::CrontabFiles;
use name::NameRegistry;
use parser::{Crontab, ScheduledEntry};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Whether a crontab's lines have a user column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CrontabFormat {
    /// They have none, as `crontab -l` prints them.
    User,
    /// They have one, as in `/etc/cron.d`.
    System,
}

/// A crontab file, or a directory of them.
pub struct CrontabPath {
    pub path: PathBuf,
    pub format: CrontabFormat,
}

/// Appends the jobs of `crontabs` to `jobs`, with names that are unique among them all. Every line
/// gets the keys in `defaults`, whose relative paths start at `base_directory`. Returns a warning
/// for each file that was skipped for its name, and fails with the first if `jobs` stays empty.
pub fn append_jobs(
    jobs: &mut Vec<Job>,
    crontabs: &[CrontabPath],
    defaults: &JobSpec,
    base_directory: &Path,
) -> Result<Vec<String>> {
    if crontabs.is_empty() {
        return Ok(Vec::new());
    }
    let mut builder =
        JobBuilder::new(defaults, base_directory).context("the options for crontab lines")?;
    let CrontabFiles { files, warnings } = CrontabFiles::read_paths(crontabs)?;
    let (mut parsed_crontabs, mut job_count) = (Vec::new(), jobs.len());
    for file in &files {
        let crontab = parser::parse_crontab(&file.path, &file.content, file.format)?;
        job_count += crontab.entries.len();
        check_job_count(job_count)?;
        parsed_crontabs.push(crontab);
    }
    if let (0, Some(warning)) = (job_count, warnings.first()) {
        bail!("there is no job: {warning}");
    }
    jobs.reserve(job_count - jobs.len());
    let mut names = NameRegistry::new(jobs, &parsed_crontabs);
    for (file, crontab) in files.iter().zip(&parsed_crontabs) {
        builder.user_contexts.clear();
        for entry in &crontab.entries {
            let job = names
                .assign_name(entry)
                .and_then(|name| builder.build_job(name, entry, crontab));
            jobs.push(job.with_context(|| format_location(&file.path, entry.line_number))?);
        }
    }
    Ok(warnings)
}

/// What all lines of one user in one crontab share.
struct UserContext {
    name: String,
    switch: Option<Arc<UserAccount>>,
    /// Ends with all variables of the crontab. A line uses the prefix that precedes it.
    environment: Environment,
    /// The working directory unless the crontab sets `HOME`.
    home_directory: PathBuf,
}

struct JobBuilder<'a> {
    /// The keys for every line, without `env`.
    defaults: JobSpec,
    default_variables: Vec<Variable>,
    base_directory: &'a Path,
    /// By user column, for the current crontab.
    user_contexts: HashMap<Option<String>, UserContext>,
    sendmail: Option<PathBuf>,
    /// Whether the first word of a command is a login name, by word.
    login_cache: HashMap<String, bool>,
}

impl<'a> JobBuilder<'a> {
    fn new(defaults: &JobSpec, base_directory: &'a Path) -> Result<Self> {
        ensure!(
            !defaults.has_source()
                && !defaults.worker
                && defaults.name.is_none()
                && defaults.cron.is_none()
                && defaults.interval.is_none(),
            "a source, a schedule, name and worker do not apply to a crontab; remove them, or add -- COMMAND to run another job"
        );
        check_conflicts(&JobSpec {
            cron: Some(CronArg::Reboot),
            ..defaults.clone()
        })?;
        check_values(defaults)?;
        Ok(Self {
            defaults: JobSpec {
                env: Vec::new(),
                ..defaults.clone()
            },
            default_variables: read_variables(defaults, base_directory)?,
            base_directory,
            user_contexts: HashMap::new(),
            sendmail: None,
            login_cache: HashMap::new(),
        })
    }

    fn build_job(
        &mut self,
        name: String,
        entry: &ScheduledEntry,
        crontab: &Crontab,
    ) -> Result<Job> {
        let ScheduledEntry {
            syntax, settings, ..
        } = entry;
        let mut spec = self.defaults.clone();
        spec.name = Some(name);
        spec.cron = Some(entry.schedule.clone());
        spec.shell = Some(syntax.command.clone());
        spec.user = syntax.user.map(String::from).or(spec.user);
        spec.timezone = settings.time_zone.map(String::from).or(spec.timezone);
        spec.jitter = settings.random_delay.or(spec.jitter);
        spec.catch_up = spec.catch_up.or(Some(CatchUp::Never));
        check_conflicts(&spec)?;

        let command = CommandTemplate::from_crontab(
            settings.shell.unwrap_or(parser::DEFAULT_SHELL),
            &syntax.command,
        );
        let mut job = Job::assemble(spec, self.base_directory, command)?;
        job.stdin = syntax.stdin.clone().map(String::into_bytes);
        job.resolve_time_zone()?;

        let context = match self.user_contexts.entry(job.spec.user.clone()) {
            Entry::Occupied(context) => context.into_mut(),
            Entry::Vacant(slot) => slot.insert(create_user_context(
                job.spec.user.as_deref(),
                &self.default_variables,
                crontab,
            )?),
        };
        job.user = context.switch.clone();
        job.environment = context
            .environment
            .drop_last(crontab.variables.len() - entry.variable_count);
        if let Some(home) = settings.home {
            job.working_directory = home.into();
        } else if job.spec.working_directory.is_none() {
            job.working_directory = context.home_directory.clone();
        }

        let default_sender = context.name.clone();
        if syntax.user.is_none() {
            self.check_user_column(&syntax.command, &job)?;
        }
        let shell = &job.command.program;
        ensure!(
            shell.contains('/') || is_in_path(shell, &job),
            "the SHELL '{}' was not found in PATH; install it, or give its path",
            escape_for_display(shell)
        );

        let parse_variable = |name, value: Option<&str>| {
            parse_addresses(
                name,
                &expand_variables(value.unwrap_or_default(), &job.environment),
            )
        };
        let recipients = parse_variable("MAILTO", settings.mail_to)?;
        if !recipients.is_empty() {
            let sender = parse_variable("MAILFROM", settings.mail_from)?
                .into_iter()
                .next();
            let sendmail = match &self.sendmail {
                Some(path) => path,
                None => self.sendmail.insert(find_sendmail()?),
            };
            job.mail = Some(Arc::new(MailConfig {
                recipients,
                sender: sender.unwrap_or(default_sender),
                sendmail: sendmail.clone(),
                is_failure_only: syntax.mails_only_failures,
            }));
        }
        Ok(job)
    }

    /// Refuses a `command` of `job` that starts with the user column of a system crontab.
    fn check_user_column(&mut self, command: &str, job: &Job) -> Result<()> {
        let mut words = command.split_whitespace();
        let (Some(word), Some(_)) = (words.next(), words.next()) else {
            return Ok(());
        };
        if word.contains(['/', '=', '$']) {
            return Ok(());
        }
        let is_login = *self
            .login_cache
            .entry(word.to_owned())
            .or_insert_with(|| UserAccount::is_local_name(word));
        ensure!(
            !is_login || is_in_path(word, job),
            "'{}' is a user, and no command in PATH; if this crontab has a user column, use --system-crontab",
            escape_for_display(word)
        );
        Ok(())
    }
}

/// Returns true if a directory in the `PATH` of `job` has a file called `program`.
fn is_in_path(program: &str, job: &Job) -> bool {
    let path = get_variable_value("PATH", &job.environment).unwrap_or("/usr/bin:/bin".into());
    std::env::split_paths(&path).any(|directory| {
        job.working_directory
            .join(directory)
            .join(program)
            .is_file()
    })
}

/// Returns the value of `name` in `environment`, or else in the poller's.
fn get_variable_value(name: &str, environment: &Environment) -> Option<OsString> {
    match environment.iter().rfind(|(other, _)| other == name) {
        Some((_, value)) => Some(value.clone()),
        None => std::env::var_os(name),
    }
}

fn create_user_context(
    user: Option<&str>,
    default_variables: &[Variable],
    crontab: &Crontab,
) -> Result<UserContext> {
    let account = match user {
        Some(name) => UserAccount::from_name(name)?,
        None => UserAccount::from_current_process(),
    };
    let mut variables = Vec::from(account.list_variables());
    variables.extend_from_slice(default_variables);
    variables.push(("SHELL".into(), parser::DEFAULT_SHELL.into()));
    variables.extend(
        crontab
            .variables
            .iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    Ok(UserContext {
        name: account.name.clone(),
        environment: variables.into_iter().collect(),
        // System accounts often have a home directory that does not exist.
        home_directory: if account.home.is_dir() {
            account.home.clone()
        } else {
            "/".into()
        },
        switch: select_user_switch(account)?,
    })
}

/// Replaces `$NAME` and `${NAME}` in `text`, as cronie does in `MAILTO` and `MAILFROM`. A name that
/// is neither in `environment` nor in the poller's is left as it is.
fn expand_variables(text: &str, environment: &Environment) -> String {
    let mut parts = text.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let name_length = part
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(part.len());
        let braced = part.strip_prefix('{').and_then(|part| part.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(name_length));
        match get_variable_value(name, environment) {
            Some(value) => expanded.extend([&value.to_string_lossy(), rest]),
            None => expanded.extend(["$", part]),
        }
    }
    expanded
}
