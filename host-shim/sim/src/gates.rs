//! What a gate's source would report, if it watched the simulated fleet.
//!
//! A gate that reads the engines' load gets it from its own pool's engines. Any other source is
//! not simulated, and always reports a fully spare pool.

use std::time::Duration;

use warmpath_core::config::PoolConfig;
use warmpath_core::config::gate::{Check, Reduce, Source};

use crate::fleet::Load;

/// How often the shim reads a source that it does not cache.
const UNCACHED_INTERVAL: Duration = Duration::from_millis(100);
/// The waiting requests, and the share of the cache, at which llm-d calls a replica saturated.
const SATURATION: (f64, f64) = (5.0, 0.8);

/// A gate's source.
pub enum Sensor {
    /// llm-d's pool saturation: for each replica, the limit that it is nearest to.
    Saturation,
    /// The waiting requests, as a share of the requests that fill the pool.
    Queue {
        per_replica: f64,
    },
    /// Whether any replica has a waiting request.
    AnyQueue,
    /// One of the engines' gauges, with a series for each replica.
    Gauge {
        read: fn(&Load) -> f64,
        reduce: Reduce,
        /// The value that leaves nothing spare.
        full: f64,
    },
    Unsimulated,
}

impl Sensor {
    /// The source of `check` and how often it is read. `None` if the shim reads nothing for it.
    pub fn of(check: &Check, pool: &PoolConfig) -> Option<(Self, Duration)> {
        if check
            .quota()
            .is_some_and(|quota| quota.leased_rate.is_some())
        {
            return Some((Self::Unsimulated, UNCACHED_INTERVAL));
        }
        let meter = check.meter()?;
        let cached = pool.prometheus.cache_ttl.max(UNCACHED_INTERVAL);
        Some(match &meter.source {
            Source::Saturation { .. } => return None,
            Source::Binary(_) => (Self::AnyQueue, UNCACHED_INTERVAL),
            _ if check.kind == "prometheus-saturation" => (Self::Saturation, cached),
            _ if check.kind == "prometheus-budget" => {
                let per_replica = meter.max_concurrency;
                (Self::Queue { per_replica }, cached)
            }
            Source::Scrape {
                load,
                reduce,
                is_budget: false,
                max_count_per_pod,
                pods,
            } if let Some(read) = gauge(&load.metric) => {
                let pods = pods.as_ref().map_or(1, |_| pool.replicas.len());
                let (reduce, full) = (*reduce, max_count_per_pod * pods as f64);
                let full = if full > 0.0 { full } else { 1.0 };
                (Self::Gauge { read, reduce, full }, cached)
            }
            Source::Redis { .. } => (Self::Unsimulated, UNCACHED_INTERVAL),
            _ => (Self::Unsimulated, cached),
        })
    }

    /// The spare capacity, where 1 is idle and 0 is full.
    pub fn read(&self, loads: &[Load]) -> Result<f64, String> {
        let over_replicas = |reduce: Reduce, read: &dyn Fn(&Load) -> f64| {
            let samples = Vec::from_iter(loads.iter().map(read));
            reduce.apply(&samples).ok_or("the pool has no replicas")
        };
        let used = match *self {
            Self::Saturation => over_replicas(Reduce::Mean, &|load| {
                f64::max(
                    waiting(load) / SATURATION.0,
                    load.cache_usage / SATURATION.1,
                )
            })?,
            Self::Queue { per_replica } => over_replicas(Reduce::Mean, &waiting)? / per_replica,
            Self::AnyQueue => over_replicas(Reduce::Max, &waiting)?.min(1.0),
            Self::Gauge { read, reduce, full } => (over_replicas(reduce, &read)? / full).min(1.0),
            Self::Unsimulated => 0.0,
        };
        Ok(1.0 - used)
    }
}

fn gauge(metric: &str) -> Option<fn(&Load) -> f64> {
    Some(match metric {
        "vllm:num_requests_running" | "sglang:num_running_reqs" => |load| load.stats.running as f64,
        "vllm:num_requests_waiting" | "sglang:num_queue_reqs" => waiting,
        "vllm:kv_cache_usage_perc" | "sglang:token_usage" => |load| load.cache_usage,
        _ => return None,
    })
}

fn waiting(load: &Load) -> f64 {
    load.stats.waiting as f64
}
