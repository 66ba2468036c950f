//! `/state`, `status` and the log tell what is wrong, and what is only assumed.

use http::StatusCode;
use serde_json::json;

use crate::harness::{
    CHAT, FakeEngine, FakeFleet, Proxy, Reply, chat, eventually, quick_fleet, text,
};

#[tokio::test]
async fn replicas_that_fail_every_request_are_an_outage_until_they_answer_again() {
    let engines = [FakeEngine::start(None), FakeEngine::start(None)];
    let urls = engines.each_ref().map(FakeEngine::url);
    let mut up = Proxy::start(json!({"replicas": urls, "policy": "round-robin"})).await;
    let answer_with = |status: u16| {
        for engine in &engines {
            let status = StatusCode::from_u16(status).unwrap();
            engine.on_request(move |call| call.answer((status, r#"{"choices": [{"text": "a"}]}"#)));
        }
    };
    for status in [401, 500, 503] {
        answer_with(status);
        let cause = format!("it answers requests with {status}");
        eventually(&cause, async || {
            up.client.post(CHAT, &chat("hello")).await;
            let state = up.admin.state().await;
            let replicas = state["pools"][0]["replicas"].as_array().unwrap();
            let is_failing = |it: &serde_json::Value| it["problem"].to_string().contains(&cause);
            state["health"] == "outage" && replicas.iter().all(is_failing)
        })
        .await;
        let shown = up.command(&["status"]).exit().await.stdout;
        let has_all = [&*cause, "Alarm: 0 of 2 serving"]
            .iter()
            .all(|it| shown.contains(it));
        assert!(shown.starts_with("Outage.") && has_all, "{shown}");
    }
    up.process
        .logs("is failing: it answers requests with")
        .await;
    answer_with(200);
    eventually("both replicas to serve", async || {
        up.client.post(CHAT, &chat("hello")).await;
        up.admin.state().await["pools"][0]["serving"] == 2
    })
    .await;
    up.process.logs("no longer fails its requests").await;
}

#[tokio::test]
async fn dead_replicas_an_unavailable_pool_and_wrong_names_each_raise_their_alarm() {
    let fleet = quick_fleet(4).await;
    let mut up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let state = up.admin.state().await;
    assert_eq!(
        (&state["health"], &state["alarms"]),
        (&json!("healthy"), &json!([]))
    );

    up.client.post(CHAT, &json!({"model": "smi"})).await;
    up.admin
        .alarm_becomes("info", "404 (model_not_found)")
        .await;
    for (index, severity) in ["warning", "warning", "critical"].into_iter().enumerate() {
        fleet[index].stop().await;
        let serving = format!("{} of 4 serving", 3 - index);
        up.admin.alarm_becomes(severity, &serving).await;
    }
    up.admin
        .alarm_becomes("critical", "are dead: Connection refused")
        .await;

    let targets = json!({"replicas": [fleet.urls()[3]], "is_available": false});
    up.admin.put("/v1/pools/default/targets", &targets).await;
    up.admin
        .alarm_becomes("critical", "is_available: false")
        .await;
    up.process.logs("pool default is unavailable").await;
}

#[tokio::test]
async fn an_overload_shows_its_refusals_by_reason_and_who_waits_for_what() {
    let mut fleet = FakeFleet::start(1);
    let up = Proxy::start(fleet.one_at_a_time(json!({"max_queued_requests": 1}))).await;
    let _running = fleet.run(up.client.named("running")).await;
    let _line = up
        .admin
        .enqueue([up.client.named("waiting").header("x-request-id", "w")])
        .await;
    for _ in 0..3 {
        Reply::to(up.client.named("late"))
            .await
            .assert_openai_error(429, "queue_full");
    }
    up.admin.alarm_becomes("warning", "3 of 3 requests").await;
    let steps = up
        .admin
        .client
        .get("/v1/pools/default/outcomes")
        .await
        .json();
    let counts = steps
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["counts"].as_array().unwrap());
    let refused = counts.filter(|it| it["reason"] == "queue_full");
    assert_eq!(
        refused.map(|it| it["count"].as_u64().unwrap()).sum::<u64>(),
        3
    );
    let waiter = &up.admin.stories("list=waiting", 1).await[0];
    assert_eq!(
        (&waiter["id"], &waiter["wait_cause"]),
        (&json!("w"), &json!("full"))
    );
}

#[tokio::test]
async fn what_an_engine_hides_is_listed_as_unknown_and_its_usage_gives_the_size_of_a_token() {
    let engine = FakeEngine::serving("vllm", &["sim"]);
    engine.set_status("/metrics", 401);
    let reply =
        r#"{"choices": [{"text": "a"}], "usage": {"prompt_tokens": 1000, "completion_tokens": 1}}"#;
    engine.on_request(move |call| call.answer(reply));
    let up = Proxy::start(json!({"replicas": [engine.url()]})).await;
    up.admin
        .problem_becomes(Some("/metrics: it answers 401 Unauthorized; set api_key"))
        .await;
    up.admin
        .problem_becomes(Some("500000 tokens are assumed"))
        .await;
    let guesses = json!(["cache_tokens", "prefill_tokens_per_second"]);
    assert_eq!(up.admin.column("guesses").await, [guesses]);
    assert_eq!(up.admin.state().await["health"], "healthy");

    up.client.post(CHAT, &chat(&text(1, 500))).await;
    up.admin
        .state_shows("three bytes a token", |it| {
            it["pools"][0]["bytes_per_token"]["sim"] == 3.0
        })
        .await;
    let size = r#"vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1"#;
    engine.set_page("/metrics", format!("vllm:num_requests_running 0\n{size}\n"));
    up.admin
        .state_shows("no problem", |it| it["pools"][0]["problems"] == json!([]))
        .await;
}

#[tokio::test]
async fn overrides_and_drains_are_logged_and_an_edit_that_they_hide_is_called_out() {
    let fleet = quick_fleet(2).await;
    let mut document = json!({"replicas": fleet.urls(), "aliases": {"chat": "sim"}});
    let mut up = Proxy::up(document.clone()).await;
    up.admin
        .put(
            "/v1/pools/default/config",
            &json!({"policy": "round-robin"}),
        )
        .await;
    up.process
        .logs(r#"live settings over its file's: {"policy":"round-robin"}"#)
        .await;
    up.admin
        .put(
            "/v1/aliases/chat",
            &json!({"targets": [{"model": "sim", "weight": 2}]}),
        )
        .await;
    for (command, line) in [("drain", "is drained"), ("resume", "is resumed")] {
        up.command(&[command, &fleet.urls()[0]]).exit().await;
        up.process
            .logs(&format!("{} {line}", fleet.urls()[0]))
            .await;
    }
    assert_eq!(up.admin.state().await["health"], "healthy");

    document["policy"] = "least-request".into();
    document["aliases"]["chat"] = json!({"targets": [{"model": "sim", "weight": 3}]});
    up.edit(document);
    up.admin
        .alarm_becomes("warning", "change to `policy` has no effect")
        .await;
    up.admin
        .alarm_becomes("warning", "change to the alias chat has no effect")
        .await;
    up.admin.put("/v1/pools/default/config", &json!({})).await;
    Reply::to(
        up.admin
            .client
            .request(http::Method::DELETE, "/v1/aliases/chat"),
    )
    .await;
    up.admin
        .state_shows("no alarm", |state| state["health"] == "healthy")
        .await;
}
