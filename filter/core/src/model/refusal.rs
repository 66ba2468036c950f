//! Every reply that Warmpath makes itself, in the shape that the caller's SDK expects.

use std::time::Duration;

use serde_json::{Value, json};

use super::messages::{ClassLimit, GateReason};
use super::refusal_code::RefusalCode;
use super::unreadable::Unreadable;

/// The supported encodings, as an `accept-encoding` header lists them.
const ENCODINGS: &str = "gzip, deflate, zstd";

/// The error format that a client expects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// `{"error": {"message", "type", "param", "code"}}`
    #[default]
    OpenAi,
    /// `{"type": "error", "error": {"type", "message"}}`
    Anthropic,
}

/// Why a request goes to no replica.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The body is over `max_body_bytes`.
    #[error("The request body is larger than the limit of {limit} bytes (max_body_bytes).")]
    BodyTooLarge {
        /// In bytes.
        limit: usize,
    },
    /// The body could never fit in `max_queued_bytes`.
    #[error(
        "The request body is larger than the {limit} bytes that max_queued_bytes leaves for it."
    )]
    BodyOverMemory {
        /// In bytes.
        limit: u64,
    },
    /// The body stalls or trickles.
    #[error("The request body arrives too slowly.")]
    UploadTooSlow,
    /// The body has this content encoding, which is not supported.
    #[error(
        "The content encoding `{0}` is not supported. Send the body plain, or in one of: {ENCODINGS}."
    )]
    UnsupportedEncoding(String),
    /// The body does not match its content encoding.
    #[error("The request body is not valid {name}: {cause}")]
    InvalidEncoding {
        /// The encoding.
        name: &'static str,
        /// The decoder's error.
        cause: String,
    },
    /// The route is neither an inference route nor opened by the operator.
    #[error(
        "This route is closed. Check its method and path. To open it, list both in allow_control_routes, as in [POST /flush_cache]."
    )]
    ControlRoute,
    /// The route is one of the Files and Batch APIs, which the shim does not serve.
    #[error(
        "This route is closed. To serve the Files and Batch APIs, start Warmpath with --batch-dir or --batch-redis. To pass it on to the engines, list it in allow_control_routes."
    )]
    BatchRoute,
    /// The client's key is no tenant's, or the engines reject it on a route where they would not check it.
    #[error("The API key is missing or wrong.")]
    InvalidKey,
    /// The value of this `tenant_header` is no tenant's name.
    #[error("The header `{0}` names no tenant.")]
    UnknownTenant(String),
    /// The tenant may use only some models, and the request leaves open which it would run on.
    #[error(
        "This API key may use only some models. Name one in `model`, and name no adapter elsewhere."
    )]
    ModelRequired,
    /// No pool declares the model or has served it.
    #[error("The model `{0}` does not exist.")]
    UnknownModel(String),
    /// The request names this class, which its profile does not have.
    #[error(
        "The policy class `{0}` does not exist. Correct x-dynamo-meta-policy-class, or leave it out."
    )]
    UnknownClass(String),
    /// Warmpath cannot read the body, but an engine might.
    #[error("The request cannot be read: {0}.")]
    UnreadableBody(Unreadable),
    /// The body has this field, which steers an engine, and the pool does not trust hints.
    #[error("The field `{0}` steers the engine, and needs trust_hints. Leave it out.")]
    UntrustedField(&'static str),
    /// The field needs both stages on one replica, and the model has none that runs both.
    #[error(
        "The field `{0}` is not supported with this value, since prefill and decode run on separate engines."
    )]
    UnsplittableField(&'static str),
    /// The route needs both stages on one replica, and the model has none that runs both.
    #[error("This route is not supported, since prefill and decode run on separate engines.")]
    UnsplittableRoute,
    /// No pool takes requests on this route.
    #[error("No pool serves this route.")]
    NoPool,
    /// The pool's source says that the deployment has failed.
    #[error("The deployment is unavailable.")]
    Unavailable,
    /// The request's reservation token is unknown, spent or expired.
    #[error("The reservation is unknown, already spent or expired. Make a new one.")]
    InvalidReservation,
    /// The reserved replica has left the pool.
    #[error("The reserved replica has left the pool. Make a new reservation.")]
    ReservedReplicaGone,
    /// No replica can take the request now.
    #[error("No replica is available for this request.")]
    NoReplica,
    /// The request is too small or too large for every bucket.
    #[error("No bucket takes a request of this size.")]
    NoBucket,
    /// This header does not hold a valid target.
    #[error("The header {0} must be a number above zero.")]
    InvalidSlo(&'static str),
    /// No bucket that fits the request has an engine for this stage.
    #[error("No {0} engine is available for this request.")]
    EmptyStage(&'static str),
    /// All eligible engines are at their caps.
    #[error("The engines for this request are at their admission caps.")]
    Capped,
    /// The remote indexer answered with this gRPC status.
    #[error("The prefix indexer failed: {0}.")]
    IndexerFailed(String),
    /// The prefill engine failed.
    #[error("The prefill engine failed.")]
    PrefillFailed,
    /// The shim never told the filter its replicas.
    #[error(
        "No replicas are known. Check that `warmpath shim` runs, that Envoy reaches it, and that it reaches the pool's source."
    )]
    FleetUnknown,
    /// The pool has more work than it can take or queue.
    #[error("{cause}")]
    Overloaded {
        /// Which limit was met.
        cause: Overload,
        /// The pool's `refusal_status`.
        status: u16,
        /// About how long the queue needs to clear.
        retry_after: Duration,
    },
}

/// Why a request may not wait, or may not wait any longer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Overload {
    /// `max_queued_requests` are already waiting.
    #[error("The queue is full: max_queued_requests reached (current={current}, limit={limit}).")]
    QueueFull {
        /// The requests that wait.
        current: u64,
        /// The most requests that may wait.
        limit: u64,
    },
    /// The body does not fit in `max_queued_bytes`.
    #[error(
        "There is no room for this body: max_queued_bytes reached (current={current}, limit={limit})."
    )]
    BytesFull {
        /// The bytes that are held.
        current: u64,
        /// The most bytes that may be held.
        limit: u64,
    },
    /// The request's class has reached one of its limits.
    #[error("The policy class `{}` has reached its {} limit (current={}, limit={}).", .0.class, .0.kind, .0.current, .0.limit)]
    ClassLimit(ClassLimit),
    /// The request's deadline passed.
    #[error("The request waited for a replica until its deadline.")]
    Expired,
    /// The request's deadline passed while this gate held it.
    #[error("The request waited at the gate `{0}` until its deadline.")]
    ExpiredAtGate(String),
    /// A gate stopped the request.
    #[error("The gate `{}` {}.", .0.gate, .0.complaint())]
    Gate(GateRefusal),
    /// No cache has room for the request's conversation before its deadline.
    #[error(
        "The replicas' caches are full of other conversations. Retry the request, and it keeps its place."
    )]
    CacheFull {
        /// When a retry is likely to be accepted.
        retry_after: Duration,
    },
    /// The request asked not to wait.
    #[error("No replica can take the request now, and it may not wait.")]
    Declined,
    /// Replicas refused the request until its attempts ran out.
    #[error("The replicas keep refusing this request.")]
    Backpressure,
    /// The request is batch work, and was stopped to make room.
    #[error("The batch request was stopped to make room for interactive work. Send it again.")]
    Evicted,
    /// Too many reservations are open.
    #[error("Too many reservations are open. Spend or release some.")]
    Reservations,
}

/// Which gate stopped a request, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GateRefusal {
    /// The gate's name.
    pub gate: String,
    /// Why the gate stopped the request.
    pub reason: GateReason,
    /// When the gate will have room, if known.
    pub room_in: Option<Duration>,
}

impl GateRefusal {
    /// Whether retrying the request is pointless.
    pub fn is_final(&self) -> bool {
        matches!(self.reason, GateReason::Dropped | GateReason::TooLarge)
    }

    fn code(&self) -> RefusalCode {
        match self.reason {
            GateReason::GateClosed => RefusalCode::GateClosed,
            GateReason::QuotaExhausted => RefusalCode::QuotaExhausted,
            GateReason::Dropped => RefusalCode::GateDropped,
            GateReason::Error => RefusalCode::GateError,
            GateReason::TooLarge => RefusalCode::QuotaTooSmall,
        }
    }

    fn complaint(&self) -> &'static str {
        match self.reason {
            GateReason::GateClosed => "is closed",
            GateReason::QuotaExhausted => "stops this request, whose quota is used up",
            GateReason::Dropped => {
                "drops this request: its quota is used up and the pool is saturated"
            }
            GateReason::Error => "cannot check this request's quota",
            GateReason::TooLarge => {
                "allows fewer tokens than this request may use; set a lower max_tokens or max_output_tokens"
            }
        }
    }
}

impl From<Overload> for Refusal {
    fn from(cause: Overload) -> Self {
        Self::Overloaded {
            cause,
            status: 429,
            retry_after: Duration::from_secs(1),
        }
    }
}

impl Overload {
    fn code(&self) -> RefusalCode {
        match self {
            Self::QueueFull { .. } => RefusalCode::QueueFull,
            Self::BytesFull { .. } => RefusalCode::QueueBytesFull,
            Self::ClassLimit(limit) => limit.reason.parse().unwrap_or(RefusalCode::RequestLimit),
            Self::Expired | Self::ExpiredAtGate(_) => RefusalCode::QueueTimeout,
            Self::Gate(gate) => gate.code(),
            Self::CacheFull { .. } => RefusalCode::CacheFull,
            Self::Declined => RefusalCode::QueueingDeclined,
            Self::Backpressure => RefusalCode::ReplicaBackpressure,
            Self::Evicted => RefusalCode::Evicted,
            Self::Reservations => RefusalCode::ReservationLimit,
        }
    }

    fn gate(&self) -> Option<&str> {
        match self {
            Self::ExpiredAtGate(gate) | Self::Gate(GateRefusal { gate, .. }) => Some(gate),
            _ => None,
        }
    }

    fn details(&self) -> Option<Value> {
        let (kind, current, limit) = match self {
            Self::QueueFull { current, limit } => ("max_queued_requests", current, limit),
            Self::BytesFull { current, limit } => ("max_queued_bytes", current, limit),
            Self::ClassLimit(reached) => (&*reached.kind, &reached.current, &reached.limit),
            _ => return self.gate().map(|gate| json!({"gate": gate})),
        };
        let mut details = json!({"limit_kind": kind, "current": current, "limit": limit});
        if let (Self::ClassLimit(reached), Some(details)) = (self, details.as_object_mut()) {
            details.insert("policy_class".into(), reached.class.clone().into());
        }
        Some(details)
    }
}

impl Refusal {
    /// The HTTP status.
    pub fn status(&self) -> u16 {
        match self {
            Self::Overloaded { status, .. } => *status,
            _ => self.kind().status(),
        }
    }

    /// A stable name: the error's `code`, and the `reason` label in metrics.
    pub fn code(&self) -> &'static str {
        self.kind().into()
    }

    fn kind(&self) -> RefusalCode {
        match self {
            Self::BodyTooLarge { .. } | Self::BodyOverMemory { .. } => RefusalCode::RequestTooLarge,
            Self::UploadTooSlow => RefusalCode::UploadTimeout,
            Self::UnsupportedEncoding(_) => RefusalCode::UnsupportedEncoding,
            Self::InvalidEncoding { .. } => RefusalCode::InvalidEncoding,
            Self::InvalidKey | Self::UnknownTenant(_) => RefusalCode::InvalidApiKey,
            Self::ModelRequired => RefusalCode::ModelRequired,
            Self::ControlRoute | Self::BatchRoute => RefusalCode::ControlRouteClosed,
            Self::UnknownModel(_) => RefusalCode::ModelNotFound,
            Self::UnknownClass(_) => RefusalCode::UnknownPolicyClass,
            Self::UnreadableBody(_) => RefusalCode::UnreadableBody,
            Self::UntrustedField(_) => RefusalCode::UntrustedField,
            Self::UnsplittableField(_) | Self::UnsplittableRoute => {
                RefusalCode::UnsupportedWhenSplit
            }
            Self::NoPool => RefusalCode::NoPool,
            Self::Unavailable => RefusalCode::PoolUnavailable,
            Self::InvalidReservation => RefusalCode::InvalidReservation,
            Self::ReservedReplicaGone => RefusalCode::ReservedReplicaGone,
            Self::NoReplica | Self::EmptyStage(_) => RefusalCode::NoReplica,
            Self::NoBucket => RefusalCode::NoBucket,
            Self::InvalidSlo(_) => RefusalCode::InvalidSlo,
            Self::Capped => RefusalCode::SelectionFailed,
            Self::IndexerFailed(_) => RefusalCode::IndexerFailed,
            Self::PrefillFailed => RefusalCode::PrefillFailed,
            Self::FleetUnknown => RefusalCode::FleetUnknown,
            Self::Overloaded { cause, .. } => cause.code(),
        }
    }

    /// The reply's headers.
    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = vec![("content-type", "application/json".into())];
        if let Self::Overloaded { cause, .. } = self {
            headers.extend(cause.gate().map(|gate| ("x-warmpath-gate", gate.into())));
        }
        let (retry_after, reason) = match self {
            Self::Overloaded {
                cause: Overload::Gate(gate),
                ..
            } if gate.is_final() => {
                // OpenAI's and Anthropic's SDKs retry a 429 unless they are told this.
                headers.push(("x-should-retry", "false".into()));
                return headers;
            }
            Self::UnsupportedEncoding(_) => {
                headers.push(("accept-encoding", ENCODINGS.into()));
                return headers;
            }
            Self::Capped => (1, "rejected-saturated"),
            Self::NoReplica | Self::EmptyStage(_) | Self::FleetUnknown | Self::Unavailable => {
                (1, "rejected-no-endpoints")
            }
            Self::Overloaded {
                cause: Overload::Expired | Overload::ExpiredAtGate(_),
                retry_after,
                ..
            } => (retry_after.as_secs(), "rejected-ttl-expired"),
            Self::Overloaded {
                cause: Overload::Evicted,
                retry_after,
                ..
            } => (retry_after.as_secs(), "evicted"),
            Self::Overloaded {
                cause: Overload::Gate(gate),
                retry_after,
                ..
            } if gate.reason == GateReason::QuotaExhausted => {
                (retry_after.as_secs(), "rejected-quota-exhausted")
            }
            Self::Overloaded { retry_after, .. } => (retry_after.as_secs(), "rejected-saturated"),
            _ => return headers,
        };
        headers.push(("retry-after", retry_after.to_string()));
        headers.push(("x-llm-d-request-dropped-reason", reason.into()));
        headers
    }

    /// The reply's JSON body.
    pub fn body(&self, dialect: Dialect) -> String {
        let (openai_type, anthropic_type) = match self.status() {
            401 => ("invalid_request_error", "authentication_error"),
            403 => ("permission_error", "permission_error"),
            404 => ("invalid_request_error", "not_found_error"),
            400 | 408 | 410 | 415 => ("invalid_request_error", "invalid_request_error"),
            413 => ("invalid_request_error", "request_too_large"),
            429 => ("rate_limit_error", "rate_limit_error"),
            _ if matches!(self, Self::Overloaded { .. }) => {
                ("overloaded_error", "overloaded_error")
            }
            _ => ("server_error", "api_error"),
        };
        let message = self.to_string();
        let param = match self {
            Self::UnknownModel(_) | Self::ModelRequired => Some("model"),
            Self::UntrustedField(field) | Self::UnsplittableField(field) => Some(*field),
            _ => None,
        };
        let mut error = match dialect {
            Dialect::OpenAi => {
                json!({"message": message, "type": openai_type, "param": param, "code": self.code()})
            }
            Dialect::Anthropic => json!({"type": anthropic_type, "message": message}),
        };
        let mut body = serde_json::Map::new();
        if dialect == Dialect::Anthropic {
            body.insert("type".into(), "error".into());
        }
        if let (Self::Overloaded { cause, .. }, Some(error)) = (self, error.as_object_mut())
            && let Some(details) = cause.details()
        {
            // OpenAI's SDK shows only `error`, and Dynamo's clients look at the top level.
            error.insert("details".into(), details.clone());
            body.insert("details".into(), details);
        }
        body.insert("error".into(), error);
        Value::Object(body).to_string()
    }
}
