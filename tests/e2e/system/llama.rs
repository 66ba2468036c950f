//! A real llama.cpp, with a tiny model of random weights.

use std::process::Command;

use serde_json::json;

use super::Service;
use crate::harness::{CHAT, Process, Proxy, Reply, Scratch, chat, tenant, text};

const KEY: &str = "engine-key";

async fn start(slots: u32) -> Service {
    let server = Service::prepare();
    let mut script = Command::new("python");
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/e2e/system/tiny_gguf.py"
    );
    script.args([source, &server.scratch.path("tiny.gguf")]);
    let outcome = Process::spawn(&mut script).exit().await;
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    let arguments = format!(
        "--model tiny.gguf --alias sim --threads 1 --ctx-size 8192 --parallel {slots} --metrics --api-key {KEY} --port {}",
        server.address.port()
    );
    server.run("llama-server", &arguments).await
}

#[tokio::test]
async fn its_cache_and_its_tokens_are_measured_and_without_its_key_they_are_shown_as_guesses() {
    let (server, secrets) = (start(1).await, Scratch::new());
    let mut document = json!({"replicas": [format!("http://{}", server.address)]});
    let blind = Proxy::start(document.clone()).await;
    for problem in ["/metrics: it answers 401", "500000 tokens are assumed"] {
        blind.admin.problem_becomes(Some(problem)).await;
    }

    document["api_key"] = json!({"file": secrets.write("key", KEY)});
    document["tenants"] = json!({"team": tenant("team-key", json!({}))});
    let up = Proxy::start(document).await;
    up.admin.column_becomes("cache_tokens", [8192]).await;
    let request = up
        .client
        .labelled_json(CHAT, chat(&text(1, 500)).to_string());
    let reply = Reply::to(request.bearer_auth("team-key")).await;
    assert_eq!(reply.status, 200, "{reply:?}");
    // Each byte is a token of this model, where four are assumed.
    up.admin
        .state_shows("the size of a token, and no problem", |state| {
            let pool = &state["pools"][0];
            let bytes = pool["bytes_per_token"]["sim"].as_f64();
            bytes.is_some_and(|it| (0.9..1.1).contains(&it)) && pool["problems"] == json!([])
        })
        .await;
}

#[tokio::test]
async fn with_several_slots_only_the_least_size_of_its_cache_is_known() {
    let (server, secrets) = (start(2).await, Scratch::new());
    let key = json!({"file": secrets.write("key", KEY)});
    let document = json!({"replicas": [format!("http://{}", server.address)], "api_key": key});
    let up = Proxy::start(document).await;
    up.admin
        .problem_becomes(Some("so 4096 tokens are assumed"))
        .await;
    assert_eq!(up.admin.column("guesses").await[0][0], "cache_tokens");
}
