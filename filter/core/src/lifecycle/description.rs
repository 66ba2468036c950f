//! What an operator, or the client, is told about one open request.

use std::time::Duration;

use super::in_flight::InFlight;
use super::open::Phase;
use crate::model::messages::{Annotation, RateLimits, RequestRecord};
use crate::model::{PickReason, ReplicaId, WaitCause};

impl InFlight<'_> {
    /// Where the request was sent and why. If it is only observed, where it would have been sent.
    pub fn label(&self) -> Option<Annotation> {
        let (balancer, request) = (&self.pool.balancer, &self.open.request);
        let booked = self.open.booked.as_ref();
        let (replica, leg, reason, waited) = match &self.open.phase {
            Phase::Observed(pick) => {
                let replica = pick.map(|leg| leg.replica);
                (replica, *pick, PickReason::Observed, Duration::ZERO)
            }
            _ => {
                let (replica, leg) = (booked?.booking.replica(), booked?.first_leg);
                (Some(replica), Some(leg), leg.reason, booked?.waited)
            }
        };
        let name = |replica: ReplicaId| Some(balancer.fleet.member(replica.slot)?.name.clone());
        let prefiller = leg.map(|leg| leg.replica).filter(|it| Some(*it) != replica);
        Some(Annotation {
            pool: balancer.config.name.clone(),
            replica: replica.and_then(name).unwrap_or_default(),
            slot: booked.map(|booked| booked.booking.replica().slot.into()),
            prefiller: prefiller.and_then(name),
            reason: reason.name().into(),
            tokens: request.tokens,
            cached_tokens: leg.map_or(0, |leg| leg.cached_tokens),
            predicted_micros: leg.map(|leg| (leg.first_token_seconds * 1e6) as u64),
            waited_micros: waited.as_micros() as u64,
            waited_for: request.waited_for.map(|cause| cause.name().into()),
        })
    }

    /// Fills in what routing has found, if the request has reached a pool.
    pub fn describe(&self, record: &mut RequestRecord) {
        let (config, request) = (self.pool.config(), &self.open.request);
        if request.arrived.is_some() {
            let class = request
                .class
                .and_then(|id| config.admission.classes.class(id));
            record.class = class.map(|class| class.name.clone());
            (record.pool, record.prompt_tokens) = (Some(config.name.clone()), request.tokens);
        }
    }

    /// What the request last waited for, and the gate that holds it now.
    pub fn wait(&self) -> Option<(WaitCause, Option<String>)> {
        let gate = self.open.waiter().and_then(|it| it.wait.gate.as_ref());
        let gate = gate.map(|closed| closed.gate.clone());
        Some((self.open.request.waited_for?, gate))
    }

    /// What is left of the request's quotas, if the shim has said so since the last call.
    pub fn take_rate_limits(&mut self) -> Option<Box<RateLimits>> {
        self.open.rate_limits.take()
    }
}
