//! A decision in a word: why a replica was chosen, and why another was not considered.

use super::Threshold;
use crate::model::{PickReason, Request, Time};
use crate::policy::{Candidate, Policy};

/// A lead in cached tokens of less than this fraction of the prompt explains nothing.
const NEGLIGIBLE_FRACTION: u32 = 32;

pub(super) fn pick_reason(
    request: &Request,
    chosen: &Candidate,
    all: &[Candidate],
    policy: &dyn Policy,
) -> PickReason {
    let exceeds = |more: &Candidate, less: &Candidate| {
        more.cached_tokens.saturating_sub(less.cached_tokens) > request.tokens / NEGLIGIBLE_FRACTION
    };
    if chosen.is_bound {
        PickReason::Session
    } else if all.len() == 1 {
        PickReason::Only
    } else if chosen.holds_adapter && all.iter().any(|other| !other.holds_adapter) {
        PickReason::Adapter
    } else if policy.uses_prefixes()
        && all.iter().any(|other| exceeds(chosen, other))
        && !all.iter().any(|other| exceeds(other, chosen))
    {
        PickReason::Prefix
    } else if all.iter().any(|other| other.nearness < chosen.nearness) {
        PickReason::Locality
    } else {
        PickReason::Balance
    }
}

/// Why `candidate` is not among the `finalists` that the policy saw, in the order of the tiers.
pub(crate) fn obstacle(
    request: &Request,
    candidate: &Candidate,
    finalists: &[Candidate],
    threshold: Threshold<'_>,
    now: Time,
) -> Option<&'static str> {
    let any = |quality: &dyn Fn(&Candidate) -> bool| finalists.iter().any(quality);
    if any(&|finalist| finalist.id == candidate.id) {
        return None;
    }
    let obstacles = [
        (!candidate.reachable, "unreachable"),
        (candidate.is_ailing, "ailing"),
        (any(&|finalist| finalist.is_bound), "not its session's"),
        (candidate.is_full, "at max_ongoing_requests"),
        (!candidate.has_room(now), "backed off"),
        (candidate.is_capped, "at a cap"),
        (request.tried.contains(&candidate.id.slot), "tried before"),
        (
            !candidate.holds_adapter && any(&|finalist| finalist.holds_adapter),
            "lacks the adapter",
        ),
        (
            any(&|finalist| finalist.nearness > candidate.nearness),
            "further away",
        ),
        (threshold.is_reached(candidate), "busy"),
        (candidate.coldness > 0.0, "warming up"),
    ];
    let first = obstacles.into_iter().find(|(holds, _)| *holds);
    Some(first.map_or("passed over", |(_, obstacle)| obstacle))
}
