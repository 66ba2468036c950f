//! Bodies that are wrong, odd or huge.

use serde_json::json;
use warmpath_core::inspect::MAX_BLOCKS;
use warmpath_core::model::{Api, MAX_DEPTH, Prompt, Unreadable};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::{inspect, prompt};

#[test]
fn an_unreadable_body_says_why() {
    for (body, why) in [
        ("", Unreadable::Empty),
        ("\u{feff} \n", Unreadable::Empty),
        ("model=m", Unreadable::NotJson),
        ("{} {}", Unreadable::TrailingData),
        ("{}\0", Unreadable::TrailingData),
        ("{\"a\": nan}", Unreadable::NotJson),
        ("[1,]", Unreadable::NotJson),
        ("[1]", Unreadable::NotAnObject),
    ] {
        assert_eq!(inspect(Api::Chat, body), Err(why), "{body}");
    }
}

#[test]
fn pythons_numbers_are_read() {
    let body = r#"{"a": [NaN, Infinity], "b": -Infinity, "model": "m", "prompt": "Hi"}"#;
    assert_eq!(
        inspect(Api::Completions, body),
        inspect(Api::Completions, r#"{"model": "m", "prompt": "Hi"}"#)
    );
}

#[test]
fn the_encodings_that_python_detects_are_named() {
    for text in ["{}", "\u{feff}{}", "\n {}"] {
        let units = || text.encode_utf16();
        let bodies: [Vec<u8>; 4] = [
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
            units().map(u32::from).flat_map(u32::to_le_bytes).collect(),
            units().map(u32::from).flat_map(u32::to_be_bytes).collect(),
        ];
        for body in bodies {
            assert_eq!(
                inspect(Api::Chat, &body),
                Err(Unreadable::NotUtf8),
                "{body:?}"
            );
        }
    }
    for frame in [b"\x28\xb5\x2f\xfd\0", b"\x5a\x2a\x4d\x18\0"] {
        assert_eq!(inspect(Api::Chat, frame), Err(Unreadable::Compressed));
    }
}

#[test]
fn a_prompt_of_an_unexpected_type_still_has_a_length() {
    let text = "a".repeat(1000);
    for body in [
        json!({"messages": [{"content": text, "text": 1}]}),
        json!({"messages": [{"content": text}], "input_ids": "ignored by vLLM"}),
    ] {
        let seen = inspect(Api::Chat, body.to_string()).unwrap();
        assert!((1000..1050).contains(&seen.unread_bytes), "{body}");
    }
}

#[test]
fn depth_is_limited_wherever_the_nesting_is() {
    for key in [
        "text",
        "image_data",
        "sampling_params",
        "cache_salt",
        "unknown",
    ] {
        let nested = |depth: usize| {
            let (open, close) = ("[".repeat(depth - 1), "]".repeat(depth - 1));
            inspect(Api::Generate, format!(r#"{{"{key}": {open}{close}}}"#))
        };
        assert!(nested(MAX_DEPTH).is_ok());
        assert_eq!(nested(MAX_DEPTH + 1), Err(Unreadable::TooDeep));
    }
    let items = format!(r#"{{"system": {}"#, r#"{"content": "#.repeat(100_000));
    assert_eq!(inspect(Api::Messages, items), Err(Unreadable::TooDeep));
}

#[test]
fn a_prompt_of_an_unexpected_type_is_empty_but_keeps_its_model() {
    for (api, key, value) in [
        (Api::Chat, "messages", json!("Hi")),
        (Api::Chat, "messages", json!([{"content": "Hi"}, 1])),
        (
            Api::Chat,
            "messages",
            json!([{"role": "user", "content": 1}]),
        ),
        (Api::Completions, "prompt", json!({"text": "Hi"})),
        (Api::Completions, "prompt", json!([1, "Hi"])),
        (Api::Completions, "prompt", json!([1, -2])),
        (Api::Embeddings, "input", json!([0.5])),
    ] {
        let body = json!({"model": "m", "tools": [{"name": "f"}], key: value});
        let seen = inspect(api, body.to_string()).unwrap();
        assert_eq!(seen.model.as_deref(), Some("m"));
        assert_eq!(seen.prompt, Prompt::default(), "{body}");
    }
}

#[test]
fn the_last_of_a_repeated_key_wins() {
    let first = r#""model": "a", "stream": true, "max_tokens": 1, "prompt": 1, "prompt": "a""#;
    let last = r#""model": null, "stream": false, "max_tokens": null, "prompt": "b""#;
    assert_eq!(
        inspect(Api::Completions, format!("{{{first}, {last}}}")).unwrap(),
        inspect(Api::Completions, format!("{{{last}}}")).unwrap(),
    );
}

#[test]
fn a_byte_order_mark_is_skipped() {
    assert!(
        inspect(Api::Chat, "\u{feff}{\"stream\": true}")
            .unwrap()
            .stream
    );
}

#[test]
fn lone_surrogates_and_invalid_utf8_are_left_for_the_engine() {
    let body = b"{\"model\": \"m\xff\", \"prompt\": \"\\ud83d\\u0041\\ude00\xff\\ud83d\"}";
    let seen = inspect(Api::Completions, body).unwrap();
    assert_eq!(seen.model.as_deref(), Some("m\u{fffd}"));
    assert_eq!(seen.prompt.size.text_bytes, 3 + 1 + 3 + 1 + 3);
}

#[test]
fn a_long_model_name_is_cut_between_characters() {
    for chars in [342, 5000] {
        let body = json!({"model": "語".repeat(chars)}).to_string();
        assert_eq!(
            inspect(Api::Other, body).unwrap().model,
            Some("語".repeat(341))
        );
    }
}

#[test]
fn escapes_decode_alike_across_the_end_of_a_page() {
    for offset in 4096 - 70..4096 + 4 {
        let start = "a".repeat(offset);
        let body = |text| format!(r#"{{"prompt": "{start}{text}{start}"}}"#);
        assert_eq!(
            inspect(Api::Completions, body(r"\/\ud83d\ude00\u00e9\/\/")).unwrap(),
            inspect(Api::Completions, body("/😀é//")).unwrap(),
        );
    }
}

#[test]
fn beyond_the_last_block_only_the_size_grows() {
    let [full, over] = [MAX_BLOCKS, MAX_BLOCKS + 100].map(|messages| {
        let messages = vec![json!({"role": "user", "content": "Hi"}); messages];
        prompt(Api::Messages, &json!({"system": "s", "messages": messages}))
    });
    assert_eq!(over.blocks.len(), MAX_BLOCKS);
    assert_eq!(over.blocks, full.blocks);
    assert_eq!(over.size.text_bytes, full.size.text_bytes + 600);
}
