//! Dynamo's worked examples of policy classes, through the router and the scheduler.

use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::prompt;
use crate::site::{CLASS, PIN, Site, one_at_a_time, with_classes};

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
fn prefilling(first: u32, second: u32) -> Site {
    let mut site = Site::new(chat(), 2);
    site.publish(|members| {
        members[0].max_num_batched_tokens = Some(2000);
        members[1].max_num_batched_tokens = Some(8000);
    });
    site.send(first, &[R0]);
    site.send(second, &[R1]);
    site
}

fn details(class: &str, kind: &str, current: u64, limit: u64) -> Value {
    json!({"policy_class": class, "limit_kind": kind, "current": current, "limit": limit})
}

#[test]
fn a_fractional_threshold_holds_without_a_batch_size() {
    let class = json!({"name": "only", "quantum": 1, "prefill_busy_threshold_frac": 2});
    for (prefill, waits) in [(16_384, false), (16_385, true)] {
        let mut site = Site::new(crate::site::with_classes(json!([class])), 1);
        site.send(prefill, &[]);
        let id = site.send(8, &[]);
        assert_eq!(site.waiters() == [id], waits);
    }
}

#[test]
fn a_request_waits_only_when_every_replica_is_over_a_threshold() {
    for (first, second, waits) in [(3001, 6000, false), (3000, 9000, false), (3001, 6001, true)] {
        let mut site = prefilling(first, second);
        let id = site.send(2000, &[]);
        assert_eq!(site.running.contains_key(&id), !waits, "{first}, {second}");
        site.first_token(1);
        assert!(site.running.contains_key(&id));
    }
}

#[test]
fn behind_its_classs_backlog_a_request_meets_the_limits_though_a_replica_is_free() {
    let mut site = prefilling(3001, 100);
    site.send(10_000, &[R0]);
    let same_class = site.send(2000, &[]);
    let other_class = site.send(100, &[]);
    assert_eq!(site.code(same_class), "uncached_token_limit");
    assert!(site.running.contains_key(&other_class));
}

#[test]
fn weights_hold_when_room_frees_one_request_at_a_time() {
    let mut site = Site::full(with_classes(
        json!([{"name": "a", "quantum": 300}, {"name": "b", "quantum": 100}]),
    ));
    let a = [(); 5].map(|()| site.send(100, &[]));
    let b = [(); 3].map(|()| site.send(100, &[(CLASS, "b")]));
    site.drain();
    assert_eq!(
        site.started[1..],
        [a[0], a[1], a[2], b[0], a[3], a[4], b[1], b[2]]
    );
}

#[test]
fn a_waiter_pinned_to_a_busy_replica_holds_up_only_its_lane() {
    let mut site = prefilling(3001, 6001);
    let [x, y, z] = [&[R0][..], &[], &[R1]].map(|hints| site.send(2000, hints));
    site.first_token(2);
    assert_eq!((site.waiters(), site.slot(z)), (vec![x], 1));
    assert!(site.running.contains_key(&y));
    site.drain();
    assert_eq!(site.started.last(), Some(&x));
}

#[test]
fn the_uncached_limit_admits_the_request_that_crosses_it_and_refuses_the_next() {
    let mut site = Site::new(chat(), 2);
    site.route(prompt(&[(1, 7000)]), &[R0]);
    site.send(7000, &[R1]);
    // The example's cached lengths, in whole blocks of the index.
    site.route(prompt(&[(1, 2048), (2, 6000)]), &[]);
    site.route(prompt(&[(1, 4992), (3, 3999)]), &[]);
    site.send(3000, &[]);
    let fourth = site.send(2000, &[]);
    let expected = details("chat-cold", "uncached_tokens", 12_999, 10_000);
    let body = site.body(fourth);
    assert_eq!(
        (&body["details"], &body["error"]["details"]),
        (&expected, &expected)
    );
    assert_eq!(site.refused[&fourth].status(), 429);
    let usage = site.usage("chat-cold");
    assert_eq!((usage.requests, usage.raw, usage.cached), (3, 20_039, 7040));
}

#[test]
fn two_half_cached_requests_fill_the_uncached_limit() {
    let class = json!({"name": "only", "quantum": 1, "prefill_busy_threshold": 0, "uncached_token_queue_limit_per_worker": 128});
    let mut site = Site::new(with_classes(json!([class])), 1);
    let ids = [2, 3, 4, 5].map(|tail| site.route(prompt(&[(1, 64), (tail, 64)]), &[]));
    assert_eq!(site.waiters(), ids[1..3]);
    assert_eq!(
        site.body(ids[3])["details"],
        details("only", "uncached_tokens", 128, 128)
    );
}

#[test]
fn limits_shrink_with_the_fleet_and_evict_nothing() {
    let class = json!({"name": "only", "quantum": 1, "request_queue_limit_per_worker": 2});
    let mut site = Site::new(one_at_a_time(with_classes(json!([class]))), 3);
    for _ in 0..8 {
        site.send(8, &[]);
    }
    site.publish(|members| members.truncate(2));
    for current in [5, 4] {
        let id = site.send(8, &[]);
        assert_eq!(
            site.body(id)["details"],
            details("only", "requests", current, 4)
        );
        let running = site.running.keys().copied().find(|id| site.slot(*id) == 0);
        site.finish(running.unwrap());
    }
    site.send(8, &[]);
    assert_eq!(site.waiting.len(), 4);
}

#[test]
fn a_limit_of_zero_starts_at_once_or_refuses() {
    let mut site = prefilling(3001, 1);
    site.send(2000, &[R0]);
    let refused = site.send(8, &[(CLASS, "probe")]);
    assert_eq!(
        site.body(refused)["details"],
        details("probe", "requests", 0, 0)
    );
    site.first_token(2);
    let served = site.send(8, &[(CLASS, "probe")]);
    assert!(site.running.contains_key(&served));
}

#[test]
fn a_waiter_books_its_fresh_match_and_is_charged_its_first_cost() {
    let mut site = Site::full(with_classes(
        json!([{"name": "a", "quantum": 8192}, {"name": "b", "quantum": 8192}]),
    ));
    let [first, second, third] =
        [2, 3, 4].map(|tail| site.route(prompt(&[(1, 3072), (tail, 1024)]), &[]));
    let other = site.send(4096, &[(CLASS, "b")]);
    site.finish(1);
    site.finish(first);
    assert_eq!(site.rig.loads()[&0].active_prefill_tokens, 1024);
    site.drain();
    // At 1,024 each, the quantum would have covered the third too.
    assert_eq!(site.started[1..], [first, second, other, third]);
}
