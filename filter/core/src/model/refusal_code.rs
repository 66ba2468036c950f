//! The stable codes of refusals. The manual's table of errors is generated from this list.

use strum::{EnumMessage, EnumString, IntoStaticStr, VariantArray};

/// A refusal's `error.code`, which is also its `reason` label in metrics.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, EnumMessage, EnumString, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum RefusalCode {
    /// The body has a field that steers an engine. Leave the field out, or set `trust_hints`.
    UntrustedField,
    /// Warmpath cannot read the body, but an engine might. Send one JSON object in UTF-8.
    UnreadableBody,
    /// The request needs prefill and decode on one engine, and its model runs them on separate
    /// ones.
    UnsupportedWhenSplit,
    /// The request is too small or too large for every entry of `buckets`.
    NoBucket,
    /// The header `x-sgl-ttft-slo-ms` or `x-sgl-tps-slo` is not a number above zero.
    InvalidSlo,
    /// The header `x-dynamo-meta-policy-class` names no class of a profile without families.
    UnknownPolicyClass,
    /// The body is not compressed as its `Content-Encoding` says.
    InvalidEncoding,
    /// The tenant may use only some `models`, and the request names none, or names an adapter
    /// outside its `model`.
    ModelRequired,
    /// The API key belongs to no tenant. Or, without `tenants`, the engines reject it on a route
    /// where vLLM would not check it.
    InvalidApiKey,
    /// The route is closed to clients. To open it, list it in `allow_control_routes`.
    ControlRouteClosed,
    /// No replica serves the model, and no pool declares it in `models`. Or the tenant may not use it.
    ModelNotFound,
    /// Every pool has `routes`, and none of them matches the request.
    NoPool,
    /// The body arrives too slowly.
    UploadTimeout,
    /// The reservation token is unknown, spent or expired.
    InvalidReservation,
    /// The body is larger than `max_body_bytes`, or could never fit in `max_queued_bytes`.
    RequestTooLarge,
    /// The body is compressed, but not with gzip, deflate or zstd.
    UnsupportedEncoding,
    /// `max_queued_requests` are already waiting.
    QueueFull,
    /// The bodies in memory have reached `max_queued_bytes`.
    QueueBytesFull,
    /// The request's class has reached its `request_queue_limit_per_worker`.
    RequestLimit,
    /// The request's class has reached its `raw_isl_token_queue_limit_per_worker`.
    RawIslTokenLimit,
    /// The request's class has reached its `cached_token_queue_limit_per_worker`.
    CachedTokenLimit,
    /// The request's class has reached its `uncached_token_queue_limit_per_worker`.
    UncachedTokenLimit,
    /// The request waited until `queue_timeout`, its class's `deadline`, or its own deadline.
    QueueTimeout,
    /// No replica can take the request now, and the request asked not to wait.
    QueueingDeclined,
    /// A gate is closed. To make requests wait instead, wrap the gate in `wait-on-refuse`.
    GateClosed,
    /// The tenant has used up its quota.
    QuotaExhausted,
    /// The quota could not be checked, and the gate's `fallback` is 0.
    GateError,
    /// An interactive request is over quota while the pool is saturated. Do not retry it.
    GateDropped,
    /// The request may use more tokens than the whole quota. Lower its `max_tokens`.
    QuotaTooSmall,
    /// Replicas refused the request until its attempts ran out.
    ReplicaBackpressure,
    /// The request is batch work, and was stopped to make room for interactive work. Send it again.
    Evicted,
    /// Too many reservations are open. Only the admin API returns this code.
    ReservationLimit,
    /// The remote indexer of the policy `cache-aware` rejected the query.
    IndexerFailed,
    /// The prefill engine failed the request.
    PrefillFailed,
    /// All eligible engines are at their `admission` caps, and the request's class does not queue.
    SelectionFailed,
    /// The replicas' caches are full of other conversations, and none has room for this long prompt
    /// within `conversation_timeout`. A retry of the same prompt keeps its place.
    CacheFull,
    /// No replica of the model or stage is in service, and the request cannot wait for one. Or no
    /// replica answered the check of the API key.
    NoReplica,
    /// The pool's source says that the deployment has failed.
    PoolUnavailable,
    /// The reserved replica has left the pool. Make a new reservation.
    ReservedReplicaGone,
    /// Envoy has not heard from the shim, or the shim has not heard from the pool's source. The
    /// request was held for 10 s first.
    FleetUnknown,
}

impl RefusalCode {
    /// The HTTP status. A pool's `refusal_status` replaces 429, unless the refusal is final.
    pub fn status(self) -> u16 {
        use RefusalCode::*;
        match self {
            UntrustedField | UnreadableBody | UnsupportedWhenSplit | ModelRequired => 400,
            NoBucket | InvalidSlo | UnknownPolicyClass | InvalidEncoding => 400,
            InvalidApiKey => 401,
            ControlRouteClosed => 403,
            ModelNotFound | NoPool => 404,
            UploadTimeout => 408,
            InvalidReservation => 410,
            RequestTooLarge => 413,
            UnsupportedEncoding => 415,
            QueueFull | QueueBytesFull | QueueTimeout | QueueingDeclined => 429,
            RequestLimit | RawIslTokenLimit | CachedTokenLimit | UncachedTokenLimit => 429,
            GateClosed | QuotaExhausted | GateError | GateDropped | QuotaTooSmall => 429,
            ReplicaBackpressure | Evicted | ReservationLimit => 429,
            IndexerFailed => 500,
            PrefillFailed => 502,
            SelectionFailed | CacheFull | NoReplica | PoolUnavailable => 503,
            ReservedReplicaGone | FleetUnknown => 503,
        }
    }
}
