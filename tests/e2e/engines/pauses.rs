//! Replicas that say that they sleep, drain or load.

use serde_json::json;

use super::helpers::{answered_by, chat_with, in_front_of, reaches};
use crate::harness::{CHAT, FakeEngine, Pending, eventually_always};

fn set_awake(engine: &FakeEngine, is_awake: bool) {
    let awake = u8::from(is_awake);
    let page = format!("vllm:engine_sleep_state{{engine=\"0\",sleep_state=\"awake\"}} {awake}");
    engine.set_page("/metrics", page);
}

/// A replica that `set` takes out gets nothing, even when it is the only one, until it is put back.
async fn gets_nothing(owner: &str, set: fn(&FakeEngine, bool), state: &str, cause: &str) {
    let (one, other) = (
        FakeEngine::serving(owner, &["m"]),
        FakeEngine::serving(owner, &["m"]),
    );
    let mut up = in_front_of(&[&one, &other], json!({})).await;
    reaches(&up, "m", &[&one, &other]).await;

    set(&one, false);
    up.admin.column_becomes("state", [state, "serving"]).await;
    reaches(&up, "m", &[&other]).await;
    up.process.logs(cause).await;
    let status = up.command(&["status"]).exit().await;
    assert!(status.stdout.contains(cause), "{}", status.stdout);

    set(&other, false);
    eventually_always("nowhere to go", async || {
        let request = up.client.labelled_json(CHAT, chat_with("m").to_string());
        let impatient = Pending::send(request.header("x-warmpath-no-queue", "1"));
        impatient.reply().await.status == 503
    })
    .await;
    let waiter = Pending::send(up.client.named_with("waiter", &chat_with("m")));
    up.admin.waiting_becomes(1).await;
    set(&one, true);
    assert_eq!(answered_by(&waiter.reply().await), Some(one.url()));
}

#[tokio::test]
async fn a_sleeping_vllm_gets_nothing_until_it_wakes() {
    gets_nothing("vllm", set_awake, "sleeping", "it sleeps").await;
}

#[tokio::test]
async fn a_draining_sglang_gets_nothing() {
    let set = |engine: &FakeEngine, is_ready| {
        engine.set_status("/ready", if is_ready { 200 } else { 503 })
    };
    gets_nothing("sglang", set, "draining", "/ready answers 503").await;
}

#[tokio::test]
async fn a_loading_llama_cpp_gets_nothing() {
    let set = |engine: &FakeEngine, is_loaded| match is_loaded {
        true => engine.list_models("llamacpp", &["m"]),
        false => engine.set_status("/v1/models", 503),
    };
    gets_nothing("llamacpp", set, "loading", "still loading").await;
}

#[tokio::test]
async fn a_failed_read_wakes_no_replica() {
    let (vllm, sglang) = (
        FakeEngine::serving("vllm", &["m"]),
        FakeEngine::serving("sglang", &["m"]),
    );
    set_awake(&vllm, false);
    sglang.set_status("/ready", 503);
    let up = in_front_of(&[&vllm, &sglang], json!({})).await;
    for (engine, path) in [(&vllm, "/metrics"), (&sglang, "/ready")] {
        engine.set_status(path, 500);
        engine.await_shim_calls(path, 3).await;
    }
    assert_eq!(up.admin.column("state").await, ["sleeping", "loading"]);
}
