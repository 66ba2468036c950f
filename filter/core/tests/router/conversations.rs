//! The filter's part in admitting conversations. The test publishes the caches' room, and leaves
//! the tickets undelivered, so that a parked request stays parked.

use serde_json::{Value, json};
use warmpath_core::model::messages::{CacheReading, Eviction, Readings};
use warmpath_core::{Request, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::Proxy;
use crate::rig::{Rig, RigExt, prompt};

/// A prompt is long from 1/32 of the rig's caches, which is 3,125 tokens.
const LONG: u32 = 12_800;

fn with_room(room_tokens: u64) -> CacheReading {
    CacheReading {
        room_tokens,
        ..CacheReading::default()
    }
}

fn set_caches<const N: usize>(proxy: &mut Proxy, caches: [CacheReading; N]) {
    proxy.auto_settle = false;
    proxy.set_readings(Readings {
        caches: (0..).zip(caches).collect(),
        ..Readings::default()
    });
}

fn turn(added: u32) -> Request {
    prompt(&[(1, LONG), (2, added)])
}

/// Two replicas with no room. The first holds the conversation of [`turn`].
fn full(settings: Value) -> Proxy {
    let mut proxy = Proxy::new(settings, 2);
    let first = proxy.route(turn(64), &[]);
    assert_eq!(proxy.slot(first), 0);
    proxy.wait_millis(1280);
    proxy.first_token(first);
    proxy.finish(first);
    set_caches(&mut proxy, [with_room(0), with_room(0)]);
    proxy
}

/// For how many whole seconds a request stays parked.
fn seconds_parked(proxy: &mut Proxy, id: RequestId) -> usize {
    let is_parked = |_: &u32| {
        set_caches(proxy, [with_room(0), with_room(0)]);
        proxy.wait_millis(1000);
        proxy.waiting.contains_key(&id)
    };
    (0..1000).take_while(is_parked).count() + 1
}

#[test]
fn a_cold_prompt_is_parked_while_short_prompts_and_warm_turns_keep_the_fast_path() {
    let mut proxy = full(json!({}));
    let cold = proxy.send(LONG, &[]);
    let warm = proxy.route(turn(256), &[]);
    let short = proxy.send(3000, &[]);
    assert_eq!(proxy.waiters(), [cold]);
    assert_eq!([warm, short].map(|id| proxy.slot(id)), [0, 1]);
}

#[test]
fn a_cold_prompt_goes_where_there_is_room_but_not_past_a_parked_one() {
    let mut proxy = full(json!({}));
    set_caches(&mut proxy, [with_room(LONG.into()), with_room(0)]);
    let fits = proxy.send(LONG, &[]);
    assert_eq!(proxy.slot(fits), 0);
    proxy.cancel(fits);
    let parked = [2 * LONG, LONG].map(|tokens| proxy.send(tokens, &[]));
    assert_eq!(proxy.waiters(), parked);
}

#[test]
fn eta_sends_a_short_prompt_where_it_evicts_least() {
    for roomy in [0, 1] {
        let mut proxy = Proxy::new(json!({}), 2);
        let room = |slot| with_room(if slot == roomy { 60_000 } else { 10_000 });
        set_caches(&mut proxy, [room(0), room(1)]);
        let id = proxy.send(3000, &[]);
        assert_eq!(proxy.slot(id), roomy);
    }
}

#[test]
fn a_turn_is_parked_if_it_was_evicted_or_would_be_before_it_started() {
    let eviction = Eviction {
        depth: 100,
        sample: turn(64).prompt.blocks[99].hash,
        kept_tokens: 0,
    };
    for (evicted, is_overfull) in [(vec![eviction], false), (vec![], true)] {
        let mut proxy = full(json!({}));
        let home = CacheReading {
            room_tokens: 0,
            evicted,
            is_overfull,
        };
        set_caches(&mut proxy, [home, with_room(0)]);
        let id = proxy.route(turn(256), &[]);
        assert_eq!(proxy.waiters(), [id]);
    }
}

#[test]
fn a_parked_request_gets_a_503_before_its_client_gives_up() {
    for (settings, hints, seconds) in [
        (json!({}), &[][..], 480),
        (json!({}), &[("x-stainless-timeout", "100")], 80),
        (json!({}), &[("x-stainless-read-timeout", "1e15")], 480),
        (json!({}), &[("x-warmpath-queue-timeout-ms", "90000")], 90),
        (json!({"queue_timeout": "30s"}), &[], 30),
        (json!({"conversation_timeout": "2m"}), &[], 120),
    ] {
        let mut proxy = full(settings);
        let id = proxy.send(LONG, hints);
        assert_eq!(seconds_parked(&mut proxy, id), seconds, "{hints:?}");
        assert_eq!(proxy.refused[&id].status(), 503);
        assert_eq!(proxy.code(id), "cache_full");
        assert_eq!(proxy.header(id, "retry-after"), "1");
        proxy.settle();
        proxy.assert_idle();
    }
}

#[test]
fn a_full_queue_is_a_503_too_for_a_request_that_would_be_parked() {
    let mut proxy = full(json!({"max_queued_requests": 0}));
    let id = proxy.send(LONG, &[]);
    assert_eq!(
        (proxy.refused[&id].status(), proxy.code(id)),
        (503, "queue_full")
    );
}

#[test]
fn a_request_that_late_binding_has_held_for_a_minute_is_parked_and_not_released() {
    let mut proxy = Proxy::new(json!({}), 2);
    proxy.auto_settle = false;
    let [.., held] = [(); 3].map(|()| proxy.send(LONG, &[]));
    assert_eq!(seconds_parked(&mut proxy, held), 480);
}

#[test]
fn without_the_shim_parked_requests_are_routed_as_any_others() {
    let mut proxy = full(json!({}));
    let id = proxy.send(LONG, &[]);
    proxy.stop_shim();
    proxy.wait_millis(100);
    assert!(proxy.running.contains_key(&id));
}

#[test]
fn nothing_is_parked_if_admission_or_late_binding_is_off() {
    for key in ["conversation_admission", "late_binding"] {
        let mut proxy = full(json!({key: false}));
        let id = proxy.send(LONG, &[]);
        assert!(proxy.running.contains_key(&id), "{key}");
    }
}

#[test]
fn a_long_conversation_is_no_popular_prefix_and_stays_on_its_busy_replica() {
    let mut rig = Rig::with_policy("eta", 2);
    // The index cuts a prompt of more than 32,768 tokens into several runs.
    let turn = |number: u32| prompt(&[(1, 40_000), (2, 256 * number)]);
    let home = rig.serve(turn(1));
    for number in 2..30 {
        assert_eq!(rig.serve(turn(number)), home);
    }
    let branch = rig.send(prompt(&[(1, 40_000), (2, 256 * 29), (3, 20_000)]));
    assert_eq!(branch.slot, home);
    assert_eq!(rig.send(turn(30)).slot, home);
}
