//! A request for a stored object goes to the engine that stores it.

use http::Method;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::harness::{CHAT, FakeFleet, Pending, Proxy, chat};

async fn start(opened: Value) -> (FakeFleet, Proxy) {
    let engines = FakeFleet::start(3);
    let document = json!({"replicas": engines.urls(), "policy": "round-robin", "allow_control_routes": opened});
    let up = Proxy::start(document).await;
    (engines, up)
}

/// Has a replica answer `request` with `reply`, and returns that replica.
async fn answer(engines: &mut FakeFleet, request: RequestBuilder, reply: Value) -> usize {
    let pending = Pending::send(request);
    let mut call = engines.next_call().await;
    let replica = call.replica;
    call.body().await;
    call.answer(reply.to_string());
    assert_eq!(pending.reply().await.status, 200);
    replica
}

/// Sends each line, such as `GET /path` or `POST /path {}`, twice.
async fn assert_all_reach(engines: &mut FakeFleet, up: &Proxy, holder: usize, lines: &[&str]) {
    for line in lines.iter().flat_map(|line| [line; 2]) {
        let words = Vec::from_iter(line.splitn(3, ' '));
        let request = match words.get(2) {
            Some(body) => up.client.labelled_json(words[1], body.to_string()),
            None => up.client.request(words[0].parse().unwrap(), words[1]),
        };
        assert_eq!(engines.relay(request).await.0, holder, "{line}");
    }
}

#[tokio::test]
async fn message_batches_and_videos_are_found_where_they_were_made() {
    let (mut engines, up) = start(json!(false)).await;
    let create = up
        .client
        .labelled_json("/v1/messages/batches", r#"{"requests": []}"#);
    let holder = answer(&mut engines, create, json!({"id": "msgbatch_1"})).await;
    let lines = [
        "GET /v1/messages/batches/msgbatch_1",
        "GET /v1/messages/batches/msgbatch_1/results",
        "POST /v1/messages/batches/msgbatch_1/cancel",
        "DELETE /v1/messages/batches/msgbatch_1",
    ];
    assert_all_reach(&mut engines, &up, holder, &lines).await;

    let form = up
        .client
        .request(Method::POST, "/v1/videos")
        .body("--x--\r\n");
    let form = form.header("content-type", "multipart/form-data; boundary=x");
    let holder = answer(
        &mut engines,
        form,
        json!({"created_at": 1, "id": "video_1"}),
    )
    .await;
    let lines = ["GET /v1/videos/video_1", "GET /v1/videos/video_1/content"];
    assert_all_reach(&mut engines, &up, holder, &lines).await;
    up.admin.idle().await;
}

#[tokio::test]
async fn on_opened_routes_a_batch_follows_its_file_and_its_output_follows_the_batch() {
    let opened = json!([
        "POST /v1/files",
        "GET /v1/files/{id}/content",
        "POST /v1/batches",
        "GET /v1/batches/{id}",
        "POST /v1/conversations",
    ]);
    let (mut engines, up) = start(opened).await;
    let post = |path, body| up.client.labelled_json(path, body);
    let holder = answer(&mut engines, post("/v1/files", "{}"), json!({"id": "in"})).await;
    let create = post("/v1/batches", r#"{"input_file_id": "in"}"#);
    assert_eq!(
        answer(&mut engines, create, json!({"id": "batch"})).await,
        holder
    );
    let poll = up.client.request(Method::GET, "/v1/batches/batch");
    let done = json!({"id": "batch", "output_file_id": "out"});
    assert_eq!(answer(&mut engines, poll, done).await, holder);
    assert_all_reach(&mut engines, &up, holder, &["GET /v1/files/out/content"]).await;

    let create = up.client.request(Method::POST, "/v1/conversations");
    let holder = answer(&mut engines, create, json!({"id": "conv"})).await;
    let lines = [r#"POST /v1/responses {"model": "sim", "conversation": "conv"}"#];
    assert_all_reach(&mut engines, &up, holder, &lines).await;

    let closed = up.client.get("/v1/files").await;
    closed.assert_openai_error(403, "control_route_closed");
    assert!(closed.text().contains("allow_control_routes"));
}

#[tokio::test]
async fn a_stream_of_llama_cpp_is_found_where_it_last_ran() {
    let (mut engines, up) = start(json!(false)).await;
    let mut body = chat("hello");
    body["reasoning_control"] = true.into();
    let ask = || {
        let request = up.client.labelled_json(CHAT, body.to_string());
        request.header("x-conversation-id", "talk::sim")
    };
    let lines = [
        "GET /v1/stream?conv_id=talk%3A%3Asim&from=0",
        "DELETE /v1/stream?conv_id=talk::sim",
        r#"POST /v1/streams/lookup {"conversation_ids": ["talk"]}"#,
    ];
    for id in ["chatcmpl-1", "chatcmpl-2"] {
        let holder = answer(&mut engines, ask(), json!({"id": id})).await;
        assert_all_reach(&mut engines, &up, holder, &lines).await;
        let control = format!(r#"POST {CHAT}/control {{"id": "{id}"}}"#);
        assert_all_reach(&mut engines, &up, holder, &[&control]).await;
    }

    // This client loses its connection before the first byte.
    let lost = tokio::spawn(ask().send());
    let call = engines.next_call().await;
    let holder = call.replica;
    lost.abort();
    call.abandoned().await;
    up.admin.idle().await;
    assert_all_reach(&mut engines, &up, holder, &lines).await;
}
