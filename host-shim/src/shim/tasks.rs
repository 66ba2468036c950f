//! The background work that the control calls for. Jobs run for as long as it wants them, and
//! restart when their settings change.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use warmpath_control::problems::Part;
use warmpath_control::{Control, Output, Pool, PoolEvent, Replica, silence_limit};
use warmpath_core::config::gate::Limit;
use warmpath_core::config::{ReplicaUrl, Tracing};
use warmpath_core::model::messages::Engine;
use warmpath_core::model::{CheckId, ReplicaId};

use super::lookups::Lookups;
use super::shared::{PoolHandle, Shared, now};
use super::{peering, spans};
use crate::discovery::Source;
use crate::engine::probe::Probe;
use crate::engine::{self, Access, Polling};
use crate::events::{self, PromptHasher, Subscription, VocabCaches};
use crate::gates::{self, Servers, Services};
use crate::peers::Channel;

/// Names a job among those of its pool.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Poll(ReplicaUrl),
    Probe(ReplicaId),
    Events(ReplicaId),
    Gate(CheckId),
    Peers,
    Source,
    Spans,
}

/// A job, with all that it was started with.
#[derive(Clone, PartialEq)]
enum Job {
    /// For all ranks of one engine.
    Poll(Vec<ReplicaId>, Polling),
    Probe(ReplicaId, Probe),
    Events(ReplicaId, Subscription),
    Gate(CheckId, Limit, Services),
    /// With the [cold table](Control::cold_table), so that each new Envoy gets the peers' history.
    Peers(Channel, Option<u64>),
    Source(Source),
    Spans(Tracing, Option<String>),
}

struct Running {
    job: Job,
    /// Has the job do its work at once.
    alarm: Arc<Notify>,
    /// Dropping it stops the job.
    _task: JoinSet<()>,
}

/// The connections and caches that jobs share.
#[derive(Default)]
struct Clients {
    redis: Servers,
    vocabularies: VocabCaches,
    lookups: Lookups,
}

pub async fn run(shared: Arc<Shared>, mut work: mpsc::UnboundedReceiver<Output>) {
    let (clients, mut running) = (Arc::<Clients>::default(), HashMap::new());
    let mut outputs = Vec::new();
    // Requests that began before a reload keep their connection, whose password may be revoked.
    let mut quota_servers = Vec::<(Weak<_>, _)>::new();
    while work.recv_many(&mut outputs, usize::MAX).await > 0 {
        quota_servers.retain(|(config, _)| config.strong_count() > 0);
        if outputs
            .iter()
            .any(|output| matches!(output, Output::Revised))
        {
            running = reconcile(running, &shared, &clients);
        }
        let wake = |pool, key| {
            if let Some(Running { alarm, .. }) = running.get(&(pool, key)) {
                alarm.notify_one();
            }
        };
        for output in outputs.drain(..) {
            let (shared, clients) = (shared.clone(), clients.clone());
            match output {
                Output::PollNow { pool, replica } => {
                    let url = |pool: &Pool| Some(pool.replica(replica.slot)?.config.url.clone());
                    if let Some(url) = shared.lock().pool(&pool).and_then(url) {
                        wake(pool, Key::Poll(url));
                    }
                }
                Output::PeerUpdatesReady(pool) => wake(pool, Key::Peers),
                Output::PushLoad(pool) => wake(pool, Key::Source),
                Output::Lookup {
                    stream,
                    pool,
                    lookup,
                } => {
                    tokio::spawn(async move {
                        clients.lookups.answer(&shared, stream, pool, lookup).await
                    });
                }
                Output::QuotaCall(call) => {
                    let services = Services::of(&call.pool, shared.lock().ca_file());
                    let server = clients.redis.get(&call.address, &services);
                    let config = Arc::downgrade(&call.pool);
                    let mut kept = quota_servers.iter();
                    if !kept.any(|(of, kept)| of.ptr_eq(&config) && Arc::ptr_eq(kept, &server)) {
                        quota_servers.push((config, server.clone()));
                    }
                    tokio::spawn(async move {
                        let result = gates::count(&server, &call).await;
                        shared
                            .update(|control, now| control.quota_call_ended(call.id, result, now));
                    });
                }
                _ => {}
            }
        }
    }
}

/// Starts the jobs that are new or have changed, and stops those that are no longer wanted.
fn reconcile(
    mut earlier: HashMap<(String, Key), Running>,
    shared: &Arc<Shared>,
    clients: &Arc<Clients>,
) -> HashMap<(String, Key), Running> {
    let wanted = jobs(&shared.lock());
    let running = HashMap::from_iter(wanted.into_iter().map(|(key, job)| {
        let same = earlier.remove(&key).filter(|running| running.job == job);
        let running = same.unwrap_or_else(|| {
            let (shared, name, alarm) = (shared.clone(), key.0.clone(), Arc::<Notify>::default());
            let task = work(
                job.clone(),
                PoolHandle { shared, name },
                alarm.clone(),
                clients.clone(),
            );
            Running {
                job,
                alarm,
                _task: JoinSet::from_iter([task]),
            }
        });
        (key, running)
    }));
    for (pool, key) in Vec::from_iter(earlier.into_keys()) {
        shared.update(|control, now| match key {
            Key::Events(id) => control.handle(&pool, PoolEvent::CacheUnfollowed(id), now),
            Key::Peers => control.handle(&pool, PoolEvent::PeersLost(None), now),
            Key::Spans => control.problems.set(Part::Tracing, None),
            _ => {}
        });
    }
    running
}

/// By pool and key.
fn jobs(control: &Control) -> HashMap<(String, Key), Job> {
    let (mut jobs, ca_file) = (HashMap::new(), control.ca_file());
    for pool in control.pools() {
        let config = pool.config();
        let mut add = |key, job| jobs.insert((config.name.clone(), key), job);
        let (mut engines, uses_prefixes) =
            (HashMap::<_, Vec<&Replica>>::new(), config.uses_prefixes());
        for replica in pool
            .replicas()
            .filter(|replica| replica.removed_at.is_none())
        {
            engines
                .entry(&replica.config.url)
                .or_default()
                .push(replica);
            let (id, access) = (replica.id, || Access::new(&replica.config, ca_file));
            let Some(address) = replica.address else {
                continue;
            };
            if replica.wants_probe() {
                let probe = Probe {
                    access: access(),
                    address,
                    engine: replica.engine,
                    target: replica.probe_target(config),
                    rank: replica.local_rank,
                };
                add(Key::Probe(id), Job::Probe(id, probe));
            }
            if let Some(source) = replica.event_source().filter(|_| uses_prefixes) {
                let subscription = Subscription {
                    source,
                    rank: replica.rank,
                    cleared_at: replica.cleared_at,
                    access: access(),
                    address,
                    model: replica.default_model(config).cloned().unwrap_or_default(),
                    is_sglang: replica.engine == Engine::Sglang,
                };
                add(Key::Events(id), Job::Events(id, subscription));
            }
        }
        let wants_loads = config.goes_by_reports();
        for (url, ranks) in engines {
            let polling = Polling {
                access: Access::new(&ranks[0].config, ca_file),
                interval: config.poll_interval,
                wants_loads,
                silence_limit: silence_limit(config.hang_timeout),
            };
            let ids = ranks.iter().map(|rank| rank.id).collect();
            add(Key::Poll(url.clone()), Job::Poll(ids, polling));
        }
        for check in config.admission.gates.checks() {
            let services = Services::of(config, ca_file);
            add(
                Key::Gate(check.id),
                Job::Gate(check.id, check.limit.clone(), services),
            );
        }
        if let Some(channel) = Channel::of(config, ca_file) {
            add(Key::Peers, Job::Peers(channel, control.cold_table()));
        }
        if let Some(discovery) = config.discovery.clone() {
            let (pool, ca_file) = (config.name.clone(), ca_file.map(Into::into));
            add(
                Key::Source,
                Job::Source(Source {
                    discovery,
                    pool,
                    ca_file,
                }),
            );
        }
    }
    if let Some(tracing) = control.config().and_then(|config| config.tracing.clone()) {
        let job = Job::Spans(tracing, ca_file.map(Into::into));
        jobs.insert((String::new(), Key::Spans), job);
    }
    jobs
}

async fn work(job: Job, pool: PoolHandle, alarm: Arc<Notify>, clients: Arc<Clients>) {
    match job {
        Job::Poll(ranks, polling) => {
            if let Err(error) = polling.access.verify() {
                tracing::error!("{}: {error:#}", polling.access.url);
            }
            let report = |observation| {
                for (id, observation) in ranks
                    .iter()
                    .zip(std::iter::repeat_n(observation, ranks.len()))
                {
                    pool.handle(PoolEvent::Polled(*id, observation));
                }
            };
            let has_requests = |pool: &Pool| ranks.iter().any(|id| pool.load(*id).requests > 0);
            let is_busy = || pool.read(has_requests) == Some(true);
            engine::watch(polling, &alarm, is_busy, report).await;
        }
        Job::Probe(id, probe) => {
            probe
                .run(|outcome| pool.handle(PoolEvent::Probed(id, outcome)))
                .await
        }
        Job::Events(id, subscription) => {
            let model = &subscription.model;
            let vocabulary = clients.vocabularies.get(&pool.name, model);
            let hasher = PromptHasher::new(model.clone(), subscription.is_sglang, vocabulary);
            let report = |update| pool.handle(PoolEvent::CacheUpdated(id, model.clone(), update));
            events::follow(&subscription, hasher, now, &report).await;
        }
        Job::Gate(id, limit, services) => {
            let report = |reading| pool.handle(PoolEvent::GateRead(id, reading));
            services.watch(&limit, &clients.redis, report).await;
        }
        Job::Peers(channel, table) => peering::run(&pool, &channel, table, &alarm).await,
        Job::Source(source) => {
            let handle = |event| pool.handle(event);
            tokio::join!(source.follow(&handle), push_load(&pool, &source, &alarm));
        }
        Job::Spans(settings, ca_file) => {
            spans::export(&pool.shared, &settings, ca_file.as_deref()).await
        }
    }
}

/// Pushes the pool's load to its controller, if it has one: at intervals, and when `alarm` rings.
async fn push_load(pool: &PoolHandle, source: &Source, alarm: &Notify) -> Option<()> {
    let router = pool.shared.lock().run_name().to_owned();
    let mut failure = None;
    loop {
        let load = pool.read(|pool| pool.load_report(&router, now()))?;
        let interval = Duration::from_secs_f64(load.interval_s);
        let pushed = match source.controller()? {
            Ok(controller) => controller.push(load).await,
            Err(error) => Err(error),
        };
        let before =
            std::mem::replace(&mut failure, pushed.err().map(|error| format!("{error:#}")));
        if let Some(cause) = failure.as_ref().filter(|_| failure != before) {
            tracing::warn!("cannot push the load of pool {}: {cause}", pool.name);
        }
        let _ = tokio::time::timeout(interval, alarm.notified()).await;
    }
}
