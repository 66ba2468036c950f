//! Dynamo's worked examples of policy classes, through the router and the scheduler.

use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{CLASS, PIN, Proxy, one_at_a_time, with_classes};
use crate::rig::{RigExt, prompt};

const R0: (&str, &str) = (PIN, "http://r0");
const R1: (&str, &str) = (PIN, "http://r1");

fn chat() -> Value {
    json!({
        "trust_hints": true,
        "default_policy_family": "chat",
        "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "warm"}, {"min_tokens": 2000, "bucket": "cold"}],
        "policy_classes": [
            {"name": "chat-warm", "policy_family": "chat", "cache_bucket": "warm", "queue_policy": "wspt", "quantum": 3000, "prefill_busy_threshold_frac": 2.0},
            {"name": "chat-cold", "policy_family": "chat", "cache_bucket": "cold", "quantum": 1000, "prefill_busy_threshold": 6000, "prefill_busy_threshold_frac": 1.5, "uncached_token_queue_limit_per_worker": 5000},
            {"name": "probe", "quantum": 1, "prefill_busy_threshold": 0, "request_queue_limit_per_worker": 0},
        ],
    })
}

/// Two replicas with batches of 2,000 and 8,000 tokens, and this much active prefill.
fn prefilling(first: u32, second: u32) -> Proxy {
    let mut proxy = Proxy::new(chat(), 2);
    proxy.publish(|members| {
        members[0].max_num_batched_tokens = Some(2000);
        members[1].max_num_batched_tokens = Some(8000);
    });
    proxy.send(first, &[R0]);
    proxy.send(second, &[R1]);
    proxy
}

fn details(class: &str, kind: &str, current: u64, limit: u64) -> Value {
    json!({"policy_class": class, "limit_kind": kind, "current": current, "limit": limit})
}

#[test]
fn a_fractional_threshold_holds_without_a_batch_size() {
    let class = json!({"name": "only", "quantum": 1, "prefill_busy_threshold_frac": 2});
    for (prefill, waits) in [(16_384, false), (16_385, true)] {
        let mut proxy = Proxy::new(crate::proxy::with_classes(json!([class])), 1);
        proxy.send(prefill, &[]);
        let id = proxy.send(8, &[]);
        assert_eq!(proxy.waiters() == [id], waits);
    }
}

#[test]
fn a_request_waits_only_when_every_replica_is_over_a_threshold() {
    for (first, second, waits) in [(3001, 6000, false), (3000, 9000, false), (3001, 6001, true)] {
        let mut proxy = prefilling(first, second);
        let id = proxy.send(2000, &[]);
        assert_eq!(proxy.running.contains_key(&id), !waits, "{first}, {second}");
        proxy.first_token(1);
        assert!(proxy.running.contains_key(&id));
    }
}

#[test]
fn behind_its_classs_backlog_a_request_meets_the_limits_though_a_replica_is_free() {
    let mut proxy = prefilling(3001, 100);
    proxy.send(10_000, &[R0]);
    let same_class = proxy.send(2000, &[]);
    let other_class = proxy.send(100, &[]);
    assert_eq!(proxy.code(same_class), "uncached_token_limit");
    assert!(proxy.running.contains_key(&other_class));
}

#[test]
fn weights_hold_when_room_frees_one_request_at_a_time() {
    let mut proxy = Proxy::full(with_classes(
        json!([{"name": "a", "quantum": 300}, {"name": "b", "quantum": 100}]),
    ));
    let a = [(); 5].map(|()| proxy.send(100, &[]));
    let b = [(); 3].map(|()| proxy.send(100, &[(CLASS, "b")]));
    proxy.drain();
    assert_eq!(
        proxy.started[1..],
        [a[0], a[1], a[2], b[0], a[3], a[4], b[1], b[2]]
    );
}

#[test]
fn a_waiter_pinned_to_a_busy_replica_holds_up_only_its_lane() {
    let mut proxy = prefilling(3001, 6001);
    let [x, y, z] = [&[R0][..], &[], &[R1]].map(|hints| proxy.send(2000, hints));
    proxy.first_token(2);
    assert_eq!((proxy.waiters(), proxy.slot(z)), (vec![x], 1));
    assert!(proxy.running.contains_key(&y));
    proxy.drain();
    assert_eq!(proxy.started.last(), Some(&x));
}

#[test]
fn the_uncached_limit_admits_the_request_that_crosses_it_and_refuses_the_next() {
    let mut proxy = Proxy::new(chat(), 2);
    proxy.route(prompt(&[(1, 7000)]), &[R0]);
    proxy.send(7000, &[R1]);
    // The example's cached lengths, in whole blocks of the index.
    proxy.route(prompt(&[(1, 2048), (2, 6000)]), &[]);
    proxy.route(prompt(&[(1, 4992), (3, 3999)]), &[]);
    proxy.send(3000, &[]);
    let fourth = proxy.send(2000, &[]);
    let expected = details("chat-cold", "uncached_tokens", 12_999, 10_000);
    let body = proxy.body(fourth);
    assert_eq!(
        (&body["details"], &body["error"]["details"]),
        (&expected, &expected)
    );
    assert_eq!(proxy.refused[&fourth].status(), 429);
    let usage = proxy.usage("chat-cold");
    assert_eq!((usage.requests, usage.raw, usage.cached), (3, 20_039, 7040));
}

#[test]
fn two_half_cached_requests_fill_the_uncached_limit() {
    let class = json!({"name": "only", "quantum": 1, "prefill_busy_threshold": 0, "uncached_token_queue_limit_per_worker": 128});
    let mut proxy = Proxy::new(with_classes(json!([class])), 1);
    let ids = [2, 3, 4, 5].map(|tail| proxy.route(prompt(&[(1, 64), (tail, 64)]), &[]));
    assert_eq!(proxy.waiters(), ids[1..3]);
    assert_eq!(
        proxy.body(ids[3])["details"],
        details("only", "uncached_tokens", 128, 128)
    );
}

#[test]
fn limits_shrink_with_the_fleet_and_evict_nothing() {
    let class = json!({"name": "only", "quantum": 1, "request_queue_limit_per_worker": 2});
    let mut proxy = Proxy::new(one_at_a_time(with_classes(json!([class]))), 3);
    for _ in 0..8 {
        proxy.send(8, &[]);
    }
    proxy.publish(|members| members.truncate(2));
    for current in [5, 4] {
        let id = proxy.send(8, &[]);
        assert_eq!(
            proxy.body(id)["details"],
            details("only", "requests", current, 4)
        );
        let running = proxy
            .running
            .keys()
            .copied()
            .find(|id| proxy.slot(*id) == 0);
        proxy.finish(running.unwrap());
    }
    proxy.send(8, &[]);
    assert_eq!(proxy.waiting.len(), 4);
}

#[test]
fn a_limit_of_zero_starts_at_once_or_refuses() {
    let mut proxy = prefilling(3001, 1);
    proxy.send(2000, &[R0]);
    let refused = proxy.send(8, &[(CLASS, "probe")]);
    assert_eq!(
        proxy.body(refused)["details"],
        details("probe", "requests", 0, 0)
    );
    proxy.first_token(2);
    let served = proxy.send(8, &[(CLASS, "probe")]);
    assert!(proxy.running.contains_key(&served));
}

#[test]
fn a_waiter_books_its_fresh_match_and_is_charged_its_first_cost() {
    let mut proxy = Proxy::full(with_classes(
        json!([{"name": "a", "quantum": 8192}, {"name": "b", "quantum": 8192}]),
    ));
    let [first, second, third] =
        [2, 3, 4].map(|tail| proxy.route(prompt(&[(1, 3072), (tail, 1024)]), &[]));
    let other = proxy.send(4096, &[(CLASS, "b")]);
    proxy.finish(1);
    proxy.finish(first);
    assert_eq!(proxy.rig.loads()[&0].active_prefill_tokens, 1024);
    proxy.drain();
    // At 1,024 each, the quantum would have covered the third too.
    assert_eq!(proxy.started[1..], [first, second, other, third]);
}
