//! Secrets that are empty, or hold more than a secret.

use serde_json::{Value, json};

use crate::harness::{ANY_PORT, FakeFleet, Port, Process, Proxy, Scratch, eventually};

async fn assert_rejected(mut document: Value, content: &str, phrases: &[&str]) {
    let (scratch, replica) = (Scratch::new(), Port::reserve());
    if document["replicas"].is_null() {
        document["replicas"] = json!([replica.url()]);
    }
    scratch.write("key", content);
    scratch.write("document", document.to_string());
    let mut up = scratch.warmpath(&["up", "--config", "document"]);
    up.args(["--listen", ANY_PORT, "--admin", ANY_PORT]);
    let outcome = Process::spawn(up.env("KEY", content)).exit().await;
    outcome.assert_stops_with(phrases);
    assert!(!outcome.stderr.contains("hunter"));
}

#[tokio::test]
async fn every_empty_secret_is_an_error() {
    let (port, file) = (Port::reserve(), json!({"file": "key"}));
    let url = port.url();
    let documents = json!({
        "api_key": {"api_key": file},
        "the api_key": {"replicas": [{"url": url, "api_key": file}]},
        "token": {"discovery": {"controller": {"url": url, "token": file}}},
        "prometheus.token": {"prometheus": {"token": file}},
        "prometheus.password": {"prometheus": {"username": "u", "password": file}},
        "redis.password": {"redis": {"password": file}},
        "tracing.headers.x-key": {"tracing": {"endpoint": url, "headers": {"x-key": file}}},
        "peers.key": {"peers": {"address": port.address, "key": file}},
    });
    for (key, document) in documents.as_object().unwrap() {
        assert_rejected(document.clone(), "", &[&format!("{key} file key is empty")]).await;
    }
    for content in ["", " \n", "\u{feff}\r\n"] {
        for secret in [&file, &json!({"env": "KEY"})] {
            assert_rejected(json!({"api_key": secret}), content, &["is empty"]).await;
        }
    }
}

#[tokio::test]
async fn a_secret_of_the_wrong_shape_is_named_but_not_shown() {
    let (port, file) = (Port::reserve(), json!({"file": "key"}));
    let redis = json!({"redis": {"password": file}});
    assert_rejected(redis.clone(), "# Redis\nhunter", &["not a single line"]).await;
    assert_rejected(redis, &"hunter".repeat(12_000), &["over 64 KiB"]).await;
    let peers = json!({"peers": {"address": port.address, "key": file}});
    assert_rejected(peers, "hunter", &["peers.key is shorter than 16"]).await;
}

#[tokio::test]
async fn a_key_file_that_is_emptied_is_reported_and_never_sent() {
    const PROBLEM: &str = "warmpath_problems{part=\"secrets\"}";
    let (engines, scratch) = (FakeFleet::start(1), Scratch::new());
    let file = scratch.write("key", "first");
    let up = Proxy::start(json!({"replicas": engines.urls(), "api_key": {"file": file}})).await;
    for (content, sent) in [("\n", None), ("second", Some("Bearer second"))] {
        scratch.write("key", content);
        eventually("the next poll", async || {
            let last = engines[0].polls().pop().unwrap().headers;
            last.get("authorization").map(|it| it.to_str().unwrap()) == sent
        })
        .await;
        let problems = sent.is_none().into();
        up.admin.metric_becomes(PROBLEM, problems).await;
    }
}
