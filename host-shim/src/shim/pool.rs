//! One pool in the shim: its replicas, what is booked on them, and who waits for them.

mod aliases;
mod caches;
mod deployment;
mod gates;
mod hangs;
mod membership;
mod models;
mod peers;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use warmpath_control::scheduler::{Event, Mirror};
use warmpath_core::Time;
use warmpath_core::config::{Autoscaling, PoolConfig, ReplicaUrl};
use warmpath_core::model::messages::{CacheChanges, ForeignLoad, Membership, PoolReport, Readings};
use warmpath_core::model::{ReplicaId, Slot};
use warmpath_core::policy::Indexer;

pub use self::caches::EventRecord;
use self::caches::TextRatios;
pub use self::deployment::Deployment;
use self::gates::GateRecords;
pub use self::membership::{Drawn, Standing};
use self::models::Models;
use self::peers::Peers;
use super::autoscaler::Autoscaler;
use super::decision::Decision;
use super::journal::Journal;
use super::load::{Load, Sample};
use super::queue::Queue;
use super::replica::{Contact, Replica};
use super::token_ratio::{self, PromptCounts};
use crate::discovery::protocol::LoadReport;
use crate::engine::{Listing, Observation};

#[derive(Debug)]
pub struct Pool {
    /// The document's settings, with the live ones over them.
    pub config: PoolConfig,
    pub deployment: Deployment,
    pub replicas: BTreeMap<Slot, Replica>,
    pub mirror: Mirror,
    pub queue: Queue,
    pub gates: GateRecords,
    pub models: Models,
    pub peers: Peers,
    pub journal: Journal,
    pub bytes_per_token: BTreeMap<String, f64>,
    pub load: Load,
    pub autoscaler: Autoscaler,
    /// The requests that got a replica, and the milliseconds that this took.
    pub fulfilled: (u64, Histogram),
    /// The open reservations, by filter.
    pub reserved: HashMap<u64, u32>,
    /// Whether the targets or settings have changed since the tasks and the board last followed.
    pub is_revised: bool,
    /// The last membership, if there has been one.
    pub drawn: Option<Drawn>,
    /// Those of its policies.
    pub indexers: Vec<Indexer>,
    pub goes_by_reports: bool,
    uses_prefixes: bool,
    /// For the filters.
    caches: CacheChanges,
    text_ratios: TextRatios,
    /// Of the engines that have said that they have several.
    ranks: HashMap<ReplicaUrl, Vec<u32>>,
    /// Whether another pool, which requests choose by their model too, has other models.
    has_rival: bool,
    /// Whether the membership may be out of date.
    is_stale: bool,
    version: u64,
    generations: HashMap<Slot, u32>,
    /// When the first targets became known.
    listed_at: Option<Time>,
    /// Whether a request waited on an empty pool at the last look.
    is_starved: bool,
}

impl Pool {
    /// A pool that keeps the ids and facts in `inherited`, on which the filters' tables rest.
    pub fn new(document: PoolConfig, inherited: &Membership, now: Time) -> Self {
        let mut pool = Self {
            deployment: Deployment::inherit(document.clone(), inherited),
            replicas: BTreeMap::new(),
            mirror: Mirror::default(),
            queue: Queue::new(&document, now),
            gates: GateRecords::default(),
            models: Models::inherit(inherited),
            peers: Peers::default(),
            journal: Journal::new(now),
            bytes_per_token: BTreeMap::new(),
            load: Load::default(),
            autoscaler: Autoscaler::default(),
            fulfilled: (0, Histogram::new(exponential_buckets(1.0, 3.8, 11))),
            reserved: HashMap::new(),
            is_revised: true,
            drawn: None,
            indexers: Vec::new(),
            goes_by_reports: false,
            uses_prefixes: false,
            caches: CacheChanges::default(),
            text_ratios: TextRatios::default(),
            ranks: HashMap::new(),
            has_rival: false,
            is_stale: true,
            version: inherited.version,
            generations: inherited
                .members
                .iter()
                .map(|member| (member.id().slot, member.generation))
                .collect(),
            listed_at: None,
            is_starved: false,
            config: document,
        };
        pool.inherit(inherited, now);
        pool.review_gates(&Default::default());
        pool.reconcile(now);
        pool
    }

    /// Takes a poll's result, and tells whether the membership may have changed.
    pub fn observe(&mut self, id: ReplicaId, observation: Observation, now: Time) -> bool {
        let Some(replica) = self
            .replicas
            .get_mut(&id.slot)
            .filter(|replica| replica.id == id)
        else {
            return false;
        };
        let answer = match &observation {
            Observation::Answered { answer, .. } => Some(answer),
            _ => None,
        };
        if let Some(Listing::Models(models)) = answer.and_then(|answer| answer.listing.as_ref()) {
            let is_new =
                replica.contact != Contact::Reachable || !replica.names.lists_exactly(models);
            self.models.describe(models, is_new);
        }
        if let Some(profile) = answer.and_then(|answer| answer.profile.as_ref()) {
            self.is_revised |= profile.events != replica.profile.events;
            let url = &replica.config.url;
            if profile.ranks != self.ranks.get(url).map_or(&[][..], Vec::as_slice) {
                self.ranks.insert(url.clone(), profile.ranks.clone());
                self.reconcile(now);
                self.observe(id, observation, now);
                return true;
            }
        }
        let view = |replica: &Replica| {
            (
                replica.member(&[], true),
                std::mem::discriminant(&replica.contact),
                replica.wants_probe(),
            )
        };
        let (before, restarts, cache_use) = (view(replica), replica.restarts, replica.cache_use);
        let is_new = matches!(replica.contact, Contact::NotYet | Contact::Dead { .. });
        replica.observe(
            observation,
            self.mirror.load(id),
            self.config.hang_timeout,
            now,
        );
        self.journal.observe_cache(cache_use, replica.cache_use);
        if (is_new || replica.restarts > restarts) && self.drawn.is_some() {
            replica.joined_at = Some(now);
        }
        let after = view(replica);
        let is_changed = after != before;
        // A probe rests on its address and its models.
        self.is_revised |= is_changed && (before.2 || after.2);
        self.is_stale |= is_changed;
        // A subscription rests on its address, its model and its last restart.
        self.is_revised |= is_changed
            && (replica.config.kv_events.is_some() || !replica.profile.events.is_empty());
        is_changed
    }

    /// A call of the shim's own may have changed the replica's models, or emptied its cache.
    pub fn touched(&mut self, url: &ReplicaUrl, cleared_cache: bool, now: Time) {
        for replica in self
            .replicas
            .values_mut()
            .filter(|replica| replica.config.url == *url)
        {
            replica.alarm.notify_one();
            if cleared_cache {
                replica.forget_cache(now);
                (self.is_stale, self.is_revised) = (true, true);
            }
        }
    }

    pub fn report(&mut self, filter: u64, table: u64, report: PoolReport, now: Time) {
        self.journal.report(&report);
        let changed = self.mirror.update(table, &report.pages).into_iter();
        let loads = changed.filter_map(|load| {
            let replica = self.replicas.get_mut(&(load.slot as Slot))?;
            let load = self.mirror.load(replica.id);
            let wanted_probe = replica.wants_probe();
            replica.booked(&load, now);
            self.is_revised |= replica.wants_probe() != wanted_probe;
            Some(load)
        });
        let loads = loads.collect();
        self.queue.handle(
            Event::Report {
                filter,
                loads,
                queue: report.queue,
            },
            now,
        );
        for (slot, traffic) in &report.traffic {
            if let Some(replica) = self.replicas.get(&(*slot as Slot)) {
                self.judge(replica.id, |replica| replica.sent(traffic, now));
            }
        }
        if let Some(news) = &report.gates {
            self.gates.count(&news.decisions);
        }
        self.peers.note(report.choices, &report.traffic);
        for explanation in report.explanations {
            self.journal.decided(Decision::new(explanation, self));
        }
        self.reserved.insert(filter, report.reserved);
        for micros in report.fulfilment_micros {
            self.fulfilled.0 += 1;
            self.fulfilled.1.observe(micros as f64 / 1000.0);
        }
        self.watch_for_starvation(now);
    }

    /// A filter left. So did its Envoy, if `table` is given.
    pub fn detach(&mut self, filter: u64, table: Option<u64>, now: Time) {
        self.queue.handle(Event::FilterGone(filter), now);
        self.reserved.remove(&filter);
        if let Some(table) = table {
            self.mirror.forget(table);
            let loads = self.replicas.values_mut().map(|replica| {
                let load = self.mirror.load(replica.id);
                replica.progress.booked(&load, now);
                load
            });
            self.queue.handle(
                Event::Report {
                    filter,
                    loads: loads.collect(),
                    queue: Default::default(),
                },
                now,
            );
        }
    }

    pub fn readings(&mut self, now: Time) -> Readings {
        let mut counts: BTreeMap<&String, Vec<PromptCounts>> = BTreeMap::new();
        let mut readings = Readings {
            pool: self.config.name.clone(),
            ..Readings::default()
        };
        for replica in self.replicas.values() {
            let report = replica.report.filter(|_| self.goes_by_reports);
            readings
                .reports
                .extend(report.map(|report| (u32::from(replica.id.slot), report)));
            for model in replica.models().unwrap_or_default() {
                counts.entry(model).or_default().push(replica.prompts);
            }
            let slot = u32::from(replica.id.slot);
            let outside =
                Some(replica.outside_load()).filter(|load| *load != ForeignLoad::default());
            readings.foreign.extend(outside.map(|load| (slot, load)));
            readings.coldness.extend(
                replica
                    .coldness(self.config.warm_up, now)
                    .map(|share| (slot, share)),
            );
            readings
                .adapters
                .extend(replica.adapters().map(|adapters| (slot, adapters)));
        }
        self.bytes_per_token
            .retain(|model, _| counts.contains_key(model));
        for (model, counts) in counts {
            let read = self.text_ratios.bytes_per_token(model);
            if let Some(ratio) = read.or_else(|| token_ratio::bytes_per_token(counts.into_iter())) {
                self.bytes_per_token.insert(model.clone(), ratio);
            }
        }
        Readings {
            bytes_per_token: self.bytes_per_token.clone(),
            round_micros: self
                .peers
                .turns
                .map_or(0, |turns| turns.round().as_micros() as u64),
            ..readings
        }
    }

    /// Samples the load, and updates the recommended number of replicas.
    pub fn measure(&mut self, now: Time) {
        let window = Duration::from_secs_f64(self.autoscaling().look_back_period_s);
        let sample = self.sample();
        self.journal
            .sample(sample.queued, sample.running.values().sum(), now);
        self.load.sample(window, now, sample);
        self.peers.reading_up_until.take_if(|until| *until <= now);
        self.recommend(now);
        self.watch_for_starvation(now);
    }

    pub fn recommend(&mut self, now: Time) {
        let Some((config, drawn)) = self.config.autoscaling.zip(self.drawn.as_ref()) else {
            return self.autoscaler = Autoscaler::default();
        };
        let load = self.load.averages();
        let has_waiters = self.queued() > 0 || self.load.waits_at_a_follower();
        let current = drawn.in_service() as u32;
        self.autoscaler.step(
            &config,
            load.queued + load.running,
            has_waiters,
            current,
            now,
        );
    }

    pub fn load_report(&self, router: &str, now: Time) -> LoadReport {
        LoadReport {
            router: router.into(),
            timestamp: now.since(Time::default()).as_secs_f64(),
            interval_s: self.autoscaling().metrics_interval_s,
            ..self.load.report(&self.sample())
        }
    }

    pub fn queued(&self) -> u64 {
        self.queue
            .scheduler
            .usage()
            .map(|(.., usage)| usage.requests)
            .sum()
    }

    fn autoscaling(&self) -> Autoscaling {
        self.config.autoscaling.unwrap_or_default()
    }

    fn sample(&self) -> Sample {
        let running = self.replicas.values().filter_map(|replica| {
            let requests = self.mirror.load(replica.id).requests;
            (requests > 0).then(|| (replica.config.name(), requests))
        });
        Sample {
            queued: self.queued(),
            running: running.fold(
                Default::default(),
                |mut sums: BTreeMap<_, _>, (name, requests)| {
                    *sums.entry(name).or_default() += requests;
                    sums
                },
            ),
        }
    }

    fn watch_for_starvation(&mut self, now: Time) {
        let is_empty = self
            .drawn
            .as_ref()
            .is_some_and(|drawn| drawn.in_service() == 0);
        let is_starved = is_empty && self.queued() > 0;
        if is_starved && !self.is_starved {
            self.load.urgent.notify_one();
            self.recommend(now);
        }
        self.is_starved = is_starved;
    }
}
