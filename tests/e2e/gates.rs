//! The gates that need no other program.

mod quotas;

use serde_json::{Value, json};

use crate::harness::{
    CHAT, Client, Deployment, FakeFleet, Pending, Proxy, Reply, Scratch, chat, endless_chat,
    eventually, gate, quick_fleet, slow_fleet, token_prompt,
};

fn waiting(inner: Value) -> Value {
    gate("wait-on-refuse", json!({"gate": inner}))
}

#[tokio::test]
async fn a_local_limit_refuses_by_name_and_changes_live() {
    let mut engines = FakeFleet::start(1);
    let limit = |mode| {
        gate(
            "local-max-concurrency",
            json!({"limit": "1", "gating_mode": mode}),
        )
    };
    let mut up = Proxy::start(json!({"replicas": engines.urls(), "gate": limit("")})).await;
    up.process
        .logs("closes at 1 requests in flight; in an outage: unchanged")
        .await;
    let running = engines.run(up.client.named("first")).await;
    for _ in 0..4 {
        let refused = Reply::to(up.client.named("over")).await;
        refused.assert_openai_error(429, "gate_closed");
        assert_eq!(refused.headers["x-warmpath-gate"], "local-max-concurrency");
        assert_eq!(refused.headers["retry-after"], "1");
    }
    let series = r#"warmpath_gate_decisions_total{pool="default",profile="",policy_class="",gate="local-max-concurrency",reason="gate_closed"}"#;
    up.admin.metric_becomes(series, 4).await;
    up.admin.metric_becomes("warmpath_dispatch_budget", 0).await;
    nom_openmetrics::parser::openmetrics(&up.admin.client.get("/metrics").await.text()).unwrap();

    let changed = up
        .admin
        .put(
            "/v1/pools/default/config",
            &json!({"gate": limit("blocking")}),
        )
        .await;
    assert_eq!(changed.status, 200, "{changed:?}");
    up.admin.holds_back(up.client.named("hasty")).await;
    let line = up
        .admin
        .enqueue(["a", "b", "c"].map(|name| up.client.named(name)))
        .await;
    running.finish().await;
    assert_eq!(engines.answer_all(line).await, ["a", "b", "c"]);
    up.admin.metric_becomes("warmpath_dispatch_budget", 1).await;
    up.admin.idle().await;
}

#[tokio::test]
async fn a_token_quota_refunds_what_a_reply_did_not_use() {
    let mut engines = FakeFleet::start(1);
    let quota = waiting(gate("token-quota", json!({"limit": 1000, "window": "1h"})));
    let up =
        Proxy::start(json!({"replicas": engines.urls(), "gate": quota, "trust_hints": true})).await;
    let ask = |user: &str, tokens: u32, stream: bool| {
        let mut body = token_prompt(&[1]);
        (body["max_tokens"], body["stream"]) = ((tokens - 50).into(), stream.into());
        up.client.named_with(user, &body).header("userid", user)
    };
    let first = engines.run(ask("alice", 900, false)).await;
    let second = Pending::send(ask("alice", 900, true));
    up.admin.gate_shows("decisions/quota_exhausted", 1).await;
    engines.run(ask("bob", 1000, false)).await.finish().await;
    Reply::to(ask("carol", 1001, false))
        .await
        .assert_openai_error(429, "quota_too_small");

    first
        .call
        .answer(r#"{"usage": {"prompt_tokens": 50, "completion_tokens": 50}}"#);
    let stream = engines.next_call().await.stream();
    stream.send("data: {}\n\ndata: {\"usage\":{\"prompt_tokens\":50,\"completion_tokens\":2");
    stream.send("50}}\n\ndata: [DONE]\n\n");
    drop(stream);
    assert_eq!(second.reply().await.status, 200);

    // 100 and 300 are spent.
    engines.run(ask("alice", 600, false)).await.finish().await;
    let refused = Reply::to(ask("alice", 51, false).header("x-warmpath-no-queue", "true")).await;
    refused.assert_openai_error(429, "quota_exhausted");
    let seconds: u64 = refused.headers["retry-after"]
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!((3000..=3600).contains(&seconds), "{seconds}");
    up.admin.idle().await;
}

#[tokio::test]
async fn a_deferrable_class_waits_while_the_fleet_is_saturated() {
    let fleet = slow_fleet(2).await;
    let saturation = gate("saturation", json!({"threshold": 0.75}));
    let up = Proxy::start(json!({
        "replicas": fleet.urls(),
        "max_ongoing_requests": 5,
        "trust_hints": true,
        "default_policy_class": "live",
        "policy_classes": [
            {"name": "live", "quantum": 8000},
            {"name": "batch", "quantum": 1000, "deferrable": true, "gate": saturation},
        ],
    }))
    .await;
    let batch = || {
        up.client
            .named("batch")
            .header("x-dynamo-meta-policy-class", "batch")
    };
    assert_eq!(Reply::to(batch()).await.status, 200);

    let mut streams = Vec::new();
    // Eight of the two replicas' ten slots.
    for _ in 0..8 {
        streams.push(up.client.hold("hello").await);
    }
    up.admin.gate_shows("budget", 0.0).await;
    up.admin.holds_back(batch()).await;
    let mut line = up.admin.enqueue([batch()]).await;
    up.client.ask("still served").await;
    up.admin.waiting_becomes(1).await;
    streams.clear();
    assert_eq!(line.remove(0).reply().await.status, 200);
    up.admin.idle().await;
}

#[tokio::test]
async fn a_scrape_follows_an_engine_and_falls_back_while_it_is_down() {
    let (fleet, watched) = (quick_fleet(1).await, slow_fleet(1).await);
    let params = json!({"url": watched.urls()[0].clone() + "/metrics", "metric": "vllm:num_requests_running"});
    let prometheus = json!({"cache_ttl": "0s", "timeout": "20s"});
    let document = json!({"replicas": fleet.urls(), "gate": gate("endpoint-scrape", params), "prometheus": prometheus});
    let up = Proxy::start(document).await;
    let answers = async |status| {
        eventually(&format!("status {status}"), async || {
            up.client.post(CHAT, &chat("hi")).await.status == status
        })
        .await;
    };
    answers(200).await;
    let direct = Client::new(watched[0].addr());
    let stream = direct.begin(&endless_chat("load")).await.unwrap();
    answers(429).await;
    drop(stream);
    answers(200).await;

    watched[0].stop().await;
    up.admin
        .metric_becomes("warmpath_gate_metric_source_available", 0)
        .await;
    answers(429).await;
    watched[0].restart().await.unwrap();
    answers(200).await;
}

#[tokio::test]
async fn gates_outlive_the_shim() {
    let mut engines = FakeFleet::start(1);
    let gates = [
        gate("token-quota", json!({"limit": 100_000, "fallback": 1})),
        gate(
            "local-max-concurrency",
            json!({"limit": 1, "gating_mode": "blocking"}),
        ),
    ];
    let document =
        json!({"replicas": engines.urls(), "gate": gate("composite", json!({"gates": gates}))});
    let deployment = Deployment::new().await;
    let (_envoy, shim) = deployment.start(document).await;
    let running = engines.run(deployment.client.named("first")).await;
    let mut line = vec![Pending::send(deployment.client.named("a"))];
    shim.admin.waiting_becomes(1).await;
    drop(shim);
    line.push(Pending::send(deployment.client.named("b")));
    running.finish().await;
    let second = engines.next_call().await;
    engines.assert_no_call();

    let shim = deployment.shim().await;
    shim.admin.waiting_becomes(1).await;
    second.answer("done");
    engines.next_call().await.answer("done");
    for request in line {
        assert_eq!(request.reply().await.status, 200);
    }
    shim.admin.idle().await;
}

#[tokio::test]
async fn check_shows_each_gate_and_stops_at_a_misspelt_one() {
    let scratch = Scratch::new();
    let write = |kind| {
        let gate = gate(kind, json!({"pool": "chat"}));
        let document =
            json!({"replicas": ["http://r"], "prometheus": {"url": "http://p"}, "gate": gate});
        scratch.write("gated.json", document.to_string())
    };
    let shown = scratch
        .run(&["check", &write("prometheus-budget")])
        .await
        .stdout;
    for phrase in [
        "closes at 95 requests for each pod",
        "in an outage: closed",
        r#"{name="chat"}"#,
    ] {
        assert!(shown.contains(phrase), "{shown}");
    }
    let outcome = scratch.run(&["check", &write("prometheus-budgets")]).await;
    outcome.assert_stops_with(&["gate_type", "did you mean `prometheus-budget`"]);
}
