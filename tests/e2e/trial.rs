//! Trying Warmpath without relying on it: observe-only mode, and recording.

use serde_json::{Value, json};

use crate::harness::{
    CHAT, FakeFleet, Guide, Proxy, chat, endless_chat, eventually, eventually_always, gate,
    quick_fleet, text,
};

#[tokio::test]
async fn observing_leaves_the_balancing_to_envoy_until_it_is_switched_off() {
    let forgone = "warmpath_trial_forgone_cached_tokens_total";
    let mut guide = Guide::read("how-to/observe-only.md");
    guide.settings["annotations"] = json!({"response_headers": true});
    // Each of Envoy's workers has a round robin of its own.
    guide.workers = 1;
    guide.follow_until("Switch routing on").await;
    let up = &guide.proxies[0];
    let before = up.admin.metric(forgone).await;
    assert!(before > 0);

    let first = up.client.ask(&text(1, 2000)).await;
    let second = up.client.post(CHAT, &chat(&text(1, 2100))).await;
    assert_ne!(second.replica(), first);
    assert_eq!(second.headers["x-warmpath-reason"], "observed");
    assert_eq!(
        second.headers["x-warmpath-replica"],
        guide.addresses[&(8001 + first as u16)].to_string()
    );
    up.admin
        .metric_becomes("warmpath_trial_requests_total", 3 + 2)
        .await;
    assert!(up.admin.metric(forgone).await > before + 1800);

    let home = up.client.ask(&text(2, 2000)).await;
    let set = async |on: bool| {
        let reply = up
            .admin
            .put("/v1/pools/default/config", &json!({"observe_only": on}))
            .await;
        assert_eq!(reply.status, 200);
        eventually_always("the switch", async || {
            let reply = up.client.post(CHAT, &chat("hello")).await;
            (reply.headers["x-warmpath-reason"] == "observed") == on
        })
        .await;
    };
    set(false).await;
    // The index has followed where requests really went.
    assert_eq!(up.client.ask(&text(2, 2100)).await, home);
    set(true).await;
    up.admin.idle().await;
    guide.follow().await;
}

#[tokio::test]
async fn an_observed_request_meets_no_limit_and_chooses_no_destination() {
    let mut engines = FakeFleet::start(1);
    let shut = gate("local-max-concurrency", json!({"limit": 1}));
    let document = json!({"observe_only": true, "gate": shut, "max_queued_requests": 0});
    let up = Proxy::start(engines.one_at_a_time(document)).await;
    let mut streams = Vec::new();
    for _ in 0..3 {
        let mut body = endless_chat("hello");
        body["model"] = "unlisted".into();
        let request = up.client.labelled_json(CHAT, body.to_string());
        let running = engines
            .run(request.header("x-prefiller-host-port", "127.0.0.1:1"))
            .await;
        assert_eq!(running.call.header("x-prefiller-host-port"), None);
        streams.push((running.call.stream(), running.client));
    }
    up.admin.column_becomes("load/requests", [3]).await;
    drop(streams);
    up.admin.idle().await;
}

#[tokio::test]
async fn observing_an_empty_pool_holds_its_requests() {
    let fleet = quick_fleet(1).await;
    let up = Proxy::start(json!({"discovery": "api", "observe_only": true})).await;
    let held = up.client.begin(&chat("hello"));
    up.admin.waiting_becomes(1).await;
    up.admin.set_targets(fleet.urls()).await;
    assert_eq!(held.await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_recording_holds_no_prompt_and_keeps_what_prompts_share() {
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let mut recorder = up.command(&["record", "--out", "trace.jsonl"]);
    let trace = || std::fs::read_to_string(up.scratch.path("trace.jsonl")).unwrap_or_default();
    // All workers are told at once, so by the first line each has the message.
    eventually("the recording to begin", async || {
        let has_begun = !trace().is_empty();
        if !has_begun {
            up.client.ask("hello").await;
        }
        has_begun
    })
    .await;
    for (seed, tokens) in [(1, 3000), (2, 3000), (1, 4000)] {
        let mut body = chat(&text(seed, tokens));
        body["max_tokens"] = 9.into();
        up.client.post(CHAT, &body).await.replica();
    }
    eventually("the three lines", async || {
        trace().matches("\"output_length\":9").count() == 3
    })
    .await;
    recorder.signal(rustix::process::Signal::INT);
    assert_eq!(recorder.exit().await.code, Some(0));

    let lines = Vec::from_iter(
        trace()
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert!(lines.is_sorted_by_key(|line| line["timestamp"].as_u64()));
    let [.., first, other, next] = &lines[..] else {
        panic!()
    };
    let keys = Vec::from_iter(first.as_object().unwrap().keys());
    assert_eq!(
        keys,
        [
            "timestamp",
            "input_length",
            "output_length",
            "hash_ids",
            "duration_ms"
        ]
    );
    let ids = |line: &Value| line["hash_ids"].as_array().unwrap().clone();
    let shared = |line| {
        ids(first)
            .iter()
            .zip(ids(line))
            .take_while(|(a, b)| *a == b)
            .count()
    };
    assert_eq!((shared(other), shared(next)), (0, ids(first).len() - 1));

    let simulated = up
        .scratch
        .run(&["simulate", "--trace", "trace.jsonl", "--replicas", "2"])
        .await;
    assert_eq!(simulated.code, Some(0), "{simulated:?}");
    let flags = "simulate --trace trace.jsonl --users 2 --duration 60 --against";
    let closed_loop = up.scratch.run(&Vec::from_iter(flags.split(' '))).await;
    assert!(closed_loop.stdout.contains("Turns/s"), "{closed_loop:?}");
    let again = up.command(&["record", "--out", "trace.jsonl"]).exit().await;
    again.assert_stops_with(&["cannot create trace.jsonl", "exists"]);
    assert_eq!(trace().lines().count(), lines.len());
}
