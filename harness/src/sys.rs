//! All of the crate's `unsafe`.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{self, ForkResult, Uid};

/// Forks. Fails if the process has more than one thread.
pub fn fork() -> std::io::Result<ForkResult> {
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(std::io::Error::other("a process with threads cannot fork"));
    }
    // SAFETY: this is the only thread, so the child inherits no held lock.
    Ok(unsafe { unistd::fork() }?)
}

/// Restores the default disposition of `target`. The kernel refuses SIGKILL and SIGSTOP, harmlessly.
pub fn reset_signal(target: Signal) {
    // SAFETY: the default disposition runs no code of this process.
    let _ = unsafe { signal(target, SigHandler::SigDfl) };
}

/// Sets `FD_CLOEXEC` on `fd`, if it is open.
pub fn set_close_on_exec(fd: i32) {
    // SAFETY: only a flag is set, and a closed descriptor gives EBADF.
    unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
}

/// Tells insta where the workspace is; otherwise it runs `cargo metadata` in every scenario.
/// Must be called directly after a fork.
pub fn set_insta_workspace_root(directory: &Path) {
    // SAFETY: a freshly forked process has one thread.
    unsafe { std::env::set_var("INSTA_WORKSPACE_ROOT", directory) };
}

/// Makes the command's process a session leader, as service managers and container runtimes do.
pub fn set_new_session(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(unistd::setsid().map(drop)?)) };
}

/// Gives the command, which must be spawned in a new pid namespace, a `/proc` for that namespace.
/// The process then switches to `uid`.
pub fn set_private_proc(command: &mut Command, uid: Uid) {
    let prepare = move || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount_proc()?;
        Ok(unistd::setresuid(uid, uid, uid)?)
    };
    // SAFETY: the closure makes three system calls and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Mounts the current pid namespace's procfs on `/proc`.
pub fn mount_proc() -> nix::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), flags, None::<&str>)
}
