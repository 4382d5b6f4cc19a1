//! Building blocks for any daemon: detaching with a start-up report, a lock whose holder the kernel
//! identifies, signal handling, and systemd's notify protocol.
//!
//! ```no_run
//! use poll::daemon::{self, Lock, Side};
//! use std::{path::Path, time::Duration};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let log = daemon::open_log(Path::new("run/my.log"))?;
//! match daemon::detach(log, Duration::from_secs(60))? {
//!     Side::Starter { pid } => println!("started (pid {pid})"),
//!     Side::Daemon(ready) => match Lock::acquire(Path::new("run"), Path::new("run/my.pid")) {
//!         Err(reason) => ready.fail(&reason),
//!         Ok(_lock) => {
//!             let mut signals = daemon::Signals::install()?;
//!             ready.report()?;
//!             while signals.wait() == daemon::Signal::Reload {}
//!         }
//!     },
//! }
//! # Ok(()) }
//! ```

mod detach;
mod holder;
mod lock;
mod notify;
mod signals;
#[allow(unsafe_code)]
pub(crate) mod sys;

pub use detach::{Ready, Side, StartError, detach, open_log, redirect_output};
pub(crate) use holder::open_regular;
pub use holder::{Holder, Stopping, holder, recorded_pid, stop};
pub use lock::{Lock, LockError, sweep};
pub use notify::Notifier;
pub use signals::{Signal, Signals};
