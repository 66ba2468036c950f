//! When a class is full.

use warmpath_control::queue::Usage;
use warmpath_core::config::classes::Classes;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{FILE, Queue, at, parse, queue, waiter};

const COLD: u16 = 1;
const PROBE: u16 = 2;

fn root_queue() -> Queue {
    Queue::new(&parse::<Classes>(FILE).unwrap().profiles()[0])
}

fn refusal(queue: &Queue, class: u16, workers: u64) -> Option<(&'static str, u64, u64)> {
    let reached = queue.reached_limit(class, workers)?;
    Some((reached.kind.leak(), reached.current, reached.limit))
}

#[test]
fn example_11_the_request_that_crosses_a_limit_is_accepted() {
    let mut queue = root_queue();
    for (key, raw, cached) in [('a', 8000, 2000), ('b', 9000, 5001), ('c', 3000, 0)] {
        assert_eq!(refusal(&queue, COLD, 2), None);
        queue.push(key, waiter(COLD, raw, cached));
    }
    assert_eq!(
        refusal(&queue, COLD, 2),
        Some(("uncached_tokens", 12_999, 10_000))
    );
    let usage = Usage {
        requests: 3,
        raw: 20_000,
        cached: 7001,
        uncached: 12_999,
    };
    assert_eq!(queue.usage(COLD), usage);
}

#[test]
fn example_12_the_first_limit_reached_is_reported() {
    let limits = [
        ("request", ("requests", 1, 1)),
        ("raw_isl_token", ("raw_isl_tokens", 1200, 1000)),
        ("cached_token", ("cached_tokens", 400, 300)),
        ("uncached_token", ("uncached_tokens", 800, 100)),
    ];
    let settings =
        limits.map(|(name, (.., limit))| format!("{name}_queue_limit_per_worker: {limit}"));
    for (first, (name, expected)) in limits.into_iter().enumerate() {
        let mut queue = queue(&[format!("quantum: 1, {}", settings[first..].join(", "))]);
        queue.push('a', waiter(0, 1200, 400));
        assert_eq!(refusal(&queue, 0, 1), Some(expected));
        let reached = queue.reached_limit(0, 1).unwrap();
        assert_eq!(reached.reason, format!("{name}_limit"));
    }
}

#[test]
fn example_13_limits_follow_the_fleet() {
    let mut queue = queue(&["quantum: 1, request_queue_limit_per_worker: 2"]);
    ('a'..='e').for_each(|key| queue.push(key, waiter(0, 1, 0)));
    assert_eq!(refusal(&queue, 0, 3), None);
    assert_eq!(refusal(&queue, 0, u64::MAX), None);
    assert_eq!(refusal(&queue, 0, 0), Some(("requests", 5, 0)));
    for expected in [Some(("requests", 5, 4)), Some(("requests", 4, 4)), None] {
        assert_eq!(refusal(&queue, 0, 2), expected);
        queue.pop(at(0), |_, _, _| true).unwrap();
    }
    assert_eq!(refusal(&root_queue(), PROBE, 3), Some(("requests", 0, 0)));
}

#[test]
fn the_uncached_limit_ignores_cached_tokens_and_a_cancellation_frees_it() {
    let mut queue = queue(&["quantum: 1, uncached_token_queue_limit_per_worker: 100"]);
    for key in ['a', 'b'] {
        assert_eq!(refusal(&queue, 0, 1), None);
        queue.push(key, waiter(0, 100, 50));
    }
    assert_eq!(refusal(&queue, 0, 1), Some(("uncached_tokens", 100, 100)));
    queue.remove('a').unwrap();
    assert_eq!(refusal(&queue, 0, 1), None);
}
