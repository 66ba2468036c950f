//! A pool's replicas: which exist, in which slots, and what each change to one of them calls for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::BitOrAssign;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use warmpath_core::Time;
use warmpath_core::config::{PoolConfig, ReplicaConfig, ReplicaUrl};
use warmpath_core::model::messages::{AttemptRecord, Membership, ReplicaLoad, Traffic};
use warmpath_core::model::{MAX_REPLICAS, ReplicaId, Slot};

use crate::engine::{MAX_RANKS, Observation, ProbeOutcome};
use crate::replica::{Contact, Replica};

/// A removed replica keeps its slot at least this long, until no filter can still book it.
const REMOVAL_DELAY: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Replicas {
    /// What the pool has yet to act on.
    pub changes: Changes,
    /// The replicas to poll ahead of their interval.
    pub to_poll: Vec<ReplicaId>,
    by_slot: BTreeMap<Slot, Replica>,
    /// The ranks of the engines that have said that they have several.
    ranks: HashMap<ReplicaUrl, Vec<u32>>,
    /// The latest generation of each slot.
    generations: HashMap<Slot, u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Changes {
    /// The membership may be out of date.
    pub membership: bool,
    /// The drivers may have to start or stop polls, probes or subscriptions.
    pub jobs: bool,
}

impl Changes {
    const ALL: Self = Self {
        membership: true,
        jobs: true,
    };
}

impl BitOrAssign for Changes {
    fn bitor_assign(&mut self, more: Self) {
        self.membership |= more.membership;
        self.jobs |= more.jobs;
    }
}

impl Replicas {
    /// Keeps the ids of an earlier shim's members, on which the filters' tables rest.
    pub fn inherit(targets: &[ReplicaConfig], membership: &Membership, now: Time) -> Self {
        let by_url: HashMap<_, _> = targets
            .iter()
            .map(|target| (target.url.to_string(), target))
            .collect();
        let mut replicas = Self::default();
        for member in &membership.members {
            let slot = member.id().slot;
            replicas.generations.insert(slot, member.generation);
            if let Some(&target) = by_url.get(&member.url) {
                let replica = Replica::inherit(target.clone(), member, membership, now);
                replicas
                    .ranks
                    .entry(target.url.clone())
                    .or_default()
                    .extend(replica.rank);
                replicas.by_slot.insert(slot, replica);
            }
        }
        replicas
            .ranks
            .values_mut()
            .for_each(|ranks| ranks.sort_unstable());
        replicas
    }

    /// In order of slot.
    pub fn iter(&self) -> impl Iterator<Item = &Replica> + Clone {
        self.by_slot.values()
    }

    /// The replicas that the source has not removed.
    pub fn present(&self) -> impl Iterator<Item = &Replica> {
        self.iter().filter(|replica| replica.removed_at.is_none())
    }

    pub fn are_all_polled(&self) -> bool {
        self.present()
            .all(|replica| replica.health.contact != Contact::NotYet)
    }

    /// By its slot, as messages give it.
    pub fn get(&self, slot: u32) -> Option<&Replica> {
        self.by_slot.get(&Slot::try_from(slot).ok()?)
    }

    pub fn get_mut(&mut self, id: ReplicaId) -> Option<&mut Replica> {
        self.by_slot
            .get_mut(&id.slot)
            .filter(|replica| replica.id == id)
    }

    /// Takes the ranks that an engine says it has. Returns whether they are new.
    pub fn set_ranks(&mut self, id: ReplicaId, ranks: &[u32]) -> bool {
        let url = &self.by_slot[&id.slot].config.url;
        let is_new = ranks != self.ranks.get(url).map_or(&[][..], Vec::as_slice);
        if is_new {
            self.ranks.insert(url.clone(), ranks.to_vec());
        }
        is_new
    }

    /// Takes a poll's result. A replica that joins a pool that `is_serving` has to warm up.
    pub fn observe(
        &mut self,
        id: ReplicaId,
        observation: Observation,
        hang_timeout: Duration,
        is_serving: bool,
        now: Time,
    ) {
        let view = |replica: &Replica| {
            let contact = std::mem::discriminant(&replica.health.contact);
            (replica.member(&[], true), contact, replica.event_source())
        };
        let mut changes = Changes::default();
        self.update(id, |replica| {
            let (before, restarts) = (view(replica), replica.restarts);
            let is_new = matches!(replica.health.contact, Contact::NotYet | Contact::Dead(_));
            replica.observe(observation, hang_timeout, now);
            let health = &mut replica.health;
            let is_dead = matches!(health.contact, Contact::Dead(_));
            health.dead_since = is_dead.then_some(health.dead_since.unwrap_or(now));
            if is_serving && (is_new || replica.restarts > restarts) {
                replica.joined_at = Some(now);
            }
            let after = view(replica);
            changes.membership = after != before;
            // Probes and subscriptions rest on the address, the models and the last restart.
            changes.jobs =
                changes.membership && (replica.wants_probe() || before.2.or(after.2).is_some());
        });
        self.changes |= changes;
    }

    pub fn probed(&mut self, id: ReplicaId, outcome: ProbeOutcome, now: Time) {
        self.update(id, |replica| replica.health.hangs.probed(outcome, now));
    }

    /// Returns whether `load` has told the last thing that was unknown of the replica's cache.
    pub fn set_booked(&mut self, id: ReplicaId, load: ReplicaLoad, now: Time) -> bool {
        let mut is_new = false;
        self.update(id, |replica| {
            let was_known = replica.cache_spec().is_some();
            replica.set_booked(load, now);
            is_new = !was_known && replica.cache_spec().is_some();
        });
        is_new
    }

    pub fn add_traffic(&mut self, slot: u32, traffic: &Traffic, now: Time) {
        let Some(replica) = self.get(slot) else {
            return;
        };
        let id = replica.id;
        if replica.is_reachable() && (traffic.reentries > 0 || traffic.failures > 0) {
            self.to_poll.push(id);
        }
        self.update(id, |replica| replica.add_traffic(traffic, now));
    }

    /// `is_answered` says that the attempt brought its request's answer.
    pub fn note_attempt(&mut self, attempt: &AttemptRecord, is_answered: bool, now: Time) {
        let slot = attempt
            .label
            .slot
            .and_then(|slot| Slot::try_from(slot).ok());
        if let Some(replica) = slot.and_then(|slot| self.by_slot.get_mut(&slot)) {
            replica.failures.note(attempt, is_answered, now);
        }
    }

    /// A call of the shim's own may have changed an engine's models, or emptied its cache.
    pub fn called(&mut self, url: &ReplicaUrl, cleared_cache: bool, now: Time) {
        for replica in self
            .by_slot
            .values_mut()
            .filter(|replica| replica.config.url == *url)
        {
            self.to_poll.push(replica.id);
            if cleared_cache {
                replica.forget_cache(now);
                self.changes = Changes::ALL;
            }
        }
    }

    /// Does what time alone calls for.
    pub fn tick(&mut self, hang_timeout: Duration, now: Time) {
        self.by_slot.retain(|_, replica| {
            replica.log_failures(now);
            let hangs = &replica.health.hangs;
            if hangs.wants_poll(replica.hang_limits(hang_timeout), now) {
                self.to_poll.push(replica.id);
            }
            // In time, a frozen replica becomes a last resort.
            self.changes.membership |= hangs.is_frozen();
            let removed_at = replica.removed_at;
            removed_at.is_none_or(|at| now.since(at) < REMOVAL_DELAY || replica.booked.requests > 0)
        });
    }

    /// Makes the replicas those of `targets`. Replicas that stay keep their slots and state.
    pub fn reconcile(
        &mut self,
        pool: &PoolConfig,
        targets: &[ReplicaConfig],
        drained: &BTreeSet<String>,
        now: Time,
    ) {
        self.changes = Changes::ALL;
        let urls = HashSet::<_>::from_iter(targets.iter().map(|target| &target.url));
        self.ranks.retain(|url, _| urls.contains(url));
        let mut known = HashMap::new();
        for replica in self.by_slot.values_mut() {
            replica.removed_at.get_or_insert(now);
            known
                .entry((replica.config.url.clone(), replica.rank))
                .or_insert(replica.id.slot);
        }
        let mut added = Vec::new();
        for target in targets {
            let target = pool.complete(target.clone());
            let ranks = self.ranks_of(&target);
            for (&rank, index) in ranks.iter().zip(0..) {
                let slot = known.get(&(target.url.clone(), rank));
                let replica = match slot.and_then(|slot| self.by_slot.get_mut(slot)) {
                    Some(replica) => replica,
                    None => added.push_mut(Replica::new(target.clone(), ReplicaId::default())),
                };
                // A new id at the same URL is a new engine.
                if target.id != replica.config.id {
                    replica.restarted(now);
                    replica.joined_at = Some(now);
                    self.to_poll.push(replica.id);
                }
                (replica.config, replica.removed_at) = (target.clone(), None);
                (replica.rank, replica.local_rank) = (rank, rank.map(|_| index));
                replica.ranks = ranks.len() as u32;
                replica.is_drained =
                    !drained.is_empty() && drained.contains(&target.url.to_string());
            }
        }
        for (slot, mut replica) in self.free_slots(added.len()).into_iter().zip(added) {
            // From the clock, so that it also exceeds the generations of earlier shims.
            let generation = self.generations.entry(slot).or_default();
            *generation = generation
                .saturating_add(1)
                .max(now.since(Time::default()).as_secs() as u32);
            (replica.id.slot, replica.id.generation) = (slot, *generation);
            self.by_slot.insert(slot, replica);
        }
        // A replica that only stood in until its engine's ranks were known was never sent anything.
        self.by_slot
            .retain(|_, replica| replica.removed_at.is_none() || replica.address.is_some());
    }

    /// Makes a change that may take a replica out of service or bring it back, and logs that.
    fn update(&mut self, id: ReplicaId, change: impl FnOnce(&mut Replica)) {
        let Some(replica) = self.get_mut(id) else {
            return;
        };
        let view = |replica: &Replica| (replica.health.hangs.epoch, replica.wants_probe());
        let (before, problem) = (view(replica), replica.health.problem());
        let was_lost = replica.health.outage().is_some();
        change(replica);
        let is_lost = replica.health.outage().is_some();
        match replica.health.problem() {
            // The cause of an outage may change with each poll.
            current if current == problem || (is_lost && was_lost) => {}
            Some(cause) if is_lost => {
                tracing::warn!("{} is left out until it answers: {cause}", replica.label())
            }
            Some(cause) => tracing::warn!("{} is left out: {cause}", replica.label()),
            None if was_lost => tracing::info!("{} answers", replica.label()),
            None => tracing::info!("{} is back in service", replica.label()),
        }
        if view(replica) != before {
            self.changes = Changes::ALL;
        }
    }

    /// Each rank is a replica of its own.
    fn ranks_of(&self, target: &ReplicaConfig) -> Vec<Option<u32>> {
        let found = self.ranks.get(&target.url).cloned().unwrap_or_default();
        let ranks = match target.data_parallel_size {
            Some(size) => {
                // One node of several starts at its own first rank.
                let first = found.first().copied().unwrap_or(0);
                let count = u32::from(size.get()) as usize;
                (first..u32::MAX).take(count.min(MAX_RANKS)).collect()
            }
            None => found,
        };
        match ranks.len() {
            ..2 => vec![None],
            _ => ranks.into_iter().map(Some).collect(),
        }
    }

    /// The slots of removed replicas come last.
    fn free_slots(&self, count: usize) -> Vec<Slot> {
        let unused = (0..MAX_REPLICAS as Slot).filter(|slot| !self.by_slot.contains_key(slot));
        let removed = self.iter().filter(|replica| replica.removed_at.is_some());
        unused
            .chain(removed.map(|replica| replica.id.slot))
            .take(count)
            .collect()
    }
}
