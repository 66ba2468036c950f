//! Policies pick one replica among those that may take a request.

mod eta;
mod kv_cost;

use std::time::Duration;

use rand::RngExt;
use serde::Deserialize;

use self::eta::Eta;
pub use self::kv_cost::KvCost;
use crate::Rng;
use crate::fleet::ReplicaId;
use crate::link::Member;
use crate::request::Request;
use crate::time::Time;

/// A way to pick a replica.
pub trait Policy {
    /// Picks one of `candidates`, which is never empty.
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick;

    /// Whether it reads [`Candidate::cached_tokens`]. If not, the prefix index is not kept.
    fn uses_prefixes(&self) -> bool {
        true
    }

    /// How long the request should wait for `chosen`, which is busy, before it takes another.
    fn patience(
        &self,
        _request: &Request,
        _chosen: &Candidate,
        _candidates: &[Candidate],
    ) -> Option<Duration> {
        None
    }
}

/// The index of the chosen candidate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pick(pub usize);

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
    /// The tokens beyond `cached_tokens` that it can fetch from a shared cache.
    pub shared_tokens: u32,
    /// The uncached tokens of its requests that await their first token.
    pub active_prefill_tokens: u64,
    /// Requests in flight.
    pub requests: u32,
    /// The tokens that it must prefill before it gets to a new request.
    pub backlog_tokens: f64,
    /// Its prefill speed, in tokens a second.
    pub prefill_rate: f64,
    /// The cache that its running requests pin.
    pub pinned_tokens: u64,
    /// The size of its cache.
    pub cache_tokens: u64,
    /// When it was last given a request. No two bookings on a page of the ledger share a time.
    pub last_booked: Time,
    /// Whether it answered the shim's last call.
    pub reachable: bool,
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
    pub(crate) fn of(member: &Member, booked: u64) -> Self {
        Self {
            id: member.id(),
            requests: u32::try_from(booked).unwrap_or(u32::MAX),
            cache_tokens: member.cache_tokens.max(1),
            reachable: member.reachable,
            is_full: member
                .max_ongoing_requests
                .is_some_and(|limit| booked >= limit.into()),
            max_num_batched_tokens: member.max_num_batched_tokens,
            ..Self::default()
        }
    }

    /// Whether its hard limits allow another request. Only one that answers can be backed off.
    pub(crate) fn has_room(&self, now: Time) -> bool {
        !self.is_full && (self.backoff_until <= now || !self.reachable)
    }

    pub(crate) fn has_open_window(&self) -> bool {
        self.headroom_tokens > 0.0
    }
}

/// The built-in policies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum PolicyName {
    /// The soonest first token, counting the delay to others.
    #[default]
    Eta,
    /// The fewer requests of two replicas drawn at random.
    PowerOfTwo,
    /// The fewest requests in flight.
    LeastRequest,
    /// Each in turn.
    RoundRobin,
    /// Dynamo's formula: the fewest blocks to prefill and to decode.
    KvCost,
}

impl PolicyName {
    /// The name in a document.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Eta => "eta",
            Self::PowerOfTwo => "power-of-two",
            Self::LeastRequest => "least-request",
            Self::RoundRobin => "round-robin",
            Self::KvCost => "kv-cost",
        }
    }

    /// The policy of this name.
    pub fn build(self, kv_cost: &KvCost) -> Box<dyn Policy> {
        match self {
            Self::Eta => Box::new(Eta),
            Self::PowerOfTwo => Box::new(PowerOfTwo),
            Self::LeastRequest => Box::new(LeastRequest),
            Self::RoundRobin => Box::new(RoundRobin),
            Self::KvCost => Box::new(kv_cost.clone()),
        }
    }
}

/// The candidate of lowest cost. Equals take turns, across all workers.
fn cheapest(candidates: &[Candidate], cost: impl Fn(&Candidate) -> f64) -> Pick {
    let ranked = candidates
        .iter()
        .enumerate()
        .map(|(index, candidate)| (cost(candidate), candidate.last_booked, index));
    let best = ranked.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    Pick(best.map_or(0, |(_, _, index)| index))
}

struct RoundRobin;

impl Policy for RoundRobin {
    fn pick(&self, _: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        cheapest(candidates, |_| 0.0)
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

struct LeastRequest;

impl Policy for LeastRequest {
    fn pick(&self, _: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        cheapest(candidates, |candidate| f64::from(candidate.requests))
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

struct PowerOfTwo;

impl Policy for PowerOfTwo {
    fn pick(&self, _: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        let count = candidates.len();
        if count < 2 {
            return Pick(0);
        }
        let first = rng.random_range(0..count);
        let second = (first + rng.random_range(1..count)) % count;
        let requests = |index: usize| candidates.get(index).map(|candidate| candidate.requests);
        Pick(if requests(second) < requests(first) {
            second
        } else {
            first
        })
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}
