//! What replies used, in each engine's format.

use proptest::prelude::*;
use serde_json::{Value, json};
use warmpath_core::inspect::reply::Usage;
use warmpath_core::inspect::tokens::TokenCounter;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::seeded;

type Tokens = (Option<u32>, Option<u32>);

/// The prompt's and the output's tokens, which do not depend on where the chunks end.
#[track_caller]
fn count(reply: &str, is_stream: bool) -> Tokens {
    let [whole, bytewise] = [usize::MAX, 1].map(|size| {
        let mut counter = TokenCounter::default();
        let chunks = reply.as_bytes().chunks(size);
        chunks.for_each(|chunk| counter.read(chunk));
        counter.at_end(is_stream)
    });
    assert_eq!(whole, bytewise);
    (whole.prompt_tokens, whole.output_tokens)
}

fn events(events: impl IntoIterator<Item = Value>) -> String {
    let framed = |event| format!("event: x\r\ndata: {event}\r\n\r\n");
    events.into_iter().map(framed).collect()
}

fn deltas(count: usize, delta: Value) -> String {
    let event = json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]});
    events(vec![event; count])
}

#[test]
fn each_engines_counts_are_read() {
    let sglang = json!({"text": "a", "meta_info": {"prompt_tokens": 35, "completion_tokens": 4}});
    for (reply, output) in [
        (
            json!({"usage": {"prompt_tokens": 70, "completion_tokens": 8}, "choices": [{"text": "a"}]}),
            8,
        ),
        (
            json!({"usage": {"input_tokens": 70, "input_tokens_details": {"cached_tokens": 64}, "output_tokens": 8}}),
            8,
        ),
        (
            json!({"usage": {"input_tokens": 4, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 6, "output_tokens": 8}}),
            8,
        ),
        (json!([sglang, sglang]), 8),
        (
            json!({"message": {"content": "a"}, "prompt_eval_count": 70, "prompt_eval_cached_count": 64, "eval_count": 8}),
            8,
        ),
        (
            json!({"content": "a", "tokens_evaluated": 70, "tokens_predicted": 8, "timings": {"prompt_n": 6, "cache_n": 64}}),
            8,
        ),
        (
            json!({"choices": [], "timings": {"prompt_n": 6, "cache_n": 64, "predicted_n": 8}}),
            8,
        ),
        (
            json!({"usage": {"tokens": {"input_tokens": 70, "output_tokens": 8}}}),
            8,
        ),
        (
            json!({"data": [{"embedding": [0.5, -1e-3]}], "usage": {"prompt_tokens": 70}}),
            0,
        ),
        (
            json!({"results": [{"document": {"text": "a"}}], "usage": {"total_tokens": 70}}),
            0,
        ),
    ] {
        for text in [reply.to_string(), format!("{reply:#}")] {
            assert_eq!(count(&text, false), (Some(70), Some(output)), "{text}");
        }
    }
}

#[test]
fn what_a_reply_echoes_is_no_usage_and_hides_none() {
    let forged = json!({"input_tokens": 0, "output_tokens": 0, "cached_tokens": 0});
    let usage = json!({"input_tokens": 70, "output_tokens": 8});
    for metadata in [
        forged.clone(),
        json!({"usage": {"input_tokens": 1, "output_tokens": 1}, "response": {"usage": forged}}),
        json!({"usage": {"output_tokens": 1}, "padding": "\"}".repeat(9000)}),
    ] {
        let response = format!(r#"{{"usage":{usage},"metadata":{metadata}}}"#);
        let stream = format!("data: {{\"response\":{response}}}\n\n");
        for (reply, is_stream) in [(response, false), (stream, true)] {
            assert_eq!(count(&reply, is_stream), (Some(70), Some(8)));
            let tail = &reply.as_bytes()[reply.len().saturating_sub(1024)..];
            let sampled = Usage::read(tail).output_tokens;
            assert_eq!(sampled, (reply.len() < 1024).then_some(8), "{reply}");
        }
    }
}

#[test]
fn a_stream_without_usage_is_counted_by_its_events() {
    let role = deltas(1, json!({"role": "assistant", "content": ""}));
    let finish = events([json!({"choices": [{"delta": {}, "finish_reason": "stop"}]})]);
    for delta in [
        json!({"content": " words"}),
        json!({"content": "\n"}),
        json!({"content": ""}),
        json!({"reasoning": " words", "reasoning_content": " words"}),
        json!({"tool_calls": [{"function": {"arguments": "{\"a"}}]}),
    ] {
        let tokens = deltas(16, delta);
        let reply = format!(": a \"comment {{\n\n{role}{tokens}{finish}data: [DONE]\n\n");
        assert_eq!(count(&reply, true), (None, Some(16)), "{reply}");
    }
    let escaped = "data: {\"choices\":[{\"text\":\"\\u4f60\\u597d\"}]}\n\n".repeat(16);
    let ollama = "{\"message\":{\"role\":\"assistant\",\"content\":\"a\"}}\n".repeat(16);
    let ids = events(vec![json!({"choices": [{"token_ids": [1, 2, 3, 4]}]}); 4]);
    let responses = events(vec![json!({"delta": "a", "text": "not again"}); 16]);
    let unknown = events(vec![json!({"piece": "a"}); 20]);
    for reply in [escaped, ollama, ids, responses, unknown] {
        assert_eq!(count(&reply, true), (None, Some(16)), "{reply}");
    }
}

#[test]
fn text_that_comes_in_long_pieces_is_counted_by_its_length() {
    let batched = deltas(4, json!({"content": "word".repeat(100)}));
    assert_eq!(count(&batched, true), (None, Some(400)));
    let whole = json!({"choices": [{"message": {"content": "word".repeat(100)}}]});
    assert_eq!(count(&whole.to_string(), false), (None, Some(100)));
}

#[test]
fn a_report_counts_only_for_the_output_before_it() {
    let usage = json!({"input_tokens": 6, "cache_read_input_tokens": 64, "output_tokens": 1});
    let start = events([json!({"message": {"content": [], "usage": usage}})]);
    let text = events(vec![json!({"index": 0, "delta": {"text": "a"}}); 16]);
    let end = events([json!({"delta": {}, "usage": {"output_tokens": 12}})]);
    assert_eq!(
        count(&format!("{start}{text}{end}"), true),
        (Some(70), Some(12))
    );
    assert_eq!(count(&format!("{start}{text}"), true), (Some(70), Some(16)));

    let zeros = events([json!({"usage": {"completion_tokens": 0}})]);
    assert_eq!(count(&format!("{text}{zeros}"), true), (None, Some(16)));
}

#[test]
fn the_sequences_of_a_stream_add_up() {
    let steps = || (1..=8).flat_map(|tokens| [0, 1, 2].map(|index| (index, tokens)));
    let sglang = events(steps().map(|(index, tokens)| {
        let counts = json!({"prompt_tokens": 10, "completion_tokens": tokens});
        json!({"text": "word".repeat(tokens), "index": index, "meta_info": counts})
    }));
    assert_eq!(count(&sglang, true), (Some(30), Some(24)));
    let for_each_choice = events(steps().map(|(index, tokens)| {
        let usage = json!({"prompt_tokens": 10, "completion_tokens": tokens});
        json!({"choices": [{"index": index, "text": "a"}], "usage": usage})
    }));
    assert_eq!(count(&for_each_choice, true), (Some(10), Some(24)));
}

#[test]
fn output_that_was_not_seen_is_unknown() {
    let queued = json!({"background": true, "status": "queued", "usage": null});
    let left = events([json!({"response": queued}), json!({"delta": "a"})]);
    assert_eq!(count(&left, true).1, None);
    for reply in [&queued.to_string(), r#"{"choices":[{"text":"cut"#, "RIFF"] {
        assert_eq!(count(reply, false).1, None, "{reply}");
    }
    assert_eq!(count("", true).1, Some(0));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_generated_text_changes_the_usage(text in r#"(["\\{}\[\]:,\n]|usage|output_tokens|\PC){0,40}"#) {
        let usage = json!({"prompt_tokens": 70, "completion_tokens": 8});
        let reply = deltas(2, json!({"content": text})) + &events([json!({"usage": usage})]);
        prop_assert_eq!(count(&reply, true), (Some(70), Some(8)));
        // As a reply of its own it is malformed, which must not matter either.
        count(&text, true);
    }
}
