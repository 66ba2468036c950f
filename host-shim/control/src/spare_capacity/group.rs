//! Divides the replicas that serve the same models between interactive and batch work.

use std::collections::BTreeMap;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::BatchSlowdown;
use warmpath_core::model::Slot;
use warmpath_core::model::messages::{BatchRequest, ReplySample};

use super::budget::{Budget, Latency, Spread, Targets};
use super::demand::{Demand, InFlight, Load};
use super::replica::{Replica, Role, TicketId};
use super::steps::{StepCosts, StepModel};

/// Tokens a second, until a replica has been measured.
const DEFAULT_PREFILL_RATE: f64 = 10_000.0;
/// Batch work gets a replica of its own only once it has waited this long.
const FIRST_DEDICATION: Duration = Duration::from_secs(5);
/// The time between two such steps, in which the misses that the last has caused can show.
const DEDICATION_INTERVAL: Duration = Duration::from_secs(15);
/// After losing a replica, it gets none for this long.
const HOLD_DOWN: Duration = Duration::from_secs(20);
/// It gives up an empty replica when none of it has waited for this long.
const LINGER: Duration = Duration::from_secs(2);
/// The time in which every filter and peer learns that a replica is set aside.
const NOTICE: Duration = Duration::from_secs(1);
/// At most one in this many shared replicas is set aside at once, since their conversations must move.
const DEDICATION_FRACTION: usize = 8;
/// A replica is set aside if the rest would keep to this share of the bound at a load that is so
/// many standard deviations higher. It is taken back by looser figures, so that it does not flap.
const DEDICATE: (f64, f64) = (0.9, 2.5);
const RECLAIM: (f64, f64) = (1.0, 1.5);
/// The formulas spread load blindly. Routing does better, the more so the more replicas it can choose
/// from. So a part of the bound is held back for each replica that is set aside, up to a limit.
const HELD_BACK: f64 = 0.7;
const MAX_HELD_BACK: f64 = 0.2;
/// Interactive requests keep the fast replicas. One is set aside only within the first multiple of
/// the slowest shared one's speed, and is taken back beyond the second.
const SPEED_RATIOS: (f64, f64) = (1.25, 1.6);
/// By these factors, batch decoding may exceed the slack of all shared replicas, and that of one.
const GROUP_OVERDRAFT: f64 = 1.1;
const REPLICA_OVERDRAFT: f64 = 1.5;
/// Beyond this multiple of a replica's slack, batch requests are evicted.
const EVICTION_OVERDRAFT: f64 = 2.5;

/// What the scheduler knows about a group.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub batch_waits: bool,
    /// Whether interactive requests have waited so long that the shared replicas must be too few.
    pub is_pressed: bool,
    /// How many replicas' caches the conversations need.
    pub working_set: f64,
    /// Whether the replicas have stages or buckets, so that one cannot stand in for another.
    pub is_divided: bool,
}

#[derive(Debug, Default)]
pub struct Group {
    pub replicas: BTreeMap<Slot, Replica>,
    pub evictions: Vec<TicketId>,
    demand: Demand,
    steps: StepModel,
    costs: StepCosts,
    targets: Targets,
    budget: Budget,
    /// The time between two interactive requests on one replica.
    interval: f64,
    /// How much more batch decoding the shared replicas may take, in seconds a step.
    decoding_room: f64,
    /// From when until when batch requests have waited without a long break.
    backlog: Option<(Time, Time)>,
    next_dedication: Time,
    /// When the work on a replica that was taken back last had gone.
    cleared_at: Time,
}

impl Group {
    /// Takes a replica's new interactive requests. Returns whether batch work is in their way.
    pub fn arrived(&mut self, slot: Slot, requests: u64, uncached_tokens: u64, now: Time) -> bool {
        let was_absent = self.demand.is_absent(now);
        self.demand.arrived(requests, uncached_tokens, now);
        let replica = self.replicas.get_mut(&slot);
        let Some(replica) = replica.filter(|replica| replica.is_set_aside()) else {
            return was_absent && self.backlog.is_some();
        };
        if !matches!(replica.role, Role::Draining { since } if now.since(since) < NOTICE) {
            replica.role = Role::Invaded;
        }
        true
    }

    pub fn replied(&mut self, sample: &ReplySample, now: Time) {
        let replica = self.replicas.get(&(sample.slot as Slot));
        let has_batch_work = |it: &Replica| it.batch_requests() > 0 || it.seen.peers.requests > 0;
        // A sample tells the load only at its two ends, which misleads if most of it left in between.
        if self.cleared_at + Duration::from_micros(sample.decode_micros) <= now {
            self.steps.add(sample, replica.is_some_and(has_batch_work));
        }
        self.demand.replied(sample);
        self.targets.add(sample, now);
        (self.budget).pay_for_miss(self.prefill(sample.forgone_tokens), self.interval);
    }

    pub fn start(&mut self, id: TicketId, request: &BatchRequest, now: Time) {
        let prefill = self.prefill(request.uncached_tokens);
        let Some(replica) = self.replicas.get_mut(&(request.slot as Slot)) else {
            return;
        };
        replica.start(id, request, prefill, now);
        if replica.role != Role::Dedicated {
            self.budget.pay(prefill);
            self.decoding_room -= self.costs.decoding(1.0, request.pinned_tokens.into());
        }
    }

    /// Whether the group has taken no notice of waiting batch requests yet.
    pub fn has_no_backlog(&self) -> bool {
        self.backlog.is_none()
    }

    /// Whether the budget has room for a batch request on some shared replica. Requests are paid for
    /// when they start, so they are granted one by one.
    pub fn affords(&self, uncached_tokens: u32) -> bool {
        self.decoding_room > 0.0
            && self.budget.affords(self.prefill(uncached_tokens))
            && self.shared().all(|replica| replica.granted == 0)
    }

    /// Whether a shared `replica` may be the one.
    pub fn has_room_on(&self, replica: &Replica, now: Time) -> bool {
        let limit = REPLICA_OVERDRAFT * self.budget.slack.decoding();
        replica.is_shared() && replica.is_ready(now) && replica.batch_decoding(&self.costs) < limit
    }

    /// Brings the division in line with the last `seconds`, which the replicas have observed.
    pub fn review(
        &mut self,
        bound: BatchSlowdown,
        conditions: Conditions,
        seconds: f64,
        now: Time,
    ) {
        self.backlog = match self.backlog {
            backlog if conditions.batch_waits => Some((backlog.map_or(now, |it| it.0), now)),
            backlog => backlog.filter(|(_, until)| now.since(*until) < LINGER),
        };
        self.targets.expire(now);
        if conditions.is_pressed {
            self.demand.see(now);
        }
        self.measure(seconds, now);
        let mut returned = self.return_unusable(now);
        if self.demand.is_absent(now) {
            (self.budget, self.decoding_room) = Default::default();
            let is_free = |it: &&mut Replica| {
                conditions.batch_waits && it.seen.is_healthy && it.interactive() == 0
            };
            for replica in self.replicas.values_mut().filter(is_free) {
                replica.role = Role::Dedicated;
            }
            return;
        }
        let load = self.demand.load(&self.costs);
        returned.extend(self.reclaim(load, bound, conditions, now));
        if !returned.is_empty() {
            (self.next_dedication, self.cleared_at) = (now + HOLD_DOWN, now + NOTICE);
        }
        self.dedicate(load, bound, conditions, now);
        self.accrue(load, bound, conditions, seconds);
        self.evict(&returned, load, bound, conditions, now);
    }

    fn measure(&mut self, seconds: f64, now: Time) {
        let speed = self.mean_speed();
        self.costs = (self.steps).fit(if speed > 0.0 {
            speed
        } else {
            DEFAULT_PREFILL_RATE
        });
        let prefill = self.demand.load(&self.costs).prefill;
        // Decoding has only the time that prefill leaves.
        let time_left = (1.0 - prefill / self.size(0.0).max(1.0)).max(0.1);
        let mut in_flight = InFlight::default();
        for replica in self.replicas.values() {
            let (interactive, all) = replica.decoding(&self.costs);
            in_flight.own += replica.own_interactive() as f64;
            in_flight.has_lasted |= replica.has_lasting_interactive(now);
            in_flight.outside += replica.outside_interactive(now) as f64;
            in_flight.decode += time_left * interactive / (self.costs.base + all);
        }
        self.demand.watched(in_flight, seconds, now);
    }

    /// Ends the drains that are over, and returns the replicas that batch work must leave whatever
    /// the load is.
    fn return_unusable(&mut self, now: Time) -> Vec<Slot> {
        let mut returned = Vec::new();
        for (slot, replica) in &mut self.replicas {
            let is_unused = self.backlog.is_none() && replica.batch_requests() == 0;
            replica.role = match replica.role {
                Role::Dedicated if replica.outside_interactive(now) > 0 => Role::Invaded,
                Role::Draining { since } if now.since(since) >= NOTICE => {
                    match replica.interactive() {
                        0 => Role::Dedicated,
                        _ => replica.role,
                    }
                }
                role => role,
            };
            if replica.role == Role::Invaded {
                returned.push(*slot);
            }
            if replica.role == Role::Invaded || is_unused || !replica.seen.is_healthy {
                replica.role = Role::Shared;
            }
        }
        returned
    }

    /// Takes replicas back until the shared ones are enough, those with the least work to lose first.
    fn reclaim(
        &mut self,
        load: Load,
        bound: BatchSlowdown,
        conditions: Conditions,
        now: Time,
    ) -> Vec<Slot> {
        let mut reclaimed = Vec::new();
        // The waiters need a moment to move to the replica that was taken back last.
        let is_pressed = conditions.is_pressed && self.next_dedication + NOTICE <= now + HOLD_DOWN;
        let too_fast = SPEED_RATIOS.1 * self.slowest_shared();
        for (slot, replica) in &mut self.replicas {
            if replica.is_set_aside() && replica.speed > too_fast {
                replica.role = Role::Shared;
                reclaimed.push(*slot);
            }
        }
        // A replica that a peer has set aside too is shared again once that peer has done the same.
        let mut size = self.size(0.0);
        while !self.suffices(size, load, bound, RECLAIM, conditions)
            || (is_pressed && reclaimed.is_empty())
        {
            let mean_speed = self.mean_speed();
            let set_aside = self.replicas.iter_mut().filter(|(_, it)| it.is_set_aside());
            let work = |it: &Replica| it.batch_requests() + u64::from(it.seen.peers.requests);
            let Some((slot, replica)) = set_aside.min_by_key(|(_, it)| work(it)) else {
                break;
            };
            replica.role = Role::Shared;
            size += weight(replica, mean_speed);
            reclaimed.push(*slot);
        }
        reclaimed
    }

    /// Sets aside the replicas that the interactive load can spare, those with the least of it first.
    fn dedicate(&mut self, load: Load, bound: BatchSlowdown, conditions: Conditions, now: Time) {
        let has_waited = |(since, _)| now.since(since) >= FIRST_DEDICATION;
        if !self.backlog.is_some_and(has_waited)
            || !conditions.batch_waits
            || conditions.is_pressed
            || now < self.next_dedication
            || self.budget.has_delayed_too_much()
        {
            return;
        }
        for _ in 0..self.shared().count().div_ceil(DEDICATION_FRACTION) {
            let too_fast = SPEED_RATIOS.0 * self.slowest_shared();
            let free = self.replicas.iter().filter(|(_, it)| {
                it.seen.is_healthy
                    && !it.is_set_aside()
                    && it.seen.bypassing_requests == 0
                    && it.speed <= too_fast
            });
            let next = free.min_by_key(|(_, it)| (it.is_shared(), it.interactive()));
            let Some((&slot, replica)) = next else { return };
            let lost = f64::from(replica.is_shared()) * weight(replica, self.mean_speed());
            if !self.suffices(self.size(lost), load, bound, DEDICATE, conditions) {
                return;
            }
            self.replicas.entry(slot).or_default().role = Role::Draining { since: now };
            self.next_dedication = now + DEDICATION_INTERVAL;
        }
    }

    fn accrue(&mut self, load: Load, bound: BatchSlowdown, conditions: Conditions, seconds: f64) {
        let (size, load) = (self.size(0.0), load.raised(1.0));
        let spread = self.spread(load, size.max(f64::EPSILON));
        self.budget.slack = spread.slack(self.limit(load, bound, self.usable_share(size)));
        self.interval = size / load.rate.max(0.01);
        // The proxies that run batch work share the slack equally.
        let peers = self.replicas.values().map(|it| it.seen.peers.proxies).max();
        let size = size / (1.0 + f64::from(peers.unwrap_or(0)));
        let decoding: f64 = self.shared().map(|it| it.batch_decoding(&self.costs)).sum();
        self.budget.accrue(size, decoding, seconds);
        self.decoding_room = GROUP_OVERDRAFT * size * self.budget.slack.decoding() - decoding;
        if conditions.is_pressed {
            self.decoding_room = 0.0;
        }
        if !conditions.batch_waits {
            self.budget.drop_savings();
        }
    }

    fn evict(
        &mut self,
        returned: &[Slot],
        load: Load,
        bound: BatchSlowdown,
        conditions: Conditions,
        now: Time,
    ) {
        // Setting a replica aside takes slack from the others, but is no reason to waste their work.
        let undivided = Spread::new(load, self.healthy(), self.costs.base);
        let most = EVICTION_OVERDRAFT * undivided.slack(self.limit(load, bound, 1.0)).decoding();
        let (room, costs) = (self.budget.slack.decoding(), &self.costs);
        for (slot, replica) in self.replicas.iter_mut().filter(|it| !it.1.is_set_aside()) {
            let is_over = replica.batch_requests() > 1 && replica.batch_decoding(costs) > most;
            if is_over || returned.contains(slot) {
                (self.evictions).extend(replica.evict_down_to(room, costs, now));
            } else if replica.is_crowded(now) || (conditions.is_pressed && replica.seen.is_full) {
                let waiting = replica.seen.report.map_or(0, |report| report.waiting);
                self.evictions.extend(replica.evict_newest(waiting.max(1)));
            }
        }
    }

    /// Whether shared replicas of this `size` keep to a `share` of the bound, at a load that is so
    /// many standard `deviations` higher.
    fn suffices(
        &self,
        size: f64,
        load: Load,
        bound: BatchSlowdown,
        (share, deviations): (f64, f64),
        conditions: Conditions,
    ) -> bool {
        let (load, share) = (load.raised(deviations), share * self.usable_share(size));
        !conditions.is_divided
            && size >= conditions.working_set.max(0.01)
            && self
                .spread(load, size)
                .is_within(self.limit(load, bound, share))
    }

    fn usable_share(&self, size: f64) -> f64 {
        1.0 - (HELD_BACK * (1.0 - size / self.healthy())).clamp(0.0, MAX_HELD_BACK)
    }

    fn slowest_shared(&self) -> f64 {
        let speeds = self.shared().map(|it| it.speed);
        (speeds.filter(|speed| *speed > 0.0)).fold(f64::INFINITY, f64::min)
    }

    /// `load` on shared replicas of this `size`, which have only their own caches.
    fn spread(&self, load: Load, size: f64) -> Spread {
        let load = load.with_less_cache(self.healthy() / size);
        Spread::new(load, size, self.costs.base)
    }

    fn limit(&self, load: Load, bound: BatchSlowdown, share: f64) -> Latency {
        Spread::new(load, self.healthy(), self.costs.base).limit(bound, share, &self.targets)
    }

    fn prefill(&self, tokens: u32) -> f64 {
        f64::from(tokens) * self.costs.prefilled_token
    }

    fn shared(&self) -> impl Iterator<Item = &Replica> {
        (self.replicas.values()).filter(|it| it.seen.is_healthy && it.is_shared())
    }

    /// How many replicas of the mean speed the shared ones amount to, `less` some.
    fn size(&self, less: f64) -> f64 {
        let mean_speed = self.mean_speed();
        self.shared().map(|it| weight(it, mean_speed)).sum::<f64>() - less
    }

    fn healthy(&self) -> f64 {
        let healthy = self.replicas.values().filter(|it| it.seen.is_healthy);
        healthy.count().max(1) as f64
    }

    fn mean_speed(&self) -> f64 {
        let healthy = self.replicas.values().filter(|it| it.seen.is_healthy);
        let measured = healthy.filter(|it| it.speed > 0.0);
        let (sum, count) = measured.fold((0.0, 0.0), |all, it| (all.0 + it.speed, all.1 + 1.0));
        sum / f64::max(count, 1.0)
    }
}

fn weight(replica: &Replica, mean_speed: f64) -> f64 {
    match replica.speed > 0.0 && mean_speed > 0.0 {
        true => replica.speed / mean_speed,
        false => 1.0,
    }
}
