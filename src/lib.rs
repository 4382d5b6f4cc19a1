//! Runs a command for each new file, line, GitHub event or tick, and loses none.
//!
//! Two modules are meant for other programs: [`daemon`] turns any Rust program into a proper
//! daemon, and [`control`] starts, inspects and stops a poller.

#![deny(missing_docs, clippy::needless_for_each)]

// Each module uses only those listed after it.
#[doc(hidden)]
pub mod cli;

mod http;

pub mod control;

mod supervisor;

mod job;

mod source;

mod store;

mod executor;

mod ledger;

mod state;

mod config;

mod model;

pub mod daemon;

mod fs;

mod util;
