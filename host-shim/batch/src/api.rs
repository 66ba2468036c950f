//! OpenAI's Files and Batch APIs.

mod batches;
mod caller;
mod error;
mod files;
mod list;
mod upload;

use std::sync::Arc;

use axum::routing::{get, post};
use axum::{Extension, Router};
use http::StatusCode;

pub use self::caller::ClientAddress;
use self::error::Error;
use crate::catalog::Catalog;

/// Every route is at or below one of these.
pub const PATHS: [&str; 2] = ["/v1/files", "/v1/batches"];

pub fn routes(catalog: Arc<Catalog>) -> Router {
    let no_route = |status| {
        let message = "The Files and Batch APIs have no such route.";
        move || async move { Error::new(status, "unknown_url", message) }
    };
    Router::new()
        .route("/v1/files", get(files::list).post(upload::create))
        .route("/v1/files/{id}", get(files::retrieve).delete(files::delete))
        .route("/v1/files/{id}/content", get(files::content))
        .route("/v1/batches", get(batches::list).post(batches::create))
        .route("/v1/batches/{id}", get(batches::retrieve))
        .route("/v1/batches/{id}/cancel", post(batches::cancel))
        .fallback(no_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(no_route(StatusCode::METHOD_NOT_ALLOWED))
        .layer(Extension(upload::Slots::default()))
        .with_state(catalog)
}
