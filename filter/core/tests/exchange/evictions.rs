//! Batch requests that the shim takes off their replicas.

use serde_json::json;
use warmpath_core::exchange::StreamId;
use warmpath_core::model::messages::{QueueDecisions, ToFilterKind};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{CHUNKED, COMPLETIONS, Envoy, STREAMED, TOKEN, UNSTREAMED};

fn run_batch_request(envoy: &mut Envoy, body: &str) -> StreamId {
    let id = envoy.post(COMPLETIONS, &[("x-warmpath-batch", "true")], body);
    assert_eq!(envoy.destination(id), None);
    envoy.grant(id);
    id
}

fn evict(envoy: &mut Envoy, request: StreamId) {
    envoy.tell(ToFilterKind::QueueDecisions(QueueDecisions {
        pool: "default".into(),
        evictions: vec![request],
        ..QueueDecisions::default()
    }));
}

#[test]
fn an_evicted_request_waits_again_however_often_and_blames_no_replica() {
    let mut envoy = Envoy::new(json!({}), 1);
    let mut id = run_batch_request(&mut envoy, UNSTREAMED);
    let mut earlier = Vec::new();
    for _ in 0..20 {
        evict(&mut envoy, id);
        let restarted = envoy
            .stream(id)
            .restarted_as
            .expect("it was not sent again");
        earlier.push(restarted);
        id = envoy.reenter(restarted);
        assert_eq!((envoy.destination(id), envoy.loads()), (None, vec![0]));
        let interactive = envoy.post(COMPLETIONS, &[], STREAMED);
        assert!(envoy.destination(interactive).is_some());
        envoy.complete(interactive);
        envoy.grant(id);
        assert_eq!(envoy.request(id).text(), UNSTREAMED);
    }
    for id in [id].into_iter().chain(earlier.into_iter().rev()) {
        envoy.reply(id, 200, "{}");
    }
    assert_eq!(envoy.failures(), 0);
    envoy.assert_idle();
}

#[test]
fn where_no_retry_leads_back_to_the_queue_the_client_is_told_to_resend() {
    let mut envoy = Envoy::new(json!({"envoy": {"eds": false}}), 1);
    let id = run_batch_request(&mut envoy, UNSTREAMED);
    evict(&mut envoy, id);
    assert_eq!(envoy.refusal(id), (429, "evicted".into()));
    envoy.assert_idle();
}

#[test]
fn a_reply_that_has_begun_and_cannot_be_continued_runs_on() {
    let mut envoy = Envoy::new(json!({}), 2);
    let id = run_batch_request(&mut envoy, STREAMED);
    envoy.begin_reply(id, 200, &[CHUNKED]);
    envoy.reply_chunk(id, TOKEN, false);
    evict(&mut envoy, id);
    envoy.reply_chunk(id, TOKEN, false);
    assert_eq!(envoy.stream(id).reply.text(), TOKEN.repeat(2));
}

#[test]
fn an_interactive_request_is_never_evicted() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.post(COMPLETIONS, &[], UNSTREAMED);
    evict(&mut envoy, id);
    envoy.reply(id, 200, "{}");
    assert_eq!(envoy.status(id), Some(200));
}
