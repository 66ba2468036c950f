//! What the shim learns from the engines, and what it does without.

mod hangs;
mod helpers;
mod names;
mod pauses;
mod reads;

use serde_json::json;
use warmpath_fleet::engine::EngineConfig;
use warmpath_fleet::{Fleet, MetricNames, ReplicaConfig};

use crate::harness::{
    CHAT, Client, FakeFleet, Proxy, Scratch, eventually, eventually_always, quick, quick_fleet,
    text,
};

#[tokio::test]
async fn a_replica_without_metrics_or_models_serves_any_model() {
    let mut engines = FakeFleet::start(1);
    engines[0].set_status("/v1/models", 404);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    for model in ["one", "another"] {
        let body = json!({"model": model, "messages": [{"role": "user", "content": "hello"}]});
        let request = up.client.labelled_json(CHAT, body.to_string());
        engines.relay(request).await;
    }
    assert_eq!(up.admin.column("cache_tokens").await, [500_000]);
}

#[tokio::test]
async fn capacity_is_read_under_either_engines_names_unless_configured() {
    let reporting = |(metrics, cache_tokens)| ReplicaConfig {
        metrics,
        engine: EngineConfig {
            cache_tokens,
            ..EngineConfig::default()
        },
        ..quick()
    };
    let reports = [
        (MetricNames::Vllm, 160_000),
        (MetricNames::Sglang, 320_000),
        (MetricNames::None, 160_000),
        (MetricNames::Vllm, 160_000),
    ];
    let fleet = Fleet::start_each(reports.map(reporting)).await.unwrap();
    let mut replicas = json!(fleet.urls());
    replicas[3] = json!({"url": fleet[3].url(), "cache_tokens": 1234});
    let up = Proxy::start(json!({"replicas": replicas})).await;
    let expected = [160_000, 320_000, 500_000, 1234];
    up.admin.column_becomes("cache_tokens", expected).await;
}

#[tokio::test]
async fn a_restarted_engines_cache_is_forgotten() {
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let mut seeds = 0..;
    eventually("a prompt on each replica", async || {
        up.client.ask(&text(seeds.next().unwrap(), 500)).await;
        fleet.iter().all(|replica| replica.stats().completed > 0)
    })
    .await;
    let holds_prompts = async || -> Vec<bool> {
        let indexed = up.admin.column("indexed_tokens").await;
        indexed.iter().map(|tokens| *tokens != 0).collect()
    };
    eventually("both prompts", async || holds_prompts().await == [true; 2]).await;

    fleet[0].restart().await.unwrap();
    eventually("one prompt", async || {
        holds_prompts().await == [false, true]
    })
    .await;
    up.admin
        .metric_becomes("warmpath_replica_restarts_total", 1)
        .await;
}

#[tokio::test]
async fn load_that_bypassed_the_proxy_is_seen_and_avoided() {
    let reporting = |metrics| ReplicaConfig {
        metrics,
        ..ReplicaConfig::default()
    };
    let names = [MetricNames::Vllm, MetricNames::Sglang, MetricNames::Vllm];
    let fleet = Fleet::start_each(names.map(reporting)).await.unwrap();
    let up = Proxy::start(json!({"replicas": fleet.urls(), "policy": "least-request"})).await;
    let mut foreign = Vec::new();
    for replica in [0, 0, 0, 0, 1, 1, 1] {
        foreign.push(Client::new(fleet[replica].addr()).hold("hello").await);
    }
    up.admin
        .column_becomes("load/foreign_requests", [4, 3, 0])
        .await;
    assert_eq!(up.admin.column("load/requests").await, [0, 0, 0]);

    eventually_always("the idle replica", async || {
        up.client.ask("hello").await == 2
    })
    .await;

    drop(foreign);
    up.admin.idle().await;
}

#[tokio::test]
async fn bytes_per_token_is_learned_from_the_engines_counts() {
    let fleet = quick_fleet(1).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    for seed in 0..30 {
        up.client.ask(&text(seed, 400)).await;
    }
    up.admin
        .state_shows("six bytes a token", |state| {
            let learned = state["pools"][0]["bytes_per_token"]["sim"].as_f64();
            learned.is_some_and(|ratio| (5.3..6.7).contains(&ratio))
        })
        .await;
}

#[tokio::test]
async fn an_api_key_serves_the_shims_calls_only_and_is_never_shown() {
    let mut engines = FakeFleet::start(2);
    let scratch = Scratch::new();
    let file = scratch.write("key", "hunter-file\n");
    let document = json!({
        "api_key": {"env": "ENGINE_KEY"},
        "replicas": [engines.urls()[0], {"url": engines.urls()[1], "api_key": {"file": file}}],
    });
    let up = Proxy::start_with(document, 2, &[("ENGINE_KEY", "hunter-env")]).await;
    for (replica, key) in ["Bearer hunter-env", "Bearer hunter-file"]
        .iter()
        .enumerate()
    {
        eventually("a poll", async || !engines[replica].polls().is_empty()).await;
        assert!(
            engines[replica]
                .polls()
                .iter()
                .all(|poll| poll.headers["authorization"] == key)
        );
    }
    scratch.write("key", "hunter-rotated");
    eventually("the rotated key", async || {
        engines[1].polls().last().unwrap().headers["authorization"] == "Bearer hunter-rotated"
    })
    .await;

    let request = || up.client.labelled_json(CHAT, "{}");
    let (_, anonymous) = engines.relay(request()).await;
    assert!(!format!("{anonymous:?}").contains("hunter"));
    let (_, signed) = engines.relay(request().bearer_auth("mine")).await;
    assert_eq!(signed.headers()["authorization"], "Bearer mine");

    for page in ["/state", "/metrics"] {
        assert!(!up.admin.client.get(page).await.text().contains("hunter"));
    }
    assert!(!up.process.log().contains("hunter"));
}
