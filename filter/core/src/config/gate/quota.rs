//! What one tenant may use.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::leased_rate::LeasedRate;
use crate::model::Request;
use crate::model::messages::GateReason;

/// A crashed shim's concurrency slots are free again after this long, or after a shorter `window`.
pub(super) const LEASE: Duration = Duration::from_secs(15);

/// The characters that could end a tenant's part of a key, or are special to Redis's tools.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'@');

/// A limit that the shim checks for each request: one for each tenant, or a leased rate for all.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quota {
    /// The header that names the tenant. `None` for a leased rate, and for a limit in `tenants`.
    pub attribute: Option<String>,
    /// The rate that takes the place of `limit` and `window`, if there is one.
    pub leased_rate: Option<Box<LeasedRate>>,
    /// What is counted.
    pub unit: Unit,
    /// How many units a tenant may use.
    pub limit: u64,
    /// For a limit in `tenants`: the tenants that have it, each with its own in place of `limit`.
    pub tenant_limits: Option<Arc<BTreeMap<String, u64>>>,
    /// How long a request counts. Under [`Unit::Concurrency`], how long its lease lasts.
    pub window: Duration,
    /// Where the counts are kept, if not in the shim.
    pub address: Option<RedisAddress>,
    /// Whether a request that is over quota is stopped. Otherwise it goes on as overflow.
    pub is_blocking: bool,
    /// Whether requests count as within quota while the counts cannot be reached.
    pub fails_open: bool,
    pub(super) prefix: String,
}

/// What a quota counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Requests in a window.
    Requests,
    /// Requests in flight.
    Concurrency,
    /// Prompt and output tokens in a window.
    Tokens {
        /// The output that is assumed for a request without `max_tokens`.
        default_max_tokens: u32,
    },
}

impl Quota {
    /// The key of a tenant's count. Its suffix names the format and the unit.
    pub fn key(&self, tenant: &str) -> String {
        if let Some(rate) = &self.leased_rate {
            return rate.state_key.clone();
        }
        let millis = self.window.as_millis();
        let counted = match self.unit {
            Unit::Requests => format!("requests-{millis}ms"),
            Unit::Concurrency => "concurrency".into(),
            Unit::Tokens { .. } => format!("tokens-{millis}ms"),
        };
        let tenant = utf8_percent_encode(tenant, ESCAPED);
        let attribute = self.attribute.as_deref().unwrap_or_default();
        format!("{}{attribute}:{tenant}:v1-{counted}", self.prefix)
    }

    /// How many units `tenant` may use. `None` if the quota does not apply to it.
    pub fn limit_of(&self, tenant: &str) -> Option<u64> {
        match &self.tenant_limits {
            Some(limits) => limits.get(tenant).copied(),
            None => Some(self.limit),
        }
    }

    /// Whether a request that was not charged, for this `reason`, counts as over quota.
    pub fn is_exceeded_by(&self, reason: GateReason) -> bool {
        reason != GateReason::Error || !self.fails_open
    }

    /// Whether a request that was not charged, for this `reason`, is stopped.
    pub fn stops(&self, reason: GateReason) -> bool {
        self.is_blocking && self.is_exceeded_by(reason)
    }

    pub(crate) fn cost(&self, request: &Request, limit: u64) -> u64 {
        match self.unit {
            Unit::Requests | Unit::Concurrency => 1,
            // A background request's output is never seen, so without a limit it is refused.
            Unit::Tokens { .. } if request.is_background && request.max_tokens.is_none() => {
                limit.saturating_add(1)
            }
            Unit::Tokens { default_max_tokens } => {
                let prompt = u64::from(request.tokens);
                // A guess must not make a request too large for the whole quota.
                let assumed = u64::from(default_max_tokens) * u64::from(request.sequences());
                let assumed = assumed.min(limit.saturating_sub(prompt));
                prompt + request.max_output_tokens().map_or(assumed, u64::from)
            }
        }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rate) = &self.leased_rate {
            let (pool, burst) = (&rate.pool_id, rate.burst_seconds);
            return write!(
                f,
                "the rate that is leased to pool_id {pool:?}, with bursts of {burst} s"
            );
        }
        if self.tenant_limits.is_some() {
            return write!(f, "each tenant's own limit");
        }
        let window = humantime_serde::re::humantime::format_duration(self.window);
        match self.unit {
            Unit::Requests => write!(f, "{} requests in {window}", self.limit),
            Unit::Concurrency => write!(f, "{} requests in flight", self.limit),
            Unit::Tokens { .. } => write!(f, "{} tokens in {window}", self.limit),
        }?;
        write!(
            f,
            " for each {}",
            self.attribute.as_deref().unwrap_or_default()
        )
    }
}

/// A Redis server.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct RedisAddress {
    /// A name or an address, without brackets.
    pub host: String,
    /// The port.
    pub port: u16,
}

impl FromStr for RedisAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const ADVICE: &str =
            "write HOST:PORT, such as redis:6379; credentials and TLS go under `redis`";
        let authority: http::uri::Authority = text.parse().map_err(|_| ADVICE)?;
        match authority.port_u16() {
            Some(port) if !text.contains('@') && !authority.host().is_empty() => Ok(Self {
                host: authority.host().trim_matches(['[', ']']).into(),
                port,
            }),
            _ => Err(ADVICE),
        }
    }
}

impl TryFrom<String> for RedisAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for RedisAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}
