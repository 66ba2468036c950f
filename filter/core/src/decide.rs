//! The one decision: go, wait or refuse.
//!
//! Candidates pass through ordered tiers, and the policy picks within the first that has any.

use crate::Rng;
use crate::fleet::ReplicaId;
use crate::policy::{Candidate, Policy};
use crate::refusal::Refusal;
use crate::request::Request;
use crate::time::Time;

/// The most replicas that one request tries to connect to.
pub const MAX_ATTEMPTS: usize = 8;

/// All that a decision rests on.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// The replicas that could take the request.
    pub supply: Supply<'a>,
    /// The pool's policy.
    pub policy: &'a dyn Policy,
}

/// What a pool has to offer one request.
#[derive(Clone, Copy, Debug)]
pub enum Supply<'a> {
    /// The shim has not named the replicas yet.
    FleetUnknown,
    /// The pool has never heard of the request's model.
    ModelUnknown,
    /// Replicas that serve the model: all of a small pool's, a shortlist of a large one's.
    Candidates(&'a [Candidate]),
}

/// What to do with a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Book and send it.
    Go(Plan),
    /// Hold it.
    Wait(Cause),
    /// Answer it here.
    Refuse(Refusal),
}

/// Where a request goes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The leg that answers the client.
    pub leg: Leg,
}

/// One replica's part in a plan.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Leg {
    /// The replica.
    pub replica: ReplicaId,
    /// The leading tokens that it is believed to hold.
    pub cached_tokens: u32,
    /// The tokens that it must prefill.
    pub uncached_tokens: u32,
    /// The cache that the request keeps from eviction while it runs.
    pub pinned_tokens: u32,
    /// The replica's latest booking as the decision saw it.
    pub last_booked: Time,
}

/// Why a request waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Envoy is up ahead of the shim.
    FleetUnknown,
    /// A gate is shut.
    Gate,
}

impl Cause {
    /// The answer for a request whose deadline passes while it waits for this cause.
    pub(crate) fn expired(self) -> Refusal {
        match self {
            Self::FleetUnknown => Refusal::FleetUnknown,
            Self::Gate => Refusal::NoReplica,
        }
    }
}

/// Decides where `request` goes.
pub fn decide(request: &Request, view: &View<'_>, now: Time, rng: &mut Rng) -> Decision {
    let candidates = match view.supply {
        Supply::FleetUnknown => return Decision::Wait(Cause::FleetUnknown),
        Supply::ModelUnknown => {
            return Decision::Refuse(Refusal::UnknownModel(
                request.model.clone().unwrap_or_default(),
            ));
        }
        Supply::Candidates(_) if request.tried.len() >= MAX_ATTEMPTS => &[],
        Supply::Candidates(candidates) => candidates,
    };
    let untried = |candidate: &Candidate| !request.tried.contains(&candidate.id.slot);
    let answering = |candidate: &Candidate| untried(candidate) && candidate.is_answering(now);
    // A replica that is believed dead is still better than a refusal: it may have just come back.
    let tiers: [&dyn Fn(&Candidate) -> bool; 2] = [&answering, &untried];

    for admits in tiers {
        let tier: Vec<Candidate> = candidates.iter().copied().filter(admits).collect();
        if !tier.is_empty()
            && let Some(chosen) = tier.get(view.policy.pick(request, &tier, rng).0)
        {
            return Decision::Go(Plan {
                leg: Leg::on(chosen, request),
            });
        }
    }
    Decision::Refuse(Refusal::NoReplica)
}

impl Leg {
    fn on(candidate: &Candidate, request: &Request) -> Self {
        Self {
            replica: candidate.id,
            cached_tokens: candidate.cached_tokens,
            uncached_tokens: request.tokens.saturating_sub(candidate.cached_tokens),
            // Other running requests already pin a popular prefix.
            pinned_tokens: request
                .tokens
                .saturating_sub(request.popular_tokens.min(candidate.cached_tokens)),
            last_booked: candidate.last_booked,
        }
    }
}
