//! Enters a pick in the ledger and the prefix index, and takes it out again when the request ends.

use super::balancer::Balancer;
use super::split::{self, Protocol};
use super::{batch, candidates, conversations, decide};
use crate::model::messages::{CachedPrefix, PlacedRequest, TurnEnd, TurnKind};
use crate::model::{Delivery, End, Leg, PickReason, Purpose, ReplicaId, Request, Slot, Time};
use crate::shared::adapters::RecentAdapters;
use crate::shared::eviction::Reuse;
use crate::shared::index::Path;
use crate::shared::ledger::{Booking, BookingRequest, StaleDecision};

/// The two parts of a request's work. They are picks at first, and then bookings.
pub(crate) struct Legs<T> {
    /// On the replica that answers the client.
    pub answer: T,
    /// On the replica that prefills the prompt, if that is another.
    pub prefill: Option<T>,
}

/// What may stop a booking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Conditions {
    /// The replica's `max_ongoing_requests`, or another worker's booking on it since the pick.
    Unchanged,
    /// Only `max_ongoing_requests`.
    WithinLimit,
    None,
}

impl Balancer {
    /// Books both legs, or neither.
    pub(super) fn book_legs(
        &mut self,
        request: &mut Request,
        path: &Path,
        legs: &Legs<Leg>,
        conditions: Conditions,
        now: Time,
    ) -> Result<Legs<Booking>, StaleDecision> {
        let Some(prefill) = &legs.prefill else {
            let answer = self.book(request, path, &legs.answer, conditions, true, now)?;
            return Ok(Legs {
                answer,
                prefill: None,
            });
        };
        let decode = Leg {
            uncached_tokens: 0,
            ..legs.answer
        };
        let answer = self.book(request, path, &decode, conditions, false, now)?;
        let delivery = request.delivery;
        // The end of the filter's own call is seen, even if the client's reply is not streamed.
        if Protocol::of(self, decode.replica) != Protocol::Sidecar {
            request.delivery = Delivery::Stream;
        }
        let prefill = self.book(request, path, prefill, conditions, true, now);
        request.delivery = delivery;
        match prefill {
            Ok(prefill) => Ok(Legs {
                answer,
                prefill: Some(prefill),
            }),
            Err(outdated) => {
                self.settle(request, answer, End::Declined, now);
                Err(outdated)
            }
        }
    }

    /// Adds the prefill to a `booking` that was only to decode.
    pub fn book_prefill(&mut self, request: &Request, booking: &mut Booking, now: Time) {
        let leg = Leg {
            uncached_tokens: split::missing_tokens(request, &booking.leg),
            ..booking.leg
        };
        let order = BookingRequest {
            leg: &leg,
            request,
            max_ongoing_requests: None,
            touch: None,
            insist: true,
            prefills: true,
        };
        if let Ok(mut whole) = self.ledger.book(&*self.store, &order, now) {
            whole.stamp = booking.stamp;
            let decode = std::mem::replace(booking, whole);
            self.ledger
                .settle(&*self.store, decode, End::Declined, None, now);
        }
    }

    /// Books a request whose replica is settled already, whatever that replica's limits are.
    pub fn force_book(
        &mut self,
        request: &mut Request,
        slot: Slot,
        reason: PickReason,
        now: Time,
    ) -> Option<Booking> {
        let path = self.match_prefix(request);
        let candidate = candidates::describe(self, request, &path, &[slot], now).pop()?;
        let leg = decide::leg_on(&candidate, request, reason);
        // Envoy names its own pick only with the reply, when much of the prefill may be over.
        let times_prefill = reason == PickReason::Reserved;
        let booking = self
            .book(request, &path, &leg, Conditions::None, times_prefill, now)
            .ok()?;
        self.commit(request, path, &booking, now);
        Some(booking)
    }

    /// Lets later decisions, here and at peers, know what `booking` puts on its replica.
    pub(super) fn commit(&mut self, request: &Request, path: Path, booking: &Booking, now: Time) {
        let replica = booking.replica();
        self.mark_anchors(request, &path, replica.slot, booking.stamp);
        self.index_prompt(request, path, replica.slot, booking.stamp);
        if let Some(adapter) = request.adapter {
            RecentAdapters::record(&*self.store, &self.config.name, adapter, replica, now);
        }
        if self.config.peers.is_some() && !request.prompt.blocks.is_empty() {
            let prompt = match self.is_indexed(request, replica.slot) {
                true => CachedPrefix::of(request, replica.slot, now),
                false => CachedPrefix::of(&Request::default(), replica.slot, now),
            };
            let is_work = request.purpose == Purpose::Work;
            let uncached_tokens = if is_work {
                booking.leg.uncached_tokens
            } else {
                0
            };
            self.report.placed(PlacedRequest {
                prompt,
                uncached_tokens,
            });
        }
    }

    /// Ends the prefill of `booking`.
    pub fn first_token(&mut self, request: &Request, booking: &mut Booking, now: Time) {
        self.count_prefill(request, booking);
        self.ledger.first_token(&*self.store, booking, now);
    }

    /// Ends `booking`.
    pub fn settle(&mut self, request: &Request, booking: Booking, end: End, now: Time) {
        let slot = booking.replica().slot;
        match end {
            End::Answered { .. } => self.count_prefill(request, &booking),
            End::Failed if self.fleet.member(slot).is_some() => {
                self.report.traffic(slot).failures += 1
            }
            _ => {}
        }
        self.report_end(request, &booking, end, now);
        batch::report_end(self, request, &booking, end, now);
        let (mut restamped, mut reused) = (None, Vec::new());
        // How many tokens the end of the request has put through the replica's cache.
        let tokens = match end {
            _ if !self.is_indexed(request, slot) => None,
            End::Answered { output_tokens } => {
                let mut tokens = output_tokens.unwrap_or(0);
                restamped = self.needs_restamp(request, &booking, now);
                if let Some(path) = &restamped {
                    reused = path.reuse(request, slot, self.watermark(slot));
                    tokens = tokens.saturating_add(request.tokens);
                }
                Some(tokens)
            }
            End::Relayed => None,
            // The prompt was refused or cancelled before its prefill ended, so it is not cached.
            _ if booking.is_prefilling() && request.purpose == Purpose::Work => {
                let (stamp, cached) = (booking.stamp, booking.leg.cached_tokens);
                // A replica that refuses one request is likely to refuse others with the same prefix.
                let only_own = (end == End::Cancelled).then_some(stamp);
                self.index
                    .retract(&*self.store, request, (slot, cached), only_own);
                reused.push(Reuse {
                    stamp,
                    tokens: request.tokens.saturating_sub(cached),
                });
                Some(0)
            }
            _ => None,
        };
        let touch = tokens.map(|tokens| self.touch(slot, tokens, &reused, now));
        let stamp = self.ledger.settle(&*self.store, booking, end, touch, now);
        if let Some((path, stamp)) = restamped.zip(stamp) {
            self.index_prompt(request, path, slot, stamp);
        }
    }

    /// A replica refused the connection or the work. Envoy does not say which.
    pub fn back_off(&mut self, slot: Slot, purpose: Purpose, now: Time) {
        if self.fleet.member(slot).is_some() {
            self.report.traffic(slot).reentries += 1;
            if purpose.needs_room() {
                self.ledger
                    .back_off(&*self.store, slot, self.config.admission.backoff, now);
            }
        }
    }

    /// `replica` failed a request that has gone to another replica.
    pub fn count_failure(&mut self, replica: ReplicaId, now: Time) {
        if self.member(replica).is_some() {
            self.report.traffic(replica.slot).failures += 1;
            self.ledger.failed(&*self.store, replica.slot, now);
        }
    }

    /// `prefills` says whether the time from now to the first token is this replica's prefill.
    fn book(
        &mut self,
        request: &Request,
        path: &Path,
        leg: &Leg,
        conditions: Conditions,
        prefills: bool,
        now: Time,
    ) -> Result<Booking, StaleDecision> {
        let slot = leg.replica.slot;
        let reused = path.reuse(request, slot, self.watermark(slot));
        let touch = self.touch(slot, request.tokens, &reused, now);
        let limited = self
            .fleet
            .member(slot)
            .filter(|_| conditions != Conditions::None);
        let order = BookingRequest {
            leg,
            request,
            max_ongoing_requests: limited.and_then(|member| member.max_ongoing_requests),
            touch: self.is_indexed(request, slot).then_some(touch),
            insist: conditions != Conditions::Unchanged,
            prefills,
        };
        let mut booking = self.ledger.book(&*self.store, &order, now)?;
        let is_indexed = order.touch.is_some();
        if prefills {
            booking.reused = reused;
        }
        let is_turn = |member| conversations::is_turn(request, member);
        if self.fleet.member(slot).is_some_and(is_turn) && self.admits_conversations() && is_indexed
        {
            let started = TurnKind::Started(conversations::fingerprint(request));
            self.report
                .turn(slot, request.arrived.unwrap_or(now), started);
            booking.is_turn = true;
        }
        batch::report_start(self, request, leg);
        if request.purpose != Purpose::Reserve {
            let traffic = self.report.traffic(slot);
            traffic.requests += 1;
            traffic.prompt_tokens += u64::from(request.tokens);
            traffic.cached_tokens += u64::from(leg.cached_tokens);
            traffic.pulled_tokens += leg.pull.map_or(0, |pull| u64::from(pull.tokens));
        }
        Ok(booking)
    }

    /// Tells the shim what the request leaves in its replica's cache.
    fn report_end(&mut self, request: &Request, booking: &Booking, end: End, now: Time) {
        let slot = booking.replica().slot;
        let output_tokens = match end {
            End::Answered { output_tokens } => Some(output_tokens.unwrap_or(0)),
            End::Cancelled if booking.is_prefilling() => None,
            End::Relayed | End::Cancelled => Some(0),
            End::Failed | End::Declined => None,
        };
        if booking.is_turn {
            let hash = request.prompt.hash();
            let ended = TurnKind::Ended(TurnEnd {
                hash,
                output_tokens,
            });
            self.report.turn(slot, now, ended);
        } else if let Some(output_tokens) = output_tokens
            && self.fleet.cache(slot).is_some()
        {
            self.report.traffic(slot).short_request_tokens +=
                u64::from(booking.leg.uncached_tokens) + u64::from(output_tokens);
        }
    }

    /// From these counts and the engines' own, the shim learns how many bytes make a token.
    fn count_prefill(&mut self, request: &Request, booking: &Booking) {
        let size = request.prompt.size;
        if booking.is_prefilling() && size.weight() > 0 {
            let traffic = self.report.traffic(booking.replica().slot);
            traffic.prefilled_prompts += 1;
            traffic.prefilled_text_bytes += u64::from(size.text_bytes);
            traffic.prefilled_known_tokens += u64::from(size.known_tokens());
        }
    }
}
