//! A request's way from its arrival to a booking: at once if it may go, and otherwise through a wait.

use std::time::Duration;

use super::open::{Open, Phase};
use super::outcome::Outcome;
use super::router::Router;
use crate::admission::gates::{QuotaAnswer, Step};
use crate::admission::pools::PoolId;
use crate::admission::queue::Waiter;
use crate::model::messages::{Matches, QueueDecisions, QuotaResponse};
use crate::model::{End, Headers, Overload, Refusal, Request, RequestId, Slot, Time, WaitCause};
use crate::placement::context::{DecisionContext, PlacementError, Trigger, Wait};
use crate::placement::hints::{QueueHints, RoutingHints};

impl Router {
    pub(super) fn arrive(
        &mut self,
        id: RequestId,
        pool: PoolId,
        mut request: Request,
        headers: Headers<'_>,
        now: Time,
    ) -> Outcome {
        let mut routing =
            match RoutingHints::read(headers, &mut request, &self.pools[pool].balancer) {
                Ok(routing) => routing,
                Err(refusal) => return self.refuse(refusal),
            };
        request.arrived.get_or_insert(now);
        let open = self.requests.entry(id).or_default();
        (open.id, open.pool, open.request) = (id, pool, request);
        self.place(id, Some(&routing), Trigger::Arrival, now)
            .unwrap_or_else(|wait| {
                // The request may yet move to another pool, and its headers will be out of reach then.
                for other in self.pools.ids().filter(|other| *other != pool) {
                    routing.read_labels(headers, &self.pools[other].balancer);
                }
                let admission = &self.pools[pool].config().admission;
                let open = self.requests.get(&id);
                let hints = open.map(|open| QueueHints::read(headers, &open.request, admission));
                self.enqueue(id, routing, hints.unwrap_or_default(), wait, now)
            })
    }

    /// Books or refuses the request, or says why it must wait. A waiter brings its own `hints`.
    fn place(
        &mut self,
        id: RequestId,
        hints: Option<&RoutingHints>,
        trigger: Trigger,
        now: Time,
    ) -> Result<Outcome, Wait> {
        let holder = self.holder(id);
        let Some(open) = self.requests.get_mut(&id).map(|open| &mut **open) else {
            return Ok(Outcome::Hold);
        };
        let hints = match (hints, &open.phase) {
            (Some(hints), _) => hints,
            (_, Phase::Waiting(waiter)) => &waiter.routing,
            _ => return Ok(Outcome::Hold),
        };
        let (pool, rng) = (&mut self.pools[open.pool], &mut self.rng);
        let context = DecisionContext {
            hints,
            trigger,
            now,
        };
        match pool.place(id, &mut open.request, &mut open.pass, context, rng) {
            Ok(bookings) => Ok(Outcome::Forward(
                open.send(pool, bookings, holder, now, rng),
            )),
            Err(PlacementError::Refuse(refusal)) => Ok(self.reject(id, refusal, None, now)),
            Err(PlacementError::Wait(wait)) => Err(wait),
        }
    }

    /// Holds a request that is not yet in the queue, if the queue's limits allow.
    fn enqueue(
        &mut self,
        id: RequestId,
        routing: RoutingHints,
        hints: QueueHints,
        wait: Wait,
        now: Time,
    ) -> Outcome {
        let Some(open) = self.requests.get_mut(&id) else {
            return Outcome::Hold;
        };
        let pool = &mut self.pools[open.pool];
        if let Some(refusal) = pool.reason_not_to_wait(&open.request, &wait) {
            return self.reject(id, refusal, Some(&wait), now);
        }
        let mut waiter = Waiter::new(
            &open.request,
            routing,
            hints,
            wait,
            &pool.config().admission,
        );
        if let Err(refusal) = pool.queue.admit(
            &pool.balancer,
            &open.request,
            &mut waiter,
            self.link.is_linked,
        ) {
            return self.reject(id, refusal, Some(&waiter.wait), now);
        }
        open.start_waiting(pool, waiter.into());
        Outcome::Hold
    }

    /// Refuses an open request. From then on it holds only its body. `wait` is the one that it was denied.
    pub(super) fn reject(
        &mut self,
        id: RequestId,
        mut refusal: Refusal,
        wait: Option<&Wait>,
        now: Time,
    ) -> Outcome {
        if let Some(open) = self.requests.get_mut(&id) {
            let pool = &mut self.pools[open.pool];
            let waiter = open.stop_waiting(pool, None);
            let wait = wait.or(waiter.as_ref().map(|waiter| &waiter.wait));
            refusal = pool.complete_refusal(refusal, &open.request, wait, now);
            let fallback =
                (open.request.fallback).filter(|_| !wait.is_some_and(Wait::is_for_quota));
            open.fallback_cause = fallback.and_then(|fallback| fallback.cause(&refusal));
            self.outbox.extend(open.release(pool, End::Declined, now));
            if open.fallback_cause.is_some() {
                return Outcome::Refuse(refusal);
            }
        }
        self.refuse(refusal)
    }

    /// Ends a wait with `refusal`, or else with the answer for a request that can wait no longer.
    fn reject_waiter(&mut self, id: RequestId, refusal: Option<Refusal>, now: Time) {
        if let Some(waiter) = self.waiter(id) {
            let refusal = refusal.unwrap_or_else(|| waiter.timeout_refusal());
            let outcome = self.reject(id, refusal, None, now);
            self.release(id, outcome, now);
        }
    }

    /// Places a waiter again. Returns whether its wait is over.
    fn retry_waiter(&mut self, id: RequestId, trigger: Trigger, now: Time) -> bool {
        let Some(waiter) = self.waiter(id) else {
            return true;
        };
        let declines = waiter.hints.declines();
        let trigger = if waiter.has_ticket() {
            trigger
        } else {
            Trigger::FleetKnown
        };
        match self.place(id, None, trigger, now) {
            Ok(outcome) => self.release(id, outcome, now),
            Err(wait) if declines && !wait.cause.only_asks() => self.reject_waiter(id, None, now),
            Err(wait) => {
                self.change_wait(id, wait);
                return false;
            }
        }
        true
    }

    fn change_wait(&mut self, id: RequestId, wait: Wait) -> Option<()> {
        let open = self.requests.get_mut(&id)?;
        if !open.waiter()?.keeps_ticket_for(&wait) {
            let pool = &mut self.pools[open.pool];
            let mut waiter = open.take_waiter(pool)?;
            waiter.set_wait(&open.request, wait, &pool.config().admission);
            open.start_waiting(pool, waiter);
        }
        Some(())
    }

    /// A request that only asked the shim something now arrives again, and meets the queue's limits.
    fn resume(&mut self, id: RequestId, now: Time) {
        if let Some(open) = self.requests.get_mut(&id)
            && let Some(waiter) = open.stop_waiting(&mut self.pools[open.pool], None)
        {
            let placed = self.place(id, Some(&waiter.routing), Trigger::ShimAnswered, now);
            let outcome = placed
                .unwrap_or_else(|wait| self.enqueue(id, waiter.routing, waiter.hints, wait, now));
            self.release(id, outcome, now);
        }
    }

    /// Carries out the scheduler's grants, evictions and rejections.
    pub(super) fn apply_verdicts(&mut self, pool: PoolId, verdicts: QueueDecisions, now: Time) {
        for grant in verdicts.grants {
            if let Some(due) = grant.due_nanos.map(Time::from_nanos) {
                self.pools[pool].balancer.ledger.granted(due, now);
            }
            let trigger = Trigger::Grant(Some(grant.slot as Slot));
            if self.is_in(pool, grant.request) && !self.retry_waiter(grant.request, trigger, now) {
                self.pools[pool].queue.return_grant(grant.request);
            }
        }
        for id in verdicts.evictions {
            let is_running = |open: &Open| open.request.is_batch && open.booked.is_some();
            if self.is_in(pool, id) && self.requests.get(&id).is_some_and(|open| is_running(open)) {
                self.evicted.push(id);
            }
        }
        for rejection in verdicts.rejections {
            if self.is_in(pool, rejection.request) {
                let retry_after = rejection.retry_after_seconds.map(Duration::from_secs);
                let cache_full = retry_after.map(|retry_after| Overload::CacheFull { retry_after });
                let overload = rejection.limit.map(Overload::ClassLimit).or(cache_full);
                self.reject_waiter(rejection.request, overload.map(Refusal::from), now);
            }
        }
    }

    /// Takes what the remote indexers have found of a prompt.
    pub(super) fn apply_matches(&mut self, pool: PoolId, matches: Matches, now: Time) {
        let id = matches.request;
        if let Some(open) = self.requests.get_mut(&id).filter(|open| open.pool == pool)
            && open
                .waiter()
                .is_some_and(|waiter| waiter.wait.cause == WaitCause::Lookup)
        {
            open.request.matches = Some(matches.into());
            self.resume(id, now);
        }
    }

    /// Lets the requests whose lookup will get no answer go on as cache misses.
    pub(super) fn abandon_lookups(&mut self, pool: PoolId, with_unsent: bool, now: Time) {
        for request in self.pools[pool].queue.open_lookups(with_unsent) {
            self.apply_matches(
                pool,
                Matches {
                    request,
                    ..Matches::default()
                },
                now,
            );
        }
    }

    pub(super) fn apply_quota_response(
        &mut self,
        pool: PoolId,
        response: &QuotaResponse,
        now: Time,
    ) -> Option<()> {
        let id = response.request;
        let open = self
            .requests
            .get_mut(&id)
            .filter(|open| open.pool == pool)?;
        let (pool, pass) = (&mut self.pools[pool], open.pass.as_mut()?);
        open.rate_limits.clone_from(&response.rate_limits);
        let answer =
            pool.gates
                .apply_response(pass, response, &pool.balancer.config.admission.gates)?;
        match (answer, &mut open.phase) {
            (QuotaAnswer::Waiting(closed), Phase::Waiting(waiter)) => {
                waiter.wait.gate = Some(closed.into())
            }
            (QuotaAnswer::Waiting(_), _) => {}
            (QuotaAnswer::Refused(closed), _) => {
                let outcome = self.reject(id, Overload::Gate(closed).into(), None, now);
                self.release(id, outcome, now);
            }
            (QuotaAnswer::Granted, Phase::Reserved(forward, reservation)) => {
                self.outbox.push(*reservation);
                self.released
                    .push((id, Outcome::Forward((**forward).clone())));
                (pass.step, open.phase) = (Step::Sent, Phase::Sent);
            }
            (QuotaAnswer::Granted, _) => self.resume(id, now),
        }
        Some(())
    }

    /// Ends the waits that are overdue, and those that no shim will end.
    pub(super) fn wake(&mut self, now: Time) {
        for pool in self.pools.ids() {
            while let Some(id) = self.pools[pool].queue.first_expired(now) {
                let admission = &self.pools[pool].config().admission;
                if self
                    .waiter(id)
                    .is_some_and(|waiter| waiter.goes_when_overdue(admission))
                {
                    self.retry_waiter(id, Trigger::Overdue, now);
                }
                // If that has parked it, it has a later deadline.
                if self.waiter(id).is_some_and(|waiter| waiter.is_overdue(now)) {
                    self.reject_waiter(id, None, now);
                }
            }
            if !self.link.is_linked {
                self.abandon_lookups(pool, true, now);
                self.apply_outage_rules(pool, now);
            }
            if self.pools[pool].balancer.fleet.membership().is_some() {
                self.serve_locally(pool, now);
            }
        }
    }

    fn apply_outage_rules(&mut self, pool: PoolId, now: Time) {
        while let Some(id) = self.pools[pool].gates.pop_unanswered() {
            let gates = &self.pools[pool].config().admission.gates;
            let pass = self.requests.get(&id).and_then(|open| open.pass.as_ref());
            if let Some(response) = pass.and_then(|pass| pass.outage_response(gates)) {
                self.apply_quota_response(pool, &response, now);
            }
        }
    }

    /// Offers room to the waiters that no shim speaks for, oldest first.
    fn serve_locally(&mut self, pool: PoolId, now: Time) {
        let mut heads = self.pools[pool].queue.heads(!self.link.is_linked);
        while let Some((_, id)) = heads.pop_first() {
            let lane = self.requests.get(&id).and_then(|open| {
                Some(
                    open.waiter()
                        .filter(|waiter| waiter.has_ticket())?
                        .lane(&open.request),
                )
            });
            self.retry_waiter(id, Trigger::Grant(None), now);
            // A lane whose first waiter is still there is blocked.
            let next = lane.and_then(|lane| self.pools[pool].queue.head_of(&lane));
            heads.extend(next.filter(|(_, next)| *next != id));
        }
    }

    /// After a change of membership, moves the waiters that another pool now suits better, and
    /// answers those that have nothing left to wait for.
    pub(super) fn review_waiters(&mut self, now: Time) {
        for id in Vec::from_iter(self.pools.iter().flat_map(|pool| pool.queue.ids())) {
            let Some(open) = self.requests.get(&id) else {
                continue;
            };
            let (balancer, model) = (
                &self.pools[open.pool].balancer,
                open.request.model.as_deref(),
            );
            let outage = || {
                let wait = &open.waiter()?.wait;
                open.request.fallback.filter(|_| !wait.is_for_quota())?;
                self.pools[open.pool].outage(&open.request, Some(wait))
            };
            let best = self.pools.pool_for(&open.request, now);
            if let Some(better) =
                best.filter(|best| self.pools[*best].balancer.fit(model) > balancer.fit(model))
            {
                self.requeue(id, better, now);
            } else if let Some(refusal) = balancer.refusal_for(model).or_else(outage) {
                self.reject_waiter(id, Some(refusal), now);
            } else if balancer.is_divided() && open.waiter().is_some_and(Waiter::has_ticket) {
                // Its ticket lists the replicas that its groups had before.
                self.requeue(id, open.pool, now);
            }
        }
    }

    /// Has a waiter placed anew in `pool`, as if the fleet had only now become known.
    fn requeue(&mut self, id: RequestId, pool: PoolId, now: Time) -> Option<()> {
        let open = self.requests.get_mut(&id)?;
        let mut waiter = open.stop_waiting(&mut self.pools[open.pool], None)?;
        if open.pool != pool {
            open.release_pass(&mut self.pools[open.pool], End::Declined);
        }
        (open.pool, waiter.wait) = (pool, Wait::new(WaitCause::FleetUnknown, now));
        let pool = &mut self.pools[pool];
        let depth = pool.queue.depth_of(&open.request);
        let _ = depth.enter(&*self.store, open.request.body_bytes, None, now);
        open.start_waiting(pool, waiter);
        Some(())
    }

    fn waiter(&self, id: RequestId) -> Option<&Waiter> {
        self.requests.get(&id)?.waiter()
    }

    /// A message of the shim may be about a request that has moved to another pool since.
    fn is_in(&self, pool: PoolId, id: RequestId) -> bool {
        self.requests.get(&id).is_some_and(|open| open.pool == pool)
    }
}
