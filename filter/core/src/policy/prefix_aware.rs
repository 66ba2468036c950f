//! Ray Serve's prefix policy: the best match if it is good enough, and otherwise the emptiest cache.

use serde::Deserialize;
use smart_default::SmartDefault;

use super::basic::PowerOfTwo;
use super::{Candidate, Pick, Policy, cheapest};
use crate::model::{Request, Rng};

/// Ray Serve's rule: picks the longest cached prefix if it is long enough, or else the emptiest
/// cache.
#[derive(Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct PrefixAware {
    /// If the most and the fewest requests in flight differ by more than this, `power-of-two` picks
    /// instead. By default there is no threshold.
    imbalanced_threshold: Option<u32>,
    /// The share of the prompt that a replica must have cached to count as a match, from 0 to 1.
    #[default(Share(0.1))]
    match_rate_threshold: Share,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(try_from = "f64")]
#[cfg_attr(feature = "schema", schemars(inline, extend("minimum" = 0, "maximum" = 1)))]
pub(super) struct Share(pub f64);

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
        let all = || candidates.iter();
        let requests = || all().map(|candidate| candidate.requests);
        let gap = requests().max().unwrap_or(0) - requests().min().unwrap_or(0);
        if request.tokens == 0 || self.imbalanced_threshold.is_some_and(|most| gap > most) {
            return PowerOfTwo {}.pick(request, candidates, rng);
        }
        let longest = all().map(|other| other.cached_tokens).max().unwrap_or(0);
        let emptiest = all().map(|other| other.indexed_tokens).min().unwrap_or(0);
        let is_match =
            f64::from(longest) >= self.match_rate_threshold.0 * f64::from(request.tokens);
        cheapest(candidates, |candidate| match is_match {
            true if candidate.cached_tokens == longest => candidate.requests.into(),
            false if candidate.indexed_tokens == emptiest => candidate.requests.into(),
            _ => f64::INFINITY,
        })
    }
}
