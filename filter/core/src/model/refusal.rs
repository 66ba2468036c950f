//! Every reply that Warmpath makes itself, in the shape that the caller's SDK expects.

use std::time::Duration;

use serde_json::{Value, json};

use super::messages::{ClassLimit, GateReason};

/// As an `accept-encoding` header lists them.
const ENCODINGS: &str = "gzip, deflate, zstd";

/// Whose error format a client reads.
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
    /// The body is compressed in a way of this name.
    #[error(
        "The content encoding `{0}` is not supported. Send the body plain, or in one of: {ENCODINGS}."
    )]
    UnsupportedEncoding(String),
    /// The body is not compressed as it says.
    #[error("The request body is not valid {name}: {cause}")]
    InvalidEncoding {
        /// The encoding.
        name: &'static str,
        /// What its decoder said.
        cause: String,
    },
    /// The route is neither an inference route nor opened by the operator.
    #[error(
        "This route is closed. Check its method and path. To open it, list both in allow_control_routes, as in [POST /flush_cache]."
    )]
    ControlRoute,
    /// An engine refuses the client's key, on a route where it would not check it.
    #[error("The API key is missing or wrong.")]
    InvalidKey,
    /// No pool declares the model or has served it.
    #[error("The model `{0}` does not exist.")]
    UnknownModel(String),
    /// An engine might read in the body what Warmpath could not.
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
    /// So does its route.
    #[error("This route is not supported, since prefill and decode run on separate engines.")]
    UnsplittableRoute,
    /// No pool takes requests on its route.
    #[error("No pool serves this route.")]
    NoPool,
    /// The pool's source says that it has failed.
    #[error("The deployment is unavailable.")]
    Unavailable,
    /// The request carries a token that holds no slot.
    #[error("The reservation is unknown, already spent or expired. Make a new one.")]
    InvalidReservation,
    /// The replica of its reservation has left the pool.
    #[error("The reserved replica has left the pool. Make a new reservation.")]
    ReservedReplicaGone,
    /// No replica can take the request now.
    #[error("No replica is available for this request.")]
    NoReplica,
    /// The request is too small or too large for every bucket.
    #[error("No bucket takes a request of this size.")]
    NoBucket,
    /// The header of this name holds no target.
    #[error("The header {0} must be a number above zero.")]
    InvalidSlo(&'static str),
    /// No bucket that it fits has an engine for this stage.
    #[error("No {0} engine is available for this request.")]
    EmptyStage(&'static str),
    /// The engines that it could have are at their caps.
    #[error("The engines for this request are at their admission caps.")]
    Capped,
    /// The remote indexer answered with this gRPC status.
    #[error("The prefix indexer failed: {0}.")]
    IndexerFailed(String),
    /// Its prefill leg failed.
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
        /// About when its queue will have cleared.
        retry_after: Duration,
    },
}

/// Why a request may not wait, or wait longer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Overload {
    /// `max_queued_requests` already wait.
    #[error("The queue is full: max_queued_requests reached (current={current}, limit={limit}).")]
    QueueFull {
        /// The requests that wait.
        current: u64,
        /// The most that may.
        limit: u64,
    },
    /// Its body does not fit in `max_queued_bytes`.
    #[error(
        "There is no room for this body: max_queued_bytes reached (current={current}, limit={limit})."
    )]
    BytesFull {
        /// The bytes that are held.
        current: u64,
        /// The most that may be.
        limit: u64,
    },
    /// Its class is at one of its limits.
    #[error("The policy class `{}` has reached its {} limit (current={}, limit={}).", .0.class, .0.kind, .0.current, .0.limit)]
    ClassLimit(ClassLimit),
    /// Its deadline passed.
    #[error("The request waited for a replica until its deadline.")]
    Expired,
    /// Its deadline passed while the gate of this name held it.
    #[error("The request waited at the gate `{0}` until its deadline.")]
    ExpiredAtGate(String),
    /// A gate stops it.
    #[error("The gate `{}` {}.", .0.gate, .0.complaint())]
    Gate(GateRefusal),
    /// It asked not to wait.
    #[error("No replica can take the request now, and it may not wait.")]
    Declined,
    /// Replicas refused it again and again.
    #[error("The replicas keep refusing this request.")]
    Backpressure,
    /// Too many reservations are open.
    #[error("Too many reservations are open. Spend or release some.")]
    Reservations,
}

/// A gate's word on a request that it stops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GateRefusal {
    /// The gate's name.
    pub gate: String,
    /// Why.
    pub reason: GateReason,
    /// When it will have room, if that is known.
    pub room_in: Option<Duration>,
}

impl GateRefusal {
    /// Whether the request must not come again.
    pub fn is_final(&self) -> bool {
        matches!(self.reason, GateReason::Dropped | GateReason::TooLarge)
    }

    fn code(&self) -> &'static str {
        match self.reason {
            GateReason::GateClosed => "gate_closed",
            GateReason::QuotaExhausted => "quota_exhausted",
            GateReason::Dropped => "gate_dropped",
            GateReason::Error => "gate_error",
            GateReason::TooLarge => "quota_too_small",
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
    fn code(&self) -> &str {
        match self {
            Self::QueueFull { .. } => "queue_full",
            Self::BytesFull { .. } => "queue_bytes_full",
            Self::ClassLimit(limit) => &limit.reason,
            Self::Expired | Self::ExpiredAtGate(_) => "queue_timeout",
            Self::Gate(shut) => shut.code(),
            Self::Declined => "queueing_declined",
            Self::Backpressure => "replica_backpressure",
            Self::Reservations => "reservation_limit",
        }
    }

    fn gate(&self) -> Option<&str> {
        match self {
            Self::ExpiredAtGate(gate) | Self::Gate(GateRefusal { gate, .. }) => Some(gate),
            _ => None,
        }
    }

    fn details(&self) -> Option<Value> {
        let limit = |kind: &str, current, limit| json!({"limit_kind": kind, "current": current, "limit": limit});
        match self {
            Self::QueueFull {
                current,
                limit: most,
            } => Some(limit("max_queued_requests", current, most)),
            Self::BytesFull {
                current,
                limit: most,
            } => Some(limit("max_queued_bytes", current, most)),
            Self::ClassLimit(ClassLimit {
                class,
                kind,
                current,
                limit,
                ..
            }) => Some(
                json!({"policy_class": class, "limit_kind": kind, "current": current, "limit": limit}),
            ),
            _ => self.gate().map(|gate| json!({"gate": gate})),
        }
    }
}

impl Refusal {
    /// The HTTP status.
    pub fn status(&self) -> u16 {
        match self {
            Self::NoBucket | Self::InvalidSlo(_) => 400,
            Self::UnreadableBody(_) | Self::UntrustedField(_) => 400,
            Self::UnsplittableField(_) | Self::UnsplittableRoute => 400,
            Self::IndexerFailed(_) => 500,
            Self::PrefillFailed => 502,
            Self::InvalidKey => 401,
            Self::ControlRoute => 403,
            Self::UnknownModel(_) | Self::NoPool => 404,
            Self::InvalidReservation => 410,
            Self::InvalidEncoding { .. } => 400,
            Self::UploadTooSlow => 408,
            Self::BodyTooLarge { .. } | Self::BodyOverMemory { .. } => 413,
            Self::UnsupportedEncoding(_) => 415,
            Self::NoReplica
            | Self::FleetUnknown
            | Self::Unavailable
            | Self::EmptyStage(_)
            | Self::Capped
            | Self::ReservedReplicaGone => 503,
            Self::Overloaded { status, .. } => *status,
        }
    }

    /// A stable name: the error's `code`, and the `reason` label in metrics.
    pub fn code(&self) -> &str {
        match self {
            Self::BodyTooLarge { .. } | Self::BodyOverMemory { .. } => "request_too_large",
            Self::UploadTooSlow => "upload_timeout",
            Self::UnsupportedEncoding(_) => "unsupported_encoding",
            Self::InvalidEncoding { .. } => "invalid_encoding",
            Self::InvalidKey => "invalid_api_key",
            Self::ControlRoute => "control_route_closed",
            Self::UnknownModel(_) => "model_not_found",
            Self::UnreadableBody(_) => "unreadable_body",
            Self::UntrustedField(_) => "untrusted_field",
            Self::UnsplittableField(_) | Self::UnsplittableRoute => "unsupported_when_split",
            Self::NoPool => "no_pool",
            Self::Unavailable => "pool_unavailable",
            Self::InvalidReservation => "invalid_reservation",
            Self::ReservedReplicaGone => "reserved_replica_gone",
            Self::NoReplica | Self::EmptyStage(_) => "no_replica",
            Self::NoBucket => "no_bucket",
            Self::InvalidSlo(_) => "invalid_slo",
            Self::Capped => "selection_failed",
            Self::IndexerFailed(_) => "indexer_failed",
            Self::PrefillFailed => "prefill_failed",
            Self::FleetUnknown => "fleet_unknown",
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
                cause: Overload::Gate(shut),
                ..
            } if shut.is_final() => {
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
            Self::UnknownModel(_) => Some("model"),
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

/// The most arrays and objects that may enclose a value, counting the body itself.
pub const MAX_DEPTH: usize = 128;

/// Why nothing could be read from a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    /// There is nothing but whitespace.
    #[error("the body is empty")]
    Empty,
    /// The syntax is wrong, or the body ends early.
    #[error("the body is not JSON")]
    NotJson,
    /// Arrays and objects nest beyond [`MAX_DEPTH`].
    #[error("the body nests more than {MAX_DEPTH} levels deep")]
    TooDeep,
    /// The body is some other JSON value.
    #[error("the body is not a JSON object")]
    NotAnObject,
    /// Go's decoder would read the object, and ignore the rest.
    #[error("the body has more data after its JSON object")]
    TrailingData,
    /// Python's parser would read it.
    #[error("the body is in UTF-16 or UTF-32, and must be in UTF-8")]
    NotUtf8,
    /// SGLang would inflate it, if a header of its own says so.
    #[error("the body is compressed, and Content-Encoding does not say how")]
    Compressed,
    /// Some engines would read a key such as `Model`, and others would not.
    #[error("a field's name must be in lower case")]
    AmbiguousCase,
}

impl Unreadable {
    /// Whether an engine might read such a body. If none can, it is safe to let the engine judge it.
    pub fn an_engine_might_read(self) -> bool {
        !matches!(self, Self::Empty | Self::NotJson | Self::NotAnObject)
    }
}
