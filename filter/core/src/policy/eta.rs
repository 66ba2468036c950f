//! The default policy: picks the replica with the soonest first token, counting what the request
//! costs other requests.
//!
//! A replica's cost is a time. It is the prefill ahead of the request plus the request's own, at
//! that replica's speed, and the time to load or pull what is not on its GPU. Charges are added for the decoding that the prefill stalls, for pinned
//! cache, for the conversations that the prompt evicts, and for prefill that another replica would
//! not have to repeat. The estimate is no finer than an engine's step, so replicas within a step of
//! the best take turns, which spreads both work and cache evenly.

use std::time::Duration;

use serde::Deserialize;

use super::{Candidate, Pick, Policy, cheapest};
use crate::model::{Request, Rng};

/// The charge for repeated prefill, which evicts another prefix.
const REPEAT_CHARGE: f64 = 0.5;
/// Repeated prefill also delays later requests. This is added when every replica has a backlog.
const CONGESTION_CHARGE: f64 = 5.0;
/// The share of this request's prefill that is charged for each request whose decoding it stalls.
const STALL_CHARGE: f64 = 0.12;
/// An uncached prompt stalls some requests wherever it goes. Its charge levels off at this many
/// requests, so that in large batches it does not outweigh the wait for the first token.
const COLD_STALL_REQUESTS: f64 = 50.0;
/// What a running request, and each token that it pins, add to an engine's step, in tokens.
const REQUEST_CHARGE: f64 = 2.0;
const PINNED_CHARGE: f64 = 0.005;
/// Past this share of pinned cache, an engine soon has to queue or preempt.
const CROWDED: f64 = 0.8;
/// The charge for each pinned token beyond `CROWDED`, if the whole prompt is new there. A cached one
/// would take as much room on any other replica, and be prefilled again too.
const CROWDING_CHARGE: f64 = 0.3;
/// The charge for each token that evicts a conversation which is expected back. That conversation
/// must be prefilled again, and evicts another when it is.
const EVICTION_CHARGE: f64 = 2.0;
/// Conversations grow, so the charge sets in gradually once less than this share of a cache is free.
const ROOM_TO_GROW: f64 = 0.5;
/// The charge for each pulled token, which leaves a dead copy in the donor's cache.
const PULL_CHARGE: f64 = 0.02;
/// About an engine's step, in tokens of prefill.
const STEP_TOKENS: f64 = 128.0;
/// A prefill of up to this many tokens delays no other request for long.
const SHORT_TOKENS: u32 = 500;
/// A match shorter than this fraction of the prompt is no reason to prefer a replica.
const NEGLIGIBLE_FRACTION: u32 = 32;

/// Picks the replica with the soonest first token, counting what the request costs other requests.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Eta {}

impl Policy for Eta {
    fn pick(&self, request: &Request, candidates: &[Candidate], _: &mut Rng) -> Pick {
        let estimate = Estimate::new(request, candidates);
        let pick = cheapest(candidates, |candidate| estimate.cost(candidate));
        let Some(best) = candidates.get(pick.0) else {
            return pick;
        };

        let bound = estimate.cost(best) + STEP_TOKENS / best.prefill_rate;
        let is_as_good = |other: &Candidate| {
            estimate.cached(other) >= estimate.cached(best)
                // A larger batch hardly delays the first token, but it slows the rest of the
                // answer, and may meet the engine's `max_num_seqs`.
                && other.requests <= best.requests.saturating_add(best.requests / 16)
                && estimate.cost(other) <= bound
        };
        cheapest(
            candidates,
            |other| if is_as_good(other) { 0.0 } else { 1.0 },
        )
    }

    fn scores(&self, request: &Request, candidates: &[Candidate]) -> Vec<f64> {
        let estimate = Estimate::new(request, candidates);
        candidates
            .iter()
            .map(|candidate| estimate.cost(candidate))
            .collect()
    }

    /// The prefill time that `chosen` saves. Waiters are not in its backlog, so with longer
    /// waits they would pile up there unseen.
    fn patience(
        &self,
        request: &Request,
        chosen: &Candidate,
        candidates: &[Candidate],
    ) -> Option<Duration> {
        let others = candidates.iter().filter(|other| other.id != chosen.id);
        let elsewhere = others
            .map(Candidate::saved_tokens)
            .max()?
            .max(request.popular_tokens);
        let saved = f64::from(chosen.saved_tokens().saturating_sub(elsewhere));
        // A short prefill goes first in any order, so it may as well wait in the engine.
        let is_long = chosen.uncached_tokens(request) > SHORT_TOKENS;
        Duration::try_from_secs_f64(saved / chosen.prefill_rate)
            .ok()
            .filter(|_| is_long && saved > STEP_TOKENS)
    }
}

struct Estimate<'a> {
    request: &'a Request,
    /// What each uncached token costs the other requests.
    repeat_seconds: f64,
    /// No replica holds more than a quarter of the prompt.
    is_cold: bool,
}

impl<'a> Estimate<'a> {
    fn new(request: &'a Request, candidates: &[Candidate]) -> Self {
        let total_rate: f64 = candidates
            .iter()
            .map(|candidate| candidate.prefill_rate)
            .sum();
        let backlogged = candidates
            .iter()
            .filter(|candidate| candidate.backlog_tokens > 0.0);
        let congestion = (backlogged.count() as f64 / candidates.len() as f64).powi(2);
        Self {
            request,
            // Use the pool's speed, so that a slow replica keeps the conversations that it holds.
            repeat_seconds: (REPEAT_CHARGE + CONGESTION_CHARGE * congestion)
                * candidates.len() as f64
                / total_rate,
            is_cold: candidates
                .iter()
                .all(|candidate| candidate.held_tokens() <= request.tokens / 4),
        }
    }

    /// In seconds.
    fn cost(&self, candidate: &Candidate) -> f64 {
        let (tokens, popular_tokens) = (self.request.tokens, self.request.popular_tokens);
        let cached = self.cached(candidate);
        // A popular prefix counts as cached everywhere, so that it can spread to other replicas.
        let uncached = f64::from(tokens.saturating_sub(cached.max(popular_tokens)));
        // The prefix spreads only under load: of two idle replicas, the one that has it wins.
        let tie_break = if cached < popular_tokens { 1.0 } else { 0.0 };

        let requests = f64::from(candidate.requests);
        let stalled = if self.is_cold {
            requests / (1.0 + requests / COLD_STALL_REQUESTS)
        } else {
            requests
        };
        let pinned = candidate.pinned_tokens as f64;
        let crowding =
            (pinned + f64::from(tokens) - CROWDED * candidate.cache_tokens as f64).max(0.0);
        let pulled = candidate.pull.map_or(0.0, |pull| pull.tokens.into());
        let eviction_risk = candidate.room_tokens.map_or(0.0, |room| {
            let left = (room as f64 - uncached - pulled) / candidate.cache_tokens as f64;
            (1.0 - left / ROOM_TO_GROW).clamp(0.0, 1.0)
        });
        let work = candidate.backlog_tokens
            + uncached * (1.0 + STALL_CHARGE * stalled)
            + REQUEST_CHARGE * requests
            + PINNED_CHARGE * pinned
            + CROWDING_CHARGE * crowding * uncached / f64::from(tokens.max(1))
            + EVICTION_CHARGE * eviction_risk * uncached
            + f64::from(candidate.transfer_tokens())
            + PULL_CHARGE * pulled
            + tie_break;
        work / candidate.prefill_rate + self.repeat_seconds * uncached
    }

    /// The tokens that count as cached on `candidate`. A prompt that only starts like many others
    /// is cold traffic, so its popular prefix counts as cached on all replicas.
    fn cached(&self, candidate: &Candidate) -> u32 {
        let (tokens, popular_tokens) = (self.request.tokens, self.request.popular_tokens);
        let shared_prefix = if popular_tokens <= tokens / 2 {
            popular_tokens
        } else {
            0
        };
        candidate
            .reused_tokens()
            .max(shared_prefix)
            .max(tokens / NEGLIGIBLE_FRACTION)
    }
}
