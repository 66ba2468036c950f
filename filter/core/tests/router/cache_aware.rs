//! SGLang's worked examples 1 to 11, each with its variants.

use rand::SeedableRng;
use serde_json::{Value, json};
use warmpath_core::config::Config;
use warmpath_core::model::messages::{FullLoad, LoadReport};
use warmpath_core::policy::{CacheAware, Candidate, Ground};
use warmpath_core::{Request, Rng};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

/// An engine such as `d112 u5000 w4 100ms`: its depth, waiting uncached tokens, waiting requests and queue time.
fn engine(description: &str, tokens: u32, blocks: u32) -> Candidate {
    let figure = |prefix, suffix| {
        let mut words = description.split(' ');
        words.find_map(|word| {
            word.strip_prefix(prefix)?
                .strip_suffix(suffix)?
                .parse::<u32>()
                .ok()
        })
    };
    let mut engine = Candidate::default();
    engine.cached_tokens = tokens * figure("d", "").unwrap().min(blocks) / blocks;
    engine.is_capped = description.contains("capped");
    let full = FullLoad {
        waiting_uncached_tokens: figure("u", "").unwrap_or(0).into(),
        queue_millis: figure("", "ms").map(Into::into),
        ..FullLoad::default()
    };
    let report = LoadReport {
        waiting: figure("w", "").unwrap_or(0).into(),
        full: Some(full),
        ..LoadReport::default()
    };
    engine.report = Some(report).filter(|_| !description.contains("silent"));
    engine
}

/// Every seed must give `expected`.
#[track_caller]
fn assert_sized(params: &Value, (tokens, blocks): (u32, u32), engines: &[&str], expected: &str) {
    let policy: CacheAware = serde_json::from_value(params.clone()).unwrap();
    let group = Vec::from_iter(
        engines
            .iter()
            .map(|description| engine(description, tokens, blocks)),
    );
    let mut request = Request::default();
    request.tokens = tokens;
    for seed in 0..8 {
        let (pick, ground) = policy.choose(&request, &group, &mut Rng::seed_from_u64(seed));
        let name = char::from(b'A' + pick.0 as u8);
        let found = match ground {
            _ if group[pick.0].is_capped => "503".into(),
            Ground::CacheCandidate => format!("{name} hit"),
            Ground::SaturationPin => format!("{name} pin"),
            Ground::NoCacheCandidate => format!("{name} miss"),
        };
        assert_eq!(found, expected);
    }
}

#[track_caller]
fn assert_with(params: &Value, engines: &[&str], expected: &str) {
    assert_sized(params, (8192, 128), engines, expected);
}

#[track_caller]
fn assert_picks(engines: &[&str], expected: &str) {
    assert_with(&json!({}), engines, expected);
}

#[test]
fn examples_1_and_2_a_holder_must_qualify() {
    assert_picks(&["d16 u500", "d0"], "A hit");
    assert_picks(&["d15 u500", "d0"], "B miss");
    assert_with(
        &json!({"cache_affinity_min_match_ratio": 0.25}),
        &["d16 u500", "d0"],
        "B miss",
    );
    assert_sized(&json!({}), (1025, 17), &["d16 u500", "d0"], "B miss");
    assert_sized(&json!({}), (1025, 17), &["d999 u500", "d0"], "A hit");
}

#[test]
fn examples_3_and_4_the_margin_and_the_guard() {
    assert_picks(&["d112 u5000", "d96"], "B hit");
    assert_picks(&["d112 u5000", "d95"], "A hit");
    assert_picks(&["d112 u1024", "d104"], "A hit");
    assert_picks(&["d112 u1025", "d104"], "B hit");
    assert_picks(&["d112 u6000", "d104 u4000"], "A hit");
    assert_picks(&["d112 u6001", "d104 u4000"], "B hit");
}

#[test]
fn example_5_the_tournament_visits_each_once() {
    let engines = ["d112 u2000", "d108 u1200", "d104 u400"];
    assert_picks(&engines, "C hit");
    assert_picks(&["d0", engines[1], engines[2]], "B hit");
    assert_with(
        &json!({"cache_candidate_min_workers": 2}),
        &engines,
        "A hit",
    );
}

#[test]
fn examples_6_and_7_the_guard_needs_reports() {
    assert_picks(&["d112 u5000", "d104", "d32 silent"], "A hit");
    assert_picks(&["d112 u5000", "d104"], "B hit");
    let timed = ["d112 u5000 100ms", "d104 u1000 50ms"];
    assert_with(&json!({"pressure_abs_threshold_ms": 200}), &timed, "A hit");
    assert_picks(&timed, "B hit");
}

#[test]
fn examples_8_and_9_the_soft_queue_gate() {
    let limit = json!({"worker_queue_limit": 4});
    assert_with(&limit, &["d112 w4", "d32 w3", "d0"], "B hit");
    assert_with(&limit, &["d112 w4", "d0 w3", "d0"], "C miss");
    assert_with(&limit, &["d112 u9000 w6", "d32 u3000 w5", "d0 w5"], "A pin");
    assert_with(
        &limit,
        &["d112 u9000 w6", "d32 u3000 w5", "d0 silent"],
        "C miss",
    );
    assert_with(
        &limit,
        &["d112 u9000 w6 capped", "d32 u3000 w5 capped", "d0 w5"],
        "503",
    );
}

#[test]
fn example_10_the_floor_pin() {
    let floor = json!({"worker_queue_limit": 4, "saturation_queue_floor": 2});
    for (third, expected) in [
        ("d0 w2", "B pin"),
        ("d0 w1", "C miss"),
        ("d0 silent", "B pin"),
    ] {
        assert_with(&floor, &["d112 u9000 w6", "d32 u3000 w5", third], expected);
    }
}

#[test]
fn example_11_a_rejection_is_hard() {
    assert_picks(&["d112 capped", "d0"], "503");
    assert_picks(&["d112 capped", "d32"], "B hit");
    assert_picks(&["d0 capped", "d0 u100"], "503");
}

#[test]
fn pressures_that_form_a_cycle_still_give_a_pick() {
    assert_picks(&["d64 10ms u3000", "d64 20ms u1000", "d64 u2000"], "B hit");
}

#[test]
fn a_parameter_out_of_range_is_an_error() {
    for (params, phrase) in [
        (
            json!({"cache_candidate_ratio": 2}),
            "cache_candidate_ratio must be",
        ),
        (
            json!({"cache_candidate_min_workers": 33}),
            "cache_candidate_min_workers must be",
        ),
        (json!({"pressure_rel_threshold": 1}), "above 1"),
        (
            json!({"saturation_queue_floor": 0}),
            "needs a worker_queue_limit",
        ),
        (
            json!({"saturation_queue_floor": 3, "worker_queue_limit": 2}),
            "needs a worker_queue_limit",
        ),
        (
            json!({"indexer": {"endpoint": "indexer:50051"}}),
            "starts with http://",
        ),
        (
            json!({"presure_guard": false}),
            "did you mean `pressure_guard`",
        ),
    ] {
        let document =
            json!({"replicas": ["http://r"], "policy": "cache-aware", "policy_params": params});
        let error = Config::from_document(&document).unwrap_err().to_string();
        assert!(
            error.starts_with("policy_params") && error.contains(phrase),
            "{error}"
        );
    }
}
