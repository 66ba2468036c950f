//! The prompts of the engines' own routes, and the fields that change a prompt's start.

use serde_json::{Value, json};
use warmpath_core::model::Api::{self, *};
use warmpath_core::model::messages::Engine::{self, Ollama, Sglang, Unknown, Vllm};
use warmpath_core::model::{Prompt, Unreadable};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::{ends, inspect, inspect_on, prompt, shared_blocks};

fn chat_with(field: &str, value: Value) -> Prompt {
    prompt(
        Chat,
        &json!({"messages": [{"content": "Hi"}], field: value}),
    )
}

#[test]
#[rustfmt::skip]
fn every_generating_route_has_its_prompt_read_in_order() {
    let said = |text| json!({"content": text});
    let cases: [(Api, Value, &[u32]); 12] = [
        (ChatBatch, json!({"messages": [[said("a"), said("bb")], [said("ccc")]]}), &[1, 3, 6]),
        (Cohere, json!({"messages": [said("ccc")], "documents": ["bb"], "tools": [{"a": ""}]}), &[1, 3, 6]),
        (Chat, json!({"messages": [said("ccc")], "documents": [{"text": "bb"}], "tools": [{"a": ""}]}), &[1, 3, 6]),
        (OllamaChat, json!({"messages": [{"content": "bb", "images": []}], "tools": [{"a": ""}]}), &[1, 3]),
        (OllamaGenerate, json!({"suffix": "ccc", "prompt": "bb", "system": "a", "context": [7]}), &[4, 5, 7, 10]),
        (LlamaCpp, json!({"prompt": [5, "a", 9, 9]}), &[4, 5, 13]),
        (LlamaCpp, json!({"prompt": {"prompt_string": "bb"}}), &[2]),
        (LlamaCpp, json!({"input_suffix": "ccc", "input_prefix": "bb", "input_extra": [{"text": "a"}]}), &[1, 3, 6]),
        (TokenIds, json!({"token_ids": [1, 2]}), &[8]),
        (Vertex, json!({"instances": [{"text": "a"}, {"text": "bb"}]}), &[1, 3]),
        (Completions, json!({"suffix": "bb", "prompt": "a"}), &[1, 3]),
        (Embeddings, json!({"texts": ["a", "bb"]}), &[1, 3]),
    ];
    for (api, body, expected) in cases {
        assert_eq!(ends(&prompt(api, &body)), expected, "{api:?} {body}");
    }
}

#[test]
fn ollamas_images_are_media() {
    let images = json!(["A".repeat(9000), "B"]);
    for (api, body) in [
        (
            OllamaChat,
            json!({"messages": [{"content": "Hi", "images": images}]}),
        ),
        (OllamaGenerate, json!({"prompt": "Hi", "images": images})),
    ] {
        let size = prompt(api, &body).size;
        assert_eq!((size.text_bytes, size.media_items), (2, 2));
    }
}

#[test]
fn a_batch_of_messages_has_a_model_and_a_length_but_no_blocks() {
    let request = json!({"params": {"model": "m", "messages": [{"content": "Hi"}]}});
    let seen = inspect(
        MessageBatches,
        json!({"requests": [request, request]}).to_string(),
    )
    .unwrap();
    assert_eq!(
        (seen.model.as_deref(), seen.unread_bytes, seen.prompt),
        (Some("m"), 4, Prompt::default())
    );
}

#[test]
fn a_field_that_changes_the_start_keeps_prompts_apart() {
    let plain = chat_with("temperature", json!(1));
    for (field, one, another) in [
        ("reasoning_effort", json!("low"), json!("high")),
        (
            "reasoning",
            json!({"effort": "low"}),
            json!({"effort": "high"}),
        ),
        (
            "output_config",
            json!({"effort": "low"}),
            json!({"effort": "high"}),
        ),
        (
            "thinking",
            json!({"type": "disabled"}),
            json!({"type": "enabled"}),
        ),
        ("think", json!(true), json!(false)),
        (
            "chat_template_kwargs",
            json!({"thinking": true}),
            json!({"thinking": false}),
        ),
        ("chat_template", json!("a"), json!("b")),
        ("documents", json!([{"text": "a"}]), json!([{"text": "b"}])),
        ("input_ids", json!([1]), json!([2])),
        ("prompt_token_ids", json!([1]), json!([2])),
        (
            "kv_transfer_params",
            json!({"prompt_token_ids": [1]}),
            json!({"prompt_token_ids": [2]}),
        ),
        ("add_special_tokens", json!(true), json!(false)),
        ("truncate_prompt_tokens", json!(1), json!(2)),
    ] {
        let [one, another] = [one, another].map(|value| chat_with(field, value));
        assert!(!one.blocks.is_empty(), "{field}");
        assert_eq!(
            (shared_blocks(&one, &another), shared_blocks(&one, &plain)),
            (0, 0),
            "{field}"
        );
    }
}

#[test]
fn a_default_or_a_field_that_changes_only_the_end_changes_nothing() {
    for (field, value) in [
        ("reasoning_effort", json!(null)),
        ("reasoning", json!({"summary": "auto"})),
        ("chat_template_kwargs", json!({})),
        ("documents", json!([])),
        ("raw", json!(false)),
        ("tool_choice", json!("required")),
        ("parallel_tool_calls", json!(false)),
        ("response_format", json!({"type": "json_object"})),
        ("add_generation_prompt", json!(false)),
    ] {
        assert_eq!(
            chat_with(field, value),
            chat_with("temperature", json!(1)),
            "{field}"
        );
    }
    let budget = |tokens| {
        chat_with(
            "thinking",
            json!({"type": "enabled", "budget_tokens": tokens}),
        )
    };
    assert_eq!(budget(1024), budget(2048));
}

#[test]
fn token_ids_replace_the_messages_only_where_the_engine_reads_them() {
    let body = json!({"messages": [{"content": "Hi"}], "input_ids": [1, 2]});
    let ends_on = |engine| ends(&inspect_on(&[engine], Chat, &body).unwrap().prompt);
    assert_eq!((ends_on(Sglang), ends_on(Vllm)), (vec![8], vec![8, 10]));
}

#[test]
fn the_billing_block_counts_where_the_engine_keeps_it() {
    for (engine, shared) in [(Vllm, 2), (Engine::LlamaCpp, 2), (Unknown, 2), (Sglang, 0)] {
        let [a, b] = ["1f", "2e"].map(|stamp| {
            let system = json!([{"text": format!("x-anthropic-billing-header: cch={stamp}")}, {"text": "Be brief."}]);
            let body = json!({"system": system, "messages": [{"content": "Hi"}]});
            inspect_on(&[engine], Messages, body).unwrap().prompt
        });
        assert_eq!(shared_blocks(&a, &b), shared, "{engine:?}");
    }
}

#[test]
fn case_is_ignored_only_where_every_engine_ignores_it() {
    let body = r#"{"Model": "m", "max_tokens": 1, "MAX_TO\u212aEN\u017f": 900}"#;
    let read = |engines: &[Engine], api| {
        inspect_on(engines, api, body).map(|seen| (seen.model.is_some(), seen.max_tokens))
    };
    assert_eq!(read(&[Ollama], Chat), Ok((true, Some(900))));
    assert_eq!(read(&[Unknown], OllamaChat), Ok((true, None)));
    assert_eq!(read(&[Vllm], Chat), Ok((false, Some(1))));
    assert_eq!(read(&[Unknown], Chat), Err(Unreadable::AmbiguousCase));
    assert_eq!(
        read(&[Ollama, Sglang], OllamaChat),
        Err(Unreadable::AmbiguousCase)
    );
    assert!(inspect(Chat, r#"{"Temperature": 1}"#).is_ok());
}

#[test]
#[rustfmt::skip]
fn what_needs_both_stages_on_one_replica_is_named() {
    for (api, body, field) in [
        (Generate, r#"{"return_logprob": true, "logprob_start_len": 0}"#, Some("logprob_start_len")),
        (Generate, r#"{"return_logprob": [false, true], "logprob_start_len": [-1, 3]}"#, Some("logprob_start_len")),
        (Generate, r#"{"return_logprob": true, "logprob_start_len": -1}"#, None),
        (Generate, r#"{"return_logprob": true}"#, None),
        (Generate, r#"{"logprob_start_len": 0}"#, None),
        (Generate, r#"{"sampling_params": {"n": 2}}"#, Some("n")),
        (Generate, r#"{"return_routed_experts": true}"#, Some("return_routed_experts")),
        (Completions, r#"{"echo": true, "logprobs": 1}"#, Some("echo")),
        (Completions, r#"{"echo": true, "logprobs": null, "n": 1, "prompt": ["a", "b"]}"#, None),
        (Chat, r#"{"logprobs": true}"#, None),
        (Chat, r#"{"prompt_logprobs": 0}"#, Some("prompt_logprobs")),
        (Responses, r#"{"previous_response_id": "resp_1"}"#, Some("previous_response_id")),
    ] {
        assert_eq!(inspect(api, body).unwrap().unsplittable, field, "{body}");
    }
}
