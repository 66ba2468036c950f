//! The tiers that stand ahead of every policy, and the policy `prefix-aware`.

use serde_json::json;
use warmpath_core::model::messages::{Adapters, Nearness, Readings};
use warmpath_core::model::{Slot, adapter_id};
use warmpath_core::{SUBSET, subset};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{for_model, prompt, request};
use crate::site::{Hints, PIN, Site};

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
fn site(policy: &str, replicas: u32) -> Site {
    Site::new(
        json!({"policy": policy, "max_ongoing_requests": 5, "trust_hints": true}),
        replicas,
    )
}

fn place(site: &mut Site, hints: Hints<'_>) -> Slot {
    let id = site.send(8, hints);
    site.slot(id)
}

fn load(site: &mut Site, slot: Slot, requests: usize) {
    for _ in 0..requests {
        place(site, &[(PIN, &format!("http://r{slot}"))]);
    }
}

fn set_adapters(site: &mut Site, limit: Option<u32>, held: &[(u32, &[&str])]) {
    let adapters = held.iter().map(|(slot, names)| {
        let loaded = names.iter().map(|name| adapter_id(name)).collect();
        (*slot, Adapters { loaded, limit })
    });
    site.set_readings(Readings {
        adapters: adapters.collect(),
        ..Readings::default()
    });
}

#[test]
fn example_3_counts_are_exact_without_probes_however_old() {
    let mut site = site("power-of-two", 2);
    load(&mut site, 0, 3);
    load(&mut site, 1, 1);
    assert_eq!(place(&mut site, &[]), 1);
    assert_eq!(site.rig.loads()[&1].requests, 2);
    // Ray's cache would have expired, and the request would block on probes.
    (0..101).for_each(|_| site.wait_millis(100));
    site.settles = false;
    assert_eq!(place(&mut site, &[]), 1);
}

#[test]
fn example_4_the_node_then_the_zone_then_everyone_without_a_pause() {
    for policy in POLICIES {
        for replicas in [3, 100] {
            let mut site = site(policy, replicas);
            site.publish(|members| {
                members[1].set_nearness(Nearness::Node);
                members[2].set_nearness(Nearness::Zone);
            });
            let slots = [(); 11].map(|()| place(&mut site, &[]));
            assert_eq!(slots[..10], [1, 1, 1, 1, 1, 2, 2, 2, 2, 2], "{policy}");
            assert!(![1, 2].contains(&slots[10]));
        }
    }
}

#[test]
fn a_conversation_stays_with_its_cache_though_another_replica_is_nearer() {
    let mut site = Site::new(json!({"trust_hints": true}), 2);
    site.publish(|members| members[0].set_nearness(Nearness::Node));
    let first = site.route(prompt(&[(1, 6400)]), &[(PIN, "http://r1:80")]);
    site.finish(first);
    let next = site.route(prompt(&[(1, 6400), (2, 64)]), &[]);
    assert_eq!([site.slot(next), place(&mut site, &[])], [1, 0]);
}

#[test]
fn a_busy_neighbour_gives_way_to_an_idle_stranger() {
    let mut site = Site::new(json!({}), 2);
    site.publish(|members| members[0].set_nearness(Nearness::Node));
    let long = site.send(50_000, &[]);
    assert_eq!([site.slot(long), place(&mut site, &[])], [0, 1]);
}

#[test]
fn example_5_holders_first_and_then_the_fewest_models() {
    for policy in POLICIES {
        let start = || {
            let mut site = site(policy, 3);
            set_adapters(&mut site, None, &[(0, &["x", "y"]), (1, &["z"])]);
            site
        };
        let mut site = start();
        let slots = [(); 6].map(|()| place(&mut site, &[(MULTIPLEXED, "x")]));
        assert_eq!(slots, [0, 0, 0, 0, 0, 2], "{policy}");
        assert_eq!(place(&mut start(), &[(MULTIPLEXED, "w")]), 2, "{policy}");
    }
}

#[test]
fn a_burst_for_a_new_adapter_stays_together_and_spreads_once_it_is_popular() {
    for replicas in [3, 100] {
        let mut site = Site::new(json!({"policy": "least-request"}), replicas);
        let slots = [(); 9].map(|()| place(&mut site, &[(MULTIPLEXED, "x")]));
        assert_eq!(slots[..8], [slots[0]; 8]);
        assert_ne!(slots[8], slots[0]);
    }
}

#[test]
fn no_adapter_spreads_past_max_lora_while_a_holder_has_room() {
    let mut site = Site::new(json!({"policy": "least-request"}), 3);
    set_adapters(&mut site, Some(1), &[(0, &["x"]), (1, &["y"]), (2, &[])]);
    assert_eq!(place(&mut site, &[(MULTIPLEXED, "new")]), 2);
    assert_eq!(
        [(); 30].map(|()| place(&mut site, &[(MULTIPLEXED, "x")])),
        [0; 30]
    );
}

#[test]
fn an_adapter_in_the_body_needs_a_replica_that_lists_it_unless_any_may_load_it() {
    let mut site = site("least-request", 3);
    site.rig
        .membership
        .adapters
        .insert("sql".into(), "m".into());
    site.publish(|members| {
        members[0].models = vec!["other".into()];
        members[2].models.push("sql".into());
    });
    set_adapters(&mut site, None, &[(2, &["sql"])]);
    let ids = [(); 6].map(|()| site.route(for_model("sql"), &[]));
    assert_eq!((site.load(2), site.waiters()), (5, vec![ids[5]]));
    let unknown = site.route(for_model("unheard"), &[]);
    assert_eq!(site.code(unknown), "model_not_found");

    site.rig.membership.accepts_unloaded_adapters = true;
    site.publish(|_| {});
    assert_eq!(site.slot(ids[5]), 1, "only its base's replicas");
    let unknown = site.route(for_model("unheard"), &[]);
    assert_eq!(site.slot(unknown), 0);
}

#[test]
fn a_prefix_under_one_multiplexed_model_is_cold_under_another() {
    let mut site = site("eta", 1);
    for (model, cached) in [("x", 0), ("y", 0), ("x", 640)] {
        site.route(prompt(&[(1, 640)]), &[(MULTIPLEXED, model)]);
        assert_eq!(site.shim.as_ref().unwrap().predicted_cached_tokens, cached);
    }
}

#[test]
fn a_subset_limits_a_request_also_while_it_waits_and_when_it_re_enters() {
    let mut site = site("least-request", 3);
    let hints = [(SUBSET, "127.0.0.1:8002, 10.0.0.9:1")];
    let ids = [(); 6].map(|()| site.send(8, &hints));
    assert_eq!((site.load(2), site.waiters()), (5, vec![ids[5]]));
    assert_ne!(place(&mut site, &[]), 2, "others pass it");
    let again = site.bounce(ids[0]);
    assert_eq!(site.slot(again), 2);
    site.finish(again);
    assert_eq!(site.slot(ids[5]), 2);

    for nothing in ["10.0.0.9", "", "nonsense"] {
        let id = site.send(8, &[(SUBSET, nothing)]);
        assert_eq!(site.code(id), "no_replica");
    }
    assert_ne!(place(&mut site, &[(SUBSET, "127.0.0.1")]), 2);
}

#[test]
fn a_subset_header_needs_trust() {
    let mut site = Site::new(json!({}), 1);
    assert_eq!(place(&mut site, &[(SUBSET, "10.0.0.9")]), 0);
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
        let mut site = Site::new(json!({"policy": "least-request", "trust_hints": true}), 2);
        load(&mut site, 0, 18);
        site.set_readings(Readings {
            coldness: [(1, coldness)].into(),
            ..Readings::default()
        });
        for _ in 0..10 {
            place(&mut site, &[]);
        }
        assert_eq!(site.load(1), share);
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
        let mut site = Site::new(
            json!({"policy": "prefix-aware", "policy_params": params, "trust_hints": true}),
            2,
        );
        site.route(text(2000, ""), &[(PIN, "http://r0")]);
        site
    };
    for (shared, slot) in [(600, 0), (150, 1)] {
        let mut site = start(json!({}));
        let id = site.route(text(shared, "b"), &[]);
        assert_eq!(site.slot(id), slot);
    }
    for (threshold, slot) in [(2, 1), (3, 0)] {
        let mut site = start(json!({"imbalanced_threshold": threshold}));
        load(&mut site, 0, 3);
        load(&mut site, 1, 1);
        let id = site.route(text(600, "b"), &[]);
        assert_eq!(site.slot(id), slot);
    }
}
