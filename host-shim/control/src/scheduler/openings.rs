//! Whether a waiter could start now. Every reason to wait that the scheduler knows is in [`Openings::find`].

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::{Admission, PoolConfig};
use warmpath_core::model::messages::Ticket;
use warmpath_core::model::{ClassId, Slot};

use super::budgets::Budgets;
use super::capacity::Capacity;
use super::parking::Parking;
use crate::spare_capacity::{Room, SpareCapacity, TicketId};

/// Waiters with the same needs share a lane. Only its head is examined, and a lane that is blocked
/// holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane {
    replicas: Replicas,
    /// Whether the waiters also need their class's gates to open.
    is_gated: bool,
    /// Whether they also need room in the replica's cache.
    is_parked: bool,
    /// Whether they are batch work that has waited for its warm replica long enough to take an idle one.
    may_move: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Replicas {
    /// Any replica of the group at this index.
    Group(usize),
    One(Slot),
}

#[derive(Debug)]
pub struct Openings {
    pub capacity: Capacity,
    pub budgets: Budgets,
    pub parking: Parking<TicketId>,
    pub spare: SpareCapacity,
    /// How many batch requests wait for no replica in particular.
    pub cold_batch: usize,
    /// The distinct sets of replicas that serve the waiters' models.
    pub groups: Vec<Vec<Slot>>,
}

impl Openings {
    pub fn new(config: Arc<PoolConfig>) -> Self {
        Self {
            capacity: Capacity::new(config),
            budgets: Budgets::default(),
            parking: Parking::new(),
            spare: SpareCapacity::default(),
            cold_batch: 0,
            groups: Vec::new(),
        }
    }

    pub fn classify(&self, ticket: &Ticket) -> ClassId {
        let (model, hint) = (ticket.model.as_deref(), ticket.class_hint.as_deref());
        let classes = &self.capacity.config.admission.classes;
        match ticket.is_batch {
            true => classes.classify_batch(model, hint),
            false => classes.classify(model, hint, ticket.uncached_tokens()),
        }
    }

    /// The lane of a ticket that waits for its warm replica, if it has one, until `warm_until`.
    pub fn lane(&mut self, ticket: &Ticket, warm_until: Time, now: Time) -> Lane {
        let fleet = &self.capacity.fleet;
        let mut serving = Cow::Borrowed(fleet.slots(ticket.model.as_deref()));
        if !ticket.subset.is_empty() {
            let is_named = |slot: &Slot| ticket.subset.binary_search(&u32::from(*slot)).is_ok();
            serving.to_mut().retain(is_named);
        }
        let is_patient = now < warm_until;
        let is_worth_waiting = |slot| match ticket.is_batch {
            true => self.capacity.is_healthy(slot, now),
            false => is_patient && fleet.member(slot).is_some_and(|member| member.reachable),
        };
        let is_kept = |slot: &Slot| {
            serving.contains(slot) && (ticket.patience_micros == 0 || is_worth_waiting(*slot))
        };
        let known = || self.groups.iter().position(|group| **group == *serving);
        let one = ticket.slot.map(|slot| slot as Slot).filter(is_kept);
        let replicas = one
            .map(Replicas::One)
            .or_else(|| known().map(Replicas::Group));
        let replicas = replicas.unwrap_or_else(|| {
            self.groups.push(serving.into_owned());
            Replicas::Group(self.groups.len() - 1)
        });
        Lane {
            replicas,
            is_gated: ticket.is_gated,
            is_parked: ticket.room.is_some(),
            may_move: ticket.is_batch && ticket.patience_micros > 0 && !is_patient,
        }
    }

    /// A replica on which the ticket at the head of this lane could start.
    pub fn find(&self, class: ClassId, lane: Lane, ticket: &Ticket, now: Time) -> Option<Slot> {
        let Capacity { config, fleet, .. } = &self.capacity;
        let is_shut = |check| self.budgets.room(check, fleet.size()) == Some(0);
        if lane.is_gated {
            let (model, hint) = (ticket.model.as_deref(), ticket.class_hint.as_deref());
            let Admission { classes, gates, .. } = &config.admission;
            let unmarked = classes.classify(model, hint, ticket.uncached_tokens());
            if gates.of_request([class, unmarked], true).any(is_shut) {
                return None;
            }
        }
        let slots = match &lane.replicas {
            Replicas::Group(group) => &self.groups[*group],
            Replicas::One(slot) => std::slice::from_ref(slot),
        };
        if ticket.is_batch {
            let rooms = self.spare.rooms(slots, ticket.uncached_tokens(), now);
            let own = self.capacity.batch_opening(rooms, class, ticket, now);
            let may_move = lane.may_move && self.cold_batch == 0;
            return own.or_else(|| may_move.then(|| self.idle_replica(class, ticket, now))?);
        }
        let room = ticket.room.as_ref();
        let need = room.map(|room| self.parking.need(room.tokens));
        self.capacity.opening(slots, class, need, now)
    }

    /// A dedicated replica with room. Nothing else waits for it, so a prefill there takes from no other work.
    fn idle_replica(&self, class: ClassId, ticket: &Ticket, now: Time) -> Option<Slot> {
        let slots = self.capacity.fleet.slots(ticket.model.as_deref());
        let rooms = self.spare.rooms(slots, ticket.tokens, now);
        let idle = rooms.filter(|(slot, room)| {
            *room != Room::Shared
                && (ticket.subset.is_empty() || ticket.subset.contains(&u32::from(*slot)))
        });
        self.capacity.batch_opening(idle, class, ticket, now)
    }

    /// A grant counts as load until it is settled.
    pub fn grant(&mut self, slot: Slot, class: ClassId, ticket: &Ticket, waited: Duration) {
        self.capacity.grant(slot, ticket, waited);
        self.budgets.grant(class, ticket);
        self.spare.count_grant(slot, ticket.is_batch.into());
        if let Some(room) = &ticket.room {
            self.parking.charge(room.tokens);
        }
    }

    /// Parks a ticket that asks for room, unless its conversation has room already. Returns the
    /// time from which the ticket has waited. The error is a `Retry-After`.
    pub fn park(&mut self, id: TicketId, ticket: &mut Ticket, now: Time) -> Result<Time, Duration> {
        let arrived = ticket.arrived();
        let Some(room) = &ticket.room else {
            return Ok(arrived);
        };
        let conversations = &mut self.capacity.conversations;
        let home = conversations.arrive(&room.prompt, ticket.cached_tokens, arrived);
        let ttl = conversations.ttl();
        let Some((home, ttl)) = home
            .filter(|it| self.capacity.is_healthy(*it, now))
            .zip(ttl)
        else {
            return self.parking.enter(id, ticket, room, now);
        };
        ticket.room = None;
        if ticket.slot.is_none() {
            (ticket.slot, ticket.patience_micros) = (Some(home.into()), ttl.as_micros() as u64);
        }
        Ok(arrived)
    }

    /// A grant was booked, and so is in its filter's report, or came to nothing.
    pub fn settle(&mut self, slot: Slot, class: ClassId, ticket: &Ticket) {
        self.capacity.settle(slot, ticket);
        self.budgets.settle(class, ticket);
        self.spare.count_grant(slot, -i32::from(ticket.is_batch));
    }
}
