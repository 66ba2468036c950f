//! The configuration document: YAML or JSON, the same for the filter and the shim.

mod admission;
mod autoscaling;
pub mod buckets;
pub mod classes;
mod discovery;
mod document;
pub mod gate;
mod pool;
mod protobuf_struct;
mod replica;
#[cfg(feature = "schema")]
pub(crate) mod schema;
mod services;
mod targets;
mod telemetry;
mod text;

use std::net::SocketAddr;

use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::Value;

pub use self::admission::{Admission, MAX_QUEUED_REQUESTS, Objective};
pub use self::autoscaling::Autoscaling;
pub use self::discovery::{Controller, Discovery, Dns, Kubernetes, Port};
use self::document::require_name;
pub use self::document::{MAX_DOCUMENT_BYTES, parse_document};
pub use self::pool::{PoolConfig, is_pool_name};
pub use self::replica::{KvEvents, ReplicaConfig, ReplicaUrl, Secret};
#[cfg(feature = "schema")]
pub use self::schema::schema;
pub use self::services::{Peers, Prometheus, Redis};
pub use self::targets::Targets;
pub use self::telemetry::{Annotations, OtlpProtocol, Tracing};
pub use self::text::{NotText, decode_text};
use crate::config::classes::Classes;
use crate::inspect::route::{AllowedControlRoutes, Path, WAITING_SUFFIX};
pub use crate::model::settings::{ConfigError, Settings};
use crate::model::settings::{check_url, deserialize, require, unknown};

/// The pool whose keys stand at the top level of the document.
pub const DEFAULT_POOL: &str = "default";
/// The most pools in a document.
pub const MAX_POOLS: usize = 256;

const MAX_BODY_LIMIT: ByteSize = ByteSize::gib(1);

/// A validated document.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The pools of replicas. A request goes to the one of its route, or the first with its model.
    pub pools: Vec<PoolConfig>,
    /// The largest body that is inspected. Each request in flight may hold this much in Envoy.
    pub max_body_bytes: usize,
    /// The routes that clients may call beside the inference routes.
    pub allow_control_routes: AllowedControlRoutes,
    /// A PEM file of the authorities that sign https replicas, in place of the system's.
    pub ca_file: Option<String>,
    /// What is told of each request.
    pub annotations: Annotations,
    /// Where spans go, if any are made.
    pub tracing: Option<Tracing>,
    /// How the filter is wired into Envoy.
    pub envoy: Wiring,
}

/// The names and addresses that the Envoy configuration and the filter must agree on.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Wiring {
    /// The static cluster that leads to the shim.
    pub shim_cluster: String,
    /// The loopback listener on which refused requests come back to the filter.
    pub reentry_address: SocketAddr,
    /// Whether the replicas' cluster takes its hosts from the shim, and not another control plane.
    pub eds: bool,
    /// Whether to look for the endpoints to which an earlier filter has limited a request.
    pub subset_hint: bool,
}

impl Default for Wiring {
    fn default() -> Self {
        Self {
            shim_cluster: "warmpath-shim".into(),
            reentry_address: ([127, 0, 0, 1], 9191).into(),
            eds: true,
            subset_hint: true,
        }
    }
}

/// The keys that belong to no pool.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
struct Written {
    /// Up to 256 pools, each with its own replicas, policy and queues.
    #[cfg_attr(feature = "schema", schemars(with = "Vec<schema::ListedPool>"))]
    pools: Vec<Value>,
    /// The largest body that is inspected, up to `1GiB`. A larger one gets 413.
    #[cfg_attr(feature = "schema", schemars(with = "schema::Bytes"))]
    max_body_bytes: ByteSize,
    /// The routes that clients may call beside the inference routes: `true` for all, or a list.
    #[cfg_attr(feature = "schema", schemars(extend("default" = false)))]
    allow_control_routes: AllowedControlRoutes,
    /// A PEM file of the authorities that sign https servers, in place of the system's.
    ca_file: Option<String>,
    /// Where each request's replica, reason, predicted cached tokens and queue wait are written.
    annotations: Annotations,
    /// The export of OpenTelemetry spans.
    tracing: Option<Tracing>,
    /// The names and addresses that the Envoy configuration and the filter must agree on.
    envoy: Wiring,
}

impl Written {
    const KEYS: [&str; 7] = [
        "pools",
        "max_body_bytes",
        "allow_control_routes",
        "ca_file",
        "annotations",
        "tracing",
        "envoy",
    ];
}

impl Default for Written {
    fn default() -> Self {
        Self {
            pools: Vec::new(),
            max_body_bytes: ByteSize::mib(32),
            allow_control_routes: AllowedControlRoutes::default(),
            ca_file: None,
            annotations: Annotations::default(),
            tracing: None,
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
        let mut settings = document::settings(document)?;
        let own = Written::KEYS
            .into_iter()
            .filter_map(|key| settings.remove_entry(key));
        let written: Written = deserialize(&own.collect(), &[])?;
        let holds = (ByteSize::b(1)..=MAX_BODY_LIMIT).contains(&written.max_body_bytes);
        require(holds, "max_body_bytes", "must be between 1 B and 1 GiB")?;
        let reentry = written.envoy.reentry_address;
        require(
            reentry.ip().is_loopback() && reentry.port() != 0,
            "envoy.reentry_address",
            "must be a loopback address with a port, such as 127.0.0.1:9191",
        )?;
        if let Some(tracing) = &written.tracing {
            tracing.validate().map_err(|error| error.under("tracing"))?;
        }
        Ok(Self {
            pools: read_pools(settings, &written.pools)?,
            max_body_bytes: written.max_body_bytes.as_u64() as usize,
            allow_control_routes: written.allow_control_routes,
            ca_file: written.ca_file,
            annotations: written.annotations,
            tracing: written.tracing,
            envoy: written.envoy,
        })
    }

    /// The first pool that claims a request's path, or the name of its route in Envoy.
    pub fn pool_on_route(&self, path: &Path<'_>, route_name: impl Fn() -> Vec<u8>) -> Option<&str> {
        let name = std::cell::LazyCell::new(route_name);
        let matches = |route: &String| match route.starts_with('/') {
            true => path.starts_with(route),
            false => name
                .strip_prefix(route.as_bytes())
                .is_some_and(|rest| rest.is_empty() || rest == WAITING_SUFFIX),
        };
        let pool = self
            .pools
            .iter()
            .find(|pool| pool.routes.iter().any(matches))?;
        Some(&pool.name)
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
            if !admission.trust_hints && !admission.gates.headers().is_empty() {
                warnings.push("gates ignore the headers of tenants and tiers, so each client address has its own quota; set trust_hints: true if a gateway sets them".into());
            }
        }
        if self.pools.iter().any(PoolConfig::lacks_batch_size) {
            warnings.push("without max_num_batched_tokens, which engines do not report, prefill_busy_threshold_frac is a multiple of 8192".into());
        }
        if self.envoy.eds && self.pools.len() > 1 && self.pools.iter().any(|pool| pool.observe_only)
        {
            warnings.push("with observe_only, Envoy balances over the replicas of all pools; give each pool a cluster of your own, and set envoy.eds: false".into());
        }
        warnings.dedup();
        warnings
    }
}

/// The top level is a pool if it has replicas, and gives the `listed` pools their defaults.
fn read_pools(top_level: Settings, listed: &[Value]) -> Result<Vec<PoolConfig>, ConfigError> {
    require(listed.len() <= MAX_POOLS, "pools", "must be at most 256")?;
    let defaults = PoolConfig::read(DEFAULT_POOL, top_level, &Written::KEYS)?;
    let mut pools = Vec::new();
    if listed.is_empty() || defaults.has_source() {
        pools.push(defaults.clone().require_source()?);
    }
    for (index, entry) in listed.iter().enumerate() {
        let place = format!("pools[{index}]");
        let pool = defaults
            .sibling(entry)
            .map_err(|error| error.under(&place))?;
        if pools.iter().any(|other| other.name == pool.name) {
            let cause = format!("`{}` is the name of another pool", pool.name);
            return Err(ConfigError::at("name", cause).under(&place));
        }
        pools.push(pool);
    }
    Ok(pools)
}
