//! Errors in OpenAI's format.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::json;

use crate::store;

pub type Result<T> = std::result::Result<T, Error>;

pub struct Error {
    status: StatusCode,
    code: &'static str,
    param: Option<&'static str>,
    message: String,
}

impl Error {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            param: None,
            message: message.into(),
        }
    }

    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    /// `rule` completes a sentence that starts with the parameter's name.
    pub fn invalid(param: &'static str, rule: &str) -> Self {
        Self {
            param: Some(param),
            ..Self::malformed(format!("`{param}` {rule}."))
        }
    }

    pub fn not_found(kind: &str) -> Self {
        let message = format!("This API key has no {kind} with that id.");
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn unavailable(message: &str) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "batch_unavailable",
            message,
        )
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        if let store::Error::Full = error {
            let message = "The store for batch jobs is full. Delete files, or ask the operator for more room.";
            return Self::new(StatusCode::INSUFFICIENT_STORAGE, "store_full", message);
        }
        // The cause names paths and addresses, which are not for clients.
        tracing::warn!("{error}");
        Self::unavailable(
            "The store for batch jobs cannot be used at the moment. The proxy's log says why.",
        )
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let kind = match self.status.is_client_error() {
            true => "invalid_request_error",
            false => "server_error",
        };
        let error =
            json!({"message": self.message, "type": kind, "param": self.param, "code": self.code});
        // OpenAI's clients would upload the whole file twice more.
        let is_final = self.status == StatusCode::INSUFFICIENT_STORAGE;
        let headers = is_final.then_some([("x-should-retry", "false")]);
        (self.status, headers, Json(json!({"error": error}))).into_response()
    }
}
