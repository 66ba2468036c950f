//! The names that engines take, and the models that they list now.

use serde_json::json;

use super::helpers::{answered_by, chat_with, in_front_of, is_not_found, reaches};
use crate::harness::{FakeEngine, Pending, Proxy, eventually_always};

async fn lists(up: &Proxy, expected: &[&str]) {
    eventually_always(&format!("the list {expected:?}"), async || {
        let list = up.client.get("/v1/models").await.json();
        let cards = list["data"].as_array().into_iter().flatten();
        cards.map(|card| &card["id"]).eq(expected)
    })
    .await;
}

#[tokio::test]
async fn ollama_takes_a_name_without_its_latest_tag_unless_another_has_it_exactly() {
    let ollama = FakeEngine::serving("library", &["llama3:latest", "qwen3:8b"]);
    let own = FakeEngine::serving("someone", &["someone/tuned:latest"]);
    own.set_page("/api/version", json!({"version": "0.12.0"}));
    let vllm = FakeEngine::serving("vllm", &["other"]);
    let up = in_front_of(&[&ollama, &own, &vllm], json!({})).await;
    reaches(&up, "llama3", &[&ollama]).await;
    reaches(&up, "someone/tuned", &[&own]).await;
    for name in ["qwen3", "llama3:8b", "default"] {
        is_not_found(&up, name).await;
    }
    vllm.list_models("vllm", &["llama3"]);
    reaches(&up, "llama3", &[&vllm]).await;
    reaches(&up, "llama3:latest", &[&ollama]).await;
}

#[tokio::test]
async fn engines_that_check_no_name_take_any_while_there_is_one_model() {
    for owner in ["sglang", "llamacpp", "tensorrt_llm"] {
        let (one, other) = (
            FakeEngine::serving(owner, &["m"]),
            FakeEngine::serving(owner, &["m"]),
        );
        let up = in_front_of(&[&one, &other], json!({})).await;
        for name in ["default", "gpt-4o"] {
            reaches(&up, name, &[&one, &other]).await;
        }
        other.list_models(owner, &["n"]);
        for name in ["default", "gpt-4o"] {
            is_not_found(&up, name).await;
        }
        one.list_models(owner, &["n"]);
        reaches(&up, "gpt-4o", &[&one, &other]).await;
        is_not_found(&up, "m").await;
    }
}

#[tokio::test]
async fn where_a_name_may_be_an_adapters_only_default_is_taken() {
    let (sglang, vllm) = (
        FakeEngine::serving("sglang", &["m"]),
        FakeEngine::serving("vllm", &["m"]),
    );
    let up = in_front_of(&[&sglang, &vllm], json!({})).await;
    reaches(&up, "default", &[&sglang]).await;
    is_not_found(&up, "adapter").await;

    sglang.set_page("/server_info", json!({"page_size": 1, "enable_lora": true}));
    let up = in_front_of(&[&sglang], json!({})).await;
    reaches(&up, "default", &[&sglang]).await;
    is_not_found(&up, "adapter").await;
}

#[tokio::test]
async fn no_pool_takes_any_name_beside_another_pools_model() {
    let (one, other) = (
        FakeEngine::serving("sglang", &["m"]),
        FakeEngine::serving("sglang", &["n"]),
    );
    let pool = |name, engine: &FakeEngine| json!({"name": name, "replicas": [engine.url()]});
    let up = Proxy::start(json!({"pools": [pool("one", &one), pool("other", &other)]})).await;
    reaches(&up, "n", &[&other]).await;
    is_not_found(&up, "default").await;
}

#[tokio::test]
async fn no_other_name_leads_round_the_limits_of_a_model() {
    let engine = FakeEngine::serving("sglang", &["m"]);
    let profile = json!({
        "default_policy_family": "any",
        "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "all"}],
        "policy_classes": [{"name": "only", "policy_family": "any", "cache_bucket": "all", "quantum": 1}],
    });
    let up = in_front_of(&[&engine], json!({"models": {"m": profile}})).await;
    reaches(&up, "m", &[&engine]).await;
    for name in ["default", "gpt-4o"] {
        is_not_found(&up, name).await;
    }
}

#[tokio::test]
async fn the_router_of_llama_cpp_takes_only_its_own_aliases() {
    let engine = FakeEngine::serving("llamacpp", &[]);
    let card = json!({"id": "m", "owned_by": "llamacpp", "aliases": ["short"], "status": {"value": "unloaded"}});
    engine.set_page("/v1/models", json!({"data": [card]}));
    let up = in_front_of(&[&engine], json!({})).await;
    reaches(&up, "short", &[&engine]).await;
    is_not_found(&up, "gpt-4o").await;
}

#[tokio::test]
async fn an_adapter_exists_while_a_replica_lists_it() {
    let (one, other) = (
        FakeEngine::serving("vllm", &["m"]),
        FakeEngine::serving("vllm", &["m", "n"]),
    );
    let up = in_front_of(&[&one, &other], json!({})).await;
    is_not_found(&up, "a").await;
    one.list_models("vllm", &["m", "a@m"]);
    reaches(&up, "a", &[&one]).await;
    lists(&up, &["a", "m", "n"]).await;

    other.list_models("vllm", &["m", "n", "a@m"]);
    one.list_models("vllm", &["m"]);
    reaches(&up, "a", &[&other]).await;
    other.list_models("vllm", &["m", "n"]);
    is_not_found(&up, "a").await;
    lists(&up, &["m", "n"]).await;
}

#[tokio::test]
async fn the_last_model_that_ollama_deletes_is_gone_too() {
    let ollama = FakeEngine::serving("library", &["llama3:latest"]);
    let up = in_front_of(&[&ollama], json!({})).await;
    ollama.set_page("/v1/models", json!({"object": "list", "data": null}));
    is_not_found(&up, "llama3:latest").await;
    is_not_found(&up, "llama3").await;
}

#[tokio::test]
async fn a_model_whose_replicas_have_left_waits_under_each_of_its_names() {
    let ollama = FakeEngine::serving("library", &["llama3:latest"]);
    let vllm = FakeEngine::serving("vllm", &["m"]);
    let up = in_front_of(&[&ollama, &vllm], json!({})).await;
    up.admin.set_targets([vllm.url()]).await;
    lists(&up, &["m"]).await;
    up.admin.column_becomes("url", [vllm.url()]).await;
    let requests =
        ["llama3", "llama3:latest"].map(|name| up.client.named_with(name, &chat_with(name)));
    let line: Vec<Pending> = up.admin.enqueue(requests).await;
    up.admin.set_targets([vllm.url(), ollama.url()]).await;
    for waiter in line {
        assert_eq!(answered_by(&waiter.reply().await), Some(ollama.url()));
    }
}
