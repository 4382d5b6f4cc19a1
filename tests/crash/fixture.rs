//! A directory in which one poller after another runs the same job.

use rustix::process::{Pid, Signal, kill_process};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

const WAIT_TIMEOUT: Duration = Duration::from_mins(2);
const LOG_TAIL_BYTES: usize = 2000;

/// A job, as its flags. A trailing `--shell` runs the command as the first stage of a pipe.
#[derive(Clone, Copy)]
pub struct Job(pub &'static str);

impl Job {
    pub fn has_flags(self, flags: &str) -> bool {
        self.0.contains(flags)
    }

    fn get_count(self, flag: &str) -> usize {
        let mut arguments = self.0.split(' ').skip_while(|argument| *argument != flag);
        arguments.nth(1).map_or(1, |count| count.parse().unwrap())
    }

    /// Returns how many items can run at once.
    pub fn get_concurrency(self) -> usize {
        self.get_count("--parallel") * self.get_count("--batch")
    }

    pub fn claims_files(self) -> bool {
        self.has_flags("--dir") && !self.has_flags("--after keep")
    }

    /// Returns true if the command changes some of its inputs. In a batch, one item's failure
    /// would fail every edited input.
    pub fn edits_inputs(self) -> bool {
        self.claims_files() && !self.has_flags("--batch")
    }
}

pub struct Fixture {
    directory: tempfile::TempDir,
    pub job: Job,
    pub items: Vec<String>,
    /// The number of pollers that were started. A command inherits its poller's number.
    pub generation: usize,
}

impl Fixture {
    pub fn new(job: Job) -> Self {
        let fixture = Self {
            directory: tempfile::tempdir().unwrap(),
            job,
            items: Vec::new(),
            generation: 0,
        };
        for name in ["in", "killed", "attempted", "locks"] {
            fs::create_dir(fixture.resolve_path(name)).unwrap();
        }
        fixture.write_file("command.sh", include_str!("command.sh"));
        fixture.write_file("listing", "");
        fixture.write_file("journal", "");
        fixture
    }

    pub fn resolve_path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns an empty string if the file does not exist.
    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.resolve_path(name)).unwrap_or_default()
    }

    /// Returns an empty set if the directory does not exist.
    pub fn list_names(&self, directory: &str) -> BTreeSet<String> {
        let entries = fs::read_dir(self.resolve_path(directory))
            .into_iter()
            .flatten();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    /// Replaces the file atomically.
    pub fn write_file(&self, name: &str, text: &str) {
        fs::write(self.resolve_path("upload"), text).unwrap();
        fs::rename(self.resolve_path("upload"), self.resolve_path(name)).unwrap();
    }

    pub fn add_item(&mut self, name: String) {
        self.items.push(name.clone());
        if !self.job.has_flags("--dir") {
            return self.write_file("listing", &(self.items.join("\n") + "\n"));
        }
        self.write_file(&format!("in/{name}"), &format!("{name}\n"));
        if self.job.has_flags("--sidecar") {
            self.write_file(&format!("in/{name}.ok"), "");
        }
    }

    /// Starts a poller with further `flags`, under the command `wrapper`.
    pub fn start_poller(&mut self, wrapper: &[&str], flags: &[&str]) -> Poller {
        self.generation += 1;
        let source = if self.job.has_flags("--dir") {
            ["--settle", "0", "--interval", "1h"]
        } else {
            ["--list-command", "cat listing", "--interval", "10ms"]
        };
        let command: &[_] = if self.job.has_flags("--shell") {
            &[r#"sh command.sh "$@" | cat"#]
        } else {
            &["--", "sh", "command.sh"]
        };
        let log_path = self.resolve_path("log");
        let log = fs::File::create(&log_path).unwrap();
        let child = Command::new("env")
            .args(wrapper)
            .args([env!("CARGO_BIN_EXE_poll"), "start"])
            .args(source)
            // An item that is running at as many crashes as it has attempts fails.
            .args("--attempts 1000 --retry-delay 0 --output-dir results".split(' '))
            .args(flags)
            .args(self.job.0.split_whitespace())
            .args(command)
            .current_dir(self.directory.path())
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("GENERATION", self.generation.to_string())
            .envs(
                self.job
                    .has_flags("--sidecar")
                    .then_some(("HAS_SIDECAR", "yes")),
            )
            .envs(self.job.edits_inputs().then_some(("MAY_EDIT", "yes")))
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        Poller { child, log_path }
    }

    /// Runs a poller until no item is left.
    pub fn drain_items(&mut self) {
        self.start_poller(&[], &["--once"]).wait_for_exit();
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.directory.disable_cleanup(true);
            eprintln!("the fixture is kept in {}", self.directory.path().display());
        }
    }
}

/// A running poller, which is killed when this is dropped.
pub struct Poller {
    child: Child,
    log_path: PathBuf,
}

impl Poller {
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until `condition` holds. Panics if the poller exits first.
    pub fn wait_until(&mut self, condition: impl FnMut() -> bool) {
        let status = self.wait_for_exit_or(condition);
        assert_eq!(status, None, "the poller exited:\n{}", self.read_log_tail());
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.wait_for_exit_or(|| false).unwrap()
    }

    fn wait_for_exit_or(&mut self, mut condition: impl FnMut() -> bool) -> Option<ExitStatus> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let status = self.child.try_wait().unwrap();
            if status.is_some() || condition() {
                return status;
            }
            assert!(
                Instant::now() < deadline,
                "no progress within {WAIT_TIMEOUT:?}:\n{}",
                self.read_log_tail()
            );
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn read_log_tail(&self) -> String {
        let log = fs::read_to_string(&self.log_path).unwrap();
        log[log.floor_char_boundary(log.len().saturating_sub(LOG_TAIL_BYTES))..].to_owned()
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
