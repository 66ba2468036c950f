//! One pool's settings.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::Value;

use super::document::{self, require_interval, require_name};
#[cfg(feature = "schema")]
use super::schema;
use super::targets::Duplicates;
use super::{
    Admission, Autoscaling, ConfigError, Discovery, KvEvents, Objective, Peers, Prometheus, Redis,
    ReplicaConfig, Secret, Settings, deserialize, replica,
};
use crate::config::buckets::{self, Buckets, Caps, SloMode};
use crate::config::classes::{Class, Classes};
use crate::config::gate::{Check, Gate, Source};
use crate::model::MAX_REPLICAS;
use crate::model::settings::require;
use crate::policy::PolicyChoice;

/// The keys that other pools do not inherit from the top level.
const OWN_KEYS: [&str; 5] = ["replicas", "discovery", "models", "routes", "buckets"];
/// The keys that only the document may set: they say whom the proxy trusts.
const FIXED_KEYS: [&str; 8] = [
    "replicas",
    "discovery",
    "routes",
    "api_key",
    "trust_hints",
    "prometheus",
    "redis",
    "peers",
];

/// A set of replicas and the way that requests are spread over it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PoolConfig {
    /// Keys the pool's shared data, and labels its metrics.
    pub name: String,
    /// The replicas, until a source names others. [`Self::complete`] fills in their defaults.
    pub replicas: Vec<ReplicaConfig>,
    /// Where the replicas come from.
    pub discovery: Option<Discovery>,
    /// Path prefixes, and names of Envoy routes. With any, the pool gets only their requests.
    pub routes: Vec<String>,
    /// What picks among the replicas.
    pub policy: PolicyChoice,
    /// Which replicas take which requests, and by which policy if not that one.
    pub buckets: Buckets,
    /// Behind llm-d's sidecar, the uncached tokens from which another replica prefills.
    pub non_cached_tokens: u32,
    /// When requests wait, and when they are refused.
    pub admission: Admission,
    /// Where its gates send their queries.
    pub prometheus: Prometheus,
    /// How its gates and `peers` speak to Redis.
    pub redis: Redis,
    /// Where it shares load and placements with the other proxies of its fleet.
    pub peers: Option<Peers>,
    /// Whether it only decides, and leaves the balancing to Envoy.
    pub observe_only: bool,
    /// How many replicas to ask for.
    pub autoscaling: Option<Autoscaling>,
    /// Models that exist even while no replica lists them.
    pub models: Vec<String>,
    /// Whether a model that no replica lists is taken for an adapter that any can load.
    pub accept_unloaded_adapters: bool,
    /// Whether replicas on the proxy's node go first.
    pub prefer_local_node: bool,
    /// Whether replicas in the proxy's zone go first.
    pub prefer_local_zone: bool,
    /// How long a new replica takes to reach a full share.
    pub warm_up: Duration,
    /// How long past its expected time an answer may be before the replica counts as hung.
    pub hang_timeout: Duration,
    /// How often the shim reads each replica's metrics. Each read costs the engine about 10 ms.
    pub poll_interval: Duration,
    /// The key for the shim's own calls to replicas that have none of their own.
    pub api_key: Option<Secret>,
    cache_tokens: Option<NonZeroU64>,
    max_ongoing_requests: Option<NonZeroU32>,
    max_num_batched_tokens: Option<NonZeroU64>,
    max_lora: Option<NonZeroU32>,
    kv_events: Option<KvEvents>,
    data_parallel_size: Option<NonZeroU16>,
    /// As written, without the replicas.
    settings: Settings,
}

/// A pool's keys as users write them.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
    /// Up to 4,096 engines, each a URL or a map. They stand until a live source names others.
    replicas: Vec<replica::Written>,
    /// A live source of replicas.
    discovery: Option<Discovery>,
    /// Path prefixes, and names of Envoy routes. With any, the pool gets only their requests.
    routes: Vec<String>,
    /// What picks among the replicas.
    #[cfg_attr(feature = "schema", schemars(with = "PolicyChoice"))]
    pub policy: String,
    /// The settings of the policy.
    policy_params: Settings,
    /// Up to 64 buckets, which split the pool by the size of a request.
    buckets: Vec<buckets::Written>,
    /// Caps on each engine's load.
    admission: Caps,
    /// What the header `x-sgl-ttft-slo-ms` does to the order of buckets.
    ttft_slo: SloMode,
    /// What the header `x-sgl-tps-slo` does to the order of buckets.
    tps_slo: SloMode,
    /// Behind llm-d's sidecar, the uncached tokens from which another replica prefills.
    non_cached_tokens: u32,
    /// Whether the engines' cache events are followed, and where. By default, as advertised.
    kv_events: Option<KvEvents>,
    /// The data-parallel ranks behind each replica's port, overriding what it reports.
    data_parallel_size: Option<NonZeroU16>,
    /// Models that exist even while no replica lists them. A replica that lists none serves these.
    models: Vec<String>,
    /// Whether a model that no replica lists is taken for an adapter that any can load.
    accept_unloaded_adapters: bool,
    /// The most adapters that a replica runs at once, overriding what it reports.
    max_lora: Option<NonZeroU32>,
    /// Whether replicas on the proxy's node go first.
    prefer_local_node: bool,
    /// Whether replicas in the proxy's zone go first.
    prefer_local_zone: bool,
    /// The size of each replica's KV cache. By default as it reports, or else 500,000.
    cache_tokens: Option<NonZeroU64>,
    /// The key for the shim's own calls to replicas. Clients send their own keys.
    api_key: Option<Secret>,
    /// How load becomes a recommended number of replicas.
    autoscaling: Option<Autoscaling>,
    /// A policy file, which sorts requests into classes. Without one, all share a class.
    pub policy_config: Option<Classes>,
    /// When a request may start, whichever replica would take it.
    pub gate: Gate,
    /// Where gates send their queries.
    prometheus: Prometheus,
    /// How gates and `peers` speak to Redis.
    redis: Redis,
    /// Where load and placements are shared with the other proxies of the fleet.
    peers: Option<Peers>,
    /// Whether Warmpath only decides, and leaves the balancing to Envoy.
    observe_only: bool,
    /// `false` sends each request at once. By default `true` under `eta`, or if a class asks.
    pub late_binding: Option<bool>,
    /// The most requests on one replica, over all of Envoy's workers.
    max_ongoing_requests: Option<NonZeroU32>,
    /// An engine's step budget, for thresholds given as a fraction. Engines do not report it.
    max_num_batched_tokens: Option<NonZeroU64>,
    /// The most requests that wait, up to 100,000, for which -1 stands. With 0, none does.
    pub max_queued_requests: i64,
    /// The most bytes in all bodies in memory: arriving, waiting, or kept for a retry.
    #[cfg_attr(feature = "schema", schemars(with = "schema::Bytes"))]
    pub max_queued_bytes: ByteSize,
    /// The longest wait, up to `20m` and by default `60s`. A class may have its own `deadline`.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>"))]
    pub queue_timeout: Option<Duration>,
    /// The status of a refusal under overload.
    #[cfg_attr(feature = "schema", schemars(extend("enum" = super::admission::REFUSAL_STATUSES)))]
    pub refusal_status: u16,
    /// Whether requests may name their class, priority, replica, tier and quota.
    pub trust_hints: bool,
    /// llm-d's objectives by name, as `{premium: {priority: 2}}`.
    pub objectives: BTreeMap<String, Objective>,
    /// The first rest of a replica that keeps refusing work, up to 60 seconds.
    pub initial_backoff_s: f64,
    /// What that rest grows by with each further refusal, from 1 to 100.
    pub backoff_multiplier: f64,
    /// The longest rest of a replica that keeps refusing work, up to 60 seconds.
    pub max_backoff_s: f64,
    /// How long a new replica takes to reach a full share, up to `1h`.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    warm_up: Duration,
    /// How overdue an answer may be before its replica counts as hung, from `10ms` to `10m`.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    hang_timeout: Duration,
    /// How often each replica's metrics are read, from `10ms` to `10m`.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    poll_interval: Duration,
}

impl Default for Written {
    fn default() -> Self {
        Self {
            replicas: Vec::new(),
            discovery: None,
            routes: Vec::new(),
            policy: "eta".into(),
            policy_params: Settings::new(),
            buckets: Vec::new(),
            admission: Caps::default(),
            ttft_slo: SloMode::Disabled,
            tps_slo: SloMode::Disabled,
            non_cached_tokens: 1024,
            kv_events: None,
            data_parallel_size: None,
            models: Vec::new(),
            accept_unloaded_adapters: false,
            max_lora: None,
            prefer_local_node: true,
            prefer_local_zone: true,
            cache_tokens: None,
            api_key: None,
            autoscaling: None,
            policy_config: None,
            gate: Gate::default(),
            prometheus: Prometheus::default(),
            redis: Redis::default(),
            peers: None,
            observe_only: false,
            late_binding: None,
            max_ongoing_requests: None,
            max_num_batched_tokens: None,
            max_queued_requests: -1,
            max_queued_bytes: ByteSize::gib(1),
            queue_timeout: None,
            refusal_status: 429,
            trust_hints: false,
            objectives: BTreeMap::new(),
            initial_backoff_s: 0.025,
            backoff_multiplier: 2.0,
            max_backoff_s: 0.5,
            warm_up: Duration::from_secs(30),
            hang_timeout: Duration::from_secs(5),
            poll_interval: Duration::from_secs(1),
        }
    }
}

/// Whether `name` can stand in keys, headers and URLs as it is.
pub fn is_pool_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    name.len() <= 128
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(is_plain)
}

impl PoolConfig {
    /// This pool with a controller's `live` settings in place of the document's.
    pub fn with_settings(&self, live: &Value) -> Result<Self, ConfigError> {
        let live = document::settings(live)?;
        for key in FIXED_KEYS {
            require(
                !live.contains_key(key),
                key,
                "only the document may set this",
            )?;
        }
        Ok(Self {
            replicas: self.replicas.clone(),
            ..Self::read(&self.name, overlay(self.settings.clone(), live), &[])?
        })
    }

    /// Whether its policies or caps need the load that engines report.
    pub fn goes_by_reports(&self) -> bool {
        let mut groups = self.buckets.groups();
        groups.any(|group| group.caps != Caps::default() || group.policy.build().goes_by_reports())
    }

    /// Whether any of its policies goes by the prefix index.
    pub fn uses_prefixes(&self) -> bool {
        let mut policies = self.buckets.groups().map(|group| group.policy.build());
        policies.any(|policy| policy.uses_prefixes() && policy.indexer().is_none())
    }

    /// `replica` with the pool's defaults filled in.
    pub fn complete(&self, replica: ReplicaConfig) -> ReplicaConfig {
        ReplicaConfig {
            api_key: replica.api_key.or_else(|| self.api_key.clone()),
            cache_tokens: replica.cache_tokens.or(self.cache_tokens),
            max_ongoing_requests: replica.max_ongoing_requests.or(self.max_ongoing_requests),
            max_num_batched_tokens: replica
                .max_num_batched_tokens
                .or(self.max_num_batched_tokens),
            max_lora: replica.max_lora.or(self.max_lora),
            kv_events: replica.kv_events.or_else(|| self.kv_events.clone()),
            data_parallel_size: replica.data_parallel_size.or(self.data_parallel_size),
            ..replica
        }
    }

    /// `other_keys` may stand beside a pool's, and are suggested for a misspelt one.
    pub(super) fn read(
        name: &str,
        mut settings: Settings,
        other_keys: &[&str],
    ) -> Result<Self, ConfigError> {
        let written: Written = deserialize(&settings, other_keys)?;
        written.validate()?;
        settings.remove("replicas");
        let admission = Admission::of(&written)?;
        let mut meters = admission.gates.checks().iter().filter_map(Check::meter);
        let queries = meters
            .any(|meter| matches!(meter.source, Source::Prometheus { .. } | Source::Binary(_)));
        require(
            !queries || written.prometheus.url().is_some(),
            "prometheus.url",
            "a gate needs it; set it, or pass --prometheus-url",
        )?;
        let policy = PolicyChoice::new(&written.policy, written.policy_params)?;
        Ok(Self {
            name: name.into(),
            admission,
            buckets: Buckets::new(
                &written.buckets,
                (&policy, written.admission),
                [written.ttft_slo, written.tps_slo],
            )?,
            non_cached_tokens: written.non_cached_tokens,
            kv_events: written.kv_events,
            data_parallel_size: written.data_parallel_size,
            prometheus: written.prometheus,
            redis: written.redis,
            peers: written.peers,
            observe_only: written.observe_only,
            policy,
            replicas: written
                .replicas
                .into_iter()
                .map(|written| written.0)
                .collect(),
            discovery: written.discovery,
            routes: written.routes,
            autoscaling: written.autoscaling,
            models: written.models,
            accept_unloaded_adapters: written.accept_unloaded_adapters,
            prefer_local_node: written.prefer_local_node,
            prefer_local_zone: written.prefer_local_zone,
            warm_up: written.warm_up,
            hang_timeout: written.hang_timeout,
            poll_interval: written.poll_interval,
            api_key: written.api_key,
            cache_tokens: written.cache_tokens,
            max_ongoing_requests: written.max_ongoing_requests,
            max_num_batched_tokens: written.max_num_batched_tokens,
            max_lora: written.max_lora,
            settings,
        })
    }

    /// The pool of an entry in `pools`, which inherits from this one.
    pub(super) fn sibling(&self, entry: &Value) -> Result<Self, ConfigError> {
        let mut own = document::settings(entry)?;
        let name = own.remove("name").unwrap_or_default();
        let name = name.as_str().unwrap_or_default();
        require_name("name", name)?;
        let mut inherited = self.settings.clone();
        inherited.retain(|key, _| !OWN_KEYS.contains(&key.as_str()));
        Self::read(name, overlay(inherited, own), &["name"])?.require_source()
    }

    /// Whether a class needs `max_num_batched_tokens`, and some replica may be without it.
    pub(super) fn lacks_batch_size(&self) -> bool {
        let profiles = self.admission.classes.profiles().iter();
        let mut classes = profiles.flat_map(|profile| &profile.classes);
        let lacks_it = |replica: &ReplicaConfig| replica.max_num_batched_tokens.is_none();
        classes.any(Class::needs_batch_size)
            && self.max_num_batched_tokens.is_none()
            && (self.discovery.is_some() || self.replicas.iter().any(lacks_it))
    }

    pub(super) fn has_source(&self) -> bool {
        !self.replicas.is_empty() || self.discovery.is_some()
    }

    pub(super) fn require_source(self) -> Result<Self, ConfigError> {
        let cure = "none given; list at least one, such as http://gpu-1:8000, or set `discovery`";
        require(self.has_source(), "replicas", cure).map(|()| self)
    }
}

fn overlay(mut base: Settings, over: Settings) -> Settings {
    // One policy's parameters mean nothing to another.
    if over
        .get("policy")
        .is_some_and(|policy| Some(policy) != base.get("policy"))
    {
        base.remove("policy_params");
    }
    base.extend(over);
    base
}

impl Written {
    fn validate(&self) -> Result<(), ConfigError> {
        require_interval("poll_interval", self.poll_interval)?;
        require_interval("hang_timeout", self.hang_timeout)?;
        require(
            self.warm_up <= Duration::from_secs(3600),
            "warm_up",
            "must be at most 1h",
        )?;
        require(
            !self.routes.iter().any(String::is_empty),
            "routes",
            "give a path such as /v1/embeddings, or the name of an Envoy route",
        )?;
        if let Some(discovery) = &self.discovery {
            discovery
                .validate()
                .map_err(|error| error.under("discovery"))?;
        }
        if let Some(autoscaling) = &self.autoscaling {
            autoscaling
                .validate()
                .map_err(|error| error.under("autoscaling"))?;
        }
        self.prometheus
            .validate()
            .map_err(|error| error.under("prometheus"))?;
        self.redis
            .validate()
            .map_err(|error| error.under("redis"))?;
        if let Some(peers) = &self.peers {
            peers.validate().map_err(|error| error.under("peers"))?;
        }
        if self.replicas.len() > MAX_REPLICAS {
            let cause = format!(
                "{} given, but a pool holds {MAX_REPLICAS}",
                self.replicas.len()
            );
            return Err(ConfigError::at("replicas", cause));
        }
        let mut duplicates = Duplicates::default();
        for (index, replica::Written(replica)) in self.replicas.iter().enumerate() {
            replica
                .validate()
                .and_then(|()| duplicates.check(replica))
                .map_err(|error| error.under(&format!("replicas[{index}]")))?;
        }
        Ok(())
    }
}
