//! What gates read and count outside the shim: Prometheus, pages of metrics, and Redis.
//!
//! Meters are read in the background, so no request waits for one. Only a quota in Redis costs a request I/O.

mod prometheus;
mod quotas;
mod redis;
mod scrape;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::MissedTickBehavior;
use warmpath_core::config::gate::{Limit, Meter, Reduce, Source};
use warmpath_core::config::{self, PoolConfig};

use self::prometheus::Prometheus;
pub use self::quotas::count;
pub use self::redis::Servers;
use self::scrape::Scraper;
use crate::system::net;

/// The most of one answer that is read.
const MAX_REPLY_BYTES: usize = 16 << 20;
/// How often the sources that llm-d asks for every request are read.
const UNCACHED_INTERVAL: Duration = Duration::from_millis(100);

/// Spare capacity, or why it is unknown.
pub type Reading = Result<f64, String>;

/// How to reach the services of one pool's gates.
#[derive(Clone, Debug, PartialEq)]
pub struct Services {
    prometheus: config::Prometheus,
    redis: config::Redis,
    ca_file: Option<String>,
}

impl Services {
    pub fn of(pool: &PoolConfig, ca_file: Option<&str>) -> Self {
        Self {
            prometheus: pool.prometheus.clone(),
            redis: pool.redis.clone(),
            ca_file: ca_file.map(Into::into),
        }
    }

    /// Reports a limit's readings for ever. A quota's are 1 while its server takes writes.
    pub async fn watch(&self, limit: &Limit, servers: &Servers, report: impl Fn(Reading)) {
        match limit {
            Limit::Meter(meter) => self.watch_meter(meter, servers, report).await,
            Limit::Quota(quota) => {
                if let Some(address) = &quota.address {
                    let server = servers.get(address, self);
                    let key = quota.key("");
                    let probe = || async { server.check_writable(&key).await.map(|()| 1.0) };
                    poll(UNCACHED_INTERVAL, probe, report).await;
                }
            }
            Limit::Concurrency(_) => {}
        }
    }

    async fn watch_meter(&self, meter: &Meter, servers: &Servers, report: impl Fn(Reading)) {
        let interval = self.prometheus.cache_ttl.max(UNCACHED_INTERVAL);
        match &meter.source {
            Source::Prometheus { queries, reduce } => {
                let prometheus = Prometheus::new(self);
                poll(
                    interval,
                    || prometheus.first_answer(queries, *reduce),
                    report,
                )
                .await;
            }
            Source::Binary(query) => {
                let prometheus = Prometheus::new(self);
                poll(UNCACHED_INTERVAL, || prometheus.is_zero(query), report).await;
            }
            Source::Scrape {
                load,
                reduce,
                max_count_per_pod,
                pods,
            } => {
                let scraper = Scraper::new(self);
                let read = || scraper.spare(load, *reduce, *max_count_per_pod, pods.as_ref());
                poll(interval, read, report).await;
            }
            Source::Redis { address, key } => {
                let server = servers.get(address, self);
                poll(UNCACHED_INTERVAL, || server.budget(key), report).await;
            }
            // The control measures it.
            Source::Saturation { .. } => {}
        }
    }

    fn http_client(&self, url: &str) -> Result<reqwest::Client> {
        let client = net::http_client(url, self.ca_file.as_deref())?;
        Ok(client.timeout(self.prometheus.timeout).build()?)
    }
}

/// The cache: an answer or an error stands from the start of one fetch to the end of the next.
async fn poll<F: Future<Output = Result<f64>>>(
    interval: Duration,
    fetch: impl Fn() -> F,
    report: impl Fn(Reading),
) {
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let reading = fetch().await.and_then(|spare| {
            ensure!(spare.is_finite(), "the reading is {spare}");
            Ok(spare)
        });
        report(reading.map_err(|error| format!("{error:#}")));
    }
}

async fn read_body(response: reqwest::Response) -> Result<Vec<u8>> {
    let body = net::read_body(response, MAX_REPLY_BYTES).await?;
    ensure!(body.len() <= MAX_REPLY_BYTES, "the answer is over 16 MiB");
    Ok(body)
}

fn reduce(rule: Reduce, samples: &[f64]) -> Result<f64> {
    rule.apply(samples).context("the answer has no samples")
}

#[cfg(test)]
mod tests;
