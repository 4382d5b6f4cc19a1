//! The test daemon's side of sd_notify(3).

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use nix::unistd::ForkResult;

use super::Fault::*;
use crate::sys;

pub const SOCKET_VARIABLE: &str = "NOTIFY_SOCKET";

/// Does nothing without a service manager.
pub fn send_notification(text: &str) {
    let Ok(name) = std::env::var(SOCKET_VARIABLE) else {
        return;
    };
    let address = match name.strip_prefix('@') {
        Some(name) if NoAbstractSocket.is_off() => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(name),
    };
    let _ = address
        .and_then(|address| UnixDatagram::unbound()?.send_to_addr(text.as_bytes(), &address));
}

/// Must be called before any thread is started.
pub fn report_readiness() -> anyhow::Result<()> {
    if RequiresNotifySocket.is_on() {
        std::env::var(SOCKET_VARIABLE)?;
    }
    if ReadyFromChild.is_on() {
        if let ForkResult::Child = sys::fork()? {
            send_notification("READY=1");
            std::process::exit(0);
        }
    } else if NeverReady.is_off() {
        send_notification("READY=1");
    }
    Ok(())
}

pub fn start_watchdog_thread() {
    let microseconds = std::env::var("WATCHDOG_USEC")
        .ok()
        .and_then(|text| text.parse().ok());
    let Some(timeout) = microseconds.map(Duration::from_micros) else {
        return;
    };
    let interval = if SlowWatchdog.is_on() {
        timeout * 3
    } else {
        timeout / 4
    };
    std::thread::spawn(move || {
        while NoWatchdog.is_off() {
            send_notification("WATCHDOG=1");
            std::thread::sleep(interval);
        }
    });
}
