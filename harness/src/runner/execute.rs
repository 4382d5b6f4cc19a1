//! Runs the steps of one scenario, inside its sandbox.

use std::any::Any;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::unix::fs::chown;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::task::{Context, Waker};

use cucumber::gherkin::{Step, StepType};
use cucumber::step::{Collection, WithContext};
use nix::unistd::{self, Uid, User};

use super::outcome::{Failure, Outcome};
use super::plan::Case;
use super::variables::find_unexpanded_variable;
use crate::check::{self, Abort};
use crate::steps::daemon::foreground::read_daemon_output;
use crate::subject::CommandKey;
use crate::world::{World, read_text};

/// How many lines of each log a failure quotes.
const QUOTED_LINE_COUNT: usize = 12;

/// The prefix that makes a step repeat while it fails.
const RETRY_PREFIX: &str = "wait until ";

type Panic = Box<dyn Any + Send>;

/// What the scheduler passes to a scenario's process.
pub struct ScenarioContext<'a> {
    pub temp_directory: &'a Path,
    pub cache_directory: Option<&'a Path>,
    pub broken_commands: &'a BTreeSet<CommandKey>,
}

pub struct StepRegistry(Collection<World>);

impl StepRegistry {
    /// Called once, before any fork, because compiling the patterns costs more than most scenarios.
    pub fn compile() -> Self {
        Self(<World as cucumber::World>::collection())
    }

    /// Leaves the outcome in the temporary directory, even if this process is killed during a step.
    pub fn run_case(&self, case: &Case, context: &ScenarioContext) -> anyhow::Result<()> {
        check::set_wait_timeout(case.timeout);
        let mut world = create_world(case, context)?;
        panic::set_hook(Box::new(|_| {}));
        // A scenario with a level states one requirement on the subject. Only its assertions can
        // show that the subject violates it.
        let is_requirement = case.scenario.get_level().is_some();
        for (index, step) in case.scenario.steps.iter().enumerate() {
            let create_failure = |message| Failure {
                step_index: Some(index),
                message,
                broken_command: None,
            };
            let seconds = check::get_block_timeout_seconds();
            let killed = create_failure(format!(
                "the step was killed, or blocked for over {seconds}s"
            ));
            let provisional = if is_requirement {
                Outcome::Error(killed)
            } else {
                Outcome::Failed(killed)
            };
            provisional.save(context.temp_directory)?;
            check::restart_block_timer();
            let Err(panic) = self.run_step(&mut world, step) else {
                continue;
            };
            let logs = format_log_tails(&mut world);
            let outcome = match panic.downcast::<Abort>().map(|abort| *abort) {
                Ok(Abort::NotApplicable(reason)) => Outcome::NotApplicable(reason),
                Ok(Abort::NoVerdict(reason)) => Outcome::Error(create_failure(reason)),
                Ok(Abort::BrokenCommand(key, message)) => Outcome::Error(Failure {
                    broken_command: Some(key),
                    ..create_failure(message + &logs)
                }),
                Ok(Abort::UndefinedVariable(name)) => Outcome::Error(create_failure(format!(
                    "undefined variable ${{{name}}} in an assertion; correct its name, or define it in an earlier step"
                ))),
                Ok(Abort::AssertionFailed(message))
                    if is_requirement && step.ty == StepType::Given =>
                {
                    Outcome::Error(create_failure(format!(
                        "a precondition failed\n{message}{logs}"
                    )))
                }
                Ok(Abort::AssertionFailed(message)) => {
                    Outcome::Failed(create_failure(message + &logs))
                }
                Err(panic) if is_requirement => {
                    Outcome::Error(create_failure(format_panic(&panic) + &logs))
                }
                Err(panic) => Outcome::Failed(create_failure(format_panic(&panic) + &logs)),
            };
            return outcome.save(context.temp_directory);
        }
        Outcome::Passed.save(context.temp_directory)
    }

    /// Runs `step`. With the prefix `wait until`, it is repeated while it fails.
    fn run_step(&self, world: &mut World, step: &Step) -> Result<(), Panic> {
        let repeated_text = step.value.strip_prefix(RETRY_PREFIX);
        let mut run_once = || {
            panic::catch_unwind(AssertUnwindSafe(|| {
                world.refresh_daemon_pid();
                let mut step = step.clone();
                step.value = world.expand_variables(repeated_text.unwrap_or(&step.value));
                // The parser keeps the line break that follows the opening quotes.
                let expand =
                    |text: String| world.expand_variables(text.strip_prefix('\n').unwrap_or(&text));
                step.docstring = step.docstring.map(expand);
                if let Some(name) = find_unexpanded_variable(&step)
                    && self.has_definition(StepType::Then, &step.value)
                {
                    panic::panic_any(Abort::UndefinedVariable(name.into()));
                }
                let (function, _, _, context) = self.find_definition(step);
                let poll = function(world, context)
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()));
                assert!(
                    poll.is_ready(),
                    "a step must block instead of awaiting: there is no async runtime"
                );
            }))
        };
        if repeated_text.is_none() {
            return run_once();
        }
        let run_attempt = || match run_once() {
            Err(panic)
                if matches!(
                    panic.downcast_ref(),
                    None | Some(Abort::AssertionFailed(_) | Abort::UndefinedVariable(_))
                ) =>
            {
                Err(panic)
            }
            final_result => Ok(final_result),
        };
        panic::catch_unwind(AssertUnwindSafe(|| check::retry(run_attempt).flatten())).flatten()
    }

    /// Returns true if `text`, a step without its keyword, matches a definition.
    pub fn is_defined(&self, text: &str) -> bool {
        let text = text.strip_prefix(RETRY_PREFIX).unwrap_or(text);
        [StepType::Given, StepType::When, StepType::Then]
            .into_iter()
            .any(|step_type| self.has_definition(step_type, text))
    }

    fn has_definition(&self, step_type: StepType, text: &str) -> bool {
        let step = Step::builder()
            .keyword(String::new())
            .ty(step_type)
            .value(text.to_owned())
            .build();
        !matches!(self.0.find(&step), Ok(None))
    }

    /// As in other Cucumbers, a definition matches after any keyword.
    fn find_definition(&self, mut step: Step) -> WithContext<'_, World> {
        for keyword in [step.ty, StepType::Then, StepType::When, StepType::Given] {
            step.ty = keyword;
            match self.0.find(&step) {
                Ok(Some(definition)) => return definition,
                Ok(None) => {}
                Err(error) => check::abort_without_verdict(format!("ambiguous step. {error}")),
            }
        }
        check::abort_without_verdict(format!("undefined step: {}", step.value))
    }
}

fn create_world(case: &Case, context: &ScenarioContext) -> anyhow::Result<World> {
    let user = case.subject.resolve_user()?;
    if let Some(user) = &user {
        for directory in context
            .cache_directory
            .into_iter()
            .chain([context.temp_directory])
        {
            chown(directory, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
        }
        switch_user(user)?;
    }
    let mut world = World::create(&case.subject, context.temp_directory)?;
    world.broken_commands = context.broken_commands.clone();
    world.is_start_control = case.scenario.get_controlled_command() == Some(CommandKey::Start);
    if let Some(user) = user {
        world
            .env
            .extend(["USER", "LOGNAME"].map(|name| (name.into(), user.name.clone())));
    }
    if let Some(directory) = context.cache_directory {
        world
            .env
            .insert("CACHE".into(), directory.display().to_string());
    }
    for (name, value) in &case.subject.env {
        world
            .env
            .insert(name.clone(), world.expand_variables(value));
    }
    Ok(world)
}

/// Runs the steps as `user`, so that planted files and processes belong to the daemon's account.
///
/// The saved uid stays 0, for creating a pid namespace. `exec` discards it, so no command has it.
fn switch_user(user: &User) -> anyhow::Result<()> {
    unistd::initgroups(&CString::new(user.name.as_str())?, user.gid)?;
    unistd::setresgid(user.gid, user.gid, user.gid)?;
    unistd::setresuid(user.uid, user.uid, Uid::from_raw(0))?;
    // A change of uid makes `/proc/self` unreadable.
    Ok(nix::sys::prctl::set_dumpable(true)?)
}

fn format_panic(panic: &Panic) -> String {
    let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
    literal
        .or(panic.downcast_ref::<String>().cloned())
        .unwrap_or_default()
}

/// Formats the last lines of the log, the daemon's output and each background command's output.
fn format_log_tails(world: &mut World) -> String {
    let mut logs = vec![("daemon", read_daemon_output(world))];
    if let Some(path) = &world.subject.log {
        logs.push((
            "log",
            read_text(&world.resolve_path(path)).unwrap_or_default(),
        ));
    }
    logs.extend(
        world
            .background
            .iter()
            .map(|command| ("background", command.read_output())),
    );
    let mut tails = String::new();
    for (label, text) in logs {
        for line in text
            .lines()
            .skip(text.lines().count().saturating_sub(QUOTED_LINE_COUNT))
        {
            tails += &format!("\n  {label}| {:.300}", line.replace('\0', ""));
        }
    }
    tails
}
