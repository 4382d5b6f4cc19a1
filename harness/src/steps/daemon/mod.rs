//! Steps that know a daemon only through its subject file.

mod clients;
mod detachment;
pub mod foreground;
mod lifecycle;
mod logs;
mod notify;
mod pid1;
mod pidfile;
mod races;
mod status;
mod stopping;
