//! Each host call costs about a microsecond in Envoy, so the plain path's calls are listed here.

use serde_json::json;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{CHUNKED, COMPLETIONS, DONE, Envoy, STREAMED, TOKEN};

#[test]
fn a_stream_that_is_not_relayed_makes_only_these_calls() {
    let mut envoy = Envoy::new(json!({"continue_streams": false}), 2);
    let calls = |envoy: &Envoy| envoy.host.log.take().join(" ");
    let id = envoy.open("POST", COMPLETIONS, &[], true);
    assert_eq!(calls(&envoy), "headers property");
    envoy.send(id, STREAMED, true);
    assert_eq!(
        calls(&envoy),
        "body set_header set_header property clear_route_cache"
    );
    envoy.begin_reply(id, 200, &[CHUNKED]);
    assert_eq!(calls(&envoy), "headers set_header");
    for chunk in [TOKEN, TOKEN, DONE] {
        envoy.reply_chunk(id, chunk, false);
        assert_eq!(calls(&envoy), "body");
    }
    envoy.reply_chunk(id, "", true);
    assert_eq!(calls(&envoy), "");
}
