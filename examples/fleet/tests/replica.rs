//! A replica over real sockets: its routes, its faults and its life cycle.

use std::{io::ErrorKind, num::NonZeroU32, time::Duration};

use reqwest::{Client, Response};
use serde_json::{Value, json};
use warmpath_fleet::{Fault, Fleet, MetricNames, Replica, ReplicaConfig, Stats};

const CHAT: &str = "/v1/chat/completions";

fn quick() -> ReplicaConfig {
    ReplicaConfig {
        time_scale: 100.0,
        ..ReplicaConfig::default()
    }
}

/// A replica whose first step outlasts the test.
async fn stuck() -> Replica {
    let mut config = ReplicaConfig::default();
    config.engine.step_base = Duration::from_secs(3600);
    Replica::start(config).await.unwrap()
}

fn chat(stream: bool) -> Value {
    let messages = json!([{"role": "user", "content": " word".repeat(100)}]);
    json!({"model": "sim", "messages": messages, "max_tokens": 10, "stream": stream})
}

fn send(
    replica: &Replica,
    path: &str,
    body: &Value,
) -> impl Future<Output = reqwest::Result<Response>> + use<> {
    Client::new().post(replica.url() + path).json(body).send()
}

async fn text(replica: &Replica, path: &str, body: &Value) -> String {
    let response = send(replica, path, body).await.unwrap();
    response.error_for_status().unwrap().text().await.unwrap()
}

async fn reply(replica: &Replica, path: &str, body: &Value) -> Value {
    serde_json::from_str(&text(replica, path, body).await).unwrap()
}

async fn cached_tokens(replica: &Replica) -> Value {
    reply(replica, CHAT, &chat(false)).await["usage"]["prompt_tokens_details"]["cached_tokens"]
        .take()
}

fn events(stream: &str) -> Vec<Value> {
    let data = stream
        .lines()
        .filter_map(|line| line.strip_prefix("data: "));
    data.filter(|&data| data != "[DONE]")
        .map(|data| serde_json::from_str(data).unwrap())
        .collect()
}

async fn until(replica: &Replica, condition: impl Fn(Stats) -> bool) {
    let wait = async {
        while !condition(replica.stats()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), wait)
        .await
        .expect("the condition never held");
}

#[tokio::test]
async fn every_api_streams_the_text_that_it_returns_whole() {
    let replica = Replica::start(quick()).await.unwrap();
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]);
    let chat = json!({"messages": messages, "max_tokens": 3});
    let completion = json!({"prompt": [1, 2], "max_tokens": 3});
    let response = json!({"input": "Hello", "max_output_tokens": 3});
    for (path, mut body, whole, delta) in [
        (
            CHAT,
            chat.clone(),
            "/choices/0/message/content",
            "/choices/0/delta/content",
        ),
        (
            "/v1/completions",
            completion,
            "/choices/0/text",
            "/choices/0/text",
        ),
        (
            "/v1/responses",
            response,
            "/output/0/content/0/text",
            "/delta",
        ),
        ("/v1/messages", chat, "/content/0/text", "/delta/text"),
    ] {
        assert_eq!(
            reply(&replica, path, &body).await.pointer(whole).unwrap(),
            " a river runs"
        );
        body["stream"] = true.into();
        let events = events(&text(&replica, path, &body).await);
        let pieces = events
            .iter()
            .filter_map(|event| event.pointer(delta)?.as_str());
        assert_eq!(pieces.collect::<String>(), " a river runs", "{path}");
    }

    let body = json!({"text": "Hi", "sampling_params": {"max_new_tokens": 2}, "stream": true});
    let events = events(&text(&replica, "/generate", &body).await);
    assert_eq!(
        events
            .iter()
            .map(|event| &event["text"])
            .collect::<Vec<_>>(),
        [" a", " a river"]
    );

    let vectors = reply(
        &replica,
        "/v1/embeddings",
        &json!({"input": ["a", "b", "a"]}),
    )
    .await;
    let vector = |index: usize| &vectors["data"][index]["embedding"];
    assert!(vector(0) == vector(2) && vector(0) != vector(1));
}

#[tokio::test]
async fn rendered_token_ids_are_the_ones_that_were_cached() {
    let replica = Replica::start(quick()).await.unwrap();
    assert_eq!(cached_tokens(&replica).await, 0);
    let ids =
        reply(&replica, "/v1/chat/completions/render", &chat(false)).await["token_ids"].take();
    assert_eq!(
        reply(&replica, "/tokenize", &chat(false)).await["tokens"],
        ids
    );

    let completion = json!({"prompt": ids});
    assert_eq!(
        reply(&replica, "/v1/completions/render", &completion).await[0]["token_ids"],
        ids
    );
    let usage = reply(&replica, "/v1/completions", &completion).await["usage"].take();
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 96);

    assert_eq!(
        reply(&replica, "/reset_prefix_cache", &Value::Null).await["success"],
        true
    );
    assert_eq!(cached_tokens(&replica).await, 0);
}

#[tokio::test]
async fn the_stream_interval_groups_tokens_after_the_first() {
    let mut config = quick();
    config.engine.stream_interval = NonZeroU32::new(4).unwrap();
    let replica = Replica::start(config).await.unwrap();
    let events = events(&text(&replica, CHAT, &chat(true)).await);
    let pieces: Vec<_> = events
        .iter()
        .map(|e| &e["choices"][0]["delta"]["content"])
        .collect();
    assert_eq!(
        pieces,
        ["", " a", " river runs down to", " the sea and a", " river"]
    );
}

#[tokio::test]
async fn headers_and_response_created_precede_prefill() {
    let replica = stuck().await;
    let headers_only = send(&replica, CHAT, &chat(true)).await.unwrap();
    assert_eq!(headers_only.headers()["x-simulated-replica"], "replica");
    let body = json!({"input": "Hello", "stream": true});
    let mut response = send(&replica, "/v1/responses", &body).await.unwrap();
    assert!(
        response
            .chunk()
            .await
            .unwrap()
            .unwrap()
            .starts_with(b"event: response.created\n")
    );
    assert_eq!(replica.stats().prompt_tokens, 0);
}

#[tokio::test]
async fn a_client_that_leaves_aborts_its_request() {
    let replica = stuck().await;
    let streamed = send(&replica, CHAT, &chat(true)).await.unwrap();
    let unstreamed = tokio::spawn(send(&replica, CHAT, &chat(false)));
    until(&replica, |stats| (stats.running, stats.waiting) == (1, 1)).await;
    drop(streamed);
    unstreamed.abort();
    until(&replica, |stats| {
        (stats.running, stats.waiting, stats.aborted) == (0, 0, 2)
    })
    .await;
}

#[tokio::test]
async fn malformed_prompts_are_the_clients_fault() {
    let replica = Replica::start(quick()).await.unwrap();
    for (path, body) in [
        (CHAT, json!({"messages": []})),
        (CHAT, json!({"messages": "hello"})),
        (CHAT, json!(7)),
        ("/v1/completions", json!({"prompt": {"a": 1}})),
        ("/v1/completions", json!({"prompt": ""})),
        ("/v1/completions", json!({"prompt": "a", "max_tokens": 0})),
        ("/v1/completions", json!({"prompt": "a", "max_tokens": -1})),
        ("/sim/fault", json!("explode")),
    ] {
        assert_eq!(
            send(&replica, path, &body).await.unwrap().status(),
            400,
            "{body}"
        );
    }
}

#[tokio::test]
async fn the_api_key_guards_only_v1() {
    let config = ReplicaConfig {
        api_key: Some("secret".into()),
        ..quick()
    };
    let replica = Replica::start(config).await.unwrap();
    for (path, key, status) in [
        ("/v1/models", "wrong", 401),
        ("/v1/models", "secret", 200),
        ("/metrics", "wrong", 200),
    ] {
        let response = Client::new()
            .get(replica.url() + path)
            .bearer_auth(key)
            .send()
            .await;
        assert_eq!(response.unwrap().status(), status);
    }
}

#[tokio::test]
async fn metrics_can_take_sglangs_names_or_be_absent() {
    for (metrics, status, expected) in [
        (
            MetricNames::Vllm,
            200,
            r#"generation_tokens_total{engine="0",model_name="sim"} 10.0"#,
        ),
        (
            MetricNames::Sglang,
            200,
            r#"sglang:cache_config_info{num_pages="65536",page_size="16"}"#,
        ),
        (MetricNames::None, 404, ""),
    ] {
        let replica = Replica::start(ReplicaConfig { metrics, ..quick() })
            .await
            .unwrap();
        text(&replica, CHAT, &chat(false)).await;
        let response = reqwest::get(replica.url() + "/metrics").await.unwrap();
        assert_eq!(response.status(), status);
        assert!(response.text().await.unwrap().contains(expected));
    }
}

#[tokio::test]
async fn a_status_fault_lasts_until_cleared() {
    let replica = Replica::start(quick()).await.unwrap();
    for (fault, status) in [(json!({"status": 503}), 503), (Value::Null, 200)] {
        text(&replica, "/sim/fault", &fault).await;
        assert_eq!(
            send(&replica, CHAT, &chat(false)).await.unwrap().status(),
            status
        );
    }
    assert_eq!(
        (replica.stats().received, replica.stats().completed),
        (2, 1)
    );
}

#[tokio::test]
async fn a_hung_request_resumes_when_the_fault_clears() {
    let replica = Replica::start(quick()).await.unwrap();
    replica.set_fault(Fault::Hang);
    let request = tokio::spawn(send(&replica, CHAT, &chat(true)));
    until(&replica, |stats| stats.received == 1).await;
    assert_eq!(replica.stats().running, 0);
    assert!(!request.is_finished());
    replica.set_fault(None);
    assert_eq!(request.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn a_disconnect_cuts_the_reply_short() {
    let replica = Replica::start(quick()).await.unwrap();
    replica.set_fault(Fault::Disconnect { after_tokens: 2 });
    let mut response = send(&replica, CHAT, &chat(true)).await.unwrap();
    let mut received = Vec::new();
    while let Ok(chunk) = response.chunk().await {
        received.extend(chunk.expect("the stream ended cleanly"));
    }
    assert_eq!(events(str::from_utf8(&received).unwrap()).len(), 3);
    assert!(
        send(&replica, CHAT, &chat(false))
            .await
            .unwrap()
            .text()
            .await
            .is_err()
    );
}

#[tokio::test]
async fn stopping_cuts_streams_and_refuses_connections() {
    let replica = stuck().await;
    let stream = send(&replica, CHAT, &chat(true)).await.unwrap();
    replica.stop().await;
    assert!(stream.text().await.is_err());
    assert!(
        send(&replica, CHAT, &chat(true))
            .await
            .unwrap_err()
            .is_connect()
    );

    replica.restart().await.unwrap();
    let stream = send(&replica, CHAT, &chat(true)).await.unwrap();
    drop(replica);
    assert!(stream.text().await.is_err());
}

#[tokio::test]
async fn a_restart_forgets_cache_and_totals() {
    let replica = Replica::start(quick()).await.unwrap();
    cached_tokens(&replica).await;
    assert_eq!(cached_tokens(&replica).await, 96);
    text(&replica, "/sim/stop", &json!({"restart_after_ms": 10})).await;
    until(&replica, |stats| stats == Stats::default()).await;
    assert_eq!(cached_tokens(&replica).await, 0);
}

#[tokio::test]
async fn a_fleet_numbers_its_replicas_and_names_what_stops_it() {
    let fleet = Fleet::start(2, quick()).await.unwrap();
    assert_eq!(fleet[1].name(), "replica-1");
    let taken = Replica::start(ReplicaConfig {
        addr: fleet[0].addr(),
        ..quick()
    })
    .await;
    assert_eq!(taken.unwrap_err().kind(), ErrorKind::AddrInUse);
    let backwards = Replica::start(ReplicaConfig {
        time_scale: -1.0,
        ..quick()
    })
    .await;
    assert!(
        backwards
            .unwrap_err()
            .to_string()
            .contains("time_scale is -1")
    );
}
