//! The service manager's side of sd_notify(3).

use std::io::IoSliceMut;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use cucumber::{given, then};
use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, setsockopt, sockopt,
};
use procfs::process::{Process, StatFlags};

use super::foreground::{assert_has_not_exited, launch_daemon};
use super::lifecycle::DaemonChildren;
use super::races::{assert_ready_when_suspended, suspend_scenario_processes};
use crate::check::{abort_as_not_applicable, ensure, fail, require, retry_within, wait_until};
use crate::kernel;
use crate::subject::CommandKey;
use crate::world::World;

const READY: &str = "READY=1";
const FLUSH_MARKER: &str = "X_DAEMON_CHECK_FLUSH=1";
const SOCKET_VARIABLE: &str = "NOTIFY_SOCKET";

#[derive(Clone, Copy, Default, PartialEq)]
enum SocketKind {
    #[default]
    Path,
    Abstract,
    /// `NOTIFY_SOCKET` is not set.
    Absent,
}

/// One `NAME=VALUE` line of a datagram.
struct Assignment {
    text: String,
    sender_pid: Option<i32>,
    /// The processes that were suspended on its arrival.
    suspended_pids: Vec<i32>,
}

#[derive(Default)]
struct ServiceManager {
    socket_kind: SocketKind,
    watchdog_timeout: Option<Duration>,
    suspends_on_ready: bool,
    /// Each instance of the daemon gets its own socket.
    socket_count: usize,
    /// For the instance started last.
    receiver: Option<Receiver<Assignment>>,
    assignments: Vec<Assignment>,
}

impl ServiceManager {
    fn list_assignments(&mut self) -> Vec<&str> {
        self.assignments
            .extend(self.receiver.iter().flat_map(Receiver::try_iter));
        self.assignments
            .iter()
            .map(|assignment| assignment.text.as_str())
            .collect()
    }

    fn count_assignments(&mut self, text: &str) -> usize {
        self.list_assignments()
            .into_iter()
            .filter(|actual| *actual == text)
            .count()
    }

    fn get_ready_assignment(&self) -> &Assignment {
        let found = self
            .assignments
            .iter()
            .find(|assignment| assignment.text == READY);
        found.expect("the daemon has reported READY=1")
    }
}

/// Returns the socket's name for the instance started last.
fn get_socket_name(world: &mut World) -> String {
    let file_name = format!("notify{}", world.get_state::<ServiceManager>().socket_count);
    world.root.with_file_name(file_name).display().to_string()
}

/// Binds a notification socket and names it in the environment of `command`, the daemon.
pub fn configure_command(world: &mut World, command: &mut Command) {
    world.get_state::<ServiceManager>().socket_count += 1;
    // The scenario's directory makes an abstract name unique too.
    let name = get_socket_name(world);
    let manager = world.get_state::<ServiceManager>();
    let (address, variable) = match manager.socket_kind {
        SocketKind::Path => (SocketAddr::from_pathname(&name), name.clone()),
        SocketKind::Abstract => (SocketAddr::from_abstract_name(&name), format!("@{name}")),
        SocketKind::Absent => return,
    };
    let socket = address.and_then(|address| UnixDatagram::bind_addr(&address));
    let socket =
        socket.unwrap_or_else(|error| panic!("cannot bind {name}: {error}; use a shorter TMPDIR"));
    setsockopt(&socket, sockopt::PassCred, &true).expect("the socket is open");
    if manager.socket_kind == SocketKind::Path {
        // As with systemd's socket, a daemon may notify after dropping privileges.
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o777);
        std::fs::set_permissions(&name, permissions).expect("the scenario owns the socket");
    }
    command.env(SOCKET_VARIABLE, variable);
    if let Some(timeout) = manager.watchdog_timeout {
        command.env("WATCHDOG_USEC", timeout.as_micros().to_string());
    }
    let (sender, receiver) = mpsc::channel();
    (manager.receiver, manager.assignments) = (Some(receiver), Vec::new());
    let mut suspends_on_ready = manager.suspends_on_ready;
    std::thread::spawn(move || {
        while let Ok((datagram, sender_pid)) = receive_datagram(&socket) {
            for text in datagram.lines().map(String::from) {
                let mut suspended_pids = Vec::new();
                if text == READY && std::mem::take(&mut suspends_on_ready) {
                    suspended_pids = suspend_scenario_processes();
                }
                let _ = sender.send(Assignment {
                    text,
                    sender_pid,
                    suspended_pids,
                });
            }
        }
    });
}

/// Returns the text and the sender's pid. Descriptors do not fit in the control buffer, so the
/// kernel closes them, which is what `BARRIER=1` waits for.
fn receive_datagram(socket: &UnixDatagram) -> nix::Result<(String, Option<i32>)> {
    let mut buffer = [0; 4096];
    let mut control = nix::cmsg_space!(UnixCredentials);
    let (length, sender_pid) = loop {
        let mut slices = [IoSliceMut::new(&mut buffer)];
        let message = match recvmsg::<()>(
            socket.as_raw_fd(),
            &mut slices,
            Some(&mut control),
            MsgFlags::empty(),
        ) {
            Err(Errno::EINTR) => continue,
            result => result?,
        };
        let sender_pid = message
            .cmsgs()
            .into_iter()
            .flatten()
            .find_map(|control| match control {
                ControlMessageOwned::ScmCredentials(credentials) => Some(credentials.pid()),
                _ => None,
            });
        break (message.bytes, sender_pid);
    };
    Ok((
        String::from_utf8_lossy(&buffer[..length]).into(),
        sender_pid,
    ))
}

/// Waits for `READY=1`, unless the scenario runs the daemon without a socket.
pub fn wait_for_readiness(world: &mut World) {
    if world.get_state::<ServiceManager>().socket_kind == SocketKind::Absent {
        return;
    }
    wait_until(
        "READY=1 on $NOTIFY_SOCKET (for a daemon without sd_notify, set mode = \"foreground\")",
        || {
            assert_has_not_exited(world);
            let received = world.get_state::<ServiceManager>().list_assignments();
            require(received.contains(&READY), || {
                format!("received {received:?}")
            })
        },
    );
}

#[given("the service manager listens on an abstract socket")]
fn use_abstract_socket(world: &mut World) {
    world.get_state::<ServiceManager>().socket_kind = SocketKind::Abstract;
}

#[given("there is no service manager")]
fn use_no_socket(world: &mut World) {
    world.get_state::<ServiceManager>().socket_kind = SocketKind::Absent;
}

#[given(regex = r"^a watchdog with a timeout of (\d+) seconds$")]
fn enable_watchdog(world: &mut World, seconds: u64) {
    world.get_state::<ServiceManager>().watchdog_timeout = Some(Duration::from_secs(seconds));
}

#[then(regex = r"^the watchdog is pinged in time, (\d+) times in a row$")]
fn assert_watchdog_is_pinged(world: &mut World, ping_count: usize) {
    let manager = world.get_state::<ServiceManager>();
    let timeout = manager
        .watchdog_timeout
        .expect("the scenario has enabled the watchdog");
    for _ in 0..ping_count {
        let old_count = manager.count_assignments("WATCHDOG=1");
        if retry_within(timeout, || {
            require(
                manager.count_assignments("WATCHDOG=1") > old_count,
                String::new,
            )
        })
        .is_err()
        {
            fail(
                format!("WATCHDOG=1 at least every {timeout:?}"),
                format!("received {:?}", manager.list_assignments()),
            );
        }
    }
}

#[then("the daemon serves at the instant that it reports READY=1")]
fn assert_serves_when_ready(world: &mut World) {
    world.get_subject_command(CommandKey::Ready);
    world.get_state::<ServiceManager>().suspends_on_ready = true;
    launch_daemon(world);
    wait_for_readiness(world);
    let suspended_pids = world
        .get_state::<ServiceManager>()
        .get_ready_assignment()
        .suspended_pids
        .clone();
    assert_ready_when_suspended(world, &suspended_pids);
}

#[then("READY=1 came from the main process")]
fn assert_ready_sender(world: &mut World) {
    let pid = world.wait_for_daemon();
    let sender_pid = world
        .get_state::<ServiceManager>()
        .get_ready_assignment()
        .sender_pid;
    let actual = sender_pid.map_or("an unknown sender".into(), |pid| format!("pid {pid}"));
    ensure(
        sender_pid == Some(pid),
        format!("READY=1 from pid {pid}"),
        actual,
    );
}

#[then(regex = r#"^the service manager has received "([^"]+)"$"#)]
fn assert_received(world: &mut World, text: String) {
    let manager = world.get_state::<ServiceManager>();
    wait_until(&text, || {
        let received = manager.list_assignments();
        require(received.contains(&text.as_str()), || {
            format!("received {received:?}")
        })
    });
}

/// Sends a marker through the socket, so that every earlier datagram has been recorded.
fn flush_socket(world: &mut World) {
    let path = get_socket_name(world);
    let sent =
        UnixDatagram::unbound().and_then(|socket| socket.send_to(FLUSH_MARKER.as_bytes(), path));
    sent.expect("the service manager listens on a path socket");
    assert_received(world, FLUSH_MARKER.into());
    world
        .get_state::<ServiceManager>()
        .assignments
        .retain(|assignment| assignment.text != FLUSH_MARKER);
}

#[then(regex = r#"^the service manager has not received "([^"]+)"$"#)]
fn assert_not_received(world: &mut World, text: String) {
    flush_socket(world);
    let received = world.get_state::<ServiceManager>().list_assignments();
    ensure(
        !received.contains(&text.as_str()),
        format!("no {text}"),
        format!("received {received:?}"),
    );
}

#[then("any RELOADING=1 is followed by READY=1")]
fn assert_reload_completes(world: &mut World) {
    kernel::wait_until_idle(kernel::list_scenario_processes);
    flush_socket(world);
    let manager = world.get_state::<ServiceManager>();
    if manager.count_assignments("RELOADING=1") == 0 {
        abort_as_not_applicable("the daemon does not send RELOADING=1 on SIGHUP");
    }
    wait_until("READY=1 after RELOADING=1", || {
        let received = manager.list_assignments();
        let is_complete = received
            .iter()
            .rev()
            .take_while(|text| **text != "RELOADING=1")
            .any(|text| *text == READY);
        require(is_complete, || format!("received {received:?}"))
    });
}

/// procfs shows the environment as of the last `exec`, so a child that only forked is no evidence.
#[then("no program that the daemon runs has NOTIFY_SOCKET")]
fn assert_socket_is_not_inherited(world: &mut World) {
    let children = world.get_state::<DaemonChildren>().0.iter().copied();
    let mut programs: Vec<_> = children.filter_map(kernel::try_read_stat).collect();
    programs.retain(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0);
    if programs.is_empty() {
        abort_as_not_applicable("the daemon's children are forks of itself, not other programs");
    }
    for stat in programs {
        let environment = Process::new(stat.pid).and_then(|process| process.environ());
        let environment = environment.unwrap_or_else(|error| {
            panic!("cannot read the environment of pid {}: {error}", stat.pid)
        });
        let actual = format!(
            "{SOCKET_VARIABLE} in {}",
            kernel::describe_process(stat.pid)
        );
        ensure(
            !environment.contains_key(std::ffi::OsStr::new(SOCKET_VARIABLE)),
            format!("no {SOCKET_VARIABLE}"),
            actual,
        );
    }
}
