//! Ray Serve's worked examples, and the limits on a pool's whole queue.

mod bodies;
mod outages;

use serde_json::json;
use warmpath_core::{MAX_ATTEMPTS, Request};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Proxy, with_classes};
use crate::rig::{for_model, prompt};

fn with_body_of(bytes: u64) -> Request {
    let mut request = prompt(&[(1, 8)]);
    request.body_bytes = bytes;
    request
}

#[test]
fn a_refusing_replica_is_tried_at_growing_intervals_and_then_given_up() {
    let mut proxy = Proxy::new(json!({}), 1);
    let mut id = proxy.send(8, &[]);
    let mut attempts = Vec::new();
    for millis in 0..2000 {
        while proxy.running.contains_key(&id) {
            attempts.push(millis);
            id = proxy.retry(id);
        }
        proxy.wait_millis(1);
    }
    assert_eq!(attempts, [0, 0, 25, 75, 175, 375, 775, 1275]);
    assert_eq!(
        (attempts.len(), proxy.code(id)),
        (MAX_ATTEMPTS, "replica_backpressure")
    );
}

#[test]
fn a_refused_request_keeps_its_place_even_in_a_full_queue() {
    let mut proxy = Proxy::full(json!({"max_queued_requests": 2}));
    let [second, third] = [(); 2].map(|()| proxy.send(8, &[]));
    let first = proxy.retry(1);
    proxy.drain();
    assert_eq!(proxy.started[1..], [first, second, third]);
}

#[test]
fn two_run_three_wait_and_the_rest_are_refused() {
    let settings = json!({"max_ongoing_requests": 2, "max_queued_requests": 3, "refusal_status": 503, "late_binding": false});
    let mut proxy = Proxy::new(settings, 1);
    for _ in 0..7 {
        proxy.send(8, &[]);
    }
    assert_eq!(
        (&proxy.started, proxy.waiters()),
        (&vec![1, 2], vec![3, 4, 5])
    );
    for id in [6, 7] {
        assert_eq!(
            (proxy.refused[&id].status(), proxy.code(id)),
            (503, "queue_full")
        );
    }
    proxy.cancel(4);
    let [admitted, refused] = [(); 2].map(|()| proxy.send(8, &[]));
    assert_eq!(
        (proxy.waiters(), proxy.code(refused)),
        (vec![3, 5, admitted], "queue_full")
    );
}

#[test]
fn a_full_queue_does_not_refuse_a_request_that_need_not_wait() {
    let mut proxy = Proxy::new(
        json!({"max_ongoing_requests": 1, "max_queued_requests": 1}),
        2,
    );
    proxy.publish(|members| members[1].models = vec!["other".into()]);
    for _ in 0..2 {
        proxy.send(8, &[]);
    }
    let other = proxy.route(for_model("other"), &[]);
    assert_eq!(proxy.slot(other), 1);
}

#[test]
fn a_full_queue_refuses_a_request_that_finds_the_freed_room_taken() {
    let mut proxy = Proxy::full(json!({"max_queued_requests": 1}));
    let waiter = proxy.send(8, &[]);
    proxy.auto_settle = false;
    proxy.finish(1);
    let late = proxy.send(8, &[]);
    proxy.settle();
    assert_eq!(
        (&proxy.started, proxy.code(late)),
        (&vec![1, waiter], "queue_full")
    );
}

#[test]
fn held_bodies_stay_within_their_limit() {
    let mut proxy = Proxy::full(json!({"max_queued_bytes": 100}));
    let [first, large, fitting] = [60, 41, 40].map(|bytes| proxy.route(with_body_of(bytes), &[]));
    assert_eq!(proxy.waiters(), [first, fitting]);
    assert_eq!(
        proxy.body(large)["details"],
        json!({"limit_kind": "max_queued_bytes", "current": 60, "limit": 100})
    );
}

#[test]
fn a_cancelled_waiter_frees_every_limit() {
    let mut settings = with_classes(json!([{
        "name": "only", "quantum": 1,
        "request_queue_limit_per_worker": 1,
        "raw_isl_token_queue_limit_per_worker": 1,
        "cached_token_queue_limit_per_worker": 1,
        "uncached_token_queue_limit_per_worker": 1,
    }]));
    (
        settings["max_queued_requests"],
        settings["max_queued_bytes"],
    ) = (json!(1), json!(100));
    let mut proxy = Proxy::full(settings);
    let mut request = prompt(&[(1, 64), (2, 64)]);
    request.body_bytes = 100;
    proxy.finish(1);
    proxy.route(prompt(&[(1, 64)]), &[]);
    for _ in 0..3 {
        let id = proxy.route(request.clone(), &[]);
        assert_eq!(
            (proxy.waiters(), proxy.usage("only").cached),
            (vec![id], 64)
        );
        proxy.cancel(id);
    }
}

#[test]
fn retry_after_grows_with_the_queue() {
    let retry_after = |waiters: u32| {
        let mut proxy = Proxy::full(json!({}));
        for _ in 0..=waiters {
            proxy.send(8, &[]);
        }
        proxy.wait_millis(1900);
        proxy.finish(1);
        let id = proxy.send(8, &[("x-warmpath-no-queue", "true")]);
        proxy.header(id, "retry-after")
    };
    assert_eq!([0, 2, 5, 100].map(retry_after), ["1", "4", "10", "60"]);
}
