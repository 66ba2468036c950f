//! What a request's headers can change about its wait, and when they are believed.

use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::site::{CLASS, Hints, PIN, Site, one_at_a_time, with_classes, worker_of};

const NO_QUEUE: (&str, &str) = ("x-warmpath-no-queue", "true");
const OBJECTIVE: &str = "x-llm-d-inference-objective";
const PRIORITY: &str = "x-dynamo-request-priority";
const STRICT: &str = "x-dynamo-request-strict-priority";

fn objectives(trust_hints: bool) -> Value {
    json!({"trust_hints": trust_hints, "objectives": {"urgent": {"priority": 5}, "spare": {"priority": -1}}})
}

fn overtakes(trust_hints: bool, hints: Hints<'_>) -> bool {
    let mut site = Site::full(objectives(trust_hints));
    site.send(8, &[]);
    let hinted = site.send(8, hints);
    site.wait_millis(100);
    site.drain();
    assert_eq!(site.started.len(), 3, "{hints:?}");
    site.started[1] == hinted
}

#[test]
fn priorities_count_only_where_they_are_trusted() {
    for hint in [
        (PRIORITY, "5"),
        (STRICT, "1"),
        (OBJECTIVE, "urgent"),
        ("x-gateway-inference-objective", "urgent"),
    ] {
        assert_eq!(
            [true, false].map(|trust| overtakes(trust, &[hint])),
            [true, false],
            "{hint:?}"
        );
    }
}

#[test]
fn a_malformed_hint_counts_as_absent() {
    for hint in [
        (PRIORITY, "high"),
        (PRIORITY, "99999999999"),
        (STRICT, "-1"),
        (OBJECTIVE, "unknown"),
        (CLASS, ""),
        (PIN, "not a url"),
        (PIN, "http://unknown"),
        ("x-warmpath-queue-timeout-ms", "-5"),
        ("x-warmpath-no-queue", "perhaps"),
    ] {
        assert!(!overtakes(true, &[hint]), "{hint:?}");
    }
}

#[test]
fn an_untrusted_request_chooses_neither_class_nor_replica() {
    let mut settings =
        with_classes(json!([{"name": "a", "quantum": 1}, {"name": "b", "quantum": 1}]));
    settings["trust_hints"] = json!(false);
    let mut site = Site::new(one_at_a_time(settings), 2);
    for _ in 0..3 {
        site.send(8, &[(CLASS, "b"), (PIN, "http://r0")]);
    }
    assert_eq!((site.running.len(), site.usage("a").requests), (2, 1));
}

#[test]
fn a_request_that_declines_to_wait_is_refused_at_once() {
    for has_shim in [true, false] {
        for hint in [
            NO_QUEUE,
            ("x-warmpath-queue-timeout-ms", "0"),
            (OBJECTIVE, "spare"),
        ] {
            let mut site = Site::full(objectives(true));
            if !has_shim {
                site.stop_shim();
            }
            let id = site.send(8, &[hint]);
            assert_eq!(site.code(id), "queueing_declined", "{hint:?}");
        }
    }
}

#[test]
fn a_request_that_declines_to_wait_takes_room_that_no_waiter_can_use() {
    let mut site = Site::new(one_at_a_time(objectives(true)), 2);
    for _ in 0..2 {
        site.send(8, &[(PIN, "http://r0")]);
    }
    let id = site.send(8, &[NO_QUEUE]);
    assert_eq!(site.slot(id), 1);
}

#[test]
fn a_request_that_declines_to_wait_is_refused_when_its_grant_finds_no_room() {
    let mut site = Site::full(json!({}));
    site.settles = false;
    let id = site.send(8, &[NO_QUEUE]);
    site.finish(1);
    site.deliver_up(worker_of(1));
    site.deliver_up(worker_of(id));
    // While the grant is under way, the other worker loses the shim and serves its own waiter.
    site.send(8, &[]);
    site.rig.workers[worker_of(1)].set_linked(false);
    site.wait_millis(1);
    site.deliver_down(worker_of(id));
    assert_eq!(site.code(id), "queueing_declined");
}

#[test]
fn tenants_share_a_class_by_tokens() {
    let mut site = Site::full(json!({"trust_hints": true}));
    for _ in 0..6 {
        site.send(100, &[("x-llm-d-inference-fairness-id", "flood")]);
    }
    let modest = site.send(100, &[("x-llm-d-inference-fairness-id", "modest")]);
    site.drain();
    assert!(site.started[..3].contains(&modest));
}

#[test]
fn a_waiter_whose_pinned_replica_leaves_takes_another() {
    let mut site = Site::new(one_at_a_time(objectives(true)), 2);
    let [_, pinned] = [(); 2].map(|()| site.send(8, &[(PIN, "http://r1")]));
    site.publish(|members| members.truncate(1));
    assert_eq!(site.slot(pinned), 0);
}

#[test]
fn a_pin_that_takes_effect_during_the_wait_holds_up_no_one_else() {
    let mut site = Site::new(one_at_a_time(objectives(true)), 2);
    site.send(8, &[(PIN, "http://r1")]);
    let replicas = site.rig.membership.members.clone();
    site.publish(Vec::clear);
    let pinned = site.send(8, &[(PIN, "http://r1")]);
    let free = site.send(8, &[]);
    site.publish(|members| *members = replicas);
    assert_eq!((site.waiters(), site.slot(free)), (vec![pinned], 0));
}
