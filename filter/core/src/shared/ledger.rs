//! The ledger: the load that every worker has booked on every replica.
//!
//! The ledger lives in shared data, in pages of a few replicas, so that a decision reads only the
//! replicas that it compares. Each worker writes its own [share](super::shares) of the load.
//!
//! Another version of the module may have written what is read here, so no figure may cause a
//! panic: counts saturate, and any float may be NaN.

mod health;
mod load;
mod page;
mod peak;
mod prefill;
mod row;
mod speed;

use std::time::Duration;

use hashbrown::HashMap;

use self::health::HangTimeout;
pub(crate) use self::health::PREFILL_SLACK;
use self::load::Load;
use self::page::{Page, ROWS, page_of};
use self::peak::Peak;
pub(crate) use self::prefill::DECODE_TOKEN_COST;
use self::prefill::Place;
use self::row::Row;
use self::speed::PoolRate;
use super::eviction::{Reuse, Stamp};
use super::leases::LeaseTable;
use crate::model::messages::{Member, PageLoad, ReplicaLoad, ReplySample};
use crate::model::{
    Backoff, Candidate, Delivery, End, Fleet, Leg, Purpose, ReplicaId, Request, Slot, Time,
    WorkerId,
};
use crate::shared::store::Store;

/// A grant that is later than this shows a stall or a step of the clock, and not how the next will be.
const MAX_GRANT_SECONDS: f64 = 2.0;

/// One request's load on one replica. [`Ledger::settle`] consumes it, so it ends only once.
#[derive(Debug)]
#[must_use]
pub(crate) struct Booking {
    /// The decision that was booked.
    pub leg: Leg,
    load: Load,
    /// The request's place in the prefill queue. `None` once its prefill is known to be over.
    place: Option<Place>,
    /// Whether this replica prefills the request, so that the first token measures its speed.
    prefills: bool,
    /// The stamp of the prompt's first token.
    pub stamp: Stamp,
    /// The parts of the prompt that the replica was estimated to have cached.
    pub reused: Vec<Reuse>,
    /// Whether the shim was told of it as a turn of a conversation.
    pub is_turn: bool,
    start: Start,
}

/// How a booking began, for a [sample](Ledger::sample) of its reply.
#[derive(Debug)]
struct Start {
    /// The end of its prompt in the prefill queue.
    position: f64,
    /// Its cached tokens that were in the older half of the cache.
    old_tokens: u32,
    /// The replica's load, with this booking.
    requests: u64,
    pinned_tokens: u64,
    /// When its first token came or, until one is seen, when that is expected.
    first_token_at: Time,
}

impl Booking {
    pub fn replica(&self) -> ReplicaId {
        self.leg.replica
    }

    pub fn is_prefilling(&self) -> bool {
        self.place.is_some()
    }
}

/// The arguments of [`Ledger::book`].
pub(crate) struct BookingRequest<'a> {
    pub leg: &'a Leg,
    pub request: &'a Request,
    pub max_ongoing_requests: Option<u32>,
    pub touch: Option<CacheAccess<'a>>,
    /// Book even if another worker has picked the same replica since the decision.
    pub insist: bool,
    /// False if another replica prefills the request.
    pub prefills: bool,
}

impl BookingRequest<'_> {
    fn load(&self) -> Load {
        let (leg, purpose) = (self.leg, self.request.purpose);
        let count_if = |counts: bool, tokens: u32| if counts { tokens.into() } else { 0 };
        let pulled = leg.pull.map_or(0, |pull| pull.tokens);
        let assumed = leg.cached_tokens.saturating_add(pulled);
        Load {
            requests: count_if(purpose != Purpose::Query, 1),
            // No output is due for a reservation yet.
            active_tokens: count_if(purpose != Purpose::Reserve, leg.uncached_tokens),
            awaited_tokens: count_if(
                self.request.delivery != Delivery::Whole,
                leg.uncached_tokens,
            ),
            assumed_tokens: count_if(self.prefills && purpose == Purpose::Work, assumed),
            pinned_tokens: leg.pinned_tokens.into(),
        }
    }
}

/// Tokens that are written to a replica's cache, or used again there.
#[derive(Clone, Copy)]
pub(crate) struct CacheAccess<'a> {
    pub tokens: u32,
    pub reused: &'a [Reuse],
    pub cache_tokens: u64,
    /// The lowest stamp that the tokens may get.
    pub not_before: Stamp,
}

impl CacheAccess<'_> {
    fn apply(self, row: &mut Row) -> Stamp {
        row.cache.skip_to(self.not_before);
        row.cache
            .access(self.tokens, self.reused, self.cache_tokens)
    }
}

/// The replica's load changed after the decision, perhaps to its limit. The caller must decide
/// again.
#[derive(Debug)]
pub(crate) struct StaleDecision;

/// One worker's handle on a pool's ledger.
#[derive(Debug)]
pub(crate) struct Ledger {
    pool: String,
    worker: WorkerId,
    /// This worker's shares. The stored copies are restored from these.
    mine: HashMap<ReplicaId, Load>,
    pages: Vec<Page>,
    pool_rate: PoolRate,
    /// The seconds that a grant takes to reach this worker.
    grant_delay: Peak,
    hang_timeout: HangTimeout,
    /// Whether other proxies' requests also join the replicas' prefill queues.
    has_peers: bool,
}

impl Ledger {
    pub fn new(pool: &str, worker: WorkerId, hang_timeout: Duration, has_peers: bool) -> Self {
        Self {
            has_peers,
            hang_timeout: HangTimeout(hang_timeout),
            pool: pool.to_owned(),
            worker,
            mine: HashMap::new(),
            pages: Vec::new(),
            pool_rate: PoolRate::default(),
            grant_delay: Peak::default(),
        }
    }

    pub fn set_hang_timeout(&mut self, hang_timeout: Duration) {
        self.hang_timeout = HangTimeout(hang_timeout);
    }

    /// Records that a grant which was `due` has come.
    pub fn granted(&mut self, due: Time, now: Time) {
        let seconds = now.seconds_since(due).min(MAX_GRANT_SECONDS);
        self.grant_delay.add(seconds, now);
    }

    /// The seconds that a ticket and its grant take together.
    pub fn round_trip(&self, now: Time) -> f64 {
        2.0 * self.grant_delay.at(now)
    }

    /// Reads the pages of `slots` again. Slots of one page must be adjacent.
    pub fn refresh(&mut self, store: &dyn Store, slots: &[Slot]) {
        for same_page in slots.chunk_by(|a, b| page_of(*a) == page_of(*b)) {
            if let Some(slot) = same_page.first() {
                self.page(*slot).read(store);
            }
        }
    }

    /// `member`'s figures as last read, with none of the prompt cached.
    pub fn candidate(&self, member: &Member, now: Time) -> Candidate {
        let id = member.id();
        let page = self.pages.get(page_of(id.slot));
        let blank = Row::default();
        let row = page
            .map(|page| page.row(id.slot))
            .filter(|row| row.generation == id.generation)
            .unwrap_or(&blank);
        let total = page.map(|page| page.total(id)).unwrap_or_default();
        let prefill_rate = row.prefill.rate(self.pool_rate, now);
        Candidate {
            backlog_tokens: row.prefill.backlog(prefill_rate, total.awaited_tokens, now),
            headroom_tokens: row
                .prefill
                .headroom(prefill_rate, total, self.round_trip(now), now)
                .0,
            active_prefill_tokens: total.active_tokens,
            prefill_rate,
            delay_seconds: row.prefill.delay(prefill_rate),
            pinned_tokens: total.pinned_tokens,
            last_booked: row.last_booked,
            backoff_until: row.backoff_until,
            indexed_tokens: row.cache.tokens(),
            is_ailing: row.health.is_unhealthy(now),
            ..Candidate::of(member, total.requests)
        }
    }

    /// The prefill speed of the pool's typical replica, in tokens a second.
    pub fn pool_rate(&self) -> f64 {
        self.pool_rate.tokens_per_second()
    }

    /// The stamp at or below which `slot`'s replica has evicted, as last read.
    pub fn watermark(&self, slot: Slot) -> Stamp {
        self.row(slot).map_or(0, |row| row.cache.watermark())
    }

    /// The same for a faster tier of its cache, which holds only `capacity` tokens.
    pub fn watermark_within(&self, slot: Slot, capacity: u64) -> Stamp {
        self.row(slot)
            .map_or(0, |row| row.cache.watermark_within(capacity))
    }

    /// The latest stamp on `slot`'s replica, as last read.
    pub fn clock(&self, slot: Slot) -> Stamp {
        self.row(slot).map_or(0, |row| row.cache.clock())
    }

    pub fn book(
        &mut self,
        store: &dyn Store,
        booking: &BookingRequest<'_>,
        now: Time,
    ) -> Result<Booking, StaleDecision> {
        let (leg, request) = (booking.leg, booking.request);
        let (replica, worker, pool_rate, hang_timeout) =
            (leg.replica, self.worker, self.pool_rate, self.hang_timeout);
        let load = booking.load();
        let share = self.share(replica).plus(load);
        let booked = self.page(replica.slot).try_update(store, |page| {
            let is_over = |limit: u32| {
                request.purpose.needs_room() && page.total(replica).requests >= limit.into()
            };
            let was_taken = page.row(replica.slot).last_booked != leg.last_booked;
            if booking.max_ongoing_requests.is_some_and(is_over) || (was_taken && !booking.insist) {
                return Err(StaleDecision);
            }
            page.set_share(worker, replica, share);
            let total = page.total(replica);
            let assumed = total.assumed_tokens as f64;
            let row = page.mark_booked(replica.slot, now);
            let place = row.prefill.join(leg.uncached_tokens, pool_rate, now);
            let place = place.after_transfer(leg.transfer_tokens);
            if request.purpose == Purpose::Work {
                let rate = row.prefill.rate(pool_rate, now);
                let prefill_seconds = (row.prefill.backlog(rate, 0, now) + assumed) / rate;
                let due = request
                    .tokens_before_output()
                    .filter(|_| booking.prefills)
                    .map(|tokens| hang_timeout.due(prefill_seconds, tokens, now));
                row.health.booked(due, now);
            }
            let old_tokens = booking
                .touch
                .map_or(0, |it| row.cache.old_tokens(it.reused));
            let stamp = booking.touch.map_or(0, |access| access.apply(row));
            let first_token = Duration::try_from_secs_f64(leg.first_token_seconds);
            Ok(Booking {
                start: Start {
                    position: place.position(),
                    old_tokens,
                    requests: total.requests,
                    pinned_tokens: total.pinned_tokens,
                    first_token_at: now + first_token.unwrap_or_default(),
                },
                leg: *leg,
                load,
                place: Some(place),
                prefills: booking.prefills,
                stamp,
                reused: Vec::new(),
                is_turn: false,
            })
        })?;
        self.keep_share(replica, share);
        Ok(booked)
    }

    /// Ends a booking's prefill.
    pub fn first_token(&mut self, store: &dyn Store, booking: &mut Booking, now: Time) {
        let Some(place) = booking.place.take() else {
            return;
        };
        let ended = Load {
            requests: 0,
            pinned_tokens: 0,
            ..booking.load
        };
        (booking.load, booking.start.first_token_at) = (booking.load.minus(ended), now);
        let (pool_rate, hang_timeout) = (self.pool_rate, self.hang_timeout);
        self.release(store, booking.replica(), ended, |row, left| {
            row.answered(left, hang_timeout, pool_rate, now);
            if booking.prefills {
                let assumed = left.plus(ended).assumed_tokens;
                row.prefill
                    .first_token(&place, left.awaited_tokens, assumed, pool_rate, now);
            }
        });
    }

    /// How long the reply of a `booking` that is about to end has decoded, and beside what other work.
    pub fn sample(&mut self, store: &dyn Store, booking: &Booking, now: Time) -> ReplySample {
        let (replica, start, pool_rate) = (booking.replica(), &booking.start, self.pool_rate);
        let page = self.page(replica.slot);
        page.read(store);
        let total = page.total(replica);
        let prefilled = page.row(replica.slot).prefill.done(pool_rate, now) - start.position;
        ReplySample {
            slot: replica.slot.into(),
            decode_micros: now.since(start.first_token_at).as_micros() as u64,
            prefilled_tokens: prefilled as u64,
            old_cached_tokens: start.old_tokens,
            requests_twice: total.requests.saturating_add(start.requests),
            pinned_tokens_twice: total.pinned_tokens.saturating_add(start.pinned_tokens),
            ..ReplySample::default()
        }
    }

    /// Ends a booking. Returns the stamp of the first token of `access`.
    pub fn settle(
        &mut self,
        store: &dyn Store,
        booking: Booking,
        end: End,
        access: Option<CacheAccess<'_>>,
        now: Time,
    ) -> Option<Stamp> {
        let (pool_rate, hang_timeout) = (self.pool_rate, self.hang_timeout);
        let has_peers = self.has_peers;
        // A query succeeds even on an engine that can do no work.
        let is_work = booking.load.requests > 0;
        self.release(store, booking.replica(), booking.load, |row, left| {
            if let Some(place) = &booking.place {
                match end {
                    End::Answered { output_tokens } if booking.prefills => {
                        let assumed = left.plus(booking.load).assumed_tokens;
                        row.prefill
                            .whole_reply(place, output_tokens, assumed, pool_rate, now)
                    }
                    _ => row.prefill.leave(place, pool_rate, now),
                }
                if is_work {
                    row.ended_before_output(end, left, hang_timeout, pool_rate, now);
                }
            } else if is_work {
                row.ended_after_output(end, now);
            }
            if left.requests == 0 && !has_peers {
                row.prefill.shorten_to(0, pool_rate, now);
            }
            access.map(|access| access.apply(row))
        })?
    }

    /// Records a prompt that another proxy sent. Returns the stamp of the first token of `access`.
    pub fn book_for_peer(
        &mut self,
        store: &dyn Store,
        slot: Slot,
        uncached_tokens: u32,
        access: Option<CacheAccess<'_>>,
        now: Time,
    ) -> Option<Stamp> {
        let pool_rate = self.pool_rate;
        self.page(slot).update(store, |page| {
            let row = page.mark_booked(slot, now);
            row.prefill.join(uncached_tokens, pool_rate, now);
            access.map(|access| access.apply(row))
        })
    }

    /// Records that the other proxies have at most `tokens` left to prefill on `replica`.
    pub fn cap_peer_backlog(
        &mut self,
        store: &dyn Store,
        replica: ReplicaId,
        tokens: u64,
        now: Time,
    ) {
        let pool_rate = self.pool_rate;
        self.page(replica.slot).update(store, |page| {
            let all = tokens.saturating_add(page.total(replica).active_tokens);
            page.row_mut(replica.slot)
                .prefill
                .shorten_to(all, pool_rate, now);
        });
    }

    /// Records that `slot`'s replica refused a request, so that all workers avoid it for a while.
    pub fn back_off(&mut self, store: &dyn Store, slot: Slot, backoff: Backoff, now: Time) {
        self.update_row(store, slot, |row| {
            // Requests that were sent before the last refusal was known do not extend the backoff.
            if row.backoff_until <= now {
                row.refusals = row.refusals.saturating_add(1);
                row.backoff_until = now + backoff.after(row.refusals.into());
            }
        });
    }

    /// Records a failure by `slot`'s replica, for a request whose booking ends in another way.
    pub fn failed(&mut self, store: &dyn Store, slot: Slot, now: Time) {
        self.update_row(store, slot, |row| row.health.failed(now));
    }

    /// Records a success of `slot`'s replica, for a request whose booking has already ended.
    pub fn succeeded(&mut self, store: &dyn Store, slot: Slot) {
        self.update_row(store, slot, |row| row.health.succeeded());
    }

    /// Records that `slot`'s replica answered with a 4xx.
    pub fn rejected(&mut self, store: &dyn Store, slot: Slot) {
        self.update_row(store, slot, |row| {
            row.health.rejections = row.health.rejections.saturating_add(1);
        });
    }

    /// How many consecutive requests `slot`'s replica has answered with a 4xx, as last read.
    pub fn rejections(&self, slot: Slot) -> u64 {
        self.row(slot).map_or(0, |row| row.health.rejections)
    }

    /// Records that `slot`'s replica has evicted the token with this stamp, as a reply showed.
    pub fn evicted(&mut self, store: &dyn Store, slot: Slot, stamp: Stamp) {
        self.update_row(store, slot, |row| row.cache.missed(stamp));
    }

    /// Brings the rows in line with a new membership.
    pub fn apply_membership(&mut self, store: &dyn Store, members: &[Member]) {
        for same_page in members.chunk_by(|a, b| page_of(a.id().slot) == page_of(b.id().slot)) {
            let Some(first) = same_page.first() else {
                continue;
            };
            self.page(first.id().slot).update(store, |page| {
                for member in same_page {
                    page.row_mut(member.id().slot).apply_member(member);
                }
            });
        }
    }

    /// Reads every page, removes the dead workers' shares and restores this worker's.
    pub fn audit(&mut self, store: &dyn Store, leases: &LeaseTable) {
        let worker = self.worker;
        for (number, page) in self.pages.iter_mut().enumerate() {
            page.read(store);
            let is_here = |(replica, _): &(&ReplicaId, &Load)| page_of(replica.slot) == number;
            let mine = || self.mine.iter().filter(is_here);
            let stored = page.workers().filter(|other| *other == worker).count();
            if stored != mine().count() || page.workers().any(|other| leases.is_dead(other)) {
                page.update(store, |page| {
                    page.remove_workers(|other| leases.is_dead(other));
                    mine().for_each(|(replica, share)| page.set_share(worker, *replica, *share));
                });
            }
        }
    }

    /// Recomputes the pool's typical prefill rate from the rows as last read.
    pub fn update_pool_rate(&mut self, fleet: &Fleet) {
        let rows = fleet.slots(None).iter().filter_map(|slot| self.row(*slot));
        self.pool_rate = PoolRate::of(rows.map(|row| row.prefill.speed));
    }

    pub fn has_changes(&self) -> bool {
        self.pages
            .iter()
            .any(|page| page.reported != Some(page.version()))
    }

    /// The pages that changed since the last call.
    pub fn take_changes(&mut self, now: Time) -> Vec<PageLoad> {
        let (mut changes, round_trip) = (Vec::new(), self.round_trip(now));
        for (number, page) in self.pages.iter_mut().enumerate() {
            let version = page.version();
            if page.reported.replace(version) != Some(version) {
                let slots = (number * ROWS..).take(ROWS);
                let loads = slots
                    .filter_map(|slot| report(page, slot as Slot, self.pool_rate, round_trip, now));
                changes.push(PageLoad {
                    page: number as u32,
                    version,
                    replicas: loads.collect(),
                });
            }
        }
        changes
    }

    /// Makes every page count as changed, for a shim that knows nothing yet.
    pub fn forget_reports(&mut self) {
        self.pages.iter_mut().for_each(|page| page.reported = None);
    }

    /// Subtracts `load` from this worker's share. Then calls `change` with the row and the
    /// remaining load, unless the slot has a new replica.
    fn release<T>(
        &mut self,
        store: &dyn Store,
        replica: ReplicaId,
        load: Load,
        change: impl Fn(&mut Row, Load) -> T,
    ) -> Option<T> {
        let (worker, share) = (self.worker, self.share(replica).minus(load));
        self.keep_share(replica, share);
        self.page(replica.slot).update(store, |page| {
            page.set_share(worker, replica, share);
            let left = page.total(replica);
            let row = page.row_mut(replica.slot);
            (row.generation == replica.generation).then(|| change(row, left))
        })
    }

    fn keep_share(&mut self, replica: ReplicaId, share: Load) {
        if share.requests == 0 {
            self.mine.remove(&replica);
        } else {
            self.mine.insert(replica, share);
        }
    }

    fn share(&self, replica: ReplicaId) -> Load {
        self.mine.get(&replica).copied().unwrap_or_default()
    }

    fn row(&self, slot: Slot) -> Option<&Row> {
        self.pages.get(page_of(slot)).map(|page| page.row(slot))
    }

    #[expect(clippy::indexing_slicing, reason = "the list is grown to fit")]
    fn page(&mut self, slot: Slot) -> &mut Page {
        while self.pages.len() <= page_of(slot) {
            self.pages.push(Page::new(&self.pool, self.pages.len()));
        }
        &mut self.pages[page_of(slot)]
    }

    fn update_row(&mut self, store: &dyn Store, slot: Slot, change: impl Fn(&mut Row)) {
        let page = self.page(slot);
        page.update(store, |page| change(page.row_mut(slot)));
    }
}

/// What the shim is told about `slot`, unless the slot has never had a replica.
fn report(
    page: &Page,
    slot: Slot,
    pool_rate: PoolRate,
    round_trip: f64,
    now: Time,
) -> Option<ReplicaLoad> {
    let row = Some(page.row(slot)).filter(|row| row.generation > 0)?;
    let generation = row.generation;
    let total = page.total(ReplicaId { slot, generation });
    let prefill_rate = row.prefill.rate(pool_rate, now);
    let (headroom_tokens, max_headroom_tokens) =
        row.prefill.headroom(prefill_rate, total, round_trip, now);
    let micros_until = |time: Time| time.since(now).as_nanos().div_ceil(1000) as u64;
    Some(ReplicaLoad {
        slot: slot.into(),
        generation,
        requests: total.requests,
        prefill_tokens: total.awaited_tokens,
        pinned_tokens: total.pinned_tokens,
        indexed_tokens: row.cache.tokens(),
        prefill_rate,
        is_rate_measured: row.prefill.speed.is_measured(),
        active_prefill_tokens: total.active_tokens,
        headroom_tokens,
        max_headroom_tokens,
        backoff_micros: micros_until(row.backoff_until),
        ejected_micros: micros_until(row.health.ejected_until),
        answer_due_micros: row.health.hung_from(now).map(micros_until),
    })
}
