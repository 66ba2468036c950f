//! A decision's way into the ledger and the index, and out again.

use super::adapters::Sendings;
use super::plan::{Inquiry, Plan};
use super::{Placement, Pool};
use crate::model::{Delivery, End, Leg, PickReason, Purpose, ReplicaId, Request, Slot, Time};
use crate::shared::eviction::Reuse;
use crate::shared::index::Path;
use crate::shared::ledger::{Booking, BookingRequest, StaleDecision};
use crate::shared::store::Store;

/// What may stop a booking.
#[derive(Clone, Copy)]
struct Terms {
    limit: Option<u32>,
    /// Book even if another worker has chosen the same replica since the decision.
    insist: bool,
    /// Whether the time from now to its first token is this replica's prefill.
    prefills: bool,
}

impl Pool {
    /// Books both legs, or neither.
    pub(super) fn book_plan(
        &mut self,
        inquiry: &Inquiry<'_>,
        request: &mut Request,
        plan: &Plan,
        insist: bool,
    ) -> Result<Placement, StaleDecision> {
        let Inquiry {
            store, path, now, ..
        } = *inquiry;
        let book = |pool: &mut Self, request: &Request, leg: &Leg, prefills| {
            let limit = pool
                .fleet
                .member(leg.replica.slot)
                .and_then(|member| member.max_ongoing_requests);
            pool.book(
                store,
                request,
                path,
                leg,
                Terms {
                    limit,
                    insist,
                    prefills,
                },
                now,
            )
        };
        let Some(prefill) = &plan.prefill else {
            return book(self, request, &plan.leg, true).map(Placement::from);
        };
        let booking = book(
            self,
            request,
            &Leg {
                uncached_tokens: 0,
                ..plan.leg
            },
            false,
        )?;
        let delivery = request.delivery;
        // The end of SGLang's prefill leg is seen, however the reply is delivered.
        if self
            .fleet
            .member(prefill.replica.slot)
            .is_some_and(|member| member.bootstraps)
        {
            request.delivery = Delivery::Stream;
        }
        let booked = book(self, request, prefill, true);
        request.delivery = delivery;
        match booked {
            Ok(prefill) => Ok(Placement {
                booking,
                prefill: Some(prefill),
            }),
            Err(outdated) => {
                self.settle(store, request, booking, End::Declined, now);
                Err(outdated)
            }
        }
    }

    /// Books a request whose replica is settled already, whatever its limits say.
    pub fn impose(
        &mut self,
        store: &dyn Store,
        request: &mut Request,
        (slot, grounds): (Slot, PickReason),
        now: Time,
    ) -> Option<Booking> {
        let path = self.match_prefix(store, request);
        let candidate = self.candidates(store, request, &path, &[slot], now).pop()?;
        let terms = Terms {
            limit: None,
            insist: true,
            // Envoy names its own pick only with the reply, when much of the prefill may be over.
            prefills: grounds == PickReason::Reserved,
        };
        let booking = self
            .book(
                store,
                request,
                &path,
                &crate::placement::decide::leg_on(&candidate, request, grounds),
                terms,
                now,
            )
            .ok()?;
        Some(self.commit(store, request, path, booking, now))
    }

    /// Lets the next decision know what `booking` puts on its replica.
    pub(super) fn commit(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: Path,
        booking: Booking,
        now: Time,
    ) -> Booking {
        self.record(store, request, path, booking.replica().slot, booking.stamp);
        self.share_placement(request, &booking, now);
        if let Some(adapter) = request.adapter {
            Sendings::record(store, &self.name, adapter, booking.replica(), now);
        }
        booking
    }

    fn book(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
        leg: &Leg,
        terms: Terms,
        now: Time,
    ) -> Result<Booking, StaleDecision> {
        let slot = leg.replica.slot;
        let reused = path.reuse(request, slot, self.watermark(slot));
        let touch = self.touch(slot, request.tokens, &reused, now);
        let order = BookingRequest {
            leg,
            request,
            max_ongoing_requests: terms.limit,
            touch: self.is_indexed(request, slot).then_some(touch),
            insist: terms.insist,
            prefills: terms.prefills,
        };
        let mut booking = self.ledger.book(store, &order, now)?;
        if terms.prefills {
            booking.reused = reused;
        }
        if request.purpose == Purpose::Reserve {
            return Ok(booking);
        }
        let traffic = self.news.traffic(slot);
        traffic.requests += 1;
        traffic.prompt_tokens += u64::from(request.tokens);
        traffic.cached_tokens += u64::from(leg.cached_tokens);
        Ok(booking)
    }

    pub fn first_token(
        &mut self,
        store: &dyn Store,
        request: &Request,
        booking: &mut Booking,
        now: Time,
    ) {
        if booking.is_prefilling() {
            self.count_prefill(request, booking);
            self.ledger.first_token(store, booking, now);
        }
    }

    pub fn settle(
        &mut self,
        store: &dyn Store,
        request: &Request,
        booking: Booking,
        end: End,
        now: Time,
    ) {
        let slot = booking.replica().slot;
        let End::Answered { output_tokens } = end else {
            if end == End::Failed && self.fleet.member(slot).is_some() {
                self.news.traffic(slot).failures += 1;
            }
            let is_unworked = end != End::Relayed
                && booking.is_prefilling()
                && request.purpose == Purpose::Work
                && self.is_indexed(request, slot);
            if is_unworked {
                return self.settle_unworked(store, request, booking, end, now);
            }
            self.ledger.settle(store, booking, end, None, now);
            return;
        };
        if booking.is_prefilling() {
            self.count_prefill(request, &booking);
        }
        self.settle_answered(
            store,
            request,
            booking,
            end,
            output_tokens.unwrap_or(0),
            now,
        );
    }

    /// `slot`'s replica refused the connection or the work. Envoy does not say which.
    pub fn back_off(&mut self, store: &dyn Store, slot: Slot, purpose: Purpose, now: Time) {
        if self.fleet.member(slot).is_some() {
            self.news.traffic(slot).reentries += 1;
            if purpose.needs_room() {
                self.ledger
                    .back_off(store, slot, self.admission.backoff, now);
            }
        }
    }

    /// `replica` failed a request that has gone to another.
    pub fn count_failure(&mut self, store: &dyn Store, replica: ReplicaId, now: Time) {
        if self
            .fleet
            .member(replica.slot)
            .is_some_and(|member| member.id() == replica)
        {
            self.news.traffic(replica.slot).failures += 1;
            self.ledger.failed(store, replica.slot, now);
        }
    }

    /// `slot`'s replica answered with a 4xx. Returns how many of those it has given in a row.
    pub fn count_rejection(&mut self, store: &dyn Store, slot: Slot) -> u64 {
        self.ledger.rejected(store, slot);
        self.ledger.rejections(slot)
    }

    /// The least of those counts among `slots`.
    pub fn fewest_rejections(&mut self, store: &dyn Store, slots: &[Slot]) -> Option<u64> {
        self.ledger.refresh(store, slots);
        slots.iter().map(|slot| self.ledger.rejections(*slot)).min()
    }

    /// Ends the booking of a prompt that was refused or cancelled, and so is not believed cached.
    fn settle_unworked(
        &mut self,
        store: &dyn Store,
        request: &Request,
        booking: Booking,
        end: End,
        now: Time,
    ) {
        let (slot, held) = (booking.replica().slot, booking.leg.cached_tokens);
        // A replica that refuses one request is likely to refuse the next with the same prefix.
        let only_own = (end == End::Cancelled).then_some(booking.stamp);
        self.index.retract(store, request, (slot, held), only_own);
        let unused = [Reuse {
            stamp: booking.stamp,
            tokens: request.tokens.saturating_sub(held),
        }];
        let touch = self.touch(slot, 0, &unused, now);
        self.ledger.settle(store, booking, end, Some(touch), now);
    }

    fn count_prefill(&mut self, request: &Request, booking: &Booking) {
        let size = request.prompt.size;
        if size.weight() > 0 {
            let traffic = self.news.traffic(booking.replica().slot);
            traffic.prefilled_prompts += 1;
            traffic.prefilled_text_bytes += u64::from(size.text_bytes);
            traffic.prefilled_known_tokens += u64::from(size.known_tokens());
        }
    }
}
