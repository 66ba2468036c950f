//! Reads what gates depend on: Prometheus, pages of metrics, and Redis.
//!
//! Metrics are read in the background, so no request waits for them. Only a quota that is kept in
//! Redis makes a request wait for I/O.

mod leased_rate;
mod prometheus;
mod quotas;
mod redis;
mod scrape;
mod services;

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{MissedTickBehavior, sleep};
use warmpath_core::config::gate::{Limit, Source};

use self::prometheus::Prometheus;
pub use self::quotas::count;
pub use self::redis::{Server, Servers};
use self::scrape::Scraper;
pub use self::services::Services;

/// The polling interval of the sources that llm-d reads for every request.
const FAST_INTERVAL: Duration = Duration::from_millis(100);

/// Spare capacity, or why it is unknown.
pub type Reading = Result<f64, String>;

impl Services {
    /// Reports a limit's readings for ever. A quota reads 1 while its Redis server takes writes, and
    /// a leased rate while it is above 0.
    pub async fn watch(&self, limit: &Limit, servers: &Servers, report: impl Fn(Reading)) {
        while let Err(error) = self.try_watch(limit, servers, &report).await {
            report(Err(format!("{error:#}")));
            sleep(FAST_INTERVAL).await;
        }
    }

    /// Fails only if no client can be made. Returns at once for a limit that has no outside source.
    async fn try_watch(
        &self,
        limit: &Limit,
        servers: &Servers,
        report: impl Fn(Reading),
    ) -> Result<()> {
        let interval = self.prometheus.cache_ttl.max(FAST_INTERVAL);
        let source = match limit {
            Limit::Meter(meter) => &meter.source,
            Limit::Quota(quota) if let Some(address) = &quota.address => {
                let (server, key) = (servers.get(address, self), quota.key(""));
                let probe = || async {
                    match &quota.leased_rate {
                        Some(rate) => leased_rate::budget(&server, rate).await,
                        None => server.check_writable(&key).await.map(|()| 1.0),
                    }
                };
                poll(FAST_INTERVAL, probe, report).await
            }
            _ => return Ok(()),
        };
        match source {
            Source::Prometheus { queries, reduce } => {
                let prometheus = Prometheus::new(self)?;
                poll(
                    interval,
                    || prometheus.first_answer(queries, *reduce),
                    report,
                )
                .await
            }
            Source::Binary(query) => {
                let prometheus = Prometheus::new(self)?;
                poll(FAST_INTERVAL, || prometheus.is_zero(query), report).await
            }
            Source::Scrape {
                load,
                reduce,
                is_budget,
                max_count_per_pod,
                pods,
            } => {
                let load = Scraper::new(self, load)?;
                let pods = pods.as_ref().map(|it| Scraper::new(self, it)).transpose()?;
                let read = || async {
                    let share =
                        scrape::share(&load, *reduce, *max_count_per_pod, pods.as_ref()).await?;
                    Ok(if *is_budget { share } else { 1.0 - share })
                };
                poll(interval, read, report).await
            }
            Source::Redis { address, key } => {
                let server = servers.get(address, self);
                poll(FAST_INTERVAL, || server.budget(key), report).await
            }
            // `warmpath-control` computes this one from the replicas' load.
            Source::Saturation { .. } => Ok(()),
        }
    }
}

/// Reports a reading, or an error, once in every `interval`.
async fn poll<F: Future<Output = Result<f64>>>(
    interval: Duration,
    fetch: impl Fn() -> F,
    report: impl Fn(Reading),
) -> ! {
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

#[cfg(test)]
mod tests;
