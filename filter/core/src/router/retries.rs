//! Whether a request is sent again, after an attempt that has shown its client nothing.

use std::time::Duration;

use super::{Booked, Forward, Router};
use crate::inspect::reply::Fault;
use crate::model::messages::Member;
use crate::model::{Attempt, Fleet, MAX_RUNS, PickReason, Purpose, ReplicaId, RequestId, Time};

/// An attempt that lasted this long may have cost a whole generation, so only one more follows it.
const LONG_RUN: Duration = Duration::from_secs(3);
/// So many 4xx replies in a row may be the replica's fault, if another has none.
const SUSPICIOUS_REJECTIONS: u64 = 3;
/// The most replicas that it is compared with.
const COMPARED: usize = 32;
/// How many other hosts are named to an Envoy that cannot ask the filter again.
const FALLBACKS: usize = 2;

/// The decision to send a request again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    /// The next attempt's [`runs`](crate::Request::runs).
    pub runs: u8,
    /// What the last one met.
    pub fault: Fault,
    pool: usize,
    replica: ReplicaId,
}

impl Retry {
    /// Has the next decision back off from the replica at fault, which may be the one that prefilled.
    pub fn note_in(&self, attempt: &mut Attempt) {
        if let Some(last) = attempt.tried.last_mut() {
            *last = self.replica.slot;
        }
    }
}

impl Router {
    /// Whether a request that has been sent could go to another replica.
    pub fn can_move(&self, id: RequestId) -> bool {
        self.leg_at_fault(id).is_some_and(|booked| {
            let pool = self.pools.get(booked.pool);
            booked.request.runs + 1 < MAX_RUNS
                && pool.is_some_and(|pool| others(&pool.fleet, booked).next().is_some())
        })
    }

    /// Whether the shim has found that a replica on which the request waits is frozen.
    pub fn is_on_a_frozen_replica(&self, id: RequestId) -> bool {
        let mut legs = self
            .booked
            .get(&id)
            .into_iter()
            .chain(self.prefills.get(&id));
        legs.any(|leg| self.member_of(leg).is_some_and(|member| member.frozen))
    }

    /// Says that a fault which follows is the prefill leg's. Call it before [`Self::prefill_ended`].
    pub fn prefill_failed(&mut self, id: RequestId) {
        if let Some(prefill) = self.prefills.get_mut(&id) {
            prefill.has_failed = true;
        }
    }

    /// Says that the request's attempt has met `fault`, and tells whether another should follow.
    pub fn retry(&mut self, id: RequestId, fault: Fault, now: Time) -> Option<Retry> {
        let can_move = self.can_move(id);
        let booked = self.booked.get(&id).filter(|_| !self.is_observed(id))?;
        let runs = booked.request.runs;
        let lasted = now
            .since(booked.request.arrived?)
            .saturating_sub(booked.waited);
        let is_long = lasted >= LONG_RUN && matches!(fault, Fault::Unavailable | Fault::Failed);
        let retry = Retry {
            runs: match fault {
                Fault::Refused => runs,
                _ if is_long => (runs + 1).max(MAX_RUNS - 1),
                _ => runs + 1,
            },
            fault,
            pool: booked.pool,
            replica: self.leg_at_fault(id)?.booking.replica(),
        };
        let goes_again = match fault {
            // Past the limits, the next decision refuses it as overload.
            Fault::Refused => true,
            Fault::Unavailable => !is_long || retry.runs < MAX_RUNS,
            Fault::Rejected => self.doubts_rejection(id) && can_move,
            Fault::Failed | Fault::Hung => can_move,
        };
        goes_again.then_some(retry)
    }

    /// Counts the attempt before `retry` as its replica's failure.
    pub fn blame(&mut self, retry: Retry, now: Time) {
        if let Some(pool) = self.pools.get_mut(retry.pool) {
            pool.count_failure(&*self.store, retry.replica, now);
        }
    }

    /// The hosts that Envoy may try after the chosen one, where it cannot ask the filter again.
    ///
    /// The chosen one comes last, or Envoy would fall back on any host of the cluster.
    pub fn fallbacks(&self, forward: &Forward) -> Vec<String> {
        let id = forward.attempt.holder.request;
        let mut hosts = Vec::new();
        if let Some(booked) = self.booked.get(&id)
            && let Some((pool, chosen)) = self.pools.get(booked.pool).zip(self.member_of(booked))
        {
            let subset = forward.attempt.subset.as_deref();
            let groups = || pool.buckets.all().iter().flat_map(|bucket| bucket.groups());
            let is_alike = |other: &&Member| {
                (other.ranks, other.bootstraps) == (chosen.ranks, chosen.bootstraps)
                    && (other.rank, other.engine) == (chosen.rank, chosen.engine)
                    && groups().all(|group| group.has(other) == group.has(chosen))
                    && subset.is_none_or(|named| {
                        !pool.fleet.within(&[other.id().slot], named).is_empty()
                    })
            };
            let alike = others(&pool.fleet, booked).filter(is_alike);
            hosts.extend(alike.take(FALLBACKS).map(|other| other.address.clone()));
        }
        hosts.push(forward.address.clone());
        hosts
    }

    /// A 4xx is the client's fault, unless one replica gives it to all and so looks idle. Only
    /// another replica's answer to the same request can tell.
    fn doubts_rejection(&mut self, id: RequestId) -> bool {
        let booked = self.booked.get(&id);
        let Some(booked) = booked.filter(|booked| booked.request.purpose == Purpose::Work) else {
            return false;
        };
        let Some(pool) = self.pools.get_mut(booked.pool) else {
            return false;
        };
        let own = pool.count_rejection(&*self.store, booked.booking.replica().slot);
        own >= SUSPICIOUS_REJECTIONS && {
            let compared = others(&pool.fleet, booked).take(COMPARED);
            let slots = Vec::from_iter(compared.map(|other| other.id().slot));
            pool.fewest_rejections(&*self.store, &slots) == Some(0)
        }
    }

    /// The leg that another attempt must move.
    fn leg_at_fault(&self, id: RequestId) -> Option<&Booked> {
        let prefill = self.prefills.get(&id).filter(|prefill| {
            prefill.has_failed || self.member_of(prefill).is_some_and(|member| member.frozen)
        });
        self.booked.get(&id).map(|booked| prefill.unwrap_or(booked))
    }

    fn member_of(&self, booked: &Booked) -> Option<&Member> {
        let replica = booked.booking.replica();
        let member = self.pools.get(booked.pool)?.fleet.member(replica.slot);
        member.filter(|member| member.id() == replica)
    }
}

/// The live replicas that could run a leg and have not had its request, starting after its own.
fn others<'a>(fleet: &'a Fleet, booked: &'a Booked) -> impl Iterator<Item = &'a Member> {
    let (request, own) = (&booked.request, booked.booking.replica().slot);
    let slots = match booked.booking.leg.reason {
        PickReason::Pinned | PickReason::Observed => &[],
        _ => fleet.slots(request.model.as_deref()),
    };
    let (before, after) = slots.split_at(slots.partition_point(|slot| *slot <= own));
    let only_prefills = fleet.member(own).is_some_and(|member| !member.decodes());
    let in_turn = after.iter().chain(before);
    in_turn
        .filter(move |slot| **slot != own && !request.tried.contains(slot))
        .filter_map(|slot| fleet.member(*slot))
        .filter(move |member| {
            member.reachable
                && if only_prefills {
                    member.prefills
                } else {
                    member.decodes()
                }
        })
}
