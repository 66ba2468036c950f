//! The operating system: files, users, secrets, signals and sockets.

pub mod files;
pub mod net;
pub mod secret;
pub mod signals;
pub mod users;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks even a poisoned mutex, so that a panic in one task does not stop the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
