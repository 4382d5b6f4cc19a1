//! Gives a scenario a temporary directory and a process tree that no process can leave.
//!
//! ```text
//! runner ── launcher ── reaper ─┬─ steps ── commands
//!                               └─ adopted daemons
//! ```
//!
//! The reaper is pid 1 of private pid, mount and IPC namespaces where the kernel allows them, and a
//! subreaper elsewhere. When the steps end, or the runner dies, it kills all its descendants.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::Context;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};
use tempfile::TempDir;

use super::outcome::OUTPUT_FILE;
use crate::project::{get_programs, get_project};
use crate::{kernel, sys};

const SHARED_MEMORY_DIRECTORY: &str = "/dev/shm";

#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    Namespace,
    Subreaper,
}

impl Isolation {
    /// Creates the namespaces once, since containers and security modules refuse at different calls.
    pub fn detect() -> Self {
        let probe = fork_child(|| {
            unistd::dup2_stderr(File::create("/dev/null")?)?;
            enter_namespaces()?;
            wait_for_success(fork_child(mount_private_proc)?)
        });
        probe
            .and_then(wait_for_success)
            .map_or(Self::Subreaper, |()| Self::Namespace)
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Namespace => "in its own pid namespace",
            Self::Subreaper => "under its own subreaper",
        })
    }
}

/// Creates a temporary directory that other users can enter, since some daemons drop privileges.
pub fn create_temp_directory() -> anyhow::Result<TempDir> {
    let parent = std::env::temp_dir();
    let directory = parent
        .canonicalize()
        .and_then(tempfile::tempdir_in)
        .with_context(|| {
            format!(
                "cannot create a directory in {}; set TMPDIR",
                parent.display()
            )
        })?;
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755))?;
    Ok(directory)
}

pub struct Sandbox {
    /// The launcher, which exits once every process of the scenario has.
    pub pid: Pid,
    temp_directory: TempDir,
}

impl Sandbox {
    /// Calls `run_steps` with the temporary directory, in a new process below the reaper.
    pub fn launch(
        isolation: Isolation,
        run_steps: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let temp_directory = create_temp_directory()?;
        let path = temp_directory.path();
        let pid = fork_child(|| {
            let output = File::create(path.join(OUTPUT_FILE))?;
            unistd::dup2_stdout(&output)?;
            unistd::dup2_stderr(&output)?;
            unistd::setsid()?;
            if isolation == Isolation::Namespace {
                enter_namespaces()?;
            }
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            wait_for_success(fork_child(|| {
                run_reaper(isolation, path, || run_steps(path))
            })?)
        })?;
        Ok(Self {
            pid,
            temp_directory,
        })
    }

    pub fn get_directory(&self) -> &Path {
        self.temp_directory.path()
    }

    /// Removes the temporary directory, or prints its path if `keep` is true.
    pub fn clean_up(self, keep: bool) -> anyhow::Result<()> {
        let path = self.temp_directory.keep();
        if keep {
            super::print_line(format!("kept {}", path.display()));
        } else if fs::remove_dir_all(&path).is_err() {
            // The scenario removed permissions.
            std::process::Command::new("chmod")
                .args(["-R", "u+rwX"])
                .arg(&path)
                .status()?;
            fs::remove_dir_all(&path)
                .with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }
}

/// Runs `body` in a child process, which exits 0 if it succeeds and prints its error otherwise.
fn fork_child(body: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<Pid> {
    if let ForkResult::Parent { child } = sys::fork().context("cannot fork")? {
        return Ok(child);
    }
    // The child must neither return nor unwind: both would drop the parent's temporary directories.
    let result = catch_unwind(AssertUnwindSafe(|| {
        body().inspect_err(|error| eprintln!("{error:#}"))
    }));
    std::process::exit(i32::from(!matches!(result, Ok(Ok(())))))
}

fn wait_for_success(child: Pid) -> anyhow::Result<()> {
    let status = waitpid(child, None)?;
    anyhow::ensure!(
        status == WaitStatus::Exited(child, 0),
        "the sandbox failed: {status:?}"
    );
    Ok(())
}

/// The next child becomes pid 1. An ordinary user keeps their ids, and commands gain no privilege.
fn enter_namespaces() -> anyhow::Result<()> {
    let (uid, gid) = (unistd::geteuid(), unistd::getegid());
    if !uid.is_root() {
        unshare(CloneFlags::CLONE_NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    Ok(unshare(
        CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC,
    )?)
}

fn mount_private_proc() -> anyhow::Result<()> {
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    sys::mount_proc()?;
    // A one-digit pid would match in any text. Not every kernel has this per-namespace setting.
    let _ = fs::write("/proc/sys/kernel/ns_last_pid", "21000");
    Ok(())
}

/// Isolates POSIX shared memory, which an IPC namespace does not cover. Does nothing if the mount
/// would hide `temp_directory` or a program that the scenario needs.
fn mount_private_shared_memory(temp_directory: &Path) -> anyhow::Result<()> {
    let directory = Path::new(SHARED_MEMORY_DIRECTORY);
    let needed = [
        temp_directory.into(),
        std::env::current_exe()?,
        std::env::current_dir()?,
    ];
    if directory.is_dir()
        && !needed
            .iter()
            .chain(get_programs())
            .any(|path| path.starts_with(directory))
    {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        mount(
            Some("tmpfs"),
            directory,
            Some("tmpfs"),
            flags,
            Some("mode=1777"),
        )
        .with_context(|| format!("cannot mount a tmpfs on {SHARED_MEMORY_DIRECTORY}"))?;
    }
    Ok(())
}

fn run_reaper(
    isolation: Isolation,
    temp_directory: &Path,
    run_steps: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let awaited_signals = Signal::SIGCHLD | Signal::SIGTERM;
    awaited_signals.thread_block()?;
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    match isolation {
        Isolation::Namespace => {
            mount_private_proc()?;
            mount_private_shared_memory(temp_directory)?;
        }
        Isolation::Subreaper => prctl::set_child_subreaper(true)?,
    }
    let steps_pid = fork_child(|| {
        reset_inherited_state()?;
        run_steps()
    })?;
    'scenario: while awaited_signals.wait()? == Signal::SIGCHLD {
        let flags = WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED;
        while let Some(pid) = waitpid(None, Some(flags))
            .ok()
            .and_then(|status| status.pid())
        {
            if pid == steps_pid {
                break 'scenario;
            }
        }
    }
    // Only direct children are killed, since their pids cannot be reused before they are reaped.
    // Their children are then reparented here.
    let own_pid = kernel::get_own_pid();
    loop {
        for child in kernel::list_descendants(own_pid) {
            if child.ppid == own_pid {
                let _ = signal::kill(Pid::from_raw(child.pid), Signal::SIGKILL);
            }
        }
        if waitpid(None, None) == Err(Errno::ECHILD) {
            return Ok(());
        }
    }
}

/// Makes scenarios independent of the caller's umask, signal settings and open descriptors.
fn reset_inherited_state() -> anyhow::Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    // Rust ignores SIGPIPE in this process, and restores it in the commands that it spawns.
    for signal in Signal::iterator().filter(|signal| *signal != Signal::SIGPIPE) {
        sys::reset_signal(signal);
    }
    for (fd, _) in kernel::list_descriptors(kernel::get_own_pid()) {
        if fd > 2 {
            sys::set_close_on_exec(fd);
        }
    }
    if let Some(project) = get_project() {
        sys::set_insta_workspace_root(&project.directory);
    }
    Ok(SigSet::empty().thread_set_mask()?)
}
