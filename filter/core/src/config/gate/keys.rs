//! The format, default and description of each key of a gate. The parser and the schema share them.

/// How a value is written.
#[derive(Clone, Copy)]
pub(super) enum Format {
    Text,
    Url,
    Header,
    /// The test that the number must pass, and that test in words.
    Number(fn(f64) -> bool, &'static str),
    /// A whole number from 1.
    Count,
    /// True or false.
    Flag,
    Duration,
    Choice(&'static [&'static str]),
    Labels,
    /// The type of the gate whose parameters are under this other key.
    TypeOf(#[cfg_attr(not(feature = "schema"), expect(dead_code))] &'static str),
    Params,
    Gate,
    Gates,
}

/// What happens if a key is left out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Absent {
    Required,
    Optional,
    /// The key has this default.
    Or(&'static str),
}

/// llm-d clamps these to their range.
const CLAMPED: Format = Format::Number(|_| true, "from 0 to 1");
const POSITIVE: Format = Format::Number(|n| n > 0.0, "above 0");
const NOT_NEGATIVE: Format = Format::Number(|n| n >= 0.0, "from 0");
const BASELINE: Format = Format::Number(|n| (0.0..1.0).contains(&n), "from 0 to below 1");
const USAGE: Format = Format::Number(|n| n > 0.0 && n <= 1.0, "above 0 and at most 1");
const SWITCH: Format = Format::Number(
    |n| n == 0.0 || n == 1.0,
    "that is 0, for closed, or 1, for open",
);
const REDUCTION: Format = Format::Choice(&["min", "max", "mean", "sum"]);
const GATING: Format = Format::Choice(&["blocking", "classifying"]);

/// The format, default and description of `key` in a gate of type `kind`.
#[rustfmt::skip]
pub(super) fn describe(kind: &str, key: &str) -> (Format, Absent, &'static str) {
    use Absent::*;
    use Format::*;

    match (key, kind) {
        ("gate_type", _) => (TypeOf("gate_params"), Required, "The type of the gate, which determines what it measures."),
        ("gate_params", _) => (Params, Optional, "The parameters of `gate_type`."),
        ("name", _) => (Text, Optional, "The gate's name in refusals and metrics. By default, its type."),

        ("fallback", "saturation" | "prometheus-saturation") => (CLAMPED, Or("0"), "While there is no reading, the budget is 1 minus this value: 0 is fully open, and 1 is closed."),
        ("fallback", "redis-quota" | "sql-quota" | "token-quota") => (SWITCH, Or("0"), "While the counts cannot be reached, 0 treats every request as over quota, and 1 as within quota."),
        ("fallback", "prometheus-binary") => (CLAMPED, Or("1"), "The budget while there is no reading, from 0 (closed) to 1 (fully open)."),
        ("fallback", _) => (CLAMPED, Or("0"), "The budget while there is no reading, from 0 (closed) to 1 (fully open)."),
        ("max_concurrency", "saturation") => (POSITIVE, Or("100"), "While there is no reading, how many requests a full budget admits for each replica."),
        ("max_concurrency", _) => (POSITIVE, Or("100"), "How many requests a full budget admits for each replica."),
        ("threshold", _) => (NOT_NEGATIVE, Or("0.8"), "The saturation at which the gate closes, where 1 is a saturated pool."),
        ("queue_depth_threshold", _) => (POSITIVE, Or("5"), "The number of waiting requests at which an engine counts as saturated."),
        ("kv_cache_util_threshold", _) => (USAGE, Or("0.8"), "The share of its KV cache in use at which an engine counts as saturated, above 0 and at most 1."),
        ("baseline", "prometheus-budget") => (BASELINE, Or("0.05"), "The spare capacity at which the gate closes, from 0 to below 1."),
        ("baseline", _) => (BASELINE, Or("0"), "The spare capacity at which the gate closes, from 0 to below 1."),
        ("pool", "prometheus-query") => (Text, Optional, "The name of an InferencePool, used only to label the gate's metrics."),
        ("pool" | "model_name", _) => (Text, Required, "The name of the InferencePool whose metrics are queried."),
        ("namespace", _) => (Text, Optional, "The namespace of the InferencePool. By default, any."),
        ("min_ready_endpoints", _) => (Count, Or("1"), "How many endpoints must be ready for the gate to open."),
        ("fail_open", _) => (Flag, Or("false"), "Whether the gate is open while there is no reading."),
        ("query", _) => (Text, Required, "A PromQL query for the spare capacity, where 1 is idle and 0 is full."),
        ("reduce", "prometheus-query") => (REDUCTION, Or("min"), "How several series are combined into one value."),
        ("reduce", _) => (REDUCTION, Optional, "How several series are combined into one value. By default `max`, or `min` if `value_type` is `budget`."),
        ("url", _) => (Url, Required, "The URL of the metrics page to scrape."),
        ("metric", _) => (Text, Required, "The metric that gives the load."),
        ("value_type", _) => (Choice(&["saturation", "budget"]), Or("saturation"), "Whether `metric` measures the load (`saturation`) or the spare capacity (`budget`)."),
        ("labels", _) => (Labels, Optional, "The labels that a series of `metric` must have."),
        ("max_count_per_pod", _) => (NOT_NEGATIVE, Or("0"), "The value of `metric` that fills one pod. With 0, `metric` is already a share from 0 to 1."),
        ("pods_url", _) => (Url, Optional, "The URL of the metrics page that has the number of pods. Give it with `pods_metric`."),
        ("pods_metric", _) => (Text, Optional, "The metric that gives the number of pods. By default there is one pod."),
        ("pods_labels", _) => (Labels, Optional, "The labels that a series of `pods_metric` must have."),
        ("budget_key", _) => (Text, Or("dispatch-gate-budget"), "The Redis key that holds the budget, a number from 0 to 1."),
        ("control_key", _) => (Text, Required, "The Redis hash in which a controller leases a rate."),
        ("state_key", _) => (Text, Optional, "The Redis hash that holds the token bucket. By default, `control_key` followed by `:state`."),
        ("pool_id", _) => (Text, Optional, "The `pool_id` that the lease must name. By default, the name of the class that has the gate, or else of the pool."),
        ("burst_seconds", _) => (POSITIVE, Or("1"), "How many seconds of the rate may be used at once."),

        ("address", "token-quota" | "sql-quota") => (Text, Optional, "The Redis server that keeps the counts, as `HOST:PORT`. By default, each shim counts by itself."),
        ("address", _) => (Text, Required, "The Redis server, as `HOST:PORT`."),
        ("limit", "local-max-concurrency") => (Count, Required, "The most requests that may be in flight through the gate."),
        ("limit", "token-quota") => (Count, Required, "The prompt and output tokens that each tenant may use in a `window`."),
        ("limit", _) => (Count, Required, "The requests that each tenant may make in a `window`, or may have in flight."),
        ("gating_mode", "local-max-concurrency") => (GATING, Or("classifying"), "At the limit, `classifying` refuses a request, and `blocking` makes it wait."),
        ("gating_mode", _) => (GATING, Or("blocking"), "`blocking` stops a request that is over quota. `classifying` lets it through, classified as `overflow`."),
        ("attribute", _) => (Header, Or("userid"), "The header that names the tenant. Without `trust_hints`, the client's address is used instead."),
        ("mode", _) => (Choice(&["rate-limit", "concurrency"]), Or("rate-limit"), "`rate-limit` counts requests in a sliding `window`. `concurrency` counts requests in flight."),
        ("window", _) => (Duration, Or("1m"), "The sliding window, from `1ms` to 366 days. In the mode `concurrency` it is the lease of a request, and is clamped to between 1 and 15 s."),
        ("prefix", _) => (Text, Or("quota:"), "The prefix of each key in Redis."),
        ("default_max_tokens", _) => (Count, Or("1024"), "The output tokens that are charged in advance for a request without `max_tokens`."),

        ("gates", _) => (Gates, Required, "The gates that a request must all pass. The first closed gate decides whether it waits or is refused."),
        ("gate", _) => (Gate, Required, "The inner gate. Requests that it would refuse wait instead."),
        ("saturation_gate", _) => (TypeOf("saturation_gate_params"), Required, "The type of the gate that detects saturation. Tiers matter only while it is closed."),
        ("saturation_gate_params", _) => (Params, Optional, "The parameters of `saturation_gate`."),
        ("tier_label", _) => (Header, Or("tier"), "The header that names a request's tier. It is read only with `trust_hints`."),
        // The tests reject a key without a description.
        _ => (Text, Optional, ""),
    }
}
