//! The scheduler's picture of the replicas: the ledger as last reported, run forward in time, plus
//! the grants that no filter has confirmed yet.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::model::messages::{LoadReport, ReplicaLoad, Ticket};
use warmpath_core::model::{ClassId, Fleet, Slot};
use warmpath_core::placement::eligibility::{Threshold, find_opening, is_capped};
use warmpath_core::policy::Candidate;

use super::parking::Need;
use crate::conversations::Conversations;
use crate::spare_capacity::Room;

/// Windows can cause long waits themselves: delays on the way to an engine leave it idle, and then
/// look like a slow engine. So the windows widen once the typical wait exceeds this many seconds.
const TOLERATED_WAIT: f64 = 0.3;
/// Each window widens by this share of the excess, up to so many seconds of prefill.
const SLACK_SHARE: f64 = 0.5;
const MAX_SLACK: f64 = 1.0;
/// The weight of the latest wait in the typical one.
const WAIT_WEIGHT: f64 = 0.05;
/// Batch work starts on a shared replica only below this share of its cache and of its request limit.
const SHARED_FILL: f64 = 0.8;

#[derive(Debug)]
pub struct Capacity {
    pub config: Arc<PoolConfig>,
    pub fleet: Fleet,
    pub conversations: Conversations,
    /// The time between this proxy's turns, if it has peers. Each window must last that long too.
    pub round: Duration,
    replicas: HashMap<Slot, Replica>,
    /// In seconds.
    typical_wait: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Replica {
    load: Option<ReplicaLoad>,
    as_of: Time,
    granted_requests: u64,
    granted_tokens: u64,
    /// Whole prompts, since a cached prefix occupies the cache too.
    granted_pins: u64,
}

impl Capacity {
    pub fn new(config: Arc<PoolConfig>) -> Self {
        Self {
            config,
            fleet: Fleet::default(),
            conversations: Conversations::default(),
            round: Duration::ZERO,
            replicas: HashMap::new(),
            typical_wait: 0.0,
        }
    }

    pub fn observe(&mut self, load: ReplicaLoad, now: Time) {
        let replica = self.replicas.entry(load.slot as Slot).or_default();
        (replica.load, replica.as_of) = (Some(load), now);
    }

    pub fn grant(&mut self, slot: Slot, ticket: &Ticket, waited: Duration) {
        let waited = match self.config.admission.is_classless {
            // One long prompt that many have overtaken says nothing of the windows.
            true => waited
                .as_secs_f64()
                .min(TOLERATED_WAIT + MAX_SLACK / SLACK_SHARE),
            // Batch work waits long by design, and must not widen the windows ahead of other classes.
            false => 0.0,
        };
        // A parked request has waited for room in a cache, and batch work for spare capacity.
        if ticket.room.is_none() && !ticket.is_batch {
            self.typical_wait += WAIT_WEIGHT * (waited - self.typical_wait);
        }
        let replica = self.replicas.entry(slot).or_default();
        replica.granted_requests += 1;
        replica.granted_pins += u64::from(ticket.tokens);
        replica.granted_tokens += u64::from(ticket.uncached_tokens());
    }

    pub fn settle(&mut self, slot: Slot, ticket: &Ticket) {
        let replica = self.replicas.entry(slot).or_default();
        replica.granted_requests -= 1;
        replica.granted_pins -= u64::from(ticket.tokens);
        replica.granted_tokens -= u64::from(ticket.uncached_tokens());
    }

    /// The best replica of `slots` for a request of `class`, by the filters' own rules.
    pub fn opening(
        &self,
        slots: &[Slot],
        class: ClassId,
        need: Option<Need>,
        now: Time,
    ) -> Option<Slot> {
        let candidates = slots.iter().filter_map(|slot| {
            let mut candidate = self.candidate(*slot, now)?;
            candidate.room_tokens = need.and_then(|need| self.room(&candidate, need));
            candidate.is_dedicated = self.fleet.is_dedicated(*slot);
            Some(candidate)
        });
        find_opening(
            candidates,
            Threshold::of(&self.config.admission, class),
            need.map(|need| need.tokens.into()),
            now,
        )
    }

    /// The replica that should take a batch request of `class`, of those that have spare `rooms`.
    pub fn batch_opening(
        &self,
        rooms: impl Iterator<Item = (Slot, Room)>,
        class: ClassId,
        ticket: &Ticket,
        now: Time,
    ) -> Option<Slot> {
        let threshold = Threshold::of(&self.config.admission, class);
        let open = rooms.filter_map(|(slot, room)| {
            let candidate = self.candidate(slot, now)?;
            let has_room = match room {
                Room::Dedicated { max_requests } => u64::from(candidate.requests) < max_requests,
                Room::Shared => self.can_share(&candidate, ticket),
            };
            let is_healthy = candidate.reachable && !candidate.is_ailing;
            if !(has_room && is_healthy && candidate.headroom_tokens > 0.0) {
                return None;
            }
            find_opening([candidate].into_iter(), threshold, None, now)?;
            Some((room == Room::Shared, candidate.requests, slot))
        });
        open.min().map(|(.., slot)| slot)
    }

    /// Whether no interactive request awaits its first token there, and the next would still find room.
    fn can_share(&self, candidate: &Candidate, ticket: &Ticket) -> bool {
        let slot = candidate.id.slot;
        let load = self.replicas.get(&slot).and_then(|replica| replica.load);
        let limit = self
            .fleet
            .member(slot)
            .and_then(|it| it.max_ongoing_requests);
        let pinned = candidate.pinned_tokens.saturating_add(ticket.tokens.into());
        let occupancy = self.conversations.occupancy(slot);
        load.is_none_or(|load| load.prefill_tokens == 0)
            && limit
                .is_none_or(|it| f64::from(candidate.requests) + 1.0 <= SHARED_FILL * f64::from(it))
            && pinned as f64 <= SHARED_FILL * candidate.cache_tokens as f64
            && occupancy.is_none_or(|it| it.room_tokens >= ticket.uncached_tokens().into())
    }

    pub fn is_healthy(&self, slot: Slot, now: Time) -> bool {
        let candidate = self.candidate(slot, now);
        candidate.is_some_and(|candidate| candidate.reachable && !candidate.is_ailing)
    }

    /// Whether an engine is at a cap by the published readings, and would not be by `report`.
    pub fn lifts_cap(&self, slot: Slot, report: Option<&LoadReport>, now: Time) -> bool {
        let found = self.fleet.member(slot).zip(self.candidate(slot, now));
        found.is_some_and(|(member, candidate)| {
            candidate.is_capped
                && !is_capped(
                    &self.config.buckets,
                    &self.fleet,
                    member,
                    report,
                    &candidate,
                )
        })
    }

    /// When time alone next opens a window, ends a backoff or changes a replica's health.
    pub fn next_change(&self, now: Time) -> Option<Time> {
        let changes = self.replicas.values().flat_map(|replica| {
            let load = replica.load.unwrap_or_default();
            let granted = replica.granted_tokens as f64 - self.slack(&load);
            let drain = Duration::try_from_secs_f64(
                (granted + 1.0 - load.headroom_tokens) / load.prefill_rate,
            )
            .ok();
            let drain = drain.filter(|_| load.max_headroom_tokens > granted);
            let timers = [load.backoff_micros, load.ejected_micros]
                .into_iter()
                .chain(load.answer_due_micros);
            drain
                .into_iter()
                .chain(timers.map(Duration::from_micros))
                .map(|delay| replica.as_of + delay)
        });
        changes.filter(|change| *change > now).min()
    }

    fn room(&self, candidate: &Candidate, need: Need) -> Option<i64> {
        let slot = candidate.id.slot;
        let size = self.fleet.member(slot)?.memory_tokens().max(1);
        let room = need.room_in(self.conversations.occupancy(slot)?, size);
        let granted = self.replicas.get(&slot).map_or(0, |it| it.granted_tokens);
        Some(room.saturating_sub_unsigned(granted))
    }

    /// The tokens by which a window is widened.
    fn slack(&self, load: &ReplicaLoad) -> f64 {
        let excess = (self.typical_wait - TOLERATED_WAIT).max(0.0);
        (SLACK_SHARE * excess + self.round.as_secs_f64()) * load.prefill_rate
    }

    fn candidate(&self, slot: Slot, now: Time) -> Option<Candidate> {
        let member = self.fleet.member(slot)?;
        let replica = self.replicas.get(&slot).copied().unwrap_or_default();
        // A replica with no row in the ledger yet takes one grant, whose confirmation reports its load.
        let unreported = ReplicaLoad {
            headroom_tokens: 1.0,
            max_headroom_tokens: 1.0,
            ..ReplicaLoad::default()
        };
        let load = replica
            .load
            .filter(|load| load.generation == member.generation)
            .unwrap_or(unreported);
        let drained = load.headroom_tokens + load.prefill_rate * now.seconds_since(replica.as_of);
        let requests = load.requests.saturating_add(replica.granted_requests);
        let mut candidate = Candidate::of(member, requests);
        candidate.is_ailing = load.is_unhealthy(now.since(replica.as_of));
        candidate.active_prefill_tokens = load
            .active_prefill_tokens
            .saturating_add(replica.granted_tokens);
        candidate.pinned_tokens = (load.pinned_tokens)
            .saturating_add(self.fleet.foreign_load(slot).pinned_tokens)
            .saturating_add(replica.granted_pins);
        candidate.headroom_tokens = drained.min(load.max_headroom_tokens) + self.slack(&load)
            - replica.granted_tokens as f64;
        candidate.backoff_until = replica.as_of + Duration::from_micros(load.backoff_micros);
        let (buckets, report) = (&self.config.buckets, self.fleet.report(slot, now));
        candidate.is_capped = is_capped(buckets, &self.fleet, member, report.as_ref(), &candidate);
        Some(candidate)
    }
}
