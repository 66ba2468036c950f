//! The order in which one pool's waiters start. The shim runs it.
//!
//! Whatever the cause of a wait, the filter sends a ticket, and gets a grant when a replica can take
//! it. A grant says when, not where: the filter decides again on fresh facts and books the result,
//! or hands the grant back. Until it does, the grant counts as load.
//!
//! Deadlines are the filters' business, so that they hold without a shim.

mod budgets;
mod capacity;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hashbrown::HashMap;

use self::budgets::Budgets;
use self::capacity::Capacity;
use crate::classes::ClassId;
use crate::config::Admission;
use crate::decide::Threshold;
use crate::fleet::Slot;
use crate::gate::{Check, CheckId};
use crate::link::{Allowance, ClassLimit, Membership, QueueReport, ReplicaLoad, Ticket};
use crate::queue::{Queue, Usage, Waiter};
use crate::request::RequestId;
use crate::time::Time;

/// A grant that comes back twice shows that a filter sees the pool differently. This lets it catch up.
const DISAGREEMENT_PAUSE: Duration = Duration::from_millis(10);

/// So many groups of replicas may outlast their waiters.
const SPARE_GROUPS: usize = 64;

/// Names a waiter among those of all filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TicketId {
    /// The driver's name for the filter.
    pub filter: u64,
    /// The filter's name for the request.
    pub request: RequestId,
}

/// Something that bears on the waiters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A filter reported. The loads already hold the bookings that it confirms.
    Report {
        /// Which filter.
        filter: u64,
        /// The replicas whose load changed.
        loads: Vec<ReplicaLoad>,
        /// Its waiters' news.
        queue: QueueReport,
    },
    /// A filter's stream ended. It sends its tickets again if it returns.
    FilterGone(u64),
    /// The replicas changed.
    Membership(Membership),
    /// The settings changed.
    Configured(Admission),
    /// The meters were read.
    Allowances(BTreeMap<CheckId, Allowance>),
    /// [`Scheduler::next_deadline`] has come.
    Timer,
}

/// What the driver must tell a filter.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// The request may start.
    Grant {
        /// The request.
        ticket: TicketId,
        /// A replica that has room for it.
        slot: Slot,
        /// The class in which it waited.
        class: ClassId,
        /// The time since it first arrived.
        waited: Duration,
    },
    /// The request may not wait.
    Reject {
        /// The request.
        ticket: TicketId,
        /// The class that it would have waited in.
        class: ClassId,
        /// The limit that it met, or `None` if it declined to wait.
        limit: Option<ClassLimit>,
    },
}

/// Waiters in one lane need the same replicas, so only its head is ever examined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Lane {
    replicas: Replicas,
    /// Whether they need their class's gates to open too.
    is_gated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Replicas {
    /// Any of a group of replicas, by its index.
    Shared(usize),
    One(Slot),
}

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
    paused_until: Time,
}

impl Scheduler {
    /// A scheduler that grants nothing before `start`, so that all filters can send their tickets.
    pub fn new(admission: Admission, start: Time) -> Self {
        Self {
            queues: admission
                .classes
                .profiles()
                .iter()
                .map(Queue::new)
                .collect(),
            admission,
            capacity: Capacity::default(),
            budgets: Budgets::default(),
            held: HashMap::new(),
            gated: 0,
            next_queue: 0,
            groups: Vec::new(),
            warm_waits: BTreeSet::new(),
            paused_until: start,
        }
    }

    /// Takes an event, and adds what follows from it to `actions`.
    pub fn handle(&mut self, now: Time, event: Event, actions: &mut Vec<Action>) {
        let mut arrivals = Vec::new();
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
                for ticket in queue.tickets {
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
                if self.capacity.adopt(membership) {
                    self.regroup(now);
                }
            }
            Event::Configured(admission) if admission != self.admission => {
                self.configure(admission, now)
            }
            Event::Allowances(allowances) => self.budgets.allowances = allowances,
            Event::Configured(_) | Event::Timer => {}
        }
        while let Some(&(_, id)) = self.warm_waits.first().filter(|(until, _)| *until <= now) {
            self.warm_waits.pop_first();
            self.change_lane(id, now);
        }
        self.drain(now, actions);
        for id in arrivals {
            self.arrive(id, now, actions);
        }
        // Subsets come and go, and each leaves a group behind.
        if self.groups.len() > SPARE_GROUPS + 2 * self.held.len() {
            self.regroup(now);
        }
    }

    /// When to send [`Event::Timer`], if nothing else happens first.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        if self.queues.iter().all(Queue::is_empty) {
            return None;
        }
        let pause = Some(self.paused_until).filter(|until| *until > now);
        let warm_wait = self.warm_waits.first().map(|(until, _)| *until);
        [pause, warm_wait, self.capacity.next_change(now)]
            .into_iter()
            .flatten()
            .min()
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
            },
        );
    }

    /// A request that can start at once passes its class's limits and is not charged to it.
    fn arrive(&mut self, id: TicketId, now: Time, actions: &mut Vec<Action>) {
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
        let must_follow = rules.has_threshold() && queue.usage(class.class).requests > 0;
        let opening = opening(
            &self.admission,
            (&self.capacity, &self.budgets),
            &self.groups,
            class,
            waiter.lane,
            now,
        );
        match opening.filter(|_| !must_follow) {
            // Only the pause holds it up, which is no reason to meet a limit.
            Some(_) if now < self.paused_until => return self.enqueue(id, now),
            Some(slot) => return self.grant(id, slot, false, now, actions),
            None => {}
        }
        let workers = self
            .capacity
            .fleet
            .serving(ticket.model.as_deref())
            .map_or(0, <[Slot]>::len);
        let limit = match queue.check_limits(class.class, workers as u64) {
            _ if ticket.declines_to_wait && opening.is_none() => None,
            // The limits scale with the fleet, so an empty pool would have room for no one.
            Err(reached) if workers > 0 => Some(ClassLimit {
                class: rules.name.clone(),
                kind: reached.kind.as_str().into(),
                reason: reached.kind.reason().into(),
                current: reached.current,
                limit: reached.limit,
            }),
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
            let next = self
                .queues
                .get_mut(self.next_queue)
                .and_then(|queue| queue.pop(now, |class, lane| opening(class, lane).is_some()));
            match next.and_then(|(id, waiter)| Some((id, opening(waiter.class, waiter.lane)?))) {
                Some((id, slot)) => {
                    self.grant(id, slot, true, now, actions);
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
        self.capacity.grant(slot, held.ticket.uncached_tokens());
        self.budgets.grant(held.class, &held.ticket);
        actions.push(Action::Grant {
            ticket: id,
            slot,
            class: held.class,
            waited: now.since(held.ticket.arrived()),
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
        if std::mem::replace(&mut held.was_returned, true) {
            self.paused_until = self.paused_until.max(now + DISAGREEMENT_PAUSE);
        }
        if !held.was_charged {
            self.enqueue(id, now);
        } else if let Some((class, waiter)) = self.waiter(id, now)
            && let Some(queue) = self.queue(class)
        {
            queue.refund(id, waiter);
        }
    }

    fn end(&mut self, id: TicketId) {
        let Some(held) = self.held.remove(&id) else {
            return;
        };
        self.warm_waits.remove(&(held.warm_until, id));
        self.gated -= usize::from(held.ticket.is_gated);
        if let Some(slot) = held.granted {
            self.capacity.settle(slot, held.ticket.uncached_tokens());
            self.budgets.settle(held.class, &held.ticket);
        } else if let Some(queue) = self.queue(held.class) {
            queue.remove(id);
        }
    }

    fn configure(&mut self, admission: Admission, now: Time) {
        self.queues = admission
            .classes
            .profiles()
            .iter()
            .map(Queue::new)
            .collect();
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

    fn regroup(&mut self, now: Time) {
        self.groups.clear();
        self.waiting()
            .into_iter()
            .for_each(|id| self.change_lane(id, now));
    }

    fn change_lane(&mut self, id: TicketId, now: Time) {
        if let Some((class, waiter)) = self.waiter(id, now)
            && let Some(queue) = self.queue(class)
        {
            queue.move_to_lane(id, waiter.lane);
        }
    }

    /// A ticket as its queue should have it now.
    fn waiter(&mut self, id: TicketId, now: Time) -> Option<(ClassId, Waiter<Lane>)> {
        let Held {
            ticket,
            class,
            warm_until,
            ..
        } = self.held.get(&id)?;
        let serving = self.capacity.fleet.serving(ticket.model.as_deref());
        let mut serving = Cow::Borrowed(serving.unwrap_or_default());
        if !ticket.subset.is_empty() {
            serving
                .to_mut()
                .retain(|slot| ticket.subset.binary_search(&u32::from(*slot)).is_ok());
        }
        let is_kept = |slot: &Slot| {
            serving.contains(slot)
                && (ticket.patience_micros == 0
                    || (now < *warm_until && self.capacity.answers(*slot)))
        };
        let replicas = match ticket.slot.map(|slot| slot as Slot).filter(is_kept) {
            Some(slot) => Replicas::One(slot),
            None => Replicas::Shared(
                self.groups
                    .iter()
                    .position(|group| **group == *serving)
                    .unwrap_or_else(|| {
                        self.groups.push(serving.to_vec());
                        self.groups.len() - 1
                    }),
            ),
        };
        let waiter = Waiter {
            class: class.class,
            lane: Lane {
                replicas,
                is_gated: ticket.is_gated,
            },
            tenant: ticket.tenant,
            arrived: ticket.arrived(),
            raw: ticket.tokens,
            cached: ticket.cached_tokens,
            priority: ticket.priority,
            strict_priority: ticket.strict_priority,
            handicap: Duration::from_micros(ticket.handicap_micros),
        };
        Some((*class, waiter))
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

fn classify(admission: &Admission, ticket: &Ticket) -> ClassId {
    admission.classes.classify(
        ticket.model.as_deref(),
        ticket.class_hint.as_deref(),
        ticket.uncached_tokens(),
    )
}

/// A replica on which a waiter of this class and lane could start.
fn opening(
    admission: &Admission,
    (capacity, budgets): (&Capacity, &Budgets),
    groups: &[Vec<Slot>],
    class: ClassId,
    lane: Lane,
    now: Time,
) -> Option<Slot> {
    if lane.is_gated && !budgets.is_open(&admission.gates, class, capacity.replicas()) {
        return None;
    }
    let slots = match &lane.replicas {
        Replicas::Shared(group) => groups.get(*group)?,
        Replicas::One(slot) => std::slice::from_ref(slot),
    };
    capacity.opening(slots, Threshold::of(admission, class), now)
}
