//! Prefill on one replica and decoding on another, in SGLang's way and in that of llm-d's sidecar.

use std::sync::LazyLock;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Shared;
use super::error::ApiError;
use crate::Stage;
use crate::process::Process;

/// How long either leg waits for the other.
const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(300);
/// The sidecar's call, in place of vLLM's `kv_transfer_params`.
const PREFILL_ONLY: &str = "x-simulated-prefill-only";

static HTTP: LazyLock<reqwest::Client> = LazyLock::new(|| {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_built_in_root_certs(false);
    client
        .timeout(BOOTSTRAP_TIMEOUT)
        .build()
        .expect("a plain client can be made")
});

/// A replica's part in a request.
pub(super) enum Leg {
    Whole,
    /// It makes one token, and keeps the cache until the room's decode leg has fetched it.
    Prefill(Option<Room>),
    /// The cache has come from another replica.
    Decode,
}

/// How far a transfer has come. Either leg may be the first to arrive.
#[derive(Clone, Debug, Default)]
pub(crate) struct Transfer {
    request_id: String,
    is_prefilled: bool,
    is_fetched: bool,
    is_aborted: bool,
}

pub(super) struct Room(watch::Sender<Transfer>);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Bootstrap {
    bootstrap_host: Value,
    bootstrap_port: Value,
    bootstrap_room: Value,
    rid: Value,
}

/// Waits for the other leg's prefill, if there is one.
pub(super) async fn begin(
    process: &Process,
    uri: &Uri,
    headers: &HeaderMap,
    body: &Bytes,
) -> Result<Leg, ApiError> {
    let Some(stage) = process.config.stage else {
        if let Some(host) = headers
            .get("x-prefiller-host-port")
            .and_then(|host| host.to_str().ok())
        {
            return call(
                HTTP.post(format!("http://{host}{uri}"))
                    .header(PREFILL_ONLY, "1")
                    .body(body.clone()),
            )
            .await;
        }
        return Ok(if headers.contains_key(PREFILL_ONLY) {
            Leg::Prefill(None)
        } else {
            Leg::Whole
        });
    };
    let fields: Bootstrap = serde_json::from_slice(body)?;
    // A batch runs as one prompt, in its first room.
    let first = |field: &Value| field.get(0).unwrap_or(field).clone();
    let room = first(&fields.bootstrap_room).as_u64();
    let room = room.ok_or_else(|| {
        ApiError::bad_request(
            "bootstrap_room",
            "a disaggregated request needs a bootstrap_room",
        )
    })?;
    if stage == Stage::Decode {
        let (host, port) = (first(&fields.bootstrap_host), first(&fields.bootstrap_port));
        return call(HTTP.post(format!(
            "http://{}:{port}/sim/transfer/{room}",
            host.as_str().unwrap_or_default()
        )))
        .await;
    }
    let room = open(process, room);
    room.send_modify(|transfer| {
        transfer.request_id = fields.rid.as_str().unwrap_or_default().into()
    });
    Ok(Leg::Prefill(Some(Room(room))))
}

impl Room {
    pub async fn hand_over(self) -> Result<(), ApiError> {
        self.0.send_modify(|transfer| transfer.is_prefilled = true);
        let mut transfer = self.0.subscribe();
        let ended = transfer.wait_for(|transfer| transfer.is_fetched || transfer.is_aborted);
        match tokio::time::timeout(BOOTSTRAP_TIMEOUT, ended).await {
            Ok(Ok(transfer)) if transfer.is_fetched => Ok(()),
            _ => Err(ApiError::fault(500)),
        }
    }
}

/// A decode leg's call. It is answered once the prefill is done.
pub(super) async fn transfer(State(process): Shared, Path(room): Path<u64>) -> StatusCode {
    let room = open(&process, room);
    let _ = room
        .subscribe()
        .wait_for(|transfer| transfer.is_prefilled)
        .await;
    room.send_modify(|transfer| transfer.is_fetched = true);
    StatusCode::OK
}

pub(super) async fn abort(State(process): Shared, Json(request): Json<Value>) -> StatusCode {
    for room in process.rooms().values() {
        room.send_modify(|transfer| transfer.is_aborted |= request["rid"] == transfer.request_id);
    }
    StatusCode::OK
}

pub(super) async fn server_info(State(process): Shared) -> Result<Json<Value>, StatusCode> {
    let stage = process.config.stage.ok_or(StatusCode::NOT_FOUND)?;
    Ok(Json(json!({
        "disaggregation_mode": if stage == Stage::Prefill { "prefill" } else { "decode" },
        "disaggregation_bootstrap_port": process.config.addr.port(),
        "page_size": process.config.engine.block_size,
        "kv_events_config": process.publisher.as_ref().map(|publisher| publisher.settings().to_string()),
    })))
}

fn open(process: &Process, room: u64) -> watch::Sender<Transfer> {
    let mut rooms = process.rooms();
    rooms.retain(|_, room| room.sender_count() > 1);
    rooms.entry(room).or_default().clone()
}

async fn call(request: reqwest::RequestBuilder) -> Result<Leg, ApiError> {
    let answer = async { request.send().await?.error_for_status()?.bytes().await };
    answer
        .await
        .map(|_| Leg::Decode)
        .map_err(|_| ApiError::fault(502))
}
