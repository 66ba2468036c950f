//! The shim as a controller: callers set a pool's targets and settings, and followers poll for them.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use warmpath_control::Deployment;
use warmpath_control::discovery::{Changes, HOLD, LoadReport, Poll};
use warmpath_core::config::parse_document;

use super::api::{Error, Result, Shim, find_pool, parse};
use crate::shim::shared::{Shared, random};

/// How long a poll for no keys is held.
const EMPTY_HOLD: Duration = Duration::from_secs(1);

pub async fn poll(State(shared): Shim, body: Bytes) -> Result<Json<Changes>> {
    let poll: Poll = parse(&body)?;
    let hold = match poll.keys.is_empty() {
        true => EMPTY_HOLD,
        false => HOLD.start + (HOLD.end - HOLD.start) * u32::from(random() as u8) / 256,
    };
    let (mut board, deadline) = (shared.board.subscribe(), Instant::now() + hold);
    loop {
        let changes = shared.lock().answer_follower(&poll);
        if !changes.updates.is_empty() || timeout_at(deadline, board.changed()).await.is_err() {
            return Ok(Json(changes));
        }
    }
}

pub async fn targets(State(shared): Shim, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(
        find_pool(&shared.lock(), &name)?
            .deployment()
            .served_targets(),
    ))
}

pub async fn settings(State(shared): Shim, Path(name): Path<String>) -> Result<Json<Value>> {
    let settings = find_pool(&shared.lock(), &name)?
        .deployment()
        .settings()
        .cloned();
    Ok(Json(settings.unwrap_or(json!({}))))
}

pub async fn set_targets(
    State(shared): Shim,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Json<Value>> {
    let snapshot = parse_document(&body)?;
    set(&shared, &name, |deployment| {
        let skipped = deployment.set_targets(&snapshot)?;
        Ok(json!({"replicas": deployment.replicas().len(), "skipped": skipped}))
    })
}

pub async fn set_settings(
    State(shared): Shim,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Json<Value>> {
    let settings = parse_document(&body)?;
    set(&shared, &name, |deployment| {
        deployment.set_settings(settings.clone())?;
        Ok(settings)
    })
}

pub async fn accept_load(State(shared): Shim, body: Bytes) -> Result<StatusCode> {
    let report: LoadReport = parse(&body)?;
    shared.update(|control, now| {
        let pool = control
            .pool_mut(&report.pool)
            .ok_or_else(|| Error::no_pool(&report.pool))?;
        pool.accept_load(report, now).map_err(Error::invalid)?;
        Ok(StatusCode::NO_CONTENT)
    })
}

fn set(
    shared: &Shared,
    name: &str,
    change: impl FnOnce(&mut Deployment) -> Result<Value>,
) -> Result<Json<Value>> {
    shared.update(|control, now| {
        let pool = control
            .pool_or_create(name, now)
            .ok_or_else(|| Error::no_pool(name))?;
        if !pool.deployment().is_set_by_api() {
            let message = format!("The pool `{name}` follows its `discovery`; change it there.");
            return Err(Error::new(StatusCode::CONFLICT, "pool_has_source", message));
        }
        pool.deploy(now, change).map(Json)
    })
}
