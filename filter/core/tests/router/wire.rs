//! Paths, headers, replies and the link: what the filter reads and writes.

use std::time::Duration;

use serde_json::{Value, json};
use warmpath_core::inspect::reply;
use warmpath_core::inspect::route::has_readable_body;
use warmpath_core::link::session::{Session, Step};
use warmpath_core::model::Api;
use warmpath_core::{Attempt, Dialect, Refusal, Time};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

#[test]
fn only_bodies_that_may_be_json_are_buffered() {
    for (api, method, content_type, expected) in [
        (Api::Chat, "POST", "application/x-www-form-urlencoded", true),
        (Api::Chat, "POST", "multipart/form-data; boundary=b", true),
        (Api::Responses, "GET", "", false),
        (Api::Other, "POST", "Application/JSON; charset=utf-8", true),
        (Api::Other, "POST", "", true),
        (Api::Other, "POST", "multipart/mixed; boundary=json", false),
        (Api::Other, "POST", "audio/wav", false),
    ] {
        let header = |name: &str| match name {
            ":method" => Some(method.into()),
            _ => Some(content_type.into()),
        };
        assert_eq!(has_readable_body(api, header), expected, "{content_type}");
    }
}

#[test]
fn a_models_name_stays_text_in_either_dialect() {
    let refusal = Refusal::UnknownModel("a\"b\n".into());
    let body = |dialect| serde_json::from_str::<Value>(&refusal.body(dialect)).unwrap();
    let message = "The model `a\"b\n` does not exist.";
    let error = json!({"message": message, "type": "invalid_request_error", "param": "model", "code": "model_not_found"});
    assert_eq!(body(Dialect::OpenAi), json!({"error": error}));
    assert_eq!(
        body(Dialect::Anthropic),
        json!({"type": "error", "error": {"type": "not_found_error", "message": message}})
    );
}

#[test]
fn usage_is_found_at_the_end_of_a_reply() {
    for (tail, tokens) in [
        (
            r#""usage":{"prompt_tokens":128,"completion_tokens":4,"prompt_tokens_details":{"cached_tokens":96},"completion_tokens_details":null}}"#,
            Some(4),
        ),
        (
            r#""max_output_tokens":900,"usage": {"output_tokens": 17, "details": {"tool_output_tokens": 0}}}"#,
            Some(17),
        ),
        (r#""content":"say \"completion_tokens\": 5"}"#, None),
    ] {
        assert_eq!(reply::output_tokens(tail.as_bytes()), tokens, "{tail}");
    }
}

#[test]
fn an_attempt_survives_its_header() {
    assert_eq!(
        Attempt::parse(b"3.9.77.8.1500.0.4095;chat;team;1.2.3.4:5,::1")
            .unwrap()
            .to_string(),
        "3.9.77.8.1500.0.4095;chat;team;1.2.3.4:5,::1"
    );
    for garbled in [&b""[..], b"3.9", b"3.9.77.x", b"3.9.77.1500.70000", b"\xff"] {
        assert_eq!(Attempt::parse(garbled), None);
    }
}

#[test]
fn a_frozen_shim_gets_a_bounded_number_of_reports_and_is_then_given_up() {
    let at = |millis| Time::after_origin(Duration::from_millis(millis));
    let mut session = Session::default();
    assert_eq!(session.poll(true, at(0)), Some(Step::Connect));
    session.opened(7, at(0));
    let reports = (1..40)
        .filter_map(|tick| session.poll(true, at(tick * 100)))
        .count();
    assert_eq!(reports, 32);
    session.acknowledged(1, at(4000));
    assert_eq!(session.poll(true, at(4100)), Some(Step::Report(7)));
    assert_eq!(session.poll(true, at(8900)), None);
    assert_eq!(session.poll(true, at(9000)), Some(Step::Abandon(7)));

    assert_eq!(session.poll(true, at(9500)), Some(Step::Connect));
    session.opened(8, at(9500));
    session.closed(7, at(9600));
    assert_eq!(
        session.handle(),
        Some(8),
        "the closing of the old stream must not end the new one"
    );
}
