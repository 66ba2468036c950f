//! The index as one pool keeps it: from its own choices, and from what the engines say.

use super::Pool;
use crate::inspect::reply::Usage;
use crate::model::messages::{CacheChanges, Watermarks};
use crate::model::{End, Purpose, Request, Slot, Time};
use crate::shared::eviction::{Reuse, Stamp};
use crate::shared::index::Path;
use crate::shared::ledger::{Booking, CacheAccess};
use crate::shared::store::Store;

/// A prompt is stamped again at its end if this fraction of the cache turned over while it ran.
const RESTAMP_FRACTION: u64 = 16;
/// An engine stores whole blocks, and so does the index, so this much of a prompt's end may be in neither.
const RAGGED_TOKENS: u32 = 160;

impl Pool {
    /// Takes what the shim has read from cache events.
    pub fn observe_caches(&mut self, store: &dyn Store, caches: CacheChanges) {
        self.watermarks.extend(
            caches
                .watermarks
                .into_iter()
                .map(|(slot, watermarks)| (slot as Slot, watermarks)),
        );
        for stored in caches.stores.into_iter().filter(|_| self.uses_prefixes) {
            let request = stored.request();
            let path = self.index.look_up(store, &request);
            self.record(store, &request, path, stored.slot as Slot, stored.stamp);
        }
    }

    /// The stamp at or below which `slot`'s replica has evicted from its GPU.
    pub(super) fn watermark(&self, slot: Slot) -> Stamp {
        match self.reported(slot) {
            Some(reported) if reported.is_exact && self.trusts_shim => reported.gpu,
            reported => self
                .ledger
                .watermark(slot)
                .max(reported.map_or(0, |reported| reported.gpu)),
        }
    }

    /// What its events show, if it has any.
    pub(super) fn reported(&self, slot: Slot) -> Option<&Watermarks> {
        let reported = self.watermarks.get(&slot)?;
        (reported.generation == self.fleet.member(slot)?.generation).then_some(reported)
    }

    pub(super) fn touch<'a>(
        &self,
        slot: Slot,
        tokens: u32,
        reused: &'a [Reuse],
        now: Time,
    ) -> CacheAccess<'a> {
        CacheAccess {
            tokens,
            reused,
            cache_tokens: self.cache_tokens(slot),
            // Events tell time, not tokens, so the clock of a replica that has them must too.
            not_before: self.reported(slot).map_or(0, |_| now.as_nanos()),
        }
    }

    /// Ends the booking of a request that was answered with `output` tokens.
    pub(super) fn settle_answered(
        &mut self,
        store: &dyn Store,
        request: &Request,
        booking: Booking,
        end: End,
        output: u32,
        now: Time,
    ) {
        let slot = booking.replica().slot;
        if !self.is_indexed(request, slot) {
            self.ledger.settle(store, booking, end, None, now);
            return;
        }
        // An engine pins a running prompt, which starts to age only now.
        let recent = match self.reported(slot) {
            Some(_) => {
                now.as_nanos()
                    - now.as_nanos().saturating_sub(self.watermark(slot)) / RESTAMP_FRACTION
            }
            None => self
                .ledger
                .clock(slot)
                .saturating_sub(self.cache_tokens(slot) / RESTAMP_FRACTION),
        };
        let path = (booking.stamp < recent)
            .then(|| self.index.look_up(store, request))
            .filter(|path| {
                let fresh: u32 = path
                    .reuse(request, slot, recent)
                    .iter()
                    .map(|reuse| reuse.tokens)
                    .sum();
                fresh == 0 || fresh.saturating_add(RAGGED_TOKENS) < request.tokens
            });
        let Some(path) = path else {
            let touch = self.touch(slot, output, &[], now);
            self.ledger.settle(store, booking, end, Some(touch), now);
            return;
        };
        let reused = path.reuse(request, slot, self.watermark(slot));
        let touch = self.touch(slot, request.tokens.saturating_add(output), &reused, now);
        if let Some(stamp) = self.ledger.settle(store, booking, end, Some(touch), now) {
            self.record(store, request, path, slot, stamp);
        }
    }

    /// Whether a reply's `cached_tokens` could correct the belief behind `booking`.
    pub fn doubts(&self, booking: &Booking) -> bool {
        !booking.reused.is_empty()
            && !self
                .reported(booking.replica().slot)
                .is_some_and(|reported| reported.is_exact)
    }

    /// The engine found less than was believed, so it has evicted all that is as old as the first token it missed.
    pub fn correct(
        &mut self,
        store: &dyn Store,
        request: &Request,
        booking: &Booking,
        usage: Usage,
    ) {
        let Some((cached, prompt)) = usage
            .cached_tokens
            .zip(usage.prompt_tokens)
            .filter(|_| self.doubts(booking))
        else {
            return;
        };
        // In the tokens of the estimate, and past what rounding can explain.
        let cached = u64::from(cached) * u64::from(request.tokens) / u64::from(prompt.max(1));
        let mut missed = cached.saturating_add(cached / 16 + u64::from(RAGGED_TOKENS));
        for reuse in &booking.reused {
            if missed < reuse.tokens.into() {
                return self
                    .ledger
                    .evicted(store, booking.replica().slot, reuse.stamp - missed);
            }
            missed -= u64::from(reuse.tokens);
        }
    }

    pub(super) fn record(
        &self,
        store: &dyn Store,
        request: &Request,
        path: Path,
        slot: Slot,
        stamp: Stamp,
    ) {
        if self.is_indexed(request, slot) {
            // A replica that has left holds nothing.
            let watermark = |slot| {
                let offloaded = self
                    .reported(slot)
                    .into_iter()
                    .flat_map(|reported| [reported.host, reported.disk]);
                let lowest = offloaded.flatten().fold(self.watermark(slot), Stamp::min);
                self.fleet.member(slot).map_or(Stamp::MAX, |_| lowest)
            };
            self.index
                .record(store, request, path, (slot, stamp), watermark);
        }
    }

    /// An engine rejects a prompt that is larger than its cache, so that one evicts nothing. Nor does
    /// a reservation, until it is spent. SGLang's decode engines keep no prefixes.
    pub(super) fn is_indexed(&self, request: &Request, slot: Slot) -> bool {
        self.uses_prefixes
            && request.purpose != Purpose::Reserve
            && (1..=self.cache_tokens(slot)).contains(&request.tokens.into())
            && self.fleet.member(slot).is_some_and(|member| {
                // An engine that picks the rank itself does not say which has the prompt.
                (!member.bootstraps || member.prefills)
                    && (member.ranks <= 1 || !request.api.ignores_rank())
            })
    }

    fn cache_tokens(&self, slot: Slot) -> u64 {
        self.fleet
            .member(slot)
            .map_or(0, |member| member.cache_tokens)
    }
}
