//! The state at one moment, as `/state` shows it and `/metrics` exports it.

mod gates;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use prometheus_client::metrics::histogram::Histogram;
use serde::Serialize;
use warmpath_core::Time;
use warmpath_core::config::Discovery;
use warmpath_core::model::ClassId;
use warmpath_core::model::messages::{Engine, Traffic, Trial};

pub use self::gates::GateSnapshot;
use super::journal::CacheUse;
use super::load::Averages;
use super::pool::{EventRecord, Pool, Standing};
use super::queue::Record;
use super::replica::{Contact, Replica};
use super::state::State;

#[derive(Debug, Serialize)]
pub struct Snapshot {
    pub ready: bool,
    /// Filter instances that are attached.
    pub filters: usize,
    /// Requests that the filters hold.
    pub waiting: u64,
    pub pools: Vec<PoolSnapshot>,
    /// By the part of the proxy that has them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub problems: BTreeMap<&'static str, String>,
    /// Those that were exported, and those that were dropped.
    #[serde(skip)]
    pub spans: (u64, u64),
    #[serde(skip)]
    pub refusals: BTreeMap<String, u64>,
    #[serde(skip)]
    pub shared_data_retries: u64,
    #[serde(skip)]
    pub transmissions: u64,
}

#[derive(Debug, Serialize)]
pub struct PoolSnapshot {
    pub name: String,
    policy: &'static str,
    pub is_available: bool,
    pub observe_only: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<TrialSnapshot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<PeersSnapshot>,
    /// The kind of its source.
    discovery: Option<&'static str>,
    /// What is wrong with the source, or with its last word.
    pub problems: Vec<String>,
    /// The settings that override the document's.
    live_settings: Option<serde_json::Value>,
    pub reservations: u64,
    /// Over the look-back window, here and at followers.
    pub average_load: Averages,
    pub recommended_replicas: Option<u32>,
    #[serde(skip)]
    pub source_errors: u64,
    #[serde(skip)]
    pub fulfilled: (u64, Histogram),
    #[serde(skip)]
    pub first_tokens: Histogram,
    #[serde(skip)]
    pub predictions: Histogram,
    #[serde(skip)]
    pub open_grants: u64,
    models: Vec<String>,
    bytes_per_token: BTreeMap<String, f64>,
    pub replicas: Vec<ReplicaSnapshot>,
    pub classes: Vec<ClassSnapshot>,
    pub gates: Vec<GateSnapshot>,
}

/// What was seen while the pool only observed.
#[derive(Debug, Serialize)]
pub struct TrialSnapshot {
    pub requests: u64,
    pub agreements: u64,
    pub forgone_cached_tokens: u64,
}

/// The other proxies of the pool's fleet.
#[derive(Debug, Serialize)]
pub struct PeersSnapshot {
    pub is_connected: bool,
    pub count: u64,
    pub placements: u64,
    problem: Option<String>,
}

/// What waits in one policy class.
#[derive(Debug, Serialize)]
pub struct ClassSnapshot {
    pub name: String,
    /// The model whose profile it belongs to.
    pub profile: Option<String>,
    pub requests: u64,
    pub raw_tokens: u64,
    pub cached_tokens: u64,
    pub uncached_tokens: u64,
    /// By URL, the active prefill above which a replica is busy for it.
    #[serde(skip)]
    pub thresholds: Vec<(String, u64)>,
    #[serde(skip)]
    pub record: Record,
}

#[derive(Debug, Serialize)]
pub struct ReplicaSnapshot {
    id: String,
    url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    rank: Option<u32>,
    /// Both in one.
    #[serde(skip)]
    pub label: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub events: Option<EventRecord>,
    address: Option<SocketAddr>,
    engine: Option<&'static str>,
    pub state: Standing,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    zone: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    adapters: Vec<String>,
    #[serde(skip)]
    pub is_backed_off: bool,
    pub reachable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    models: Option<Vec<String>>,
    pub cache_tokens: u64,
    pub indexed_tokens: u64,
    pub prefill_tokens_per_second: f64,
    pub load: Load,
    #[serde(skip)]
    pub traffic: Traffic,
    #[serde(skip)]
    pub cache_use: CacheUse,
    #[serde(skip)]
    pub restarts: u64,
}

/// All zero on an idle replica.
#[derive(Debug, Serialize)]
pub struct Load {
    pub requests: u64,
    pub prefill_tokens: u64,
    pub active_prefill_tokens: u64,
    pub pinned_tokens: u64,
    pub foreign_requests: u64,
}

impl Snapshot {
    pub fn of(state: &State, ready: bool, now: Time) -> Self {
        let pools = state.pools.iter().map(|(name, pool)| PoolSnapshot {
            name: name.clone(),
            policy: pool.config.policy.name(),
            is_available: pool.deployment.is_available(),
            observe_only: pool.config.observe_only,
            trial: Some(pool.journal.trial)
                .filter(|trial| pool.config.observe_only || *trial != Trial::default())
                .map(|trial| TrialSnapshot {
                    requests: trial.requests,
                    agreements: trial.agreements,
                    forgone_cached_tokens: trial.forgone_cached_tokens,
                }),
            peers: pool.config.peers.as_ref().map(|_| PeersSnapshot {
                is_connected: pool.peers.is_connected,
                count: pool.peers.count() as u64,
                placements: pool.peers.placements,
                problem: pool.peers.problem.clone(),
            }),
            first_tokens: pool.journal.first_tokens.clone(),
            predictions: pool.journal.predictions.clone(),
            discovery: pool.config.discovery.as_ref().map(Discovery::kind),
            problems: pool.deployment.problems(),
            live_settings: pool.deployment.settings.clone(),
            reservations: pool.reserved.values().copied().map(u64::from).sum(),
            average_load: pool.load.averages(),
            recommended_replicas: pool.autoscaler.recommended,
            source_errors: pool.deployment.errors,
            fulfilled: pool.fulfilled.clone(),
            open_grants: pool.queue.scheduler.open_grants() as u64,
            classes: ClassSnapshot::all_of(pool),
            gates: GateSnapshot::all_of(pool).collect(),
            models: pool.models.names().cloned().collect(),
            bytes_per_token: pool.bytes_per_token.clone(),
            replicas: pool
                .replicas
                .values()
                .map(|replica| ReplicaSnapshot::of(pool, replica, now))
                .collect(),
        });
        Self {
            ready,
            filters: state.filters.len(),
            waiting: state
                .filters
                .values()
                .map(|filter| u64::from(filter.waiting))
                .sum(),
            pools: pools.collect(),
            problems: state.problems.all().clone(),
            spans: (state.spans.exported, state.spans.dropped),
            refusals: state.refusals.clone(),
            shared_data_retries: state.shared_data_retries,
            transmissions: state.transmissions,
        }
    }
}

impl ClassSnapshot {
    fn all_of(pool: &Pool) -> Vec<Self> {
        let profiles = pool.config.admission.classes.profiles().iter().zip(0..);
        let classes = profiles.flat_map(|(rules, profile)| {
            let classes = rules.classes.iter().zip(0..);
            classes.map(move |(rules, class)| (rules, ClassId { profile, class }))
        });
        let classes = classes.zip(pool.queue.scheduler.usage());
        let snapshots = classes.map(|((class, id), (profile, name, usage))| {
            let thresholds = pool.replicas.values().filter_map(|replica| {
                let threshold =
                    class.threshold(replica.config.max_num_batched_tokens.map(Into::into))?;
                Some((replica.label(), threshold))
            });
            Self {
                name: name.into(),
                profile: profile.map(Into::into),
                requests: usage.requests,
                raw_tokens: usage.raw,
                cached_tokens: usage.cached,
                uncached_tokens: usage.uncached,
                thresholds: thresholds.collect(),
                record: pool.queue.record(id),
            }
        });
        snapshots.collect()
    }
}

impl ReplicaSnapshot {
    fn of(pool: &Pool, replica: &Replica, now: Time) -> Self {
        let booked = pool.mirror.load(replica.id);
        Self {
            url: replica.config.url.to_string(),
            rank: replica.rank,
            label: replica.label(),
            events: replica.events.clone(),
            address: replica.address,
            reachable: replica.contact == Contact::Reachable && !replica.progress.is_frozen(),
            problem: replica.problem(),
            engine: match replica.engine {
                Engine::Unknown => None,
                Engine::Vllm => Some("vllm"),
                Engine::Sglang => Some("sglang"),
                Engine::LlamaCpp => Some("llama.cpp"),
                Engine::Ollama => Some("ollama"),
                Engine::TensorRtLlm => Some("tensorrt-llm"),
            },
            id: replica.config.name(),
            state: pool.standing(replica, now),
            node: replica.config.node.clone(),
            zone: replica.config.zone.clone(),
            role: replica.config.role.clone(),
            adapters: replica.adapter_names().into_iter().cloned().collect(),
            is_backed_off: now.since(replica.reported_at).as_micros()
                < booked.backoff_micros.into(),
            models: replica.models().map(<[String]>::to_vec),
            cache_tokens: replica.cache_tokens(),
            indexed_tokens: booked.indexed_tokens,
            prefill_tokens_per_second: booked.prefill_rate.round(),
            load: Load {
                requests: booked.requests,
                prefill_tokens: booked.prefill_tokens,
                active_prefill_tokens: booked.active_prefill_tokens,
                pinned_tokens: booked.pinned_tokens,
                foreign_requests: replica.outside_load().requests.into(),
            },
            traffic: replica.traffic,
            cache_use: replica.cache_use,
            restarts: replica.restarts,
        }
    }
}
