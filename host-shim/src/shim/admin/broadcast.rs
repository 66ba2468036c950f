//! One request to every replica of a pool, as for loading an adapter or flushing caches.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use warmpath_control::PoolEvent;
use warmpath_core::inspect::route;
use warmpath_core::model::ReplicaId;
use warmpath_core::model::messages::{ShimCall, Task};

use super::api::{Result, Shim, find_pool};
use crate::engine::{Access, Client};
use crate::shim::shared::Shared;
use crate::system::net;

const AT_ONCE: usize = 256;
/// Loading weights takes a while.
const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_REPLY_BYTES: usize = 64 << 10;

struct Broadcast {
    shared: Arc<Shared>,
    pool: String,
    method: Method,
    path: String,
    headers: HeaderMap,
    body: Bytes,
}

struct Recipient {
    id: ReplicaId,
    name: String,
    address: Option<SocketAddr>,
    access: Access,
}

/// Drained replicas get the request too, so that they are no different when they resume.
pub async fn send(
    State(shared): Shim,
    Path((pool, _)): Path<(String, String)>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(StatusCode, Json<Value>)> {
    let recipients: Vec<Recipient> = {
        let control = shared.lock();
        let replicas = find_pool(&control, &pool)?.replicas();
        // The ranks behind one port share its control routes.
        let mut urls = HashSet::new();
        let recipients = replicas
            .filter(|replica| replica.removed_at.is_none() && urls.insert(&replica.config.url))
            .map(|replica| Recipient {
                id: replica.id,
                name: replica.config.name(),
                address: replica.address,
                access: Access::new(&replica.config, control.ca_file()),
            });
        recipients.collect()
    };
    // The path as it was sent, since the extracted path is decoded.
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    let path = format!("/{}", target.splitn(6, '/').nth(5).unwrap_or_default());
    let content_type = headers
        .get(header::CONTENT_TYPE)
        .map(|kind| (header::CONTENT_TYPE, kind.clone()));
    let broadcast = Arc::new(Broadcast {
        shared,
        pool,
        method,
        path,
        headers: content_type.into_iter().collect(),
        body,
    });

    // A caller that leaves must not leave the pool half changed.
    let calls = stream::iter(recipients).map(move |recipient| broadcast.clone().deliver(recipient));
    let results = tokio::spawn(calls.buffered(AT_ONCE).collect::<Vec<_>>())
        .await
        .unwrap_or_default();
    let statuses = || results.iter().map(|result| result["status"].as_u64());
    let status = if statuses().all(|status| status.is_none()) {
        StatusCode::SERVICE_UNAVAILABLE
    } else if statuses().all(|status| matches!(status, Some(200..300))) {
        StatusCode::OK
    } else {
        StatusCode::MULTI_STATUS
    };
    Ok((status, Json(json!({"results": results}))))
}

impl Broadcast {
    async fn deliver(self: Arc<Self>, recipient: Recipient) -> Value {
        let occupation = ShimCall {
            pool: self.pool.clone(),
            slot: recipient.id.slot.into(),
        };
        let _counted = self.shared.command(Task::CountLoad(occupation));
        let mut result = json!({"id": recipient.name, "url": recipient.access.url});
        match self.call(&recipient).await {
            Ok((status, body)) => {
                let cleared_cache =
                    status.is_success() && route::Path::new(self.path.as_bytes()).clears_cache();
                let url = recipient.access.url.clone();
                let event = PoolEvent::Called { url, cleared_cache };
                self.shared
                    .update(|control, now| control.handle(&self.pool, event, now));
                result["status"] = status.as_u16().into();
                result["body"] = serde_json::from_slice(&body)
                    .unwrap_or_else(|_| String::from_utf8_lossy(&body).into());
            }
            Err(error) => result["error"] = error.root_cause().to_string().into(),
        }
        result
    }

    async fn call(&self, recipient: &Recipient) -> anyhow::Result<(StatusCode, Vec<u8>)> {
        let client = Client::new(
            &recipient.access,
            recipient.address.context("its address is unknown")?,
        )?;
        let request = client
            .request(self.method.clone(), &self.path)
            .headers(self.headers.clone());
        let response = request
            .body(self.body.clone())
            .timeout(TIMEOUT)
            .send()
            .await?;
        let status = response.status();
        let mut body = net::read_body(response, MAX_REPLY_BYTES).await?;
        body.truncate(MAX_REPLY_BYTES);
        Ok((status, body))
    }
}
