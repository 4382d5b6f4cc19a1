//! systemd's notify protocol. Outside systemd every call does nothing.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

/// Sends the daemon's state to the service manager. Errors are ignored.
pub struct Notifier(Option<(UnixDatagram, SocketAddr)>);

impl Notifier {
    /// Variables that apply only to this process: remove them from any child's environment.
    pub const VARIABLES: [&str; 4] = [
        "NOTIFY_SOCKET",
        "WATCHDOG_USEC",
        "WATCHDOG_PID",
        "JOURNAL_STREAM",
    ];

    /// Uses the path or abstract socket that `NOTIFY_SOCKET` names, if it is set.
    pub fn from_env() -> Self {
        let connect = || {
            let name = std::env::var_os("NOTIFY_SOCKET")?;
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name),
                None => SocketAddr::from_pathname(name),
            };
            let socket = UnixDatagram::unbound().ok()?;
            socket.set_nonblocking(true).ok()?;
            Some((socket, address.ok()?))
        };
        Self(connect())
    }

    /// Returns how often to call [`Self::alive`], if the service has a watchdog.
    pub fn watchdog_interval(&self) -> Option<Duration> {
        self.0.as_ref()?;
        let is_for_this_process = std::env::var("WATCHDOG_PID")
            .ok()
            .is_none_or(|pid| pid.parse() == Ok(std::process::id()));
        let micros: u64 = std::env::var("WATCHDOG_USEC").ok()?.parse().ok()?;
        (is_for_this_process && micros > 0).then(|| Duration::from_micros(micros) / 3)
    }

    /// Sends `READY=1` and this process's pid.
    pub fn ready(&self) {
        self.send_message(&format!("READY=1\nMAINPID={}", std::process::id()));
    }

    /// Sends `RELOADING=1`. Follow it with [`Self::ready`], whether or not the reload succeeds.
    pub fn reloading(&self) {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        self.send_message(&format!(
            "RELOADING=1\nMONOTONIC_USEC={}",
            now.tv_sec * 1_000_000 + now.tv_nsec / 1000
        ));
    }

    /// Sends `STOPPING=1`.
    pub fn stopping(&self) {
        self.send_message("STOPPING=1");
    }

    /// Sends `WATCHDOG=1`.
    pub fn alive(&self) {
        self.send_message("WATCHDOG=1");
    }

    /// Sets the line that `systemctl status` shows.
    pub fn status(&self, line: &str) {
        self.send_message(&format!(
            "STATUS={}",
            crate::util::text::escape_for_display(line)
        ));
    }

    fn send_message(&self, message: &str) {
        if let Some((socket, address)) = &self.0 {
            let _ = socket.send_to_addr(message.as_bytes(), address);
        }
    }
}
