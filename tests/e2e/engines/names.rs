//! The names that engines take, and the models that they list now.

use serde_json::json;

use super::stub::{Stub, answerer, chat_with, in_front_of, is_not_found, reaches};
use crate::harness::{Pending, Up, eventually_always};

async fn lists(up: &Up, expected: &[&str]) {
    eventually_always(&format!("the list {expected:?}"), async || {
        let list = up.client.get("/v1/models").await.json();
        let cards = list["data"].as_array().into_iter().flatten();
        cards.map(|card| &card["id"]).eq(expected)
    })
    .await;
}

#[tokio::test]
async fn ollama_takes_a_name_without_its_latest_tag_unless_another_has_it_exactly() {
    let ollama = Stub::start("library", &["llama3:latest", "qwen3:8b"]).await;
    let own = Stub::start("someone", &["someone/tuned:latest"]).await;
    own.show("/api/version", json!({"version": "0.12.0"}));
    let vllm = Stub::start("vllm", &["other"]).await;
    let up = in_front_of(&[&ollama, &own, &vllm], json!({})).await;
    reaches(&up, "llama3", &[&ollama]).await;
    reaches(&up, "someone/tuned", &[&own]).await;
    for name in ["qwen3", "llama3:8b", "default"] {
        is_not_found(&up, name).await;
    }
    vllm.list("vllm", &["llama3"]);
    reaches(&up, "llama3", &[&vllm]).await;
    reaches(&up, "llama3:latest", &[&ollama]).await;
}

#[tokio::test]
async fn engines_that_check_no_name_take_any_while_there_is_one_model() {
    for owner in ["sglang", "llamacpp", "tensorrt_llm"] {
        let (one, other) = (
            Stub::start(owner, &["m"]).await,
            Stub::start(owner, &["m"]).await,
        );
        let up = in_front_of(&[&one, &other], json!({})).await;
        for name in ["default", "gpt-4o"] {
            reaches(&up, name, &[&one, &other]).await;
        }
        other.list(owner, &["n"]);
        for name in ["default", "gpt-4o"] {
            is_not_found(&up, name).await;
        }
        one.list(owner, &["n"]);
        reaches(&up, "gpt-4o", &[&one, &other]).await;
        is_not_found(&up, "m").await;
    }
}

#[tokio::test]
async fn where_a_name_may_be_an_adapters_only_default_is_taken() {
    let (sglang, vllm) = (
        Stub::start("sglang", &["m"]).await,
        Stub::start("vllm", &["m"]).await,
    );
    let up = in_front_of(&[&sglang, &vllm], json!({})).await;
    reaches(&up, "default", &[&sglang]).await;
    is_not_found(&up, "adapter").await;

    sglang.show("/server_info", json!({"page_size": 1, "enable_lora": true}));
    let up = in_front_of(&[&sglang], json!({})).await;
    reaches(&up, "default", &[&sglang]).await;
    is_not_found(&up, "adapter").await;
}

#[tokio::test]
async fn no_pool_takes_any_name_beside_another_pools_model() {
    let (one, other) = (
        Stub::start("sglang", &["m"]).await,
        Stub::start("sglang", &["n"]).await,
    );
    let pool = |name, stub: &Stub| json!({"name": name, "replicas": [stub.url()]});
    let up = Up::start(json!({"pools": [pool("one", &one), pool("other", &other)]})).await;
    reaches(&up, "n", &[&other]).await;
    is_not_found(&up, "default").await;
}

#[tokio::test]
async fn no_other_name_leads_round_the_limits_of_a_model() {
    let stub = Stub::start("sglang", &["m"]).await;
    let profile = json!({
        "default_policy_family": "any",
        "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "all"}],
        "policy_classes": [{"name": "only", "policy_family": "any", "cache_bucket": "all", "quantum": 1}],
    });
    let up = in_front_of(&[&stub], json!({"models": {"m": profile}})).await;
    reaches(&up, "m", &[&stub]).await;
    for name in ["default", "gpt-4o"] {
        is_not_found(&up, name).await;
    }
}

#[tokio::test]
async fn the_router_of_llama_cpp_takes_only_its_own_aliases() {
    let stub = Stub::start("llamacpp", &[]).await;
    let card = json!({"id": "m", "owned_by": "llamacpp", "aliases": ["short"], "status": {"value": "unloaded"}});
    stub.show("/v1/models", json!({"data": [card]}));
    let up = in_front_of(&[&stub], json!({})).await;
    reaches(&up, "short", &[&stub]).await;
    is_not_found(&up, "gpt-4o").await;
}

#[tokio::test]
async fn an_adapter_exists_while_a_replica_lists_it() {
    let (one, other) = (
        Stub::start("vllm", &["m"]).await,
        Stub::start("vllm", &["m", "n"]).await,
    );
    let up = in_front_of(&[&one, &other], json!({})).await;
    is_not_found(&up, "a").await;
    one.list("vllm", &["m", "a@m"]);
    reaches(&up, "a", &[&one]).await;
    lists(&up, &["a", "m", "n"]).await;

    other.list("vllm", &["m", "n", "a@m"]);
    one.list("vllm", &["m"]);
    reaches(&up, "a", &[&other]).await;
    other.list("vllm", &["m", "n"]);
    is_not_found(&up, "a").await;
    lists(&up, &["m", "n"]).await;
}

#[tokio::test]
async fn the_last_model_that_ollama_deletes_is_gone_too() {
    let ollama = Stub::start("library", &["llama3:latest"]).await;
    let up = in_front_of(&[&ollama], json!({})).await;
    ollama.show("/v1/models", json!({"object": "list", "data": null}));
    is_not_found(&up, "llama3:latest").await;
    is_not_found(&up, "llama3").await;
}

#[tokio::test]
async fn a_model_whose_replicas_have_left_waits_under_each_of_its_names() {
    let ollama = Stub::start("library", &["llama3:latest"]).await;
    let vllm = Stub::start("vllm", &["m"]).await;
    let up = in_front_of(&[&ollama, &vllm], json!({})).await;
    up.admin.set_targets([vllm.url()]).await;
    lists(&up, &["m"]).await;
    up.admin.column_becomes("url", [vllm.url()]).await;
    let requests =
        ["llama3", "llama3:latest"].map(|name| up.client.named_with(name, &chat_with(name)));
    let line: Vec<Pending> = up.admin.line_up(requests).await;
    up.admin.set_targets([vllm.url(), ollama.url()]).await;
    for waiter in line {
        assert_eq!(answerer(&waiter.reply().await), Some(ollama.url()));
    }
}
