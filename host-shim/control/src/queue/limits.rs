//! How much waits in a class, and whether that is too much.
//!
//! Limits are given per replica, so they follow the fleet's size. They are checked before a request
//! is added, so no request is too large for a queue that has room.

use warmpath_core::config::classes::QueueLimits;

use super::Waiter;

/// The sums over a class's waiters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Usage {
    /// Their number.
    pub requests: u64,
    /// The tokens in their prompts.
    #[serde(rename = "raw_tokens")]
    pub raw: u64,
    /// Those that some replica held when they arrived.
    #[serde(rename = "cached_tokens")]
    pub cached: u64,
    /// The rest.
    #[serde(rename = "uncached_tokens")]
    pub uncached: u64,
}

impl Usage {
    pub(super) fn add<L>(&mut self, waiter: &Waiter<L>) {
        self.apply(waiter, u64::saturating_add);
    }

    pub(super) fn subtract<L>(&mut self, waiter: &Waiter<L>) {
        self.apply(waiter, u64::saturating_sub);
    }

    fn apply<L>(&mut self, waiter: &Waiter<L>, with: fn(u64, u64) -> u64) {
        self.requests = with(self.requests, 1);
        self.raw = with(self.raw, waiter.raw.into());
        self.cached = with(self.cached, waiter.cached.min(waiter.raw).into());
        self.uncached = with(self.uncached, waiter.uncached());
    }
}

impl Usage {
    pub(super) fn check(self, limits: &QueueLimits, replicas: u64) -> Result<(), LimitReached> {
        let check = |kind, current, per_replica: Option<u64>| match per_replica
            .map(|limit| limit.saturating_mul(replicas))
        {
            Some(limit) if current >= limit => Err(LimitReached {
                kind,
                current,
                limit,
            }),
            _ => Ok(()),
        };
        check(LimitKind::Requests, self.requests, limits.requests)?;
        check(LimitKind::RawTokens, self.raw, limits.raw)?;
        check(LimitKind::CachedTokens, self.cached, limits.cached)?;
        check(LimitKind::UncachedTokens, self.uncached, limits.uncached)
    }
}

/// The first limit that a full class has reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitReached {
    /// Which it is.
    pub kind: LimitKind,
    /// The usage, without the refused request.
    pub current: u64,
    /// The limit for the whole fleet.
    pub limit: u64,
}

/// The limits, in the order in which they are checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LimitKind {
    /// On [`Usage::requests`].
    Requests,
    /// On [`Usage::raw`].
    RawTokens,
    /// On [`Usage::cached`].
    CachedTokens,
    /// On [`Usage::uncached`].
    UncachedTokens,
}

impl LimitKind {
    /// The `limit_kind` in a refusal's details.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::RawTokens => "raw_isl_tokens",
            Self::CachedTokens => "cached_tokens",
            Self::UncachedTokens => "uncached_tokens",
        }
    }

    /// The `reason` label in metrics.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Requests => "request_limit",
            Self::RawTokens => "raw_isl_token_limit",
            Self::CachedTokens => "cached_token_limit",
            Self::UncachedTokens => "uncached_token_limit",
        }
    }
}
