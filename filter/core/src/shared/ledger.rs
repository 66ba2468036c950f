//! The load table: what every worker has booked on every replica.
//!
//! Shared data is the authority. It is cut into pages, so that a decision reads only the replicas
//! that it weighs. Each owner writes its own share as an absolute figure. That makes every write
//! safe to repeat, lets any worker reap a dead owner, and lets one that was reaped in error put
//! its share back.
//!
//! Another module may have written what is read here, so no figure may cause a panic: counts
//! saturate, and any float may be NaN.

mod health;
mod page;
mod prefill;

use std::time::Duration;

use hashbrown::HashMap;

use self::health::Patience;
use self::page::{Page, ROWS, Row, Tally, page_of};
use self::prefill::{Place, PoolRate};
use super::eviction::{Reuse, Stamp};
use super::leases::LeaseTable;
use crate::model::messages::{Member, PageLoad, ReplicaLoad};
use crate::model::{
    Backoff, Candidate, Delivery, End, Fleet, Leg, Purpose, ReplicaId, Request, Slot, Time,
    WorkerId,
};
use crate::shared::store::{self, Store};

/// One request's hold on one replica. [`Ledger::settle`] consumes it, so it ends only once.
#[derive(Debug)]
#[must_use]
pub(crate) struct Booking {
    /// As it was decided.
    pub leg: Leg,
    tally: Tally,
    /// `None` once its prefill is known to be over.
    place: Option<Place>,
    /// Whether the time to its first token is its own replica's doing.
    prefills: bool,
    /// The stamp of the prompt's head.
    pub stamp: Stamp,
    /// The prompt's start, as the replica was believed to hold it.
    pub reused: Vec<Reuse>,
}

impl Booking {
    pub fn replica(&self) -> ReplicaId {
        self.leg.replica
    }

    pub fn is_prefilling(&self) -> bool {
        self.place.is_some()
    }
}

/// What a booking asks of the ledger.
pub(crate) struct BookingRequest<'a> {
    pub leg: &'a Leg,
    pub request: &'a Request,
    pub max_ongoing_requests: Option<u32>,
    pub touch: Option<CacheAccess<'a>>,
    /// Book even if another worker has chosen the same replica since the decision.
    pub insist: bool,
    /// False if another replica prefills for it.
    pub prefills: bool,
}

/// Tokens that pass through a replica's cache.
#[derive(Clone, Copy)]
pub(crate) struct CacheAccess<'a> {
    pub tokens: u32,
    pub reused: &'a [Reuse],
    pub cache_tokens: u64,
    /// The least that their stamp may be.
    pub not_before: Stamp,
}

impl CacheAccess<'_> {
    fn apply(self, row: &mut Row) -> Stamp {
        row.residency.skip_to(self.not_before);
        row.residency
            .touch(self.tokens, self.reused, self.cache_tokens)
    }
}

/// The replica's load changed under the decision, perhaps to its limit. Decide again.
#[derive(Debug)]
pub(crate) struct StaleDecision;

/// One worker's handle on a pool's load table.
#[derive(Debug)]
pub(crate) struct Ledger {
    pool: String,
    owner: WorkerId,
    /// The truth about this owner's shares.
    mine: HashMap<ReplicaId, Tally>,
    copies: Vec<PageCopy>,
    pool_rate: PoolRate,
    patience: Patience,
    /// Whether other proxies' requests join the replicas' lines too.
    has_peers: bool,
}

/// A page as this worker last saw it.
#[derive(Debug)]
struct PageCopy {
    key: String,
    page: Page,
    /// The store's version of `page`, until a write makes it unknown.
    read_at: Option<Option<u32>>,
    reported: Option<u64>,
}

impl PageCopy {
    fn read(&mut self, store: &dyn Store) -> Option<u32> {
        let entry = store.get(&self.key);
        self.page.load(&entry.bytes);
        self.read_at = Some(entry.version);
        entry.version
    }

    /// Applies `change` under compare-and-swap. Nothing is written if it fails.
    fn try_update<T, E>(
        &mut self,
        store: &dyn Store,
        mut change: impl FnMut(&mut Page) -> Result<T, E>,
    ) -> Result<T, E> {
        loop {
            let seen = self.read_at.unwrap_or_else(|| self.read(store));
            self.read_at = None;
            let result = change(&mut self.page)?;
            if store.swap(&self.key, &self.page.save(), seen).is_ok() {
                return Ok(result);
            }
        }
    }

    fn update<T>(&mut self, store: &dyn Store, mut change: impl FnMut(&mut Page) -> T) -> T {
        let Ok(result) = self.try_update(store, |page| {
            Ok::<_, std::convert::Infallible>(change(page))
        });
        result
    }
}

impl Ledger {
    pub fn new(pool: &str, owner: WorkerId, hang_timeout: Duration, has_peers: bool) -> Self {
        Self {
            has_peers,
            patience: Patience(hang_timeout),
            pool: pool.to_owned(),
            owner,
            mine: HashMap::new(),
            copies: Vec::new(),
            pool_rate: PoolRate::default(),
        }
    }

    pub fn set_hang_timeout(&mut self, hang_timeout: Duration) {
        self.patience = Patience(hang_timeout);
    }

    /// Reads the pages of `slots` anew. Slots of one page must be adjacent.
    pub fn refresh(&mut self, store: &dyn Store, slots: &[Slot]) {
        for same_page in slots.chunk_by(|a, b| page_of(*a) == page_of(*b)) {
            if let Some(slot) = same_page.first() {
                self.copy(*slot).read(store);
            }
        }
    }

    /// `member` as last read, holding none of the prompt.
    pub fn candidate(&self, member: &Member, now: Time) -> Candidate {
        let id = member.id();
        let page = self.copies.get(page_of(id.slot)).map(|copy| &copy.page);
        let blank = Row::default();
        let row = page
            .map(|page| page.row(id.slot))
            .filter(|row| row.generation == id.generation)
            .unwrap_or(&blank);
        let total = page.map(|page| page.total(id)).unwrap_or_default();
        let prefill_rate = row.pace.rate(self.pool_rate, now);
        Candidate {
            backlog_tokens: row.pace.backlog(prefill_rate, total.awaited_tokens, now),
            headroom_tokens: row.pace.headroom(prefill_rate, total, now).0,
            active_prefill_tokens: total.active_tokens,
            prefill_rate,
            delay_seconds: row.pace.delay(prefill_rate),
            pinned_tokens: total.pinned_tokens,
            last_booked: row.last_booked,
            backoff_until: row.backoff_until,
            indexed_tokens: row.residency.tokens(),
            is_ailing: row.health.is_ailing(now),
            ..Candidate::of(member, total.requests)
        }
    }

    /// The speed of the pool's typical replica, in tokens a second.
    pub fn pool_rate(&self) -> f64 {
        self.pool_rate.tokens_per_second()
    }

    /// The stamp at or below which `slot`'s replica has evicted, as last read.
    pub fn watermark(&self, slot: Slot) -> Stamp {
        self.row(slot).map_or(0, |row| row.residency.watermark())
    }

    /// The latest stamp on `slot`'s replica, as last read.
    pub fn clock(&self, slot: Slot) -> Stamp {
        self.row(slot).map_or(0, |row| row.residency.clock())
    }

    pub fn book(
        &mut self,
        store: &dyn Store,
        order: &BookingRequest<'_>,
        now: Time,
    ) -> Result<Booking, StaleDecision> {
        let BookingRequest {
            leg,
            request,
            touch,
            ..
        } = *order;
        let (replica, owner, pool_rate, patience) =
            (leg.replica, self.owner, self.pool_rate, self.patience);
        let tally = Tally {
            requests: (request.purpose != Purpose::Query).into(),
            // A reservation owes no output yet.
            active_tokens: if request.purpose == Purpose::Reserve {
                0
            } else {
                leg.uncached_tokens.into()
            },
            awaited_tokens: if request.delivery != Delivery::Whole {
                leg.uncached_tokens.into()
            } else {
                0
            },
            assumed_tokens: if order.prefills && request.purpose == Purpose::Work {
                leg.cached_tokens.into()
            } else {
                0
            },
            pinned_tokens: leg.pinned_tokens.into(),
        };
        let share = self.share(replica).plus(tally);
        let booking = self.copy(replica.slot).try_update(store, |page| {
            let is_over = |limit: u32| {
                request.purpose.needs_room() && page.total(replica).requests >= limit.into()
            };
            let was_taken = page.row(replica.slot).last_booked != leg.last_booked;
            if order.max_ongoing_requests.is_some_and(is_over) || (was_taken && !order.insist) {
                return Err(StaleDecision);
            }
            page.set_share(owner, replica, share);
            let assumed = page.total(replica).assumed_tokens as f64;
            let row = page.take_turn(replica.slot, now);
            let place = row.pace.join(leg.uncached_tokens, pool_rate, now);
            if request.purpose == Purpose::Work {
                let rate = row.pace.rate(pool_rate, now);
                let prefill_seconds = (row.pace.backlog(rate, 0, now) + assumed) / rate;
                let due = request
                    .tokens_before_output()
                    .filter(|_| order.prefills)
                    .map(|tokens| patience.due(prefill_seconds, tokens, now));
                row.health.booked(due, now);
            }
            let stamp = touch.map_or(0, |touch| touch.apply(row));
            Ok(Booking {
                leg: *leg,
                tally,
                place: Some(place),
                prefills: order.prefills,
                stamp,
                reused: Vec::new(),
            })
        })?;
        self.keep_share(replica, share);
        Ok(booking)
    }

    /// Ends a booking's prefill.
    pub fn first_token(&mut self, store: &dyn Store, booking: &mut Booking, now: Time) {
        let Some(place) = booking.place.take() else {
            return;
        };
        let prefill = Tally {
            requests: 0,
            pinned_tokens: 0,
            ..booking.tally
        };
        booking.tally = booking.tally.minus(prefill);
        let (pool_rate, patience) = (self.pool_rate, self.patience);
        self.release(store, booking.replica(), prefill, |row, left| {
            row.answered(left, patience, pool_rate, now);
            if booking.prefills {
                let assumed = left.plus(prefill).assumed_tokens;
                row.pace
                    .first_token(&place, left.awaited_tokens, assumed, pool_rate, now);
            }
        });
    }

    /// Ends a booking, and returns the stamp of the head of `touch`.
    pub fn settle(
        &mut self,
        store: &dyn Store,
        booking: Booking,
        end: End,
        touch: Option<CacheAccess<'_>>,
        now: Time,
    ) -> Option<Stamp> {
        let (pool_rate, patience) = (self.pool_rate, self.patience);
        let has_peers = self.has_peers;
        // A query succeeds even on an engine that can do no work.
        let is_work = booking.tally.requests > 0;
        self.release(store, booking.replica(), booking.tally, |row, left| {
            if let Some(place) = &booking.place {
                match end {
                    End::Answered { output_tokens } if booking.prefills => {
                        let assumed = left.plus(booking.tally).assumed_tokens;
                        row.pace
                            .whole_reply(place, output_tokens, assumed, pool_rate, now)
                    }
                    _ => row.pace.leave(place, pool_rate, now),
                }
                if is_work {
                    row.judge(end, left, patience, pool_rate, now);
                }
            } else if is_work {
                row.judge_stream(end, now);
            }
            if left.requests == 0 && !has_peers {
                row.pace.shorten_to(0, pool_rate, now);
            }
            touch.map(|touch| touch.apply(row))
        })?
    }

    /// Another proxy has sent `slot`'s replica a prompt. Returns the stamp of the head of `touch`.
    pub fn book_for_peer(
        &mut self,
        store: &dyn Store,
        slot: Slot,
        uncached_tokens: u32,
        touch: Option<CacheAccess<'_>>,
        now: Time,
    ) -> Option<Stamp> {
        let pool_rate = self.pool_rate;
        self.copy(slot).update(store, |page| {
            let row = page.take_turn(slot, now);
            row.pace.join(uncached_tokens, pool_rate, now);
            touch.map(|touch| touch.apply(row))
        })
    }

    /// The other proxies' requests on `replica` that have shown no output hold so many tokens.
    pub fn cap_peer_backlog(
        &mut self,
        store: &dyn Store,
        replica: ReplicaId,
        tokens: u64,
        now: Time,
    ) {
        let pool_rate = self.pool_rate;
        self.copy(replica.slot).update(store, |page| {
            let all = tokens.saturating_add(page.total(replica).active_tokens);
            page.row_mut(replica.slot)
                .pace
                .shorten_to(all, pool_rate, now);
        });
    }

    /// `slot`'s replica refused a request, so every worker leaves it alone for a while.
    pub fn back_off(&mut self, store: &dyn Store, slot: Slot, backoff: Backoff, now: Time) {
        self.copy(slot).update(store, |page| {
            let row = page.row_mut(slot);
            // Requests that were sent before the last refusal was known say nothing new.
            if row.backoff_until <= now {
                row.refusals = row.refusals.saturating_add(1);
                row.backoff_until = now + backoff.after(row.refusals.into());
            }
        });
    }

    /// `slot`'s replica failed a request whose booking ends in another way.
    pub fn failed(&mut self, store: &dyn Store, slot: Slot, now: Time) {
        self.copy(slot)
            .update(store, |page| page.row_mut(slot).health.failed(now));
    }

    /// `slot`'s replica answered with a 4xx.
    pub fn rejected(&mut self, store: &dyn Store, slot: Slot) {
        self.copy(slot).update(store, |page| {
            let health = &mut page.row_mut(slot).health;
            health.rejections = health.rejections.saturating_add(1);
        });
    }

    /// How many requests in a row `slot`'s replica has answered so, as last read.
    pub fn rejections(&self, slot: Slot) -> u64 {
        self.row(slot).map_or(0, |row| row.health.rejections)
    }

    /// A reply shows that `slot`'s replica has evicted the token with this stamp.
    pub fn evicted(&mut self, store: &dyn Store, slot: Slot, stamp: Stamp) {
        self.copy(slot)
            .update(store, |page| page.row_mut(slot).residency.missed(stamp));
    }

    /// Brings the rows in line with a new membership.
    pub fn apply_membership(&mut self, store: &dyn Store, members: &[Member]) {
        for same_page in members.chunk_by(|a, b| page_of(a.id().slot) == page_of(b.id().slot)) {
            let Some(first) = same_page.first() else {
                continue;
            };
            self.copy(first.id().slot).update(store, |page| {
                for member in same_page {
                    page.row_mut(member.id().slot).follow(member);
                }
            });
        }
    }

    /// Reads every page, reaps the dead owners' shares and restores any of this owner's.
    pub fn audit(&mut self, store: &dyn Store, roster: &LeaseTable) {
        let owner = self.owner;
        for (number, copy) in self.copies.iter_mut().enumerate() {
            copy.read(store);
            let mine = || {
                self.mine
                    .iter()
                    .filter(|(replica, _)| page_of(replica.slot) == number)
            };
            let is_whole =
                copy.page.owners().filter(|other| *other == owner).count() == mine().count();
            if !is_whole || copy.page.owners().any(|other| roster.is_dead(other)) {
                copy.update(store, |page| {
                    page.evict_owners(|other| roster.is_dead(other));
                    mine().for_each(|(replica, share)| page.set_share(owner, *replica, *share));
                });
            }
        }
    }

    /// Takes the pool's typical speed from the rows as last read.
    pub fn update_pool_rate(&mut self, fleet: &Fleet) {
        let slots = fleet.slots(None);
        self.pool_rate = PoolRate::of(
            slots
                .iter()
                .filter_map(|slot| self.row(*slot))
                .map(|row| &row.pace),
        );
    }

    pub fn has_changes(&self) -> bool {
        self.copies
            .iter()
            .any(|copy| copy.reported != Some(copy.page.version()))
    }

    /// The pages that changed since this was last called.
    pub fn take_changes(&mut self, now: Time) -> Vec<PageLoad> {
        let micros_until = |time: Time| time.since(now).as_nanos().div_ceil(1000) as u64;
        let mut changes = Vec::new();
        for (number, PageCopy { page, reported, .. }) in self.copies.iter_mut().enumerate() {
            if reported.replace(page.version()) == Some(page.version()) {
                continue;
            }
            let used = page
                .rows()
                .iter()
                .zip(number * ROWS..)
                .filter(|(row, _)| row.generation > 0);
            let replicas = used.map(|(row, slot)| {
                let total = page.total(ReplicaId {
                    slot: slot as Slot,
                    generation: row.generation,
                });
                let prefill_rate = row.pace.rate(self.pool_rate, now);
                let (headroom_tokens, max_headroom_tokens) =
                    row.pace.headroom(prefill_rate, total, now);
                ReplicaLoad {
                    slot: slot as u32,
                    generation: row.generation,
                    requests: total.requests,
                    prefill_tokens: total.awaited_tokens,
                    pinned_tokens: total.pinned_tokens,
                    indexed_tokens: row.residency.tokens(),
                    prefill_rate,
                    active_prefill_tokens: total.active_tokens,
                    headroom_tokens,
                    max_headroom_tokens,
                    backoff_micros: micros_until(row.backoff_until),
                    ejected_micros: micros_until(row.health.ejected_until),
                    answer_due_micros: row.health.hung_from(now).map(micros_until),
                }
            });
            changes.push(PageLoad {
                page: number as u32,
                version: page.version(),
                replicas: replicas.collect(),
            });
        }
        changes
    }

    /// Makes every page count as changed, for a shim that knows nothing yet.
    pub fn forget_reports(&mut self) {
        self.copies.iter_mut().for_each(|copy| copy.reported = None);
    }

    /// Takes `tally` off this owner's share. `change` sees the row and the load that is left,
    /// unless the slot has a new occupant.
    fn release<T>(
        &mut self,
        store: &dyn Store,
        replica: ReplicaId,
        tally: Tally,
        change: impl Fn(&mut Row, Tally) -> T,
    ) -> Option<T> {
        let (owner, share) = (self.owner, self.share(replica).minus(tally));
        self.keep_share(replica, share);
        self.copy(replica.slot).update(store, |page| {
            page.set_share(owner, replica, share);
            let left = page.total(replica);
            let row = page.row_mut(replica.slot);
            (row.generation == replica.generation).then(|| change(row, left))
        })
    }

    fn keep_share(&mut self, replica: ReplicaId, share: Tally) {
        if share.requests == 0 {
            self.mine.remove(&replica);
        } else {
            self.mine.insert(replica, share);
        }
    }

    fn share(&self, replica: ReplicaId) -> Tally {
        self.mine.get(&replica).copied().unwrap_or_default()
    }

    fn row(&self, slot: Slot) -> Option<&Row> {
        self.copies
            .get(page_of(slot))
            .map(|copy| copy.page.row(slot))
    }

    #[expect(
        clippy::indexing_slicing,
        reason = "the list is grown to hold the index"
    )]
    fn copy(&mut self, slot: Slot) -> &mut PageCopy {
        while self.copies.len() <= page_of(slot) {
            let key = store::key(&self.pool, format_args!("load/{}", self.copies.len()));
            self.copies.push(PageCopy {
                key,
                page: Page::default(),
                read_at: None,
                reported: None,
            });
        }
        &mut self.copies[page_of(slot)]
    }
}
