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

use super::Shim;
use super::error::{Error, Result};
use crate::shim::{Shared, now};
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
        super::pool_named(&shared.state(), name)?;
    }
    let served = shared.served.0.subscribe();
    shared.schedule(|state| state.recordings += 1);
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
            let learned = {
                let state = self.shared.state();
                let known = state.pools.get(pool).zip(served.model.as_ref());
                known.and_then(|(pool, model)| pool.bytes_per_token.get(model).copied())
            };
            if let Some(line) = self
                .recording
                .line(served, learned.unwrap_or(DEFAULT_BYTES_PER_TOKEN))
            {
                return serde_json::to_string(&line).ok();
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.schedule(|state| state.recordings -= 1);
    }
}
