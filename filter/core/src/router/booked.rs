//! A request that has its replica, and what can be told of it.

use std::time::Duration;

use super::Router;
use crate::model::messages::{Annotation, CachedPrefix, ServedRequest};
use crate::model::{Api, End, Leg, PickReason, Purpose, Request, RequestId, Time};
use crate::shared::ledger::Booking;

pub(super) struct Booked {
    pub pool: usize,
    pub request: Request,
    pub booking: Booking,
    /// The leg that prefills, which is another's if the request has two.
    pub prefill: Leg,
    /// From its first arrival to this booking.
    pub waited: Duration,
    /// As its reply's usage has them.
    pub output_tokens: Option<u32>,
    /// It is a prefill leg, and its engine has refused or failed it.
    pub has_failed: bool,
}

impl Booked {
    pub fn new(pool: usize, request: Request, booking: Booking) -> Self {
        Self {
            pool,
            request,
            prefill: booking.leg,
            booking,
            waited: Duration::ZERO,
            output_tokens: None,
            has_failed: false,
        }
    }

    /// From its arrival to its first token, unless Envoy picked its replica.
    pub fn predicted(&self) -> Option<Duration> {
        let is_own = !matches!(
            self.prefill.reason,
            PickReason::Observed | PickReason::Fallback
        );
        let estimate = Duration::try_from_secs_f64(self.prefill.first_token_seconds).ok()?;
        is_own.then(|| self.waited.saturating_add(estimate))
    }

    /// For a recording, if an engine has worked on it.
    pub fn served(&self, end: End, now: Time) -> Option<ServedRequest> {
        let counted = match end {
            End::Answered { output_tokens } => output_tokens,
            End::Relayed | End::Cancelled => None,
            End::Failed | End::Declined => return None,
        };
        let request = &self.request;
        (request.purpose == Purpose::Work && !request.prompt.blocks.is_empty()).then(|| {
            ServedRequest {
                prompt: CachedPrefix::of(
                    request,
                    self.booking.replica().slot,
                    request.arrived.unwrap_or(now),
                ),
                model: request.model.clone(),
                weight: request.prompt.size.weight(),
                tokens: request.tokens,
                output_tokens: self.output_tokens.or(counted).unwrap_or(0),
            }
        })
    }
}

impl Router {
    /// The API of a booked request.
    pub fn api(&self, id: RequestId) -> Api {
        let booked = self.booked.get(&id);
        booked.map_or(Api::Other, |booked| booked.request.api)
    }

    /// Where a request was sent and why. For one that is observed, where it would have been.
    pub fn label(&self, id: RequestId) -> Option<Annotation> {
        let (pool, replica, label) = match (self.observed.get(&id), self.booked.get(&id)) {
            (Some(observed), _) => {
                let label = Annotation {
                    reason: PickReason::Observed.name().into(),
                    tokens: observed.tokens,
                    cached_tokens: observed.choice.map_or(0, |choice| choice.cached_tokens),
                    ..Annotation::default()
                };
                (
                    observed.pool,
                    observed.choice.map(|choice| choice.replica),
                    label,
                )
            }
            (None, Some(booked)) => {
                let label = Annotation {
                    reason: booked.prefill.reason.name().into(),
                    tokens: booked.request.tokens,
                    cached_tokens: booked.prefill.cached_tokens,
                    waited_micros: booked.waited.as_micros() as u64,
                    waited_for: booked.request.waited_for.map(|cause| cause.name().into()),
                    ..Annotation::default()
                };
                (booked.pool, Some(booked.booking.replica()), label)
            }
            (None, None) => return None,
        };
        let pool = self.pools.get(pool)?;
        let member = replica.and_then(|replica| pool.fleet.member(replica.slot));
        Some(Annotation {
            pool: pool.name.clone(),
            replica: member.map(|member| member.name.clone()).unwrap_or_default(),
            ..label
        })
    }
}
