//! One job: a state machine that does no I/O, and a driver that carries out its effects.

mod admission;
mod breaker;
mod commit_buffer;
pub mod driver;
mod finalize_queue;
mod machine;
mod policy;
mod protocol;
mod run_table;
mod scan_planner;
pub mod schedule;
mod scheduler;
#[cfg(test)]
mod simulation;
mod storage_monitor;
pub mod thread_pool;

pub use protocol::StopMode;
