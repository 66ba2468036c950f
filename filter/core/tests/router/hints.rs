//! What a request's headers can change about its wait, and when they are trusted.

use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{CLASS, Hints, PIN, Proxy, one_at_a_time, with_classes, worker_of};

const NO_QUEUE: (&str, &str) = ("x-warmpath-no-queue", "true");
const OBJECTIVE: &str = "x-llm-d-inference-objective";
const PRIORITY: &str = "x-dynamo-request-priority";
const STRICT: &str = "x-dynamo-request-strict-priority";

fn objectives(trust_hints: bool) -> Value {
    json!({"trust_hints": trust_hints, "objectives": {"urgent": {"priority": 5}, "spare": {"priority": -1}}})
}

fn overtakes(trust_hints: bool, hints: Hints<'_>) -> bool {
    overtakes_under(objectives(trust_hints), hints)
}

fn overtakes_under(settings: Value, hints: Hints<'_>) -> bool {
    let mut proxy = Proxy::full(settings);
    proxy.send(8, &[]);
    let hinted = proxy.send(8, hints);
    proxy.wait_millis(100);
    proxy.drain();
    assert_eq!(proxy.started.len(), 3, "{hints:?}");
    proxy.started[1] == hinted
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
fn trusting_objectives_trusts_no_other_priority() {
    let mut settings = objectives(false);
    settings["trust_objectives"] = true.into();
    let hints = [(OBJECTIVE, "urgent"), (PRIORITY, "5"), (STRICT, "1")];
    let overtook = hints.map(|hint| overtakes_under(settings.clone(), &[hint]));
    assert_eq!(overtook, [true, false, false]);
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
    let mut proxy = Proxy::new(one_at_a_time(settings), 2);
    for _ in 0..3 {
        proxy.send(8, &[(CLASS, "b"), (PIN, "http://r0")]);
    }
    assert_eq!((proxy.running.len(), proxy.usage("a").requests), (2, 1));
}

#[test]
fn a_request_that_declines_to_wait_is_refused_at_once() {
    for has_shim in [true, false] {
        for hint in [
            NO_QUEUE,
            ("x-warmpath-queue-timeout-ms", "0"),
            (OBJECTIVE, "spare"),
        ] {
            let mut proxy = Proxy::full(objectives(true));
            if !has_shim {
                proxy.stop_shim();
            }
            let id = proxy.send(8, &[hint]);
            assert_eq!(proxy.code(id), "queueing_declined", "{hint:?}");
        }
    }
}

#[test]
fn a_request_that_declines_to_wait_takes_room_that_no_waiter_can_use() {
    let mut proxy = Proxy::new(one_at_a_time(objectives(true)), 2);
    for _ in 0..2 {
        proxy.send(8, &[(PIN, "http://r0")]);
    }
    let id = proxy.send(8, &[NO_QUEUE]);
    assert_eq!(proxy.slot(id), 1);
}

#[test]
fn a_request_that_declines_to_wait_is_refused_when_its_grant_finds_no_room() {
    let mut proxy = Proxy::full(json!({}));
    proxy.auto_settle = false;
    let id = proxy.send(8, &[NO_QUEUE]);
    proxy.finish(1);
    proxy.deliver_up(worker_of(1));
    proxy.deliver_up(worker_of(id));
    // While the grant is under way, the other worker loses the shim and serves its own waiter.
    proxy.send(8, &[]);
    proxy.rig.workers[worker_of(1)].set_linked(false);
    proxy.wait_millis(1);
    proxy.deliver_down(worker_of(id));
    assert_eq!(proxy.code(id), "queueing_declined");
}

#[test]
fn tenants_share_a_class_by_tokens() {
    let mut proxy = Proxy::full(json!({"trust_hints": true}));
    for _ in 0..6 {
        proxy.send(100, &[("x-llm-d-inference-fairness-id", "flood")]);
    }
    let modest = proxy.send(100, &[("x-llm-d-inference-fairness-id", "modest")]);
    proxy.drain();
    assert!(proxy.started[..3].contains(&modest));
}

#[test]
fn a_waiter_whose_pinned_replica_leaves_takes_another() {
    let mut proxy = Proxy::new(one_at_a_time(objectives(true)), 2);
    let [_, pinned] = [(); 2].map(|()| proxy.send(8, &[(PIN, "http://r1")]));
    proxy.publish(|members| members.truncate(1));
    assert_eq!(proxy.slot(pinned), 0);
}

#[test]
fn a_pin_that_takes_effect_during_the_wait_holds_up_no_one_else() {
    let mut proxy = Proxy::new(one_at_a_time(objectives(true)), 2);
    proxy.send(8, &[(PIN, "http://r1")]);
    let replicas = proxy.rig.tap.membership.members.clone();
    proxy.publish(Vec::clear);
    let pinned = proxy.send(8, &[(PIN, "http://r1")]);
    let free = proxy.send(8, &[]);
    proxy.publish(|members| *members = replicas);
    assert_eq!((proxy.waiters(), proxy.slot(free)), (vec![pinned], 0));
}
