//! Ray Serve's prefix policy: the best match if it is good enough, and otherwise the emptiest cache.

use serde::Deserialize;

use super::{Candidate, Pick, Policy, PowerOfTwo, cheapest};
use crate::model::{Request, Rng};

/// Ray Serve's rule: the best match, or else the emptiest cache.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct PrefixAware {
    /// A larger gap between the most and the fewest requests in flight overrules the prefix.
    imbalanced_threshold: Option<u32>,
    /// The share of the prompt that a replica must hold to count as a match.
    match_rate_threshold: Share,
}

impl Default for PrefixAware {
    fn default() -> Self {
        Self {
            imbalanced_threshold: None,
            match_rate_threshold: Share(0.1),
        }
    }
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(try_from = "f64")]
#[cfg_attr(feature = "schema", schemars(inline, extend("minimum" = 0, "maximum" = 1)))]
struct Share(f64);

impl TryFrom<f64> for Share {
    type Error = &'static str;

    fn try_from(share: f64) -> Result<Self, Self::Error> {
        (0.0..=1.0)
            .contains(&share)
            .then_some(Self(share))
            .ok_or("must be from 0 to 1")
    }
}

impl Policy for PrefixAware {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        let requests = || candidates.iter().map(|candidate| candidate.requests);
        let gap = requests().max().unwrap_or(0) - requests().min().unwrap_or(0);
        if request.tokens == 0
            || self
                .imbalanced_threshold
                .is_some_and(|threshold| gap > threshold)
        {
            return PowerOfTwo {}.pick(request, candidates, rng);
        }
        let matched = candidates
            .iter()
            .map(|candidate| candidate.cached_tokens)
            .max()
            .unwrap_or(0);
        let stored = candidates
            .iter()
            .map(|candidate| candidate.indexed_tokens)
            .min()
            .unwrap_or(0);
        let is_match =
            f64::from(matched) >= self.match_rate_threshold.0 * f64::from(request.tokens);
        cheapest(candidates, |candidate| {
            let qualifies = match is_match {
                true => candidate.cached_tokens == matched,
                false => candidate.indexed_tokens == stored,
            };
            if qualifies {
                candidate.requests.into()
            } else {
                f64::INFINITY
            }
        })
    }
}
