//! What a policy knows about one replica when it picks.

use super::ids::ReplicaId;
use super::messages::{LoadReport, Member, Nearness};
use super::outcome::Pull;
use super::request::Request;
use super::time::Time;

/// One replica's figures for one request. Loads include requests that bypassed this proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The replica.
    pub id: ReplicaId,
    /// The request's leading tokens that the replica is estimated to have cached on the GPU.
    pub cached_tokens: u32,
    /// The tokens after `cached_tokens` that are cached in host memory.
    pub host_tokens: u32,
    /// The tokens after `host_tokens` that are cached on disk.
    pub disk_tokens: u32,
    /// What the replica would pull from a peer, after the tokens in its own tiers.
    pub pull: Option<Pull>,
    /// The time to load the tokens in host memory and on disk, in tokens of prefill.
    pub load_tokens: u32,
    /// The tokens after `cached_tokens` that are in a shared cache. The router always leaves it 0.
    pub shared_tokens: u32,
    /// The uncached tokens of the requests that have shown no output yet, streamed or not.
    pub active_prefill_tokens: u64,
    /// Requests in flight.
    pub requests: u32,
    /// The requests in flight that came through this proxy.
    pub in_flight: u32,
    /// The engine's own load report, if it is fresh and the pool uses reports.
    pub report: Option<LoadReport>,
    /// Whether the replica has reached one of its group's caps.
    pub is_capped: bool,
    /// Whether the request is interactive, and batch work has the replica to itself.
    pub is_dedicated: bool,
    /// Whether the request's session is bound to the replica.
    pub is_bound: bool,
    /// The tokens that the replica must prefill before it gets to a new request.
    pub backlog_tokens: f64,
    /// The prefill speed, in tokens a second.
    pub prefill_rate: f64,
    /// The fixed overhead of a request: the time that the quickest one spent outside prefill.
    pub delay_seconds: f64,
    /// The tokens of KV cache that running requests pin.
    pub pinned_tokens: u64,
    /// The size of the KV cache, in tokens.
    pub cache_tokens: u64,
    /// The tokens that the cache can take without evicting a conversation that is expected back.
    /// `None` if it holds no such conversation.
    pub room_tokens: Option<i64>,
    /// Whether the turns in flight there do not all fit in the cache at once.
    pub is_overfull: bool,
    /// When the replica was last given a request. No two bookings on a ledger page share a time.
    pub last_booked: Time,
    /// The tokens estimated to be in the replica's cache.
    pub indexed_tokens: u64,
    /// Whether the replica answered the shim's last call.
    pub reachable: bool,
    /// Whether the replica is unhealthy: ejected for failing requests, or hung.
    pub is_ailing: bool,
    /// How much of the replica's warm-up is left, from 1 down to 0.
    pub coldness: f64,
    /// How close the replica is to this proxy.
    pub nearness: Nearness,
    /// Whether the replica has the request's adapter loaded.
    pub holds_adapter: bool,
    /// How many adapters the replica has loaded. Only set if the request names an adapter.
    pub adapters: u32,
    /// Whether the replica already runs `max_lora` adapters.
    pub is_at_max_lora: bool,
    /// The replica refused work, and gets no requests until this time.
    pub backoff_until: Time,
    /// Whether the replica has `max_ongoing_requests` in flight.
    pub is_full: bool,
    /// The tokens that fit in the late-binding window. Zero or less when the window is full.
    pub headroom_tokens: f64,
    /// The most tokens in one step of the engine.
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

    /// The estimated time from sending `request` to this replica until its first token.
    pub fn first_token_seconds(&self, request: &Request) -> f64 {
        let own = request.tokens.saturating_sub(self.saved_tokens());
        self.delay_seconds + (self.backlog_tokens + f64::from(own)) / self.prefill_rate.max(1.0)
    }

    /// The request's leading tokens that the replica has in any of its own tiers.
    pub fn held_tokens(&self) -> u32 {
        let offloaded = self.host_tokens.saturating_add(self.disk_tokens);
        self.cached_tokens.saturating_add(offloaded)
    }

    /// The prefill that the replica is spared, less the time to load and pull it, in tokens.
    pub fn saved_tokens(&self) -> u32 {
        self.reused_tokens().saturating_sub(self.transfer_tokens())
    }

    /// The tokens that the replica holds or would pull.
    pub(crate) fn reused_tokens(&self) -> u32 {
        let pulled = self.pull.map_or(0, |pull| pull.tokens);
        self.held_tokens().saturating_add(pulled)
    }

    /// The time to bring those to the GPU, in tokens of prefill.
    pub(crate) fn transfer_tokens(&self) -> u32 {
        let pull = self.pull.map_or(0, |pull| pull.cost_tokens);
        self.load_tokens.saturating_add(pull)
    }

    /// The tokens that the replica must compute.
    pub(crate) fn uncached_tokens(&self, request: &Request) -> u32 {
        request.tokens.saturating_sub(self.reused_tokens())
    }

    /// Whether running requests occupy more than this share of the KV cache.
    pub(crate) fn pins_more_than(&self, share: f64) -> bool {
        self.pinned_tokens as f64 > share * self.cache_tokens as f64
    }

    /// The tokens that `request` would pin here. Running requests already pin a popular prefix.
    pub(crate) fn pins(&self, request: &Request) -> u32 {
        request
            .tokens
            .saturating_sub(request.popular_tokens.min(self.cached_tokens))
    }
}
