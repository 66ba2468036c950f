//! The admin address: `/ready`, `/state` and `/metrics`. Nothing here changes anything.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use tokio::net::TcpListener;

use super::snapshot::Snapshot;
use super::{Shared, metrics};

pub async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let routes = Router::new()
        .route("/ready", get(ready))
        .route("/state", get(state))
        .route("/metrics", get(scrape));
    // `serve` retries failed accepts and never returns.
    let _ = axum::serve(listener, routes.with_state(shared)).await;
}

async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    if shared.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready; see /state\n")
    }
}

async fn state(State(shared): State<Arc<Shared>>) -> Json<Snapshot> {
    Json(snapshot(&shared))
}

async fn scrape(State(shared): State<Arc<Shared>>) -> Result<impl IntoResponse, StatusCode> {
    let text = metrics::render(snapshot(&shared)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}

fn snapshot(shared: &Shared) -> Snapshot {
    let ready = shared.is_ready();
    Snapshot::of(&shared.state(), ready)
}
