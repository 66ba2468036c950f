//! How the shim reaches the services that gates read, and the other proxies.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use smart_default::SmartDefault;

use super::checks::require_name;
use super::gate::RedisAddress;
use super::replica::Secret;
#[cfg(feature = "schema")]
use crate::model::settings::schema;
use crate::model::settings::{ConfigError, check_url, require};

/// A server that answers PromQL.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Prometheus {
    /// The server's base URL, without `/api/v1/query`. Gates that run queries need this or
    /// `gcp_project`.
    url: Option<String>,
    /// The project of a Google Managed Prometheus, reached with Application Default Credentials.
    pub gcp_project: Option<String>,
    /// How long the result of a query or a scrape is reused, up to `1h`. Less than `100ms` counts
    /// as `100ms`.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    #[default(Duration::from_secs(5))]
    pub cache_ttl: Duration,
    /// How long a query or a scrape may take, from `10ms` to `1m`.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    #[default(Duration::from_secs(2))]
    pub timeout: Duration,
    /// A bearer token for the server.
    pub token: Option<Secret>,
    /// The user, for basic authentication.
    pub username: Option<String>,
    /// The password, for basic authentication.
    pub password: Option<Secret>,
}

/// How to connect to the Redis servers of a pool's gates and peers.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Redis {
    /// Whether to connect with TLS.
    pub tls: bool,
    /// A user in the server's access list. It needs `password`.
    pub username: Option<String>,
    /// The password of `username`, or of the server.
    pub password: Option<Secret>,
    /// How long a call may take, from `10ms` to `1m`. A request waits up to this long for a quota
    /// check.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    #[default(Duration::from_millis(500))]
    pub timeout: Duration,
}

/// The Redis or Valkey server through which the proxies of one fleet share their state.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Peers {
    /// The server, as `HOST:PORT`: Redis 6 or later, or Valkey, and not a cluster.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub address: RedisAddress,
    /// A secret of at least 16 bytes, which encrypts what Redis learns about prompts. All proxies
    /// need the same one. By default, one is generated for this user on this machine.
    pub key: Option<Secret>,
    /// The prefix of every key in Redis. Fleets that share a server each need their own.
    #[serde(default = "default_key_prefix")]
    pub key_prefix: String,
    /// About how much of the latest placements Redis keeps for each pool, from `1MiB` to `4GiB`. A
    /// new proxy fills its prefix index from them. A prompt takes about a twentieth of its size.
    #[serde(default = "default_history")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Bytes", extend("default" = "32MiB")))]
    pub history: ByteSize,
    /// Under late binding the proxies take turns to release waiting requests. This is the length of
    /// a turn, up to `100ms`. With `0s` they take no turns.
    #[serde(default = "default_turn", with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub turn: Duration,
}

impl Peers {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        require_name("key_prefix", &self.key_prefix)?;
        require(
            self.turn <= Duration::from_millis(100),
            "turn",
            "must be at most 100ms",
        )?;
        require(
            (ByteSize::mib(1)..=ByteSize::gib(4)).contains(&self.history),
            "history",
            "must be between 1 MiB and 4 GiB",
        )
    }
}

fn default_key_prefix() -> String {
    "warmpath".into()
}

fn default_turn() -> Duration {
    Duration::from_millis(10)
}

fn default_history() -> ByteSize {
    ByteSize::mib(32)
}

impl Prometheus {
    /// The server's URL, if one is configured.
    pub fn url(&self) -> Option<String> {
        let managed = |project| {
            format!(
                "https://monitoring.googleapis.com/v1/projects/{project}/location/global/prometheus"
            )
        };
        let named = self
            .url
            .as_ref()
            .map(|url| url.trim_end_matches('/').into());
        named.or_else(|| self.gcp_project.as_ref().map(managed))
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        self.url.iter().try_for_each(|url| check_url("url", url))?;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".:-".contains(&byte);
        let is_project =
            |id: &String| id.starts_with(char::is_alphanumeric) && id.bytes().all(is_plain);
        require(
            self.gcp_project.iter().all(is_project),
            "gcp_project",
            "must be the id or the number of a project",
        )?;
        let ways = [
            self.gcp_project.is_some(),
            self.token.is_some(),
            self.username.is_some(),
        ];
        require(
            ways.iter().filter(|is_set| **is_set).count() <= 1,
            "token",
            "set one of gcp_project, token and username",
        )?;
        require(
            self.username.is_some() || self.password.is_none(),
            "username",
            "is required with a password",
        )?;
        require(
            self.cache_ttl <= Duration::from_secs(3600),
            "cache_ttl",
            "must be at most 1h",
        )?;
        check_timeout(self.timeout)
    }
}

impl Redis {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        require(
            self.password.is_some() || self.username.is_none(),
            "password",
            "is required with a username",
        )?;
        check_timeout(self.timeout)
    }
}

fn check_timeout(timeout: Duration) -> Result<(), ConfigError> {
    let timeouts = Duration::from_millis(10)..=Duration::from_secs(60);
    require(
        timeouts.contains(&timeout),
        "timeout",
        "must be between 10ms and 1m",
    )
}
