//! A team that shares the fleet with others, and the API keys that identify it.

use std::fmt;
use std::num::NonZeroU64;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use sha2::{Digest, Sha256};
use smart_default::SmartDefault;

/// The headers in which clients send an API key.
pub const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "api-key"];

/// The name under which a [`BatchMark`](super::BatchMark) has its job's tenant. No header can have it.
pub const TENANT_NAME: &str = ":tenant";

/// One team, with its keys, its rights and its limits.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a map of a tenant's settings"
)]
#[non_exhaustive]
pub struct Tenant {
    /// The name in logs and metrics.
    #[serde(skip)]
    pub name: String,
    /// The hashes of the tenant's API keys, as `warmpath key` prints them. Up to 1,024.
    #[serde(deserialize_with = "key_hashes")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub keys: Vec<KeyHash>,
    /// When requests wait, those with a higher priority go first. It may be below 0. By default 0,
    /// or what a trusted header says.
    pub priority: Option<i32>,
    /// The tenant's weight among the waiting tenants of its priority, from 1 to 1,000.
    #[default(1)]
    pub share: u32,
    /// The policy class or family of the tenant's requests. By default the policy file's default, or
    /// what a trusted header says.
    pub class: Option<String>,
    /// The models and aliases that the tenant may ask for. A name may end in `*`. By default, all.
    #[serde(deserialize_with = "model_names")]
    pub models: Option<Vec<String>>,
    /// The most requests in any minute. Further requests get 429.
    pub requests_per_minute: Option<NonZeroU64>,
    /// The most requests in any 24 hours.
    pub requests_per_day: Option<NonZeroU64>,
    /// The most prompt and output tokens in any minute.
    pub tokens_per_minute: Option<NonZeroU64>,
    /// The most prompt and output tokens in any 24 hours.
    pub tokens_per_day: Option<NonZeroU64>,
    /// The most requests that have been admitted and have not ended. Further requests wait.
    pub max_ongoing_requests: Option<NonZeroU64>,
}

impl Tenant {
    /// Whether the tenant may ask for `model`.
    pub fn may_use(&self, model: &str) -> bool {
        let matches = |name: &String| match name.strip_suffix('*') {
            Some(start) => model.starts_with(start),
            None => name == model,
        };
        (self.models.as_ref()).is_none_or(|names| names.iter().any(matches))
    }
}

/// The SHA-256 of an API key. It is written as `sha256:` and 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyHash([u8; 32]);

impl KeyHash {
    const PREFIX: &str = "sha256:";

    /// The hash of `key`.
    pub fn of(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }

    fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.trim().strip_prefix(Self::PREFIX)?, &mut bytes).ok()?;
        Some(Self(bytes))
    }
}

impl fmt::Display for KeyHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, hex::encode(self.0))
    }
}

/// The API key in the value of one of [`KEY_HEADERS`].
pub fn api_key_in(value: &[u8]) -> &[u8] {
    match value.split_at_checked("bearer ".len()) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key.trim_ascii_start(),
        _ => value,
    }
}

// A list whose last name is commented out must not allow every model.
fn model_names<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

// By hand, because serde's errors would print a key that was written here by mistake.
fn key_hashes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<KeyHash>, D::Error> {
    let written = Value::deserialize(deserializer)?;
    let items = written.as_array().map(|items| items.iter());
    let hashes = items.and_then(|items| items.map(|it| KeyHash::parse(it.as_str()?)).collect());
    hashes.ok_or_else(|| {
        de::Error::custom(
            "give a list of hashes such as [sha256:9f86…], and no key itself; `warmpath key` makes a key with its hash",
        )
    })
}
