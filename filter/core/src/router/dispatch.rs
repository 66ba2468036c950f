//! Requests whose replica was settled elsewhere: by a reservation, or by Envoy's own balancer.

use super::gatekeeper::Approach;
use super::reservations::{Reserved, Token};
use super::{Outcome, Router};
use crate::model::{End, Headers, PickReason, Refusal, Request, RequestId, Time};
use crate::placement::hints::{self};

/// Carries the token of a reservation.
pub const RESERVATION_HEADER: &str = "x-warmpath-reservation";

impl Router {
    /// Says that the host at `address` answered, which Envoy picks itself if it lacks the chosen one.
    pub fn served_by(&mut self, id: RequestId, address: &str, now: Time) {
        if self.is_observed(id) {
            self.book_observed(id, address, now);
            return;
        }
        let Some(booked) = self.booked.get_mut(&id) else {
            return;
        };
        let Some(pool) = self.pools.get_mut(booked.pool) else {
            return;
        };
        let chosen = booked.booking.replica().slot;
        if pool
            .fleet
            .member(chosen)
            .is_none_or(|member| member.address == address)
        {
            return;
        }
        // Or it would look idle for ever, and be chosen for every request.
        pool.back_off(&*self.store, chosen, booked.request.purpose, now);
        let actual = pool
            .fleet
            .at(address)
            .map(|slot| (slot, PickReason::Fallback));
        match actual.and_then(|actual| pool.impose(&*self.store, &mut booked.request, actual, now))
        {
            Some(booking) => {
                booked.prefill = booking.leg;
                let mistaken = std::mem::replace(&mut booked.booking, booking);
                pool.settle(&*self.store, &booked.request, mistaken, End::Declined, now);
            }
            None => self.unbook(id, End::Declined, now),
        }
    }

    /// Spends a reservation. Its slot is free only after the request has its own, so none can take it.
    pub(super) fn dispatch(
        &mut self,
        id: RequestId,
        mut request: Request,
        token: &[u8],
        headers: Headers<'_>,
        now: Time,
    ) -> Outcome {
        let Some(reserved) =
            Token::parse(token).and_then(|token| Reserved::take(&*self.store, token, now))
        else {
            return self.refuse(Refusal::InvalidReservation);
        };
        let replica = reserved.replica();
        let mut pools = self.pools.iter_mut().enumerate();
        let booked =
            pools
                .find(|(_, pool)| reserved.is_in(&pool.name))
                .and_then(|(index, pool)| {
                    pool.fleet
                        .member(replica.slot)
                        .filter(|member| member.id() == replica)?;
                    let routing = hints::Routing::read(headers, &mut request, &pool.admission);
                    let booking = pool.impose(
                        &*self.store,
                        &mut request,
                        (replica.slot, PickReason::Reserved),
                        now,
                    )?;
                    let approach = Approach {
                        id,
                        request: &request,
                        routing: &routing,
                        cached_tokens: booking.leg.cached_tokens,
                        admission: &pool.admission,
                        replicas: pool.fleet.size(),
                        trusts_shim: pool.trusts_shim,
                        is_behind: false,
                    };
                    let has_quotas =
                        pool.gatekeeper
                            .impose(&*self.store, &approach, reserved.holder);
                    Some((index, booking, has_quotas))
                });
        let Some((index, booking, has_quotas)) = booked else {
            self.mail.push(reserved.holder);
            return self.refuse(Refusal::ReservedReplicaGone);
        };
        let outcome = self.forward(id, index, request, booking.into(), now);
        match (outcome, self.pools.get_mut(index)) {
            (Outcome::Forward(forward), Some(pool)) if has_quotas => {
                pool.gatekeeper.hold_reserved(id, forward, reserved.holder);
                Outcome::Hold
            }
            (outcome, _) => {
                self.mail.push(reserved.holder);
                outcome
            }
        }
    }
}
