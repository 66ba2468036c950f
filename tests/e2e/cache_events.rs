//! Engines that publish their caches, and those that have several ranks.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use warmpath_fleet::engine::EngineConfig;
use warmpath_fleet::{Fleet, ReplicaConfig};
use zeromq::{PubSocket, Socket, SocketSend, ZmqMessage};

use crate::harness::{
    CHAT, Client, Deployment, FakeFleet, Proxy, chat, eventually, quick, text, token_prompt,
};

const PREDICTED: &str = "warmpath_predicted_cached_tokens_total";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

async fn publishing(replicas: usize) -> Fleet {
    let engine = EngineConfig {
        cache_tokens: 16_000,
        max_model_len: 8000,
        ..EngineConfig::default()
    };
    Fleet::start(
        replicas,
        ReplicaConfig {
            kv_events: true,
            engine,
            ..quick()
        },
    )
    .await
    .unwrap()
}

/// Sends a request, and returns its replica and the tokens that were predicted to be cached.
async fn predict(up: &Proxy, route: &str, body: &Value) -> (usize, u64) {
    let before = (
        up.admin.metric(PREDICTED).await,
        up.admin.metric("warmpath_requests_total").await,
    );
    let replica = up.client.post(route, body).await.replica();
    up.admin
        .metric_becomes("warmpath_requests_total", before.1 + 1)
        .await;
    (replica, up.admin.metric(PREDICTED).await - before.0)
}

/// Sends a request that must be predicted to find about `cached` tokens, and returns its replica.
async fn is_predicted(up: &Proxy, body: &Value, cached: u64) -> usize {
    let route = if body["prompt"].is_null() {
        CHAT
    } else {
        "/v1/completions"
    };
    let (replica, predicted) = predict(up, route, body).await;
    assert!(
        predicted.abs_diff(cached) <= 64,
        "{predicted} were predicted, not {cached}"
    );
    replica
}

/// Waits until the shim has read every block that the engines have computed, and told a filter.
async fn settled(up: &Proxy, fleet: &Fleet) {
    let computed: u64 = fleet
        .iter()
        .map(|replica| replica.stats())
        .map(|stats| stats.prompt_tokens - stats.cached_tokens)
        .sum();
    let requests: u64 = fleet.iter().map(|replica| replica.stats().completed).sum();
    eventually("the events", async || {
        up.admin
            .metric("warmpath_kv_events_stored_blocks_total")
            .await
            + requests
            >= computed / 16
    })
    .await;
    up.admin
        .state_shows("a ratio", |state| {
            state["pools"][0]["bytes_per_token"]["sim"].is_number()
        })
        .await;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
}

#[tokio::test]
async fn traffic_past_the_proxy_is_found_and_evicts() {
    let fleet = publishing(3).await;
    let direct = Client::new(fleet[2].addr());
    // The shim is not running yet, so it must fetch this request's events from the replay socket.
    direct.ask(&text(1, 2000)).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    up.admin
        .metric_becomes("warmpath_kv_events_replayed_total", 1)
        .await;
    let ids = json!({"model": "sim", "prompt": Vec::from_iter(0..1280), "max_tokens": 1});
    direct.post("/v1/completions", &ids).await;
    settled(&up, &fleet).await;
    assert_eq!(is_predicted(&up, &chat(&text(1, 2100)), 2000).await, 2);
    assert_eq!(is_predicted(&up, &ids, 1280).await, 2);

    // Beside these prompts, the cache has room for 700 tokens of the first one.
    direct.ask(&text(1, 2200)).await;
    for seed in 10..13 {
        direct.ask(&text(seed, 5090)).await;
    }
    settled(&up, &fleet).await;
    assert_eq!(is_predicted(&up, &chat(&text(1, 2300)), 700).await, 2);

    fleet[2].restart().await.unwrap();
    up.admin
        .metric_becomes("warmpath_replica_restarts_total", 1)
        .await;
    eventually("the new engine's events", async || {
        direct.ask(&text(fastrand::usize(100..), 20)).await;
        up.admin.state().await["pools"][0]["replicas"][2]["events"]["is_exact"] == true
    })
    .await;
    settled(&up, &fleet).await;
    is_predicted(&up, &chat(&text(12, 5090)), 0).await;
}

/// An agent's request to `route`, after so many `results` of 500 tokens each.
fn agent(route: &str, tool: &str, results: usize) -> Value {
    let task = format!("Mend {route}.");
    let mut turns = vec![json!({"role": "user", "content": task})];
    for call in 0..results {
        let (id, result) = (format!("call_{call}"), text(route.len() * 100 + call, 500));
        turns.extend(match route {
            CHAT => [
                json!({"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [
                    {"id": id, "type": "function", "function": {"name": tool, "arguments": "{}"}},
                ]}),
                json!({"role": "tool", "tool_call_id": id, "content": result}),
            ],
            MESSAGES => [
                json!({"role": "assistant", "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": id, "name": tool, "input": {}},
                ]}),
                json!({"role": "user", "content": [
                    {"type": "tool_result", "tool_use_id": id, "content": result},
                ]}),
            ],
            _ => [
                json!({"type": "function_call", "call_id": id, "name": tool, "arguments": "{}"}),
                json!({"type": "function_call_output", "call_id": id, "output": result}),
            ],
        });
    }
    let field = if route == RESPONSES {
        "input"
    } else {
        "messages"
    };
    json!({"model": "sim", "max_tokens": 1, "tools": [{"name": tool}], field: turns})
}

#[tokio::test]
async fn agents_past_the_proxy_are_found_on_each_api() {
    let (fleet, routes) = (publishing(3).await, [CHAT, MESSAGES, RESPONSES]);
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    for (replica, route) in fleet.iter().zip(routes) {
        Client::new(replica.addr())
            .post(route, &agent(route, "read", 4))
            .await;
    }
    settled(&up, &fleet).await;
    for (replica, route) in routes.into_iter().enumerate() {
        let (found, cached) = predict(&up, route, &agent(route, "read", 5)).await;
        assert_eq!(found, replica, "{route}");
        assert!((1800..2200).contains(&cached), "{cached} on {route}");
    }
    // The texts are the same, but the engines have them only after other tools.
    settled(&up, &fleet).await;
    assert_eq!(predict(&up, CHAT, &agent(CHAT, "write", 6)).await.1, 0);
}

#[tokio::test]
async fn bad_events_and_gaps_are_counted() {
    let (engines, mut publisher) = (FakeFleet::start(1), PubSocket::new());
    let endpoint = publisher
        .bind("tcp://127.0.0.1:0")
        .await
        .unwrap()
        .to_string();
    let port: u16 = endpoint.rsplit(':').next().unwrap().parse().unwrap();
    let up = Proxy::start(json!({"replicas": engines.urls(), "kv_events": {"port": port}})).await;
    let mut publish = async |sequence: u64, payload: Vec<u8>| {
        let frames = vec![
            Vec::new().into(),
            sequence.to_be_bytes().to_vec().into(),
            bytes::Bytes::from(payload),
        ];
        publisher
            .send(ZmqMessage::try_from(frames).unwrap())
            .await
            .unwrap();
    };
    let cleared = rmp_serde::to_vec(&json!([1.0, [{"type": "AllBlocksCleared"}]])).unwrap();
    eventually("the subscription", async || {
        publish(0, cleared.clone()).await;
        up.admin.metric("warmpath_kv_events_exact").await == 1
    })
    .await;
    publish(1, b"nonsense".into()).await;
    publish(
        5,
        rmp_serde::to_vec(&json!([2.0, [{"type": "BlockMoved"}]])).unwrap(),
    )
    .await;
    for (name, value) in [("skipped_total", 2), ("resets_total", 1), ("exact", 0)] {
        up.admin
            .metric_becomes(&format!("warmpath_kv_events_{name}"), value)
            .await;
    }
}

#[tokio::test]
async fn each_rank_is_a_replica_also_after_a_restart_of_the_shim() {
    let mut engines = FakeFleet::start(1);
    engines[0].set_page(
        "/metrics",
        "vllm:num_requests_running{engine=\"0\"} 0\nvllm:num_requests_running{engine=\"1\"} 0\n",
    );
    let deployment = Deployment::new().await;
    let (_envoy, mut shim) = deployment
        .start(json!({"replicas": engines.urls(), "max_ongoing_requests": 1}))
        .await;
    let ask = |seed| {
        deployment
            .client
            .named_with("r", &token_prompt(&[seed; 20]))
            .header("x-data-parallel-rank", "7")
    };
    let running = [engines.run(ask(1)).await, engines.run(ask(2)).await];
    let ranks = Vec::from_iter(running.iter().map(|running| {
        running
            .call
            .header("x-data-parallel-rank")
            .unwrap()
            .to_owned()
    }));
    assert_eq!(
        BTreeSet::from_iter(ranks.iter().map(String::as_str)),
        ["0", "1"].into()
    );
    shim.admin.column_becomes("load/requests", [1, 1]).await;
    for running in running {
        running.finish().await;
    }
    shim.admin.idle().await;

    drop(shim);
    shim = deployment.shim().await;
    shim.admin.column_becomes("rank", [0, 1]).await;
    for seed in [2, 2, 1] {
        let (_, arrived) = engines.relay(ask(seed)).await;
        assert_eq!(arrived.headers()["x-data-parallel-rank"], ranks[seed - 1]);
        shim.admin.idle().await;
    }
}
