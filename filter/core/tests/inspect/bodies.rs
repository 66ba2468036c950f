//! Generates requests for every API.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use warmpath_core::model::Api;

/// Text with every kind of escape and every width of character, at times longer than a page.
pub fn text() -> impl Strategy<Value = String> {
    const AWKWARD: &[char] = &[
        '"',
        '\\',
        '/',
        '\n',
        '\r',
        '\t',
        '\x08',
        '\x0c',
        '\0',
        '\x1f',
        ' ',
        '!',
        '#',
        'u',
        'n',
        '\x7f',
        '\u{80}',
        '\u{7ff}',
        '\u{800}',
        '語',
        '\u{ffff}',
        '\u{10000}',
        '\u{10ffff}',
    ];
    let run = prop_oneof![
        3 => select(AWKWARD).prop_map(String::from),
        1 => any::<char>().prop_map(String::from),
        2 => (0..90usize).prop_map(|len| "abcdefghi".repeat(10)[..len].to_owned()),
    ];
    let repeats = prop_oneof![12 => Just(1), 1 => 2..80usize];
    (vec(run, 0..16), repeats).prop_map(|(runs, repeats)| runs.concat().repeat(repeats))
}

/// Any JSON, whose keys are often ones that mean something elsewhere.
pub fn anything() -> BoxedStrategy<Value> {
    const KEYS: &[&str] = &[
        "cache_control",
        "content",
        "file_id",
        "image_url",
        "input",
        "output",
        "parameters",
        "role",
        "source",
        "text",
        "type",
        "",
    ];
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-9..999).prop_map(Value::from),
        select(&[0.5, -1.25e-7, 1e30][..]).prop_map(Value::from),
        text().prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 16, 4, |inner| {
        let key = prop_oneof![6 => select(KEYS).prop_map(String::from), 1 => text()];
        prop_oneof![
            1 => vec(inner.clone(), 0..4).prop_map(Value::from),
            2 => btree_map(key, inner, 0..5).prop_map(Value::from_iter),
        ]
    })
    .boxed()
}

fn content() -> BoxedStrategy<Value> {
    let part = prop_oneof![
        text().prop_map(|text| json!({"type": "text", "text": text})),
        text()
            .prop_map(|text| json!({"type": "text", "text": text, "cache_control": {"ttl": "1h"}})),
        text().prop_map(|url| json!({"type": "image_url", "image_url": {"url": url}})),
        text()
            .prop_map(|data| json!({"type": "image", "source": {"type": "base64", "data": data}})),
        anything().prop_map(|input| json!({"type": "tool_use", "name": "run", "input": input})),
    ];
    prop_oneof![
        Just(Value::Null),
        text().prop_map(Value::from),
        vec(part, 0..4).prop_map(Value::from),
    ]
    .boxed()
}

pub fn message() -> BoxedStrategy<Value> {
    let role = select(&["system", "user", "assistant"][..]);
    prop_oneof![
        3 => (role, content()).prop_map(|(role, content)| json!({"role": role, "content": content})),
        1 => content().prop_map(|result| {
            json!({"role": "user", "content": [{"type": "tool_result", "content": result}]})
        }),
        1 => (content(), text()).prop_map(|(content, arguments)| {
            let call = json!({"id": "1", "function": {"name": "run", "arguments": arguments}});
            json!({"role": "assistant", "content": content, "tool_calls": [call]})
        }),
        1 => content().prop_map(|output| {
            json!({"type": "function_call_output", "call_id": "1", "output": output})
        }),
        1 => (content(), text(), content()).prop_map(|(content, text, output)| {
            json!({"role": "user", "content": content, "text": text, "output": output})
        }),
    ]
    .boxed()
}

fn tools() -> impl Strategy<Value = Value> {
    let tool = (text(), anything()).prop_map(|(description, schema)| {
        let function = json!({"description": description, "parameters": schema, "strict": null});
        json!({"type": "function", "function": function, "cache_control": {"ttl": "1h"}})
    });
    vec(tool, 0..3).prop_map(Value::from)
}

fn batch() -> impl Strategy<Value = Value> {
    let ids = || {
        let id = (any::<u32>(), 0..32).prop_map(|(bits, shift)| bits >> shift);
        vec(id, 0..150)
    };
    prop_oneof![
        text().prop_map(Value::from),
        vec(text(), 0..4).prop_map(Value::from),
        ids().prop_map(Value::from),
        vec(ids(), 0..3).prop_map(Value::from),
    ]
}

/// A request with a list of messages, and that list's key.
pub fn conversation() -> impl Strategy<Value = (Api, Value, &'static str)> {
    let api = select(&[Api::Chat, Api::Messages, Api::Responses][..]);
    (api, tools(), text(), vec(message(), 0..4)).prop_map(|(api, tools, system, messages)| {
        let (system_key, key) = match api {
            Api::Responses => ("instructions", "input"),
            _ => ("system", "messages"),
        };
        (
            api,
            json!({"model": "m", "tools": tools, system_key: system, key: messages}),
            key,
        )
    })
}

/// A request to any API. Some have a prompt of an unexpected type.
pub fn request() -> impl Strategy<Value = (Api, Value)> {
    const BATCH_FIELDS: &[(Api, &str)] = &[
        (Api::Completions, "prompt"),
        (Api::Embeddings, "input"),
        (Api::Generate, "text"),
        (Api::Generate, "input_ids"),
        (Api::Other, "prompt"),
    ];
    let batch = prop_oneof![3 => batch(), 1 => anything()];
    let request = prop_oneof![
        2 => conversation().prop_map(|(api, body, _)| (api, body)),
        2 => (select(BATCH_FIELDS), batch).prop_map(|((api, key), batch)| (api, json!({key: batch}))),
        1 => vec(anything(), 0..2).prop_map(|messages| (Api::Chat, json!({"messages": messages}))),
        1 => anything().prop_map(|system| (Api::Messages, json!({"system": [{"content": system}]}))),
    ];
    (request, anything(), anything(), anything()).prop_map(
        |((api, mut body), model, stream, max)| {
            body["model"] = model;
            body["stream"] = stream;
            body["max_tokens"] = max;
            (api, body)
        },
    )
}
