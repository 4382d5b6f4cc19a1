//! The files through which the poller and a Slurm job communicate. They are in
//! `.slurm/ITEM_ID.RUN_ID`, beside `{out}` on shared storage, and private to the poller's user.
//!
//! | File | Writer | Content |
//! |---|---|---|
//! | `invocation` | poller | NUL-terminated `KIND=VALUE` records: arguments, variables, paths |
//! | `stdin` | poller | The command's input, if it has any |
//! | `lock` | either | The id of the job that executes the run, or `revoked`. Created exclusively |
//! | `output` | job | The command's stdout and stderr |
//! | `status` | job | See [`RunStatus`]. Written last |
//! | `cancelled` | poller | Empty. A forced stop has cancelled the run |
//!
//! Every method blocks for as long as the storage does.

use super::queue::SlurmJobId;
use crate::config::Job;
use crate::executor::output::Transcript;
use crate::executor::{RunRequest, arguments};
use crate::fs::dir::ignore_not_found;
use crate::model::RunId;
use crate::state::log::Log;
use crate::util::text::PathContext;
use anyhow::Result;
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The exit code of the batch script if its node cannot see the run directory.
pub const EXIT_RUN_DIRECTORY_MISSING: i32 = 201;
const PARENT_NAME: &str = ".slurm";
const REVOKED: &str = "revoked";
/// The age from which a finished run directory whose `{out}` has gone is deleted.
const ORPHAN_AGE: Duration = Duration::from_hours(1);
/// A bound on the files that are read whole. An invocation holds at most one command line.
const MAX_FILE_BYTES: u64 = 16 << 20;
const STORAGE_HINT: &str = "check the shared storage";

/// The content of the status file.
#[derive(Clone, Debug, PartialEq)]
pub enum RunStatus {
    /// `exit CODE MILLISECONDS`: the command has exited, and after 0 its results are flushed.
    Exited {
        /// The exit code, or 128 plus the number of the signal that killed it.
        code: u8,
        /// The command's run time.
        duration: Duration,
    },
    /// `missing-path PATH`: the command was not started.
    MissingPath(PathBuf),
    /// `missing-program PATH`: the command was not started.
    MissingProgram(PathBuf),
    /// `corrupt-invocation PATH`: the digest differs, and the command was not started.
    CorruptInvocation(PathBuf),
}

impl RunStatus {
    fn parse_content(content: &[u8]) -> Option<Self> {
        let mut fields = content.strip_suffix(b"\n")?.splitn(2, |&byte| byte == b' ');
        let (kind, value) = (fields.next()?, fields.next()?);
        let path = PathBuf::from(OsStr::from_bytes(value));
        match kind {
            b"exit" => {
                let (code, milliseconds) = str::from_utf8(value).ok()?.split_once(' ')?;
                Some(Self::Exited {
                    code: code.parse().ok()?,
                    duration: Duration::from_millis(milliseconds.parse().ok()?),
                })
            }
            b"missing-path" => Some(Self::MissingPath(path)),
            b"missing-program" => Some(Self::MissingProgram(path)),
            b"corrupt-invocation" => Some(Self::CorruptInvocation(path)),
            _ => None,
        }
    }
}

/// Who holds a run's lock file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockOwner {
    /// No job has executed the run, and none can.
    Poller,
    /// A job, whose id is `None` if it has not been written completely.
    Job(Option<SlurmJobId>),
}

/// The path of one run's directory, which need not exist.
pub struct RunDirectory {
    /// Absolute.
    pub path: PathBuf,
}

impl RunDirectory {
    /// Returns the directory of `run`, whose first item is `item_id`.
    pub fn new(output_directory: &Path, item_id: &str, run: RunId) -> Self {
        let parent = output_directory.with_file_name(PARENT_NAME);
        Self {
            path: parent.join(format!("{item_id}.{}", run.0)),
        }
    }

    /// Returns the directory of another run of `item_id` in the same parent, if there is one.
    pub fn find_other_run(&self, item_id: &str) -> Option<Self> {
        let mut entries = fs::read_dir(self.path.parent()?).ok()?.flatten();
        let prefix = format!("{item_id}.");
        let entry =
            entries.find(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()))?;
        Some(Self { path: entry.path() })
    }

    /// Creates the directory with the command of `request`, replacing any that exists. Returns
    /// the SHA-256 digest of the invocation file, in hex.
    pub fn write_invocation(&self, job: &Job, request: &RunRequest) -> Result<String> {
        let write_files = || {
            let stdin = arguments::format_stdin(job, &request.inputs);
            let stdin_path = stdin.as_ref().map(|_| self.path.join("stdin"));
            let invocation = format_invocation(job, request, stdin_path.as_deref())?;
            ignore_not_found(fs::remove_dir_all(&self.path))?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.path)?;
            if let Some(stdin) = stdin {
                self.create_file("stdin", &stdin)?;
            }
            self.create_file("invocation", &invocation)?;
            io::Result::Ok(hex::encode(Sha256::digest(&invocation)))
        };
        write_files().with_path_context("write", &self.path, STORAGE_HINT)
    }

    /// Returns `None` if the status file is absent, or not yet visible in full.
    pub fn read_status(&self) -> Result<Option<RunStatus>> {
        // Opening the directory makes an NFS client revalidate its cached lookups in it.
        let _ = fs::read_dir(&self.path);
        Ok(self
            .read_file("status")?
            .and_then(|content| RunStatus::parse_content(&content)))
    }

    /// Returns `None` if no lock file is visible.
    pub fn read_lock(&self) -> Result<Option<LockOwner>> {
        let parse_owner = |content: Vec<u8>| match String::from_utf8_lossy(&content).as_ref() {
            REVOKED => LockOwner::Poller,
            text => LockOwner::Job(text.strip_suffix('\n').and_then(|id| id.parse().ok())),
        };
        Ok(self.read_file("lock")?.map(parse_owner))
    }

    /// Takes the lock unless a job has it, and returns its owner. The server decides, whatever
    /// this host has cached. Returns `None` if the directory does not exist.
    pub fn revoke_run(&self) -> Result<Option<LockOwner>> {
        match self.create_file("lock", REVOKED.as_bytes()) {
            Ok(()) => Ok(Some(LockOwner::Poller)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Ok(self.read_lock()?.or(Some(LockOwner::Job(None))))
            }
            Err(error) => Err(error).with_path_context("write", &self.path, STORAGE_HINT),
        }
    }

    /// Records that the run is cancelled, for a later poller.
    pub fn mark_cancelled(&self) -> io::Result<()> {
        self.create_file("cancelled", b"")
    }

    /// Returns true after `mark_cancelled`.
    pub fn is_cancelled(&self) -> bool {
        self.path.join("cancelled").exists()
    }

    /// Logs the command's output under `label`, in constant memory, and returns its tail.
    pub fn log_output(&self, label: &str, log: &Log) -> String {
        let mut transcript = Transcript::new(label);
        if let Ok(mut file) = self.open_file("output") {
            let mut chunk = [0; 16 * 1024];
            while let Ok(length @ 1..) = file.read(&mut chunk) {
                transcript.append_bytes(&chunk[..length], log);
            }
        }
        transcript.take_tail(log)
    }

    /// Deletes the directory. What cannot be deleted is left to `remove_parent`.
    pub fn remove_files(&self) {
        let _ = fs::remove_dir_all(&self.path);
    }

    /// Deletes `.slurm` if it is empty, apart from the directories of runs whose poller died
    /// between recording the result and deleting them. Other jobs may have runs in it.
    pub fn remove_parent(&self) {
        let Some(parent) = self.path.parent() else {
            return;
        };
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let sibling = Self { path: entry.path() };
            if sibling.is_orphaned().unwrap_or(false) {
                sibling.remove_files();
            }
        }
        let _ = fs::remove_dir(parent);
    }

    /// `{out}` is published or discarded only after the run's result is in the ledger.
    fn is_orphaned(&self) -> Option<bool> {
        let status = fs::symlink_metadata(self.path.join("status")).ok()?;
        if status.modified().ok()?.elapsed().ok()? < ORPHAN_AGE {
            return Some(false);
        }
        let invocation = self.read_file("invocation").ok()??;
        let mut records = invocation.split(|&byte| byte == 0);
        let output_directory = records.find_map(|record| record.strip_prefix(b"out="))?;
        Some(!fs::exists(OsStr::from_bytes(output_directory)).ok()?)
    }

    /// Creates the file `name` exclusively. Closing it makes it visible to other hosts.
    fn create_file(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let mut options = File::options();
        options.write(true).create_new(true).mode(0o600);
        options.open(self.path.join(name))?.write_all(content)
    }

    /// Follows no symbolic link, and does not wait for the writer of a FIFO.
    fn open_file(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
        File::options()
            .read(true)
            .custom_flags(flags.bits().cast_signed())
            .open(self.path.join(name))
    }

    fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let result = self.open_file(name).and_then(|file| {
            let mut content = Vec::new();
            file.take(MAX_FILE_BYTES).read_to_end(&mut content)?;
            Ok(content)
        });
        ignore_not_found(result).with_path_context("read", self.path.join(name), STORAGE_HINT)
    }
}

/// Serializes the command that the local executor would run, for `batch_script.sh`.
fn format_invocation(
    job: &Job,
    request: &RunRequest,
    stdin_path: Option<&Path>,
) -> io::Result<Vec<u8>> {
    let command = arguments::build_run_command(job, &request.inputs, &request.output_directory);
    let mut invocation = Vec::new();
    let mut add_record = |kind: &str, value: &OsStr| {
        if value.as_bytes().contains(&0) {
            return Err(io::Error::other("an argument or variable has a NUL byte"));
        }
        invocation.extend([kind.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
        Ok(())
    };
    let working_directory = command.get_current_dir().unwrap_or(Path::new("."));
    add_record("out", request.output_directory.as_ref())?;
    add_record("cwd", std::path::absolute(working_directory)?.as_ref())?;
    for input in &request.inputs {
        if let Some(input_path) = input.item.get_path() {
            add_record("require", std::path::absolute(input_path)?.as_ref())?;
        }
    }
    if let Some(stdin_path) = stdin_path {
        add_record("stdin", stdin_path.as_ref())?;
    }
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => add_record("set", &[name, value].join(OsStr::new("=")))?,
            None => add_record("unset", name)?,
        }
    }
    for argument in std::iter::once(command.get_program()).chain(command.get_args()) {
        add_record("argument", argument)?;
    }
    Ok(invocation)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_run_directory(workspace: &Path, run: i64) -> RunDirectory {
        let directory = RunDirectory::new(&workspace.join("a.out"), "a", RunId(run));
        fs::create_dir_all(&directory.path).unwrap();
        directory
    }

    #[test]
    fn partial_status_is_not_a_status() {
        let content = b"exit 0 1500\n";
        let expected = RunStatus::Exited {
            code: 0,
            duration: Duration::from_millis(1500),
        };
        assert_eq!(RunStatus::parse_content(content), Some(expected));
        for length in 0..content.len() {
            assert_eq!(RunStatus::parse_content(&content[..length]), None);
        }
    }

    #[test]
    fn lock_has_one_owner() {
        let workspace = tempfile::tempdir().unwrap();
        let revoked = create_run_directory(workspace.path(), 1);
        assert_eq!(revoked.revoke_run().unwrap(), Some(LockOwner::Poller));
        assert_eq!(revoked.revoke_run().unwrap(), Some(LockOwner::Poller));

        let started = create_run_directory(workspace.path(), 2);
        started.create_file("lock", b"42\n").unwrap();
        let expected = Some(LockOwner::Job(Some(42)));
        assert_eq!(started.revoke_run().unwrap(), expected);

        started.remove_files();
        assert_eq!(started.revoke_run().unwrap(), None);
    }

    #[test]
    fn only_old_runs_without_output_directory_are_orphans() {
        let workspace = tempfile::tempdir().unwrap();
        let create_finished_run = |run, output_directory: &Path, age| {
            let directory = create_run_directory(workspace.path(), run);
            let invocation = format!("out={}\0", output_directory.display());
            fs::write(directory.path.join("invocation"), invocation).unwrap();
            let status = File::create(directory.path.join("status")).unwrap();
            status
                .set_modified(std::time::SystemTime::now() - age)
                .unwrap();
            directory
        };
        let published = workspace.path().join("published.out");
        let orphan = create_finished_run(1, &published, 2 * ORPHAN_AGE);
        let recent = create_finished_run(2, &published, Duration::ZERO);
        let unrecorded = create_finished_run(3, workspace.path(), 2 * ORPHAN_AGE);
        orphan.remove_parent();
        let actual = [orphan, recent, unrecorded].map(|directory| directory.path.exists());
        assert_eq!(actual, [false, true, true]);
    }
}
