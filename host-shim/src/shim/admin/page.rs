//! The live page, and the routes that only it reads.

use axum::extract::{Path, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use warmpath_control::reasons;

use super::api::{Result, Shim, find_pool};
use crate::shim::shared::{Shared, now};

const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";

macro_rules! file {
    ($kind:expr, $name:literal) => {
        (
            concat!("/page/", $name),
            $kind,
            include_str!(concat!("../../../page/", $name)),
        )
    };
}

const FILES: [(&str, &str, &str); 12] = [
    ("/", HTML, include_str!("../../../page/index.html")),
    file!(STYLE, "style.css"),
    file!(SCRIPT, "admission.js"),
    file!(SCRIPT, "charts.js"),
    file!(SCRIPT, "decisions.js"),
    file!(SCRIPT, "dom.js"),
    file!(SCRIPT, "main.js"),
    file!(SCRIPT, "replicas.js"),
    file!(SCRIPT, "requests.js"),
    file!(SCRIPT, "shim.js"),
    file!(SCRIPT, "table.js"),
    file!(SCRIPT, "work.js"),
];
/// Names on the page come from clients and sources, so the page may load nothing but its own files.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn routes() -> Router<std::sync::Arc<Shared>> {
    let data = Router::new()
        .route(
            "/page/glossary.json",
            get(async || Json(reasons::glossary())),
        )
        .route("/v1/pools/{pool}/history", get(history))
        .route("/v1/pools/{pool}/outcomes", get(outcomes));
    FILES.into_iter().fold(data, |routes, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    })
}

async fn history(State(shared): Shim, Path(pool): Path<String>) -> Result<Response> {
    Ok(Json(find_pool(&shared.lock(), &pool)?.history()).into_response())
}

async fn outcomes(State(shared): Shim, Path(pool): Path<String>) -> Result<Response> {
    let control = shared.lock();
    find_pool(&control, &pool)?;
    Ok(Json(control.outcomes(&pool, now())).into_response())
}

/// Decisions tell how much of a prompt was cached, and so whether someone has sent it before.
pub async fn decisions(State(shared): Shim, Path(pool): Path<String>) -> Result<Response> {
    Ok(Json(find_pool(&shared.lock(), &pool)?.decisions()).into_response())
}
