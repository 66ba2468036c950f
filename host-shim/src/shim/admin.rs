//! The admin API. Routes that only read are open. `guard` protects those that change anything, or
//! from which prompts could be guessed.

mod aliases;
mod api;
mod broadcast;
mod controller;
mod drain;
mod guard;
mod page;
mod recording;
mod requests;
mod selection;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post, put};
use axum::{Json, Router, middleware};
use tokio::net::TcpListener;
use warmpath_control::discovery::{LOAD_PATH, POLL_PATH};
use warmpath_control::status;

use self::api::Shim;
pub use self::guard::TOKEN_VARIABLE;
use self::guard::{Connection, Guard};
use super::metrics;
use super::shared::{Shared, now};

/// As large as a request to a replica is by default.
pub const MAX_BODY_BYTES: usize = 32 << 20;

pub async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let guard = Guard::new(&listener);
    let changing = Router::new()
        .route("/v1/pools/{pool}/targets", put(controller::set_targets))
        .route("/v1/pools/{pool}/config", put(controller::set_settings))
        .route("/v1/pools/{pool}/broadcast/{*path}", any(broadcast::send))
        .route(LOAD_PATH, post(controller::accept_load))
        .route(
            "/v1/aliases/{*name}",
            put(aliases::set).delete(aliases::remove),
        )
        .route("/v1/drain", post(drain::drain))
        .route("/v1/resume", post(drain::resume))
        .route("/v1/pick", post(selection::pick))
        .route("/v1/explain", post(selection::explain))
        .route("/v1/recordings", post(recording::listen))
        .route("/v1/reservations", post(selection::reserve))
        .route("/v1/reservations/{token}", delete(selection::release))
        .route_layer(middleware::from_fn_with_state(
            guard.clone(),
            guard::check_change,
        ))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES));
    let private = Router::new()
        .route("/v1/pools/{pool}/decisions", get(page::decisions))
        .route("/v1/requests", get(requests::list))
        .route_layer(middleware::from_fn_with_state(
            guard.clone(),
            guard::check_private_read,
        ));
    let reading = Router::new()
        .route("/state", get(state))
        .route("/v1/aliases", get(aliases::list))
        .route(POLL_PATH, post(controller::poll))
        .route("/v1/pools/{pool}/targets", get(controller::targets))
        .route("/v1/pools/{pool}/config", get(controller::settings))
        .merge(private)
        .merge(page::routes())
        .route_layer(middleware::from_fn_with_state(guard, guard::check_read));
    // Probes and scrapers call by whatever name they know the machine.
    let routes = Router::new()
        .route("/ready", get(ready))
        .route("/metrics", get(scrape))
        .merge(reading)
        .merge(changing);
    let service = routes
        .with_state(shared)
        .into_make_service_with_connect_info::<Connection>();
    // `serve` retries failed accepts and never returns.
    let _ = axum::serve(listener, service).await;
}

async fn ready(State(shared): Shim) -> (StatusCode, &'static str) {
    if shared.lock().is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready; see /state\n")
    }
}

async fn state(State(shared): Shim) -> Response {
    Json(status::state(&shared.lock(), now())).into_response()
}

async fn scrape(State(shared): Shim) -> Result<impl IntoResponse, StatusCode> {
    let values = warmpath_control::metrics::collect(&shared.lock(), now());
    let text = metrics::render(values).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}
