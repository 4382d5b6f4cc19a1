//! A small, correct daemon in which one fault can be planted, to prove that the scenarios can fail.
//!
//! It is the harness's executable under the name `faulty-daemon`, and shares no code with `poll`.

mod control;
mod detach;
mod fault;
mod lock;
mod notify;
mod serve;

use std::process::ExitCode;

use anyhow::anyhow;

pub use fault::Fault;
use fault::Fault::*;
use fault::is_any_on;

const HEARTBEAT: &str = "heartbeat";

/// Runs the subcommand in the process's arguments.
pub fn run_subcommand() -> ExitCode {
    if BannerOnly.is_on() {
        println!("faulty-daemon, running as pid {}", std::process::id());
    }
    let result = match std::env::args().nth(1).as_deref() {
        Some("start") => detach::start_detached(),
        Some("run") => serve::run_daemon(serve::Parent::Supervisor),
        Some("stop") => control::stop_daemon(),
        Some("status") => control::check_status(),
        Some("ready") => control::check_readiness(),
        _ => Err(anyhow!("usage: faulty-daemon start|run|stop|status|ready")),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    if !is_any_on([SilentFailure, BannerOnly]) {
        eprintln!("error: {error:#}");
    }
    ExitCode::from(u8::from(FailureExitsZero.is_off()))
}

fn read_port() -> anyhow::Result<u16> {
    Ok(std::env::var("PORT")?.parse()?)
}

fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(std::time::Duration::from_millis(milliseconds));
}

fn wait_until_gone(pid: i32) {
    while !crate::kernel::is_gone(pid) {
        sleep_ms(1);
    }
}
