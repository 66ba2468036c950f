//! The whole document: the keys that belong to no pool, and the list of pools.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use smart_default::SmartDefault;

use super::aliases::{self, Alias, MAX_ALIASES};
use super::gate::Check;
use super::pool::PoolConfig;
use super::telemetry::{Annotations, Tracing};
use super::tenants::Tenants;
use super::{document, protobuf_struct};
use crate::inspect::route::{AllowedControlRoutes, Path, WAITING_SUFFIX};
use crate::model::MAX_FALLBACKS;
#[cfg(feature = "schema")]
use crate::model::settings::schema;
use crate::model::settings::{self, ConfigError, Settings, require, within};
use crate::model::{CLASS_HEADER, CLIENT_ADDRESS, FAIRNESS_HEADERS, Headers, Tenant};

/// The name of the pool whose keys are at the top level of the document.
pub const DEFAULT_POOL: &str = "default";
/// The most pools in a document.
pub const MAX_POOLS: usize = 256;

/// A configuration document. Only [`Self::parse`] and its siblings validate it and fill in `pools`.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Config {
    /// A request goes to the pool that claims its route, or else to the first with its model.
    #[serde(skip)]
    pub pools: Vec<PoolConfig>,
    /// Up to 256 pools, each with its own replicas, policy and queues. A pool inherits the top
    /// level's keys, except `replicas`, `discovery`, `models`, `routes` and `buckets`.
    #[serde(rename = "pools")]
    raw_pools: Vec<Value>,
    /// Up to 1,024 other names for models, as in `{coder: my-model}`. A name may end in `*`. An alias
    /// can also split its requests between models or pools, and fall back on others.
    #[serde(deserialize_with = "aliases::by_name")]
    #[cfg_attr(
        feature = "schema",
        schemars(with = "BTreeMap<String, aliases::ModelOrMap<Alias>>")
    )]
    pub aliases: BTreeMap<String, Alias>,
    /// The teams that may send requests. `None` if anyone may.
    #[serde(skip)]
    pub tenants: Option<Arc<Tenants>>,
    /// Up to 4,096 teams by name, each with its own API keys, priority, share, limits and models. If
    /// this key is there, a request that belongs to none of them gets 401.
    #[serde(rename = "tenants")]
    raw_tenants: BTreeMap<String, Option<Tenant>>,
    /// A header whose value names a request's tenant, in place of an API key. Set it only behind a
    /// gateway that overwrites this header in every request.
    tenant_header: Option<String>,
    /// The largest request body, also after decompression, up to `1GiB`. A larger body gets 413.
    #[default(32 << 20)]
    #[serde(deserialize_with = "body_limit")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Bytes", extend("default" = "32MiB")))]
    pub max_body_bytes: usize,
    /// Whether another replica carries on a stream whose replica dies, aborts, stalls or is drained.
    #[default(true)]
    pub continue_streams: bool,
    /// The routes that clients may call besides the inference routes: a list such as
    /// `[POST /flush_cache]`, or `true` for all.
    #[cfg_attr(feature = "schema", schemars(extend("default" = false)))]
    pub allow_control_routes: AllowedControlRoutes,
    /// A PEM file of the certificate authorities to trust for replicas, controllers, Redis,
    /// Prometheus and the span collector. It must be ASCII with no byte-order mark. By default, the
    /// system's authorities are trusted.
    pub ca_file: Option<String>,
    /// Where to record each request's replica, pick reason, predicted cached tokens and queue wait.
    pub annotations: Annotations,
    /// Exports an OpenTelemetry span for each traced request. Off by default.
    pub tracing: Option<Tracing>,
    /// The names and addresses that Envoy's configuration and the filter must agree on.
    pub envoy: Wiring,
    /// What `warmpath picker` tells its gateway.
    pub picker: Picker,
}

/// What `warmpath picker` tells its gateway.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Picker {
    /// How many more endpoints to list after the chosen one, up to 2, for the gateway's retries.
    /// Envoy AI Gateway, agentgateway and NGINX Gateway Fabric fail on a list.
    pub fallbacks: usize,
}

/// The names and addresses that Envoy's configuration and the filter must agree on.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Wiring {
    /// The name of the static Envoy cluster that leads to the shim.
    #[default("warmpath-shim")]
    pub shim_cluster: String,
    /// The loopback listener through which retries come back to the filter. `warmpath up` picks a
    /// free port.
    #[default(([127, 0, 0, 1], 9191).into())]
    pub reentry_address: SocketAddr,
    /// Whether the shim supplies the hosts of the replicas' cluster. Set it to `false` if another
    /// control plane does.
    #[default(true)]
    pub eds: bool,
    /// Whether to honour a subset of endpoints that an earlier filter has set. `false` saves a
    /// little CPU, and is the default under `warmpath up`.
    #[default(true)]
    pub subset_hint: bool,
}

fn body_limit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    match ByteSize::deserialize(deserializer)?.as_u64() {
        bytes @ 1..=bytesize::GIB => Ok(bytes as usize),
        _ => Err(de::Error::custom("must be between 1 B and 1 GiB")),
    }
}

impl Config {
    /// Reads a document as a file holds it, or as Envoy hands it over.
    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        Self::parse_with(bytes, document::parse_document)
    }

    /// Reads a document as Envoy hands it over: a protobuf `Struct`, or text in UTF-8.
    ///
    /// The module calls this, because [`Self::parse`] would link the tables of other encodings.
    pub fn parse_from_envoy(bytes: &[u8]) -> Result<Self, ConfigError> {
        Self::parse_with(bytes, |bytes| {
            document::check_size(bytes)?;
            document::parse_text(String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}'))
        })
    }

    fn parse_with(
        bytes: &[u8],
        parse: fn(&[u8]) -> Result<Value, ConfigError>,
    ) -> Result<Self, ConfigError> {
        Self::from_document(&protobuf_struct::decode(bytes).map_or_else(|| parse(bytes), Ok)?)
    }

    /// Validates a parsed document.
    pub fn from_document(document: &Value) -> Result<Self, ConfigError> {
        let mut settings = document::settings(document)?;
        Tenants::reject_bare_keys(&document["tenants"])?;
        let mut config: Self = settings::take(&mut settings)?;
        let reentry = config.envoy.reentry_address;
        require(
            reentry.ip().is_loopback() && reentry.port() != 0,
            "envoy.reentry_address",
            "must be a loopback address with a port, such as 127.0.0.1:9191",
        )?;
        require(
            config.picker.fallbacks <= MAX_FALLBACKS,
            "picker.fallbacks",
            "must be at most 2",
        )?;
        within(
            "tracing",
            config.tracing.iter().try_for_each(Tracing::validate),
        )?;
        config.pools = read_pools(settings, &std::mem::take(&mut config.raw_pools))?;
        // A list whose last tenant is commented out must not let everyone in.
        let has_tenants = document.get("tenants").is_some();
        require(
            has_tenants || config.tenant_header.is_none(),
            "tenant_header",
            "needs `tenants`, with the names that the header may have",
        )?;
        if has_tenants {
            config.read_tenants()?;
        }
        let is_valid = config.aliases.len() <= MAX_ALIASES;
        require(is_valid, "aliases", "must be at most 1024")?;
        for (name, alias) in &config.aliases {
            let place = format!("aliases.{}", name.escape_debug());
            within(&place, alias.validate(name, &config.pools))?;
        }
        Ok(config)
    }

    fn read_tenants(&mut self) -> Result<(), ConfigError> {
        let classes = Vec::from_iter(self.pools.iter().map(|pool| &pool.admission.classes));
        let written = std::mem::take(&mut self.raw_tenants);
        let tenants = Arc::new(Tenants::new(written, self.tenant_header.take(), &classes)?);
        for pool in &mut self.pools {
            pool.set_tenants(tenants.clone());
        }
        self.tenants = Some(tenants);
        Ok(())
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

    /// Those of a request's `headers` that say whose quotas and fair share it counts against.
    pub fn tenant_headers(&self, headers: Headers<'_>) -> BTreeMap<String, String> {
        let of_gates = self.pools.iter().map(|pool| pool.admission.gates.headers());
        let names = of_gates.flatten().map(String::as_str);
        let header = |name: &str| Some((name.into(), String::from_utf8(headers(name)?).ok()?));
        names
            .chain(FAIRNESS_HEADERS)
            .chain([CLASS_HEADER, CLIENT_ADDRESS])
            .filter_map(header)
            .collect()
    }

    /// One line for each setting that is valid but has no effect, or a surprising one.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.tenants.iter().flat_map(|it| it.warnings()));
        for pool in &self.pools {
            let admission = &pool.admission;
            warnings.extend_from_slice(&pool.warnings);
            warnings.extend(admission.gates.checks().iter().filter_map(Check::warning));
            let is_anonymous = !admission.trust_hints && self.tenants.is_none();
            let is_local = |check: &&Check| check.quota().is_some_and(|it| it.address.is_none());
            let mut local = admission.gates.checks().iter().filter(is_local);
            if let Some(Check { name, .. }) = local.next().filter(|_| pool.peers.is_some()) {
                warnings.push(format!("gate {name}: peers do not share a quota, so each proxy allows the whole limit; give it the `address` of their Redis"));
            }
            if is_anonymous && admission.classes.are_declared() {
                warnings.push("class and priority hints are ignored; set trust_hints: true if clients may choose them".into());
            }
            if !admission.trust_objectives && !admission.objectives.is_empty() {
                warnings.push(
                    "objectives are ignored; set trust_objectives: true if clients may choose them"
                        .into(),
                );
            }
            if is_anonymous && !admission.gates.headers().is_empty() {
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
        // Pools that inherit a setting give the same warning.
        let mut seen = std::collections::BTreeSet::new();
        warnings.retain(|warning| seen.insert(warning.clone()));
        warnings
    }
}

/// The top level gives the `listed` pools their defaults, and is a pool itself if it has replicas.
fn read_pools(top_level: Settings, listed: &[Value]) -> Result<Vec<PoolConfig>, ConfigError> {
    require(listed.len() <= MAX_POOLS, "pools", "must be at most 256")?;
    let defaults = PoolConfig::read(DEFAULT_POOL, top_level, settings::keys_of::<Config>())?;
    let mut pools = Vec::new();
    if listed.is_empty() || defaults.has_source() {
        pools.push(defaults.clone().require_source()?);
    }
    for (index, entry) in listed.iter().enumerate() {
        let place = format!("pools[{index}]");
        let pool = within(&place, defaults.inherit(entry))?;
        if pools.iter().any(|other| other.name == pool.name) {
            let cause = format!("`{}` is the name of another pool", pool.name);
            return Err(ConfigError::at("name", cause).under(&place));
        }
        pools.push(pool);
    }
    Ok(pools)
}
