//! Every reply that Warmpath makes itself, in the shape that the caller's SDK expects.

use serde_json::json;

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
    /// The path is a control route that is not allowed.
    #[error(
        "This route controls an engine and is closed. Call the replica itself, or list the route in allow_control_routes."
    )]
    ControlRoute,
    /// No pool declares the model or has served it.
    #[error("The model `{0}` does not exist.")]
    UnknownModel(String),
    /// No replica can take the request now.
    #[error("No replica is available for this request.")]
    NoReplica,
    /// The shim never told the filter its replicas.
    #[error("No replicas are known. Check that `warmpath shim` runs and that Envoy reaches it.")]
    FleetUnknown,
}

impl Refusal {
    /// The HTTP status.
    pub fn status(&self) -> u16 {
        match self {
            Self::ControlRoute => 403,
            Self::UnknownModel(_) => 404,
            Self::BodyTooLarge { .. } => 413,
            Self::NoReplica | Self::FleetUnknown => 503,
        }
    }

    /// A stable name: the error's `code`, and the `reason` label in metrics.
    pub fn code(&self) -> &'static str {
        match self {
            Self::BodyTooLarge { .. } => "request_too_large",
            Self::ControlRoute => "control_route_closed",
            Self::UnknownModel(_) => "model_not_found",
            Self::NoReplica => "no_replica",
            Self::FleetUnknown => "fleet_unknown",
        }
    }

    /// The reply's headers.
    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = vec![("content-type", "application/json".into())];
        if self.status() == 503 {
            headers.push(("retry-after", "1".into()));
            headers.push((
                "x-llm-d-request-dropped-reason",
                "rejected-no-endpoints".into(),
            ));
        }
        headers
    }

    /// The reply's JSON body.
    pub fn body(&self, dialect: Dialect) -> String {
        let (openai_type, anthropic_type) = match self.status() {
            403 => ("permission_error", "permission_error"),
            404 => ("invalid_request_error", "not_found_error"),
            413 => ("invalid_request_error", "request_too_large"),
            _ => ("server_error", "api_error"),
        };
        let message = self.to_string();
        let param = matches!(self, Self::UnknownModel(_)).then_some("model");
        match dialect {
            Dialect::OpenAi => json!({
                "error": {"message": message, "type": openai_type, "param": param, "code": self.code()}
            }),
            Dialect::Anthropic => json!({
                "type": "error", "error": {"type": anthropic_type, "message": message}
            }),
        }
        .to_string()
    }
}
