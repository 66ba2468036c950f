//! The trait that every policy implements.

use std::time::Duration;

use super::indexer::Indexer;
use super::sessions::Sessions;
use crate::model::{Candidate, Request, Rng};

/// A way to pick a replica. [`register`](super::register) lets a configuration name one.
pub trait Policy {
    /// Picks one of `candidates`, which is never empty.
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick;

    /// A score for each of `candidates`, shown in explanations. Lower is better, in any unit.
    fn scores(&self, _request: &Request, _candidates: &[Candidate]) -> Vec<f64> {
        Vec::new()
    }

    /// Whether the policy reads [`Candidate::cached_tokens`]. If not, no prefix index is kept.
    fn uses_prefixes(&self) -> bool {
        true
    }

    /// Whether the policy reads [`Candidate::report`]. Such a policy is also offered replicas that
    /// [are capped](Candidate::is_capped). Picking one sends the request to the next bucket.
    fn goes_by_reports(&self) -> bool {
        false
    }

    /// Whether a decode group may use the policy.
    fn serves_decode(&self) -> bool {
        true
    }

    /// The remote indexer that supplies [`Candidate::cached_tokens`], in place of the prefix index.
    fn indexer(&self) -> Option<&Indexer> {
        None
    }

    /// If set, each session stays on the replica that was first picked for it.
    fn sessions(&self) -> Option<&Sessions> {
        None
    }

    /// How long the request should wait for `chosen`, which is busy, before any replica will do.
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

/// The candidate with the lowest cost. Ties go to the one that any worker booked longest ago.
pub fn cheapest(candidates: &[Candidate], cost: impl Fn(&Candidate) -> f64) -> Pick {
    let ranked = candidates
        .iter()
        .enumerate()
        .map(|(index, candidate)| (cost(candidate), candidate.last_booked, index));
    let best = ranked.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    Pick(best.map_or(0, |(_, _, index)| index))
}
