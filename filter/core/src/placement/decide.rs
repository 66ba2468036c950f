//! The one decision: go, wait or refuse.
//!
//! Candidates pass through ordered tiers, and the policy picks among those that are left. A
//! replica's hard limits say where a request may go. Its class says when: once any of those
//! replicas is not busy, the policy may pick a busy one too.

mod reason;
mod tiers;

use std::time::Duration;

pub use self::reason::PickReason;
pub(crate) use self::reason::obstacle;
use self::tiers::{Tier, prefer};
use crate::Rng;
use crate::config::Admission;
use crate::config::classes::{Class, ClassId};
use crate::model::fleet::{ReplicaId, Slot};
use crate::model::refusal::{Overload, Refusal};
use crate::model::request::{Purpose, Request};
use crate::model::time::Time;
use crate::policy::{Candidate, Policy};

/// The most times that one request is sent to a replica.
pub const MAX_ATTEMPTS: usize = 8;
/// The most of those attempts that an engine may have worked on.
pub const MAX_RUNS: u8 = 4;

/// All that a decision rests on.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// One group's replicas that serve the model: all of a small one's, a shortlist of a large one's.
    pub candidates: &'a [Candidate],
    /// The group's policy.
    pub policy: &'a dyn Policy,
    /// What makes a replica too busy for the request.
    pub threshold: Threshold<'a>,
    /// Where it stands among the waiters.
    pub turn: Turn,
}

/// Where a request stands among the waiters.
#[derive(Clone, Copy, Debug)]
pub enum Turn {
    /// It has just come.
    Arriving {
        /// Whether there are waiters that it may have to follow.
        is_behind: bool,
    },
    /// It goes if any replica has room.
    Granted,
}

/// What makes a replica too busy for one class.
#[derive(Clone, Copy, Debug, Default)]
pub struct Threshold<'a> {
    /// The class, for its thresholds of active prefill.
    pub class: Option<&'a Class>,
    /// Whether a full window counts too.
    pub binds_late: bool,
}

impl<'a> Threshold<'a> {
    /// The threshold of `class`.
    pub fn of(admission: &'a Admission, class: ClassId) -> Self {
        let class = admission.classes.class(class);
        Self {
            class,
            binds_late: class.is_some_and(|class| admission.binds_late(class)),
        }
    }

    /// Whether `candidate` is too busy.
    pub fn is_reached(self, candidate: &Candidate) -> bool {
        let over = |class: &Class| {
            class.is_busy(
                candidate.active_prefill_tokens,
                candidate.max_num_batched_tokens,
            )
        };
        self.class.is_some_and(over) || (self.binds_late && !candidate.has_open_window())
    }

    pub(crate) fn exists(self) -> bool {
        self.binds_late || self.class.is_some_and(Class::has_threshold)
    }
}

/// What to do with a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Book and send it.
    Go(Leg),
    /// The engines are at their caps. Another bucket may take it.
    Reject,
    /// Hold it.
    Wait(Cause),
    /// Answer it here.
    Refuse(Refusal),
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
    /// From the sending to the first token, as estimated.
    pub first_token_seconds: f64,
    /// Why it is this replica.
    pub grounds: PickReason,
}

/// Why a request waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Envoy is up ahead of the shim.
    FleetUnknown,
    /// A remote indexer has yet to answer.
    Lookup,
    /// The shim has yet to grant its quotas.
    Quota,
    /// A gate's budget is spent.
    Gate,
    /// No replica serves its model now.
    Empty,
    /// Every replica is at its limit of requests, or backed off.
    Full,
    /// Every replica is too busy for its class.
    Busy,
    /// Others wait, here or perhaps in another proxy, and the scheduler must say who is first.
    Behind,
    /// The replica that holds its prefix is worth waiting for.
    Warm {
        /// That replica.
        slot: Slot,
        /// After this long, starting cold would have been better.
        patience: Duration,
    },
}

impl Cause {
    /// As explanations and spans have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::FleetUnknown => "fleet_unknown",
            Self::Lookup => "indexer",
            Self::Quota => "quota",
            Self::Gate => "gate",
            Self::Empty => "empty",
            Self::Full => "full",
            Self::Busy => "busy",
            Self::Behind => "behind",
            Self::Warm { .. } => "warm",
        }
    }

    /// Whether the request only awaits an answer of the shim, and has yet to come to the queue.
    pub(crate) fn only_asks(self) -> bool {
        matches!(self, Self::Lookup | Self::Quota)
    }
}

/// Decides where `request` goes.
pub fn decide(request: &Request, view: &View<'_>, now: Time, rng: &mut Rng) -> Decision {
    decide_watched(request, view, now, rng, |_| {})
}

/// The same, and shows `watch` the candidates that are left for the policy, if any are.
pub(crate) fn decide_watched(
    request: &Request,
    view: &View<'_>,
    now: Time,
    rng: &mut Rng,
    watch: impl FnOnce(&[Candidate]),
) -> Decision {
    let needs_room = request.purpose.needs_room();
    let mut tier = match view.candidates {
        // A subset names endpoints that exist, so there is nothing to wait for.
        [] if !needs_room || request.subset.is_some() => {
            return Decision::Refuse(Refusal::NoReplica);
        }
        [] => return Decision::Wait(Cause::Empty),
        candidates => Tier::Borrowed(candidates),
    };
    let is_untried = |candidate: &Candidate| !request.tried.contains(&candidate.id.slot);
    // A replica that is believed dead is still worth one try: it may have just come back.
    let any_answers = prefer(&mut tier, |candidate| candidate.reachable);
    if (!any_answers || !needs_room)
        && (request.tried.len() >= MAX_ATTEMPTS || !prefer(&mut tier, is_untried))
    {
        return Decision::Refuse(Refusal::NoReplica);
    }
    if request.tried.len() >= MAX_ATTEMPTS || request.runs >= MAX_RUNS {
        return Decision::Refuse(Overload::Backpressure.into());
    }
    prefer(&mut tier, |candidate| !candidate.is_ailing);
    prefer(&mut tier, |candidate| candidate.is_bound);
    if !prefer(&mut tier, |candidate| candidate.has_room(now)) && needs_room {
        return Decision::Wait(Cause::Full);
    }
    if !view.policy.goes_by_reports() {
        prefer(&mut tier, |candidate| !candidate.is_capped);
    }
    prefer(&mut tier, is_untried);
    let threshold = view.threshold;
    let all_are_busy = tier.iter().all(|candidate| threshold.is_reached(candidate));
    tiers::favour(&mut tier, request, threshold);
    if threshold.binds_late && matches!(view.turn, Turn::Granted) {
        tiers::fill_the_opening(&mut tier, threshold);
    }

    watch(&tier);
    let Some(chosen) = tier.get(view.policy.pick(request, &tier, rng).0) else {
        return Decision::Refuse(Refusal::NoReplica);
    };
    if chosen.is_capped && request.purpose != Purpose::Query {
        return Decision::Reject;
    }
    if let Turn::Arriving { is_behind } = view.turn {
        if threshold.binds_late
            && (is_behind || threshold.is_reached(chosen))
            && let Some(patience) = view.policy.patience(request, chosen, &tier)
        {
            return Decision::Wait(Cause::Warm {
                slot: chosen.id.slot,
                patience,
            });
        }
        if all_are_busy {
            return Decision::Wait(Cause::Busy);
        }
        if is_behind {
            return Decision::Wait(Cause::Behind);
        }
    }
    let grounds = PickReason::of(request, chosen, view.candidates, view.policy);
    Decision::Go(Leg::on(chosen, request, grounds))
}

impl Leg {
    pub(crate) fn on(candidate: &Candidate, request: &Request, grounds: PickReason) -> Self {
        Self {
            replica: candidate.id,
            cached_tokens: candidate.cached_tokens,
            uncached_tokens: request.tokens.saturating_sub(candidate.cached_tokens),
            pinned_tokens: candidate.pins(request),
            last_booked: candidate.last_booked,
            first_token_seconds: candidate.first_token_seconds(request),
            grounds,
        }
    }
}
