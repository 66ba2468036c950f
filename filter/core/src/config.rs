//! The configuration document: YAML or JSON, the same for the filter and the shim.

mod admission;
mod document;
mod protobuf_struct;
mod replica;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::Value;

pub use self::admission::{Admission, Backoff, MAX_QUEUED_REQUESTS, Objective};
pub use self::document::{ConfigError, MAX_DOCUMENT_BYTES, parse_document};
pub use self::replica::{ReplicaConfig, ReplicaUrl, Secret};
use crate::classes::Classes;
use crate::fleet::MAX_REPLICAS;
use crate::policy::{KvCost, PolicyName};
use crate::route::AllowedControlRoutes;

/// The pool whose keys stand at the top level of the document.
pub const DEFAULT_POOL: &str = "default";

const MAX_BODY_LIMIT: ByteSize = ByteSize::gib(1);
const POLL_INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(600);

/// A validated document.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The pools of replicas. A request goes to the first that knows its model.
    pub pools: Vec<PoolConfig>,
    /// The largest body that is inspected. Each request in flight may hold this much in Envoy.
    pub max_body_bytes: usize,
    /// The engines' control routes that clients may call.
    pub allow_control_routes: AllowedControlRoutes,
    /// A PEM file of the authorities that sign https replicas, in place of the system's.
    pub ca_file: Option<String>,
    /// How the filter is wired into Envoy.
    pub envoy: Wiring,
}

/// A set of replicas and the way that requests are spread over it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PoolConfig {
    /// Keys the pool's shared data, and names its EDS service.
    pub name: String,
    /// The replicas, with the pool's defaults filled in.
    pub replicas: Vec<ReplicaConfig>,
    /// What picks among them.
    pub policy: PolicyName,
    /// The settings of the policy `kv-cost`.
    pub kv_cost: KvCost,
    /// When requests wait, and when they are refused.
    pub admission: Admission,
    /// Models that exist even while no replica lists them.
    pub models: Vec<String>,
    /// How often the shim reads each replica's metrics. Each read costs the engine about 10 ms.
    pub poll_interval: Duration,
}

/// The names and addresses that the Envoy configuration and the filter must agree on.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Wiring {
    /// The static cluster that leads to the shim.
    pub shim_cluster: String,
    /// The loopback listener on which refused requests come back to the filter.
    pub reentry_address: SocketAddr,
}

impl Default for Wiring {
    fn default() -> Self {
        Self {
            shim_cluster: "warmpath-shim".into(),
            reentry_address: ([127, 0, 0, 1], 9191).into(),
        }
    }
}

/// The document as users write it.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a map of settings")]
struct Written {
    replicas: Vec<replica::Written>,
    policy: PolicyName,
    models: Vec<String>,
    cache_tokens: Option<NonZeroU64>,
    api_key: Option<Secret>,
    kv_cost: KvCost,
    policy_config: Option<Classes>,
    late_binding: Option<bool>,
    max_ongoing_requests: Option<NonZeroU32>,
    max_num_batched_tokens: Option<NonZeroU64>,
    max_queued_requests: i64,
    max_queued_bytes: ByteSize,
    #[serde(with = "humantime_serde")]
    queue_timeout: Duration,
    refusal_status: u16,
    trust_hints: bool,
    objectives: BTreeMap<String, Objective>,
    initial_backoff_s: f64,
    backoff_multiplier: f64,
    max_backoff_s: f64,
    #[serde(with = "humantime_serde")]
    poll_interval: Duration,
    max_body_bytes: ByteSize,
    allow_control_routes: AllowedControlRoutes,
    ca_file: Option<String>,
    envoy: Wiring,
}

impl Default for Written {
    fn default() -> Self {
        Self {
            replicas: Vec::new(),
            policy: PolicyName::default(),
            models: Vec::new(),
            cache_tokens: None,
            api_key: None,
            kv_cost: KvCost::default(),
            policy_config: None,
            late_binding: None,
            max_ongoing_requests: None,
            max_num_batched_tokens: None,
            max_queued_requests: -1,
            max_queued_bytes: ByteSize::gib(1),
            queue_timeout: Duration::from_secs(60),
            refusal_status: 429,
            trust_hints: false,
            objectives: BTreeMap::new(),
            initial_backoff_s: 0.025,
            backoff_multiplier: 2.0,
            max_backoff_s: 0.5,
            poll_interval: Duration::from_secs(1),
            max_body_bytes: ByteSize::mib(32),
            allow_control_routes: AllowedControlRoutes::default(),
            ca_file: None,
            envoy: Wiring::default(),
        }
    }
}

impl Config {
    /// Reads a document as a file holds it or as Envoy hands it over.
    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        let document = match protobuf_struct::decode(bytes) {
            Some(document) => document,
            None => parse_document(bytes)?,
        };
        Self::from_document(&document)
    }

    /// Validates a parsed document.
    pub fn from_document(document: &Value) -> Result<Self, ConfigError> {
        // Serde would fill a struct from a list, by position.
        if document.get("envoy").is_some_and(Value::is_array) {
            return Err(ConfigError::at("envoy", "must be a map of settings"));
        }
        let written: Written = document::deserialize(document)?;
        written.validate()?;
        let admission = Admission::of(&written)?;
        let replicas = written
            .replicas
            .into_iter()
            .map(|replica::Written(mut replica)| {
                replica.cache_tokens = replica.cache_tokens.or(written.cache_tokens);
                replica.max_ongoing_requests = replica
                    .max_ongoing_requests
                    .or(written.max_ongoing_requests);
                replica.max_num_batched_tokens = replica
                    .max_num_batched_tokens
                    .or(written.max_num_batched_tokens);
                replica.api_key = replica.api_key.or_else(|| written.api_key.clone());
                replica
            });
        Ok(Self {
            pools: vec![PoolConfig {
                name: DEFAULT_POOL.into(),
                replicas: replicas.collect(),
                policy: written.policy,
                kv_cost: written.kv_cost,
                admission,
                models: written.models,
                poll_interval: written.poll_interval,
            }],
            max_body_bytes: written.max_body_bytes.as_u64() as usize,
            allow_control_routes: written.allow_control_routes,
            ca_file: written.ca_file,
            envoy: written.envoy,
        })
    }

    /// What is accepted but has no effect, or not the one that may be expected.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for PoolConfig { admission, .. } in &self.pools {
            warnings.extend(admission.classes.warnings());
            if !admission.trust_hints
                && (admission.classes != Classes::default() || !admission.objectives.is_empty())
            {
                warnings.push("class, priority and objective hints are ignored; set trust_hints: true if clients may choose them".into());
            }
        }
        warnings
    }
}

impl Written {
    fn validate(&self) -> Result<(), ConfigError> {
        self.validate_replicas()?;
        if !(ByteSize::b(1)..=MAX_BODY_LIMIT).contains(&self.max_body_bytes) {
            let cure = format!("must be between 1 B and {MAX_BODY_LIMIT}");
            return Err(ConfigError::at("max_body_bytes", cure));
        }
        if !POLL_INTERVALS.contains(&self.poll_interval) {
            return Err(ConfigError::at(
                "poll_interval",
                "must be between 10ms and 10m",
            ));
        }
        let reentry = self.envoy.reentry_address;
        if !reentry.ip().is_loopback() || reentry.port() == 0 {
            let cure = "must be a loopback address with a port, such as 127.0.0.1:9191";
            return Err(ConfigError::at("envoy.reentry_address", cure));
        }
        Ok(())
    }

    fn validate_replicas(&self) -> Result<(), ConfigError> {
        if self.replicas.is_empty() {
            let cure = "none given; list at least one, such as http://gpu-1:8000";
            return Err(ConfigError::at("replicas", cure));
        }
        if self.replicas.len() > MAX_REPLICAS {
            let cause = format!(
                "{} given, but a pool holds {MAX_REPLICAS}",
                self.replicas.len()
            );
            return Err(ConfigError::at("replicas", cause));
        }
        let mut seen = hashbrown::HashSet::new();
        for (index, replica::Written(replica)) in self.replicas.iter().enumerate() {
            if !seen.insert(&replica.url) {
                let cause = format!("{} is listed twice; remove one", replica.url);
                return Err(ConfigError::at(format!("replicas[{index}]"), cause));
            }
        }
        Ok(())
    }
}
