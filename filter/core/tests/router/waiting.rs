//! How a wait begins and ends: order, empty pools and deadlines.

use serde_json::json;
use warmpath_core::Refusal;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{CLASS, Proxy, with_classes, worker_of};

const TIMEOUT: &str = "x-warmpath-queue-timeout-ms";
const REASON: &str = "x-llm-d-request-dropped-reason";

#[test]
fn the_fast_path_overtakes_no_waiter_wherever_its_messages_are() {
    // The waiter's ticket is unsent, then read, then answered by a grant that is under way.
    for stage in 0..3 {
        let mut proxy = Proxy::full(json!({}));
        proxy.auto_settle = false;
        let waiter = proxy.send(8, &[]);
        if stage > 0 {
            proxy.deliver_up(worker_of(waiter));
        }
        proxy.finish(1);
        if stage > 1 {
            proxy.deliver_up(worker_of(1));
        }
        let later = [(); 2].map(|()| proxy.send(8, &[]));
        assert_eq!(proxy.started, [1], "{stage}");
        proxy.auto_settle = true;
        proxy.settle();
        proxy.drain();
        assert_eq!(proxy.started, [1, waiter, later[0], later[1]], "{stage}");
    }
}

#[test]
fn an_empty_pool_holds_requests_past_the_class_limits_and_then_answers_503() {
    let mut settings =
        with_classes(json!([{"name": "only", "quantum": 1, "request_queue_limit_per_worker": 1}]));
    settings["max_queued_requests"] = json!(3);
    let mut proxy = Proxy::new(settings, 0);
    for _ in 0..4 {
        proxy.send(8, &[]);
    }
    proxy.wait_millis(59_900);
    assert_eq!(
        (proxy.waiters(), proxy.code(4)),
        (vec![1, 2, 3], "no_replica")
    );
    proxy.wait_millis(100);
    for id in 1..=3 {
        assert_eq!(
            (proxy.refused[&id].status(), &*proxy.header(id, REASON)),
            (503, "rejected-no-endpoints")
        );
    }
}

#[test]
fn waiters_start_in_order_when_a_replica_appears() {
    let mut proxy = Proxy::full(json!({}));
    proxy.finish(1);
    let replica = proxy.rig.tap.membership.members[0].clone();
    proxy.publish(Vec::clear);
    for _ in 0..3 {
        proxy.send(8, &[]);
    }
    proxy.publish(|members| members.push(replica));
    proxy.drain();
    assert_eq!(proxy.started, [1, 2, 3, 4]);
}

#[test]
fn an_expiry_tells_of_the_pool_as_it_is_at_the_deadline() {
    let mut proxy = Proxy::full(json!({}));
    let replica = proxy.rig.tap.membership.members[0].clone();
    let found_it_full = proxy.send(8, &[(TIMEOUT, "100")]);
    proxy.publish(Vec::clear);
    let found_it_empty = proxy.send(8, &[(TIMEOUT, "200")]);
    proxy.wait_millis(100);
    proxy.publish(|members| members.push(replica));
    proxy.wait_millis(100);
    assert_eq!(proxy.refused[&found_it_full], Refusal::NoReplica);
    assert_eq!(proxy.code(found_it_empty), "queue_timeout");
}

#[test]
fn a_request_may_shorten_its_classs_deadline_but_not_extend_it() {
    let mut proxy = Proxy::full(with_classes(
        json!([{"name": "a", "quantum": 1}, {"name": "b", "quantum": 1, "deadline": "2s"}]),
    ));
    let hasty = proxy.send(8, &[(CLASS, "b"), (TIMEOUT, "500")]);
    let greedy = proxy.send(8, &[(CLASS, "b"), (TIMEOUT, "18446744073709551615")]);
    let plain = proxy.send(8, &[]);
    for (id, millis) in [(hasty, 500), (greedy, 1500), (plain, 58_000)] {
        proxy.wait_millis(millis - 1);
        assert!(proxy.waiting.contains_key(&id));
        proxy.wait_millis(1);
        assert_eq!(
            (proxy.code(id), &*proxy.header(id, REASON)),
            ("queue_timeout", "rejected-ttl-expired")
        );
    }
    proxy.drain();
    proxy.assert_idle();
}

#[test]
fn ten_thousand_waiters_drain_in_order() {
    let mut proxy = Proxy::full(json!({}));
    for _ in 0..10_000 {
        proxy.send(1, &[]);
    }
    proxy.drain();
    assert!(proxy.started.iter().copied().eq(1..=10_001));
    proxy.assert_idle();
}
