//! The tiers that narrow the candidates before any policy picks, and the policy `prefix-aware`.

use serde_json::json;
use warmpath_core::model::messages::{Adapters, Nearness, Readings};
use warmpath_core::model::{Slot, adapter_id};
use warmpath_core::{SUBSET, subset};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Hints, PIN, Proxy};
use crate::rig::{RigExt, for_model, prompt, request};

const POLICIES: [&str; 6] = [
    "eta",
    "power-of-two",
    "least-request",
    "round-robin",
    "kv-cost",
    "prefix-aware",
];
const MULTIPLEXED: &str = "serve_multiplexed_model_id";

/// Ray's default of five requests for each replica.
fn proxy(policy: &str, replicas: u32) -> Proxy {
    Proxy::new(
        json!({"policy": policy, "max_ongoing_requests": 5, "trust_hints": true}),
        replicas,
    )
}

fn place(proxy: &mut Proxy, hints: Hints<'_>) -> Slot {
    let id = proxy.send(8, hints);
    proxy.slot(id)
}

fn load(proxy: &mut Proxy, slot: Slot, requests: usize) {
    for _ in 0..requests {
        place(proxy, &[(PIN, &format!("http://r{slot}"))]);
    }
}

fn set_adapters(proxy: &mut Proxy, limit: Option<u32>, held: &[(u32, &[&str])]) {
    let adapters = held.iter().map(|(slot, names)| {
        let loaded = names.iter().map(|name| adapter_id(name)).collect();
        (*slot, Adapters { loaded, limit })
    });
    proxy.set_readings(Readings {
        adapters: adapters.collect(),
        ..Readings::default()
    });
}

#[test]
fn example_3_counts_are_exact_without_probes_however_old() {
    let mut proxy = proxy("power-of-two", 2);
    load(&mut proxy, 0, 3);
    load(&mut proxy, 1, 1);
    assert_eq!(place(&mut proxy, &[]), 1);
    assert_eq!(proxy.rig.loads()[&1].requests, 2);
    // Ray's cache would have expired, and the request would block on probes.
    (0..101).for_each(|_| proxy.wait_millis(100));
    proxy.auto_settle = false;
    assert_eq!(place(&mut proxy, &[]), 1);
}

#[test]
fn example_4_the_node_then_the_zone_then_everyone_without_a_pause() {
    for policy in POLICIES {
        for replicas in [3, 100] {
            let mut proxy = proxy(policy, replicas);
            proxy.publish(|members| {
                members[1].set_nearness(Nearness::Node);
                members[2].set_nearness(Nearness::Zone);
            });
            let slots = [(); 11].map(|()| place(&mut proxy, &[]));
            assert_eq!(slots[..10], [1, 1, 1, 1, 1, 2, 2, 2, 2, 2], "{policy}");
            assert!(![1, 2].contains(&slots[10]));
        }
    }
}

#[test]
fn a_conversation_stays_with_its_cache_though_another_replica_is_nearer() {
    let mut proxy = Proxy::new(json!({"trust_hints": true}), 2);
    proxy.publish(|members| members[0].set_nearness(Nearness::Node));
    let first = proxy.route(prompt(&[(1, 6400)]), &[(PIN, "http://r1:80")]);
    proxy.finish(first);
    let next = proxy.route(prompt(&[(1, 6400), (2, 64)]), &[]);
    assert_eq!([proxy.slot(next), place(&mut proxy, &[])], [1, 0]);
}

#[test]
fn a_busy_local_replica_gives_way_to_an_idle_remote_one() {
    let mut proxy = Proxy::new(json!({}), 2);
    proxy.publish(|members| members[0].set_nearness(Nearness::Node));
    let long = proxy.send(50_000, &[]);
    assert_eq!([proxy.slot(long), place(&mut proxy, &[])], [0, 1]);
}

#[test]
fn example_5_holders_first_and_then_the_fewest_models() {
    for policy in POLICIES {
        let start = || {
            let mut proxy = proxy(policy, 3);
            set_adapters(&mut proxy, None, &[(0, &["x", "y"]), (1, &["z"])]);
            proxy
        };
        let mut proxy = start();
        let slots = [(); 6].map(|()| place(&mut proxy, &[(MULTIPLEXED, "x")]));
        assert_eq!(slots, [0, 0, 0, 0, 0, 2], "{policy}");
        assert_eq!(place(&mut start(), &[(MULTIPLEXED, "w")]), 2, "{policy}");
    }
}

#[test]
fn a_burst_for_a_new_adapter_stays_together_and_spreads_once_it_is_popular() {
    for replicas in [3, 100] {
        let mut proxy = Proxy::new(json!({"policy": "least-request"}), replicas);
        let slots = [(); 9].map(|()| place(&mut proxy, &[(MULTIPLEXED, "x")]));
        assert_eq!(slots[..8], [slots[0]; 8]);
        assert_ne!(slots[8], slots[0]);
    }
}

#[test]
fn no_adapter_spreads_past_max_lora_while_a_holder_has_room() {
    let mut proxy = Proxy::new(json!({"policy": "least-request"}), 3);
    set_adapters(&mut proxy, Some(1), &[(0, &["x"]), (1, &["y"]), (2, &[])]);
    assert_eq!(place(&mut proxy, &[(MULTIPLEXED, "new")]), 2);
    assert_eq!(
        [(); 30].map(|()| place(&mut proxy, &[(MULTIPLEXED, "x")])),
        [0; 30]
    );
}

#[test]
fn an_adapter_in_the_body_needs_a_replica_that_lists_it_unless_any_may_load_it() {
    let mut proxy = proxy("least-request", 3);
    proxy
        .rig
        .tap
        .membership
        .adapters
        .insert("sql".into(), "m".into());
    proxy.publish(|members| {
        members[0].models = vec!["other".into()];
        members[2].models.push("sql".into());
    });
    set_adapters(&mut proxy, None, &[(2, &["sql"])]);
    let ids = [(); 6].map(|()| proxy.route(for_model("sql"), &[]));
    assert_eq!((proxy.load(2), proxy.waiters()), (5, vec![ids[5]]));
    let unknown = proxy.route(for_model("unheard"), &[]);
    assert_eq!(proxy.code(unknown), "model_not_found");

    proxy.rig.tap.membership.accepts_unloaded_adapters = true;
    proxy.publish(|_| {});
    assert_eq!(proxy.slot(ids[5]), 1, "only its base's replicas");
    let unknown = proxy.route(for_model("unheard"), &[]);
    assert_eq!(proxy.slot(unknown), 0);
}

#[test]
fn a_prefix_under_one_multiplexed_model_is_cold_under_another() {
    let mut proxy = proxy("eta", 1);
    for (model, cached) in [("x", 0), ("y", 0), ("x", 640)] {
        proxy.route(prompt(&[(1, 640)]), &[(MULTIPLEXED, model)]);
        assert_eq!(proxy.reported().predicted_cached_tokens, cached);
    }
}

#[test]
fn a_subset_limits_a_request_also_while_it_waits_and_when_it_re_enters() {
    let mut proxy = proxy("least-request", 3);
    let hints = [(SUBSET, "127.0.0.1:8002, 10.0.0.9:1")];
    let ids = [(); 6].map(|()| proxy.send(8, &hints));
    assert_eq!((proxy.load(2), proxy.waiters()), (5, vec![ids[5]]));
    assert_ne!(place(&mut proxy, &[]), 2, "others pass it");
    let again = proxy.retry(ids[0]);
    assert_eq!(proxy.slot(again), 2);
    proxy.finish(again);
    assert_eq!(proxy.slot(ids[5]), 2);

    for nothing in ["10.0.0.9", "", "nonsense"] {
        let id = proxy.send(8, &[(SUBSET, nothing)]);
        assert_eq!(proxy.code(id), "no_replica");
    }
    assert_ne!(place(&mut proxy, &[(SUBSET, "127.0.0.1")]), 2);
}

#[test]
fn a_subset_header_needs_trust() {
    let mut proxy = Proxy::new(json!({}), 1);
    assert_eq!(place(&mut proxy, &[(SUBSET, "10.0.0.9")]), 0);
}

#[test]
fn envoys_list_reads_like_a_text() {
    let list = b"\x02\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\x001.2.3.4:5\0\0[::1]:2\0\0";
    assert_eq!(subset(list), "1.2.3.4:5,[::1]:2");
    assert_eq!(subset(b"1.2.3.4:5;x, [0::1]:2"), "[::1]:2");
}

#[test]
fn a_new_replica_gets_a_share_that_grows_with_its_warmth() {
    for (coldness, share) in [(1.0, 1), (0.75, 6), (0.0, 10)] {
        let mut proxy = Proxy::new(json!({"policy": "least-request", "trust_hints": true}), 2);
        load(&mut proxy, 0, 18);
        proxy.set_readings(Readings {
            coldness: [(1, coldness)].into(),
            ..Readings::default()
        });
        for _ in 0..10 {
            place(&mut proxy, &[]);
        }
        assert_eq!(proxy.load(1), share);
    }
}

#[test]
fn example_10_a_good_match_wins_and_a_poor_one_goes_to_the_emptiest_cache() {
    let text = |shared: usize, own: &str| {
        request(
            &json!({"model": "m", "prompt": "a".repeat(shared) + &own.repeat(2000 - shared)})
                .to_string(),
        )
    };
    let start = |params| {
        let mut proxy = Proxy::new(
            json!({"policy": "prefix-aware", "policy_params": params, "trust_hints": true}),
            2,
        );
        proxy.route(text(2000, ""), &[(PIN, "http://r0")]);
        proxy
    };
    for (shared, slot) in [(600, 0), (150, 1)] {
        let mut proxy = start(json!({}));
        let id = proxy.route(text(shared, "b"), &[]);
        assert_eq!(proxy.slot(id), slot);
    }
    for (threshold, slot) in [(2, 1), (3, 0)] {
        let mut proxy = start(json!({"imbalanced_threshold": threshold}));
        load(&mut proxy, 0, 3);
        load(&mut proxy, 1, 1);
        let id = proxy.route(text(600, "b"), &[]);
        assert_eq!(proxy.slot(id), slot);
    }
}
