//! A proxy that takes turns with two others.

use std::time::Duration;

use serde_json::{Value, json};
use warmpath_control::scheduler::{Event, Turns};
use warmpath_core::model::messages::Readings;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::site::{Site, with_classes};

const ROUND_MILLIS: u64 = 30;
/// At the speed that is assumed at first, ten rounds are 3,000 tokens.
const LONG: u32 = 3200;
const SHORT: u32 = 2800;

fn take(site: &mut Site, turns: Option<Turns>) {
    let shim = site.shim.as_mut().unwrap();
    shim.handle(Event::Turns(turns), site.rig.now);
    site.set_readings(Readings {
        round_micros: turns.map_or(0, |turns| turns.round().as_micros() as u64),
        ..Readings::default()
    });
    site.settle();
}

fn among_three(settings: Value, replicas: u32) -> Site {
    let mut site = Site::new(settings, replicas);
    take(&mut site, Turns::new(Duration::from_millis(10), 1, 3));
    site
}

#[test]
fn a_short_prompt_goes_at_once() {
    let mut site = among_three(json!({}), 1);
    let id = site.send(SHORT, &[]);
    assert_eq!(site.started, [id]);
}

#[test]
fn long_prompts_wait_for_the_turn_and_go_shortest_first() {
    let mut site = among_three(json!({}), 1);
    // An engine has a window only once its speed is known.
    let first = site.send(SHORT, &[]);
    site.wait_millis(SHORT as u64 / 10);
    site.first_token(first);
    let [longer, shorter] = [2 * LONG, LONG].map(|tokens| site.send(tokens, &[]));
    assert_eq!(site.waiters(), [longer, shorter]);
    site.wait_millis(ROUND_MILLIS);
    assert_eq!(site.started, [first, shorter]);
}

#[test]
fn a_turn_that_passed_unused_is_gone() {
    let mut site = among_three(json!({}), 1);
    site.rig.now = site.rig.now + Duration::from_millis(10 * ROUND_MILLIS);
    let id = site.send(LONG, &[]);
    assert_eq!(site.waiters(), [id]);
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
        let mut site = among_three(settings.clone(), 1);
        let id = site.send(LONG, hints);
        assert_eq!(site.started, [id], "{settings}");
    }
}

#[test]
fn a_proxy_that_is_left_alone_stops_waiting() {
    let mut site = among_three(json!({}), 2);
    let first = site.send(LONG, &[]);
    take(&mut site, None);
    let second = site.send(LONG, &[]);
    assert_eq!(site.started, [first, second]);
}
