//! A proxy that takes turns with two others.

use std::time::Duration;

use serde_json::{Value, json};
use warmpath_control::Script;
use warmpath_control::scheduler::Turns;
use warmpath_core::model::messages::Readings;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Proxy, with_classes};

const ROUND_MILLIS: u64 = 30;
/// At the speed that is assumed at first, ten rounds are 3,000 tokens.
const LONG: u32 = 3200;
const SHORT: u32 = 2800;

fn set_turns(proxy: &mut Proxy, turns: Option<Turns>) {
    proxy.set_readings(Readings {
        round_micros: turns.map_or(0, |turns| turns.round().as_micros() as u64),
        ..Readings::default()
    });
    proxy.script(Script::Turns(turns));
}

fn among_three(settings: Value, replicas: u32) -> Proxy {
    let mut proxy = Proxy::new(settings, replicas);
    set_turns(&mut proxy, Turns::new(Duration::from_millis(10), 1, 3));
    proxy
}

#[test]
fn a_short_prompt_goes_at_once() {
    let mut proxy = among_three(json!({}), 1);
    let id = proxy.send(SHORT, &[]);
    assert_eq!(proxy.started, [id]);
}

#[test]
fn long_prompts_wait_for_the_turn_and_go_shortest_first() {
    let mut proxy = among_three(json!({}), 1);
    // An engine has a window only once its speed is known.
    let first = proxy.send(SHORT, &[]);
    proxy.wait_millis(SHORT as u64 / 10);
    proxy.first_token(first);
    let [longer, shorter] = [2 * LONG, LONG].map(|tokens| proxy.send(tokens, &[]));
    assert_eq!(proxy.waiters(), [longer, shorter]);
    proxy.wait_millis(ROUND_MILLIS);
    assert_eq!(proxy.started, [first, shorter]);
}

#[test]
fn a_turn_that_passed_unused_is_gone() {
    let mut proxy = among_three(json!({}), 1);
    proxy.rig.now = proxy.rig.now + Duration::from_millis(10 * ROUND_MILLIS);
    let id = proxy.send(LONG, &[]);
    assert_eq!(proxy.waiters(), [id]);
}

#[test]
fn a_request_that_may_not_wait_goes_out_of_turn() {
    let class = json!({"name": "only", "quantum": 1, "late_binding": true, "request_queue_limit_per_worker": 0});
    let declines = [("x-warmpath-queue-timeout-ms", "0")];
    for (settings, hints) in [
        (json!({}), &declines[..]),
        (json!({}), &[("x-warmpath-queue-timeout-ms", "5")]),
        (json!({"queue_timeout": "5ms"}), &[]),
        (json!({"max_queued_requests": 0}), &[]),
        (with_classes(json!([class])), &[]),
    ] {
        let mut proxy = among_three(settings.clone(), 1);
        let id = proxy.send(LONG, hints);
        assert_eq!(proxy.started, [id], "{settings}");
    }
}

#[test]
fn a_proxy_that_is_left_alone_stops_waiting() {
    let mut proxy = among_three(json!({}), 2);
    let first = proxy.send(LONG, &[]);
    set_turns(&mut proxy, None);
    let second = proxy.send(LONG, &[]);
    assert_eq!(proxy.started, [first, second]);
}
