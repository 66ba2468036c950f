//! Dynamo's two-tier policy, with Dynamo's names for the settings: balance first, and then the cache.

use serde::Deserialize;
use smart_default::SmartDefault;

use super::prefix_aware::Share;
use super::{Candidate, Pick, Policy, cheapest};
use crate::model::{Request, Rng};

/// Dynamo's two-tier rule: picks the longest cached prefix if it is long enough and the load is
/// balanced, or else the fewest requests in flight.
#[derive(Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct TwoTier {
    /// A cached prefix counts only if it is more than this share of the prompt, from 0 to 1.
    #[default(Share(0.5))]
    cache_threshold: Share,
    /// The load is out of balance only if the most and the fewest requests in flight differ by more
    /// than this.
    #[default(32)]
    balance_abs_threshold: u64,
    /// The load is out of balance only if the most requests in flight are more than this many times
    /// the fewest. At least 1.
    #[default(Factor(1.1))]
    balance_rel_threshold: Factor,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(try_from = "f64")]
#[cfg_attr(feature = "schema", schemars(inline, extend("minimum" = 1)))]
struct Factor(f64);

impl TryFrom<f64> for Factor {
    type Error = &'static str;

    fn try_from(factor: f64) -> Result<Self, Self::Error> {
        (factor >= 1.0)
            .then_some(Self(factor))
            .ok_or("must be 1 or more")
    }
}

impl Policy for TwoTier {
    fn pick(&self, request: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        let requests = || candidates.iter().map(|candidate| candidate.requests);
        let (fewest, most) = (requests().min().unwrap_or(0), requests().max().unwrap_or(0));
        let is_unbalanced = u64::from(most - fewest) > self.balance_abs_threshold
            && f64::from(most) > self.balance_rel_threshold.0 * f64::from(fewest);
        let cached = candidates.iter().map(|candidate| candidate.cached_tokens);
        let longest = cached.max().unwrap_or(0);
        let is_match = f64::from(longest) > self.cache_threshold.0 * f64::from(request.tokens);
        cheapest(candidates, |candidate| {
            match is_match && !is_unbalanced && candidate.cached_tokens < longest {
                true => f64::INFINITY,
                false => candidate.requests.into(),
            }
        })
    }
}
