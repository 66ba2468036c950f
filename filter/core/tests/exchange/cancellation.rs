//! A client that leaves, in each state of its exchange, leaves nothing behind.

use serde_json::json;
use warmpath_core::exchange::StreamId;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{CHUNKED, COMPLETIONS, ERROR, Envoy, STREAMED, TOKEN};
use crate::prefill::split;

#[test]
fn a_client_leaves_after_any_step_of_a_request() {
    let steps: [fn(&mut Envoy, StreamId); 6] = [
        |envoy, id| envoy.send(id, &STREAMED[..10], false),
        |envoy, id| envoy.send(id, &STREAMED[10..], true),
        |envoy, id| envoy.begin_reply(id, 200, &[CHUNKED]),
        |envoy, id| envoy.reply_chunk(id, ": keep-alive\n\n", false),
        |envoy, _| envoy.wait(31),
        |envoy, id| envoy.reply_chunk(id, TOKEN, false),
    ];
    for done in 0..=steps.len() {
        let mut envoy = Envoy::new(json!({}), 2);
        let id = envoy.open("POST", COMPLETIONS, &[], true);
        steps[..done].iter().for_each(|step| step(&mut envoy, id));
        envoy.leave(id);
        envoy.assert_idle();
    }
}

#[test]
fn a_client_leaves_the_queue_before_its_grant() {
    let (mut envoy, running) = Envoy::full();
    let queued = envoy.post(COMPLETIONS, &[], STREAMED);
    envoy.complete(running);
    envoy.leave(queued);
    envoy.grant(queued);
    envoy.assert_idle();
}

#[test]
fn a_client_leaves_during_the_key_check() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.post("/tokenize", &[], STREAMED);
    envoy.leave(id);
    envoy.answer_call(0, 200, "{}");
    envoy.assert_idle();
}

#[test]
fn a_client_leaves_after_its_stream_was_restarted() {
    let mut envoy = Envoy::new(json!({}), 2);
    let id = envoy.post(COMPLETIONS, &[], STREAMED);
    envoy.reply(id, 200, ERROR);
    envoy.leave(envoy.stream(id).restarted_as.unwrap());
    envoy.assert_idle();
}

#[test]
fn a_restart_that_never_reaches_the_worker_is_closed_at_the_next_tick() {
    let mut envoy = Envoy::new(json!({}), 2);
    envoy.drops_restarts = true;
    let id = envoy.post(COMPLETIONS, &[], STREAMED);
    envoy.reply(id, 200, ERROR);
    envoy.tick();
    envoy.assert_idle();
}

#[test]
fn a_prefill_outlives_its_client_and_then_ends() {
    let (mut envoy, id) = split(json!({}));
    envoy.leave(id);
    assert_eq!((envoy.loads(), envoy.calls().len()), (vec![1, 0, 0], 1));
    envoy.answer_call(0, 200, TOKEN);
    envoy.assert_idle();
}
