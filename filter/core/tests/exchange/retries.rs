//! Holding a reply's headers until its first token, and moving a request whose replica fails.

use serde_json::json;
use warmpath_core::exchange::StreamId;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{CHUNKED, COMPLETIONS, DONE, ERROR, Envoy, REENTRY, STREAMED, TOKEN};

const KEEP_ALIVE: &str = ": keep-alive\n\n";

/// Two replicas, and a streamed request that one of them has.
fn sent() -> (Envoy, StreamId) {
    let mut envoy = Envoy::new(json!({}), 2);
    let id = envoy.post(COMPLETIONS, &[], STREAMED);
    (envoy, id)
}

fn freeze(envoy: &mut Envoy, id: StreamId) {
    let address = envoy.destination(id).unwrap();
    envoy.publish(|members| {
        members
            .iter_mut()
            .for_each(|member| member.frozen = member.address == address);
    });
    envoy.tick();
}

/// Follows a restarted stream through the re-entry listener to a second replica, which answers it.
#[track_caller]
fn assert_moves(envoy: &mut Envoy, id: StreamId) {
    assert_eq!(envoy.status(id), None, "the client saw the failed reply");
    let restarted = envoy.stream(id).restarted_as.expect("it was not retried");
    let (request, length) = (envoy.request(restarted), STREAMED.len().to_string());
    assert_eq!(envoy.destination(restarted).unwrap(), REENTRY);
    assert_eq!(request.header(":method"), Some("POST"));
    assert_eq!(request.header("content-length"), Some(&*length));
    let again = envoy.reenter(restarted);
    assert_ne!(
        envoy.destination(again).unwrap(),
        envoy.destination(id).unwrap()
    );
    assert_eq!(envoy.request(again).text(), STREAMED);
    envoy.complete(again);
    envoy.complete(restarted);
    assert_eq!(envoy.stream(restarted).reply.text(), [TOKEN, DONE].concat());
    envoy.assert_idle();
}

#[test]
fn headers_wait_for_the_first_token_only_if_another_replica_could_take_over() {
    for (replicas, status) in [(1, Some(200)), (2, None)] {
        let mut envoy = Envoy::new(json!({}), replicas);
        let id = envoy.post(COMPLETIONS, &[], STREAMED);
        envoy.begin_reply(id, 200, &[CHUNKED]);
        envoy.reply_chunk(id, KEEP_ALIVE, false);
        assert_eq!(envoy.status(id), status);
        envoy.reply_chunk(id, TOKEN, false);
        assert_eq!(envoy.stream(id).reply.text(), [KEEP_ALIVE, TOKEN].concat());
    }
}

#[test]
fn headers_are_held_for_thirty_seconds_at_most() {
    let (mut envoy, id) = sent();
    envoy.begin_reply(id, 200, &[CHUNKED]);
    envoy.reply_chunk(id, KEEP_ALIVE, false);
    envoy.wait(29);
    assert_eq!(envoy.status(id), None);
    envoy.wait(2);
    assert_eq!(envoy.status(id), Some(200));
    envoy.reply_chunk(id, TOKEN, false);
    envoy.reply_chunk(id, DONE, true);
    assert_eq!(
        envoy.stream(id).reply.text(),
        [KEEP_ALIVE, TOKEN, DONE].concat()
    );
    envoy.assert_idle();
}

#[test]
fn no_more_than_a_quarter_mebibyte_is_held() {
    let (mut envoy, id) = sent();
    envoy.begin_reply(id, 200, &[CHUNKED]);
    envoy.reply_chunk(id, KEEP_ALIVE.repeat(20_000), false);
    assert_eq!(envoy.status(id), Some(200));
    envoy.reply_chunk(id, ERROR, true);
    assert_eq!(envoy.stream(id).restarted_as, None);
}

#[test]
fn an_error_in_place_of_the_first_token_moves_the_request_wherever_it_is_split() {
    for split in 0..=ERROR.len() {
        let (mut envoy, id) = sent();
        envoy.begin_reply(id, 200, &[CHUNKED]);
        envoy.reply_chunk(id, &ERROR[..split], false);
        envoy.reply_chunk(id, &ERROR[split..], false);
        assert_moves(&mut envoy, id);
        assert_eq!(envoy.failures(), 1);
    }
}

#[test]
fn an_empty_stream_or_a_503_moves_the_request() {
    for (status, body, failures) in [(200, "", 1), (503, "{}", 0), (529, "{}", 0)] {
        let (mut envoy, id) = sent();
        envoy.reply(id, status, body);
        assert_moves(&mut envoy, id);
        assert_eq!(envoy.failures(), failures);
    }
}

#[test]
fn a_400_or_a_500_reaches_the_client() {
    for (status, failures) in [(400, 0), (500, 1)] {
        let (mut envoy, id) = sent();
        envoy.reply(id, status, "{}");
        assert_eq!(envoy.status(id), Some(status));
        assert_eq!(envoy.failures(), failures);
        envoy.assert_idle();
    }
}

#[test]
fn a_request_with_side_effects_is_not_sent_twice() {
    let mut envoy = Envoy::new(json!({}), 2);
    let id = envoy.post("/v1/videos", &[], "{}");
    envoy.reply(id, 503, "{}");
    assert_eq!(envoy.status(id), Some(503));
}

#[test]
fn a_reply_from_the_reentry_listener_is_not_retried_again() {
    let (mut envoy, id) = sent();
    envoy.redirect(id, REENTRY);
    envoy.reply(id, 503, "{}");
    assert_eq!(envoy.status(id), Some(503));
}

#[test]
fn a_request_leaves_a_frozen_replica_with_or_without_reply_headers() {
    for has_headers in [false, true] {
        let (mut envoy, id) = sent();
        if has_headers {
            envoy.begin_reply(id, 200, &[CHUNKED]);
        }
        freeze(&mut envoy, id);
        assert_moves(&mut envoy, id);
    }
}

#[test]
fn a_client_that_has_the_headers_of_a_frozen_replica_is_reset() {
    let (mut envoy, id) = sent();
    envoy.begin_reply(id, 200, &[CHUNKED]);
    envoy.wait(31);
    freeze(&mut envoy, id);
    assert!(envoy.stream(id).is_reset);
    envoy.assert_idle();
}

#[test]
fn under_another_control_plane_a_retry_goes_straight_to_the_next_replica() {
    let mut envoy = Envoy::new(json!({"envoy": {"eds": false}}), 2);
    let id = envoy.post(COMPLETIONS, &[], STREAMED);
    let before = envoy.loads();
    envoy.reply(id, 200, ERROR);
    let restarted = envoy.stream(id).restarted_as.unwrap();
    envoy.begin_reply(restarted, 200, &[CHUNKED]);
    assert_eq!(envoy.loads(), [before[1], before[0]]);
    envoy.reply_chunk(restarted, [TOKEN, DONE].concat(), true);
    envoy.assert_idle();
}
