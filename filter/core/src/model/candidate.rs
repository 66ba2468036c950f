//! What a policy knows about one replica when it picks.

use super::ids::ReplicaId;
use super::messages::{LoadReport, Member, Nearness};
use super::request::Request;
use super::time::Time;

/// One replica, as it stands for one request. Loads include what bypassed this proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The replica.
    pub id: ReplicaId,
    /// The request's leading tokens that it is believed to hold.
    pub cached_tokens: u32,
    /// The tokens after those that it holds in host memory.
    pub host_tokens: u32,
    /// The tokens after those that it holds on disk.
    pub disk_tokens: u32,
    /// The tokens beyond `cached_tokens` that it can fetch from a shared cache. The router tracks none.
    pub shared_tokens: u32,
    /// The uncached tokens of its requests that have shown no output, streamed or not.
    pub active_prefill_tokens: u64,
    /// Requests in flight.
    pub requests: u32,
    /// Those of them that came through this proxy.
    pub in_flight: u32,
    /// Its load in its own words, if those are fresh and the pool goes by them.
    pub report: Option<LoadReport>,
    /// Whether it is at one of its group's caps.
    pub is_capped: bool,
    /// Whether the request's session is bound to it.
    pub is_bound: bool,
    /// The tokens that it must prefill before it gets to a new request.
    pub backlog_tokens: f64,
    /// Its prefill speed, in tokens a second.
    pub prefill_rate: f64,
    /// What even its quickest answer spent on other things than prefill.
    pub delay_seconds: f64,
    /// The cache that its running requests pin.
    pub pinned_tokens: u64,
    /// The size of its cache.
    pub cache_tokens: u64,
    /// When it was last given a request. No two bookings on a page of the ledger share a time.
    pub last_booked: Time,
    /// The tokens believed to be in its cache.
    pub indexed_tokens: u64,
    /// Whether it answered the shim's last call.
    pub reachable: bool,
    /// Whether it fails requests or sits on them.
    pub is_ailing: bool,
    /// How much of its warm-up is left, from 1 down to 0.
    pub coldness: f64,
    /// How close it is to this proxy.
    pub nearness: Nearness,
    /// Whether it has the request's adapter loaded.
    pub holds_adapter: bool,
    /// How many adapters it has loaded, if the request names one.
    pub adapters: u32,
    /// Whether it runs its `max_lora` adapters already.
    pub is_at_max_lora: bool,
    /// It refused work, and is given none until then.
    pub backoff_until: Time,
    /// Whether it has its `max_ongoing_requests`.
    pub is_full: bool,
    /// The tokens that fit in its late-binding window. Not above zero when that is full.
    pub headroom_tokens: f64,
    /// The budget of one of its steps.
    pub max_num_batched_tokens: Option<u64>,
}

impl Candidate {
    /// `member` with this many requests booked on it, and no other load.
    #[doc(hidden)]
    pub fn of(member: &Member, booked: u64) -> Self {
        let requests = u32::try_from(booked).unwrap_or(u32::MAX);
        Self {
            id: member.id(),
            requests,
            in_flight: requests,
            cache_tokens: member.cache_tokens.max(1),
            reachable: member.reachable,
            nearness: member.nearness(),
            is_full: member
                .max_ongoing_requests
                .is_some_and(|limit| booked >= limit.into()),
            max_num_batched_tokens: member.max_num_batched_tokens,
            ..Self::default()
        }
    }

    /// How long after its sending `request` would get its first token here.
    pub fn first_token_seconds(&self, request: &Request) -> f64 {
        let uncached = request.tokens.saturating_sub(self.cached_tokens);
        self.delay_seconds
            + (self.backlog_tokens + f64::from(uncached)) / self.prefill_rate.max(1.0)
    }

    /// What `request` would pin here. Running requests already pin a popular prefix.
    pub(crate) fn pins(&self, request: &Request) -> u32 {
        request
            .tokens
            .saturating_sub(request.popular_tokens.min(self.cached_tokens))
    }
}
