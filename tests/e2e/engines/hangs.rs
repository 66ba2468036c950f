//! Replicas that accept requests and do no work.

use serde_json::{Value, json};

use super::helpers::{answered_by, chat_with, in_front_of, reaches};
use crate::harness::{CHAT, FakeEngine, Health, Pending, Proxy, Scratch, eventually};

const PROBED: &str = "/v1/completions";

fn impatient() -> Value {
    json!({"hang_timeout": "400ms"})
}

fn vllm() -> FakeEngine {
    let engine = FakeEngine::serving("vllm", &["adapter@m", "m"]);
    engine.set_page("/metrics", "vllm:generation_tokens_total 1");
    engine
}

/// Sends streams until `engine` has accepted one. Dropping them hangs up.
async fn occupy(up: &Proxy, engine: &FakeEngine) -> Vec<Pending> {
    let (before, mut streams) = (engine.requests().len(), Vec::new());
    let mut body = chat_with("m");
    body["stream"] = true.into();
    eventually("a request on the replica", async || {
        streams.push(Pending::send(
            up.client.labelled_json(CHAT, body.to_string()),
        ));
        engine.requests().len() > before
    })
    .await;
    streams
}

async fn first_becomes(up: &Proxy, state: &str) {
    eventually(state, async || up.admin.column("state").await[0] == state).await;
}

#[tokio::test]
async fn a_hung_engine_is_tested_by_the_shim_and_never_by_a_client() {
    let (hung, other) = (vllm(), vllm());
    let scratch = Scratch::new();
    let mut settings = impatient();
    settings["api_key"] = json!({"file": scratch.write("key", "engines-key")});
    let mut up = in_front_of(&[&hung, &other], settings).await;
    hung.set_health(Health::Hung);
    let streams = occupy(&up, &hung).await;
    first_becomes(&up, "frozen").await;
    up.process.logs("generates nothing").await;
    drop(streams);
    up.admin.idle().await;

    // Long enough for the filter's own trials, which start after a second.
    let accepted = hung.requests().len();
    for _ in 0..4 {
        hung.await_shim_calls("/metrics", 5).await;
        reaches(&up, "m", &[&other]).await;
    }
    assert_eq!(hung.requests().len(), accepted);
    let probe = &hung.shim_calls(PROBED)[0];
    assert_eq!(probe.headers["authorization"], "Bearer engines-key");
    assert_eq!(
        (&probe.body["model"], &probe.body["max_tokens"]),
        (&json!("m"), &json!(1))
    );

    hung.set_health(Health::Working);
    first_becomes(&up, "serving").await;
    reaches(&up, "m", &[&hung, &other]).await;
}

#[tokio::test]
async fn a_stopped_process_is_frozen_until_it_answers() {
    let (stopped, other) = (vllm(), vllm());
    let up = in_front_of(&[&stopped, &other], impatient()).await;
    stopped.set_health(Health::Stopped);
    first_becomes(&up, "frozen").await;
    stopped.await_shim_calls("/version", 1).await;
    reaches(&up, "m", &[&other]).await;
    assert!(stopped.requests().is_empty());

    stopped.set_health(Health::Working);
    reaches(&up, "m", &[&stopped, &other]).await;
    assert_eq!(up.admin.metric("warmpath_replica_restarts_total").await, 0);
}

#[tokio::test]
async fn an_answer_from_before_the_silence_does_not_bring_an_engine_back() {
    let (stopped, other) = (vllm(), vllm());
    let up = in_front_of(&[&stopped, &other], impatient()).await;
    stopped.await_shim_calls("/metrics", 2).await;
    stopped.set_health(Health::StopsInEachPoll);
    first_becomes(&up, "frozen").await;
    stopped.await_shim_calls("/v1/models", 1).await;
    assert_eq!(up.admin.column("state").await[0], "frozen");
}

#[tokio::test]
async fn an_embedding_model_is_tested_with_an_embedding() {
    let (hung, other) = (vllm(), vllm());
    hung.set_status(PROBED, 404);
    hung.set_status(CHAT, 400);
    let up = in_front_of(&[&hung, &other], impatient()).await;
    hung.set_health(Health::Hung);
    let streams = occupy(&up, &hung).await;
    first_becomes(&up, "frozen").await;
    drop(streams);
    eventually("a probe", async || {
        !hung.shim_calls("/v1/embeddings").is_empty()
    })
    .await;
    hung.set_health(Health::Working);
    first_becomes(&up, "serving").await;
}

#[tokio::test]
async fn ollama_is_probed_only_for_a_model_that_it_has_loaded() {
    let ollama = FakeEngine::serving("library", &["cold:latest", "m:latest"]);
    ollama.set_page("/api/ps", json!({"models": [{"name": "m:latest"}]}));
    let up = in_front_of(&[&ollama], impatient()).await;
    ollama.set_health(Health::Hung);
    let streams = occupy(&up, &ollama).await;
    up.admin
        .state_shows("a suspicion", |state| {
            state["pools"][0]["replicas"][0]["problem"].is_string()
        })
        .await;
    drop(streams);
    eventually("a probe", async || !ollama.shim_calls(PROBED).is_empty()).await;
    assert_eq!(ollama.shim_calls(PROBED)[0].body["model"], "m:latest");
}

#[tokio::test]
async fn an_error_inside_a_200_is_no_answer_to_a_probe() {
    let (hung, other) = (vllm(), vllm());
    hung.set_page(PROBED, json!({"error": {"message": "the engine is dead"}}));
    let up = in_front_of(&[&hung, &other], impatient()).await;
    hung.set_health(Health::Hung);
    let _streams = occupy(&up, &hung).await;
    first_becomes(&up, "frozen").await;
    hung.await_shim_calls(PROBED, 2).await;
    assert_eq!(up.admin.column("state").await[0], "frozen");
}

#[tokio::test]
async fn one_that_takes_no_probe_says_so_and_is_let_back_in_time() {
    let (hung, other) = (vllm(), vllm());
    for path in [PROBED, CHAT, "/v1/embeddings"] {
        hung.set_status(path, 401);
    }
    let mut up = in_front_of(&[&hung, &other], impatient()).await;
    hung.set_health(Health::Hung);
    let streams = occupy(&up, &hung).await;
    up.process.logs("cannot be probed: it answers 401").await;
    drop(streams);
    up.admin.idle().await;
    hung.set_health(Health::Working);
    reaches(&up, "m", &[&hung, &other]).await;
}

#[tokio::test]
async fn a_wrong_verdict_on_every_replica_strands_no_request() {
    let engine = vllm();
    let up = in_front_of(&[&engine], impatient()).await;
    engine.set_health(Health::IgnoresShim);
    first_becomes(&up, "frozen").await;
    for _ in 0..3 {
        let reply = up.client.post(CHAT, &chat_with("m")).await;
        assert_eq!(answered_by(&reply), Some(engine.url()));
    }
}
