//! Shows the aliases, and sets them in place of the configuration's.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::Value;
use warmpath_core::config::{Alias, parse_document};

use super::api::{Error, Result, Shim};

pub async fn list(State(shared): Shim) -> Json<Vec<Value>> {
    Json(shared.lock().aliases.status())
}

pub async fn set(
    State(shared): Shim,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Json<Alias>> {
    let written = parse_document(&body)?;
    shared.update(|control, now| {
        // The filters may have kept aliases from an earlier shim, which a change now would replace.
        if control.config().is_none() {
            let message = "No filter has connected yet. Try again once the proxy is ready.";
            return Err(Error::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "not_ready",
                message,
            ));
        }
        Ok(Json(control.aliases.set(&name, &written, now)?))
    })
}

pub async fn remove(State(shared): Shim, Path(name): Path<String>) -> Result<StatusCode> {
    if shared.update(|control, now| control.aliases.remove(&name, now)) {
        return Ok(StatusCode::NO_CONTENT);
    }
    let message =
        format!("The admin API has set no alias `{name}`; /v1/aliases gives each one's source.");
    Err(Error::new(StatusCode::NOT_FOUND, "unknown_alias", message))
}
