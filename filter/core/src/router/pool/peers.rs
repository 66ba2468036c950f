//! Several proxies, one fleet: each enters the others' choices in its own ledger and index.
//!
//! So a peer's prompt ages in the same cache as one's own, and its prefill stands in the same line.
//! What limits count stays this proxy's alone.

use std::time::Duration;

use super::Pool;
use crate::model::messages::{AffinityBinding, CachedPrefix, PeerActivity, PlacedRequest};
use crate::model::{Purpose, ReplicaId, Request, Slot, Time};
use crate::shared::ledger::Booking;
use crate::shared::store::Store;

/// An older request has left its replica's line. Joining it now would credit the engine with its prefill twice.
const FRESH: Duration = Duration::from_secs(3);
/// A prompt waits for this proxy's turn if its prefill takes so many rounds. A shorter one does little
/// harm where it meets another proxy's, and would feel the wait.
const LONG_ROUNDS: f64 = 10.0;

impl Pool {
    /// Whether other proxies may be about to fill the same windows with as much.
    pub(super) fn awaits_turn(&self, uncached_tokens: u32) -> bool {
        let seconds = f64::from(uncached_tokens) / self.ledger.pool_rate();
        let round = self.fleet.round();
        round.is_some_and(|round| seconds > LONG_ROUNDS * round.as_secs_f64())
    }

    pub(super) fn share_placement(&mut self, request: &Request, booking: &Booking, now: Time) {
        if self.config.peers.is_none() || request.prompt.blocks.is_empty() {
            return;
        }
        let slot = booking.replica().slot;
        let unknown = Request::default();
        let indexed = if self.is_indexed(request, slot) {
            request
        } else {
            &unknown
        };
        self.news.placed(PlacedRequest {
            prompt: CachedPrefix::of(indexed, slot, now),
            uncached_tokens: match request.purpose {
                Purpose::Work => booking.leg.uncached_tokens,
                _ => 0,
            },
        });
    }

    pub(super) fn share_tie(&mut self, key: u64, is_response: bool, replica: ReplicaId) {
        if self.config.peers.is_some() {
            self.news.tied(AffinityBinding {
                slot: replica.slot.into(),
                key,
                is_response,
            });
        }
    }

    pub fn follow_peers(&mut self, store: &dyn Store, news: &PeerActivity, now: Time) {
        for placed in &news.choices.placed {
            if let Some(replica) = self.replica_in(placed.prompt.slot) {
                self.follow_placement(store, placed, replica.slot, now);
            }
        }
        for tie in &news.choices.bindings {
            let table = match tie.is_response {
                true => Some(self.responses(store)),
                false => self.any_sessions(store),
            };
            if let Some((table, replica)) = table.zip(self.replica_in(tie.slot)) {
                table.bind(tie.key, table.get(tie.key, now), replica, now);
            }
        }
        for (slot, tokens) in &news.prefill_tokens {
            if let Some(replica) = self.replica_in(*slot) {
                self.ledger.cap_peer_backlog(store, replica, *tokens, now);
            }
        }
    }

    fn follow_placement(
        &mut self,
        store: &dyn Store,
        placed: &PlacedRequest,
        slot: Slot,
        now: Time,
    ) {
        let request = placed.prompt.request();
        let sent = Time::from_nanos(placed.prompt.stamp).min(now);
        let uncached_tokens = if now.since(sent) < FRESH {
            placed.uncached_tokens
        } else {
            0
        };
        self.ledger.refresh(store, &[slot]);
        let path = self.index.look_up(store, &request);
        let reused = path.reuse(&request, slot, self.watermark(slot));
        let touch = Some(self.touch(slot, request.tokens, &reused, sent))
            .filter(|_| self.is_indexed(&request, slot));
        if let Some(stamp) = self
            .ledger
            .book_for_peer(store, slot, uncached_tokens, touch, now)
        {
            self.record(store, &request, path, slot, stamp);
        }
    }

    fn replica_in(&self, slot: u32) -> Option<ReplicaId> {
        Some(self.fleet.member(slot.try_into().ok()?)?.id())
    }
}
