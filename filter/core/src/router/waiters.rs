//! The requests that one worker holds for one pool, and what the shim has yet to hear of them.

use std::collections::BTreeSet;
use std::time::Duration;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::model::messages::{QueueReport, Ticket};
use crate::model::{ClassId, GateRefusal, Overload, Request, RequestId, Slot, Time, WaitCause};
use crate::placement::hints;

/// Shortest first with ageing: a request goes as if it had come this many of its own prefills later.
const AGEING: f64 = 10.0;
/// Takes a deferred request below every strict priority that a hint can give.
const DEFERRAL: i64 = 1 << 40;

/// A request and what was learned of it on arrival.
#[derive(Debug)]
pub(super) struct Waiter {
    pub request: Request,
    pub routing: hints::Routing,
    pub hints: hints::Waiting,
    pub wait: Wait,
    pub class: ClassId,
    pub arrived: Time,
    pub deadline: Time,
    /// It has passed the queue limits before, and keeps its place whatever they say now.
    pub is_admitted: bool,
    /// The limit that leaves it no room to wait. It stays only for the shim's yes or no.
    pub overflow: Option<Overload>,
}

/// Why a request must wait, as a decision found it.
#[derive(Clone, Debug)]
pub(super) struct Wait {
    pub cause: WaitCause,
    pub since: Time,
    /// The most that any of its replicas holds of it.
    pub cached_tokens: u32,
    /// The pool's typical speed, in tokens a second.
    pub prefill_rate: f64,
    /// The one replica that it needs: by a trusted hint, its stored response or its session.
    pub pin: Option<Slot>,
    /// The only replicas that will do: its subset's, or in a divided pool its groups'. Empty if any will.
    pub subset: Vec<Slot>,
    /// The gate that holds it.
    pub shut: Option<Box<GateRefusal>>,
    /// Whether that gate sent it to the back.
    pub is_deferred: bool,
}

impl Wait {
    /// A wait that began before any replica was looked at.
    pub fn undecided(cause: WaitCause, now: Time) -> Self {
        Self {
            cause,
            since: now,
            cached_tokens: 0,
            prefill_rate: 1.0,
            pin: None,
            subset: Vec::new(),
            shut: None,
            is_deferred: false,
        }
    }
}

impl Waiter {
    /// Whether it has come to the queue. Until then it waits for the fleet, or for an answer of the shim.
    pub fn has_ticket(&self) -> bool {
        self.wait.cause != WaitCause::FleetUnknown && !self.wait.cause.only_asks()
    }

    pub fn needs(&self) -> Needs {
        Needs {
            model: self.request.model.clone(),
            pin: self.wait.pin,
            subset: self.wait.subset.clone(),
            gates_of: (self.wait.cause == WaitCause::Gate).then_some(self.class),
        }
    }

    fn ticket(&self, id: RequestId, now: Time) -> Ticket {
        let Self {
            request,
            hints,
            wait,
            ..
        } = self;
        let (slot, patience) = match wait.cause {
            WaitCause::Warm { slot, patience }
                if wait.pin.is_none() && !hints.declines() && now < wait.since + patience =>
            {
                (
                    Some(slot),
                    (wait.since + patience)
                        .since(now)
                        .max(Duration::from_micros(1)),
                )
            }
            _ => (wait.pin, Duration::ZERO),
        };
        let prefill_seconds =
            f64::from(request.tokens.saturating_sub(wait.cached_tokens)) / wait.prefill_rate;
        Ticket {
            request: id,
            model: request.model.clone(),
            class_hint: self.routing.class.clone(),
            tokens: request.tokens,
            cached_tokens: wait.cached_tokens,
            tenant: hints.tenant,
            priority: hints.priority,
            strict_priority: hints.strict_priority - i64::from(wait.is_deferred) * DEFERRAL,
            is_gated: wait.cause == WaitCause::Gate,
            arrived_nanos: self.arrived.as_nanos(),
            handicap_micros: (AGEING * prefill_seconds * 1e6) as u64,
            slot: slot.map(u32::from),
            patience_micros: patience.as_micros() as u64,
            is_admitted: self.is_admitted,
            declines_to_wait: hints.declines(),
            subset: wait.subset.iter().copied().map(u32::from).collect(),
        }
    }
}

/// If one waiter finds no room, neither will others with the same.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Needs {
    model: Option<String>,
    pin: Option<Slot>,
    subset: Vec<Slot>,
    gates_of: Option<ClassId>,
}

#[derive(Debug, Default)]
pub(super) struct Waiters {
    by_id: HashMap<RequestId, Waiter>,
    /// Those with a ticket, by the replicas that they need.
    lanes: HashMap<Needs, BTreeSet<(Time, RequestId)>>,
    by_deadline: BTreeSet<(Time, RequestId)>,
    /// Those that wait for the fleet to be known.
    before_fleet: BTreeSet<(Time, RequestId)>,
    /// Those whose ticket has yet to go out.
    unsent: BTreeSet<(Time, RequestId)>,
    ended: Vec<RequestId>,
    returned: Vec<RequestId>,
}

impl Waiters {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: RequestId) -> Option<&Waiter> {
        self.by_id.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Waiter)> {
        self.by_id.iter().map(|(id, waiter)| (*id, waiter))
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Waiter> {
        self.by_id.get_mut(&id)
    }

    pub fn insert(&mut self, id: RequestId, waiter: Waiter) {
        let place = (waiter.arrived, id);
        self.by_deadline.insert((waiter.deadline, id));
        if waiter.wait.cause == WaitCause::FleetUnknown {
            self.before_fleet.insert(place);
        } else if waiter.has_ticket() {
            self.unsent.insert(place);
            self.lanes.entry(waiter.needs()).or_default().insert(place);
        }
        self.by_id.insert(id, waiter);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Waiter> {
        let waiter = self.by_id.remove(&id)?;
        let place = (waiter.arrived, id);
        if let Entry::Occupied(mut lane) = self.lanes.entry(waiter.needs()) {
            lane.get_mut().remove(&place);
            if lane.get().is_empty() {
                lane.remove();
            }
        }
        self.by_deadline.remove(&(waiter.deadline, id));
        self.before_fleet.remove(&place);
        if waiter.has_ticket() && !self.unsent.remove(&place) {
            self.ended.push(id);
        }
        Some(waiter)
    }

    /// Hands a grant back.
    pub fn decline_grant(&mut self, id: RequestId) {
        self.returned.push(id);
    }

    pub fn first_expired(&self, now: Time) -> Option<RequestId> {
        self.by_deadline
            .first()
            .filter(|(deadline, _)| *deadline <= now)
            .map(|(_, id)| *id)
    }

    /// In order of arrival: those that wait for the fleet, and if asked the first of each lane.
    pub fn foremost(&self, with_lanes: bool) -> BTreeSet<(Time, RequestId)> {
        let mut foremost = self.before_fleet.clone();
        if with_lanes {
            foremost.extend(self.lanes.values().filter_map(BTreeSet::first));
        }
        foremost
    }

    pub fn first_with(&self, needs: &Needs) -> Option<(Time, RequestId)> {
        self.lanes.get(needs)?.first().copied()
    }

    pub fn has_news(&self) -> bool {
        !self.unsent.is_empty() || !self.ended.is_empty() || !self.returned.is_empty()
    }

    pub fn take_report(&mut self, now: Time) -> QueueReport {
        let tickets = std::mem::take(&mut self.unsent)
            .into_iter()
            .filter_map(|(_, id)| {
                let waiter = self.by_id.get_mut(&id)?;
                let ticket = waiter.ticket(id, now);
                waiter.is_admitted = true;
                Some(ticket)
            });
        QueueReport {
            tickets: tickets.collect(),
            ended: std::mem::take(&mut self.ended),
            returned: std::mem::take(&mut self.returned),
            ..QueueReport::default()
        }
    }

    /// A new stream knows of no ticket.
    pub fn forget_reports(&mut self) {
        self.unsent = self.lanes.values().flatten().copied().collect();
        self.ended.clear();
        self.returned.clear();
    }
}
