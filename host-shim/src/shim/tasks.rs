//! The background work that the state calls for: a watcher for each replica, pool's source and gate.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use warmpath_core::fleet::ReplicaId;
use warmpath_core::gate::{self, CheckId, Limit};

use super::state::State;
use super::{Shared, now};
use crate::discovery::Source;
use crate::engine::{self, Access};
use crate::gates::Services;

/// How often a gate on the shim's own view of the load looks at it.
const SATURATION_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Tasks {
    watchers: Running<(String, ReplicaId), (Access, Duration)>,
    sources: Running<String, Source>,
    gates: Running<(String, CheckId), (Limit, Services)>,
}

/// Tasks, each with the settings that it was started with. Dropping its set stops one.
type Running<K, S> = HashMap<K, (S, JoinSet<()>)>;

impl Tasks {
    pub fn follow(&mut self, shared: &Arc<Shared>, state: &State) {
        let Self {
            mut watchers,
            mut sources,
            mut gates,
        } = std::mem::take(self);
        let ca_file = state.ca_file();
        for (name, pool) in &state.pools {
            for replica in pool
                .replicas
                .values()
                .filter(|replica| replica.removed_at.is_none())
            {
                let settings = (
                    Access::new(&replica.config, ca_file),
                    pool.config.poll_interval,
                );
                let start = |settings| {
                    watch(
                        shared.clone(),
                        name.clone(),
                        replica.id,
                        replica.alarm.clone(),
                        settings,
                    )
                };
                keep(
                    &mut watchers,
                    &mut self.watchers,
                    (name.clone(), replica.id),
                    settings,
                    start,
                );
            }
            for check in pool.config.admission.gates.checks() {
                let settings = (check.limit.clone(), Services::of(&pool.config, ca_file));
                let start = |settings| read_gate(shared.clone(), name.clone(), check.id, settings);
                keep(
                    &mut gates,
                    &mut self.gates,
                    (name.clone(), check.id),
                    settings,
                    start,
                );
            }
            if let Some(discovery) = pool.config.discovery.clone() {
                let source = Source {
                    discovery,
                    pool: name.clone(),
                    ca_file: ca_file.map(Into::into),
                };
                let start = |source| follow(shared.clone(), source, pool.load.urgent.clone());
                keep(&mut sources, &mut self.sources, name.clone(), source, start);
            }
        }
    }
}

/// Carries a task over from `old` to `new`, or starts it if its settings differ.
fn keep<K: Eq + Hash, S: Clone + PartialEq, F>(
    old: &mut Running<K, S>,
    new: &mut Running<K, S>,
    key: K,
    settings: S,
    start: impl FnOnce(S) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let kept = old.remove(&key).filter(|(before, _)| *before == settings);
    new.insert(
        key,
        kept.unwrap_or_else(|| (settings.clone(), JoinSet::from_iter([start(settings)]))),
    );
}

async fn watch(
    shared: Arc<Shared>,
    pool: String,
    id: ReplicaId,
    alarm: Arc<Notify>,
    (access, interval): (Access, Duration),
) {
    if let Err(error) = access.verify() {
        tracing::error!("{}: {error:#}", access.url);
    }
    let report = |observation| {
        let mut state = shared.state();
        if state
            .pools
            .get_mut(&pool)
            .is_some_and(|pool| pool.observe(id, observation, now()))
        {
            shared.changed.notify_one();
        }
    };
    engine::watch(access, interval, &alarm, report).await;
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

async fn follow(shared: Arc<Shared>, source: Source, urgent: Arc<Notify>) {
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
