//! The bound on what a request generates.

use serde_json::json;
use warmpath_core::Request;
use warmpath_core::model::Api::{self, *};
use warmpath_core::model::messages::Engine::{self, Ollama, Sglang, Unknown, Vllm};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::{inspect, inspect_on};

#[track_caller]
fn assert_bounds(engines: &[Engine], cases: &[(Api, &str, Option<u32>)]) {
    for &(api, body, bound) in cases {
        let request = Request::new(api, inspect_on(engines, api, body).unwrap());
        assert_eq!(request.max_output_tokens(), bound, "{api:?} {body}");
    }
}

#[test]
fn each_api_has_its_own_name_for_the_limit() {
    let body = json!({
        "max_tokens": 1, "max_completion_tokens": 2, "max_output_tokens": 3, "n_predict": 4,
        "sampling_params": {"max_new_tokens": 5, "max_tokens": 6}, "options": {"num_predict": 7},
        "parameters": {"sampling_params": {"max_new_tokens": 8}},
        "requests": [{"params": {"max_tokens": 9}}],
    });
    let apis = [
        Completions,
        Chat,
        Responses,
        LlamaCpp,
        Generate,
        TokenIds,
        OllamaChat,
        Vertex,
        MessageBatches,
    ];
    let others = [
        (Messages, 1),
        (Cohere, 1),
        (ChatBatch, 2),
        (OllamaGenerate, 7),
        (Embeddings, 0),
        (Scoring, 0),
    ];
    for (api, limit) in apis.into_iter().zip(1..).chain(others) {
        assert_bounds(&[Vllm], &[(api, &body.to_string(), Some(limit))]);
    }
}

#[test]
#[rustfmt::skip]
fn another_apis_limit_is_no_limit() {
    assert_bounds(&[Unknown], &[
        (Chat, r#"{"max_output_tokens": 1}"#, None),
        (Chat, r#"{"max_output_tokens": 1, "max_tokens": 900}"#, Some(900)),
        (Chat, r#"{"n_predict": 1}"#, None),
        (Completions, r#"{"max_completion_tokens": 1, "max_tokens": 900}"#, Some(900)),
        (Messages, r#"{"max_output_tokens": 1, "max_tokens": 900}"#, Some(900)),
        (Responses, r#"{"max_tokens": 1}"#, None),
        (Generate, r#"{"max_tokens": 1}"#, None),
        (Other, r#"{"max_tokens": 1}"#, None),
    ]);
}

#[test]
fn the_limit_is_the_one_that_the_engine_prefers() {
    let body = r#"{"max_completion_tokens": 2, "max_tokens": 30, "n_predict": 400}"#;
    for (engines, bound) in [
        (&[Vllm, Sglang][..], 2),
        (&[Ollama], 30),
        (&[Vllm, Ollama], 30),
        (&[Engine::LlamaCpp], 400),
        (&[Unknown], 400),
    ] {
        assert_bounds(engines, &[(Chat, body, Some(bound))]);
    }
    assert_bounds(
        &[Ollama],
        &[(Chat, r#"{"max_completion_tokens": 1}"#, None)],
    );
    assert_bounds(&[Ollama], &[(Chat, r#"{"max_tokens": 0}"#, None)]);
    assert_bounds(
        &[Engine::LlamaCpp],
        &[(Chat, r#"{"max_tokens": "1"}"#, None)],
    );
}

#[test]
#[rustfmt::skip]
fn a_limit_is_read_as_pydantic_reads_it() {
    assert_bounds(&[Vllm], &[
        (Chat, r#"{"max_completion_tokens": " 9_000 ", "max_tokens": 1}"#, Some(9000)),
        (Chat, r#"{"max_completion_tokens": null, "max_tokens": 1.0}"#, Some(1)),
        (Chat, r#"{"max_completion_tokens": -1, "max_tokens": 1}"#, None),
        (Chat, r#"{"max_tokens": 99999999999}"#, Some(u32::MAX)),
        (Chat, r#"{"max_tokens": Infinity}"#, None),
        (Chat, r#"{"max_tokens": 10, "n": "3"}"#, Some(30)),
    ]);
    let padded = json!({"max_tokens": 1, "n": format!("{}2", " ".repeat(5000))});
    assert_bounds(&[Vllm], &[(Chat, &padded.to_string(), Some(u32::MAX))]);
}

#[test]
#[rustfmt::skip]
fn samples_and_batches_multiply_the_limit() {
    assert_bounds(&[Unknown], &[
        (Chat, r#"{"max_tokens": 10, "n": 3}"#, Some(30)),
        (Chat, r#"{"max_tokens": 10, "n_cmpl": 3, "input_ids": [1]}"#, Some(30)),
        (Completions, r#"{"max_tokens": 10, "n": 2, "best_of": 4, "prompt": ["a", ""]}"#, Some(80)),
        (Completions, r#"{"max_tokens": 10, "prompt": [1, 2, 3]}"#, Some(10)),
        (Completions, r#"{"max_tokens": 10, "prompt": "a", "prompt_embeds": ["b", "c"]}"#, Some(30)),
        (ChatBatch, r#"{"max_tokens": 10, "messages": [[{"content": "a"}], [{}, {}]]}"#, Some(20)),
        (LlamaCpp, r#"{"n_predict": 10, "prompt": [5, "a", 9]}"#, Some(10)),
        (LlamaCpp, r#"{"n_predict": 10, "prompt": ["a", [5, "b"], {"prompt_string": "c"}]}"#, Some(30)),
        (Generate, r#"{"text": ["a", "b"], "sampling_params": {"n": 3, "max_new_tokens": 10}}"#, Some(60)),
        (Generate, r#"{"input_embeds": [[0.5], [1]], "sampling_params": {"max_new_tokens": 10}}"#, Some(10)),
        (Generate, r#"{"input_embeds": [[[0.5]], [[1]]], "sampling_params": {"max_new_tokens": 10}}"#, Some(20)),
        (Generate, r#"{"sampling_params": [{"max_new_tokens": 5}, {"max_new_tokens": 1}]}"#, Some(5)),
        (Generate, r#"{"sampling_params": [{"max_new_tokens": 5}, {}]}"#, None),
        (Generate, r#"{"sampling_params": {"max_new_tokens": 5}, "sampling_params": {}}"#, None),
        (Vertex, r#"{"instances": [{}, {}], "parameters": {"sampling_params": {"max_new_tokens": 10}}}"#, Some(20)),
        (MessageBatches, r#"{"requests": [{"params": {"max_tokens": 10}}, {"params": {"max_tokens": 1}}]}"#, Some(20)),
    ]);
}

#[test]
fn the_stream_flag_is_read_as_the_engine_reads_it() {
    for (api, body, streams) in [
        (Chat, "{}", false),
        (Chat, r#"{"stream": "Yes"}"#, true),
        (Chat, r#"{"stream": 1}"#, true),
        (Chat, r#"{"stream": "off"}"#, false),
        (ChatBatch, r#"{"stream": true}"#, false),
        (OllamaChat, "{}", true),
        (OllamaGenerate, r#"{"stream": null}"#, true),
        (OllamaGenerate, r#"{"stream": false}"#, false),
        (Vertex, r#"{"parameters": {"stream": true}}"#, true),
    ] {
        assert_eq!(
            inspect(api, body).unwrap().stream,
            streams,
            "{api:?} {body}"
        );
    }
}
