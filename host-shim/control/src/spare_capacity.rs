//! Keeps batch work to the capacity that interactive requests can spare.
//!
//! A full replica does far more for each request that it slows than a shared one. So batch work first
//! gets whole replicas, for as long as the rest can serve the interactive load within the bound. What
//! is then left of the bound is a budget for batch requests on the shared replicas.

mod budget;
mod demand;
mod group;
mod replica;
mod steps;

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use warmpath_core::Time;
use warmpath_core::config::BatchSlowdown;
use warmpath_core::model::Slot;
use warmpath_core::model::messages::{BatchReading, BatchReport, Membership, Traffic};

pub use self::group::Conditions;
use self::group::Group;
pub use self::replica::{Observation, TicketId};
use self::replica::{Replica, Role};
use crate::peer_messages::PeerBatchLoad;

/// Filters keep sampling replies for this long after the last batch request, since more may come.
const MEMORY: Duration = Duration::from_secs(60);
/// A longer time between two reviews means that nothing was observed.
const MAX_REVIEW_SECONDS: f64 = 1.0;

/// The kind of room that a replica has for a batch request. The better kind comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    /// It may run up to this many requests.
    Dedicated {
        max_requests: u64,
    },
    Shared,
}

#[derive(Debug, Default)]
pub struct SpareCapacity {
    /// How many batch requests were evicted.
    pub evictions: u64,
    /// Whether any has waited since the shim started.
    pub was_used: bool,
    groups: Vec<Group>,
    /// The index of each group, by its base models.
    by_models: HashMap<Vec<String>, usize>,
    by_slot: HashMap<Slot, usize>,
    /// When a batch request last waited or ran.
    used_at: Option<Time>,
    reviewed_at: Time,
    is_urgent: bool,
}

impl SpareCapacity {
    /// Groups the replicas by their base models. A group keeps what it has learned while it has replicas.
    pub fn set_membership(&mut self, membership: &Membership) {
        let mut groups = Vec::from_iter(self.groups.drain(..).map(Some));
        let replicas = groups.iter_mut().flatten();
        let mut replicas =
            HashMap::<_, _>::from_iter(replicas.flat_map(|it| std::mem::take(&mut it.replicas)));
        let before = std::mem::take(&mut self.by_models);
        self.by_slot.clear();
        for member in &membership.members {
            let mut models = member.models.clone();
            models.retain(|model| !membership.adapters.contains_key(model));
            models.sort_unstable();
            let index = *self.by_models.entry(models).or_insert_with_key(|models| {
                let known = before.get(models).and_then(|index| groups[*index].take());
                self.groups.push(known.unwrap_or_default());
                self.groups.len() - 1
            });
            let slot = member.id().slot;
            let replica = (replicas.remove(&slot))
                .filter(|replica| replica.generation == member.generation)
                .unwrap_or_else(|| Replica::new(member.generation));
            self.groups[index].replicas.insert(slot, replica);
            self.by_slot.insert(slot, index);
        }
    }

    /// Whether a review should not wait for its usual time.
    pub fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.is_urgent)
    }

    /// A batch request has come to wait for the replica in `slot` and those like it.
    pub fn expect(&mut self, slot: Option<Slot>, now: Time) {
        (self.used_at, self.was_used) = (Some(now), true);
        let group = slot.and_then(|slot| self.group(slot));
        self.is_urgent |= group.is_some_and(Group::has_no_backlog);
    }

    /// Takes a filter's report.
    pub fn report(
        &mut self,
        filter: u64,
        traffic: &BTreeMap<u32, Traffic>,
        batch: Option<BatchReport>,
        now: Time,
    ) {
        for (slot, new) in traffic.iter().filter(|it| it.1.interactive_requests > 0) {
            let (slot, requests) = (*slot as Slot, new.interactive_requests);
            let arrived = |it: &mut Group| it.arrived(slot, requests, new.interactive_tokens, now);
            self.is_urgent |= self.group_mut(slot).is_some_and(arrived);
        }
        let Some(batch) = batch else { return };
        for request in &batch.requests {
            self.used_at = Some(now);
            let (id, slot) = ((filter, request.request), request.slot as Slot);
            match request.has_ended {
                true => self.replica_mut(slot).map(|replica| replica.end(id)),
                false => (self.group_mut(slot)).map(|group| group.start(id, request, now)),
            };
        }
        for sample in &batch.replies {
            if let Some(group) = self.group_mut(sample.slot as Slot) {
                group.replied(sample, now);
            }
        }
    }

    /// A filter's stream has ended. The filter reports its running requests again if it returns.
    pub fn disconnect(&mut self, filter: u64) {
        let replicas = (self.groups.iter_mut()).flat_map(|group| group.replicas.values_mut());
        replicas.for_each(|replica| replica.disconnect(filter));
    }

    /// Divides the replicas anew, and returns the batch requests to evict. `conditions` is asked
    /// about the slots of each group.
    pub fn review(
        &mut self,
        bound: BatchSlowdown,
        observe: impl Fn(Slot) -> Observation,
        conditions: impl Fn(&[Slot]) -> Conditions,
        now: Time,
    ) -> Vec<TicketId> {
        let since = std::mem::replace(&mut self.reviewed_at, now);
        let seconds = now.seconds_since(since).min(MAX_REVIEW_SECONDS);
        let mut evictions = Vec::new();
        for group in &mut self.groups {
            for (slot, replica) in &mut group.replicas {
                replica.observe(observe(*slot), now);
            }
            let conditions = conditions(&Vec::from_iter(group.replicas.keys().copied()));
            if conditions.batch_waits || group.replicas.values().any(|it| it.batch_requests() > 0) {
                self.used_at = Some(now);
            }
            group.review(bound, conditions, seconds, now);
            evictions.append(&mut group.evictions);
        }
        self.used_at.take_if(|at| now.since(*at) > MEMORY);
        self.evictions += evictions.len() as u64;
        evictions
    }

    /// The room that each of `slots` has for a batch request with so many tokens to prefill.
    pub fn rooms<'a>(
        &'a self,
        slots: &'a [Slot],
        uncached_tokens: u32,
        now: Time,
    ) -> impl Iterator<Item = (Slot, Room)> {
        let affords = Vec::from_iter(self.groups.iter().map(|it| it.affords(uncached_tokens)));
        slots.iter().filter_map(move |slot| {
            let index = *self.by_slot.get(slot)?;
            let group = &self.groups[index];
            let replica = group.replicas.get(slot)?;
            let room = match replica.role {
                Role::Dedicated => Some(Room::Dedicated {
                    max_requests: replica.max_requests(),
                }),
                Role::Shared if affords[index] => {
                    group.has_room_on(replica, now).then_some(Room::Shared)
                }
                _ => None,
            };
            Some((*slot, room?))
        })
    }

    /// Counts a grant for a batch request in, or out again.
    pub fn count_grant(&mut self, slot: Slot, change: i32) {
        if let Some(replica) = self.replica_mut(slot) {
            replica.granted = replica.granted.saturating_add_signed(change);
        }
    }

    /// The replicas that interactive requests avoid, in no order.
    pub fn dedicated(&self) -> impl Iterator<Item = Slot> {
        let replicas = self.groups.iter().flat_map(|group| &group.replicas);
        replicas.filter_map(|(slot, replica)| (!replica.is_shared()).then_some(*slot))
    }

    /// What the filters must know.
    pub fn reading(&self) -> Option<BatchReading> {
        let mut dedicated = Vec::from_iter(self.dedicated().map(u32::from));
        dedicated.sort_unstable();
        (self.used_at.is_some() || !dedicated.is_empty()).then_some(BatchReading { dedicated })
    }

    /// This proxy's batch work on the replica in `slot`, while the pool has any.
    pub fn load(&self, slot: Slot) -> Option<PeerBatchLoad> {
        let replica = self.used_at.and(self.group(slot))?.replicas.get(&slot)?;
        Some(PeerBatchLoad {
            requests: replica.batch_requests() as u32,
            pinned_tokens: replica.batch_tokens(),
            dedications: replica.is_set_aside().into(),
            proxies: 1,
        })
    }

    fn group(&self, slot: Slot) -> Option<&Group> {
        self.groups.get(*self.by_slot.get(&slot)?)
    }

    fn group_mut(&mut self, slot: Slot) -> Option<&mut Group> {
        self.groups.get_mut(*self.by_slot.get(&slot)?)
    }

    fn replica_mut(&mut self, slot: Slot) -> Option<&mut Replica> {
        self.group_mut(slot)?.replicas.get_mut(&slot)
    }
}
