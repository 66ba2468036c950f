//! Gates as they are written, and the budgets that their readings give. Numbers are those of llm-d's worked examples.

use std::time::Duration;

use proptest::prelude::*;
use serde_json::{Value, json};
use warmpath_core::config::Config;
use warmpath_core::config::gate::{Check, Limit, Meter, Reduce, promql};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::seeded;

pub fn gate(kind: &str, params: Value) -> Value {
    json!({"gate_type": kind, "gate_params": params})
}

fn read(gate: Value) -> Result<Vec<Check>, String> {
    let document =
        json!({"replicas": ["http://r"], "prometheus": {"url": "http://p"}, "gate": gate});
    let config = Config::from_document(&document).map_err(|error| error.to_string())?;
    Ok(config.pools[0].admission.gates.checks().to_vec())
}

fn check(kind: &str, params: Value) -> Check {
    read(gate(kind, params)).unwrap().remove(0)
}

fn meter(kind: &str, params: Value) -> Meter {
    check(kind, params).meter().unwrap().clone()
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-9, "{found} is not {expected}");
}

#[test]
fn examples_1_to_4_the_saturation_gate() {
    let gate = meter(
        "prometheus-saturation",
        json!({"pool": "p", "max_concurrency": 10}),
    );
    for (saturation, budget, admissions) in [(0.3, 0.5, 5), (0.8, 0.0, 0), (0.75, 0.05, 1)] {
        assert_near(gate.budget(Some(1.0 - saturation)), budget);
        assert_eq!(gate.admissions(Some(1.0 - saturation), 1), admissions);
    }
    assert_near(gate.budget(None), 1.0);
    let cautious = meter(
        "prometheus-saturation",
        json!({"pool": "p", "fallback": "0.75"}),
    );
    assert_near(cautious.budget(None), 0.25);
}

#[test]
fn examples_5_to_7_and_20_the_budget_gate() {
    let gate = |full, baseline| {
        meter(
            "prometheus-budget",
            json!({"pool": "p", "max_concurrency": full, "baseline": baseline}),
        )
    };
    assert_near(gate(50, 0.125).budget(Some(0.75)), 0.625);
    assert_eq!(gate(50, 0.125).admissions(Some(0.75), 4), 125);
    assert_near(gate(64, 0.25).budget(Some(0.75)), 0.5);
    assert_eq!(gate(64, 0.25).admissions(Some(0.25), 2), 0);
    assert_eq!(gate(100, 0.05).admissions(Some(1.0 - 95.0 / 100.0), 8), 0);
}

#[test]
fn a_reading_that_is_no_number_gives_the_fallback() {
    let gate = meter("prometheus-query", json!({"query": "q", "fallback": 0.25}));
    for reading in [
        None,
        Some(f64::NAN),
        Some(f64::INFINITY),
        Some(f64::NEG_INFINITY),
    ] {
        assert_near(gate.budget(reading), 0.25);
    }
    for rule in [Reduce::Min, Reduce::Max, Reduce::Mean, Reduce::Sum] {
        assert!(rule.apply(&[0.5, f64::NAN]).unwrap().is_nan());
        assert_eq!(rule.apply(&[]), None);
    }
}

#[test]
fn the_queries_take_llm_ds_present_names_or_its_older_ones() {
    assert_eq!(
        check("prometheus-saturation", json!({"pool": "P"})).queries(),
        [
            r#"1 - (llm_d_epp_flow_control_pool_saturation{inference_pool="P"} or inference_extension_flow_control_pool_saturation{inference_pool="P"})"#
        ]
    );
    let budget = check(
        "prometheus-budget",
        json!({"pool": "P", "namespace": "n", "max_concurrency": 2.5}),
    );
    assert_eq!(
        budget.queries()[1],
        r#"1 - (avg(llm_d_epp_per_endpoint_queue_size{name="P",namespace="n"}) or avg(inference_pool_per_pod_queue_size{name="P",namespace="n"})) / 2.5"#,
    );
    assert_eq!(
        (&*budget.closes_at(), &*budget.in_an_outage()),
        ("2.375 requests for each pod", "closed")
    );
    let huge = check(
        "prometheus-budget",
        json!({"pool": "P", "max_concurrency": 1_000_000}),
    );
    assert!(huge.queries()[1].ends_with("/ 1e+06"));
}

#[test]
fn the_readiness_gate_is_closed_in_an_outage_unless_it_fails_open() {
    let params = json!({"pool": "P", "namespace": "n", "min_ready_endpoints": "2"});
    assert_eq!(
        check("inference-pool-ready", params).to_string(),
        r#"gate inference-pool-ready closes at fewer than 2 ready endpoints; in an outage: closed; reads (max(llm_d_epp_ready_endpoints{name="P",namespace="n"}) or max(inference_pool_ready_pods{name="P",namespace="n"})) >= bool 2"#
    );
    for (fail_open, budget) in [
        (json!(true), 1.0),
        (json!("true"), 1.0),
        (json!("False"), 0.0),
    ] {
        let gate = meter(
            "inference-pool-ready",
            json!({"pool": "P", "fail_open": fail_open}),
        );
        assert_eq!(
            [None, Some(0.0), Some(1.0)].map(|reading| gate.budget(reading)),
            [budget, 0.0, 1.0]
        );
    }
    let vague = gate(
        "inference-pool-ready",
        json!({"pool": "P", "fail_open": "maybe"}),
    );
    assert!(
        read(vague)
            .unwrap_err()
            .ends_with("fail_open: must be true or false")
    );
}

#[test]
fn a_leased_rate_and_a_scraped_budget_say_when_they_close() {
    assert_eq!(
        check(
            "redis-leased-rate",
            json!({"address": "r:1", "control_key": "k"})
        )
        .to_string(),
        r#"gate redis-leased-rate closes at the rate that is leased to pool_id "default", with bursts of 1 s; in an outage: closed; reads k and k:state at r:1"#
    );
    let scrape = json!({"url": "http://e", "metric": "free", "value_type": "budget", "max_count_per_pod": 8, "baseline": 0.25});
    assert_eq!(
        check("endpoint-scrape", scrape).closes_at(),
        "a value of 2 for each pod"
    );
}

#[test]
fn an_sql_quota_warns_unless_redis_shares_its_counts() {
    for (address, count) in [(None, 1), (Some("r:1"), 0)] {
        let gate = gate("sql-quota", json!({"limit": 1, "address": address}));
        let document = json!({"discovery": "api", "trust_hints": true, "gate": gate});
        let warnings = Config::from_document(&document).unwrap().warnings();
        assert_eq!(warnings.len(), count);
        assert!(
            warnings
                .iter()
                .all(|warning| warning.contains("not in Postgres"))
        );
    }
}

#[test]
fn example_12_label_values_are_quoted() {
    let matchers = [("namespace", "prod"), ("name", r#"a"b\c"#)];
    assert_eq!(
        promql::selector("m", &matchers.into()),
        r#"m{name="a\"b\\c",namespace="prod"}"#
    );
    assert_eq!(promql::selector("m", &[].into()), "m");
    let odd = [("l", "\n\t\x01é'\u{200b}\u{e0001}")];
    assert_eq!(
        promql::selector("m", &odd.into()),
        r#"m{l="\n\t\x01é'\u200b\U000e0001"}"#
    );
}

#[test]
fn parameters_may_be_text_and_empty_ones_take_their_defaults() {
    let quota = json!({"address": "redis:6379", "limit": 5, "window": "1h30m"});
    let structured = gate(
        "composite",
        json!({"gates": [gate("wait-on-refuse", json!({"gate": gate("redis-quota", quota)}))]}),
    );
    let quota = json!({"address": "redis:6379", "limit": "5", "window": "1.5h", "mode": "", "prefix": null});
    let inner = gate(
        "wait-on-refuse",
        json!({"gate": gate("redis-quota", quota).to_string()}),
    );
    let as_text = gate("composite", json!({"gates": json!([inner]).to_string()}));
    let checks = read(structured).unwrap();
    assert_eq!(checks, read(as_text).unwrap());
    assert!(checks[0].waits);
    assert_eq!(checks[0].quota().unwrap().window, Duration::from_secs(5400));
    assert_eq!(read(json!({"gate_type": "constant"})), Ok(vec![]));
}

#[test]
fn every_check_has_a_name_of_its_own() {
    let limit = |limit| gate("local-max-concurrency", json!({"limit": limit}));
    let mut named = limit(3);
    named["name"] = json!("cap");
    let checks = read(gate(
        "composite",
        json!({"gates": [limit(1), limit(2), named]}),
    ))
    .unwrap();
    let found = Vec::from_iter(checks.iter().map(|check| (&*check.name, &check.limit)));
    assert_eq!(
        found,
        [
            ("local-max-concurrency", &Limit::Concurrency(1)),
            ("local-max-concurrency-2", &Limit::Concurrency(2)),
            ("cap", &Limit::Concurrency(3)),
        ]
    );
}

#[test]
fn a_mistake_is_an_error_that_names_its_place() {
    let quota = |key: &str, value: Value| {
        let mut params = json!({"address": "r:1", "limit": 1});
        params[key] = value;
        gate("redis-quota", params)
    };
    let nested = (0..8).fold(json!({"gate_type": "constant"}), |inner, _| {
        gate("wait-on-refuse", json!({"gate": inner}))
    });
    for (gate, phrase) in [
        (
            json!({"gate_type": "prometheus-saturaton"}),
            "did you mean `prometheus-saturation`",
        ),
        (json!({"gate_type": ""}), "gate_type: is required"),
        (
            json!({"gate_type": "constant", "gate_parms": {}}),
            "did you mean `gate_params`",
        ),
        (json!("constant"), "must be a map"),
        (gate("constant", json!({"limit": 1})), "takes no parameters"),
        (
            quota("mode", json!("concurency")),
            "gate_params.mode: unknown value `concurency`",
        ),
        (
            quota("gating_mode", json!("block")),
            "did you mean `blocking`",
        ),
        (quota("limt", json!(1)), "did you mean `limit`"),
        (quota("limit", json!(1.5)), "limit: must be a whole number"),
        (quota("limit", json!(0)), "limit: must be a whole number"),
        (quota("window", json!("soon")), "window: must be a duration"),
        (quota("window", json!("0s")), "window: must be from 1ms"),
        (
            quota("address", json!("u:secret@r:1")),
            "credentials and TLS go under `redis`",
        ),
        (quota("address", Value::Null), "address: is required"),
        (quota("attribute", json!("a b")), "the name of a header"),
        (
            gate("prometheus-budget", json!({"pool": "p", "baseline": 1})),
            "baseline: must be a number from 0 to below 1",
        ),
        (
            gate("prometheus-query", json!({"query": "q", "fallback": "NaN"})),
            "fallback: must be a number",
        ),
        (
            gate(
                "endpoint-scrape",
                json!({"url": "file:///m", "metric": "m"}),
            ),
            "url: must be an http",
        ),
        (
            gate(
                "endpoint-scrape",
                json!({"url": "http://h", "metric": "m", "pods_url": "http://h"}),
            ),
            "pods_metric: is required",
        ),
        (
            gate("composite", json!({"gates": [{"gate_type": "x"}]})),
            "gate_params.gates[0].gate_type: unknown",
        ),
        (
            gate("composite", json!({"gates": "[{"})),
            "gates: must be a map or a list",
        ),
        (
            gate(
                "tier-priority-admission",
                json!({"saturation_gate": "redis"}),
            ),
            "saturation_gate_params.address: is required",
        ),
        (nested, "may nest 8 deep"),
    ] {
        let error = read(gate).unwrap_err();
        assert!(
            error.starts_with("gate: ") && error.contains(phrase),
            "{error}"
        );
        assert!(!error.contains("secret"), "{error}");
    }
}

#[test]
fn a_query_needs_a_server_that_only_the_document_names() {
    let mut document =
        json!({"replicas": ["http://r"], "gate": gate("prometheus-query", json!({"query": "q"}))});
    assert!(
        Config::from_document(&document)
            .unwrap_err()
            .to_string()
            .contains("--prometheus-url")
    );
    document["prometheus"] = json!({"gcp_project": "my-project"});
    let pool = Config::from_document(&document).unwrap().pools.remove(0);
    assert_eq!(
        pool.prometheus.url().unwrap(),
        "https://monitoring.googleapis.com/v1/projects/my-project/location/global/prometheus"
    );
    assert!(
        pool.with_settings(&json!({"prometheus": {"url": "http://other"}}))
            .is_err()
    );
    document["prometheus"] = json!({"gcp_project": "a/../b"});
    assert!(Config::from_document(&document).is_err());
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_tenants_name_stays_within_its_part_of_a_key(name in "\\PC*|[a:%*\n ]*") {
        let key = check("token-quota", json!({"limit": 1})).quota().unwrap().key(&name);
        let parts = Vec::from_iter(key.split(':'));
        prop_assert_eq!((parts.len(), parts[3]), (4, "v1-tokens-60000ms"));
        prop_assert_eq!(percent_encoding::percent_decode_str(parts[2]).decode_utf8().unwrap(), name);
    }

    #[test]
    fn a_label_value_cannot_end_its_string(value in "\\PC*|[\"\\\\}\n\r a]*") {
        let selector = promql::selector("m", &[("l", &*value)].into());
        let inside = selector.strip_prefix("m{l=\"").unwrap().strip_suffix("\"}").unwrap();
        let bare = inside.replace("\\\\", "").replace("\\\"", "");
        prop_assert!(!bare.contains(['"', '\n']) && !bare.ends_with('\\'));
    }
}
