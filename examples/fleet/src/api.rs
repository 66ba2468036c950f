//! vLLM's HTTP API, and the switches under `/sim`.

mod dialect;
mod error;
mod inference;
mod metrics;
mod request;
mod stages;
mod stream;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Request, State},
    http::{HeaderMap, StatusCode, Uri, header::AUTHORIZATION},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{process::Process, replica::Command, tokenizer};
use error::ApiError;
use request::{Body, Route};
pub(crate) use stages::Transfer;

/// vLLM has no limit. This one is well above any that a proxy in front would set.
const MAX_BODY_BYTES: usize = 256 << 20;

type Shared = State<Arc<Process>>;

pub(crate) fn router(process: Arc<Process>) -> Router {
    let infer = |route| {
        post(
            move |State(process): Shared, uri: Uri, headers: HeaderMap, body: Bytes| async move {
                inference::handle(&process, route, &uri, &headers, body).await
            },
        )
    };
    Router::new()
        .route("/v1/chat/completions", infer(Route::Chat))
        .route("/v1/completions", infer(Route::Completions))
        .route("/v1/embeddings", infer(Route::Embeddings))
        .route("/v1/responses", infer(Route::Responses))
        .route("/v1/messages", infer(Route::Messages))
        .route("/generate", infer(Route::Generate))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/kv_event_sources", get(event_sources))
        .route("/server_info", get(stages::server_info))
        .route("/abort_request", post(stages::abort))
        .route("/sim/transfer/{room}", post(stages::transfer))
        .route("/v1/chat/completions/render", post(render_chat))
        .route("/v1/completions/render", post(render_completions))
        .route("/v1/models", get(models))
        .route("/health", get(StatusCode::OK))
        .route("/metrics", get(metrics::scrape))
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        .route("/sim/fault", post(set_fault))
        .route("/sim/stop", post(stop))
        .fallback((StatusCode::NOT_FOUND, Json(json!({"detail": "Not Found"}))))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(
            Arc::clone(&process),
            authorize_and_sign,
        ))
        .with_state(process)
}

async fn authorize_and_sign(State(process): Shared, request: Request, next: Next) -> Response {
    let key = process
        .config
        .api_key
        .as_deref()
        .filter(|_| request.uri().path().starts_with("/v1"));
    let mut response = if key.is_none() || key == bearer_token(request.headers()) {
        next.run(request).await
    } else {
        (
            StatusCode::UNAUTHORIZED,
            Json(json!({"error": "Unauthorized"})),
        )
            .into_response()
    };
    response
        .headers_mut()
        .insert("x-simulated-replica", process.name.clone());
    response
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

async fn tokenize(State(process): Shared, body: Bytes) -> Result<Json<Value>, ApiError> {
    let body = Body::parse(&body, &process.config)?;
    let route = if body.has_messages() {
        Route::Chat
    } else {
        Route::Completions
    };
    let tokens = body.prompts(route)?.concat();
    Ok(Json(json!({
        "count": tokens.len(),
        "max_model_len": process.config.engine.max_model_len,
        "tokens": tokens,
        "token_strs": null,
    })))
}

#[derive(Deserialize)]
struct Ids {
    tokens: Vec<u32>,
}

async fn detokenize(body: Bytes) -> Result<Json<Value>, ApiError> {
    let Ids { tokens } = serde_json::from_slice(&body)?;
    Ok(Json(json!({"prompt": tokenizer::detokenize(&tokens)})))
}

async fn event_sources(State(process): Shared) -> Result<Json<Value>, StatusCode> {
    // One with a stage is an SGLang, which has no such route.
    let publisher = process
        .publisher
        .as_ref()
        .filter(|_| process.config.stage.is_none());
    Ok(Json(
        json!({"0": publisher.ok_or(StatusCode::NOT_FOUND)?.settings()}),
    ))
}

/// A request as the engine would receive it. Typed, since routers ask for one per prompt.
#[derive(serde::Serialize)]
struct Rendered {
    model: String,
    token_ids: Vec<u32>,
}

async fn render_chat(State(process): Shared, body: Bytes) -> Result<Json<Rendered>, ApiError> {
    let model = process.config.model.clone();
    let token_ids = Body::parse(&body, &process.config)?
        .prompts(Route::Chat)?
        .concat();
    Ok(Json(Rendered { model, token_ids }))
}

async fn render_completions(
    State(process): Shared,
    body: Bytes,
) -> Result<Json<Vec<Rendered>>, ApiError> {
    let model = &process.config.model;
    let prompts = Body::parse(&body, &process.config)?
        .prompts(Route::Completions)?
        .into_iter();
    Ok(Json(
        prompts
            .map(|token_ids| Rendered {
                model: model.clone(),
                token_ids,
            })
            .collect(),
    ))
}

async fn models(State(process): Shared) -> Json<Value> {
    let created = process.started.as_secs();
    Json(json!({
        "object": "list",
        "data": [{
            "id": process.config.model,
            "object": "model",
            "created": created,
            "owned_by": "vllm",
            "root": process.config.model,
            "parent": null,
            "max_model_len": process.config.engine.max_model_len,
            "permission": [{
                "id": "modelperm-sim",
                "object": "model_permission",
                "created": created,
                "allow_create_engine": false,
                "allow_sampling": true,
                "allow_logprobs": true,
                "allow_search_indices": false,
                "allow_view": true,
                "allow_fine_tuning": false,
                "organization": "*",
                "group": null,
                "is_blocking": false,
            }],
        }],
    }))
}

async fn reset_prefix_cache(State(process): Shared) -> Json<Value> {
    Json(json!({"success": process.driver.reset_prefix_cache()}))
}

async fn set_fault(State(process): Shared, body: Bytes) -> Result<StatusCode, ApiError> {
    process.fault.send_replace(serde_json::from_slice(&body)?);
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stop {
    restart_after_ms: Option<u64>,
}

async fn stop(State(process): Shared, body: Bytes) -> Result<StatusCode, ApiError> {
    let stop: Stop = if body.is_empty() {
        Stop::default()
    } else {
        serde_json::from_slice(&body)?
    };
    let restart_after = stop.restart_after_ms.map(Duration::from_millis);
    // An HTTP/1.1 reply is written before this task next yields, so the stop cannot cut it off.
    let _ = process.supervisor.send(Command {
        restart_after,
        done: oneshot::channel().0,
    });
    Ok(StatusCode::ACCEPTED)
}
