//! OpenAI's Files and Batch APIs.

mod batches;
mod caller;
mod error;
mod files;
mod list;
mod upload;

use std::sync::Arc;

use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use http::{HeaderValue, StatusCode};

pub use self::caller::ClientAddress;
use self::error::Error;
use crate::catalog::Catalog;
use crate::host::random_token;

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
        .layer(map_response(add_request_id))
        .with_state(catalog)
}

async fn add_request_id(mut reply: Response) -> Response {
    if let Ok(id) = HeaderValue::try_from(format!("req_{}", random_token())) {
        reply.headers_mut().insert("x-request-id", id);
    }
    reply
}
