//! Whether a request is sent again after a failed attempt, from its start or from where it broke.

use std::time::Duration;

use super::in_flight::InFlight;
use super::outcome::Forward;
use crate::admission::pools::PoolId;
use crate::inspect::Engines;
use crate::inspect::reply::Fault;
use crate::model::messages::Member;
use crate::model::{
    Attempt, Fleet, MAX_ATTEMPTS, MAX_FALLBACKS, MAX_RUNS, PickReason, Purpose, ReplicaId, Request,
    Slot, Time,
};
use crate::placement::balancer::Balancer;
use crate::shared::ledger::Booking;

/// An attempt that lasted this long may have cost a whole generation, so only one more follows it.
const LONG_RUN: Duration = Duration::from_secs(3);
/// The most replicas that may die under one stream which makes progress on each.
const MAX_DEATHS: u8 = 4;
/// A stream leaves a frozen replica after this much silence. An engine may be too busy for its polls.
const FROZEN_SILENCE: Duration = Duration::from_secs(1);
/// This many 4xx replies in a row may be the replica's fault, if another replica has given none.
const SUSPICIOUS_REJECTIONS: u64 = 3;
/// The most replicas that are checked for that.
const MAX_COMPARED: usize = 32;
/// How many replicas may be asked to count the tokens of a broken stream.
const ADVISERS: usize = 3;

/// The decision to send a request again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    /// The next attempt's [`runs`](Request::runs).
    pub runs: u8,
    /// What went wrong with the last attempt.
    pub fault: Fault,
    pub(super) pool: PoolId,
    /// The replica at fault, which may be the one that prefilled.
    pub(super) replica: ReplicaId,
    /// The part of the attempt's time that does not count towards the request's deadline.
    pub(super) credit: Duration,
}

impl Retry {
    /// Makes `attempt` ready for the next decision, which backs off from the replica at fault.
    pub fn note_in(&self, attempt: &mut Attempt) {
        (attempt.runs, attempt.arrived) = (self.runs, attempt.arrived + self.credit);
        attempt.deaths += u8::from(self.fault == Fault::Died);
        if self.fault == Fault::Evicted {
            attempt.tried = vec![Attempt::ELSEWHERE];
        } else if let Some(last) = attempt.tried.last_mut() {
            *last = self.replica.slot;
        }
    }
}

impl InFlight<'_> {
    /// Whether another replica could take the request if this attempt failed.
    pub fn can_move(&self) -> bool {
        let (fleet, request) = (&self.pool.balancer.fleet, &self.open.request);
        let has_alternative = |booking| alternatives(fleet, request, booking).next().is_some();
        request.runs + 1 < MAX_RUNS && self.booking_at_fault().is_some_and(has_alternative)
    }

    /// Whether the shim has found that a replica on which the request waits is frozen.
    pub fn is_on_a_frozen_replica(&self) -> bool {
        self.open
            .booked
            .as_ref()
            .is_some_and(|booked| self.is_frozen(&booked.booking))
            || self.has_frozen_prefiller()
    }

    /// Says that the next fault is the prefill leg's. Call it before that leg is ended.
    pub fn prefill_failed(&mut self) {
        if let Some(prefill) = &mut self.open.prefill {
            prefill.has_failed = true;
        }
    }

    /// Whether the shim has found that the replica which prefills the request is frozen.
    pub fn has_frozen_prefiller(&self) -> bool {
        (self.open.prefill.as_ref()).is_some_and(|leg| self.is_frozen(&leg.booking))
    }

    /// Says that the decode replica has reported a failure before any output. If it was to fetch
    /// the prompt's blocks, their holder is blamed, and the retry is not split.
    pub fn transfer_failed(&mut self) -> Option<Retry> {
        Some(Retry {
            replica: self.open.transfer.take()?.prefiller,
            runs: self.open.request.runs + 1,
            fault: Fault::Failed,
            pool: self.open.pool,
            credit: Duration::ZERO,
        })
    }

    /// Says that the attempt has met `fault`, and returns whether another attempt should follow.
    pub fn retry(&mut self, fault: Fault, now: Time) -> Option<Retry> {
        self.open.transfer = None;
        let request = &self.open.request;
        let is_long =
            self.lasted(now)? >= LONG_RUN && matches!(fault, Fault::Unavailable | Fault::Failed);
        let runs = match fault {
            Fault::Refused | Fault::Evicted => request.runs,
            _ if is_long => (request.runs + 1).max(MAX_RUNS - 1),
            _ => request.runs + 1,
        };
        let retry = self.next_attempt(runs, fault, now)?;
        let goes_again = match fault {
            // Past the limits, the next decision refuses the request as an overload.
            Fault::Refused | Fault::Evicted => true,
            Fault::Unavailable => !is_long || runs < MAX_RUNS,
            Fault::Rejected => self.doubts_rejection() && self.can_move(),
            Fault::Failed | Fault::Hung => self.can_move(),
            // So a request that kills each replica that it reaches kills two.
            Fault::Died => self.open.request.deaths == 0 && self.can_move(),
        };
        goes_again.then_some(retry)
    }

    /// Says that the request is too long for its engine, and goes to another of its alias's targets.
    pub fn fall_back(&self, now: Time) -> Option<Retry> {
        // The replica has done no work, and nothing wrong.
        self.next_attempt(self.open.request.runs, Fault::Refused, now)
    }

    /// Returns whether another replica should carry on a stream that has met `fault` after `outputs`.
    pub fn carry_on(&self, fault: Fault, outputs: u32, now: Time) -> Option<Retry> {
        let request = &self.open.request;
        let pool_size = self
            .pool
            .balancer
            .fleet
            .slots(request.model.as_deref())
            .len();
        let deaths = request.deaths + 1;
        // The first event may be only a role. A stream that kills replicas must leave one alive.
        let is_harmless = outputs > 1 && deaths < MAX_DEATHS && usize::from(deaths) + 1 < pool_size;
        let goes_on = (fault != Fault::Died || deaths == 1 || is_harmless)
            && request.tried.len() + 1 < MAX_ATTEMPTS
            && self.others().next().is_some();
        // Nothing is generated again, so this is no further run.
        self.next_attempt(request.runs, fault, now)
            .filter(|_| goes_on)
    }

    /// Whether the request's replica is drained or dead, and its deadline has passed.
    pub fn must_leave(&self, now: Time) -> bool {
        let deadline = || {
            let slot = self.open.booked.as_ref()?.booking.replica().slot;
            self.pool
                .balancer
                .fleet
                .membership()?
                .drain_deadlines
                .get(&slot.into())
        };
        deadline().is_some_and(|deadline| *deadline <= now.as_nanos())
    }

    /// How long the request's stream may be silent.
    pub fn stall_timeout(&self) -> Duration {
        self.pool.config().stall_timeout
    }

    /// How long it may be silent before it moves. That is sooner on a replica that is out of service,
    /// which may have been told to stop.
    pub fn patience(&self) -> Duration {
        let booked = self.open.booked.as_ref();
        let member = booked.and_then(|booked| self.pool.balancer.member(booked.booking.replica()));
        match member {
            Some(member) if member.frozen => FROZEN_SILENCE,
            Some(member) if member.reachable => self.stall_timeout(),
            _ => self.stall_timeout().min(self.pool.config().hang_timeout),
        }
    }

    /// The kinds of engine that could carry on the request's stream.
    pub fn engines(&self) -> Engines {
        let fleet = &self.pool.balancer.fleet;
        let slots = fleet.slots(self.open.request.model.as_deref()).iter();
        slots
            .filter_map(|slot| fleet.member(*slot))
            .map(Member::engine)
            .collect()
    }

    /// The `ip:port` of some live replicas that could carry on the request's stream. They are far
    /// apart in the pool, since neighbours often share a machine.
    pub fn other_addresses(&self) -> Vec<String> {
        let step = self.others().count().div_ceil(ADVISERS).max(1);
        let some = self.others().step_by(step);
        some.map(|other| other.address.clone()).collect()
    }

    /// Counts a stream that has left the replica in `slot`, for another or for good.
    pub fn count_break(&mut self, slot: Slot, is_continued: bool) {
        let traffic = self.pool.balancer.report.traffic(slot);
        traffic.continued_streams += u64::from(is_continued);
        traffic.cut_streams += u64::from(!is_continued);
    }

    /// The hosts that Envoy may try after the chosen one, where it cannot ask the filter again.
    ///
    /// The chosen host comes last, or Envoy would fall back on any host of the cluster.
    pub fn fallbacks(&self, forward: &Forward) -> Vec<String> {
        let Balancer { fleet, config, .. } = &self.pool.balancer;
        let chosen = self.pool.balancer.member(forward.replica);
        let mut hosts = Vec::new();
        if let Some((booked, chosen)) = self.open.booked.as_ref().zip(chosen) {
            let subset = forward.attempt.subset.as_deref();
            let is_alike = |other: &&Member| {
                (other.ranks, other.bootstraps) == (chosen.ranks, chosen.bootstraps)
                    && (other.rank, other.engine) == (chosen.rank, chosen.engine)
                    && config
                        .buckets
                        .groups()
                        .all(|group| group.has(other) == group.has(chosen))
                    && subset
                        .is_none_or(|subset| !fleet.within(&[other.id().slot], subset).is_empty())
            };
            let alike = alternatives(fleet, &self.open.request, &booked.booking).filter(is_alike);
            hosts.extend(alike.take(MAX_FALLBACKS).map(|other| other.address.clone()));
        }
        hosts.push(forward.address.clone());
        hosts
    }

    /// How long the attempt has run. `None` if it is not Warmpath's to repeat.
    fn lasted(&self, now: Time) -> Option<Duration> {
        let booked = self.open.booked.as_ref().filter(|_| !self.is_observed())?;
        Some(
            now.since(self.open.request.arrived?)
                .saturating_sub(booked.waited),
        )
    }

    fn next_attempt(&self, runs: u8, fault: Fault, now: Time) -> Option<Retry> {
        // After a long attempt the request is still ahead of most, and has time left to wait.
        let head_start = self.pool.config().admission.queue_timeout / 2;
        Some(Retry {
            runs,
            fault,
            pool: self.open.pool,
            replica: self.booking_at_fault()?.replica(),
            credit: self.lasted(now)?.saturating_sub(head_start),
        })
    }

    fn others(&self) -> impl Iterator<Item = &Member> {
        let (fleet, request) = (&self.pool.balancer.fleet, &self.open.request);
        let booked = self.open.booked.iter();
        booked.flat_map(move |booked| others(fleet, request, &booked.booking))
    }

    /// A 4xx is the client's fault, unless one replica gives it to everyone and so looks idle. Only
    /// another replica's answer to the same request can tell the two apart.
    fn doubts_rejection(&mut self) -> bool {
        let request = &self.open.request;
        let Some(booked) = self
            .open
            .booked
            .as_ref()
            .filter(|_| request.purpose == Purpose::Work)
        else {
            return false;
        };
        let Balancer {
            store,
            fleet,
            ledger,
            ..
        } = &mut self.pool.balancer;
        let own = booked.booking.replica().slot;
        ledger.rejected(&**store, own);
        if ledger.rejections(own) < SUSPICIOUS_REJECTIONS {
            return false;
        }
        let others = alternatives(fleet, request, &booked.booking).take(MAX_COMPARED);
        let others = Vec::from_iter(others.map(|other| other.id().slot));
        ledger.refresh(&**store, &others);
        others.iter().any(|slot| ledger.rejections(*slot) == 0)
    }

    /// The booking that another attempt must move.
    fn booking_at_fault(&self) -> Option<&Booking> {
        let answer = &self.open.booked.as_ref()?.booking;
        let prefill = self
            .open
            .prefill
            .as_ref()
            .filter(|leg| leg.has_failed || self.is_frozen(&leg.booking));
        Some(prefill.map_or(answer, |leg| &leg.booking))
    }

    fn is_frozen(&self, booking: &Booking) -> bool {
        self.pool
            .balancer
            .member(booking.replica())
            .is_some_and(|member| member.frozen)
    }
}

/// Those of the [`others`] that have not had the request.
fn alternatives<'a>(
    fleet: &'a Fleet,
    request: &'a Request,
    booking: &Booking,
) -> impl Iterator<Item = &'a Member> + use<'a> {
    others(fleet, request, booking).filter(|other| !request.tried.contains(&other.id().slot))
}

/// The live replicas that could take over `booking`, starting after the booked one.
fn others<'a>(
    fleet: &'a Fleet,
    request: &'a Request,
    booking: &Booking,
) -> impl Iterator<Item = &'a Member> + use<'a> {
    let own = booking.replica().slot;
    let slots = match booking.leg.reason {
        PickReason::Pinned | PickReason::Observed => &[],
        _ => fleet.slots(request.model.as_deref()),
    };
    let (before, after) = slots.split_at(slots.partition_point(|slot| *slot <= own));
    let only_prefills = fleet.member(own).is_some_and(|member| !member.decodes());
    let can_do_it = move |member: &Member| {
        if only_prefills {
            member.prefills
        } else {
            member.decodes()
        }
    };
    after
        .iter()
        .chain(before)
        .filter(move |slot| **slot != own)
        .filter_map(|slot| fleet.member(*slot))
        .filter(move |member| member.reachable && can_do_it(member))
}
