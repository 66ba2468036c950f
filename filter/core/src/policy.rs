//! Policies pick one replica among those that may take a request.

mod cache_aware;
mod catalog;
mod eta;
mod kv_cost;
mod prefix_aware;
mod pressure;
mod session_aware;

use std::time::Duration;

use serde::Deserialize;

pub use self::cache_aware::{CacheAware, Ground, Indexer};
pub use self::catalog::{PolicyChoice, register};
pub use self::kv_cost::KvCost;
pub use self::session_aware::Sessions;
pub use crate::model::Candidate;
use crate::model::{Request, Rng};

/// A way to pick a replica. [`register`] makes one available to documents.
pub trait Policy {
    /// Picks one of `candidates`, which is never empty.
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick;

    /// For explanations: what it holds against each of `candidates`, in a unit of its own.
    fn scores(&self, _request: &Request, _candidates: &[Candidate]) -> Vec<f64> {
        Vec::new()
    }

    /// Whether it reads [`Candidate::cached_tokens`]. If not, the prefix index is not kept.
    fn uses_prefixes(&self) -> bool {
        true
    }

    /// Whether it reads [`Candidate::report`]. It then also sees the replicas that
    /// [are capped](Candidate::is_capped), and picking one fails the bucket.
    fn goes_by_reports(&self) -> bool {
        false
    }

    /// Whether a decode group may have it.
    fn serves_decode(&self) -> bool {
        true
    }

    /// Where [`Candidate::cached_tokens`] comes from, if not from the prefix index.
    fn indexer(&self) -> Option<&Indexer> {
        None
    }

    /// With these, a session stays on the replica that was first picked for it.
    fn sessions(&self) -> Option<&Sessions> {
        None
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

/// The candidate of lowest cost. Equals take turns, across all workers.
pub fn cheapest(candidates: &[Candidate], cost: impl Fn(&Candidate) -> f64) -> Pick {
    let ranked = candidates
        .iter()
        .enumerate()
        .map(|(index, candidate)| (cost(candidate), candidate.last_booked, index));
    let best = ranked.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    Pick(best.map_or(0, |(_, _, index)| index))
}

/// The replica whose last request is oldest.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct RoundRobin {}

impl Policy for RoundRobin {
    fn pick(&self, _: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        cheapest(candidates, |_| 0.0)
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

/// The fewest requests in flight.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct LeastRequest {}

impl Policy for LeastRequest {
    fn pick(&self, _: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        cheapest(candidates, |candidate| f64::from(candidate.requests))
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

/// The less loaded of two replicas drawn at random.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct PowerOfTwo {}

impl Policy for PowerOfTwo {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        pressure::power_of_two(
            request.stage,
            candidates.len(),
            |nth| candidates.get(nth),
            rng,
        )
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}
