//! The test daemon's `status`, `stop` and `ready` subcommands.

use std::fs::{self, File};
use std::io::Read;
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};

use super::Fault::*;
use super::lock::{PIDFILE, find_lock_holder, find_recorded_process};
use super::{HEARTBEAT, is_any_on, read_port, sleep_ms, wait_until_gone};

pub fn check_status() -> anyhow::Result<()> {
    let is_running = if is_any_on([StatusAlwaysFails, StatusAlwaysSucceeds]) {
        StatusAlwaysSucceeds.is_on()
    } else if StatusTrustsHeartbeat.is_on() {
        fs::metadata(HEARTBEAT)?.modified()?.elapsed()? < Duration::from_secs(60)
    } else if StatusTrustsPidfile.is_on() {
        find_recorded_process().is_some()
    } else if StatusTakesLock.is_on() {
        let directory = File::open(".")?;
        let is_locked = directory.try_lock().is_err();
        // Widens the race, so that the fault shows on every run.
        sleep_ms(if is_locked { 0 } else { 300 });
        is_locked
    } else {
        find_lock_holder().is_some()
    };
    if !is_running && StatusDeletesPidfile.is_on() {
        fs::remove_file(PIDFILE)?;
    }
    is_running.then_some(()).context("not running")
}

pub fn stop_daemon() -> anyhow::Result<()> {
    if StopDoesNothing.is_on() {
        return Ok(());
    }
    if StopSendsInertSignal.is_on() {
        kill(
            find_recorded_process().context("not running")?,
            Signal::SIGWINCH,
        )?;
    }
    let daemon = if StopTrustsPidfile.is_on() {
        find_recorded_process()
    } else {
        find_lock_holder()
    };
    let Some(pid) = daemon else {
        ensure!(StopAlwaysSucceeds.is_on(), "not running");
        return Ok(());
    };
    kill(pid, Signal::SIGTERM)?;
    if !is_any_on([StopWithoutCont, StopReturnsEarly]) {
        let _ = kill(pid, Signal::SIGCONT);
    }
    if !is_any_on([StopReturnsEarly, StopReturnsJustEarly]) {
        wait_until_gone(pid.as_raw());
    }
    Ok(())
}

pub fn check_readiness() -> anyhow::Result<()> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, read_port()?))?;
    Ok(stream.read_exact(&mut [0])?)
}
