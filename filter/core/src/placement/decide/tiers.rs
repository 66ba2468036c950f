//! The preferences that stand ahead of every policy. None of them makes a request wait.

use std::borrow::Cow;

use super::Threshold;
use crate::model::Request;
use crate::model::messages::Nearness;
use crate::policy::Candidate;

/// An adapter spreads once its holders have twice the requests of the idlest replica, and this many.
const SPREAD_MARGIN: u32 = 8;

/// A busy or distant replica must hold this many more tokens than an open or near one to be weighed.
const WARMER_TOKENS: u32 = 128;

/// Most preferences exclude no one, so the candidates are copied only once one does.
pub type Tier<'a> = Cow<'a, [Candidate]>;

/// Narrows `tier` to those that `is_preferred`, and tells whether there are any. If not, all stay.
pub fn prefer(tier: &mut Tier<'_>, is_preferred: impl Fn(&Candidate) -> bool) -> bool {
    let any = tier.iter().any(&is_preferred);
    if any && !tier.iter().all(&is_preferred) {
        tier.to_mut().retain(is_preferred);
    }
    any
}

/// Narrows replicas that all have room: by adapter or else by locality, and by warm-up.
pub fn favour(tier: &mut Tier<'_>, request: &Request, threshold: Threshold<'_>) {
    if request.adapter.is_some() {
        prefer(tier, |candidate| {
            candidate.holds_adapter || !candidate.is_at_max_lora
        });
    }
    spare_the_cold(tier, threshold);
    if request.adapter.is_some() {
        return follow_the_adapter(tier);
    }
    for nearness in [Nearness::Node, Nearness::Zone] {
        let is_near = |candidate: &Candidate| candidate.nearness >= nearness;
        let near = || tier.iter().filter(|candidate| is_near(candidate));
        if near().any(|candidate| !threshold.is_reached(candidate)) {
            // A hop costs less than prefill, so the policy also sees those that hold more.
            let cached = near().map(|candidate| candidate.cached_tokens).max();
            let warmer = cached.unwrap_or(0).saturating_add(WARMER_TOKENS);
            prefer(tier, |candidate| {
                is_near(candidate) || candidate.cached_tokens > warmer
            });
            return;
        }
    }
}

/// A grant is for an open window. Spent elsewhere, it leaves that open for the next grant too, and
/// the queue moves into the engines.
pub fn fill_the_opening(tier: &mut Tier<'_>, threshold: Threshold<'_>) {
    // The shim's estimate may be a few tokens ahead of this one, and then no window is open yet.
    let widest = tier
        .iter()
        .map(|candidate| candidate.headroom_tokens)
        .fold(f64::MIN, f64::max);
    let is_open = |candidate: &Candidate| {
        !threshold.is_reached(candidate) || (widest <= 0.0 && candidate.headroom_tokens == widest)
    };
    let open = tier.iter().filter(|candidate| is_open(candidate));
    if let Some(cached) = open.map(|candidate| candidate.cached_tokens).max() {
        let is_warmer =
            |candidate: &Candidate| candidate.cached_tokens > cached.saturating_add(WARMER_TOKENS);
        tier.to_mut()
            .retain(|candidate| is_open(candidate) || is_warmer(candidate));
    }
}

/// Like [`prefer`], but not if that leaves only busy replicas.
fn prefer_unless_busy(
    tier: &mut Tier<'_>,
    threshold: Threshold<'_>,
    is_preferred: impl Fn(&Candidate) -> bool,
) -> bool {
    let is_open = |candidate| is_preferred(candidate) && !threshold.is_reached(candidate);
    tier.iter().any(is_open) && prefer(tier, is_preferred)
}

/// A new replica's share of the warm ones' load grows with its warmth.
fn spare_the_cold(tier: &mut Tier<'_>, threshold: Threshold<'_>) {
    let warm = || tier.iter().filter(|candidate| candidate.coldness == 0.0);
    let count = warm().count();
    if count == 0 || count == tier.len() {
        return;
    }
    let mean = warm()
        .map(|candidate| f64::from(candidate.requests))
        .sum::<f64>()
        / count as f64;
    prefer_unless_busy(tier, threshold, |candidate| {
        candidate.coldness == 0.0
            || f64::from(candidate.requests) <= (1.0 - candidate.coldness) * mean
    });
}

/// Loading an adapter costs more than a short queue, so only real imbalance spreads one.
fn follow_the_adapter(tier: &mut Tier<'_>) {
    let fewest_requests = tier.iter().map(|candidate| candidate.requests).min();
    let crowded = fewest_requests
        .unwrap_or(0)
        .saturating_mul(2)
        .saturating_add(SPREAD_MARGIN);
    prefer(tier, |candidate| candidate.requests < crowded);
    if !prefer(tier, |candidate| candidate.holds_adapter) {
        let fewest = tier.iter().map(|candidate| candidate.adapters).min();
        prefer(tier, |candidate| Some(candidate.adapters) == fewest);
    }
}
