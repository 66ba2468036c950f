//! A request's way from its arrival to a booking: at once if it may, and otherwise as a waiter.

use std::time::Duration;

use rand::RngExt;

use super::outage::blames_load;
use super::pool::{Ask, Placement, Pool, Unplaced};
use super::waiters::{Wait, Waiter};
use super::{Booked, Forward, Outcome, Prefill, Router};
use crate::config::{Admission, ReplicaUrl};
use crate::inspect::Bootstrap;
use crate::model::messages::{Member, QueueDecisions};
use crate::model::{
    Attempt, GateRefusal, Headers, Overload, Purpose, Refusal, Request, RequestId, Rng, Slot, Time,
    WaitCause,
};
use crate::placement::hints::{self};
use crate::shared::store::Store;

/// The longest that a request is held for a shim that has never spoken.
pub const FLEET_WAIT: Duration = Duration::from_secs(10);
/// How long a request that declines to wait allows for the shim's yes or no.
const VERDICT_WAIT: Duration = Duration::from_secs(1);

impl Router {
    pub(super) fn arrive(
        &mut self,
        id: RequestId,
        index: usize,
        mut request: Request,
        headers: Headers<'_>,
        now: Time,
    ) -> Outcome {
        let Some(pool) = self.pools.get(index) else {
            return self.refuse(Refusal::NoReplica);
        };
        let routing = match pool.read_routing(headers, &mut request) {
            Ok(routing) => routing,
            Err(refusal) => return self.refuse(refusal),
        };
        let hints = |request: &Request, admission: &Admission| {
            hints::Waiting::read(headers, request, admission)
        };
        let outcome = self.enter(id, index, (request, routing), Ask::Arrive, hints, now);
        if outcome == Outcome::Hold
            && let Some((before, [pool, after @ ..])) = self.pools.split_at_mut_checked(index)
            && let Some(waiter) = pool.waiters.get_mut(id)
        {
            // It may yet move to another pool, and its headers will be out of reach then.
            for other in before.iter().chain(&*after) {
                waiter.routing.read_labels(
                    headers,
                    other
                        .admission
                        .trusted_labels()
                        .chain(other.session_headers()),
                );
            }
        }
        outcome
    }

    /// A waiter that only asked the shim something now comes to the queue, and meets its limits like any other.
    pub(super) fn reenter(&mut self, id: RequestId, index: usize, now: Time) {
        if let Some(waiter) = self.dismiss(id, index, None) {
            let entrant = (waiter.request, waiter.routing);
            let outcome = self.enter(id, index, entrant, Ask::Return, |_, _| waiter.hints, now);
            self.release(id, outcome, now);
        }
    }

    /// Books, holds or refuses a request that is not among the waiters.
    fn enter(
        &mut self,
        id: RequestId,
        index: usize,
        (mut request, routing): (Request, hints::Routing),
        ask: Ask,
        hints: impl FnOnce(&Request, &Admission) -> hints::Waiting,
        now: Time,
    ) -> Outcome {
        let Some(pool) = self.pools.get_mut(index) else {
            return self.refuse(Refusal::NoReplica);
        };
        let arrived = *request.arrived.get_or_insert(now);
        let placed = pool.place(
            &*self.store,
            (id, &mut request),
            &routing,
            ask,
            now,
            &mut self.rng,
        );
        let wait = match placed {
            Ok(booking) => return self.forward(id, index, request, booking, now),
            Err(Unplaced::Refuse(refusal)) => {
                return self.refuse_in(index, refusal, (&request, None), now);
            }
            Err(Unplaced::Wait(wait)) => wait,
        };

        let hints = hints(&request, &pool.admission);
        let is_admitted = !request.tried.is_empty();
        // A queue that is full of another model's or class's waiters must not bar free capacity.
        let has_room = match wait.cause {
            WaitCause::Gate => wait.shut.is_none(),
            cause => matches!(cause, WaitCause::Behind | WaitCause::Warm { .. }),
        };
        // Asking the shim is no wait, so it meets no limit for that.
        let only_asks = wait.cause.only_asks();
        let mut waiter = Waiter {
            class: routing.classify(&request, wait.cached_tokens, &pool.admission),
            request,
            routing,
            hints,
            wait,
            arrived,
            deadline: now,
            is_admitted,
            overflow: None,
        };
        // A busy shortlist or someone else's wait proves nothing; the shim knows if it could start.
        let shim_may_know_better = self.is_linked && waiter.has_ticket() && !is_admitted;
        // Its deadline could pass before this proxy's turn comes, so it asks to go out of turn.
        let round = pool
            .fleet
            .round()
            .filter(|_| waiter.wait.cause == WaitCause::Behind);
        if round.is_some_and(|round| deadline(pool, &waiter) < arrived + round) {
            waiter.hints.timeout = Some(Duration::ZERO);
        }
        if hints.declines() && !shim_may_know_better && !only_asks {
            return self.refuse_waiter(index, None, &waiter, now);
        }
        let mut enter = |limits| {
            pool.queue_depth
                .enter(&*self.store, waiter.request.body_bytes, limits, now)
        };
        let mut entered =
            enter(Some(pool.admission.max_queued()).filter(|_| !is_admitted && !only_asks));
        if entered.is_err() && has_room && shim_may_know_better {
            waiter.overflow = std::mem::replace(&mut entered, enter(None)).err();
            waiter.hints.timeout = Some(Duration::ZERO);
        }
        if let Err(overload) = entered {
            return self.refuse_waiter(index, Some(overload.into()), &waiter, now);
        }
        hold(pool, &*self.store, id, waiter);
        Outcome::Hold
    }

    /// Carries out the shim's grants and rejections.
    pub(super) fn obey(&mut self, index: usize, verdicts: QueueDecisions, now: Time) {
        for grant in verdicts.grants {
            if !self.offer(grant.request, index, Some(grant.slot as Slot), now)
                && let Some(pool) = self.pools.get_mut(index)
            {
                pool.waiters.decline_grant(grant.request);
            }
        }
        for rejection in verdicts.rejections {
            let refusal = rejection
                .limit
                .map(|limit| Overload::ClassLimit(limit).into());
            self.turn_away(rejection.request, index, refusal, now);
        }
    }

    /// Ends the waits that are overdue, and those that no shim will end.
    pub(super) fn wake(&mut self, now: Time) {
        for index in 0..self.pools.len() {
            while let Some(id) = self
                .pools
                .get(index)
                .and_then(|pool| pool.waiters.first_expired(now))
            {
                self.expire(id, index, now);
            }
            if !self.is_linked {
                self.miss_lookups(index, now);
            }
            self.clear_unanswered(index, now);
            self.serve(index, now);
        }
    }

    /// Late binding is there to speed requests up, so by itself it fails none.
    fn expire(&mut self, id: RequestId, index: usize, now: Time) {
        let may_go = self.pools.get(index).is_some_and(|pool| {
            let has_no_deadline = |waiter: &Waiter| {
                waiter.hints.timeout.is_none()
                    && waiter.has_ticket()
                    && waiter.wait.cause != WaitCause::Gate
            };
            pool.admission.sends_overdue && pool.waiters.get(id).is_some_and(has_no_deadline)
        });
        if may_go {
            self.offer(id, index, None, now);
        }
        self.turn_away(id, index, None, now);
    }

    /// Offers room to the waiters that no shim speaks for, oldest first.
    fn serve(&mut self, index: usize, now: Time) {
        let pool = self.pools.get(index);
        let Some(pool) = pool.filter(|pool| pool.fleet.membership().is_some()) else {
            return;
        };
        let mut next = pool.waiters.foremost(!self.is_linked);
        while let Some((_, id)) = next.pop_first() {
            let waiter = self.pools.get(index).and_then(|pool| pool.waiters.get(id));
            let needs = waiter
                .filter(|waiter| waiter.has_ticket())
                .map(Waiter::needs);
            self.offer(id, index, None, now);
            // A lane whose first waiter is still there is blocked.
            if let Some((pool, needs)) = self.pools.get(index).zip(needs) {
                next.extend(
                    pool.waiters
                        .first_with(&needs)
                        .filter(|(_, first)| *first != id),
                );
            }
        }
    }

    /// Takes a waiter off the books.
    pub(super) fn dismiss(
        &mut self,
        id: RequestId,
        index: usize,
        started: Option<Time>,
    ) -> Option<Waiter> {
        let pool = self.pools.get_mut(index)?;
        let waiter = pool.waiters.remove(id)?;
        pool.queue_depth
            .leave(&*self.store, waiter.request.body_bytes, started);
        Some(waiter)
    }

    /// Decides again for a waiter, and tells whether its wait is over.
    fn offer(&mut self, id: RequestId, index: usize, slot: Option<Slot>, now: Time) -> bool {
        let Some(pool) = self.pools.get_mut(index) else {
            return true;
        };
        let Some(waiter) = pool.waiters.get_mut(id) else {
            return true;
        };
        let (had_ticket, before) = (waiter.has_ticket(), waiter.wait.clone());
        let declines = waiter.hints.declines();
        let ask = match had_ticket {
            true => Ask::Grant { slot },
            false => Ask::Resume,
        };
        let (mut request, routing) = (std::mem::take(&mut waiter.request), waiter.routing.clone());
        let placed = pool.place(
            &*self.store,
            (id, &mut request),
            &routing,
            ask,
            now,
            &mut self.rng,
        );
        if let Some(waiter) = pool.waiters.get_mut(id) {
            waiter.request = request;
        }
        match placed {
            Ok(booking) => {
                if let Some(waiter) = self.dismiss(id, index, Some(now)) {
                    let outcome = self.forward(id, index, waiter.request, booking, now);
                    self.release(id, outcome, now);
                }
            }
            Err(Unplaced::Refuse(refusal)) => self.turn_away(id, index, Some(refusal), now),
            Err(Unplaced::Wait(wait)) if declines && !wait.cause.only_asks() => {
                self.turn_away(id, index, None, now);
            }
            Err(Unplaced::Wait(mut wait)) => {
                if had_ticket {
                    let lane = |wait: &Wait| {
                        (wait.pin, wait.subset.clone(), wait.cause == WaitCause::Gate)
                    };
                    if lane(&wait) == lane(&before) {
                        return false;
                    }
                    // Its ticket is in the wrong lane. The new one keeps the counts of its arrival.
                    (wait.cached_tokens, wait.prefill_rate) =
                        (before.cached_tokens, before.prefill_rate);
                }
                if let Some(mut waiter) = pool.waiters.remove(id) {
                    waiter.class =
                        routing.classify(&waiter.request, wait.cached_tokens, &pool.admission);
                    waiter.wait = wait;
                    hold(pool, &*self.store, id, waiter);
                }
                return false;
            }
        }
        true
    }

    pub(super) fn forward(
        &mut self,
        id: RequestId,
        index: usize,
        mut request: Request,
        Placement { booking, prefill }: Placement,
        now: Time,
    ) -> Outcome {
        let holder = self.holder(id);
        let Some(pool) = self.pools.get_mut(index) else {
            return self.refuse(Refusal::NoReplica);
        };
        pool.gatekeeper.started(id);
        let replica = booking.replica();
        let arrived = *request.arrived.get_or_insert(now);
        let prefill_leg = prefill.as_ref().unwrap_or(&booking).leg;
        if request.tried.is_empty() && request.purpose == Purpose::Work {
            pool.news.fulfilled(now.since(arrived));
        }
        let mut tried = request.tried.clone();
        tried.push(replica.slot);
        let member = pool.fleet.member(replica.slot);
        let prefill = prefill.and_then(|booking| {
            let member = pool.fleet.member(booking.replica().slot);
            self.prefills
                .insert(id, Booked::new(index, request.clone(), booking));
            Some(Box::new(prefill_on(member?, &mut self.rng)))
        });
        request.body = None;
        let attempt = Attempt {
            holder,
            arrived,
            runs: request.runs,
            tried,
            pool: pool.name.clone(),
            subset: request.subset.take(),
        };
        self.booked.insert(
            id,
            Booked {
                prefill: prefill_leg,
                waited: now.since(arrived),
                ..Booked::new(index, request, booking)
            },
        );
        Outcome::Forward(Forward {
            replica,
            address: member
                .map(|member| member.address.clone())
                .unwrap_or_default(),
            rank: member.and_then(|member| member.rank),
            prefill,
            attempt,
        })
    }

    /// The answer for a request that can wait no longer.
    fn expiry(waiter: &Waiter) -> Refusal {
        if let Some(overload) = &waiter.overflow {
            return overload.clone().into();
        }
        if let Some(shut) = waiter.wait.shut.as_deref().cloned() {
            return match waiter.hints.declines() {
                true => Overload::Gate(shut).into(),
                false => Overload::ExpiredAtGate(shut.gate).into(),
            };
        }
        match waiter.wait.cause {
            WaitCause::FleetUnknown => Refusal::FleetUnknown,
            _ if waiter.hints.declines() => Overload::Declined.into(),
            _ => Overload::Expired.into(),
        }
    }

    /// Ends a wait with `refusal`, or else with the answer for one that can wait no longer.
    pub(super) fn turn_away(
        &mut self,
        id: RequestId,
        index: usize,
        refusal: Option<Refusal>,
        now: Time,
    ) {
        if let Some(waiter) = self.dismiss(id, index, None) {
            let outcome = self.refuse_waiter(index, refusal, &waiter, now);
            self.release(id, outcome, now);
        }
    }

    fn refuse_waiter(
        &mut self,
        index: usize,
        refusal: Option<Refusal>,
        waiter: &Waiter,
        now: Time,
    ) -> Outcome {
        let refusal = refusal.unwrap_or_else(|| Self::expiry(waiter));
        self.refuse_in(index, refusal, (&waiter.request, Some(&waiter.wait)), now)
    }

    /// Gives an overload its pool's status, and the time that its queue needs to clear.
    pub(super) fn refuse_in(
        &mut self,
        index: usize,
        refusal: Refusal,
        (request, wait): (&Request, Option<&Wait>),
        now: Time,
    ) -> Outcome {
        let pool = self.pools.get(index).filter(|_| blames_load(&refusal));
        let mut refusal = pool
            .and_then(|pool| pool.outage(request, wait))
            .unwrap_or(refusal);
        if let (
            Refusal::Overloaded {
                cause,
                status,
                retry_after,
            },
            Some(pool),
        ) = (&mut refusal, self.pools.get(index))
        {
            let shut = if let Overload::Gate(shut) = cause {
                Some(&*shut)
            } else {
                None
            };
            if !shut.is_some_and(GateRefusal::is_final) {
                *status = pool.admission.refusal_status;
            }
            *retry_after = match shut.and_then(|shut| shut.room_in) {
                Some(delay) => Duration::from_secs(delay.as_secs_f64().ceil().max(1.0) as u64),
                None => pool.queue_depth.time_to_clear(&*self.store, now),
            };
        }
        self.refuse(refusal)
    }
}

fn prefill_on(member: &Member, rng: &mut Rng) -> Prefill {
    if !member.bootstraps {
        return Prefill::Sidecar(member.address.clone());
    }
    let ranks = u64::from(member.ranks.max(1));
    let host = member.url.parse().map(|url: ReplicaUrl| url.host().into());
    let bootstrap = Bootstrap {
        host: host.unwrap_or_default(),
        port: member.bootstrap_port.and_then(|port| port.try_into().ok()),
        room: rng.random_range(0..(1 << 62) / ranks) * ranks + u64::from(member.rank.unwrap_or(0)),
        ranks,
    };
    Prefill::Call {
        address: member.address.clone(),
        rank: member.rank,
        bootstrap,
    }
}

/// Adds a waiter that the queue_depth has already.
fn hold(pool: &mut Pool, store: &dyn Store, id: RequestId, mut waiter: Waiter) {
    if waiter.wait.cause == WaitCause::Quota {
        // Tenants over their quotas must leave room in the queue for those within theirs.
        let has_room = pool
            .queue_depth
            .is_at_most_half(store, pool.admission.max_queued());
        pool.gatekeeper
            .lodge(id, has_room && !waiter.hints.declines());
    }
    if waiter.wait.cause == WaitCause::Lookup {
        pool.lookups.lodge(id, &mut waiter.request);
    }
    waiter.request.waited_for = Some(waiter.wait.cause);
    waiter.deadline = deadline(pool, &waiter);
    pool.waiters.insert(id, waiter);
}

/// A request may shorten its class's deadline, but not extend it.
fn deadline(pool: &Pool, waiter: &Waiter) -> Time {
    let allowed = pool
        .admission
        .classes
        .class(waiter.class)
        .and_then(|class| class.deadline)
        .unwrap_or(pool.admission.queue_timeout);
    let asked = match waiter.hints.timeout {
        Some(Duration::ZERO) => VERDICT_WAIT,
        asked => asked.unwrap_or(allowed),
    };
    let cap = if waiter.wait.cause == WaitCause::FleetUnknown {
        FLEET_WAIT
    } else {
        allowed
    };
    waiter.arrived + asked.min(allowed).min(cap)
}
