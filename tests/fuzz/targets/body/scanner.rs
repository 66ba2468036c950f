//! The body scanner, beside `serde_json`.

use std::cell::RefCell;
use std::fmt::Write;

use serde::de::IgnoredAny;
use serde_json::Value;
use warmpath_core::inspect::{BLOCK_WEIGHT, Inspection, Inspector, MAX_BLOCKS};
use warmpath_core::model::{Api, Unreadable};

use crate::oracle;

/// The oracle knows only the commonest kinds of media and of text.
const BEYOND_THE_ORACLE: [&str; 14] = [
    "images",
    "documents",
    "suffix",
    "prompt_string",
    "_token_ids",
    "previous_input",
    "kv_transfer",
    "\"image\"",
    "_embeds",
    "_data",
    "video",
    "audio",
    "\"file\"",
    "file_url",
];

thread_local! {
    /// One for all inputs, as in a worker, so that whatever it remembers shows.
    static INSPECTOR: RefCell<Inspector> = RefCell::default();
}

pub fn inspect(api: Api, body: &[u8]) -> Result<Inspection, Unreadable> {
    INSPECTOR.with_borrow_mut(|inspector| inspector.inspect(api, body))
}

pub fn without_mark(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

pub fn is_json(body: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(without_mark(body)).is_ok()
}

fn has_pythons_numbers(body: &[u8]) -> bool {
    body.windows(3).any(|word| word == b"NaN" || word == b"Inf")
}

pub fn check(api: Api, body: &[u8]) {
    let seen = match inspect(api, body) {
        Ok(seen) => seen,
        Err(Unreadable::TooDeep | Unreadable::AmbiguousCase) => return,
        Err(Unreadable::NotAnObject) if has_pythons_numbers(body) => return,
        Err(error) => return assert_eq!(error == Unreadable::NotAnObject, is_json(body)),
    };
    assert!(is_json(body) || has_pythons_numbers(body));
    let mut start = 0;
    for block in &seen.prompt.blocks {
        assert!(start < block.end && block.end < start + 2 * BLOCK_WEIGHT);
        start = block.end;
    }
    assert!(start == seen.prompt.size.weight() || seen.prompt.blocks.len() == MAX_BLOCKS);

    let Ok(tree) = serde_json::from_slice::<Value>(without_mark(body)) else {
        return;
    };
    // The tree has lost repeated keys and the spelling of numbers, which count in a prompt.
    let plain = tree.to_string();
    let expected = inspect(api, plain.as_bytes()).unwrap();
    let settings = |seen: &Inspection| (seen.model.clone(), seen.stream, seen.max_tokens);
    assert_eq!(settings(&seen), settings(&expected));
    if api == Api::Completions && tree["prompt"].is_string() {
        assert_eq!(seen.prompt.size, expected.prompt.size);
    }

    assert_eq!(seen.model, oracle::model(&tree));
    assert_eq!(seen.stream, oracle::stream(&tree));
    if !["max_completion", "max_output", "max_new", "n_predict"]
        .iter()
        .any(|key| plain.contains(key))
    {
        assert_eq!(seen.max_tokens, oracle::max_tokens(api, &tree));
    }
    if is_within_the_oracle(api, &tree, &plain) {
        assert_eq!(expected.prompt.size, oracle::size(api, &tree));
    }

    let mut respelled = String::new();
    respell(&tree, 1 + body.len() % 5, &mut respelled);
    let again = inspect(api, respelled.as_bytes()).unwrap();
    assert_eq!(settings(&again), settings(&expected));
    assert_eq!(again.prompt.size, expected.prompt.size);
    assert_eq!(again.prompt, expected.prompt);
}

fn is_within_the_oracle(api: Api, tree: &Value, plain: &str) -> bool {
    let mut tools = tree["tools"].as_array().into_iter().flatten();
    let mut exceptions = BEYOND_THE_ORACLE.iter().chain(&["put_text", "billing"]);
    !exceptions.any(|word| plain.contains(word))
        && !tools.any(Value::is_null)
        && (api != Api::Messages || !has_nested_text(&tree["system"]))
        && (api != Api::Chat || tree["input_ids"].is_null())
        && (api != Api::Embeddings
            || [
                "messages",
                "input_ids",
                "text",
                "texts",
                "prompt",
                "content",
            ]
            .iter()
            .all(|key| tree[key].is_null()))
        && (api != Api::Responses || !tree["input"].is_string())
}

/// The scanner wants a string as the text of a system block, and the oracle takes any content.
fn has_nested_text(system: &Value) -> bool {
    match system {
        Value::Array(blocks) => blocks.iter().any(has_nested_text),
        block => block["text"].is_array() || block["text"].is_object(),
    }
}

/// With keys in reverse, white space everywhere, and one character in `period` escaped.
fn respell(value: &Value, period: usize, out: &mut String) {
    let comma = |index| if index == 0 { "" } else { ",\t" };
    match value {
        Value::String(text) => {
            out.push('"');
            for (index, char) in text.chars().enumerate() {
                if index % period == 0 || matches!(char, '"' | '\\' | ..' ') {
                    for unit in char.encode_utf16(&mut [0; 2]) {
                        write!(out, "\\u{unit:04X}").unwrap();
                    }
                } else {
                    out.push(char);
                }
            }
            out.push('"');
        }
        Value::Array(elements) => {
            out.push_str("[ ");
            for (index, element) in elements.iter().enumerate() {
                out.push_str(comma(index));
                respell(element, period, out);
            }
            out.push(']');
        }
        Value::Object(members) => {
            out.push_str("{\r\n");
            for (index, (key, value)) in members.iter().rev().enumerate() {
                out.push_str(comma(index));
                respell(&key.as_str().into(), period, out);
                out.push_str(": ");
                respell(value, period, out);
            }
            out.push('}');
        }
        literal => write!(out, "{literal}").unwrap(),
    }
    out.push(' ');
}
