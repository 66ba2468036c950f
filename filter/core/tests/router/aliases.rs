//! Aliases that change while the proxy runs: from the shim to the workers, and back to a new shim.

use serde_json::{Value, json};
use warmpath_control::{Aliases, PoolEvent, Rewrite, status};
use warmpath_core::config::Config;
use warmpath_core::model::messages::{
    PickRequest, Report, RequestOutcome, RequestRecord, TargetId, Task,
};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::Proxy;
use crate::rig::POOL;

fn start(settings: Value) -> Proxy {
    let mut proxy = Proxy::new(settings, 2);
    proxy.publish(|members| members[1].models = vec!["v2".into()]);
    proxy
}

fn aliases(proxy: &mut Proxy) -> &mut Aliases {
    &mut proxy.rig.control_mut().unwrap().aliases
}

fn set(proxy: &mut Proxy, name: &str, alias: Value) {
    let now = proxy.rig.now;
    aliases(proxy).set(name, &alias, now).unwrap();
    proxy.settle();
}

/// The model that a worker would route a request for `name` to.
fn target_of(proxy: &mut Proxy, name: &str) -> String {
    let command = proxy.command(Task::Explain(PickRequest {
        path: "/v1/completions".into(),
        body: json!({"model": name, "prompt": "a"}).to_string().into(),
        ..PickRequest::default()
    }));
    let explanation = proxy.result(command).unwrap().explanation.as_ref();
    explanation.unwrap().model.clone().unwrap()
}

fn rewrite(models: &[&str], targets: &[&str]) -> Rewrite {
    Rewrite {
        models: models.iter().map(|name| (*name).into()).collect(),
        targets: targets.iter().map(|name| ((*name).into(), 1)).collect(),
    }
}

fn inference_pool(name: &str) -> Value {
    json!({"discovery": {"kubernetes": {"inference_pool": name}}})
}

#[test]
fn an_alias_from_the_api_outlives_the_shim_and_the_workers_until_it_is_removed() {
    let mut proxy = start(json!({"aliases": {"coder": "m"}}));
    set(&mut proxy, "coder", json!("v2"));
    assert_eq!(target_of(&mut proxy, "coder"), "v2");

    proxy.stop_shim();
    for worker in 0..2 {
        proxy.rig.workers[worker] = proxy.rig.new_worker(proxy.rig.store.clone());
    }
    proxy.start_shim();
    assert_eq!(target_of(&mut proxy, "coder"), "v2");
    assert_eq!(aliases(&mut proxy).status()[0]["source"], "api");

    let now = proxy.rig.now;
    assert!(aliases(&mut proxy).remove("coder", now));
    assert!(!aliases(&mut proxy).remove("coder", now));
    proxy.settle();
    assert_eq!(target_of(&mut proxy, "coder"), "m");
}

#[test]
fn the_first_good_rewrite_for_a_name_wins_and_a_bad_one_is_shown() {
    let mut proxy = start(inference_pool("a"));
    let rules = vec![
        rewrite(&["coder"], &[]),
        rewrite(&[], &["m"]),
        rewrite(&["chat", "coder"], &["v2"]),
        rewrite(&["coder"], &["m"]),
        rewrite(&[], &["v2"]),
    ];
    proxy.rig.handle(POOL, [PoolEvent::Rewrites(rules)]);
    proxy.settle();
    let targets = ["coder", "chat", "other", "v2"].map(|name| target_of(&mut proxy, name));
    assert_eq!(targets, ["v2", "v2", "m", "m"]);
    let state = json!(status::state(proxy.rig.control().unwrap(), proxy.rig.now));
    let problems = state["pools"][0]["problems"].to_string();
    assert!(
        problems.contains("the rewrite of `coder` is left out"),
        "{problems}"
    );
}

#[test]
fn rewrites_outlive_the_shim_but_not_their_source() {
    let mut proxy = start(inference_pool("a"));
    let rules = vec![rewrite(&["coder"], &["v2"])];
    proxy.rig.handle(POOL, [PoolEvent::Rewrites(rules)]);
    proxy.settle();
    proxy.start_shim();
    assert_eq!(aliases(&mut proxy).status()[0]["source"], "rewrite");
    assert_eq!(target_of(&mut proxy, "coder"), "v2");

    proxy.rig.config = Config::from_document(&inference_pool("b")).unwrap();
    proxy.rig.connect(1);
    proxy.settle();
    assert_eq!(target_of(&mut proxy, "coder"), "coder");
}

#[test]
fn only_configured_targets_are_counted_and_a_change_starts_the_comparison_anew() {
    let mut proxy = start(json!({"aliases": {"coder": {"targets": ["m", "v2"]}, "chat": "m"}}));
    let request = |alias: &str, outcome: RequestOutcome, micros: u64| RequestRecord {
        alias: Some(TargetId {
            alias: alias.into(),
            target: "m".into(),
        }),
        outcome: outcome.into(),
        ended_nanos: Some(1000 * micros),
        ..RequestRecord::default()
    };
    let requests = vec![
        request("chat", RequestOutcome::Answered, 1),
        request("coder", RequestOutcome::Answered, 2_000_000),
        request("coder", RequestOutcome::Failed, 1),
        request("unknown", RequestOutcome::Answered, 1),
    ];
    let report = Report {
        requests,
        ..Report::default()
    };
    proxy.rig.read_report(proxy.rig.stream(0).unwrap(), report);
    let status = aliases(&mut proxy).status();
    let old = &status[1]["targets"][0];
    assert_eq!((status.len(), &old["requests"]["failed"]), (2, &json!(1)));
    assert_eq!(old["request_seconds"], 2.0);

    set(
        &mut proxy,
        "coder",
        json!({"targets": ["m", {"model": "v2", "weight": 9}]}),
    );
    let status = aliases(&mut proxy).status();
    let answered = status
        .iter()
        .map(|it| it["targets"][0]["requests"]["answered"].clone());
    assert_eq!(Vec::from_iter(answered), [1, 0]);
}
