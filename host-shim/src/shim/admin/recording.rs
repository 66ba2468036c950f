//! A trace of the requests that end while the caller listens.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::broadcast::Receiver;
use warmpath_core::model::DEFAULT_BYTES_PER_TOKEN;
use warmpath_core::model::messages::ServedRequest;

use super::api::{Error, Result, Shim, find_pool};
use crate::shim::shared::{Shared, now};
use crate::telemetry::recording::Recording;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pool: Option<String>,
}

/// The filters report requests for as long as any of these exists.
struct Listener {
    shared: Arc<Shared>,
    served: Receiver<Arc<(String, ServedRequest)>>,
    pool: Option<String>,
    recording: Recording,
}

pub async fn listen(
    State(shared): Shim,
    options: std::result::Result<Query<Options>, QueryRejection>,
) -> Result<impl IntoResponse> {
    let Query(Options { pool }) = options.map_err(Error::invalid)?;
    if let Some(name) = &pool {
        find_pool(&shared.lock(), name)?;
    }
    let served = shared.served.subscribe();
    shared.update(|control, _| control.recordings += 1);
    let listener = Listener {
        shared,
        served,
        pool,
        recording: Recording::new(now()),
    };
    let lines = futures::stream::unfold(Some(listener), async |listener| {
        let mut listener = listener?;
        let (line, listener) = match listener.next().await {
            Some(line) => (line, Some(listener)),
            None => (json!({"error": {"message": "The recording was read too slowly, and has been ended."}}).to_string(), None),
        };
        Some((Ok::<_, Infallible>(line + "\n"), listener))
    });
    Ok((
        [(CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(lines),
    ))
}

impl Listener {
    /// `None` once a request has been missed.
    async fn next(&mut self) -> Option<String> {
        loop {
            let received = self.served.recv().await.ok()?;
            let (pool, served) = &*received;
            if self.pool.as_ref().is_some_and(|wanted| wanted != pool) {
                continue;
            }
            let model = served.model.as_ref();
            let learned =
                model.and_then(|model| self.shared.lock().pool(pool)?.bytes_per_token(model));
            if let Some(line) =
                self.recording
                    .line(served, learned.unwrap_or(DEFAULT_BYTES_PER_TOKEN), now())
            {
                return serde_json::to_string(&line).ok();
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.update(|control, _| control.recordings -= 1);
    }
}
