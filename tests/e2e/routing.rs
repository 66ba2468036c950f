//! Where requests go: by prefix, by load and by model.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use warmpath_fleet::{Fleet, ReplicaConfig};

use crate::harness::{CHAT, FakeFleet, Proxy, chat, quick, quick_fleet, served_by, text};

const APIS: [&str; 6] = [
    CHAT,
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/messages",
    "/generate",
];

/// A conversation of so many turns, in the shape that `api` takes.
fn conversation(api: &str, seed: usize, turns: usize) -> Value {
    let turns = (0..turns).map(|turn| text(100 * seed + turn, if turn == 0 { 600 } else { 40 }));
    let joined: String = turns.clone().collect();
    let messages: Vec<Value> = turns
        .map(|turn| json!({"role": "user", "content": turn}))
        .collect();
    match api {
        "/v1/completions" => json!({"model": "sim", "prompt": joined, "max_tokens": 2}),
        "/v1/responses" => json!({"model": "sim", "input": messages, "max_output_tokens": 2}),
        "/v1/embeddings" => json!({"model": "sim", "input": joined}),
        "/generate" => json!({"text": joined, "sampling_params": {"max_new_tokens": 2}}),
        _ => json!({"model": "sim", "messages": messages, "max_tokens": 2}),
    }
}

#[tokio::test]
async fn a_conversation_stays_on_its_replica_in_every_api() {
    let fleet = quick_fleet(4).await;
    let document = json!({"replicas": fleet.urls()});
    let up = Proxy::with_workers(document, 3).await;
    let mut homes = BTreeSet::new();
    for (seed, api) in APIS.into_iter().chain(APIS).enumerate() {
        let home = up.client.post(api, &conversation(api, seed, 1)).await;
        let home = home.replica();
        homes.insert(home);
        for turns in 2..=4 {
            let mut body = conversation(api, seed, turns);
            if turns == 3 && api != "/v1/embeddings" {
                body["stream"] = true.into();
            }
            let cached = fleet[home].stats().cached_tokens;
            assert_eq!(up.client.post(api, &body).await.replica(), home, "{api}");
            assert!(fleet[home].stats().cached_tokens >= cached + 500, "{api}");
        }
    }
    assert!(homes.len() > 1, "new conversations are spread");

    up.client.post(CHAT, &conversation(CHAT, 99, 1)).await;
    let second = up.client.post(CHAT, &conversation(CHAT, 99, 2)).await;
    let usage = &second.json()["usage"];
    assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(500));
    up.admin.idle().await;
}

#[tokio::test]
async fn a_path_prefix_and_a_query_change_nothing() {
    let mut engines = FakeFleet::start(4);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    for (seed, api) in APIS.into_iter().enumerate() {
        let mut replicas = BTreeSet::new();
        for turns in 1..=4 {
            let target = format!("/team/{turns}{api}?api-version=1&next=%2Fsleep");
            let body = conversation(api, seed, turns).to_string();
            let (replica, arrived) = engines.relay(up.client.labelled_json(&target, body)).await;
            assert_eq!(arrived.uri(), &*target);
            replicas.insert(replica);
        }
        assert_eq!(replicas.len(), 1, "{api}");
    }
}

#[tokio::test]
async fn eta_spreads_cold_streams_and_lets_a_popular_prefix_grow() {
    let mut engines = FakeFleet::start(4);
    let up = Proxy::start(json!({"replicas": engines.urls(), "late_binding": false})).await;
    let popular = text(1000, 2000);
    for (shared, requests, least) in [("", 16, 4), (&*popular, 80, 5)] {
        let mut counts = [0; 4];
        let mut held = Vec::new();
        for seed in 0..requests {
            let reply = up
                .client
                .begin(&chat(&(shared.to_owned() + &text(seed, 200))));
            let call = engines.next_call().await;
            counts[call.replica] += 1;
            held.push((reply, call));
        }
        assert!(counts.iter().all(|count| *count >= least), "{counts:?}");
        for (reply, call) in held {
            call.answer(http::StatusCode::BAD_REQUEST);
            reply.await.unwrap();
        }
        up.admin.idle().await;
    }
}

#[tokio::test]
async fn kv_cost_follows_a_prefix_and_avoids_load() {
    let mut engines = FakeFleet::start(2);
    let up = Proxy::start(json!({"replicas": engines.urls(), "policy": "kv-cost"})).await;
    let request = |seed, tokens| up.client.named_with("", &chat(&text(seed, tokens)));
    let home = engines.relay(request(0, 1000)).await.0;
    for turn in 1..6 {
        up.admin.idle().await;
        assert_eq!(engines.relay(request(0, 1000 + 50 * turn)).await.0, home);
    }
    let busy = engines.run(request(1, 5000)).await;
    for seed in 2..8 {
        assert_ne!(engines.relay(request(seed, 100)).await.0, busy.call.replica);
    }
}

#[tokio::test]
async fn round_robin_takes_exact_turns_across_workers() {
    let fleet = quick_fleet(3).await;
    let flags = ["--policy", "round-robin", "--workers", "4"];
    let up = Proxy::up_with(json!({"replicas": fleet.urls()}), |up| up.args(flags)).await;
    for turn in 0..60 {
        assert_eq!(up.client.ask(&text(0, 300)).await, turn % 3);
    }
}

#[tokio::test]
async fn least_request_counts_every_workers_requests() {
    // These engines report no load, which would count as foreign while a worker's report is late.
    let mut engines = FakeFleet::start(3);
    let document = json!({"replicas": engines.urls(), "policy": "least-request"});
    let up = Proxy::with_workers(document, 4).await;
    let mut held = Vec::new();
    for _ in 0..12 {
        held.push(engines.run(up.client.named("held")).await);
    }
    up.admin.column_becomes("load/requests", [4, 4, 4]).await;

    while let Some(place) = held.iter().position(|running| running.call.replica == 1) {
        held.remove(place).finish().await;
    }
    up.admin.column_becomes("load/requests", [4, 0, 4]).await;
    for _ in 0..3 {
        let running = engines.run(up.client.named("held")).await;
        assert_eq!(running.call.replica, 1);
        held.push(running);
    }
}

#[tokio::test]
async fn power_of_two_never_picks_the_busiest_replica() {
    let mut engines = FakeFleet::start(3);
    let up = Proxy::start(json!({"replicas": engines.urls(), "policy": "power-of-two"})).await;
    let mut counts = [0; 3];
    let mut held = Vec::new();
    for _ in 0..45 {
        let reply = up.client.begin(&chat("hello"));
        let call = engines.next_call().await;
        let as_busy = counts
            .iter()
            .filter(|count| **count >= counts[call.replica]);
        assert!(as_busy.count() > 1, "{} of {counts:?}", call.replica);
        counts[call.replica] += 1;
        held.push((reply, call));
    }
}

#[tokio::test]
async fn a_request_goes_only_to_replicas_of_its_model() {
    let serving = |model: &str| ReplicaConfig {
        model: model.into(),
        ..quick()
    };
    let fleet = Fleet::start_each(["big", "big", "small"].map(serving)).await;
    let fleet = fleet.unwrap();
    let document = json!({"replicas": fleet.urls(), "models": ["planned"], "queue_timeout": "1s"});
    let up = Proxy::start(document).await;
    let ask = async |path, model: &str, seed| {
        let mut body = chat(&text(seed, 50));
        body["model"] = model.into();
        up.client.post(path, &body).await
    };
    for path in [CHAT, "/tokenize"] {
        for seed in 0..6 {
            assert!(ask(path, "big", seed).await.replica() < 2);
            assert_eq!(ask(path, "small", seed).await.replica(), 2);
        }
    }
    for seed in 0..6 {
        assert_eq!(
            served_by(&ask("/v1/rerank", "small", seed).await.headers),
            2
        );
    }

    let odd_name = "no \"such\" \\ model\n";
    for path in [CHAT, "/v1/rerank"] {
        let unknown = ask(path, odd_name, 0).await;
        unknown.assert_openai_error(404, "model_not_found");
        assert!(
            unknown.json()["error"]["message"]
                .as_str()
                .unwrap()
                .contains(odd_name)
        );
    }
    let unknown = ask("/v1/messages", "other", 0).await;
    unknown.assert_anthropic_error(404, "not_found_error");

    let declared = ask(CHAT, "planned", 0).await;
    declared.assert_openai_error(503, "no_replica");

    fleet[2].stop().await;
    up.admin
        .column_becomes("reachable", [true, true, false])
        .await;
    let once_served = ask(CHAT, "small", 0).await;
    once_served.assert_openai_error(503, "no_replica");
    assert_eq!(once_served.headers["retry-after"], "1");
    let once_served = ask("/v1/messages", "small", 0).await;
    once_served.assert_anthropic_error(503, "api_error");
    assert!(ask(CHAT, "big", 0).await.replica() < 2);
}
