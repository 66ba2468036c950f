//! Aliases, splits and fallback, through Envoy.

use http::Method;
use serde_json::{Value, json};
use warmpath_fleet::{Fault, Fleet, ReplicaConfig};

use crate::harness::{
    CHAT, Guide, Proxy, Reply, chat, eventually_always, quick, quick_fleet, served_by, text,
};

async fn fleet_of(model: &str, max_model_len: u32) -> Fleet {
    let mut config = ReplicaConfig {
        model: model.into(),
        ..quick()
    };
    config.engine.max_model_len = max_model_len;
    Fleet::start(1, config).await.unwrap()
}

fn chat_with(model: &str, prompt: &str, stream: bool) -> Value {
    let mut body = chat(prompt);
    (body["model"], body["stream"]) = (model.into(), stream.into());
    body
}

/// Checks that a reply names `asked` and no other model.
#[track_caller]
fn assert_names(reply: &str, asked: &str) {
    let named = reply.matches(&format!("\"model\":\"{asked}\"")).count();
    assert!(
        named > 0 && named == reply.matches("\"model\"").count(),
        "{reply}"
    );
}

#[tokio::test]
async fn the_guide_shifts_an_alias_to_a_new_model_and_falls_back() {
    Guide::read("how-to/roll-out-a-model.md").follow().await;
}

#[tokio::test]
async fn a_misspelt_target_is_a_problem_until_it_is_mended() {
    let fleet = quick_fleet(1).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let problem = "the alias coder has the target smi, which no replica serves";
    for (alias, expected) in [
        (json!({"targets": ["sim", "smi"]}), Some(problem)),
        (
            json!({"targets": ["sim", {"model": "smi", "weight": 0}]}),
            None,
        ),
        (
            json!({"targets": ["sim"], "fallbacks": ["smi"]}),
            Some(problem),
        ),
        (json!("sim"), None),
    ] {
        assert_eq!(up.admin.put("/v1/aliases/coder", &alias).await.status, 200);
        let is_shown = |state: &Value| state["problems"]["aliases"].as_str() == expected;
        up.admin.state_shows(&alias.to_string(), is_shown).await;
    }
}

#[tokio::test]
async fn every_api_answers_under_the_name_that_was_asked_for() {
    let fleet = quick_fleet(2).await;
    let messages = json!([{"role": "user", "content": "Hello"}]);
    for continue_streams in [true, false] {
        let aliases = json!({"claude-*": "sim"});
        let document = json!({"replicas": fleet.urls(), "aliases": aliases, "continue_streams": continue_streams});
        let up = Proxy::start(document).await;
        for (path, mut body) in [
            (CHAT, json!({"messages": messages, "max_tokens": 3})),
            (
                "/v1/completions",
                json!({"prompt": "Hello", "max_tokens": 3}),
            ),
            (
                "/v1/messages",
                json!({"messages": messages, "max_tokens": 3}),
            ),
            (
                "/v1/responses",
                json!({"input": "Hello", "max_output_tokens": 3}),
            ),
        ] {
            for (stream, client) in [
                (false, up.client.clone()),
                (true, up.client.clone()),
                (false, up.client.http2()),
            ] {
                (body["model"], body["stream"]) = ("claude-opus".into(), stream.into());
                let reply = client.post(path, &body).await;
                assert_eq!(reply.headers["x-warmpath-model"], "sim", "{reply:?}");
                assert_names(&reply.text(), "claude-opus");
            }
        }
        let answered =
            r#"warmpath_alias_requests_total{alias="claude-*",target="sim",outcome="answered"}"#;
        up.admin.metric_becomes(answered, 12).await;
        up.admin.idle().await;
    }
}

#[tokio::test]
async fn a_stream_that_the_engine_finds_too_long_falls_back_and_is_continued_there() {
    let (small, large) = (fleet_of("small", 500).await, quick_fleet(2).await);
    // The configured limit is wrong, so that only the engine can tell.
    let first = json!({"model": "small", "max_model_len": 1500});
    let up = Proxy::start(json!({
        "pools": [{"name": "small", "replicas": small.urls()}, {"name": "large", "replicas": large.urls()}],
        "aliases": {"coder": {"targets": [first], "fallbacks": ["sim"]}},
    }))
    .await;
    let whole = up
        .client
        .post(CHAT, &chat_with("coder", &text(1, 1000), false))
        .await;
    assert_eq!(
        whole.headers["x-warmpath-fallback"], "too_long",
        "{whole:?}"
    );
    assert_eq!(whole.headers["x-warmpath-pool"], "large");
    assert_names(&whole.text(), "coder");

    let after_tokens = 3;
    (0..2).for_each(|replica| large[replica].set_fault(Fault::Stall { after_tokens }));
    let mut body = chat_with("coder", &text(2, 1000), true);
    body["max_tokens"] = 12.into();
    let stream = up.client.begin(&body).await.unwrap();
    assert_eq!(stream.headers()["x-warmpath-fallback"], "too_long");
    let replica = served_by(stream.headers());
    large[1 - replica].set_fault(None);
    large[replica].set_fault(Fault::Disconnect { after_tokens });
    let events = Reply::read(stream).await.text();
    assert!(events.ends_with("data: [DONE]\n\n"), "{events}");
    assert_names(&events, "coder");
    up.admin
        .metric_becomes("warmpath_alias_fallbacks_total", 2)
        .await;
    up.admin
        .metric_becomes("warmpath_replica_failures_total", 1)
        .await;
    up.admin.idle().await;
}

#[tokio::test]
async fn an_alias_follows_the_file_unless_the_api_has_set_it() {
    let (old, new) = (fleet_of("v1", 4000).await, fleet_of("v2", 4000).await);
    let replicas = [old.urls(), new.urls()].concat();
    let document = |model| json!({"replicas": replicas, "aliases": {"org/coder": model}});
    let up = Proxy::up(document("v1")).await;
    let is_served_by = async |model: &str| {
        eventually_always(model, async || {
            let reply = up
                .client
                .post(CHAT, &chat_with("org/coder", "Hi", false))
                .await;
            assert_eq!(reply.status, 200, "{reply:?}");
            reply.headers["x-warmpath-model"] == model
        })
        .await;
    };
    is_served_by("v1").await;
    up.edit(document("v2"));
    is_served_by("v2").await;

    let path = "/v1/aliases/org/coder";
    let refused = up
        .admin
        .put(path, &json!({"targets": [{"pool": "none"}]}))
        .await;
    refused.assert_openai_error(400, "invalid_request");
    assert_eq!(up.admin.put(path, &json!("v1")).await.status, 200);
    is_served_by("v1").await;
    for status in [204, 404] {
        let reply = Reply::to(up.admin.client.request(Method::DELETE, path)).await;
        assert_eq!(reply.status, status, "{reply:?}");
    }
    is_served_by("v2").await;
}
