//! A daemon that has nothing to do with polling: it sends each client of `greeter.sock` the
//! text of `greeting.txt`. Run `greeter start`, `greeter status` or `greeter stop` beside that file.

use anyhow::{Context, Result, bail, ensure};
use poll::daemon::{self, Lock, Ready, Side, Signal, Signals};
use std::{io::Write, os::unix::net::UnixListener, path::Path, time::Duration};

const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let (directory, pidfile, log) = (
        Path::new("."),
        Path::new("greeter.pid"),
        Path::new("greeter.log"),
    );
    match std::env::args().nth(1).as_deref() {
        Some("start") => match daemon::detach(daemon::open_log(log)?, TIMEOUT)? {
            Side::Starter { pid } => println!("started (pid {pid})"),
            Side::Daemon(ready) => match start_listening(directory, pidfile) {
                Ok((_lock, signals)) => handle_signals(ready, signals, log)?,
                Err(reason) => ready.fail(&format!("{reason:#}")),
            },
        },
        Some("status") => println!(
            "running ({})",
            daemon::holder(directory, pidfile)?.context("not running")?
        ),
        Some("stop") => ensure!(
            daemon::stop(directory, pidfile, false)?
                .context("not running")?
                .wait(TIMEOUT)
        ),
        _ => bail!("usage: greeter start|status|stop"),
    }
    Ok(())
}

/// Does everything that can fail, before readiness is reported to the starter.
fn start_listening(directory: &Path, pidfile: &Path) -> Result<(Lock, Signals)> {
    let (lock, signals) = (Lock::acquire(directory, pidfile)?, Signals::install()?);
    let greeting = std::fs::read("greeting.txt").context("cannot read greeting.txt")?;
    let _ = std::fs::remove_file("greeter.sock");
    let listener = UnixListener::bind("greeter.sock")?;
    std::thread::spawn(move || {
        for mut peer in listener.incoming().flatten() {
            let _ = peer.write_all(&greeting);
        }
    });
    Ok((lock, signals))
}

fn handle_signals(ready: Ready, mut signals: Signals, log: &Path) -> Result<()> {
    ready.report()?;
    while signals.wait() == Signal::Reload {
        daemon::redirect_output(&daemon::open_log(log)?)?;
        println!("reopened the log");
    }
    Ok(())
}
