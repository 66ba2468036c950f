//! The batch work on one replica, and whether it has the replica to itself.

use std::collections::BTreeMap;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::model::RequestId;
use warmpath_core::model::messages::{BatchRequest, LoadReport};

use super::steps::StepCosts;
use crate::peer_messages::PeerBatchLoad;

/// A filter's stream, and its name for a request.
pub type TicketId = (u64, RequestId);

/// Loads are reported at different moments, so a batch request may briefly look like an interactive one.
const REPORT_SKEW: Duration = Duration::from_millis(750);
/// An engine that has had requests waiting for this long is out of memory or of slots.
const CROWDED_AFTER: Duration = Duration::from_secs(3);
/// A dedicated replica may have this many requests more than its engine runs.
const ENGINE_QUEUE: u64 = 64;
/// Its limit if the engine reports nothing, and its limit in any case.
const DEFAULT_REQUESTS: u64 = 128;
const MAX_REQUESTS: u64 = 2048;

/// What is known of a replica's load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub is_healthy: bool,
    /// Whether it is at its `max_ongoing_requests`.
    pub is_full: bool,
    pub prefill_rate: f64,
    /// This proxy's requests.
    pub requests: u64,
    /// Those of other proxies.
    pub peer_requests: u64,
    /// Those that came through no proxy.
    pub bypassing_requests: u64,
    /// The cache that all of those pin.
    pub pinned_tokens: u64,
    pub peers: PeerBatchLoad,
    pub report: Option<LoadReport>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    /// Interactive requests run here, and batch requests as far as the budget goes.
    #[default]
    Shared,
    /// It gets no new requests, and becomes dedicated once the interactive ones have ended.
    Draining {
        since: Time,
    },
    Dedicated,
    /// An interactive request had nowhere else to go, so the batch requests must leave.
    Invaded,
}

#[derive(Debug, Default)]
pub struct Replica {
    pub generation: u32,
    pub role: Role,
    pub seen: Observation,
    /// Its prefill rate, as interactive requests have last measured it.
    pub speed: f64,
    /// The grants for batch requests that no filter has answered yet.
    pub granted: u32,
    running: BTreeMap<TicketId, Running>,
    pinned_tokens: u64,
    /// When the engine should be through with the running batch requests' prefill.
    prefilled_at: Time,
    interactive_since: Option<Time>,
    outside_since: Option<Time>,
    queued_since: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
struct Running {
    started: Time,
    prefilled_at: Time,
    pinned_tokens: u32,
    /// A stream that cannot be continued elsewhere runs on all the same.
    is_evicted: bool,
}

impl Replica {
    pub fn new(generation: u32) -> Self {
        Self {
            generation,
            ..Self::default()
        }
    }

    pub fn observe(&mut self, seen: Observation, now: Time) {
        self.seen = seen;
        // The unstreamed replies of a full engine say little of its speed.
        if self.is_shared() || self.speed == 0.0 {
            self.speed = seen.prefill_rate;
        }
        let since = |holds: bool, since: Option<Time>| holds.then(|| since.unwrap_or(now));
        self.interactive_since = since(self.interactive() > 0, self.interactive_since);
        self.outside_since = since(self.outside_now() > 0, self.outside_since);
        let is_queued = seen.report.is_some_and(|report| report.waiting > 0);
        self.queued_since = since(is_queued && self.prefilled_at <= now, self.queued_since);
    }

    /// Whether this proxy keeps interactive requests away.
    pub fn is_set_aside(&self) -> bool {
        matches!(self.role, Role::Draining { .. } | Role::Dedicated)
    }

    /// Whether no proxy does.
    pub fn is_shared(&self) -> bool {
        !self.is_set_aside() && self.seen.peers.dedications == 0
    }

    pub fn batch_requests(&self) -> u64 {
        self.running.len() as u64
    }

    pub fn batch_tokens(&self) -> u64 {
        self.pinned_tokens
    }

    pub fn own_interactive(&self) -> u64 {
        self.seen.requests.saturating_sub(self.batch_requests())
    }

    pub fn outside_interactive(&self, now: Time) -> u64 {
        u64::from(has_lasted(self.outside_since, REPORT_SKEW, now)) * self.outside_now()
    }

    pub fn has_lasting_interactive(&self, now: Time) -> bool {
        has_lasted(self.interactive_since, REPORT_SKEW, now)
    }

    pub fn interactive(&self) -> u64 {
        self.own_interactive() + self.outside_now()
    }

    /// What this proxy's batch requests add to each step.
    pub fn batch_decoding(&self, costs: &StepCosts) -> f64 {
        costs.decoding(self.batch_requests() as f64, self.pinned_tokens as f64)
    }

    /// What the interactive requests add to each step, and what all requests add.
    pub fn decoding(&self, costs: &StepCosts) -> (f64, f64) {
        let seen = &self.seen;
        let requests = seen.requests + seen.peer_requests + seen.bypassing_requests;
        let batch_tokens = self.pinned_tokens.saturating_add(seen.peers.pinned_tokens);
        let tokens = seen.pinned_tokens.saturating_sub(batch_tokens);
        (
            costs.decoding(self.interactive() as f64, tokens as f64),
            costs.decoding(requests as f64, seen.pinned_tokens as f64),
        )
    }

    /// The most requests that it is given while it is dedicated. Its engine knows best what fits.
    pub fn max_requests(&self) -> u64 {
        let limit = self.seen.report.map(|report| match report.waiting {
            0 => report.running.saturating_mul(2),
            _ => report.running,
        });
        limit.map_or(DEFAULT_REQUESTS, |limit| {
            limit.saturating_add(ENGINE_QUEUE).min(MAX_REQUESTS)
        })
    }

    /// Whether it is not prefilling a batch request, and its engine has no queue.
    pub fn is_ready(&self, now: Time) -> bool {
        self.prefilled_at <= now && !self.is_crowded(now)
    }

    pub fn is_crowded(&self, now: Time) -> bool {
        has_lasted(self.queued_since, CROWDED_AFTER, now)
    }

    pub fn start(&mut self, id: TicketId, request: &BatchRequest, prefill: f64, now: Time) {
        self.end(id);
        let prefill = Duration::try_from_secs_f64(prefill).unwrap_or_default();
        self.prefilled_at = self.prefilled_at.max(now) + prefill;
        self.pinned_tokens += u64::from(request.pinned_tokens);
        let running = Running {
            started: now,
            prefilled_at: self.prefilled_at,
            pinned_tokens: request.pinned_tokens,
            is_evicted: false,
        };
        self.running.insert(id, running);
    }

    pub fn end(&mut self, id: TicketId) {
        if let Some(running) = self.running.remove(&id) {
            self.pinned_tokens -= u64::from(running.pinned_tokens);
        }
        if self.running.is_empty() {
            self.prefilled_at = Time::default();
        }
    }

    pub fn disconnect(&mut self, filter: u64) {
        let gone = self.running.keys().filter(|id| id.0 == filter);
        Vec::from_iter(gone.copied())
            .into_iter()
            .for_each(|id| self.end(id));
    }

    /// Evicts the batch requests that still need prefill, and the newest of the others, until the
    /// rest add at most `room` to a step.
    pub fn evict_down_to(&mut self, room: f64, costs: &StepCosts, now: Time) -> Vec<TicketId> {
        let mut decoding = 0.0;
        self.prefilled_at = now;
        self.evict(|_, running| {
            decoding += costs.decoding(1.0, running.pinned_tokens.into());
            decoding > room || running.prefilled_at > now
        })
    }

    /// Evicts the newest batch requests, which have the least to lose.
    pub fn evict_newest(&mut self, count: u64) -> Vec<TicketId> {
        self.queued_since = None;
        self.evict(|newer, _| newer < count)
    }

    /// Asks `leaves` about each request from the oldest on, with the number of those that are newer.
    fn evict(&mut self, mut leaves: impl FnMut(u64, &Running) -> bool) -> Vec<TicketId> {
        let mut staying = Vec::from_iter(self.running.iter_mut().filter(|(_, it)| !it.is_evicted));
        staying.sort_by_key(|(_, running)| running.started);
        let newer = (0..staying.len() as u64).rev();
        let evicted = newer.zip(staying).filter_map(|(newer, (id, running))| {
            running.is_evicted = leaves(newer, running);
            running.is_evicted.then_some(*id)
        });
        evicted.collect()
    }

    fn outside_now(&self) -> u64 {
        let seen = &self.seen;
        seen.bypassing_requests + (seen.peer_requests).saturating_sub(seen.peers.requests.into())
    }
}

fn has_lasted(since: Option<Time>, time: Duration, now: Time) -> bool {
    since.is_some_and(|since| now.since(since) >= time)
}
