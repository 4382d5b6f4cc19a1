//! The state of one scenario. Each scenario is a separate process, so steps may block.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io::Read;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::check::{abort_as_not_applicable, abort_with_broken_command, ensure, fail, wait_until};
use crate::kernel::{self, ProcessList};
use crate::port::PortReservation;
use crate::project::{get_programs, get_project};
use crate::shell::{FinishedCommand, RunningCommand};
use crate::subject::{CommandKey, Mode, Subject};

/// `wait-for FILE` blocks until the scenario creates `FILE` in its root.
const WAIT_FOR_SCRIPT: &str = "#!/bin/sh\nuntil [ -e \"$ROOT/$1\" ]; do sleep 0.05; done\n";

/// The first parameter of every step.
#[derive(Debug, cucumber::World)]
#[world(init = Self::reject_default_init)]
pub struct World {
    pub(crate) subject: Subject,
    /// The subject's commands whose control scenario did not pass.
    pub(crate) broken_commands: BTreeSet<CommandKey>,
    /// This is the control scenario of `start`, so `ready` has not yet been shown to work.
    pub(crate) is_start_control: bool,
    /// The working directory of every command. It starts empty.
    pub root: PathBuf,
    /// First on `PATH`, and outside the root.
    pub bin_directory: PathBuf,
    /// The whole environment of commands. `${NAME}` in a step is replaced from it.
    pub env: BTreeMap<String, String>,
    pub(crate) pidfile: Option<PathBuf>,
    pub(crate) reservation: PortReservation,
    /// The daemon seen most recently. It may have exited since.
    pub pid: Option<i32>,
    /// An unrelated child process, whose pid a scenario may write to the pidfile.
    pub bystander: Option<RunningCommand>,
    /// The command that `the exit code is` and `stdout` refer to.
    pub last_command: Option<FinishedCommand>,
    /// Background commands, oldest first.
    pub background: Vec<RunningCommand>,
    states: HashMap<TypeId, Box<dyn Any>>,
}

impl World {
    fn reject_default_init() -> Self {
        unreachable!("the runner calls World::create, which needs a subject and a directory")
    }

    pub(crate) fn create(subject: &Subject, temp_directory: &Path) -> anyhow::Result<Self> {
        let (root, bin_directory) = (temp_directory.join("root"), temp_directory.join("bin"));
        fs::create_dir(&root)?;
        let reservation = PortReservation::acquire()
            .ok_or_else(|| anyhow::anyhow!("cannot bind any port on 127.0.0.1 for $PORT"))?;
        let env = [
            (
                "PATH",
                format!("{}:{}", bin_directory.display(), get_search_path()),
            ),
            ("ROOT", root.display().to_string()),
            ("HOME", root.display().to_string()),
            ("PORT", reservation.port.to_string()),
            ("SUBJECT_DIR", subject.directory.display().to_string()),
            ("LANG", "C.UTF-8".into()),
            ("TZ", "UTC".into()),
        ];
        let mut world = Self {
            subject: subject.clone(),
            broken_commands: BTreeSet::new(),
            is_start_control: false,
            pidfile: subject.pidfile.as_ref().map(|path| root.join(path)),
            env: env.map(|(name, value)| (name.to_owned(), value)).into(),
            root,
            bin_directory,
            reservation,
            pid: None,
            bystander: None,
            last_command: None,
            background: Vec::new(),
            states: HashMap::new(),
        };
        if let Some(project) = get_project() {
            world
                .env
                .insert("REPO".into(), project.directory.display().to_string());
        }
        world.install_program("wait-for", WAIT_FOR_SCRIPT);
        let executable = std::env::current_exe()?;
        for name in ["harness", "daemon-check", "faulty-daemon"] {
            symlink(&executable, world.bin_directory.join(name))?;
        }
        for program in get_programs() {
            symlink(
                program,
                world
                    .bin_directory
                    .join(program.file_name().unwrap_or_default()),
            )?;
        }
        Ok(world)
    }

    /// Returns a step file's own state, created on first use: `world.get_state::<MyState>()`.
    pub fn get_state<T: Default + 'static>(&mut self) -> &mut T {
        let state = self.states.entry(TypeId::of::<T>());
        let state = state.or_insert_with(|| Box::new(T::default()));
        state
            .downcast_mut()
            .expect("states are keyed by their type")
    }

    /// Replaces `${NAME}` for the scenario's variables, and leaves any other for the shell.
    pub fn expand_variables(&self, text: &str) -> String {
        let replace = |text: String, (name, value): (&String, &String)| {
            text.replace(&format!("${{{name}}}"), value)
        };
        self.env.iter().fold(text.to_owned(), replace)
    }

    /// Resolves `relative` in the root. An absolute path is returned unchanged.
    pub fn resolve_path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// Writes a file, creating its directories.
    pub fn write_file(&self, relative: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.resolve_path(relative);
        fs::create_dir_all(path.parent().expect("a file has a directory"))
            .and_then(|()| fs::write(&path, content))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }

    /// Reads a file as text; a missing one fails the step.
    pub fn read_file(&self, relative: impl AsRef<Path>) -> String {
        let path = relative.as_ref();
        read_text(&self.resolve_path(path))
            .unwrap_or_else(|error| fail(format!("a readable file {}", path.display()), error))
    }

    /// Writes an executable script to the first directory on `PATH`.
    pub fn install_program(&self, name: &str, script: &str) {
        let path = self.bin_directory.join(name);
        // Writing through one of the symlinks in that directory would overwrite a real binary.
        let _ = fs::remove_file(&path);
        self.write_file(&path, script);
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))
            .expect("the scenario owns the file");
    }

    /// Builds a command with the scenario's working directory and environment, and no other variables.
    pub fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).env_clear().envs(&self.env);
        command
    }

    /// Builds `sh -c LINE`, with stdin on `/dev/null`.
    pub fn build_shell_command(&self, line: &str) -> Command {
        let mut command = self.build_command("/bin/sh");
        command.args(["-c", line]).stdin(Stdio::null());
        command
    }

    /// Spawns a shell line.
    pub fn spawn_command(&self, line: &str) -> RunningCommand {
        RunningCommand::spawn(line, self.build_shell_command(line))
    }

    /// Runs a shell line to completion, and makes it the last command.
    pub fn run_command(&mut self, line: &str) -> &FinishedCommand {
        self.last_command
            .insert(self.spawn_command(line).wait_for_exit())
    }

    /// As [`Self::run_command`], and fails the step unless the exit code is 0.
    pub fn run_successfully(&mut self, line: &str) -> &FinishedCommand {
        let finished = self.run_command(line);
        ensure(finished.get_exit_code() == 0, "exit code 0", finished);
        finished
    }

    /// Returns the command that finished most recently.
    pub fn get_last_command(&self) -> &FinishedCommand {
        self.last_command
            .as_ref()
            .expect("no command has been run yet")
    }

    /// Returns the subject's command for `key`.
    ///
    /// Ends the scenario as `n/a` if there is none, and without a verdict if it is known not to work.
    pub(crate) fn get_subject_command(&self, key: CommandKey) -> String {
        self.require_working_command(key);
        get_declared(self.subject.get_command(key), key).into()
    }

    /// Ends the scenario without a verdict if the subject's command for `key` is known not to work.
    pub(crate) fn require_working_command(&self, key: CommandKey) {
        if self.broken_commands.contains(&key) {
            abort_with_broken_command(key, "did not pass its control scenario");
        }
    }

    /// Runs the subject's command for `key`, and makes it the last command.
    pub(crate) fn run_subject_command(&mut self, key: CommandKey) -> &FinishedCommand {
        let finished = self.run_command(&self.get_subject_command(key));
        require_executed(key, finished);
        finished
    }

    /// As [`Self::run_subject_command`], and fails the step unless the exit code is 0.
    pub(crate) fn run_subject_command_successfully(&mut self, key: CommandKey) {
        let finished = self.run_subject_command(key);
        ensure(
            finished.get_exit_code() == 0,
            format!("`{key}` to exit 0"),
            finished,
        );
    }

    /// Returns the absolute path of the pidfile. Without one, the scenario ends as `n/a`.
    pub fn get_pidfile(&self) -> &Path {
        get_declared(self.pidfile.as_deref(), "pidfile")
    }

    /// Returns the pid in the pidfile, whether or not such a process exists.
    pub fn read_recorded_pid(&self) -> Option<i32> {
        parse_pid(&read_text(self.pidfile.as_ref()?).ok()?)
    }

    /// Makes `pid` the daemon, and exports it as `$PID`.
    pub(crate) fn set_daemon_pid(&mut self, pid: i32) {
        self.pid = Some(pid);
        self.env.insert("PID".into(), pid.to_string());
    }

    /// Reads a forking daemon's pid from the pidfile, once the previous daemon has exited. Only a
    /// live process of this scenario is accepted. The runner calls this before every step.
    pub fn refresh_daemon_pid(&mut self) {
        if self.subject.mode != Mode::Forking || self.pid.is_some_and(kernel::is_alive) {
            return;
        }
        if let Some(pid) = self.read_recorded_pid()
            && Some(pid) != self.bystander.as_ref().map(RunningCommand::get_pid)
            && kernel::is_alive(pid)
            && kernel::is_scenario_process(pid)
        {
            self.set_daemon_pid(pid);
        }
    }

    /// Returns the pid of the running daemon, waiting for one to appear.
    pub fn wait_for_daemon(&mut self) -> i32 {
        if self.subject.mode != Mode::Forking {
            let pid = self.pid.expect("no daemon has been started");
            ensure(
                kernel::is_alive(pid),
                "a running daemon",
                kernel::describe_process(pid),
            );
            return pid;
        }
        let expected = "a pidfile that names a running daemon";
        wait_until(expected, || {
            self.refresh_daemon_pid();
            if let Some(pid) = self.pid.filter(|pid| kernel::is_alive(*pid)) {
                return Ok(pid);
            }
            let running = kernel::list_scenario_processes();
            let text = read_text(self.get_pidfile()).unwrap_or_else(|error| error.to_string());
            let actual = format!("pidfile: {text:.80?}; running: {}", ProcessList(&running));
            // With no process left, nothing can write the pidfile.
            ensure(!running.is_empty(), expected, &actual);
            Err(actual)
        })
    }
}

/// Returns the value of the subject's optional `key`. Without it, the scenario ends as `n/a`.
pub(crate) fn get_declared<T>(value: Option<T>, key: impl std::fmt::Display) -> T {
    value.unwrap_or_else(|| abort_as_not_applicable(format!("the subject declares no `{key}`")))
}

/// Ends the scenario without a verdict if the shell could not run the subject's command for `key`.
pub(crate) fn require_executed(key: CommandKey, finished: &FinishedCommand) {
    if !finished.was_executed() {
        abort_with_broken_command(key, format!("cannot be run: {finished}"));
    }
}

/// Parses the first line of a pidfile.
pub(crate) fn parse_pid(text: &str) -> Option<i32> {
    text.lines().next()?.trim().parse().ok()
}

/// Reads at most 16 MiB of a file, decoded lossily. Does not block on a FIFO.
pub fn read_text(path: &Path) -> std::io::Result<String> {
    let file = fs::File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let mut bytes = Vec::new();
    file.take(16 << 20).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Returns the caller's `PATH` with the `sbin` directories, where most daemons are installed.
pub(crate) fn get_search_path() -> String {
    let path = std::env::var("PATH").unwrap_or("/usr/bin:/bin".into());
    format!("{path}:/usr/sbin:/sbin")
}
