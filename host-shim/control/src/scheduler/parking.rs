//! The requests that are parked until a cache has room, and how fast they are let in without it.
//!
//! Room comes by itself when conversations end or pause for long. If that is too slow for the
//! parked requests' deadlines, conversations take turns: a parked one is let in anyway, the engine
//! evicts the one that has been idle longest, and that one is parked when it returns. Each such
//! swap costs a prefill, so swaps come at the lowest steady rate that meets all deadlines. A request
//! that even the highest rate would not reach in time is refused at once, and keeps its place.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use warmpath_core::Time;
use warmpath_core::model::messages::{RoomRequest, Ticket};

use crate::conversations::Occupancy;

/// While any request is parked, swaps may take between these shares of the replicas' time. Up to
/// the lower one they cost no throughput, and shorten the longest waits.
const MIN_SWAP_SHARE: f64 = 0.15;
const MAX_SWAP_SHARE: f64 = 0.6;
/// A swap goes to a replica only if the running turns then pin at most this share of its cache.
/// Beyond that, it would evict turns that have been sent and wait in the engine.
const MAX_RUNNING_SHARE: f64 = 0.7;
/// A swap is forced when a request is due, and so many swaps have found no replica idle enough.
const FORCED_AFTER_SWAPS: f64 = 4.0;
/// A request is due after this share of its time-out. Then it goes ahead of others.
const DUE_SHARE: f64 = 0.9;
/// However distant the deadlines, swaps keep the wait to about this many refill times.
const MAX_WAIT_REFILLS: f64 = 4.5;
/// Claude Code gives up if it is asked to wait longer.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// For how long a refused request keeps its place, and how many do.
const PLACE_KEPT: Duration = Duration::from_secs(120);
const MAX_KEPT_PLACES: usize = 4096;

/// What a parked request needs of a cache.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub tokens: u32,
    swap: Swap,
}

/// Whether a request may evict conversations that are expected back.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Swap {
    No,
    /// Only those that are idle.
    IfIdle,
    /// Conversations that never pause must take turns too. The request waits in the engine, and the
    /// next turn that arrives there is parked.
    Forced,
}

impl Need {
    /// The room that the request finds in a cache of `cache_tokens`.
    pub fn room_in(self, held: Occupancy, cache_tokens: u64) -> i64 {
        let limit = MAX_RUNNING_SHARE * cache_tokens as f64;
        // A prompt that is most of a cache would otherwise never find a replica idle enough.
        let excess = u64::from(self.tokens).saturating_sub(cache_tokens / 4);
        let idle = limit - held.running_tokens as f64 + excess as f64;
        match self.swap {
            Swap::IfIdle => held.room_tokens.max(idle as i64),
            Swap::Forced if held.running_tokens <= cache_tokens => {
                (idle as i64).max(self.tokens.into())
            }
            Swap::Forced | Swap::No => held.room_tokens,
        }
    }
}

/// The parked requests, named by keys `K`.
#[derive(Debug)]
pub struct Parking<K> {
    /// By the first arrival of each request's prompt.
    line: BTreeMap<(Time, K), Parked>,
    /// The requests that left without room, by their prompts' hashes.
    kept_places: HashMap<u64, KeptPlace>,
    /// The tokens that may be let in without room.
    credit: f64,
    /// All credit that was earned since a request was last let in.
    earned: f64,
    /// The tokens of the first request that is due.
    first_due: Option<u32>,
    /// The most that `credit` grows by in a second.
    max_rate: f64,
    as_of: Time,
}

#[derive(Clone, Copy, Debug)]
struct Parked {
    prompt: u64,
    tenant: u64,
    tokens: u32,
    due: Time,
}

#[derive(Debug)]
struct KeptPlace {
    request: Parked,
    since: Time,
    left_at: Time,
}

impl<K: Copy + Ord> Parking<K> {
    pub fn new() -> Self {
        Self {
            line: BTreeMap::new(),
            kept_places: HashMap::new(),
            credit: 0.0,
            earned: 0.0,
            first_due: None,
            max_rate: f64::MAX,
            as_of: Time::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.line.len()
    }

    pub fn tokens(&self) -> u64 {
        let tokens = self.line.values().map(|parked| u64::from(parked.tokens));
        tokens.sum()
    }

    /// Parks a request, and returns the time from which it has waited. The error is a `Retry-After`.
    pub fn enter(
        &mut self,
        key: K,
        ticket: &Ticket,
        room: &RoomRequest,
        now: Time,
    ) -> Result<Time, Duration> {
        let (arrived, deadline) = (ticket.arrived(), Time::from_nanos(room.deadline_nanos));
        let kept = self.kept_places.remove(&room.prompt.hash);
        let since = kept.map_or(arrived, |kept| kept.since.min(arrived));
        let request = Parked {
            prompt: room.prompt.hash,
            tenant: ticket.tenant,
            tokens: room.tokens,
            due: since + Duration::from_micros(room.timeout_micros).mul_f64(DUE_SHARE),
        };

        let present = self.line.iter().map(|((since, _), it)| (*since, it));
        let absent = self.kept_places.values().map(|it| (it.since, &it.request));
        let seconds_for = |tokens: u64| tokens as f64 / self.max_rate;
        let time_left = deadline.seconds_since(now);
        let wait = seconds_for(tokens_ahead(&request, since, present.clone().chain(absent)));
        // Refused clients may never come back, so their places alone refuse nobody.
        if wait > time_left && seconds_for(tokens_ahead(&request, since, present)) > time_left / 2.0
        {
            self.keep_place(request, since, now);
            let excess = (wait - time_left).min(MAX_RETRY_AFTER.as_secs_f64());
            return Err(Duration::from_secs_f64(excess.ceil()));
        }
        self.line.insert((since, key), request);
        Ok(since)
    }

    /// A request has been sent or, if it `keeps_place`, has ended in another way.
    pub fn leave(&mut self, key: K, since: Time, keeps_place: bool) {
        if let Some(request) = self.line.remove(&(since, key)).filter(|_| keeps_place) {
            self.keep_place(request, since, self.as_of);
        }
    }

    pub fn is_due(&self, key: K, since: Time) -> bool {
        let request = self.line.get(&(since, key));
        request.is_some_and(|request| request.due <= self.as_of)
    }

    /// What a request of `tokens` needs of a cache now.
    pub fn need(&self, tokens: u32) -> Need {
        // Short prompts in another lane must not spend what a long one that is due is saving up.
        let price = f64::from(tokens.max(self.first_due.unwrap_or(0)));
        let swap = match self.first_due {
            _ if self.credit < price => Swap::No,
            Some(_) if self.earned >= FORCED_AFTER_SWAPS * price => Swap::Forced,
            _ => Swap::IfIdle,
        };
        Need { tokens, swap }
    }

    /// A request of `tokens` was let in, by a swap or not.
    pub fn charge(&mut self, tokens: u32) {
        self.credit = (self.credit - f64::from(tokens)).max(0.0);
        self.earned = 0.0;
    }

    /// Lets time pass, and returns the requests that have become due. `prefill_rate` is this
    /// proxy's share of the replicas' speed.
    pub fn update(&mut self, prefill_rate: f64, refill: Duration, now: Time) -> Vec<K> {
        let before = std::mem::replace(&mut self.as_of, now);
        self.kept_places
            .retain(|_, kept| now.since(kept.left_at) < PLACE_KEPT);
        self.max_rate = MAX_SWAP_SHARE * prefill_rate;
        let (mut tokens, mut largest, mut rate) = (0.0, 0.0_f64, 0.0_f64);
        for request in self.line.values() {
            tokens += f64::from(request.tokens);
            largest = largest.max(request.tokens.into());
            rate = rate.max(tokens / request.due.seconds_since(now));
        }
        rate = rate.max(tokens / (MAX_WAIT_REFILLS * refill.as_secs_f64()));
        let earned =
            rate.max(MIN_SWAP_SHARE * prefill_rate).min(self.max_rate) * now.seconds_since(before);
        // Credit that could not be spent must not add up to a burst.
        (self.credit, self.earned) = match self.line.is_empty() {
            true => (0.0, 0.0),
            false => (self.credit.min(largest) + earned, self.earned + earned),
        };
        let first_due = self.line.values().find(|request| request.due <= now);
        self.first_due = first_due.map(|request| request.tokens);

        let line = self.line.iter();
        let due = line.filter(|(_, request)| before < request.due && request.due <= now);
        due.map(|((_, key), _)| *key).collect()
    }

    fn keep_place(&mut self, request: Parked, since: Time, left_at: Time) {
        if self.kept_places.len() < MAX_KEPT_PLACES {
            let kept = KeptPlace {
                request,
                since,
                left_at,
            };
            self.kept_places.insert(request.prompt, kept);
        }
    }
}

/// The tokens that are let in before `request`, which has waited `since` some time. Tenants take
/// turns, so no other tenant gets more in first than the request's own does.
fn tokens_ahead<'a>(
    request: &Parked,
    since: Time,
    others: impl Iterator<Item = (Time, &'a Parked)>,
) -> u64 {
    let mut by_tenant = HashMap::<u64, u64>::new();
    for (_, other) in others.filter(|(other_since, _)| *other_since <= since) {
        *by_tenant.entry(other.tenant).or_default() += u64::from(other.tokens);
    }
    let own = by_tenant.get(&request.tenant).copied().unwrap_or(0);
    let share = own + u64::from(request.tokens);
    by_tenant.values().map(|tokens| share.min(*tokens)).sum()
}

#[cfg(test)]
mod tests {
    use warmpath_core::model::messages::Fingerprint;
    #[cfg(target_arch = "wasm32")]
    use wasm_bindgen_test::wasm_bindgen_test as test;

    use super::*;

    /// Swaps can let this in every 10 s at most.
    const TOKENS: u32 = 60_000;

    fn at(seconds: u64) -> Time {
        Time::after_origin(Duration::from_secs(seconds))
    }

    fn update(parking: &mut Parking<u64>, seconds: u64) -> Vec<u64> {
        parking.update(10_000.0, Duration::from_secs(100), at(seconds))
    }

    /// The request may wait for 100 s.
    fn enter(parking: &mut Parking<u64>, key: u64, tenant: u64, now: u64) -> Result<Time, u64> {
        let ticket = Ticket {
            tenant,
            arrived_nanos: at(now).as_nanos(),
            ..Ticket::default()
        };
        let room = RoomRequest {
            prompt: Fingerprint {
                hash: key,
                ..Fingerprint::default()
            },
            tokens: TOKENS,
            deadline_nanos: at(now + 100).as_nanos(),
            timeout_micros: 100_000_000,
        };
        update(parking, now);
        let entered = parking.enter(key, &ticket, &room, at(now));
        entered.map_err(|retry_after| retry_after.as_secs())
    }

    fn parked(count: u64) -> Parking<u64> {
        let mut parking = Parking::new();
        for key in 0..count {
            enter(&mut parking, key, 0, 0).unwrap();
        }
        parking
    }

    #[test]
    fn swaps_are_spread_out_and_meet_every_deadline() {
        let mut parking = parked(6);
        let mut swaps = Vec::new();
        for second in 1..=100 {
            update(&mut parking, second);
            if parking.need(TOKENS).swap != Swap::No {
                parking.charge(TOKENS);
                parking.leave(swaps.len() as u64, at(0), false);
                swaps.push(second);
            }
        }
        assert_eq!(swaps.len(), 6);
        let mut gaps = swaps.windows(2).map(|pair| pair[1] - pair[0]);
        assert!(gaps.all(|gap| gap >= 10), "{swaps:?}");
    }

    #[test]
    fn a_request_that_cannot_be_reached_in_time_is_refused_and_keeps_its_place() {
        let mut parking = parked(11);
        assert_eq!(enter(&mut parking, 11, 0, 0), Err(10));
        assert_eq!(enter(&mut parking, 12, 0, 1), Err(20));
        parking.leave(0, at(0), false);
        assert_eq!(enter(&mut parking, 13, 0, 10), Err(20));
        assert_eq!(enter(&mut parking, 11, 0, 10), Ok(at(0)));
    }

    #[test]
    fn one_tenants_flood_refuses_no_other_tenant() {
        let mut parking = parked(11);
        assert!(enter(&mut parking, 11, 0, 0).is_err());
        assert!(enter(&mut parking, 12, 1, 0).is_ok());
    }

    #[test]
    fn clients_that_never_retry_do_not_keep_an_empty_line_shut() {
        let mut parking = parked(11);
        (0..11).for_each(|key| parking.leave(key, at(0), true));
        assert_eq!(enter(&mut parking, 11, 0, 1), Ok(at(1)));
    }

    #[test]
    fn conversations_that_never_pause_make_way_for_a_request_that_is_due() {
        let all_running = Occupancy {
            count: 10,
            tokens: 990_000,
            running_tokens: 990_000,
            room_tokens: 10_000,
        };
        let mut parking = parked(1);
        let let_in = (1..200).find(|second| {
            update(&mut parking, *second);
            parking.need(TOKENS).room_in(all_running, 1_000_000) >= TOKENS.into()
        });
        assert!(matches!(let_in, Some(90..100)), "{let_in:?}");
    }

    #[test]
    fn a_request_becomes_due_once_shortly_before_its_deadline() {
        let mut parking = parked(1);
        let due = [89, 91, 92].map(|second| update(&mut parking, second));
        assert_eq!(due, [vec![], vec![0], vec![]]);
        assert!(parking.is_due(0, at(0)));
    }
}
