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
use serde_json::{Map, Value, json};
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
    text(SERIAL, 1, bytes)
}

fn text(start: &str, id: u64, bytes: usize) -> String {
    let mut text = start.to_owned();
    Segment {
        id,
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

/// The next turn of an agent's conversation with this `id`: tools, a system prompt, and calls with
/// results of 100 bytes to 8 KB, which have a line break in every 50 bytes or so. Only the last is new.
pub fn turn_body(id: u64, bytes: usize) -> String {
    let tool = |number| {
        let property = |name: u64| {
            (
                format!("argument_{name}"),
                json!({"type": "string", "description": text("", 100 * number + name, 120)}),
            )
        };
        let parameters =
            json!({"type": "object", "properties": Map::from_iter((0..4).map(property))});
        json!({"type": "function", "function": {"name": format!("tool_{number}"), "description": text("", number, 800), "parameters": parameters}})
    };
    let tools = Value::from_iter((0..20).map(tool));
    let mut rng = fastrand::Rng::with_seed(id);
    let mut messages = vec![
        json!({"role": "system", "content": text("", 0, 12_000)}),
        json!({"role": "user", "content": text("", rng.u64(..), 600)}),
    ];
    let mut size = json!([tools, messages]).to_string().len();
    while size < bytes {
        let call = format!("call_{:x}", rng.u64(..));
        let function = json!({"name": "tool_0", "arguments": json!({"argument_0": text("", rng.u64(..), 80)}).to_string()});
        let result = text("", rng.u64(..), 100 + (8000.0 * rng.f64().powi(2)) as usize);
        let pair = [
            json!({"role": "assistant", "content": text("", rng.u64(..), 200), "tool_calls": [{"id": call, "type": "function", "function": function}]}),
            json!({"role": "tool", "tool_call_id": call, "content": result.replace(", ", ",\n")}),
        ];
        size += json!(pair).to_string().len();
        messages.extend(pair);
    }
    messages.push(json!({"role": "user", "content": prose(2 << 10)}));
    json!({"model": MODEL, "tools": tools, "messages": messages, "max_tokens": 8}).to_string()
}

pub fn client() -> Result<reqwest::Client> {
    Ok(reqwest::Client::builder().no_proxy().build()?)
}

/// Sends the `bodies` in turn on each connection for as long as `goes_on` says, given the requests so
/// far. Returns their number.
pub async fn drive(
    router: &Running,
    bodies: &[impl AsRef<str>],
    connections: usize,
    goes_on: impl Fn(u64) -> bool,
) -> Result<u64> {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    let parts = bodies.iter().map(|body| body.as_ref().split_once(SERIAL));
    let parts = Vec::from_iter(parts.map(|parts| parts.expect("the body has a place for it")));
    let (client, sent) = (client()?, AtomicU64::new(0));
    let url = format!("{}/v1/chat/completions", router.url);
    let connection = |_| async {
        while goes_on(sent.load(Ordering::Relaxed)) {
            let index = sent.fetch_add(1, Ordering::Relaxed) as usize % bodies.len();
            let (body, (head, tail)) = (bodies[index].as_ref(), parts[index]);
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
