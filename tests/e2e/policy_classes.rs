//! A policy file: its classes, their limits and their weights.

use reqwest::RequestBuilder;
use serde_json::{Value, json};
use warmpath_core::config::parse_document;

use crate::harness::{Client, FakeFleet, Proxy, Reply, Scratch, token_prompt};

const POLICY: &str = "
default_policy_family: chat
uncached_isl_buckets:
  - {min_tokens: 0, bucket: warm}
  - {min_tokens: 2000, bucket: cold}
policy_classes:
  - name: chat-warm
    policy_family: chat
    cache_bucket: warm
    queue_policy: wspt
    quantum: 3000
    prefill_busy_threshold: 0
    uncached_token_queue_limit_per_worker: 100
  - name: chat-cold
    policy_family: chat
    cache_bucket: cold
    quantum: 1000
    prefill_busy_threshold_frac: 1.5
  - {name: A, quantum: 300, prefill_busy_threshold: 0}
  - {name: B, quantum: 100, prefill_busy_threshold: 0}
  - {name: hasty, quantum: 1, prefill_busy_threshold: 0, deadline: 50ms}
worker_selection: {}
";

fn in_class(client: &Client, class: &str, seeds: &[usize]) -> RequestBuilder {
    let request = client.named_with(class, &token_prompt(seeds));
    request.header("x-dynamo-meta-policy-class", class)
}

/// Every request names `class`, and must be taken as one of `chat-warm`.
async fn assert_the_uncached_limit_holds(up: &Proxy, engines: &mut FakeFleet, class: &str) {
    let half_cached = |seed| in_class(&up.client, class, &[0, seed]);
    let running = engines.run(half_cached(1)).await;
    let mut line = up.admin.enqueue([2, 3].map(half_cached)).await;
    let refused = Reply::to(half_cached(4)).await;
    refused.assert_openai_error(429, "uncached_token_limit");
    let details = json!({
        "policy_class": "chat-warm", "limit_kind": "uncached_tokens", "current": 100, "limit": 100
    });
    assert_eq!(refused.json()["details"], details);

    let labels = r#"{pool="default",profile="",policy_class="chat-warm""#;
    for (name, value) in [
        ("requests", 2),
        ("isl_tokens", 200),
        ("cached_tokens", 100),
        ("uncached_tokens", 100),
    ] {
        let series = format!("warmpath_queue_pending_{name}{labels}");
        up.admin.metric_becomes(&series, value).await;
    }
    line.pop();
    up.admin.waiting_becomes(1).await;
    line.extend(up.admin.enqueue([half_cached(5)]).await);
    running.finish().await;
    engines.answer_all(line).await;
    up.admin.idle().await;

    let refusals = r#"warmpath_refusals_total{reason="uncached_token_limit"}"#;
    up.admin.metric_becomes(refusals, 1).await;
    let rejections = format!("warmpath_queue_rejections_total{labels}");
    up.admin.metric_becomes(&rejections, 1).await;
    let waits = format!("warmpath_queue_wait_seconds_count{labels}");
    assert!(up.admin.metric(&waits).await >= 2);
    let threshold =
        format!("warmpath_queue_busy_threshold_tokens{labels}").replace("warm\"", "cold\"");
    up.admin.metric_becomes(&threshold, 12_288).await;
    let metrics = up.admin.client.get("/metrics").await.text();
    nom_openmetrics::parser::openmetrics(&metrics).unwrap();
}

#[tokio::test]
async fn a_policy_file_sets_limits_deadlines_and_weights() {
    let mut engines = FakeFleet::start(1);
    let scratch = Scratch::new();
    let file = scratch.write("policy.yaml", POLICY);
    let flags = ["--policy-config", &file, "--trust-hints", "--workers", "2"];
    let mut up = Proxy::up_with(json!({"replicas": engines.urls()}), |up| up.args(flags)).await;
    up.process.logs("worker_selection").await;
    assert_the_uncached_limit_holds(&up, &mut engines, "no-such-class").await;

    let Proxy { client, admin, .. } = &up;
    let running = engines.run(in_class(client, "A", &[10])).await;
    let hasty = Reply::to(in_class(client, "hasty", &[11])).await;
    hasty.assert_openai_error(429, "queue_timeout");
    admin.waiting_becomes(0).await;

    let request = |seed| in_class(client, if seed < 24 { "B" } else { "A" }, &[seed; 2]);
    let line = admin.enqueue((20..36).map(request)).await;
    running.finish().await;
    let order = engines.answer_all(line).await;
    for turn in order.chunks(4) {
        assert_eq!(turn.concat().matches('A').count(), 3, "{order:?}");
    }
    admin.idle().await;
}

#[tokio::test]
async fn a_policy_may_be_inline_and_an_untrusted_hint_picks_no_class() {
    let policy: Value = parse_document(POLICY.as_bytes()).unwrap();
    for mut document in [json!({"policy_config": policy}), policy] {
        let mut engines = FakeFleet::start(1);
        document["replicas"] = engines.urls().into();
        let up = Proxy::start(document).await;
        assert_the_uncached_limit_holds(&up, &mut engines, "A").await;
    }
}
