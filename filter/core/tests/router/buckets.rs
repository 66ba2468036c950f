//! Buckets, their caps and their prefix sources. Numbers are those of SGLang's worked examples.

use serde_json::{Value, json};
use warmpath_core::config::Config;
use warmpath_core::model::messages::{
    FullLoad, LoadReport, Matches, Readings, SourceMatch, ToFilterKind,
};
use warmpath_core::{Request, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Hints, Proxy, worker_of};
use crate::rig::prompt;

/// A bucket of the one replica in `slot`.
fn bucket(id: &str, slot: u32, mut more: Value) -> Value {
    (more["id"], more["plain"]["engines"]) = (id.into(), json!([format!("HTTP://R{slot}/")]));
    more
}

fn sized(tokens: u32, max_tokens: u32) -> Request {
    let mut request = prompt(&[(1, tokens)]);
    request.max_tokens = Some(max_tokens);
    request
}

#[test]
fn example_14_the_order_of_buckets() {
    let order = |mode: &str, max_tokens, hints: Hints<'_>| {
        let buckets = [
            bucket("x", 2, json!({})),
            bucket(
                "m",
                1,
                json!({"max_input_tokens": 16384, "max_context_tokens": 32768, "ttft_ms": 100}),
            ),
            bucket(
                "s",
                0,
                json!({"max_input_tokens": 4096, "max_context_tokens": 8192, "ttft_ms": 400}),
            ),
        ];
        let settings = json!({"buckets": buckets, "ttft_slo": mode, "policy": "round-robin", "admission": {"max_inflight_requests": 1}});
        let mut proxy = Proxy::new(settings, 3);
        for _ in 0..4 {
            proxy.route(sized(4096, max_tokens), hints);
        }
        assert_eq!(proxy.code(4), "selection_failed");
        String::from_iter(
            proxy
                .started
                .iter()
                .map(|id| ['s', 'm', 'x'][usize::from(proxy.slot(*id))]),
        )
    };
    let target = [("x-sgl-ttft-slo-ms", "200")];
    assert_eq!(order("Disabled", 4096, &target), "smx");
    assert_eq!(order("SloFirst", 4097, &[]), "mx");
    assert_eq!(order("SloFirst", 4096, &target), "msx");
    assert_eq!(order("best_effort", 4096, &target), "sxm");
}

#[test]
fn what_no_bucket_can_take_is_refused_for_its_cause() {
    let buckets = [
        bucket("short", 0, json!({"max_input_tokens": 100})),
        bucket("long", 7, json!({"min_input_tokens": 200})),
    ];
    let mut proxy = Proxy::new(
        json!({"buckets": buckets, "tps_slo": "slo_first", "policy": "round-robin"}),
        1,
    );
    let ids = [
        proxy.send(150, &[]),
        proxy.send(8, &[("x-sgl-tps-slo", "inf")]),
        proxy.send(300, &[]),
    ];
    let found = ids.map(|id| (proxy.refused[&id].status(), proxy.code(id)));
    assert_eq!(
        found,
        [
            (400, "no_bucket"),
            (400, "invalid_slo"),
            (503, "no_replica")
        ]
    );
    assert!(proxy.refused[&3].to_string().contains("plain"));
    let ignored = proxy.send(8, &[("x-sgl-ttft-slo-ms", "soon")]);
    assert_eq!(proxy.slot(ignored), 0);
}

#[test]
fn a_class_that_queues_waits_for_any_of_its_buckets_and_holds_up_no_other() {
    let buckets = [
        bucket("short", 0, json!({"max_input_tokens": 100})),
        bucket("spill", 1, json!({"max_input_tokens": 150})),
        bucket("long", 2, json!({"min_input_tokens": 200})),
    ];
    let mut proxy = Proxy::new(
        json!({"buckets": buckets, "admission": {"max_inflight_requests": 1}}),
        3,
    );
    let ids = [8, 8, 8, 8, 300].map(|tokens| proxy.send(tokens, &[]));
    proxy.wait_millis(15);
    assert_eq!((proxy.waiters(), proxy.slot(ids[4])), (vec![3, 4], 2));
    proxy.finish(2);
    proxy.wait_millis(15);
    assert_eq!((proxy.waiters(), proxy.slot(3)), (vec![4], 1));
    proxy.drain();
    proxy.wait_millis(15);
    proxy.drain();
    proxy.assert_idle();
}

#[test]
fn a_waiter_gets_a_replica_that_joins_its_bucket() {
    let mut proxy = Proxy::new(json!({"buckets": [bucket("only", 1, json!({}))]}), 1);
    let id = proxy.send(8, &[]);
    proxy.publish(|members| {
        let mut joining = members[0].clone();
        (joining.slot, joining.url) = (1, "http://r1:80".into());
        members.push(joining);
    });
    proxy.wait_millis(15);
    assert_eq!(proxy.slot(id), 1);
}

#[test]
fn each_cap_rejects_at_its_limit_until_the_report_is_stale() {
    let full = FullLoad {
        total_tokens: 4,
        waiting_uncached_tokens: 5,
        used_tokens: 1,
        ..FullLoad::default()
    };
    for (cap, load) in [
        ("max_running_requests", 2),
        ("max_waiting_requests", 3),
        ("max_kv_tokens", 4),
        ("max_pending_prefill_tokens", 5),
    ] {
        for limit in [load, load + 1] {
            let mut proxy = Proxy::new(
                json!({"policy": "cache-aware", "admission": {cap: limit}}),
                1,
            );
            let report = LoadReport {
                as_of_nanos: proxy.rig.now.as_nanos(),
                running: 2,
                waiting: 3,
                full: Some(full),
            };
            proxy.set_readings(Readings {
                reports: [(0, report)].into(),
                ..Readings::default()
            });
            let fresh = proxy.send(8, &[]);
            assert_eq!(proxy.refused.contains_key(&fresh), limit == load, "{cap}");
            proxy.wait_millis(5001);
            let stale = proxy.send(8, &[]);
            assert_eq!(proxy.slot(stale), 0);
        }
    }
}

/// Two buckets share an indexer, which answers with `source`.
fn through_the_indexer(in_flight: usize, source: Option<SourceMatch>) -> (Proxy, RequestId) {
    let mut proxy = Proxy::new(
        json!({
            "buckets": [bucket("a", 0, json!({})), bucket("b", 1, json!({}))],
            "policy": "cache-aware",
            "policy_params": {"indexer": {"endpoint": "http://indexer:1"}},
            "admission": {"max_inflight_requests": 8},
        }),
        2,
    );
    (0..in_flight).for_each(|_| _ = proxy.send(8, &[]));
    let mut request = sized(8000, 1);
    request.body = Some(b"{}".into());
    let id = proxy.route(request, &[]);
    let indexer = proxy.rig.config.pools[0]
        .policy
        .build()
        .indexer()
        .unwrap()
        .id();
    let sources = source.map(|source| (indexer, source)).into_iter().collect();
    let matches = Matches {
        pool: "default".into(),
        request: id,
        tokens: Some(8192),
        sources,
    };
    assert_eq!(proxy.waiters(), [id]);
    proxy.rig.workers[worker_of(id)].receive(ToFilterKind::Matches(matches), proxy.rig.now);
    proxy.settle();
    assert_eq!(proxy.reported().lookups, 1);
    (proxy, id)
}

#[test]
fn example_12_buckets_share_one_query() {
    let held = SourceMatch {
        tokens: [(0, 7168)].into(),
        failure: None,
    };
    for (in_flight, source, slot, cached) in [
        (8, Some(held.clone()), 1, 0),
        (0, Some(held), 0, 7168),
        (0, None, 0, 0),
    ] {
        let (proxy, id) = through_the_indexer(in_flight, source);
        assert_eq!(
            (proxy.slot(id), proxy.reported().predicted_cached_tokens),
            (slot, cached)
        );
    }
    let (proxy, id) = through_the_indexer(
        0,
        Some(SourceMatch {
            failure: Some("Internal".into()),
            ..SourceMatch::default()
        }),
    );
    assert_eq!(
        (proxy.refused[&id].status(), proxy.code(id)),
        (500, "indexer_failed")
    );
}

#[test]
fn without_a_shim_a_lookup_is_a_miss() {
    let mut proxy = Proxy::new(
        json!({"policy": "cache-aware", "policy_params": {"indexer": {"endpoint": "unix:/i"}}}),
        1,
    );
    let mut request = sized(8, 1);
    request.body = Some(b"{}".into());
    let id = proxy.route(request, &[]);
    proxy.stop_shim();
    proxy.wait_millis(100);
    assert_eq!(proxy.slot(id), 0);
}

#[test]
fn a_new_stream_takes_the_unsent_lookups_and_misses_the_others() {
    let params = json!({"indexer": {"endpoint": "unix:/i"}});
    let mut proxy = Proxy::new(json!({"policy": "cache-aware", "policy_params": params}), 1);
    let mut request = sized(8, 1);
    request.body = Some(b"{}".into());
    let sent = proxy.route(request.clone(), &[]);
    let unsent = proxy.arrive(request, &[]);
    proxy.start_shim();
    assert_eq!((proxy.slot(sent), proxy.waiters()), (0, vec![unsent]));
    assert_eq!(proxy.reported().lookups, 1);
}

#[test]
fn a_bucket_that_cannot_work_is_an_error() {
    let staged = json!({"id": "pd", "prefill": {}, "decode": {}});
    for (buckets, phrase) in [
        (json!([{"id": "a"}]), "buckets[0].plain: give either"),
        (
            json!([{"id": "a", "prefill": {}}]),
            "both `prefill` and `decode`",
        ),
        (json!([{"plain": {}}]), "buckets[0].id"),
        (
            json!([staged, staged]),
            "buckets[1].id: another bucket has this id",
        ),
        (json!([staged, {"id": "a", "plain": {}}]), "cannot mix"),
        (
            json!([{"id": "a", "prefill": {}, "decode": {"policy": "cache-aware"}}]),
            "buckets[0].decode.policy",
        ),
        (
            json!([{"id": "a", "plain": {}, "min_input_tokens": 9, "max_context_tokens": 8}]),
            "min_input_tokens: must not exceed",
        ),
        (
            json!([{"id": "a", "plain": {"engine": []}}]),
            "did you mean `engines`",
        ),
    ] {
        let error = Config::from_document(&json!({"replicas": ["http://r"], "buckets": buckets}))
            .unwrap_err();
        assert!(error.to_string().contains(phrase), "{error}");
    }
}
