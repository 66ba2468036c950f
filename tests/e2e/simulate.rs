//! `warmpath simulate`, which reads files and starts nothing.

use serde_json::Value;

use crate::harness::Scratch;

/// Four requests of one prompt, a second apart.
fn scratch_with_a_trace() -> Scratch {
    let scratch = Scratch::new();
    let line = |second| {
        format!(
            r#"{{"timestamp": {second}000, "input_length": 1025, "output_length": 300, "hash_ids": [1, 2, 3]}}"#
        )
    };
    scratch.write("trace", [1, 2, 3, 4].map(line).join("\n"));
    scratch
}

async fn reports(scratch: &Scratch, flags: &str) -> Value {
    let command = format!("simulate --trace trace --json - {flags}");
    let outcome = scratch
        .run(&Vec::from_iter(command.split_whitespace()))
        .await;
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    serde_json::from_str(&outcome.stdout).unwrap()
}

#[tokio::test]
async fn a_trace_runs_beside_each_baseline() {
    let scratch = scratch_with_a_trace();
    let reports = reports(&scratch, "").await;
    let hit_rates = ["warmpath", "round-robin", "llm-d", "pooled"]
        .map(|key| reports[key]["hit_rate"].as_f64().unwrap());
    let three_hits = 3072.0 / 4100.0;
    assert_eq!(hit_rates[1..], [0.0, three_hits, three_hits]);
    assert!(hit_rates[0] > 0.4, "{hit_rates:?}");

    let table = scratch
        .run(&["simulate", "--trace", "trace", "--against", "pooled"])
        .await
        .stdout;
    assert_eq!(
        Vec::from_iter(table.lines().next().unwrap().split_whitespace()),
        ["Warmpath", "Pooled", "cache"]
    );
}

#[tokio::test]
async fn several_proxies_find_what_one_does() {
    let scratch = scratch_with_a_trace();
    scratch.write("peers", "peers: {address: 'redis:6379'}");
    let hit_rate = async |flags| reports(&scratch, flags).await["warmpath"]["hit_rate"].clone();
    assert_eq!(
        hit_rate("--proxies 64 --config peers").await,
        hit_rate("").await
    );
    let refused = scratch
        .run(&["simulate", "--trace", "trace", "--proxies", "0"])
        .await;
    assert!(
        refused.stderr.contains("from 1 to 64 proxies"),
        "{refused:?}"
    );
}

#[tokio::test]
async fn the_document_and_the_fleets_size_take_effect() {
    let scratch = scratch_with_a_trace();
    scratch.write("limited", "max_ongoing_requests: 1\nmax_queued_requests: 0");
    let refused = async |flags: &str| {
        reports(&scratch, &format!("--against --speed 10 {flags}")).await["warmpath"]["errors"]["HTTP 429"]["count"].clone()
    };
    assert_eq!(refused("--config limited").await, Value::Null);
    assert_eq!(refused("--config limited -n 1").await, 3);

    scratch.write(
        "listed",
        "replicas: [http://a, http://b]\nmax_ongoing_requests: 1\nmax_queued_requests: 0",
    );
    assert_eq!(refused("--config listed").await, 2);
}

#[tokio::test]
async fn a_model_or_a_route_picks_the_pool_and_an_unused_pool_is_named() {
    let scratch = scratch_with_a_trace();
    let pools = "pools:
- {name: a, discovery: api, models: [small]}
- {name: b, discovery: api, models: [large]}
- {name: c, discovery: api, routes: [/paid/]}";
    scratch.write("pools", pools);
    for (flag, value, unused) in [
        ("--model", "large", ["a", "c"]),
        ("--route", "/paid/v1/completions", ["a", "b"]),
    ] {
        let command = [
            "simulate", "--trace", "trace", "--config", "pools", flag, value,
        ];
        let outcome = scratch.run(&command).await;
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        let notes = outcome.stderr.lines();
        let pools = notes.filter_map(|line| line.strip_prefix("note: pool ")?.split(':').next());
        assert_eq!(Vec::from_iter(pools), unused);
    }
}

#[tokio::test]
async fn users_replay_a_conversation_that_is_longer_than_the_default_context() {
    let scratch = Scratch::new();
    let request = r#"{"in": 200000, "out": 10, "hash_ids": [1], "think_time": 30}"#;
    scratch.write(
        "trace",
        format!(r#"{{"block_size": 200000, "requests": [{request}]}}"#),
    );
    let report = &reports(&scratch, "--users 2 --duration 200 --against").await["warmpath"];
    assert_eq!(report["errors"], serde_json::json!({}));
    assert!(
        report["turns"]["per_second"].as_f64() > Some(0.0),
        "{report}"
    );

    let refused = scratch.run(&["simulate", "--trace", "trace"]).await;
    assert!(refused.stderr.contains("only with --users"), "{refused:?}");
}

/// Five prompts at once, each of which takes an engine about 0.2 s.
fn scratch_with_a_burst() -> Scratch {
    let scratch = Scratch::new();
    let line = |id| {
        format!(
            r#"{{"timestamp": 0, "input_length": 2048, "output_length": 1, "hash_ids": [{id}, 7, 8, 9]}}"#
        )
    };
    scratch.write("trace", [1, 2, 3, 4, 5].map(line).join("\n"));
    scratch
}

#[tokio::test]
async fn a_target_gives_the_fewest_replicas_that_meet_it() {
    let scratch = scratch_with_a_burst();
    for (targets, fewest) in [
        ("first-token-max=2s", 1),
        ("first-token-max=450ms", 3),
        ("first-token-max=2s --target end-to-end-p95=250ms", 5),
    ] {
        let found = reports(&scratch, &format!("--target {targets}")).await;
        assert_eq!(found["warmpath"]["replicas"], fewest, "{found}");
        assert!(found["round-robin"]["tried"].is_array(), "{found}");
    }

    let line = "simulate --trace trace --target first-token-max=450ms --plot sizes.svg --against";
    let outcome = scratch.run(&Vec::from_iter(line.split(' '))).await;
    assert!(outcome.stdout.contains("█|█"), "{outcome:?}");
    assert!(outcome.stdout.ends_with("Warmpath: 3 replicas\n"));
    let plot = std::fs::read_to_string(scratch.path("sizes.svg")).unwrap();
    assert!(plot.contains("Warmpath: 3 replicas"), "{plot}");
}

#[tokio::test]
async fn a_refused_request_misses_the_target() {
    let scratch = scratch_with_a_burst();
    scratch.write("limited", "max_ongoing_requests: 1\nmax_queued_requests: 0");
    let found = reports(&scratch, "--config limited --target first-token-p50=1h").await;
    assert_eq!(found["warmpath"]["replicas"], 5, "{found}");
}

#[tokio::test]
async fn a_target_that_no_size_meets_is_reported_with_the_reason() {
    let scratch = scratch_with_a_burst();
    for (flags, cause) in [
        (
            "=100ms",
            "with 16 replicas, first-token-p50 is still 194 ms",
        ),
        ("=1h --max-model-len 100", "5 requests still fail"),
        ("=1h --no-stream", "--no-stream"),
        ("=1h --plot plot.png", ".svg"),
        ("=1h --plot absent/plot.svg", "no directory"),
        ("=0s", "above zero"),
        ("=2", "unit"),
        ("0=2s", "-p95"),
        ("", "METRIC=DURATION"),
    ] {
        let line = format!("simulate --trace trace --target first-token-p50{flags}");
        let outcome = scratch.run(&Vec::from_iter(line.split(' '))).await;
        assert_eq!(outcome.code, Some(2), "{outcome:?}");
        assert!(outcome.stderr.contains(cause), "{outcome:?}");
    }
}

#[tokio::test]
async fn bad_input_is_named() {
    let scratch = scratch_with_a_trace();
    scratch.write("misspelt", "polcy: eta");
    scratch.write("list", "[1, 2]");
    for (flags, cause) in [
        (["--config", "misspelt"], "policy"),
        (["--config", "list"], "map"),
        (["--users", "0"], "users"),
        (["--duration", "9"], "--users"),
        (["--speed", "0"], "speed"),
        (["--replica-speed", "-1"], "speed"),
        (["--replicas", "5000"], "4096"),
    ] {
        let outcome = scratch
            .run(&[&["simulate", "--trace", "trace"], &flags[..]].concat())
            .await;
        assert_eq!(outcome.code, Some(2), "{outcome:?}");
        assert!(outcome.stderr.contains(cause), "{outcome:?}");
    }
}
