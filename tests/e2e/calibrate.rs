//! `warmpath calibrate` against simulated engines, and the profiles that it writes.
//!
//! How close a fit comes is tested on virtual time, in `warmpath-sim`.

use std::fs;

use serde_json::Value;
use warmpath_core::config::parse_document;
use warmpath_fleet::engine::EngineConfig;
use warmpath_fleet::{Fault, Fleet, MetricNames, ReplicaConfig};

use crate::harness::{ANY_PORT, Outcome, Port, Process, Scratch, eventually, quick};

fn small() -> ReplicaConfig {
    ReplicaConfig {
        engine: EngineConfig {
            block_size: 32.try_into().unwrap(),
            cache_tokens: 8192,
            max_model_len: 2048,
            ..EngineConfig::default()
        },
        ..quick()
    }
}

fn start(scratch: &Scratch, url: &str, flags: &str, key: &str) -> Process {
    let line = format!("calibrate {url} {flags}");
    let mut command = scratch.warmpath(&Vec::from_iter(line.split_whitespace()));
    Process::spawn(command.env("WARMPATH_API_KEY", key))
}

/// A calibration that must fail, and leave no file.
async fn refused(url: &str, flags: &str, cause: &str) {
    let scratch = Scratch::new();
    let outcome = start(&scratch, url, flags, "").exit().await;
    assert_failed(&outcome, cause);
    assert!(!fs::exists(scratch.path("profile.yaml")).unwrap());
}

#[track_caller]
fn assert_failed(outcome: &Outcome, cause: &str) {
    let last = outcome.stderr.lines().last().unwrap_or_default();
    assert!(
        outcome.code == Some(2) && last.contains(cause),
        "{outcome:?}"
    );
}

async fn ask(url: &str, max_tokens: u32) -> reqwest::Response {
    let body = serde_json::json!({"prompt": "Hi", "max_tokens": max_tokens, "stream": true});
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let request = client.post(format!("{url}/v1/completions")).json(&body);
    request.send().await.unwrap().error_for_status().unwrap()
}

#[tokio::test]
async fn a_profile_has_the_engines_sizes_and_the_key_comes_from_the_environment() {
    let api_key = Some("secret".into());
    let fleet = Fleet::start(1, ReplicaConfig { api_key, ..small() })
        .await
        .unwrap();
    let (url, scratch) = (&fleet.urls()[0], Scratch::new());
    refused(url, "", "401; put a valid key in WARMPATH_API_KEY").await;

    let flags = "--duration 1s --max-num-seqs 7 --max-num-batched-tokens 300";
    let outcome = start(&scratch, url, flags, "secret").exit().await;
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert!(outcome.stdout.contains("First token, mean"), "{outcome:?}");
    let profile = parse_document(&fs::read(scratch.path("profile.yaml")).unwrap()).unwrap();
    for (key, size) in [
        ("block_size", 32),
        ("cache_tokens", 8192),
        ("max_model_len", 2048),
        ("max_num_seqs", 7),
        ("max_num_batched_tokens", 300),
    ] {
        assert_eq!(profile[key], size, "{key}");
    }
    let again = start(&scratch, url, flags, "secret").exit().await;
    again.assert_stops_with(&["profile.yaml already exists"]);
}

#[tokio::test]
async fn an_engine_that_cannot_be_measured_is_explained() {
    let absent = Port::reserve();
    refused(&absent.url(), "", "cannot reach").await;

    let metrics = MetricNames::None;
    let configs = vec![small(), ReplicaConfig { metrics, ..small() }];
    let fleet = Fleet::start_each(configs).await.unwrap();
    let urls = fleet.urls();
    refused(&urls[1], "", "give --cache-tokens").await;
    for (flags, cause) in [
        ("--model other", r#"no model "other"; it lists ["sim"]"#),
        ("--max-model-len 100", "needs at least 512"),
        (
            "--max-num-seqs 9 --max-num-batched-tokens 8",
            "max_num_seqs",
        ),
        ("--duration 2h", "from 1s to 1h"),
        ("--out absent/profile.yaml", "cannot create"),
    ] {
        refused(&urls[0], flags, cause).await;
    }
    for (fault, flags, cause) in [
        (Fault::Status(500), "", "HTTP 500"),
        (Fault::Disconnect { after_tokens: 2 }, "", "cut off"),
        (Fault::Hang, "--timeout 1s", "timeout"),
    ] {
        fleet[0].set_fault(Some(fault));
        refused(&urls[0], flags, cause).await;
    }
}

#[tokio::test]
async fn other_traffic_is_noticed_before_and_during_the_measurement() {
    let fleet = Fleet::start_each(vec![ReplicaConfig::default(), small()])
        .await
        .unwrap();
    let urls = fleet.urls();
    let mut endless = ask(&urls[0], 100_000).await;
    endless.chunk().await.unwrap();
    refused(&urls[0], "", "busy with other clients' requests").await;

    let scratch = Scratch::new();
    let mut calibration = start(&scratch, &urls[1], "", "");
    calibration.logs("Measuring").await;
    eventually("the calibration to stop", async || {
        ask(&urls[1], 1).await.bytes().await.unwrap();
        !calibration.is_running()
    })
    .await;
    assert_failed(&calibration.exit().await, "of other clients meanwhile");
}

#[tokio::test]
async fn a_profile_supplies_the_flags_that_are_not_given() {
    let scratch = Scratch::new();
    let request = r#"{"timestamp": 0, "input_length": 100, "output_length": 2, "hash_ids": []}"#;
    scratch.write("trace", request);
    let profile = "\u{feff}step_base_us: 1e6\r\nrequest_base_us: '500000'\r\nper_prefill_token_us: 0\r\n\
        max_model_len: 777.0 # tokens\r\n";
    scratch.write("profile", profile);
    for (flags, seconds) in [("", 1.5), ("--step-base-us 10000", 0.51)] {
        let line = format!("simulate --trace trace --profile profile --json - {flags} --against");
        let outcome = scratch.run(&Vec::from_iter(line.split_whitespace())).await;
        let reports: Value = serde_json::from_str(&outcome.stdout).unwrap();
        let mean = reports["warmpath"]["first_token"]["mean"].as_f64().unwrap();
        assert!((mean - seconds).abs() < 0.001, "{mean} with {flags:?}");
    }

    let line = [
        "fleet",
        "-n",
        "1",
        "--listen",
        ANY_PORT,
        "--profile",
        "profile",
    ];
    let mut fleet = Process::spawn(&mut scratch.warmpath(&line));
    fleet.logs("\n").await;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let models = client.get(format!("{}/v1/models", fleet.log().trim()));
    let models: Value = models.send().await.unwrap().json().await.unwrap();
    assert_eq!(models["data"][0]["max_model_len"], 777);
}

#[tokio::test]
async fn a_mistake_in_a_profile_is_named() {
    let scratch = Scratch::new();
    for (text, cause) in [
        ("", "must be a map"),
        ("[1]", "must be a map"),
        (
            "cache_token: 5",
            r#"unknown key "cache_token"; the keys are"#,
        ),
        ("step_base_us: 10ms", "write a plain number"),
        ("step_base_us: 1,5", "write a plain number"),
        ("step_base_us:", "step_base_us has no value"),
        ("step_base_us: -1", "step_base_us cannot be -1"),
        ("block_size: 0", "block_size cannot be 0"),
        ("max_num_seqs: 1.5", "max_num_seqs cannot be 1.5"),
        ("block_size: 16\nblock_size: 32", "block_size"),
    ] {
        scratch.write("edited.yaml", text);
        let outcome = scratch.run(&["simulate", "--profile", "edited.yaml"]).await;
        outcome.assert_stops_with(&["edited.yaml", cause]);
    }
}
