//! How a reply's body is read, however it is cut into chunks.

use warmpath_core::Delivery::{self, AnnouncedStream, Stream, Whole};
use warmpath_core::inspect::reply::Fault::{self, Failed, Refused, Rejected, Unavailable};
use warmpath_core::inspect::reply::Progress;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

const TOKEN: &str = r#"{"choices":[{"delta":{"content":"error"},"finish_reason":null}]}"#;

/// The events with output, the fault, and whether it was cut. Every size of chunk must agree.
fn follow(delivery: Delivery, body: &str, is_framed: bool) -> (u32, Option<Fault>, bool) {
    let read = |size| {
        let mut progress = Progress::new(delivery);
        let chunks = body.as_bytes().chunks(size);
        chunks.for_each(|chunk| progress.read(chunk));
        let is_cut = progress.end(is_framed);
        (progress.outputs(), progress.fault(), is_cut)
    };
    let whole = read(usize::MAX);
    for size in (1..40).filter(|_| delivery != Whole) {
        assert_eq!(read(size), whole, "{body} in chunks of {size}");
    }
    whole
}

fn events(data: &[&str]) -> String {
    data.iter()
        .map(|data| format!("data: {data}\r\n\r\n"))
        .collect()
}

#[test]
fn each_engines_error_is_found_and_told_apart() {
    let errors = [
        (
            r#"{"error": {"type": "InternalServerError", "code": 500}}"#,
            Failed,
        ),
        (
            r#"{"error": {"type": "BadRequestError", "code": 400}}"#,
            Rejected,
        ),
        (
            r#"{"error": {"code": "context_length_exceeded"}}"#,
            Rejected,
        ),
        (
            r#"{"error": {"message": "The request queue is full.", "code": 503}}"#,
            Refused,
        ),
        (
            r#"{"object": "error", "message": "Timed out.", "code": 503}"#,
            Unavailable,
        ),
        (
            r#"{"type": "error", "error": {"type": "overloaded_error"}}"#,
            Refused,
        ),
        (
            r#"{"type": "response.failed", "response": {"error": {"code": "server_error"}}}"#,
            Failed,
        ),
        (r#"{"error": "the runner has stopped"}"#, Failed),
        (r#"{"choices": [{"finish_reason": "abort"}]}"#, Failed),
        (r#"{"choices": [{"finish_reason": "error"}]}"#, Failed),
        (
            r#"{"meta_info": {"finish_reason": {"type": "abort", "status_code": 400}}}"#,
            Rejected,
        ),
    ];
    for (error, fault) in errors {
        let stream = format!(": keep-alive\n\n{}", events(&[error, "[DONE]"]));
        assert_eq!(follow(Stream, &stream, true), (0, Some(fault), false));
        assert_eq!(follow(Stream, error, true), (0, Some(fault), false));
        assert_eq!(follow(Whole, error, true).1, Some(fault));
        let late = events(&[TOKEN, TOKEN, error]);
        assert_eq!(follow(Stream, &late, true), (2, Some(fault), false));
    }
}

#[test]
fn a_client_cannot_have_an_error_echoed() {
    let echoes = [
        r#"{"type": "response.completed", "response": {"error": null, "metadata": {"error": "x"}}}"#,
        r#"{"choices": [{"logprobs": {"top_logprobs": [{"error": -1}]}, "finish_reason": "stop"}]}"#,
        r#"{"choices": [{"text": "{\"error\": \"abort\"}", "finish_reason": "length"}]}"#,
        r#"{"message": {"tool_calls": [{"arguments": {"type": "error"}}]}, "done": true}"#,
    ];
    for echo in echoes {
        assert_eq!(follow(Stream, &events(&[echo]), false), (1, None, false));
        assert_eq!(follow(Whole, echo, false), (1, None, false));
    }
}

#[test]
fn a_stream_is_complete_only_with_its_apis_last_event() {
    let streams = [
        [TOKEN, "[DONE]"],
        [TOKEN, r#"{"choices": [{"finish_reason": "stop"}]}"#],
        [r#"{"meta_info": {"finish_reason": null}}"#, "[DONE]"],
        [
            r#"{"type": "content_block_delta"}"#,
            r#"{"type": "message_stop"}"#,
        ],
        [
            r#"{"type": "response.created"}"#,
            r#"{"type": "response.incomplete"}"#,
        ],
        [r#"{"done": false}"#, r#"{"done": true}"#],
        [r#"{"stop": false}"#, r#"{"stop": true}"#],
    ];
    for [first, last] in streams {
        for is_framed in [true, false] {
            let ending = |body: &str| {
                let (_, fault, is_cut) = follow(Stream, body, is_framed);
                (fault, is_cut)
            };
            assert_eq!(ending(&events(&[first, last])), (None, false));
            assert_eq!(ending(&events(&[first])), (Some(Failed), true));
            let mid_event = events(&[first]) + "data: " + &last[..4];
            assert_eq!(ending(&mid_event), (Some(Failed), true));
        }
    }
    // For an unknown API, only the HTTP framing shows that a reply was cut.
    assert_eq!(follow(Stream, "data: 1\n\n", true), (1, None, false));
    assert_eq!(
        follow(Stream, "data: 1\n\n", false),
        (1, Some(Failed), true)
    );
}

#[test]
fn comments_and_announcements_are_no_output() {
    let mut progress = Progress::new(AnnouncedStream);
    progress.read(b": keep-alive\n\nevent: message_start\ndata: {\"type\":\"message_start\"}\n\n");
    assert_eq!(progress.outputs(), 0);
    progress.read(b"data: {\"delta\":{\"text\":\"a\"}}\n\n");
    assert_eq!(progress.outputs(), 1);
    assert_eq!(
        follow(Stream, ": keep-alive\n\n", true),
        (0, Some(Failed), true)
    );
}

#[test]
fn an_event_too_long_to_keep_cuts_nothing() {
    let mut progress = Progress::new(Stream);
    progress.read(events(&[TOKEN]).as_bytes());
    let long = events(&[&format!(
        r#"{{"done": true, "text": "{}"}}"#,
        "a".repeat(2 << 20)
    )]);
    long.as_bytes()
        .chunks(16_384)
        .for_each(|chunk| progress.read(chunk));
    assert!(!progress.end(false) && progress.fault().is_none());
}
