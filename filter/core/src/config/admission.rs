//! The settings that say when a request waits, for how long, and how it is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::ConfigError;
use super::pool::Written;
use crate::config::classes::{Class, Classes};
use crate::config::gate::Gates;
use crate::model::settings::require;
use crate::model::{Backoff, MaxQueued};

/// The most waiters in a pool, whatever is configured.
pub const MAX_QUEUED_REQUESTS: u64 = 100_000;
const DEFAULT_QUEUE_TIMEOUT: Duration = Duration::from_secs(60);
/// Under the idle time-out of the shipped Envoy settings.
const MAX_QUEUE_TIMEOUT: Duration = Duration::from_secs(20 * 60);
const MAX_BACKOFF_SECONDS: f64 = 60.0;
pub(super) const REFUSAL_STATUSES: [u16; 3] = [429, 503, 529];
/// The keys of a policy file, apart from `models`.
pub(super) const POLICY_KEYS: [&str; 4] = [
    "default_policy_family",
    "uncached_isl_buckets",
    "policy_classes",
    "worker_selection",
];

/// How a pool admits requests.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Admission {
    /// The policy classes. Without a policy file there is one.
    pub classes: Classes,
    /// The checks of the pool and of its classes.
    pub gates: Gates,
    /// False turns late binding off, also for the classes that ask for it.
    pub late_binding: bool,
    /// The most requests that wait, over all workers.
    pub max_queued_requests: u64,
    /// The most bytes in their bodies, which Envoy holds in memory.
    pub max_queued_bytes: u64,
    /// The longest wait, in a class without a deadline of its own.
    pub queue_timeout: Duration,
    /// Whether a request that only late binding holds is sent when that is over, and not refused.
    /// So it is while no one has asked for a deadline or a class.
    pub sends_overdue: bool,
    /// Whether it has neither a policy file nor a gate.
    pub is_classless: bool,
    /// The status of a refusal for overload.
    pub refusal_status: u16,
    /// Whether requests may name their class, priority, replica, tier and quota.
    pub trust_hints: bool,
    /// llm-d's objectives, by name.
    pub objectives: BTreeMap<String, Objective>,
    /// How long a replica that refuses work is left alone.
    pub backoff: Backoff,
}

/// What an `x-llm-d-inference-objective` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Objective {
    /// A strict priority. Below zero, the request is refused instead of queued.
    pub priority: i32,
}

impl Admission {
    /// Whether `class` waits for room in a replica's window.
    pub fn binds_late(&self, class: &Class) -> bool {
        self.late_binding && class.late_binding
    }

    /// The longest that any of its requests waits.
    pub fn longest_wait(&self) -> Duration {
        let classes = self
            .classes
            .profiles()
            .iter()
            .flat_map(|profile| &profile.classes);
        let deadlines = classes.map(|class| class.deadline.unwrap_or(self.queue_timeout));
        deadlines.max().unwrap_or(self.queue_timeout)
    }

    pub(crate) fn max_queued(&self) -> MaxQueued {
        MaxQueued {
            requests: self.max_queued_requests,
            bytes: self.max_queued_bytes,
        }
    }

    /// The headers that its gates may read.
    pub(crate) fn trusted_labels(&self) -> impl Iterator<Item = &String> {
        self.gates.labels(self.trust_hints).iter()
    }

    pub(super) fn of(written: &Written) -> Result<Self, ConfigError> {
        let queued = written.max_queued_requests;
        require(
            (-1..=MAX_QUEUED_REQUESTS as i64).contains(&queued),
            "max_queued_requests",
            "must be from 0 to 100000, or -1 for the most",
        )?;
        let timeout = written.queue_timeout.unwrap_or(DEFAULT_QUEUE_TIMEOUT);
        require(
            !timeout.is_zero() && timeout <= MAX_QUEUE_TIMEOUT,
            "queue_timeout",
            "must be above 0 and at most 20m",
        )?;
        require(
            REFUSAL_STATUSES.contains(&written.refusal_status),
            "refusal_status",
            "must be 429, 503 or 529",
        )?;
        for (key, seconds) in [
            ("initial_backoff_s", written.initial_backoff_s),
            ("max_backoff_s", written.max_backoff_s),
        ] {
            require(
                (0.0..=MAX_BACKOFF_SECONDS).contains(&seconds),
                key,
                "must be from 0 to 60 seconds",
            )?;
        }
        require(
            (1.0..=100.0).contains(&written.backoff_multiplier),
            "backoff_multiplier",
            "must be from 1 to 100",
        )?;
        let asks_for_it = written.policy == "eta"
            || written.policy_config.as_ref().is_some_and(|classes| {
                let synthetic = Classes::default();
                let mut declared = classes
                    .profiles()
                    .iter()
                    .filter(|profile| !synthetic.profiles().contains(profile));
                declared.any(|profile| profile.classes.iter().any(|class| class.late_binding))
            });
        let classes = written.policy_config.clone().unwrap_or_default();
        let gates = Gates::new(&written.gate, &classes)?;
        Ok(Self {
            is_classless: written.policy_config.is_none() && gates.checks().is_empty(),
            gates,
            classes,
            late_binding: written.late_binding.unwrap_or(asks_for_it),
            max_queued_requests: u64::try_from(queued).unwrap_or(MAX_QUEUED_REQUESTS),
            max_queued_bytes: written.max_queued_bytes.as_u64(),
            queue_timeout: timeout,
            sends_overdue: written.queue_timeout.is_none() && written.policy_config.is_none(),
            refusal_status: written.refusal_status,
            trust_hints: written.trust_hints,
            objectives: written.objectives.clone(),
            backoff: Backoff {
                initial_seconds: written.initial_backoff_s,
                multiplier: written.backoff_multiplier,
                max_seconds: written.max_backoff_s,
            },
        })
    }
}

/// Moves a policy file that was pasted into the top level under `policy_config`.
pub(super) fn gather_policy_keys(settings: &mut Map<String, Value>) -> Result<(), ConfigError> {
    // The document's own `models` is a list.
    let models = settings
        .get("models")
        .is_some_and(Value::is_object)
        .then_some("models");
    let pasted: Map<_, _> = POLICY_KEYS
        .into_iter()
        .chain(models)
        .filter_map(|key| settings.remove_entry(key))
        .collect();
    let Some(key) = pasted.keys().next().cloned() else {
        return Ok(());
    };
    match settings.insert("policy_config".into(), pasted.into()) {
        None => Ok(()),
        Some(_) => Err(ConfigError::at(
            key,
            "a policy file is also given in policy_config; keep one",
        )),
    }
}
