//! The background work that the state calls for: a watcher for each engine, feed of events, pool's source and gate,
//! a probe for each replica that seems hung, and the exchanges with peers and with the collector of spans.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use warmpath_core::config::gate::{self, Limit};
use warmpath_core::config::{ReplicaUrl, Tracing};
use warmpath_core::model::{CheckId, ReplicaId};

use super::pool::Pool;
use super::problems::Part;
use super::replica::{Replica, silence_limit};
use super::state::State;
use super::{Shared, now, peering, spans};
use crate::discovery::Source;
use crate::engine::probe::Probe;
use crate::engine::{self, Access, Polling};
use crate::events::{self, PromptHasher, Subscription};
use crate::gates::Services;
use crate::peers::Channel;

/// How often a gate on the shim's own view of the load looks at it.
const SATURATION_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Tasks {
    /// Each for all ranks of one engine.
    watchers: Running<(String, Vec<ReplicaId>), Polling>,
    feeds: Running<(String, ReplicaId), Subscription>,
    probes: Running<(String, ReplicaId), Probe>,
    sources: Running<String, Source>,
    gates: Running<(String, CheckId), (Limit, Services)>,
    /// A new Envoy starts each anew, to read up for it.
    peerings: Running<String, (Channel, Option<u64>)>,
    exporters: Running<(), (Tracing, Option<String>)>,
}

/// Tasks, each with the settings that it was started with. Dropping its set stops one.
struct Running<K, S> {
    earlier: HashMap<K, (S, JoinSet<()>)>,
    kept: HashMap<K, (S, JoinSet<()>)>,
}

impl Tasks {
    pub fn follow(&mut self, shared: &Arc<Shared>, state: &mut State) {
        let ca_file = state.ca_file();
        for (name, pool) in &state.pools {
            let mut engines: HashMap<&ReplicaUrl, Vec<&Replica>> = HashMap::new();
            for replica in pool
                .replicas
                .values()
                .filter(|replica| replica.removed_at.is_none())
            {
                engines
                    .entry(&replica.config.url)
                    .or_default()
                    .push(replica);
                if let Some(probe) = replica.probe(&pool.config.models, ca_file) {
                    let start = |probe| run_probe(shared.clone(), name.clone(), replica.id, probe);
                    self.probes.keep((name.clone(), replica.id), probe, start);
                }
                if let Some(subscription) = pool.subscription(replica, ca_file) {
                    let start = |subscription| {
                        subscribe(shared.clone(), name.clone(), replica.id, subscription)
                    };
                    self.feeds
                        .keep((name.clone(), replica.id), subscription, start);
                }
            }
            for ranks in engines.into_values() {
                let polling = Polling {
                    access: Access::new(&ranks[0].config, ca_file),
                    interval: pool.config.poll_interval,
                    wants_loads: pool.goes_by_reports,
                    silence_limit: silence_limit(pool.config.hang_timeout),
                };
                let (ids, alarms): (Vec<_>, _) = ranks
                    .iter()
                    .map(|rank| (rank.id, rank.alarm.clone()))
                    .unzip();
                let start = |polling| {
                    watch_engine(shared.clone(), name.clone(), ids.clone(), alarms, polling)
                };
                self.watchers
                    .keep((name.clone(), ids.clone()), polling, start);
            }
            for check in pool.config.admission.gates.checks() {
                let settings = (check.limit.clone(), Services::of(&pool.config, ca_file));
                let start = |settings| read_gate(shared.clone(), name.clone(), check.id, settings);
                self.gates.keep((name.clone(), check.id), settings, start);
            }
            if let Some(channel) = Channel::of(&pool.config, ca_file) {
                let start = |(channel, cold): (_, _)| {
                    peering::run(shared.clone(), name.clone(), channel, cold)
                };
                self.peerings
                    .keep(name.clone(), (channel, state.cold_table), start);
            }
            if let Some(discovery) = pool.config.discovery.clone() {
                let source = Source {
                    discovery,
                    pool: name.clone(),
                    ca_file: ca_file.map(Into::into),
                };
                let start =
                    |source| follow_source(shared.clone(), source, pool.load.urgent.clone());
                self.sources.keep(name.clone(), source, start);
            }
        }
        match state
            .config
            .as_ref()
            .and_then(|config| config.tracing.clone())
        {
            Some(tracing) => {
                let start = |settings| spans::export(shared.clone(), settings);
                self.exporters
                    .keep((), (tracing, ca_file.map(Into::into)), start);
            }
            None => state.problems.set(Part::Tracing, None),
        }
        self.watchers.sweep();
        self.probes.sweep();
        self.sources.sweep();
        self.gates.sweep();
        self.exporters.sweep();
        for name in self.peerings.sweep() {
            if let Some(pool) = state.pools.get_mut(&name) {
                pool.lose_peers(None, now());
            }
        }
        for (pool, id) in self.feeds.sweep() {
            if let Some(pool) = state.pools.get_mut(&pool) {
                pool.forget_events(id);
                shared.cached.notify_one();
            }
        }
    }
}

impl<K, S> Default for Running<K, S> {
    fn default() -> Self {
        Self {
            earlier: HashMap::new(),
            kept: HashMap::new(),
        }
    }
}

impl<K: Eq + Hash, S: Clone + PartialEq> Running<K, S> {
    /// Lets a task run on, or starts it if its settings differ.
    fn keep<F>(&mut self, key: K, settings: S, start: impl FnOnce(S) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let same = self
            .earlier
            .remove(&key)
            .filter(|(before, _)| *before == settings);
        let task =
            same.unwrap_or_else(|| (settings.clone(), JoinSet::from_iter([start(settings)])));
        self.kept.insert(key, task);
    }

    /// Stops those that were not kept since the last sweep, and names them.
    fn sweep(&mut self) -> Vec<K> {
        let kept = std::mem::take(&mut self.kept);
        std::mem::replace(&mut self.earlier, kept)
            .into_keys()
            .collect()
    }
}

async fn watch_engine(
    shared: Arc<Shared>,
    pool: String,
    ranks: Vec<ReplicaId>,
    alarms: Vec<Arc<Notify>>,
    polling: Polling,
) {
    if let Err(error) = polling.access.verify() {
        tracing::error!("{}: {error:#}", polling.access.url);
    }
    let report = |observation| {
        let mut state = shared.state();
        for (id, observation) in ranks
            .iter()
            .zip(std::iter::repeat_n(observation, ranks.len()))
        {
            if state
                .pools
                .get_mut(&pool)
                .is_some_and(|pool| pool.observe(*id, observation, now()))
            {
                shared.changed.notify_one();
            }
        }
    };
    let is_busy = || {
        let state = shared.state();
        let has_requests = |pool: &Pool| ranks.iter().any(|id| pool.mirror.load(*id).requests > 0);
        state.pools.get(&pool).is_some_and(has_requests)
    };
    engine::watch(polling, &alarms, is_busy, report).await;
}

async fn run_probe(shared: Arc<Shared>, pool: String, id: ReplicaId, probe: Probe) {
    let report = |outcome| {
        shared.change(|state| {
            if let Some(pool) = state.pools.get_mut(&pool) {
                pool.take_probe(id, outcome, now());
            }
        })
    };
    probe.run(report).await;
}

async fn subscribe(shared: Arc<Shared>, pool: String, id: ReplicaId, subscription: Subscription) {
    let model = &subscription.model;
    let reader = PromptHasher::new(
        model.clone(),
        subscription.is_sglang,
        shared.vocab_caches.get(&pool, model),
    );
    let report = |news| {
        if let Some(pool) = shared.state().pools.get_mut(&pool) {
            pool.take_cache_news(id, model, news);
        }
        shared.cached.notify_one();
    };
    events::follow(&subscription, reader, now, &report).await;
}

async fn read_gate(
    shared: Arc<Shared>,
    pool: String,
    id: CheckId,
    (limit, services): (Limit, Services),
) {
    let report = |reading| {
        let read =
            |state: &mut State| Some(state.pools.get_mut(&pool)?.read_gate(id, reading, now()));
        if shared.schedule(read) == Some(true) {
            shared.changed.notify_one();
        }
    };
    if let Limit::Meter(meter) = &limit
        && let gate::Source::Saturation {
            queue_depth,
            cache_usage,
        } = meter.source
    {
        let look = || {
            Some(
                shared
                    .state()
                    .pools
                    .get(&pool)?
                    .saturation(queue_depth, cache_usage, now()),
            )
        };
        while let Some(saturation) = look() {
            report(Ok(1.0 - saturation));
            tokio::time::sleep(SATURATION_INTERVAL).await;
        }
    }
    services.watch(&limit, &shared.quotas.servers, report).await;
}

async fn follow_source(shared: Arc<Shared>, source: Source, urgent: Arc<Notify>) {
    let report = |update| {
        shared.change(|state| {
            if let Some(pool) = state.pools.get_mut(&source.pool) {
                pool.update(update, now());
            }
        })
    };
    tokio::join!(source.follow(&report), push_load(&shared, &source, &urgent));
}

/// One push at a time. An `urgent` one that comes meanwhile follows it at once.
async fn push_load(shared: &Shared, source: &Source, urgent: &Notify) -> Option<()> {
    let router = shared.board.borrow().host().to_owned();
    let mut complaint = None;
    loop {
        let load = shared
            .state()
            .pools
            .get(&source.pool)?
            .load_report(&router, now());
        let interval = Duration::from_secs_f64(load.interval_s);
        let pushed = match source.controller()? {
            Ok(controller) => controller.push(load).await,
            Err(error) => Err(error),
        };
        let before = std::mem::replace(
            &mut complaint,
            pushed.err().map(|error| format!("{error:#}")),
        );
        if let Some(cause) = complaint.as_ref().filter(|_| complaint != before) {
            tracing::warn!("cannot push the load of pool {}: {cause}", source.pool);
        }
        let _ = tokio::time::timeout(interval, urgent.notified()).await;
    }
}
