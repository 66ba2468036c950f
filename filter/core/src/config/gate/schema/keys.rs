//! What each key of a gate holds. The tests hold its defaults and requirements to the reader's.

use serde_json::Value;

use crate::config::gate::written::{LOCAL_GATING, QUOTA_GATING, QUOTA_MODES, REDUCTIONS};

/// How a value is written.
pub(super) enum Form {
    Text,
    Number,
    Count,
    Duration,
    Choice(Vec<&'static str>),
    Labels,
    /// The type of the gate whose parameters stand under this other key.
    TypeOf(&'static str),
    Params,
    Gate,
    Gates,
}

/// What becomes of a key that is left out.
#[derive(PartialEq)]
pub(super) enum Absent {
    Required,
    Optional,
    Default(Value),
}

/// The form, default and tooltip of `key` in a gate of this `kind`.
#[rustfmt::skip]
pub(super) fn describe(kind: &str, key: &str) -> (Form, Absent, &'static str) {
    use Absent::{Optional, Required};
    use Form::{Count, Duration, Gate, Gates, Labels, Number, Params, Text, TypeOf};

    match (key, kind) {
        ("gate_type", _) => (TypeOf("gate_params"), Required, "What the gate goes by."),
        ("gate_params", _) => (Params, Optional, "The parameters of its type."),
        ("name", _) => (Text, Optional, "Its name in refusals and metrics, by default its type."),

        ("fallback", "saturation" | "prometheus-saturation") => (Number, or(0), "The saturation that is assumed in an outage, from 0 to 1."),
        ("fallback", "redis-quota" | "token-quota") => (Number, or(0), "In an outage, 0 counts all as over quota, and 1 as within it."),
        ("fallback", "prometheus-binary") => (Number, or(1), "The budget in an outage, from 0 for closed to 1."),
        ("fallback", _) => (Number, or(0), "The budget in an outage, from 0 for closed to 1."),
        ("max_concurrency", "saturation") => (Number, or(100), "In an outage, the requests that a full budget admits for each replica."),
        ("max_concurrency", _) => (Number, or(100), "The requests that a full budget admits for each replica."),
        ("threshold", _) => (Number, or(0.8), "The saturation at which it closes."),
        ("queue_depth_threshold", _) => (Number, or(5), "The requests waiting in an engine that saturate it."),
        ("kv_cache_util_threshold", _) => (Number, or(0.8), "The share of an engine's KV cache that saturates it."),
        ("baseline", "prometheus-budget") => (Number, or(0.05), "The spare capacity at which it closes, from 0 to below 1."),
        ("baseline", _) => (Number, or(0), "The spare capacity at which it closes, from 0 to below 1."),
        ("pool", "prometheus-query") => (Text, Optional, "The name of an InferencePool, used only as a label."),
        ("pool" | "model_name", _) => (Text, Required, "The name of the InferencePool whose metrics are queried."),
        ("namespace", _) => (Text, Optional, "The namespace of the InferencePool."),
        ("query", _) => (Text, Required, "PromQL that gives the spare capacity, where 1 is idle."),
        ("reduce", "prometheus-query") => (one_of(REDUCTIONS), or("min"), "How several series become one value."),
        ("reduce", _) => (one_of(REDUCTIONS), or("max"), "How several series become one value."),
        ("url", _) => (Text, Required, "The page of metrics that is scraped."),
        ("metric", _) => (Text, Required, "The metric that gives the load."),
        ("labels", _) => (Labels, Optional, "The labels that a series of `metric` must have."),
        ("max_count_per_pod", _) => (Number, or(0), "The load that fills one pod. With 0, the load is a share from 0 to 1."),
        ("pods_url", _) => (Text, Optional, "The page of metrics that has the number of pods."),
        ("pods_metric", _) => (Text, Optional, "The metric that gives the number of pods."),
        ("pods_labels", _) => (Labels, Optional, "The labels that a series of `pods_metric` must have."),
        ("budget_key", _) => (Text, or("dispatch-gate-budget"), "The key in Redis that holds the budget."),

        ("address", "token-quota") => (Text, Optional, "The Redis server, as `HOST:PORT`. Without one, the shim counts."),
        ("address", _) => (Text, Required, "The Redis server, as `HOST:PORT`."),
        ("limit", "local-max-concurrency") => (Count, Required, "The requests that it admits at once."),
        ("limit", "token-quota") => (Count, Required, "The tokens that each tenant may use in a `window`."),
        ("limit", _) => (Count, Required, "The requests that each tenant may have in a `window`, or in flight."),
        ("gating_mode", "local-max-concurrency") => (one_of(LOCAL_GATING), or("classifying"), "At the limit, `classifying` refuses and `blocking` waits."),
        ("gating_mode", _) => (one_of(QUOTA_GATING), or("blocking"), "`classifying` lets a request over quota through as `overflow`."),
        ("attribute", _) => (Text, or("userid"), "The header that names the tenant. It counts only with `trust_hints`."),
        ("mode", _) => (one_of(QUOTA_MODES), or("rate-limit"), "Whether it counts requests in a sliding `window`, or in flight."),
        ("window", _) => (Duration, or("1m"), "From `1ms` to 366 days. Under `concurrency` it is the lease, from 1 to 15 s."),
        ("prefix", _) => (Text, or("quota:"), "Starts each key in Redis."),
        ("default_max_tokens", _) => (Count, or(1024), "The output that is debited for a request without `max_tokens`."),

        ("gates", _) => (Gates, Required, "All must pass. The first that is shut gives the verdict."),
        ("gate", _) => (Gate, Required, "The gate whose refusals become waits."),
        ("saturation_gate", _) => (TypeOf("saturation_gate_params"), Required, "The type of the gate that says when tiers count."),
        ("saturation_gate_params", _) => (Params, Optional, "The parameters of `saturation_gate`."),
        ("tier_label", _) => (Text, or("tier"), "The header that names a request's tier. It counts only with `trust_hints`."),
        // The tests reject a key without a tooltip.
        _ => (Text, Optional, ""),
    }
}

fn or(default: impl Into<Value>) -> Absent {
    Absent::Default(default.into())
}

fn one_of<T>(choices: &[(&'static str, T)]) -> Form {
    Form::Choice(choices.iter().map(|(name, _)| *name).collect())
}
