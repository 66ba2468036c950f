//! Teams that share a fleet: their keys, limits, order and figures.

use std::process::Stdio;

use http::Method;
use serde_json::{Value, json};

use crate::harness::{
    BatchClient, CHAT, Client, FakeEngine, FakeFleet, Process, Proxy, Reply, Scratch, chat,
    eventually_always, quick_fleet, tenant, text,
};

async fn ask(client: &Client, key: &str, body: &Value) -> Reply {
    let request = client.labelled_json(CHAT, body.to_string());
    Reply::to(request.bearer_auth(key)).await
}

#[tokio::test]
async fn each_team_has_its_own_limits_over_all_pools_and_a_spent_one_says_so() {
    let (fleet, other) = (
        quick_fleet(1).await,
        FakeEngine::serving("vllm", &["other"]),
    );
    let up = Proxy::start(json!({
        "replicas": fleet.urls(),
        "pools": [{"name": "second", "replicas": [other.url()]}],
        "tenants": {
            "free": tenant("f", json!({})),
            "small": tenant("s", json!({"requests_per_minute": 2, "requests_per_day": 100})),
            "thrifty": tenant("t", json!({"tokens_per_day": 1500})),
        },
    }))
    .await;
    let (short, long) = (chat("hello"), chat(&text(1, 600)));
    ask(&up.client, "x", &short)
        .await
        .assert_openai_error(401, "invalid_api_key");

    for (model, remaining) in [("sim", "1"), ("other", "0")] {
        let body = json!({"model": model, "messages": short["messages"]});
        let reply = ask(&up.client, "s", &body).await;
        let limits = ["limit", "remaining"].map(|it| format!("x-ratelimit-{it}-requests"));
        assert_eq!(
            (reply.status, limits.map(|it| reply.header(&it))),
            (200, ["2", remaining])
        );
    }
    let refused = ask(&up.client, "s", &short).await;
    refused.assert_openai_error(429, "quota_exhausted");
    assert_eq!(
        refused.header("x-llm-d-request-dropped-reason"),
        "rejected-quota-exhausted"
    );
    assert_eq!(refused.header("x-warmpath-gate"), "requests_per_minute");
    assert_eq!(refused.header("x-ratelimit-remaining-requests"), "0");
    up.admin.gate_shows("budget", 0.0).await;
    up.admin.gate_shows("spent_by", 1).await;

    // The quota is charged what the engine has counted, and not the estimate.
    let usage = ask(&up.client, "t", &long).await.json()["usage"].take();
    let left = 1500 - usage["total_tokens"].as_u64().unwrap();
    let series = r#"warmpath_tenant_quota_remaining{tenant="thrifty",quota="tokens_per_day"}"#;
    up.admin.metric_becomes(series, left).await;
    let huge = json!({"model": "sim", "messages": short["messages"], "max_tokens": 2000});
    ask(&up.client, "t", &huge)
        .await
        .assert_openai_error(429, "quota_too_small");
    up.admin.alarm_becomes("info", "quota_too_small").await;
    let refused = ask(&up.client, "t", &chat(&text(2, 600))).await;
    assert!(
        refused.status == 429 && refused.header("x-ratelimit-remaining-tokens") == left.to_string()
    );

    for _ in 0..3 {
        let reply = ask(&up.client, "f", &long).await;
        assert!(reply.status == 200 && !reply.headers.contains_key("x-ratelimit-limit-tokens"));
    }
    let prompt = usage["prompt_tokens"].as_u64().unwrap();
    for (series, total) in [
        (r#"prompt_tokens_total{tenant="free"}"#, 3 * prompt),
        (r#"output_tokens_total{tenant="free"}"#, 6),
        (r#"wait_seconds_count{tenant="free"}"#, 3),
        (
            r#"refusals_total{tenant="small",reason="quota_exhausted"}"#,
            1,
        ),
    ] {
        up.admin
            .metric_becomes(&format!("warmpath_tenant_{series}"), total)
            .await;
    }
    let cached = up
        .admin
        .metric(r#"warmpath_tenant_cached_tokens_total{tenant="free"}"#);
    assert!(cached.await > 3 * prompt * 9 / 10);
    let status = up.command(&["status"]).exit().await.stdout;
    assert!(
        status.contains("requests_per_minute spent") && status.contains("spent by 1"),
        "{status}"
    );
}

#[tokio::test]
async fn waiters_go_by_priority_and_then_by_share() {
    let mut fleet = FakeFleet::start(1);
    let up = Proxy::start(fleet.one_at_a_time(json!({"tenants": {
        "big": tenant("big", json!({"share": 3})),
        "low": tenant("low", json!({"priority": -1})),
        "one": tenant("one", json!({})),
        "top": tenant("top", json!({"priority": 1})),
    }})))
    .await;
    let request = |(seed, name): (usize, &str)| {
        let body = chat(&text(seed, 100));
        up.client.named_with(name, &body).bearer_auth(name)
    };
    let running = fleet.run(request((99, "low"))).await;
    let names = [&["low"][..], &["one"; 4], &["big"; 7], &["top"]].concat();
    let line = up
        .admin
        .enqueue(names.into_iter().enumerate().map(request))
        .await;
    running.finish().await;
    let order = fleet.answer_all(line).await;
    assert_eq!((&*order[0], &*order[12]), ("top", "low"));
    let big = order[1..9].iter().filter(|name| *name == "big");
    assert_eq!(big.count(), 6, "{order:?}");
}

#[tokio::test]
async fn a_team_at_its_limit_of_ongoing_requests_waits_and_holds_up_no_other() {
    let mut fleet = FakeFleet::start(1);
    let tenants =
        json!({"a": tenant("a", json!({"max_ongoing_requests": 1})), "b": tenant("b", json!({}))});
    let up = Proxy::start(json!({"replicas": fleet.urls(), "tenants": tenants})).await;
    let request = |name: &str| up.client.named(name).bearer_auth(name);
    let running = fleet.run(request("a")).await;
    let second = crate::harness::Pending::send(request("a"));
    let waiter = &up.admin.stories("list=waiting&search=max_ongoing", 1).await[0];
    assert_eq!(
        (&waiter["tenant"], &waiter["wait_cause"]),
        (&json!("a"), &json!("quota"))
    );
    fleet.relay(request("b")).await;
    running.finish().await;
    assert_eq!(fleet.answer_all(vec![second]).await, ["a"]);
}

#[tokio::test]
async fn keys_change_live_and_a_job_belongs_to_its_team_and_outlives_its_key() {
    let (mut fleet, secrets) = (FakeFleet::start(1), Scratch::new());
    let made = secrets.run(&["key"]).await.stdout;
    let [_, key, _, hash] = Vec::from_iter(made.split_whitespace()).try_into().unwrap();
    let saved = std::fs::File::open(secrets.write("key", format!("\u{feff}{key}\r\n"))).unwrap();
    let mut hashing = Process::spawn_reading(
        &mut secrets.warmpath(&["key", "--hash"]),
        Stdio::from(saved),
    );
    assert_eq!(hashing.exit().await.stdout.trim(), hash);

    let engine_key = secrets.write("engine-key", "engine\n");
    let mut document = json!({
        "replicas": fleet.urls(),
        "api_key": {"file": engine_key},
        "tenants": {"team": tenant(BatchClient::KEY, json!({})), "other": tenant("other", json!({}))},
    });
    let directory = secrets.path("batches");
    let up = Proxy::up_with(document.clone(), |it| it.args(["--batch-dir", &directory])).await;
    let job = BatchClient(up.client.clone()).submit(1, 0).await;
    let mut line = fleet.next_call().await;
    assert_eq!(line.header("authorization"), Some("Bearer engine"));
    let state = |state: &Value| state["batch_jobs"].to_string().contains(r#""total":1"#);
    up.admin.state_shows("the job", state).await;

    // One connection, which is open before the change.
    let kept = Client::builder().pool_max_idle_per_host(1).build().unwrap();
    let status = async |path: &str, key: &str| {
        let request = kept.request(Method::GET, format!("http://{}{path}", up.client.address));
        Reply::to(request.bearer_auth(key)).await.status
    };
    assert_eq!(status(&job, BatchClient::KEY).await, 200);
    document["tenants"]["team"] = json!({"keys": [hash], "models": ["sim"]});
    up.edit(document);
    // Only the new configuration has Warmpath answer this itself.
    eventually_always("the new key", async || {
        status("/v1/models", key).await == 200
    })
    .await;
    assert_eq!(status("/v1/models", BatchClient::KEY).await, 401);
    for (key, expected) in [(BatchClient::KEY, 401), ("other", 404), (key, 200)] {
        assert_eq!(status(&job, key).await, expected);
    }
    line.body().await;
    line.answer(http::StatusCode::INTERNAL_SERVER_ERROR);
    let mut again = fleet.next_call().await;
    again.body().await;
    assert_eq!(again.header("authorization"), Some("Bearer engine"));
    assert!(!up.admin.state().await.to_string().contains("Bearer"));
}
