//! What is read from each API, and what is left out.

use std::collections::HashSet;

use serde_json::{Value, json};
use warmpath_core::model::{Api, Prompt, Size};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::{ends, inspect, prompt, shared_blocks};

fn said(content: Value) -> Prompt {
    prompt(
        Api::Chat,
        &json!({"messages": [{"role": "user", "content": content}]}),
    )
}

fn assert_all_differ(api: Api, bodies: &[Value]) {
    let mut seen = HashSet::new();
    for body in bodies {
        assert!(
            seen.insert(prompt(api, body).blocks.last().unwrap().hash),
            "{body}"
        );
    }
}

#[test]
fn a_block_closes_every_256_bytes_and_after_every_message() {
    let messages = json!([
        {"role": "system", "content": "s".repeat(600)},
        {"role": "user", "content": "Hi"},
    ]);
    let prompt = prompt(Api::Chat, &json!({"messages": messages}));
    assert_eq!(ends(&prompt), [262, 518, 606, 612]);
}

#[test]
fn hashes_are_the_same_on_every_target() {
    let body = json!({"model": "m", "prompt": ["short", "é\n".repeat(100), [1, 22, 333]]});
    assert_eq!(
        prompt(Api::Completions, &body).blocks.last().unwrap().hash,
        0x7b6a_992a_3463_5674
    );
}

#[test]
fn every_bit_of_a_hash_is_mixed() {
    let hash = |id| prompt(Api::Completions, &json!({"prompt": [id]})).blocks[0].hash;
    let flips: Vec<_> = (0..1000).map(|id| hash(id) ^ hash(id + 1)).collect();
    for bit in 0..64 {
        let flipped = flips.iter().filter(|flip| *flip >> bit & 1 == 1).count();
        assert!(
            (430..570).contains(&flipped),
            "bit {bit} flipped {flipped} times"
        );
    }
}

#[test]
fn a_string_equals_one_text_part() {
    for kind in ["text", "input_text", "output_text"] {
        assert_eq!(
            said(json!([{"type": kind, "text": "Hi"}])),
            said(json!("Hi"))
        );
    }
}

#[test]
fn null_fields_blank_fields_and_cache_markers_are_left_out() {
    let marker = json!({"type": "ephemeral"});
    let plain = json!({"tools": [{"name": "f"}], "messages": [{"role": "user", "content": "Hi"}]});
    let dressed = json!({
        "system": null,
        "cache_salt": null,
        "tools": [{"name": "f", "description": null, "cache_control": marker}],
        "messages": [{
            "role": "user",
            "name": null,
            "tool_calls": [],
            "content": [{"type": "text", "text": "Hi", "cache_control": marker}],
        }],
    });
    assert_eq!(
        prompt(Api::Messages, &dressed),
        prompt(Api::Messages, &plain)
    );
}

#[test]
fn nothing_is_left_out_of_a_schema() {
    let schemas = [
        json!({}),
        json!([]),
        json!({"cache_control": {}}),
        json!({"default": null}),
        json!({"default": "null"}),
        json!({"enum": [1, 2]}),
        json!({"enum": [2, 1]}),
        json!({"a": 1, "b": 2}),
        json!({"a": 2, "b": 1}),
    ];
    let bodies = schemas.map(|schema| json!({"tools": [{"input_schema": schema}]}));
    assert_all_differ(Api::Messages, &bodies);
}

#[test]
fn the_billing_header_is_left_out_of_the_system_prompt_only() {
    let header = json!({"type": "text", "text": "x-anthropic-billing-header: cch=1f"});
    let body = json!({"system": [header, {"type": "text", "text": "Be brief."}]});
    let plain = json!({"system": "Be brief."});
    assert_eq!(prompt(Api::Messages, &body), prompt(Api::Messages, &plain));

    let quoted = json!({"messages": [{"content": [header]}]});
    assert_eq!(prompt(Api::Messages, &quoted).size.text_bytes, 34);
}

#[test]
fn tools_come_first_then_the_system_prompt_then_messages() {
    let body = r#"{"input": [{"content": "123"}], "instructions": "12", "tools": [{"a": ""}]}"#;
    assert_eq!(
        ends(&inspect(Api::Responses, body).unwrap().prompt),
        [1, 3, 6]
    );
}

#[test]
fn a_responses_string_is_a_message_from_the_user() {
    let items = json!({"input": [{"type": "message", "role": "user", "content": "Hi"}]});
    assert_eq!(
        prompt(Api::Responses, &json!({"input": "Hi"})),
        prompt(Api::Responses, &items)
    );
}

#[test]
fn embeddings_may_be_of_messages() {
    let body = json!({"messages": [{"role": "user", "content": "Hi"}]});
    assert_eq!(prompt(Api::Embeddings, &body), said(json!("Hi")));
}

#[test]
fn model_adapter_and_salts_keep_equal_prompts_apart() {
    let keys = ["unknown", "model", "lora_path", "cache_salt", "extra_key"];
    assert_all_differ(
        Api::Generate,
        &keys.map(|key| json!({"text": "Hi", key: "x"})),
    );
}

#[test]
fn a_medium_is_one_item_whatever_its_length() {
    let parts: [fn(&str) -> Value; 9] = [
        |data| json!({"type": "image_url", "image_url": {"url": data, "detail": "low"}}),
        |data| json!({"type": "video_url", "video_url": {"url": data}}),
        |data| json!({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}),
        |data| json!({"type": "file", "file": {"file_data": data}}),
        |data| json!({"type": "input_image", "image_url": data, "file_id": "f"}),
        |data| json!({"type": "input_file", "file_data": data}),
        |data| json!({"type": "image", "source": {"type": "base64", "data": data}}),
        |data| json!({"type": "document", "source": {"type": "url", "url": data}}),
        |data| json!({"content": [{"type": "image", "source": {"data": data}}]}),
    ];
    let data = "A".repeat(10_000);
    for part in parts {
        let [a, b] = [format!("a{data}"), format!("b{data}")]
            .map(|data| said(json!([{"type": "text", "text": "See"}, part(&data)])));
        assert_eq!(
            a.size,
            Size {
                text_bytes: 7,
                token_ids: 0,
                media_items: 1
            }
        );
        assert_eq!(shared_blocks(&a, &b), 1);
    }
}

#[test]
fn sglang_media_follow_the_text() {
    let body = |last| json!({"image_data": [["a"], [last]], "audio_data": "c", "text": "Hi"});
    let [a, b] = ["x", "y"].map(|last| prompt(Api::Generate, &body(last)));
    assert_eq!(
        a.size,
        Size {
            text_bytes: 2,
            token_ids: 0,
            media_items: 3
        }
    );
    assert_eq!(a.blocks[shared_blocks(&a, &b) - 1].end, 2 + 2048);
}

#[test]
fn a_batch_has_a_boundary_between_prompts() {
    let ends = |batch| ends(&prompt(Api::Completions, &json!({"prompt": batch})));
    assert_eq!(ends(json!(["ab", "", "c"])), [2, 3]);
    assert_eq!(ends(json!([vec![7; 65], [7]])), [256, 260, 264]);
}
