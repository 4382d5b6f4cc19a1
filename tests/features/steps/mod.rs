//! Steps that are specific to `poll`, by topic. The general ones are in `harness/src/steps`.

mod github;
mod network;
mod poller;
mod snapshots;
