//! Which of several pools a request belongs to.

pub(super) mod keys;

use std::cmp::Reverse;

use super::Router;
use super::pool::Pool;
use super::waiters::Wait;
use crate::model::{End, Request, RequestId, Time, WaitCause};

impl Router {
    /// Whether a request's model can change where it goes. `pool` is that of its route.
    pub fn needs_model(&self, pool: Option<&str>) -> bool {
        let mut reachable = self.reachable_pools(pool);
        reachable
            .next()
            .is_some_and(|(_, first)| !first.fleet.is_uniform())
            || reachable.next().is_some()
    }

    /// Whether the pool that gets a request has `trust_hints`. One that has no pool to serve it now
    /// may yet move to any, so all must.
    pub fn trusts_hints(&self, request: &Request, now: Time) -> bool {
        let pool = self
            .pool_for(request, now)
            .and_then(|index| self.pools.get(index));
        pool.is_some_and(|pool| {
            let mut reachable = self.reachable_pools(request.pool.as_deref());
            pool.admission.trust_hints
                && (!pool.fleet.slots(request.model.as_deref()).is_empty()
                    || reachable.all(|(_, pool)| pool.admission.trust_hints))
        })
    }

    /// The pool of its route, or that holds its object, or else the first of those that fit its model best.
    pub(super) fn pool_for(&self, request: &Request, now: Time) -> Option<usize> {
        let holding = request.response.and_then(|response| {
            let mut pools = self.reachable_pools(request.pool.as_deref());
            pools.find(|(_, pool)| pool.holder_of(&*self.store, response, now).is_some())
        });
        if let Some((index, _)) =
            holding.filter(|(_, pool)| pool.fleet.serving(request.model.as_deref()).is_some())
        {
            return Some(index);
        }
        let reachable = self.reachable_pools(request.pool.as_deref());
        let best = reachable.min_by_key(|(_, pool)| Reverse(pool.fit(request.model.as_deref())));
        best.map(|(index, _)| index)
    }

    /// After a change of membership, moves the waiters that another pool now fits better, and
    /// answers those for which there is nothing left to wait for.
    pub(super) fn review_waiters(&mut self, now: Time) {
        let mut moves = Vec::new();
        let mut refusals = Vec::new();
        for (index, pool) in self.pools.iter().enumerate() {
            for (id, waiter) in pool.waiters.iter() {
                let model = waiter.request.model.as_deref();
                let fits_better = |best: &usize| {
                    self.pools
                        .get(*best)
                        .is_some_and(|best| best.fit(model) > pool.fit(model))
                };
                if let Some(better) = self.pool_for(&waiter.request, now).filter(fits_better) {
                    moves.push((id, index, better));
                } else if let Some(refusal) = pool.refusal_for(model) {
                    refusals.push((id, index, refusal));
                } else if pool.is_divided() && waiter.has_ticket() {
                    // Its ticket lists the replicas that its groups had.
                    moves.push((id, index, index));
                }
            }
        }
        for (id, from, to) in moves {
            self.move_waiter(id, from, to, now);
        }
        for (id, index, refusal) in refusals {
            self.turn_away(id, index, Some(refusal), now);
        }
    }

    fn move_waiter(&mut self, id: RequestId, from: usize, to: usize, now: Time) {
        if from != to {
            self.close_pass(id, End::Declined);
        }
        if let Some(mut waiter) = self.dismiss(id, from, None)
            && let Some(pool) = self.pools.get_mut(to)
        {
            // It is decided anew, as if the fleet had only now become known.
            waiter.wait = Wait::undecided(WaitCause::FleetUnknown, now);
            let _ = pool
                .queue_depth
                .enter(&*self.store, waiter.request.body_bytes, None, now);
            pool.waiters.insert(id, waiter);
        }
    }

    fn reachable_pools(&self, named: Option<&str>) -> impl Iterator<Item = (usize, &Pool)> {
        self.pools
            .iter()
            .enumerate()
            .filter(move |(_, pool)| match named {
                Some(name) => pool.name == name,
                None => pool.config.routes.is_empty(),
            })
    }
}
