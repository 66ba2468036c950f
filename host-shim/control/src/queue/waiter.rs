//! A waiting request, and the sums over a class's waiters.

use std::time::Duration;

use serde::Serialize;
use warmpath_core::Time;

/// A waiting request, as it was when it arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waiter<L> {
    /// An index into the profile's classes. An index beyond them counts as the last.
    pub class: u16,
    /// Waiters of one lane are blocked together.
    pub lane: L,
    /// The hash of its tenant's name.
    pub tenant: u64,
    /// Its tenant's weight. 0 counts as 1.
    pub share: u32,
    /// Its first arrival, so that it keeps its place when pushed again. Ties go by key.
    pub arrived: Time,
    /// The tokens in its prompt.
    pub raw: u32,
    /// How many of those tokens some replica has cached. Counts as `raw` at most.
    pub cached: u32,
    /// Improves its score in the class's order. Negative values count as 0.
    pub priority: i32,
    /// Higher goes first within the class, whatever the tenant and score.
    pub strict_priority: i64,
    /// Under the order `eta`, it counts as having arrived this much later.
    pub handicap: Duration,
    /// Under the order `edf`, when it is due, if it says so itself.
    pub due: Option<Time>,
}

impl<L> Waiter<L> {
    fn uncached(&self) -> u64 {
        self.raw.saturating_sub(self.cached).into()
    }

    /// What its class pays for its dispatch.
    pub(super) fn cost(&self) -> u64 {
        self.uncached().max(1)
    }

    /// What its tenant pays, in parts of a token so small that a large share loses nothing to rounding.
    pub(super) fn weighted_cost(&self) -> u64 {
        (self.cost() << 16) / u64::from(self.share.max(1))
    }
}

/// The sums over a class's waiters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    /// Their number.
    pub requests: u64,
    /// The tokens in their prompts.
    #[serde(rename = "raw_tokens")]
    pub raw: u64,
    /// The tokens that some replica had cached when they arrived.
    #[serde(rename = "cached_tokens")]
    pub cached: u64,
    /// The other tokens.
    #[serde(rename = "uncached_tokens")]
    pub uncached: u64,
}

impl Usage {
    /// Adds or subtracts a waiter.
    pub(super) fn apply<L>(&mut self, waiter: &Waiter<L>, with: fn(u64, u64) -> u64) {
        self.requests = with(self.requests, 1);
        self.raw = with(self.raw, waiter.raw.into());
        self.cached = with(self.cached, waiter.cached.min(waiter.raw).into());
        self.uncached = with(self.uncached, waiter.uncached());
    }
}
