//! One class: when its requests wait, in which order, and how many may.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::Deserialize;

use super::check_name;
use crate::config::gate::Gate;
#[cfg(feature = "schema")]
use crate::config::schema;

const MAX_DEADLINE: Duration = Duration::from_secs(20 * 60);
const DEFAULT_MAX_STARVATION: Duration = Duration::from_secs(30);
/// A typical step of vLLM and SGLang on a large GPU.
const UNKNOWN_BATCH_TOKENS: u64 = 8192;

/// The rules for one kind of request.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "Written")]
#[cfg_attr(feature = "schema", schemars(with = "Written"))]
pub struct Class {
    /// Unique within its profile.
    pub name: String,
    /// Whether its requests wait until a replica is about to run out of prefill.
    pub late_binding: bool,
    /// How long its requests may wait.
    pub deadline: Option<Duration>,
    /// Whether a request that a gate refuses goes to the back, and is not answered.
    pub is_deferrable: bool,
    pub(crate) gate: Gate,
    /// The order of its waiters.
    pub order: Order,
    /// Its weight: the uncached tokens that it earns in a turn.
    pub quantum: NonZeroU64,
    /// How much may wait in it.
    pub limits: QueueLimits,
    /// None for an explicit class, which only its own name selects.
    pub(super) cell: Option<Cell>,
    busy_tokens: Option<u64>,
    busy_batches: Option<f64>,
}

/// How much may wait in a class, for each replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueLimits {
    /// Requests.
    pub requests: Option<u64>,
    /// Prompt tokens.
    pub raw: Option<u64>,
    /// Prompt tokens that some replica has cached.
    pub cached: Option<u64>,
    /// Prompt tokens that no replica has cached.
    pub uncached: Option<u64>,
}

/// The order among one tenant's waiters of equal strict priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// By arrival.
    Fcfs,
    /// By cost, but by arrival once they have waited too long.
    Wspt {
        /// How long that is.
        max_starvation: Duration,
    },
    /// By arrival plus handicap.
    Eta,
}

/// A class's place in the matrix of families and buckets.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Cell {
    pub family: String,
    pub bucket: String,
}

impl Class {
    pub(super) fn synthetic() -> Self {
        Self {
            name: "default".into(),
            late_binding: true,
            deadline: None,
            is_deferrable: false,
            gate: Gate::default(),
            order: Order::Eta,
            quantum: NonZeroU64::MIN,
            limits: QueueLimits::default(),
            cell: None,
            busy_tokens: None,
            busy_batches: None,
        }
    }

    /// Whether any replica can be [busy](Self::is_busy) for it.
    pub fn has_threshold(&self) -> bool {
        self.busy_tokens.is_some() || self.busy_batches.is_some()
    }

    /// Whether its threshold depends on an engine's `max_num_batched_tokens`.
    pub(crate) fn needs_batch_size(&self) -> bool {
        self.busy_batches.is_some_and(|batches| batches > 0.0)
    }

    /// The most active prefill that leaves a replica free: the lower of the two thresholds.
    pub fn threshold(&self, max_num_batched_tokens: Option<u64>) -> Option<u64> {
        let batch = max_num_batched_tokens.unwrap_or(UNKNOWN_BATCH_TOKENS) as f64;
        let relative = self.busy_batches.map(|batches| (batches * batch) as u64);
        self.busy_tokens.into_iter().chain(relative).min()
    }

    /// Whether a replica with so many tokens left to prefill is too busy for this class.
    pub fn is_busy(&self, active_prefill: u64, max_num_batched_tokens: Option<u64>) -> bool {
        self.threshold(max_num_batched_tokens)
            .is_some_and(|threshold| active_prefill > threshold)
    }
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of a class's settings")]
struct Written {
    /// Its name, unique in the profile.
    name: String,
    /// Its family, given with `cache_bucket`. Without both, only its own name selects it.
    policy_family: Option<String>,
    /// The range of `uncached_isl_buckets` that it takes within its family.
    cache_bucket: Option<String>,
    /// The order of its queue. By default `fcfs`, or `eta` with `late_binding`.
    queue_policy: Option<QueuePolicy>,
    /// Its weight: the uncached tokens that it earns in a turn.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    quantum: u64,
    /// A replica with more tokens than this left to prefill is busy.
    prefill_busy_threshold: Option<u64>,
    /// A busy threshold as a multiple of `max_num_batched_tokens`, which must then be set.
    prefill_busy_threshold_frac: Option<f64>,
    /// The most requests that wait, for each replica.
    request_queue_limit_per_worker: Option<u64>,
    /// The most prompt tokens that wait, for each replica.
    raw_isl_token_queue_limit_per_worker: Option<u64>,
    /// The most cached tokens that wait, for each replica.
    cached_token_queue_limit_per_worker: Option<u64>,
    /// The most uncached tokens that wait, for each replica.
    uncached_token_queue_limit_per_worker: Option<u64>,
    /// Whether its requests wait until a replica is about to run out of prefill.
    #[serde(default)]
    late_binding: bool,
    /// How long its requests may wait: above 0, at most `20m`.
    #[serde(default, with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>"))]
    deadline: Option<Duration>,
    /// Under `wspt`, the wait after which age counts instead of size.
    #[serde(default, with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>", extend("default" = humantime_serde::Serde::from(DEFAULT_MAX_STARVATION))))]
    max_starvation: Option<Duration>,
    /// A gate that its requests pass after the pool's.
    gate: Option<Gate>,
    /// Whether a request that a gate refuses waits instead.
    #[serde(default)]
    deferrable: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
enum QueuePolicy {
    /// By arrival.
    Fcfs,
    /// The fewest uncached tokens first, until `max_starvation`.
    Wspt,
    /// By arrival, with a handicap for longer prompts.
    Eta,
}

impl Written {
    fn order(&self) -> Order {
        match self.queue_policy {
            Some(QueuePolicy::Fcfs) => Order::Fcfs,
            Some(QueuePolicy::Wspt) => Order::Wspt {
                max_starvation: self.max_starvation.unwrap_or(DEFAULT_MAX_STARVATION),
            },
            Some(QueuePolicy::Eta) => Order::Eta,
            None if self.late_binding => Order::Eta,
            None => Order::Fcfs,
        }
    }

    fn cell(&self) -> Result<Option<Cell>, String> {
        match (self.policy_family.clone(), self.cache_bucket.clone()) {
            (Some(family), Some(bucket)) => {
                check_name("policy_family", &family)?;
                Ok(Some(Cell { family, bucket }))
            }
            (None, None) => Ok(None),
            _ => Err("policy_family and cache_bucket go together; set both or neither".into()),
        }
    }
}

impl TryFrom<Written> for Class {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        check_name("name", &written.name)?;
        let busy_batches = written.prefill_busy_threshold_frac;
        if busy_batches.is_some_and(|batches| !batches.is_finite() || batches < 0.0) {
            return Err("prefill_busy_threshold_frac: must be a finite number, 0 or more".into());
        }
        let deadline = written.deadline;
        if deadline.is_some_and(|deadline| deadline.is_zero() || deadline > MAX_DEADLINE) {
            return Err("deadline: must be above 0 and at most 20m".into());
        }
        Ok(Self {
            late_binding: written.late_binding,
            deadline,
            order: written.order(),
            quantum: NonZeroU64::new(written.quantum).ok_or("quantum: must be 1 or more")?,
            limits: QueueLimits {
                requests: written.request_queue_limit_per_worker,
                raw: written.raw_isl_token_queue_limit_per_worker,
                cached: written.cached_token_queue_limit_per_worker,
                uncached: written.uncached_token_queue_limit_per_worker,
            },
            cell: written.cell()?,
            busy_tokens: written.prefill_busy_threshold,
            busy_batches,
            is_deferrable: written.deferrable,
            gate: written.gate.unwrap_or_default(),
            name: written.name,
        })
    }
}
