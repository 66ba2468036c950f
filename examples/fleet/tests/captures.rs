//! The fleet agrees with recordings of a real vLLM.

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use serde_json::{Value, json};
use warmpath_fleet::{
    Replica, ReplicaConfig,
    engine::{Engine, EngineConfig, EventKind, Prompt},
};

fn fixture(name: &str) -> String {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/vllm-0.32.0");
    std::fs::read_to_string(format!("{directory}/{name}")).unwrap()
}

fn recorded_engine() -> EngineConfig {
    EngineConfig {
        block_size: NonZeroU32::new(32).unwrap(),
        cache_tokens: 2560,
        max_model_len: 2048,
        ..EngineConfig::default()
    }
}

async fn recorded_replica() -> Replica {
    let config = ReplicaConfig {
        model: "smollm2".into(),
        time_scale: 100.0,
        engine: recorded_engine(),
        ..ReplicaConfig::default()
    };
    Replica::start(config).await.unwrap()
}

/// Repeats a recorded request, checks status and headers, and returns our body and vLLM's.
async fn repeat(name: &str) -> (String, String) {
    let replica = recorded_replica().await;
    let recording: Value = serde_json::from_str(&fixture(&format!("{name}.json"))).unwrap();
    let recorded = &recording["request"];
    let method = recorded["method"].as_str().unwrap().parse().unwrap();
    let url = replica.url() + recorded["path"].as_str().unwrap();
    let mut request = reqwest::Client::new().request(method, url);
    for (name, value) in recorded["headers"].as_object().unwrap() {
        request = request.header(name, value.as_str().unwrap());
    }
    request = match &recorded["body"] {
        Value::Null => request,
        Value::String(raw) => request.body(raw.clone()),
        body => request.json(body),
    };
    let response = request.send().await.unwrap();
    assert_eq!(response.status().as_u16(), recording["status"], "{name}");
    for header in ["content-type", "transfer-encoding", "endpoint-load-metrics"] {
        if let Some(expected) = recording["headers"][header].as_str() {
            assert_eq!(response.headers()[header], expected, "{name}");
        }
    }
    (
        response.text().await.unwrap(),
        recording["body"].as_str().unwrap().to_owned(),
    )
}

/// The keys and types of a document, without its values.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, v)| (key.clone(), shape(v)))
            .collect(),
        Value::Array(items) => items.iter().take(1).map(shape).collect(),
        Value::String(_) => json!("string"),
        Value::Number(_) => json!("number"),
        other => other.clone(),
    }
}

fn shape_of(text: &str) -> Value {
    serde_json::from_str(text).map_or_else(|_| json!(text), |value| shape(&value))
}

#[tokio::test]
async fn replies_have_the_recorded_keys_and_types() {
    for name in [
        "chat",
        "completion",
        "models",
        "tokenize-chat",
        "health",
        "error-bad-json",
    ] {
        let (ours, theirs) = repeat(name).await;
        assert_eq!(shape_of(&ours), shape_of(&theirs), "{name}");
    }
}

#[tokio::test]
async fn a_stream_has_the_recorded_events() {
    let events = |body: &str| -> Vec<Value> {
        body.split("\n\n")
            .map(|event| shape_of(event.trim_start_matches("data: ")))
            .collect()
    };
    let (ours, theirs) = repeat("chat-stream").await;
    assert_eq!(events(&ours), events(&theirs));
}

#[tokio::test]
async fn refusals_have_the_recorded_words() {
    for name in ["error-max-tokens", "error-too-long", "error-unknown-model"] {
        let (ours, theirs) = repeat(name).await;
        let parse = |body| serde_json::from_str::<Value>(body).unwrap();
        assert_eq!(parse(&ours), parse(&theirs));
    }
}

#[tokio::test]
async fn metrics_have_the_recorded_names_types_and_labels() {
    let replica = recorded_replica().await;
    let ours = reqwest::get(replica.url() + "/metrics")
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let theirs = fixture("metrics.txt");
    let types = |page: &str| -> BTreeSet<String> {
        page.lines()
            .filter(|line| line.starts_with("# TYPE"))
            .map(str::to_owned)
            .collect()
    };
    assert_eq!(types(&ours), types(&theirs));

    for line in ours.lines().filter(|line| !line.starts_with('#')) {
        let (series, _) = line.rsplit_once(' ').unwrap();
        match series.strip_prefix("vllm:cache_config_info{") {
            Some(labels) => {
                let mut labels = labels.trim_end_matches('}').split(',');
                assert!(labels.all(|label| theirs.contains(label)), "{series}");
            }
            None => assert!(theirs.contains(&format!("\n{series} ")), "{series}"),
        }
    }
}

#[test]
fn the_cache_hits_and_forgets_as_recorded() {
    let config = recorded_engine();
    let mut engine = Engine::new(config).unwrap();
    for line in fixture("cache-sequence.jsonl").lines() {
        let step: Value = serde_json::from_str(line).unwrap();
        if step["reset"] == true {
            assert!(engine.reset_prefix_cache());
            continue;
        }
        let ids: Vec<u32> = serde_json::from_value(step["token_ids"].clone()).unwrap();
        let prompt = Prompt::from_tokens(&ids, (step["salted"] == true).into(), config.block_size);
        let count = |key: &str| step[key].as_u64().unwrap() as u32;
        engine
            .submit(Duration::ZERO, 0, prompt, count("output_tokens"))
            .unwrap();
        while let Some(deadline) = engine.next_deadline() {
            engine.advance(deadline);
        }
        let events: Vec<_> = std::iter::from_fn(|| engine.poll_event()).collect();
        let expected = EventKind::FirstToken {
            cached_tokens: count("cached_tokens"),
        };
        assert_eq!(events[0].kind, expected, "{}", step["step"]);
    }
}
