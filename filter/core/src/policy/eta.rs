//! The default policy.

use super::{Candidate, Pick, Policy, cheapest};
use crate::Rng;
use crate::request::Request;

pub(super) struct Eta;

impl Policy for Eta {
    fn pick(&self, request: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        cheapest(candidates, |candidate| cost(request, candidate))
    }
}

fn cost(request: &Request, candidate: &Candidate) -> f64 {
    let uncached = f64::from(
        request
            .tokens
            .saturating_sub(candidate.cached_tokens.max(request.popular_tokens)),
    );
    let requests = f64::from(candidate.requests);
    let pinned = (candidate.pinned_tokens as f64 + f64::from(request.tokens))
        / candidate.cache_tokens as f64;
    let work = candidate.backlog_tokens
        + uncached * (4.0 + 0.05 * requests)
        + 20.0 * requests
        + (pinned - 0.8).max(0.0) * candidate.cache_tokens as f64;
    work / candidate.prefill_rate
}
