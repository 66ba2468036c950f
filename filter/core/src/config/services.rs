//! How the shim reaches the services that gates read, and the other proxies.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;

#[cfg(feature = "schema")]
use super::schema;
use super::{ConfigError, Secret, require_name};
use crate::config::gate::RedisAddress;
use crate::model::settings::{check_url, require};

/// A server that answers PromQL.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Prometheus {
    /// The URL that `/api/v1/query` is under.
    url: Option<String>,
    /// The project of a Google Managed Prometheus, which takes Google's credentials.
    pub gcp_project: Option<String>,
    /// How long a reading stands. It holds for scrapes too.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub cache_ttl: Duration,
    /// How long a query or a scrape may take.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub timeout: Duration,
    /// A bearer token.
    pub token: Option<Secret>,
    /// The user, for basic authentication.
    pub username: Option<String>,
    /// The password, for basic authentication.
    pub password: Option<Secret>,
}

impl Default for Prometheus {
    fn default() -> Self {
        Self {
            url: None,
            gcp_project: None,
            cache_ttl: Duration::from_secs(5),
            timeout: Duration::from_secs(2),
            token: None,
            username: None,
            password: None,
        }
    }
}

/// What every Redis server of a pool asks for.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Redis {
    /// Whether it speaks TLS.
    pub tls: bool,
    /// A user of its access list.
    pub username: Option<String>,
    /// That user's password, or the server's.
    pub password: Option<Secret>,
    /// How long a call may take. A request waits this long for a quota.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub timeout: Duration,
}

impl Default for Redis {
    fn default() -> Self {
        Self {
            tls: false,
            username: None,
            password: None,
            timeout: Duration::from_millis(500),
        }
    }
}

/// The Redis or Valkey server through which the proxies of one fleet hear of each other.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Peers {
    /// The Redis or Valkey server, as `HOST:PORT`.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub address: RedisAddress,
    /// Encrypts what Redis is told of prompts. By default it is made for this user on this machine.
    pub key: Option<Secret>,
    /// Starts every key in Redis. Fleets that share a server each need their own.
    #[serde(default = "key_prefix")]
    pub key_prefix: String,
    /// About how much of the latest placements Redis keeps, from which a new proxy starts warm.
    #[serde(default = "history")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Bytes"))]
    pub history: ByteSize,
    /// How long each proxy has the replicas to itself under late binding. With 0 they take no turns.
    #[serde(default = "turn", with = "humantime_serde")]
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

fn key_prefix() -> String {
    "warmpath".into()
}

fn turn() -> Duration {
    Duration::from_millis(10)
}

fn history() -> ByteSize {
    ByteSize::mib(32)
}

impl Prometheus {
    /// The server, if one is named.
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
