//! All of the crate's `unsafe`: calls for which no library has a safe form.

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::unistd::ForkResult;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Linux has it; the libc crate does not name it on every target.
const F_SETSIG: libc::c_int = 10;

// The standard library looks this up as a weak symbol, and without it spawns by a full fork.
// Naming it makes the linker include it in a static binary.
#[used]
static SPAWN_IN_DIRECTORY: unsafe extern "C" fn(
    *mut libc::posix_spawn_file_actions_t,
    *const libc::c_char,
) -> libc::c_int = libc::posix_spawn_file_actions_addchdir_np;

/// Forks. Fails if the process has more than one thread.
pub fn fork() -> io::Result<ForkResult> {
    if std::fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("a process with threads cannot detach"));
    }
    // SAFETY: this is the only thread, so the child inherits no lock that is held.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// Exits a forked child without flushing buffers that it shares with its parent.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Closes the descriptors above 2 that were inherited. Listing procfs costs the same under any descriptor limit.
pub fn close_inherited_descriptors() -> io::Result<()> {
    let open = std::fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<i32> = open
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: Rust opens everything close-on-exec, so no value owns a descriptor without it.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == 0 {
                libc::close(fd);
            }
        }
    }
    Ok(())
}

/// Resets the signal state that survives `exec`: ignored dispositions and the mask.
pub fn reset_signals() -> io::Result<()> {
    extern "C" fn discard_signal(_: libc::c_int) {}
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: all zeroes is a valid `sigaction` (the default), and `discard_signal` does nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            // These duplicate the error that the system call returns. A handler, unlike SIG_IGN,
            // is not inherited across `exec`.
            if [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGIO].contains(&signal) {
                action.sa_sigaction = discard_signal as *const () as libc::sighandler_t;
                action.sa_flags = libc::SA_RESTART;
            } else if action.sa_sigaction == libc::SIG_IGN {
                action.sa_sigaction = libc::SIG_DFL;
            } else {
                continue;
            }
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

fn fcntl(fd: impl AsFd, command: libc::c_int, argument: libc::c_int) -> nix::Result<()> {
    // SAFETY: the descriptor is open, and every command used here takes an integer.
    Errno::result(unsafe { libc::fcntl(fd.as_fd().as_raw_fd(), command, argument) }).map(drop)
}

/// While `is_enabled`, the kernel sends SIGKILL to this process group when the last reader of `pipe` closes.
pub fn set_kill_on_reader_close(pipe: impl AsFd, is_enabled: bool) -> nix::Result<()> {
    fcntl(&pipe, libc::F_SETOWN, -nix::unistd::getpgrp().as_raw())?;
    fcntl(&pipe, F_SETSIG, libc::SIGKILL)?;
    fcntl(
        &pipe,
        libc::F_SETFL,
        if is_enabled { libc::O_ASYNC } else { 0 },
    )
}

/// Returns whether any process has `file` open for writing, or `None` if the kernel refuses a lease.
pub fn has_writer(file: impl AsFd) -> Option<bool> {
    // A lease that is broken while it is held raises this signal, which by default does nothing.
    fcntl(&file, F_SETSIG, libc::SIGURG).ok()?;
    match fcntl(&file, libc::F_SETLEASE, libc::F_RDLCK) {
        // Closing would not release it: a command being spawned shares the descriptor for a moment.
        Ok(()) => fcntl(&file, libc::F_SETLEASE, libc::F_UNLCK)
            .map(|()| false)
            .ok(),
        Err(Errno::EAGAIN) => Some(true),
        Err(_) => None,
    }
}
/// The limit on descriptors before [`raise_descriptor_limit`] changed it.
static ORIGINAL_DESCRIPTOR_LIMIT: std::sync::OnceLock<rustix::process::Rlimit> =
    std::sync::OnceLock::new();

/// Raises the soft limit on descriptors to the hard limit, or to `max_count` if that is lower.
/// [`spawn_session`] gives its children the original limit, because `select` fails above 1,024.
pub fn raise_descriptor_limit(max_count: u64) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let original = getrlimit(Resource::Nofile);
    let count = max_count.min(original.maximum.unwrap_or(u64::MAX));
    let raised = Rlimit {
        current: Some(count),
        ..original
    };
    if original.current.is_some_and(|current| current < count)
        && setrlimit(Resource::Nofile, raised).is_ok()
    {
        let _ = ORIGINAL_DESCRIPTOR_LIMIT.set(original);
    }
}

/// The IDs that a new process switches to.
#[derive(Clone, Copy)]
pub struct Credentials<'a> {
    /// The real, effective and saved user ID.
    pub uid: u32,
    /// The real, effective and saved group ID.
    pub gid: u32,
    /// The supplementary group IDs.
    pub groups: &'a [u32],
}

/// The parameters of [`spawn_session`]. Every descriptor must be above 2.
pub struct SpawnRequest<'a> {
    /// The paths to try in order, as in a search of `PATH`.
    pub programs: &'a [std::ffi::CString],
    /// `argv`, including the program's name.
    pub arguments: &'a [&'a std::ffi::CStr],
    /// `NAME=VALUE` entries.
    pub environment: &'a [&'a std::ffi::CStr],
    /// `None` inherits the caller's. It is entered after `credentials` are applied.
    pub working_directory: Option<&'a std::ffi::CStr>,
    /// `None` inherits the caller's.
    pub credentials: Option<Credentials<'a>>,
    /// `None` is `/dev/null`.
    pub stdin: Option<std::os::fd::BorrowedFd<'a>>,
    /// The child's descriptor 1.
    pub stdout: std::os::fd::BorrowedFd<'a>,
    /// The child's descriptor 2.
    pub stderr: std::os::fd::BorrowedFd<'a>,
}

/// The step of [`spawn_session`] that failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpawnStep {
    /// Creating the process, its session or its descriptors.
    Setup,
    /// Applying `credentials`.
    Credentials,
    /// Entering `working_directory`.
    WorkingDirectory,
    /// `execve`.
    Exec,
}

/// A child that [`spawn_session`] started. The caller must reap it.
pub struct SpawnedProcess {
    /// Also the ID of its session and process group.
    pub pid: rustix::process::Pid,
    /// Readable once the process has exited.
    pub pidfd: std::os::fd::OwnedFd,
    /// The index in `programs` of the path that was executed.
    pub program_index: usize,
}

/// The memory that the caller of [`spawn_session`] shares with the child until `execve`.
struct SpawnContext<'a> {
    request: &'a SpawnRequest<'a>,
    argv: Vec<*const libc::c_char>,
    envp: Vec<*const libc::c_char>,
    program_index: usize,
    error: Option<(SpawnStep, io::Error)>,
}

/// Starts a program as the leader of a new session, with an empty signal mask, at the cost of a
/// `vfork`. `std::process::Command` needs a full `fork` for a session or supplementary groups, and
/// `posix_spawn` cannot change the user.
pub fn spawn_session(request: &SpawnRequest) -> Result<SpawnedProcess, (SpawnStep, io::Error)> {
    use nix::sys::signal::SigmaskHow;
    use std::os::fd::FromRawFd;

    extern "C" fn run_child(context: *mut libc::c_void) -> libc::c_int {
        // SAFETY: the pointer is to the parent's `SpawnContext`, and the parent thread is suspended
        // until this process calls `execve` or exits.
        let context = unsafe { &mut *context.cast::<SpawnContext>() };
        context.error = Some(execute_program(context));
        127
    }

    let to_pointers = |strings: &[&std::ffi::CStr]| {
        let pointers = strings.iter().map(|string| string.as_ptr());
        pointers.chain([std::ptr::null()]).collect()
    };
    let mut context = SpawnContext {
        request,
        argv: to_pointers(request.arguments),
        envp: to_pointers(request.environment),
        program_index: 0,
        error: None,
    };
    let mut stack = std::mem::MaybeUninit::<[u128; 2048]>::uninit();
    let mut raw_pidfd: libc::c_int = -1;
    let signal_mask = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(|errno| (SpawnStep::Setup, errno.into()))?;
    // SAFETY: CLONE_VFORK suspends this thread while the child uses `stack` and `context`. The child
    // only makes system calls, and needs far less than the 32 KiB below the aligned top of `stack`.
    let raw_pid = Errno::result(unsafe {
        libc::clone(
            run_child,
            stack.as_mut_ptr().add(1).cast(),
            libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::SIGCHLD,
            (&raw mut context).cast(),
            &raw mut raw_pidfd,
        )
    });
    let _ = signal_mask.thread_set_mask();
    let raw_pid = raw_pid.map_err(|errno| (SpawnStep::Setup, errno.into()))?;
    // A kernel before Linux 5.2 ignores CLONE_PIDFD.
    let (Some(pid), 0..) = (rustix::process::Pid::from_raw(raw_pid), raw_pidfd) else {
        return Err((SpawnStep::Setup, Errno::ENOSYS.into()));
    };
    // SAFETY: the kernel created this descriptor for the call above, so nothing else owns it.
    let pidfd = unsafe { std::os::fd::OwnedFd::from_raw_fd(raw_pidfd) };
    if let Some(error) = context.error {
        let options = rustix::process::WaitOptions::empty();
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(pid), options));
        return Err(error);
    }
    Ok(SpawnedProcess {
        pid,
        pidfd,
        program_index: context.program_index,
    })
}

/// The child's part of [`spawn_session`]. Returns only on failure. It runs in the parent's memory,
/// so it must not allocate, lock or panic.
fn execute_program(context: &mut SpawnContext) -> (SpawnStep, io::Error) {
    use rustix::thread::{Gid, Uid};

    let request = context.request;
    // SAFETY: these calls change only the child's own signal and descriptor tables, and the
    // descriptors of `request` are open.
    let is_set_up = unsafe {
        // The handlers of the first four would record a request to the parent in the shared memory.
        // Rust's runtime ignores SIGPIPE, which `execve` would preserve.
        use libc::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE] {
            libc::signal(signal, libc::SIG_DFL);
        }
        let stdin = match request.stdin {
            Some(stdin) => libc::dup2(stdin.as_raw_fd(), 0),
            None => {
                libc::close(0);
                libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY)
            }
        };
        stdin == 0
            && libc::dup2(request.stdout.as_raw_fd(), 1) == 1
            && libc::dup2(request.stderr.as_raw_fd(), 2) == 2
            && libc::setsid() != -1
    };
    if !is_set_up {
        return (SpawnStep::Setup, io::Error::last_os_error());
    }
    if let Some(limit) = ORIGINAL_DESCRIPTOR_LIMIT.get() {
        let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, *limit);
    }
    if let Some(Credentials { uid, gid, groups }) = request.credentials {
        // SAFETY: `Gid` is a transparent wrapper of `u32`.
        let groups: &[Gid] =
            unsafe { std::slice::from_raw_parts(groups.as_ptr().cast(), groups.len()) };
        let (uid, gid) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid));
        // The C library's functions would apply the IDs to all of the parent's threads.
        let switched = rustix::thread::set_thread_groups(groups)
            .and_then(|()| rustix::thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid));
        if let Err(errno) = switched {
            return (SpawnStep::Credentials, errno.into());
        }
    }
    if let Some(path) = request.working_directory
        && let Err(errno) = rustix::process::chdir(path)
    {
        return (SpawnStep::WorkingDirectory, errno.into());
    }
    let _ = SigSet::empty().thread_set_mask();
    let mut error = Errno::ENOENT;
    for (index, program) in request.programs.iter().enumerate() {
        context.program_index = index;
        // SAFETY: both arrays end with a null pointer, and their strings outlive the call.
        unsafe {
            libc::execve(
                program.as_ptr(),
                context.argv.as_ptr(),
                context.envp.as_ptr(),
            )
        };
        match Errno::last() {
            Errno::ENOENT | Errno::ENOTDIR | Errno::ESTALE => {}
            Errno::EACCES => error = Errno::EACCES,
            other => return (SpawnStep::Exec, other.into()),
        }
    }
    (SpawnStep::Exec, error.into())
}

/// Returns freed heap memory to the kernel. Only glibc keeps it.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim has no preconditions, and is thread-safe.
    unsafe {
        libc::malloc_trim(0);
    }
}
