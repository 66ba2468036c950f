//! What the admin API's handlers share: their state, and errors in the shape of the proxy's own.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::json;
use warmpath_control::{Control, Pool};
use warmpath_core::config::ConfigError;

use crate::shim::shared::Shared;

pub type Shim = State<Arc<Shared>>;
pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl Error {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
        }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn no_pool(name: &str) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "no_pool",
            format!("There is no pool `{name}`; /state lists them."),
        )
    }
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::invalid(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let kind = if self.status.is_client_error() {
            "invalid_request_error"
        } else {
            "server_error"
        };
        let error = json!({"message": self.message, "type": kind, "code": self.code});
        (self.status, Json(json!({"error": error}))).into_response()
    }
}

pub fn find_pool<'a>(control: &'a Control, name: &str) -> Result<&'a Pool> {
    control.pool(name).ok_or_else(|| Error::no_pool(name))
}

/// Reads JSON whatever the content type says, since `curl -d` labels JSON as a form.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| Error::invalid(format!("The body is malformed: {error}.")))
}
