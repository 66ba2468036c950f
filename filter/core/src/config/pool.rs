//! One pool's settings.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use smart_default::SmartDefault;

use super::admission::{Admission, RawAdmission};
use super::autoscaling::Autoscaling;
use super::buckets::{Buckets, Caps, RawPlacement};
use super::checks::{require_interval, require_name};
use super::classes::Class;
use super::discovery::Discovery;
use super::document;
use super::gate::{Check, Gate, Source};
use super::replica::{self, KvEvents, ReplicaConfig, Secret};
use super::services::{Peers, Prometheus, Redis};
use super::targets::Duplicates;
use super::tenants::Tenants;
use crate::model::MAX_REPLICAS;
#[cfg(feature = "schema")]
use crate::model::settings::schema;
use crate::model::settings::{self, ConfigError, Settings, keys_of, require, within};
use crate::policy::PolicyChoice;

/// The keys that listed pools do not inherit from the top level.
const OWN_KEYS: [&str; 5] = ["replicas", "discovery", "models", "routes", "buckets"];
/// The keys that live settings may not change, because they determine whom the proxy trusts.
const FIXED_KEYS: [&str; 9] = [
    "replicas",
    "discovery",
    "routes",
    "api_key",
    "trust_hints",
    "trust_objectives",
    "prometheus",
    "redis",
    "peers",
];

/// A set of replicas, and the way that requests are spread over them.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PoolConfig {
    /// The name in the pool's shared data and in its metrics.
    #[serde(skip)]
    pub name: String,
    /// The policy of the groups that do not name their own.
    #[serde(skip)]
    pub policy: PolicyChoice,
    /// Which replicas take which requests.
    #[serde(skip)]
    pub buckets: Buckets,
    /// When requests wait, and when they are refused.
    #[serde(skip)]
    pub admission: Admission,
    /// The document's tenants, which all pools share.
    #[serde(skip)]
    pub tenants: Option<Arc<Tenants>>,
    /// The settings as written, without the replicas.
    #[serde(skip)]
    settings: Settings,
    /// One line for each part of its policy file that has no effect, or another than in Dynamo.
    #[serde(skip)]
    pub(super) warnings: Vec<String>,

    /// Up to 4,096 engines, each a URL or a map. With `discovery`, they are used until that source
    /// names others.
    #[serde(deserialize_with = "replica::urls_or_maps")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<replica::UrlOrMap>"))]
    pub replicas: Vec<ReplicaConfig>,
    /// A live source of replicas.
    pub discovery: Option<Discovery>,
    /// Path prefixes, and names of Envoy routes. A pool that has any gets only matching requests.
    pub routes: Vec<String>,
    /// On vLLM, a prompt with at least this many uncached tokens is prefilled on a separate
    /// replica. By default that is decided for each request, or is 1,024 behind llm-d's sidecar.
    pub non_cached_tokens: Option<u32>,
    /// Who calls vLLM's prefill replicas. By default, this is detected for each decode replica.
    pub prefill_protocol: Option<PrefillProtocol>,
    /// Models that exist even while no replica lists them. A replica that lists none serves these.
    pub models: Vec<String>,
    /// Whether to treat a model that no replica lists as an adapter that any replica can load.
    pub accept_unloaded_adapters: bool,
    /// Whether to prefer replicas on the proxy's node.
    #[default(true)]
    pub prefer_local_node: bool,
    /// Whether to prefer replicas in the proxy's zone.
    #[default(true)]
    pub prefer_local_zone: bool,
    /// Turns on the recommended number of replicas, and says how it follows from the load.
    pub autoscaling: Option<Autoscaling>,
    /// The Prometheus server that gates query.
    pub prometheus: Prometheus,
    /// How gates and `peers` connect to Redis.
    pub redis: Redis,
    /// Shares load and placements with the other proxies of the fleet, through Redis.
    pub peers: Option<Peers>,
    /// Whether Warmpath only records what it would do, and leaves the balancing to Envoy.
    pub observe_only: bool,
    /// How long a new replica takes to ramp up to a full share of requests, up to `1h`.
    #[default(Duration::from_secs(30))]
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub warm_up: Duration,
    /// How overdue an answer may be before its replica counts as hung, from `10ms` to `10m`.
    #[default(Duration::from_secs(5))]
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub hang_timeout: Duration,
    /// How long a stream may be silent after its first token before another replica carries it on,
    /// from `10ms` to `10m`.
    #[default(Duration::from_secs(30))]
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub stall_timeout: Duration,
    /// How often each replica's models and metrics are read, from `10ms` to `10m`. Each read costs
    /// the engine about 10 ms.
    #[default(Duration::from_secs(1))]
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub poll_interval: Duration,
    /// The engines' API key, for the shim's own polls and probes. With `tenants` it is also sent with
    /// every request, in place of the client's key.
    pub api_key: Option<Secret>,
    /// The size of each replica's KV cache, in tokens. By default as reported, or else 500,000.
    cache_tokens: Option<NonZeroU64>,
    /// The size of each cache's tier in host memory, in tokens. By default, as the engine's metrics
    /// or events show.
    host_cache_tokens: Option<NonZeroU64>,
    /// The port of vLLM's `p2p` tier, to which each rank adds its number. With it, a replica is told
    /// to pull a prefix from a peer when that is quicker. By default, none is.
    p2p_port: Option<NonZeroU16>,
    /// The most requests in flight on one replica, over all of Envoy's workers. By default there is
    /// no limit.
    max_ongoing_requests: Option<NonZeroU32>,
    /// The most tokens in one step of an engine, for `prefill_busy_threshold_frac`. Engines do not
    /// report it. By default, 8,192.
    max_num_batched_tokens: Option<NonZeroU64>,
    /// The most adapters that a replica runs at once. By default, as the replica reports.
    max_lora: Option<NonZeroU32>,
    /// Whether to follow the engines' KV cache events, and on which ports. By default they are
    /// followed where an engine advertises them.
    kv_events: Option<KvEvents>,
    /// The number of data-parallel ranks behind each replica's port. By default, as reported.
    data_parallel_size: Option<NonZeroU16>,
}

/// Who calls vLLM's prefill replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum PrefillProtocol {
    /// Warmpath does, with the `kv_transfer_params` of vLLM's NIXL connector.
    Nixl,
    /// llm-d's sidecar does, in front of each decode replica.
    Sidecar,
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
        let mut pool = Self::read(&self.name, overlay(self.settings.clone(), live), &[])?;
        pool.replicas.clone_from(&self.replicas);
        if let Some(tenants) = &self.tenants {
            pool.set_tenants(tenants.clone());
        }
        Ok(pool)
    }

    /// Adds the tenants' limits to the pool's gates.
    pub(super) fn set_tenants(&mut self, tenants: Arc<Tenants>) {
        let shared = (self.peers.as_ref()).map(|peers| (&peers.address, &*peers.key_prefix));
        let limits = Gate::of_tenants(&Vec::from_iter(tenants.iter()), shared);
        (self.admission.gates).attach(&limits, None, "tenants", &self.name);
        self.tenants = Some(tenants);
    }

    /// The value of a key as it is written, for the pool or at the top level.
    pub fn written(&self, key: &str) -> Option<&Value> {
        self.settings.get(key)
    }

    /// Whether the pool's policies or caps need the load that engines report.
    pub fn goes_by_reports(&self) -> bool {
        let mut groups = self.buckets.groups();
        groups.any(|group| group.caps != Caps::default() || group.policy.build().goes_by_reports())
    }

    /// Whether any of the pool's policies uses the prefix index.
    pub fn uses_prefixes(&self) -> bool {
        let mut policies = self.buckets.groups().map(|group| group.policy.build());
        policies.any(|policy| policy.uses_prefixes() && policy.indexer().is_none())
    }

    /// Whether the document turns pulling on, for the pool or for any replica that it lists.
    pub fn pulls(&self) -> bool {
        self.p2p_port.is_some() || self.replicas.iter().any(|it| it.p2p_port.is_some())
    }

    /// `replica` with the pool's defaults filled in.
    pub fn complete(&self, replica: ReplicaConfig) -> ReplicaConfig {
        ReplicaConfig {
            api_key: replica.api_key.or_else(|| self.api_key.clone()),
            cache_tokens: replica.cache_tokens.or(self.cache_tokens),
            host_cache_tokens: replica.host_cache_tokens.or(self.host_cache_tokens),
            p2p_port: replica.p2p_port.or(self.p2p_port),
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

    /// `other_keys` are valid beside a pool's keys, and are offered as corrections of a misspelt key.
    pub(super) fn read(
        name: &str,
        mut settings: Settings,
        other_keys: &[&str],
    ) -> Result<Self, ConfigError> {
        let mut own = settings.clone();
        settings.remove("replicas");
        let admission: RawAdmission = settings::take(&mut own)?;
        let imported = admission
            .sections()
            .map(|sections| sections.apply(&mut own));
        let imported = within("policy_config", imported.transpose())?.unwrap_or_default();
        let placement: RawPlacement = settings::take(&mut own)?;
        let other_keys = [
            keys_of::<RawAdmission>(),
            keys_of::<RawPlacement>(),
            other_keys,
        ];
        let own = settings::deserialize(&own, &other_keys.concat())?;
        let (policy, buckets) = placement.validate(&imported.stages)?;
        let pool = Self {
            name: name.into(),
            admission: admission.validate(name, &policy)?,
            policy,
            buckets,
            settings,
            warnings: imported.warnings,
            ..own
        };
        pool.validate().map(|()| pool)
    }

    /// The pool of an entry in `pools`, which inherits from this one.
    pub(super) fn inherit(&self, entry: &Value) -> Result<Self, ConfigError> {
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
        let lacks_it = |replica: &ReplicaConfig| replica.max_num_batched_tokens.is_none();
        self.admission.classes.all().any(Class::needs_batch_size)
            && self.max_num_batched_tokens.is_none()
            && (self.discovery.is_some() || self.replicas.iter().any(lacks_it))
    }

    pub(super) fn has_source(&self) -> bool {
        !self.replicas.is_empty() || self.discovery.is_some()
    }

    pub(super) fn require_source(self) -> Result<Self, ConfigError> {
        let message =
            "none given; list at least one, such as http://gpu-1:8000, or set `discovery`";
        require(self.has_source(), "replicas", message).map(|()| self)
    }

    fn validate(&self) -> Result<(), ConfigError> {
        require_interval("poll_interval", self.poll_interval)?;
        require_interval("hang_timeout", self.hang_timeout)?;
        require_interval("stall_timeout", self.stall_timeout)?;
        let is_valid = self.warm_up <= Duration::from_secs(3600);
        require(is_valid, "warm_up", "must be at most 1h")?;
        require(
            !self.routes.iter().any(String::is_empty),
            "routes",
            "give a path such as /v1/embeddings, or the name of an Envoy route",
        )?;
        if let Some(discovery) = &self.discovery {
            within("discovery", discovery.validate())?;
        }
        if let Some(autoscaling) = &self.autoscaling {
            within("autoscaling", autoscaling.validate())?;
        }
        within("prometheus", self.prometheus.validate())?;
        within("redis", self.redis.validate())?;
        within("peers", self.peers.iter().try_for_each(Peers::validate))?;

        let mut meters = self
            .admission
            .gates
            .checks()
            .iter()
            .filter_map(Check::meter);
        let queries = meters
            .any(|meter| matches!(meter.source, Source::Prometheus { .. } | Source::Binary(_)));
        require(
            !queries || self.prometheus.url().is_some(),
            "prometheus.url",
            "a gate needs it; set it, or pass --prometheus-url",
        )?;

        let count = self.replicas.len();
        let message = format!("{count} given, but a pool holds {MAX_REPLICAS}");
        require(count <= MAX_REPLICAS, "replicas", &message)?;
        let mut duplicates = Duplicates::default();
        for (index, replica) in self.replicas.iter().enumerate() {
            let checked = replica.validate().and_then(|()| duplicates.check(replica));
            checked.map_err(|error| error.under(&format!("replicas[{index}]")))?;
        }
        Ok(())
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
