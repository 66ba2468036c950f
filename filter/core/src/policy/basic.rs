//! The policies that balance load without looking at the prompt.

use rand::RngExt;
use serde::Deserialize;

use super::interface::{Pick, Policy, cheapest};
use super::pressure::power_of_two;
use crate::model::{Candidate, Request, Rng};

/// Picks the replica whose last request is oldest.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct RoundRobin {}

impl Policy for RoundRobin {
    fn pick(&self, _: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        cheapest(candidates, |_| 0.0)
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

/// Picks a replica at random, whatever its load.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Random {}

impl Policy for Random {
    fn pick(&self, _: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        Pick(rng.random_range(0..candidates.len().max(1)))
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

/// Picks the replica with the fewest requests in flight.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct LeastRequest {}

impl Policy for LeastRequest {
    fn pick(&self, _: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        cheapest(candidates, |candidate| f64::from(candidate.requests))
    }

    fn uses_prefixes(&self) -> bool {
        false
    }
}

/// Picks the less loaded of two replicas drawn at random.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct PowerOfTwo {}

impl Policy for PowerOfTwo {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        power_of_two(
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
