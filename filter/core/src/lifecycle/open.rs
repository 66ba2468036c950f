//! The record of one open request, and how each thing that it holds is given back.

use std::time::Duration;

use super::outcome::{Donor, Forward, Prefill};
use crate::admission::bodies::Body;
use crate::admission::gates::{Pass, Step};
use crate::admission::pool::Pool;
use crate::admission::pools::PoolId;
use crate::admission::queue::Waiter;
use crate::link::commands::CommandState;
use crate::model::messages::{CachedPrefix, RateLimits, ServedRequest, Span};
use crate::model::{
    Attempt, BookingHolder, End, FallbackCause, Leg, Purpose, Request, RequestId, Rng, Time,
    WaitCause,
};
use crate::placement::balancer::Balancer;
use crate::placement::booking::Legs;
use crate::placement::split::{self, Protocol, Transfer};
use crate::shared::ledger::Booking;

/// An open request. What it holds is optional because the lives differ: a retry ends the booking
/// but keeps the pass, and a prefill leg can outlive its request.
#[derive(Default)]
pub(super) struct Open {
    pub id: RequestId,
    pub phase: Phase,
    pub pool: PoolId,
    pub request: Request,
    pub body: Body,
    pub pass: Option<Box<Pass>>,
    /// What the shim last said is left of its quotas.
    pub rate_limits: Option<Box<RateLimits>>,
    pub booked: Option<Booked>,
    pub prefill: Option<Box<PrefillLeg>>,
    /// From the end of vLLM's prefill until the decode replica shows output.
    pub transfer: Option<Transfer>,
    pub span: Option<Box<Span>>,
    /// Set if the shim asked for it, and no client.
    pub command: Option<CommandState>,
    /// Set if its refusal is not for the client, because another of its alias's targets takes it.
    pub fallback_cause: Option<FallbackCause>,
}

#[derive(Default)]
pub(super) enum Phase {
    /// It has yet to be routed, or has been refused.
    #[default]
    Unrouted,
    Waiting(Box<Waiter>),
    /// A reservation has given it a replica. It goes there, and ends the reservation, once it has its quotas.
    Reserved(Box<Forward>, BookingHolder),
    Sent,
    /// It is left to Envoy's load balancer. This is the leg that Warmpath would have picked.
    Observed(Option<Leg>),
    /// Only its prefill leg is still running.
    Closed,
}

/// The booking on the replica that answers.
pub(super) struct Booked {
    pub booking: Booking,
    /// The leg that prefills, on this replica or another.
    pub first_leg: Leg,
    /// From the request's first arrival to this booking.
    pub waited: Duration,
    /// As the reply's usage has them.
    pub output_tokens: Option<u32>,
}

impl From<Booking> for Booked {
    fn from(booking: Booking) -> Self {
        Self {
            first_leg: booking.leg,
            booking,
            waited: Duration::ZERO,
            output_tokens: None,
        }
    }
}

/// The booking on another replica, which prefills.
pub(super) struct PrefillLeg {
    pub booking: Booking,
    pub protocol: Protocol,
    pub has_failed: bool,
}

impl PrefillLeg {
    /// What the driver must do for this leg.
    fn directions(
        &self,
        balancer: &Balancer,
        waited: Duration,
        now: Time,
        rng: &mut Rng,
    ) -> Option<Box<Prefill>> {
        let member = balancer.member(self.booking.replica())?;
        Some(Box::new(match self.protocol {
            Protocol::Sidecar => Prefill::Sidecar(member.address.clone()),
            Protocol::Bootstrap => Prefill::on_sglang(member, rng),
            Protocol::Nixl => Prefill::Nixl {
                address: member.address.clone(),
                rank: member.rank,
                timeout: split::patience(balancer, &self.booking.leg, waited, now),
            },
        }))
    }
}

impl AsMut<Body> for Box<Open> {
    fn as_mut(&mut self) -> &mut Body {
        &mut self.body
    }
}

impl Open {
    pub fn waiter(&self) -> Option<&Waiter> {
        match &self.phase {
            Phase::Waiting(waiter) => Some(waiter),
            _ => None,
        }
    }

    /// Puts the request in the pool's queue, whose depth must count it already.
    pub fn start_waiting(&mut self, pool: &mut Pool, waiter: Box<Waiter>) {
        if let Some(pass) = self
            .pass
            .as_mut()
            .filter(|_| waiter.wait.cause == WaitCause::Quota)
        {
            // Tenants over their quotas must leave room in the queue for those within theirs.
            let limits = pool.config().admission.max_queued(self.request.is_batch);
            let depth = pool.queue.depth_of(&self.request);
            let has_room = depth.is_at_most_half(&*pool.balancer.store, limits);
            pool.gates
                .request_quotas(pass, has_room && !waiter.hints.declines());
        }
        self.request.waited_for = Some(waiter.wait.cause);
        if waiter.is_parked() {
            pool.queue.depth.set_parked(&*pool.balancer.store, true);
        }
        pool.queue.insert(self.id, &mut self.request, &waiter);
        self.phase = Phase::Waiting(waiter);
    }

    /// Takes the request out of the pool's queue, whose depth still counts it.
    pub fn take_waiter(&mut self, pool: &mut Pool) -> Option<Box<Waiter>> {
        match std::mem::take(&mut self.phase) {
            Phase::Waiting(waiter) => {
                pool.queue.remove(self.id, &self.request, &waiter);
                if waiter.is_parked() {
                    pool.queue.depth.set_parked(&*pool.balancer.store, false);
                }
                Some(waiter)
            }
            phase => {
                self.phase = phase;
                None
            }
        }
    }

    /// Ends the request's wait, if it waits. `started` is when it got a booking, if it did.
    pub fn stop_waiting(&mut self, pool: &mut Pool, started: Option<Time>) -> Option<Box<Waiter>> {
        let waiter = self.take_waiter(pool)?;
        let started = started.filter(|_| !waiter.is_parked());
        pool.queue.depth_of(&self.request).leave(
            &*pool.balancer.store,
            self.request.body_bytes,
            started,
        );
        Some(waiter)
    }

    /// Takes over the request's bookings, and says where it goes.
    pub fn send(
        &mut self,
        pool: &mut Pool,
        bookings: Legs<Booking>,
        holder: BookingHolder,
        now: Time,
        rng: &mut Rng,
    ) -> Forward {
        // Only now, so that the fast path sees a waiter for as long as one could use the room.
        self.stop_waiting(pool, Some(now));
        let (request, balancer) = (&mut self.request, &mut pool.balancer);
        let arrived = *request.arrived.get_or_insert(now);
        let waited = now.since(arrived);
        if request.tried.is_empty() && request.purpose == Purpose::Work {
            balancer.report.fulfilled(waited);
        }
        let Legs { answer, prefill } = bookings;
        let replica = answer.replica();
        let member = balancer.member(replica);
        let prefill = prefill.map(|booking| {
            Box::new(PrefillLeg {
                booking,
                protocol: Protocol::of(balancer, replica),
                has_failed: false,
            })
        });
        let donor = answer
            .leg
            .pull
            .and_then(|pull| balancer.fleet.member(pull.donor));
        let forward = Forward {
            replica,
            donor: donor.and_then(|member| Donor::of(member, rng).map(Box::new)),
            address: member
                .map(|member| member.address.clone())
                .unwrap_or_default(),
            rank: member.and_then(|member| member.rank),
            prefill: (prefill.as_ref()).and_then(|leg| leg.directions(balancer, waited, now, rng)),
            attempt: Attempt {
                holder,
                key: request.key,
                tenant: request.tenant.as_ref().map(|tenant| tenant.name.clone()),
                arrived,
                runs: request.runs,
                deaths: request.deaths,
                tried: [&request.tried[..], &[replica.slot]].concat(),
                pool: balancer.config.name.clone(),
                subset: request.subset.take(),
            },
        };
        request.body = None;
        let first_leg = prefill.as_ref().map_or(answer.leg, |leg| leg.booking.leg);
        self.booked = Some(Booked {
            first_leg,
            waited,
            ..answer.into()
        });
        self.prefill = prefill;
        self.phase = Phase::Sent;
        if let Some(pass) = &mut self.pass {
            pass.step = Step::Sent;
        }
        forward
    }

    /// Gives back the request's place in the queue, its pass and its booking, and returns the
    /// reservation that it was spending. All that it still holds is its body and its prefill leg.
    pub fn release(&mut self, pool: &mut Pool, end: End, now: Time) -> Option<BookingHolder> {
        self.stop_waiting(pool, None);
        self.release_pass(pool, end);
        self.release_booking(&mut pool.balancer, end, now);
        match std::mem::take(&mut self.phase) {
            Phase::Reserved(_, reservation) => Some(reservation),
            _ => None,
        }
    }

    /// Ends the booking on the replica that answers.
    pub fn release_booking(&mut self, balancer: &mut Balancer, end: End, now: Time) {
        // If anything went wrong, it may have been the fault of either replica.
        let prefill_end = match end {
            End::Answered { .. } => End::Relayed,
            _ => End::Declined,
        };
        self.release_sidecar_prefill(balancer, prefill_end, now);
        match end {
            End::Answered { output_tokens } => {
                self.finish_transfer(balancer, output_tokens.unwrap_or(u32::MAX), now);
            }
            _ => self.transfer = None,
        }
        if let Some(booked) = self.booked.take() {
            balancer.settle(&self.request, booked.booking, end, now);
        }
    }

    pub fn release_prefill(&mut self, balancer: &mut Balancer, end: End, now: Time) {
        if let Some(PrefillLeg { mut booking, .. }) = self.prefill.take().map(|leg| *leg) {
            if matches!(end, End::Answered { .. }) {
                balancer.first_token(&self.request, &mut booking, now);
            }
            balancer.settle(&self.request, booking, end, now);
        }
    }

    /// The end of a sidecar's prefill shows only in the request's first token, or in its end.
    pub fn release_sidecar_prefill(&mut self, balancer: &mut Balancer, end: End, now: Time) {
        if (self.prefill.as_ref()).is_some_and(|leg| leg.protocol == Protocol::Sidecar) {
            self.release_prefill(balancer, end, now);
        }
    }

    /// The replica that answers has shown output, after it generated `unseen_tokens`.
    pub fn finish_transfer(&mut self, balancer: &mut Balancer, unseen_tokens: u32, now: Time) {
        if let Some((transfer, booked)) = self.transfer.take().zip(self.booked.as_ref()) {
            let answer = (&self.request, &booked.booking.leg);
            transfer.succeeded(balancer, answer, unseen_tokens, now);
        }
    }

    pub fn release_pass(&mut self, pool: &mut Pool, end: End) {
        if let Some(pass) = self.pass.take() {
            pool.gates.release(&*pool.balancer.store, *pass, end);
        }
    }

    /// The request's entry in a recorded trace, if an engine has worked on it.
    pub fn served(&self, end: End, now: Time) -> Option<ServedRequest> {
        let (booked, request) = (self.booked.as_ref()?, &self.request);
        let estimated_output = match end {
            End::Answered { output_tokens } => output_tokens,
            End::Relayed | End::Cancelled => None,
            End::Failed | End::Declined => return None,
        };
        (request.purpose == Purpose::Work && !request.prompt.blocks.is_empty()).then(|| {
            ServedRequest {
                prompt: CachedPrefix::of(
                    request,
                    booked.booking.replica().slot,
                    request.arrived.unwrap_or(now),
                ),
                model: request.model.clone(),
                weight: request.prompt.size.weight(),
                tokens: request.tokens,
                output_tokens: booked.output_tokens.or(estimated_output).unwrap_or(0),
            }
        })
    }
}
