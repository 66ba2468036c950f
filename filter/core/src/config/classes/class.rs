//! One class: when its requests wait, in which order, and how many may.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use serde::Deserialize;

use crate::config::checks::check_name;
use crate::config::dynamo::tokens_in_batches;
use crate::config::gate::Gate;
use crate::model::Candidate;
#[cfg(feature = "schema")]
use crate::model::settings::schema;

const MAX_DEADLINE: Duration = Duration::from_secs(20 * 60);
/// Batch work without a deadline is due after the one completion window of OpenAI's Batch API.
const BATCH_WINDOW: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_MAX_STARVATION: Duration = Duration::from_secs(30);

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
    /// Whether requests are batch work, which runs on spare capacity and may be evicted.
    pub is_batch: bool,
    /// Whether Warmpath has added the class for batch work, because the profile had none.
    pub is_added: bool,
    pub(crate) gate: Gate,
    /// The order of the queue.
    pub order: Order,
    /// The class's weight: the uncached tokens that it may start in each round.
    pub quantum: NonZeroU64,
    /// How much may wait.
    pub limits: QueueLimits,
    /// `None` for an explicit class, which only its own name selects.
    pub(super) cell: Option<Cell>,
    /// Whether `order` is only the default, which a profile without families replaces.
    pub(super) has_default_order: bool,
    busy_tokens: Option<u64>,
    busy_batches: Option<f64>,
    busy_cache_share: Option<f64>,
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
    /// The earliest due time first, and those without one last. Dynamo's priority hints do not count.
    Edf {
        /// How long after its arrival a request is due.
        slo: Option<Duration>,
    },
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
            is_batch: false,
            is_added: false,
            gate: Gate::default(),
            order: Order::Eta,
            quantum: NonZeroU64::MIN,
            limits: QueueLimits::default(),
            cell: None,
            has_default_order: false,
            busy_tokens: None,
            busy_batches: None,
            busy_cache_share: None,
        }
    }

    pub(super) fn for_batch_work(name: String, deadline: Duration) -> Self {
        Self {
            name,
            late_binding: false,
            deadline: Some(deadline),
            is_deferrable: true,
            is_batch: true,
            is_added: true,
            order: Order::Edf {
                slo: Some(BATCH_WINDOW),
            },
            ..Self::built_in()
        }
    }

    /// Whether a replica can ever be busy for this class, by its prefill or by its cache.
    pub fn has_threshold(&self) -> bool {
        self.busy_tokens.is_some() || self.busy_batches.is_some() || self.busy_cache_share.is_some()
    }

    /// Whether the threshold depends on an engine's `max_num_batched_tokens`.
    pub(crate) fn needs_batch_size(&self) -> bool {
        self.busy_batches.is_some_and(|batches| batches > 0.0)
    }

    /// The most active prefill at which a replica is not busy: the lower of the two thresholds.
    pub fn threshold(&self, max_num_batched_tokens: Option<u64>) -> Option<u64> {
        let relative = self
            .busy_batches
            .map(|batches| tokens_in_batches(batches, max_num_batched_tokens));
        self.busy_tokens.into_iter().chain(relative).min()
    }

    /// Whether a replica with `active_prefill` tokens left to prefill is too busy for this class.
    pub fn is_busy(&self, active_prefill: u64, max_num_batched_tokens: Option<u64>) -> bool {
        self.threshold(max_num_batched_tokens)
            .is_some_and(|threshold| active_prefill > threshold)
    }

    /// Whether too much of `candidate`'s cache is in use for this class.
    pub(crate) fn is_cache_busy(&self, candidate: &Candidate) -> bool {
        self.busy_cache_share
            .is_some_and(|share| candidate.pins_more_than(share))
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
    /// The order of the class's queue. By default `edf` with `slo_ttft_ms` or `controlled_delay`,
    /// else `eta` with `late_binding`, else `fcfs` in a profile with families, and else `edf`.
    queue_policy: Option<QueuePolicy>,
    /// Under `edf`, how many milliseconds after its arrival a request is due.
    slo_ttft_ms: Option<NonZeroU32>,
    /// Whether a request that still waits after `slo_ttft_ms` is refused. It needs `edf`.
    #[serde(default)]
    controlled_delay: bool,
    /// The class's weight: the uncached tokens that it may start in each round of the scheduler.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    quantum: u64,
    /// The class's requests wait while every replica has more tokens than this left to prefill.
    prefill_busy_threshold: Option<u64>,
    /// A busy threshold as a multiple of `max_num_batched_tokens`. If `prefill_busy_threshold` is
    /// also set, the lower one applies.
    prefill_busy_threshold_frac: Option<f64>,
    /// A replica is also busy while its running requests occupy more than this share of its KV cache.
    decode_busy_threshold_frac: Option<f64>,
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
    /// Whether the class's requests are batch work, which runs only on spare capacity and may be
    /// evicted. Such a class has no family, and by default the order `edf`.
    #[serde(default)]
    spare_capacity: bool,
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
    /// Earliest deadline first, whatever Dynamo's priority hints say.
    Edf,
}

impl RawClass {
    /// `None` if the class leaves the order to its profile.
    fn order(&self) -> Option<Order> {
        let slo = self.slo();
        Some(match self.queue_policy {
            Some(QueuePolicy::Fcfs) => Order::Fcfs,
            Some(QueuePolicy::Wspt) => Order::Wspt {
                max_starvation: self.max_starvation.unwrap_or(DEFAULT_MAX_STARVATION),
            },
            Some(QueuePolicy::Eta) => Order::Eta,
            Some(QueuePolicy::Edf) => Order::Edf { slo },
            None if self.spare_capacity => Order::Edf {
                slo: slo.or(Some(BATCH_WINDOW)),
            },
            None if slo.is_some() || self.controlled_delay => Order::Edf { slo },
            None if self.late_binding => Order::Eta,
            None => return None,
        })
    }

    fn slo(&self) -> Option<Duration> {
        let millis = self.slo_ttft_ms?;
        Some(Duration::from_millis(millis.get().into()))
    }

    /// The earlier of the class's own `deadline` and the due time that `controlled_delay` enforces.
    fn deadline(&self) -> Result<Option<Duration>, String> {
        if self
            .deadline
            .is_some_and(|deadline| deadline.is_zero() || deadline > MAX_DEADLINE)
        {
            return Err("deadline: must be above 0 and at most 20m".into());
        }
        if self.controlled_delay && !matches!(self.order(), Some(Order::Edf { .. })) {
            return Err("controlled_delay: needs `queue_policy: edf`".into());
        }
        let due = self.slo().filter(|_| self.controlled_delay);
        let deadline = self.deadline.into_iter().chain(due).min();
        if deadline > Some(MAX_DEADLINE) {
            return Err("slo_ttft_ms: no request waits for over 20m, so with controlled_delay it must be at most 1200000".into());
        }
        Ok(deadline)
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
        if raw.spare_capacity && raw.policy_family.is_some() {
            return Err("spare_capacity: is for a class without a family; remove policy_family and cache_bucket".into());
        }
        for (stage, fraction) in [
            ("prefill", raw.prefill_busy_threshold_frac),
            ("decode", raw.decode_busy_threshold_frac),
        ] {
            if fraction.is_some_and(|fraction| !fraction.is_finite() || fraction < 0.0) {
                return Err(format!(
                    "{stage}_busy_threshold_frac: must be a finite number, 0 or more"
                ));
            }
        }
        Ok(Self {
            late_binding: raw.late_binding,
            deadline: raw.deadline()?,
            order: raw.order().unwrap_or(Order::Fcfs),
            has_default_order: raw.order().is_none(),
            quantum: NonZeroU64::new(raw.quantum).ok_or("quantum: must be 1 or more")?,
            limits: QueueLimits {
                requests: raw.request_queue_limit_per_worker,
                raw: raw.raw_isl_token_queue_limit_per_worker,
                cached: raw.cached_token_queue_limit_per_worker,
                uncached: raw.uncached_token_queue_limit_per_worker,
            },
            cell: raw.cell()?,
            busy_tokens: raw.prefill_busy_threshold,
            busy_batches: raw.prefill_busy_threshold_frac,
            busy_cache_share: raw.decode_busy_threshold_frac,
            is_deferrable: raw.deferrable,
            is_batch: raw.spare_capacity,
            is_added: false,
            gate: raw.gate.unwrap_or_default(),
            name: raw.name,
        })
    }
}
