//! What a driver asks and tells about one open request as its reply arrives.

use std::time::Duration;

use super::open::{Open, Phase};
use crate::admission::pool::Pool;
use crate::inspect::objects::stream_keys;
use crate::inspect::reply::{Fault, Usage};
use crate::model::{End, FallbackCause, PickReason, Purpose, Time, response_key};
use crate::placement::affinity;
use crate::placement::split::Transfer;

/// An open request, together with its pool. Its methods for retries are in `retry`, and those for
/// operators in `description`.
pub struct InFlight<'a> {
    pub(super) open: &'a mut Open,
    pub(super) pool: &'a mut Pool,
    pub(super) is_recording: bool,
}

impl InFlight<'_> {
    /// Whether the request was left to Envoy's load balancer.
    pub fn is_observed(&self) -> bool {
        matches!(self.open.phase, Phase::Observed(_))
    }

    /// Why the request should go to another of its alias's targets, in place of getting its refusal.
    pub fn take_fallback_cause(&mut self) -> Option<FallbackCause> {
        self.open.fallback_cause.take()
    }

    /// The `authorization` header for the request's replica, if the request is a tenant's.
    pub fn engine_authorization(&self) -> Option<String> {
        let (balancer, _) = (&self.pool.balancer, self.open.request.tenant.as_ref()?);
        match &self.open.booked {
            Some(booked) => balancer
                .member(booked.booking.replica())?
                .authorization
                .clone(),
            None => (balancer.fleet.membership()?.members.iter())
                .find_map(|member| member.authorization.clone()),
        }
    }

    /// vLLM's prefill has ended with this `usage`, and the request goes on to fetch its blocks.
    pub fn start_transfer(&mut self, usage: Usage, now: Time) {
        let (open, balancer) = (&mut *self.open, &mut self.pool.balancer);
        if let Some(leg) = &mut open.prefill {
            balancer.correct_cache(&open.request, &leg.booking, usage);
            balancer.first_token(&open.request, &mut leg.booking, now);
            open.transfer = Some(Transfer {
                prefiller: leg.booking.replica(),
                started: now,
            });
        }
        // Only the transfer shows whether the replica is healthy.
        open.release_prefill(balancer, End::Declined, now);
    }

    /// vLLM's prefill has met `fault`, so the replica that answers computes the prompt itself.
    pub fn prefill_locally(&mut self, fault: Fault, now: Time) {
        let (open, balancer) = (&mut *self.open, &mut self.pool.balancer);
        if let (Some(leg), Fault::Refused | Fault::Unavailable) = (&open.prefill, fault) {
            balancer.back_off(leg.booking.replica().slot, open.request.purpose, now);
        }
        let end = match fault {
            Fault::Failed | Fault::Hung => End::Failed,
            _ => End::Declined,
        };
        open.release_prefill(balancer, end, now);
        if let Some(booked) = &mut open.booked {
            balancer.book_prefill(&open.request, &mut booked.booking, now);
            booked.first_leg = booked.booking.leg;
        }
    }

    /// The first token is on its way to the client.
    pub fn first_token(&mut self, now: Time) {
        self.report_first_token(now);
        self.next_token(now);
    }

    /// The replica's first token is on its way, which is not the client's first in a continued stream.
    pub fn next_token(&mut self, now: Time) {
        let (open, balancer) = (&mut *self.open, &mut self.pool.balancer);
        open.finish_transfer(balancer, 0, now);
        open.release_sidecar_prefill(
            balancer,
            End::Answered {
                output_tokens: None,
            },
            now,
        );
        if let Some(booked) = open
            .booked
            .as_mut()
            .filter(|booked| booked.booking.is_prefilling())
        {
            balancer.first_token(&open.request, &mut booked.booking, now);
        }
    }

    fn report_first_token(&mut self, now: Time) {
        let (open, balancer) = (&*self.open, &mut self.pool.balancer);
        if let Some(booked) = open
            .booked
            .as_ref()
            .filter(|booked| booked.booking.is_prefilling())
        {
            let leg = booked.first_leg;
            let envoy_picked = matches!(leg.reason, PickReason::Observed | PickReason::Fallback);
            let estimate = Duration::try_from_secs_f64(leg.first_token_seconds).ok();
            let predicted = estimate
                .filter(|_| !envoy_picked)
                .map(|estimate| booked.waited.saturating_add(estimate));
            let observed = now.since(open.request.arrived.unwrap_or(now));
            balancer.report.first_token(observed, predicted);
        }
    }

    /// Whether a quota or a recording needs the reply's [usage](Self::record_usage).
    pub fn counts_tokens(&self) -> bool {
        self.is_recording || self.has_token_quota()
    }

    /// Whether the request's tokens are charged to a quota.
    pub fn has_token_quota(&self) -> bool {
        let gates = &self.pool.config().admission.gates;
        self.open
            .pass
            .as_ref()
            .is_some_and(|pass| pass.has_token_quota(gates))
    }

    /// Whether the reply's usage could correct what is believed of the replica's cache.
    pub fn doubts_cache(&self) -> bool {
        let booked = self.open.booked.as_ref();
        booked.is_some_and(|booked| self.pool.balancer.doubts_cache(&booked.booking))
    }

    /// Whether the reply's usage is wanted for its tenant's totals, or to learn the size of a token.
    pub fn wants_usage(&mut self) -> bool {
        let request = &self.open.request;
        request.tenant.is_some() || self.pool.balancer.samples_usage(request)
    }

    /// Says what the reply has used so far, so that quotas need not wait for its end.
    pub fn report_progress(&mut self, usage: Usage) {
        if let Some(pass) = &mut self.open.pass {
            self.pool.gates.report_progress(pass, usage);
        }
    }

    /// Says what the whole reply has used. Call it before the request is closed.
    pub fn record_usage(&mut self, usage: Usage) {
        if let Some(pass) = &mut self.open.pass {
            pass.usage = usage;
        }
        if let Some(booked) = &mut self.open.booked {
            booked.output_tokens = usage.output_tokens;
            let (request, balancer) = (&self.open.request, &mut self.pool.balancer);
            balancer.correct_cache(request, &booked.booking, usage);
            if let Some(tokens @ 1..) = usage.prompt_tokens.filter(|_| request.is_plain_text()) {
                let traffic = balancer.report.traffic(booked.booking.replica().slot);
                traffic.sampled_text_bytes += u64::from(request.prompt.size.text_bytes);
                traffic.sampled_tokens += u64::from(tokens);
            }
        }
    }

    /// The request's replica has stored a response, or another object, with this id.
    pub fn bind_response(&mut self, id: &[u8], now: Time) {
        if let Some(booked) = &self.open.booked {
            let replica = booked.booking.replica();
            affinity::bind_object(
                &mut self.pool.balancer,
                response_key(id),
                replica,
                false,
                now,
            );
        }
    }

    /// The host at `address` runs the request as the stream of this name.
    pub fn bind_stream(&mut self, name: &[u8], address: &str, now: Time) {
        let balancer = &mut self.pool.balancer;
        // After a retry the host is the re-entry listener, and the filter there binds the stream.
        let member = balancer
            .fleet
            .at(address)
            .and_then(|slot| balancer.fleet.member(slot));
        if let Some(replica) = self
            .open
            .booked
            .as_ref()
            .and(member)
            .map(|member| member.id())
        {
            stream_keys(name)
                .for_each(|key| affinity::bind_object(balancer, key, replica, true, now));
        }
    }

    /// The host at `address` has answered. Envoy picks a host itself if the pool only observes, and
    /// also if it lacks the chosen one.
    pub fn served_by(&mut self, address: &str, now: Time) {
        if let Phase::Observed(_) = self.open.phase {
            self.book_observed(address, now);
            return;
        }
        let (open, balancer) = (&mut *self.open, &mut self.pool.balancer);
        let Some(booked) = &mut open.booked else {
            return;
        };
        let chosen = booked.booking.replica().slot;
        if balancer
            .fleet
            .member(chosen)
            .is_none_or(|member| member.address == address)
        {
            return;
        }
        // Otherwise the missing host would look idle for ever, and be picked for every request.
        balancer.back_off(chosen, open.request.purpose, now);
        let actual = balancer.fleet.at(address);
        match actual.and_then(|slot| {
            balancer.force_book(&mut open.request, slot, PickReason::Fallback, now)
        }) {
            Some(booking) => {
                booked.first_leg = booking.leg;
                let mistaken = std::mem::replace(&mut booked.booking, booking);
                balancer.settle(&open.request, mistaken, End::Declined, now);
            }
            None => open.release_booking(balancer, End::Declined, now),
        }
    }

    /// The ledger and the index follow where requests really go, so they are true when a trial ends.
    fn book_observed(&mut self, address: &str, now: Time) -> Option<()> {
        let (open, balancer) = (&mut *self.open, &mut self.pool.balancer);
        let slot = balancer
            .fleet
            .at(address)
            .filter(|_| open.booked.is_none())?;
        // The engine picks among its ranks itself, and does not say which one has the prompt.
        if balancer.fleet.member(slot)?.ranks > 1 {
            open.request.prompt.blocks.clear();
        }
        let booking = balancer.force_book(&mut open.request, slot, PickReason::Observed, now)?;
        if let (Phase::Observed(Some(pick)), Purpose::Work) = (&open.phase, open.request.purpose) {
            let picked = balancer.fleet.member(pick.replica.slot);
            let agrees = picked.is_some_and(|member| member.address == address);
            let forgone = pick.cached_tokens.saturating_sub(booking.leg.cached_tokens);
            let trial = balancer.report.trial();
            trial.requests += 1;
            trial.agreements += u64::from(agrees);
            trial.forgone_cached_tokens += u64::from(forgone);
        }
        open.booked = Some(booking.into());
        Some(())
    }
}
