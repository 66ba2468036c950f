//! The live page, and the two routes that it reads beside `/state`.

use axum::extract::{Path, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};

use super::api::{Result, Shim, find_pool};
use crate::shim::shared::Shared;

const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 6] = [
    ("/", HTML, include_str!("../../../page/index.html")),
    (
        "/page/style.css",
        "text/css; charset=utf-8",
        include_str!("../../../page/style.css"),
    ),
    (
        "/page/main.js",
        SCRIPT,
        include_str!("../../../page/main.js"),
    ),
    (
        "/page/charts.js",
        SCRIPT,
        include_str!("../../../page/charts.js"),
    ),
    (
        "/page/tables.js",
        SCRIPT,
        include_str!("../../../page/tables.js"),
    ),
    ("/page/dom.js", SCRIPT, include_str!("../../../page/dom.js")),
];
/// Names on the page come from clients and sources, so the page may load nothing but its own files.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn routes() -> Router<std::sync::Arc<Shared>> {
    let data = Router::new().route("/v1/pools/{pool}/history", get(history));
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

/// Decisions tell how much of a prompt was cached, and so whether someone has sent it before.
pub async fn decisions(State(shared): Shim, Path(pool): Path<String>) -> Result<Response> {
    Ok(Json(find_pool(&shared.lock(), &pool)?.decisions()).into_response())
}
