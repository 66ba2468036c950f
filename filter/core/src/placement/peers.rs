//! Enters the picks of the fleet's other proxies in this proxy's ledger and index.
//!
//! A peer's prompt then ages in the same cache as our own, and its prefill joins the same backlog.
//! Limits such as `max_ongoing_requests` still count only this proxy's requests.

use std::time::Duration;

use super::affinity;
use super::balancer::Balancer;
use crate::model::messages::{PeerActivity, PlacedRequest};
use crate::model::{ReplicaId, Slot, Time};

/// An older request has left its replica's backlog. Adding it now would count its prefill twice.
const MAX_AGE: Duration = Duration::from_secs(3);

pub(crate) fn apply(balancer: &mut Balancer, update: &PeerActivity, now: Time) {
    for placed in &update.choices.placed {
        if let Some(replica) = replica_in(balancer, placed.prompt.slot) {
            apply_placement(balancer, placed, replica.slot, now);
        }
    }
    for binding in &update.choices.bindings {
        let table = match binding.is_response {
            true => Some(affinity::objects(balancer)),
            false => balancer
                .sessions()
                .next()
                .map(|settings| affinity::sessions(balancer, settings)),
        };
        if let Some((table, replica)) = table.zip(replica_in(balancer, binding.slot)) {
            table.bind(binding.key, table.get(binding.key, now), replica, now);
        }
    }
    for (slot, tokens) in &update.prefill_tokens {
        if let Some(replica) = replica_in(balancer, *slot) {
            balancer
                .ledger
                .cap_peer_backlog(&*balancer.store, replica, *tokens, now);
        }
    }
}

fn apply_placement(balancer: &mut Balancer, placed: &PlacedRequest, slot: Slot, now: Time) {
    let store = &*balancer.store;
    let request = placed.prompt.request();
    let sent = Time::from_nanos(placed.prompt.stamp).min(now);
    let backlog = if now.since(sent) < MAX_AGE {
        placed.uncached_tokens
    } else {
        0
    };
    balancer.ledger.refresh(store, &[slot]);
    let path = balancer.index.look_up(store, &request);
    let reused = path.reuse(&request, slot, balancer.watermark(slot));
    let touch = balancer.touch(slot, request.tokens, &reused, sent);
    let touch = balancer.is_indexed(&request, slot).then_some(touch);
    if let Some(stamp) = balancer
        .ledger
        .book_for_peer(store, slot, backlog, touch, now)
    {
        balancer.index_prompt(&request, path, slot, stamp);
    }
}

fn replica_in(balancer: &Balancer, slot: u32) -> Option<ReplicaId> {
    Some(balancer.fleet.member(slot.try_into().ok()?)?.id())
}
