//! Aliases: the name that an engine is sent, and the name that the client gets back.

use serde_json::{Value, json};
use warmpath_core::config::{Alias, Config, LiveAliases};
use warmpath_core::exchange::StreamId;
use warmpath_core::inspect::reply::Renamer;
use warmpath_core::model::messages::{AliasUpdate, RequestOutcome, RequestRecord, ToFilterKind};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{CHUNKED, COMPLETIONS, DONE, Envoy, Pairs, STREAMED, TOKEN};

pub const JSON: (&str, &str) = ("content-type", "application/json");
pub const EVENTS: (&str, &str) = ("content-type", "text/event-stream");

/// One replica for each entry of `models`.
pub fn serving(settings: Value, models: &[&str]) -> Envoy {
    let mut envoy = Envoy::new(settings, models.len() as u32);
    envoy.publish(|members| {
        for (member, model) in members.iter_mut().zip(models) {
            member.models = vec![(*model).into()];
        }
    });
    envoy
}

pub fn ask(envoy: &mut Envoy, model: &str, headers: Pairs) -> StreamId {
    let body = json!({"model": model, "prompt": "Once"});
    envoy.post(COMPLETIONS, headers, body.to_string())
}

/// The model in the body that has gone to a replica.
#[track_caller]
pub fn sent_model(envoy: &Envoy, id: StreamId) -> String {
    let body: Value = serde_json::from_slice(&envoy.request(id).body).unwrap();
    body["model"].as_str().unwrap().into()
}

pub fn reply_header(envoy: &Envoy, id: StreamId, name: &str) -> Option<String> {
    envoy.stream(id).reply.header(name).map(Into::into)
}

pub fn token(model: &str) -> String {
    let choice = r#"{"index":0,"text":" x","finish_reason":null}"#;
    format!("data: {{\"id\":\"a\",\"model\":\"{model}\",\"choices\":[{choice}]}}\n\n")
}

/// Has the shim send these live aliases.
pub fn set_live(envoy: &mut Envoy, live: Value) {
    envoy.tick();
    envoy.tell(ToFilterKind::Aliases(AliasUpdate {
        version: envoy.host.now.get().as_nanos(),
        json: live.to_string(),
    }));
}

/// The target and the outcome of each request that was reported.
pub fn outcomes(envoy: &mut Envoy) -> Vec<(String, RequestOutcome)> {
    let target = |it: RequestRecord| Some((it.alias.clone()?.target, it.outcome()));
    envoy.ended().into_iter().filter_map(target).collect()
}

#[test]
fn only_the_model_changes_in_the_request_and_in_the_reply() {
    let mut envoy = serving(json!({"aliases": {"coder": "m"}}), &["other", "m"]);
    let body = r#"{"model": "coder",  "prompt": "caf\u00e9", "n": 1.0}"#;
    let id = envoy.post(COMPLETIONS, &[("accept-encoding", "gzip")], body);
    let (request, sent) = (
        envoy.request(id),
        r#"{  "prompt": "caf\u00e9", "n": 1.0,"model":"m"}"#,
    );
    assert_eq!(request.text(), sent);
    assert_eq!(
        request.header("content-length"),
        Some(&*sent.len().to_string())
    );
    assert_eq!(request.header("accept-encoding"), None);
    assert_eq!(envoy.destination(id).unwrap(), "127.0.0.1:8001");

    envoy.begin_reply(id, 200, &[JSON, ("content-length", "39")]);
    for chunk in [r#"{"id": 1, "mo"#, r#"del": ""#, r#"m", "choices""#] {
        envoy.reply_chunk(id, chunk, false);
    }
    envoy.reply_chunk(id, ": []}", true);
    let reply = envoy.stream(id).reply;
    assert_eq!(
        reply.text(),
        r#"{"id": 1, "model": "coder", "choices": []}"#
    );
    let names = [
        "content-length",
        "x-warmpath-model",
        "x-warmpath-pool",
        "x-warmpath-fallback",
    ];
    assert_eq!(
        names.map(|it| reply.header(it)),
        [None, Some("m"), Some("default"), None]
    );
    assert_eq!(
        outcomes(&mut envoy),
        [("m".into(), RequestOutcome::Answered)]
    );
    envoy.assert_idle();
}

#[test]
fn every_apis_reply_is_renamed_wherever_its_chunks_end() {
    // `@` is the model, and `m` is the user's data.
    let replies = [
        (
            JSON,
            "{\n  \"model\" :\n \"@\",\n  \"metadata\": {\"model\": \"m\"}\n}",
        ),
        (
            JSON,
            r#"{"text":"\"model\":\"m\" {\\","kind":"model","model":"@"}"#,
        ),
        (
            JSON,
            r#"{"content":[{"input":{"message":{"model":"m"}}}],"model":"@"}"#,
        ),
        (
            JSON,
            r#"[{"model":"@","models":"m"},{"model":"@"},{"model":null,"a":"m"}]"#,
        ),
        (
            EVENTS,
            ": \"{\n\ndata: {\"model\":\"@\",\"choices\":[{\"model\":\"m\"}]}\r\n\r\ndata: [DONE]\n\n",
        ),
        (
            EVENTS,
            "event: message_start\ndata: {\"message\":{\"usage\":{},\"model\":\"@\"}}\n\n",
        ),
        (
            EVENTS,
            "data: {\"response\":{\"metadata\":{\"model\":\"m\"},\"model\":\"@\"}}\n\n",
        ),
        (
            EVENTS,
            "data: {\"choices\":[{\"text\":\"cut\n\ndata: {\"model\":\"@\"}\n\n",
        ),
        (
            ("", "application/x-ndjson"),
            "{\"model\":\"@\",\"done\":false}\n{\"model\":\"@\"}\n",
        ),
    ];
    for ((_, content_type), reply) in replies {
        let (from, to) = (
            reply.replace('@', r#"org\/v\"1"#),
            reply.replace('@', r#"é\"x"#),
        );
        for size in 1..=from.len() {
            let mut renamer = Renamer::new("é\"x", content_type).unwrap();
            let chunks = from.as_bytes().chunks(size);
            let renamed = chunks.flat_map(|it| renamer.rename(it).unwrap_or(it.into()));
            assert_eq!(String::from_utf8(renamed.collect()).unwrap(), to, "{size}");
        }
    }
    assert!(Renamer::new("x", "audio/wav").is_none());
}

#[test]
fn a_continued_stream_keeps_its_target_and_its_name() {
    let mut envoy = serving(json!({"aliases": {"coder": "m"}}), &["m", "m", "v2"]);
    envoy.host.has_relay.set(true);
    let body = r#"{"model": "coder", "prompt": "Once", "max_tokens": 9, "stream": true}"#;
    let client = envoy.post(COMPLETIONS, &[], body);
    let first = envoy.legs[0];
    envoy.begin_reply(first, 200, &[CHUNKED, EVENTS]);
    (0..3).for_each(|_| envoy.reply_chunk(first, token("m"), false));
    set_live(
        &mut envoy,
        json!({"overrides": {"coder": {"targets": ["v2"]}}}),
    );
    envoy.break_off(first);
    envoy.answer_call(envoy.calls().len() as u32 - 1, 200, r#"{"count": 3}"#);
    let second = envoy.legs[1];
    assert_eq!(sent_model(&envoy, second), "m");
    envoy.begin_reply(second, 200, &[CHUNKED, EVENTS]);
    envoy.reply_chunk(second, token("m") + DONE, true);
    assert_eq!(
        envoy.stream(client).reply.text(),
        token("coder").repeat(4) + DONE
    );
    assert_eq!(
        reply_header(&envoy, client, "x-warmpath-model").unwrap(),
        "m"
    );
    assert_eq!(
        outcomes(&mut envoy),
        [("m".into(), RequestOutcome::Answered)]
    );
    assert!(envoy.ended()[0].first_token().is_some());
    envoy.assert_idle();
}

#[test]
fn a_retry_is_not_resolved_twice_and_is_reported_once() {
    let aliases = json!({"aliases": {"coder": "m", "m": "v2"}});
    let mut envoy = serving(aliases, &["m", "m", "v2"]);
    let first = ask(&mut envoy, "coder", &[]);
    let again = envoy.reenter(first);
    assert_eq!(sent_model(&envoy, again), "m");
    envoy.reply(again, 200, "{}");
    envoy.redirect(first, crate::envoy::REENTRY);
    envoy.begin_reply(first, 200, &[JSON]);
    envoy.reply_chunk(first, r#"{"model":"m"}"#, true);
    assert_eq!(envoy.stream(first).reply.text(), r#"{"model":"coder"}"#);
    assert_eq!(
        outcomes(&mut envoy),
        [("m".into(), RequestOutcome::Answered)]
    );
    envoy.assert_idle();
}

#[test]
fn a_client_cannot_name_a_target_in_the_filters_own_header() {
    let alias = json!({"targets": ["m"], "fallbacks": ["v2"]});
    let mut envoy = serving(json!({"aliases": {"coder": alias}}), &["m", "v2"]);
    let header = [("x-warmpath-alias", "1;;false;;coder")];
    let (aliased, plain) = (
        ask(&mut envoy, "coder", &header),
        ask(&mut envoy, "m", &header),
    );
    assert_eq!(sent_model(&envoy, aliased), "m");
    assert_eq!(envoy.request(plain).header("x-warmpath-alias"), None);
}

#[test]
fn an_exact_name_beats_a_model_which_beats_the_longest_pattern() {
    let aliases =
        json!({"*": "a", "claude-*": "b", "claude-haiku-*": "c", "claude-1": "a", "c": "b"});
    let mut envoy = serving(json!({"aliases": aliases}), &["a", "b", "c", "claude-own"]);
    for (asked, sent) in [
        ("gpt-5", "a"),
        ("claude-opus-9", "b"),
        ("claude-haiku-9", "c"),
        ("claude-1", "a"),
        ("claude-own", "claude-own"),
        ("b", "b"),
        ("c", "b"),
    ] {
        let id = ask(&mut envoy, asked, &[]);
        assert_eq!(sent_model(&envoy, id), sent, "{asked}");
        envoy.reply(id, 200, "{}");
    }
    let ended = envoy.ended().into_iter();
    let reported = ended.filter_map(|it| Some(it.alias?.alias));
    assert_eq!(
        Vec::from_iter(reported),
        ["*", "claude-*", "claude-haiku-*", "claude-1", "c"]
    );
}

#[test]
fn a_request_for_no_alias_makes_no_more_host_calls() {
    let calls = |aliases: Value| {
        let mut envoy = Envoy::new(json!({"aliases": aliases}), 2);
        let id = envoy.post(COMPLETIONS, &[], STREAMED);
        envoy.begin_reply(id, 200, &[CHUNKED, EVENTS]);
        envoy.reply_chunk(id, [TOKEN, DONE].concat(), true);
        envoy.host.log.take()
    };
    assert_eq!(calls(json!({"coder": "m", "*": "m"})), calls(json!({})));
}

#[test]
fn an_alias_shares_the_cache_of_its_model() {
    let settings = json!({"aliases": {"coder": "m"}, "annotations": {"response_headers": true}});
    let mut envoy = Envoy::new(settings, 4);
    let reasons = ["m", "coder"].map(|model| {
        let body = json!({"model": model, "prompt": "word ".repeat(2000)});
        let id = envoy.post(COMPLETIONS, &[], body.to_string());
        envoy.reply(id, 200, "{}");
        reply_header(&envoy, id, "x-warmpath-reason").unwrap()
    });
    assert_eq!(reasons, ["balance", "prefix"]);
}

#[test]
fn a_form_gets_its_targets_model_once_it_is_whole() {
    let mut envoy = Envoy::new(json!({"aliases": {"whisper-1": "m"}}), 1);
    let part = |name, value| {
        format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let start =
        |model| part("language", "whisper-1") + &part("model", model) + &part("file", "abc");
    let form = [("content-type", "multipart/form-data; boundary=edge")];
    let id = envoy.open("POST", "/v1/audio/transcriptions", &form, true);
    envoy.send(id, start("whisper-1"), false);
    assert_eq!(envoy.destination(id), None);
    envoy.send(id, "--edge--\r\n", true);
    assert_eq!(envoy.request(id).text(), start("m") + "--edge--\r\n");
}

#[test]
fn the_list_of_models_has_each_alias_whose_target_exists() {
    let aliases = json!({"coder": "m", "typo": "n", "claude-*": "m"});
    let get = |path: &str| {
        let mut envoy = Envoy::new(json!({"aliases": aliases}), 1);
        let id = envoy.open("GET", path, &[], false);
        envoy.answer_call(0, 200, "{}");
        let body: Value = serde_json::from_slice(&envoy.stream(id).reply.body).unwrap();
        (envoy.status(id).unwrap(), body)
    };
    assert_eq!(
        get("/v1/models").1["data"],
        json!([{"id": "m"}, {"id": "coder"}])
    );
    for name in ["coder", "claude-9"] {
        assert_eq!(
            get(&format!("/v1/models/{name}")),
            (200, json!({"id": name}))
        );
    }
    assert_eq!(get("/v1/models/typo").0, 404);
}

#[test]
fn llm_ds_header_needs_trust_and_loses_to_a_rule() {
    let header = [("x-llm-d-model-name-rewrite", "v2")];
    for (trust_hints, asked, sent) in [(true, "m", "v2"), (false, "m", "m"), (true, "coder", "m")] {
        let settings = json!({"trust_hints": trust_hints, "aliases": {"coder": "m"}});
        let mut envoy = serving(settings, &["m", "v2"]);
        let id = ask(&mut envoy, asked, &header);
        assert_eq!(sent_model(&envoy, id), sent);
        envoy.begin_reply(id, 200, &[JSON]);
        envoy.reply_chunk(id, json!({"model": sent}).to_string(), true);
        assert_eq!(
            envoy.stream(id).reply.text(),
            json!({"model": asked}).to_string()
        );
        assert_eq!(outcomes(&mut envoy).len(), usize::from(asked == "coder"));
    }
}

#[test]
fn the_api_beats_the_document_which_beats_a_rewrite() {
    let document = json!({"aliases": {"x": "a", "y": "a"}});
    let mut envoy = serving(document, &["a", "b", "c", "d"]);
    let to = |model| json!({"targets": [{"model": model, "pool": "default"}]});
    let exact = json!({"x": to("c"), "y": to("c"), "z*": to("c")});
    let live = json!({
        "overrides": {"x": to("b")},
        "rewrites": {"default": {"exact": exact, "catch_all": to("d")}},
    });
    serde_json::from_value::<LiveAliases>(live.clone()).unwrap();
    set_live(&mut envoy, live);
    for (asked, sent) in [("x", "b"), ("y", "a"), ("z*", "c"), ("zz", "d"), ("a", "d")] {
        let id = ask(&mut envoy, asked, &[]);
        assert_eq!(sent_model(&envoy, id), sent, "{asked}");
    }
}

#[test]
fn a_mistake_in_an_alias_is_named() {
    for (aliases, error) in [
        (
            json!({"a*b": "m"}),
            "aliases.a*b: a `*` may only end the name",
        ),
        (json!({"a": ""}), "aliases.a.targets[0].model: give a name"),
        (json!({"a": 1}), "aliases.a: invalid type"),
        (json!({"a": {}}), "aliases.a.targets: give 1 to 16"),
        (json!({"a": {"target": []}}), "did you mean `targets`"),
        (
            json!({"a": {"targets": [{"weight": 0}]}}),
            "a weight above 0",
        ),
        (
            json!({"a": {"targets": ["m", "m"]}}),
            "targets[1]: is listed twice",
        ),
        (
            json!({"a": {"targets": [{"pool": "defualt"}]}}),
            "did you mean `default`",
        ),
        (
            json!({"a": {"fallbacks": [{"weight": 2}]}}),
            "take no weight",
        ),
        (
            json!({"a": {"targets": ["m"], "max_wait": "1s"}}),
            "no effect without",
        ),
    ] {
        let document = json!({"discovery": "api", "aliases": aliases});
        let found = Config::from_document(&document).unwrap_err().to_string();
        assert!(found.contains(error), "{found}");
    }
    assert!(Alias::read(&"a".repeat(257), &json!("m"), &[]).is_err());
}
