//! How a wait begins and ends: order, empty pools and deadlines.

use serde_json::json;
use warmpath_core::Refusal;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::site::{CLASS, Site, with_classes, worker_of};

const TIMEOUT: &str = "x-warmpath-queue-timeout-ms";
const REASON: &str = "x-llm-d-request-dropped-reason";

#[test]
fn the_fast_path_overtakes_no_waiter_wherever_its_messages_are() {
    // The waiter's ticket is unsent, then read, then answered by a grant that is under way.
    for stage in 0..3 {
        let mut site = Site::full(json!({}));
        site.settles = false;
        let waiter = site.send(8, &[]);
        if stage > 0 {
            site.deliver_up(worker_of(waiter));
        }
        site.finish(1);
        if stage > 1 {
            site.deliver_up(worker_of(1));
        }
        let later = [(); 2].map(|()| site.send(8, &[]));
        assert_eq!(site.started, [1], "{stage}");
        site.settles = true;
        site.settle();
        site.drain();
        assert_eq!(site.started, [1, waiter, later[0], later[1]], "{stage}");
    }
}

#[test]
fn an_empty_pool_holds_requests_past_the_class_limits_and_then_answers_503() {
    let mut settings =
        with_classes(json!([{"name": "only", "quantum": 1, "request_queue_limit_per_worker": 1}]));
    settings["max_queued_requests"] = json!(3);
    let mut site = Site::new(settings, 0);
    for _ in 0..4 {
        site.send(8, &[]);
    }
    site.wait_millis(59_900);
    assert_eq!(
        (site.waiters(), site.code(4)),
        (vec![1, 2, 3], "no_replica")
    );
    site.wait_millis(100);
    for id in 1..=3 {
        assert_eq!(
            (site.refused[&id].status(), &*site.header(id, REASON)),
            (503, "rejected-no-endpoints")
        );
    }
}

#[test]
fn waiters_start_in_order_when_a_replica_appears() {
    let mut site = Site::full(json!({}));
    site.finish(1);
    let replica = site.rig.membership.members[0].clone();
    site.publish(Vec::clear);
    for _ in 0..3 {
        site.send(8, &[]);
    }
    site.publish(|members| members.push(replica));
    site.drain();
    assert_eq!(site.started, [1, 2, 3, 4]);
}

#[test]
fn an_expiry_tells_of_the_pool_as_it_is_at_the_deadline() {
    let mut site = Site::full(json!({}));
    let replica = site.rig.membership.members[0].clone();
    let found_it_full = site.send(8, &[(TIMEOUT, "100")]);
    site.publish(Vec::clear);
    let found_it_empty = site.send(8, &[(TIMEOUT, "200")]);
    site.wait_millis(100);
    site.publish(|members| members.push(replica));
    site.wait_millis(100);
    assert_eq!(site.refused[&found_it_full], Refusal::NoReplica);
    assert_eq!(site.code(found_it_empty), "queue_timeout");
}

#[test]
fn a_request_may_shorten_its_classs_deadline_but_not_extend_it() {
    let mut site = Site::full(with_classes(
        json!([{"name": "a", "quantum": 1}, {"name": "b", "quantum": 1, "deadline": "2s"}]),
    ));
    let hasty = site.send(8, &[(CLASS, "b"), (TIMEOUT, "500")]);
    let greedy = site.send(8, &[(CLASS, "b"), (TIMEOUT, "18446744073709551615")]);
    let plain = site.send(8, &[]);
    for (id, millis) in [(hasty, 500), (greedy, 1500), (plain, 58_000)] {
        site.wait_millis(millis - 1);
        assert!(site.waiting.contains_key(&id));
        site.wait_millis(1);
        assert_eq!(
            (site.code(id), &*site.header(id, REASON)),
            ("queue_timeout", "rejected-ttl-expired")
        );
    }
    site.drain();
    site.assert_idle();
}

#[test]
fn ten_thousand_waiters_drain_in_order() {
    let mut site = Site::full(json!({}));
    for _ in 0..10_000 {
        site.send(1, &[]);
    }
    site.drain();
    assert!(site.started.iter().copied().eq(1..=10_001));
    site.assert_idle();
}
