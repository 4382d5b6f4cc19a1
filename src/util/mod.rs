//! Utilities shared by all layers.

pub mod cancellation;
pub mod clock;
pub mod inotify;
pub mod poll_set;
pub mod text;

use sha2::{Digest, Sha256};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Returns a 64-bit hash of `parts`. It is stable across releases, so it may be stored.
pub fn compute_fingerprint(parts: &[&[u8]]) -> u64 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u32).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize()[..8]
        .iter()
        .fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

/// Returns a random number that is not suitable for cryptography, without a system call.
pub fn generate_random() -> u64 {
    RandomState::new().hash_one(())
}

/// Locks `mutex`, ignoring poisoning: a panic aborts the process.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
