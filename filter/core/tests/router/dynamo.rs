//! Dynamo's profiles without families, and the sections of its file that are not about queues.

use serde_json::{Value, json};
use warmpath_core::config::{Config, KvEvents, PoolConfig, parse_document};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{CLASS, Proxy};
use crate::rig::{CACHE_TOKENS, prompt};

const TIERS: &str = "
trust_hints: true
objectives: {premium: {priority: 1}}
default_policy_class: free
policy_classes:
  - {name: paid, quantum: 900, slo_ttft_ms: 500, controlled_delay: true}
  - {name: free, quantum: 100, slo_ttft_ms: 2000}
  - {name: plain, quantum: 100}
  - {name: ranked, quantum: 100, queue_policy: fcfs}
";

fn yaml(text: &str) -> Value {
    parse_document(text.as_bytes()).unwrap()
}

fn parse(settings: &str) -> Result<Config, String> {
    let document = yaml(&format!("{{discovery: api, {settings}}}"));
    Config::from_document(&document).map_err(|error| error.to_string())
}

fn pool(settings: &str) -> PoolConfig {
    parse(settings).unwrap().pools.remove(0)
}

/// The policies of the plain, prefill and decode stages.
fn policies(settings: &str) -> Vec<&'static str> {
    let pool = pool(settings);
    pool.buckets
        .groups()
        .map(|group| group.policy.name())
        .collect()
}

#[test]
fn a_class_is_selected_by_its_name_and_an_unknown_name_is_refused() {
    let mut proxy = Proxy::full(yaml(TIERS));
    proxy.send(8, &[]);
    proxy.send(8, &[(CLASS, "paid")]);
    let unknown = proxy.send(8, &[(CLASS, "Paid")]);
    assert_eq!(
        ["free", "paid"].map(|class| proxy.usage(class).requests),
        [1, 1]
    );
    assert_eq!(
        (proxy.code(unknown), proxy.refused[&unknown].status()),
        ("unknown_policy_class", 400)
    );

    let mut untrusting = Proxy::new(yaml(&TIERS.replace("trust_hints: true", "")), 1);
    let id = untrusting.send(8, &[(CLASS, "Paid")]);
    assert!(untrusting.running.contains_key(&id));
}

#[test]
fn a_models_only_class_is_its_default() {
    let classes = pool("models: {m: {policy_classes: [{name: only, quantum: 1}]}}")
        .admission
        .classes;
    let name = |model| {
        &classes
            .class(classes.classify(Some(model), None, 0))
            .unwrap()
            .name
    };
    assert_eq!([name("m"), name("other")], ["only", "default"]);
}

#[test]
fn edf_is_the_default_and_ignores_dynamos_priorities_but_not_objectives() {
    for (class, order) in [
        ("free", [5, 2, 3, 4]),
        ("plain", [5, 2, 3, 4]),
        ("ranked", [4, 5, 3, 2]),
    ] {
        let mut proxy = Proxy::full(yaml(TIERS));
        for hint in [
            ("x-dynamo-request-priority", "0"),
            ("x-dynamo-request-priority", "60"),
            ("x-dynamo-request-strict-priority", "2"),
            ("x-llm-d-inference-objective", "premium"),
        ] {
            proxy.send(8, &[(CLASS, class), hint]);
        }
        proxy.drain();
        assert_eq!(proxy.started[1..], order, "{class}");
    }
}

#[test]
fn only_controlled_delay_refuses_a_request_that_is_due() {
    let mut proxy = Proxy::full(yaml(TIERS));
    let [paid, free] = ["paid", "free"].map(|class| proxy.send(8, &[(CLASS, class)]));
    proxy.wait_millis(499);
    assert_eq!(proxy.waiters(), [paid, free]);
    proxy.wait_millis(2);
    assert_eq!(proxy.code(paid), "queue_timeout");
    proxy.wait_millis(2500);
    proxy.drain();
    assert_eq!(proxy.started.last(), Some(&free));
    proxy.assert_idle();
}

#[test]
fn a_class_waits_while_running_requests_fill_the_cache() {
    let class = json!({"name": "only", "quantum": 1, "decode_busy_threshold_frac": 0.5});
    let half = CACHE_TOKENS as u32 / 2;
    let mut proxy = Proxy::new(json!({"policy_classes": [class]}), 1);
    let ids = [half, 8, half + 1, 8].map(|tokens| proxy.send(tokens, &[]));
    proxy.first_token(ids[0]);
    proxy.first_token(ids[1]);
    assert_eq!(proxy.waiters(), ids[2..]);
    proxy.finish(ids[0]);
    assert_eq!(
        proxy.waiters(),
        ids[3..],
        "the first grant fills the cache again"
    );
    proxy.drain();
    proxy.assert_idle();
}

#[test]
fn a_replica_over_its_stages_threshold_is_passed_over_and_all_of_them_refuse() {
    let over = CACHE_TOKENS as u32 / 2 + 1;
    for (threshold, ends_with_prefill) in [
        (json!({"active_decode_blocks": 0.5}), false),
        (json!({"active_prefill_tokens_frac": 1}), true),
    ] {
        let role = json!({"type": "random", "busy_threshold": threshold});
        let mut proxy = Proxy::new(json!({"worker_selection": {"aggregated": role}}), 2);
        let long = proxy.send(over, &[]);
        let short = [(); 8].map(|()| proxy.send(8, &[]));
        assert!(short.iter().all(|id| proxy.slot(*id) != proxy.slot(long)));
        proxy.send(over, &[]);
        let refused = proxy.send(8, &[]);
        assert_eq!(proxy.code(refused), "selection_failed");
        proxy.first_token(long);
        let next = proxy.send(8, &[]);
        assert_eq!(proxy.running.contains_key(&next), ends_with_prefill);
    }
}

#[test]
fn a_class_that_queues_waits_for_a_replica_to_fall_below_its_stages_threshold() {
    let role = json!({"type": "default", "busy_threshold": {"active_decode_blocks": 0}});
    let class = json!({"name": "only", "quantum": 1, "prefill_busy_threshold": 1000});
    let settings = json!({"worker_selection": {"aggregated": role}, "policy_classes": [class]});
    let mut proxy = Proxy::new(settings, 1);
    let [first, second] = [(); 2].map(|()| proxy.send(8, &[]));
    proxy.wait_millis(100);
    assert_eq!((proxy.waiters(), proxy.rig.tap.grants), (vec![second], 0));
    proxy.finish(first);
    assert!(proxy.running.contains_key(&second));
}

#[test]
fn each_stage_gets_the_policy_that_is_selected_for_it() {
    let instance = "instances: [{name: mine, type: dynamo-two-tier-cost-fn}]";
    for (selection, expected) in [
        (
            "aggregated: dynamo-two-tier-cost-fn",
            ["two-tier", "kv-cost", "kv-cost"],
        ),
        (
            "prefill: {type: kvcr}, decode: dynamo-sticky-min-load",
            ["kv-cost", "kv-cost", "session-aware"],
        ),
        (
            &format!("prefill: mine, decode: random, {instance}"),
            ["kv-cost", "two-tier", "random"],
        ),
        (
            &format!("default: mine, decode: default, {instance}"),
            ["two-tier", "two-tier", "kv-cost"],
        ),
        ("aggregated: thunderagent", ["eta", "kv-cost", "kv-cost"]),
        (instance, ["eta"; 3]),
    ] {
        let settings = format!("worker_selection: {{{selection}}}");
        assert_eq!(policies(&settings), expected, "{selection}");
        assert_eq!(pool(&settings).policy.name(), expected[0]);
        assert_eq!(
            policies(&format!("policy: random, {settings}")),
            ["random"; 3]
        );
    }
}

#[test]
fn the_routers_weights_are_defaults_for_the_cost_formula() {
    let router =
        "router: {host_cache_hit_weight: 0.5, disk_cache_hit_weight: 0.5, use_kv_events: false}";
    let params = "{disk_cache_hit_weight: 0.125}";
    let expected = pool(
        "policy: kv-cost, policy_params: {host_cache_hit_weight: 0.5, disk_cache_hit_weight: 0.125}",
    );
    for settings in [
        format!(
            "worker_selection: {{aggregated: {{type: dynamo-default-cost-fn, parameters: {params}}}}}"
        ),
        format!("policy: kv-cost, policy_params: {params}"),
    ] {
        let config = parse(&format!("{router}, {settings}")).unwrap();
        assert_eq!(config.warnings(), [""; 0]);
        let pool = &config.pools[0];
        assert_eq!(pool.policy, expected.policy);
        let replica = serde_json::from_value(json!({"url": "http://a"})).unwrap();
        assert_eq!(
            pool.complete(replica).kv_events,
            Some(KvEvents::Advertised(false))
        );
    }
}

#[test]
fn a_sticky_session_starts_on_the_least_loaded_replica_and_stays_until_it_is_idle() {
    let role = json!({"type": "dynamo-sticky-min-load", "parameters": {"max_idle_secs": 2}});
    let mut proxy = Proxy::new(json!({"worker_selection": {"aggregated": role}}), 8);
    let join = |proxy: &mut Proxy, session: &str| {
        let id = proxy.route(prompt(&[(1, 8)]), &[("x-dynamo-session-id", session)]);
        proxy.slot(id)
    };
    let homes = Vec::from_iter((0..8).map(|session| join(&mut proxy, &session.to_string())));
    assert!((0..8).all(|slot| proxy.load(slot) == 1));
    assert!((0..3).all(|_| join(&mut proxy, "0") == homes[0]));
    proxy.wait_millis(3000);
    assert_ne!(join(&mut proxy, "0"), homes[0]);
}

#[test]
fn whatever_has_no_effect_is_named_in_a_warning() {
    for (settings, expected) in [
        (
            "router: {router_ttl_secs: 60}",
            "router.router_ttl_secs is ignored",
        ),
        (
            "router: {shared_cache_type: hicache}",
            "router.shared_cache_type is ignored",
        ),
        (
            "router: {router_assume_kv_reuse: false}",
            "router.router_assume_kv_reuse is ignored",
        ),
        (
            "router: {host_cache_hit_weight: 1}",
            "only the policy `kv-cost`",
        ),
        ("router: {router_replica_sync: true}", "`peers`"),
        (
            "router: {use_kv_events: false}, kv_events: {port: 1}",
            "router.use_kv_events is ignored",
        ),
        (
            "worker_selection: {aggregated: mine}",
            "aggregated: \"mine\" is ignored",
        ),
        (
            "worker_selection: {prefill: default, encode: default}",
            "encode is ignored",
        ),
        (
            "worker_selection: {prefill: default}, policy: eta",
            "the pool sets `policy`",
        ),
        (
            "worker_selection: {decode: {type: kvcr, parameters: {shared_cache_multiplier: 0.5}}}",
            "decode: shared_cache_multiplier is ignored",
        ),
        (
            "request_classifier: {type: thunderagent, parameters: {pause_target: 0.5}}",
            "its parameters are ignored",
        ),
    ] {
        let warnings = parse(settings).unwrap().warnings();
        assert!(
            warnings.len() == 1 && warnings[0].contains(expected),
            "{warnings:?}"
        );
    }
    let as_it_is = "router: {serve_indexer: false, shared_cache_type: none, router_predicted_ttl_secs: null, use_kv_events: true}";
    assert_eq!(parse(as_it_is).unwrap().warnings(), [""; 0]);
}

#[test]
fn each_mistake_is_named() {
    let class = |keys: &str| format!("policy_classes: [{{name: c, quantum: 1, {keys}}}]");
    let role = |keys: &str| format!("worker_selection: {{decode: {{{keys}}}}}");
    for (settings, expected) in [
        ("policy_classes: [{name: a, quantum: 1}, {name: b, quantum: 1}]".into(), "default_policy_class: is required"),
        (format!("default_policy_class: x, {}", class("")), "\"x\" is unknown"),
        ("default_policy_class: c".into(), "needs policy_classes"),
        (format!("default_policy_class: c, default_policy_family: f, uncached_isl_buckets: [], {}", class("")), "is for a profile without families"),
        (class("policy_family: f, cache_bucket: b"), "add it to uncached_isl_buckets"),
        (class("slo_ttft_ms: 0"), "policy_classes[0].slo_ttft_ms: "),
        (class("queue_policy: wspt, controlled_delay: true"), "controlled_delay: needs"),
        (class("slo_ttft_ms: 1200001, controlled_delay: true"), "slo_ttft_ms: no request waits"),
        (class("decode_busy_threshold_frac: -1"), "decode_busy_threshold_frac: must be"),
        ("router: {use_kv_event: true}".into(), "did you mean `use_kv_events`"),
        ("router: {use_kv_events: 1}".into(), "use_kv_events: must be a boolean"),
        ("router: {host_cache_hit_weight: -1}".into(), "host_cache_hit_weight: must be a number from 0"),
        ("request_classifier: {type: tiers}".into(), "request_classifier.type: Warmpath cannot run"),
        ("worker_selection: {agregated: default}".into(), "did you mean `aggregated`"),
        (role("type: default, parameters: {temperature: 1}"), "worker_selection.decode.parameters.temperature: unknown key"),
        (role("type: dynamo-two-tier-cost-fn, parameters: {balance_rel_threshold: 0.5}"), "balance_rel_threshold: must be 1"),
        (role("type: dynamo-sticky-min-load, parameters: {max_idle_secs: 0}"), "parameters.max_idle_secs: "),
        (role("type: default, busy_threshold: {active_decode_blocks: 2}"), "busy_threshold.active_decode_blocks: must be"),
        ("worker_selection: {decode: i, instances: [{name: i, type: kvcr}, {name: i, type: kvcr}]}".into(), "two are named"),
    ] {
        let error = parse(&settings).unwrap_err();
        assert!(error.contains(expected), "{settings}: {error}");
    }
}
