//! The settings that say when a request waits, for how long, and how it is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use smart_default::SmartDefault;

use super::batch::BatchSlowdown;
use super::checks::require_range;
use super::classes::{Class, Classes};
use super::dynamo::Sections;
use super::gate::{Gate, Gates, MAX_CHECKS};
#[cfg(feature = "schema")]
use crate::model::settings::schema;
use crate::model::settings::{ConfigError, require};
use crate::model::{Backoff, ClassId, MaxQueued};
use crate::policy::PolicyChoice;

/// The most waiters in a pool, whatever is configured.
pub const MAX_QUEUED_REQUESTS: u64 = 100_000;
const DEFAULT_QUEUE_TIMEOUT: Duration = Duration::from_secs(60);
/// Agents' SDKs give up after ten minutes without a first token, which includes the prefill.
const DEFAULT_CONVERSATION_TIMEOUT: Duration = Duration::from_secs(8 * 60);
/// This is below the idle time-out in the Envoy configuration that Warmpath ships.
const MAX_QUEUE_TIMEOUT: Duration = Duration::from_secs(20 * 60);
const REFUSAL_STATUSES: [u16; 3] = [429, 503, 529];

/// How a pool admits requests.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Admission {
    /// The policy classes. Without a policy file there is one.
    pub classes: Classes,
    /// The checks of the pool and of its classes.
    pub gates: Gates,
    /// False turns late binding off, also for the classes that ask for it.
    pub late_binding: bool,
    /// Whether a long prompt waits for room in a cache, in the classes that bind late.
    pub conversation_admission: bool,
    /// The longest that it waits for that, in a class without a deadline of its own.
    pub conversation_timeout: Duration,
    /// The most requests that wait, over all workers.
    pub max_queued_requests: u64,
    /// The most bytes in request bodies, which Envoy holds in memory.
    pub max_queued_bytes: u64,
    /// The longest wait, in a class without a deadline of its own.
    pub queue_timeout: Duration,
    /// Whether a request that only late binding holds is sent at its deadline, instead of refused.
    /// True unless the operator has set `queue_timeout` or a policy file.
    pub sends_overdue: bool,
    /// Whether the pool has neither a policy file nor a gate.
    pub is_classless: bool,
    /// The status of a refusal for overload.
    pub refusal_status: u16,
    /// Whether requests may name their class, priority, replica, tier and quota.
    pub trust_hints: bool,
    /// Whether requests may name their objective. `trust_hints` implies it.
    pub trust_objectives: bool,
    /// llm-d's objectives, by name.
    pub objectives: BTreeMap<String, Objective>,
    /// How long a replica that refuses work is avoided.
    pub backoff: Backoff,
    /// How much batch work may slow interactive replies.
    pub batch_slowdown: BatchSlowdown,
}

/// What an `x-llm-d-inference-objective` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Objective {
    /// The strict priority of requests with this objective. Below zero, they are refused instead of
    /// queued.
    pub priority: i32,
}

impl Admission {
    /// Whether `class` waits for room in a replica's window.
    pub fn binds_late(&self, class: &Class) -> bool {
        self.late_binding && class.late_binding
    }

    /// The longest that any request of the pool waits.
    pub fn longest_wait(&self) -> Duration {
        let longest = |class| {
            let may_park = self.conversation_admission && self.binds_late(class);
            let class = Some(class);
            self.timeout(class, false)
                .max(self.timeout(class, may_park))
        };
        let timeouts = self.classes.all().map(longest);
        timeouts.max().unwrap_or(self.queue_timeout)
    }

    /// How long a request of `class` may wait.
    pub(crate) fn timeout(&self, class: Option<&Class>, is_parked: bool) -> Duration {
        let default = match is_parked {
            true => self.conversation_timeout,
            false => self.queue_timeout,
        };
        class.and_then(|class| class.deadline).unwrap_or(default)
    }

    /// Batch work has a count of its own, and must leave memory for the bodies of other requests.
    pub(crate) fn max_queued(&self, is_batch: bool) -> MaxQueued {
        let divisor = if is_batch { 2 } else { 1 };
        MaxQueued {
            requests: self.max_queued_requests.div_ceil(divisor),
            bytes: self.max_queued_bytes / divisor,
        }
    }

    /// The headers that the pool's gates may read.
    pub(crate) fn trusted_labels(&self) -> impl Iterator<Item = &String> {
        self.gates.labels(self.trust_hints).iter()
    }
}

/// The keys of a pool that make up its [`Admission`].
#[derive(Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub(super) struct RawAdmission {
    /// A policy file, which sorts requests into classes. By default, all requests share one class.
    policy_config: Option<Classes>,
    /// A gate that every request of the pool must pass before it may start.
    gate: Gate,
    /// Whether requests wait in the proxy until a replica is about to run out of prefill. `false`
    /// sends each request at once. By default `true` under the policy `eta`, or if a class sets it.
    late_binding: Option<bool>,
    /// Whether a long prompt waits until a replica can take it without evicting conversations that
    /// are about to return. It applies wherever late binding does.
    #[default(true)]
    conversation_admission: bool,
    /// How long such a prompt may wait before it is refused, up to `20m`. A class may have its own
    /// `deadline`. By default `queue_timeout` if that is set, and otherwise `8m`.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>"))]
    conversation_timeout: Option<Duration>,
    /// The most requests that may wait, from 0 to 100,000. -1 means 100,000.
    #[default(-1)]
    max_queued_requests: i64,
    /// The most memory for request bodies, whether they are arriving, waiting or kept for a retry.
    #[default(ByteSize::gib(1))]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Bytes", extend("default" = "1GiB")))]
    max_queued_bytes: ByteSize,
    /// How long a request may wait before it is refused, up to `20m`. A class may have its own
    /// `deadline`. By default `60s`, after which a request that only late binding holds is sent, not
    /// refused, unless there is a policy file.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<schema::Duration>"))]
    queue_timeout: Option<Duration>,
    /// The HTTP status of a refusal under overload: 429, 503 or 529.
    #[default(429)]
    #[cfg_attr(feature = "schema", schemars(extend("enum" = REFUSAL_STATUSES)))]
    refusal_status: u16,
    /// Whether clients may choose their class, priority, replica, tier and tenant, and may send
    /// headers and fields that steer an engine. Set it only behind a gateway that controls those.
    trust_hints: bool,
    /// Whether clients may name an objective, and so choose its priority. `trust_hints` allows that
    /// too, and much more.
    trust_objectives: bool,
    /// The objectives that `x-llm-d-inference-objective` may name, as in `{premium: {priority: 2}}`.
    /// An InferencePool's InferenceObjectives are added to them.
    objectives: BTreeMap<String, Objective>,
    /// How long a replica is avoided after it refuses twice in a row, from 0 to 60 seconds.
    #[default(0.025)]
    initial_backoff_s: f64,
    /// The factor by which a replica's backoff grows with each further refusal, from 1 to 100.
    #[default(2.0)]
    backoff_multiplier: f64,
    /// The longest backoff of a replica that keeps refusing work, from 0 to 60 seconds.
    #[default(0.5)]
    max_backoff_s: f64,
    /// How much slower batch work may make the mean interactive reply.
    batch_slowdown: BatchSlowdown,
}

impl RawAdmission {
    /// The parts of the policy file that are not about queues.
    pub fn sections(&self) -> Option<&Sections> {
        self.policy_config.as_ref().map(|classes| &classes.sections)
    }

    pub fn validate(self, pool: &str, policy: &PolicyChoice) -> Result<Admission, ConfigError> {
        require(
            (-1..=MAX_QUEUED_REQUESTS as i64).contains(&self.max_queued_requests),
            "max_queued_requests",
            "must be from 0 to 100000, or -1 for the most",
        )?;
        let queue_timeout = self.queue_timeout.unwrap_or(DEFAULT_QUEUE_TIMEOUT);
        let conversation_timeout = (self.conversation_timeout.or(self.queue_timeout))
            .unwrap_or(DEFAULT_CONVERSATION_TIMEOUT);
        for (key, timeout) in [
            ("queue_timeout", queue_timeout),
            ("conversation_timeout", conversation_timeout),
        ] {
            let is_valid = !timeout.is_zero() && timeout <= MAX_QUEUE_TIMEOUT;
            require(is_valid, key, "must be above 0 and at most 20m")?;
        }
        let is_valid = REFUSAL_STATUSES.contains(&self.refusal_status);
        require(is_valid, "refusal_status", "must be 429, 503 or 529")?;
        require_range("initial_backoff_s", self.initial_backoff_s, 0.0..=60.0)?;
        require_range("max_backoff_s", self.max_backoff_s, 0.0..=60.0)?;
        require_range("backoff_multiplier", self.backoff_multiplier, 1.0..=100.0)?;

        let has_policy_file = self.policy_config.is_some();
        let classes = self.policy_config.unwrap_or_default();
        let gates = all_gates(pool, &self.gate, &classes)?;
        let binds_late_by_default = policy.name() == "eta" || classes.declares_late_binding();
        let late_binding = self.late_binding.unwrap_or(binds_late_by_default);
        let mut admission = Admission {
            batch_slowdown: self.batch_slowdown.validate()?,
            is_classless: !has_policy_file && gates.checks().is_empty(),
            gates,
            classes,
            late_binding,
            conversation_admission: self.conversation_admission && late_binding,
            conversation_timeout,
            max_queued_requests: (self.max_queued_requests.try_into())
                .unwrap_or(MAX_QUEUED_REQUESTS),
            max_queued_bytes: self.max_queued_bytes.as_u64(),
            queue_timeout,
            sends_overdue: self.queue_timeout.is_none() && !has_policy_file,
            refusal_status: self.refusal_status,
            trust_hints: self.trust_hints,
            trust_objectives: self.trust_objectives || self.trust_hints,
            objectives: self.objectives,
            backoff: Backoff {
                initial_seconds: self.initial_backoff_s,
                multiplier: self.backoff_multiplier,
                max_seconds: self.max_backoff_s,
            },
        };
        let longest_wait = admission.longest_wait();
        admission.classes.add_batch_classes(longest_wait);
        Ok(admission)
    }
}

/// The pool's own checks, followed by those of its classes.
fn all_gates(pool: &str, own: &Gate, classes: &Classes) -> Result<Gates, ConfigError> {
    let mut gates = Gates::default();
    gates.attach(own, None, "", pool);
    for (rules, profile) in classes.profiles().iter().zip(0..) {
        let model = rules.model.as_deref().unwrap_or_default();
        for (rules, class) in rules.classes.iter().zip(0..) {
            let place = format!("{model}/{}", rules.name);
            gates.attach(
                &rules.gate,
                Some(ClassId { profile, class }),
                &place,
                &rules.name,
            );
        }
        gates.cover_unclassed(profile, |class| rules.is_default(class));
    }
    let count = gates.checks().len();
    let message = format!("the pool and its classes have {count} gates; keep at most {MAX_CHECKS}");
    require(count <= MAX_CHECKS, "gate", &message).map(|()| gates)
}
