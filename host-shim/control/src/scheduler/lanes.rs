//! Waiters that need the same replicas share a lane, so one that is blocked holds up no others.

use std::borrow::Cow;
use std::time::Duration;

use super::{Budgets, Capacity, Held, Scheduler, TicketId};
use crate::queue::Waiter;
use warmpath_core::Threshold;
use warmpath_core::Time;
use warmpath_core::config::Admission;
use warmpath_core::model::{ClassId, Slot};

/// Only its head is ever examined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Lane {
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

impl Scheduler {
    /// A ticket as its queue should have it now.
    pub(super) fn waiter(&mut self, id: TicketId, now: Time) -> Option<(ClassId, Waiter<Lane>)> {
        let Held {
            ticket,
            class,
            warm_until,
            ..
        } = self.held.get(&id)?;
        let mut serving = Cow::Borrowed(self.capacity.fleet.slots(ticket.model.as_deref()));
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

    pub(super) fn regroup(&mut self, now: Time) {
        self.groups.clear();
        self.waiting()
            .into_iter()
            .for_each(|id| self.change_lane(id, now));
    }

    pub(super) fn change_lane(&mut self, id: TicketId, now: Time) {
        if let Some((class, waiter)) = self.waiter(id, now)
            && let Some(queue) = self.queue(class)
        {
            queue.move_to_lane(id, waiter.lane);
        }
    }
}

/// A replica on which a waiter of this class and lane could start.
pub(super) fn opening(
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
