//! What each engine is asked, and what becomes of a read that fails.

use std::collections::BTreeSet;

use serde_json::json;

use super::helpers::{chat_with, in_front_of, is_not_found, reaches};
use crate::harness::{CHAT, FakeEngine, Proxy, eventually};

/// Waits until requests have named exactly these ranks.
async fn names_ranks(up: &Proxy, engine: &FakeEngine, expected: usize) {
    let expected = BTreeSet::from_iter((0..expected).map(|rank| Some(rank.to_string())));
    eventually(&format!("the ranks {expected:?}"), async || {
        let before = engine.requests().len();
        for _ in 0..2 * expected.len() {
            up.client.post(CHAT, &chat_with("m")).await;
        }
        let requests = engine.requests();
        let ranks = requests[before..].iter().map(|seen| {
            let rank = seen.headers.get("x-data-parallel-rank")?;
            Some(rank.to_str().unwrap().to_owned())
        });
        BTreeSet::from_iter(ranks) == expected
    })
    .await;
}

/// Only rank 10 is busy.
fn ranks_8_to_11() -> String {
    let line = |rank| {
        let running = 5 * u8::from(rank == 10);
        format!("vllm:num_requests_running{{engine=\"{rank}\"}} {running}\n")
    };
    (8..12).map(line).collect()
}

#[tokio::test]
async fn vllm_is_sent_its_local_rank_and_read_by_its_global_one() {
    for settings in [json!({}), json!({"data_parallel_size": 4})] {
        let engine = FakeEngine::serving("vllm", &["m"]);
        engine.set_page("/metrics", ranks_8_to_11());
        let up = in_front_of(&[&engine], settings).await;
        names_ranks(&up, &engine, 4).await;
        up.admin
            .column_becomes("load/foreign_requests", [0, 0, 5, 0])
            .await;
        assert_eq!(up.admin.column("rank").await, [8, 9, 10, 11]);
    }
}

#[tokio::test]
async fn the_ranks_of_sglang_may_be_those_of_its_attention() {
    let engine = FakeEngine::serving("sglang", &["m"]);
    engine.set_page(
        "/server_info",
        json!({"page_size": 1, "dp_size": 1, "attn_dp_size": 3}),
    );
    let up = in_front_of(&[&engine], json!({})).await;
    names_ranks(&up, &engine, 3).await;
}

#[tokio::test]
async fn a_failed_server_info_is_read_again() {
    for status in [500, 503, 401, 200] {
        let engine = FakeEngine::serving("sglang", &["m"]);
        engine.set_status("/server_info", status);
        let up = in_front_of(&[&engine], json!({})).await;
        engine.set_page("/server_info", json!({"page_size": 1, "dp_size": 2}));
        names_ranks(&up, &engine, 2).await;
    }
}

#[tokio::test]
async fn a_failed_first_scrape_hides_no_ranks() {
    let engine = FakeEngine::serving("vllm", &["m"]);
    engine.set_status("/metrics", 500);
    let up = in_front_of(&[&engine], json!({})).await;
    engine.set_page("/metrics", ranks_8_to_11().replace(" 5", " 0"));
    names_ranks(&up, &engine, 4).await;
}

#[tokio::test]
async fn a_failed_list_of_models_is_no_offer_to_serve_any() {
    let failing = FakeEngine::serving("llamacpp", &["n"]);
    failing.set_status("/v1/models", 500);
    let other = FakeEngine::serving("vllm", &["m"]);
    let up = in_front_of(&[&failing, &other], json!({})).await;
    reaches(&up, "m", &[&other]).await;
    is_not_found(&up, "n").await;
    failing.list_models("llamacpp", &["n"]);
    reaches(&up, "n", &[&failing]).await;
}

#[tokio::test]
async fn tensorrt_llm_is_read_without_draining_its_metrics() {
    let engine = FakeEngine::serving("tensorrt_llm", &["m"]);
    engine.set_page("/metrics", json!([{"numActiveRequests": 1}]));
    let page = r#"trtllm_num_requests_running{dp_rank="0"} 2
trtllm_num_requests_running{dp_rank="1"} 1
trtllm_num_requests_waiting{dp_rank="0"} 4
trtllm_kv_cache_max_blocks{dp_rank="0"} 100
trtllm_kv_cache_max_blocks{dp_rank="1"} 100
trtllm_kv_cache_tokens_per_block{dp_rank="0"} 32
trtllm_kv_cache_tokens_per_block{dp_rank="1"} 32"#;
    engine.set_page("/prometheus/metrics", page);
    let up = in_front_of(&[&engine], json!({})).await;
    assert!(engine.shim_calls("/metrics").is_empty());
    up.admin.column_becomes("load/foreign_requests", [7]).await;
    assert_eq!(up.admin.column("cache_tokens").await, [6400]);
}

#[tokio::test]
async fn tensorrt_llm_that_lists_no_owner_is_known_by_its_metrics_after_one_read() {
    let engine = FakeEngine::serving("someone", &["m"]);
    engine.set_page("/metrics", "[]");
    let _up = in_front_of(&[&engine], json!({})).await;
    engine.await_shim_calls("/v1/models", 6).await;
    assert_eq!(engine.shim_calls("/metrics").len(), 1);
}

#[tokio::test]
async fn the_load_of_llama_cpp_is_read_from_its_metrics_or_its_slots() {
    let (with, without) = (
        FakeEngine::serving("llamacpp", &["m"]),
        FakeEngine::serving("llamacpp", &["m"]),
    );
    with.set_page(
        "/metrics",
        "llamacpp:requests_processing 2\nllamacpp:requests_deferred 3",
    );
    without.set_status("/metrics", 501);
    without.set_page(
        "/slots",
        json!([{"is_processing": true}, {"is_processing": false}]),
    );
    let up = in_front_of(&[&with, &without], json!({})).await;
    up.admin
        .column_becomes("load/foreign_requests", [5, 1])
        .await;

    // An idle engine's slots are not read, so that it can go to sleep.
    without.set_page("/slots", json!([{"is_processing": false}]));
    up.admin
        .column_becomes("load/foreign_requests", [5, 0])
        .await;
    let reads = without.shim_calls("/slots").len();
    without.await_shim_calls("/v1/models", 6).await;
    assert_eq!(without.shim_calls("/slots").len(), reads);
}
