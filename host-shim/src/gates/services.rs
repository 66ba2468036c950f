//! The settings for reaching the servers that a pool's gates read.

use anyhow::Result;
use warmpath_core::config::{self, PoolConfig};

use crate::system::net;

/// The largest answer that is read from Prometheus or from a page of metrics.
pub const MAX_REPLY_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Services {
    pub(super) prometheus: config::Prometheus,
    pub(super) redis: config::Redis,
    pub(super) ca_file: Option<String>,
}

impl Services {
    pub fn of(pool: &PoolConfig, ca_file: Option<&str>) -> Self {
        Self {
            prometheus: pool.prometheus.clone(),
            redis: pool.redis.clone(),
            ca_file: ca_file.map(Into::into),
        }
    }

    pub(super) fn http_client(&self, url: &str) -> Result<reqwest::Client> {
        let client = net::http_client(url, self.ca_file.as_deref())?;
        Ok(client.timeout(self.prometheus.timeout).build()?)
    }
}
