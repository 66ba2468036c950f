//! The order in which one pool's waiters start.
//!
//! Whatever the cause of a wait, the filter sends a ticket, and gets a grant when a replica can take
//! the request. A grant says when, not where: the filter decides again on fresh facts and books the
//! result, or returns the grant. Until it does, the grant counts as load.
//!
//! The filters keep the requests' deadlines, so that those hold without a shim.

mod budgets;
mod capacity;
mod openings;
mod parking;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::config::gate::Check;
use warmpath_core::model::messages::{
    Allowance, ClassLimit, Grant, Member, Membership, QueueDecisions, QueueReport, Readings,
    Rejection, ReplicaLoad, Ticket,
};
use warmpath_core::model::{CheckId, ClassId, RefusalCode, Slot};

use self::capacity::Capacity;
use self::openings::{Lane, Openings};
pub use self::turns::Turns;
use crate::conversations::{CacheSpec, Conversations};
use crate::histogram::Histogram;
use crate::queue::{Queue, Usage, Waiter};
use crate::spare_capacity::{Conditions, Observation, SpareCapacity, TicketId};

/// A grant that comes back twice shows that a filter sees the pool differently. Its lane is paused
/// for this long, while the filter catches up.
const DISAGREEMENT_PAUSE: Duration = Duration::from_millis(10);
/// So many groups of replicas may outlast their waiters.
const SPARE_GROUPS: usize = 64;
/// Parked requests keep their order, but let all others of their tenant go first: a long prefill
/// would stall those.
const PARKED_HANDICAP: Duration = Duration::from_secs(3600);
/// An interactive request that waits this long for a replica shows that there is no capacity to spare.
const PRESSING_WAIT: Duration = Duration::from_secs(1);

/// Orders one pool's waiters. Changes take effect at the next [`Self::poll`].
#[derive(Debug)]
pub struct Scheduler {
    openings: Openings,
    tickets: HashMap<TicketId, Held>,
    /// How many of the tickets have yet to pass their gates.
    gated: usize,
    /// How many of the others are for batch work.
    batch: usize,
    arrivals: Vec<TicketId>,
    /// One queue for each profile. They are served in turn.
    queues: Vec<Queue<TicketId, Lane>>,
    next_queue: usize,
    /// When each ticket that waits for a warm replica stops doing so.
    warm_waits: BTreeSet<(Time, TicketId)>,
    /// The lanes whose grants keep coming back, and until when they are paused.
    paused: HashMap<(ClassId, Lane), Time>,
    start: Time,
    turns: Option<Turns>,
    /// While requests wait, if this proxy takes turns with others.
    next_turn: Option<Time>,
    next_deadline: Option<Time>,
    is_changed: bool,
    decisions: BTreeMap<u64, QueueDecisions>,
    stats: BTreeMap<ClassId, ClassStats>,
}

#[derive(Debug)]
struct Held {
    ticket: Ticket,
    class: ClassId,
    phase: Phase,
    /// The request's arrival or, if it is parked, that of an earlier try which kept its place.
    since: Time,
    warm_until: Time,
    was_returned: bool,
    /// The lane that is paused until this ticket's grant is answered.
    paused_lane: Option<(ClassId, Lane)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The ticket has yet to pass its class's limits.
    Arrived,
    Queued,
    /// The grant counts as load on `slot`. Its class was charged if it came from the queue.
    Granted {
        slot: Slot,
        was_charged: bool,
    },
}

/// What has become of one class's tickets.
#[derive(Clone, Debug)]
pub(crate) struct ClassStats {
    /// Seconds from arrival to grant.
    pub waits: Histogram,
    /// Totals by refusal code.
    pub rejections: BTreeMap<String, u64>,
}

impl Default for ClassStats {
    fn default() -> Self {
        Self {
            waits: Histogram::exponential(0.001, 4.0, 11),
            rejections: BTreeMap::new(),
        }
    }
}

impl Scheduler {
    /// A scheduler that grants nothing before `start`, so that all filters can send their tickets.
    pub fn new(config: Arc<PoolConfig>, start: Time) -> Self {
        Self {
            queues: config
                .admission
                .classes
                .profiles()
                .iter()
                .map(Queue::new)
                .collect(),
            openings: Openings::new(config),
            tickets: HashMap::new(),
            gated: 0,
            batch: 0,
            arrivals: Vec::new(),
            next_queue: 0,
            warm_waits: BTreeSet::new(),
            paused: HashMap::new(),
            start,
            turns: None,
            next_turn: None,
            next_deadline: None,
            is_changed: false,
            decisions: BTreeMap::new(),
            stats: BTreeMap::new(),
        }
    }

    /// Whether it holds no ticket, granted or not.
    pub fn is_idle(&self) -> bool {
        self.tickets.is_empty()
    }

    /// Whether any ticket needs the replicas' loads without delay. A parked one can wait a moment,
    /// and so can batch work.
    pub(crate) fn is_urgent(&self) -> bool {
        self.tickets.len() > self.parked() + self.batch
    }

    /// How many requests wait for room in a cache.
    pub fn parked(&self) -> usize {
        self.openings.parking.len()
    }

    /// How many replicas it takes to hold all conversations, the parked ones included.
    pub(crate) fn working_set_replicas(&self) -> f64 {
        let parked = self.openings.parking.tokens();
        self.conversations().replicas_needed(parked)
    }

    pub(crate) fn conversations(&self) -> &Conversations {
        &self.capacity().conversations
    }

    pub(crate) fn conversations_mut(&mut self) -> &mut Conversations {
        &mut self.change().capacity.conversations
    }

    pub(crate) fn spare(&self) -> &SpareCapacity {
        &self.openings.spare
    }

    pub(crate) fn spare_mut(&mut self) -> &mut SpareCapacity {
        &mut self.openings.spare
    }

    /// Has the replicas divided anew between interactive and batch work, by what `observe` says of each.
    pub(crate) fn review_batch_work(&mut self, observe: impl Fn(Slot) -> Observation, now: Time) {
        let working_set = self.working_set_replicas();
        self.is_changed = true;
        let Openings {
            capacity, spare, ..
        } = &mut self.openings;
        let (mut awaited, mut pressed) = (HashSet::new(), HashSet::new());
        for Held { ticket, since, .. } in self.tickets.values() {
            let is_stuck = !ticket.is_gated && ticket.patience_micros == 0;
            if ticket.is_batch {
                awaited.insert(ticket.model.as_deref());
            } else if is_stuck && now.since(*since) >= PRESSING_WAIT {
                pressed.insert(ticket.model.as_deref());
            }
        }
        let Capacity { fleet, config, .. } = &*capacity;
        let [awaited, pressed] = [awaited, pressed].map(|models| {
            HashSet::<&Slot>::from_iter(models.iter().flat_map(|it| fleet.slots(*it)))
        });
        let conditions = |slots: &[Slot]| Conditions {
            batch_waits: slots.iter().any(|slot| awaited.contains(slot)),
            is_pressed: slots.iter().any(|slot| pressed.contains(slot)),
            working_set: working_set * slots.len() as f64 / fleet.size().max(1) as f64,
            is_divided: config.buckets.is_declared() || fleet.any_stage(None, Member::is_staged),
        };
        let observe = |slot| {
            let (seen, member) = (observe(slot), fleet.member(slot));
            let limit = member.and_then(|member| member.max_ongoing_requests);
            Observation {
                is_healthy: capacity.is_healthy(slot, now)
                    && member.is_some_and(Member::is_in_service),
                is_full: limit.is_some_and(|limit| seen.requests >= limit.into()),
                ..seen
            }
        };
        let bound = config.admission.batch_slowdown;
        for (filter, request) in spare.review(bound, observe, conditions, now) {
            let decisions = self.decisions.entry(filter).or_default();
            decisions.evictions.push(request);
        }
    }

    /// Takes the replicas' caches as they are now. So many `proxies` share the replicas.
    pub(crate) fn set_caches(
        &mut self,
        caches: impl Iterator<Item = (Slot, CacheSpec)>,
        proxies: usize,
        now: Time,
    ) {
        let conversations = self.conversations_mut();
        conversations.update(caches, now);
        let rate = conversations.prefill_rate() / proxies as f64;
        let refill = conversations.refill_time();
        for id in self.openings.parking.update(rate, refill, now) {
            if self.tickets[&id].phase == Phase::Queued {
                self.enqueue(id, now);
            }
        }
    }

    /// How many requests wait in the queues.
    pub fn queued(&self) -> u64 {
        self.queues.iter().map(|queue| queue.len() as u64).sum()
    }

    /// How many grants no filter has answered yet.
    pub fn open_grants(&self) -> usize {
        self.tickets.len() - self.queued() as usize
    }

    /// How many interactive waiters need nothing but a replica.
    pub(crate) fn past_the_gates(&self) -> usize {
        (self.tickets.len() - self.gated).saturating_sub(self.parked() + self.batch)
    }

    /// How many more requests a check admits now. `None` for a quota.
    pub fn room(&self, check: &Check) -> Option<u64> {
        self.openings
            .budgets
            .room(check, self.capacity().fleet.size())
    }

    /// What waits in a class.
    pub fn usage(&self, class: ClassId) -> Usage {
        self.queues[usize::from(class.profile)].usage(class.class)
    }

    pub(crate) fn stats(&self, class: ClassId) -> ClassStats {
        self.stats.get(&class).cloned().unwrap_or_default()
    }

    pub(crate) fn capacity(&self) -> &Capacity {
        &self.openings.capacity
    }

    /// When time alone may end a wait, as of the last [`Self::poll`].
    pub fn next_deadline(&self) -> Option<Time> {
        self.next_deadline
    }

    /// Takes a filter's report. The `loads` that changed already hold the bookings that it confirms.
    pub fn report(&mut self, filter: u64, loads: Vec<ReplicaLoad>, queue: QueueReport, now: Time) {
        self.change().budgets.debits.insert(filter, queue.debits);
        for load in loads {
            self.openings.capacity.observe(load, now);
        }
        for request in queue.returned {
            self.take_back((filter, request), now);
        }
        for request in queue.ended {
            self.end((filter, request));
        }
        for ticket in queue.tickets {
            self.hold((filter, ticket.request), ticket, now);
        }
    }

    /// A filter's stream has ended. The filter sends its tickets again if it returns.
    pub(crate) fn disconnect(&mut self, filter: u64) {
        let gone = Vec::from_iter(self.tickets.keys().copied().filter(|id| id.0 == filter));
        gone.into_iter().for_each(|id| self.end(id));
        self.change().budgets.debits.remove(&filter);
        self.openings.spare.disconnect(filter);
    }

    /// Takes the replicas that the filters route to.
    pub fn set_membership(&mut self, membership: Membership, now: Time) {
        let Openings {
            capacity, spare, ..
        } = self.change();
        if capacity.fleet.adopt(membership) {
            (capacity.fleet.membership().into_iter()).for_each(|it| spare.set_membership(it));
            self.regroup(now);
        }
    }

    /// Takes the readings that the filters have. With `None` they are the same, but older.
    pub(crate) fn set_readings(&mut self, readings: Option<Readings>) {
        let fleet = &mut self.change().capacity.fleet;
        readings
            .into_iter()
            .for_each(|readings| fleet.set_readings(readings));
    }

    pub(crate) fn set_allowances(&mut self, allowances: BTreeMap<CheckId, Allowance>) {
        self.change().budgets.allowances = allowances;
    }

    /// Returns whether the turns are new.
    pub(crate) fn set_turns(&mut self, turns: Option<Turns>) -> bool {
        let is_new = std::mem::replace(&mut self.turns, turns) != turns;
        if is_new {
            self.change().capacity.round = turns.map(Turns::round).unwrap_or_default();
        }
        is_new
    }

    pub(crate) fn configure(&mut self, config: Arc<PoolConfig>, now: Time) {
        let before = std::mem::replace(&mut self.change().capacity.config, config.clone());
        let admission = &config.admission;
        if *admission == before.admission {
            return;
        }
        // A class's id means another class under another policy.
        if admission.classes != before.admission.classes {
            self.stats.clear();
        }
        self.queues = admission
            .classes
            .profiles()
            .iter()
            .map(Queue::new)
            .collect();
        for held in self.tickets.values_mut() {
            let before = std::mem::replace(&mut held.class, self.openings.classify(&held.ticket));
            if let Phase::Granted { was_charged, .. } = &mut held.phase {
                *was_charged = false;
                self.openings.budgets.settle(before, &held.ticket);
                self.openings.budgets.grant(held.class, &held.ticket);
            }
        }
        for id in self.queued_ids() {
            self.enqueue(id, now);
        }
    }

    /// Ends the waits that can end, and returns the decisions for each filter.
    pub fn poll(&mut self, now: Time) -> BTreeMap<u64, QueueDecisions> {
        if !std::mem::take(&mut self.is_changed) && self.next_deadline.is_none_or(|due| now < due) {
            return BTreeMap::new();
        }
        while let Some(&(_, id)) = self.warm_waits.first().filter(|(until, _)| *until <= now) {
            self.warm_waits.pop_first();
            self.change_lane(id, now);
        }
        self.paused.retain(|_, until| *until > now);
        let has_turn = self.turns.is_none() || self.next_turn.is_some_and(|turn| turn <= now);
        if has_turn {
            self.drain(now);
        }
        for id in std::mem::take(&mut self.arrivals) {
            self.arrive(id, has_turn, now);
        }
        // Subsets come and go, and each leaves a group behind.
        if self.openings.groups.len() > SPARE_GROUPS + 2 * self.tickets.len() {
            self.regroup(now);
        }
        // A turn that passes while no request waits is gone.
        (self.next_turn, self.next_deadline) = (None, None);
        if self.queued() > 0 {
            self.next_turn = self.turns.map(|turns| turns.next_after(now));
            let deadlines = [
                Some(self.start).filter(|start| *start > now),
                self.next_turn,
                self.warm_waits.first().map(|(until, _)| *until),
                self.paused.values().copied().min(),
                self.capacity().next_change(now),
            ];
            self.next_deadline = deadlines.into_iter().flatten().min();
        }
        std::mem::take(&mut self.decisions)
    }

    fn change(&mut self) -> &mut Openings {
        self.is_changed = true;
        &mut self.openings
    }

    /// A ticket that comes twice replaces the first.
    fn hold(&mut self, id: TicketId, mut ticket: Ticket, now: Time) {
        self.end(id);
        let class = self.openings.classify(&ticket);
        let since = match self.openings.park(id, &mut ticket, now) {
            Ok(since) => since,
            Err(retry_after) => return self.reject(id, class, None, Some(retry_after)),
        };
        let warm_until = now + Duration::from_micros(ticket.patience_micros);
        if ticket.patience_micros > 0 {
            self.warm_waits.insert((warm_until, id));
        }
        self.count(&ticket, 1);
        if ticket.is_batch {
            let slots = self.capacity().fleet.slots(ticket.model.as_deref());
            let slot = slots.first().copied();
            self.openings.spare.expect(slot, now);
        }
        let is_admitted = ticket.is_admitted;
        let held = Held {
            class,
            ticket,
            phase: Phase::Arrived,
            since,
            warm_until,
            was_returned: false,
            paused_lane: None,
        };
        self.tickets.insert(id, held);
        match is_admitted {
            true => self.enqueue(id, now),
            false => self.arrivals.push(id),
        }
    }

    /// Counts a ticket in, or out again.
    fn count(&mut self, ticket: &Ticket, change: isize) {
        let is_ready_batch = ticket.is_batch && !ticket.is_gated;
        for (count, applies) in [
            (&mut self.gated, ticket.is_gated),
            (&mut self.batch, is_ready_batch),
            (
                &mut self.openings.cold_batch,
                is_ready_batch && ticket.slot.is_none(),
            ),
        ] {
            *count = count.saturating_add_signed(change * isize::from(applies));
        }
    }

    /// A request that can start at once passes its class's limits and is not charged to the class.
    fn arrive(&mut self, id: TicketId, has_turn: bool, now: Time) {
        let Some(held) = self
            .tickets
            .get(&id)
            .filter(|held| held.phase == Phase::Arrived)
        else {
            return;
        };
        let (class, ticket) = (held.class, &held.ticket);
        let lane = self.openings.lane(ticket, held.warm_until, now);
        let opening = self.openings.find(class, lane, ticket, now);
        let rules = self.capacity().config.admission.classes.class(class);
        let has_threshold = rules.is_some_and(|rules| rules.has_threshold());
        let must_follow = ((has_threshold || ticket.is_batch) && self.usage(class).requests > 0)
            || (ticket.room.is_some() && self.parked() > 1)
            || self.paused.contains_key(&(class, lane));
        let replicas = self.capacity().fleet.slots(ticket.model.as_deref()).len();
        let limit =
            self.queues[usize::from(class.profile)].reached_limit(class.class, replicas as u64);
        let limit = match opening.filter(|_| !must_follow) {
            // Only the start holds it up, which is no reason to meet a limit.
            Some(_) if now < self.start => return self.enqueue(id, now),
            // Nor is the turn: a request that may not wait goes out of turn.
            Some(_) if !has_turn && limit.is_none() && !ticket.declines_to_wait => {
                return self.enqueue(id, now);
            }
            Some(slot) => return self.grant(id, slot, None, now),
            None if ticket.declines_to_wait && opening.is_none() => None,
            // The limits scale with the fleet, so an empty pool would have room for no one.
            None if limit.is_some() && replicas > 0 => limit,
            None => {
                self.enqueue(id, now);
                if has_turn {
                    self.drain(now);
                }
                return;
            }
        };
        self.end(id);
        self.reject(id, class, limit, None);
    }

    /// With neither a `limit` nor a `retry_after`, the request has declined to wait.
    fn reject(
        &mut self,
        (filter, request): TicketId,
        class: ClassId,
        limit: Option<ClassLimit>,
        retry_after: Option<Duration>,
    ) {
        let reason = match (&limit, retry_after) {
            (Some(limit), _) => limit.reason.as_str(),
            (_, Some(_)) => RefusalCode::CacheFull.into(),
            _ => RefusalCode::QueueingDeclined.into(),
        };
        let stats = self.stats.entry(class).or_default();
        *stats.rejections.entry(reason.into()).or_default() += 1;
        let decisions = self.decisions.entry(filter).or_default();
        decisions.rejections.push(Rejection {
            request,
            limit,
            retry_after_seconds: retry_after.map(|delay| delay.as_secs()),
        });
    }

    /// Grants waiters until no lane has an opening.
    fn drain(&mut self, now: Time) {
        let mut blocked = 0;
        while blocked < self.queues.len() && now >= self.start {
            self.next_queue = (self.next_queue + 1) % self.queues.len();
            let profile = self.next_queue as u16;
            let opening = |class, lane, head| {
                let class = ClassId { profile, class };
                let is_paused = self.paused.contains_key(&(class, lane));
                let ticket = &self.tickets.get::<TicketId>(&head)?.ticket;
                (!is_paused).then(|| self.openings.find(class, lane, ticket, now))?
            };
            let next = self.queues[self.next_queue].pop(now, |class, lane, head| {
                opening(class, lane, head).is_some()
            });
            blocked += 1;
            if let Some((id, Waiter { class, lane, .. })) = next
                && let Some(slot) = opening(class, lane, id)
            {
                self.grant(id, slot, Some(lane), now);
                blocked = 0;
            }
        }
    }

    /// `lane` is the lane in which the request was queued, if it was.
    fn grant(&mut self, id: TicketId, slot: Slot, lane: Option<Lane>, now: Time) {
        let Some(held) = self.tickets.get_mut(&id) else {
            return;
        };
        let was_charged = lane.is_some();
        held.phase = Phase::Granted { slot, was_charged };
        // The waiters behind a returned ticket would most likely come back too, or else overtake it.
        held.paused_lane = lane
            .filter(|_| held.was_returned)
            .map(|lane| (held.class, lane));
        self.paused.extend(
            held.paused_lane
                .map(|lane| (lane, now + DISAGREEMENT_PAUSE)),
        );
        let waited = now.since(held.ticket.arrived());
        self.openings.grant(slot, held.class, &held.ticket, waited);
        let stats = self.stats.entry(held.class).or_default();
        stats.waits.observe(waited.as_secs_f64());
        let (request, slot) = (id.1, slot.into());
        let decisions = self.decisions.entry(id.0).or_default();
        decisions.grants.push(Grant {
            request,
            slot,
            due_nanos: Some(
                self.next_deadline
                    .map_or(now, |due| due.min(now))
                    .as_nanos(),
            ),
        });
    }

    /// The filter found no room after all. The waiter goes back to its place.
    fn take_back(&mut self, id: TicketId, now: Time) {
        let Some(held) = self.tickets.get_mut(&id) else {
            return;
        };
        let Phase::Granted { slot, was_charged } = held.phase else {
            return;
        };
        self.openings.settle(slot, held.class, &held.ticket);
        (held.phase, held.paused_lane) = (Phase::Queued, None);
        let waiter = held.waiter(id, &mut self.openings, now);
        if std::mem::replace(&mut held.was_returned, true) {
            self.paused
                .insert((held.class, waiter.lane), now + DISAGREEMENT_PAUSE);
        }
        let queue = &mut self.queues[usize::from(held.class.profile)];
        match was_charged {
            true => queue.refund(id, waiter),
            false => queue.push(id, waiter),
        }
    }

    fn end(&mut self, id: TicketId) {
        let Some(held) = self.tickets.remove(&id) else {
            return;
        };
        self.warm_waits.remove(&(held.warm_until, id));
        self.count(&held.ticket, -1);
        if let Some(lane) = held.paused_lane {
            self.paused.remove(&lane);
        }
        let was_granted = matches!(held.phase, Phase::Granted { .. });
        self.openings.parking.leave(id, held.since, !was_granted);
        match held.phase {
            Phase::Granted { slot, .. } => self.openings.settle(slot, held.class, &held.ticket),
            _ => _ = self.queues[usize::from(held.class.profile)].remove(id),
        }
    }

    fn enqueue(&mut self, id: TicketId, now: Time) {
        if let Some(held) = self.tickets.get_mut(&id) {
            held.phase = Phase::Queued;
            let waiter = held.waiter(id, &mut self.openings, now);
            self.queues[usize::from(held.class.profile)].push(id, waiter);
        }
    }

    fn regroup(&mut self, now: Time) {
        self.openings.groups.clear();
        for id in self.queued_ids() {
            self.change_lane(id, now);
        }
    }

    fn change_lane(&mut self, id: TicketId, now: Time) {
        if let Some(held) = self.tickets.get(&id) {
            let lane = self.openings.lane(&held.ticket, held.warm_until, now);
            self.queues[usize::from(held.class.profile)].move_to_lane(id, lane);
        }
    }

    /// In order, so that what follows does not depend on a hash.
    fn queued_ids(&self) -> BTreeSet<TicketId> {
        let queued = self
            .tickets
            .iter()
            .filter(|(_, held)| held.phase == Phase::Queued);
        queued.map(|(id, _)| *id).collect()
    }
}

impl Held {
    /// The ticket as its queue should have it now.
    fn waiter(&self, id: TicketId, openings: &mut Openings, now: Time) -> Waiter<Lane> {
        let ticket = &self.ticket;
        Waiter {
            class: self.class.class,
            lane: openings.lane(ticket, self.warm_until, now),
            tenant: ticket.tenant,
            share: ticket.share,
            arrived: self.since,
            raw: ticket.tokens,
            cached: ticket.cached_tokens,
            priority: ticket.priority,
            due: ticket.due_nanos.map(Time::from_nanos),
            // A tenant whose conversations are long would otherwise get its turn too late.
            strict_priority: (ticket.strict_priority)
                .saturating_add(openings.parking.is_due(id, self.since).into()),
            handicap: match ticket.room {
                Some(_) => PARKED_HANDICAP,
                None => Duration::from_micros(ticket.handicap_micros),
            },
        }
    }
}
