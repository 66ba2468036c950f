//! Replicas that do no work, and clients that keep a router busy with prompts that never repeat.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::DefaultBodyLimit;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::net::TcpListener;
use warmpath_loadgen::Segment;

use crate::routers::{MODEL, Running};

const REPLICAS: usize = 8;
/// A streamed reply has this many chunks, far enough apart to be read one by one.
pub const CHUNKS: usize = 200;
const CHUNK_INTERVAL: Duration = Duration::from_millis(5);
/// Stands where each prompt's serial number goes.
const SERIAL: &str = "################";
const STREAMED: &str = r#""stream":true"#;
/// No longer body is streamed, or searched for that.
const MAX_STREAMED_BYTES: usize = 4096;

/// It has the newlines and quotes that JSON must escape.
pub fn prose(bytes: usize) -> String {
    let mut text = SERIAL.to_owned();
    Segment {
        id: 1,
        tokens: bytes as u32 / 3,
    }
    .write_text(&mut text);
    text.truncate(bytes);
    text
}

/// A streamed turn whose start every replica soon holds, and whose reply is to end with its usage.
/// No other reply costs the filter more.
pub fn streamed_body() -> String {
    let messages = json!([{"role": "system", "content": prose(2 << 10).replace(SERIAL, "")}, {"role": "user", "content": SERIAL}]);
    json!({"stream": true, "stream_options": {"include_usage": true}, "model": MODEL, "messages": messages}).to_string()
}

pub fn chat_body(prompt_bytes: usize) -> String {
    json!({"model": MODEL, "messages": [{"role": "user", "content": prose(prompt_bytes)}], "max_tokens": 8}).to_string()
}

pub fn client() -> Result<reqwest::Client> {
    Ok(reqwest::Client::builder().no_proxy().build()?)
}

/// Sends on each connection for as long as `goes_on` says, given the requests so far. Returns their number.
pub async fn drive(
    router: &Running,
    body: &str,
    connections: usize,
    goes_on: impl Fn(u64) -> bool,
) -> Result<u64> {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    let (head, tail) = body
        .split_once(SERIAL)
        .expect("the body has a place for it");
    let (client, sent) = (client()?, AtomicU64::new(0));
    let url = format!("{}/v1/chat/completions", router.url);
    let connection = |_| async {
        while goes_on(sent.load(Ordering::Relaxed)) {
            sent.fetch_add(1, Ordering::Relaxed);
            // Scrambled, so that prompts differ from their first bytes.
            let serial = SERIALS
                .fetch_add(1, Ordering::Relaxed)
                .wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let request = client.post(&url).header("content-type", "application/json");
            let reply = request
                .body(format!("{head}{serial:016x}{tail}"))
                .send()
                .await?
                .error_for_status()?
                .bytes()
                .await?;
            ensure!(
                reply.starts_with(b"data:") == is_streamed(body.as_bytes()),
                "the reply came in the wrong form"
            );
        }
        anyhow::Ok(())
    };
    try_join_all((0..connections).map(connection)).await?;
    Ok(sent.into_inner())
}

pub async fn fleet() -> Result<Vec<String>> {
    try_join_all((0..REPLICAS).map(|_| replica())).await
}

pub async fn replica() -> Result<String> {
    let models = json!({"object": "list", "data": [{"id": MODEL, "object": "model"}]});
    let routes = axum::Router::new()
        .route("/v1/chat/completions", post(answer))
        .route("/v1/chat/completions/render", post(render))
        .route("/v1/models", get(Json(models)))
        .route("/health", get(|| async {}))
        .layer(DefaultBodyLimit::disable());
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(url)
}

fn is_streamed(body: &[u8]) -> bool {
    body.len() <= MAX_STREAMED_BYTES && memchr::memmem::find(body, STREAMED.as_bytes()).is_some()
}

async fn answer(request: Bytes) -> Response {
    if !is_streamed(&request) {
        let choice = json!({"index": 0, "message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"});
        let usage = json!({"prompt_tokens": 500, "completion_tokens": 2, "total_tokens": 502});
        return Json(json!({"id": "1", "object": "chat.completion", "created": 0, "model": MODEL, "choices": [choice], "usage": usage})).into_response();
    }
    let choice = json!({"index": 0, "delta": {"content": " word"}, "finish_reason": null});
    let event = json!({"id": "1", "object": "chat.completion.chunk", "created": 0, "model": MODEL, "choices": [choice]});
    let chunks = stream::repeat(Bytes::from(format!("data: {event}\n\n")))
        .take(CHUNKS)
        .then(async |chunk| {
            tokio::time::sleep(CHUNK_INTERVAL).await;
            Ok::<_, Infallible>(chunk)
        })
        .chain(stream::iter([Ok("data: [DONE]\n\n".into())]));
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(chunks),
    )
        .into_response()
}

/// `vllm-router` asks for every prompt's tokens. These are one for four bytes, and never repeat.
async fn render(request: Bytes) -> impl IntoResponse {
    let ids = format!(
        "{},{}{}",
        fastrand::u32(..100_000),
        fastrand::u32(..100_000),
        ",12345".repeat(request.len() / 4)
    );
    (
        [("content-type", "application/json")],
        format!(r#"{{"token_ids":[{ids}]}}"#),
    )
}
