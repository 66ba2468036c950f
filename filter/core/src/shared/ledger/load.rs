//! The load that bookings put on a replica.

use bytemuck::{Pod, Zeroable};

/// A sum of bookings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Load {
    pub requests: u64,
    /// Uncached tokens of the requests that have shown no output yet.
    pub active_tokens: u64,
    /// The part of `active_tokens` that belongs to streams, which will show a first token.
    pub awaited_tokens: u64,
    /// Cached tokens of the requests that have shown no output. A cache miss adds them to the
    /// prefill.
    pub assumed_tokens: u64,
    pub pinned_tokens: u64,
}

impl Load {
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            requests: with(self.requests, other.requests),
            active_tokens: with(self.active_tokens, other.active_tokens),
            awaited_tokens: with(self.awaited_tokens, other.awaited_tokens),
            assumed_tokens: with(self.assumed_tokens, other.assumed_tokens),
            pinned_tokens: with(self.pinned_tokens, other.pinned_tokens),
        }
    }
}
