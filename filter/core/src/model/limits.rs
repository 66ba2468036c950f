//! The configured limits that the tables in shared data enforce.

use std::time::Duration;

/// The most that may wait in one pool, over all workers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MaxQueued {
    pub requests: u64,
    /// The total size of the waiting bodies.
    pub bytes: u64,
}

/// A `max_queued_bytes` below this limits only the bodies that wait.
const MIN_MEMORY: u64 = 1 << 20;

/// The memory for all request bodies, in bytes. The last part is reserved for small bodies, so that
/// large ones cannot starve them. The very last is for small bodies that have fully arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BodyMemory(pub u64);

impl BodyMemory {
    pub fn of(max_queued_bytes: u64) -> Self {
        Self(max_queued_bytes.max(MIN_MEMORY))
    }

    pub fn is_small(self, bytes: u64) -> bool {
        bytes <= self.0 / 256
    }

    /// How much may be in use for a large body, or a waiting one, to be accepted.
    pub fn for_large(self) -> u64 {
        self.0 - self.0 / 32
    }

    /// How much may be in use for a body of `bytes` to be accepted.
    pub fn ceiling(self, bytes: u64, is_whole: bool) -> u64 {
        match (self.is_small(bytes), is_whole) {
            (false, _) => self.for_large(),
            (true, false) => self.0 - self.0 / 64,
            (true, true) => self.0,
        }
    }

    /// How much a worker leases beyond what it uses.
    pub fn spare(self) -> u64 {
        self.0 / 512
    }
}

/// A delay that grows with each consecutive refusal by a replica, up to a maximum.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backoff {
    pub(crate) initial_seconds: f64,
    pub(crate) multiplier: f64,
    pub(crate) max_seconds: f64,
}

impl Backoff {
    /// The delay after this many refusals in a row. The first retry is immediate.
    pub fn after(self, refusals: u64) -> Duration {
        let Some(growths) = refusals.checked_sub(2) else {
            return Duration::ZERO;
        };
        let seconds = self.initial_seconds * self.multiplier.powi(growths.min(64) as i32);
        Duration::try_from_secs_f64(seconds.min(self.max_seconds)).unwrap_or_default()
    }
}
