//! The keys by which a prompt with tools is found in cache events.

use serde_json::{Value, json};
use warmpath_core::model::Api;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::inspect;

fn keys(api: Api, mut body: Value) -> Vec<u64> {
    body["tools"] = json!([{"name": format!("{api:?}")}]);
    let anchors = inspect(api, body.to_string()).unwrap().anchors;
    anchors.iter().map(|anchor| anchor.key).collect()
}

fn keys_of(texts: &[&str]) -> Vec<u64> {
    let messages = texts
        .iter()
        .map(|it| json!({"role": "user", "content": it}));
    keys(Api::Chat, json!({"messages": Vec::from_iter(messages)}))
}

#[test]
fn every_api_gives_the_keys_of_the_texts_that_the_model_did_not_write() {
    let chat = json!({"reasoning_effort": "high", "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Mend it."},
        {"content": "Reading.", "role": "assistant", "tool_calls": [{"id": "a"}]},
        {"role": "tool", "tool_call_id": "a", "content": "fn main\n"},
    ]});
    let messages = json!({
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Mend it."}]},
            {"role": "assistant", "content": [{"type": "text", "text": "Reading."}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "fn main"}]},
        ],
        "system": [{"text": "x-anthropic-billing-header: 1"}, {"text": "Be brief."}],
    });
    let responses = json!({"instructions": "Be brief.", "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Mend it."}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "b", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "b", "output": "fn main"},
    ]});
    let expected = keys_of(&["Be brief.", "Mend it.", "fn main"]);
    assert_eq!(expected.len(), 3);
    assert_eq!(keys(Api::Chat, chat), expected);
    assert_eq!(keys(Api::Messages, messages), expected);
    assert_eq!(keys(Api::Responses, responses), expected);
}

#[test]
fn a_key_covers_three_texts_or_more_if_they_are_short() {
    let long = &"a".repeat(100);
    let last = |texts: &[&str]| keys_of(texts)[0];
    assert_eq!(
        last(&["x", long, long, long]),
        last(&["y", long, long, long])
    );
    assert_ne!(last(&["x", long, long]), last(&["y", long, long]));
    assert_ne!(
        last(&["x", "ok", "ok", "ok"]),
        last(&["y", "ok", "ok", "ok"])
    );
}

#[test]
fn a_long_conversation_has_only_its_last_anchors_and_none_without_tools() {
    let texts = Vec::from_iter((0..300).map(|turn| format!("{turn:100}")));
    let texts = Vec::from_iter(texts.iter().map(String::as_str));
    assert_eq!(keys_of(&texts), keys_of(&texts[290..]));
    let plain = json!({"messages": [{"role": "user", "content": "Hello"}]});
    assert_eq!(inspect(Api::Chat, plain.to_string()).unwrap().anchors, []);
}
