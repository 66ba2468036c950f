//! Observe-only mode: the router decides, Envoy balances, and the two are compared.
//!
//! The ledger and the index follow where requests really went, so they are true when the mode ends.

use super::pool::Ask;
use super::{Booked, Router};
use crate::model::{Headers, Leg, PickReason, Purpose, Request, RequestId, Time};

/// A request that was left to Envoy.
pub(super) struct Observed {
    pub pool: usize,
    /// Until its host is known, when it is booked.
    request: Option<Request>,
    pub tokens: u32,
    /// `None` if it would have waited, or been refused.
    pub choice: Option<Leg>,
}

impl Router {
    /// Whether `request` is to be [observed](Self::observe), and not routed.
    pub fn only_observes(&self, request: &Request, now: Time) -> bool {
        self.pools.iter().any(|pool| pool.only_observes) && self.observer_of(request, now).is_some()
    }

    /// Takes a request that goes wherever Envoy sends it. The driver must call [`Self::served_by`]
    /// once that is known, and [`Self::finish`].
    pub fn observe(
        &mut self,
        id: RequestId,
        mut request: Request,
        headers: Headers<'_>,
        now: Time,
    ) {
        let index = self.observer_of(&request, now);
        let Some((index, pool)) = index.and_then(|index| Some((index, self.pools.get_mut(index)?)))
        else {
            return;
        };
        (request.arrived, request.body) = (Some(now), None);
        let routing = pool.read_routing(headers, &mut request).unwrap_or_default();
        let choice = pool.rehearse(
            &*self.store,
            &mut request,
            &routing,
            Ask::Observe,
            now,
            &mut self.rng,
        );
        let observed = Observed {
            pool: index,
            tokens: request.tokens,
            request: Some(request),
            choice: choice.ok(),
        };
        self.observed.insert(id, observed);
    }

    /// Whether the request was left to Envoy.
    pub fn is_observed(&self, id: RequestId) -> bool {
        !self.observed.is_empty() && self.observed.contains_key(&id)
    }

    /// Books an observed request on the host that has answered it.
    pub(super) fn book_observed(&mut self, id: RequestId, address: &str, now: Time) -> Option<()> {
        let observed = self.observed.get_mut(&id)?;
        let (mut request, pool) = (observed.request.take()?, self.pools.get_mut(observed.pool)?);
        let slot = pool.fleet.at(address)?;
        // The engine picks among its ranks itself, and does not say which has the prompt now.
        if pool.fleet.member(slot)?.ranks > 1 {
            request.prompt.blocks.clear();
        }
        let booking = pool.impose(
            &*self.store,
            &mut request,
            (slot, PickReason::Observed),
            now,
        )?;
        if let Some(choice) = observed.choice.filter(|_| request.purpose == Purpose::Work) {
            let chosen = pool.fleet.member(choice.replica.slot);
            let trial = pool.news.trial();
            trial.requests += 1;
            trial.agreements += u64::from(chosen.is_some_and(|member| member.address == address));
            trial.forgone_cached_tokens += u64::from(
                choice
                    .cached_tokens
                    .saturating_sub(booking.leg.cached_tokens),
            );
        }
        self.booked
            .insert(id, Booked::new(observed.pool, request, booking));
        Some(())
    }

    /// Where the shim serves Envoy's hosts, an empty pool leaves Envoy nothing to balance.
    fn observer_of(&self, request: &Request, now: Time) -> Option<usize> {
        self.pool_for(request, now).filter(|index| {
            self.pools.get(*index).is_some_and(|pool| {
                pool.only_observes && (pool.fleet.size() > 0 || !self.serves_hosts)
            })
        })
    }
}
