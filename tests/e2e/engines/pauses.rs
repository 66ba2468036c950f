//! Replicas that say that they sleep, drain or load.

use serde_json::json;

use super::stub::{Stub, answerer, chat_with, in_front_of, reaches};
use crate::harness::{CHAT, Pending, eventually};

fn set_awake(stub: &Stub, is_awake: bool) {
    let awake = u8::from(is_awake);
    let page = format!("vllm:engine_sleep_state{{engine=\"0\",sleep_state=\"awake\"}} {awake}");
    stub.show("/metrics", page);
}

/// A replica that `set` takes out gets nothing, even when it is the only one, until it is put back.
async fn gets_nothing(owner: &str, set: fn(&Stub, bool), state: &str, cause: &str) {
    let (one, other) = (
        Stub::start(owner, &["m"]).await,
        Stub::start(owner, &["m"]).await,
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
    eventually("nowhere to go", async || {
        let request = up.client.labelled_json(CHAT, chat_with("m").to_string());
        let impatient = Pending::send(request.header("x-warmpath-no-queue", "1"));
        impatient.reply().await.status == 503
    })
    .await;
    let waiter = Pending::send(up.client.named_with("waiter", &chat_with("m")));
    up.admin.waiting_becomes(1).await;
    set(&one, true);
    assert_eq!(answerer(&waiter.reply().await), Some(one.url()));
}

#[tokio::test]
async fn a_sleeping_vllm_gets_nothing_until_it_wakes() {
    gets_nothing("vllm", set_awake, "sleeping", "it sleeps").await;
}

#[tokio::test]
async fn a_draining_sglang_gets_nothing() {
    let set = |stub: &Stub, is_ready| stub.fail("/ready", if is_ready { 200 } else { 503 });
    gets_nothing("sglang", set, "draining", "/ready answers 503").await;
}

#[tokio::test]
async fn a_loading_llama_cpp_gets_nothing() {
    let set = |stub: &Stub, is_loaded| match is_loaded {
        true => stub.list("llamacpp", &["m"]),
        false => stub.fail("/v1/models", 503),
    };
    gets_nothing("llamacpp", set, "loading", "still loading").await;
}

#[tokio::test]
async fn a_failed_read_wakes_no_replica() {
    let (vllm, sglang) = (
        Stub::start("vllm", &["m"]).await,
        Stub::start("sglang", &["m"]).await,
    );
    set_awake(&vllm, false);
    sglang.fail("/ready", 503);
    let up = in_front_of(&[&vllm, &sglang], json!({})).await;
    for (stub, path) in [(&vllm, "/metrics"), (&sglang, "/ready")] {
        stub.fail(path, 500);
        stub.is_asked(path, 3).await;
    }
    assert_eq!(up.admin.column("state").await, ["sleeping", "loading"]);
}
