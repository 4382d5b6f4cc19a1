//! The test daemon's start-up and main loop. It sends each client of `$PORT` one byte.

use std::fs::{self, File};
use std::io::{BufWriter, PipeWriter, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio, exit};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrIn, sockopt};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use signal_hook::consts::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use super::Fault::*;
use super::detach::{READY_REPORT, redirect_output_to_log};
use super::lock::{PIDFILE, acquire_lock, find_recorded_process};
use super::notify::{self, send_notification};
use super::{HEARTBEAT, is_any_on, read_port, sleep_ms, wait_until_gone};
use crate::{kernel, sys};

static CLIENT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Who is waiting for the daemon to become ready.
pub enum Parent {
    /// The `start` subcommand, which reads `pipe` until it is closed.
    Starter {
        pid: i32,
        pipe: PipeWriter,
    },
    Supervisor,
}

struct Daemon {
    /// `None` once readiness has been reported.
    parent: Option<Parent>,
    locks: Vec<File>,
    children: Vec<Pid>,
    output: BufWriter<Box<dyn Write>>,
}

/// Starts up, and serves until SIGTERM or SIGINT.
pub fn run_daemon(parent: Parent) -> anyhow::Result<()> {
    if Daemonizes.is_on() && sys::fork()?.is_parent() {
        return Ok(());
    }
    let output: Box<dyn Write> = if LogsToFile.is_on() {
        Box::new(File::create("daemon.log")?)
    } else {
        Box::new(std::io::stdout())
    };
    let mut daemon = Daemon {
        parent: Some(parent),
        locks: Vec::new(),
        children: Vec::new(),
        output: BufWriter::new(output),
    };
    let mut signals = daemon.start_up().inspect_err(|error| {
        if let Some(Parent::Starter { pipe, .. }) = &mut daemon.parent {
            let _ = write!(pipe, "{error:#}");
        }
    })?;
    for signal in signals.forever() {
        match signal {
            SIGTERM if IgnoresStop.is_off() => break,
            SIGINT if IgnoresInterrupt.is_off() => break,
            SIGHUP => reload_config(),
            SIGUSR1 if NeverReopensLog.is_off() => redirect_output_to_log()?,
            SIGUSR2 => daemon.spawn_child(Stdio::inherit()).map(drop)?,
            SIGWINCH => daemon.log_line("still here")?,
            SIGCHLD => daemon.reap_children()?,
            SIGCONT if ExitsOnContinue.is_on() => bail!("interrupted system call"),
            _ => {}
        }
    }
    daemon.shut_down()
}

impl Daemon {
    fn start_up(&mut self) -> anyhow::Result<Signals> {
        let mut handled = vec![SIGCHLD, SIGCONT, SIGUSR1, SIGUSR2, SIGWINCH];
        if NoTerminationHandlers.is_off() {
            handled.extend([SIGTERM, SIGINT]);
        }
        if !is_any_on([DiesOfHangup, NoSetsid]) {
            handled.push(SIGHUP);
        }
        let signals = Signals::new(handled)?;
        let had_pidfile = Path::new(PIDFILE).exists();
        ensure!(
            RefusesStalePidfile.is_off() || !had_pidfile,
            "{PIDFILE} exists"
        );
        ensure!(
            StartTrustsPidfile.is_off() || find_recorded_process().is_none(),
            "already running"
        );
        ensure!(
            NeedsHome.is_off() || std::env::var_os("HOME").is_some(),
            "HOME is not set"
        );
        let recorded_pid = match self.parent {
            Some(Parent::Starter { pid, .. }) if PidBeforeFork.is_on() => pid,
            _ => kernel::get_own_pid(),
        };

        self.report_early(ReadyBeforeChecks.is_on(), 0)?;
        fs::metadata("daemon.conf").context("cannot read daemon.conf")?;
        self.report_early(LatePidfile.is_on(), 2)?;
        self.report_early(FollowsSymlinkLate.is_on(), 300)?;
        self.locks.extend(acquire_lock(recorded_pid)?);
        fs::write(HEARTBEAT, "alive\n")?;
        self.report_early(LateListen.is_on(), 2)?;
        let listener = match bind_listener() {
            // The port would otherwise exclude a second instance in place of the faulty lock.
            Err(_) if is_any_on([NoLock, LockOnPidfileOnly]) => None,
            result => Some(result.context("cannot listen on $PORT")?),
        };
        if RelaysOnlyChildStderr.is_on() {
            std::mem::forget(self.spawn_child(Stdio::piped())?);
        }
        self.log_line(&format!("started as pid {}", kernel::get_own_pid()))?;
        self.report_readiness()?;

        notify::start_watchdog_thread();
        if let Some(listener) = listener {
            std::thread::spawn(move || serve_clients(&listener));
        }
        if ExitsAfterStaleStart.is_on() && had_pidfile {
            sleep_ms(20);
            bail!("the previous shutdown was not clean");
        }
        ensure!(
            ExitsOnEndOfInput.is_off() || std::io::stdin().read(&mut [0])? > 0,
            "end of input"
        );
        Ok(signals)
    }

    /// Does nothing after the first call.
    fn report_readiness(&mut self) -> anyhow::Result<()> {
        match self.parent.take() {
            Some(Parent::Starter { mut pipe, .. }) => Ok(pipe.write_all(READY_REPORT.as_bytes())?),
            Some(Parent::Supervisor) => notify::report_readiness(),
            None => Ok(()),
        }
    }

    /// If `is_faulty`, reports readiness, and continues `delay_ms` after the starter has exited.
    fn report_early(&mut self, is_faulty: bool, delay_ms: u64) -> anyhow::Result<()> {
        if is_faulty {
            let starter_pid = match self.parent {
                Some(Parent::Starter { pid, .. }) => Some(pid),
                _ => None,
            };
            self.report_readiness()?;
            if let Some(pid) = starter_pid {
                wait_until_gone(pid);
            }
            sleep_ms(delay_ms);
        }
        Ok(())
    }

    fn log_line(&mut self, line: &str) -> anyhow::Result<()> {
        writeln!(self.output, "{line}")?;
        if BuffersOutput.is_off() {
            ensure!(
                self.output.flush().is_ok() || ExitsOnClosedOutput.is_off(),
                "cannot write to stdout"
            );
        }
        Ok(())
    }

    fn spawn_child(&mut self, stderr: Stdio) -> anyhow::Result<std::process::Child> {
        let mut command = Command::new("sleep");
        if LeaksNotifySocket.is_off() {
            command.env_remove(notify::SOCKET_VARIABLE);
        }
        let child = command.arg("600").stderr(stderr).spawn()?;
        self.children.push(Pid::from_raw(child.id() as i32));
        Ok(child)
    }

    fn reap_children(&mut self) -> anyhow::Result<()> {
        if is_any_on([NeverReaps, ReapsOnlyOwnChildren]) {
            if ReapsOnlyOwnChildren.is_on() {
                let is_running = |pid: &Pid| {
                    waitpid(*pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
                };
                self.children.retain(is_running);
            }
            return Ok(());
        }
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && let Some(pid) = status.pid()
        {
            self.children.retain(|child| *child != pid);
            check_child_status(status)?;
            ensure!(ExitsWithAnyChild.is_off(), "a child exited");
            if ReapsOnePerSignal.is_on() {
                break;
            }
        }
        Ok(())
    }

    fn shut_down(self) -> anyhow::Result<()> {
        if NoStopping.is_off() {
            send_notification("STOPPING=1");
        }
        if StopReturnsEarly.is_on() {
            // The fault must show however late `stop` is scheduled.
            sleep_ms(60_000);
        }
        if StopReturnsJustEarly.is_on() {
            sleep_ms(10);
        }
        while WaitsForClients.is_on() && CLIENT_COUNT.load(Ordering::SeqCst) > 0 {
            sleep_ms(100);
        }
        if LeavesChild.is_off() {
            for &child in &self.children {
                kill(child, Signal::SIGKILL)?;
                check_child_status(waitpid(child, None)?)?;
            }
        }
        if LeavesPidfile.is_off() {
            fs::remove_file(PIDFILE)?;
        }
        ensure!(StopExitsNonzero.is_off(), "terminated");
        Ok(())
    }
}

fn check_child_status(status: WaitStatus) -> anyhow::Result<()> {
    let was_terminated = matches!(status, WaitStatus::Signaled(_, Signal::SIGTERM, _));
    ensure!(
        FailsWhenChildIsTerminated.is_off() || !was_terminated,
        "a child was terminated"
    );
    Ok(())
}

fn reload_config() {
    if ExitsSlowlyOnHangup.is_on() {
        sleep_ms(500);
        exit(0);
    }
    send_notification("RELOADING=1");
    if ReloadNeverReady.is_off() {
        send_notification("READY=1");
    }
}

fn bind_listener() -> anyhow::Result<TcpListener> {
    let fd = socket::socket(
        AddressFamily::Inet,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    socket::setsockopt(&fd, sockopt::ReuseAddr, &NoReuseAddress.is_off())?;
    socket::bind(fd.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, read_port()?))?;
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(fd.into())
}

fn serve_clients(listener: &TcpListener) {
    for mut stream in listener.incoming().flatten() {
        CLIENT_COUNT.fetch_add(1, Ordering::SeqCst);
        std::thread::spawn(move || {
            let result = stream
                .write_all(b"+")
                .and_then(|()| stream.read_to_end(&mut Vec::new()));
            if result.is_err() && ExitsOnClientReset.is_on() {
                exit(1);
            }
            CLIENT_COUNT.fetch_sub(1, Ordering::SeqCst);
        });
    }
}
