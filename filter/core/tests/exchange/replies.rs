//! What the client gets of a reply, and what the router learns from it.

use serde_json::json;
use warmpath_core::exchange::Property;
use warmpath_core::model::messages::{QuotaResponse, ToFilterKind};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{CHUNKED, COMPLETIONS, DONE, ERROR, Envoy, STREAMED, TOKEN, UNSTREAMED};

#[test]
fn a_whole_stream_passes_unchanged_wherever_it_is_split() {
    let body = [": keep-alive\n\n", TOKEN, TOKEN, DONE].concat();
    let mut envoy = Envoy::new(json!({}), 2);
    for size in 1..=body.len() {
        let id = envoy.post(COMPLETIONS, &[], STREAMED);
        envoy.begin_reply(id, 200, &[CHUNKED]);
        for chunk in body.as_bytes().chunks(size) {
            envoy.reply_chunk(id, chunk, false);
        }
        envoy.reply_chunk(id, "", true);
        assert_eq!(envoy.stream(id).reply.text(), body);
    }
    assert_eq!(envoy.failures(), 0);
    envoy.assert_idle();
}

#[test]
fn a_stream_that_stops_short_ends_with_an_error_event() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.post(COMPLETIONS, &[], STREAMED);
    envoy.begin_reply(id, 200, &[CHUNKED]);
    envoy.reply_chunk(id, TOKEN, false);
    envoy.reply_chunk(id, TOKEN, true);
    let reply = envoy.stream(id).reply;
    let added = reply.text().strip_prefix(&TOKEN.repeat(2)).unwrap();
    assert!(added.contains("event: error") && added.contains("stream_cut"));
    assert_eq!(envoy.failures(), 1);
}

#[test]
fn an_unframed_stream_that_stops_short_is_reset_unless_that_would_look_like_its_end() {
    for (protocol, is_reset) in [("HTTP/1.1", true), ("HTTP/1.0", false)] {
        let mut envoy = Envoy::new(json!({}), 1);
        envoy.next_properties = vec![(Property::Protocol, protocol.into())];
        let id = envoy.post(COMPLETIONS, &[], STREAMED);
        envoy.begin_reply(id, 200, &[]);
        envoy.reply_chunk(id, TOKEN, false);
        envoy.reply_chunk(id, "", true);
        let stream = envoy.stream(id);
        assert_eq!(stream.is_reset, is_reset);
        assert_eq!(stream.reply.text().contains("stream_cut"), !is_reset);
        envoy.assert_idle();
    }
}

#[test]
fn a_failure_after_the_first_token_counts_against_the_replica() {
    let mut envoy = Envoy::new(json!({}), 2);
    let [reported, broken, left] = [(); 3].map(|()| {
        let id = envoy.post(COMPLETIONS, &[], STREAMED);
        envoy.begin_reply(id, 200, &[CHUNKED]);
        envoy.reply_chunk(id, TOKEN, false);
        id
    });
    envoy.leave(left);
    assert_eq!(envoy.failures(), 0);
    envoy.reply_chunk(reported, [ERROR, DONE].concat(), true);
    assert_eq!(
        envoy.stream(reported).reply.text(),
        [TOKEN, ERROR, DONE].concat()
    );
    assert_eq!(envoy.failures(), 1);
    envoy.break_off(broken);
    assert_eq!(envoy.failures(), 2);
}

#[test]
fn no_header_tells_the_client_where_the_replica_is() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.open("GET", "/health", &[], false);
    let location = ("location", "http://127.0.0.1:8000/ready");
    envoy.begin_reply(id, 307, &[location, ("alt-svc", "h3"), ("server", "x")]);
    let reply = envoy.stream(id).reply;
    let shown = ["location", "alt-svc", "server"].map(|name| reply.header(name));
    assert_eq!(shown, [Some("/ready"), None, Some("x")]);
}

#[test]
fn the_decision_is_written_only_where_the_operator_asks() {
    for (response_headers, access_log) in [(false, false), (true, false), (false, true)] {
        let wanted = json!({"response_headers": response_headers, "access_log": access_log});
        let mut envoy = Envoy::new(json!({"annotations": wanted}), 1);
        let id = envoy.post(COMPLETIONS, &[], STREAMED);
        let logged = envoy.stream(id).log_fields.remove("warmpath_replica");
        assert_eq!(logged.as_deref(), access_log.then_some("r0"));
        envoy.complete(id);
        let reply = envoy.stream(id).reply;
        assert_eq!(
            reply.header("x-warmpath-replica"),
            response_headers.then_some("r0")
        );
    }
}

#[test]
fn a_token_quota_is_charged_the_reported_usage_wherever_the_reply_is_split() {
    let quota = json!({"gate_type": "token-quota", "gate_params": {"limit": 1_000_000}});
    let mut envoy = Envoy::new(json!({"gate": quota}), 1);
    let body = r#"{"choices": [], "usage": {"prompt_tokens": 70, "completion_tokens": 8}}"#;
    for split in 0..=body.len() {
        let id = envoy.post(COMPLETIONS, &[("accept-encoding", "gzip")], UNSTREAMED);
        envoy.tell(ToFilterKind::QuotaResponse(QuotaResponse {
            pool: "default".into(),
            request: id,
            ..QuotaResponse::default()
        }));
        assert_eq!(envoy.request(id).header("accept-encoding"), None);
        envoy.begin_reply(id, 200, &[CHUNKED]);
        envoy.reply_chunk(id, &body[..split], false);
        envoy.reply_chunk(id, &body[split..], true);
    }
    envoy.assert_idle();
    let gates = envoy.reports.iter().flat_map(|report| &report.gates);
    let charged = gates
        .flat_map(|gates| &gates.settlements)
        .map(|settled| settled.tokens);
    assert_eq!(Vec::from_iter(charged), vec![Some(78); body.len() + 1]);
}

#[test]
fn a_stored_response_is_fetched_from_the_replica_that_made_it() {
    let mut envoy = Envoy::new(json!({}), 4);
    for index in 0..8 {
        let id = envoy.post("/v1/responses", &[], format!(r#"{{"input": "{index}"}}"#));
        envoy.begin_reply(id, 200, &[CHUNKED]);
        envoy.reply_chunk(id, r#"{"id": "re"#, false);
        envoy.reply_chunk(id, format!(r#"sp_{index}"}}"#), true);
        let fetch = envoy.open("GET", &format!("/v1/responses/resp_{index}"), &[], false);
        assert_eq!(envoy.destination(fetch), envoy.destination(id));
    }
}
