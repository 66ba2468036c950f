//! Choosing a replica for a caller that sends the request later, or only wants to know why.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use warmpath_control::status;
use warmpath_core::model::Slot;
use warmpath_core::model::messages::{
    CommandResult, PickRequest, RefusalReply, Reservation, SILENCE, Task,
};

use super::api::{Error, Result, Shim, find_pool};
use crate::shim::shared::{Shared, random};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(30);
const MAX_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The path that the request will have.
    path: Option<String>,
    pool: Option<String>,
    /// How long a reservation lasts, such as `30s`.
    ttl: Option<String>,
}

type OptionsQuery = std::result::Result<Query<Options>, QueryRejection>;

pub async fn pick(
    State(shared): Shim,
    options: OptionsQuery,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response> {
    let Query(options) = options.map_err(Error::invalid)?;
    let choice = choice(&shared, options, &headers, body)?;
    choose(&shared, choice, json!({})).await
}

pub async fn reserve(
    State(shared): Shim,
    options: OptionsQuery,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response> {
    let Query(options) = options.map_err(Error::invalid)?;
    let lifetime = options
        .ttl
        .as_deref()
        .map_or(Ok(DEFAULT_LIFETIME), humantime::parse_duration);
    let lifetime = lifetime
        .ok()
        .filter(|lifetime| (Duration::from_millis(1)..=MAX_LIFETIME).contains(lifetime));
    let lifetime = lifetime.ok_or_else(|| Error::invalid("`ttl` must be from 1ms to 10m."))?;
    let token = format!("{:032x}", random());
    let terms = json!({"token": token, "expires_in": lifetime.as_secs_f64()});
    let reservation = Some(Reservation {
        token,
        lifetime_millis: lifetime.as_millis() as u64,
    });
    let choice = PickRequest {
        reservation,
        ..choice(&shared, options, &headers, body)?
    };
    choose(&shared, choice, terms).await
}

pub async fn explain(
    State(shared): Shim,
    options: OptionsQuery,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response> {
    let Query(options) = options.map_err(Error::invalid)?;
    let task = Task::Explain(choice(&shared, options, &headers, body)?);
    let too_old =
        |_| unavailable("The filter does not answer. Load the module from `warmpath wasm`.");
    let result = tokio::time::timeout(SILENCE, run(&shared, task))
        .await
        .map_err(too_old)??;
    let control = shared.lock();
    let Some((explanation, pool)) = result.explanation.zip(control.pool(&result.pool)) else {
        return result
            .refusal
            .map(relay)
            .ok_or_else(|| Error::no_pool(&result.pool));
    };
    let (decision, shut_gates) = status::explain(pool, explanation);
    let refusal = result
        .refusal
        .and_then(|reply| serde_json::from_str::<Value>(&reply.body).ok());
    let mut answer = json!(decision);
    answer["shut_gates"] = shut_gates.into();
    answer["refusal"] = refusal.unwrap_or_default()["error"]["message"].clone();
    answer["observe_only"] = pool.config().observe_only.into();
    Ok(Json(answer).into_response())
}

pub async fn release(State(shared): Shim, Path(token): Path<String>) -> Result<Response> {
    let result = run(&shared, Task::Release(token)).await?;
    Ok(result
        .refusal
        .map_or_else(|| StatusCode::NO_CONTENT.into_response(), relay))
}

fn choice(
    shared: &Shared,
    options: Options,
    headers: &HeaderMap,
    body: Bytes,
) -> Result<PickRequest> {
    let path = options
        .path
        .unwrap_or_else(|| "/v1/chat/completions".into());
    let control = shared.lock();
    let routed = control.config().and_then(|config| {
        config.pool_on_route(
            &warmpath_core::inspect::route::Path::new(path.as_bytes()),
            Vec::new,
        )
    });
    let pool = options.pool.or(routed.map(Into::into));
    if let Some(name) = &pool {
        find_pool(&control, name)?;
    }
    let hints = headers
        .iter()
        .filter(|(name, _)| **name != header::AUTHORIZATION);
    let headers = hints
        .map(|(name, value)| (name.to_string(), value.as_bytes().into()))
        .collect();
    Ok(PickRequest {
        pool,
        path,
        headers,
        body: body.into(),
        reservation: None,
    })
}

/// Answers with the selection added to `terms`.
async fn choose(shared: &Shared, choice: PickRequest, mut terms: Value) -> Result<Response> {
    let result = run(shared, Task::Pick(choice)).await?;
    if let Some(refusal) = result.refusal {
        return Ok(relay(refusal));
    }
    let control = shared.lock();
    let replica = control
        .pool(&result.pool)
        .and_then(|pool| pool.replica(result.slot as Slot));
    let replica =
        replica.ok_or_else(|| unavailable("The replica left as it was chosen. Ask again."))?;
    let config = &replica.config;
    terms["pool"] = result.pool.into();
    terms["replica"] = json!({
        "id": config.name(), "url": config.url, "address": replica.address, "rank": replica.local_rank,
        "node": config.node, "zone": config.zone, "metadata": config.metadata,
    });
    Ok(Json(terms).into_response())
}

async fn run(shared: &Shared, task: Task) -> Result<CommandResult> {
    let no_filter =
        || unavailable("No filter is attached. Check that Envoy runs and reaches this shim.");
    shared
        .command(task)
        .ok_or_else(no_filter)?
        .result()
        .await
        .ok_or_else(no_filter)
}

fn unavailable(message: &str) -> Error {
    Error::new(StatusCode::SERVICE_UNAVAILABLE, "no_replica", message)
}

fn relay(reply: RefusalReply) -> Response {
    let response = reply
        .headers
        .into_iter()
        .fold(Response::builder(), |response, (name, value)| {
            response.header(name, value)
        });
    let response = response.status(reply.status as u16).body(reply.body.into());
    response.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
}
