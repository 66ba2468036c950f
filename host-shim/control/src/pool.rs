//! One pool in the shim. It owns the components, and passes each event to those that it concerns.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use warmpath_core::Time;
use warmpath_core::config::{PoolConfig, ReplicaUrl};
use warmpath_core::model::messages::{
    Allowance, Member, Membership, PoolReport, QueueReport, ReplicaLoad, ToFilterKind,
};
use warmpath_core::model::{CheckId, ReplicaId, Slot};
use warmpath_core::policy::Indexer;

use crate::autoscaler::Autoscaler;
use crate::caches::CacheRelay;
use crate::decision::Decision;
use crate::deployment::{Deployment, Drain};
use crate::discovery::LoadReport;
use crate::engine::{Listing, Observation};
use crate::event::{PoolEvent, Script};
use crate::gates::{self, Gates};
use crate::journal::Journal;
use crate::link::Link;
use crate::membership::{self, Host, Locality};
use crate::mirror::Mirror;
use crate::models::Models;
use crate::output::{Output, StreamId};
use crate::peers::{Batch, Peers};
use crate::readings::ReadingsPublisher;
use crate::replica::Replica;
use crate::replicas::{Changes, Replicas};
use crate::scheduler::Scheduler;
use crate::spare_capacity;

/// How long the first membership waits for the first poll of each replica and gate.
const FIRST_POLL_TIMEOUT: Duration = Duration::from_secs(3);

/// A set of replicas, and the requests that wait for them.
#[derive(Debug)]
pub struct Pool {
    pub(crate) config: Arc<PoolConfig>,
    pub(crate) deployment: Deployment,
    pub(crate) replicas: Replicas,
    pub(crate) models: Models,
    pub(crate) scheduler: Scheduler,
    pub(crate) gates: Gates,
    pub(crate) peers: Peers,
    pub(crate) autoscaler: Autoscaler,
    pub(crate) journal: Journal,
    pub(crate) readings: ReadingsPublisher,
    /// The hosts that Envoy needs for the membership.
    pub(crate) hosts: Vec<Host>,
    /// The changes that the next publication acts on.
    pub(crate) unpublished: Changes,
    caches: CacheRelay,
    mirror: Mirror,
    /// The open reservations, by filter.
    reservations: BTreeMap<StreamId, u32>,
    membership: Option<Membership>,
    /// The version of the latest membership, which may be an earlier shim's.
    version: u64,
    /// How many members may be sent requests.
    in_service: usize,
    /// When the first targets became known.
    listed_at: Option<Time>,
    /// Whether something has happened that should not wait for the next regular publication.
    is_urgent: bool,
    is_scripted: bool,
    indexers: Vec<Indexer>,
}

impl Pool {
    /// A pool that carries on from the `inherited` membership, and grants nothing for a `grace`.
    pub(crate) fn new(
        document: PoolConfig,
        inherited: &Membership,
        grace: Duration,
        now: Time,
    ) -> Self {
        let deployment = Deployment::inherit(document.clone(), inherited);
        let config = Arc::new(document);
        let mut pool = Self {
            replicas: Replicas::inherit(deployment.replicas(), inherited, now),
            deployment,
            models: Models::inherit(inherited),
            scheduler: Scheduler::new(config.clone(), now + grace),
            gates: Gates::default(),
            peers: Peers::default(),
            autoscaler: Autoscaler::default(),
            journal: Journal::new(now),
            readings: ReadingsPublisher::default(),
            hosts: Vec::new(),
            unpublished: Changes::default(),
            caches: CacheRelay::default(),
            mirror: Mirror::default(),
            reservations: BTreeMap::new(),
            membership: None,
            version: inherited.version,
            in_service: 0,
            listed_at: None,
            is_urgent: false,
            is_scripted: false,
            indexers: Vec::new(),
            config,
        };
        pool.gates.configure(&pool.config, None);
        pool.reconcile(now);
        pool
    }

    /// The document's settings, with the live settings over them.
    pub fn config(&self) -> &PoolConfig {
        &self.config
    }

    /// What the pool should be.
    pub fn deployment(&self) -> &Deployment {
        &self.deployment
    }

    /// In order of slot, with those that were removed and still have requests.
    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter()
    }

    /// The replica in `slot`.
    pub fn replica(&self, slot: Slot) -> Option<&Replica> {
        self.replicas.get(slot.into())
    }

    /// The latest membership, once there has been one.
    pub fn membership(&self) -> Option<&Membership> {
        self.membership.as_ref()
    }

    /// The URL by which the member at `address` knows itself.
    pub fn origin_at(&self, address: SocketAddr) -> Option<&ReplicaUrl> {
        let (_, origin) = self.hosts.iter().find(|(other, _)| *other == address)?;
        Some(origin)
    }

    /// What the filters have booked on a replica.
    pub fn load(&self, id: ReplicaId) -> ReplicaLoad {
        self.mirror.load(id)
    }

    /// How many reservations are open.
    pub fn reservations(&self) -> u64 {
        self.reservations.values().copied().map(u64::from).sum()
    }

    /// The scheduler of the pool's waiters.
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// The remote indexers that the pool's policies ask.
    pub fn indexers(&self) -> &[Indexer] {
        &self.indexers
    }

    /// The bytes of text in one of a model's tokens, once that has been learned.
    pub fn bytes_per_token(&self, model: &str) -> Option<f64> {
        self.readings.token_ratios.learned.get(model).copied()
    }

    /// Sums over the last ten minutes, oldest first.
    pub fn history(&self) -> impl Serialize {
        &self.journal.history
    }

    /// A sample of the latest decisions, newest first.
    pub fn decisions(&self) -> impl Serialize {
        &self.journal.decisions
    }

    /// Whether the peers' streams should be read from their start.
    pub fn needs_peer_history(&self) -> bool {
        self.peers.needs_history
    }

    /// Whether a filter has yet to enter what was read from the peers. Waiting for that keeps the
    /// reading at Envoy's pace.
    pub fn is_delivering_peer_updates(&self) -> bool {
        self.peers.is_delivering()
    }

    /// This proxy's load, for the pool's controller. `router` names this run of the shim.
    pub fn load_report(&self, router: &str, now: Time) -> LoadReport {
        LoadReport {
            router: router.into(),
            timestamp: now.since(Time::default()).as_secs_f64(),
            interval_s: self
                .config
                .autoscaling
                .unwrap_or_default()
                .metrics_interval_s,
            ..self
                .autoscaler
                .report(self.scheduler.queued(), &self.replicas)
        }
    }

    /// Takes a follower's load, or says what is wrong with it.
    pub fn accept_load(&mut self, report: LoadReport, now: Time) -> Result<(), &'static str> {
        self.autoscaler.load.accept(report, now)?;
        self.recommend(now);
        Ok(())
    }

    /// Changes what the pool should be, and brings the pool in line with that.
    pub fn deploy<T>(&mut self, now: Time, change: impl FnOnce(&mut Deployment) -> T) -> T {
        let result = change(&mut self.deployment);
        if self.deployment.is_changed {
            self.reconcile(now);
        }
        result
    }

    /// Takes the replica of this URL, id or address out of service with all its ranks, or puts it
    /// back. Returns its requests in flight, or `None` if the pool has no such replica.
    pub fn set_drained(&mut self, name: &str, drain: Drain, now: Time) -> Option<u64> {
        let (url, address) = (name.parse::<ReplicaUrl>().ok(), name.parse().ok());
        let replica = self.replicas().find(|replica| {
            replica.config.name() == name
                || url.as_ref() == Some(&replica.config.url)
                || (address.is_some() && address == replica.address)
        })?;
        let url = replica.config.url.clone();
        self.deploy(now, |deployment| deployment.set_drained(&url, drain));
        let ranks = self.replicas().filter(|rank| rank.config.url == url);
        Some(ranks.map(|rank| rank.booked.requests).sum())
    }

    pub(crate) fn handle(&mut self, event: PoolEvent, now: Time) {
        match event {
            PoolEvent::Discovered(update) => {
                self.deploy(now, |deployment| deployment.update(update))
            }
            // The control keeps the aliases of all pools.
            PoolEvent::Rewrites(_) => {}
            PoolEvent::Polled(id, observation) => self.observe(id, observation, now),
            PoolEvent::Probed(id, outcome) => self.replicas.probed(id, outcome, now),
            PoolEvent::Called { url, cleared_cache } => {
                self.replicas.called(&url, cleared_cache, now)
            }
            PoolEvent::GateRead(id, reading) => {
                self.is_urgent |= self.gates.read(&self.config, id, reading, now);
                self.update_allowances();
            }
            PoolEvent::CacheUpdated(id, model, update) => {
                if let Some(Replica { config, events, .. }) = self.replicas.get_mut(id) {
                    self.readings.token_ratios.add_text(model, update.text);
                    self.caches
                        .add(id, &config.url, events.get_or_insert_default(), update);
                }
            }
            PoolEvent::CacheUnfollowed(id) => {
                if let Some(mut status) = self
                    .replicas
                    .get_mut(id)
                    .and_then(|replica| replica.events.take())
                {
                    status.watermarks.is_exact = false;
                    self.caches.set_watermarks(id, status.watermarks);
                }
            }
            PoolEvent::PeersJoined { sender } => self.peers.join(sender),
            // A driver may still be at work when the pool loses its peers.
            PoolEvent::PeersWritten | PoolEvent::PeersRead(_) if self.config.peers.is_none() => {}
            PoolEvent::PeersWritten => self.peers.written(),
            PoolEvent::PeersRead(batch) => self.read_peers(batch, now),
            PoolEvent::PeersLost(problem) => {
                self.peers.lose(&self.config.name, problem);
                self.read_peers(Batch::default(), now);
            }
            PoolEvent::Scripted(script) => {
                self.is_scripted = true;
                match script {
                    Script::Membership(membership) => self.set_membership(*membership, now),
                    Script::Allowances(allowances) => self.set_allowances(allowances),
                    Script::Turns(turns) => _ = self.scheduler.set_turns(turns),
                }
            }
        }
    }

    /// A filter has connected, and must be sent all that the others have.
    pub(crate) fn connect(&mut self) {
        (self.gates.is_sent, self.readings.sent) = (false, None);
        for replica in self.replicas.iter() {
            if let Some(status) = &replica.events {
                self.caches.set_watermarks(replica.id, status.watermarks);
            }
        }
    }

    /// A filter has left. So has its Envoy, if `table` is given.
    pub(crate) fn disconnect(&mut self, stream: StreamId, table: Option<u64>, now: Time) {
        self.scheduler.disconnect(stream);
        self.reservations.remove(&stream);
        if let Some(table) = table {
            let changed = self.mirror.forget(table);
            self.book(stream, changed, QueueReport::default(), now);
        }
    }

    pub(crate) fn report(&mut self, stream: StreamId, table: u64, report: PoolReport, now: Time) {
        self.journal.report(&report);
        let conversations = self.scheduler.conversations_mut();
        for turn in report.choices.iter().flat_map(|choices| &choices.turns) {
            conversations.observe(turn, now);
        }
        for (slot, traffic) in &report.traffic {
            conversations.observe_short_requests(*slot as Slot, traffic.short_request_tokens, now);
        }
        let spare = self.scheduler.spare_mut();
        spare.report(stream, &report.traffic, report.batch, now);
        let changed = self.mirror.update(table, &report.pages);
        self.book(stream, changed, report.queue, now);
        for (slot, traffic) in &report.traffic {
            self.replicas.add_traffic(*slot, traffic, now);
        }
        if let Some(gates) = &report.gates {
            self.gates.count(&gates.decisions);
        }
        self.peers.report(report.choices, &report.traffic);
        for explanation in report.explanations {
            let decision = Decision::new(explanation, &self.config.name, &self.replicas);
            self.journal.add_decision(decision);
        }
        self.reservations.insert(stream, report.reserved);
    }

    /// Does what is due and sends what has changed. Returns whether to publish soon.
    pub(crate) fn flush(&mut self, link: &mut Link, now: Time) -> bool {
        self.measure_saturation(now);
        let name = &self.config.name;
        // The allowances go first, because a grant may rest on them.
        self.gates.flush(name, link);
        for (stream, mut decisions) in self.scheduler.poll(now) {
            decisions.pool = name.clone();
            link.send(stream, ToFilterKind::QueueDecisions(decisions));
        }
        self.caches.flush(name, link, now);
        self.peers.flush(name, link, now);
        link.outputs
            .extend(self.replicas.to_poll.drain(..).map(|replica| {
                let pool = name.clone();
                Output::PollNow { pool, replica }
            }));
        let is_starved =
            self.membership.is_some() && self.in_service == 0 && self.scheduler.queued() > 0;
        if self.autoscaler.starts_to_starve(is_starved) {
            link.outputs.push(Output::PushLoad(name.clone()));
            self.recommend(now);
        }
        let has_changes = self.take_changes() | self.scheduler.spare_mut().take_urgency();
        has_changes | self.peers.publication.poll(now) | std::mem::take(&mut self.is_urgent)
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let deadlines = [
            self.scheduler.next_deadline(),
            self.gates.saturation.deadline(),
            self.caches.next_deadline(),
            self.peers.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Whether the filters should report every change at once, although no request waits.
    pub(crate) fn needs_fresh_loads(&self) -> bool {
        self.peers.is_connected || gates::uses_saturation(&self.config)
    }

    /// Whether the pool has had targets for so long that nothing should wait for first polls any more.
    pub(crate) fn has_waited_enough(&self, now: Time) -> bool {
        self.listed_at
            .is_some_and(|listed_at| now.since(listed_at) >= FIRST_POLL_TIMEOUT)
    }

    /// The first half of a publication. The models of removed replicas are reviewed before those
    /// replicas are forgotten.
    pub(crate) fn review(&mut self, now: Time) {
        self.take_changes();
        if self.unpublished.membership {
            self.models.review(&self.config, &self.replicas);
        }
        self.replicas.tick(self.config.hang_timeout, now);
        self.take_changes();
    }

    /// The second half: updates the membership and the measurements, and sends the readings.
    pub(crate) fn publish(&mut self, locality: &Locality, link: &mut Link, now: Time) {
        self.measure_saturation(now);
        // Filters must never be told of an empty pool that was not confirmed, nor fall back for
        // want of a gate's first reading.
        let is_known = self.membership.is_some()
            || self.has_waited_enough(now)
            || (self.listed_at.is_some()
                && self.replicas.are_all_polled()
                && self.gates.are_all_read(&self.config));
        if self.unpublished.membership && is_known && !self.is_scripted {
            self.unpublished.membership = false;
            self.update_membership(locality, now);
        }
        self.update_caches(now);
        self.review_batch_work(now);
        self.autoscaler.working_set = self.scheduler.working_set_replicas();
        let queued = self.scheduler.queued();
        let running = self
            .autoscaler
            .sample(&self.config, queued, &self.replicas, now);
        self.journal.sample(queued, running, now);
        self.recommend(now);
        self.request_saturation();

        let turns = self.peers.turns(&self.config);
        let readings =
            self.readings
                .update(&self.config, &self.replicas, &self.scheduler, turns, now);
        let readings = readings.filter(|_| !self.is_scripted);
        if let Some(readings) = &readings {
            link.broadcast(&ToFilterKind::Readings(readings.clone()));
        }
        // Even with none that are new, an engine's report may have gone stale, which lifts its caps.
        self.scheduler.set_readings(readings);
    }

    fn update_caches(&mut self, now: Time) {
        let admits = self.config.admission.conversation_admission;
        let caches = self.replicas.iter().filter(|_| admits);
        let caches = caches.filter_map(|replica| Some((replica.id.slot, replica.cache_spec()?)));
        self.scheduler
            .set_caches(caches, self.peers.count() + 1, now);
    }

    fn review_batch_work(&mut self, now: Time) {
        let (replicas, spare) = (&self.replicas, self.scheduler.spare());
        if spare.reading().is_none() && replicas.iter().all(|it| it.outside.peers.batch.is_none()) {
            return;
        }
        let observe = |slot: Slot| {
            let replica = replicas.get(slot.into());
            replica.map(observe_load).unwrap_or_default()
        };
        self.scheduler.review_batch_work(observe, now);
    }

    fn take_changes(&mut self) -> bool {
        let changes = std::mem::take(&mut self.replicas.changes);
        self.unpublished |= changes;
        changes != Changes::default()
    }

    fn reconcile(&mut self, now: Time) {
        let before = std::mem::replace(&mut self.config, Arc::new(self.deployment.config()));
        self.deployment.is_changed = false;
        let (config, deployment) = (&self.config, &self.deployment);
        self.gates.configure(config, Some(&before));
        self.scheduler.configure(config.clone(), now);
        self.replicas
            .reconcile(config, deployment.replicas(), &deployment.drained, now);
        self.listed_at = self.listed_at.or(deployment.is_known().then_some(now));
        self.readings.includes_reports = config.goes_by_reports();
        let policies = config.buckets.groups().map(|group| group.policy.build());
        self.indexers = policies
            .filter_map(|policy| policy.indexer().cloned())
            .collect();
        self.request_saturation();
    }

    fn observe(&mut self, id: ReplicaId, observation: Observation, now: Time) {
        let Some(replica) = self.replicas.get_mut(id) else {
            return;
        };
        let cache_use = replica.stats.cache_use;
        if let Observation::Answered { answer, .. } = &observation {
            if let Some(Listing::Models(models)) = &answer.listing {
                let is_new = !replica.is_reachable() || !replica.names.lists_exactly(models);
                self.models.describe(models, is_new);
            }
            if let Some(profile) = &answer.profile
                && self.replicas.set_ranks(id, &profile.ranks)
            {
                self.reconcile(now);
            }
        }
        let is_serving = self.membership.is_some();
        self.replicas
            .observe(id, observation, self.config.hang_timeout, is_serving, now);
        if let Some(replica) = self.replicas.get_mut(id) {
            self.journal
                .observe_cache(cache_use, replica.stats.cache_use);
            let (capacity, report) = (self.scheduler.capacity(), replica.stats.report.as_ref());
            self.is_urgent |= !self.scheduler.is_idle() && capacity.lifts_cap(id.slot, report, now);
        }
        self.request_saturation();
    }

    /// Passes on the loads of the ledger's rows that have `changed`, with a filter's tickets.
    fn book(&mut self, filter: StreamId, changed: Vec<ReplicaLoad>, queue: QueueReport, now: Time) {
        let mut has_new_cache = false;
        let loads = changed.into_iter().map(|row| {
            let (slot, generation) = (row.slot as Slot, row.generation);
            // A second Envoy's row may still be that of the slot's last replica.
            let member = self.scheduler.capacity().fleet.member(slot);
            let id = member.map_or(ReplicaId { slot, generation }, Member::id);
            let load = self.mirror.load(id);
            has_new_cache |= self.replicas.set_booked(id, load, now);
            load
        });
        let loads = loads.collect();
        // The turns that come before the next publication would be lost.
        if has_new_cache {
            self.update_caches(now);
        }
        self.scheduler.report(filter, loads, queue, now);
        self.request_saturation();
    }

    fn update_membership(&mut self, locality: &Locality, now: Time) {
        let (mut membership, hosts) = membership::build(
            &self.config,
            &self.deployment,
            &self.replicas,
            &self.models,
            locality,
            now,
        );
        (membership.version, self.hosts) = (self.version, hosts);
        if self.membership.as_ref() != Some(&membership) {
            // From the clock, so that it also exceeds the versions of earlier shims.
            membership.version = self.version.saturating_add(1).max(now.as_nanos());
            self.set_membership(membership, now);
        }
        self.update_allowances();
    }

    fn set_membership(&mut self, membership: Membership, now: Time) {
        self.version = membership.version;
        self.in_service = membership
            .members
            .iter()
            .filter(|member| member.is_in_service())
            .count();
        self.scheduler.set_membership(membership.clone(), now);
        self.membership = Some(membership);
    }

    fn request_saturation(&mut self) {
        if gates::uses_saturation(&self.config) {
            self.gates.saturation.request();
        }
    }

    fn measure_saturation(&mut self, now: Time) {
        if self.gates.saturation.poll(now) {
            let waiters = self.scheduler.past_the_gates();
            self.gates
                .measure_saturation(&self.config, &self.replicas, waiters, now);
            self.update_allowances();
        }
    }

    fn update_allowances(&mut self) {
        if !self.is_scripted {
            self.set_allowances(self.gates.allowances(&self.config, self.in_service));
        }
    }

    fn set_allowances(&mut self, allowances: BTreeMap<CheckId, Allowance>) {
        if self.gates.set_allowances(&allowances) {
            self.scheduler.set_allowances(allowances);
        }
    }

    fn read_peers(&mut self, batch: Batch, now: Time) {
        self.peers.receive(
            &self.config.name,
            batch,
            (&mut self.replicas, self.scheduler.conversations_mut()),
            self.version,
            now,
        );
        self.is_urgent |= self.scheduler.set_turns(self.peers.turns(&self.config));
    }

    fn recommend(&mut self, now: Time) {
        let config = self
            .config
            .autoscaling
            .filter(|_| self.membership.is_some());
        self.autoscaler
            .recommend(config, self.scheduler.queued(), self.in_service as u32, now);
    }
}

fn observe_load(replica: &Replica) -> spare_capacity::Observation {
    let (booked, outside, peers) = (
        replica.booked,
        replica.outside.total(),
        replica.outside.peers,
    );
    spare_capacity::Observation {
        prefill_rate: booked.prefill_rate,
        requests: booked.requests,
        peer_requests: peers.requests.into(),
        bypassing_requests: outside.requests.saturating_sub(peers.requests).into(),
        pinned_tokens: booked.pinned_tokens.saturating_add(outside.pinned_tokens),
        peers: peers.batch.unwrap_or_default(),
        report: replica.stats.report,
        ..Default::default()
    }
}
