//! Turns a metric's samples into a budget, and the budget into a number of requests.

use std::collections::BTreeMap;

use super::quota::RedisAddress;

/// Smaller budgets are rounding errors: `1 - 0.95 - 0.05` is not zero in doubles.
const EPSILON: f64 = 1e-9;

/// A gate on a reading of spare capacity, where 1 is idle and 0 is full.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Meter {
    /// Where the reading comes from.
    pub source: Source,
    /// The spare capacity that is reserved for ungated requests.
    pub threshold: f64,
    /// A label for the gate's metrics.
    pub inference_pool: Option<String>,
    /// The budget while there is no reading.
    pub(super) fallback: f64,
    /// The requests that fill one replica.
    pub max_concurrency: f64,
    pub(super) closes_at: String,
}

/// Where a reading comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The first of these queries that has an answer.
    Prometheus {
        /// Queries for the spare capacity.
        queries: Vec<String>,
        /// Combines the series of an answer.
        reduce: Reduce,
    },
    /// A query whose series must all be zero.
    Binary(String),
    /// A load on a page of metrics.
    Scrape {
        /// The series that give the load.
        load: Scrape,
        /// Combines the series of `load`.
        reduce: Reduce,
        /// Whether `load` measures the spare capacity instead.
        is_budget: bool,
        /// The load that fills one pod, or 0 if the load is a share already.
        max_count_per_pod: f64,
        /// The series that gives the number of pods. Without it there is one pod.
        pods: Option<Scrape>,
    },
    /// A key that holds the budget.
    Redis {
        /// The server.
        address: RedisAddress,
        /// The key.
        key: String,
    },
    /// The saturation of the pool's replicas, from the shim's own polls.
    Saturation {
        /// The waiting requests that saturate a replica.
        queue_depth: f64,
        /// The share of its KV cache in use that saturates a replica.
        cache_usage: f64,
    },
}

/// Some series on a page of metrics.
#[derive(Clone, Debug, PartialEq)]
pub struct Scrape {
    /// The page's URL.
    pub url: String,
    /// The metric's name.
    pub metric: String,
    /// The values that the series' labels must have. An absent label counts as empty.
    pub labels: BTreeMap<String, String>,
}

/// Makes one value of several series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Reduce {
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The average.
    Mean,
    /// The total.
    Sum,
}

impl Reduce {
    /// `None` without samples, and NaN if any sample is NaN.
    pub fn apply(self, samples: &[f64]) -> Option<f64> {
        let sum = samples.iter().copied().reduce(|sum, sample| sum + sample)?;
        match self {
            _ if sum.is_nan() => Some(sum),
            Self::Min => samples.iter().copied().reduce(f64::min),
            Self::Max => samples.iter().copied().reduce(f64::max),
            Self::Mean => Some(sum / samples.len() as f64),
            Self::Sum => Some(sum),
        }
    }
}

impl Source {
    pub(super) fn queries(&self) -> Vec<String> {
        let describe = |scrape: &Scrape| {
            let labels = scrape.labels.iter();
            let labels = labels.map(|(label, value)| (&**label, &**value));
            let series = super::promql::selector(&scrape.metric, &labels.collect());
            format!("{series} at {}", scrape.url)
        };
        match self {
            Self::Prometheus { queries, .. } => queries.clone(),
            Self::Binary(query) => vec![query.clone()],
            Self::Scrape { load, pods, .. } => {
                [load].into_iter().chain(pods).map(describe).collect()
            }
            Self::Redis { address, key } => vec![format!("GET {key} at {address}")],
            Self::Saturation { .. } => Vec::new(),
        }
    }
}

impl Meter {
    /// The share of the pool that gated requests may take, from 0 to 1.
    pub fn budget(&self, reading: Option<f64>) -> f64 {
        let budget = match reading.filter(|spare| spare.is_finite()) {
            Some(spare) => spare - self.threshold,
            None => self.fallback,
        };
        if budget < EPSILON {
            0.0
        } else {
            budget.min(1.0)
        }
    }

    /// How many requests `reading` admits. Any budget above zero admits at least one.
    pub fn admissions(&self, reading: Option<f64>, replicas: usize) -> u64 {
        let per_replica = match self.source {
            // Saturation measures waiting requests, and an admission adds to those.
            Source::Saturation { queue_depth, .. } if reading.is_some() => queue_depth,
            _ => self.max_concurrency,
        };
        let budget = self.budget(reading);
        let requests = budget * per_replica * replicas.max(1) as f64;
        ((requests - EPSILON).ceil() as u64).max((budget > 0.0).into())
    }
}
