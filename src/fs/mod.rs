//! Filesystem primitives: directories reached by descriptor, trees, moves and mounts.

pub mod attributes;
pub mod copy;
pub mod dir;
pub mod mount;
pub mod naming;
pub mod transfer;
pub mod tree;
