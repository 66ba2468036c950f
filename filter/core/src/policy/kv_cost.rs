//! The cost formula of NVIDIA Dynamo's router, with Dynamo's names for the settings.
//!
//! A replica's cost is a number of cache blocks: the blocks to prefill, minus a credit for cached
//! blocks, plus the blocks kept for decoding. The cheapest replica wins. With a temperature, it is
//! only the likeliest to win.

use std::num::NonZeroU32;

use rand::RngExt;
use serde::Deserialize;
use smart_default::SmartDefault;

use super::{Candidate, Pick, Policy};
use crate::model::{Request, Rng};

const DEFAULT_BLOCK_SIZE: NonZeroU32 = NonZeroU32::new(16).unwrap();

/// Picks the cheapest replica by the formula of NVIDIA Dynamo's router.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a map of settings")]
pub struct KvCost {
    /// The number of tokens in a block.
    #[default(DEFAULT_BLOCK_SIZE)]
    block_size: NonZeroU32,
    /// The credit for a cached block, from 0 to 1e12. Raise it to favour replicas that have the
    /// prefix.
    #[default(Weight(1.0))]
    overlap_score_credit: Weight,
    /// How fast a replica loses its credit as its prefill backlog exceeds the smallest one, from 0
    /// to 1e12.
    overlap_score_credit_decay: Weight,
    /// The credit for a block in host memory, from 0 to 1e12. It needs cache events.
    #[default(Weight(0.75))]
    host_cache_hit_weight: Weight,
    /// The credit for a block on disk, from 0 to 1e12. It needs cache events.
    #[default(Weight(0.25))]
    disk_cache_hit_weight: Weight,
    /// The credit for a block in a shared cache. It has no effect, because shared caches are not
    /// tracked.
    shared_cache_multiplier: Weight,
    /// The weight of prefill blocks relative to decode blocks, from 0 to 1e12.
    #[default(Weight(1.0))]
    prefill_load_scale: Weight,
    /// The blocks that are charged for each request in flight, from 0 to 1e12.
    decode_active_request_weight: Weight,
    /// At 0 the cheapest replica wins. Higher values, up to 1e12, make the pick more random.
    router_temperature: Weight,
    /// Whether prefill counts towards a replica's cost.
    #[default(true)]
    router_track_prefill_tokens: bool,
}

/// Not negative, and small enough that every cost is finite.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(try_from = "f64")]
#[cfg_attr(feature = "schema", schemars(inline, extend("minimum" = 0)))]
struct Weight(f64);

impl TryFrom<f64> for Weight {
    type Error = &'static str;

    fn try_from(weight: f64) -> Result<Self, Self::Error> {
        if !(0.0..=1e12).contains(&weight) {
            return Err("must be a number from 0 to 1e12");
        }
        Ok(Self(weight))
    }
}

impl KvCost {
    /// What `request` costs on each of `candidates`, in blocks.
    pub fn costs(&self, request: &Request, candidates: &[Candidate]) -> Vec<f64> {
        let loads = candidates.iter().map(|other| other.active_prefill_tokens);
        let lightest = loads.min().unwrap_or(0);
        let cost = |candidate: &Candidate| {
            self.prefill_load_scale.0 * self.prefill_blocks(request, candidate, lightest)
                + self.decode_blocks(request, candidate)
                + self.decode_active_request_weight.0 * f64::from(candidate.requests)
        };
        candidates.iter().map(cost).collect()
    }

    /// The tokens of prefill that `candidate`'s caches save. A slower tier saves only a part.
    pub fn overlap(&self, candidate: &Candidate) -> u32 {
        (f64::from(candidate.cached_tokens) + self.offloaded_credit(candidate)).round() as u32
    }

    fn prefill_blocks(&self, request: &Request, candidate: &Candidate, lightest: u64) -> f64 {
        if !self.router_track_prefill_tokens {
            return 0.0;
        }
        let raw = f64::from(request.tokens);
        let active = candidate.active_prefill_tokens as f64;
        // A replica loses credit as its backlog grows, measured in prompts of this length.
        let behind = self.blocks(active - lightest as f64) / self.blocks(raw).ceil().max(1.0);
        let fade = 1.0 / (1.0 + self.overlap_score_credit_decay.0 * behind);
        let credit = self.overlap_score_credit.0 * fade * f64::from(candidate.cached_tokens)
            + self.offloaded_credit(candidate)
            + self.shared_cache_multiplier.0 * f64::from(candidate.shared_tokens);
        self.blocks(active + raw - credit).max(0.0)
    }

    fn decode_blocks(&self, request: &Request, candidate: &Candidate) -> f64 {
        self.blocks(candidate.pinned_tokens as f64 + f64::from(candidate.pins(request)))
    }

    fn offloaded_credit(&self, candidate: &Candidate) -> f64 {
        self.host_cache_hit_weight.0 * f64::from(candidate.host_tokens)
            + self.disk_cache_hit_weight.0 * f64::from(candidate.disk_tokens)
    }

    fn blocks(&self, tokens: f64) -> f64 {
        tokens / f64::from(self.block_size.get())
    }
}

impl Policy for KvCost {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        let costs = self.costs(request, candidates);
        let lowest = costs.iter().copied().fold(f64::INFINITY, f64::min);
        let highest = costs.iter().copied().fold(lowest, f64::max);
        let spread = (highest - lowest) * self.router_temperature.0;
        let odds = |cost: &f64| match cost - lowest {
            0.0 => 1.0,
            excess if spread > 0.0 => (-excess / spread).exp(),
            _ => 0.0,
        };

        let draw = rng.random::<f64>() * costs.iter().map(odds).sum::<f64>();
        let mut passed = 0.0;
        let drawn = costs.iter().position(|cost| {
            passed += odds(cost);
            draw < passed
        });
        Pick(drawn.unwrap_or(0))
    }

    fn scores(&self, request: &Request, candidates: &[Candidate]) -> Vec<f64> {
        self.costs(request, candidates)
    }
}
