//! The order in which one pool's waiters start. The shim runs it.
//!
//! Whatever the cause of a wait, the filter sends a ticket, and gets a grant when a replica can take
//! it. A grant says when, not where: the filter decides again on fresh facts and books the result,
//! or hands the grant back. Until it does, the grant counts as load.
//!
//! Deadlines are the filters' business, so that they hold without a shim.

mod budgets;
mod capacity;
mod lanes;
mod messages;
mod mirror;
mod turns;

use std::collections::BTreeSet;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use self::budgets::Budgets;
use self::capacity::Capacity;
use self::lanes::{Lane, opening};
pub use self::messages::{Action, Event, TicketId};
pub use self::mirror::Mirror;
pub use self::turns::Turns;
use crate::queue::{Queue, Usage};
use warmpath_core::Time;
use warmpath_core::config::Admission;
use warmpath_core::config::gate::Check;
use warmpath_core::model::messages::{ClassLimit, Ticket};
use warmpath_core::model::{ClassId, Slot};

/// A grant that comes back twice shows that a filter sees the pool differently. Its lane rests
/// for this long, while the filter catches up or the engines that it rejects make room.
const DISAGREEMENT_PAUSE: Duration = Duration::from_millis(10);

/// So many groups of replicas may outlast their waiters.
const SPARE_GROUPS: usize = 64;

#[derive(Debug)]
struct Held {
    ticket: Ticket,
    class: ClassId,
    /// When it stops waiting for its warm replica.
    warm_until: Time,
    /// While a grant is out: the replica on which it counts.
    granted: Option<Slot>,
    /// Whether its class was charged for that grant.
    was_charged: bool,
    was_returned: bool,
    /// The lane that rests until its grant is answered.
    tries_for: Option<(ClassId, Lane)>,
}

/// Orders one pool's waiters.
#[derive(Debug)]
pub struct Scheduler {
    admission: Admission,
    capacity: Capacity,
    budgets: Budgets,
    held: HashMap<TicketId, Held>,
    /// How many of those have yet to pass their gates.
    gated: usize,
    /// One for each profile. They take turns.
    queues: Vec<Queue<TicketId, Lane>>,
    next_queue: usize,
    /// The distinct sets of replicas that serve the waiters' models.
    groups: Vec<Vec<Slot>>,
    warm_waits: BTreeSet<(Time, TicketId)>,
    /// The lanes whose grants keep coming back, until then.
    resting: HashMap<(ClassId, Lane), Time>,
    paused_until: Time,
    turns: Option<Turns>,
    /// If it takes turns with other proxies.
    next_turn: Option<Time>,
}

impl Scheduler {
    /// A scheduler that grants nothing before `start`, so that all filters can send their tickets.
    pub fn new(admission: Admission, start: Time) -> Self {
        Self {
            queues: queues_for(&admission),
            admission,
            capacity: Capacity::default(),
            budgets: Budgets::default(),
            held: HashMap::new(),
            gated: 0,
            next_queue: 0,
            groups: Vec::new(),
            warm_waits: BTreeSet::new(),
            resting: HashMap::new(),
            paused_until: start,
            turns: None,
            next_turn: None,
        }
    }

    /// Takes an event, and adds what follows from it to `actions`.
    pub fn handle(&mut self, now: Time, event: Event, actions: &mut Vec<Action>) {
        let mut arrivals = Vec::new();
        // A turn that passed while no one waited is gone.
        let has_come = self.has_waiters() && self.next_turn.is_some_and(|turn| turn <= now);
        match event {
            Event::Report {
                filter,
                loads,
                queue,
            } => {
                let id = |request| TicketId { filter, request };
                self.budgets.debits.insert(filter, queue.debits);
                loads
                    .into_iter()
                    .for_each(|load| self.capacity.observe(load, now));
                queue
                    .returned
                    .into_iter()
                    .for_each(|request| self.take_back(id(request), now));
                queue
                    .ended
                    .into_iter()
                    .for_each(|request| self.end(id(request)));
                // A ticket that arrived twice would be granted twice.
                let (mut tickets, mut seen) = (queue.tickets, HashSet::new());
                tickets.retain(|ticket| seen.insert(ticket.request));
                for ticket in tickets {
                    let id = id(ticket.request);
                    let is_admitted = ticket.is_admitted;
                    self.hold(id, ticket, now);
                    if is_admitted {
                        self.enqueue(id, now)
                    } else {
                        arrivals.push(id)
                    }
                }
            }
            Event::FilterGone(filter) => {
                let gone: Vec<TicketId> = self
                    .held
                    .keys()
                    .copied()
                    .filter(|id| id.filter == filter)
                    .collect();
                gone.into_iter().for_each(|id| self.end(id));
                self.budgets.debits.remove(&filter);
            }
            Event::Membership(membership) => {
                if self.capacity.fleet.adopt(membership) {
                    self.regroup(now);
                }
            }
            Event::Configured(admission) if admission != self.admission => {
                self.configure(admission, now)
            }
            Event::Readings(readings) => self.capacity.fleet.set_readings(readings),
            Event::Allowances(allowances) => self.budgets.allowances = allowances,
            Event::Turns(turns) => {
                self.turns = turns;
                self.capacity.round = turns.map(Turns::round).unwrap_or_default();
            }
            Event::Configured(_) | Event::Timer => {}
        }
        while let Some(&(_, id)) = self.warm_waits.first().filter(|(until, _)| *until <= now) {
            self.warm_waits.pop_first();
            self.change_lane(id, now);
        }
        self.resting.retain(|_, until| *until > now);
        self.next_turn = self.turns.map(|turns| turns.next_after(now));
        let is_its_turn = has_come || self.turns.is_none();
        if is_its_turn {
            self.drain(now, actions);
        }
        for id in arrivals {
            self.arrive(id, is_its_turn, now, actions);
        }
        // Subsets come and go, and each leaves a group behind.
        if self.groups.len() > SPARE_GROUPS + 2 * self.held.len() {
            self.regroup(now);
        }
    }

    /// When to send [`Event::Timer`], if nothing else happens first.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        if !self.has_waiters() {
            return None;
        }
        let pause = Some(self.paused_until).filter(|until| *until > now);
        let warm_wait = self.warm_waits.first().map(|(until, _)| *until);
        [
            pause,
            self.next_turn,
            warm_wait,
            self.resting.values().copied().min(),
            self.capacity.next_change(now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub(crate) fn turns(&self) -> Option<Turns> {
        self.turns
    }

    /// The member in `slot`.
    pub(crate) fn member(&self, slot: Slot) -> Option<warmpath_core::model::ReplicaId> {
        Some(self.capacity.fleet.member(slot)?.id())
    }

    /// Whether it holds no ticket, granted or not.
    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    /// The waiters that hold a grant which no filter has answered yet.
    pub fn open_grants(&self) -> usize {
        self.held.len() - self.queues.iter().map(Queue::len).sum::<usize>()
    }

    /// The waiters that need nothing but a replica.
    pub fn past_the_gates(&self) -> usize {
        self.held.len() - self.gated
    }

    /// How many more requests a check admits now. `None` for a quota.
    pub fn room(&self, check: &Check) -> Option<u64> {
        self.budgets.room(check, self.capacity.replicas())
    }

    /// What waits in each class: the model of its profile, its name and its usage.
    pub fn usage(&self) -> impl Iterator<Item = (Option<&str>, &str, Usage)> {
        self.admission
            .classes
            .profiles()
            .iter()
            .zip(&self.queues)
            .flat_map(|(profile, queue)| {
                let classes = profile.classes.iter().zip(0..);
                classes.map(|(class, index)| {
                    (profile.model.as_deref(), &*class.name, queue.usage(index))
                })
            })
    }

    fn has_waiters(&self) -> bool {
        !self.queues.iter().all(Queue::is_empty)
    }

    fn hold(&mut self, id: TicketId, ticket: Ticket, now: Time) {
        self.end(id);
        let warm_until = now + Duration::from_micros(ticket.patience_micros);
        if ticket.patience_micros > 0 {
            self.warm_waits.insert((warm_until, id));
        }
        let class = classify(&self.admission, &ticket);
        self.gated += usize::from(ticket.is_gated);
        self.held.insert(
            id,
            Held {
                ticket,
                class,
                warm_until,
                granted: None,
                was_charged: false,
                was_returned: false,
                tries_for: None,
            },
        );
    }

    /// A request that can start at once passes its class's limits and is not charged to it.
    fn arrive(&mut self, id: TicketId, is_its_turn: bool, now: Time, actions: &mut Vec<Action>) {
        let Some((class, waiter)) = self.waiter(id, now) else {
            return;
        };
        let Some((rules, queue)) = self
            .admission
            .classes
            .class(class)
            .zip(self.queues.get(usize::from(class.profile)))
        else {
            return;
        };
        let Some(ticket) = self.held.get(&id).map(|held| &held.ticket) else {
            return;
        };
        let must_follow = rules.has_threshold() && queue.usage(class.class).requests > 0
            || self.resting.contains_key(&(class, waiter.lane));
        let opening = opening(
            &self.admission,
            (&self.capacity, &self.budgets),
            &self.groups,
            class,
            waiter.lane,
            now,
        );
        let replicas = self.capacity.fleet.slots(ticket.model.as_deref()).len();
        let limits = queue.check_limits(class.class, replicas as u64);
        match opening.filter(|_| !must_follow) {
            // Only the pause holds it up, which is no reason to meet a limit.
            Some(_) if now < self.paused_until => return self.enqueue(id, now),
            // Nor is the turn: one that may not wait goes out of it.
            Some(_) if !is_its_turn && limits.is_ok() && !ticket.declines_to_wait => {}
            Some(slot) => return self.grant(id, slot, false, now, actions),
            None => {}
        }
        let limit = match limits {
            _ if ticket.declines_to_wait && opening.is_none() => None,
            // The limits scale with the fleet, so an empty pool would have room for no one.
            Err(reached) if replicas > 0 => Some(ClassLimit {
                class: rules.name.clone(),
                kind: reached.kind.as_str().into(),
                reason: reached.kind.reason().into(),
                current: reached.current,
                limit: reached.limit,
            }),
            _ if !is_its_turn => return self.enqueue(id, now),
            _ => {
                self.enqueue(id, now);
                return self.drain(now, actions);
            }
        };
        self.end(id);
        actions.push(Action::Reject {
            ticket: id,
            class,
            limit,
        });
    }

    fn drain(&mut self, now: Time, actions: &mut Vec<Action>) {
        let mut blocked = 0;
        while blocked < self.queues.len() && now >= self.paused_until {
            self.next_queue = (self.next_queue + 1) % self.queues.len();
            let profile = self.next_queue as u16;
            let opening = |class, lane| {
                opening(
                    &self.admission,
                    (&self.capacity, &self.budgets),
                    &self.groups,
                    ClassId { profile, class },
                    lane,
                    now,
                )
            };
            let next = self.queues.get_mut(self.next_queue).and_then(|queue| {
                queue.pop(now, |class, lane| {
                    !self
                        .resting
                        .contains_key(&(ClassId { profile, class }, lane))
                        && opening(class, lane).is_some()
                })
            });
            match next.and_then(|(id, waiter)| {
                Some((id, waiter.lane, opening(waiter.class, waiter.lane)?))
            }) {
                Some((id, lane, slot)) => {
                    self.grant(id, slot, true, now, actions);
                    // Those behind it would most likely come back too, or else overtake it.
                    if let Some(held) = self.held.get_mut(&id).filter(|held| held.was_returned) {
                        held.tries_for = Some((held.class, lane));
                        self.resting
                            .insert((held.class, lane), now + DISAGREEMENT_PAUSE);
                    }
                    blocked = 0;
                }
                None => blocked += 1,
            }
        }
    }

    fn grant(
        &mut self,
        id: TicketId,
        slot: Slot,
        was_charged: bool,
        now: Time,
        actions: &mut Vec<Action>,
    ) {
        let Some(held) = self.held.get_mut(&id) else {
            return;
        };
        (held.granted, held.was_charged) = (Some(slot), was_charged);
        let waited = now.since(held.ticket.arrived());
        // Batch work waits long by design, and must not widen the windows ahead of other classes.
        let telling = if self.admission.is_classless {
            waited
        } else {
            Duration::ZERO
        };
        self.capacity
            .grant(slot, held.ticket.uncached_tokens(), telling);
        self.budgets.grant(held.class, &held.ticket);
        actions.push(Action::Grant {
            ticket: id,
            slot,
            class: held.class,
            waited,
        });
    }

    /// The filter found no room after all. The waiter goes back to its place.
    fn take_back(&mut self, id: TicketId, now: Time) {
        let Some(held) = self.held.get_mut(&id) else {
            return;
        };
        let Some(slot) = held.granted.take() else {
            return;
        };
        self.capacity.settle(slot, held.ticket.uncached_tokens());
        self.budgets.settle(held.class, &held.ticket);
        held.tries_for = None;
        let (was_returned, was_charged) = (
            std::mem::replace(&mut held.was_returned, true),
            held.was_charged,
        );
        let Some((class, waiter)) = self.waiter(id, now) else {
            return;
        };
        if was_returned {
            self.resting
                .insert((class, waiter.lane), now + DISAGREEMENT_PAUSE);
        }
        match self.queue(class) {
            Some(queue) if was_charged => queue.refund(id, waiter),
            Some(queue) => queue.push(id, waiter),
            None => {}
        }
    }

    fn end(&mut self, id: TicketId) {
        let Some(held) = self.held.remove(&id) else {
            return;
        };
        self.warm_waits.remove(&(held.warm_until, id));
        self.gated -= usize::from(held.ticket.is_gated);
        if let Some(lane) = held.tries_for {
            self.resting.remove(&lane);
        }
        if let Some(slot) = held.granted {
            self.capacity.settle(slot, held.ticket.uncached_tokens());
            self.budgets.settle(held.class, &held.ticket);
        } else if let Some(queue) = self.queue(held.class) {
            queue.remove(id);
        }
    }

    fn configure(&mut self, admission: Admission, now: Time) {
        self.queues = queues_for(&admission);
        for held in self.held.values_mut() {
            let class = classify(&admission, &held.ticket);
            if held.granted.is_some() {
                self.budgets.settle(held.class, &held.ticket);
                self.budgets.grant(class, &held.ticket);
            }
            (held.class, held.was_charged) = (class, false);
        }
        self.admission = admission;
        self.waiting()
            .into_iter()
            .for_each(|id| self.enqueue(id, now));
    }

    fn enqueue(&mut self, id: TicketId, now: Time) {
        if let Some((class, waiter)) = self.waiter(id, now)
            && let Some(queue) = self.queue(class)
        {
            queue.push(id, waiter);
        }
    }

    fn waiting(&self) -> Vec<TicketId> {
        self.held
            .iter()
            .filter(|(_, held)| held.granted.is_none())
            .map(|(id, _)| *id)
            .collect()
    }

    fn queue(&mut self, class: ClassId) -> Option<&mut Queue<TicketId, Lane>> {
        self.queues.get_mut(usize::from(class.profile))
    }
}

fn queues_for(admission: &Admission) -> Vec<Queue<TicketId, Lane>> {
    admission
        .classes
        .profiles()
        .iter()
        .map(Queue::new)
        .collect()
}

fn classify(admission: &Admission, ticket: &Ticket) -> ClassId {
    admission.classes.classify(
        ticket.model.as_deref(),
        ticket.class_hint.as_deref(),
        ticket.uncached_tokens(),
    )
}
