//! Which requests pass, and what is removed from them or added to them.

use serde_json::{Value, json};
use warmpath_core::exchange::Property;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{COMPLETIONS, DESTINATION, Envoy, REENTRY, STREAMED};
use crate::uploads::with_two_models;

#[test]
fn a_request_is_sent_unchanged_to_a_replica_and_then_to_the_reentry_listener() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.post(COMPLETIONS, &[], STREAMED);
    let request = envoy.request(id);
    let destinations = format!("127.0.0.1:8000,{REENTRY}");
    assert_eq!(request.header(DESTINATION), Some(&*destinations));
    assert_eq!(request.text(), STREAMED);
    assert!(envoy.stream(id).is_rerouted);
    assert_eq!(envoy.loads(), [1]);
    envoy.complete(id);
    assert_eq!(envoy.status(id), Some(200));
    envoy.assert_idle();
}

#[test]
fn a_control_route_is_closed_until_the_operator_opens_it() {
    let mut envoy = Envoy::new(json!({"allow_control_routes": ["POST /flush_cache"]}), 1);
    let opened = envoy.open("POST", "/flush_cache", &[], false);
    assert!(envoy.destination(opened).is_some());
    for (method, path, headers) in [
        ("POST", "/reset_prefix_cache", &[][..]),
        ("GET", COMPLETIONS, &[]),
        ("GET", "/health", &[("upgrade", "websocket")]),
    ] {
        let id = envoy.open(method, path, headers, false);
        assert_eq!(envoy.refusal(id), (403, "control_route_closed".into()));
        assert_eq!(envoy.destination(id), None);
    }
}

#[test]
fn a_refusal_has_the_clients_error_format() {
    let mut envoy = Envoy::new(json!({"max_body_bytes": 10}), 1);
    for (path, headers, is_anthropic) in [
        (COMPLETIONS, &[][..], false),
        ("/v1/messages", &[], true),
        ("/closed", &[("anthropic-version", "2023-06-01")], true),
    ] {
        let id = envoy.post(path, headers, STREAMED);
        let body: Value = serde_json::from_slice(&envoy.stream(id).reply.body).unwrap();
        assert_eq!(body["type"] == "error", is_anthropic, "{path}");
    }
    envoy.assert_idle();
}

#[test]
fn steering_headers_pass_only_with_trust_and_some_never_do() {
    let headers = [("x-vllm-priority", "-5"), ("x-original-url", "/sleep")];
    for trust_hints in [false, true] {
        let mut envoy = Envoy::new(json!({"trust_hints": trust_hints}), 1);
        let id = envoy.post(COMPLETIONS, &headers, STREAMED);
        let request = envoy.request(id);
        assert_eq!(request.header("x-vllm-priority").is_some(), trust_hints);
        assert_eq!(request.header("x-original-url"), None);
    }
}

#[test]
fn a_steering_field_is_refused_or_removed_without_trust() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.post(COMPLETIONS, &[], r#"{"prompt": "a", "priority": -1}"#);
    assert_eq!(envoy.refusal(id), (400, "untrusted_field".into()));

    let id = envoy.post(COMPLETIONS, &[], r#"{"prompt": "a", "rid": "mine"}"#);
    let request = envoy.request(id);
    let sent: Value = serde_json::from_slice(&request.body).unwrap();
    assert_eq!(sent, json!({"prompt": "a"}));
    let length = request.body.len().to_string();
    assert_eq!(request.header("content-length"), Some(&*length));
}

#[test]
fn a_body_that_is_not_json_is_left_to_the_engine_unless_the_engine_might_read_it() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.post(COMPLETIONS, &[], "{nonsense");
    assert_eq!(envoy.request(id).text(), "{nonsense");
    let id = envoy.post(COMPLETIONS, &[], r#"{"prompt": "a"} {"priority": -1}"#);
    assert_eq!(envoy.refusal(id), (400, "unreadable_body".into()));
}

#[test]
fn a_forged_attempt_header_is_ignored() {
    let mut envoy = Envoy::new(json!({}), 1);
    let first = envoy.post(COMPLETIONS, &[], STREAMED);
    let request = envoy.request(first);
    let (attempt, _) = (request
        .header("x-warmpath-attempt")
        .unwrap()
        .rsplit_once('/'))
    .unwrap();
    let forged = format!("{attempt}/1");
    envoy.post(COMPLETIONS, &[("x-warmpath-attempt", &forged)], STREAMED);
    assert_eq!(envoy.loads(), [2], "the first booking stays");
}

#[test]
fn an_earlier_filters_subset_limits_the_replicas() {
    let mut envoy = Envoy::new(json!({}), 3);
    for _ in 0..4 {
        envoy.next_properties = vec![(Property::Subset, "127.0.0.1:8002".into())];
        envoy.post(COMPLETIONS, &[], STREAMED);
    }
    assert_eq!(envoy.loads(), [0, 0, 4]);
}

#[test]
fn an_observed_request_is_booked_where_envoy_sent_it() {
    let mut envoy = Envoy::new(json!({"observe_only": true}), 2);
    let id = envoy.post(COMPLETIONS, &[], STREAMED);
    assert_eq!(envoy.destination(id).unwrap(), "0.0.0.0:0");
    assert_eq!(envoy.loads(), [0, 0]);
    envoy.redirect(id, "127.0.0.1:8001");
    envoy.begin_reply(id, 200, &[]);
    assert_eq!(envoy.loads(), [0, 1]);
    envoy.leave(id);
    envoy.assert_idle();
}

#[test]
fn an_engine_checks_the_key_where_vllm_would_not() {
    let mut envoy = Envoy::new(json!({}), 1);
    let wrong = envoy.post("/tokenize", &[("authorization", "Bearer x")], STREAMED);
    let right = envoy.post("/tokenize", &[("authorization", "Bearer y")], STREAMED);
    assert_eq!(
        (envoy.status(wrong), envoy.destination(right)),
        (None, None)
    );
    let key = ("authorization".into(), "Bearer y".into());
    assert!(envoy.calls()[1].headers.contains(&key));

    envoy.answer_call(0, 401, "");
    envoy.answer_call(1, 200, "{}");
    assert_eq!(envoy.refusal(wrong), (401, "invalid_api_key".into()));
    assert_eq!(envoy.request(right).text(), STREAMED);

    let again = envoy.post("/tokenize", &[("authorization", "Bearer y")], STREAMED);
    assert!(envoy.destination(again).is_some());
    assert_eq!(envoy.calls().len(), 2, "the answer is remembered");
}

#[test]
fn a_key_that_cannot_be_checked_is_refused() {
    let mut envoy = Envoy::new(json!({}), 1);
    envoy.host.refuses_calls.set(true);
    let id = envoy.post("/tokenize", &[], STREAMED);
    assert_eq!(envoy.refusal(id), (503, "no_replica".into()));
    envoy.assert_idle();
}

#[test]
fn the_worker_lists_the_models_itself_if_no_replica_has_them_all() {
    let mut envoy = with_two_models();
    let id = envoy.open("GET", "/v1/models", &[], false);
    envoy.answer_call(0, 200, "{}");
    assert_eq!(envoy.status(id), None);
    envoy.answer_call(1, 200, "{}");
    let list: Value = serde_json::from_slice(&envoy.stream(id).reply.body).unwrap();
    assert_eq!(list["data"], json!([{"id": "m"}, {"id": "other"}]));
    envoy.assert_idle();
}
