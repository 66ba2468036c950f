//! The filter's part in placing batch work. Only the scheduler knows where capacity is spare, so a
//! batch request always waits for it, and its grant says where as well as when.

use std::time::Duration;

use super::balancer::Balancer;
use super::context::Trigger;
use crate::model::messages::{BatchRequest, ReplySample};
use crate::model::{Candidate, End, Leg, Purpose, Request, Time, WaitCause};
use crate::shared::ledger::Booking;

/// A request waits for the replica that has its prefix if that saves this fraction of its prompt,
/// and at least `MIN_SAVED_TOKENS`.
const SAVED_FRACTION: u32 = 4;
const MIN_SAVED_TOKENS: u32 = 256;
/// It waits for this multiple of the saved time, since that replica may still be prefilling the prefix.
const PATIENCE: f64 = 2.0;

/// Keeps the candidates on which a batch request may start now, or says why it waits.
pub(super) fn narrow(
    candidates: &mut Vec<Candidate>,
    request: &Request,
    trigger: Trigger,
) -> Result<(), WaitCause> {
    match trigger {
        _ if candidates.is_empty() => {}
        Trigger::Observe | Trigger::Explain { has_waited: true } => {}
        Trigger::Grant(Some(slot)) => {
            // The grant may name a replica for the request's other stage.
            if let Some(granted) = candidates.iter().find(|it| it.id.slot == slot).copied() {
                wait_for_prefix(candidates, &granted, request)?;
                *candidates = vec![granted];
            }
        }
        // Without a shim, only an idle replica is known to be spare.
        Trigger::Grant(None) if candidates.iter().any(|it| it.requests == 0) => {
            candidates.retain(|it| it.requests == 0);
        }
        _ => return Err(WaitCause::SpareCapacity),
    }
    Ok(())
}

/// The tokens that an interactive request must prefill on `leg` because batch work has the replica
/// that holds them.
pub(super) fn forgone_tokens(candidates: &[Candidate], leg: &Leg) -> u32 {
    let dedicated = candidates.iter().filter(|it| it.is_dedicated);
    let held = dedicated.map(Candidate::held_tokens).max().unwrap_or(0);
    held.saturating_sub(leg.cached_tokens)
}

/// Tells the shim of the batch work, or of the interactive load, that `leg` adds.
pub(crate) fn report_start(balancer: &mut Balancer, request: &Request, leg: &Leg) {
    if request.is_batch {
        balancer.report.batch_request(on_replica(request, leg));
    } else if request.purpose == Purpose::Work {
        balancer.report.is_urgent |= balancer.fleet.is_dedicated(leg.replica.slot);
        let traffic = balancer.report.traffic(leg.replica.slot);
        traffic.interactive_requests += 1;
        traffic.interactive_tokens += u64::from(leg.uncached_tokens);
    }
}

/// Tells the shim that batch work has ended, or how fast a reply beside it has come.
pub(super) fn report_end(
    balancer: &mut Balancer,
    request: &Request,
    booking: &Booking,
    end: End,
    now: Time,
) {
    if request.is_batch {
        balancer.report.batch_request(BatchRequest {
            has_ended: true,
            ..on_replica(request, &booking.leg)
        });
    } else if let End::Answered { output_tokens } = end
        && request.purpose == Purpose::Work
        && balancer.fleet.has_batch_work()
    {
        let sample = ReplySample {
            uncached_tokens: booking.leg.uncached_tokens,
            forgone_tokens: request.forgone_tokens.min(booking.leg.uncached_tokens),
            decoded_tokens: output_tokens.unwrap_or(0).saturating_sub(1),
            first_token_target_millis: request.targets.first_token_millis,
            per_token_target_millis: request.targets.per_token_millis,
            ..balancer.ledger.sample(&*balancer.store, booking, now)
        };
        balancer.report.replied(sample);
    }
}

fn on_replica(request: &Request, leg: &Leg) -> BatchRequest {
    BatchRequest {
        request: request.id,
        slot: leg.replica.slot.into(),
        uncached_tokens: leg.uncached_tokens,
        pinned_tokens: leg.pinned_tokens,
        has_ended: false,
    }
}

/// Requests that share a document wait together, so none of their tickets shows where it will be cached.
fn wait_for_prefix(
    candidates: &[Candidate],
    granted: &Candidate,
    request: &Request,
) -> Result<(), WaitCause> {
    let is_moved = |cause| matches!(cause, WaitCause::Warm { slot, .. } if slot != granted.id.slot);
    let healthy = candidates.iter().filter(|it| it.reachable && !it.is_ailing);
    let warmest = healthy.max_by_key(|it| it.saved_tokens());
    let Some(warmest) = warmest.filter(|_| !request.waited_for.is_some_and(is_moved)) else {
        return Ok(());
    };
    let saved = (warmest.saved_tokens()).saturating_sub(granted.saved_tokens());
    if saved < MIN_SAVED_TOKENS.max(request.tokens / SAVED_FRACTION) {
        return Ok(());
    }
    let seconds = PATIENCE * f64::from(saved) / warmest.prefill_rate;
    Err(WaitCause::Warm {
        slot: warmest.id.slot,
        patience: Duration::try_from_secs_f64(seconds).unwrap_or_default(),
    })
}
