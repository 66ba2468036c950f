//! Which routes are open, and what their paths and queries name.

use serde_json::{Value, json};
use warmpath_core::inspect::route::{AllowedControlRoutes, Kind, Path};
use warmpath_core::model::Api;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

/// What a line such as `GET /health` calls, and the id that it names.
fn call_with(opened: Value, line: &str) -> Option<(Kind, Option<String>)> {
    let (method, target) = line.split_once(' ').unwrap();
    let opened = AllowedControlRoutes::try_from(opened).unwrap();
    let path = Path::new(target.as_bytes());
    let (route, id) = path.route(method, &opened)?;
    Some((route.kind, id.map(Into::into)))
}

fn call(line: &str) -> Option<(Kind, Option<String>)> {
    call_with(json!(false), line)
}

#[test]
fn the_inference_routes_of_five_engines_are_open_to_post_under_any_prefix() {
    let paths = "/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/embeddings
        /v1/messages/count_tokens /v1/audio/transcriptions /v1/chat/completions/batch
        /v1/audio/translations /v1/decisions /v1/systemone /cohere/v2/chat /cohere/v2/chat/render
        /v2/embed /pooling /classify /score /v1/score /rerank /v1/rerank /v2/rerank
        /generative_scoring /tokenize /detokenize /inference/v1/generate /v1/chat/completions/render
        /v1/completions/render /v1/messages/render /v1/responses/render /v1/chat/completions/derender
        /v1/completions/derender /generate /encode /v1/classify /v1/tokenize /v1/detokenize
        /parse_function_call /separate_reasoning /api/chat /api/generate /vertex_generate /completion
        /completions /chat/completions /responses /audio/transcriptions /infill /embedding
        /embeddings /reranking /v1/reranking /apply-template /v1/chat/completions/input_tokens
        /v1/responses/input_tokens /api/embed /api/embeddings /v1/responses/compact";
    for path in paths.split_whitespace() {
        for target in [path.into(), format!("/api/team-1{path}/?x=/sleep")] {
            let path = Path::new(target.as_bytes());
            let is_inference = |method| {
                let found = path.route(method, &AllowedControlRoutes::default());
                found.is_some_and(|(route, _)| route.is_inference())
            };
            assert!(is_inference("POST"), "{target}");
            assert!(!is_inference("OPTIONS"), "{target}");
            assert_eq!(
                call(&format!("OPTIONS {target}")),
                Some((Kind::Status, None))
            );
            assert_eq!(call(&format!("PATCH {target}")), None, "{target}");
        }
    }
}

#[test]
fn a_path_says_which_api_it_takes() {
    for (target, api) in [
        ("/v1/chat/completions", Api::Chat),
        ("/team/a/v1/chat/completions/?x=/generate", Api::Chat),
        ("/team/chat/completions", Api::Chat),
        ("/v1%2F%63ompletions", Api::Completions),
        ("/v1/responses", Api::Responses),
        ("/v1/responses/resp_1/cancel", Api::Other),
        ("/v1/embeddings", Api::Embeddings),
        ("/v1/messages?beta=true", Api::Messages),
        ("/generate", Api::Generate),
        ("/health_generate", Api::Other),
    ] {
        assert_eq!(Path::new(target.as_bytes()).api(), api, "{target}");
    }
}

#[test]
fn all_else_is_closed_however_it_is_spelled() {
    let deep = format!("POST {}/v1/completions", "/a".repeat(17));
    for line in [
        "POST /flush_cache%0A",
        "POST /checkpoint/prepare",
        "POST /invocations",
        "POST /v1/load_lora_adapter",
        "POST /inference/v1/abort_requests",
        "POST /a_route_of_next_year",
        "POST /",
        "DELETE /api/delete",
        "POST /models",
        "DELETE /models",
        "POST /models/unload",
        "DELETE /v1/models/m",
        "POST /props",
        "GET /server_info",
        "GET /metrics",
        "GET /health_generate",
        "GET /v1/completions",
        "GET /v1/videos",
        "GET /v1/messages/batches",
        "OPTIONS /sleep",
        "OPTIONS *",
        "post /v1/completions",
        // Routes that take any ending.
        "POST /cors-proxy/v1/completions",
        "POST /team/cors-proxy/v1/completions",
        "POST /api/blobs/sha256:1/completions",
        "POST /slots/completions",
        "POST /%73lots/completions",
        "GET /metrics/health",
        "GET /metrics2/v1/models",
        "POST /v1/adapters/score",
        "POST /v1/files/x/completions",
        // Spellings that servers read differently.
        "POST /flush_cache/../v1/completions",
        "POST /flush_cache/%2e%2e/v1/completions",
        "POST /flush_cache%0A/v1/completions",
        "POST /flush_cache%00/v1/completions",
        "POST /flush_cache%20/v1/completions",
        "POST /flush_cache;/v1/completions",
        "POST /flush_cache#/v1/completions",
        "POST /flush_cache%3F/v1/completions",
        "POST /flush_cache%253F/v1/completions",
        "POST /flush_cache?/v1/completions",
        "POST /flush_cache\\/v1/completions",
        "POST //host/v1/completions",
        "POST /v1/completions%0A",
        "POST /v1/completions//",
        "POST /v1/completionsx",
        "GET /v1/models/../../server_info",
        "GET /v1/models/..%2F..%2Fserver_info",
        "GET /v1/models/..%252F..%252Fserver_info",
        "GET /v1/models/..\\..\\server_info",
        "GET /v1/models/..;/..;/server_info",
        "POST /v1/responses/../cancel",
        "POST /v1/responses//cancel",
        &deep,
    ] {
        assert_eq!(call(line), None, "{line}");
        let under_all = call_with(json!(true), line);
        assert_eq!(under_all, Some((Kind::Opened, None)), "{line}");
    }
}

#[test]
fn a_path_names_its_object_or_model() {
    for (line, kind, id) in [
        (
            "GET /team/v1/responses/r?stream=true",
            Kind::Object,
            Some("r"),
        ),
        (
            "POST /v1/messages/batches/b%5F1/cancel",
            Kind::Object,
            Some("b_1"),
        ),
        ("POST /v1/messages/batches", Kind::Job, None),
        ("GET /v1/models/", Kind::Models, None),
        ("GET /v1/models/sleep", Kind::Models, Some("sleep")),
        ("GET /v1/models/org%2Fm:8b", Kind::Models, Some("org/m:8b")),
        (
            "GET /v1/models//data/models",
            Kind::Models,
            Some("/data/models"),
        ),
        ("HEAD /v1/models", Kind::Status, None),
        ("HEAD /", Kind::Status, None),
        ("GET /health", Kind::Status, None),
    ] {
        assert_eq!(call(line), Some((kind, id.map(Into::into))), "{line}");
    }
}

#[test]
fn the_operator_opens_routes_by_method_and_path() {
    let opened = json!([
        "/flush_cache",
        "load_lora_adapter",
        "POST /v1/files",
        "get /v1/files/{id}/content",
        "GET /docs/{*rest}",
    ]);
    for (line, id) in [
        ("POST /flush_cache", None),
        ("GET /team/flush_cache/", None),
        ("POST /v1/load_lora_adapter", None),
        ("POST /v1/files", None),
        ("OPTIONS /v1/files", None),
        ("GET /v1/files/f/content", Some("f")),
        ("GET /docs/a/b", Some("a/b")),
    ] {
        let expected = Some((Kind::Opened, id.map(Into::into)));
        assert_eq!(call_with(opened.clone(), line), expected, "{line}");
    }
    for line in [
        "POST /sleep",
        "POST /slots/flush_cache",
        "GET /v1/files",
        "DELETE /v1/files/f/content",
        "GET /docs/../server_info",
    ] {
        assert_eq!(call_with(opened.clone(), line), None, "{line}");
    }
    for route in [
        "", "SEND /a", "GET /a b", "/a/*", "/{*a}/b", "/a/{}", "/a?b",
    ] {
        let error = AllowedControlRoutes::try_from(json!([route])).unwrap_err();
        assert!(error.contains("is not a route"), "{error}");
    }
}

#[test]
fn an_opened_route_has_its_prompt_read_but_is_no_inference_route() {
    let opened = AllowedControlRoutes::try_from(json!(["POST /v1/x/chat/completions"])).unwrap();
    let path = Path::new(b"/v1/x/chat/completions");
    let (route, _) = path.route("POST", &opened).unwrap();
    assert_eq!((route.api, route.is_inference()), (Api::Chat, false));
}

#[test]
fn a_query_names_a_model() {
    let long = format!("/?model={}", "é".repeat(600));
    for (target, model) in [
        ("/v1/realtime?intent=x&model=org%2Fm+1", Some("org/m 1")),
        ("/?model=a&model=b", Some("b")),
        ("/?model=", None),
        ("/?base_model=a", None),
        (&long, Some(&"é".repeat(512))),
    ] {
        assert_eq!(Path::new(target.as_bytes()).model().as_deref(), model);
    }
}
