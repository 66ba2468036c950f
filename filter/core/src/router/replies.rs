//! What replies teach beyond their timing: their usage, the ids of responses, and the end of a prefill leg.

use super::{Booked, Router};
use crate::inspect::reply::Usage;
use crate::model::{End, RequestId, Time, response_key};

impl Router {
    /// Whether a quota or a recording wants to hear of the request's [usage](Self::used).
    pub fn counts_tokens(&self, id: RequestId) -> bool {
        self.is_recording || self.has_token_quota(id)
    }

    /// Whether the request's tokens are charged to a quota.
    pub fn has_token_quota(&self, id: RequestId) -> bool {
        self.pools
            .iter()
            .any(|pool| pool.gatekeeper.counts_tokens(id, &pool.admission.gates))
    }

    /// Whether its usage could correct what is believed of its replica's cache.
    pub fn doubts_cache(&self, id: RequestId) -> bool {
        let booked = self.booked.get(&id);
        booked.is_some_and(|booked| {
            self.pools
                .get(booked.pool)
                .is_some_and(|pool| pool.doubts(&booked.booking))
        })
    }

    /// Says what a reply that goes on has used so far, so that its quotas need not wait for its end.
    pub fn is_using(&mut self, id: RequestId, usage: Usage) {
        self.pools
            .iter_mut()
            .for_each(|pool| pool.gatekeeper.is_using(id, usage));
    }

    /// Says what the request's reply has used. Call it before [`Self::finish`].
    pub fn used(&mut self, id: RequestId, usage: Usage) {
        self.pools
            .iter_mut()
            .for_each(|pool| pool.gatekeeper.used(id, usage));
        if let Some(booked) = self.booked.get_mut(&id)
            && let Some(pool) = self.pools.get_mut(booked.pool)
        {
            booked.output_tokens = usage.output_tokens;
            pool.correct(&*self.store, &booked.request, &booked.booking, usage);
        }
    }

    /// The request's replica has made a response with this id, and holds it.
    pub fn responded(&mut self, id: RequestId, response: &[u8], now: Time) {
        if let Some(booked) = self.booked.get(&id)
            && let Some(pool) = self.pools.get_mut(booked.pool)
        {
            pool.tie_response(
                &*self.store,
                response_key(response),
                booked.booking.replica(),
                now,
            );
        }
    }

    /// A [call to a prefill engine](super::Prefill::Call) is over.
    pub fn prefill_ended(&mut self, id: RequestId, end: End, now: Time) {
        if let Some(Booked {
            pool,
            request,
            mut booking,
            ..
        }) = self.prefills.remove(&id)
            && let Some(pool) = self.pools.get_mut(pool)
        {
            if matches!(end, End::Answered { .. }) {
                pool.first_token(&*self.store, &request, &mut booking, now);
            }
            pool.settle(&*self.store, &request, booking, end, now);
        }
    }

    /// A sidecar's prefill is seen to end only by its request's first token, or with the request.
    pub(super) fn end_sidecar_prefill(&mut self, id: RequestId, end: End, now: Time) {
        let is_sidecars = |booked: &Booked| {
            let member = self
                .pools
                .get(booked.pool)
                .and_then(|pool| pool.fleet.member(booked.booking.replica().slot));
            member.is_none_or(|member| !member.bootstraps)
        };
        if self.prefills.get(&id).is_some_and(is_sidecars) {
            self.prefill_ended(id, end, now);
        }
    }
}
