//! What a body may ask of an engine, and how it is read for each kind of engine.

use http::Method;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::harness::{
    CHAT, FakeFleet, Proxy, RawHttp, Reply, chat, eventually_always, in_time, text,
};

async fn start(replicas: usize, mut settings: Value) -> (FakeFleet, Proxy) {
    let engines = FakeFleet::start(replicas);
    settings["replicas"] = engines.urls().into();
    let up = Proxy::start(settings).await;
    (engines, up)
}

/// Fails at once if the request reaches a replica.
pub async fn refused(
    engines: &mut FakeFleet,
    request: reqwest::RequestBuilder,
    code: &str,
) -> Value {
    let reply = tokio::select! {
        reply = Reply::to(request) => reply,
        mut call = engines.next_call() => panic!("it reached a replica: {:?}", call.body().await),
    };
    reply.assert_openai_error(400, code);
    reply.json()["error"].take()
}

#[tokio::test]
async fn a_field_that_steers_is_refused_by_name() {
    let (mut engines, up) = start(1, json!({})).await;
    for (path, field, value) in [
        (CHAT, "kv_transfer_params", r#"{"remote_host": "h"}"#),
        (
            CHAT,
            "kv_transfer_params",
            r#"{"remote_host": "h"}, "seed": NaN"#,
        ),
        ("/v1/responses", "vllm_xargs", r#"{"a": 1}"#),
        ("/v1/rerank", "priority", r#""-5""#),
        ("/generate", "bootstrap_host", r#""h""#),
        ("/completion", "id_slot", "0"),
        ("/v1/completions", "disaggregated_params", r#"{"a": 1}"#),
        ("/api/generate", "keep_alive", "0"),
    ] {
        let body = format!(r#"{{"model": "sim", "{field}": {value}}}"#);
        let request = up.client.labelled_json(path, body);
        let error = refused(&mut engines, request, "untrusted_field").await;
        assert_eq!(error["param"], field);
    }
    let harmless = r#"{"model": "sim", "priority": 0, "kv_transfer_params": null, "seed": NaN}"#;
    let (_, arrived) = engines.relay(up.client.labelled_json(CHAT, harmless)).await;
    assert_eq!(arrived.body(), harmless);
    up.admin.idle().await;
}

#[tokio::test]
async fn ids_and_advice_reach_an_engine_only_with_trust_hints() {
    let body = r#"{"rid": "a", "model": "sim", "prompt": "Hi", "keep_alive": -1}"#;
    let (mut engines, up) = start(1, json!({})).await;
    let (_, arrived) = engines
        .relay(up.client.labelled_json("/api/generate", body))
        .await;
    assert_eq!(arrived.body(), r#"{ "model": "sim", "prompt": "Hi"}"#);

    let body = body.replace("keep_alive", "priority");
    let (mut engines, up) = start(1, json!({"trust_hints": true})).await;
    let (_, arrived) = engines
        .relay(up.client.labelled_json(CHAT, body.clone()))
        .await;
    assert_eq!(arrived.body(), &body);
}

#[tokio::test]
async fn what_only_an_engine_could_read_is_refused() {
    let (mut engines, up) = start(1, json!({"trust_hints": true})).await;
    let plain = chat("Hi").to_string();
    let deep = format!(r#"{{"a": {}{}}}"#, "[".repeat(200), "]".repeat(200));
    for (body, cause) in [
        (deep.into_bytes(), "128 levels"),
        (
            plain.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            "UTF-16",
        ),
        (format!("{plain} x").into(), "after its JSON object"),
        (
            br#"{"max_tokens": 1, "Max_Tokens": 900}"#.into(),
            "lower case",
        ),
    ] {
        let request = up.client.labelled_json(CHAT, body);
        let error = refused(&mut engines, request, "unreadable_body").await;
        assert!(
            error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_engines_own_routes_are_routed_by_prefix() {
    let (mut engines, up) = start(3, json!({})).await;
    type Body = fn(String) -> Value;
    let bodies: [(&str, Body); 7] = [
        (
            "/api/chat",
            |text| json!({"messages": [{"content": text}], "stream": false}),
        ),
        (
            "/api/generate",
            |text| json!({"prompt": text, "stream": false}),
        ),
        ("/completion", |text| json!({"prompt": [1, text]})),
        ("/infill", |text| json!({"input_prefix": text})),
        (
            "/cohere/v2/chat",
            |text| json!({"messages": [{"content": text}]}),
        ),
        (
            "/v1/chat/completions/batch",
            |text| json!({"messages": [[{"content": text}]]}),
        ),
        (
            "/inference/v1/generate",
            |text| json!({"token_ids": text.as_bytes()[..500]}),
        ),
    ];
    for (seed, (path, body)) in bodies.into_iter().enumerate() {
        let request = || {
            up.client
                .labelled_json(path, body(text(seed, 500)).to_string())
        };
        let (home, _) = engines.relay(request()).await;
        for _ in 0..3 {
            assert_eq!(engines.relay(request()).await.0, home, "{path}");
        }
    }
}

/// The tokens that Warmpath expects a replica to have cached.
async fn predicted(engines: &mut FakeFleet, up: &Proxy, path: &str, body: &Value) -> u32 {
    let answer = async {
        let mut call = engines.next_call().await;
        call.body().await;
        call.answer("{}");
    };
    let (reply, ()) = tokio::join!(up.client.post(path, body), answer);
    let tokens = reply.headers["x-warmpath-cached-tokens"].to_str().unwrap();
    tokens.parse().unwrap()
}

fn annotated() -> Value {
    json!({"annotations": {"response_headers": true}})
}

#[tokio::test]
async fn a_prompt_is_not_believed_cached_under_another_start() {
    let (mut engines, up) = start(1, annotated()).await;
    let plain = chat(&text(0, 500));
    predicted(&mut engines, &up, CHAT, &plain).await;
    for (field, value) in [
        ("reasoning_effort", json!("high")),
        ("chat_template_kwargs", json!({"thinking": true})),
        ("documents", json!([{"text": "A page"}])),
        ("input_ids", json!([1, 2, 3])),
    ] {
        let mut body = plain.clone();
        body[field] = value;
        assert_eq!(
            predicted(&mut engines, &up, CHAT, &body).await,
            0,
            "{field}"
        );
        assert!(
            predicted(&mut engines, &up, CHAT, &body).await > 0,
            "{field}"
        );
    }
}

#[tokio::test]
async fn the_billing_block_breaks_the_prefix_on_sglang() {
    let mut engines = FakeFleet::start(1);
    engines[0].set_page(
        "/server_info",
        json!({"disaggregation_mode": "null", "page_size": 1}),
    );
    let mut settings = annotated();
    settings["replicas"] = engines.urls().into();
    let up = Proxy::start(settings).await;
    let mut stamps = 0..;
    eventually_always("a miss for each new block", async || {
        let block = format!("x-anthropic-billing-header: cch={}", stamps.next().unwrap());
        let body = json!({"model": "sim", "system": [{"text": block}, {"text": text(0, 500)}]});
        predicted(&mut engines, &up, "/v1/messages", &body).await == 0
    })
    .await;
}

async fn two_ranks(mut settings: Value) -> (FakeFleet, Proxy) {
    let engines = FakeFleet::start(1);
    settings["replicas"] = json!([{"url": engines.urls()[0], "data_parallel_size": 2}]);
    (engines, Proxy::start(settings).await)
}

#[tokio::test]
async fn generate_names_its_rank_in_the_body_also_when_it_is_decided_again() {
    let (mut engines, up) = two_ranks(json!({})).await;
    let body = json!({"text": "Hi"});
    let engine = async {
        let mut ranks = Vec::new();
        for status in [http::StatusCode::TOO_MANY_REQUESTS, http::StatusCode::OK] {
            let mut call = engines.next_call().await;
            let rank = call.json().await["routed_dp_rank"].to_string();
            assert_eq!(call.header("x-data-parallel-rank"), Some(&*rank));
            call.answer(status);
            ranks.push(rank);
        }
        assert_ne!(ranks[0], ranks[1]);
    };
    let (reply, ()) = tokio::join!(up.client.post("/generate", &body), engine);
    assert_eq!(reply.status, 200);
    up.admin.idle().await;
}

#[tokio::test]
async fn no_rank_is_believed_to_hold_what_the_engine_placed_itself() {
    let (mut engines, up) = two_ranks(annotated()).await;
    let body = json!({"model": "sim", "input": text(0, 500)});
    for _ in 0..3 {
        assert_eq!(
            predicted(&mut engines, &up, "/v1/embeddings", &body).await,
            0
        );
    }
}

#[tokio::test]
async fn no_label_hides_a_body() {
    let (mut engines, up) = start(1, json!({})).await;
    for (path, header) in [
        (CHAT, ("content-type", "multipart/form-data; boundary=b")),
        (CHAT, ("content-type", "text/plain")),
        ("/v1/score", ("accept", "*/*")),
    ] {
        let request = up
            .client
            .request(Method::POST, path)
            .header(header.0, header.1);
        refused(
            &mut engines,
            request.body(r#"{"priority": -1}"#),
            "untrusted_field",
        )
        .await;
    }
}

#[tokio::test]
async fn a_form_that_steers_never_reaches_its_engine_whole() {
    let (mut engines, up) = start(1, json!({})).await;
    let headers = [
        "content-type: multipart/form-data; boundary=b",
        "transfer-encoding: chunked",
    ];
    let head = format!(
        "POST /v1/audio/transcriptions HTTP/1.1\r\nhost: a\r\n{}\r\n\r\n",
        headers.join("\r\n")
    );
    let mut wire = RawHttp::connect(up.client.address).await;
    wire.send(head).await;
    wire.send_chunk(b"--b\r\nContent-Disposition: form-data; name=\"vllm_")
        .await;
    let mut call = engines.next_call().await;
    wire.send_chunk(b"xargs\"\r\n\r\n{\"a\": 1}\r\n--b--\r\n")
        .await;
    wire.offer(b"0\r\n\r\n").await;
    let arrived = in_time("the upload's end", call.request.body_mut().collect()).await;
    assert!(arrived.is_err());
    wire.reply()
        .await
        .assert_openai_error(400, "untrusted_field");
    up.admin.idle().await;
}
