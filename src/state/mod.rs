//! What a poller keeps on disk. Nothing here knows how it is started or stopped.

pub mod events;
pub mod heartbeat;
pub mod log;
pub mod paths;
