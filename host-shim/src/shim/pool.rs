//! One pool in the shim: its replicas, and the membership and readings that follow from them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::{PoolConfig, ReplicaUrl};
use warmpath_core::fleet::{ReplicaId, Slot};
use warmpath_core::link::{ForeignLoad, Member, Membership, PoolReport, Readings, ReplicaLoad};
use warmpath_core::scheduler::Event;

use super::mirror::Mirror;
use super::queue::Queue;
use super::replica::{Contact, Replica};
use super::token_ratio::{self, PromptCounts};
use crate::engine::Observation;

/// How long a new set of replicas waits for its slowest member's first poll.
const FIRST_POLL_PATIENCE: Duration = Duration::from_secs(3);
/// The most model names remembered, counting those that no replica serves any more.
const MAX_REMEMBERED_MODELS: usize = 10_000;

#[derive(Debug)]
pub struct Pool {
    pub config: PoolConfig,
    pub replicas: BTreeMap<Slot, Replica>,
    pub mirror: Mirror,
    pub queue: Queue,
    /// Every model that is declared or was ever served.
    pub models: BTreeSet<String>,
    pub bytes_per_token: BTreeMap<String, f64>,
    generations: HashMap<Slot, u32>,
    configured_at: Time,
    /// The last one drawn up.
    membership: Membership,
}

impl Pool {
    /// A pool that keeps the ids and facts in `inherited`, on which the filters' tables rest.
    pub fn new(config: PoolConfig, inherited: Membership, now: Time) -> Self {
        let by_url: HashMap<&str, &Member> = inherited
            .members
            .iter()
            .map(|member| (&*member.url, member))
            .collect();
        let kept = config.replicas.iter().filter_map(|replica| {
            let member = by_url.get(&*replica.url.to_string())?;
            Some((member.id().slot, Replica::inherit(replica.clone(), member)))
        });
        let mut pool = Self {
            replicas: kept.collect(),
            mirror: Mirror::default(),
            queue: Queue::new(&config, now),
            models: inherited.models.iter().cloned().collect(),
            bytes_per_token: BTreeMap::new(),
            generations: inherited
                .members
                .iter()
                .map(|member| (member.id().slot, member.generation))
                .collect(),
            configured_at: now,
            membership: Membership {
                version: inherited.version,
                ..Membership::default()
            },
            config: config.clone(),
        };
        pool.configure(config, now);
        pool
    }

    /// Replicas that stay keep their slots and facts.
    pub fn configure(&mut self, config: PoolConfig, now: Time) {
        let mut previous: HashMap<ReplicaUrl, Replica> = std::mem::take(&mut self.replicas)
            .into_values()
            .map(|replica| (replica.config.url.clone(), replica))
            .collect();
        let mut added = Vec::new();
        for wanted in config.replicas.iter().cloned() {
            match previous.remove(&wanted.url) {
                Some(mut replica) => {
                    replica.config = wanted;
                    self.replicas.insert(replica.id.slot, replica);
                }
                None => added.push(wanted),
            }
        }
        let free: Vec<Slot> = (0..)
            .filter(|slot| !self.replicas.contains_key(slot))
            .take(added.len())
            .collect();
        for (slot, wanted) in free.into_iter().zip(added) {
            // From the clock, so that it also exceeds those of shims that came before.
            let generation = self.generations.entry(slot).or_default();
            *generation = (*generation + 1).max(now.since(Time::default()).as_secs() as u32);
            self.replicas.insert(
                slot,
                Replica::new(
                    wanted,
                    ReplicaId {
                        slot,
                        generation: *generation,
                    },
                ),
            );
        }
        self.queue
            .handle(Event::Configured(config.admission.clone()), now);
        self.config = config;
        self.configured_at = now;
    }

    /// Takes a poll's result, and tells whether the membership may have changed.
    pub fn observe(&mut self, id: ReplicaId, observation: Observation) -> bool {
        let Some(replica) = self
            .replicas
            .get_mut(&id.slot)
            .filter(|replica| replica.id == id)
        else {
            return false;
        };
        let before = replica.member(&[], true);
        replica.observe(observation, self.mirror.load(id).requests);
        before.is_none() || replica.member(&[], true) != before
    }

    pub fn report(&mut self, filter: u64, table: u64, report: PoolReport, now: Time) {
        let mut loads = Vec::new();
        for page in &report.pages {
            if !self.mirror.update(table, page) {
                continue;
            }
            for load in &page.replicas {
                if let Some(replica) = self.replicas.get_mut(&(load.slot as Slot)) {
                    let load = self.mirror.load(replica.id);
                    replica.booked(load.requests);
                    loads.push(load);
                }
            }
        }
        self.queue.handle(
            Event::Report {
                filter,
                loads,
                queue: report.queue,
            },
            now,
        );
        for (slot, traffic) in &report.traffic {
            if let Some(replica) = self.replicas.get_mut(&(*slot as Slot)) {
                replica.sent(traffic);
            }
        }
    }

    /// A filter left. So did its Envoy, if `table` is given.
    pub fn detach(&mut self, filter: u64, table: Option<u64>, now: Time) {
        self.queue.handle(Event::FilterGone(filter), now);
        if let Some(table) = table {
            self.mirror.forget(table);
            let loads: Vec<ReplicaLoad> = self
                .replicas
                .values()
                .map(|replica| self.mirror.load(replica.id))
                .collect();
            self.queue.handle(
                Event::Report {
                    filter,
                    loads,
                    queue: Default::default(),
                },
                now,
            );
        }
    }

    /// The current membership. `None` until there has been time to hear from the replicas, so that
    /// filters are never told of an empty pool that was not confirmed.
    pub fn membership(&mut self, now: Time) -> Option<&Membership> {
        let all_polled = self
            .replicas
            .values()
            .all(|replica| replica.contact != Contact::NotYet);
        if all_polled || now.since(self.configured_at) >= FIRST_POLL_PATIENCE {
            self.draw_up_membership(now);
        }
        (!self.membership.pool.is_empty()).then_some(&self.membership)
    }

    pub fn readings(&mut self) -> Readings {
        let mut counts: BTreeMap<&String, Vec<PromptCounts>> = BTreeMap::new();
        for replica in self.replicas.values() {
            for model in replica.models().unwrap_or_default() {
                counts.entry(model).or_default().push(replica.prompts);
            }
        }
        self.bytes_per_token
            .retain(|model, _| counts.contains_key(model));
        for (model, counts) in counts {
            if let Some(ratio) = token_ratio::bytes_per_token(counts.into_iter()) {
                self.bytes_per_token.insert(model.clone(), ratio);
            }
        }
        let loaded = self
            .replicas
            .values()
            .filter(|replica| replica.foreign != ForeignLoad::default());
        Readings {
            pool: self.config.name.clone(),
            foreign: loaded
                .map(|replica| (replica.id.slot.into(), replica.foreign))
                .collect(),
            bytes_per_token: self.bytes_per_token.clone(),
        }
    }

    fn draw_up_membership(&mut self, now: Time) {
        if self.models.len() > MAX_REMEMBERED_MODELS {
            self.models.clear();
        }
        let served = self.replicas.values().filter_map(Replica::models).flatten();
        self.models
            .extend(served.chain(&self.config.models).cloned());

        // Envoy tells hosts apart by address alone.
        let mut addresses: HashSet<Option<SocketAddr>> = HashSet::new();
        let (distinct, twins): (Vec<_>, Vec<_>) = self
            .replicas
            .values()
            .filter(|replica| replica.address.is_some())
            .partition(|replica| addresses.insert(replica.address));
        let members = distinct
            .iter()
            .filter_map(|replica| replica.member(&self.config.models, !self.models.is_empty()));
        let mut membership = Membership {
            pool: self.config.name.clone(),
            version: self.membership.version,
            members: members.collect(),
            models: self.models.iter().cloned().collect(),
        };
        if membership != self.membership {
            for twin in twins {
                tracing::warn!(
                    "{} is skipped: another replica has the same address",
                    twin.config.url
                );
            }
            membership.version = (membership.version + 1).max(now.as_nanos());
            self.queue
                .handle(Event::Membership(membership.clone()), now);
            self.membership = membership;
        }
    }
}
