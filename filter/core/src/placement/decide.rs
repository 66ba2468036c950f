//! The one decision: go, wait or refuse.
//!
//! Candidates pass through ordered tiers, and the policy picks among those that are left. A
//! replica's hard limits say where a request may go. Its class says when: once any of those
//! replicas is not busy, the policy may pick a busy one too.

mod reason;
mod tiers;

pub(crate) use self::reason::obstacle;
use self::tiers::{Tier, prefer};
use crate::config::Admission;
use crate::config::classes::Class;
use crate::model::{
    ClassId, Leg, MAX_ATTEMPTS, MAX_RUNS, Overload, PickReason, Purpose, Refusal, Request, Rng,
    Time, WaitCause,
};
use crate::policy::{Candidate, Policy};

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
    Wait(WaitCause),
    /// Answer it here.
    Refuse(Refusal),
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
        [] => return Decision::Wait(WaitCause::Empty),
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
        return Decision::Wait(WaitCause::Full);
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
            return Decision::Wait(WaitCause::Warm {
                slot: chosen.id.slot,
                patience,
            });
        }
        if all_are_busy {
            return Decision::Wait(WaitCause::Busy);
        }
        if is_behind {
            return Decision::Wait(WaitCause::Behind);
        }
    }
    let reason = reason::pick_reason(request, chosen, view.candidates, view.policy);
    Decision::Go(leg_on(chosen, request, reason))
}

pub(crate) fn leg_on(candidate: &Candidate, request: &Request, reason: PickReason) -> Leg {
    Leg {
        replica: candidate.id,
        cached_tokens: candidate.cached_tokens,
        uncached_tokens: request.tokens.saturating_sub(candidate.cached_tokens),
        pinned_tokens: candidate.pins(request),
        last_booked: candidate.last_booked,
        first_token_seconds: candidate.first_token_seconds(request),
        reason,
    }
}
