//! The settings of a remote prefix indexer, which a policy may use in place of the local index.

use std::time::Duration;

use serde::Deserialize;

use crate::model::settings;

/// A remote service that knows which engines have which blocks cached.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Indexer {
    /// The indexer's address, starting with `http://`, `https://` or `unix:`.
    pub endpoint: String,
    /// How long a query may take, from `1ms` to `10s`.
    #[serde(with = "humantime_serde", default = "Indexer::default_timeout")]
    #[cfg_attr(feature = "schema", schemars(with = "settings::schema::Duration"))]
    pub timeout: Duration,
    /// The most queries in flight, at least 1. A query beyond this counts as a cache miss.
    #[serde(default = "Indexer::default_max_concurrent")]
    pub max_concurrent: u16,
}

impl Indexer {
    /// Identifies the indexer on the link.
    pub fn id(&self) -> u64 {
        xxhash_rust::xxh64::xxh64(self.endpoint.as_bytes(), 0)
    }

    fn default_timeout() -> Duration {
        Duration::from_millis(100)
    }

    fn default_max_concurrent() -> u16 {
        32
    }

    pub(super) fn is_valid(&self) -> bool {
        let is_socket = self
            .endpoint
            .strip_prefix("unix:")
            .is_some_and(|path| !path.is_empty());
        (is_socket || settings::check_url("", &self.endpoint).is_ok())
            && (Duration::from_millis(1)..=Duration::from_secs(10)).contains(&self.timeout)
            && self.max_concurrent > 0
    }
}
