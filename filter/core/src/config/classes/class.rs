//! One class: when its requests wait, in which order, and how many may.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::Deserialize;

use crate::config::checks::check_name;
use crate::config::gate::Gate;
#[cfg(feature = "schema")]
use crate::model::settings::schema;

const MAX_DEADLINE: Duration = Duration::from_secs(20 * 60);
const DEFAULT_MAX_STARVATION: Duration = Duration::from_secs(30);
/// A typical step of vLLM and SGLang on a large GPU.
const UNKNOWN_BATCH_TOKENS: u64 = 8192;

/// A queue for one kind of request, with its own order, weight and limits.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "RawClass")]
#[cfg_attr(feature = "schema", schemars(with = "RawClass"))]
pub struct Class {
    /// The class's name, unique within its profile.
    pub name: String,
    /// Whether requests wait until a replica is about to run out of prefill.
    pub late_binding: bool,
    /// How long a request may wait.
    pub deadline: Option<Duration>,
    /// Whether a request that a gate refuses goes to the back of the queue instead.
    pub is_deferrable: bool,
    pub(crate) gate: Gate,
    /// The order of the queue.
    pub order: Order,
    /// The class's weight: the uncached tokens that it may start in each round.
    pub quantum: NonZeroU64,
    /// How much may wait.
    pub limits: QueueLimits,
    /// `None` for an explicit class, which only its own name selects.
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
    /// The fewest uncached tokens first, except for requests that have waited too long.
    Wspt {
        /// The wait after which a request is ordered by arrival.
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
    pub(super) fn built_in() -> Self {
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

    /// Whether a replica can ever be [busy](Self::is_busy) for this class.
    pub fn has_threshold(&self) -> bool {
        self.busy_tokens.is_some() || self.busy_batches.is_some()
    }

    /// Whether the threshold depends on an engine's `max_num_batched_tokens`.
    pub(crate) fn needs_batch_size(&self) -> bool {
        self.busy_batches.is_some_and(|batches| batches > 0.0)
    }

    /// The most active prefill at which a replica is not busy: the lower of the two thresholds.
    pub fn threshold(&self, max_num_batched_tokens: Option<u64>) -> Option<u64> {
        let batch = max_num_batched_tokens.unwrap_or(UNKNOWN_BATCH_TOKENS) as f64;
        let relative = self.busy_batches.map(|batches| (batches * batch) as u64);
        self.busy_tokens.into_iter().chain(relative).min()
    }

    /// Whether a replica with `active_prefill` tokens left to prefill is too busy for this class.
    pub fn is_busy(&self, active_prefill: u64, max_num_batched_tokens: Option<u64>) -> bool {
        self.threshold(max_num_batched_tokens)
            .is_some_and(|threshold| active_prefill > threshold)
    }
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of a class's settings")]
struct RawClass {
    /// The class's name, unique within its profile.
    name: String,
    /// The class's family, given together with `cache_bucket`. A family needs exactly one class for
    /// each bucket. A class without a family is selected only by its own name.
    policy_family: Option<String>,
    /// The range in `uncached_isl_buckets` that this class serves within its family.
    cache_bucket: Option<String>,
    /// The order of the class's queue. By default `fcfs`, or `eta` with `late_binding`.
    queue_policy: Option<QueuePolicy>,
    /// The class's weight: the uncached tokens that it may start in each round of the scheduler.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    quantum: u64,
    /// The class's requests wait while every replica has more tokens than this left to prefill.
    prefill_busy_threshold: Option<u64>,
    /// A busy threshold as a multiple of `max_num_batched_tokens`. If `prefill_busy_threshold` is
    /// also set, the lower one applies.
    prefill_busy_threshold_frac: Option<f64>,
    /// The most requests that may wait in the class, multiplied by the number of replicas.
    request_queue_limit_per_worker: Option<u64>,
    /// The most prompt tokens that may wait in the class, multiplied by the number of replicas.
    raw_isl_token_queue_limit_per_worker: Option<u64>,
    /// The most cached tokens that may wait in the class, multiplied by the number of replicas.
    cached_token_queue_limit_per_worker: Option<u64>,
    /// The most uncached tokens that may wait in the class, multiplied by the number of replicas.
    uncached_token_queue_limit_per_worker: Option<u64>,
    /// Whether the class's requests wait until a replica is about to run out of prefill.
    #[serde(default)]
    late_binding: bool,
    /// How long the class's requests may wait, above 0 and at most `20m`. By default,
    /// `queue_timeout`.
    #[serde(default, with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>"))]
    deadline: Option<Duration>,
    /// Under `wspt`, the wait after which a request is ordered by its arrival instead of its size.
    #[serde(default, with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>", extend("default" = humantime_serde::Serde::from(DEFAULT_MAX_STARVATION))))]
    max_starvation: Option<Duration>,
    /// A gate that the class's requests must pass, after the pool's gate.
    gate: Option<Gate>,
    /// Whether a request that a gate refuses waits instead.
    #[serde(default)]
    deferrable: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
enum QueuePolicy {
    /// First come, first served.
    Fcfs,
    /// The fewest uncached tokens first, except for requests that have waited `max_starvation`.
    Wspt,
    /// Short prompts first, but a long prompt can be overtaken only for a time that grows with its
    /// length.
    Eta,
}

impl RawClass {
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

impl TryFrom<RawClass> for Class {
    type Error = String;

    fn try_from(raw: RawClass) -> Result<Self, String> {
        check_name("name", &raw.name)?;
        let busy_batches = raw.prefill_busy_threshold_frac;
        if busy_batches.is_some_and(|batches| !batches.is_finite() || batches < 0.0) {
            return Err("prefill_busy_threshold_frac: must be a finite number, 0 or more".into());
        }
        let deadline = raw.deadline;
        if deadline.is_some_and(|deadline| deadline.is_zero() || deadline > MAX_DEADLINE) {
            return Err("deadline: must be above 0 and at most 20m".into());
        }
        Ok(Self {
            late_binding: raw.late_binding,
            deadline,
            order: raw.order(),
            quantum: NonZeroU64::new(raw.quantum).ok_or("quantum: must be 1 or more")?,
            limits: QueueLimits {
                requests: raw.request_queue_limit_per_worker,
                raw: raw.raw_isl_token_queue_limit_per_worker,
                cached: raw.cached_token_queue_limit_per_worker,
                uncached: raw.uncached_token_queue_limit_per_worker,
            },
            cell: raw.cell()?,
            busy_tokens: raw.prefill_busy_threshold,
            busy_batches,
            is_deferrable: raw.deferrable,
            gate: raw.gate.unwrap_or_default(),
            name: raw.name,
        })
    }
}
